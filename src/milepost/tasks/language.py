"""Next-token prediction on a text file, with a small character model or a Hugging Face causal model."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from annotated_types import Ge, Le
from torch import nn

from milepost.datasets.text import PADDING, Prompts, TextSets, read_text, windows
from milepost.errors import ConfigError, SettingError, some
from milepost.notices import say, warn
from milepost.settings import Count, NonNegative, validate
from milepost.spec.optimizers import Decay
from milepost.spec.serving import Serving
from milepost.spec.task import ConfigData, EvalOutput, Loss
from milepost.tasks import MAY_BE_FOLDER, hugging_face
from milepost.tasks.base import BuiltInTask
from milepost.tasks.characters import UNKNOWN, CharacterModel, Characters, characters_in
from milepost.tasks.hugging_face import Subwords

_CHARACTER_MODEL = {"width": 128, "layers": 4, "heads": 4, "dropout": 0.1}
_CACHES = ("cache", "past_key_values")
"""What transformers calls the keys and values so far, in newer and in older releases."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LanguageModelling(BuiltInTask):
    """A batch is a pair of inputs and targets, both tokens of the shape (batch, context)."""

    model: Annotated[str | Path | None, MAY_BE_FOLDER] = None
    """A Hugging Face causal model: a folder, or a name on the hub. By default, the character model."""
    context: Count = 128
    width: Count | None = None
    layers: Count | None = None
    heads: Count | None = None
    dropout: Decay | None = None
    new_tokens: Count = 100
    """The most that `predict` adds to a prompt."""
    temperature: NonNegative = 0.8
    """For `predict`. At 0 it takes the likeliest token."""
    characters: Sequence[Annotated[int, Ge(0), Le(sys.maxunicode)]] = field(default=(), repr=False)
    """The character model's vocabulary, as code points: YAML would not give back every character as it was."""
    architecture: str | None = field(default=None, repr=False)
    tokenizer: str | None = field(default=None, repr=False)
    """These two are taken from `model` and kept, so that reading a run needs neither the hub nor the folder."""

    evaluation_settings = ("new_tokens", "temperature", "model")  # A folder may move, and what it held is recorded.
    config_data = ConfigData(
        options={"encoding": str, "split": Sequence[float], "field": str, "edition": Count},
        eval_fraction=0.1,
        sets=TextSets(),
    )

    def check(self) -> None:
        if self.model is None:
            self._check_character_model()
            return
        for key in (*_CHARACTER_MODEL, "characters"):
            if getattr(self, key) not in (None, (), []):
                raise SettingError(key, f"is a setting of the character model, and not of {self.model}")
        if not self.architecture or not self.tokenizer:
            raise SettingError("model", "needs its architecture and tokenizer", "LanguageModelling.infer fetches them.")
        config = hugging_face.config_of(self.architecture)
        if 0 < (most := getattr(config, "max_position_embeddings", None) or 0) < self.context:
            raise SettingError("context", f"must be at most {most} for {self.model}, not {self.context}")

    def _check_character_model(self) -> None:
        if self.architecture or self.tokenizer:
            raise SettingError("model", "is required beside an architecture or a tokenizer")
        if not self.characters or len(set(self.characters)) < len(self.characters):
            raise SettingError("characters", "must be one or more different code points", "A training file gives them.")
        for key, default in _CHARACTER_MODEL.items():
            if getattr(self, key) is None:
                object.__setattr__(self, key, default)
        assert self.width and self.heads
        if self.width % (2 * self.heads):
            raise SettingError("width", f"must be a multiple of twice the {self.heads} heads, not {self.width}")

    @classmethod
    def infer(cls, given: Mapping[str, Any], path: str, **options: Any) -> dict[str, Any]:
        """`given`, with the vocabulary of the training text, or else with what a run keeps of `model`."""
        chosen = {key: value for key, value in given.items() if value is not None}
        if "model" not in chosen:
            if "characters" not in chosen:
                text = read_text(path, **options)
                chosen["characters"] = characters_in(text)
                say(f"{len(text):,} characters of training text, {len(chosen['characters'])} of them different")
        elif not chosen.keys() >= {"architecture", "tokenizer"}:
            name = validate("model", str | Path, chosen["model"])
            chosen = hugging_face.fetch(os.fspath(name)) | chosen
            most = getattr(hugging_face.config_of(chosen["architecture"]), "max_position_embeddings", None) or 0
            if 0 < most < cls.context:
                chosen.setdefault("context", most)
        return chosen

    def defaults(self) -> dict[str, Any]:
        shared = {"schedule": {"name": "cosine", "warmup_fraction": 0.05, "final_factor": 0.1}, "metric": "loss"}
        if self.model is None:
            assert self.width
            rate = 4e-3 * min(1, 128 / self.width)
            optimizer = {"name": "adamw", "lr": rate, "weight_decay": 0.1, "betas": [0.9, 0.99], "fused": True}
            return {**shared, "max_epochs": 10, "batch_size": 16, "eval_batch_size": 32, "optimizer": optimizer}
        optimizer = {"name": "adamw", "lr": 5e-5, "weight_decay": 0.01, "fused": True}
        # With tens of thousands of logits for each token, the usual evaluation batch would take gigabytes.
        return {**shared, "max_epochs": 3, "batch_size": 8, "eval_batch_size": 8, "optimizer": optimizer}

    @property
    def vocabulary(self) -> Characters | Subwords:
        """With `encode(text)`, `decode(tokens)` and `start`, the token that stands before a text."""
        return _vocabulary(self.tokenizer or tuple(self.characters))

    def build_model(self) -> nn.Module:
        if self.architecture:
            return hugging_face.build(self.architecture)
        shape = {key: getattr(self, key) for key in _CHARACTER_MODEL}
        return CharacterModel(len(self.characters) + 1, self.context, **shape)

    def initialize(self, model: Any) -> None:
        if self.model is not None:
            hugging_face.load_weights(model, os.fspath(self.model))
            say(f"starting from the weights of {self.model}")

    def _scores(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        # Attention is causal, so what stands in for the padding reaches no token that counts.
        inputs, targets = batch[0].long().clamp(min=0), batch[1].long()
        logits = model(inputs) if self.model is None else model(input_ids=inputs, use_cache=False).logits
        losses = F.cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), ignore_index=PADDING, reduction="none"
        )
        return {"total_loss": losses.view_as(targets).sum(1), "tokens": (targets != PADDING).sum(1)}

    def loss(self, model: Any, batch: Any) -> Loss:
        return _summed(self._scores(model, batch))

    def eval_step(self, model: Any, batch: Any) -> EvalOutput:
        scores = self._scores(model, batch)
        return EvalOutput(_summed(scores), scores, batch[1])

    def serving(self, model: Any, batch: Any) -> Serving:
        names: Any = {"inputs": ["tokens"], "outputs": ["logits"], "axes": {"tokens": {1: "length"}}}
        return replace(super().serving(model, batch), **names)

    def build_metrics(self) -> dict[str, Any]:
        from milepost.tasks.perplexity import Perplexity  # torchmetrics is slow to import, and predicting needs none.

        return {"perplexity": Perplexity()}

    def predict(self, model: Any, batch: Any) -> dict[str, Any]:
        """A continuation for each prompt. For windows, each one's `total_loss` and `tokens`."""
        if not isinstance(batch, Mapping):
            return self._scores(model, batch)
        pairs = zip(batch["prompt"], batch["seed"].tolist(), strict=True)
        return {"continuation": [self.continuation(model, prompt, seed) for prompt, seed in pairs]}

    @torch.no_grad()
    def continuation(self, model: Any, prompt: str, seed: int = 0) -> str:
        """What the model writes after `prompt`. Its random numbers depend on `seed` alone."""
        vocabulary, generator = self.vocabulary, torch.Generator().manual_seed(seed)
        tokens: list[int] = [vocabulary.start, *vocabulary.encode(prompt).tolist()]
        given, first, cache = len(tokens), vocabulary.writable.start, dict[str, Any]()
        for _ in range(self.new_tokens):
            logits, cache = self._next_logits(model, tokens, cache)
            logits = logits[first : vocabulary.writable.stop].cpu().double()
            if self.temperature:
                choice = torch.multinomial((logits / self.temperature).softmax(0), 1, generator=generator)
            else:
                choice = logits.argmax()
            if (token := first + int(choice)) == vocabulary.end:
                break
            tokens.append(token)
        # Decoded alone, the new tokens could lose the space that they begin with.
        return vocabulary.decode(tokens)[len(vocabulary.decode(tokens[:given])) :]

    def _next_logits(self, model: Any, tokens: list[int], cache: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
        cache = cache if len(tokens) <= self.context else {}  # Once the window slides, every position changes.
        inputs = torch.tensor(
            [tokens[-1:] if cache else tokens[-self.context :]], device=next(model.parameters()).device
        )
        if self.model is None:
            return model(inputs)[0, -1], {}
        output = model(input_ids=inputs, use_cache=True, **cache)
        return output.logits[0, -1], {key: item for key, item in output.items() if key in _CACHES}

    def read_data(self, path: str, role: Literal["train", "eval", "predict"], **options: Any) -> Any:
        text = read_text(path, **options)
        if role == "predict":
            return Prompts(text)
        tokens = self.vocabulary.encode(text)
        if len(tokens) < (self.context if role == "train" else 1):
            raise ConfigError(
                f"{path} is too short: it has {len(tokens)} tokens, and a window has {self.context}. "
                "Give more text, or lower task.context."
            )
        if self.model is None and (count := int((tokens == UNKNOWN).sum())):
            strangers = sorted(set(characters_in(text)) - set(self.characters))
            listed = some(repr(chr(point)) for point in strangers)
            warn(f"{path} has characters outside the vocabulary, {count:,} in all, which count as `unknown`: {listed}")
        return windows(tokens, self.vocabulary.start, self.context)

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "language",
            "settings": self.plain(),
            "labels": self.vocabulary.labels,
            "preprocessing": {"context": self.context, "start_token": self.vocabulary.start},
        }


@functools.lru_cache(maxsize=4)
def _vocabulary(source: str | tuple[int, ...]) -> Characters | Subwords:
    """Kept outside the task, which is sent to other processes and searched for state at each save."""
    return Subwords(source) if isinstance(source, str) else Characters(source)


def _summed(scores: Mapping[str, torch.Tensor]) -> Loss:
    totals, tokens = scores["total_loss"], scores["tokens"]
    return Loss(totals.sum(), tokens.sum(), each=(totals, tokens))

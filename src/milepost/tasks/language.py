"""Language models: a small one of characters or a Hugging Face one, on running text or on prompts and answers."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from annotated_types import Ge, Le
from torch import nn

from milepost.datasets.records import (
    TABLE_OPTIONS,
    Kind,
    LanguageSets,
    Layout,
    Record,
    holds_records,
    read_records,
    reading_options,
    rows_of,
)
from milepost.datasets.text import PADDING, Prompts, read_text, windows
from milepost.datasets.tokenized import Tokenized
from milepost.errors import ConfigError, SettingError, some
from milepost.notices import say, warn
from milepost.runtime import randomness
from milepost.settings import Count, NonNegative, hints, validate
from milepost.spec.optimizers import Decay
from milepost.spec.serving import Serving
from milepost.spec.sets import EDITION
from milepost.spec.task import ConfigData, EvalOutput, Loss, Role, Task
from milepost.tasks import answers, hugging_face
from milepost.tasks.answers import Encoder
from milepost.tasks.characters import UNKNOWN, CharacterModel, Characters, characters_in
from milepost.tasks.hugging_face import Head, Subwords
from milepost.tasks.hugging_face_task import HuggingFaceTask
from milepost.tasks.tabular.inference import is_named_as_id

_CHARACTER_MODEL = {"width": 128, "layers": 4, "heads": 4, "dropout": 0.1}
_COLUMNS = ("messages", "prompt", "completion", "text")
_RECORDS_CONTEXT = 1024
_CACHES = ("cache", "past_key_values")
"""What transformers calls the keys and values so far, in newer and in older releases."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LanguageModelling(HuggingFaceTask):
    """Without a `model`, it is the character model.

    A batch of running text is a pair of inputs and targets, both tokens of the shape (batch, context).
    """

    context: Count = 128
    width: Count | None = None
    layers: Count | None = None
    heads: Count | None = None
    dropout: Decay | None = None
    new_tokens: Count = 100
    """The most that the model adds to a prompt."""
    temperature: NonNegative = 0.8
    """For `predict`. At 0 it takes the likeliest token."""
    characters: Sequence[Annotated[int, Ge(0), Le(sys.maxunicode)]] = field(default=(), repr=False)
    """The character model's vocabulary, as code points: YAML would not give back every character as it was."""
    messages: str | None = None
    prompt: str | Sequence[str] | None = None
    completion: str | None = None
    text: str | None = None
    """These four name the columns of records that do not have the usual names."""
    chat: bool | None = None
    """Whether a plain prompt goes through the chat template. By default it does, if the model has one."""
    generate: Sequence[Literal["exact_match", "bleu", "chrf", "rouge_l"]] = ()
    """The scores of the answers that each checkpoint writes."""
    records: Kind | None = None
    """What the training data holds. None for running text."""

    # A folder may move, and what it held is recorded.
    evaluation_settings = ("new_tokens", "temperature", "model", "generate")
    config_data = ConfigData(
        options={"encoding": str, "split": Sequence[float], "field": str, "edition": Count, **TABLE_OPTIONS},
        eval_fraction=0.1,
        sets=LanguageSets(),
    )

    def check(self) -> None:
        if self.model is None:
            self._check_character_model()
            return
        for key in (*_CHARACTER_MODEL, "characters"):
            if getattr(self, key) not in (None, (), []):
                raise SettingError(key, f"is a setting of the character model, and not of {self.model}")
        super().check()
        if 0 < (most := _positions(self.architecture)) < self.context:
            raise SettingError("context", f"must be at most {most} for {self.model}, not {self.context}")
        for key in ("generate", "messages", "prompt", "completion") if self.records != "answers" else ():
            if getattr(self, key):
                raise SettingError(key, "needs prompts and answers, in JSON Lines or a table, and the data has none")
        if self._head == "Seq2SeqLM" and self.records != "answers":
            raise SettingError("model", "is an encoder-decoder, which needs records with a prompt and a completion")
        if self.chat and not self.export_tokenizer().chat_template:
            raise SettingError("chat", f"needs a chat template, and {self.model} has none")

    def _check_character_model(self) -> None:
        if self.architecture or self.tokenizer:
            raise SettingError("model", "is required beside an architecture or a tokenizer")
        for key in ("lora", "activation_checkpointing", "generate", "chat", "records", *_COLUMNS):
            if getattr(self, key):
                raise SettingError(key, "needs a Hugging Face model", "Name one as task.model.")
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
                text = _running_text(path, options)
                chosen["characters"] = characters_in(text)
                say(f"{len(text):,} characters of training text, {len(chosen['characters'])} of them different")
            return chosen
        if "architecture" not in chosen and "records" not in chosen and _are_records(path, options):
            if (first := next(rows_of(path, **reading_options(options)), None)) is None:
                raise ConfigError(f"{path} has no records")
            chosen["records"] = _layout(chosen, options).kind(*first)
        chosen = cls.fetched(chosen, hugging_face.LANGUAGE)
        usual = _RECORDS_CONTEXT if "records" in chosen else cls.context
        answering = {"temperature": 0} if chosen.get("records") == "answers" else {}
        return {"context": min(usual, _positions(chosen["architecture"]) or usual), **answering, **chosen}

    def defaults(self) -> dict[str, Any]:
        shared = {"schedule": {"name": "cosine", "warmup_fraction": 0.05, "final_factor": 0.1}, "metric": "loss"}
        if self.model is None:
            assert self.width
            rate = 4e-3 * min(1, 128 / self.width)
            optimizer = {"name": "adamw", "lr": rate, "weight_decay": 0.1, "betas": [0.9, 0.99], "fused": True}
            return {**shared, "max_epochs": 10, "batch_size": 16, "eval_batch_size": 32, "optimizer": optimizer}
        rate = 1e-3 if self.lora else 3e-4 if self._head == "Seq2SeqLM" else 5e-5
        optimizer = {"name": "adamw", "lr": rate, "weight_decay": 0.01, "fused": True}
        # With tens of thousands of logits for each token, the usual evaluation batch would take gigabytes.
        sizes = {"batch_size": 8, "eval_batch_size": 16 if self.records else 8}
        return {**shared, "max_epochs": 3, **sizes, "optimizer": optimizer}

    @property
    def _head(self) -> Head:
        return "Seq2SeqLM" if _config(self.architecture).is_encoder_decoder else "CausalLM"

    @property
    def _most_new(self) -> int:
        """A model with a table of positions leaves half of them to the prompt."""
        return min(self.new_tokens, _positions(self.architecture) // 2 or self.new_tokens)

    def _encoder(self) -> Encoder:
        tokenizer, pairs, most = self.export_tokenizer(), self._head == "Seq2SeqLM", _positions(self.architecture)
        return Encoder(
            name=str(self.model),
            tokenizer=tokenizer,
            chat=not pairs and bool(tokenizer.chat_template) and self.chat is not False,
            start=_config(self.architecture).decoder_start_token_id if pairs else self.vocabulary.start,
            pairs=pairs,
            context=self.context,
            room=self.context if pairs or not most else min(self.context, most - self._most_new),
        )

    @property
    def vocabulary(self) -> Characters | Subwords:
        """With `encode(text)`, `decode(tokens)` and `start`, the token that stands before a text."""
        return _vocabulary(self.tokenizer or tuple(self.characters))

    def build_model(self) -> nn.Module:
        if self.architecture:
            model: Any = self._built(self._head)
            ends = [*hugging_face.stops_in(self.tokenizer_settings), self.vocabulary.end]
            model.generation_config.eos_token_id = [end for end in dict.fromkeys(ends) if end is not None] or None
            return model  # type: ignore[no-any-return]
        shape = {key: getattr(self, key) for key in _CHARACTER_MODEL}
        return CharacterModel(len(self.characters) + 1, self.context, **shape)

    def build_optimizer(self, model: Any) -> Any:
        """Running text keeps every task's default, with which its programs' runs must resume."""
        return super().build_optimizer(model) if self.lora or self.records else Task.build_optimizer(self, model)

    def initialize(self, model: Any) -> None:
        if self.model is not None:
            self._load(model, self._head)

    def _scores(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        if isinstance(batch, Mapping):
            return answers.scores(model, batch)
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
        if not isinstance(batch, Mapping):
            return EvalOutput(_summed(scores), scores, batch[1])
        written = self._answers(model, batch["prompts"]) if "prompts" in batch else {}
        return EvalOutput(_summed(scores), scores | written, batch.get("truth"))

    def _answers(self, model: Any, prompts: torch.Tensor, temperature: float = 0) -> dict[str, Any]:
        return {"answer": answers.written(model, self.export_tokenizer(), prompts, self._most_new, temperature)}

    def serving(self, model: Any, batch: Any) -> Serving:
        names: Any = {"inputs": ["tokens"], "outputs": ["logits"], "axes": {"tokens": {1: "length"}}}
        if self.architecture and self._head == "Seq2SeqLM":
            axes = {"input_ids": {1: "length"}, "attention_mask": {1: "length"}, "decoder_input_ids": {1: "answer"}}
            names = {"axes": axes}
        return replace(super().serving(model, batch), **names)

    def build_metrics(self) -> dict[str, Any]:
        from milepost.tasks.perplexity import Perplexity  # torchmetrics is slow to import, and predicting needs none.
        from milepost.tasks.text_scores import TextScores

        return {"perplexity": Perplexity(), **({"answers": TextScores(self.generate)} if self.generate else {})}

    def predict(self, model: Any, batch: Any) -> dict[str, Any]:
        """An `answer` or a `continuation` for each prompt. For other examples, their `total_loss` and `tokens`."""
        if not isinstance(batch, Mapping) or "pieces" in batch:
            return self._scores(model, batch)
        if "prompts" in batch and not self.temperature:
            return self._answers(model, batch["prompts"])
        if "prompts" in batch:  # One by one, so that each one's random numbers are its own.
            sampled = []
            for prompt, seed in zip(batch["prompts"], batch["seed"].tolist(), strict=True):
                with randomness.borrowed(seed, prompt.device):
                    sampled += self._answers(model, prompt[None], self.temperature)["answer"]
            return {"answer": sampled}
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
        if self.records == "answers" or (self.records and role != "predict" and _are_records(path, options)):
            return self._examples(path, role, options)
        text = _running_text(path, options)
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

    def _examples(self, path: str, role: Role, options: Mapping[str, Any]) -> Tokenized:
        assert self.records
        if _are_records(path, options):
            layout, own = _layout(vars(self), options), {"split": options.get("split"), **reading_options(options)}
            found = read_records(path, layout, self.records, answered=role != "predict", **own)
        elif role == "predict":
            found = [Record(path, line) for line in Prompts(_running_text(path, options)).names]
        else:
            raise ConfigError(
                f"{path} must be JSON Lines or a table, with prompts and answers as the training data has"
            )
        if role == "predict":
            return self._encoder().prompts(path, found)
        return self._encoder().examples(path, found, training=role == "train", prompts=bool(self.generate))

    def input_columns(self, path: str, names: Sequence[str] | None) -> Mapping[str, Sequence[Any]]:
        rows = [row for _, row in rows_of(path)] if self.records == "answers" and holds_records(path) else []
        keys = [key for row in rows[:1] for key in row if (is_named_as_id(key) if names is None else key in names)]
        return {key: [row.get(key) for row in rows] for key in keys}

    def describe(self) -> dict[str, Any]:
        written = {"new_tokens": self._most_new} if self.generate else {}
        return {
            "kind": "language",
            "settings": self.plain(),
            "labels": self.vocabulary.labels,
            "preprocessing": {"context": self.context, "start_token": self.vocabulary.start, **written},
        }


@functools.lru_cache(maxsize=4)
def _vocabulary(source: str | tuple[int, ...]) -> Characters | Subwords:
    """Kept outside the task, which is sent to other processes and searched for state at each save."""
    return Subwords(source) if isinstance(source, str) else Characters(source)


@functools.lru_cache(maxsize=4)
def _config(architecture: str) -> Any:
    return hugging_face.config_of(architecture)


def _positions(architecture: str | None) -> int:
    """0 where the model has no limit."""
    return getattr(_config(architecture), "max_position_embeddings", None) or 0


def _layout(settings: Mapping[str, Any], options: Mapping[str, Any]) -> Layout:
    named = {key: validate(key, hints(LanguageModelling)[key], settings.get(key)) for key in _COLUMNS}
    return Layout(**named | ({"text": options["field"]} if options.get("field") else {}))


def _are_records(path: str, options: Mapping[str, Any]) -> bool:
    return options.get("edition", EDITION) > 1 and holds_records(os.fspath(path), options.get("encoding"))


def _running_text(path: str, options: Mapping[str, Any]) -> str:
    if misplaced := [key for key in options if key in TABLE_OPTIONS]:
        raise ConfigError(f"{path} is read as running text, and {some(misplaced)} is an option for tables")
    return read_text(path, **options)


def _summed(scores: Mapping[str, torch.Tensor]) -> Loss:
    totals, tokens = scores["total_loss"], scores["tokens"]
    return Loss(totals.sum(), tokens.sum(), each=(totals, tokens))

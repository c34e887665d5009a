"""What the tasks on a published Hugging Face model share: how it is kept, loaded, and adapted with LoRA."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from torch import nn

from milepost.errors import ConfigError, MismatchError, SettingError, did_you_mean, require, some
from milepost.notices import libraries_muted, say
from milepost.settings import Count, Positive, Settings, validate
from milepost.spec.optimizers import Decay, OptimizerSpec
from milepost.tasks import MAY_BE_FOLDER, hugging_face
from milepost.tasks.base import BuiltInTask
from milepost.tasks.hugging_face import Head

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ALL = "all-linear"
_PEFT_TASKS = {"CausalLM": "CAUSAL_LM", "Seq2SeqLM": "SEQ_2_SEQ_LM", "SequenceClassification": "SEQ_CLS"}


@dataclass(frozen=True)
class Lora(Settings):
    rank: Count = 8
    alpha: Positive | None = None
    """By default, twice the rank."""
    dropout: Decay = 0.0
    targets: str | Sequence[str] | None = None
    """The ends of layers' names, or `all-linear`. By default, those that peft has for the architecture."""

    def added_to(self, model: Any, head: Head, name: str) -> nn.Module:
        peft = require("peft", "language")
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, _ALL)
        given = self.targets or usual
        targets = [given] if isinstance(given, str) else list(given)
        layers = [key for key, item in model.named_modules() if getattr(item, "weight", torch.zeros(0)).ndim > 1]
        for target in targets if self.targets and targets != [_ALL] else ():  # peft is content if any one matches.
            if not any(f".{layer}".endswith(f".{target}") for layer in layers):
                hint = did_you_mean(target, {_ALL, *(layer.rpartition(".")[2] for layer in layers)})
                raise ConfigError(f"task.lora.targets has {target!r}, and {name} has no such layer. {hint}")
        config = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            lora_dropout=self.dropout,
            target_modules=_ALL if targets == [_ALL] else targets,
            task_type=_PEFT_TASKS[head],
            modules_to_save=["pooler"] if any("pooler" in layer.split(".") for layer in layers) else None,
        )
        try:
            with libraries_muted():
                adapted: nn.Module = peft.get_peft_model(model, config)
        except ValueError as error:
            raise ConfigError(f"LoRA cannot adapt {some(targets)} of {name}: {str(error).splitlines()[0]}") from error
        config.base_model_name_or_path = name
        return adapted


@dataclass(frozen=True, kw_only=True, eq=False)
class HuggingFaceTask(BuiltInTask):
    model: Annotated[str | Path | None, MAY_BE_FOLDER] = None
    """A folder, or a name on the hub."""
    lora: Lora | None = None
    base_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of the frozen weights under `lora`. The adapter is in single precision."""
    activation_checkpointing: bool = False
    architecture: str | None = field(default=None, repr=False)
    tokenizer: str | None = field(default=None, repr=False)
    tokenizer_settings: str | None = field(default=None, repr=False)
    """These three are taken from `model` and kept, so that reading a run needs neither the hub nor the folder."""
    base: str | None = field(default=None, repr=False)
    """Under `lora`: a digest of the published weights, without which the adapter means nothing."""

    def check(self) -> None:
        if not self.architecture or not self.tokenizer:
            hint = f"{type(self).__name__}.infer fetches them."
            raise SettingError("model", "needs its architecture and tokenizer", hint)
        if self.base_dtype != "fp32" and not self.lora:
            raise SettingError("base_dtype", "is for the frozen weights under `lora`", "Or set train.precision.")

    @classmethod
    def fetched(cls, given: Mapping[str, Any], heads: Sequence[Head]) -> dict[str, Any]:
        """`given`, with what a run keeps of its `model`."""
        chosen, name = dict(given), os.fspath(validate("model", str | Path, given["model"]))
        if not chosen.keys() >= {"architecture", "tokenizer"}:
            chosen = hugging_face.fetch(name, heads) | chosen
        if validate("lora", Lora | None, chosen.get("lora")) and "base" not in chosen:
            chosen["base"] = hugging_face.digest_of(name)
        return chosen

    def export_tokenizer(self) -> Any:
        return self.tokenizer and hugging_face.tokenizer_of(self.tokenizer, self.tokenizer_settings)

    def _built(self, head: Head, **changes: Any) -> nn.Module:
        assert self.architecture
        model: Any = hugging_face.build(self.architecture, head, _DTYPES[self.base_dtype], **changes)
        if self.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise ConfigError(f"transformers has no activation checkpointing for {self.model}")
            with libraries_muted():  # Its newer name is not in every release of transformers 5.
                model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return self.lora.added_to(model, head, str(self.model)) if self.lora else model

    def _load(self, model: Any, head: Head) -> None:
        name = os.fspath(self.model or "")
        if self.base and hugging_face.digest_of(name) != self.base:
            raise ConfigError(
                f"the base has changed: the weights of {name} are not those that this config was resolved with. "
                "To start from the new ones, remove task.base."
            )
        hugging_face.load_weights(model.get_base_model() if self.lora else model, name, head)
        say(f"starting from the weights of {self.model}")

    def build_optimizer(self, model: Any) -> Any:
        return OptimizerSpec(**self.defaults()["optimizer"]).build(model)

    def prepare_run(self, experiment: Any, placement: Any) -> Any:
        if self.lora and experiment.config.save_frozen_once is None:
            return experiment.replace(config=replace(experiment.config, save_frozen_once=True))
        return experiment

    def check_checkpoint(self, description: Mapping[str, Any], source: str) -> None:
        super().check_checkpoint(description, source)
        then = description.get("settings", {})
        if self.base and then.get("base") not in (None, self.base):
            raise MismatchError(
                f"the base has changed: {source} was trained on other weights than {self.model} has now. The run "
                "holds the old ones, and its resolved.yaml is a config that goes on with them"
            )
        if self.lora and then.get("lora") and _scale(Lora(**then["lora"])) != _scale(self.lora):
            raise MismatchError(f"{source} was trained with another lora.alpha or lora.rank, which scale the adapter")
        if then.get("base_dtype", self.base_dtype) != self.base_dtype:
            raise MismatchError(f"{source} has its base in {then['base_dtype']}, and task.base_dtype differs")


def _scale(lora: Lora) -> float:
    return lora.alpha / lora.rank if lora.alpha else 2

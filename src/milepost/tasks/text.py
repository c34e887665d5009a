"""The `text` task: classes or a number from a table's text, with a Hugging Face encoder."""

import fnmatch
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from milepost.data.batches import Batches
from milepost.datasets.tables import Profile, Table, TableOptions, open_table, profile
from milepost.datasets.text import PADDING, Prompts, read_text
from milepost.datasets.tokenized import Ragged, Tokenized
from milepost.errors import ConfigError, SettingError, some
from milepost.notices import libraries_muted, say, warn
from milepost.settings import Count, Positive, Whole, validate
from milepost.spec.serving import Serving
from milepost.spec.sets import EDITION
from milepost.spec.task import EvalOutput, Role
from milepost.tasks import hugging_face
from milepost.tasks.hugging_face import Head
from milepost.tasks.hugging_face_task import HuggingFaceTask
from milepost.tasks.tabular import inference, labels
from milepost.tasks.tabular.task import Tabular

_HEAD: Head = "SequenceClassification"
_LEAST_WORDS = 2.5
"""On average, in a column of free text."""
_BATCH, _EPOCHS, _LEAST_STEPS, _MOST_EPOCHS = 32, 3, 300, 20


@dataclass(frozen=True, kw_only=True, eq=False)
class TextClassification(HuggingFaceTask):
    """A batch is a dictionary with `tokens`, padded with -1, and `labels`."""

    label: str
    text: str | Sequence[str]
    """The column, or the two of a pair of texts."""
    classes: Sequence[str] | None = None
    """None for regression."""
    objective: Literal["classification", "regression"] | None = None
    context: Count = 512
    label_mean: float = 0.0
    label_std: Positive = 1.0
    rows: Whole = 0

    evaluation_settings = ("model",)
    config_data = Tabular.config_data

    def check(self) -> None:
        super().check()
        if len(self._columns) not in (1, 2) or self.label in self._columns:
            raise SettingError("text", f"must name one or two columns beside the label, not {self.text!r:.80}")
        if self.classes is not None and (len(self.classes) < 2 or len(set(self.classes)) < len(self.classes)):
            raise SettingError("classes", f"must be two or more different names, not {some(self.classes) or 'none'}")
        if self.objective == "regression" and self.classes:
            raise SettingError("classes", "cannot be given for regression")
        if (most := _most_tokens(self.plain())) < self.context:
            raise SettingError("context", f"must be at most {most} for {self.model}, not {self.context}")

    @property
    def _columns(self) -> Sequence[str]:
        return [self.text] if isinstance(self.text, str) else self.text

    @classmethod
    def infer(
        cls, given: Mapping[str, Any], path: Any, label_map: Any = None, edition: int = EDITION, **options: Any
    ) -> dict[str, Any]:
        """`given`, with what a run keeps of `model`, and with what it leaves out taken from the training data."""
        chosen = {key: value for key, value in given.items() if value is not None}
        for key, meaning in (("model", "a Hugging Face encoder"), ("label", "the column to predict")):
            if key not in chosen:
                raise SettingError(key, "is required", f"It names {meaning}.")
        if not chosen.get("rows"):  # Otherwise it is the config that a run keeps.
            table = open_table(path, TableOptions.from_mapping(options), expect=[chosen["label"]])
            label = inference.column_named(table, "label", chosen["label"])
            found = profile(table, verbatim=[label])
            own = inference.of_label(chosen, table, label, found.columns[label], labels.checked_map(label_map), EDITION)
            own.pop("label_dimension", None)
            text = validate("text", str | Sequence[str], chosen.get("text") or _free_text(table, found, label))
            columns = [
                inference.column_named(table, "text", name) for name in ([text] if isinstance(text, str) else text)
            ]
            goal = f"one of the classes {some(own['classes'], 8)}" if "classes" in own else "a number"
            say(f"{table.name} has {found.rows:,} rows. From {' and '.join(columns)}, it learns {label}, {goal}.")
            chosen = {**own, "text": text, **chosen, "rows": found.rows}
        chosen = cls.fetched(chosen, [_HEAD])
        return {"context": min(cls.context, _most_tokens(chosen)), **chosen}

    def defaults(self) -> dict[str, Any]:
        """Wider encoders need lower rates, and a new output layer a much higher one than they."""
        width = _shape(self.architecture)[0]
        rate = 5e-4 if self.lora else min(max(2e-4 * (384 / width) ** 2, 1e-5), 3e-4)
        head = (5e-3 if self.classes else 1e-3 * self.label_std) * 384 / width
        steps = -(-self.rows // _BATCH) or 1
        return {
            "max_epochs": min(max(-(-_LEAST_STEPS // steps), _EPOCHS), _MOST_EPOCHS),
            "batch_size": _BATCH,
            "eval_batch_size": 64,
            "optimizer": {
                "name": "adamw",
                "lr": rate,
                "weight_decay": 0.0,
                "fused": True,
                "lr_factors": {self._output_names: float(f"{head / rate:.3g}")},
            },
            "schedule": {"name": "linear", "warmup_fraction": 0.05},
            "metric": "accuracy" if self.classes else "loss",
        }

    def build_model(self) -> nn.Module:
        names = dict(enumerate(self.classes or [self.label]))
        return self._built(
            _HEAD,
            id2label=names,
            label2id={name: index for index, name in names.items()},
            problem_type="single_label_classification" if self.classes else "regression",
            pad_token_id=self._padding,
        )

    @torch.no_grad()
    def initialize(self, model: Any) -> None:
        """For a number, the output layer starts in the label's own units, so an export needs no scaling."""
        self._load(model, _HEAD)
        encoder = (model.get_base_model() if self.lora else model).base_model
        if pooler := getattr(getattr(encoder, "pooler", None), "dense", None):
            # It was trained for another job, or not at all, and hides from the output layer what the encoder knows.
            nn.init.eye_(pooler.weight)
            nn.init.zeros_(pooler.bias)
        for name, parameter in model.named_parameters() if not self.classes else ():
            if fnmatch.fnmatchcase(name, self._output_names):
                parameter.mul_(self.label_std) if parameter.ndim > 1 else parameter.fill_(self.label_mean)

    @property
    def _output_names(self) -> str:
        """A pattern for the output layer's parameters, into whose names peft puts parts of its own."""
        layer = _shape(self.architecture)[1]
        return f"base_model.model.{layer.replace('.', '.*')}.*" if self.lora else f"{layer}.*"

    @property
    def _padding(self) -> int:
        tokenizer = self.export_tokenizer()
        return int(next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None))

    def _output(self, model: Any, batch: Any) -> torch.Tensor:
        real = batch["tokens"] != PADDING
        inputs = {"input_ids": batch["tokens"].where(real, model.config.pad_token_id), "attention_mask": real.long()}
        if "types" in batch:
            inputs["token_type_ids"] = batch["types"].clamp(min=0)
        logits: torch.Tensor = model(**inputs).logits
        return logits.float()

    def _losses(self, output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(output, targets, reduction="none") if self.classes else (output - targets).square()[:, 0]

    def _predictions(self, output: torch.Tensor) -> dict[str, Any]:
        if not self.classes:
            return {"predictions": output[:, 0]}
        ids = output.argmax(1)
        names = [self.classes[index] for index in ids.tolist()]
        return {"classes": names, "class_ids": ids, "probabilities": output.softmax(1)}

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return self._losses(self._output(model, batch), batch["labels"])

    def predict(self, model: Any, batch: Any) -> dict[str, Any]:
        return self._predictions(self._output(model, batch))

    def eval_step(self, model: Any, batch: Any) -> EvalOutput:
        losses = self._losses(output := self._output(model, batch), batch["labels"])
        return EvalOutput(losses, self._predictions(output), (batch["labels"], None, losses))

    def serving(self, model: Any, batch: Any) -> Serving:
        call = super().serving(model, batch)
        axes = {name: {1: "length"} for name in call.feeds()[0]}
        return replace(call, outputs=["logits" if self.classes else "predictions"], axes=axes)

    def build_metrics(self) -> dict[str, Any]:
        from milepost.tasks.tabular import metrics

        if not self.classes:
            return {"scores": metrics.Values(self.label_mean, 1)}
        return {"scores": metrics.Classes(), "macro_f1": metrics.MacroF1(len(self.classes), validate_args=False)}

    def read_data(
        self, path: Any, role: Role, label_map: Any = None, edition: int = EDITION, **options: Any
    ) -> Tokenized:
        """`path` may also be a DataFrame or a dictionary of columns. To predict, a `.txt` file has a text a line."""
        if role == "predict" and self._is_lines(path):
            return self._tokenized(str(path), [Prompts(read_text(str(path), **options)).names], {})
        table, label = self._table(path, role, options), [self.label] * (role != "predict")
        numbers, words = ([], [*self._columns, *label]) if self.classes else (label, self._columns)
        texts, targets = [list[str]() for _ in self._columns], []
        for chunk in table.read(numbers, words, verbatim=words):
            for own, name in zip(texts, self._columns, strict=True):
                own += chunk.texts[name].strings()
            if label and self.classes:
                targets += [
                    labels.class_ids(chunk, self.label, self.classes, labels.checked_map(label_map), table.markers)
                ]
            elif label:
                targets += [chunk.numbers[self.label][:, :1].astype(np.float32)]
        if not label:
            return self._tokenized(table.name, texts, {})
        every = np.concatenate(targets)
        known = np.flatnonzero(every >= 0 if self.classes else ~np.isnan(every[:, 0]))
        if not len(known):
            raise ConfigError(f"no row of {table.name} has a label")
        if len(known) < len(every):
            warn(f"{len(every) - len(known):,} rows of {table.name} have no label, and are left out")
        return self._tokenized(table.name, [[own[at] for at in known] for own in texts], {"labels": every[known]})

    def _is_lines(self, path: Any) -> bool:
        return len(self._columns) == 1 and isinstance(path, str | os.PathLike) and str(path).lower().endswith(".txt")

    def _table(self, path: Any, role: Role, options: Mapping[str, Any]) -> Table:
        expect = [*self._columns, *[self.label] * (role != "predict")]
        return open_table(path, TableOptions.from_mapping(options), expect=expect)

    def _tokenized(self, name: str, texts: Sequence[Sequence[str]], more: Mapping[str, Any]) -> Tokenized:
        tokenizer = self.export_tokenizer()
        with libraries_muted():
            found = tokenizer(*texts, truncation=True, max_length=self.context, return_attention_mask=False)
        if cut := sum(bool(item.overflowing) for item in found.encodings):
            warn(f"{cut:,} of the {len(texts[0]):,} texts of {name} are cut to task.context, {self.context} tokens")
        if empty := sum(not text.strip() for text in texts[0]):
            warn(f"{empty:,} of the {len(texts[0]):,} texts of {name} are empty")
        types = {"types": Ragged(found["token_type_ids"])} if len(texts) > 1 and "token_type_ids" in found else {}
        return Tokenized({"tokens": Ragged(found["input_ids"]), **types, **more}, texts[0])

    def prepare_input(self, data: Any, role: Role) -> Any:
        """An `input_fn` may return a DataFrame, a dictionary of columns, or to predict, a list of texts."""
        if isinstance(data, list | tuple) and data and all(isinstance(item, str) for item in data):
            data = {self._columns[0]: data}
        if not isinstance(data, Tokenized | Mapping) and type(data).__name__ != "DataFrame":
            return data
        examples, training = data if isinstance(data, Tokenized) else self.read_data(data, role), role == "train"
        return Batches(examples, _BATCH, shuffle=training, group_by_length=training)

    def input_columns(self, path: str, names: Sequence[str] | None) -> Mapping[str, Sequence[str]]:
        if self._is_lines(path):
            return {}
        table = self._table(path, "predict", {})
        ids = [name for name in table.columns if inference.is_named_as_id(name, loosely=True)]
        return table.as_written(ids if names is None else list(filter(table.find, names)))

    def prediction_aliases(self) -> Mapping[str, str]:
        return {self.label: "classes" if self.classes else "predictions"}

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "text",
            "settings": self.plain(),
            "labels": self.classes and list(self.classes),
            "preprocessing": {"context": self.context, "pad_token": self._padding},
        }


def _most_tokens(settings: Mapping[str, Any]) -> int:
    """RoBERTa's config counts two positions that no token can have, which its tokenizer knows."""
    config = hugging_face.config_of(settings["architecture"], [_HEAD])
    tokenizer = hugging_face.tokenizer_of(settings["tokenizer"], settings.get("tokenizer_settings"))
    return int(min(getattr(config, "max_position_embeddings", None) or 2**20, tokenizer.model_max_length))


@functools.lru_cache(maxsize=4)
def _shape(architecture: str) -> tuple[int, str]:
    """The width and the name of the output layer."""
    with torch.device("meta"):
        name, layer = hugging_face.output_layer(hugging_face.build(architecture, _HEAD))
    return layer.in_features, name


def _free_text(table: Table, found: Profile, label: str) -> str:
    words = {
        name: np.average([len(text.split()) for text in column.counts], weights=list(column.counts.values()))
        for name, column in found.columns.items()
        if name != label and column.kind == "text" and not inference.is_named_as_id(name)
    }
    if len(free := [name for name, mean in words.items() if mean >= _LEAST_WORDS] or list(words)) != 1:
        problem = f"several columns of text: {some(free)}" if free else "no column of text beside the label"
        raise SettingError("text", f"is required, since {table.name} has {problem}", "A list of two makes a pair.")
    return free[0]

"""The `tabular` task: classification or regression over feature columns."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from milepost.data import nested
from milepost.datasets.tables import Chunk, Table, TableOptions, open_table
from milepost.errors import ConfigError, MismatchError, SettingError, did_you_mean, some
from milepost.notices import warn
from milepost.run.documents import digest
from milepost.run.references import digest_function
from milepost.settings import Count, Positive, Whole, hints
from milepost.spec.optimizers import Decay, OptimizerSpec
from milepost.spec.serving import Serving
from milepost.spec.sets import EDITION
from milepost.spec.task import ConfigData, EvalOutput, Role
from milepost.tasks.base import BuiltInTask
from milepost.tasks.tabular import columns, inference, inputs, labels, tabm
from milepost.tasks.tabular.encoded_table import Encoded, EncodedTable, as_batch
from milepost.tasks.tabular.features import NUMBERS, Features, Strangers
from milepost.tasks.tabular.network import ACTIVATIONS, Deep, Network, Wide
from milepost.tasks.tabular.recipe import Recipe
from milepost.tasks.tabular.sets import TableSets

_LABELS = "the labels"
"""The column that holds labels which came apart from their features."""
_EVAL_BATCH = 1024
_READING = ("missing", "decimal", "encoding")
_NOT_FOR_TABM = frozenset({"hidden_units", "activation", "batch_norm", "sparse", "deep", "wide"})
"""A config that has one of these, and names no model, means `dnn`."""


def _code(function: Any) -> str:
    """It stands for the user's function in the settings, so that a change to it is noticed."""
    return f"{getattr(function, '__name__', type(function).__name__)} {digest_function(function)}"


def _named(settings: Any) -> Any:
    return nested.map_leaves(lambda leaf: _code(leaf) if callable(leaf) else leaf, settings)


@dataclass(frozen=True, kw_only=True, eq=False)
class Tabular(BuiltInTask):
    """A batch is a dictionary of encoded features, the labels, and the weights if there are any."""

    label: str | None = None
    weight: str | None = None
    classes: Sequence[str] | None = None
    """None for regression."""
    deep: Sequence[Any] = ()
    wide: Sequence[Any] = ()
    """The feature columns of the deep network, and of the linear model."""
    hidden_units: Sequence[Count] = (256, 128)
    activation: Any = "relu"
    dropout: Decay = 0.3
    batch_norm: bool = False
    sparse: bool | None = False
    """Whether embeddings have sparse gradients. None gives them to the large ones."""
    label_dimension: Count = 1
    label_mean: float = 0.0
    label_std: Positive = 1.0
    knots: dict[str, Sequence[float]] | None = None
    """For `tabm`: by column, the values between which a number's embedding is linear."""
    # What a config says to guide inference, and what inference saw.
    model: Literal["dnn", "linear", "wide_and_deep", "tabm"] = "dnn"
    objective: Literal["classification", "regression"] | None = None
    types: dict[str, str] | None = None
    layout: Sequence[str] = ()
    rows: Whole = 0
    reading: dict[str, Any] | None = None
    """The training file's options that say what its values mean. Other files are read with them too."""
    fitted_for: str | None = None
    """A digest of `label`, `model`, `objective` and `types` as they were at inference."""

    config_data = ConfigData(
        options={**hints(TableOptions), "label_map": dict[str, str | None], "edition": Count},
        eval_fraction=0.2,
        sets=TableSets(),
    )
    recipe: ClassVar[Recipe] = Recipe()
    usual_model = "tabm"
    shaping = ("model", "hidden_units", "knots")

    def check(self) -> None:
        for side in ("deep", "wide"):
            own = [columns.column_of(item, "each feature column") for item in getattr(self, side)]
            object.__setattr__(self, side, tuple(dict.fromkeys(own)))
        if not self.deep and not self.wide:
            raise SettingError("deep", "or wide must have a feature column")
        for key in ("wide", "batch_norm") if self.model == "tabm" else ():
            if getattr(self, key):
                raise SettingError(key, "does not suit tabm", "Choose `model: dnn` or wide_and_deep.")
        for key, knots in (self.knots or {}).items():
            if len(knots) < 2 or not (np.diff(knots) > 0).all():
                raise SettingError("knots", f"of {key} must be two or more rising numbers")
        for column in self.deep:
            if isinstance(column, columns.Categorical) and not isinstance(column, columns.Bucketized):
                raise ConfigError(f"a deep network needs {column.name} in an embedding_column or an indicator_column")
        if embedded := [item.source.name for item in self.wide if isinstance(item, columns.Embedding)]:
            raise ConfigError(f"a linear model takes {some(embedded)} as it is, without an embedding_column")
        if self.classes is not None and (len(self.classes) < 2 or len(set(self.classes)) < len(self.classes)):
            raise SettingError("classes", f"must be two or more different names, not {some(self.classes) or 'none'}")
        if not callable(self.activation) and str(self.activation) not in ACTIVATIONS:
            hint = did_you_mean(str(self.activation), ACTIVATIONS)
            raise SettingError("activation", f"cannot be {self.activation!r:.80}", hint)
        if self.objective == "regression" and self.classes:
            raise SettingError("classes", "cannot be given for regression")
        if self.label in (*self.features.number_keys, *self.features.text_keys):
            raise SettingError("label", f"is {self.label}, which a feature column reads too")

    @functools.cached_property
    def features(self) -> Features:
        return Features([*self.deep, *self.wide])

    def trained_by(self, recipe: Recipe) -> Self:
        object.__setattr__(task := copy.copy(self), "recipe", recipe)
        return task

    @classmethod
    def recommended(cls, given: Mapping[str, Any], path: Any, **options: Any) -> dict[str, Any]:
        if given.get("model", "dnn" if given.keys() & _NOT_FOR_TABM else "tabm") != "tabm":
            return {}
        return {"model": "tabm", "hidden_units": [128] * 3, "dropout": 0.1}

    @classmethod
    def infer(
        cls, given: Mapping[str, Any], path: str, label_map: Any = None, edition: int = 1, **options: Any
    ) -> dict[str, Any]:
        """`given`, with whatever it leaves out taken from the training data."""
        given = {key: value for key, value in given.items() if value is not None or key == "sparse"}
        if "label" not in given:
            raise SettingError("label", "is required", "It names the column to predict.")
        guide = digest([given["label"], given.get("model", "dnn"), given.get("objective"), given.get("types")])
        if given.get("fitted_for") not in (None, guide):
            raise ConfigError(
                "this config's columns are fitted already. Make this change in the one that it came from."
            )
        if "fitted_for" in given:  # The config that a run keeps.
            return dict(given)
        table = open_table(path, TableOptions.from_mapping(options), expect=[given["label"]])
        reading = {key: options[key] for key in _READING if options.get(key) is not None}
        return {
            **inference.infer(given, table, labels.checked_map(label_map), edition),
            "reading": reading,
            "fitted_for": guide,
        }

    def defaults(self) -> dict[str, Any]:
        first = {
            "max_epochs": 10,
            "batch_size": min(max(2 ** (self.rows // 64).bit_length(), 16), 256),
            "eval_batch_size": _EVAL_BATCH,
            "in_pairs": self.batch_norm,
            "optimizer": {"name": "adamw", "lr": 1e-3 if self.deep else 3e-2, "weight_decay": 0.1, "fused": True},
            "schedule": {"name": "cosine", "warmup_fraction": 0.05},
            "metric": "loss" if self.classes is None else "auc" if len(self.classes) == 2 else "accuracy",
        }
        if self.model != "tabm":
            return first
        # The AUC may be best at a checkpoint so early that it ranks the rows, and gives them all one class.
        return first | tabm.recipe(self.rows) | ({"metric": "loss"} if first["metric"] == "auc" else {})

    def build_model(self) -> nn.Module:
        outputs = self.label_dimension if self.classes is None else 1 if len(self.classes) == 2 else len(self.classes)
        if self.model == "tabm":
            own = {name: getattr(self, name) for name in ("activation", "dropout", "sparse")}
            own |= {"knots": self.knots or {}, "mean": self.label_mean, "std": self.label_std}
            return tabm.TabM(self.features, self.deep, [*self.hidden_units, outputs], **own)
        settings = {name: getattr(self, name) for name in ("activation", "dropout", "batch_norm", "sparse")}
        deep = Deep(self.features, self.deep, [*self.hidden_units, outputs], **settings) if self.deep else None
        wide = Wide(self.features, self.wide, outputs, self.sparse) if self.wide else None
        return Network(deep, wide, self.label_mean, self.label_std)

    def build_optimizer(self, model: Any) -> Any:
        if self.model == "tabm":
            return OptimizerSpec.from_mapping(self.defaults()["optimizer"]).build(model)
        return self.recipe.optimizers(model)

    def initialize(self, model: Any) -> None:
        self.recipe.initialize(self, model)

    def _losses(self, output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.classes is None:
            return (output.float() - targets).square().mean(1)
        if len(self.classes) == 2:
            return F.binary_cross_entropy_with_logits(output[:, 0].float(), targets.float(), reduction="none")
        return F.cross_entropy(output.float(), targets, reduction="none")

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        if self.model == "tabm":  # Each member learns by itself. Trained as a mean, they would be one model.
            each = self._losses(model(batch[0], each=True)[1], torch.cat([batch[1]] * tabm.MEMBERS))
            losses = each.view(tabm.MEMBERS, -1).mean(0)
        else:
            losses = self._losses(model(batch[0]), batch[1])
        return losses * batch[2] if self.weight else losses

    def _predictions(self, output: torch.Tensor) -> dict[str, Any]:
        output = output.float()
        if self.classes is None:
            return {"predictions": output[:, 0] if self.label_dimension == 1 else output}
        both = torch.cat([torch.zeros_like(output), output], 1) if len(self.classes) == 2 else output
        ids = both.argmax(1)
        names = [self.classes[index] for index in ids.tolist()]
        return {"classes": names, "class_ids": ids, "probabilities": both.softmax(1), "logits": output}

    def averaged(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Of several models' predictions for one row: the mean number, or the class of the mean probabilities."""
        if self.classes is None:
            return {"predictions": torch.stack([item["predictions"] for item in predictions]).mean(0)}
        logs = torch.stack([item["probabilities"] for item in predictions]).mean(0).clamp(min=1e-38).log()
        logits = logs[1:] - logs[:1] if len(self.classes) == 2 else logs
        return {key: column[0] for key, column in self._predictions(logits[None]).items()}

    def predict(self, model: Any, batch: Any) -> dict[str, Any]:
        return self._predictions(model(batch[0]))

    def eval_step(self, model: Any, batch: Any) -> EvalOutput:
        output, weights = model(batch[0]), batch[2] if self.weight else None
        losses = self._losses(output, batch[1])
        weighted = losses if weights is None else losses * weights
        return EvalOutput(weighted, self._predictions(output), (batch[1], weights, losses))

    def serving(self, model: Any, batch: Any) -> Serving:
        inputs = {name: tensor.contiguous() for name, tensor in batch[0].items()}
        lists = [name for name, tensor in inputs.items() if name != NUMBERS and tensor.shape[1] > 1]
        sources = {name: [column] for column, name in self.features.names.items()} | {NUMBERS: self.features.numeric}
        encoding = {
            "missing": sorted(TableOptions.from_mapping(self.reading or {}).markers(defaults=True)),
            "columns": {name: _named([column.plain() for column in sources[name]]) for name in inputs},
        }
        return Serving(
            model,
            [inputs],
            outputs=["predictions" if self.classes is None else "logits"],
            axes={name: {1: f"{name}_values"} for name in lists},
            facts={"preprocessing": encoding},
        )

    def build_metrics(self) -> dict[str, Any]:
        from milepost.tasks.tabular import metrics

        if self.classes is None:
            return {"scores": metrics.Values(self.label_mean, self.label_dimension)}
        return {"scores": metrics.TwoClasses() if len(self.classes) == 2 else metrics.Classes()}

    def read_data(
        self, path: Any, role: Role, label_map: Any = None, edition: int = EDITION, **options: Any
    ) -> EncodedTable:
        """`path` may also be a DataFrame or a dictionary of arrays."""
        read = functools.partial(self._records, path, None, role, labels.checked_map(label_map))
        given = (self.reading or {}) | options
        if "encoding" in given and "encoding" not in options:  # UTF-8 would pass for the training file's encoding.
            with contextlib.suppress(ConfigError):
                return read(TableOptions.from_mapping(given | {"encoding": None}))
        return read(TableOptions.from_mapping(given))

    def input_columns(self, path: str, names: Sequence[str] | None) -> Mapping[str, Sequence[str]]:
        def read(options: TableOptions) -> dict[str, list[str]]:
            table = self._table(path, None, "predict", options)[0]
            used = {table.find(key) for key in (*self.features.number_keys, *self.features.text_keys, self.label or "")}
            ids = [name for name in table.columns if name not in used and inference.is_named_as_id(name, loosely=True)]
            return table.as_written(ids if names is None else list(filter(table.find, names)))

        options = TableOptions.from_mapping(self.reading or {})
        if options.encoding:  # As in `read_data`, a file that is UTF-8 throughout is read so.
            with contextlib.suppress(ConfigError):
                return read(dataclasses.replace(options, encoding=None))
        return read(options)

    def prediction_aliases(self) -> Mapping[str, str]:
        return {self.label: "predictions" if self.classes is None else "classes"} if self.label else {}

    def prepare_input(self, data: Any, role: Role) -> Any:
        def one(features: Any, given: Any) -> Any:
            parts = list(map(as_batch, self._encoded(*self._table(features, given, role), {}, report=False)))
            if len(parts) != 1:
                raise ConfigError("a batch is empty, or too large to encode at once. Return the whole table instead.")
            return parts[0]

        training, size = role == "train", self.recipe.batch_size
        batching = {"batch_size": size if training else max(size, _EVAL_BATCH), "shuffle": training}
        whole = functools.partial(self._records, role=role, label_map={})
        return inputs.as_batches(data, whole, one, in_pairs=training and self.batch_norm, **batching)

    def _records(
        self, features: Any, given: Any, role: Role, label_map: Mapping[str, str], options: TableOptions | None = None
    ) -> EncodedTable:
        table, label = self._table(features, given, role, options)
        fitted_here = bool(self.fitted_for) and (role == "train" or table.options.split is not None)
        return EncodedTable(
            table.name, lambda: self._encoded(table, label, label_map, report=True, fitted_here=fitted_here)
        )

    def _table(
        self, source: Any, given: Any, role: Role, options: TableOptions | None = None
    ) -> tuple[Table, str | None]:
        """The table, and its column of labels if `role` needs one."""
        keys = list(dict.fromkeys([*self.features.number_keys, *self.features.text_keys]))
        label = None if role == "predict" else self.label if given is None else _LABELS
        if role != "predict" and label is None:
            raise ConfigError("the input_fn must return (features, labels), or `label` must name a column")
        if isinstance(source, np.ndarray | torch.Tensor):
            if len(keys) != 1:
                raise ConfigError(
                    f"the features are one array, and must be a dictionary or DataFrame with {some(keys)}"
                )
            source = {keys[0]: source}
        if label == _LABELS:
            source = {**inputs.columns_of(source), label: given.to_numpy() if hasattr(given, "columns") else given}
        unlabelled = [name for name in self.layout if name.casefold() != str(self.label).casefold()]
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        expect, layout = [*keys, *filter(None, [label])], [self.layout, unlabelled] if self.layout else ()
        return open_table(source, options, expect=expect, layout=layout), label

    def _encoded(
        self, table: Table, label: str | None, label_map: Mapping[str, str], report: bool, fitted_here: bool = False
    ) -> Iterator[Encoded]:
        numbers, texts = list(self.features.number_keys), list(self.features.text_keys)
        if label:
            (numbers if self.classes is None else texts).append(label)
            numbers += filter(None, [self.weight])
        strangers, unlabelled = Strangers(self.features, fitted_here=fitted_here), 0
        for chunk in table.read(numbers, texts, verbatim=[label] if label and self.classes else []):
            if report:
                strangers.add(chunk)
            encoded: Any = (self.features.encode(chunk),)
            if label:
                targets, known = self._targets(chunk, label, label_map, table.markers)
                encoded += (targets, labels.example_weights(chunk, self.weight)) if self.weight else (targets,)
                if not known.all():
                    unlabelled += int((~known).sum())
                    encoded = nested.map_leaves(lambda array, known=known: array[known], encoded)  # type: ignore[misc]
            yield encoded
        strangers.report(table.name)
        if unlabelled:
            warn(f"{unlabelled:,} rows of {table.name} have no label, and are left out")

    def _targets(
        self, chunk: Chunk, label: str, label_map: Mapping[str, str], markers: frozenset[str]
    ) -> tuple[columns.Array, columns.Array]:
        """The labels, and which rows have one."""
        if self.classes is not None:
            ids = labels.class_ids(chunk, label, self.classes, label_map, markers)
            return ids, ids >= 0
        values = chunk.numbers[label]
        if values.shape[1] != self.label_dimension:
            raise ConfigError(f"a label has {values.shape[1]} values, and label_dimension is {self.label_dimension}")
        return values.astype(np.float32), np.isnan(values).sum(1) == 0

    def check_checkpoint(self, description: Mapping[str, Any], source: str) -> None:
        super().check_checkpoint(description, source)
        if description.get("fitted") not in (None, self._description["fitted"]):
            raise MismatchError(
                f"{source} was trained with other feature columns, vocabularies or scaling than the task has now. If "
                "the training data has changed, the run's resolved.yaml is a config that keeps the fitted ones"
            )

    def describe(self) -> Mapping[str, Any]:
        return self._description

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        named = _named(self.plain())
        fitted = digest(
            [named[key] for key in ("deep", "wide", "label_mean", "label_std", *["knots"] * bool(self.knots))]
        )
        description = {"settings": named, "fitted": fitted, "labels": self.classes and list(self.classes)}
        # Only a task without code of the user's own can be built again from its settings.
        return description | ({"kind": "tabular"} if named == self.plain() else {})

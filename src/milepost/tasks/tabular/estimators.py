"""The ready-made estimators. Each is an ordinary `Estimator` over the `tabular` task."""

from collections.abc import Iterable, Sequence
from typing import Any

from milepost.api.estimator import Estimator
from milepost.datasets.tables import plain_text
from milepost.errors import SettingError
from milepost.settings import Count, Location, validate
from milepost.spec.optimizers import OptimizerSpec
from milepost.spec.specs import RunConfig
from milepost.tasks.tabular.columns import Column, Numeric
from milepost.tasks.tabular.network import ACTIVATIONS
from milepost.tasks.tabular.recipe import Recipe
from milepost.tasks.tabular.task import Tabular

Columns = Iterable[Column] | None
Weight = str | Numeric | None

_DEEP_ONLY = ("hidden_units", "dropout", "batch_norm")
_ARGUMENTS = (
    "label",
    "classes",
    "label_dimension",
    "deep_optimizer",
    "wide_optimizer",
    "batch_size",
    "warm_start_from",
)


class _ReadyMade(Estimator):
    """`input_fn` returns `(features, labels)`, `mp.Batches` over that pair, or an iterable of such pairs.

    Beside Estimator's arguments, each takes `batch_size` for a pair that comes bare, `label` for a table or file that
    holds its labels, and `sparse`, which by default gives large embeddings sparse gradients where the optimizer can.
    """

    def __init__(
        self,
        model_dir: Location | None,
        config: RunConfig | None,
        *,
        deep: Columns = None,
        wide: Columns = None,
        weight_column: Weight,
        activation_fn: Any = "relu",
        dropout: float | None = None,
        sparse: bool | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(weight_column, Numeric) and weight_column != Numeric(weight_column.key):
            raise SettingError("weight_column", "is read as it is", "Give its name, and scale the weights beforehand.")
        unused = () if "deep_optimizer" in settings else _DEEP_ONLY
        given = {**settings, **({"dropout": dropout} if dropout else {})}
        for key in given:
            if key in unused or key not in (*_ARGUMENTS, *_DEEP_ONLY):
                raise SettingError(key, f"is not an argument of {type(self).__name__}")
        own = ("deep_optimizer", "wide_optimizer", "batch_size", "warm_start_from")
        recipe = Recipe(**{key: settings.pop(key) for key in own if key in settings})
        ways = (recipe.deep_optimizer, recipe.wide_optimizer)
        sharded = isinstance(config, RunConfig) and "fsdp" in (config.train_distribute, config.eval_distribute)
        if sparse is None and (sharded or not all(isinstance(way, OptimizerSpec) and way.takes_sparse for way in ways)):
            sparse = False
        task = Tabular.from_mapping(
            {
                "deep": _listed(deep),
                "wide": _listed(wide),
                "weight": weight_column.key if isinstance(weight_column, Numeric) else weight_column,
                "activation": _activation(activation_fn),
                "dropout": dropout or 0.0,
                "sparse": sparse,
                **settings,
            }
        )
        super().__init__(task.trained_by(recipe), config, model_dir=model_dir)


def _listed(columns: Columns) -> list[Column]:
    """A set has another order in every process, and the order decides which weight belongs to which input."""
    if isinstance(columns, Column):
        return [columns]
    return sorted(columns, key=repr) if isinstance(columns, set | frozenset) else list(columns or ())


def _activation(function: Any) -> Any:
    """torch's own by name, so that the run can be opened without the user's code."""
    if str(getattr(function, "__module__", "")).startswith("torch"):
        spelling = str(getattr(function, "__name__", function)).removesuffix("()").replace("_", "").lower()
        named = (name for name in ACTIVATIONS if name.replace("_", "") == spelling)
        return next(named, function() if isinstance(function, type) else function)
    return "linear" if function is None else function


def _classes(n_classes: int | None, label_vocabulary: Iterable[Any] | None) -> list[str]:
    count = validate("n_classes", Count | None, n_classes)
    names = range(count or 2) if label_vocabulary is None else label_vocabulary
    classes = [str(name) if isinstance(name, str) else plain_text(name) for name in names]
    if count not in (None, len(classes)):
        raise SettingError("n_classes", f"is {count}, and label_vocabulary has {len(classes)} names")
    return classes


class DNNClassifier(_ReadyMade):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Columns,
        model_dir: Location | None = None,
        n_classes: int | None = None,
        weight_column: Weight = None,
        label_vocabulary: Iterable[Any] | None = None,
        optimizer: Any = "Adagrad",
        activation_fn: Any = "relu",
        dropout: float | None = None,
        config: RunConfig | None = None,
        warm_start_from: Any = None,
        batch_norm: bool = False,
        **more: Any,
    ) -> None:
        """`n_classes` is by default the length of `label_vocabulary`, or else 2."""
        more |= {"hidden_units": hidden_units, "activation_fn": activation_fn, "dropout": dropout}
        more |= {"batch_norm": batch_norm, "deep_optimizer": optimizer, "warm_start_from": warm_start_from}
        classes = _classes(n_classes, label_vocabulary)
        super().__init__(model_dir, config, deep=feature_columns, weight_column=weight_column, classes=classes, **more)


class DNNRegressor(_ReadyMade):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Columns,
        model_dir: Location | None = None,
        label_dimension: int = 1,
        weight_column: Weight = None,
        optimizer: Any = "Adagrad",
        **more: Any,
    ) -> None:
        """It also takes `activation_fn`, `dropout`, `config`, `warm_start_from` and `batch_norm`, by name."""
        more |= {"hidden_units": hidden_units, "label_dimension": label_dimension, "deep_optimizer": optimizer}
        super().__init__(model_dir, more.pop("config", None), deep=feature_columns, weight_column=weight_column, **more)


class LinearClassifier(_ReadyMade):
    def __init__(
        self,
        feature_columns: Columns,
        model_dir: Location | None = None,
        n_classes: int | None = None,
        weight_column: Weight = None,
        label_vocabulary: Iterable[Any] | None = None,
        optimizer: Any = "Ftrl",
        config: RunConfig | None = None,
        **more: Any,
    ) -> None:
        more |= {"classes": _classes(n_classes, label_vocabulary), "wide_optimizer": optimizer}
        super().__init__(model_dir, config, wide=feature_columns, weight_column=weight_column, **more)


class LinearRegressor(_ReadyMade):
    def __init__(
        self,
        feature_columns: Columns,
        model_dir: Location | None = None,
        label_dimension: int = 1,
        weight_column: Weight = None,
        optimizer: Any = "Ftrl",
        config: RunConfig | None = None,
        **more: Any,
    ) -> None:
        more |= {"label_dimension": label_dimension, "wide_optimizer": optimizer}
        super().__init__(model_dir, config, wide=feature_columns, weight_column=weight_column, **more)


class DNNLinearCombinedRegressor(_ReadyMade):
    """Wide and deep: the sum of a linear model and a deep network, each with its own columns and optimizer."""

    def __init__(
        self,
        model_dir: Location | None = None,
        linear_feature_columns: Columns = None,
        linear_optimizer: Any = "Ftrl",
        dnn_feature_columns: Columns = None,
        dnn_optimizer: Any = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Any = "relu",
        dnn_dropout: float | None = None,
        *,
        weight_column: Weight = None,
        config: RunConfig | None = None,
        **more: Any,
    ) -> None:
        if (deep := _listed(dnn_feature_columns)) and dnn_hidden_units is None:
            raise SettingError("dnn_hidden_units", "is required beside dnn_feature_columns")
        more |= {"hidden_units": dnn_hidden_units or (), "activation_fn": dnn_activation_fn, "dropout": dnn_dropout}
        more |= {"deep_optimizer": dnn_optimizer, "wide_optimizer": linear_optimizer}
        super().__init__(model_dir, config, deep=deep, wide=linear_feature_columns, weight_column=weight_column, **more)


class DNNLinearCombinedClassifier(DNNLinearCombinedRegressor):
    """It takes the regressor's arguments, and the classes."""

    def __init__(
        self, *arguments: Any, n_classes: int | None = None, label_vocabulary: Iterable[Any] | None = None, **more: Any
    ) -> None:
        super().__init__(*arguments, classes=_classes(n_classes, label_vocabulary), **more)

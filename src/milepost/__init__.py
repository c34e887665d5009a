"""Milepost trains a PyTorch model, evaluates every checkpoint, and proves that it is the model that was trained.

Names are imported when first used, so that commands which need no torch start at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from milepost import feature_column as feature_column
    from milepost.api.estimator import Estimator as Estimator
    from milepost.api.estimator import evaluate_run as evaluate_run
    from milepost.api.estimator import train_and_evaluate as train_and_evaluate
    from milepost.api.hooks import DumpParameters as DumpParameters
    from milepost.api.verify import verify as verify
    from milepost.config.load import load_config as load_config
    from milepost.data.batches import Batches as Batches
    from milepost.errors import ConfigError as ConfigError
    from milepost.errors import DamagedError as DamagedError
    from milepost.errors import EvaluationError as EvaluationError
    from milepost.errors import ExportError as ExportError
    from milepost.errors import FormatError as FormatError
    from milepost.errors import Interrupted as Interrupted
    from milepost.errors import MilepostError as MilepostError
    from milepost.errors import MismatchError as MismatchError
    from milepost.errors import NonFiniteError as NonFiniteError
    from milepost.errors import PeerError as PeerError
    from milepost.errors import RunBusyError as RunBusyError
    from milepost.errors import StoreError as StoreError
    from milepost.loading import load as load
    from milepost.report.page.serving import serve_report as serve_report
    from milepost.report.page.writing import write_report as write_report
    from milepost.run.best import best as best
    from milepost.run.checkpoints import Checkpoint as Checkpoint
    from milepost.run.locate import checkpoints as checkpoints
    from milepost.run.ranking import status as status
    from milepost.run.records import Result as Result
    from milepost.run.rules import EarlyStopping as EarlyStopping
    from milepost.run.rules import KeepBest as KeepBest
    from milepost.run.statistics.comparison import compare as compare
    from milepost.session.own_loop.session import Session as Session
    from milepost.slim.settings import Distill as Distill
    from milepost.slim.settings import Prune as Prune
    from milepost.slim.settings import Quantize as Quantize
    from milepost.slim.settings import Sparsify as Sparsify
    from milepost.slim.wrapping import slimmed as slimmed
    from milepost.spec.exporters import BestExporter as BestExporter
    from milepost.spec.exporters import Exporter as Exporter
    from milepost.spec.exporters import FinalExporter as FinalExporter
    from milepost.spec.exporters import LatestExporter as LatestExporter
    from milepost.spec.hooks import Context as Context
    from milepost.spec.hooks import Hook as Hook
    from milepost.spec.optimizers import OptimizerSpec as OptimizerSpec
    from milepost.spec.optimizers import ScheduleSpec as ScheduleSpec
    from milepost.spec.serving import Serving as Serving
    from milepost.spec.specs import EvalSpec as EvalSpec
    from milepost.spec.specs import RunConfig as RunConfig
    from milepost.spec.specs import TrainSpec as TrainSpec
    from milepost.spec.task import ConfigData as ConfigData
    from milepost.spec.task import EvalOutput as EvalOutput
    from milepost.spec.task import Loss as Loss
    from milepost.spec.task import Step as Step
    from milepost.spec.task import Task as Task
    from milepost.state.diff import diff as diff
    from milepost.state.weights import fingerprint as fingerprint
    from milepost.sweeping.driver import sweep as sweep
    from milepost.tasks.tabular.estimators import DNNClassifier as DNNClassifier
    from milepost.tasks.tabular.estimators import DNNLinearCombinedClassifier as DNNLinearCombinedClassifier
    from milepost.tasks.tabular.estimators import DNNLinearCombinedRegressor as DNNLinearCombinedRegressor
    from milepost.tasks.tabular.estimators import DNNRegressor as DNNRegressor
    from milepost.tasks.tabular.estimators import LinearClassifier as LinearClassifier
    from milepost.tasks.tabular.estimators import LinearRegressor as LinearRegressor
    from milepost.tracking.hooks import MLflow as MLflow
    from milepost.tracking.hooks import WandB as WandB
    from milepost.watching.watcher import watch as watch

_NAMES = {
    "data.batches": "Batches",
    "errors": "ConfigError DamagedError EvaluationError ExportError FormatError Interrupted MilepostError "
    "MismatchError NonFiniteError PeerError RunBusyError StoreError",
    "api.estimator": "Estimator evaluate_run train_and_evaluate",
    "api.hooks": "DumpParameters",
    "api.verify": "verify",
    "loading": "load",
    "report.page.serving": "serve_report",
    "report.page.writing": "write_report",
    "session.own_loop.session": "Session",
    "slim.settings": "Distill Prune Quantize Sparsify",
    "slim.wrapping": "slimmed",
    "spec.exporters": "BestExporter Exporter FinalExporter LatestExporter",
    "spec.hooks": "Context Hook",
    "spec.optimizers": "OptimizerSpec ScheduleSpec",
    "spec.serving": "Serving",
    "spec.specs": "EvalSpec RunConfig TrainSpec",
    "spec.task": "ConfigData EvalOutput Loss Step Task",
    "state.diff": "diff",
    "state.weights": "fingerprint",
    "run.best": "best",
    "run.checkpoints": "Checkpoint",
    "run.locate": "checkpoints",
    "run.statistics.comparison": "compare",
    "run.records": "Result",
    "run.rules": "EarlyStopping KeepBest",
    "run.ranking": "status",
    "config.load": "load_config",
    "sweeping.driver": "sweep",
    "tracking.hooks": "MLflow WandB",
    "tasks.tabular.estimators": "DNNClassifier DNNLinearCombinedClassifier DNNLinearCombinedRegressor DNNRegressor "
    "LinearClassifier LinearRegressor",
    "watching.watcher": "watch",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("milepost")
        if name == "feature_column":
            return importlib.import_module("milepost.feature_column")
        if name not in _HOMES:
            raise AttributeError(f"module 'milepost' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"milepost.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, "feature_column"})

"""`Experiment`: all that one call asks for. Python, a config and every role of a job work from the same value."""

import dataclasses
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from milepost.errors import ConfigError, some
from milepost.run.directory import Run
from milepost.runtime.distributed.environment import find_placement
from milepost.settings import Location
from milepost.spec.hooks import Hook
from milepost.spec.sets import EDITION
from milepost.spec.specs import EvalSpec, RunConfig, TrainSpec
from milepost.spec.task import Task
from milepost.storage.opening import open_files
from milepost.storage.retries import without_secrets

TEST = "test"
"""The name of the test set's one result."""


@dataclass(frozen=True)
class Experiment:
    task: Task
    config: RunConfig
    train_spec: TrainSpec | None = None
    """None where Milepost's loop is not the one that trains."""
    eval_specs: Sequence[EvalSpec] = ()
    _: KW_ONLY
    test_spec: EvalSpec | None = None
    """Scored once, on the best checkpoint, when training has ended."""
    overwrite: bool = False
    pause_after: float | None = None
    """A share of the run's length, at which this call ends. The schedule still spans the whole."""
    hooks: Sequence[Hook] = ()
    """Of a user's loop, which has no `train_spec` to hold them."""
    resolved: str | None = None
    """For a YAML config: the same with every default, base and override filled in, and absolute paths."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """For a Python config: those that its `experiment` was called with, as text."""
    eval_sets: Mapping[str, Any] = field(default_factory=dict)
    """For a YAML config: the `path` and `options` of what each evaluation reads."""
    edition: int = EDITION
    """For a YAML config: that of the rules by which its run reads data."""

    def __post_init__(self) -> None:
        if not isinstance(self.train_spec, TrainSpec | None):
            raise ConfigError(f"train_spec must be a TrainSpec, not {type(self.train_spec).__name__}")
        object.__setattr__(self, "eval_specs", listed(self.eval_specs))
        if self.test_spec is not None:
            object.__setattr__(self, "test_spec", _as_test(self.test_spec, self.eval_specs))

    @property
    def training(self) -> TrainSpec:
        if self.train_spec is None:
            raise ConfigError("train_spec must be a TrainSpec, not None")
        return self.train_spec

    @property
    def training_hooks(self) -> Sequence[Hook]:
        return (self.train_spec.hooks or ()) if self.train_spec else self.hooks

    def run(self) -> Run:
        return Run(str(self.config.model_dir))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def _as_test(spec: EvalSpec, others: Sequence[EvalSpec]) -> EvalSpec:
    if not isinstance(spec, EvalSpec):
        raise ConfigError(f"the test set must be one EvalSpec, not {type(spec).__name__}")
    if spec.all_exporters or spec.metrics_in_use():
        raise ConfigError("a test set chooses nothing, so it takes no exporters, keep_best, early_stopping or plateau")
    if TEST in (other.label.lower() for other in others):
        raise ConfigError(f"the test set's result is named {TEST}, so the evaluation needs another name")
    return dataclasses.replace(spec, name=TEST)


def located(config: RunConfig, model_dir: Location | None = None) -> RunConfig:
    """With its `model_dir` as an absolute path or a URL. By default it is the job's, or else a new temporary folder."""
    if model_dir and config.model_dir and str(model_dir) != str(config.model_dir):
        raise ConfigError(without_secrets(f"model_dir is given twice, as {model_dir} and as {config.model_dir}"))
    if not (location := model_dir or config.model_dir or find_placement().model_dir):
        location = f"{tempfile.gettempdir()}/milepost-{uuid.uuid4().hex[:12]}"
    return dataclasses.replace(config, model_dir=open_files(location).url())


def listed(eval_spec: EvalSpec | Sequence[EvalSpec] | None) -> list[EvalSpec]:
    specs: list[Any] = (
        list(eval_spec) if isinstance(eval_spec, list | tuple) else [] if eval_spec is None else [eval_spec]
    )
    if wrong := [type(spec).__name__ for spec in specs if not isinstance(spec, EvalSpec)]:
        raise ConfigError(f"eval_spec must be an EvalSpec or a list of them, not {some(wrong)}")
    exporters = [exporter.name for spec in specs for exporter in spec.all_exporters]
    for what, names in (("evaluations", [spec.label for spec in specs]), ("exporters", exporters)):
        # Some file systems do not tell `Val` from `val`.
        if repeated := {name for name in names if [other.lower() for other in names].count(name.lower()) > 1}:
            raise ConfigError(f"two {what} have the name {some(sorted(repeated))}. Give each its own.")
    return specs

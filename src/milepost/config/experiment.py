"""What a config comes to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from milepost.api.estimator import Estimator
from milepost.config.data_sets import DataSet
from milepost.config.nodes import Node
from milepost.errors import ConfigError
from milepost.loading import task_of
from milepost.run.checkpoints import Checkpoint
from milepost.spec.specs import EvalSpec, RunConfig, TrainSpec
from milepost.spec.task import Task, overrides
from milepost.state.proof import seed_of


@dataclass(frozen=True)
class Experiment:
    estimator: Estimator
    train_spec: TrainSpec | None
    eval_specs: Sequence[EvalSpec]
    resolved: str | None = None
    """For a YAML config: the same with every default, base and override filled in, and absolute paths."""
    eval_sets: Mapping[str, DataSet] = field(default_factory=dict)
    """For a YAML config: what each evaluation reads."""


def saved_experiment(checkpoint: Checkpoint, model_dir: str) -> Experiment:
    """With no config: from what a built-in task has saved of itself, which names no data."""
    task = task_of(checkpoint, "Name its config with --config.")
    return Experiment(Estimator(task, RunConfig(model_dir, seed=seed_of(checkpoint))), None, [])


def check_replacements(task: Task, entries: Mapping[str, Node], settings: Mapping[str, Any]) -> None:
    """`optimizer: {lr: 0.1}` reads like a change of rate, but would swap a task's own optimizer for AdamW."""
    for key, method in (("optimizer", "build_optimizer"), ("schedule", "build_scheduler")):
        if isinstance(settings.get(key), dict) and "name" not in settings[key] and overrides(task, method):
            raise ConfigError(
                f"train.{key} replaces the task's {method} as a whole, so it needs a name ({entries[key].place})"
            )

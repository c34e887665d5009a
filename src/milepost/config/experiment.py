"""What YAML and Python configs share."""

from collections.abc import Mapping
from typing import Any

from milepost.api.estimator import Estimator
from milepost.config.nodes import Node
from milepost.errors import ConfigError
from milepost.loading import task_of
from milepost.run.checkpoints import Checkpoint
from milepost.spec.experiment import Experiment
from milepost.spec.specs import RunConfig
from milepost.spec.task import Task, overrides
from milepost.state.proof import seed_of


def saved_experiment(checkpoint: Checkpoint, model_dir: str) -> Experiment:
    """With no config: from what a built-in task has saved of itself, which names no data."""
    task = task_of(checkpoint, "Name its config with --config.")
    return Experiment(task, RunConfig(model_dir, seed=seed_of(checkpoint)))


def estimator_of(experiment: Experiment) -> Estimator:
    return Estimator(experiment.task, experiment.config)


def check_replacements(task: Task, entries: Mapping[str, Node], settings: Mapping[str, Any]) -> None:
    """`optimizer: {lr: 0.1}` reads like a change of rate, but would swap a task's own optimizer for AdamW."""
    for key, method in (("optimizer", "build_optimizer"), ("schedule", "build_scheduler")):
        if isinstance(settings.get(key), dict) and "name" not in settings[key] and overrides(task, method):
            raise ConfigError(
                f"train.{key} replaces the task's {method} as a whole, so it needs a name ({entries[key].place})"
            )

"""What a config comes to."""

from collections.abc import Sequence
from dataclasses import dataclass

from milepost.estimator.estimator import Estimator
from milepost.spec.specs import EvalSpec, TrainSpec


@dataclass(frozen=True)
class Experiment:
    estimator: Estimator
    train_spec: TrainSpec | None
    eval_specs: Sequence[EvalSpec]
    resolved: str | None = None
    """For a YAML config: the same with every default, base and override filled in, and absolute paths."""

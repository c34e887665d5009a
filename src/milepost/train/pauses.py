"""Where a sweep's rung falls in a run."""

import math
from dataclasses import dataclass

from milepost.spec.experiment import Experiment

_NEAR = 0.75


@dataclass(frozen=True)
class Pause:
    """After whichever comes first."""

    steps: float = math.inf
    epochs: float = math.inf


def pause_of(experiment: Experiment, length: int | None, epoch_steps: int | None) -> Pause:
    """At a scheduled save if one falls shortly before, so that the run has the very checkpoints of an unpaused one."""
    share, config, epochs = experiment.pause_after, experiment.config, experiment.training.max_epochs
    if share is None:
        return Pause()
    if length is None:
        return Pause(epochs=math.ceil(share * epochs) if epochs else math.inf)
    step = max(round(share * length), 1)
    every = config.save_checkpoints_steps or (config.save_checkpoints_epochs or 0) * (epoch_steps or 0)
    if not every or (saves := step // every) * every < _NEAR * step:
        return Pause(steps=step)
    by_epochs = config.save_checkpoints_epochs
    return Pause(epochs=saves * by_epochs) if by_epochs else Pause(steps=saves * every)

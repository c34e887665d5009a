"""How the trainers of a job hold the model and merge their updates. One is passed in when the state is built."""

from torch import nn

from milepost.data.base import Source
from milepost.errors import ConfigError
from milepost.runtime import devices, randomness
from milepost.runtime.distributed import replicas, sharding
from milepost.runtime.distributed.group import ALONE, Group
from milepost.spec.experiment import Experiment
from milepost.train import parallel
from milepost.train.update import Updater, UpdateSetup


class Strategy:
    """One process."""

    name = "none"
    sharded = False
    drives_schedule = True
    """Whether this process steps the schedulers, and so needs the results that a plateau scheduler follows."""

    def __init__(self, group: Group = ALONE) -> None:
        self.group, self.rank, self.ranks = group, group.rank, group.size

    def check(self, experiment: Experiment, source: Source) -> None:
        """Refuse what this way of training cannot do."""

    def prepare_model(self, experiment: Experiment, model: nn.Module, step: int) -> None:
        """The model has its weights, and is about to get its optimizers."""

    def updater(self, setup: UpdateSetup, check_every: int) -> Updater:
        return Updater(setup, check_every)

    def synchronize(self) -> None:
        """Before a save: fetch whatever other processes hold of the weights, the optimizers and the average."""

    def release(self) -> None:
        """Training is over."""


class DataParallel(Strategy):
    """Every rank holds the whole model."""

    name = "ddp"

    def check(self, experiment: Experiment, source: Source) -> None:
        source.compare_ranks()
        if self.sharded and experiment.training.freeze_last_steps:
            raise ConfigError("freeze_last_steps does not work under fsdp")

    def prepare_model(self, experiment: Experiment, model: nn.Module, step: int) -> None:
        group, device = self.group, devices.choose_device(experiment.config.device)
        if not step:
            replicas.copy_from_chief(model, group)
        if self.sharded:
            sharding.shard(model, experiment.task.shard_units(model), group, device)
        if not group.chief:  # Or dropout would draw the same masks on every rank.
            randomness.seed_all(randomness.derive(experiment.config.seed, group.rank, step), device)

    def updater(self, setup: UpdateSetup, check_every: int) -> Updater:
        return (parallel.Sharded if self.sharded else parallel.Replicated)(self.group, setup, check_every)


class FullySharded(DataParallel):
    """Every rank holds a shard of each parameter."""

    name = "fsdp"
    sharded = True


def strategy_for(experiment: Experiment, group: Group) -> Strategy:
    if group.size == 1:
        return Strategy()
    return (FullySharded if experiment.config.train_distribute == "fsdp" else DataParallel)(group)

"""A learner that is one of several ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from milepost.errors import ConfigError
from milepost.notices import warn
from milepost.runtime import randomness
from milepost.runtime.distributed import sharding
from milepost.state import weights
from milepost.train import parallel
from milepost.train.learner import Learner
from milepost.train.update import Updater


class RankLearner(Learner):
    """A checkpoint's own state is the chief's. Each other rank's stands beside it, for a resume on as many ranks."""

    def _check(self) -> None:
        self.source.compare_ranks()
        if self.sharded and self.spec.freeze_last_steps:
            raise ConfigError("freeze_last_steps does not work under fsdp")

    def _prepare_model(self) -> None:
        if not self.step:
            parallel.copy_from_chief(self.model, self.group)
        if self.sharded:
            sharding.shard(self.model, self.task.shard_units(self.model), self.group, self.device)
        if not self.group.chief:  # Or dropout would draw the same masks on every rank.
            randomness.seed_all(randomness.derive(self.config.seed, self.group.rank, self.step), self.device)

    def _build_updater(self, *arguments: Any) -> Updater:
        return (parallel.Sharded if self.sharded else parallel.Replicated)(self.group, *arguments)

    def _own_share(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        others = state.get("ranks", ())
        if len(others) + 1 != self.group.size:
            if state["facts"]["settings"].get("per_rank"):
                warn("the ranks' own streams cannot be divided anew, so some examples are repeated or left out")
            return state if self.group.chief else {**state, "random": None}
        if self.group.chief:
            return state
        own = others[self.group.rank - 1]
        weights.assign(self.model, own["buffers"])
        return {**state, **own}

    def advance(self, stopping: Callable[[], bool] = lambda: False) -> bool:
        return super().advance()  # No rank may leave a step alone, even for data that a signal has killed.

    def state_to_save(self) -> dict[str, Any]:
        own = {} if self.group.chief else self._own_state() | {"task": self.task_state(), "buffers": self._buffers()}
        if not self.sharded:
            parallel.check_replicas(self.model, self.group)
        return self.state_dict() | {"ranks": self.group.collect(own)[1:]}

    def _buffers(self) -> dict[str, torch.Tensor]:
        state = self.model.state_dict(keep_vars=True).items()
        return {weights.plain_name(name): item for name, item in state if not isinstance(item, torch.nn.Parameter)}

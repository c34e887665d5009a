"""Counting a loop's updates from its optimizers, so that it need not report them."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from milepost.errors import ConfigError
from milepost.session.context import TrainingContext
from milepost.session.own_loop.entries import Entries
from milepost.state.optimizer_state import parameters_in


class UpdateCounter:
    """Optimizers that each step once on a batch make one update together, as a GAN's two do."""

    def __init__(self, entries: Entries, ctx: TrainingContext) -> None:
        self._entries, self._ctx, self._thread = entries, ctx, threading.get_ident()
        wrapped = (item for each in entries.optimizers.values() for item in (each, *vars(each).values()))
        self._known = {id(item) for item in wrapped if isinstance(item, Optimizer)}
        self._stepped: set[int] = set()
        self._began: set[int] = set()
        self._strangers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._batch, self._paused = 0, False
        self.in_a_loop = False
        """Whether the program has begun a loop of the session's."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A score function may train something of its own, such as a linear probe."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def next_batch(self) -> None:
        self._stepped.clear()
        self._batch += 1

    def _before(self, optimizer: Optimizer, *_: Any) -> None:
        if id(optimizer) in self._known:
            if not self.in_a_loop:
                raise ConfigError(
                    "an optimizer is stepped before any loop over session.batches or session.epochs. The session "
                    "saves and resumes only there: `for batch in session.batches(loader):`"
                )
            self._began.add(id(optimizer))
        elif not self._paused and threading.get_ident() == self._thread:
            self._check_stranger(optimizer)

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if (key := id(optimizer)) in self._began:  # A subclass that calls its parent's step comes here twice.
            self._began.remove(key)
            if not self._stepped or key in self._stepped:
                self._stepped.clear()
                self._ctx.step += 1
            self._stepped.add(key)

    def _check_stranger(self, optimizer: Optimizer) -> None:
        """One that lives for a single batch and moves only tensors of its own, as an attack's does, has no state."""
        if optimizer in self._strangers:
            lasting = self._strangers[optimizer] != self._batch
        else:
            self._strangers[optimizer] = self._batch
            lasting = not set(map(id, self._entries.parameters().values())).isdisjoint(
                map(id, parameters_in(optimizer))
            )
        if lasting:
            raise ConfigError(
                f"an optimizer ({type(optimizer).__name__}) is stepped that was not handed in, so a resumed run would "
                'lose its state. Add it, and any module that it trains, to the Session: state={"optimizer": optimizer}.'
            )

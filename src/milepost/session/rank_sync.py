"""The time and the wish to stop, the same on every rank, so that all of them save and stop at one step."""

import time

from milepost.runtime.distributed.group import Group
from milepost.runtime.signals import StopSignals
from milepost.session.context import TrainingContext

_GAP_SECS = 0.2
_MOST_STEPS_APART = 32


class RankSync:
    """Ranks compare notes about five times a second, and after every step if a hook might ask to stop."""

    def __init__(self, group: Group, signals: StopSignals, ctx: TrainingContext, *, each_step: bool) -> None:
        self._group, self._signals, self._ctx = group, signals, ctx
        self._most_apart = 1 if each_step else _MOST_STEPS_APART
        self._time, self._steps, self._apart = 0.0, 0, 1
        self._signalled = self._save_asked = False
        self.now()

    def signalled(self) -> bool:
        return self._signals.pending() if self._group.size == 1 else self._signalled

    def save_asked(self) -> bool:
        return self._ctx.save_request if self._group.size == 1 else self._save_asked

    def beat(self) -> float:
        """After a step: the time when the ranks last agreed on it."""
        if self._group.size == 1:
            return time.monotonic()
        self._steps += 1
        if self._steps >= self._apart:
            before, steps = self._time, self._steps
            pace = (self.now() - before) / steps
            self._apart = max(1, min(int(_GAP_SECS / (pace + 1e-9)), 2 * self._apart, self._most_apart))
        return self._time

    def now(self) -> float:
        """The chief's clock. Every rank must ask."""
        group, ctx = self._group, self._ctx
        own = (
            time.monotonic() * group.chief,
            self._signals.received or 0,
            ctx.stop_request is not None,
            ctx.save_request,
        )
        self._time, signal, asked, save = group.all_max(*own)
        self._save_asked = bool(save)
        self._steps = 0
        if signal:
            self._signals.received, self._signalled = int(signal), True
        if asked:
            ctx.stop_request = next(reason for reason in group.gather(ctx.stop_request) if reason is not None)
        return self._time

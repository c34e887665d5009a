"""One process's training hooks: those to call around a step, and those whose state is saved."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from milepost.errors import ConfigError
from milepost.notices import warn
from milepost.spec.hooks import Context, Hook
from milepost.spec.task import Task, overrides


def check_state_methods(owner: object) -> None:
    """`Task`'s own two do nothing, and so do not count."""
    defined = {
        name
        for holder in (owner, *type(owner).__mro__)
        if holder is not Task
        for name in getattr(holder, "__dict__", ())
    }
    if ("state_dict" in defined) != ("load_state_dict" in defined):
        raise ConfigError(f"{type(owner).__name__} must define both state_dict and load_state_dict, or neither")


class Hooks(list[Hook]):
    def __init__(self, hooks: Iterable[Hook], *, chief: bool) -> None:
        super().__init__(hook for hook in hooks if chief or not hook.chief_only)
        for hook in self:
            check_state_methods(hook)
        self.before_step, self.after_step = self.overridden("before_step"), self.overridden("after_step")

    def overridden(self, *points: str) -> list[Callable[[Context], None]]:
        return [getattr(hook, point) for hook in self for point in points if overrides(hook, point, Hook)]

    def _stateful(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        counts: collections.Counter[str] = collections.Counter()
        for hook in self:
            if hasattr(hook, "state_dict"):
                counts[name := type(hook).__name__] += 1
                found[name if counts[name] == 1 else f"{name} {counts[name]}"] = hook
        return found

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any], source: str) -> None:
        for name, hook in self._stateful().items():
            if name in state:
                hook.load_state_dict(state[name])
            else:
                warn(f"the hook {name} has no state in {source}, and starts afresh")

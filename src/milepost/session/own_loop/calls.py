"""Taking the probe from a call that the loop makes to its model."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from milepost.data import nested
from milepost.state.plain_model import unwrapped


class CallRecorder:
    """A model that is never called itself, such as a `ModuleDict`, is probed through the calls to its parts."""

    def __init__(self, handed: nn.Module) -> None:
        self.call: tuple[Any, Any] | None = None
        self._traced = False
        self._parts: dict[str, tuple[Any, Any]] = {}
        hookable = [
            (name, part) for name, part in _parts(unwrapped(handed)) if not isinstance(part, torch.jit.ScriptModule)
        ]
        self._hooks = [
            part.register_forward_pre_hook(functools.partial(self._note_part, name), with_kwargs=True)
            for name, part in hookable
        ]
        if not isinstance(handed, torch.jit.ScriptModule):
            self._hooks.append(handed.register_forward_pre_hook(self._note, with_kwargs=True, prepend=True))

    def __deepcopy__(self, memo: Any) -> "CallRecorder":
        return self  # The loop may copy its model, hooks and all.

    def _note(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.call = args, kwargs
        if torch.compiler.is_compiling():
            self._traced = True

    def _note_part(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():  # Keeping an intermediate value would change the compiled graph.
            self._parts.setdefault(name, (args, kwargs))

    def recipes(self, examples: int) -> list[dict[str, Any]]:
        """A few examples of each call, or else the whole of it, for arguments that cannot be cut by example."""
        calls = {"": self.call} if self.call else self._parts
        cut = [[name, *_first(call, examples)] for name, call in calls.items()]
        whole = [[name, *call] for name, call in calls.items()]
        return [{"batch": batch, "calls": "model"} for batch in (cut, whole) if batch]

    def clear(self) -> None:
        self.call, self._parts = None, {}

    def stop(self) -> None:
        """Hooks that were compiled in stay until `close`, or the model would be compiled again."""
        self.clear()
        if not self._traced:
            self.close()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", child


def _first(call: tuple[Any, Any], examples: int) -> tuple[Any, Any]:
    args, kwargs = call
    fields = {**dict(enumerate(args)), **kwargs}
    size = nested.count(fields) or 0
    taken = nested.take(fields, 0, examples, size) if size > examples else fields
    return tuple(taken[at] for at in range(len(args))), {key: taken[key] for key in kwargs}

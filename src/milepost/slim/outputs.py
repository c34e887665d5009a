"""What a model, or a part of it, gives while a task works on a batch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from milepost.data import nested


class _Complete(BaseException):
    """The task's own `except Exception` must not catch it."""


@contextlib.contextmanager
def outputs_of(modules: Sequence[nn.Module], *, only: bool = False) -> Iterator[list[list[torch.Tensor]]]:
    """Each module's float outputs at its first call. With `only`, the block ends as soon as all are there."""
    found: list[list[torch.Tensor]] = [[] for _ in modules]

    def note(module: nn.Module, _: Any, output: Any) -> None:
        # A copy, since the next layer may work in place.
        for own in (own for own, each in zip(found, modules, strict=True) if each is module and not own):
            own += [tensor.clone() for tensor in floats_in(getattr(output, "logits", output))]
        if only and all(found):
            raise _Complete

    with contextlib.ExitStack() as stack, contextlib.suppress(_Complete):
        for module in dict.fromkeys(modules):
            stack.enter_context(module.register_forward_hook(note))
        yield found


def floats_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in nested.leaves(value) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]

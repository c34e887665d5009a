"""Which modules are in train mode and which parameters learn. Hooks change both to freeze and thaw."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from torch import nn


def modes_of(model: nn.Module) -> dict[str, bool]:
    modules = {name: module.training for name, module in model.named_modules()}
    return modules | {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def set_modes(model: nn.Module, modes: Mapping[str, bool]) -> None:
    for name, module in model.named_modules():
        module.training = modes.get(name, module.training)
    for name, parameter in model.named_parameters():
        if name in modes and modes[name] != parameter.requires_grad:
            parameter.requires_grad_(modes[name])


@contextlib.contextmanager
def kept_modes(models: Iterable[nn.Module]) -> Iterator[None]:
    before = [(model, modes_of(model)) for model in models]
    try:
        yield
    finally:
        for model, modes in before:
            set_modes(model, modes)

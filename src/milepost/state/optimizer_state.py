"""An optimizer's state, in and out of checkpoints."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from milepost.runtime.distributed import sharding


def parameters_in(optimizer: Optimizer) -> list[torch.Tensor]:
    return [item for group in optimizer.param_groups for item in group["params"]]


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def kind_of(optimizer: Optimizer) -> str:
    sizes = " + ".join(str(len(group["params"])) for group in optimizer.param_groups)
    return f"{type(optimizer).__name__} over {sizes} tensors"


def load_optimizer(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    optimizer.load_state_dict(_divided(state, optimizer))
    for parameter, own in optimizer.state.items():
        for name, value in own.items() if isinstance(parameter, torch.Tensor) else ():
            own[name] = laid_out_as(parameter, value)


def laid_out_as(parameter: torch.Tensor, value: Any) -> Any:
    """Files are row-major. Fused kernels walk raw memory, so what belongs to a parameter must be laid out as it is."""
    alike = isinstance(value, torch.Tensor) and not value.is_sparse and value.shape == parameter.shape
    if alike and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value


def _divided(state: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Checkpoints hold whole tensors, whatever the number of ranks. State is sharded as its parameter is."""
    parameters = parameters_in(optimizer)
    numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
    if not any(map(sharding.is_sharded, parameters)):
        return dict(state)
    like = dict(zip(numbers, parameters, strict=True))
    own = {
        number: {name: sharding.divided(value, like[number]) for name, value in entries.items()}
        for number, entries in state["state"].items()
    }
    return {**state, "state": own}


def switchable(optimizers: Iterable[Any]) -> list[Any]:
    """The schedule-free ones that are in train mode. Their `eval()` moves the weights to the point that counts."""
    inner = (getattr(item, "optimizer", item) for item in optimizers)  # Accelerate's has both methods, for any.
    return [
        item
        for item in inner
        if all(callable(getattr(item, method, None)) for method in ("eval", "train"))
        and getattr(item, "train_mode", item.param_groups[0].get("train_mode", True))
    ]


@contextlib.contextmanager
def in_eval_mode(optimizer: Any) -> Iterator[None]:
    optimizer.eval()
    yield
    optimizer.train()

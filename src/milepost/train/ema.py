"""An exponential moving average of the weights."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from milepost.runtime.distributed import sharding
from milepost.state import weights
from milepost.state.tensor_files import Tensors

_Place = tuple[Mapping[str, Any], str]


class Average:
    """Averages the floating-point parameters and buffers. Everything else in the model is taken as it is."""

    def __init__(self, model: nn.Module, decay: float, warmup: bool, *, spare_frozen: bool = False) -> None:
        """With `spare_frozen`, a frozen parameter is taken as it is too, until it thaws."""
        self._model, self._decay, self._warmup = model, decay, warmup
        self._updates = 0
        saved = weights.weights_of(model)
        # A module may replace a buffer instead of writing to it, so each is looked up anew in its owner's table.
        self._places: list[_Place] = []
        self._averages: list[torch.Tensor] = []
        self._index: dict[str, int] = {}
        self._spared: dict[str, _Place] = {}
        places = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    name = weights.plain_name(f"{prefix}.{key}".lstrip("."))
                    if tensor is None or name not in saved or not tensor.is_floating_point():
                        continue
                    if spare_frozen and isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                        self._spared[name] = table, key
                    elif sharding.local(tensor).isfinite().all():
                        places[name] = table, key
        self._begin(places)

    def _begin(self, places: Mapping[str, _Place]) -> None:
        tied: dict[int, int] = {}
        for name, (table, key) in places.items():
            if id(tensor := table[key]) not in tied:
                tied[id(tensor)] = len(self._averages)
                self._places.append((table, key))
                # In half precision, a step of a thousandth of a difference would round to nothing.
                wide = torch.promote_types(tensor.dtype, torch.float32)
                self._averages.append(sharding.local(tensor).detach().to(wide, copy=True))
            self._index[name] = tied[id(tensor)]
            self._spared.pop(name, None)

    def take_thawed(self) -> None:
        """Before an update, so that their averages begin where they stood while frozen."""
        self._begin({name: (table, key) for name, (table, key) in self._spared.items() if table[key].requires_grad})

    @torch.no_grad()
    def update(self) -> None:
        self._updates += 1
        decay = min(self._decay, (1 + self._updates) / (10 + self._updates)) if self._warmup else self._decay
        current = []
        for index, (table, key) in enumerate(self._places):
            tensor, average = sharding.local(table[key]), self._averages[index]
            current.append(tensor if tensor.dtype == average.dtype else tensor.to(average.dtype))
            if tensor.shape != average.shape:
                self._averages[index] = current[-1].clone()
        torch._foreach_lerp_(self._averages, current, 1 - decay)

    def weights(self, raw: Tensors) -> dict[str, torch.Tensor]:
        return {
            name: self._of(name, tensor, tensor.dtype) if name in self._index else tensor
            for name, tensor in raw.items()
        }

    def _of(self, name: str, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return sharding.from_local(self._averages[self._index[name]].to(dtype), like)

    def state_dict(self) -> dict[str, object]:
        """Only what the checkpoint's averaged weights do not hold already."""
        raw = weights.weights_of(self._model)
        dtypes = {name: self._averages[at].dtype for name, at in self._index.items()}
        wide = {name: self._of(name, raw[name], dtype) for name, dtype in dtypes.items() if raw[name].dtype != dtype}
        known = {*self._index, *self._spared}
        unaveraged = [name for name, tensor in raw.items() if tensor.is_floating_point() and name not in known]
        return {"updates": self._updates, "wide": wide, "unaveraged": unaveraged, "spared": list(self._spared)}

    def restore(
        self, updates: int, averaged: Tensors, unaveraged: Collection[str] = (), spared: Collection[str] = ()
    ) -> None:
        """An observer's range starts infinite, and so is `unaveraged` even though it is finite by now."""
        self._updates, raw = updates, weights.weights_of(self._model)
        self._begin({name: place for name, place in self._spared.items() if name not in spared})
        self._index = {name: index for name, index in self._index.items() if name not in unaveraged}
        for name, index in self._index.items():
            if name in averaged:
                self._averages[index].copy_(sharding.local(sharding.divided(averaged[name], raw[name])))

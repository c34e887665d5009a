"""`Serving`: the call that an export holds, as a graph from named tensors to named tensors."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import nn

from milepost.data import nested
from milepost.errors import ConfigError, did_you_mean

BATCH = "batch"

Feed = Mapping[str, torch.Tensor]
Runtime = Callable[[Feed], Sequence[torch.Tensor]]
"""An exported file, loaded."""


class _Called(BaseException):
    """Ends the task's work once its call is known. The task's own `except Exception` must not catch it."""


@dataclass(frozen=True)
class Serving:
    """A module, and an example of a call to it. Tensors among the arguments become inputs, and the rest constants."""

    module: nn.Module
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    inputs: Sequence[str] = ()
    """A name for each tensor, in order. By default, that of its argument or key."""
    outputs: Sequence[str] = ()
    axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """By input, the names of the axes whose size is free. `batch` is the first one, unless it is named elsewhere."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """More for `metadata.json`."""
    int8: bool = False
    """The module rounds its own weights and activations to 8 bits, so ONNX can store them so."""

    tolerances: ClassVar[tuple[float, float]] = (1e-4, 0.1)
    """The largest `gap` of a float export, and of an int8 one."""

    @classmethod
    def of(cls, module: nn.Module, work: Callable[[], object], **settings: Any) -> Self | None:
        """The first call that `work` makes to `module`."""

        def note(*args: Any, **kwargs: Any) -> None:
            raise _Called(args, kwargs)

        try:
            with replaced(module, forward=note), torch.no_grad():
                work()
        except _Called as call:
            return cls(module, *call.args, **settings)
        return None

    def feeds(self) -> list[Feed]:
        """The example, as the inputs of one or more calls of the graph."""
        found = _tensors((self.args, self.kwargs))
        if not found:
            raise ConfigError(
                f"{type(self.module).__name__} is called without any tensor, so it has no input to export"
            )
        parameters = list(inspect.signature(self.module.forward).parameters)
        named = {(parameters[at : at + 1] or ["input"])[0] + " " * at: item for at, item in enumerate(self.args)}
        names = self.inputs or _names({**named, **self.kwargs}, "input")
        return [dict(zip(_counted(names, found, "inputs"), found, strict=True))]

    def free_axes(self, feed: Feed) -> dict[str, dict[int, str]]:
        """A tensor of another length than the first is taken to be shared by all examples."""
        if unknown := [name for name in self.axes if name not in feed]:
            raise ConfigError(f"axes names {unknown[0]!r}, which is no input. {did_you_mean(unknown[0], feed)}")
        count = next((len(tensor) for tensor in feed.values() if tensor.ndim), None)
        found = {name: dict(self.axes.get(name, {})) for name in feed}
        for name, tensor in feed.items():
            if BATCH not in found[name].values() and tensor.ndim and len(tensor) == count:
                found[name].setdefault(0, BATCH)
        return found

    def graph(self) -> nn.Module:
        """What is traced: it takes the inputs in order, and gives a tuple of tensors."""
        return _Flat(self.module, (tuple(self.args), dict(self.kwargs))).train(self.module.training)

    def output_names(self) -> Sequence[str]:
        output = self.module(*self.args, **self.kwargs)
        if not (found := _tensors(output)):
            raise ConfigError(f"{type(self.module).__name__} returns no tensor, so it has no output to export")
        return _counted(self.outputs or _names(output, "output", self.feeds()[0]), found, "outputs")

    def gap(self, feed: Feed, outputs: Sequence[torch.Tensor], exact: bool) -> float:
        """The largest difference from the model, relative to the larger of 1 and that output's largest value."""
        worst = 0.0
        for expected, found in zip(self.graph()(*feed.values()), outputs, strict=True):
            if expected.shape != found.shape:
                return float("inf")
            if not expected.is_floating_point():  # Rounding may move an index anywhere, so these are counted.
                worst = max(worst, float((expected != found).sum()) / max(expected.numel(), 1))
            elif expected.numel():
                scale = max(1.0, float(expected.double().nan_to_num(0, 0, 0).abs().max()))
                worst = max(worst, float(nested.gaps(expected, found).max()) / scale)
        return worst

    def stand_ins(self, runtime: Runtime) -> dict[str, Callable[..., Any]]:
        """The module's methods as the exported file computes them."""
        names, like = list(self.feeds()[0]), self.module(*self.args, **self.kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            found = _tensors((args, kwargs))
            return _filled(like, runtime(dict(zip(_counted(names, found, "inputs"), found, strict=True))))

        return {"forward": forward}


@contextlib.contextmanager
def replaced(module: object, **methods: Callable[..., Any]) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(before)


class _Flat(nn.Module):
    def __init__(self, module: nn.Module, call: Any) -> None:
        super().__init__()
        self.model = module
        self._call = nested.map_leaves(lambda leaf: _HOLE if isinstance(leaf, torch.Tensor) else leaf, call)

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # The model's parts keep their own modes.
        return self

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = _filled(self._call, tensors)
        return tuple(_tensors(self.model(*args, **kwargs)))


_HOLE = object()
"""Marks an input's place. The example itself, held by the graph, could end up in the file as a constant."""


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in nested.leaves(value) if isinstance(leaf, torch.Tensor)]


def _filled(like: Any, tensors: Iterable[torch.Tensor]) -> Any:
    each = iter(tensors)
    return nested.map_leaves(lambda leaf: next(each) if leaf is _HOLE or torch.is_tensor(leaf) else leaf, like)


def _names(value: Any, default: str, taken: Iterable[str] = ()) -> list[str]:
    """Each tensor's innermost key, made different from the others'."""
    names = list(taken)
    first = len(names)
    for path, leaf in nested.leaves(value):
        if isinstance(leaf, torch.Tensor):
            keys = re.findall(r"\[(['\"])(.*?)\1\]", path)
            stem = name = keys[-1][1].strip() if keys else default
            count = 0
            while name in names:
                name = f"{stem}_{(count := count + 1)}"
            names.append(name)
    return names[first:]


def _counted(names: Sequence[str], tensors: Sequence[torch.Tensor], what: str) -> Sequence[str]:
    if len(set(names)) != len(names) or len(names) != len(tensors):
        raise ConfigError(f"the model has {len(tensors)} {what}, and the export's are named {', '.join(names)}")
    return names

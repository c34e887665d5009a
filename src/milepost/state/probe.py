"""The probe: a few examples that the live model runs at each save, and that the loaded model must reproduce.

Both sides run it the same way: in test mode, eagerly, without autocast or TF32, under one seed, in one batch.
"""

import collections
import contextlib
import functools
import random
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from milepost.data import nested
from milepost.runtime import codec, devices, randomness, switches
from milepost.runtime.distributed import sharding
from milepost.spec.serving import replaced
from milepost.spec.task import Loss, Task, check_loss, evaluate_batch
from milepost.state import preserve
from milepost.state.plain_model import ModelTask, plain_forward
from milepost.state.tensor_files import Tensors, place_of
from milepost.state.weights import plain_name

PART = "probe"
OTHERS = "others"
"""In a recipe: a few batches of other shapes."""
UNROUNDED = "unrounded"
"""In a reading: a second one with fake quantisation off, which would turn a last bit into a whole step of its grid."""

OTHER_THREADS = 1e-5
OTHER_STACK = 1e-4
LOW_PRECISION = 2e-2
"""For a model whose own weights are in half precision."""

_MOST_VALUES = 2**16
_TRACE_VALUES = 512
_SEED = 0


def run(
    task: Task,
    model: nn.Module,
    recipe: Mapping[str, Any],
    device: torch.device,
    saved: Tensors,
    swap: Tensors | None = None,
) -> dict[str, Any]:
    """What the model gives for the recipe's batch, with the tensors of `swap` in place of its own.

    `saved` is a copy of the weights in use. The model, the task and every generator are left as they were.
    """
    read = functools.partial(_read, task, model, recipe, device, saved, swap)
    quantisers = [module for module in model.modules() if hasattr(module, "disable_fake_quant")]
    return read(()) | ({UNROUNDED: read(quantisers)} if quantisers else {})


def _read(
    task: Task,
    model: nn.Module,
    recipe: Mapping[str, Any],
    device: torch.device,
    saved: Tensors,
    swap: Tensors | None,
    disabled: Collection[Any],
) -> dict[str, Any]:
    batch = nested.to_device(codec.copied(recipe["batch"], "the probe batch", lenient=True), device)
    with (
        _swapped(model, swap),
        torch.set_grad_enabled(recipe.get("gradients", False)),
        randomness.borrowed(_SEED, device),
        _exact_arithmetic(device),
        preserve.task_state(task),
        preserve.preserved(model, saved),
        replaced(model, **plain_forward(model)),
        _traced(model) as trace,
    ):
        model.eval()
        for quantiser in disabled:
            quantiser.disable_fake_quant()
        own = [generator for generator in preserve.generators_in(model, task) if _reseed(generator)]
        start, own_start = randomness.get_state(device), [preserve.generator_state(generator) for generator in own]
        loss: torch.Tensor | Loss | None
        if recipe["calls"] == "model":
            loss, predictions = None, [model.get_submodule(name)(*args, **kwargs) for name, args, kwargs in batch]
        elif recipe["calls"] == "probe":
            loss, predictions = None, sharding.call(model, lambda: task.probe(model, batch))
        elif recipe["calls"] == "loss":
            loss, predictions = sharding.call(model, lambda: task.loss(model, batch)), None
        else:
            both = functools.partial(evaluate_batch, task, model, batch, predictions=True, targets=False)
            loss, predictions, _ = sharding.call(model, both)
        drew = randomness.drawn_since(start, device)
        drew = drew or not all(map(codec.same, own_start, map(preserve.generator_state, own)))
        if loss is not None:
            check_loss(loss)
        values = _values({"output": predictions, "loss": loss.total if isinstance(loss, Loss) else loss})
    samples = torch.cat([sample.to(device) for _, sample in trace]).cpu() if trace else torch.zeros(0)
    modules = [[name, len(sample)] for name, sample in trace]
    stack = devices.stack(device) | {"relaid": sharding.relaid(model)}
    return {"values": values, "modules": modules, "samples": samples, "random": drew, "stack": stack}


def suits(task: Task, recipe: Mapping[str, Any]) -> bool:
    """Whether the recipe's batch is one of this task's. A bare model's are calls, which no other task takes."""
    return isinstance(task, ModelTask) is (recipe["calls"] == "model")


def _reseed(generator: Any) -> bool:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(_SEED)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(_SEED).state
    else:
        generator.seed(_SEED)
    return not isinstance(generator, random.SystemRandom)


@contextlib.contextmanager
def _swapped(model: nn.Module, swap: Tensors | None) -> Iterator[None]:
    """Point the live modules at other tensors. A copy of the model would not hold its unsaved state."""
    named = [*model.named_parameters(), *model.named_buffers()] if swap else []
    with contextlib.ExitStack() as stack:
        for name, tensor in named:
            if not swap or (other := swap.get(plain_name(name))) is None:
                continue
            if place_of(other) == place_of(tensor):
                continue
            if sharding.is_sharded(tensor):  # FSDP gathers from the shard's memory, wherever `data` points.
                rows = sharding.local(tensor).detach()
                stack.callback(rows.copy_, rows.clone())
                rows.copy_(sharding.local(other))
            else:
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = other
        yield


@contextlib.contextmanager
def _exact_arithmetic(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if "torch._dynamo" in sys.modules:  # The user's own code may have compiled a part.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(switches.exact(device))
        yield


@contextlib.contextmanager
def _traced(model: nn.Module) -> Iterator[list[tuple[str, torch.Tensor]]]:
    """An even sample of each module's output, in the order in which the modules finish."""
    trace: list[tuple[str, torch.Tensor]] = []

    def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
        with torch._C.DisableTorchFunction():
            for _, leaf in nested.leaves(output):
                if _is_dense(leaf) and leaf.is_floating_point() and leaf.numel():
                    trace.append(
                        (name, _thinned(_in_memory_order(leaf.detach()), _TRACE_VALUES).to(torch.float32, copy=True))
                    )
                    return

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "_orig_mod"):
                plain = plain_name(f"{name}.").rstrip(".")
                stack.enter_context(module.register_forward_hook(functools.partial(note, plain)))
        yield trace


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Flat, with channels last for images, which spares the usual layout for speed a copy."""
    last = tensor.ndim == 4 and not tensor.is_contiguous() and tensor.stride(1) == 1
    return (tensor.permute(0, 2, 3, 1) if last else tensor).reshape(-1)


def _thinned(flat: torch.Tensor, most: int) -> torch.Tensor:
    """An odd stride does not land on one channel every time."""
    return flat if len(flat) <= most else flat[:: -(-len(flat) // most) | 1]


def _values(outputs: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for path, leaf in nested.leaves(outputs):
        name = path.replace("['", "", 1).replace("']", "", 1)
        if isinstance(leaf, np.ndarray | np.generic | float) and np.asarray(leaf).dtype.kind in "biuf":
            leaf = torch.tensor(np.asarray(leaf))
        if _is_dense(leaf):
            leaf = torch.view_as_real(leaf) if leaf.is_complex() else leaf
            kept = _thinned(leaf.reshape(-1), _MOST_VALUES) if leaf.numel() > _MOST_VALUES else leaf
            values[name] = kept.detach().to("cpu", copy=True)
        elif isinstance(leaf, int | str):
            values[name] = leaf
    return values


@dataclass(frozen=True)
class Difference:
    size: float
    """The largest difference in the outputs and losses. Infinite if they are not even of one shape."""
    where: str
    module: str | None
    """The first module whose output differs. Empty for the model itself, and None if all modules agree."""
    names: Collection[str]
    """Of all the outputs and losses that differ."""


def tolerance(recorded: Mapping[str, Any], replayed: Mapping[str, Any], model: nn.Module) -> float:
    """Relative to the larger of 1 and a tensor's largest value. Zero on the stack that trained."""
    differing = {key for key, value in recorded["stack"].items() if replayed["stack"].get(key) != value}
    if not differing:
        return 0.0
    widest = loosest(model)
    return OTHER_THREADS if differing == {"threads"} and widest == OTHER_STACK else widest


def loosest(model: nn.Module) -> float:
    """The tolerance for other kernels."""
    half = any(parameter.element_size() < 4 and parameter.is_floating_point() for parameter in model.parameters())
    return LOW_PRECISION if half else OTHER_STACK


def differing(recorded: Mapping[str, Any], replayed: Mapping[str, Any], allowed: float) -> dict[str, float]:
    """The outputs and losses that differ, each with its largest difference."""
    expected, found = recorded["values"], replayed["values"]
    gaps = {name: _gap(expected.get(name), found.get(name), allowed) for name in {**expected, **found}}
    return {name: gap for name, gap in gaps.items() if gap}


def identical(left: Mapping[str, Any], right: Mapping[str, Any]) -> bool:
    """To the last bit, in the outputs and in every module's trace."""
    return not differing(left, right, 0) and not _gap(left["samples"], right["samples"], 0)


def compare(
    recorded: Mapping[str, Any], replayed: Mapping[str, Any], allowed: float, exempt: Collection[str] = ()
) -> Difference | None:
    """The outputs and losses give the verdict. The modules' traces only explain it."""
    gaps = {name: gap for name, gap in differing(recorded, replayed, allowed).items() if name not in exempt}
    if not gaps:
        return None
    where = max(gaps, key=lambda name: gaps[name])
    return Difference(gaps[where], where, _first_module(recorded, replayed, allowed), gaps.keys())


def _gap(expected: Any, found: Any, allowed: float) -> float:
    """The largest difference, or 0 if it is within the tolerance."""
    if not (isinstance(expected, torch.Tensor) and isinstance(found, torch.Tensor)):
        return 0.0 if type(expected) is type(found) and expected == found else float("inf")
    if expected.shape != found.shape:
        return float("inf")
    if torch.equal(expected, found):
        return 0.0
    gap = nested.gaps(expected, found).max().item()
    scale = max(1.0, expected.double().nan_to_num(0, 0, 0).abs().max().item()) if expected.is_floating_point() else 0.0
    return gap if gap > allowed * scale else 0.0


def _calls(reading: Mapping[str, Any]) -> dict[tuple[str, int], torch.Tensor]:
    counts: collections.Counter[str] = collections.Counter()
    calls, start = {}, 0
    for name, length in reading["modules"]:
        calls[name, counts[name]] = reading["samples"][start : start + length]
        counts[name] += 1
        start += length
    return calls


def _first_module(recorded: Mapping[str, Any], replayed: Mapping[str, Any], allowed: float) -> str | None:
    expected, found = _calls(recorded), _calls(replayed)
    # A trace is a sample, so a difference that the outputs show may be small in it. The tolerance is eased in steps.
    for bound in dict.fromkeys((allowed, allowed / 10)):
        for call, sample in expected.items():
            if _gap(sample, found.get(call), bound):
                return call[0]
    return None

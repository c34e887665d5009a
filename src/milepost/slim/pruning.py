"""Structured pruning. torch-pruning finds the channels that must go together, and ranks them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from milepost.errors import ConfigError, require, some
from milepost.notices import say
from milepost.slim.outputs import floats_in, outputs_of
from milepost.slim.resizing import SHRINKING
from milepost.slim.settings import WEIGHTED, Prune, matching
from milepost.spec.task import Task, overrides
from milepost.state import preserve, weights

Forward = Callable[[], list[torch.Tensor]]


def prune(task: Task, model: nn.Module, batch: Any, spec: Prune) -> None:
    """The model takes its pruned tensors as it will from every checkpoint, by loading them."""
    forward, before = functools.partial(_outputs, task, model, batch), _size(model)
    with preserve.task_state(task), _undone(model), warnings.catch_warnings(action="ignore"):
        model.eval()
        left = _remove_channels(model, forward, spec)
        pruned = {name: tensor.clone() for name, tensor in weights.weights_of(model).items()}
        with torch.no_grad():
            expected = forward()
    weights.load_strictly(model, pruned, "the pruned model")
    with torch.no_grad(), preserve.task_state(task), preserve.preserved(model):
        model.eval()
        if not all(map(functools.partial(torch.allclose, rtol=1e-3, atol=1e-3), expected, forward())):
            raise ConfigError("the pruned tensors do not give the pruned model back. Name fewer slim.prune.layers.")
    tied = f". The model's own code fixes the width of {some(left)}" if left else ""
    say(f"pruning by {spec.criterion} leaves {_size(model):,} of {before:,} parameters{tied}")


def _size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _outputs(task: Task, model: nn.Module, batch: Any) -> list[torch.Tensor]:
    """What must keep its shape. A task's own probe gives a detector's heads, before any box is chosen."""
    if overrides(task, "probe"):
        return floats_in(task.probe(model, batch))
    with outputs_of([model], only=True) as (found,):
        return floats_in(task.loss(model, batch))
    return found


@contextlib.contextmanager
def _undone(model: nn.Module, unless: Sequence[object] = ()) -> Iterator[None]:
    """torch-pruning replaces tensors and attributes. They are put back, `unless` that list gains something."""
    tables = [table for item in model.modules() for table in (vars(item), item._parameters, item._buffers)]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, saved in () if unless else zip(tables, before, strict=True):
            table.clear()
            table.update(saved)  # type: ignore[arg-type]


def _last_layers(model: nn.Module, forward: Forward) -> list[nn.Module]:
    """Those from which no other convolution or linear layer stands before an output."""
    made_by: dict[Any, nn.Module] = {}
    with contextlib.ExitStack() as stack:
        for layer in (layer for layer in model.modules() if isinstance(layer, WEIGHTED)):
            stack.enter_context(layer.register_forward_hook(lambda item, _, out: made_by.update({out.grad_fn: item})))
        waiting = [output.grad_fn for output in forward()]
    found, seen = [], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)  # type: ignore[arg-type]
            if node in made_by:
                found.append(made_by[node])
            else:
                waiting += [earlier for earlier, _ in node.next_functions]  # type: ignore[union-attr]
    return found


def _remove_channels(model: nn.Module, forward: Forward, spec: Prune) -> list[str]:
    """Returns the layers that were left as they are, because the model did not run without their channels."""
    library = require("torch_pruning", "slim")
    for name, parameter in list(model.named_parameters()):  # Frozen layers must be in the graph that is traced too.
        owner, _, key = name.rpartition(".")
        if parameter.is_floating_point():
            setattr(model.get_submodule(owner), key, nn.Parameter(parameter.data))
    chosen, names = spec.chosen(model, "prune"), {module: name for name, module in model.named_modules()}
    ratios = dict.fromkeys(chosen.values(), spec.ratio)
    for pattern, ratio in spec.ratios.items():
        ratios |= dict.fromkeys(matching(model, [pattern], "prune.ratios").values(), ratio)
    ranking = library.importance
    criterion = ranking.FPGMImportance() if spec.criterion == "fpgm" else ranking.MagnitudeImportance(p=1)

    @torch.enable_grad()
    def traced() -> Any:
        return library.DependencyGraph().build_dependency(model, example_inputs=(), forward_fn=lambda *_: forward())

    with torch.enable_grad():
        kept = {*_last_layers(model, forward), *matching(model, spec.keep, "prune.keep").values()}
        shapes, graph, roots = [output.shape for output in forward()], traced(), {}
    for group in graph.get_all_groups(ignored_layers=list(kept), root_module_types=WEIGHTED):
        narrowed = [item.dep.target.module for item in group if graph.is_out_channel_pruning_fn(item.dep.handler)]
        if wanted := [ratios[layer] for layer in narrowed if layer in ratios]:
            roots[narrowed[0]] = group[0].dep.handler, min(wanted)
    left, done = [], False
    for root, (handler, ratio) in roots.items():
        graph, accepted = traced(), list[bool]()  # An earlier group may have moved this one within a concatenation.
        with torch.no_grad(), _undone(model, accepted):
            group = graph.get_pruning_group(root, handler, list(range(graph.get_out_channels(root))))
            if _can_shrink(group, names) and (importance := criterion(group)) is not None:
                weakest = _weakest(importance, _sections(group), ratio, spec.round_to, names[root])
                if weakest and _runs_without(graph.get_pruning_group(root, handler, weakest), forward, shapes):
                    accepted.append(done := True)
        left += [] if accepted else [names[root]]
    if not done:
        raise ConfigError(
            f"slim.prune can remove no channel of {some(chosen)}: the last layers give the outputs, and the "
            "model's own code or a small ratio fixes the width of the rest"
        )
    return left


def _can_shrink(group: Any, names: dict[Any, str]) -> bool:
    """Attention heads and free parameters, such as a table of positions, are not rebuilt from their shapes."""
    kinds = [(item.dep.target.module, type(item.dep.target.grad_fn).__name__) for item in group]
    if any(isinstance(module, nn.Parameter) or "Attention" in kind or "Bmm" in kind for module, kind in kinds):
        return False
    return all(isinstance(module, SHRINKING) for module, _ in kinds if module in names)


def _sections(group: Any) -> int:
    """Grouped convolutions and GroupNorm need equally many channels in each of their groups."""
    counts = [1]
    for layer in (item.dep.target.module for item in group):
        if isinstance(layer, nn.GroupNorm):
            counts.append(layer.num_groups)
        elif isinstance(layer, nn.modules.conv._ConvNd) and layer.groups != layer.out_channels:
            counts.append(layer.groups)
    return max(counts)


def _weakest(importance: torch.Tensor, sections: int, ratio: float, round_to: int | None, name: str) -> list[int]:
    channels = len(importance)
    sections = sections if channels % sections == 0 else 1
    if channels > 1 and round(channels * (1 - ratio)) < 1:
        raise ConfigError(f"slim.prune.ratio is {ratio:g}, which would leave {name} none of its {channels} channels")
    step = round_to or 1
    staying = min(max(round(channels * (1 - ratio) / step), 1) * step, channels)
    each = channels // sections
    order = importance.cpu().view(sections, each).argsort(dim=1, stable=True)
    weakest = order[:, : each - max(round(staying / sections), 1)] + each * torch.arange(sections)[:, None]
    return sorted(weakest.flatten().tolist())


def _runs_without(group: Any, forward: Forward, shapes: Sequence[torch.Size]) -> bool:
    try:
        group.prune()
        return [output.shape for output in forward()] == list(shapes)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False

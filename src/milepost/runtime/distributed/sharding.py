"""A model whose parameters are divided among the ranks by FSDP2, behind functions that also take a whole one."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from milepost.errors import ConfigError, some
from milepost.runtime.codec import is_sharded as is_sharded
from milepost.runtime.distributed.group import ALONE, Group

T = TypeVar("T")

_ROOT = "_milepost_root"
_LARGE = 2**20
"""A lone layer with fewer values than this is not worth a collective of its own."""
_CHECKED_CALLS = 20


def local(tensor: Any) -> torch.Tensor:
    """This rank's rows, in the tensor's own memory."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def whole(tensor: Any) -> torch.Tensor:
    """Every rank must ask."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def from_local(rows: torch.Tensor, like: Any) -> torch.Tensor:
    if not is_sharded(like):
        return rows
    layout = {"shape": like.shape, "stride": like.stride()}
    return type(like).from_local(rows, like.device_mesh, like.placements, **layout)  # type: ignore[no-any-return]


def divided(tensor: Any, like: Any) -> Any:
    """A whole tensor, divided as `like` is. Only this rank's rows are read, and copied."""
    if not is_sharded(like) or not isinstance(tensor, torch.Tensor) or tensor.shape != like.shape:
        return tensor
    mesh = like.device_mesh
    start = -(-len(tensor) // mesh.size()) * mesh.get_local_rank()
    return from_local(tensor[start : start + len(local(like))].to(like.device, copy=True), like)


class _Gather:
    """FSDP's all-gather, with single precision sent as `dtype`.

    FSDP's own `MixedPrecisionPolicy` is fixed once the model has run, and the probe needs the weights as they are.
    """

    dtype: torch.dtype | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool) -> Any:
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        if self.dtype is None or input_tensor.dtype != torch.float32:
            return gather(output_tensor, input_tensor, group=group, async_op=async_op)
        gather(narrow := torch.empty_like(output_tensor, dtype=self.dtype), input_tensor.to(self.dtype), group=group)
        output_tensor.copy_(narrow)
        return None


class _Root(nn.Module):
    """FSDP gathers parameters when a module is called, and a task may reach for any part of its model instead."""

    def __init__(self, model: nn.Module, group: Group, relaid: bool) -> None:
        super().__init__()
        self.model, self.group, self.relaid = model, group, relaid
        self.gather = _Gather()
        self.used: set[int] = set()
        """By id, the shards of the parameters that have had a gradient on this rank."""
        self._watched: set[int] = set()
        self._trained = 0

    def forward(self, work: Callable[[], Any]) -> Any:
        outcome = work()
        self._check_step("the end of the loss")
        self._trained += torch.is_grad_enabled()
        return outcome

    def watch(self, unit: nn.Module, name: str) -> None:
        unit.register_forward_pre_hook(lambda *_: self._check_step(name), prepend=True)
        unit.register_forward_pre_hook(functools.partial(self._note_use, dict(unit.named_parameters())))

    def _check_step(self, place: str) -> None:
        """FSDP would hang, or hand one block another's weights. Asking costs a collective, so it soon stops."""
        if (
            self._trained < _CHECKED_CALLS
            and torch.is_grad_enabled()
            and len(set(places := self.group.gather(place))) > 1
        ):
            raise ConfigError(
                f"under fsdp every rank must call the same blocks in one order, and they are at {some(places)}. "
                "Leave blocks that are chosen by chance or by the data out of Task.shard_units."
            )

    def _note_use(self, shards: dict[str, nn.Parameter], unit: nn.Module, _: Any) -> None:
        for name, gathered in unit.named_parameters():
            if gathered.requires_grad and not is_sharded(gathered) and id(gathered) not in self._watched:
                self._watched.add(id(gathered))
                gathered.register_post_accumulate_grad_hook(functools.partial(self._mark, shards[name]))

    def _mark(self, shard: nn.Parameter, _: torch.Tensor) -> None:
        self.used.add(id(shard))


def blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost repeated layers that share no parameter with the rest."""
    uses = collections.Counter(id(item) for _, item in model.named_parameters(remove_duplicate=False))

    def inside(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            own = collections.Counter(id(item) for _, item in child.named_parameters(remove_duplicate=False))
            repeated = isinstance(module, nn.ModuleList | nn.Sequential)
            called = not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential)
            worthy = any(child.children()) or sum(item.numel() for item in child.parameters()) >= _LARGE
            if own and repeated and called and worthy and all(uses[key] == count for key, count in own.items()):
                yield child
            else:
                yield from inside(child)

    return list(dict.fromkeys(inside(model)))


def shard(model: nn.Module, units: Sequence[nn.Module] | None, group: Group, device: torch.device) -> None:
    """Each of `units` is gathered only while it runs. All else is gathered for the whole of a `call`."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if device.type == "cpu" and not runs_on_cpus():
        raise ConfigError(f"the FSDP of torch {torch.__version__} does not run on CPUs. Use ddp, or a newer torch.")
    if scalars := [name for name, item in model.named_parameters() if not item.ndim]:
        raise ConfigError(f"fsdp cannot shard {some(scalars)}, which has no dimension. Give it the shape (1,).")
    if sparse := [name for name, module in model.named_modules() if getattr(module, "sparse", None) is True]:
        raise ConfigError(f"fsdp cannot shard {some(sparse)}, whose gradients are sparse. Use ddp.")
    strided = [item for item in model.parameters() if not item.is_contiguous()]
    for parameter in strided:
        parameter.data = parameter.data.contiguous()
    mesh, root = init_device_mesh(device.type, (group.size,)), _Root(model, group, bool(strided))
    names = {module: f"`{name}`" for name, module in model.named_modules()}
    for module in (*(blocks(model) if units is None else units), root):
        fully_shard(module, mesh=mesh)
        if choose := getattr(module, "set_custom_all_gather", None):  # Older FSDP has no such choice.
            choose(root.gather)
        root.watch(module, names.get(module, "the start of the loss"))
    if fills_unused():
        root.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
    vars(model)[_ROOT] = root  # Not by `setattr`, which would make it a part of the model.


@contextlib.contextmanager
def gathering_in(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """For the passes of an update, in which autocast would round the weights to `dtype` anyway."""
    root: _Root = vars(model)[_ROOT]
    root.gather.dtype = dtype
    try:
        yield
    finally:
        root.gather.dtype = None
        for module in root.modules() if dtype else ():  # A block without a backward pass would stay gathered.
            getattr(module, "reshard", lambda: None)()


def runs_on_cpus() -> bool:
    return hasattr(torch.cpu.Stream, "record_event")


def fills_unused() -> bool:
    """Older FSDP packs only the gradients that a rank has, so ranks that used different parameters mix theirs up."""
    from torch.distributed.fsdp import FSDPModule

    return hasattr(FSDPModule, "set_reduce_scatter_unused_params")


def take_used(model: nn.Module) -> set[int]:
    """By id, the parameters that have had a gradient on this rank since the last call."""
    root: _Root = vars(model)[_ROOT]
    used, root.used = root.used, set()
    return used


def _root_of(model: nn.Module) -> _Root | None:
    return vars(model).get(_ROOT)


def group_of(model: nn.Module) -> Group:
    """The ranks that must run this model together."""
    return root.group if (root := _root_of(model)) else ALONE


def relaid(model: nn.Module) -> bool:
    """Whether sharding changed a parameter's memory format, and with it perhaps the kernels."""
    return root.relaid if (root := _root_of(model)) else False


def call(model: nn.Module, work: Callable[[], T]) -> T:
    """Run `work`, which uses `model`. For a backward pass, it must return its tensors bare or in a tuple."""
    if (root := _root_of(model)) is None:
        return work()
    settle = not torch.is_grad_enabled()
    try:
        return root(work)  # type: ignore[no-any-return]
    except Exception:
        settle = True
        getattr(root, "reset_iter_state", lambda: None)()
        raise
    finally:
        for module in root.modules() if settle else ():
            getattr(module, "reshard", lambda: None)()

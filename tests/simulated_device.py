"""An accelerator named `sim`, whose tensors keep real values in host memory.

Like CUDA, it refuses to mix its tensors with the host's, and has a generator of its own. It counts the operations for
which the host would have to wait. Like MPS, it can refuse doubles. Its memory limit is on each tensor alone.
It has no streams, pinning, autocast or collectives. `install` cannot be undone, so it needs a process of its own.
"""

import contextlib
import functools
import types

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

aten = torch.ops.aten
NAME = "sim"
POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_TENSORS = {"copy_", "_pack_padded_sequence"}
_WITHOUT_SCALARS = {"stack", "cat"}


class Backend:
    """What `torch.sim` is."""

    reads = 0
    doubles = True
    total_memory, fraction = 2**34, 1.0
    generator = torch.Generator()

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def synchronize(self, device=None):
        self.reads += 1

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_device_properties(self, device):
        return types.SimpleNamespace(total_memory=self.total_memory)

    def memory_reserved(self, device=None):
        return 0

    def get_per_process_memory_fraction(self, device):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, device):
        self.fraction = fraction

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend = Backend()


class OnDevice(torch.Tensor):
    """The values hang on the storage, so that views and `.data = ` need no code here."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, *args, **kwargs or {})

    def __repr__(self):
        return f"{_values(self)} on {NAME}"

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device, **options})


def _wrapped(values):
    if values.dtype == torch.float64 and not backend.doubles:
        raise TypeError(f"{NAME} has no float64")
    if values.nbytes > backend.fraction * backend.total_memory:
        raise torch.OutOfMemoryError(f"{NAME} is out of memory")
    layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
    tensor = torch.Tensor._make_wrapper_subclass(OnDevice, values.shape, device=f"{NAME}:0", **layout)
    tensor.untyped_storage().values = values.untyped_storage()
    return tensor


def _values(tensor):
    if not isinstance(tensor, OnDevice):
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage().values, *layout)


def _check_devices(name, tensors):
    if name in _TAKE_HOST_TENSORS or not any(isinstance(item, OnDevice) for item in tensors):
        return
    if name in _TAKE_HOST_INDICES and isinstance(tensors[0], OnDevice):
        tensors = tensors[-1:] * (name != "index")
    written = tensors[:1] if name.endswith("_") else []
    strays = [item for item in tensors if item.ndim or name in _WITHOUT_SCALARS] + written
    if not all(isinstance(item, OnDevice) for item in strays):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {NAME}:0 and cpu")


def _waits(operation, name, tensors):
    if name == "index":
        return any(isinstance(item, OnDevice) and item.dtype == torch.bool for item in tensors[1:])
    if name == "copy_":
        return not isinstance(tensors[0], OnDevice)
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags})


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(backend.generator.get_state())
    try:
        yield
    finally:
        backend.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _compute(operation, *args, **kwargs):
    name, (leaves, shape) = operation._opname, pytree.tree_flatten((args, kwargs))
    tensors = [item for item in leaves if isinstance(item, torch.Tensor)]
    _check_devices(name, tensors)
    leaving = kwargs.get("device") is not None and torch.device(kwargs["device"]).type != NAME
    backend.reads += (leaving and name == "_to_copy") or _waits(operation, name, tensors)
    plain = list(map(_values, leaves))
    args, kwargs = pytree.tree_unflatten(plain, shape)
    if kwargs.get("device") is not None and not leaving:
        kwargs["device"] = torch.device("cpu")
    with _own_generator() if torch.Tag.nondeterministic_seeded in operation.tags else contextlib.nullcontext():
        outcome = operation(*args, **kwargs)
    if leaving:
        return outcome
    given = {id(values): item for values, item in zip(plain, leaves, strict=True)}

    def returned(values):
        if (own := given.get(id(values))) is None or not operation._schema.is_mutable:
            return _wrapped(values)
        if isinstance(own, OnDevice) and (own.shape, own.stride()) != (values.shape, values.stride()):
            own.data = _wrapped(values)
        return own

    return pytree.tree_map_only(torch.Tensor, returned, outcome)


def _from_data(make, data, *args, device=None, **options):
    """torch would write Python's numbers straight into the device's memory."""
    if device is None or torch.device(device).type != NAME:
        return make(data, *args, device=device, **options)
    return make(data, *args, **options).to(device)


@functools.cache
def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    # Without a tensor among their arguments, these would never reach `OnDevice`.
    makers = [aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.randperm.default]
    makers += [aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default]
    for operation in makers:
        kernels.impl(operation, functools.partial(_compute, operation), "PrivateUse1")
    kernels.impl("_copy_from", lambda source, target, *_: _compute(aten.copy_.default, target, source), "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("tensor", "as_tensor"):
        setattr(torch, name, functools.partial(_from_data, getattr(torch, name)))
    return kernels, fallbacks  # They are registered for as long as they are kept.

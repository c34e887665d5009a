"""The global generators of torch, NumPy and Python: seeding, saving and borrowing them."""

import contextlib
import ctypes
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from milepost.runtime import devices

CPU = torch.device("cpu")

_TWISTER_BYTES = 624 * 4 + 4
_ANY_KEY: Any = list(range(624))


def derive(*parts: int | str) -> int:
    """A seed from several parts. They are hashed, not added, so that (1, 2) and (2, 1) share nothing."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def seed_host(seed: int) -> None:
    """Seed the CPU generators in a few microseconds: this runs once per example."""
    torch.default_generator.manual_seed(seed)
    np.random.seed((seed ^ (seed >> 32)) & 0xFFFFFFFF)
    random.seed(seed)


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Like `torch.manual_seed` and its NumPy and Python twins, but touching no device other than `device`."""
    seed_host(seed)
    if device.type != "cpu":
        with devices.selected(device):
            torch.get_device_module(device).manual_seed(seed)


def drop_hidden_state(device: torch.device) -> None:
    """Before each batch of a deterministic run: what the device draws must depend only on what `get_state` gives.

    cuDNN keeps a generator of its own for an RNN's dropout. It is seeded anew from the device's whenever that is set.
    """
    if device.type != "cpu" and torch.are_deterministic_algorithms_enabled():
        module = torch.get_device_module(device)
        module.set_rng_state(module.get_rng_state(device), device)


def get_state(device: torch.device = CPU) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def drawn_since(state: dict[str, Any], device: torch.device = CPU) -> bool:
    now = get_state(device)
    return (
        now["python"] != state["python"]
        or now["numpy"][2:] != state["numpy"][2:]
        or not np.array_equal(now["numpy"][1], state["numpy"][1])
        or any(not torch.equal(now[key], value) for key, value in state.items() if isinstance(value, torch.Tensor))
    )


def _twister() -> Any:
    """The memory of NumPy's global Mersenne Twister: 624 words and a position. None if the program has set another."""
    generator = np.random.mtrand.get_bit_generator()
    return generator.ctypes.state_address if type(generator) is np.random.MT19937 else None


def numpy_and_python() -> object:
    """A value that changes whenever either of these generators is drawn on."""
    address = _twister()
    return ctypes.string_at(address, _TWISTER_BYTES) if address else object(), random.getstate()


def _numpy_restorer() -> Callable[[], None]:
    """`get_state` and `set_state` take 100 microseconds, and this runs for every batch. So the bytes are copied."""
    if not (address := _twister()):
        return functools.partial(np.random.set_state, np.random.get_state(legacy=False))
    before = ctypes.string_at(address, _TWISTER_BYTES)
    normal = np.random.standard_normal()  # They are made in pairs. Drawing the spare one moves nothing.
    spare = ctypes.string_at(address, _TWISTER_BYTES) == before

    def restore() -> None:
        np.random.set_state(("MT19937", _ANY_KEY, 0, spare, normal))
        ctypes.memmove(_twister(), before, _TWISTER_BYTES)

    return restore


@contextlib.contextmanager
def borrowed(seed: int | None = None, device: torch.device = CPU) -> Iterator[None]:
    """Run a block with its own random state. Whatever it draws, the code around it cannot tell."""
    torchs, pythons, restore_numpy = torch.get_rng_state(), random.getstate(), _numpy_restorer()
    own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    try:
        restore_numpy() if seed is None else seed_all(seed, device)
        yield
    finally:
        torch.set_rng_state(torchs)
        random.setstate(pythons)
        restore_numpy()
        if own is not None:
            torch.get_device_module(device).set_rng_state(own, device)

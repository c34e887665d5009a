"""The objects that a loop hands in as `state`: checking them, saving them, and restoring them where they stand."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from milepost.data import nested
from milepost.errors import ConfigError, MismatchError, explain, some
from milepost.notices import warn
from milepost.runtime import codec
from milepost.state import optimizer_state, preserve, task_device, weights
from milepost.state.modes import kept_modes, modes_of, set_modes
from milepost.state.optimizer_state import parameters_in
from milepost.state.plain_model import unwrapped

_SMALL_BYTES = 2**20


class Entries:
    def __init__(self, model: nn.Module, given: Mapping[str, Any], device: torch.device) -> None:
        self._model, self._device = model, device
        self._items = {name: unwrapped(item) if isinstance(item, nn.Module) else item for name, item in given.items()}
        self.optimizers = {name: item for name, item in self._items.items() if isinstance(item, Optimizer)}
        self._arrays: dict[str, dict[str, dict[str, Any]]] = {}
        self.note_arrays("handed")
        for name in self._items:
            self._check(name)
        for name, optimizer in self.optimizers.items():
            self._check_optimizer(name, optimizer)
        self.built = {name: found for name in self._items if (found := self._as_built(name)) is not None}
        """What the program gave each, before any step. Comparing it shows a change that loading would undo."""
        self._new_keys: dict[str, set[Any]] = {}

    def _check(self, name: str) -> None:
        item, where = self._items[name], f"state[{name!r}]"
        stateful = all(callable(getattr(item, method, None)) for method in ("state_dict", "load_state_dict"))
        if not (stateful or isinstance(item, (dict, list, torch.Tensor, *preserve.GENERATORS))):
            raise ConfigError(
                f"{where} is a {type(item).__name__}, which cannot be restored in place. Hand in an object with "
                "state_dict and load_state_dict, a generator, or a dict that holds the value."
            )
        try:
            state = self._state(name)
        except Exception as error:  # The object's own code may raise anything.
            raise ConfigError(f"{where} cannot be saved: {explain(error)}") from error
        codec.Encoder({}).encode(state.get("state", state) if hasattr(item, "state_dict") else state, where)

    def _check_optimizer(self, name: str, optimizer: Optimizer) -> None:
        named = {id(item) for item in self.parameters().values()}
        if others := [item for item in parameters_in(optimizer) if item.requires_grad and id(item) not in named]:
            states = [self._state(each) for each in self._items.keys() - self.optimizers.keys()]
            held = {leaf.data_ptr() for _, leaf in nested.leaves(states) if isinstance(leaf, torch.Tensor)}
            if lost := [item for item in others if item.data_ptr() not in held]:
                raise ConfigError(
                    f"state[{name!r}] updates a parameter of the shape {list(lost[0].shape)} that no checkpoint would "
                    "hold. Hand in its module too, in state."
                )

    def check_schedulers(self) -> None:
        """After the first update, by when the program has made its schedulers."""
        for name, optimizer in () if any(map(_is_scheduler, self._items.values())) else self.optimizers.items():
            if any("initial_lr" in group for group in (*optimizer.param_groups, *self.built[name])):
                warn(f"state[{name!r}] has a scheduler that is not in state, and which would start again on resuming")

    def _as_built(self, name: str) -> Any:
        if isinstance(item := self._items[name], Optimizer):
            return codec.copied(optimizer_state.settings_of(item), name)
        return (
            list(item)
            if isinstance(item, dict)
            else codec.copied(item.state_dict(), name)
            if _is_scheduler(item)
            else None
        )

    def parameters(self) -> dict[str, torch.Tensor]:
        """By a name that holds across processes: the model's, and those of the modules and containers handed in."""
        found: dict[str, torch.Tensor] = {}
        for name, item in {"": self._model, **self._items}.items():
            inside = weights.parameters_of(item) if isinstance(item, nn.Module) else item
            found |= {f"{name}{path}": leaf for path, leaf in nested.leaves(inside) if _is_parameter(leaf)}
        return found

    def _state(self, name: str) -> Any:
        item = self._items[name]
        if isinstance(item, nn.Module):
            return {"weights": weights.weights_of(item), "modes": modes_of(item)}
        if isinstance(item, Optimizer):
            return {"kind": _kind(item), "state": item.state_dict()}
        if isinstance(item, preserve.GENERATORS):
            return preserve.generator_state(item)
        if isinstance(item, torch.Tensor):
            return item
        if hasattr(item, "state_dict"):
            return {"state": (state := item.state_dict()), "on_device": task_device.on_accelerator(state)}
        arrays = _arrays(item)
        return {
            "value": item,
            "on_device": [not leaf.is_cpu for leaf in arrays.values() if torch.is_tensor(leaf)],
            **{
                since: [path for path, leaf in found[name].items() if arrays.get(path) is leaf]
                for since, found in self._arrays.items()
            },
        }

    def note_arrays(self, since: str) -> None:
        """One that is still there at a save has been changed in place, and must be restored in place.

        One that has taken another's place must not be: the other may be a constant, or a part of the data.
        """
        self._arrays[since] = {
            name: _arrays(item) if isinstance(item, dict | list) else {} for name, item in self._items.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: self._state(name) for name in self._items}

    def groups(self) -> dict[str, list[list[str | None]]]:
        """Each optimizer's parameters, by which a group that the loop has added is added again."""
        names = {id(item): name for name, item in self.parameters().items()}
        return {
            key: [[names.get(id(item)) for item in group["params"]] for group in optimizer.param_groups]
            for key, optimizer in self.optimizers.items()
        }

    def compare(self, saved: Mapping[str, Any], built: Mapping[str, Any], source: str) -> list[str]:
        """Before the first load: refuse, or report, what is not as it was when `saved` was taken."""
        changed = []
        if missing := [name for name in self._items if name not in saved]:
            raise ConfigError(
                f"{source} has no state for {some(map(repr, missing))}, only for {some(['the model', *saved], 9)}. "
                "Hand in what the run was trained with, or start a new model_dir."
            )
        if unused := [name for name in saved if name not in self._items]:
            warn(f"{source} has state for {some(map(repr, unused))}, which is not handed in now and is dropped")
        for name in self.built.keys() & built.keys():
            if isinstance(self._items[name], dict):
                self._new_keys[name] = {key for key in self.built[name] if key not in built[name]}
            elif not codec.same(self.built[name], built[name]):
                warn(f"state[{name!r}] is now built with other settings, and those of {source} take their place")
                changed.append(f"the settings of state[{name!r}]")
        return sorted(changed)

    def scheduler_names(self) -> list[str]:
        return [
            type(item).__name__
            for item in self._items.values()
            if isinstance(item, torch.optim.lr_scheduler.LRScheduler)
        ]

    def load(self, saved: Mapping[str, Any], groups: Mapping[str, Any], source: str, *, in_pass: bool) -> None:
        """`in_pass` says that the code before the inner loop has run, and has put its own arrays in their places."""
        for name, item in self._items.items():
            try:
                if name in groups and isinstance(item, Optimizer):
                    for names in groups[name][len(item.param_groups) :]:
                        item.add_param_group({"params": list(map(self.parameters().__getitem__, names))})
                self._load(name, saved[name], in_pass)
            except (MismatchError, LookupError, TypeError, ValueError, RuntimeError) as error:
                raise ConfigError(f"cannot resume: state[{name!r}] does not fit {source}: {explain(error)}") from error

    def _load(self, name: str, saved: Any, in_pass: bool = False) -> None:
        item = self._items[name]
        if isinstance(item, nn.Module):
            weights.load_strictly(item, saved["weights"], "what was saved")
            set_modes(item, saved["modes"])
        elif isinstance(item, Optimizer):
            if saved["kind"] != (kind := _kind(item)):
                raise MismatchError(f"the run was trained with {saved['kind']}, and this is {kind}")
            optimizer_state.load_optimizer(item, saved["state"])
        elif isinstance(item, preserve.GENERATORS):
            preserve.set_generator_state(item, saved)
        elif isinstance(item, torch.Tensor):
            item.detach().copy_(saved)
        elif hasattr(item, "state_dict"):
            item.load_state_dict(task_device.put_back(saved["state"], saved["on_device"], self._device))
        else:
            places = iter(saved["on_device"])
            value = nested.map_leaves(
                lambda it: it.to(self._device) if torch.is_tensor(it) and next(places) else it, saved["value"]
            )
            if new := self._new_keys.get(name):
                value = {**value, **{key: item[key] for key in new if key in item}}
            _assign(item, value, {*saved["handed"], *(saved.get("pass", ()) if in_pass else ())})

    def small(self) -> dict[str, Any]:
        """A copy of what is cheap to copy: counters, schedulers, generators, and the optimizers' settings."""
        found = {}
        for name, item in self._items.items():
            if not isinstance(item, nn.Module):
                state = optimizer_state.settings_of(item) if isinstance(item, Optimizer) else self._state(name)
                if sum(getattr(leaf, "nbytes", 0) for _, leaf in nested.leaves(state)) <= _SMALL_BYTES:
                    found[name] = codec.copied(state, f"state[{name!r}]")
        return found

    def rewind(self, small: Mapping[str, Any]) -> None:
        for name, state in codec.copied({key: small[key] for key in small if key in self._items}, "state").items():
            if name in self.optimizers:
                del (groups := self.optimizers[name].param_groups)[len(state) :]
                for group, settings in zip(groups, state, strict=False):
                    group.update(settings)
            else:
                self._load(name, state)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Whatever the block does to their modes and generators is undone."""
        drawn = {name: self._state(name) for name, item in self._items.items() if isinstance(item, preserve.GENERATORS)}
        try:
            with kept_modes(item for item in (self._model, *self._items.values()) if isinstance(item, nn.Module)):
                yield
        finally:
            self.rewind(drawn)


def _arrays(container: Any) -> dict[str, Any]:
    return {path: leaf for path, leaf in nested.leaves(container) if isinstance(leaf, torch.Tensor | np.ndarray)}


def _kind(optimizer: Optimizer) -> str:
    return type(getattr(optimizer, "optimizer", optimizer)).__name__


def _is_scheduler(item: Any) -> bool:
    drives = hasattr(item, "optimizer") or hasattr(item, "optimizers")
    return drives and hasattr(item, "state_dict") and not isinstance(item, Optimizer | nn.Module)


def _is_parameter(leaf: Any) -> bool:
    return isinstance(leaf, nn.Parameter) or (isinstance(leaf, torch.Tensor) and leaf.is_leaf and leaf.requires_grad)


def _assign(current: Any, saved: Any, fixed: Collection[str], path: str = "") -> Any:
    """`saved`, in the very containers, parameters and `fixed` arrays of `current`: the loop may refer to those."""
    if isinstance(current, dict) and isinstance(saved, dict):
        merged = {key: _assign(current.get(key), value, fixed, f"{path}[{key!r}]") for key, value in saved.items()}
        current.clear()
        for key, value in merged.items():
            current[key] = value
    elif isinstance(current, list) and isinstance(saved, list):
        pairs = enumerate(zip(current, saved, strict=False))
        current[:] = [_assign(old, new, fixed, f"{path}[{at}]") for at, (old, new) in pairs] + saved[len(current) :]
    elif (path in fixed or _is_parameter(current)) and getattr(current, "shape", None) == getattr(saved, "shape", -1):
        (current.detach() if torch.is_tensor(current) else current)[...] = saved
    else:
        return saved
    return current

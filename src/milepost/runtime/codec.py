"""State as JSON beside a table of tensors, with no pickle.

Plain JSON turns integer keys into text and tuples into lists, and `MultiStepLR` then silently never decays. So every
value that JSON would alter is tagged, and a value that cannot come back as it was is refused.
"""

import base64
import collections
import dataclasses
import math
import types
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from milepost.errors import ConfigError, DamagedError

_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict, "counter": collections.Counter}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_DEFAULTS: dict[str, Any] = {"int": int, "float": float, "list": list, "dict": dict, "set": set}
_TAGS = {cls: tag for tag, cls in (_MAPPINGS | _COLLECTIONS).items()}
_LONG = 256


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"  # Importing the class takes a second.


class Fields(dict[str, Any]):
    """Stands in for a batch's own mapping class, such as a tokenizer's output."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Encoder:
    """`lenient` is for batches: a container of the user's own class comes back as a stand-in with the same fields."""

    def __init__(self, tensors: MutableMapping[str, torch.Tensor], prefix: str = "", lenient: bool = False) -> None:
        self._tensors, self._prefix, self._lenient = tensors, prefix, lenient
        self._sharded = 0

    def encode(self, value: Any, where: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "value": str(value)}
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), where)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            return self._array(value)
        if kind is list:
            return self._items(value, where)
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return self._fields(value, where)
        if kind is tuple and len(value) > _LONG and all(type(item) is int and 0 <= item < 2**63 for item in value):
            return {"$": "integers", "array": self._array(np.array(value))}  # Python's random state, at every save.
        if kind in _MAPPINGS.values():
            return {"$": _TAGS[kind], "items": self._pairs(value, where)}
        if kind in _COLLECTIONS.values():
            ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return {"$": _TAGS[kind], "items": self._items(ordered, where)}
        return self._rare(value, where)

    def _rare(self, value: Any, where: str) -> Any:
        kind = type(value)
        if kind is bytes:
            return {"$": "bytes", "value": base64.b64encode(value).decode()}
        if kind is collections.deque:
            return {"$": "deque", "items": self._items(value, where), "maxlen": value.maxlen}
        if kind is collections.defaultdict and value.default_factory in _DEFAULTS.values():
            return {"$": "defaultdict", "items": self._pairs(value, where), "default": value.default_factory.__name__}
        if kind in (torch.dtype, torch.device):
            return {"$": kind.__name__, "value": str(value).removeprefix("torch.")}
        if self._lenient:
            if isinstance(value, tuple) and hasattr(value, "_asdict"):
                return {"$": "namedtuple", "fields": self._fields(value._asdict(), where)}
            if isinstance(value, Mapping):
                return {"$": "fields", "items": self._pairs(value, where)}
            if dataclasses.is_dataclass(value) or kind is types.SimpleNamespace:
                names = (
                    [field.name for field in dataclasses.fields(value)]
                    if kind is not types.SimpleNamespace
                    else vars(value)
                )
                return {"$": "namespace", "fields": self._fields({name: getattr(value, name) for name in names}, where)}
            if isinstance(value, np.ndarray):
                return {"$": "objects", "items": self._items(value.tolist(), where)}
        raise ConfigError(
            f"{where} is a {kind.__name__}, which cannot be saved without pickle. State may hold tensors, arrays, "
            "numbers, text, bytes, and the standard containers of them."
        )

    def _items(self, items: Any, where: str) -> list[Any]:
        return [self.encode(item, f"{where}[{index}]") for index, item in enumerate(items)]

    def _fields(self, fields: Mapping[str, Any], where: str) -> dict[str, Any]:
        return {key: self.encode(item, f"{where}.{key}") for key, item in fields.items()}

    def _pairs(self, mapping: Mapping[Any, Any], where: str) -> list[Any]:
        return [[self.encode(key, where), self.encode(item, f"{where}[{key!r}]")] for key, item in mapping.items()]

    def _put(self, tensor: torch.Tensor) -> str:
        name = f"{self._prefix}{len(self._tensors)}"
        if is_sharded(tensor):  # Counted apart, so that every rank gives it one name whatever else it holds.
            self._sharded += 1
            name = f"{self._prefix}sharded{self._sharded}"
        self._tensors[name] = tensor
        return name

    def _tensor(self, tensor: torch.Tensor, where: str) -> Any:
        if tensor.is_sparse:  # As it is, not coalesced: merging its entries would change later sums in the last bit.
            parts = {"indices": self._put(tensor._indices()), "values": self._put(tensor._values())}
            return {"$": "sparse", **parts, "shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise ConfigError(f"{where} is a compressed, quantized or nested tensor, which cannot be saved")
        if tensor.is_complex():
            return {"$": "complex", "name": self._put(torch.view_as_real(tensor.resolve_conj()))}
        return {"$": "tensor", "name": self._put(tensor)}

    def _array(self, value: Any) -> Any:
        array = np.asarray(value)
        data = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {"$": tag, "name": self._put(data), "dtype": array.dtype.str, "shape": list(array.shape)}


def decode(node: Any, tensors: Mapping[str, torch.Tensor], copy: bool = True) -> Any:
    """With `copy`, every tensor comes back in memory of its own."""
    if isinstance(node, list):
        return [decode(item, tensors, copy) for item in node]
    if not isinstance(node, dict):
        return node
    inside = {key: decode(item, tensors, copy) for key, item in node.items()}
    match tag := inside.get("$"):
        case None:
            return inside
        case "tensor":
            return tensors[inside["name"]].clone() if copy else tensors[inside["name"]]
        case "complex":
            return torch.view_as_complex(tensors[inside["name"]].clone())
        case "sparse":
            indices, values = tensors[inside["indices"]].clone(), tensors[inside["values"]].clone()
            return torch.sparse_coo_tensor(
                indices, values, inside["shape"], check_invariants=True, is_coalesced=inside["coalesced"]
            )
        case "array" | "scalar":
            array = np.frombuffer(tensors[inside["name"]].numpy().tobytes(), inside["dtype"]).reshape(inside["shape"])
            return array.copy() if tag == "array" else array[()]
        case "integers":
            return tuple(inside["array"].tolist())
        case "float":
            return float(inside["value"])
        case "bytes":
            return base64.b64decode(inside["value"])
        case "deque":
            return collections.deque(inside["items"], inside["maxlen"])
        case "defaultdict":
            return collections.defaultdict(_DEFAULTS[inside["default"]], inside["items"])
        case "device":
            return torch.device(inside["value"])
        case "dtype" if isinstance(dtype := vars(torch).get(inside["value"]), torch.dtype):
            return dtype
        case "namedtuple":
            return collections.namedtuple("Batch", inside["fields"])(**inside["fields"])
        case "fields":
            return Fields(inside["items"])
        case "namespace":
            return types.SimpleNamespace(**inside["fields"])
        case "objects":
            return np.array(inside["items"], dtype=object)
        case str() if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(inside["items"]))
        case str() if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](inside["items"])
    raise DamagedError(f"saved state holds a value of the unknown kind {tag!r}")


def copied(value: Any, where: str, lenient: bool = False) -> Any:
    """What `value` would be after saving and loading."""
    tensors: dict[str, torch.Tensor] = {}
    return decode(Encoder(tensors, lenient=lenient).encode(value, where), tensors)


def same(left: Any, right: Any) -> bool:
    """Equality for state, in which `==` is not defined for arrays and is false for NaN."""
    tables: tuple[dict[str, torch.Tensor], ...] = ({}, {})
    trees = [Encoder(table).encode(value, "state") for table, value in zip(tables, (left, right), strict=True)]
    return trees[0] == trees[1] and all(
        torch.equal(item.cpu(), tables[1][key].cpu()) for key, item in tables[0].items()
    )

"""The JSON documents of a run: strict JSON with a format version, sealed by a checksum where immutable."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import xxhash

from milepost.errors import DamagedError, FormatError
from milepost.run import shapes
from milepost.storage.files import Files

FORMAT = 1
SHARING_FORMAT = 2
"""Of a manifest that names shared files. A release that knows none would take a part of the model for all of it."""

T = TypeVar("T")

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))
_PLAIN = frozenset({str, int, bool, type(None)})


def strict(value: Any) -> Any:
    """`value` with null in place of NaN and the infinities, which JSON does not have."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, list | tuple) else value


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(_CANONICAL.encode(value).encode())


def dump(document: Mapping[str, Any], *, sealed: bool = False) -> bytes:
    body = {"format": FORMAT, **strict(document)}
    if sealed:
        body["checksum"] = digest(body)
    return json.dumps(body, indent=1).encode() + b"\n"


def read(
    files: Files, name: str, *, sealed: bool = False, shape: type | None = None, newest: int = FORMAT
) -> dict[str, Any] | None:
    """The document, or None if there is no such file. `shape` is a `TypedDict` of what its readers rely on."""
    try:
        body = json.loads(files.read(name))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{files.url(name)} is damaged: it is not whole JSON") from error
    if not isinstance(body, dict) or not isinstance(version := body.get("format"), int):
        raise DamagedError(f"{files.url(name)} is damaged, or is not Milepost's: it has no format version")
    if version > newest:
        raise FormatError(
            f"{files.url(name)} has format {version}, which is newer than this Milepost's format {newest}. "
            "Upgrade Milepost to open it."
        )
    if sealed and body.pop("checksum", None) != digest(body):
        raise DamagedError(f"{files.url(name)} is damaged: it does not match its own checksum")
    if shape:
        _check(shape, body, files.url(name))
    return body


def _check(cls: type, document: Mapping[str, Any], url: str) -> None:
    if key := shapes.misfit(cls, document):
        raise DamagedError(
            f"{url} is damaged: its `{key}` {'is of the wrong kind' if key in document else 'is missing'}"
        )


@functools.cache
def _fields(cls: Any) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(cls))


def build(cls: type[T], document: Mapping[str, Any], url: str) -> T:
    """A dataclass from a document. Fields that a later release added are passed over."""
    known = _fields(cls)  # type: ignore[arg-type]
    _check(cls, document, url)
    try:
        return cls(**{key: value for key, value in document.items() if key in known})
    except TypeError as error:
        raise DamagedError(f"{url} is damaged: {error}") from error

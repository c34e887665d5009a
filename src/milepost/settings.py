"""The base of every group of settings: a frozen dataclass whose fields are checked against their annotations.

Python and YAML go through the same check, so a setting has one name, one type and one error message.
"""

import dataclasses
import functools
import numbers
import os
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from annotated_types import Ge, Gt

from milepost.errors import SettingError, did_you_mean

IS_PATH = "path"

Count = Annotated[int, Gt(0)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Location = Annotated[str | Path, IS_PATH]


@dataclasses.dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not field.default:
                object.__setattr__(self, field.name, validate(field.name, hints(type(self))[field.name], value))
        self.check()

    def check(self) -> None:
        """Raise `SettingError` for what a single annotation cannot express."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        known = hints(cls)
        for key in values:
            if key not in known:
                raise SettingError(str(key), "is not a setting", did_you_mean(str(key), known))
        for field in dataclasses.fields(cls):
            if field.default is field.default_factory is dataclasses.MISSING and field.name not in values:
                raise SettingError(field.name, "is required")
        return cls(**values)

    def plain(self, *without: str) -> dict[str, Any]:
        """The settings as JSON values. Fields that hold code are named in `without`."""
        names = [field.name for field in dataclasses.fields(self) if field.name not in without]
        return {name: _plain(getattr(self, name)) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.plain()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def hints(cls: type) -> dict[str, Any]:
    """A group's annotations, by field."""
    return _hints(cls)


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    found = typing.get_type_hints(cls, include_extras=True)
    return {field.name: found[field.name] for field in dataclasses.fields(cls)}


def parts(hint: Any) -> Iterator[Any]:
    """An annotation and everything inside it."""
    yield hint
    for argument in typing.get_args(hint):
        yield from parts(argument)


def group_in(hint: Any) -> type[Settings] | None:
    """The nested group of settings that an annotation names, if any."""
    options = (hint, *typing.get_args(hint)) if type(None) in typing.get_args(hint) else (hint,)
    return next((part for part in options if isinstance(part, type) and issubclass(part, Settings)), None)


def validate(key: str, hint: Any, value: Any) -> Any:
    """`value` as the annotated type. Nothing is coerced but NumPy's numbers and whole floats such as 1e5."""
    if hint is Any:
        return value
    if (group := group_in(hint)) and value is not None:
        return _nested(key, group, value)
    from pydantic import ValidationError  # Only here, since many commands have no setting to check.

    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        value = int(float(value)) if isinstance(value, float) and value.is_integer() else value
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    try:
        return _adapter(hint).validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        wanted = re.sub(r"^Input should ", "", first["msg"]).replace("a valid integer", "a whole number")
        problem = f"must {wanted.replace('a valid', 'a')}" if wanted != first["msg"] else "must be a list"
        raise SettingError(key, f"{problem}, not {first['input']!r:.80}") from None


def _nested(key: str, group: type[Settings], value: Any) -> Settings:
    if isinstance(value, group):
        return value
    if isinstance(value, str):  # `optimizer: sgd` is short for a group with only its first argument set.
        value = {min(dataclasses.fields(group), key=lambda field: field.kw_only is True).name: value}
    if not isinstance(value, Mapping):
        raise SettingError(key, f"must be a mapping or {group.__name__}(...), not {value!r:.80}")
    try:
        return group.from_mapping(value)
    except SettingError as error:
        raise SettingError(f"{key}.{error.key}", error.problem, error.hint) from None


@functools.cache
def _adapter(hint: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))


def check_name(key: str, name: str) -> None:
    """Names of evaluations and exporters become folder names on every kind of store."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise SettingError(key, f"must be at most 64 letters, digits, dots, dashes and underscores, not {name!r:.80}")


def parse_size(key: str, size: int | str) -> int:
    """Bytes, from a number of bytes or text such as `2048MB`. As is usual for memory, units are powers of 1024."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?B?\s*", str(size).upper())
    amount = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if amount < 2**20:
        raise SettingError(key, f"must be a size of at least 1MB, such as 2048MB or 4GB, not {size!r}")
    return amount

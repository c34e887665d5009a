"""Whether a JSON value has the shape that an annotation gives. It only looks, since a long run has many documents."""

import functools
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

Test = Callable[[Any], bool]

_SCALARS: dict[Any, Test] = {
    Any: lambda value: True,
    int: lambda value: type(value) is int and abs(value) < 2**63,
    float: lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max,
}


def misfit(cls: type, document: Mapping[str, Any]) -> str | None:
    """The first field of a dataclass or a `TypedDict` that the document has wrong. Other keys are passed over."""
    for key, fits in _fields(cls).items():
        if key in document and not fits(document[key]):
            return key
    return min(getattr(cls, "__required_keys__", set()) - document.keys(), default=None)


@functools.cache
def _fields(cls: Any) -> dict[str, Test]:
    return {key: _test(hint) for key, hint in typing.get_type_hints(cls).items()}


def _test(hint: Any) -> Test:
    origin, inside = typing.get_origin(hint), typing.get_args(hint)
    if hint in _SCALARS:
        return _SCALARS[hint]
    if typing.is_typeddict(hint):
        return lambda value: type(value) is dict and misfit(hint, value) is None
    if origin is None:
        return lambda value: isinstance(value, hint)
    if origin is Literal:  # A later release may have more choices.
        return _test(type(inside[0]))
    tests = [_test(part) for part in inside if part is not ...]
    if origin in (typing.Union, types.UnionType):
        return lambda value: any(fits(value) for fits in tests)
    if origin in (dict, Mapping):
        return lambda value: type(value) is dict and all(map(tests[1], value.values()))
    if origin is tuple and ... not in inside:
        return lambda value: (
            type(value) is list and len(value) == len(tests) and all(map(lambda fits, item: fits(item), tests, value))
        )
    if origin in (tuple, list, Sequence):
        return lambda value: type(value) is list and all(map(tests[0], value))
    return _SCALARS[Any]

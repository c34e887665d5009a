"""Packing a program's objects for another interpreter: a sidecar, a Ray actor or a loader's worker."""

import contextlib
import importlib
import io
import multiprocessing
import operator
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from milepost.runtime import switches


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A function that uses `torch` and has an attribute `classes` is taken to need `torch.classes`, which is a
        # module of a class of its own that cloudpickle does not know.
        odd = isinstance(value, types.ModuleType) and type(value) is not types.ModuleType
        if odd and sys.modules.get(name := value.__name__) is value:
            return importlib.import_module, (name,)
        if isinstance(value, types.CodeType):  # cloudpickle may drop the file's name, which tracebacks need.
            return _code_in, (value.co_filename, *_PARTS_OF_CODE[types.CodeType](value))
        return super().reducer_override(value)


def _code_in(file: str, make: Callable[..., types.CodeType], arguments: tuple[Any, ...]) -> types.CodeType:
    return make(*arguments).replace(co_filename=file)


def packed(value: Any) -> bytes:
    _Packer(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def process_settings() -> tuple[dict[str, Any], str | None]:
    """What a fresh interpreter must adopt, to compute and to start workers as this one does."""
    return switches.current(), multiprocessing.get_start_method(allow_none=True)


def adopt(numeric: dict[str, Any], start_method: str | None) -> None:
    """In a process that has the program's code only by value."""
    switches.apply(numeric)
    multiprocessing.set_start_method(start_method, force=True)
    _send_code_to_workers()


def _send_code_to_workers() -> None:
    """From now on, `multiprocessing` sends by value the classes and functions that a new process could not import.

    A worker that is not forked needs that for its dataset, and any worker for a batch of the program's own class. All
    else goes as before, so tensors and locks are still shared.
    """
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


@contextlib.contextmanager
def sending_code_to_workers() -> Iterator[None]:
    """For the user's own process, where `multiprocessing` is otherwise left as it is."""
    before = vars(ForkingPickler).get("reducer_override")
    _send_code_to_workers()
    try:
        yield
    finally:
        if before is None:
            del ForkingPickler.reducer_override
        else:
            ForkingPickler.reducer_override = before  # type: ignore[method-assign]


_CODE = type, types.FunctionType, types.ModuleType
_PARTS_OF_CODE = cloudpickle.Pickler.dispatch_table


def _reduce(pickler: Any, value: Any) -> Any:
    if type(value) in _PARTS_OF_CODE and type(value) not in pickler.dispatch_table:
        return _PARTS_OF_CODE[type(value)](value)
    if not isinstance(value, _CODE) or _in_the_script(value):
        return NotImplemented
    if "packer" not in vars(pickler):  # One for the whole message, so that functions go on sharing their globals.
        pickler.packer = _Packer(io.BytesIO())
    if (found := pickler.packer.reducer_override(value)) is NotImplemented:
        return found
    return _rebuilt, found[:2], *found[2:]


def _in_the_script(value: Any) -> bool:
    """A new process runs the script again, and so finds these by name."""
    script = sys.modules["__main__"]
    if getattr(value, "__module__", None) == "__main__" and hasattr(script, "__file__"):
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(value.__qualname__)(script) is value
    return False


def _rebuilt(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """A worker that was sent a class may have to send it back."""
    if multiprocessing.parent_process() or starting_as_a_worker():
        _send_code_to_workers()
    return make(*arguments)


def starting_as_a_worker() -> bool:
    """Whether `multiprocessing` is still setting this process up, which includes running the script again."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)

"""The ranks that take each step together, and how they tell each other things. One process is a group of one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from milepost import errors
from milepost.errors import MilepostError, PeerError, explain
from milepost.runtime import wire
from milepost.runtime.resources import out_of_memory
from milepost.runtime.signals import StopSignals

T = TypeVar("T")

_FRAME = 512
"""Most messages fit in this, and then take one round."""
_KINDS: tuple[type[Exception], ...] = (
    errors.DamagedError,
    errors.FormatError,
    errors.MismatchError,
    errors.StoreError,
    errors.NonFiniteError,
    errors.ConfigError,
    ValueError,
    ZeroDivisionError,
    IndexError,
)
"""What callers tell apart, so that an error on one rank is handled alike on all."""


class Group:
    """Every rank must call the same methods in the same order. Values are whatever the codec can hold.

    These go over gloo on the host, so they never wait for a device. Gradients use the device's own collectives.
    """

    def __init__(self, rank: int = 0, names: Sequence[str] = ("the trainer",), channel: Any = None) -> None:
        self.rank, self.size, self.chief, self.names = rank, len(names), rank == 0, names
        self.channel = channel
        self.background = self
        """The same ranks on a channel of their own, for the threads that write checkpoints."""
        self.gradients: Any = None
        """The process group for the buckets. The model's own collectives are on the default one, in their own order."""
        self.jobs: dict[str, Callable[..., Any]] = {}
        """What the chief may ask for with `call_on_all`."""
        self.cause_of: Callable[[BaseException], BaseException | None] = lambda _: None
        """For an error here: another rank's, if that has led to it."""

    def _run(self, collective: Callable[..., Any], *arguments: Any) -> None:
        try:
            collective(*arguments, group=self.channel)
        except RuntimeError as error:
            raise PeerError(f"{self.names[self.rank]} lost touch with the other ranks: {error}") from error

    def all_max(self, *numbers: float) -> list[float]:
        """The largest of each number over the ranks."""
        if self.size == 1:
            return list(numbers)
        return list(self._exchange(torch.tensor(numbers, dtype=torch.float64, device="cpu")).amax(0).tolist())

    def _exchange(self, own: torch.Tensor) -> torch.Tensor:
        """A row from each rank. gloo's all-to-all is one round, and its other collectives go round a ring."""
        rows = own.new_empty((self.size, len(own)))
        self._run(dist.all_to_all_single, rows, own.repeat(self.size, 1))
        return rows

    def barrier(self) -> None:
        self.all_max(0)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        data = b"".join(wire.pack(value))
        frames = self._exchange(_framed(data))
        rows = frames[:, 8:]
        if (longest := max(map(_length, frames))) > _FRAME:
            self._run(dist.all_gather, list(rows := frames.new_empty((self.size, longest))), _padded(data, longest))
        return [wire.unpack(row.numpy().data) for row in rows]

    def collect(self, value: T) -> list[T]:
        """Every rank's value, on the chief. The others get an empty list."""
        if self.size == 1:
            return [value]
        data = b"" if self.chief else b"".join(wire.pack(value))
        own = _padded(data, int(self.all_max(len(data))[0]))
        rows = [torch.empty_like(own) for _ in range(self.size)] if self.chief else []
        self._run(dist.gather, own, rows or None, 0)
        return [value, *(wire.unpack(row.numpy().data) for row in rows[1:])] if self.chief else []

    def broadcast(self, value: T) -> T:
        """The chief's value."""
        if self.size == 1:
            return value
        data = b"".join(wire.pack(value)) if self.chief else b""
        self._run(dist.broadcast, frame := _framed(data), 0)
        body = frame[8:]
        if (length := _length(frame)) > _FRAME:
            self._run(dist.broadcast, body := _padded(data, length), 0)
        return value if self.chief else wire.unpack(body.numpy().data)

    def hear(self, signals: StopSignals) -> None:
        """A stop signal that has reached one rank reaches them all."""
        if number := int(self.all_max(signals.received or 0)[0]):
            signals.received = number

    def run_on_chief(self, work: Callable[[], T]) -> T:
        """The chief does the work, and all get its outcome. Meanwhile the others do what it asks with `call_on_all`."""
        if self.chief:
            outcome = work()
            self.broadcast((None, outcome))
            return outcome
        message: Any = self.broadcast(None)
        while message[0] is not None:
            try:
                self.jobs[message[0]](*message[1])
            except BaseException as error:
                if not _is_agreed(error):  # Otherwise the chief has it too, and decides what comes next.
                    raise
            message = self.broadcast(None)
        return message[1]  # type: ignore[no-any-return]

    def call_on_all(self, job: str, *arguments: Any) -> Any:
        """For the chief, inside `run_on_chief`: run one of `jobs` on every rank."""
        self.broadcast((job, arguments))
        try:
            return self.jobs[job](*arguments)
        except Exception as error:
            if self.size == 1 or isinstance(error, PeerError) or _is_agreed(error):
                raise
            # The ranks are out of step now, so nothing may catch this and try again.
            raise PeerError(explain(error)) from error

    def agree(self, error: Exception | None, value: T) -> list[T]:
        """`gather`, except that every rank raises if one of them has an error."""
        if isinstance(error, PeerError):
            raise error
        reports = self.gather((error and _described(error), value))
        for rank, (report, _) in enumerate(reports):
            if report:
                kinds: dict[str, type[Exception]] = {cls.__name__: cls for cls in _KINDS}
                kind = (kinds | {"MemoryError": MemoryError}).get(report[0], MilepostError)
                own = error if rank == self.rank else None
                raise self.agreed(own or kind(f"on {self.names[rank]}, {report[1]}"))
        return [item for _, item in reports]

    def agreed(self, error: BaseException) -> BaseException:
        """Mark an error that every rank is raising, after which they are still in step."""
        vars(error)["agreed"] = True
        return error

    @contextlib.contextmanager
    def agreeing(self) -> Iterator[None]:
        """The block fails on every rank or on none. It must hold no collective that an error could skip."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            self.agree(error, None)
        else:
            self.agree(None, None)


ALONE = Group()


def _padded(data: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data).ljust(length, b"\0"), dtype=torch.uint8)


def _framed(data: bytes) -> torch.Tensor:
    return _padded(len(data).to_bytes(8, "little") + data[:_FRAME], 8 + _FRAME)


def _length(frame: torch.Tensor) -> int:
    return int.from_bytes(frame.numpy().data[:8], "little")


def _described(error: Exception) -> tuple[str, str]:
    kind = MemoryError if out_of_memory(error) else next((cls for cls in _KINDS if isinstance(error, cls)), Exception)
    return kind.__name__, explain(error)


def _is_agreed(error: BaseException) -> bool:
    return "agreed" in vars(error)

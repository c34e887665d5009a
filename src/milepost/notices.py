"""What Milepost tells people. It goes through the `milepost` logger, which prints to standard error by default."""

import contextlib
import functools
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import TextIO, cast

from milepost.errors import printable


class _Fallback(logging.Handler):
    """Prints only while the program has no console handler of its own, so that no line appears twice."""

    def emit(self, record: logging.LogRecord) -> None:
        consoles = (sys.stdout, sys.stderr)
        if sys.stderr is None or any(
            getattr(handler, "stream", None) in consoles for handler in logging.getLogger().handlers
        ):
            return
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            sys.stderr.write(f"{prefix}{record.getMessage()}\n")
            sys.stderr.flush()
        except (OSError, ValueError):  # A closed terminal or pipe must not end training.
            return


@functools.cache
def logger() -> logging.Logger:
    log = logging.getLogger("milepost")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.handlers:
        log.addHandler(_Fallback())
    return log


@contextlib.contextmanager
def muted(when: bool) -> Iterator[None]:
    """Only errors pass: on ranks that would repeat the chief, and around work that is done a second time."""
    before = logger().level
    if when:
        logger().setLevel(max(before, logging.ERROR))
    try:
        yield
    finally:
        if when:
            logger().setLevel(before)


@contextlib.contextmanager
def libraries_muted() -> Iterator[None]:
    """No warning or log record passes. It is for libraries that bury one useful line under pages of their own."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def say(message: str) -> None:
    logger().info(printable(message))


def warn(message: str) -> None:
    logger().warning(printable(message))


def alarm(message: str) -> None:
    logger().error(printable(message))


class _Printable(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(printable(text.replace("\r\n", "\n")))


def for_a_terminal(stream: TextIO) -> TextIO:
    """For data: a file or a pipe gets it as it is, and a terminal without control codes."""
    return cast(TextIO, _Printable(stream)) if stream.isatty() else stream


def write_out(text: object, end: str = "\n") -> None:
    """`print`, for what may hold users' text."""
    print(text, end=end, file=for_a_terminal(sys.stdout))


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def metrics_text(metrics: Mapping[str, object], most: int | None = None) -> str:
    """Those that are single numbers, on one line."""
    numbers = [f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, int | float)]
    return printable("  ".join(numbers[:most]))


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"

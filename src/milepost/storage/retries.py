"""Trying a request again, for a bounded time, and turning whatever a client library raises into one error."""

import math
import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from milepost.errors import ConfigError, RequestError
from milepost.notices import say, warn

T = TypeVar("T")

LIMIT_VARIABLE = "MILEPOST_STORE_RETRY_SECS"
LIMIT_SECS = 600.0
FIRST_CONTACT_SECS = 20.0
"""A store that has never answered is more likely misnamed than down."""
FIRST_PAUSE_SECS, LONGEST_PAUSE_SECS = 0.1, 10.0
_QUIET_SECS = 5.0
_WRITTEN_OFF_SECS = 60.0

_jitter = random.SystemRandom()  # The global generator is part of the training state.


def without_secrets(text: str) -> str:
    """`text` without the credentials and the queries of the URLs in it."""
    return re.sub(r"(://[^\s?]*)\?[^\s\"']*", r"\1?***", re.sub(r"://\S*@", "://***@", text))


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(LIMIT_SECS)
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise ConfigError(f"{LIMIT_VARIABLE} must be a number of seconds, and is {text!r}")
    return float(text)


class Retries:
    """One store's requests, from every thread."""

    def __init__(self, transient: Callable[[Exception], bool]) -> None:
        self._transient = transient
        self._answered = self._warned = False
        self._gave_up = -math.inf

    def call(self, what: str, request: Callable[[], T], before: Callable[[bool], None] = lambda again: None) -> T:
        """`before` runs ahead of each attempt, and may raise. That a file is missing, or is there, is an answer."""
        began, pause, attempts, limit = time.monotonic(), FIRST_PAUSE_SECS, 0, _limit()
        while True:
            before(attempts > 0)
            attempts += 1
            try:
                answer = request()
            except (FileNotFoundError, FileExistsError):
                self._note_answer()
                raise
            except MemoryError:
                raise
            except Exception as error:  # noqa: BLE001  # Client libraries share no base class.
                cause = without_secrets(str(error) or type(error).__name__).rstrip(".")
                transient = self._transient(error)
            else:
                self._note_answer()
                return answer
            # Raised outside the handler, since the library's own error may hold a secret and tracebacks are recorded.
            if not transient:
                raise RequestError(f"cannot {what}: {cause}")
            now = time.monotonic()
            left = began + (limit if self._answered else min(limit, FIRST_CONTACT_SECS)) - now
            if left <= 0:
                self._gave_up = now
            # The clean-up after a request that gave up must not wait as long again for each of its own.
            if now - self._gave_up < _WRITTEN_OFF_SECS:
                raise RequestError(f"cannot {what}: {cause}. Gave up at attempt {attempts}, after {now - began:.0f} s")
            if now - began >= _QUIET_SECS and not self._warned:
                self._warned = True
                warn(f"cannot {what}: {cause}. Trying again for up to {left:.0f} s.")
            time.sleep(min(left, _jitter.uniform(pause / 2, pause)))
            pause = min(2 * pause, LONGEST_PAUSE_SECS)

    def _note_answer(self) -> None:
        if self._warned:
            say("the store answers again")
        self._answered, self._warned, self._gave_up = True, False, -math.inf

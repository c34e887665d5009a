"""The chief's desk: the one global step, the dealing of batches, and the news that the job is over."""

import contextlib
import itertools
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Self

from milepost.errors import Interrupted, PeerError, explain, some
from milepost.launch.parameter_server.link import Listener
from milepost.notices import say, warn
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.spec.specs import RunConfig

_FAREWELL_SECS = 2.0


class Coordinator:
    """Updates are committed only while the chief is in a step of its own, and never past the limit that it has set.

    So the step stands still whenever the chief's loop looks at it, to save, to stop or to call a hook.
    """

    def __init__(self, place: Placement, config: RunConfig, signals: StopSignals) -> None:
        self.place, self._config, self._signals = place, config, signals
        self._changed = threading.Condition()
        self._poll_secs = min(1.0, config.peer_timeout_secs / 4)
        self.step, self._limit = 0, 0.0
        self._numbers = itertools.count()
        self._welcome: dict[str, Any] | None = None
        self._apply: Callable[[int, str | None], None]
        self._workers: dict[int, tuple[str, str]] = {}
        """By the thread of its connection, a worker's name and token."""
        self._idle: set[int] = set()
        self._listeners: set[int] = set()
        self._untold = set(range(len(place.servers)))
        self._outcome: dict[str, Any] = {}
        self._over, self._call = threading.Event(), uuid.uuid4().hex
        self._failure: Exception | None = None
        self.gone: list[str] = []
        """Tokens whose gradients the servers may drop."""
        self.stop_request: str | None = None

    def __enter__(self) -> Self:
        assert self.place.chief
        self._listener = Listener(self.place.chief, self.place.name, self, self._left)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.dismiss(error)
        self._listener.close()

    def begin(self, step: int, welcome: dict[str, Any], apply: Callable[[int, str | None], None]) -> None:
        with self._changed:
            self.step, self._welcome, self._apply = step, welcome, apply
            self._changed.notify_all()

    @contextlib.contextmanager
    def opened(self, limit: float) -> Iterator[None]:
        with self._changed:
            self._limit = limit
            self._changed.notify_all()
        try:
            yield
        finally:
            self.shut()

    def shut(self) -> None:
        with self._changed:
            self._limit = 0
            if self._failure:
                raise self._failure

    def commit(self, token: str | None) -> bool:
        """Make a staged update the next step, if the limit allows one."""
        with self._changed:
            if self.step >= self._limit or self._failure:
                return False
            try:
                self._apply(self.step, token)
            except Exception as error:
                self._failure = error  # Some servers may have applied it, so nothing more may be saved.
                raise
            self.step += 1
            self._changed.notify_all()
            return True

    def await_workers(self) -> None:
        """The chief's data has ended. Let the others commit what they still have."""
        with self._changed:
            while self._workers.keys() - self._idle and self.step < self._limit and not self._failure:
                if not self._changed.wait(self._config.peer_timeout_secs):
                    return

    def dismiss(self, error: BaseException | None = None) -> None:
        with self._changed:
            if self._outcome:
                return
            if isinstance(error, Interrupted):
                self._outcome = {"signal": int(error.signal)}
            else:
                self._outcome = {"error": error and f"{self.place.name} failed: {explain(error)}"}
            self._over.set()
            self._changed.notify_all()
            patience = _FAREWELL_SECS if error or self._welcome else self._config.join_timeout_secs
            if not self._changed.wait_for(lambda: not self._untold, patience) and not error:
                warn(f"{some(map(self.place.server_name, sorted(self._untold)))} could not be told to exit")
            self._changed.wait_for(lambda: not self._listeners, _FAREWELL_SECS)

    def _await(self, condition: Callable[[], object]) -> bool:
        """Briefly. The one who asked then asks again, and so can tell a chief that is busy from one that is lost."""
        return bool(self._changed.wait_for(lambda: self._outcome or condition(), self._poll_secs)) and not self._outcome

    def on_news(self, server: int | None, signal: int | None) -> dict[str, Any]:
        """It takes no lock until the end, so that a server which holds up a commit does not silence the chief."""
        self._listeners.add(threading.get_ident())
        if signal:
            self._signals.received = signal
        if not self._over.wait(self._poll_secs):
            return {}
        with self._changed:
            self._untold -= {server}
            self._changed.notify_all()
        return {**self._outcome, "call": self._call}

    def on_call(self) -> str:
        return self._call

    def on_join(self, name: str, token: str) -> dict[str, Any] | None:
        with self._changed:
            if not self._await(lambda: self._welcome):
                return None
            self._workers[threading.get_ident()] = name, token
            say(f"{name} joins at step {self.step}")
            return {**(self._welcome or {}), "step": self.step}

    def on_number(self) -> int:
        return next(self._numbers)

    def on_commit(self, token: str | None, stop_request: str | None) -> int | None:
        with self._changed:
            self.stop_request = self.stop_request if stop_request is None else stop_request
            committed = self._await(lambda: self.step < self._limit and not self._failure) and self.commit(token)
            return self.step if committed else None

    def on_idle(self) -> None:
        with self._changed:
            self._idle.add(threading.get_ident())
            self._changed.notify_all()

    def on_failure(self, message: str) -> None:
        with self._changed:
            self._failure = self._failure or PeerError(message)
            self._changed.notify_all()

    def _left(self) -> None:
        with self._changed:
            thread = threading.get_ident()
            self._idle.discard(thread)
            self._listeners.discard(thread)
            if (worker := self._workers.pop(thread, None)) and not self._outcome:
                self.gone.append(worker[1])
                warn(f"{worker[0]} left at step {self.step}. Training goes on, and it may come back.")
            self._changed.notify_all()

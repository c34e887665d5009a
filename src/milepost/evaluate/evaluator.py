"""The evaluator: it works through a run's backlog, and gives every checkpoint one result for each evaluation.

Inline, in a sidecar, afterwards or on another machine, this is the one class that does it. It holds no state that
matters, so any number of them can run, die and start again.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Generic, TypeVar

from milepost.errors import FormatError, PeerError, explain
from milepost.evaluate.contract import AnyStation, Caching
from milepost.notices import alarm, say, warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run, claim_name
from milepost.run.ledger import Ledger, Standing, State
from milepost.run.records import Cause, Failure

_UNREADABLE = "unreadable"
"""The digest of an evaluation whose data cannot be read through. Its failures are recorded under that."""

Station = TypeVar("Station", bound=AnyStation)


class Evaluator(Generic[Station]):
    def __init__(
        self,
        run: Run,
        stations: Sequence[Station],
        export: Callable[[Station, str], object],
        interrupt: Callable[[], None],
    ) -> None:
        """`export` is given a station and its digest whenever it may have something new for its exporters."""
        self.run, self.stations, self._export, self._interrupt = run, stations, export, interrupt
        self._digests: dict[str, str] = {}
        self._not_before = {station.name: time.monotonic() + station.spec.start_delay_secs for station in stations}
        self.retry: Collection[str] = ()
        """Files of failures that get one more attempt, and of skips that get their first."""
        self.only: int | None = None
        """The one step that was asked for."""

    def digest(self, station: Station) -> str:
        if station.name not in self._digests:
            try:
                self._adopt(station.name, station.digest())
            except Exception:  # noqa: BLE001  # Each attempt will meet the error again, and record it.
                self._adopt(station.name, _UNREADABLE)
            else:
                self._score_exports(station)
        return self._digests[station.name]

    def _score_exports(self, station: Station) -> None:
        """After a change of data or settings, an export whose checkpoint is gone competes again on its own files."""
        digest = self._digests[station.name]
        for exporter in station.exporters:
            for step, export in self.run.exports(exporter).all().items():
                if export.evaluation_digest != digest and self._standing(station, step)[1] is None:
                    try:
                        station.score(export)
                    except PeerError:
                        raise
                    except Exception as error:  # noqa: BLE001  # It then stays as it is, unranked.
                        warn(f"{station.name} cannot score the earlier export {export.path}: {explain(error)}")

    def _adopt(self, name: str, digest: str) -> None:
        self._digests[name] = digest
        if (current := self.run.records.current(name)) != digest:
            if current and _UNREADABLE not in (current, digest):
                say(f"the data or settings of {name} have changed, so its earlier results are kept but not used")
            self.run.records.make_current(name, digest)

    @contextlib.contextmanager
    def look(self, stations: Sequence[Station] | None = None) -> Iterator[Ledger]:
        stations = self.stations if stations is None else stations
        if new := [station for station in stations if station.name not in self._digests]:
            with self.run.look(self._digests) as ledger:
                if not ledger.checkpoints:  # A digest may cost a pass over the data, so it waits for a checkpoint.
                    yield ledger  # A second look might show one, with no digest to score it under.
                    return
            for station in new:
                self.digest(station)
        with self.run.look(self._digests) as ledger:
            yield ledger

    def due(self, stations: Sequence[Station]) -> list[Station]:
        """Those whose delay and throttle allow a round now."""
        return [station for station in stations if time.monotonic() >= self._not_before[station.name]]

    def _wanted(self, station: Station, standing: Standing | None, deferred: bool) -> bool:
        if standing is None:
            return False
        if standing.state == "failed":
            return standing.failures[-1].file() in self.retry
        if standing.state == "skipped" and standing.skip:
            return self.only is not None or (not self._skips(station) and standing.skip.file() in self.retry)
        return standing.state == "waiting" or (deferred and standing.state == "deferred")

    @staticmethod
    def _skips(station: Station) -> bool:
        return station.spec.latest_only or station.spec.on_backlog == "skip"

    def backlog(self, ledger: Ledger, station: Station, deferred: bool = False) -> list[int]:
        standings = ledger.standings.get(station.name, {})
        if self.only is None:
            asked: dict[State, object] = {"waiting": True, "deferred": deferred, "failed": self.retry}
            asked["skipped"] = self.retry and not self._skips(station)
            steps = ledger.steps(station.name, *(state for state, wanted in asked.items() if wanted))
        else:
            steps = [self.only] if self.only in ledger.checkpoints else []
        return [step for step in steps if self._wanted(station, standings.get(step), deferred)]

    def round(self, stations: Sequence[Station], *, deferred: bool = False) -> None:
        """Take the whole backlog, oldest first. With `deferred`, training is over and what waited for that is due."""
        work, behind, unexported = [], [], []
        with self.look(stations) as ledger:
            for index, station in enumerate(stations):
                if steps := self.backlog(ledger, station, deferred):
                    self._not_before[station.name] = time.monotonic() + station.spec.throttle_secs
                work += [(step, index, ledger.checkpoints[step]) for step in steps]
                if len(steps) > 1 and not station.spec.latest_only:
                    behind.append(station)
                if ledger.unexported(station.name, station.exporters):
                    unexported.append(station)
        for station in unexported:
            self._export(station, self.digest(station))
        self._cache_data(behind, True)
        for step, index, checkpoint in sorted(work):
            station = stations[index]
            self._interrupt()
            if self._skip_if_stale(station, checkpoint) or self._take(station, step, deferred):
                self._export(station, self.digest(station))
                self.run.clean_up(keep=self._still_wanted)
        self._cache_data(behind, False)

    @staticmethod
    def _cache_data(stations: Sequence[Station], wanted: bool) -> None:
        for station in stations:
            if isinstance(station, Caching):
                station.cache_data(wanted)

    def _skip_if_stale(self, station: Station, checkpoint: Checkpoint) -> bool:
        if not station.spec.latest_only or self.only is not None:
            return False
        with self.run.look(self._digests) as ledger:
            stale = checkpoint.step < ledger.newest()
        if skipped := stale and self.run.skip(station.name, checkpoint, "latest_only", self._digests):
            say(f"{station.name} skips checkpoint {checkpoint.step}: there is a newer one, and latest_only is set")
        return skipped

    def _still_wanted(self) -> set[int]:
        """Retention knows only of the evaluations that the trainer declared, and this evaluator may have others."""
        with self.run.look(self._digests) as ledger:
            undeclared = self._digests.keys() - ledger.declared.keys()
            return {step for name in undeclared for step in ledger.steps(name, "waiting", "deferred")}

    def _standing(self, station: Station, step: int) -> tuple[Checkpoint | None, Standing | None]:
        """Asked for by name, so that no hint can have the work done twice."""
        with self.run.look(self._digests, at=(station.name, step)) as ledger:
            return ledger.checkpoints.get(step), ledger.standings[station.name].get(step)

    def _take(self, station: Station, step: int, deferred: bool) -> bool:
        """Evaluate one checkpoint, unless another evaluator has it or has done it."""
        if (lease := self.run.leases.acquire(claim_name(station.name, step))) is None:
            return False
        with lease:
            deaths, tried = lease.generation - 1, False
            while True:
                checkpoint, standing = self._standing(station, step)
                if not (checkpoint and standing and self._wanted(station, standing, deferred and not tried)):
                    break
                if tried:
                    time.sleep(0.1 * len(standing.failures))
                tried = True
                if deaths >= station.spec.max_attempts:
                    message = (
                        f"{deaths} evaluators in a row died on it. Something may be killing them for their memory."
                    )
                    self._fail(station, checkpoint, standing, "died", message, "give up" if deferred else "defer")
                elif self._attempt(station, checkpoint, standing, deferred):
                    break
        return tried

    def _attempt(self, station: Station, checkpoint: Checkpoint, standing: Standing, deferred: bool) -> bool:
        try:
            result = station.score(checkpoint)
        except (FormatError, PeerError):
            raise
        except Exception as error:  # noqa: BLE001  # One checkpoint's failure must not block the rest, or training.
            if self.run.checkpoints.get(checkpoint.step) != checkpoint:
                return False  # It was deleted or saved anew meanwhile, which is no fault of its own.
            cause, detail = station.diagnose(error)
            if cause == "memory":
                then = "give up" if deferred else "defer"
            elif cause in ("damaged", "mismatch"):
                then = "give up"
            else:
                then = "retry" if len(standing.failures) + 1 < station.spec.max_attempts else "give up"
            self._fail(station, checkpoint, standing, cause, explain(error), then, detail)
            return False
        if result.digest != self._digests[station.name]:
            self._adopt(station.name, result.digest)
        return True

    def _fail(
        self,
        station: Station,
        checkpoint: Checkpoint,
        standing: Standing,
        cause: Cause,
        message: str,
        then: Any,
        trace: str = "",
    ) -> None:
        failure = Failure(
            name=station.name,
            step=checkpoint.step,
            checkpoint=checkpoint.fingerprint,
            digest=self._digests[station.name],
            attempt=max((failure.attempt for failure in standing.failures), default=0) + 1,
            cause=cause,
            message=message,
            then=then,
            traceback=trace,
            # It must come after the skip that it overrules, whatever the clock of the host that wrote that.
            created=max(time.time(), standing.skip.created + 1 if standing.skip else 0),
        )
        self.run.records.add(failure)
        outlook = {"retry": " It is tried again.", "defer": " It waits until training has ended.", "give up": ""}[then]
        (alarm if then == "give up" else warn)(f"{station.name} failed at step {checkpoint.step}: {message}{outlook}")

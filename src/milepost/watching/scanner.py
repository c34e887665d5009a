"""Watching a folder: which checkpoints are new, when each is whole, and which ones got away."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from milepost.errors import StoreError, some
from milepost.notices import say, warn
from milepost.watching import layouts
from milepost.watching.layouts import Layout, Sighting, Stamp
from milepost.watching.open_handles import Changed, Hold, allowance, open_for_writing
from milepost.watching.pins import Pins

_POLL_SECS = 0.025
_REST = 20
"""A listing is followed by this many times its own CPU time in rest, however many checkpoints the trainer keeps."""
_RETRY_SECS = 5.0
_COMPLAIN_SECS = 60.0
_MOST_IN_A_GAP = 1000
_MOST_NAMED = 50
_WHICH = "A pattern can say which number is the step."


def gap(known: Collection[int], present: Collection[int], step: int) -> range:
    """The steps that a trainer which saves at fixed intervals must have written and deleted just before `step`."""
    before = sorted(other for other in known if other < step)[-2:]
    after = min((other for other in present if other > step), default=None)
    intervals = {high - low for low, high in itertools.pairwise(before)} | ({after - step} if after else set())
    if not before or before[-1] in present or len(intervals) != 1:
        return range(0)
    count, rest = divmod(step - before[-1], interval := intervals.pop())
    return range(0) if rest or count > _MOST_IN_A_GAP else range(before[-1] + interval, step, interval)


@dataclass
class _Candidate:
    step: int
    hold: Hold
    not_before: float = 0.0
    pinning: Future[None] | None = None
    obstacle: str | None = None
    error: Exception | None = None


class FolderScanner:
    """Looking never waits for pinning, and neither waits for scoring: each has its own thread."""

    def __init__(self, folder: Path, layout: Layout | None, pins: Pins, settle_secs: float) -> None:
        self._folder, self._pins, self._settle_secs = folder, pins, settle_secs
        self.layout = layout or next((item for item in layouts.KNOWN if item.name == pins.layout), None)
        self.last_news = time.monotonic()
        self._allowed, self._pinner = allowance(), ThreadPoolExecutor(1, "milepost-pin")
        self._candidates: dict[tuple[int, str], _Candidate] = {}
        self._handled: dict[str, dict[str, Stamp]] = {}
        self._steps = set(pins.steps)
        self._newest, self._cost = max(self._steps, default=-1), 0.0
        self._said: set[str] = set()
        self._unscored: set[str] = set()
        self._next_census = self.last_news + _COMPLAIN_SECS

    def close(self) -> None:
        self._pins.stopping.set()
        self._pinner.shutdown(cancel_futures=True)
        for candidate in self._candidates.values():
            candidate.hold.close()

    @contextlib.contextmanager
    def looking(self) -> Iterator[Callable[[], None]]:
        """Look in the background. Gives a check that raises whatever has ended that."""
        done = threading.Event()

        def work() -> None:
            while not done.is_set():
                try:
                    self.look()
                    if time.monotonic() >= self._next_census:
                        self._name_the_rest()
                except OSError as error:  # A network file system may come back.
                    self._warn(f"{self._folder} cannot be watched just now: {error}")
                done.wait(min(_POLL_SECS + _REST * self._cost, _RETRY_SECS))

        with ThreadPoolExecutor(1, "milepost-look") as thread:
            future = thread.submit(work)
            try:
                yield lambda: future.result() if future.done() else None
            finally:
                done.set()
        future.result()

    def catch_up(self, interrupt: Callable[[], None]) -> None:
        """Pin all that is there now. What is not whole within the settling time is left, with a warning."""
        self.look()
        deadline, owed = time.monotonic() + self._settle_secs, set(self._candidates)
        for candidate in self._candidates.values():
            candidate.not_before = 0.0
        late = False
        while left := [item for key, item in self._candidates.items() if key in owed]:
            if late and not any(item.pinning for item in left):
                break
            interrupt()
            time.sleep(min(_POLL_SECS + _REST * self._cost, 1.0))
            late = time.monotonic() >= deadline
            self.look(owed)
        for candidate in left:
            if candidate.error:
                raise StoreError(self._why(candidate)) from candidate.error
            self._warn(self._why(candidate))
        self._name_the_rest()

    def _name_the_rest(self) -> None:
        """Such as a final model under a name without a step, or a second file of one step."""
        self._next_census = time.monotonic() + _COMPLAIN_SECS
        if self.layout is None:
            return
        names = list(layouts.weights_in(self._folder))  # First, so that a file that comes meanwhile is none.
        taken = {name for sighting in self._sightings(self.layout).values() for name in sighting.files}
        rest = [name for name in names if name not in taken and name not in self._unscored]
        if rest := [name for name in rest if (self._folder / name).exists()]:
            self._unscored.update(rest)
            warn(
                f"not scored: {some(rest, _MOST_NAMED)}. Each repeats a step that is scored, or shows no step in the "
                f"layout {self.layout.name}. Give it a name with its step, or watch it with a --pattern of its own."
            )

    def look(self, only: Collection[tuple[int, str]] | None = None) -> None:
        self._collect()
        began = time.thread_time()
        if self.layout is None and (found := layouts.recognise(self._folder)):
            say(f"{self._folder} holds {found.name} checkpoints")
            self.layout = found
        if self.layout is None:
            self._cost = time.thread_time() - began
            return
        listed = self.layout.listed(self._folder)  # First, so that whatever it names is in the listing, or is gone.
        present = self._sightings(self.layout)
        self._cost = time.thread_time() - began
        for step, sighting in sorted(present.items()):
            if only is None or (step, sighting.entry) in only:
                self._notice(self.layout, step, sighting, present)
        for step in sorted(listed - present.keys() - self._steps):
            self._steps.add(step)
            self._pins.miss(step, "the trainer lists it, and its files are gone")
        self._advance(self.layout, present)

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)

    def _why(self, candidate: _Candidate) -> str:
        why = candidate.error or candidate.obstacle or "it is still being written"
        return f"{self._folder / candidate.hold.sighting.entry} is not pinned: {why}"

    def _sightings(self, layout: Layout) -> dict[int, Sighting]:
        found = list(layout.find(self._folder, layouts.names_in(self._folder)))
        for item in found:
            if item.step is None and not item.reused:
                self._warn(f"{item.entry} is passed over: its name shows no one step. {_WHICH}")
        present: dict[int, Sighting] = {}
        for item in sorted(found, key=lambda item: (item.version, not item.reused, item.modified)):
            if item.step is not None:
                if (twin := present.get(item.step)) and not twin.reused and twin.version == item.version:
                    both = " and ".join(sorted([twin.entry, item.entry]))
                    self._warn(f"{both} both show step {item.step}, so only one is scored. {_WHICH}")
                present[item.step] = item
        return present

    def _notice(self, layout: Layout, step: int, sighting: Sighting, present: Collection[int]) -> None:
        """A part of what was seen before is what a deletion leaves, and no news."""
        known = self._candidates.get(key := (step, sighting.entry))
        if known and (known.pinning or not sighting.adds_to(known.hold.sighting)):
            return
        if not known:
            handled = self._handled.get(sighting.entry)
            if handled is not None and sighting.core.items() <= handled.items():
                return
            if handled is None and self._pins.had(layout.name, step, sighting):
                self._handled[sighting.entry] = sighting.core
                return
        self._candidates[key] = _Candidate(step, Hold(self._folder, sighting, self._allowed))
        self.last_news = time.monotonic()
        if known:
            known.hold.close()
        if layout.regular and step > self._newest and self._newest not in present:
            for missed in gap(self._steps, present, step):
                self._pins.miss(missed, "by the trainer's interval, it came and went unseen")
                self._steps.add(missed)
        self._steps.add(step)
        self._newest = max(self._newest, step)

    def _advance(self, layout: Layout, present: dict[int, Sighting]) -> None:
        """Send what is whole to be pinned, in the order of its steps."""
        now, writing, settling = time.monotonic(), functools.cache(open_for_writing), False
        for key, candidate in sorted(self._candidates.items()):
            step, hold = candidate.step, candidate.hold
            if candidate.pinning or now < candidate.not_before:
                continue
            there = step in present and present[step].entry == hold.sighting.entry
            try:
                if not there:
                    hold.outlive()
                candidate.obstacle, sealed = hold.flaw, hold.sealed
            except OSError as error:
                self._put_off(candidate, error)
                continue
            if not sealed and now - hold.since < self._settle_secs:
                settling = settling or not candidate.obstacle
            elif not (sealed or there) and (
                candidate.obstacle or hold.sighting.reused or not _has_later(present, step)
            ):
                # Without a successor, it is more likely a save that failed than one that was cleaned up.
                self._drop(key, "it was deleted before it was whole" if step not in present else None)
            elif not sealed and (candidate.obstacle or hold.paths() & writing()):
                candidate.obstacle = candidate.obstacle or "a process has it open for writing"
                candidate.not_before = now + (0 if hold.flaw else min(self._settle_secs, 0.5))
                if now - hold.since > _COMPLAIN_SECS:
                    self._warn(self._why(candidate))
            elif not settling:
                candidate.pinning = self._pinner.submit(self._pins.pin, layout.name, step, hold)

    def _collect(self) -> None:
        for key, candidate in list(self._candidates.items()):
            if candidate.pinning and candidate.pinning.done():
                sighting = candidate.hold.sighting
                try:
                    candidate.pinning.result()
                except Changed:  # If it is still there, the next look finds it again.
                    there = (
                        not sighting.reused
                        and layouts.stamps(self._folder, *sighting.core).keys() == sighting.core.keys()
                    )
                    self._drop(key, None if there else "it was deleted or overwritten before it could be pinned")
                except OSError as error:
                    self._put_off(candidate, error)
                else:
                    self._handled[sighting.entry] = sighting.core
                    self._drop(key, None)

    def _put_off(self, candidate: _Candidate, error: OSError) -> None:
        """A full disk, say, has room again once the backlog is scored."""
        candidate.pinning, candidate.error, candidate.not_before = None, error, time.monotonic() + _RETRY_SECS
        self._warn(self._why(candidate))

    def _drop(self, key: tuple[int, str], missed: str | None) -> None:
        candidate = self._candidates.pop(key)
        candidate.hold.close()
        if missed:
            self._pins.miss(candidate.step, missed)


def _has_later(present: Collection[int], step: int) -> bool:
    return any(other > step for other in present)

"""What evaluators write under `results/<name>/`. Every record is created once and outlives its checkpoint."""

import dataclasses
import itertools
import math
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypedDict

from milepost.errors import DamagedError
from milepost.notices import warn
from milepost.run import documents, layout
from milepost.run.checkpoints import Checkpoint
from milepost.run.journal import Journal
from milepost.storage import ownership
from milepost.storage.files import Files

CURRENT = "current.json"
MISSED = "missed"
"""Why a watch has skipped a checkpoint that came and went unseen."""
NOT_PROVED = "not proved"
"""It begins a note on a result whose probe has passed, and cannot be trusted."""
_RECORD = re.compile(layout.RECORD)

Cause = Literal["error", "timeout", "memory", "died", "damaged", "mismatch"]


@dataclass(frozen=True, kw_only=True)
class Record:
    kind: ClassVar[str]

    name: str
    """The evaluation."""
    step: int
    checkpoint: str
    """The fingerprint of the checkpoint's raw weights. A step that was trained again differently has another."""
    digest: str
    """Of all that decides the score: data, step cap, weights, precision and metrics."""
    created: float = field(default_factory=time.time)

    def suffix(self) -> str:
        return self.kind

    def file(self) -> str:
        return f"results/{self.name}/{_file(self.step, self.checkpoint, self.digest, self.suffix())}"


def _file(step: int, fingerprint: str, digest: str, suffix: str) -> str:
    return f"{step}.{fingerprint[:16]}.{digest[:16]}.{suffix}.json"


@dataclass(frozen=True, kw_only=True)
class Result(Record):
    """One evaluation of one checkpoint."""

    kind = "result"

    metrics: Mapping[str, Any]
    examples: int
    fingerprint: str
    """Of the weights that were scored."""
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The low and high end of a 95% confidence interval, for each metric that has one."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """`confusion`: `labels`, and `counts` with a row for each true class. With many classes, `confusions` in its place:
    the most frequent `[truth, predicted, count]`. For detection, `classes`: the AP of each by name, or None."""
    weights: str = "raw"
    partial: bool = False
    """Whether `steps`, or a hook, ended it before the data did."""
    checks: tuple[str, ...] = ()
    """The layers of the proof that ran: `checksums`, `fingerprint`, `probe`."""
    mismatch: str | None = None
    """What the proof found, where `on_mismatch="warn"` let the evaluation go on."""
    notes: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What the digest was made from."""
    basis: Mapping[str, Any] = field(default_factory=dict)
    """Finer digests of the data, the metrics and the task's code. They tell a later evaluator if it is the same."""
    predictions: str | None = None
    """The file of saved predictions, relative to the run."""
    per_example: str | None = None
    """The file of per-example values, relative to the run."""
    scheduled: bool = True
    device: str = "cpu"
    seconds: float = 0.0

    def __post_init__(self) -> None:
        # JSON has no NaN and no tuples. A result must be the same before and after it is stored.
        stored = documents.strict(self.metrics)
        object.__setattr__(self, "metrics", {key: math.nan if item is None else item for key, item in stored.items()})
        object.__setattr__(self, "intervals", {key: tuple(ends) for key, ends in self.intervals.items()})
        object.__setattr__(self, "checks", tuple(self.checks))
        object.__setattr__(self, "notes", tuple(self.notes))

    @property
    def verdict(self) -> str:
        """Of the proof."""
        if self.mismatch or any(note.startswith(NOT_PROVED) for note in self.notes):
            return "MISMATCH" if self.mismatch else NOT_PROVED
        return "proved" if "probe" in self.checks else "no probe"

    def shown(self, store: Files) -> dict[str, Any]:
        """For `--json`."""
        files = {"predictions": self.predictions, "per_example": self.per_example}
        return {**vars(self), **{key: name and store.url(name) for key, name in files.items()}}

    def value(self, metric: str) -> float | None:
        """The score that rules may act on. There is none if it is NaN, or if the proof failed."""
        value = self.metrics.get(metric)
        return value if isinstance(value, int | float) and math.isfinite(value) and not self.mismatch else None


@dataclass(frozen=True, kw_only=True)
class Failure(Record):
    kind = "failure"

    attempt: int
    cause: Cause
    message: str
    then: Literal["retry", "defer", "give up"]
    """`defer` waits until training has ended."""
    traceback: str = ""

    def suffix(self) -> str:
        return f"failure-{self.attempt}"


@dataclass(frozen=True, kw_only=True)
class Skip(Record):
    """A decision not to evaluate a checkpoint. It holds whatever the evaluation's digest is."""

    kind = "skip"

    digest: str = "any"
    reason: str


@dataclass(frozen=True, kw_only=True)
class Exported(Record):
    """The named exporters have seen this result, and need its checkpoint no longer."""

    kind = "exported"

    exporters: tuple[str, ...]

    def suffix(self) -> str:
        return f"exported-{documents.digest(sorted(self.exporters))[:8]}"


_KINDS: dict[str, type[Record]] = {cls.kind: cls for cls in (Result, Failure, Skip, Exported)}


class _Current(TypedDict):
    digest: str


_REPEATED = frozenset({"name", "digest", "settings", "basis", "checks", "weights", "device", "exporters"})


class Records:
    """The records of a run. They never change, so each is read once."""

    def __init__(self, store: Files, journal: Journal) -> None:
        self._store, self._journal = store, journal
        self._known: dict[str, dict[str, Record | None]] = {}
        self._names: set[str] = set()
        self._repeated: dict[str, Any] = {}
        self._unlisted: set[str] = set()
        """Added here, and not yet seen in a listing. A stale one must not have the work done again and again."""

    def names(self) -> list[str]:
        """Of the evaluations. Whatever else lies beside their folders is the user's."""
        self._names = {name for name in self._store.list("results") if name in self._names or self._is_evaluation(name)}
        return sorted(self._names)

    def _is_evaluation(self, name: str) -> bool:
        return any(ownership.holds(layout.RESULTS, file) for file in self._store.list(f"results/{name}"))

    def add(self, record: Record) -> bool:
        """False if it was already there, and the first one stands."""
        data = documents.dump({"kind": record.kind, **dataclasses.asdict(record)}, sealed=True)
        with self._journal.adding(record.file()):
            created = self._store.create(record.file(), data, durable=not isinstance(record, Exported))
            self._unlisted.add(record.file())
            if created:
                return True
            if self._read(record.file()):
                return False
            self._store.replace(record.file(), data)  # A damaged record must not block its own repair.
            return True

    def remove(self, record: Record) -> None:
        self._store.remove(record.file())
        self._journal.removed(record.file())

    def abandon(self, record: Record) -> None:
        """Put a record where no rule sees it."""
        if isinstance(record, Result):
            folder, _, file = record.file().rpartition("/")
            self._store.replace(f"{folder}/abandoned/{file}", self._store.read(record.file()))
        self.remove(record)

    def abandoned(self, name: str) -> list[Result]:
        """The results of checkpoints that the run has gone back from."""
        folder = f"results/{name}/abandoned"
        found = (self._read(f"{folder}/{file}") for file in self._store.list(folder) if file.endswith(".json"))
        return [record for record in found if isinstance(record, Result)]

    def of(self, name: str) -> list[Record]:
        """Oldest first."""
        return sorted(self.files(name).values(), key=lambda record: record.created)

    def listed(self, name: str, steps: Iterable[int]) -> dict[int, list[str]]:
        """The names of the files at each of these steps. None is read."""
        found: dict[str, list[str]] = {str(step): [] for step in steps}
        for file in self._store.list(f"results/{name}"):
            if (step := file.partition(".")[0]) in found and _RECORD.fullmatch(file):
                found[step].append(file)
        return {int(step): files for step, files in found.items()}

    def files(self, name: str) -> dict[str, Record]:
        known, folder = self._known.get(name, {}), f"results/{name}"
        files = {file for file in self._store.list(folder) if _RECORD.fullmatch(file)}
        for path in self._unlisted.copy():
            parent, _, file = path.rpartition("/")
            if parent == folder and file in files:
                self._unlisted.discard(path)
            elif parent == folder and self._store.exists(path):
                files.add(file)
        found = {file: known.get(file) or self._read(f"{folder}/{file}", file not in known) for file in files}
        self._known[name] = found.copy()
        return {file: record for file, record in found.items() if record}

    def get(self, name: str, file: str) -> Record | None:
        """The record as it is now, whatever was read before."""
        known = self._known.setdefault(name, {})
        if record := self._read(f"results/{name}/{file}"):
            known[file] = record
        elif known.get(file):
            known.pop(file, None)
        return record

    def about(
        self, name: str, checkpoint: Checkpoint, digests: Iterable[str | None], known: Iterable[str]
    ) -> dict[str, Record | None]:
        """By name: the `known` files, and each that could change where the checkpoint stands under these digests."""
        found: dict[str, Record | None] = {}

        def ask(digest: str, suffix: str) -> Record | None:
            file = _file(checkpoint.step, checkpoint.fingerprint, digest, suffix)
            found[file] = self.get(name, file)
            return found[file]

        for digest in digests:
            if digest and ask(digest, Result.kind):
                continue
            ask(Skip.digest, Skip.kind)
            for attempt in itertools.count(1):
                if not (digest and ask(digest, f"{Failure.kind}-{attempt}")):
                    break
        return found | {file: self.get(name, file) for file in known if file not in found}

    def _read(self, file: str, tell: bool = False) -> Record | None:
        try:
            document = documents.read(self._store, file, sealed=True)
            cls = _KINDS.get(str(document.get("kind"))) if document else None
            if not (cls and document):
                return None
            for key in _REPEATED & document.keys():  # A long run holds every record, so each keeps only its own.
                if (last := self._repeated.get(key)) == document[key]:
                    document[key] = last
                self._repeated[key] = document[key]
            return documents.build(cls, document, self._store.url(file))
        except DamagedError as error:
            if tell:
                warn(f"{error}. It is passed over.")
            return None

    def setbacks(self) -> set[str]:
        """The files of the failures and skips so far. Their dates would not tell: they are by other hosts' clocks."""
        return {item.file() for name in self.names() for item in self.of(name) if isinstance(item, Failure | Skip)}

    def current(self, name: str) -> str | None:
        """The digest under which this evaluation now runs. Rules compare only results that have it."""
        document = documents.read(self._store, f"results/{name}/{CURRENT}", shape=_Current)
        return document["digest"] if document else None

    def make_current(self, name: str, digest: str) -> None:
        self._store.replace(f"results/{name}/{CURRENT}", documents.dump({"digest": digest}))

"""Committed folders: checkpoints and exports.

One protocol holds on every store. To commit, write the data, flush it, and create the manifest last. To delete,
remove the manifest first. A folder without a manifest does not exist for any reader.
"""

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import xxhash

from milepost.errors import ConfigError, DamagedError, StoreError, some
from milepost.run import documents
from milepost.run.journal import Journal
from milepost.run.layout import COMMITTED, FROZEN, MANIFEST, NEXT, UNFINISHED, WITHDRAWN
from milepost.storage import ownership
from milepost.storage.files import Chunk, Files, numbered
from milepost.storage.opening import open_files

MODEL = "model.safetensors"
INDEX = "weights.json"
MODEL_ASIDE = f"milepost/{MODEL}"
"""In an export for Hugging Face's libraries, which have their own use for the usual name."""


class Entry(TypedDict):
    size: int
    xxh3_128: str


class _Unfinished(TypedDict):
    files: list[str]


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A committed folder, as its manifest describes it. An export is one that holds only a model."""

    store: Files = field(repr=False, compare=False)
    folder: str
    step: int
    created: float = 0.0
    files: Mapping[str, Entry] = field(default_factory=dict, repr=False)
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """For each set of weights, `raw` and perhaps `ema`, the fingerprint of the live model."""
    elapsed: float = 0.0
    """Seconds of training behind it, over all restarts."""
    scheduled: bool = True
    """False for a save that only a stop caused. Patience ignores those, so that a pre-emption changes no decision."""
    evaluation_digest: str | None = None
    """For an export: the digest of the evaluation that chose it."""
    damage: str | None = None
    """Why the manifest cannot be trusted. Nothing but the step is known then."""
    preferred: str | None = None
    """The weights that made it the best, where it was chosen for its score."""
    entry: str | None = None
    """For another trainer's checkpoint: the file, folder or prefix in this folder that its own tools open."""
    staged: bool = False
    """For an export that is replacing another: its files are whole in a hidden folder, and perhaps not yet in place."""
    frozen: Mapping[str, Entry] = field(default_factory=dict, repr=False)
    """The files of its run that hold its frozen tensors."""

    @property
    def path(self) -> str:
        return self.store.url(self.folder)

    @property
    def entry_path(self) -> str:
        return f"{self.path}/{self.entry}" if self.entry else self.path

    @property
    def fingerprint(self) -> str:
        return next(iter(self.fingerprints.values()), "unknown")

    @property
    def size(self) -> int:
        return sum(entry["size"] for entry in self.files.values())

    def preferring(self, weights: str) -> "Checkpoint":
        return dataclasses.replace(self, preferred=weights)

    def resolve(self, weights: str = "auto") -> str:
        """`raw` or `ema`. By default, the averaged weights where training kept them."""
        if self.damage:
            raise DamagedError(self.damage)
        if weights == "auto":
            return self.preferred or ("ema" if "ema" in self.fingerprints else "raw")
        if weights not in self.fingerprints:
            raise ConfigError(f"{self.path} holds no {weights} weights, only {' and '.join(self.fingerprints)}")
        return weights

    def weights_file(self, weights: str) -> str:
        """The first set of weights is the model. So it is in an export too, which holds one set, raw or averaged."""
        if INDEX not in self.files:
            raise ConfigError(f"{self.path} holds only the files for from_pretrained. Name its run instead.")
        if weights != next(iter(self.fingerprints)):
            return f"{weights}.safetensors"
        return MODEL_ASIDE if MODEL_ASIDE in self.files else MODEL

    def shared(self) -> "Checkpoint":
        """Its `frozen` files, as a folder. They are found by its place, so a run may be moved or copied."""
        for run in filter(None, map(run_around, (self.path, ownership.real(self.path)))):
            store = self.store if run == self.store.url() else open_files(run)
            if all(store.exists(f"{FROZEN}/{file}") for file in self.frozen):
                return Checkpoint(store=store, folder=FROZEN, step=self.step, files=self.frozen)
        raise DamagedError(
            f"{self.path} lacks its frozen tensors, which its run keeps in {FROZEN}/{some(self.frozen)}. Copy a whole "
            "run, or take a model out of one with `milepost export RUN --output DIR`."
        )

    def shards(self, file: str) -> list[str]:
        """The files that hold these tensors. Sharded training writes one for each rank, with whole tensors in it."""
        stem, _, suffix = file.rpartition(".")
        return sorted(name for name in self.files if re.fullmatch(rf"{stem}-\d+-of-\d+\.{suffix}", name)) or [file]

    def plain(self) -> dict[str, Any]:
        """For another process, which must not depend on seeing the manifest yet."""
        return {**vars(self), "store": self.store.url()}

    @classmethod
    def from_plain(cls, fields: Mapping[str, Any], near: Files) -> "Checkpoint":
        return cls(**{**fields, "store": near if near.url() == fields["store"] else open_files(fields["store"])})

    def name_of(self, file: str) -> str:
        return _inside(self.folder, f"{NEXT}/{file}" if self.staged else file)

    def is_there(self) -> bool:
        """Whether its folder still holds it, and not nothing or a successor."""
        now = open_checkpoint(self.store, self.folder, self.step)
        return now is not None and (now.created, now.fingerprints) == (self.created, self.fingerprints)

    def chunks(self, file: str) -> Iterator[bytes]:
        """The file's bytes. Raises `DamagedError` at the end if they are not the ones that were committed."""
        if self.damage:
            raise DamagedError(self.damage)
        url = self.store.url(self.name_of(file))
        if file not in self.files:
            raise DamagedError(f"{self.path} has no {file}")
        tally = _Tally()
        try:
            yield from tally.through(self.store.chunks(self.name_of(file)))
        except FileNotFoundError:
            raise DamagedError(f"checkpoint {self.step} is damaged: {url} is missing") from None
        found, expected = tally.entry(), self.files[file]
        if found["size"] != expected["size"]:
            problem = f"has {found['size']} bytes, and {expected['size']} were written"
        elif found["xxh3_128"] != expected["xxh3_128"]:
            problem = "does not match its checksum: it was changed, or swapped for another file"
        else:
            return
        raise DamagedError(f"checkpoint {self.step} is damaged: {url} {problem}")

    def read(self, file: str) -> bytes:
        return b"".join(self.chunks(file))

    @contextlib.contextmanager
    def on_disk(self, file: str) -> Iterator[Path]:
        """The verified file: itself on a local disk, and else a temporary download. A mapping of it outlives this."""
        if self.store.local_path():
            self.verify(file)
        with self.store.local_copy(self.name_of(file), self.chunks(file)) as path:
            yield path

    def verify(self, *only: str) -> None:
        """Check the named files, or all of them, against the manifest."""
        if self.damage:
            raise DamagedError(self.damage)
        for file in only or self.files:
            for _ in self.chunks(file):
                pass
        if self.frozen and not only:
            self.shared().verify()


def run_around(path: str) -> str | None:
    """For the place of a run's checkpoint or export: that of the run."""
    found = re.fullmatch(r"(?s)(.+)/(checkpoints|export/[^/]+)/\d+", path)
    return found[1] if found else None


class _Tally:
    def __init__(self) -> None:
        self._hash, self._size = xxhash.xxh3_128(), 0

    def through(self, chunks: Iterable[Any]) -> Iterator[Any]:
        for chunk in chunks:
            self._hash.update(chunk)
            self._size += len(chunk)
            yield chunk

    def entry(self) -> Entry:
        return {"size": self._size, "xxh3_128": self._hash.hexdigest()}


def entry_for(chunks: Iterable[Chunk]) -> Entry:
    """The manifest's entry for a file that is in its place already."""
    tally = _Tally()
    for _ in tally.through(chunks):
        pass
    return tally.entry()


def publish(store: Files, name: str, chunks: Iterable[Chunk]) -> Entry:
    """A file outside any committed folder, which appears whole or not at all."""
    tally = _Tally()
    store.publish(name, tally.through(chunks))
    return tally.entry()


def manifest_of(facts: Mapping[str, Any]) -> bytes:
    if facts.get("frozen"):
        return documents.dump({**facts, "format": documents.SHARING_FORMAT}, sealed=True)
    return documents.dump({key: item for key, item in facts.items() if key != "frozen"}, sealed=True)


class Draft:
    """A folder on its way to being committed. Several processes may write to it, and one of them does the rest.

    Without a `folder` it is the store itself, which is the user's: it may be a mount or a link, or hold a `.git`.
    """

    def __init__(
        self, store: Files, folder: str, fence: Callable[[], None] = lambda: None, journal: Journal | None = None
    ) -> None:
        """`fence` raises if the writer has lost its right to publish. A run's own checkpoints go in its `journal`."""
        self._journal = journal
        self._store, self._folder, self._fence, self._writer = store, folder, fence, store.fenced(fence)
        self._manifest, self._noted = _inside(folder, MANIFEST), False

    def open(self, names: Collection[str] = ()) -> None:
        """`names` are those of the files to come, where they may be others than a checkpoint's."""
        self._fence()
        if self._store.exists(self._manifest):
            raise StoreError(f"{self._store.url(self._folder)} is already committed, and is never overwritten")
        if ownership.is_link(self._store, self._folder):
            raise StoreError(f"{self._store.url(self._folder)} is a link, and Milepost writes through none there")
        if self._store.entries(self._folder):
            clear(self._writer, self._folder)  # What a killed writer left.
        self._noted = _note(self._writer, self._folder, names)

    def write(self, contents: Mapping[str, Iterable[Chunk]]) -> dict[str, Entry]:
        """Returns the manifest's entries for these files."""
        files = {}
        for name, chunks in contents.items():
            tally = _Tally()
            self._writer.write(_inside(self._folder, name), tally.through(chunks))
            files[name] = tally.entry()
        return files

    @contextlib.contextmanager
    def removed_on_failure(self) -> Iterator[None]:
        """On a full disk, the space is needed to record the failure."""
        try:
            yield
        except Exception:
            with contextlib.suppress(OSError, StoreError):  # The first error is the one that matters.
                if not self._store.exists(self._manifest):
                    clear(self._writer, self._folder)
            raise

    def seal(self, files: Mapping[str, Any], **facts: Any) -> Checkpoint:
        with self._journal.adding(self._folder) if self._journal else contextlib.nullcontext():
            self._fence()
            manifest = {**facts, "created": time.time(), "files": files}
            if not self._writer.create(self._manifest, manifest_of(manifest)):
                raise StoreError(f"{self._store.url(self._folder)} was committed by another process")
        if self._noted:
            self._writer.remove(_inside(self._folder, UNFINISHED))
        return Checkpoint(store=self._store, folder=self._folder, **manifest)


def _inside(folder: str, name: str) -> str:
    return f"{folder}/{name}".lstrip("/")


def _note(store: Files, folder: str, names: Collection[str]) -> bool:
    """Before a folder is without a manifest: write down its files, unless their names alone show whose they are."""
    if needed := not (
        folder and not folder.startswith("export/") and all(ownership.holds(COMMITTED, name) for name in names)
    ):
        store.replace(_inside(folder, UNFINISHED), documents.dump({"files": sorted(set(names))}))
    return needed


def unfinished(store: Files, folder: str) -> list[str]:
    """The files that a writer or deleter has noted, and may have left."""
    with contextlib.suppress(DamagedError):
        return list((documents.read(store, _inside(folder, UNFINISHED), shape=_Unfinished) or {}).get("files", ()))
    return []


def clear(store: Files, folder: str) -> None:
    """Remove Milepost's files from a folder without a manifest, and the folder if it holds no others."""
    if ownership.is_link(store, folder):
        return
    own = COMMITTED if folder and not folder.startswith("export/") else {}  # An export's files are always noted.
    if names := unfinished(store, folder):
        ownership.remove(store, folder, {**own, **ownership.named(names)})
    ownership.remove(store, folder, {**own, **ownership.named([UNFINISHED])})


def commit(
    store: Files,
    folder: str,
    contents: Mapping[str, Iterable[Chunk]],
    *,
    fence: Callable[[], None] = lambda: None,
    **facts: Any,
) -> Checkpoint:
    draft = Draft(store, folder, fence)
    draft.open(contents)
    with draft.removed_on_failure():
        files = draft.write(contents)
    return draft.seal(files, **facts)


def open_checkpoint(store: Files, folder: str, step: int | None = None) -> Checkpoint | None:
    """The committed folder, or None. Given the step that it should hold, a bad manifest is returned as `damage`."""
    name = _inside(folder, MANIFEST)
    try:
        manifest = documents.read(store, name, sealed=True, newest=documents.SHARING_FORMAT)
        if manifest is None:
            return None
        found = documents.build(Checkpoint, {**manifest, "store": store, "folder": folder}, store.url(name))
        if any(
            ".." in file.split("/") for file in (*found.files, *found.frozen)
        ):  # They are copied and removed by these names.
            raise DamagedError(f"{store.url(name)} lists a file outside its folder")
        if step is not None and found.step != step:
            raise DamagedError(f"{store.url(name)} is the manifest of step {found.step}, not of step {step}")
    except DamagedError as error:
        if step is None:
            raise
        return Checkpoint(store=store, folder=folder, step=step, damage=f"checkpoint {step} is damaged: {error}")
    return found


def delete(checkpoint: Checkpoint) -> None:
    """Only what its manifest lists. A link to a checkpoint is the user's, and so is whatever it leads to."""
    store, folder = checkpoint.store, checkpoint.folder
    if not ownership.is_link(store, folder):
        _note(store, folder, [*checkpoint.files, *(unfinished(store, folder) if checkpoint.staged else ())])
        store.remove(_inside(folder, MANIFEST))
        clear(store, folder)


def withdraw(checkpoint: Checkpoint) -> None:
    """Take a damaged checkpoint out of the run. Its files stay until training has passed its step again."""
    store, manifest = checkpoint.store, checkpoint.name_of(MANIFEST)
    if ownership.is_link(store, checkpoint.folder):
        store.remove(checkpoint.folder)
        return
    store.replace(checkpoint.name_of(WITHDRAWN), store.read(manifest))
    store.remove(manifest)


class StepFolders:
    """A folder of committed folders that are named by step. Manifests never change, so each is read once."""

    def __init__(self, store: Files, folder: str) -> None:
        self._store, self._folder = store, folder
        self._known: dict[int, Checkpoint] = {}

    def folder_of(self, step: int) -> str:
        return f"{self._folder}/{step}"

    def forget(self, step: int) -> None:
        self._known.pop(step, None)

    def get(self, step: int) -> Checkpoint | None:
        """The checkpoint as it is now, whatever was read before."""
        self.forget(step)
        found = open_checkpoint(self._store, self.folder_of(step), step)
        if found and not found.damage:
            self._known[step] = found
        return found

    def all(self, expected: Iterable[int] = ()) -> dict[int, Checkpoint]:
        """By step, oldest first. A listing may be stale, so the `expected` and those seen before are asked for too."""
        known, listed = dict(self._known), set(numbered(self._store, self._folder))
        steps = sorted({*listed, *known, *expected})
        found = {step: (known.get(step) if step in listed else None) or self.get(step) for step in steps}
        committed = {step: checkpoint for step, checkpoint in found.items() if checkpoint}
        self._known = {step: checkpoint for step, checkpoint in committed.items() if not checkpoint.damage}
        return committed

    def forget_all(self) -> None:
        self._known = {}

    def leftovers(self, below: float | None = None) -> list[int]:
        """What killed writers and deleters left. Only a folder past the newest commit can be in use."""
        committed = self.all()
        newest = below or max(committed, default=0)
        return [step for step in numbered(self._store, self._folder) if step < newest and step not in committed]

    def sweep(self, below: float | None = None) -> None:
        for step in self.leftovers(below):
            if self.get(step) is None:
                clear(self._store, self.folder_of(step))

"""The names that Milepost writes in a run. Whatever else lies there is the user's, and is never removed."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from milepost.errors import ConfigError
from milepost.storage import ownership
from milepost.storage.files import Files
from milepost.storage.opening import open_files
from milepost.storage.ownership import Layout, Location

HEADER, ENDED, FAILED, CONFIG = "run.json", "ended.json", "failed.json", "resolved.yaml"
SWEEP = "sweep.json"
SENT = "attempts/sent.jsonl"
"""The steps that a tracker has been sent, where it cannot be asked."""
MANIFEST, WITHDRAWN = "manifest.json", "withdrawn.json"
UNFINISHED = ".unfinished.json"
"""In a folder that is being written or deleted: its files, unless `COMMITTED` names them all."""
NEXT = ".next"
"""In an export that is being replaced: the new files."""

FROZEN = "frozen_tensors"
"""The folder of the files that checkpoints and exports share."""

EVENTS = r"events\.out\.tfevents\.\d+\.\d{6}\.[0-9a-f]{8}"
EVENT_FILES: Layout = {EVENTS: None}
PREDICTIONS = r"[0-9a-f]{8}-[0-9a-f]{8}\.jsonl?"
SHARED_FILE = r"[0-9a-f]{32}\.safetensors"
COMMITTED: Layout = {
    r"(model|ema|training|task|probe)(-\d+-of-\d+)?\.safetensors": None,
    r"(manifest|withdrawn|weights|training|task|probe)\.json": None,
}
"""A checkpoint's files."""
EXPORTED: Layout = {**COMMITTED, r"metadata\.json|model\.(onnx|onnx\.data|pt2)": None}
_NUMBERED: Layout = {r"\d+\.json": None}
RECORD = r"\d+\.[^.]+\.[^.]+\.(result|skip|failure-\d+|exported-\w+)\.json"
RESULTS: Layout = {
    RECORD: None,
    r"current\.json": None,
    "definitions": {r"[0-9a-f]{16}\.json": None},
    "abandoned": {RECORD: None},
    "examples": {r"\d+\.[0-9a-f]{16}\.safetensors": None},
}
FOLDERS: Layout = {
    "results": {".+": RESULTS},
    "checkpoints": {r"\d+": COMMITTED},
    "export": {".+": {r"\d+": ownership.named([UNFINISHED])}},
    "predictions": {".+": {r"\d+": {PREDICTIONS: None}}},
    "dumps": {r"(train|eval-.+)-\d+\.safetensors": None},
    "attempts": {**_NUMBERED, r"sent\.jsonl": None},
    "journal": _NUMBERED,
    "train": EVENT_FILES,
    "eval": EVENT_FILES,
    FROZEN: {SHARED_FILE: None},
}
_RUN: Layout = {**FOLDERS, **ownership.named([HEADER, ENDED, FAILED, CONFIG]), "leases": {r".+\.\d+\.json": None}}


def is_resolved_config(data: bytes) -> bool:
    """Whether it is a config as a run keeps it, with every default spelt out."""
    return all(b"\n  %s: " % key in data for key in (b"save_summary_steps", b"on_mismatch", b"peer_timeout_secs"))


def _document(store: Files, name: str) -> dict[str, object]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(found := json.loads(store.read(name)), dict) and "format" in found:
            return found
    return {}


def is_sweep(store: Files) -> bool:
    return "trials" in _document(store, SWEEP)


def _above(location: Location) -> Iterable[tuple[Files, str]]:
    """Each folder that it lies in, with its path from there. A link on the way is seen from both sides."""
    for url in dict.fromkeys([open_files(location).url(), ownership.real(location)]):
        parts = url.split("/")
        for depth in range(len(parts) - 1, max(len(parts) - 6, 2 if "://" in url else 0), -1):
            yield open_files("/".join(parts[:depth]) or "/"), "/".join(parts[depth:])


def run_holding(location: Location) -> tuple[str, str] | None:
    """The run that has a file or folder of its own at this place, and its name there."""
    for store, name in _above(location):
        if ownership.holds(_RUN, name) and _document(store, HEADER):
            return store.url(), name
    return None


def shared_with(store: Files, folder: str) -> str | None:
    """For a link among the folders of a run: the other run whose files it leads to."""
    target = ownership.real(store.url(folder))
    if (found := run_holding(target)) and not ownership.same(found[0], store.url()):
        return found[0]
    # A copy of a run has the same links as the run, and its header still says where that is.
    settings = _document(store, HEADER).get("settings")
    origin = settings.get("run", {}).get("model_dir") if isinstance(settings, dict) else None
    if isinstance(origin, str) and Path(origin, HEADER).is_file() and not ownership.same(origin, store.url()):
        return origin if ownership.same(Path(origin, folder), target) else None
    return None


def check_output(output: Location, reads: Iterable[Location | None] = ()) -> None:
    """Refuse a file that the user has named for writing, if the command reads it or it belongs to a run."""
    for source in filter(None, reads):
        if ownership.same(output, source):
            raise ConfigError(f"{output} would replace {source}, which this command reads. Name another output.")
    if found := run_holding(output):
        raise ConfigError(f"{output} would replace {found[1]} of the run {found[0]}. Name another output.")
    for store, name in _above(output):
        if isinstance(files := _document(store, MANIFEST).get("files"), dict) and name in (*files, MANIFEST):
            raise ConfigError(f"{output} would replace a file of the model in {store.url()}. Name another output.")

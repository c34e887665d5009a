"""Writing one export. It is a committed folder, like a checkpoint, without the training state and the probe."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from milepost.data.opening import open_source
from milepost.errors import ConfigError, StoreError, some
from milepost.run import checkpoints, documents
from milepost.run.checkpoints import MANIFEST, MODEL, Checkpoint
from milepost.run.directory import Run
from milepost.run.exports import METADATA, task_facts
from milepost.run.records import Result
from milepost.spec.task import Role, Task, prepared
from milepost.state import probe, proof, weights
from milepost.state.tensor_files import read_state, read_tensors, serialize
from milepost.storage.files import Chunk, Files, LocalFiles

More = Callable[[Path], Mapping[str, Any]]
"""Adds files to a folder that it is given, and returns more for the metadata."""

_COPIED = (weights.INDEX, f"{proof.TASK}.json", f"{proof.TASK}.safetensors")
OWN_FILES = (MODEL, METADATA, MANIFEST, *_COPIED)
SCORES = ("evaluation", "metrics", "examples", "partial", "intervals", "checks")
"""What `metadata.json` keeps of a result."""


def write_export(
    store: Files,
    folder: str,
    source: Checkpoint,
    kind: str,
    result: Result | None = None,
    more: More | None = None,
    fence: Callable[[], None] = lambda: None,
) -> Checkpoint:
    """Copy one set of weights out of `source`, checking it on the way. If `more` fails, nothing is written.

    Without a `folder`, the export goes into `store` itself, which is the user's.
    """
    description = task_facts(source)["description"]
    metadata = {**description, "step": source.step, "weights": kind, "fingerprint": source.fingerprints[kind]}
    file = source.weights_file(kind)
    contents: dict[str, Iterable[Chunk]] = {
        MODEL: serialize(read_tensors(source, file))  # Every name of a tied tensor, for any reader.
    }
    for name in _COPIED:
        if name in source.files:
            contents[name] = source.chunks(name)
    with tempfile.TemporaryDirectory(prefix="milepost-export-") as scratch:
        metadata |= {**(scores_of(result) if result else {}), **(more(Path(scratch)) if more else {})}
        contents[METADATA] = [documents.dump(metadata)]
        names = [path.relative_to(scratch).as_posix() for path in Path(scratch).rglob("*") if path.is_file()]
        if taken := [name for name in names if name in OWN_FILES]:
            raise ConfigError(f"an exporter wrote {some(taken)}, which Milepost writes itself. Choose another name.")
        contents |= {name: LocalFiles(scratch).chunks(name) for name in names}
        facts: dict[str, Any] = {
            "step": source.step,
            "fingerprints": {kind: source.fingerprints[kind]},
            "evaluation_digest": result.digest if result else None,
        }
        if not folder:
            return _commit_in_place(store, contents, facts)
        if earlier := checkpoints.open_checkpoint(store.fenced(fence), folder, source.step):
            checkpoints.delete(earlier)
        return checkpoints.commit(store, folder, contents, fence=fence, **facts)


def _commit_in_place(store: Files, contents: Mapping[str, Iterable[Chunk]], facts: Mapping[str, Any]) -> Checkpoint:
    """The folder is never removed: it may be a mount, a link or the working directory, or hold a `.git`."""
    earlier, draft = checkpoints.open_checkpoint(store, ""), checkpoints.Draft(store, "")
    for name in (MANIFEST, *earlier.files) if earlier else ():
        store.remove(name)
    try:
        files = draft.write(contents)
    except Exception:
        for name in contents:
            with contextlib.suppress(OSError, StoreError):  # The first error is the one that matters.
                store.remove(name)
        raise
    return draft.seal(files, **facts)


def scores_of(result: Result) -> dict[str, Any]:
    return {key: getattr(result, "name" if key == "evaluation" else key) for key in SCORES}


def examples_for(run: Run, source: Checkpoint, task: Task, input_fn: Callable[[], Any] | None, role: Role) -> Any:
    """The batch that checks an export: the probe, which all of a run's checkpoints share, or else some data."""
    for holder in (source, *reversed(run.checkpoints.all().values())):
        if f"{probe.PART}.json" in holder.files:
            return read_state(holder, probe.PART)["batch"]
    if input_fn is None:
        raise ConfigError(
            f"{source.path} has no probe to check an export with. Pass input_fn, or name a config with --config."
        )
    with contextlib.closing(open_source(prepared(task, input_fn, role), seed=0, role="the data")) as data:
        return data.sample(4).batch

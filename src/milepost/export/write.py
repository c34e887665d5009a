"""Writing one export. It is a committed folder, like a checkpoint, without the training state and the probe."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from milepost.data.sources import open_source
from milepost.errors import ConfigError, some
from milepost.spec.task import Role, Task, prepared
from milepost.state import probe, proof, weights
from milepost.state.tensor_files import read_state, read_tensors, serialize
from milepost.store import checkpoints, documents
from milepost.store.checkpoints import MANIFEST, MODEL, Checkpoint
from milepost.store.exports import METADATA, task_facts
from milepost.store.files import Chunk, Files, LocalFiles
from milepost.store.records import Result
from milepost.store.run import Run

More = Callable[[Path], Mapping[str, Any]]
"""Adds files to a folder that it is given, and returns more for the metadata."""


def write_export(
    store: Files,
    folder: str,
    source: Checkpoint,
    kind: str,
    result: Result | None = None,
    more: More | None = None,
    fence: Callable[[], None] = lambda: None,
) -> Checkpoint:
    """Copy one set of weights out of `source`, checking it on the way. If `more` fails, nothing is written."""
    description = task_facts(source)["description"]
    metadata = {**description, "step": source.step, "weights": kind, "fingerprint": source.fingerprints[kind]}
    file = source.weights_file(kind)
    contents: dict[str, Iterable[Chunk]] = {
        MODEL: serialize(read_tensors(source, file))  # Every name of a tied tensor, for any reader.
    }
    for name in (weights.INDEX, f"{proof.TASK}.json", f"{proof.TASK}.safetensors"):
        if name in source.files:
            contents[name] = source.chunks(name)
    with tempfile.TemporaryDirectory(prefix="milepost-export-") as scratch:
        metadata |= {**(scores_of(result) if result else {}), **(more(Path(scratch)) if more else {})}
        contents[METADATA] = [documents.dump(metadata)]
        names = [path.relative_to(scratch).as_posix() for path in Path(scratch).rglob("*") if path.is_file()]
        if taken := [name for name in names if name in contents or name == MANIFEST]:
            raise ConfigError(f"an exporter wrote {some(taken)}, which Milepost writes itself. Choose another name.")
        contents |= {name: LocalFiles(scratch).chunks(name) for name in names}
        if earlier := checkpoints.open_checkpoint(store.fenced(fence), folder, source.step):
            checkpoints.delete(earlier)
        return checkpoints.commit(
            store,
            folder,
            contents,
            fence=fence,
            step=source.step,
            fingerprints={kind: source.fingerprints[kind]},
            evaluation_digest=result.digest if result else None,
        )


def scores_of(result: Result) -> dict[str, Any]:
    scores = {"metrics": result.metrics, "examples": result.examples, "partial": result.partial}
    return {"evaluation": result.name, **scores, "intervals": result.intervals, "checks": result.checks}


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

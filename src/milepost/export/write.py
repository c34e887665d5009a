"""Writing one export. It is a committed folder, like a checkpoint, without the training state and the probe."""

import json
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from milepost.errors import ConfigError, some
from milepost.state import proof, weights
from milepost.state.tensor_files import read_tensors, serialize
from milepost.store import checkpoints, documents
from milepost.store.checkpoints import MANIFEST, MODEL, Checkpoint
from milepost.store.files import Chunk, Files, LocalFiles
from milepost.store.records import Result

METADATA = "metadata.json"


def write_export(
    store: Files,
    folder: str,
    source: Checkpoint,
    kind: str,
    result: Result | None = None,
    more: Callable[[Path], None] | None = None,
    fence: Callable[[], None] = lambda: None,
) -> Checkpoint:
    """Copy one set of weights out of `source`, checking it on the way. `more` adds files to a folder it is given."""
    description = json.loads(source.read(f"{proof.TASK}.json"))["description"]
    metadata = {**description, "step": source.step, "weights": kind, "fingerprint": source.fingerprints[kind]}
    if result:
        scores = {"metrics": result.metrics, "examples": result.examples, "partial": result.partial}
        metadata |= {"evaluation": result.name, **scores, "checks": result.checks}
    file = source.weights_file(kind)
    contents: dict[str, Iterable[Chunk]] = {
        MODEL: serialize(read_tensors(source, file)),  # Every name of a tied tensor, for any reader.
        METADATA: [documents.dump(metadata)],
    }
    for name in (weights.INDEX, f"{proof.TASK}.json", f"{proof.TASK}.safetensors"):
        if name in source.files:
            contents[name] = source.chunks(name)
    with tempfile.TemporaryDirectory(prefix="milepost-export-") as scratch:
        if more:
            more(Path(scratch))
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

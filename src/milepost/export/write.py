"""Writing one export. It is a committed folder, like a checkpoint, without the training state and the probe."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.errors import ConfigError, StoreError, some
from milepost.run import checkpoints, documents, replacing
from milepost.run.checkpoints import MODEL, Checkpoint
from milepost.run.exports import METADATA, task_facts
from milepost.run.layout import MANIFEST
from milepost.run.records import Result
from milepost.state import proof, weights
from milepost.state.tensor_files import read_tensors, serialize
from milepost.storage.files import Chunk, Files, LocalFiles

_COPIED = (weights.INDEX, f"{proof.TASK}.json", f"{proof.TASK}.safetensors")
OWN_FILES = (MODEL, METADATA, MANIFEST, *_COPIED)
SCORES = ("evaluation", "metrics", "examples", "partial", "intervals", "checks")
"""What `metadata.json` keeps of a result."""


@dataclass(frozen=True)
class StagedExport:
    """An export that is whole but for the weights, which `commit` copies out of `source` and checks."""

    source: Checkpoint
    folder: Path
    """Holds the files that go beside the weights."""
    facts: dict[str, Any]
    """More for the metadata."""

    def commit(
        self, store: Files, folder: str, result: Result | None, fence: Callable[[], None] = lambda: None
    ) -> Checkpoint:
        """Without a `folder`, the export goes into `store` itself, which is the user's."""
        source, kind = self.source, self.source.resolve()
        names = [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]
        if taken := [name for name in names if name in OWN_FILES]:
            raise ConfigError(f"an exporter wrote {some(taken)}, which Milepost writes itself. Choose another name.")
        metadata = {"step": source.step, "weights": kind, "fingerprint": source.fingerprints[kind]}
        metadata = task_facts(source)["description"] | metadata | (scores_of(result) if result else {}) | self.facts
        contents: dict[str, Iterable[Chunk]] = {
            MODEL: serialize(read_tensors(source, source.weights_file(kind))),  # Every name of a tied tensor.
            **{name: source.chunks(name) for name in _COPIED if name in source.files},
            METADATA: [documents.dump(metadata)],
            **{name: LocalFiles(str(self.folder)).chunks(name) for name in names},
        }
        facts: dict[str, Any] = {
            "step": source.step,
            "fingerprints": {kind: source.fingerprints[kind]},
            "evaluation_digest": result.digest if result else None,
        }

        def guarded() -> None:
            fence()
            if not source.is_there():
                raise StoreError(f"{source.path} was deleted while it was being exported")

        if earlier := checkpoints.open_checkpoint(store, folder, source.step):
            return replacing.replace(earlier, contents, guarded, **facts)
        return checkpoints.commit(store, folder, contents, fence=guarded, **facts)


def scores_of(result: Result) -> dict[str, Any]:
    return {key: getattr(result, "name" if key == "evaluation" else key) for key in SCORES}

"""Writing one export. It is a committed folder, like a checkpoint, without the training state and the probe."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.errors import ConfigError, StoreError, some
from milepost.run import checkpoints, documents, replacing
from milepost.run.checkpoints import INDEX, MODEL, MODEL_ASIDE, Checkpoint
from milepost.run.exports import METADATA, task_facts
from milepost.run.layout import MANIFEST
from milepost.run.records import Result
from milepost.state import proof
from milepost.state.frozen import read_model
from milepost.state.tensor_files import read_tensors, serialize
from milepost.storage import ownership
from milepost.storage.files import Chunk, Files, LocalFiles

_COPIED = (INDEX, f"{proof.TASK}.json", f"{proof.TASK}.safetensors")
OWN_FILES = (MODEL, MODEL_ASIDE, METADATA, MANIFEST, *_COPIED)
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
        earlier, entries = checkpoints.open_checkpoint(store, folder, source.step), self.facts.get("files", {})
        theirs = [name for entry in entries.values() for name in entry.get("parts", ())]
        names = [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]
        if taken := [name for name in names if name in OWN_FILES and name not in theirs]:
            raise ConfigError(f"an exporter wrote {some(taken)}, which Milepost writes itself. Choose another name.")
        metadata = {"step": source.step, "weights": kind, "fingerprint": source.fingerprints[kind]}
        metadata = task_facts(source)["description"] | metadata | (scores_of(result) if result else {}) | self.facts
        contents: dict[str, Iterable[Chunk]] = {
            **{name: source.chunks(name) for name in _COPIED if name in source.files},
            METADATA: [documents.dump(metadata)],
            **{name: LocalFiles(str(self.folder)).chunks(name) for name in names},
        }
        shares = bool(source.frozen and folder) and _in_one_run(source.path, store.url(folder))
        # A folder that is asked for only to hand an adapter on would otherwise hold the whole model too.
        handed_on = theirs and not folder and all("parts" in entry for entry in entries.values())
        if handed_on and not (earlier and INDEX in earlier.files):
            del contents[INDEX]
        else:  # With every name of a tied tensor.
            tensors = read_tensors(source, source.weights_file(kind)) if shares else read_model(source, kind)
            contents[MODEL_ASIDE if theirs else MODEL] = serialize(tensors)
        facts: dict[str, Any] = {
            "step": source.step,
            "fingerprints": {kind: source.fingerprints[kind]},
            "evaluation_digest": result.digest if result else None,
            "frozen": source.frozen if shares else {},
        }

        def guarded() -> None:
            fence()
            if not source.is_there():
                raise StoreError(f"{source.path} was deleted while it was being exported")

        if earlier:
            return replacing.replace(earlier, contents, guarded, **facts)
        return checkpoints.commit(store, folder, contents, fence=guarded, **facts)


def _in_one_run(first: str, second: str) -> bool:
    runs = [run for path in (first, second) if (run := checkpoints.run_around(path))]
    return len(runs) == 2 and ownership.same(*runs)


def scores_of(result: Result) -> dict[str, Any]:
    return {key: getattr(result, "name" if key == "evaluation" else key) for key in SCORES}

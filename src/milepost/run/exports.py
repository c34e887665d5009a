"""What can be known of an export without torch."""

import json
from typing import Any

from milepost.errors import MilepostError
from milepost.run.checkpoints import MODEL, Checkpoint, open_checkpoint, run_around
from milepost.run.directory import Run
from milepost.storage.opening import open_files

METADATA = "metadata.json"
FORMATS = {"onnx": "model.onnx", "pt2": "model.pt2"}
"""Those that are one file, with a runtime of its own."""
PRETRAINED = {"hf": "config.json", "peft": "adapter_config.json"}
"""Those that `from_pretrained` opens, each with the file that it looks for."""
ADAPTER_FOLDER = "adapter"


def formats_of(export: Checkpoint) -> list[str]:
    names = {name.removeprefix(f"{ADAPTER_FOLDER}/") for name in export.files}
    return [form for form, file in (FORMATS | PRETRAINED).items() if file in names]


def metadata_of(export: Checkpoint) -> dict[str, Any]:
    return dict(json.loads(export.read(METADATA))) if METADATA in export.files else {}


def task_facts(folder: Checkpoint) -> dict[str, Any]:
    """The class, seed and description of the task that wrote a checkpoint or an export."""
    return dict(json.loads(folder.read("task.json")))


def export_at(location: str) -> tuple[Checkpoint, str | None] | None:
    """The export that `location` is, or one of whose model files it is, with that file's name."""
    folder, _, name = location.rpartition("/")
    folder, file = (folder or ".", name) if name in (MODEL, *FORMATS.values()) else (location, None)
    store = open_files(folder)
    if (path := store.local_path()) and not path.is_dir():
        return None
    found = open_checkpoint(store, "")
    return (found, file) if found and METADATA in found.files else None


def run_of(folder: Checkpoint) -> Run:
    """The run that a checkpoint or an export lies in, or that an export came from. It may be gone."""
    around = run_around(folder.path) or folder.path
    origin = metadata_of(folder).get("run")
    # An export may be a stranger's, and must not send its reader to a server that it names.
    for location in (around, *([origin] if isinstance(origin, str) and "://" not in origin else [])):
        try:
            if (run := Run(location)).header():
                return run
        except (OSError, MilepostError):
            continue
    return Run(folder.path)

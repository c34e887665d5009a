"""Exports that are made on request, as opposed to those that an exporter selects."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from milepost.api.size_table import Others, compared, is_calibrated, scored, show
from milepost.errors import ConfigError
from milepost.evaluate import served
from milepost.export.formats import Request, check_installed
from milepost.export.models import ModelExporter
from milepost.export.write import OWN_FILES, SCORES
from milepost.run import layout
from milepost.run.checkpoints import Checkpoint, open_checkpoint, unfinished
from milepost.run.exports import FORMATS, METADATA, PRETRAINED, formats_of, metadata_of
from milepost.run.layout import MANIFEST
from milepost.run.records import Result
from milepost.storage import ownership
from milepost.storage.files import Files, LocalFiles
from milepost.storage.opening import open_files


def export(
    models: ModelExporter,
    source: Checkpoint,
    target: Files,
    request: Request,
    *,
    own: bool,
    facts: Mapping[str, Any] | None = None,
    others: Others | None = None,
    label: str = "",
) -> Checkpoint:
    """A folder that is not the run's `own` must be empty, or an export of this model, which then gains the formats.

    With `others`, and for an int8 file, the export holds a table that compares the models, with this one as `label`.
    """
    check_installed(request.formats)
    if (path := target.local_path()) and path.is_file():
        raise ConfigError(f"{path} is a file. An export is a folder, which gets the name of the output.")
    there = open_checkpoint(target, "")
    same = there if there and (there.step, there.fingerprint) == _model_of(source) else None
    _check_place(target, source, there, same, own=own)
    if own:
        models.run.refuse_shared("export")

    if same and PRETRAINED.keys() & request.formats:  # Where an adapter lies depends on what else is there.
        again = [form for form in formats_of(same) if form in PRETRAINED and form not in request.formats]
        request = dataclasses.replace(request, formats=[*request.formats, *again])
    result = _result(models, source)
    # An export that is exported again may be all that is left of its run.
    lasting = ("average_of", *(() if result else SCORES))
    known = {key: value for key, value in metadata_of(source).items() if key in lasting}

    parent, _, folder = target.url().rpartition("/")
    store, folder = (open_files(parent), folder) if own else (target, "")
    with scored(models, source, request) as staged:
        made = staged.facts
        if others is not None or is_calibrated(staged):
            made["table"] = compared(models, staged, request, others or {}, label)
            show(models.run, made["table"])
        made = _with_earlier(same, made, staged.folder) if same else made
        whole = dataclasses.replace(staged, facts={**known, **made, **(facts or {}), "run": str(models.run)})
        return whole.commit(store, folder, result)


def _check_place(
    target: Files, source: Checkpoint, there: Checkpoint | None, same: Checkpoint | None, *, own: bool
) -> None:
    if ownership.place_in(target.url(), source.path) is not None:  # As by default, for an export whose run is gone.
        raise ConfigError(f"{source.path} is what is being exported. Name an output folder outside it.")
    held = layout.run_holding(target.url())
    if (there and METADATA not in there.files) or (held and not re.fullmatch(r"export(/.*)?", held[1])):
        raise ConfigError(f"{target.url()} belongs to a run, and is never rewritten. Name another output folder.")
    if own:
        return
    ours = {name.partition("/")[0] for name in (*((*same.files, MANIFEST) if same else ()), *unfinished(target, ""))}
    if (there and not same) or set(target.list()) - ours:
        raise ConfigError(f"{target.url()} is not empty. An export needs a folder of its own.")


def export_with_table(
    models: ModelExporter, source: Checkpoint, target: Files, request: Request, others: Others, label: str
) -> str:
    """Where an earlier call has done the work, its table is shown again. Returns the path."""
    there = open_checkpoint(target, "")
    if there and request.is_met_by(there, source) and (rows := metadata_of(there).get("table")):
        show(models.run, rows)
        return there.path
    return export(models, source, target, request, own=True, others=others, label=label).path


def _model_of(source: Checkpoint) -> tuple[int, str]:
    return source.step, source.fingerprints[source.resolve()]


def _result(models: ModelExporter, source: Checkpoint) -> Result | None:
    """The one on record, by the first evaluation that was declared, or else a new one."""
    ledger, wanted = models.run.ledger(), _model_of(source)
    for name in dict.fromkeys([*ledger.declared, *sorted(ledger.statuses)]):
        for result in ledger.results(name):
            if (result.step, result.fingerprint) == wanted:
                return result
    return served.score(models, source) if models.scoring else None


def _with_earlier(export: Checkpoint, made: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Carry over what an export has and that was not made again: other formats, and an exporter's own files."""
    before, files = metadata_of(export), made.get("files", {})
    if FORMATS["onnx"] in files:
        before.pop("table", None)  # It is of the file that has been replaced.
    remade, earlier = {entry["format"] for entry in files.values()}, before.get("files", {})
    kept = {name: entry for name, entry in earlier.items() if entry["format"] not in remade}
    owners = {part: name for name, entry in earlier.items() for part in entry.get("parts", ())}
    for name in export.files:
        others = name not in OWN_FILES and not name.startswith(tuple(files)) and not (folder / name).exists()
        if owners[name] in kept if name in owners else others:
            LocalFiles(str(folder)).write(name, export.chunks(name))
    return {**before, **made, "files": kept | files} if kept else made

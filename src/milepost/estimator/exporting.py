"""Exports that are made on request, as opposed to those that an exporter selects."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from milepost.errors import ConfigError
from milepost.estimator.before_and_after import Others, compared, show
from milepost.estimator.workshop import Workshop, copy_file
from milepost.export.formats import Request, check_installed
from milepost.export.write import write_export
from milepost.store.checkpoints import MANIFEST, Checkpoint, open_checkpoint
from milepost.store.exports import metadata_of
from milepost.store.files import Files, open_files
from milepost.store.records import Result


def export(
    shop: Workshop,
    source: Checkpoint,
    target: Files,
    request: Request,
    *,
    own: bool,
    facts: Mapping[str, Any] | None = None,
    others: Others | None = None,
) -> Checkpoint:
    """A folder that is not the run's `own` must be empty, or an export of this model, which then gains the formats.

    With `others`, and for an int8 file, the export holds a table that compares the models.
    """
    check_installed(request.formats)
    there = open_checkpoint(target, "")
    same = there if there and Request(formats=()).is_met_by(there, source) else None
    if there and there.path == source.path:
        raise ConfigError(f"{target.url()} is what is being exported. An export needs a folder of its own.")
    if not own and set(target.list()) - ({*same.files, MANIFEST} if same else set()):
        raise ConfigError(f"{target.url()} is not empty. An export needs a folder of its own.")

    def more(folder: Path) -> dict[str, Any]:
        made = shop.write_formats(source, request, folder)
        if others is not None or request.calibration:
            made["table"] = compared(shop, source, request, others or {}, folder, made)
            show(shop.run, made["table"])
        return {**(_with_earlier(same, made, folder) if same else made), **(facts or {}), "run": str(shop.run)}

    parent, _, folder = target.url().rpartition("/")
    return write_export(open_files(parent or "/"), folder, source, source.resolve(), _result(shop, source), more)


def export_with_table(shop: Workshop, source: Checkpoint, target: Files, request: Request, others: Others) -> str:
    """Where an earlier call has done the work, its table is shown again. Returns the path."""
    there = open_checkpoint(target, "")
    if there and request.is_met_by(there, source) and (rows := metadata_of(there).get("table")):
        show(shop.run, rows)
        return there.path
    return export(shop, source, target, request, own=True, others=others).path


def _result(shop: Workshop, source: Checkpoint) -> Result | None:
    """The one on record, by the first evaluation that was declared, or else a new one."""
    ledger, wanted = shop.run.ledger(), (source.step, source.fingerprints[source.resolve()])
    for name in dict.fromkeys([*ledger.declared, *sorted(ledger.standings)]):
        for result in ledger.results(name):
            if (result.step, result.fingerprint) == wanted:
                return result
    return shop.score(source) if shop.eval_spec else None


def _with_earlier(export: Checkpoint, made: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Carry over the formats that an export has and that were not made again."""
    before, files = metadata_of(export), made.get("files", {})
    kept = {name: entry for name, entry in before.get("files", {}).items() if name not in files}
    for name in kept:
        copy_file(export, name, folder)
    return {**before, **made, "files": kept | files} if kept else made

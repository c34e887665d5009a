"""`overwrite`: removing what Milepost wrote in a run, and nothing else."""

import dataclasses
import math
import os
import time

from milepost.errors import ConfigError
from milepost.notices import say
from milepost.run import checkpoints, documents, layout
from milepost.run.directory import Run, events_folder
from milepost.run.layout import HEADER
from milepost.storage import ownership


def refuse_to_wipe(run: Run, key: str, source: object) -> None:
    """For `overwrite`, where the setting `key` names something that the new run reads."""
    if not isinstance(source, str | os.PathLike) or run.header() is None:
        return
    held = layout.run_holding(source)
    within = (ownership.place_in(source, found.path) is not None for found in run.committed())
    if ownership.same(source, str(run)) or (held and ownership.same(held[0], str(run))) or any(within):
        raise ConfigError(
            f"{key} names a part of the very run that overwrite would delete. Copy it out first, or choose a new "
            "model_dir."
        )


def wipe(run: Run) -> None:
    """Remove what Milepost wrote here, and nothing else, and begin a new run. The caller holds the claim."""
    if run.header() is None:
        return
    run.reopen()
    folders = {**layout.FOLDERS, **dict.fromkeys(map(events_folder, run.records.names()), layout.EVENT_FILES)}
    # Results go first and the newest checkpoint last, so that a wipe cut short leaves a run that still opens.
    # Then they go again, since an evaluator may have been about to record one.
    _remove(run, "results", folders["results"])
    for found in run.committed():
        if ownership.is_link(run.store, found.folder):
            say(f"the link {found.path} is removed, and what it leads to is kept")
            run.owned.remove(found.folder)
        elif not found.damage or found.folder.startswith("checkpoints/"):
            checkpoints.delete(dataclasses.replace(found, store=run.owned))
        elif run.store.exists(found.name_of("weights.json")):  # Or the manifest is the user's, as is the folder.
            ownership.remove(run.owned, found.folder, layout.EXPORTED)
    for place in run.exporter_folders():
        place.sweep(math.inf)
    for folder, inside in folders.items():
        _remove(run, folder, inside)
    run.owned.replace(HEADER, documents.dump({"created": time.time()}))
    run.forget()


def _remove(run: Run, folder: str, inside: ownership.Layout | None) -> None:
    """An evaluation's or an exporter's folder may be a link to another disk, as the one above it may."""
    for name in run.store.list(folder) if inside and ".+" in inside else ():
        if inside and ownership.is_link(run.store, f"{folder}/{name}") and not run.leads_to(f"{folder}/{name}"):
            ownership.remove(run.owned, f"{folder}/{name}", inside[".+"] or {})
    ownership.remove(run.owned, folder, inside or {})

"""Replacing an export in its own folder. At every moment the folder holds a whole one, the old or the new.

The new files are written to a hidden folder, and a manifest that points there takes the old one's place. Then they
are copied to their names, and a last manifest points at those.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from milepost.errors import ConfigError, StoreError, some
from milepost.run import documents
from milepost.run.checkpoints import Checkpoint, Draft, manifest_of, unfinished
from milepost.run.layout import MANIFEST, NEXT, UNFINISHED
from milepost.storage import ownership
from milepost.storage.files import Chunk, Files


def replace(
    old: Checkpoint, contents: Mapping[str, Iterable[Chunk]], fence: Callable[[], None], **facts: Any
) -> Checkpoint:
    store, stage = old.store.fenced(fence), f"{old.folder}/{NEXT}".lstrip("/")
    if ownership.is_link(store, old.folder):
        raise ConfigError(f"{old.path} is a link, and what it leads to is not replaced")
    old = settled(old, store)
    own = {*old.files, *unfinished(store, old.folder)}
    if not old.damage and (taken := [name for name in contents.keys() - own if store.exists(old.name_of(name))]):
        raise ConfigError(f"{old.path} holds {some(sorted(taken))}, which Milepost did not write. Move it away.")
    noted = sorted({*own, *contents, *(f"{NEXT}/{name}" for name in contents)})
    store.replace(old.name_of(UNFINISHED), documents.dump({"files": noted}))
    try:
        ownership.remove(store, stage, ownership.named(contents))
        files = Draft(old.store, stage, fence).write(contents)
    except Exception:
        with contextlib.suppress(OSError, StoreError):  # The first error is the one that matters.
            _sweep(old, store)
        raise
    new = Checkpoint(store=old.store, folder=old.folder, **facts, created=time.time(), files=files, staged=True)
    _publish(new, store)
    return settled(new, store)


def settled(export: Checkpoint, store: Files) -> Checkpoint:
    """With its files at their own names."""
    if not export.staged:
        return export
    placed = dataclasses.replace(export, staged=False)
    for name in export.files:
        store.publish(placed.name_of(name), export.chunks(name))
    _publish(placed, store)
    _sweep(placed, store)
    return placed


def _publish(export: Checkpoint, store: Files) -> None:
    keys = ("step", "fingerprints", "evaluation_digest", "created", "files", "frozen", *["staged"] * export.staged)
    manifest = manifest_of({key: getattr(export, key) for key in keys})
    store.replace(f"{export.folder}/{MANIFEST}".lstrip("/"), manifest)


def _sweep(export: Checkpoint, store: Files) -> None:
    spare = [name for name in unfinished(store, export.folder) if name not in export.files]
    ownership.remove(store, export.folder, ownership.named(name for name in spare if export.files or "/" in name))
    store.remove(export.name_of(UNFINISHED))

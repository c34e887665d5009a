"""Which results an evaluation may reuse, and be ranked with.

A result's digest is that of its `settings`. Its `basis` is finer: every byte of the data, what the
metrics refer to, and the task's own code. The first basis to come with some settings keeps their digest, and any other
gets a `revision` among its settings. A small file remembers each decision.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from milepost.errors import DamagedError
from milepost.run import documents
from milepost.run.directory import Run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Definition:
    settings: Mapping[str, Any]
    basis: Mapping[str, Any]
    inputs: str = ""
    """Of all but the task's code, most changes to which leave the scores as they are."""

    @property
    def digest(self) -> str:
        return documents.digest(self.settings)


def define(
    run: Run,
    name: str,
    settings: Mapping[str, Any],
    basis: Mapping[str, Any],
    agrees: Callable[[str, bool], bool] = lambda digest, recorded: True,
) -> Definition:
    """`agrees` says whether the task still gives the results of a digest, whose basis may or may not be on record."""
    exact = {**settings, "data": {**settings["data"], "content": None}} if basis.get("data") else settings
    wanted = Definition(settings=settings, basis=basis, inputs=documents.digest([exact, {**basis, "task": None}]))
    folder, key = f"results/{name}/definitions", documents.digest([wanted.inputs, basis])[:16]
    if found := _read(run, f"{folder}/{key}.json"):
        return found
    known = [item for file in run.store.list(folder) if (item := _read(run, f"{folder}/{file}"))]
    alike, current = {item.digest: item for item in known if item.inputs == wanted.inputs}, run.records.current(name)
    if same := next((item for item in sorted(alike, key=lambda item: item != current) if agrees(item, True)), None):
        wanted = dataclasses.replace(wanted, settings=alike[same].settings)
    elif any(item.digest == wanted.digest for item in known) or not agrees(wanted.digest, False):
        wanted = dataclasses.replace(wanted, settings={**settings, "revision": key})
    if run.header():
        run.store.replace(f"{folder}/{key}.json", documents.dump(dataclasses.asdict(wanted), sealed=True))
    return wanted


def _read(run: Run, file: str) -> Definition | None:
    with contextlib.suppress(DamagedError, IsADirectoryError):
        if document := documents.read(run.store, file, sealed=True):
            return documents.build(Definition, document, run.store.url(file))
    return None

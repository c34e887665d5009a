"""From run directories to the document that the page draws. It writes nothing to them."""

import base64
import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from milepost.errors import ConfigError, DamagedError
from milepost.report.page.comparing import ranking_view, side_by_side
from milepost.report.page.curves import MOST_POINTS, curve
from milepost.report.page.evaluations import MOST_METRICS, Status, evaluation_names, evaluation_view, featured_result
from milepost.report.ranking import short_names
from milepost.run.directory import Run, events_folder
from milepost.run.exports import formats_of
from milepost.run.logs.attempts import Attempt, read_attempts
from milepost.run.logs.event_reading import Scalars, pictures_of
from milepost.run.logs.events import Picture
from milepost.run.ranking import ranking_of, runs_among, sweep_status
from milepost.run.settings import settings_of
from milepost.run.statistics.values import Values
from milepost.run.status import status as status_of
from milepost.run.sweeps.record import read_sweep
from milepost.storage.retries import without_secrets

Location = str | os.PathLike[str]

_MOST_PICTURES = 24
_MOST_WITH_PICTURES = 8
_MOST_CLASSES = 100
_POINTS_IN_ALL, _LEAST_POINTS = 12_000, 60
"""Of one curve, over all the runs and in each."""


class Reader:
    """It remembers what cannot change, so that reading again costs little more than what is new."""

    def __init__(self, runs: Location | Iterable[Location]) -> None:
        self.places = list(map(Run, [runs] if isinstance(runs, str | os.PathLike) else runs))
        if not self.places:
            raise ConfigError("a report needs at least one run")
        self._readers: dict[str, _RunReader] = {}

    def read(self) -> dict[str, Any]:
        """A place that holds no run, or none yet, gives a notice."""
        groups, notices = runs_among(self.places)
        runs = [run for group in groups for run in group]
        self._readers = {str(run): self._readers.get(str(run)) or _RunReader(run) for run in runs}
        readers, points = list(self._readers.values()), max(_POINTS_IN_ALL // max(len(runs), 1), _LEAST_POINTS)
        views = [reader.read(min(points, MOST_POINTS)) for reader in readers]
        settings = [reader.settings for reader in readers]
        if runs and len(self.places) == 1 and (sweep := read_sweep(self.places[0].store)):
            ranking = ranking_view(sweep_status(self.places[0], sweep), list(self._readers))
        elif len(runs) > 1:
            ranking = ranking_view(
                ranking_of(groups, lambda run: self._readers[str(run)].settings), list(self._readers)
            )
        else:
            ranking = None
        leaders = [at for row in ranking["rows"] for at in row["runs"]] if ranking else range(len(runs))
        for at in leaders[:_MOST_WITH_PICTURES]:
            readers[at].add_pictures(views[at])
        names = short_names([view["path"] for view in views])
        return {
            "runs": [{"name": name, **view} for name, view in zip(names, views, strict=True)],
            "settings": side_by_side(settings),
            "ranking": ranking,
            "notices": list(map(without_secrets, notices)),
        }


class _RunReader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._created: float | None = None
        self._attempt: float | None = None
        self._scalars = Scalars(run.store, "train")
        self._pictures: dict[str, tuple[float, list[dict[str, Any]]]] = {}
        self._header: dict[str, Any] = {}
        self._status: Status = {}
        self.settings: dict[str, str] = {}

    def read(self, points: int) -> dict[str, Any]:
        header, attempts = self.run.require(), read_attempts(self.run.store)
        self._forget_what_changed(header.get("created"), attempts[-1].started if attempts else None)
        if header != self._header:
            self._header, self.settings = header, settings_of(self.run, header)
        self._status = status = status_of(self.run)
        status["exports"] = self._exports(status)
        names = dict.fromkeys([*header.get("evaluations", {}), *evaluation_names(status)]) or [""]
        curves = sorted(self._scalars.read().items(), key=lambda item: (item[0].startswith("time/"), item[0] != "loss"))
        history = _history(attempts, status)
        return {
            "path": without_secrets(status["path"]),
            "task": header.get("task"),
            "watched": without_secrets(header.get("watched", {}).get("directory", "")),
            "state": status["state"],
            "step": max([status["step"], *(item["step"] for item in history[-1:] if item["outcome"] == "failed")]),
            "why": status["ending"]["detail"]
            if status["ending"]
            else status["error"] and without_secrets(status["error"]),
            "created": header.get("created"),
            "attempts": history,
            "curves": [{"metric": tag, **curve(*own, most=points)} for tag, own in curves[:MOST_METRICS]],
            "curves_left_out": len(curves[MOST_METRICS:]),
            "evaluations": [self._evaluation(status, name, points) for name in names],
            "changes": [item | {"text": without_secrets(item["text"])} for item in header.get("changes", ())],
        }

    def add_pictures(self, view: dict[str, Any]) -> None:
        for evaluation in view["evaluations"]:
            evaluation["pictures"] = self._drawn(self._status, evaluation["name"])

    def _forget_what_changed(self, created: float | None, attempt: float | None) -> None:
        if created != self._created:  # It was overwritten, and the same names hold other things.
            self.run = Run(self.run.store)
        if (created, attempt) != (self._created, self._attempt):
            self._scalars = Scalars(self.run.store, "train")
        self._created, self._attempt = created, attempt

    def _exports(self, status: Status) -> list[dict[str, Any]]:
        folders = {name: self.run.exports(name).all() for name in {entry["name"] for entry in status["exports"]}}
        return [
            entry
            | {
                "path": without_secrets(entry["path"]),
                "formats": ["safetensors"] * (not export.damage) + formats_of(export),
            }
            for entry in status["exports"]
            if (export := folders[entry["name"]].get(entry["step"]))
        ]

    def _evaluation(self, status: Status, name: str, points: int) -> dict[str, Any]:
        """A large confusion matrix is in no record, so the one that is shown is counted here."""
        view, result = evaluation_view(status, name, points), featured_result(status, name)
        if result and result["per_example"] and "confusions" in result["details"]:
            file = result["per_example"].removeprefix(self.run.store.url()).lstrip("/")
            with contextlib.suppress(DamagedError):  # The commonest mistakes are still there to show.
                if matrix := Values.read(self.run.store, file).confusion(_MOST_CLASSES):
                    view["featured"]["details"] = {**result["details"], "confusion": matrix, "confusions": None}
        return view | {"pictures": []}

    def _drawn(self, status: Status, name: str) -> list[dict[str, Any]]:
        if (result := featured_result(status, name)) is None:
            return []
        if name not in self._pictures or self._pictures[name][0] != result["created"]:
            found = pictures_of(self.run.store, events_folder(name), result["step"], result["created"])
            if found is None:
                return []
            self._pictures[name] = result["created"], _embedded(found)
        return self._pictures[name][1]


def _embedded(pictures: Mapping[str, Picture]) -> list[dict[str, Any]]:
    found = []
    for name, (width, height, encoded) in list(pictures.items())[:_MOST_PICTURES]:
        kind = "png" if encoded.startswith(b"\x89PNG") else "jpeg"
        source = f"data:image/{kind};base64,{base64.b64encode(encoded).decode()}"
        found.append({"name": name, "width": width, "height": height, "source": source})
    return found


def _history(attempts: Sequence[Attempt], status: Status) -> list[dict[str, Any]]:
    """An attempt that recorded no end is running, or was killed no earlier than the checkpoint that it left."""
    history = [dataclasses.asdict(attempt) | {"detail": without_secrets(attempt.detail)} for attempt in attempts]
    for index, attempt in enumerate(history):
        if attempt["outcome"] is None:
            last = index == len(history) - 1
            attempt["outcome"] = status["state"] if last and status["state"] != "interrupted" else "killed"
            attempt["step"] = max(attempt["step"], status["step"] if last else history[index + 1]["first_step"])
    return history

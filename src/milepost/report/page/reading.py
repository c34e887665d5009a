"""From run directories to the document that the page draws. It writes nothing to them."""

import base64
import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from milepost.errors import ConfigError, DamagedError
from milepost.report.page.curves import curve
from milepost.report.page.evaluations import MOST_METRICS, Status, evaluation_names, evaluation_view, featured_result
from milepost.report.page.settings import settings_of, side_by_side
from milepost.run.directory import Run, events_folder
from milepost.run.exports import formats_of
from milepost.run.logs.attempts import Attempt, read_attempts
from milepost.run.logs.event_reading import Scalars, pictures_of
from milepost.run.logs.events import Picture
from milepost.run.statistics.values import Values
from milepost.run.status import status as status_of
from milepost.storage.retries import without_secrets

Location = str | os.PathLike[str]

_MOST_PICTURES = 24
_MOST_CLASSES = 100


class Reader:
    """It remembers what cannot change, so that reading again costs little more than what is new."""

    def __init__(self, runs: Location | Iterable[Location]) -> None:
        opened = {str(run): run for run in map(Run, [runs] if isinstance(runs, str | os.PathLike) else runs)}
        if not opened:
            raise ConfigError("a report needs at least one run")
        for run in opened.values():
            run.require()
        self._runs = [_RunReader(run) for run in opened.values()]

    def read(self) -> dict[str, Any]:
        views = [run.read() for run in self._runs]
        names = _short_names([view["path"] for view in views])
        settings = side_by_side([view.pop("settings") for view in views])
        return {"runs": [{"name": name, **view} for name, view in zip(names, views, strict=True)], "settings": settings}


def _short_names(paths: Sequence[str]) -> list[str]:
    """The fewest last parts that tell the paths apart."""
    parts = [path.split("/") for path in paths]
    for count in range(1, max(map(len, parts))):
        if len(set(names := ["/".join(own[-count:]) for own in parts])) == len(paths):
            return names
    return list(paths)


class _RunReader:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._created: float | None = None
        self._attempt: float | None = None
        self._scalars = Scalars(run.store, "train")
        self._pictures: dict[str, tuple[float, list[dict[str, Any]]]] = {}

    def read(self) -> dict[str, Any]:
        header, attempts = self._run.require(), read_attempts(self._run.store)
        self._forget_what_changed(header.get("created"), attempts[-1].started if attempts else None)
        status = status_of(self._run)
        status["exports"] = self._exports()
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
            "curves": [{"metric": tag, **curve(*points)} for tag, points in curves[:MOST_METRICS]],
            "curves_left_out": len(curves[MOST_METRICS:]),
            "evaluations": [self._evaluation(status, name) for name in names],
            "settings": settings_of(self._run, header),
        }

    def _forget_what_changed(self, created: float | None, attempt: float | None) -> None:
        if created != self._created:  # It was overwritten, and the same names hold other things.
            self._run = Run(self._run.store)
        if (created, attempt) != (self._created, self._attempt):
            self._scalars = Scalars(self._run.store, "train")
        self._created, self._attempt = created, attempt

    def _exports(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "step": step, "formats": ["safetensors"] * (not export.damage) + formats_of(export)}
            for name in sorted(self._run.store.list("export"))
            for step, export in self._run.exports(name).all().items()
        ]

    def _evaluation(self, status: Status, name: str) -> dict[str, Any]:
        """A large confusion matrix is in no record, so the one that is shown is counted here."""
        view, result = evaluation_view(status, name), featured_result(status, name)
        if result and result["per_example"] and "confusions" in result["details"]:
            file = result["per_example"].removeprefix(self._run.store.url()).lstrip("/")
            with contextlib.suppress(DamagedError):  # The commonest mistakes are still there to show.
                if matrix := Values.read(self._run.store, file).confusion(_MOST_CLASSES):
                    view["featured"]["details"] = {**result["details"], "confusion": matrix, "confusions": None}
        return view | {"pictures": self._drawn(status, name)}

    def _drawn(self, status: Status, name: str) -> list[dict[str, Any]]:
        if (result := featured_result(status, name)) is None:
            return []
        if name not in self._pictures or self._pictures[name][0] != result["created"]:
            found = pictures_of(self._run.store, events_folder(name), result["step"], result["created"])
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

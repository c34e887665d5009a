"""Each tracker's own client, behind the four calls that the follower makes."""

import contextlib
import importlib
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from milepost.run.directory import Run
from milepost.run.layout import SENT
from milepost.storage.retries import without_secrets

Points = dict[str, dict[int, float]]
"""Values by name and step."""

_LONGEST_VALUE = 500


class Client(Protocol):
    def describe(self, settings: Mapping[str, str], changes: Sequence[str]) -> None: ...

    def sent(self, key: str) -> set[int]:
        """The steps at which the tracker has this curve."""

    def send(self, points: Points) -> None: ...

    def finish(self, state: str) -> None: ...


class _MLflow:
    """The server itself says which run is ours and what it holds, so no crash can double a step or lose one."""

    def __init__(self, run: Run, identity: str, name: str, options: Mapping[str, Any]) -> None:
        os.environ.setdefault(
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0"
        )  # The follower tries again, for as long as it takes.
        mlflow = importlib.import_module("mlflow")
        self._client, self._entities = mlflow.MlflowClient(options["uri"]), mlflow.entities
        experiment = None if options["experiment"] else os.environ.get("MLFLOW_EXPERIMENT_ID")
        experiment = experiment or self._experiment(
            options["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        )
        tags = {**options["tags"], "milepost.id": identity, "milepost.run": without_secrets(str(run))}
        found = self._client.search_runs([experiment], f"tags.`milepost.id` = '{identity}'")
        self._run = (
            found[0] if found else self._client.create_run(experiment, tags=tags, run_name=options["name"] or name)
        )
        self._id, self._sent = self._run.info.run_id, dict[str, set[int]]()
        self._client.update_run(self._id, "RUNNING")

    def _experiment(self, name: str) -> str:
        if not self._client.get_experiment_by_name(name):
            with contextlib.suppress(Exception):  # Another trial may have made it meanwhile.
                self._client.create_experiment(name)
        if not (found := self._client.get_experiment_by_name(name)):
            raise OSError(f"the experiment {name!r} cannot be created")
        return str(found.experiment_id)

    @staticmethod
    def _key(name: str) -> str:
        return re.sub(r"[^\w .\-/]|(?<=/)[/.]|/$", "_", name)[:250]

    def describe(self, settings: Mapping[str, str], changes: Sequence[str]) -> None:
        """A parameter can never change there, so it keeps its first value, and a tag has the later ones."""
        new = {key: text for name, text in settings.items() if (key := self._key(name)) not in self._run.data.params}
        params = [self._entities.Param(key, text[:_LONGEST_VALUE]) for key, text in new.items()]
        tags = [self._entities.RunTag("milepost.changes", "; ".join(changes)[-5000:])] * bool(changes)
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def sent(self, key: str) -> set[int]:
        if key not in self._sent:
            there = self._key(key) in self._run.data.metrics
            self._sent[key] = (
                {item.step for item in self._client.get_metric_history(self._id, self._key(key))} if there else set()
            )
        return self._sent[key]

    def send(self, points: Points) -> None:
        now, metric = int(time.time() * 1000), self._entities.Metric
        batch = [
            metric(self._key(key), float(value), now, step)
            for key, own in points.items()
            for step, value in own.items()
        ]
        self._client.log_batch(self._id, metrics=batch, synchronous=True)
        for key, own in points.items():
            self._sent[key].update(own)

    def finish(self, state: str) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))


class _WandB:
    """Offline there is nobody to ask, so the run directory notes what the client has taken."""

    def __init__(self, run: Run, identity: str, name: str, options: Mapping[str, Any]) -> None:
        wandb = importlib.import_module("wandb")
        given = {key: value for key, value in options.items() if value is not None}
        self._run = wandb.run or wandb.init(**{"id": identity, "name": name, "resume": "allow", **given})
        # Its own step can only rise, and a result may come long after training has passed its checkpoint.
        self._run.define_metric("*", step_metric="step")
        self._store, self._place = run.store, [self._run.id, given.get("project"), identity]
        self._sent: dict[str, set[int]] = defaultdict(set)
        for line in run.store.read(SENT).splitlines() if run.store.exists(SENT) else ():
            with contextlib.suppress(ValueError):  # A kill has cut it short.
                place, steps = json.loads(line)
                for key in steps if place == self._place else ():
                    self._sent[key].update(steps[key])

    def describe(self, settings: Mapping[str, str], changes: Sequence[str]) -> None:
        values = {name: _typed(text[:_LONGEST_VALUE]) for name, text in settings.items()}
        self._run.config.update(values | ({"changes": list(changes)} if changes else {}), allow_val_change=True)

    def sent(self, key: str) -> set[int]:
        return self._sent[key]

    def send(self, points: Points) -> None:
        for step in sorted({step for own in points.values() for step in own}):
            self._run.log({"step": step, **{key: own[step] for key, own in points.items() if step in own}})
        for key, own in points.items():
            self._sent[key].update(own)
        self._store.append(
            SENT, b"\n" + json.dumps([self._place, {key: list(own) for key, own in points.items()}]).encode()
        )

    def finish(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))


def _typed(text: str) -> Any:
    """So that W&B can sort and plot by it."""
    try:
        return json.loads(text)
    except ValueError:
        return text


CLIENTS: dict[str, Callable[[Run, str, str, Mapping[str, Any]], Client]] = {"mlflow": _MLflow, "wandb": _WandB}

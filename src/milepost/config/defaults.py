"""The defaults that a run began under. It keeps them wherever its config is silent, so today's are free to improve."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.config import yaml_files
from milepost.config.nodes import Node, typed
from milepost.errors import SettingError
from milepost.run.directory import Run
from milepost.run.layout import CONFIG
from milepost.settings import Count, Settings
from milepost.spec.sets import EDITION

_FIRST_RECIPE = ("batch_size", "eval_batch_size", "max_epochs", "in_pairs", "optimizer", "schedule")
_RECIPE = (*_FIRST_RECIPE, "ema_decay", "clip_norm", "early_stopping", "save_checkpoints_epochs")


@dataclass(frozen=True, kw_only=True)
class Defaults(Settings):
    """The `defaults` section of a run's own config."""

    edition: Count = EDITION
    recipe: dict[str, Any] | None = None
    """The task's `config_defaults`. None takes today's."""
    task: dict[str, Any] | None = None
    """A built-in task's `recommended` settings. None takes today's."""

    def check(self) -> None:
        if self.edition > EDITION:
            raise SettingError("edition", f"is {self.edition}, and this Milepost knows up to {EDITION}", "Upgrade it.")


@dataclass(frozen=True, kw_only=True)
class Begun:
    defaults: Defaults
    used: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """For a run that recorded no recipe: what it was trained with, which includes all that it took by default."""

    def recipe(self, today: Mapping[str, Any]) -> dict[str, Any]:
        if (kept := self.defaults.recipe) is not None:
            return {key: item for key, item in today.items() if key not in _RECIPE} | kept
        used = {key: item for key, item in self.used.items() if key in today or key.endswith("batch_size")}
        return {**today, **used}

    def recorded(self, today: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
        recipe = {key: item for key, item in self.recipe(today).items() if key in _RECIPE}
        return Defaults(edition=self.defaults.edition, recipe=recipe, task=dict(task)).plain()


def of_config(saved: Node) -> Begun:
    """From a run's own config. One with no `defaults` is of the first edition."""
    if section := saved.get("defaults"):
        stated = {key: typed(item) for key, item in section.entries("defaults").items()}
        return Begun(defaults=Defaults.from_mapping({"task": {}} | stated))
    nodes = {key: saved.get("train", key) for key in _FIRST_RECIPE} | {
        "eval_batch_size": saved.get("eval", "batch_size")
    }
    used = {key: _given(typed(node)) for key, node in nodes.items() if node}
    return Begun(defaults=Defaults(edition=1, task={}), used=used)


def _given(value: Any) -> Any:
    """Without what is unset."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def of_run(run: Run) -> Begun | None:
    """None for a run that has no checkpoint yet."""
    try:
        if run.header() is None or not run.checkpoints.all():
            return None
    except OSError:  # Whoever opens the run says what is wrong with its place.
        return None
    text = yaml_files.decode(run.config() or b"", CONFIG)
    # The task's section, which comes first, may hold megabytes of vocabularies.
    return of_config(yaml_files.parse(text[text.find("\ndata:\n") + 1 :], CONFIG, Path.cwd()))

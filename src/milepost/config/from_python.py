"""A Python file as a config: its `experiment()` returns the estimator and the specs, which `-o` can change."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from milepost.api.estimator import Estimator
from milepost.config import user_code
from milepost.config.experiment import check_replacements
from milepost.config.nodes import Node, placed, typed_entries
from milepost.config.slim_files import slimmed_by
from milepost.errors import ConfigError, SettingError
from milepost.settings import Settings, hints
from milepost.spec.experiment import Experiment, listed, located
from milepost.spec.specs import TrainSpec
from milepost.spec.task import Task


def from_python(path: Path, changes: Callable[[str], Node]) -> Experiment:
    """`changes` is given the experiment's own model_dir."""
    module = user_code.import_file(path)
    if not callable(experiment := getattr(module, "experiment", None)):
        raise ConfigError(f"{path.name} has no experiment(), which must return (estimator, train_spec, eval_spec)")
    made = user_code.call(experiment, f"experiment() in {path.name}")
    if not (
        isinstance(made, tuple | list)
        and len(made) in (2, 3, 4)
        and isinstance(made[0], Estimator)
        and isinstance(made[1], TrainSpec)
    ):
        raise ConfigError(f"experiment() in {path.name} must return (estimator, train_spec, eval_spec)")
    overrides = changes(made[0].model_dir)
    for key, node in overrides.value.items():
        if key not in ("run", "train", "eval", "slim"):
            raise ConfigError(
                f"only run, train, eval and slim settings of a Python config can be overridden ({node.place})"
            )
    task = slimmed_by(made[0].task, slim) if (slim := overrides.get("slim")) else made[0].task
    config = located(_changed(task, made[0].config, overrides, "run"))
    eval_specs = [_changed(task, spec, overrides, "eval") for spec in listed(made[2] if len(made) > 2 else None)]
    test_spec = made[3] if len(made) > 3 else None
    return Experiment(task, config, _changed(task, made[1], overrides, "train"), eval_specs, test_spec=test_spec)


def _changed(task: Task, settings: Settings, overrides: Node, key: str) -> Any:
    if (node := overrides.get(key)) is None:
        return settings
    entries = node.entries(key)
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    if any(name.startswith("save_checkpoints_") for name in entries):
        values = {name: value for name, value in values.items() if not name.startswith("save_checkpoints_")}
    for name, value in typed_entries(entries, hints(type(settings))).items():
        nested = isinstance(value, dict) and isinstance(values.get(name), Settings)
        values[name] = values[name].plain() | value if nested else value
    check_replacements(task, entries, values)
    try:
        return settings.from_mapping(values)
    except SettingError as error:
        raise placed(error, key, entries, node) from None

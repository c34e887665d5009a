"""A Python file as a config: its `experiment()` returns the estimator and the specs, which overrides can change."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from milepost.api.estimator import Estimator
from milepost.config import user_code
from milepost.config.experiment import check_replacements
from milepost.config.nodes import Node, placed, typed, typed_entries
from milepost.config.objects import KINDS, take_objects
from milepost.config.slim_files import slimmed_by
from milepost.errors import ConfigError, SettingError, did_you_mean
from milepost.run.settings import flat
from milepost.settings import Settings, hints
from milepost.spec.experiment import Experiment, listed, located
from milepost.spec.specs import TrainSpec
from milepost.spec.task import Task

Maker = Callable[..., Any]
_SECTIONS = ("base", "task", "run", "train", "eval", "slim", "sweep")


def maker_in(path: Path) -> Maker:
    if not callable(experiment := getattr(user_code.import_file(path), "experiment", None)):
        raise ConfigError(f"{path.name} has no experiment(), which must return (estimator, train_spec, eval_spec)")
    return experiment  # type: ignore[no-any-return]


def from_python(maker: Maker, what: str, given: Node, changes: Callable[[str], Node]) -> Experiment:
    """`given` may hold the maker's arguments. `changes` is given the experiment's own model_dir."""
    arguments, for_task = _arguments(maker, what, given)
    made = user_code.call(maker, what, **arguments)
    if not (
        isinstance(made, tuple | list)
        and len(made) in (2, 3, 4)
        and isinstance(made[0], Estimator)
        and isinstance(made[1], TrainSpec)
    ):
        raise ConfigError(f"{what} must return (estimator, train_spec, eval_spec)")
    overrides = changes(made[0].model_dir)
    try:
        task = _rebuilt(made[0].task, for_task) if for_task else made[0].task
    except SettingError as error:
        raise placed(error, "task", for_task, given) from None
    task = slimmed_by(task, slim) if (slim := overrides.get("slim")) else task
    config = located(_changed(task, made[0].config, overrides, "run"))
    eval_specs = [_changed(task, spec, overrides, "eval") for spec in listed(made[2] if len(made) > 2 else None)]
    test_spec = made[3] if len(made) > 3 else None
    defaults = {key: item.default for key, item in inspect.signature(maker).parameters.items()}
    plain = {key: item for key, item in defaults.items() if type(item) in (bool, int, float, str)} | arguments
    train_spec = _changed(task, made[1], overrides, "train")
    return Experiment(task, config, train_spec, eval_specs, test_spec=test_spec, arguments=flat(plain))


def _arguments(maker: Maker, what: str, given: Node) -> tuple[dict[str, Any], dict[str, Node]]:
    """`width` and `task.width` both go to a parameter of that name. Other settings of the task are given back."""
    parameters = inspect.signature(maker).parameters
    for_task = node.entries("task") if (node := given.get("task")) else {}
    entries = {key: item for key, item in given.value.items() if key not in _SECTIONS}
    entries |= {key: for_task.pop(key) for key in list(for_task) if key in parameters}
    try:
        return user_code.arguments_for(maker, entries), for_task
    except SettingError as error:
        hint = f"{error.hint} A Python config has task, run, train, eval and slim, and the parameters of {what}."
        raise placed(SettingError(error.key, error.problem, hint.strip()), "", entries, given) from None


def _rebuilt(task: Task, entries: Mapping[str, Node]) -> Task:
    """From the constructor's arguments, which the task must keep under their names, and the class's attributes."""
    cls = type(task)
    if isinstance(task, Settings):
        return task.from_mapping(_values(task) | typed_entries(entries, hints(cls)))
    parameters = [key for key, item in inspect.signature(cls).parameters.items() if "VAR" not in item.kind.name]
    plain = [key for key in dir(cls) if key not in dir(Task) and key[0] != "_" and not callable(getattr(cls, key))]
    for key in entries.keys() - {*parameters, *plain}:
        raise SettingError(key, "is not a setting", did_you_mean(key, [*parameters, *plain]))
    values = {key: typed(node) for key, node in entries.items()}
    if not (changed := {key: values.pop(key) for key in parameters if key in values}):
        task = copy.copy(task)
    elif lost := [key for key in parameters if key not in changed and not hasattr(task, key)]:
        raise SettingError(
            next(iter(changed)),
            f"cannot be changed, because {cls.__name__} does not keep its argument as self.{lost[0]}",
            "Or give experiment() a parameter of that name.",
        )
    else:
        kept = {key: getattr(task, key) for key in parameters if key not in changed}
        task = user_code.call(cls, f"building {cls.__name__}", **kept, **changed)
    vars(task).update(values)
    return task


def _values(settings: Settings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}


def _changed(task: Task, settings: Settings, overrides: Node, key: str) -> Any:
    if (node := overrides.get(key)) is None:
        return settings
    entries, values = node.entries(key), _values(settings)
    if any(name.startswith("save_checkpoints_") for name in entries):
        values = {name: value for name, value in values.items() if not name.startswith("save_checkpoints_")}
    for name in KINDS.keys() & entries.keys() & values.keys():
        values[name] = take_objects(entries, name, lambda kind, _: user_code.resolve(kind.as_path()))[0]
    for name, value in typed_entries(entries, hints(type(settings))).items():
        nested = isinstance(value, dict) and isinstance(values.get(name), Settings)
        values[name] = values[name].plain() | value if nested else value
    check_replacements(task, entries, values)
    try:
        return settings.from_mapping(values)
    except SettingError as error:
        raise placed(error, key, entries, node) from None

"""A program that a release ran keeps working: no name, argument, default, flag or config key goes or changes.

`python test_public_names.py` adds new ones to `public_names.txt`, and never removes a line.
"""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import typer

import milepost as mp
from milepost.cli.main import app
from milepost.settings import hints
from milepost.slim.settings import Slim
from milepost.sweeping.plan import Halving, Plan, Range
from milepost.tasks import BUILT_IN, built_in

PINNED = Path(__file__).with_name("public_names.txt")
LINES = set(PINNED.read_text().splitlines())
NEW_MEMBERS = set()
"""A member of a public class is public if it is pinned. To pin one more, name it here: `mp.Task.loss`."""
IMPORTED = [
    "milepost.datasets.detection.draw",
    "milepost.datasets.detection.open_detections",
    "milepost.datasets.detection.open_unlabelled",
    "milepost.notices.logger",
    "milepost.runtime.devices.choose_device",
    "milepost.tasks.detection.task.Detection",
    "milepost.tasks.images.ImageClassification",
    "milepost.tasks.language.LanguageModelling",
]
"""What programs import by its whole path."""


def default_of(value):
    plain = value is None or isinstance(value, int | float | str) or value == ()
    return f" = {value!r}" if plain else ""


def arguments(name, function):
    yield name
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return
    for position, item in enumerate(item for item in parameters if item.name not in ("self", "cls")):
        if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL):
            place = "" if item.kind is item.KEYWORD_ONLY else f"{position}: "
            yield f"{name}({place}{item.name}{default_of(item.default)})"


def members(name, cls):
    annotated = {key for base in cls.__mro__ for key in inspect.get_annotations(base)}
    for key in {*dir(cls), *annotated}:
        if f"{name}.{key}" in LINES or f"{name}.{key}" in NEW_MEMBERS:
            member = getattr(cls, key, None)
            yield from arguments(f"{name}.{key}", member) if callable(member) else [f"{name}.{key}"]


RECORDS = {"Checkpoint": "step path fingerprint fingerprints size files created", "Result": ""}
"""Programs read these and never build them, so only their fields are public."""
RETURNED = "milepost.datasets.detection.Annotations"
"""Nor do they build this, so only its pinned members are."""


def python_names():
    columns = {f"feature_column.{key}": item for key, item in vars(mp.feature_column).items() if "_column" in key}
    for key, value in ({key: getattr(mp, key) for key in mp.__all__} | columns).items():
        if key in RECORDS:
            fields = RECORDS[key].split() or [field.name for field in dataclasses.fields(value)]
            yield from (
                f"mp.{key}.{name}" for name in fields if hasattr(value, name) or name in value.__dataclass_fields__
            )
            continue
        yield from arguments(f"mp.{key}", value)
        if isinstance(value, type):
            yield from members(f"mp.{key}", value)


def imported_names():
    for path in IMPORTED:
        yield from arguments(path, value := pkgutil.resolve_name(path))
        if isinstance(value, type):
            yield from members(path, value)
    yield from members(RETURNED, pkgutil.resolve_name(RETURNED))


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"milepost {name}"
        for item in command.params:
            spellings = [*item.opts, *item.secondary_opts] if item.param_type_name == "option" else []
            yield from (f"milepost {name} {spelling}" for spelling in spellings)


def config_keys():
    for kind, cls in {**{kind: built_in(kind) for kind in BUILT_IN}, "slim": Slim}.items():
        yield from (f"{kind}: {field.name}{default_of(field.default)}" for field in dataclasses.fields(cls))
        yield from (f"{kind}: data.{option}" for option in (cls.config_data.options if kind in BUILT_IN else ()))
    groups = {"run": mp.RunConfig, "train": mp.TrainSpec, "eval": mp.EvalSpec}
    for section, cls in (groups | {"sweep": Plan, "sweep.halving": Halving, "sweep.space": Range}).items():
        yield from (f"{section}: {key}" for key in hints(cls) if key not in ("input_fn", "score"))


def public():
    return {*python_names(), *imported_names(), *flags(), *config_keys()}


def satisfied(lines):
    """With each argument also as a required one, since it may have gained its default after it was pinned."""
    return {*lines, *(re.sub(r" = .*\)$", ")", line) for line in lines if re.match(r"[\w.]+\(", line))}


def test_nothing_that_was_public_has_gone_or_changed():
    assert not (LINES | NEW_MEMBERS) - satisfied(public())


def test_all_that_is_public_is_pinned():
    assert not public() - LINES


def test_a_required_argument_may_gain_a_default_and_nothing_else_may_change():
    def kept(before, after):
        return set(arguments("f", before)) <= satisfied(set(arguments("f", after)))

    assert kept(lambda a, b=1: 0, lambda a=None, b=1, c=2: 0)
    changes = [lambda a, b=2: 0, lambda a, b: 0, lambda a, *, b=1: 0, lambda a, c=0, b=1: 0, lambda c, b=1: 0]
    assert not any(kept(lambda a, b=1: 0, changed) for changed in changes)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(LINES | public())))

"""A program that a release ran keeps working: no name, argument, default, flag or config key goes or changes.

`python test_public_names.py` adds new ones to `public_names.txt`, and never removes a line.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import milepost as mp
from milepost.cli.main import app
from milepost.settings import hints
from milepost.slim.settings import Slim
from milepost.tasks import BUILT_IN, built_in

PINNED = Path(__file__).with_name("public_names.txt")
MANUAL = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
DOCUMENTED = {word for code in re.findall(r"```.*?```|`.*?`", MANUAL, re.S) for word in re.findall(r"[a-z]\w+", code)}
"""A member of a public class is public if the manual names it."""
NAMESAKES = {
    "RunConfig.retention",
    "TrainSpec.limits",
    "EvalSpec.label",
    "Batches.columns",
    "Batches.examples",
    "Serving.of",
}
"""The manual has these words in another sense."""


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
    own = [base for base in cls.__mro__ if base.__module__.startswith("milepost.") and base.__name__ != "Settings"]
    for base in own:
        for key in {*vars(base), *vars(base).get("__annotations__", ())} - {"check"}:
            if (
                key in DOCUMENTED
                and f"{cls.__name__}.{key}" not in NAMESAKES
                and not (dataclasses.is_dataclass(cls) and key in cls.__dataclass_fields__)
            ):
                member = getattr(cls, key, None)
                yield from arguments(f"{name}.{key}", member) if callable(member) else [f"{name}.{key}"]


RECORDS = {"Checkpoint": "step path fingerprint fingerprints size files created", "Result": ""}
"""Programs read these and never build them, so only their fields are public."""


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


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"milepost {name}"
        for item in command.params:
            spellings = [*item.opts, *item.secondary_opts] if item.param_type_name == "option" else []
            yield from (f"milepost {name} {spelling}" for spelling in spellings)


def config_keys():
    for kind, cls in {**{kind: built_in(kind) for kind in BUILT_IN}, "slim": Slim}.items():
        yield from (f"{kind}: {field.name}{default_of(field.default)}" for field in dataclasses.fields(cls))
        yield from (f"{kind}: data.{option}" for option in getattr(cls, "data_options", ()))
    for section, cls in {"run": mp.RunConfig, "train": mp.TrainSpec, "eval": mp.EvalSpec}.items():
        yield from (f"{section}: {key}" for key in hints(cls) if key != "input_fn")


def public():
    return {*python_names(), *flags(), *config_keys()}


def test_nothing_that_was_public_has_gone_or_changed():
    assert not set(PINNED.read_text().splitlines()) - public()


def test_all_that_is_public_is_pinned():
    assert not public() - set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    before = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*before, *public()})))

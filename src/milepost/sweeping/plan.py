"""The `sweep` section of a config."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from milepost.config.nodes import Node, placed, typed, typed_entries
from milepost.errors import ConfigError, SettingError
from milepost.run.rules import Mode
from milepost.settings import Count, Positive, Settings, Whole, hints

MOST_RUNS = 10_000
_USUAL_TRIALS = 27
_NOT_SWEPT = ("sweep", "base", "defaults", "run.model_dir", "run.remote_cluster", "data.fold", "data.folds")


@dataclass(frozen=True, kw_only=True)
class Range(Settings):
    min: float
    max: float
    log: bool = False
    step: Positive | None = None
    whole: bool = False
    """By default, where both ends are written as whole numbers, other than 0 and 1."""

    def check(self) -> None:
        if self.min >= self.max:
            raise SettingError("min", f"is {self.min:g} and max is {self.max:g}, so the range is empty")
        if self.log and (self.min <= 0 or self.step):
            raise SettingError("log", "needs a min above 0, and no step")
        if self.step and self.step > self.max - self.min:
            raise SettingError("step", "is longer than the range")
        if self.whole and any(number % 1 for number in (self.min, self.max, self.step or 1)):
            raise SettingError("whole", "needs whole numbers as min, max and step")


Dimension = Range | list[Any]


@dataclass(frozen=True, kw_only=True)
class Halving(Settings):
    factor: Annotated[int, Ge(2), Le(100)] = 3
    """Each rung is this many times as long as the one before, for as many times fewer trials."""
    rungs: Annotated[int, Ge(0), Le(10)] = 2
    """Before the end."""


@dataclass(frozen=True, kw_only=True)
class Plan(Settings):
    space: dict[str, Any]
    trials: Count | None = None
    """By default, the whole grid, or else 27."""
    halving: Halving = dataclasses.field(default_factory=Halving)
    folds: Annotated[int, Ge(2)] | None = None
    seeds: Count | list[Whole] | None = None
    """A number of seeds from 0, or a list."""
    name: str | None = None
    """The evaluation that decides. By default, the first with a rule for the best."""
    metric: str | None = None
    mode: Mode | None = None
    sampler: Literal["grid", "random", "tpe"] | None = None
    """By default `grid` where the space has only lists, and else `tpe`."""
    sampler_seed: Whole = 0
    batch: Count = 8
    """`tpe` asks for this many trials at once, and then waits for their first rung."""

    def check(self) -> None:
        if self.sampler is None:
            object.__setattr__(self, "sampler", "grid" if self.grid_size else "tpe")
        if self.sampler == "grid" and not self.grid_size:
            raise SettingError("sampler", "is grid, which needs a list for each setting of the space")
        if isinstance(self.seeds, list) and not 0 < len(self.seeds) == len(set(self.seeds)):
            raise SettingError("seeds", "must list each seed once")
        if self.seeds and "run.seed" in self.space:
            raise SettingError("seeds", "cannot be set where the space has run.seed")
        seeds = len(self.seeds) if isinstance(self.seeds, list) else self.seeds
        if (runs := self.count * (self.folds or 1) * (seeds or 1)) > MOST_RUNS:
            raise SettingError("trials", f"comes to {runs:,} runs, and a sweep has at most {MOST_RUNS:,}", "Lower it.")

    @property
    def grid_size(self) -> int | None:
        lists = [item for item in self.space.values() if isinstance(item, list)]
        return math.prod(map(len, lists)) if len(lists) == len(self.space) else None

    @property
    def count(self) -> int:
        if self.sampler == "grid" and self.grid_size:
            return min(self.trials or self.grid_size, self.grid_size)
        return self.trials or _USUAL_TRIALS

    def members(self) -> dict[str, dict[str, Any]]:
        """The settings of a trial's runs, by the name of their folder. A lone run has none."""
        seeds = self.seeds if isinstance(self.seeds, list) else range(self.seeds or 0)
        folds = {f"fold-{at}": {"data.folds": self.folds, "data.fold": at} for at in range(self.folds or 0)}
        both = {
            "-".join(filter(None, (fold, seed))): {**held, **seeded}
            for fold, held in (folds or {"": {}}).items()
            for seed, seeded in ({f"seed-{seed}": {"run.seed": seed} for seed in seeds} or {"": {}}).items()
        }
        return both if len(both) > 1 else {"": next(iter(both.values()))}


def plan_of(section: Node) -> tuple[Plan, dict[str, Node]]:
    """And where each setting of the space was written."""
    entries = section.entries("sweep")
    try:
        nodes = dict(_dimensions(entries["space"].entries("sweep.space"))) if section.get("space") else {}
        values = typed_entries({key: node for key, node in entries.items() if key != "space"}, hints(Plan))
        if not (nodes or values.get("folds") or values.get("seeds")):
            raise SettingError(
                "space", "is required", "It gives settings a list or a range: {train.batch_size: [8, 32]}"
            )
        if not isinstance(values.get("halving"), Mapping):
            short = typed(entries["halving"], bool | int) if section.get("halving") else True
            if not isinstance(short, int):
                raise SettingError("halving", "must be true, false, a factor, or a mapping with factor and rungs")
            values["halving"] = {} if short is True else {"rungs": 0} if short is False else {"factor": short}
        space = {key: _dimension(key, node) for key, node in nodes.items()}
        return Plan.from_mapping({**values, "space": space}), nodes
    except SettingError as error:
        raise placed(error, "sweep", entries, section) from None


def _dimensions(entries: Mapping[str, Node], prefix: str = "") -> Iterator[tuple[str, Node]]:
    """A name may be dotted, or nested as in the config."""
    for key, node in entries.items():
        if isinstance(node.value, dict) and node.value and not node.value.keys() & {"min", "max"}:
            yield from _dimensions(node.value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", node


def _dimension(key: str, node: Node) -> Dimension:
    name, value = f"sweep.space.{key}", typed(node)
    if not all(key.split(".")) or any(f"{key}.".startswith(f"{other}.") for other in _NOT_SWEPT):
        raise ConfigError(f"{name} is not a setting that can be swept ({node.place})")
    if isinstance(value, list):
        try:
            texts = [json.dumps(item, allow_nan=False, default=lambda item: item.item()) for item in value]
        except (AttributeError, TypeError, ValueError):
            raise ConfigError(f"{name} must hold plain values, since the sweep records them ({node.place})") from None
        if not texts:
            raise ConfigError(f"{name} is an empty list ({node.place})")
        return list(map(json.loads, dict.fromkeys(texts)))
    if not isinstance(value, dict):
        raise ConfigError(f"{name} must be a list of values, or a range such as {{min: 1, max: 8}} ({node.place})")
    numbers = [value.get("min"), value.get("max"), value.get("step") or 1]
    try:
        return Range.from_mapping(
            {"whole": all(type(item) is int for item in numbers) and numbers[:2] != [0, 1]} | value
        )
    except SettingError as error:
        raise placed(error, name, node.value, node) from None

"""The settings of new trials. They depend on the earlier trials and the seed alone, so no sampler has state to lose."""

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from milepost.errors import require
from milepost.notices import libraries_muted
from milepost.run.sweeps import halving
from milepost.run.sweeps.record import Trial
from milepost.sweeping.plan import Dimension, Plan, Range

_MOST_REPEATS = 20
_DIGITS = 4


def ask(plan: Plan, trials: Sequence[Trial], mode: str) -> list[dict[str, Any]]:
    """As many as can be asked for now."""
    known = [trial["settings"] for trial in trials]
    if plan.sampler == "grid":
        return _from_grid(plan, known)
    found: list[dict[str, Any]] = []
    while (number := len(known) + len(found)) < plan.count:
        told = trials[: number - number % plan.batch] if plan.sampler == "tpe" else []
        if plan.sampler == "tpe" and (
            len(told) < number - number % plan.batch or any(halving.owing(trial, 0) for trial in told)
        ):
            break
        found.append(_sampled(plan, told, known + found, mode))
    return found


def holds(dimension: Dimension, value: Any) -> bool:
    if isinstance(dimension, list):
        return _key(value) in map(_key, dimension)
    return type(value) in (int, float) and dimension.min <= value <= dimension.max


def _key(value: Any) -> str:
    """Unlike `==`, it tells 1 from true."""
    return json.dumps(value, sort_keys=True)


def _from_grid(plan: Plan, known: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """In order if all of it is wanted, and else in a seeded shuffle."""
    size, seen, found = plan.grid_size or 0, set(map(_key, known)), list[dict[str, Any]]()
    for index in range(size) if plan.count == size else _shuffled(size, plan.sampler_seed):
        if len(known) + len(found) >= plan.count:
            break
        point = {}
        for key, values in reversed(plan.space.items()):
            index, at = divmod(index, len(values))
            point[key] = values[at]
        if _key(point) not in seen:
            seen.add(_key(point))
            found.append(dict(reversed(point.items())))
    return found


def _shuffled(size: int, seed: int) -> Iterator[int]:
    """With repeats, since a grid may be too large to list."""
    generator = random.Random(seed)
    while True:
        yield generator.randrange(size)


def _sampled(plan: Plan, told: Sequence[Trial], earlier: Sequence[Mapping[str, Any]], mode: str) -> dict[str, Any]:
    """From a new study, which is told the first rung's scores. A failed trial counts as the worst."""
    optuna = require("optuna", "sweep")
    shapes = {key: _distribution(optuna.distributions, item) for key, item in plan.space.items()}
    seed = random.Random(f"{plan.sampler_seed}/{len(earlier)}").getrandbits(32)
    with libraries_muted():
        sampler = optuna.samplers.TPESampler(n_startup_trials=plan.batch, seed=seed)
        study = optuna.create_study(sampler=sampler, direction=f"{mode}imize")
        for trial in told:
            value, worst = halving.value_at(trial, 0), math.inf if mode == "min" else -math.inf
            params = {key: _told(plan.space[key], item) for key, item in trial["settings"].items()}
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=shapes, value=worst if value is None else value)
            )
        seen = set(map(_key, earlier))
        for _ in range(_MOST_REPEATS):
            params = study.ask(shapes).params
            if _key(settings := {key: _asked(item, params[key]) for key, item in plan.space.items()}) not in seen:
                break
    return settings


def _distribution(distributions: Any, item: Dimension) -> Any:
    if isinstance(item, list):  # By position, since Optuna takes no lists or mappings as choices.
        return distributions.CategoricalDistribution(range(len(item)))
    if item.whole:
        return distributions.IntDistribution(int(item.min), int(item.max), item.log, int(item.step or 1))
    with libraries_muted():
        return distributions.FloatDistribution(item.min, item.max, item.log, item.step)


def _told(item: Dimension, value: Any) -> Any:
    return value if isinstance(item, Range) else list(map(_key, item)).index(_key(value))


def _asked(item: Dimension, value: Any) -> Any:
    """A number is rounded to what people can read and type, and is fine enough for any range."""
    if isinstance(item, list):
        return item[value]
    if item.whole:
        return int(value)
    scale = min(value, item.max - item.min) if item.log else item.max - item.min
    return min(max(round(value, 12 if item.step else _DIGITS - 1 - math.floor(math.log10(scale))), item.min), item.max)

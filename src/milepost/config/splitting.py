"""From the sets that a config names to those that a run uses: a root's splits, or else a hold-out."""

import collections
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from milepost.config import user_code
from milepost.config.data_sets import DataSet
from milepost.datasets.arrays import read_arrays
from milepost.datasets.splits import ARRAYS, file_splits
from milepost.errors import ConfigError, SettingError
from milepost.notices import muted, say, warn
from milepost.spec.sets import EDITION, Options, Sets, Splits
from milepost.spec.task import Task

_JUST_PAST_ZERO = 1e-12


class _ArraySets(Sets):
    def splits(self, path: Any, options: Options) -> Splits:
        return file_splits(path, options, ARRAYS)

    def identities(self, path: Any, options: Options) -> list[int]:
        arrays = [array for array in read_arrays(path) if array.ndim]
        return [hash(tuple(cell.tobytes() for cell in row)) for row in zip(*arrays, strict=False)]


def sets_of(task: type[Task]) -> Sets | None:
    """None for a task with a reader of its own, which may give a root any meaning and take no options."""
    reader = next(cls for cls in task.__mro__ if "read_data" in vars(cls))
    if reader is Task:
        return _ArraySets()
    return task.config_data.sets if "config_data" in vars(reader) else None


def splits_of(sets: Sets | None, whole: DataSet) -> dict[str, DataSet]:
    if sets is None or user_code.names_code(whole.path):
        return {}
    return {name: DataSet(*source) for name, source in sets.splits(whole.path, whole.options).items()}


def part_of(sets: Sets | None, whole: DataSet, split: str) -> DataSet:
    """That split of a root. A set without splits is itself, and so is one with only `train`, such as CVAT's lists."""
    if len(found := splits_of(sets, whole)) > 1 and split not in found:
        raise ConfigError(f"{whole.path} has no {split} split, only {' and '.join(found)}")
    return found.get(split, whole)


@dataclass(frozen=True, kw_only=True)
class Named:
    """What the `data` section says."""

    train: DataSet
    evals: dict[str, DataSet]
    test: DataSet | None
    fraction: float | None
    fold: tuple[int, int] | None
    """Which, from 0, of how many."""
    silent: frozenset[str]
    """Those of `eval` and `test` that it leaves to the data."""


@dataclass(frozen=True, kw_only=True)
class Chosen:
    train: DataSet
    evals: dict[str, DataSet]
    test: DataSet | None
    test_is_found: bool = False
    """The config did not name the test set, which may so be one without labels."""
    held_out: bool = False


def choose(named: Named, task: type[Task], settings: Options, name: str, *, edition: int, finds: bool) -> Chosen:
    """`name` is for an evaluation set that the config leaves open. Without `finds`, every path is one whole set."""
    sets = sets_of(task) if edition > 1 and finds else None
    found = splits_of(sets, named.train)
    train = found.get("train", named.train)
    evals = {key: part_of(sets, item, "test" if key == "test" else "val") for key, item in named.evals.items()}
    if "val" in found and "eval" in named.silent and named.fraction is None and not named.fold:
        evals = {name: found["val"]}
    test = named.test and part_of(sets, named.test, "test")
    if "test" in named.silent and "test" not in evals and found.get("test") not in evals.values():
        test = found.get("test")
    share = _share(named, task, sets, train, evaluated=bool(evals), by_default=finds)
    if share:
        parts = _fold(*named.fold) if named.fold else ([0, 1 - share], [1 - share, 1])
        train, evals = _divided(train, *parts, sets, settings, name)
    chosen = Chosen(train=train, evals=evals, test=test, test_is_found=not named.test, held_out=bool(share))
    if found or evals != named.evals or test != named.test:
        lines = [f"training on {train}", *(f"evaluating on {item}" for item in evals.values())]
        say("\n".join(lines + [f"testing the best checkpoint on {test}"] * bool(test)))
    return _of_edition(chosen, task, edition)


def _share(
    named: Named, task: type[Task], sets: Sets | None, train: DataSet, *, evaluated: bool, by_default: bool
) -> float:
    options = task.config_data.options or ()
    divisible = "split" in options and "split" not in train.options and not user_code.names_code(train.path)
    if named.fold:
        if evaluated or not divisible:
            raise SettingError(
                "folds", "needs data that can be held out: one whole set as data.train, and no data.eval"
            )
        return 1 / named.fold[1]
    if named.fraction is not None:
        if named.fraction and (evaluated or not divisible):
            raise SettingError("eval_fraction", "needs one whole set as data.train, and no data.eval")
        return named.fraction
    if evaluated or not (divisible and by_default and "eval" in named.silent):
        return 0
    own = task.config_data.sets
    if not (share := task.config_data.eval_fraction) or (own and not sets and not own.always_held_out):
        return 0
    with muted(True):
        enough = not sets or sets.is_enough(train.path, train.options)
        share = sets.share(train.path, train.options, share) if sets else share
    if not enough:
        say("data names no eval set, and is too small to hold one out unless data.eval_fraction asks for it")
        return 0
    noun = own.noun if own else "rows"
    say(f"data names no eval set, so {share:.0%} of the {noun} are held out for one (data.eval_fraction)")
    return share


def _fold(index: int, count: int) -> tuple[list[float], list[float]]:
    """Training's split and the held one. Place 0 has an example of each class, so every fold trains on it."""
    start, stop = max(index / count, _JUST_PAST_ZERO), (index + 1) / count
    return [0, start, *([stop, 1] if stop < 1 else [])], [start, stop]


def _divided(
    whole: DataSet, kept: list[float], held: list[float], sets: Sets | None, settings: Options, name: str
) -> tuple[DataSet, dict[str, DataSet]]:
    options = {**whole.options, "split": kept}
    options |= sets.hold_out(whole.path, options, settings) if sets else {}
    return DataSet(whole.path, options), {name: DataSet(whole.path, options | {"split": held})}


def _dated(source: DataSet, task: type[Task], edition: int) -> DataSet:
    takes = sets_of(task) and "edition" in (task.config_data.options or ()) and not user_code.names_code(source.path)
    return DataSet(source.path, {**source.options, "edition": edition}) if takes and edition != EDITION else source


def _of_edition(chosen: Chosen, task: type[Task], edition: int) -> Chosen:
    evals = {key: _dated(item, task, edition) for key, item in chosen.evals.items()}
    return replace(chosen, train=_dated(chosen.train, task, edition), evals=evals)


def later_set(task: type[Task], path: str, split: str, edition: int) -> DataSet:
    """One that a command names, read by the rules of the run."""
    return _dated(part_of(sets_of(task) if edition > 1 else None, DataSet(path), split), task, edition)


def usable_test(chosen: Chosen, task: Task) -> DataSet | None:
    """A test set is read before training, so that a fault in it does not wait for the end."""
    if chosen.test:
        try:
            with muted(True):
                chosen.test.reader(task, "eval")()
                sets = None if user_code.names_code(chosen.test.path) else sets_of(type(task))
                if sets and not sets.has_labels(chosen.test.path, chosen.test.options):
                    raise ConfigError(f"{chosen.test} has no labels")
        except ConfigError as error:
            if not chosen.test_is_found:
                raise
            say(f"{chosen.test} cannot be scored, and is left for `milepost predict`: {error}")
            return None
    return chosen.test


def count_shared(task: type[Task], train: DataSet, others: Mapping[str, DataSet], *, drawn: bool) -> None:
    """Say how many examples of each other set training sees too. In a set that was `drawn`, they are its repeats."""
    if (sets := sets_of(task)) is None or not others:
        return

    alike: Options = {}
    with muted(True), contextlib.suppress(ConfigError):
        alike = {} if user_code.names_code(train.path) else sets.compared_by(train.path, train.options)

    def identities(source: DataSet) -> list[int]:
        with muted(True), contextlib.suppress(ConfigError):  # Whoever reads the set reports its faults, once.
            return (
                [] if user_code.names_code(source.path) else sets.identities(source.path, {**source.options, **alike})
            )
        return []

    seen = set(identities(train))
    for name, source in others.items():
        own = collections.Counter(identities(source))
        if shared := sum(count for key, count in own.items() if key in seen):
            tell = say if drawn and name != "test" else warn
            tell(f"{shared:,} of the {own.total():,} {sets.noun} of `{name}` are in the training data too")

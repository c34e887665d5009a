"""The splits of a set: those that its folder has, and a seeded hold-out for one that has none."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.datasets.pictures import visible
from milepost.errors import ConfigError, SettingError, some
from milepost.notices import muted, say, warn
from milepost.spec.sets import Options, Sets, Splits

LEAST_TO_HOLD_OUT = 10
"""Of fewer images, none is held out unless the config asks for it."""

TABLES = (".csv", ".tsv", ".parquet", ".xlsx")
JSON_LINES = (".jsonl", ".ndjson")
TEXTS = (".txt", *JSON_LINES, ".md")
ARRAYS = (".npz", ".npy")

_BOTH = "train[-_]?val"
_SPELLINGS = {
    "train": f"train|training|trn|{_BOTH}",
    "val": "val|valid|validation|dev|eval",
    "test": "test|testing|t10k",
}
_SPLIT = re.compile(
    "(?:.*[-_. ])??(?:{})(?:[-_ ]?(?:set|data|images|imgs|labels|dir|folder|split|20[0-9][0-9]))?".format(
        "|".join(f"(?P<{split}>{words})" for split, words in _SPELLINGS.items())
    ),
    re.IGNORECASE,
)
_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}(-[0-9a-f]+)?(?=\.parquet$)")


def split_named(name: str) -> str | None:
    """`train`, `val` or `test`, for names such as `Valid`, `train2017`, `seg_test` and `train_labels`."""
    found = _SPLIT.fullmatch(name)
    return found.lastgroup if found else None


def unnumbered(name: str) -> str:
    """A folder may be `test1` or `train-001`. A file of such a name is more likely one example."""
    return name.rstrip("0123456789").rstrip("-_ ")


def is_bare(name: str) -> bool:
    return bool(re.fullmatch("|".join(_SPELLINGS.values()), name.lower()))


def children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if visible(name)] if folder.is_dir() else []
    except OSError as error:
        raise ConfigError(f"{folder} cannot be read: {error.strerror}") from error


def by_split(paths: Iterable[Path], name_of: Callable[[Path], str] = lambda path: path.name) -> dict[str, Path]:
    """Empty unless one is for training. A bare name, such as `train`, goes before one such as `old_train`."""
    found: dict[str, list[Path]] = {}
    numbered: dict[str, list[Path]] = {}
    for path in paths:
        if split := split_named(name_of(path)):
            found.setdefault(split, []).append(path)
        elif (split := split_named(unnumbered(name_of(path)))) and path.is_dir():
            numbered.setdefault(split, []).append(path)
    if len(found) < 2 <= len(numbered | found):
        found = numbered | found
    chosen = {}
    for split in _SPELLINGS if "train" in found else ():
        rivals = found.get(split, [])
        rivals = [path for path in rivals if not re.search(_BOTH, name_of(path).lower())] or rivals
        rivals = [path for path in rivals if is_bare(name_of(path))] or rivals
        if len(rivals) > 1:
            raise ConfigError(
                f"{some(rivals)} could each be the {split} split. Name the sets as data.train, data.eval and data.test."
            )
        if rivals:
            chosen[split] = rivals[0]
    return chosen


def file_splits(path: Any, options: Mapping[str, Any], suffixes: Sequence[str]) -> Splits:
    """Of a folder with files such as `train.csv` and `valid.csv.gz`, with Parquet's shards, or with such folders."""
    if not isinstance(path, str):
        return {}

    def name_of(file: Path) -> str:
        stem, _, suffix = file.name.lower().removesuffix(".gz").rpartition(".")
        return f"{stem}.{suffix}" if split_named(suffix) else stem if f".{suffix}" in suffixes else ""

    inside = children(Path(path))
    shards = (file.with_name(_SHARD.sub("-*", file.name)) for file in inside if file.is_file())
    found = by_split(dict.fromkeys(shards), lambda file: name_of(file).replace("-*", ""))
    folders = {} if found else by_split(filter(Path.is_dir, inside))
    others = [
        file
        for file in inside
        if name_of(file) and file.is_file() and file.with_name(_SHARD.sub("-*", file.name)) not in found.values()
    ]
    for split, folder in folders.items():
        files = [file for file in children(folder) if name_of(file)]
        found[split] = files[0] if len(files) == 1 else folder / f"*{files[0].suffix}" if files else folder
        if odd := [file.name for file in files if file.suffix != files[0].suffix]:
            warn(f"{some(odd)} in {folder}: left out, since a split's files must all end in {files[0].suffix}")
    if found:
        say_unused(Path(path), folders.values(), others)
    return {split: (str(file), options) for split, file in found.items()}


def warn_if_split(sets: Sets, path: Any, options: Options, role: str = "train") -> None:
    """A config has chosen one split by now, unless its run began on all of them."""
    found: Splits = {}
    with muted(True), contextlib.suppress(ConfigError):
        found = sets.splits(path, options)
    if len(found) > 1:
        split = "train" if role == "train" else "val" if role == "eval" and "val" in found else [*found][-1]
        place, own = found[split]
        how = f"{place}{f' with the option subset: {split}' * ('subset' in own)}"
        use = {"train": "train", "eval": "evaluate"}.get(role, role)
        done = f"{use.removesuffix('e')}ed"
        way_out = "" if role == "predict" and "subset" in own else f" To {use} on one, name {how}."
        warn(f"{path} has the splits {some(found)}, and all of them are {done} on.{way_out}")


def say_unused(root: Path, used: Iterable[Path], files: Iterable[Path] = ()) -> None:
    folders = sorted(set(filter(Path.is_dir, children(root))).difference(used))
    if others := [place.name for place in (*folders, *files)]:
        say(f"{some(others)} in {root}: no split, and not used")


def check_split(split: Sequence[float] | None) -> None:
    """Four numbers are two stretches, as on either side of a fold."""
    ends = split if isinstance(split, Sequence) and all(isinstance(end, int | float) for end in split) else ()
    rising = len(ends) in (2, 4) and ends[0] >= 0 and ends[-1] <= 1 and all(a < b for a, b in itertools.pairwise(ends))
    if split is not None and not rising:
        raise SettingError("split", f"must be two rising numbers from 0 to 1, such as [0, 0.8], or four, not {split}")


def stretches(split: Sequence[float] | None) -> list[tuple[float, float]]:
    return list(zip(split[::2], split[1::2], strict=True)) if split else [(0, 1)]


def within(split: Sequence[float], places: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(split, places, "right") % 2 == 1)


def in_split(
    split: Sequence[float], seed: int, groups: NDArray[Any], classes: NDArray[Any], owners: NDArray[Any]
) -> NDArray[np.intp]:
    """The examples in `split` of a shuffled set. It must never change: it decides who is held out.

    Each of `groups` is divided by itself. Example `owners[i]` has `classes[i]`, and a split from 0 has every class.
    """
    order = np.lexsort((uniform(seed, 0, len(groups)), groups))
    _, firsts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    ranks = np.arange(len(groups)) - np.repeat(firsts, sizes)
    places = np.empty(len(groups))
    # The offset rounds each group's share up or down, so that many small groups still give the whole share.
    places[order] = (ranks + np.repeat(uniform(seed + 1, 0, len(sizes)), sizes)) / np.repeat(sizes, sizes)
    earliest = np.argsort(places[owners], kind="stable")
    places[owners[earliest[np.unique(classes[earliest], return_index=True)[1]]]] = 0
    return np.flatnonzero(within(split, places))


def uniform(seed: int, start: int, count: int) -> NDArray[np.float64]:
    """A number in [0, 1) for each index, by SplitMix64. It must never change: it decides who is held out."""
    origin = split_mix(np.array([seed % 2**64], np.uint64))
    steps = np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray((split_mix(origin + steps) >> np.uint64(11)) / 2**53, np.float64)


def split_mix(bits: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finalizer. Splits and the checkpoints of crossed columns depend on it, so it never changes."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))

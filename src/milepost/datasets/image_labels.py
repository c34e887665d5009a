"""A table that gives each image its class: a column of labels, or a column of 0 and 1 for each class."""

import collections
import contextlib
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from milepost.datasets.decoding import check_size
from milepost.datasets.splits import by_split, children, split_named, unnumbered
from milepost.datasets.tables import NoHeaderError, Table, TableOptions, open_table, plain_text
from milepost.datasets.tables.names import look_alikes
from milepost.errors import ConfigError, did_you_mean, some
from milepost.notices import warn

MOST_BYTES = 2**28
SUFFIXES = (".csv", ".tsv", ".xlsx")

_IMAGE_COLUMNS = ("filename", "image", "image_id", "image_name", "id", "file", "path", "name")
_LABEL_COLUMNS = ("label", "labels", "class", "category", "target", "class_name")
_SPLIT_COLUMNS = ("split", "subset")


def _tables_in(folder: Path) -> list[Path]:
    """A competition's sample submission has the shape of labels, and no truth in it."""
    return [
        file for file in children(folder) if file.suffix.lower() in SUFFIXES and "submission" not in file.name.lower()
    ]


def tables_for(folder: Path) -> list[Path]:
    """Those in a folder, or else those beside it that are named for it, as `train.csv` is for `train`."""
    beside = _tables_in(folder.parent) if os.access(folder.parent, os.R_OK) else []
    split = split_named(unnumbered(folder.name))
    own = [file for file in beside if file.stem == folder.name or (split and split_named(file.stem) == split)]
    common = [file for file in beside if file.stem.lower() == "labels"]
    # Beside a training folder it is that one's, though test images often have the same names.
    if common and split in ("val", "test"):
        rivals = (split_named(unnumbered(other.name)) for other in children(folder.parent) if other.is_dir())
        common = [] if "train" in rivals else common
    return _tables_in(folder) or own or common


def table_for(folder: Path) -> Path | None:
    if len(found := tables_for(folder)) > 1:
        raise ConfigError(f"{some(found)} could each hold the labels of {folder}. Choose one with the option `labels`.")
    return found[0] if found else None


def folder_for(table: Path) -> Path:
    """Where the images of a table are."""
    folders = [folder for folder in children(table.parent) if folder.is_dir()]
    split = split_named(table.stem)
    own = (folder for folder in folders if folder.name == table.stem or (split and split_named(folder.name) == split))
    return next(own, table.parent)


@dataclass(frozen=True)
class Listed:
    """The rows of a table that name an image."""

    table: Table
    key: str
    """The column that names them."""
    cells: dict[str, list[str]]
    files: list[Path]


def _opened(source: Path, encoding: str | None) -> Table:
    check_size(source, MOST_BYTES)
    try:
        return open_table(source, TableOptions(encoding=encoding), expect=[*_IMAGE_COLUMNS, *_LABEL_COLUMNS])
    except NoHeaderError as error:
        raise ConfigError(f"{source} has no header. Add a first line of names, such as filename,label.") from error


def _split_column(table: Table) -> str | None:
    return next(filter(None, map(table.find, _SPLIT_COLUMNS)), None)


def splits_in(source: Path, encoding: str | None) -> list[str]:
    """Those that a table's column `split` names."""
    if (column := _split_column(table := _opened(source, encoding))) is None:
        return []
    if len(values := dict.fromkeys(table.as_written([column])[column])) < 2:
        return []
    found = by_split(map(Path, dict.fromkeys(filter(None, map(split_named, values)))))
    if odd := [repr(value) for value in values if split_named(value) not in found]:
        outcome = "Those rows are left out" if found else "With no `train` among them, all rows are one set"
        warn(f"{column} in {source.name} has {some(odd)}. {outcome}.")
    return list(found)


def listed(root: Path, files: Sequence[Path], source: Path, encoding: str | None) -> Listed:
    table = _opened(source, encoding)
    cells, known = table.as_written(table.columns), _by_name(root, files)
    hits = {name: sum(bool(_find(known, text)) for text in values) for name, values in cells.items()}
    # Labels and row numbers may be the names of images too.
    usual = [name for name in map(table.find, _IMAGE_COLUMNS) if name and hits[name]]
    key = max(usual or table.columns, key=lambda name: (hits[name], len(set(cells[name]))))
    if not hits[key]:
        raise ConfigError(f"no column of {source} names the images in {root}, such as {files[0].name}")
    if lost := [text or "an empty name" for text in cells[key] if len(_find(known, text)) != 1]:
        raise ConfigError(f"{source} names {len(lost):,} images that {root} lacks, or has twice: {some(lost)}")
    return Listed(table, key, cells, [_find(known, text)[0] for text in cells[key]])


def labelled(
    root: Path, files: Sequence[Path], source: Path, column: str | None, encoding: str | None, subset: str | None
) -> tuple[list[Path], list[str]]:
    """Those of `files` that have a label, in the order of `files`, and their labels."""
    rows = listed(root, files, source, encoding)
    found: dict[Path, str] = {}
    splits = _split_column(rows.table)
    unused = {rows.key} if column else {rows.key, splits}
    cells = {name: values for name, values in rows.cells.items() if name not in unused}
    for file, label in zip(rows.files, _labels(rows.table, cells, rows.cells[rows.key], column), strict=True):
        if label and found.setdefault(file, label) != label:
            raise ConfigError(f"{source} gives {file.name} both {found[file]} and {label}, and an image has one class")
    for problem in look_alikes(dict.fromkeys(found.values())):
        warn(f"in {source.name}, {problem}")
    if not found:
        raise ConfigError(f"{source} gives no image a label")
    if others := [file.name for file in files if file not in found]:
        warn(f"{len(others):,} images in {root} have no label in {source.name}, and are left out: {some(others, 3)}")
    kept = [file for file in files if file in found]
    if subset:
        if splits is None:
            raise ConfigError(f"the option subset needs a column `split`, and {source} has none")
        own = {file for file, text in zip(rows.files, rows.cells[splits], strict=True) if split_named(text) == subset}
        if not (kept := [file for file in kept if file in own]):
            raise ConfigError(f"{source} has no labelled image in the split {subset}")
    return kept, [found[file] for file in kept]


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").lower()


def _by_name(root: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    known = collections.defaultdict[str, list[Path]](list)
    for file in files:
        names = {file.relative_to(root).as_posix(), file.name}
        for key in {_key(each) for name in names for each in (name, os.path.splitext(name)[0])}:
            known[key].append(file)
    return dict(known)


def _find(known: dict[str, list[Path]], written: str) -> list[Path]:
    """With or without its extension, whatever folders stand before it, and as a spreadsheet writes a number."""
    parts = _key(written).split("/")
    names = [*("/".join(parts[skip:]) for skip in range(len(parts))), written.removesuffix(".0")]
    return next(filter(None, map(known.get, names)), [])


def _labels(table: Table, cells: dict[str, list[str]], names: Sequence[str], column: str | None) -> list[str]:
    if column is not None and table.find(column) not in cells:
        raise ConfigError(f"{table.name} has no column of labels named {column!r}. {did_you_mean(column, cells)}")
    if not cells:
        raise ConfigError(f"{table.name} names images, and has no labels for them")
    wanted = [column] if column else list(cells) if len(cells) == 1 else _LABEL_COLUMNS
    if chosen := next((name for name in map(table.find, wanted) if name in cells), None):
        markers = table.options.label_markers(cells[chosen])
        return ["" if text in markers else plain_text(text) for text in cells[chosen]]
    return _one_hot(table, cells, names)


def _one_hot(table: Table, cells: dict[str, list[str]], names: Sequence[str]) -> list[str]:
    flags = {name: list(map(_flag, values)) for name, values in cells.items()}
    flags = {name: values for name, values in flags.items() if 2 * values.count(None) < len(values)}
    if len(flags) < 2:
        raise ConfigError(
            f"any of {some(cells, 12)} in {table.name} could be the label. Name it as the option `label`."
        )
    if others := [name for name in cells if name not in flags]:
        warn(f"in {table.name}, the columns of 0 and 1 are the classes, and {some(others)} is not used")
    labels = []
    for row, name in enumerate(names):
        if odd := next((label for label, values in flags.items() if values[row] is None), None):
            raise ConfigError(f"{table.name} gives {name} {cells[odd][row]!r:.40} for {odd}, which must be 0 or 1")
        if len(own := [label for label, values in flags.items() if values[row]]) > 1:
            raise ConfigError(f"{table.name} gives {name} the classes {some(own)}, and an image has one class")
        labels.append("".join(own))
    return labels


def _flag(text: str) -> bool | None:
    with contextlib.suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(text))
    return None

"""Which kind of set a path holds, where no task says what to read it as."""

import collections
import contextlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from milepost.datasets import idx
from milepost.datasets.decoding import encoding_of, is_json, looks_like, unpacked
from milepost.datasets.detection import box_tables, format_of
from milepost.datasets.detection.opening import READERS
from milepost.datasets.pictures import files_under, is_image
from milepost.datasets.splits import ARRAYS, JSON_LINES, TABLES, TEXTS, children, file_splits, split_named
from milepost.datasets.tables import NoHeaderError, TableOptions, open_table
from milepost.errors import ConfigError, some
from milepost.notices import muted
from milepost.settings import hints

Kind = Literal["table", "detection", "images", "text", "arrays"]
SUFFIXES: dict[Kind, tuple[str, ...]] = {"table": TABLES, "text": TEXTS, "arrays": ARRAYS}

_READ = "Milepost reads tables, images with classes or boxes, text, JSON Lines, and NumPy's arrays."
_MOST_FILES, _MOST_PLOTS = 10_000, 10
_HEAD_BYTES, _JSON_BYTES = 4096, 2**24
_OLDER_TABLES = (".data", ".test", ".tab", ".psv")
_BY_NAME = {
    "a config": (".yaml", ".yml", ".toml", ".ini", ".cfg", ".config", ".pbtxt"),
    "source code": (".py", ".ipynb", ".sh", ".r", ".js", ".c", ".cpp"),
    "a model's weights, or a pickle": (".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".pkl", ".pickle"),
    "a table in Weka's ARFF, which must be saved as CSV": (".arff",),
    "sound or video": (".wav", ".mp3", ".flac", ".ogg", ".mp4", ".avi", ".mov", ".mkv"),
}


def kind_of(path: str, options: Mapping[str, Any]) -> Kind:
    """Raises for what is no set, and says what it looks like."""
    if (named := options.get("format")) in ("table", "text"):
        return "table" if named == "table" else "text"
    boxes = options.keys() & {"images", "label_map", "subset"} or named in READERS
    if boxes or format_of(path, options.get("encoding")):
        return "detection"
    if path.startswith("sklearn:") or options.keys() & {"labels", "label"}:
        return "images"
    place = Path(os.path.expanduser(path))
    if place.is_dir():
        splits = (folder for folder in children(place) if folder.is_dir() and split_named(folder.name))
        has_boxes = any(box_tables.files_in(folder, options.get("encoding")) for folder in splits)
        return "detection" if has_boxes and any(map(_is_image, files_under(place))) else _of_folder(place)
    if not place.is_file() or options.keys() & (hints(TableOptions).keys() - {"encoding", "split"}):
        return "table"  # Its reader takes a glob, and says what is wrong with any other path.
    return "text" if "field" in options else _of_file(place, options.get("encoding"))


def _of_folder(folder: Path) -> Kind:
    files = list(itertools.islice(files_under(folder), _MOST_FILES))
    arrays = (file for file in children(folder) if "-images" in file.name and file.is_file())
    pictures = sum(map(_is_image, files))
    for kind, suffixes in SUFFIXES.items() if pictures < _MOST_PLOTS else ():
        with muted(True):
            found = file_splits(str(folder), {}, suffixes)
        if found and not (pictures and any(map(Path.is_dir, children(folder)))):
            return kind
    if pictures or any(map(idx.is_idx, arrays)):
        return "images"
    if not files:
        raise ConfigError(f"{folder} holds no files")
    if (folder / "run.json").is_file():
        raise ConfigError(f"{folder} looks like a run. `milepost status` shows it.")
    counts = collections.Counter(file.suffix.lower() or "unmarked" for file in files).most_common()
    held, usual = some(f"{count:,} {suffix}" for suffix, count in counts), counts[0][0]
    hint = f"Name one, or several tables as '{folder / '*'}{usual}'." if usual in TABLES else _READ
    raise ConfigError(f"{folder} is a folder of {held} files, with no images and no train split. {hint}")


def _is_image(file: Path) -> bool:
    try:
        return is_image(file.name)
    except ConfigError:  # Tables need no Pillow.
        return False


def _of_file(file: Path, encoding: str | None) -> Kind:
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    if suffix in (*TABLES, *_OLDER_TABLES, *ARRAYS):
        return "arrays" if suffix in ARRAYS else "table"
    with unpacked(file, str(file)) as opened:
        start = opened.read(_JSON_BYTES)
    head = start[:_HEAD_BYTES]
    if _is_image(file) or idx.is_idx(file):
        return "images"
    seen = next((what for what, names in _BY_NAME.items() if suffix in names), None)
    text = start.decode(encoding_of(head, None), "replace").lstrip("\ufeff")
    if suffix in JSON_LINES or (suffix != ".json" and not seen and is_json(text)):
        return "text"
    if not seen and suffix != ".md" and _is_table(file, encoding):
        return "table"
    if not (seen := seen or looks_like(head)) and b"\0" in head and encoding_of(head, encoding) == "utf-8":
        seen = "binary data"
    if seen:
        boxes = " in no layout of boxes that Milepost knows" * (seen in ("JSON", "XML"))
        raise ConfigError(f"{file} looks like {seen}{boxes}. {'Unpack it.' if 'archive' in seen else _READ}")
    return "text"


def _is_table(file: Path, encoding: str | None) -> bool:
    """Its first rows have the same fields. Lines of prose seldom have, unless they are one field each."""
    with muted(True), contextlib.suppress(ConfigError):
        try:
            table = open_table(file, TableOptions(encoding=encoding))
        except NoHeaderError as error:
            names = list(map(str, range(error.width)))
            table = open_table(file, TableOptions(encoding=encoding, columns=names))
        first = next(table.read(texts=table.columns[:1])).texts[table.columns[0]].values
        return len(table.columns) > 1 or all(text.strip("-").replace(".", "").isdecimal() for text in first)
    return False

"""Labelled images as bytes, channels first: class folders, a table of labels, IDX files, or scikit-learn's digits."""

import collections
import contextlib
import dataclasses
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

from milepost.datasets import idx, image_labels
from milepost.datasets.decoding import check_encoding
from milepost.datasets.detection.stored import BYTES_TO_DECODE, Stored
from milepost.datasets.pictures import (
    MOST_BYTES_TO_HASH,
    files_under,
    in_mode,
    is_deep,
    is_image,
    opened,
    range_of,
    spread,
)
from milepost.datasets.splits import (
    LEAST_TO_HOLD_OUT,
    by_split,
    check_split,
    children,
    in_split,
    is_bare,
    say_unused,
    split_named,
    unnumbered,
)
from milepost.errors import ConfigError, require, some
from milepost.notices import muted, warn
from milepost.runtime.resources import spare_memory
from milepost.settings import Count, Location, Settings, Whole
from milepost.spec.sets import EDITION, Options, Sets, Splits

DIGITS = "sklearn:digits"
_SHOWN_ERRORS = 20
_SAMPLED_FILES = 256


class NoLabelsError(ConfigError):
    """There are images, and nothing gives them classes."""


@dataclass(frozen=True)
class ImageSet:
    pixels: torch.Tensor | None
    files: Sequence[Path]
    labels: Sequence[Any]
    """One per image, as the source has them: folder names or numbers. Empty if they were not asked for."""
    table: Path | None = None
    """Where the labels are from, if not from the folders' names."""


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Settings):
    labels: Location | None = None
    """An IDX file or a table. By default it is looked for beside the images."""
    label: str | None = None
    """The table's column of labels."""
    encoding: str | None = None
    subset: Literal["train", "val", "test"] | None = None
    """Where each class's folder has the splits inside it, or the table has a column `split`."""
    split: Sequence[float] | None = None
    split_seed: Whole = 0
    edition: Count = EDITION

    def check(self) -> None:
        check_encoding(self.encoding)
        check_split(self.split)


def open_images(path: str, *, labelled: bool, **options: Any) -> ImageSet:
    given = ImageOptions.from_mapping(options)
    if given.split is None:
        return _whole(path, labelled, given)
    found = _whole(path, True, given)
    classes = np.unique(found.labels, return_inverse=True)[1]
    if not (kept := in_split(given.split, given.split_seed, classes, classes, np.arange(len(classes))).tolist()):
        raise ConfigError(f"{path} has no images in the split {list(given.split)}, of {len(classes)} in all")
    files = [found.files[index] for index in kept] if found.files else []
    pixels = None if found.pixels is None else found.pixels[kept]
    return ImageSet(pixels, files, [found.labels[at] for at in kept], found.table)


def _whole(path: str, labelled: bool, options: ImageOptions) -> ImageSet:
    if path.startswith("sklearn:"):
        return _digits(path)
    place = Path(path)
    if place.is_dir():
        return _folder(place, labelled, options)
    if not place.exists():
        raise ConfigError(f"{place} does not exist")
    if place.suffix.lower() in image_labels.SUFFIXES and not labelled:
        return ImageSet(None, _listed(place, options.encoding).files, [])
    if place.suffix.lower() in image_labels.SUFFIXES:
        return _folder(image_labels.folder_for(place), labelled, dataclasses.replace(options, labels=place))
    if is_image(place.name) and labelled:
        raise NoLabelsError(f"{place} is one image, and neither a folder of class folders nor a table of labels")
    if is_image(place.name):
        return ImageSet(None, [place], [])
    if not idx.is_idx(place):
        raise ConfigError(f"{place} is neither a folder of class folders nor a table of labels or an IDX file")
    pixels = torch.from_numpy(idx.read_idx(place))
    if pixels.ndim < 3 or (pixels.ndim == 4 and pixels.shape[3] not in (1, 3)) or not pixels.numel():
        raise ConfigError(f"{place} holds no images: its array has the shape {list(pixels.shape)}")
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)
    if not labelled:
        return ImageSet(pixels, [], [])
    numbers = idx.read_idx(source := Path(options.labels) if options.labels else idx.labels_beside(place))
    if numbers.shape != (len(pixels),):
        raise ConfigError(
            f"{place} has {len(pixels)} images, and {source} has labels of the shape {list(numbers.shape)}"
        )
    return ImageSet(pixels, [], numbers.tolist())


def _listed(table: Path, encoding: str | None) -> image_labels.Listed:
    root = image_labels.folder_for(table)
    if not (files := [file for file in files_under(root) if is_image(file.name)]):
        raise ConfigError(f"{root} holds no images for {table.name} to name")
    return image_labels.listed(root, files, table, encoding)


def columns_of(path: str, names: Sequence[str] | None, encoding: str | None = None) -> dict[str, list[str]]:
    """Those of a table of images, or else `filename`, and `id` for that without its extension. By default, the ids."""
    if Path(path).suffix.lower() in image_labels.SUFFIXES:
        rows = _listed(Path(path), encoding)
        wanted = [rows.key] if names is None else names
        return {name: rows.cells[own] for name in wanted if (own := rows.table.find(name))}
    with muted(True):
        files = open_images(path, labelled=False).files if names else []
    columns = {"id": [file.stem for file in files], "filename": [file.name for file in files]}
    return {name: columns[name] for name in names or () if name in columns and files}


def _digits(path: str) -> ImageSet:
    """Every fifth of the 1,797 digits is for testing."""
    if path not in (DIGITS, f"{DIGITS}/train", f"{DIGITS}/test"):
        raise ConfigError(f"{path} is not a dataset. There are {DIGITS}/train and {DIGITS}/test.")
    digits = require("sklearn.datasets", "examples").load_digits()
    held_out = np.arange(len(digits.target)) % 5 == 0
    rows = slice(None) if path == DIGITS else held_out if path.endswith("test") else ~held_out
    pixels = torch.from_numpy(np.rint(digits.images[rows] * 255 / 16).astype(np.uint8))
    return ImageSet(pixels[:, None], [], digits.target[rows].tolist())


def _folder(root: Path, labelled: bool, options: ImageOptions) -> ImageSet:
    files, others = list[Path](), list[Path]()
    for file in files_under(root):
        (files if is_image(file.name, options.edition) else others).append(file)
    table = _table_of(root, files, options) if labelled else None
    if options.subset and not table:
        files = [file for file in files if options.subset in map(split_named, file.relative_to(root).parts[1:2])]
    if not files:
        found = f", only {some((file.name for file in others), 3)}" if others else ""
        raise ConfigError(f"{root} holds no images{found}")
    loose = [file.name for file in files if file.parent == root]
    if table:
        kept, labels = image_labels.labelled(root, files, table, options.label, options.encoding, options.subset)
        return ImageSet(None, kept, labels, table)
    if labelled and loose:
        raise NoLabelsError(
            f"{root} must hold one folder per class, and {some(loose, 3)} lie in no class's folder. "
            "For a table of their labels, set the option `labels`."
        )
    if others := [file for file in others if file.parent != root or not labelled]:
        warn(f"{len(others)} files in {root} are no images and are left out: {some((file.name for file in others), 3)}")
    # macOS stores an accented name decomposed, and others composed.
    names = [unicodedata.normalize("NFC", file.relative_to(root).parts[0]) for file in files] if labelled else []
    return ImageSet(None, files, names)


def _table_of(root: Path, files: Iterable[Path], options: ImageOptions) -> Path | None:
    """Class folders say what they hold, unless an option asks for a table."""
    if options.labels and options.edition > 1:
        return Path(options.labels)
    if not image_labels.tables_for(root):
        return None
    tops = {file.relative_to(root).parts[0].lower() if file.parent != root else "" for file in files}
    return image_labels.table_for(root) if options.label or "" in tops or tops == {"images"} else None


def doubts(root: Path, images: ImageSet, subset: str | None = None) -> Iterator[str]:
    """Signs that the folders which were taken for classes are something else."""
    if images.table or not images.files:
        return
    classes = sorted(set(images.labels))
    if tables := image_labels.tables_for(root):
        yield (
            f"the classes are the folders {some(classes)}, and {some(table.name for table in tables)} is not used. "
            "To take labels from a table, set the option `labels`, and `label` for its column."
        )
    named = {name: split for name in classes if (split := split_named(unnumbered(name)) or _leading_split(name))}
    if len(set(named.values())) > 1:
        yield f"the classes {some(named)} are named like splits. If they are, name them as data.train and data.eval."
    inner = collections.defaultdict[str, set[str]](set)
    for file, label in zip(images.files, images.labels, strict=True):
        inner[label].update(file.relative_to(root).parts[1 + bool(subset) : -1][:1])
    if len(inner) > 1 and len(shared := set.intersection(*inner.values())) > 1:
        yield (
            f"the classes {some(classes)} each hold the folders {some(sorted(shared))}. "
            f"If those are the classes, name a folder such as {root / classes[0]}."
        )


def _leading_split(name: str) -> str | None:
    return split_named(re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", name)[0])


def _are_classes(folders: Sequence[Path]) -> bool:
    """Beside `bus`, a folder `train` or `freight_train` that holds images and has no table is a class."""
    named = {folder: split_named(unnumbered(folder.name)) for folder in folders}
    bare = {split for folder, split in named.items() if is_bare(unnumbered(folder.name))}
    splits = set(named.values())
    if len(folders) < 2 or len(bare) > 1 or (len(splits) > 1 and None not in splits):
        return False
    return all(
        2 * sum(is_image(file.name) for file in children(folder)) > len(children(folder))
        and not image_labels.tables_for(folder)
        for folder, split in named.items()
        if split == "train"
    )


def _by_column(place: Path, options: Options) -> Splits:
    table: Path | None = place if place.suffix.lower() in image_labels.SUFFIXES and place.is_file() else None
    given = ImageOptions.from_mapping(options)
    if place.is_dir():
        table = _table_of(place, (file for file in files_under(place) if is_image(file.name)), given)
    names = image_labels.splits_in(table, given.encoding) if table else []
    return {split: (str(place), {**options, "subset": split}) for split in names}


class ImageSets(Sets):
    noun = "images"

    def splits(self, path: Any, options: Options) -> Splits:
        if path == DIGITS:
            return {"train": (f"{DIGITS}/train", options), "val": (f"{DIGITS}/test", options)}
        if "subset" in options:
            return {}
        inside = children(root := Path(path))
        folders = [folder for folder in inside if folder.is_dir()]
        if found := {} if _are_classes(folders) else by_split(folders):
            say_unused(root, found.values())
        elif len(folders) > 1:
            inner = [by_split(filter(Path.is_dir, children(folder))) for folder in folders]
            if all(inner):
                return {split: (path, {**options, "subset": split}) for own in inner for split in own}
            if all(split_named(folder.name) and any(map(Path.is_dir, children(folder))) for folder in folders):
                raise ConfigError(f"{some(folders)} look like splits, and none is for training. Name each set's own.")
        tables = [file for file in inside if file.suffix.lower() in image_labels.SUFFIXES and len(folders) < 2]
        arrays = [file for file in inside if "-images" in file.name and file.is_file()]
        found = found or by_split(arrays, lambda file: file.name.partition("-images")[0])
        found = found or ({} if "labels" in options else by_split(tables, lambda file: file.stem))
        # An archive of one folder often unpacks into a folder of the same name.
        found |= {key: place / place.name for key, place in found.items() if children(place) == [place / place.name]}
        others = {key: item for key, item in options.items() if key != "labels"}  # Those are the training set's.
        chosen: Splits = {
            split: (str(place), options if split == "train" else others) for split, place in found.items()
        }
        with contextlib.suppress(ConfigError):  # Whoever reads the table reports its faults.
            for split, source in _by_column(found.get("train", root), options).items():
                chosen[split] = source if split == "train" else chosen.get(split, source)
        return chosen

    def is_enough(self, path: Any, options: Options) -> bool:
        labels = open_images(path, labelled=True, **options).labels
        return len(labels) >= max(LEAST_TO_HOLD_OUT, 2 * len(set(labels)))

    def identities(self, path: Any, options: Options) -> list[int]:
        images = open_images(path, labelled=True, **options)
        if images.pixels is not None:
            return [xxhash.xxh3_64_intdigest(pixels.tobytes()) for pixels in images.pixels.numpy()]
        return [Stored(str(file)).identity() for file in images.files]


def damage_in(files: Iterable[Path]) -> list[str]:
    """Every file's header and ending are checked, and the first files are decoded too."""
    errors, left = [], BYTES_TO_DECODE
    for file in files:
        try:
            left -= Stored(str(file)).inspect(left)[2]
        except ConfigError as error:
            errors.append(str(error))
    return errors


def pixel_range(images: ImageSet) -> list[float] | None:
    return range_of(filter(None, (Stored(str(file)).deep() for file in spread(images.files))))


def natural_shape(images: ImageSet, edition: int = EDITION) -> tuple[int, int]:
    """The channels and the longest side of the images, judged from a sample."""
    if images.pixels is not None:
        return images.pixels.shape[1], max(images.pixels.shape[2:])
    channels = side = 1
    for file in images.files[:: -(-len(images.files) // 100)]:
        with opened(file) as image:
            is_grey = image.mode in ("1", "L", "LA", "I", "I;16") or (edition > 1 and is_deep(image))
            channels = max(channels, 1 if is_grey else 3)
            side = max(side, *image.size)
    return channels, side


def read_image(path: Path, channels: int, size: int, pixel_range: Sequence[float] | None = None) -> torch.Tensor:
    """Upright by its EXIF tag, on white where it is transparent, and stretched to a square."""
    from PIL import Image, ImageOps

    with opened(path) as stored:
        try:
            stored.draft(None, (size * 2, size * 2))  # A JPEG can be decoded at a fraction of its size.
            image = ImageOps.exif_transpose(stored)
        except (OSError, SyntaxError) as error:
            raise ConfigError(f"{path} is damaged: {error}") from error
    image = in_mode(image, "L" if channels == 1 else "RGB", pixel_range).resize((size, size), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image).reshape(size, size, channels)).permute(2, 0, 1)


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        facts = file.stat()
    except OSError:  # Reading it names the cause.
        return None
    return facts.st_ino, facts.st_size, facts.st_ctime_ns


class ImageFiles:
    """A dataset of `(pixels, class index)`, or of `(pixels,)` without targets. One that fits is decoded once."""

    def __init__(
        self,
        files: Sequence[Path],
        targets: torch.Tensor | None,
        channels: int,
        size: int,
        pixel_range: Sequence[float] | None = None,
    ) -> None:
        self.names = [str(file) for file in files]
        self._targets, self._channels, self._size = targets, channels, size
        self._pixel_range, self._decoded = pixel_range, dict[int, tuple[object, torch.Tensor]]()
        self._fits = len(files) * channels * size**2 <= spare_memory()
        if errors := damage_in(files):
            more = [f"and {len(errors) - _SHOWN_ERRORS:,} more, which `milepost data --json` lists"]
            raise ConfigError("\n  ".join(errors[:_SHOWN_ERRORS] + more * (len(errors) > _SHOWN_ERRORS)))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        stamp, kept = _stamp(file := Path(self.names[index])), self._decoded.get(index)
        if kept and kept[0] == stamp:
            pixels = kept[1]
        else:
            pixels = read_image(file, self._channels, self._size, self._pixel_range)
            if self._fits and get_worker_info() is None:  # Each worker would come to hold them all.
                self._decoded[index] = stamp, pixels
        return (pixels.clone(),) if self._targets is None else (pixels.clone(), self._targets[index])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoded": {}}

    def fingerprint(self) -> str:
        """Of the files' contents. Of a large set, only their sizes and an even sample of them count."""
        if self._is_small():
            return self._digest(self._contents(self.names))
        sizes = repr([os.path.getsize(name) for name in self.names]).encode()
        return self._digest([sizes, *self._contents(self.names[:: -(-len(self.names) // _SAMPLED_FILES)], 2**16)])

    def digests(self) -> tuple[str, str]:
        """For an evaluation: what format 1 knows the set by, and a digest of every byte."""
        whole = self._digest(self._contents(self.names))
        stamps = (repr((stat.st_size, int(stat.st_mtime))).encode() for stat in map(os.stat, self.names))
        return whole if self._is_small() else self._digest(stamps), whole

    def _is_small(self) -> bool:
        return sum(map(os.path.getsize, self.names)) <= MOST_BYTES_TO_HASH

    @staticmethod
    def _contents(names: Iterable[str], most: int = -1) -> Iterator[bytes]:
        for name in names:
            with open(name, "rb") as file:
                yield file.read(most)

    def _digest(self, parts: Iterable[bytes]) -> str:
        digest = xxhash.xxh3_128(repr(None if self._targets is None else self._targets.tolist()).encode())
        for part in parts:
            digest.update(part)
        return digest.hexdigest()

"""What `predict` does with a detector's boxes."""

import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from milepost.notices import say
from milepost.storage.files import LocalFiles

DEFAULT_THRESHOLD = 0.5
COLUMNS = ("input", "class", "category_id", "score", "x1", "y1", "x2", "y2")
_MARK = b"Drawn by Milepost"
Row = dict[str, Any]


def above(rows: Iterable[Row], threshold: float) -> Iterator[Row]:
    from milepost.tasks.detection.outputs import confident

    images = found = kept = 0
    for row in rows:
        shown = confident(row, threshold)
        images, found, kept = images + 1, found + len(row["scores"]), kept + len(shown["scores"])
        yield shown
    say(f"images: {images:,}  boxes: {kept:,}  left out for a score under --threshold {threshold:g}: {found - kept:,}")


def drawn(rows: Iterable[Row], annotations: Any, folder: Path) -> Iterator[Row]:
    """Pass the rows on, once each one's image is in `folder` with its boxes."""
    from milepost.datasets.detection.drawing import draw

    taken: set[str] = set()
    for index, row in enumerate(rows):
        # Never the input's own name, since the folder may be the one that holds the inputs.
        stem = re.sub(r"[^\w.-]+", "_", str(PurePosixPath(str(row["input"])))).rsplit(".", 1)[0].lstrip("._")[-60:]
        while stem.lower() in taken:
            stem = f"{stem}_{index}"
        taken.add(stem.lower())
        picture = draw(annotations.image(index), row["boxes"], row["classes"], row["scores"])
        save_drawing(picture, folder, f"{stem}_boxes")
        yield row
    say(f"drew the boxes in {folder}")


def save_drawing(picture: Any, folder: Path, stem: str) -> Path:
    """It replaces only an earlier drawing, which its comment gives away. Beside any other file it takes a number."""
    paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.jpg" for number in itertools.count(1))
    path = next(path for path in paths if not os.path.lexists(path) or _is_drawing(path))
    # Without subsampling, or thin lines lose their colour.
    picture.save(data := io.BytesIO(), "JPEG", quality=92, subsampling=0, comment=_MARK)
    LocalFiles(str(folder)).replace(path.name, data.getvalue(), durable=False)
    return path


def _is_drawing(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(64)


def by_box(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        columns = (row[key] for key in ("classes", "category_ids", "scores", "boxes"))
        for name, category, score, box in zip(*columns, strict=True):
            corners = [None if side is None else round(side, 2) for side in box]
            yield dict(zip(COLUMNS, [row["input"], name, category, round(score, 4), *corners], strict=True))

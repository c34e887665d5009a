"""What `predict` does with a detector's boxes."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from milepost.errors import ConfigError, did_you_mean
from milepost.notices import say

DEFAULT_THRESHOLD = 0.5
COLUMNS = ("input", "class", "category_id", "score", "x1", "y1", "x2", "y2")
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

    folder.mkdir(parents=True, exist_ok=True)
    taken: set[str] = set()
    for index, row in enumerate(rows):
        # Never the input's own name, since the folder may be the one that holds the inputs.
        stem = re.sub(r"[^\w.-]+", "_", str(PurePosixPath(str(row["input"])))).rsplit(".", 1)[0].lstrip("._")[-60:]
        while stem.lower() in taken:
            stem = f"{stem}_{index}"
        taken.add(stem.lower())
        picture = draw(annotations.image(index), row["boxes"], row["classes"], row["scores"])
        picture.save(folder / f"{stem}_boxes.jpg", quality=92, subsampling=0)  # Or thin lines lose their colour.
        yield row
    say(f"drew the boxes in {folder}")


def by_box(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        columns = (row[key] for key in ("classes", "category_ids", "scores", "boxes"))
        for name, category, score, box in zip(*columns, strict=True):
            corners = [None if side is None else round(side, 2) for side in box]
            yield dict(zip(COLUMNS, [row["input"], name, category, round(score, 4), *corners], strict=True))


def only(row: Row, keys: Iterable[str]) -> Row:
    for key in keys:
        if key not in row:
            raise ConfigError(f"there is no prediction {key!r}. {did_you_mean(key, row)}")
    return {key: row[key] for key in ("input", *keys)}

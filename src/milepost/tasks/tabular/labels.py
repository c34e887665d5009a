"""A table's labels and example weights, as arrays."""

import json
import string
from collections.abc import Container, Mapping, Sequence

import numpy as np

from milepost.datasets.tables import Chunk, plain_text
from milepost.errors import ConfigError, some
from milepost.tasks.tabular.columns import Array, looked_up

_MISSING, _UNKNOWN = -1, -2


def class_ids(
    chunk: Chunk, key: str, classes: Sequence[str], label_map: Mapping[str, str], markers: Container[str]
) -> Array:
    """-1 where there is no label: an empty cell, or one of `markers` that is not a class."""
    spelt = {plain_text(name): index for index, name in enumerate(classes)}
    if list(spelt) == ["0", "1"]:
        spelt |= {"false": 0, "true": 1}

    def index_of(text: str) -> int:
        text = label_map.get(plain_text(text), text)
        return spelt.get(plain_text(text), _MISSING if text in markers else _UNKNOWN) if text else _MISSING

    ids = looked_up(chunk, key, index_of, missing=_MISSING)
    if ids.shape[1] != 1:
        raise ConfigError(
            f"a row has {ids.shape[1]} labels, and a classifier takes one. Give classes, not one-hot rows."
        )
    if (ids == _UNKNOWN).any():
        texts = chunk.texts[key]
        found = sorted(texts.values[code] for code in np.unique(texts.codes) if code >= 0)
        unknown = [text for text in found if index_of(text) == _UNKNOWN]
        raise ConfigError(
            f"the labels are {some(map(repr, found), 12)}, and the model's classes are {some(map(repr, classes), 12)} "
            f"({chunk.place(int((ids == _UNKNOWN).argmax()))}). {_way_out(unknown, classes)}"
        )
    return ids[:, 0]


def _way_out(unknown: Sequence[str], classes: Sequence[str]) -> str:
    def bare(text: str) -> str:
        return text.strip(f".,;:'\"{string.whitespace}").casefold()

    near = {bare(name): name for name in classes}
    if all(bare(text) in near for text in unknown):
        mapping = json.dumps({text: near[bare(text)] for text in unknown[:12]}, ensure_ascii=False)
        return f"If these are the same, give the set the option label_map: {mapping}"
    if list(classes) == [str(index) for index in range(len(classes))]:
        return "Name the classes with label_vocabulary, or raise n_classes."
    if all(text.isdecimal() for text in unknown) and not any(name.isdecimal() for name in classes):
        return "Labels must be the classes' names, and not their positions."
    return "The set's option label_map renames a label, or with null leaves its rows out."


def checked_map(label_map: object) -> dict[str, str]:
    if not isinstance(label_map, Mapping | None):
        raise ConfigError(f"label_map must map each label of the file to a class, and is {label_map!r:.80}")
    return {plain_text(old): "" if new is None else str(new) for old, new in (label_map or {}).items()}


def example_weights(chunk: Chunk, key: str) -> Array:
    weights = chunk.numbers[key]
    if weights.shape[1] != 1 or not (weights >= 0).all():
        place = chunk.place(int((~(weights >= 0)).any(1).argmax()))
        raise ConfigError(f"the weight {key} must be one number in each row, and not negative ({place})")
    return weights[:, 0].astype(np.float32)

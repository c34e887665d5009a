"""Running text, and the windows of tokens that a language model reads."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from milepost.datasets.splits import TEXTS, check_split, file_splits, stretches
from milepost.datasets.text_files import file_text, holds_json, json_values, plain_lines
from milepost.errors import ConfigError, some
from milepost.notices import warn
from milepost.spec.sets import EDITION, Options, Sets, Splits

PADDING = -1
"""Fills the last window. As a target it counts for nothing."""

_LEAST_TO_HOLD_OUT = 2000
_LEAST_LINE = 60
"""Shorter lines, such as headings and the names of speakers, recur in any text."""


def read_text(
    path: str,
    encoding: str | None = None,
    split: Sequence[float] | None = None,
    field: str | None = None,
    edition: int = EDITION,
) -> str:
    """A file's text with `\\n` for every line end. `split` keeps the characters in those stretches of its length."""
    check_split(split)
    text = file_text(path, encoding)
    if field or holds_json(path, text):
        if edition > 1:
            text = _records(path, text, field or "text")
        else:
            warn(f"{path} is JSON, and this run began on its raw text, with the braces and keys. Start a new run.")
    text = "".join(text[round(start * len(text)) : round(stop * len(text))] for start, stop in stretches(split))
    if not text or text.isspace():
        raise ConfigError(f"{path} holds no text{'' if split is None else f' in the split {list(split)}'}")
    return text


def _records(path: str, text: str, field: str) -> str:
    """The texts of JSON Lines, each ending in a line break."""
    found = []
    for number, record in json_values(path, text):
        if not isinstance(own := record.get(field) if isinstance(record, dict) else record, str):
            keys = (
                f" Its keys are {some(record, 12)}, and the option `field` chooses one."
                if isinstance(record, dict)
                else ""
            )
            raise ConfigError(f"{path}, line {number}, is JSON with no text under {field!r}.{keys}")
        if re.search("[\ud800-\udfff]", own):
            raise ConfigError(f"{path}, line {number}, has half of a character in its JSON")
        found.append(own.removesuffix("\n") + "\n")
    return unicodedata.normalize("NFC", plain_lines("".join(found)))


class TextSets(Sets):
    noun = "lines"

    def splits(self, path: Any, options: Options) -> Splits:
        return file_splits(path, options, TEXTS)

    def is_enough(self, path: Any, options: Options) -> bool:
        return len(read_text(path, **options)) >= _LEAST_TO_HOLD_OUT

    def identities(self, path: Any, options: Options) -> list[int]:
        return [hash(line) for line in read_text(path, **options).split("\n") if len(line) >= _LEAST_LINE]


def windows(tokens: np.ndarray[Any, Any], start: int, context: int) -> TensorDataset:
    """Inputs and targets of the shape (windows, context), in which each token is a target exactly once.

    `start` stands before the first token. The two tensors are views of one array, a token apart.
    """
    count = -(-len(tokens) // context)
    narrow = max(int(tokens.max()), start) <= np.iinfo(np.int16).max
    stream = np.full(count * context + 1, PADDING, np.int16 if narrow else np.int32)
    stream[0], stream[1 : len(tokens) + 1] = start, tokens
    whole = torch.from_numpy(stream)
    return TensorDataset(whole[:-1].view(count, context), whole[1:].view(count, context))


class Prompts:
    """The lines of a text that are not blank."""

    def __init__(self, text: str) -> None:
        self.names = [line for line in text.split("\n") if line.strip()]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"prompt": self.names[index], "seed": index}

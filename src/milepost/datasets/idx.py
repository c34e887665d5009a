"""IDX, the format of MNIST and its kin, plain or gzipped."""

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from milepost.datasets.decoding import unpacked
from milepost.errors import ConfigError
from milepost.notices import size_text

MOST_BYTES = 2**32


def is_idx(path: Path) -> bool:
    with unpacked(path, str(path)) as file:
        return file.read(3) == b"\0\0\x08"


def read_idx(path: Path) -> np.ndarray[Any, Any]:
    if not path.is_file():
        raise ConfigError(f"{path} does not exist")
    try:
        with unpacked(path, str(path)) as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 1 <= magic[3] <= 4:
                raise ConfigError(f"{path} is not an IDX file of bytes")
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            if (size := math.prod(shape)) > MOST_BYTES:
                raise ConfigError(f"{path} claims {size_text(size)}, and an IDX file may hold {size_text(MOST_BYTES)}")
            data = bytearray()
            while len(data) <= size and (chunk := file.read(2**24)):
                data += chunk
    except struct.error as error:
        raise ConfigError(f"{path} is cut short or damaged: {error}") from error
    if len(data) != size:
        raise ConfigError(
            f"{path} is damaged: its header says {size} bytes, and it has {'more' if len(data) > size else len(data)}"
        )
    return np.frombuffer(data, np.uint8).reshape(shape)


def labels_beside(images: Path) -> Path:
    """`train-labels-idx1-ubyte` for `train-images-idx3-ubyte`, with a dot or a dash, gzipped or not."""
    stem = re.sub(r"idx[34]", "idx1", images.name.replace("images", "labels")).removesuffix(".gz")
    for name in (stem, f"{stem}.gz"):
        if (candidate := images.with_name(name)) != images and candidate.is_file():
            return candidate
    raise ConfigError(f"no labels lie beside {images}. Name them: {{path: {images.name}, labels: FILE}}.")

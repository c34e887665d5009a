"""NumPy's files, for tasks that have no reader of their own."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from milepost.errors import ConfigError


def read_arrays(path: str) -> tuple[Any, ...]:
    """The one array of a `.npy` file, or those of a `.npz` file in the order in which they were saved."""
    if not Path(path).is_file():
        raise ConfigError(f"{path} {'is not a file' if Path(path).exists() else 'does not exist'}")
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return (loaded,) if isinstance(loaded, np.ndarray) else tuple(loaded.values())
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(
            f"{path} is not a .npy or .npz file of numbers. To read other files, give the task a read_data method."
        ) from error

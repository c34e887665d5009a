"""The bootstrap's resamples, for scores that do not come apart by example."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

DRAWS = 200
_MOST_CELLS = 2**22


def resamples(examples: int, widest: int) -> Iterator[NDArray[Any]]:
    """How often each example is drawn, a block of resamples at a time. They are the same for every checkpoint.

    They are balanced: every example is drawn equally often in all, so that their mean score shows bias and not chance.
    """
    drawn = np.tile(np.arange(examples, dtype=np.int32), DRAWS)
    np.random.RandomState(0).shuffle(drawn)  # Unlike `default_rng`, its numbers are promised for every NumPy to come.
    block = max(_MOST_CELLS // widest, 1)
    for start in range(0, DRAWS, block):
        rows = drawn.reshape(DRAWS, examples)[start : start + block]
        yield np.array([np.bincount(row, minlength=examples) for row in rows], np.int32)

"""What a score is made of, example by example. Intervals and comparisons are worked out from these.

A metric's `per_example(predictions, targets)` gives one for each batch. Every array has a row for each example.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Mean:
    """The score is the weighted mean of `values`, or with `then`, that function of it."""

    values: Any
    weights: Any = None
    truth: Any = None
    """What shows two evaluations to have the same examples, even where they prepare the inputs differently."""
    then: Literal["exp", "sqrt"] | None = None
    bounded: bool = False
    """Whether the values are shares, from 0 to 1."""


@dataclass(frozen=True)
class Choice:
    """The score is the share of the examples that are given their true class."""

    predicted: Any
    truth: Any
    classes: int
    weights: Any = None
    right: Any = None
    """Where more than the first choice counts."""
    macro: bool = False
    """Whether each class counts equally."""


@dataclass(frozen=True)
class Ranking:
    """The score is the area under the ROC curve. With a column per class, the mean of each against the rest."""

    scores: Any
    truth: Any
    weights: Any = None


@dataclass(frozen=True)
class Overlap:
    """Precision, recall or an F score: the hits, over a blend of the number that are true and that are predicted.

    `predicted` and `truth` are class ids, or else have a column of 0 and 1 for each class that counts.
    """

    predicted: Any
    truth: Any
    recall: float
    """The share of the true ones in the blend: 0 for precision, 1 for recall, and a half for F1."""
    weights: Any = None
    average: Literal["micro", "macro", "weighted"] = "micro"


Part = Mean | Choice | Ranking | Overlap


@dataclass(frozen=True, kw_only=True)
class Resampled:
    """For scores that do not come apart by example, as mAP: what a metric's `resampled()` gives after `compute`."""

    draws: Mapping[str, Any]
    """By name, the score on each resample of the examples. The resamples depend on the examples alone."""
    right: Any
    truth: Any
    ids: Sequence[int | str]
    at_most: Mapping[str, str] = field(default_factory=dict)
    """For a score that can never be above another, that one's name."""

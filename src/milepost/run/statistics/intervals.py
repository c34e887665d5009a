"""95% confidence intervals in closed form. A `variance` is the score's own: the sum of each example's squared term."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

Interval = tuple[float, float]
Scale = Literal["linear", "log", "logit"]

_Z = 1.959963984540054
_MOST_LEAN = 2
"""Near a bound, a change of scale would stretch an interval without limit. It stretches it to this many times."""


def student(freedom: float) -> float:
    """The 97.5% point of Student's t, by Fisher's series in 1 / freedom. It is within 1% from 2 degrees on."""
    if freedom < 2:
        return 12.706
    z, square = _Z, _Z**2
    terms = (
        (square + 1) / 4,
        ((5 * square + 16) * square + 3) / 96,
        (((3 * square + 19) * square + 17) * square - 15) / 384,
        ((((79 * square + 776) * square + 1482) * square - 1920) * square - 945) / 92160,
    )
    return z * (1 + sum(term / freedom**power for power, term in enumerate(terms, 1)))


def wilson(share: float, size: float) -> Interval:
    share, pull = min(max(share, 0), 1), _Z**2 / size
    centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((centre - reach) / (1 + pull), 0.0), min((centre + reach) / (1 + pull), 1.0)


def of_share(share: float, variance: float, size: float) -> Interval:
    """Wilson's. Weighted examples count as the number of equal ones that would have the same variance."""
    return wilson(share, share * (1 - share) / variance if variance and 1e-9 < share < 1 - 1e-9 else size)


def of_mean(mean: float, variance: float, fourths: float, count: int, size: float, scale: Scale) -> Interval | None:
    """Student's, with Satterthwaite's degrees of freedom: few, where a few examples make up most of the variance.

    `fourths` is the sum of the terms' fourth powers. `size` is how many equal examples the `count` are worth.
    """
    if count < 2:
        return None
    unevenness = fourths / variance**2 - 1 / count if variance**2 else 0.0
    freedom = min(2 / unevenness, count - 1) if unevenness > 0 else count - 1
    return _around(mean, student(freedom) * math.sqrt(variance * count / (count - 1)), size, scale)


def of_draws(score: float, draws: Sequence[float], size: int) -> Interval | None:
    """For mAP, from its values on bootstrap resamples of `size` images.

    Taking the best precision at any later recall flatters a small set, so the interval reaches further down. That bias
    falls as size ** (-2 / 3), and a resample shows 2 ** (2 / 3) - 1 of it.
    """
    if size < 2:
        return None
    low, high = _around(score, _reach(draws, size), size, "logit")
    bias = max(statistics.fmean(draws) - score, 0) / (2 ** (2 / 3) - 1)
    return _with_tails(max(low - bias, 0.0), high, draws)


def of_draws_difference(difference: float, draws: Sequence[float], size: int) -> Interval:
    """From the differences on the same resamples."""
    reach = _reach(draws, size)
    return _with_tails(max(difference - reach, -1.0), min(difference + reach, 1.0), draws)


def _reach(draws: Sequence[float], size: int) -> float:
    spread = math.dist(draws, [statistics.fmean(draws)] * len(draws)) / math.sqrt(len(draws) - 1)
    return student(min(size, len(draws)) - 1) * spread * math.sqrt(size / (size - 1))


def _with_tails(low: float, high: float, draws: Sequence[float]) -> Interval:
    """At least the middle 95% of the draws. The 11-point mAP moves in jumps, which their spread alone understates."""
    points = statistics.quantiles(draws, n=40)
    return min(low, points[0]), max(high, points[-1])


def _around(score: float, reach: float, size: float, scale: Scale) -> Interval:
    """On a scale where the score has no bound, the interval leans away from the bound, as the score's errors do."""
    if scale == "logit":
        if reach < 1e-9 or not 1e-9 < score < 1 - 1e-9:  # No example disagrees, which does not make the score certain.
            return wilson(score, size)
        odds, factor = score / (1 - score), math.exp(min(reach / (score * (1 - score)), 50))
        least, most = wilson(score, size)
        least, most = min(least, score - _MOST_LEAN * reach), max(most, score + _MOST_LEAN * reach)
        return max(odds / (odds + factor), least), min(odds / (odds + 1 / factor), most)
    if scale == "log" and score > 0:
        factor = math.exp(min(reach / score, 50))
        return score / factor, min(score * factor, score + _MOST_LEAN * reach)
    return score - reach, score + reach


def of_difference(difference: float, variance: float, size: float) -> Interval | None:
    """The paired t interval."""
    if size < 1.5:
        return None
    reach = student(size - 1) * math.sqrt(variance * size / (size - 1))
    return difference - reach, difference + reach


def of_share_difference(difference: float, variance: float, size: float) -> Interval:
    """Agresti and Min's. Half an example in each of the four cells keeps it honest when few examples changed."""
    changed, more = size * (size * variance + difference**2) + 1, size + 2
    centre = difference * size / more
    reach = _Z * math.sqrt(max(changed / more - centre**2, 0) / more)
    return max(min(centre - reach, difference), -1.0), min(max(centre + reach, difference), 1.0)

"""How often the 95% intervals hold the truth. `make test-coverage` runs the whole campaign and prints its figures."""

import numpy as np
import pytest
from scipy import stats

from milepost.evaluate.evidence import Evidence
from milepost.spec.per_example import Choice, Mean, Ranking
from milepost.store.values import Values, paired
from milepost.tasks.detection.scores import DetectionScores, Found, Truth

from simulation import alike, objects, scenes

_SHIFTS = np.array([0.0, 0.08])
"""How much better the second model is."""


def evidence_of(score, part):
    evidence = Evidence()
    evidence.add("score", float(score), part)
    return {"score": score}, evidence


def weights_for(generator, size, weighted):
    return generator.lognormal(0, 0.7, size) if weighted else None


def loss(size, weighted=False):
    """The cross-entropy of a good classifier: nearly all of it comes from a few examples."""

    def draw(generator):
        weights = weights_for(generator, size, weighted)
        losses = np.logaddexp(0, -(4 + 3 * (alike(generator, size) + _SHIFTS[:, None])))
        return [evidence_of(np.average(own, weights=weights), Mean(own, weights)) for own in losses]

    truth = [stats.norm(4 + 3 * shift, 3).expect(lambda margin: np.logaddexp(0, -margin)) for shift in _SHIFTS]
    return draw, {"score": truth}


def accuracy(size, weighted=False):
    def draw(generator):
        weights, labels = weights_for(generator, size, weighted), np.ones(size)
        right = alike(generator, size) + _SHIFTS[:, None] > -1.2
        return [evidence_of(np.average(own, weights=weights), Choice(own * 1.0, labels, 2, weights)) for own in right]

    return draw, {"score": stats.norm.cdf(1.2 + _SHIFTS)}


def auc(size, weighted=False):
    def area(scores, labels, weights):
        order = np.argsort(scores)
        good, bad = (((1 if weights is None else weights) * side)[order] for side in (labels, ~labels))
        return good @ bad.cumsum() / good.sum() / bad.sum()

    def draw(generator):
        weights, labels = weights_for(generator, size, weighted), generator.random(size) < 0.25
        scores = alike(generator, size) + labels * (1.7 + _SHIFTS[:, None])
        return [evidence_of(area(own, labels, weights), Ranking(own, labels, weights)) for own in scores]

    return draw, {"score": stats.norm.cdf((1.7 + _SHIFTS) / np.sqrt(2))}


def boxes(size, population=200_000, **settings):
    """The truth is the score on a set so large that its own error does not matter."""
    metric = DetectionScores(["a", "b", "c"], **settings)

    def score(images):
        metric.reset()
        metric.update(*zip(*images, strict=True))
        scores, given, evidence = metric.compute(), metric.resampled(), Evidence()
        evidence.add_resampled({key: (key, scores[key]) for key in given.draws}, given)
        return scores, evidence

    truth, found = objects(np.random.default_rng(99), population)
    whole = [metric.score(Truth(**truth), Found(**own), range(population)) for own in found]
    names = ["mAP"] if settings else ["AP", "AP50", "AP75"]
    return lambda generator: list(map(score, scenes(generator, size))), {n: [own[n] for own in whole] for n in names}


def coverage(draw, truths, trials, seed=0):
    """By score, the share of the trials in which the first model's interval held, and the difference's."""
    generator, held = np.random.default_rng(seed), {name: [] for name in truths}
    for _ in range(trials):
        (before, first), (after, second) = draw(generator)
        kept = Values(first.file()), Values(second.file())
        for name, (one, other) in truths.items():
            own, pair = first.intervals[name], paired(*kept, name, after[name] - before[name])
            held[name].append([own[0] <= one <= own[1], pair[0] <= other - one <= pair[1]])
    return {name: np.mean(found, 0).tolist() for name, found in held.items()}


@pytest.mark.parametrize("kind", [loss, accuracy, auc])
def test_a_few_hundred_trials_hold_the_truth_about_as_often_as_they_should(kind):
    assert coverage(*kind(400), 400)["score"] == pytest.approx([0.95, 0.95], abs=0.033)  # Three standard errors.


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("size", [360, 2000])
@pytest.mark.parametrize("kind", [loss, accuracy, auc])
def test_means_and_areas_hold_the_truth_93_to_97_times_in_100(kind, size, weighted):
    found = coverage(*kind(size, weighted), 4000)["score"]
    print(f"\n{kind.__name__}, {size} examples{', weighted' * weighted}: {found[0]:.1%}, paired {found[1]:.1%}")
    assert found == pytest.approx([0.95, 0.95], abs=0.02)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("settings", [{}, {"metric": "voc"}, {"metric": "voc", "map_type": "integral"}], ids=str)
def test_map_holds_the_truth_93_to_97_times_in_100(settings):
    found = coverage(*boxes(200, **settings), 1000)
    for name, (own, pair) in found.items():
        print(f"\n{name} {settings or ''}, 200 images: {own:.1%}, paired {pair:.1%}")
    assert all(shares == pytest.approx([0.95, 0.95], abs=0.02) for shares in found.values())

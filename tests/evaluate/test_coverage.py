"""How often the 95% intervals hold the truth. `make test-coverage` runs the whole campaign and prints its figures."""

import numpy as np
import pytest
from scipy import stats

from milepost.evaluate.evidence import Evidence
from milepost.run.statistics.values import Values, paired
from milepost.spec.per_example import Choice, Mean, Ranking
from milepost.tasks.detection.scores import DetectionScores, Found, Truth

from simulation import alike, objects

_SHIFTS = np.array([0.0, 0.08])
"""How much better the second model is."""
_POPULATION = 100_000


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
    return lambda generator: (draw(generator), {"score": truth})


def accuracy(size, weighted=False):
    def draw(generator):
        weights, labels = weights_for(generator, size, weighted), np.ones(size)
        right = alike(generator, size) + _SHIFTS[:, None] > -1.2
        return [evidence_of(np.average(own, weights=weights), Choice(own * 1.0, labels, 2, weights)) for own in right]

    truth = stats.norm.cdf(1.2 + _SHIFTS)
    return lambda generator: (draw(generator), {"score": truth})


def auc(size, weighted=False):
    def area(scores, labels, weights):
        order = np.argsort(scores)
        good, bad = (((1 if weights is None else weights) * side)[order] for side in (labels, ~labels))
        return good @ bad.cumsum() / good.sum() / bad.sum()

    def draw(generator):
        weights, labels = weights_for(generator, size, weighted), generator.random(size) < 0.25
        scores = alike(generator, size) + labels * (1.7 + _SHIFTS[:, None])
        return [evidence_of(area(own, labels, weights), Ranking(own, labels, weights)) for own in scores]

    truth = stats.norm.cdf((1.7 + _SHIFTS) / np.sqrt(2))
    return lambda generator: (draw(generator), {"score": truth})


def detected(metric, truth, found, size):
    columns = Truth(**truth), Found(**found), range(size)
    scores, given, evidence = metric.score(*columns), metric.resample(*columns), Evidence()
    evidence.add_resampled({key: (key, scores[key]) for key in given.draws}, given)
    return scores, evidence


def boxes(size, **settings):
    """The truth is the score on a set so large that its own error does not matter."""
    metric = DetectionScores(["a", "b", "c"], **settings)
    truth, found = objects(np.random.default_rng(99), _POPULATION)
    whole = [metric.score(Truth(**truth), Found(**own), range(_POPULATION)) for own in found]
    truths = {name: [own[name] for own in whole] for name in (["mAP"] if settings else ["AP", "AP50", "AP75"])}

    def draw(generator):
        truth, found = objects(generator, size)
        return [detected(metric, truth, own, size) for own in found], truths

    return draw


def eleven_points(size):
    """This mAP jumps wherever a class's last recall passes a tenth, so each trial's classes end at other recalls."""
    metric = DetectionScores(["a", "b", "c"], "voc", classwise=True)
    cuts, population = np.linspace(0.25, 0.45, 20), _POPULATION // 4

    def above(found, least):
        return {name: column[found["scores"] > least[found["labels"]]] for name, column in found.items()}

    def by_class(own, cut):
        scores = metric.score(Truth(**truth), Found(**above(own, np.full(3, cut))), range(population))
        return [scores[f"AP/{name}"] for name in "abc"]

    truth, found = objects(np.random.default_rng(99), population)
    truths = np.array([[by_class(own, cut) for cut in cuts] for own in found])

    def draw(generator):
        (truth, found), chosen = objects(generator, size), generator.integers(len(cuts), size=3)
        scored = [detected(metric, truth, above(own, cuts[chosen]), size) for own in found]
        return scored, {"mAP": truths[:, chosen, range(3)].mean(1)}

    return draw


def coverage(draw, trials):
    """By score, the share of the trials in which the first model's interval held, and the difference's."""
    generator, held = np.random.default_rng(0), {}
    for _ in range(trials):
        ((before, first), (after, second)), truths = draw(generator)
        kept = Values(first.file()), Values(second.file())
        for name, (one, other) in truths.items():
            own, pair = first.intervals[name], paired(*kept, name, after[name] - before[name])
            held.setdefault(name, []).append([own[0] <= one <= own[1], pair[0] <= other - one <= pair[1]])
    return {name: np.mean(found, 0).tolist() for name, found in held.items()}


@pytest.mark.parametrize("kind", [loss, accuracy, auc])
def test_a_few_hundred_trials_hold_the_truth_about_as_often_as_they_should(kind):
    assert coverage(kind(400), 400)["score"] == pytest.approx([0.95, 0.95], abs=0.033)  # Three standard errors.


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("size", [360, 2000])
@pytest.mark.parametrize("kind", [loss, accuracy, auc])
def test_means_and_areas_hold_the_truth_93_to_97_times_in_100(kind, size, weighted):
    found = coverage(kind(size, weighted), 4000)["score"]
    print(f"\n{kind.__name__}, {size} examples{', weighted' * weighted}: {found[0]:.1%}, paired {found[1]:.1%}")
    assert found == pytest.approx([0.95, 0.95], abs=0.02)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", ["11point", "integral", "coco"])
def test_map_holds_the_truth_93_to_97_times_in_100(kind):
    settings = {"metric": "voc", "map_type": kind} if kind == "integral" else {}
    found = coverage(eleven_points(200) if kind == "11point" else boxes(200, **settings), 1000)
    for name, (own, pair) in found.items():
        print(f"\n{kind} {name}, 200 images: {own:.1%}, paired {pair:.1%}")
    assert all(shares == pytest.approx([0.95, 0.95], abs=0.02) for shares in found.values())

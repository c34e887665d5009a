import numpy as np
import pytest

import milepost as mp
from milepost.evaluate.evidence import Evidence
from milepost.run.statistics import intervals
from milepost.tasks.detection import resampling
from milepost.tasks.detection.scores import DetectionScores

from simulation import scenes
from support import Scripted, eval_data, train

SETTINGS = [{}, {"max_detections": 2}, {"metric": "voc"}, {"metric": "voc", "map_type": "integral"}]


def scored(images, **settings):
    metric = DetectionScores(["a", "b", "c", "absent"], **settings)
    metric.update(*zip(*images, strict=True))
    return metric, metric.compute()


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_resample_scores_what_a_set_with_those_images_repeated_does(settings):
    images, _ = scenes(np.random.default_rng(0), 40)
    draws = scored(images, **settings)[0].resampled().draws
    for draw, counts in enumerate(next(resampling.resamples(40, 40))[:5]):
        repeated = [images[place] for place in np.repeat(np.arange(40), counts)]
        repeated = [({**found, "image_id": place}, truth) for place, (found, truth) in enumerate(repeated)]
        expected = scored(repeated, **settings)[1]
        assert {key: row[draw] for key, row in draws.items()} == pytest.approx(
            {key: expected[key] for key in draws}, abs=1e-12
        )


def test_neither_the_order_of_the_images_nor_the_size_of_a_block_changes_a_draw(monkeypatch):
    images, _ = scenes(np.random.default_rng(1), 30)
    forwards = scored(images)[0].resampled()
    monkeypatch.setattr("milepost.tasks.resampling._MOST_CELLS", 2000)
    backwards = scored(images[::-1])[0].resampled()
    assert forwards.draws["AP"] == pytest.approx(backwards.draws["AP"], abs=1e-12)
    assert forwards.right.tolist() == backwards.right[::-1].tolist()


def test_an_image_is_right_if_alone_it_has_a_perfect_ap50():
    images, _ = scenes(np.random.default_rng(2), 40)
    alone = [not scored([image])[1]["AP50"] < 1 - 1e-9 for image in images]
    assert scored(images)[0].resampled().right.tolist() == alone and 5 < sum(alone) < 35


@pytest.mark.parametrize("settings", SETTINGS[::2])
def test_each_class_has_its_ap_without_classwise(settings):
    images, _ = scenes(np.random.default_rng(3), 20)
    each = scored(images, classwise=True, **settings)[1]
    expected = {name: each[f"AP/{name}"] for name in "abc"} | {"absent": None}
    assert scored(images, **settings)[0].result_details() == {"classes": expected}


def test_compare_pairs_two_detectors_and_names_the_images_that_changed(run):
    models = scenes(np.random.default_rng(4), 150)

    class Replayed(DetectionScores):
        def update(self, steps, _):
            pairs = models[int(steps[0]) > 5]
            super().update(
                [{**found, "image_id": f"{found['image_id']}.png"} for found, _ in pairs], [t for _, t in pairs]
            )

    class Task(Scripted):
        def build_metrics(self):
            return {"scores": Replayed(["a", "b", "c"])}

    train(run, Task(None), 10, mp.EvalSpec(eval_data(150, 150)))
    found = mp.compare(run, 5, 10, metric="AP", examples=150)
    (low, high), (own_low, own_high) = found["metrics"]["AP"]["interval"], found["a"]["intervals"]["AP"]
    assert found["metrics"]["AP"]["difference"] == pytest.approx(
        scored(models[1])[1]["AP"] - scored(models[0])[1]["AP"]
    )
    assert high - low < own_high - own_low  # Unpaired, it would be 1.4 times as wide.
    before, after = (scored(images)[0].resampled().right for images in models)
    expected = [{"index": at, "id": f"{at}.png"} for at in np.flatnonzero(after & ~before)]
    assert expected and found["became_right"]["examples"] == expected


def test_on_a_few_images_a_rare_hit_promises_no_more_than_the_looser_score():
    draws = np.random.default_rng(0).poisson(1, 200) ** 2 * 0.002
    assert intervals.of_draws(0.002, draws.tolist(), 8)[1] < 0.35, "as for none right of eight"
    for seed in range(10):
        metric, scores = scored(scenes(np.random.default_rng(seed), 4)[0])
        given, evidence = metric.resampled(), Evidence()
        evidence.add_resampled({key: (key, scores[key]) for key in given.draws}, given)
        for key in ("AP", "AP75"):
            (low, high), (least, most) = evidence.intervals[key], evidence.intervals["AP50"]
            assert 0 <= low <= scores[key] <= high <= most <= 1 and low <= least

"""A backlog reads its data once, and gets the results that reading it for every checkpoint gives."""

import collections
import shutil
import types

import numpy as np
import pytest
import torch
from PIL import Image

import milepost as mp
from milepost.data.opening import open_source
from milepost.tasks.images import ImageClassification

from support import Augmented, Call, Plain, estimator, scores, task_with, train

EXAMPLES, BATCH, CHECKPOINTS = 160, 32, 4
UNSAMPLED = 1
"""An example that is not among those read anew to check the cache."""


class Named(Augmented):
    def fingerprint(self):
        return mp.fingerprint({"x": self.x, "y": self.y})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(path := tmp_path_factory.mktemp("cache") / "run", steps=5 * CHECKPOINTS)
    return path


@pytest.fixture
def backlog(trained, tmp_path):
    def evaluate(dataset, task=None, batching=(), **settings):
        run = shutil.copytree(trained, tmp_path / str(len(list(tmp_path.iterdir()))))
        spec = mp.EvalSpec(lambda: mp.Batches(dataset, BATCH, **dict(batching)), **settings)
        mp.evaluate_run(estimator(run, task), spec)
        assert len(scores(run)) == CHECKPOINTS
        return scores(run)

    return evaluate


def passes(dataset):
    """How often the first, a middle and the last batch were read. The trial reads the first two."""
    counts = collections.Counter(dataset.log)
    return counts[UNSAMPLED] - 1, counts[2 * BATCH + UNSAMPLED], counts[EXAMPLES - 1]


@pytest.mark.parametrize(
    ("settings", "reads"),
    [
        ({}, 1),
        ({"cache_limit": 0}, 4),
        ({"memory_limit": "64GB"}, 4),
        ({"memory_limit": "64GB", "cache_limit": "1MB"}, 1),
    ],
)
def test_a_backlog_reads_seeded_augmentation_once_and_scores_the_same(backlog, settings, reads):
    dataset = Named(EXAMPLES, [])
    assert backlog(dataset, **settings) == backlog(Named(EXAMPLES), cache_limit=0)
    assert passes(dataset) == (reads,) * 3


def test_what_does_not_fit_is_read_again_by_the_workers(backlog):
    def padded(examples):  # Three such batches fit into 1 MB.
        return [*torch.utils.data.default_collate(examples), torch.zeros(300_000, dtype=torch.uint8)]

    dataset, expected = Named(EXAMPLES, []), backlog(Named(EXAMPLES), cache_limit=0)
    for workers in (0, 1):
        assert backlog(dataset, batching={"collate_fn": padded, "workers": workers}, cache_limit="1MB") == expected
    assert passes(dataset) == (1, 1, CHECKPOINTS)


def test_a_task_that_changes_its_batch_in_place_spoils_no_later_checkpoint(backlog):
    def eval_step(self, model, batch):
        if len(batch[0]) == BATCH:  # Not the probe's.
            batch[0].mul_(2)
            batch[1] = batch[1].flip(0)
        return Plain.eval_step(self, model, batch)

    task = task_with(eval_step=eval_step)
    assert backlog(Named(EXAMPLES), task) == backlog(Named(EXAMPLES), task, cache_limit=0) != backlog(Named(EXAMPLES))


@pytest.mark.parametrize(("kind", "rows"), [(Named, UNSAMPLED), (Augmented, slice(None))])
def test_data_that_changes_during_a_backlog_is_read_again(backlog, caplog, kind, rows):
    def changing(**settings):
        dataset = kind(EXAMPLES)
        hook = Call(on_result=lambda ctx, result: dataset.x[rows].add_(result.step == 10))
        return backlog(dataset, hooks=[hook], **settings)

    assert changing() == changing(cache_limit=0) != backlog(kind(EXAMPLES))
    assert caplog.text.count("has changed, or has randomness of its own") == 1


def test_a_replaced_image_file_is_noticed(tmp_path):
    for index in range(40):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.new("L", (8, 8), index).save(tmp_path / str(index % 2) / f"{index:02}.png")
    dataset = ImageClassification(classes=["0", "1"], size=8, channels=1).read_data(str(tmp_path), "eval")
    source = open_source(lambda: mp.Batches(dataset, 40), seed=0, role="it")
    source.cache(2**20)
    (before,) = source.once(None)
    Image.new("L", (8, 8), 200).save(dataset.names[UNSAMPLED])
    (after,) = source.once(None)
    assert (before.batch[0][UNSAMPLED].max(), after.batch[0][UNSAMPLED].max()) == (2, 200)


def read(dataset, times, most=None, **batching):
    source = open_source(lambda: mp.Batches(dataset, BATCH, **batching), seed=0, role="it")
    source.cache(2**20)
    return [[piece.batch for piece in source.once(None, most=most)] for _ in range(times)]


def test_randomness_that_no_seed_reaches_is_not_frozen():
    generator = np.random.default_rng(0)
    first, second, third = read(range(EXAMPLES), 3, collate_fn=lambda rows: generator.random(len(rows)))
    assert len({batches[-1][-1] for batches in (first, second, third)}) == 3


def test_a_copy_keeps_layouts_arrays_text_and_a_tensor_that_is_there_twice():
    def collate(examples):
        pixels = torch.stack([x for x, _ in examples]).view(-1, 2, 2, 2).to(memory_format=torch.channels_last)
        return {"inputs": pixels, "labels": pixels, "more": (np.arange(3), ["a", None, 0.5])}

    (fresh, *_), (kept, *_) = read(dataset := Named(EXAMPLES, []), 2, collate_fn=collate)
    assert dataset.log.count(UNSAMPLED) == 1 and kept["inputs"] is kept["labels"]
    assert torch.equal(kept["inputs"], fresh["inputs"]) and kept["inputs"].stride() == fresh["inputs"].stride()
    assert kept["more"][1] == ["a", None, 0.5] and not np.shares_memory(kept["more"][0], fresh["more"][0])


@pytest.mark.parametrize(
    "how", [{"collate_fn": lambda examples: types.SimpleNamespace(all=examples)}, {"most": 8}], ids=["object", "memory"]
)
def test_nothing_is_kept_of_unknown_objects_or_once_memory_has_run_out(how):
    read(dataset := Named(EXAMPLES, []), 2, **how)
    assert dataset.log.count(UNSAMPLED) == 2


def test_an_evaluation_that_keeps_up_holds_no_data_during_training(run):
    dataset = Named(EXAMPLES, [])
    train(run, steps=15, evals=mp.EvalSpec(lambda: mp.Batches(dataset, BATCH)))
    assert passes(dataset) == (3, 3, 3)


def test_each_rank_keeps_its_own_batches(run, jobs, backlog):
    def program():
        dataset = Named(EXAMPLES, [])
        spec = mp.EvalSpec(lambda: mp.Batches(dataset, BATCH), when="after")
        return train(run, steps=20, evals=spec)[0].get("loss"), passes(dataset)[1:], dataset.log.count(3 * BATCH + 1)

    (loss, *chiefs), (_, *others) = jobs.run(2, program)
    assert (chiefs, others) == ([(1, 1), 0], [(0, 0), 1])
    assert loss == pytest.approx(backlog(Named(EXAMPLES), cache_limit=0)[-1][1]["loss"], rel=1e-4)


@pytest.mark.parametrize("limit", ["lots", -1, 512])
def test_a_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(mp.ConfigError, match="cache_limit must be a size"):
        mp.EvalSpec(list, cache_limit=limit)

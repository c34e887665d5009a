import collections
import contextlib
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import milepost as mp
from milepost.data import nested
from milepost.data.opening import open_source

from support import Augmented, Noisy, eval_data, final, on_disk, points, train


def source(input_fn, seed=0):
    return open_source(input_fn, seed=seed, role="the data")


def firsts(input_fn, steps, seed=0):
    with contextlib.closing(source(input_fn, seed)) as opened:
        return [torch.cat([piece.batch[0] for piece in opened.next()]).tolist() for _ in range(steps)]


def test_each_epoch_has_every_example_once_in_an_order_of_its_own():
    batches = firsts(lambda: mp.Batches((torch.arange(10),), 4, shuffle=True), 6)
    epochs = [list(itertools.chain(*batches[:3])), list(itertools.chain(*batches[3:]))]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10)) and epochs[0] != epochs[1]
    assert firsts(lambda: mp.Batches((torch.arange(10),), 4, shuffle=True), 3, seed=1) not in (batches[:3], batches[3:])


def test_drop_last_applies_to_training_only():
    input_fn = lambda: mp.Batches((torch.arange(10),), 4, drop_last=True)  # noqa: E731
    assert [len(batch) for batch in firsts(input_fn, 4)] == [4] * 4
    assert sum(piece.examples for piece in source(input_fn).once(None)) == 10


def test_augmentation_depends_on_neither_workers_nor_batching_and_is_new_each_epoch():
    def rows(steps, *arguments, **settings):
        return list(itertools.chain(*firsts(lambda: mp.Batches(Augmented(12), *arguments, **settings), steps)))

    plain = rows(6, 4)
    assert plain == rows(6, 4, workers=2) == rows(4, 6, micro_batches=4)
    assert all(first != second for first, second in zip(plain[:12], plain[12:], strict=True))


def test_reading_leaves_the_global_generators_alone():
    def draws(read):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        read()
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert draws(lambda: firsts(lambda: mp.Batches(Augmented(), 4, workers=1), 2)) == draws(lambda: None)
    assert draws(lambda: firsts(lambda: mp.Batches(Augmented(), 4), 2)) == draws(lambda: None)


def test_weights_decide_how_often_an_example_is_drawn():
    drawn = collections.Counter(
        itertools.chain(*firsts(lambda: mp.Batches((torch.arange(3),), 3, weights=[0, 1, 3]), 400))
    )
    assert drawn[0] == 0 and drawn[2] / drawn[1] == pytest.approx(3, rel=0.2)


def test_the_fast_gather_gives_what_a_data_loader_would():
    dataset = data.Subset(data.Subset(points(), range(5, 60)), [7, 3, -1, 20, 2])
    for ours, theirs in zip(mp.Batches(dataset, 2), data.DataLoader(dataset, 2), strict=True):
        assert type(ours) is type(theirs) and all(map(torch.equal, ours, theirs))
    assert next(iter(mp.Batches({"a": np.arange(4), "b": np.array(list("wxyz"))}, 2)))["b"] == ["w", "x"]


def test_changing_a_batch_in_place_does_not_change_the_dataset():
    dataset = points()
    next(iter(mp.Batches(dataset, 8)))[0].zero_()
    assert torch.equal(dataset.tensors[0], points().tensors[0])


class Shuffling(data.IterableDataset):
    def __iter__(self):
        dataset = Augmented(20)
        return (dataset[index] for index in torch.randperm(20).tolist())


class Seeking:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 7:
            self.at += 1
            yield [tensor[self.at * 4 : self.at * 4 + 4] for tensor in points().tensors]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


INPUTS = {
    "loader": lambda: data.DataLoader(Augmented(), 5, shuffle=True),
    "weighted loader": lambda: data.DataLoader(Augmented(), 5, sampler=data.WeightedRandomSampler([1] * 37, 37)),
    "own batch sampler": lambda: data.DataLoader(Augmented(), batch_sampler=[[0, 1, 2], [5, 4], [9, 8, 7]]),
    "iterable loader": lambda: data.DataLoader(Shuffling(), 4),
    "iterable of examples": lambda: mp.Batches(Shuffling(), 4, micro_batches=2),
    "generator": lambda: (batch for batch in data.DataLoader(Augmented(), 5, shuffle=True)),
    "list": lambda: list(data.DataLoader(points(), 10)),
    "stateful": Seeking,
}


@pytest.mark.parametrize("name", INPUTS)
def test_every_kind_of_input_repeats_and_resumes_exactly(run, other, caplog, name):
    train(other, Noisy(), 19, data=INPUTS[name])
    for steps in (3, 5, 7, 8, 19):
        train(run, Noisy(), steps, data=INPUTS[name])
    assert final(run) == final(other)
    assert "not exact" not in caplog.text
    assert ("read again" in caplog.text) == (name not in ("loader", "weighted loader", "stateful"))


def test_a_stream_that_cannot_be_replayed_gets_a_warning(run, caplog):
    def stream():
        return (
            [torch.tensor(np.random.default_rng().random((4, 8), np.float32)), torch.zeros(4).long()] for _ in range(9)
        )

    train(run, steps=3, data=stream)
    train(run, steps=5, data=stream)
    assert "this resume is not exact" in caplog.text


def test_a_streams_epochs_are_counted_and_its_end_is_reported(run, other, caplog):
    train(run, steps=None, max_epochs=2, data=INPUTS["generator"], config={"save_checkpoints_epochs": 1})
    assert on_disk(run) == [8, 16]
    once = iter(INPUTS["list"]())
    train(other, steps=100, data=lambda: once)
    assert (mp.status(other)["step"], mp.status(other)["ending"]["reason"]) == (7, "end_of_data")


@pytest.mark.parametrize(
    ("input_fn", "message"),
    [
        (lambda: mp.Batches(points(0), 4), "is empty"),
        (lambda: iter(()), "is empty"),
        (points, "returned TensorDataset"),
        (lambda: points().tensors, "returned tuple"),
        (lambda: None, "returned NoneType"),
        (lambda: mp.Batches((torch.ones(3), torch.ones(4))), "unequal lengths"),
    ],
)
def test_unusable_data_is_refused_before_anything_is_written(run, input_fn, message):
    for settings in ({"data": input_fn, "evals": mp.EvalSpec(eval_data())}, {"evals": mp.EvalSpec(input_fn)}):
        with pytest.raises(mp.ConfigError, match=message):
            train(run, **settings)
    assert not run.exists()


@dataclasses.dataclass(frozen=True)
class Sample:
    pixels: torch.Tensor
    names: list


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda rows: [torch.tensor(rows), torch.tensor(rows)],
        lambda rows: {"ids": {"a": torch.tensor(rows)}, "text": [str(row) for row in rows]},
        lambda rows: ([torch.ones(row + 5) for row in rows], [{"boxes": torch.ones(row, 4)} for row in rows]),
        lambda rows: ([torch.full((3, 2, 2), row) for row in rows], [{"label": row} for row in rows]),
        lambda rows: Sample(torch.tensor(rows), [str(row) for row in rows]),
    ],
)
def test_a_collated_batch_is_counted_and_sliced_by_example(make, size):
    batch = make(list(range(size)))
    assert nested.count(batch) == size
    assert repr(nested.take(batch, 1, size, size)) == repr(make(list(range(1, size))))


@pytest.mark.parametrize(
    ("count", "size", "drop_last"), [(37, 8, False), (37, 8, True), (32, 8, True), (600, 2, False)]
)
def test_plain_tensors_come_in_the_order_of_any_other_dataset_from_any_position(count, size, drop_last):
    def read(dataset):
        source = open_source(lambda: mp.Batches(dataset, size, shuffle=True, drop_last=drop_last), seed=0, role="it")
        source.load_state_dict({"epoch": 1, "offset": 3})
        pieces = ((*source.next()[0], source.state_dict()) for _ in range(3 * count // size))
        return [(batch[0].tolist(), examples, place) for batch, examples, place in pieces]

    rows = torch.utils.data.Subset(torch.utils.data.TensorDataset(torch.arange(2 * count)), range(0, 2 * count, 2))
    assert read(rows) == read([(index,) for index in range(0, 2 * count, 2)])


def test_grouped_batches_have_like_lengths_and_every_example_once_an_epoch():
    lengths = np.random.default_rng(0).integers(1, 100, 1003)

    def grouped(**more):
        return lambda: mp.Batches((torch.arange(1003),), 8, shuffle=True, group_by_length=lengths, **more)

    batches = firsts(grouped(), 252)
    for epoch in (batches[:126], batches[126:]):
        assert sorted(itertools.chain(*epoch)) == list(range(1003))
        assert sum(len(rows) * lengths[rows].max() for rows in epoch) < 1.05 * lengths.sum()
        assert abs(np.corrcoef(range(126), [lengths[rows].max() for rows in epoch])[0, 1]) < 0.3
    assert sum(sorted(rows) in map(sorted, batches[:126]) for rows in batches[126:]) < 5
    assert firsts(grouped(micro_batches=4), 252) == batches != firsts(grouped(), 252, seed=1)
    with pytest.raises(mp.ConfigError, match="group_by_length must be a length for each of the 64"):
        mp.Batches(points(), 8, group_by_length=True)

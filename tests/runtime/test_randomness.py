import random

import numpy as np
import pytest
import torch

import milepost as mp
from milepost.runtime import randomness


def draws():
    return [np.random.randn(), np.random.rand(), np.random.randn(3).tolist(), random.gauss(), torch.rand(1).item()]


@pytest.mark.parametrize("normals", [0, 1], ids=["no spare normal", "a spare normal"])
@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_borrowing_the_generators_leaves_no_trace(normals, seed, kind, request):
    before = np.random.get_bit_generator()
    request.addfinalizer(lambda: np.random.set_bit_generator(before))

    def begin():
        np.random.set_bit_generator(kind(1))
        randomness.seed_all(1)
        np.random.randn(normals)

    begin()
    expected = draws()
    begin()
    with randomness.borrowed(seed):
        assert (draws() == expected) == (seed is None)
    assert draws() == expected


@pytest.mark.parametrize("draw", [np.random.rand, random.random])
def test_an_example_that_draws_only_late_gets_the_numbers_of_its_own_seed(draw):
    class Late(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return draw() if index in (6, 9) else 0.0

    found = torch.cat(list(mp.Batches(Late(), 4))).tolist()
    for index in (6, 9):
        randomness.seed_all(randomness.derive(0, 0, index))
        assert found[index] == draw()

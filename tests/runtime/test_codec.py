import collections
import json
import math
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import milepost as mp
from milepost.runtime import codec
from milepost.state.tensor_files import read_file, serialize


def through_files(value):
    tensors = {}
    text = json.dumps(codec.Encoder(tensors).encode(value, "state"), allow_nan=False)
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(serialize(tensors))
        file.flush()
        return codec.decode(json.loads(text), read_file(file.name))


KEYS = st.integers() | st.sampled_from(["$", "tensor", "1"]) | st.text() | st.tuples(st.integers())
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.binary() | KEYS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(VALUES)
@settings(derandomize=True, database=None, deadline=None)
def test_plain_values_come_back_as_they_were(value):
    assert repr(through_files(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter({6: 1, 17: 2}),
        collections.OrderedDict(b=1, a=-math.inf),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=5),
        {3},
        tuple(range(700)),
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.float64(0.1),
        np.zeros((0, 2)),
        torch.tensor(3),
        torch.zeros(0, 3),
        torch.arange(6).view(2, 3).T.bfloat16(),
        torch.tensor([True]).expand(3),
        torch.tensor([1 + 2j]),
        [torch.Size([2]), torch.float16, torch.device("cpu")],
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_keep_their_types(value):
    assert repr(through_files(value)) == repr(value)


def test_a_fingerprint_covers_names_dtypes_shapes_and_bytes_but_not_order_or_layout():
    a, b = torch.zeros(2, 3), torch.arange(6.0).view(2, 3)
    variants = [{"a": a}, {"b": a}, {"a": a.int()}, {"a": a.view(3, 2)}, {"a": -a}, {"a": a, "b": b}]
    assert len({mp.fingerprint(variant) for variant in variants}) == len(variants)
    assert mp.fingerprint({"b": b.T.contiguous().T, "a": a}) == mp.fingerprint(variants[-1])

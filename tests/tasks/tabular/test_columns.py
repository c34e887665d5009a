import hashlib

import numpy as np
import pytest
import torch

import milepost as mp
from milepost import feature_column as fc
from milepost.datasets.tables import open_table
from milepost.tasks.tabular.columns import column_of
from milepost.tasks.tabular.features import Features

COLOURS = fc.categorical_column_with_vocabulary_list("c", ["red", "green"])


def encoded(column, **table):
    features = Features([column])
    (chunk,) = open_table(table).read(features.number_keys, features.text_keys)
    (array,) = features.encode(chunk).values()
    return array.tolist()


def bucket(text, size):
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") % size


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        (fc.numeric_column("c", mean=1, std=2), [5, None], [[2], [0]]),
        (fc.numeric_column("c", default_value=4, normalizer_fn=np.sqrt), [9.0, np.nan], [[3], [2]]),
        (fc.numeric_column("c", shape=(2, 1)), np.array([[1, 2]]), [[1, 2]]),
        (fc.bucketized_column(fc.numeric_column("c"), [0, 10]), [-1, 0, 9.9, 10, None], [[1], [2], [2], [3], [0]]),
        (fc.bucketized_column(fc.numeric_column("c", 2), [0]), np.array([[-1, 1]]), [[1, 4]]),
        (fc.bucketized_column(fc.numeric_column("c"), [0.7]), np.float32([0.7, 0.69]), [[2], [1]]),
        (COLOURS, ["green", " red", "blue", None, ""], [[2], [1], [0], [0], [0]]),
        (COLOURS, [["green", "red"], []], [[2, 1], [0, 0]]),
        (fc.categorical_column_with_vocabulary_list("c", [3, 1], default_value=1), [3.0, 7.0], [[1], [2]]),
        (fc.categorical_column_with_vocabulary_list("c", [b"a"], num_oov_buckets=9), ["z"], [[2 + bucket("z", 9)]]),
        (fc.categorical_column_with_identity("c", 3, default_value=0), [2, 3, -1, None], [[3], [1], [0], [0]]),
        (fc.categorical_column_with_hash_bucket("c", 99), ["é", None], [[1 + bucket("é", 99)], [0]]),
        (fc.categorical_column_with_hash_bucket("c", 99), ["12", "12.0"], [[1 + bucket("12", 99)]] * 2),
    ],
)
def test_known_unknown_and_missing_values_have_their_stated_ids(column, values, expected):
    assert encoded(column, c=values) == expected
    assert callable(getattr(column, "normalizer_fn", None)) or column_of(column.plain(), "it") == column


def test_a_cross_has_the_hash_that_checkpoints_depend_on():
    def mix(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    found = encoded(
        fc.crossed_column(["t", COLOURS], 10**6), t=["a", "a", None], c=[["red", "green"], ["pink"], ["red"]]
    )
    expected = [mix((mix(bucket("a", 2**64)) + colour) % 2**64) % 10**6 + 1 for colour in (1, 2)]
    assert found == [expected, [0, 0], [0, 0]]


def test_a_vocabulary_file_is_read_once(tmp_path):
    (tmp_path / "words").write_text("\ufeffred\r\ngreen\r\nblue\r\n")
    assert fc.categorical_column_with_vocabulary_file("c", tmp_path / "words", 2) == COLOURS


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_the_network_computes_what_its_columns_describe(combiner):
    number, digit = fc.numeric_column("n"), fc.categorical_column_with_identity("d", 2)
    task = mp.DNNLinearCombinedRegressor(
        linear_feature_columns=[digit, number, COLOURS],
        dnn_feature_columns=[
            fc.embedding_column(COLOURS, 2, combiner),
            fc.indicator_column(COLOURS),
            fc.numeric_column("m"),
        ],
        dnn_hidden_units=[],
    ).task
    model = task.build_model()
    table, linear = model.deep.embeddings[0].table.weight, model.deep.layers[0]
    torch.nn.init.normal_(model.wide.table.weight.data[1:])
    torch.nn.init.normal_(model.wide.weight)
    (batch,) = task.prepare_input({"n": [2], "m": [5], "d": [1], "c": [["green", "red", "green", "pink"]]}, "predict")
    embedded = (table[1] + 2 * table[2]) / {"sum": 1, "mean": 3, "sqrtn": 3**0.5}[combiner]
    wide = 2 * model.wide.weight[0] + model.wide.table.weight[[2, 3, 4, 4]].sum(0)
    assert torch.allclose(model(batch[0])[0], linear(torch.cat([torch.tensor([5, 1, 2]), embedded])) + wide, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.bucketized_column(fc.numeric_column("a"), [2, 1]), "boundaries must be rising"),
        (lambda: fc.bucketized_column(COLOURS, [1]), "must be a numeric column"),
        (lambda: fc.embedding_column(fc.numeric_column("a"), 4), "must be a categorical column"),
        (lambda: fc.categorical_column_with_vocabulary_list("a", ["x", "x"]), "all different"),
        (lambda: fc.categorical_column_with_hash_bucket("a", 0), "hash_bucket_size must be"),
        (lambda: fc.crossed_column(["a"], 5), "two or more"),
        (lambda: mp.DNNClassifier([4], [COLOURS]), "c in an embedding_column or an indicator_column"),
        (lambda: mp.LinearClassifier([fc.embedding_column(COLOURS, 2)]), "without an embedding_column"),
        (lambda: mp.LinearClassifier([COLOURS], hidden_units=[4]), "not an argument of LinearClassifier"),
        (lambda: fc.numeric_column("a", normalizer_fn=lambda v: v - v.mean()), "depends on the other rows"),
        (lambda: mp.LinearClassifier(["c"]), "must be a feature column"),
        (lambda: mp.LinearClassifier([COLOURS], n_classes=3, label_vocabulary="ab"), "n_classes is 3"),
        (lambda: mp.LinearClassifier([COLOURS], optimzer="sgd"), "optimzer is not an argument"),
        (lambda: encoded(fc.categorical_column_with_identity("c", 3), c=[1, 7]), "c is 7 .*index 1"),
        (lambda: encoded(fc.numeric_column("c", normalizer_fn=np.negative), c=[1e300]), "a network cannot take"),
    ],
)
def test_a_wrong_column_is_refused_by_name(make, message):
    with pytest.raises(mp.ConfigError, match=message):
        make()

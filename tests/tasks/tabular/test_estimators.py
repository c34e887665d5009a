import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn import metrics as sk

import milepost as mp
from milepost import feature_column as fc
from milepost.tasks.tabular.encoded_table import EncodedTable

from jobs import cluster, succeeded
from support import Call, final, results

WORDS = np.array([f"w{index}" for index in range(12)])
WORD = fc.categorical_column_with_hash_bucket("word", 20_000)
COLUMNS = [fc.numeric_column("x", 2), fc.embedding_column(WORD, 4)]
QUICK = {"name": "adam", "lr": 0.03}


def rows(count=400, seed=0, classes=2):
    """The class needs both columns, and is noisy. Rounding gives the scores ties."""
    generator = np.random.default_rng(seed)
    x, words = generator.normal(size=(count, 2)).round(0), generator.integers(12, size=count)
    value = x[:, 0] + 2 * (words % 2) - 1 + generator.normal(size=count) * 0.4
    labels = np.digitize(value, [0] if classes == 2 else [-1, 1]) if classes else value
    return {"x": x, "word": WORDS[words], "w": generator.integers(4, size=count) / 2}, labels


def config(path, **settings):
    return mp.RunConfig(path, device="cpu", save_checkpoints_steps=50, **settings)


def stacked(predictions):
    predictions = list(predictions)
    return {key: np.array([np.asarray(row[key]) for row in predictions]) for key in predictions[0]}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("classes", [2, 3, 0])
def test_every_metric_agrees_with_scikit_learn(run, classes, weighted):
    settings = {"weight_column": "w" if weighted else None, "optimizer": QUICK, "config": config(run)}
    own = (
        mp.DNNClassifier([16], COLUMNS, n_classes=classes, **settings)
        if classes
        else mp.DNNRegressor([16], COLUMNS, **settings)
    )
    features, y = rows(301, 1, classes)
    own.train(lambda: rows(classes=classes), steps=40)
    found = own.evaluate(lambda: mp.Batches((features, y), 64))
    out, w = stacked(own.predict(lambda: features)), {"sample_weight": features["w"] if weighted else np.ones(301)}
    if classes:
        assert list(out) == ["classes", "class_ids", "probabilities", "logits"]
        expected = {"average_loss": sk.log_loss(y, out["probabilities"], **w)}
        expected["accuracy"] = sk.accuracy_score(y, out["class_ids"], **w)
        assert expected["accuracy"] > 0.7
    else:
        scores = {"average_loss": sk.mean_squared_error, "rmse": sk.root_mean_squared_error, "r2": sk.r2_score}
        expected = {name: score(y, out["predictions"], **w) for name, score in scores.items()}
        expected["mae"] = sk.mean_absolute_error(y, out["predictions"], **w)
    if classes != 3:
        predicted = out["probabilities"][:, 1] if classes else out["predictions"]
        expected["label/mean"], expected["prediction/mean"] = np.average([y, predicted], 1, w["sample_weight"])
    if classes == 2:
        expected["auc"] = sk.roc_auc_score(y, predicted, **w)
        expected["auc_precision_recall"] = sk.average_precision_score(y, predicted, **w)
        expected["precision"] = sk.precision_score(y, out["class_ids"], **w)
        expected["recall"] = sk.recall_score(y, out["class_ids"], **w)
        expected["accuracy_baseline"] = max(sk.accuracy_score(y, [guess] * 301, **w) for guess in (0, 1))
    expected["loss"] = expected["average_loss"] * w["sample_weight"].mean()
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_regressor_with_several_outputs_agrees_too(run):
    features, value = rows(classes=0)
    y = np.stack([value * 100, features["x"][:, 1] + 5], 1)
    own = mp.LinearRegressor(COLUMNS[:1], run, label_dimension=2).train(lambda: (features, y), 20)
    found, out = own.evaluate(lambda: (features, y)), stacked(own.predict(lambda: features))["predictions"]
    assert [found["r2"], found["rmse"]] == pytest.approx(
        [sk.r2_score(y, out), sk.root_mean_squared_error(y, out)], 1e-4
    )


def flat(features):
    return {"a": features["x"][:, 0], "word": features["word"]}


FORMS = {
    "pandas": lambda f, y: (pd.DataFrame(f, index=range(len(y), 0, -1)), pd.Series(y)),
    "categories": lambda f, y: (pd.DataFrame(f).astype({"word": "category"}), pd.DataFrame({"y": y == 1})),
    "polars": lambda f, y: [pl.DataFrame(f), pl.Series(y)],
    "lists": lambda f, y: ({key: list(column) for key, column in f.items()}, y.astype(float).tolist()),
    "tensors": lambda f, y: ({"a": torch.tensor(f["a"]), "word": f["word"].astype("S")}, torch.tensor(y)[:, None]),
    "batches": lambda f, y: mp.Batches((f, y), 7),
    "generator": lambda f, y: (({k: v[at : at + 9] for k, v in f.items()}, y[at : at + 9]) for at in range(0, 50, 9)),
    "list": lambda f, y: [({k: v[at : at + 25] for k, v in f.items()}, y[at : at + 25]) for at in (0, 25)],
    "loader": lambda f, y: torch.utils.data.DataLoader(
        [({"a": a, "word": str(word)}, label) for a, word, label in zip(*f.values(), y, strict=True)], 8
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_trains_and_gives_one_score(run, form):
    features, y = rows(50)
    own = mp.LinearClassifier([fc.numeric_column("a"), WORD], config=config(run))
    own.train(lambda: FORMS[form](flat(features), y), max_steps=8)
    found = own.evaluate(lambda: FORMS[form](flat(features), y))
    assert found == pytest.approx(own.evaluate(lambda: (flat(features), y))) and found["auc"] > 0.8
    assert len(list(own.predict(lambda: FORMS[form](flat(features), y), "classes"))) == found.result.examples == 50


def test_a_table_is_encoded_once_however_many_epochs_and_checkpoints(run):
    calls = []
    column = fc.numeric_column("x", 2, normalizer_fn=lambda values: (calls.append(len(values)), values)[1])
    own = mp.DNNClassifier([4], [column], config=config(run))
    calls.clear()
    mp.train_and_evaluate(own, mp.TrainSpec(rows, 100), mp.EvalSpec(lambda: rows(90)))
    assert sorted(calls) == [90, 400] and len(results(run)) == 2
    with pytest.raises(mp.ConfigError, match="task="):
        mp.load(run)


@pytest.mark.parametrize("optimizer", ["Adagrad", "Adam", "RMSProp", lambda weights: torch.optim.NAdam(weights)])
def test_wide_and_deep_resumes_exactly_and_opens_without_its_code(run, other, optimizer):
    def build(path):
        return mp.DNNLinearCombinedClassifier(
            linear_feature_columns={WORD, fc.crossed_column(["word", fc.bucketized_column(COLUMNS[0], [0])], 10**5)},
            dnn_feature_columns=COLUMNS,
            dnn_hidden_units=[8],
            dnn_optimizer=optimizer,
            dnn_activation_fn=torch.nn.functional.gelu,
            dnn_dropout=0.2,
            batch_norm=True,
            config=config(path),
        )

    build(other).train(lambda: rows(257), 20)
    build(run).train(lambda: rows(257), steps=9).train(lambda: rows(257), steps=11)
    model = mp.load(run)
    assert final(run) == final(other) and model.wide.table.sparse == (optimizer in ("Adagrad", "Adam"))
    assert not model.wide.table.weight[0].any() and not model.deep.embeddings[0].table.weight[0].any()


def test_sparse_and_dense_adagrad_make_the_same_updates_and_a_warm_start_takes_them(run, other, tmp_path):
    for path, sparse in ((run, True), (other, False)):
        mp.DNNClassifier([8], COLUMNS, path, sparse=sparse).train(rows, 10)
    assert not mp.diff(run, other, tolerance=1e-5)
    seen = []
    warm = mp.DNNClassifier([8], COLUMNS, tmp_path / "warm", warm_start_from=run)
    warm.train(rows, 1, [Call(start=lambda ctx: seen.append(mp.fingerprint(ctx.model)))])
    assert seen == [final(run)[1][0]]


@pytest.mark.parametrize("way", ["ddp", "fsdp", "parameter servers"])
def test_a_classifier_trains_on_a_cluster(run, jobs, way):
    def program():
        settings = config(run, train_distribute="fsdp" if way == "fsdp" else "ddp")
        own = mp.DNNClassifier([16], COLUMNS, weight_column="w", optimizer=QUICK, config=settings)
        metrics, _ = mp.train_and_evaluate(
            own, mp.TrainSpec(rows, 60), mp.EvalSpec(lambda: mp.Batches(rows(101, 1), 16))
        )
        return metrics and (metrics, own.evaluate(lambda: rows(101, 1)))

    roles = jobs.roles(cluster(chief=1, worker=1, ps=2), program).values() if " " in way else jobs.ranks(2, program)
    together, alone = succeeded(roles)[0]
    assert together == pytest.approx(alone) and together["auc"] > 0.9
    assert mp.load(run).deep.embeddings[0].table.sparse == (way != "fsdp")


def test_lists_that_grow_longer_late_in_a_table_are_kept_whole():
    chunks = [({"ids": np.array(ids)}, np.array([0.5])) for ids in ([[1]], [[2, 3, 4]], [[5, 6]])]
    features, labels = EncodedTable("it", lambda: chunks).take_batch(np.array([1, 0, 2]))
    assert [[item for item in row if item] for row in features["ids"].tolist()] == [[2, 3, 4], [1], [5, 6]]
    assert labels.tolist() == [0.5] * 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda f, y: (f, y + 1), "labels are '1', '2', and the model's classes are '0', '1'.*raise n_classes"),
        (lambda f, y: (f, y[:-1]), "399"),
        (lambda f, y: (f, np.eye(2)[y]), "not one-hot"),
        (lambda f, y: (f | {"w": -f["w"]}, y), "weight w must be one number in each row, and not negative"),
        (lambda f, y: ({"x": f["x"], "w": f["w"]}, y), "word"),
        (lambda f, y: (f | {"x": f["w"]}, y), "x has 1 values in a row"),
        (lambda f, y: f, r"must return \(features, labels\)"),
        (lambda f, y: (f["x"], y), "must be a dictionary or DataFrame"),
    ],
)
def test_wrong_input_is_named_before_anything_is_written(run, data, message):
    with pytest.raises(mp.ConfigError, match=message):
        mp.DNNClassifier([4], COLUMNS, run, weight_column="w").train(lambda: data(*rows()), 5)
    assert not run.exists()

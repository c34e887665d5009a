import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F
import torchmetrics
from scipy import stats
from sklearn.metrics import confusion_matrix, roc_auc_score
from torchmetrics import classification

import milepost as mp
from milepost.evaluate.metrics import Tally
from milepost.report.page.reading import Reader
from milepost.run.statistics.intervals import student
from milepost.run.statistics.values import Values, file_name
from milepost.tasks.perplexity import Perplexity
from milepost.tasks.tabular import metrics as tabular

from made_runs import MadeRun
from support import Plain, estimator, eval_data, on_disk, points, results, task_with, train


def tallied(metrics, predictions, targets, loss=None, labels=None):
    tally = Tally(task_with(build_metrics=lambda _: metrics), torch.device("cpu"), with_metrics=True, limit=10**6)
    first = next(iter(predictions.values())) if isinstance(predictions, dict) else predictions
    tally.add(mp.EvalOutput(loss, predictions, targets), len(first))
    return tally.compute(), tally.evidence([tally.columns.state()], labels)


def guesses(count, classes, *shape):
    generator = torch.Generator().manual_seed(0)
    truth = torch.randint(classes, (count, *shape), generator=generator)
    noise = torch.randn(count, classes, *shape, generator=generator)
    return noise + 1.5 * F.one_hot(truth, classes).movedim(-1, 1), truth


def jackknife(score, count):
    without = np.array([float(score(torch.arange(count) != index)) for index in range(count)])
    return np.sqrt((count - 1) * without.var())


def check_error(evidence, name, expected, tolerance=0.04):
    """The kept values have this standard error. The interval adds to it for a small or skewed sample."""
    kept = Values(evidence.file())
    values = np.array(kept.column(kept.metrics[name]["values"]))
    weights = np.array(kept.column(kept.metrics[name].get("weights")) or np.ones(len(values)))
    error = np.linalg.norm(weights * (values - np.average(values, weights=weights))) / weights.sum()
    low, high = evidence.intervals[name]
    assert error == pytest.approx(expected, rel=tolerance) and 0.95 < (high - low) / (2 * 1.96 * expected) < 1.2, name


def test_students_quantile_is_scipys():
    for freedom, tolerance in {1: 1e-4, 2: 1e-2, 3: 2e-3, 5: 2e-4, 30: 1e-7, 10**6: 1e-9}.items():
        assert student(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=tolerance)


def test_a_result_has_wilsons_interval_its_confusions_and_values_that_outlive_the_checkpoint(run):
    task = task_with(describe=lambda self: {"labels": ["a", "b", "c"]})
    train(run, task, 10, mp.EvalSpec(eval_data(301)), config={"keep_checkpoint_max": 1})
    x, y = points(301, 1).tensors
    logits, (early, last) = mp.load(run, task)(x).detach(), results(run)
    wilson = stats.binomtest(int((logits.argmax(1) == y).sum()), 301).proportion_ci(method="wilson")
    assert last["intervals"]["accuracy"] == pytest.approx(list(wilson))
    losses = F.cross_entropy(logits, y, reduction="none").numpy()
    assert last["intervals"]["loss"] == pytest.approx(list(stats.ttest_1samp(losses, 0).confidence_interval()), 1e-2)
    counts = confusion_matrix(y, logits.argmax(1)).tolist()
    assert last["details"] == {"confusion": {"labels": ["a", "b", "c"], "counts": counts}}
    kept = safetensors.numpy.load_file(last["per_example"])
    assert kept["values/loss"] == pytest.approx(losses, abs=1e-6) and sum(x.nbytes for x in kept.values()) == 7 * 301
    assert on_disk(run) == [10] and len(safetensors.numpy.load_file(early["per_example"])["values/loss"]) == 301


def test_the_batch_size_changes_no_interval_and_the_limit_no_digest(run):
    train(run, steps=5)
    found = [
        estimator(run).evaluate(eval_data(37, size), name=f"{size}-{limit}", per_example_limit=limit).result
        for size, limit in [(1, 37), (16, 37), (16, 36), (16, 0)]
    ]
    assert len({result.digest for result in found}) == 1 and found[0].details == found[1].details
    for name in ("loss", "accuracy"):
        assert found[0].intervals[name] == pytest.approx(found[1].intervals[name], abs=1e-6)
    assert [(result.intervals, result.per_example) for result in found[2:]] == [({}, None)] * 2
    assert "per_example_limit" in found[2].notes[0] and not found[3].notes


def test_auc_has_delongs_variance():
    logits, truth = guesses(400, 2)
    scores = (logits[:, 1] - logits[:, 0]).sigmoid().round(decimals=1)  # With many ties.
    wins = (scores[truth == 1, None] - scores[truth == 0]).sign().double() / 2 + 0.5
    error = sum(wins.mean(axis).var(correction=0) / wins.shape[1 - axis] for axis in (0, 1)).sqrt()
    _, evidence = tallied({"auc": torchmetrics.AUROC("binary")}, scores, truth)
    check_error(evidence, "auc", float(error), 1e-5)


def ignoring(logits, truth):
    return logits, truth.masked_fill(torch.arange(truth.numel()).view_as(truth) % 5 == 0, -100)


def one_score(logits, truth):
    return logits[:, 1] - logits[:, 0], truth


@pytest.mark.parametrize(
    ("metric", "data"),
    [
        (classification.MulticlassAccuracy(4), guesses(120, 4)),
        (torchmetrics.Accuracy("multiclass", num_classes=4, top_k=2), guesses(120, 4)),
        (torchmetrics.Accuracy("multiclass", num_classes=4, ignore_index=-100), ignoring(*guesses(120, 4))),
        (torchmetrics.Accuracy("multiclass", num_classes=4, ignore_index=-100), ignoring(*guesses(120, 4, 3, 3))),
        (torchmetrics.Accuracy("binary", threshold=0.7), one_score(*guesses(120, 2))),
        (torchmetrics.Accuracy("multilabel", num_labels=5), one_score(*guesses(120, 2, 5))),
        (torchmetrics.AUROC("binary", thresholds=6, ignore_index=-100), ignoring(*one_score(*guesses(120, 2)))),
        (torchmetrics.AUROC("multiclass", num_classes=3), guesses(120, 3)),
    ],
)
def test_an_interval_is_as_wide_as_leaving_each_example_out_says(metric, data):
    def score(kept):
        metric.reset()
        metric.update(data[0][kept], data[1][kept])
        return metric.compute()

    scores, evidence = tallied({"all": torchmetrics.MetricCollection({"score": metric})}, *data)
    low, high = evidence.intervals["score"]
    assert low < scores["score"] < high
    check_error(evidence, "score", jackknife(score, 120))


def test_weights_and_tokens_count_in_the_built_in_metrics():
    logits, truth = guesses(300, 2)
    weights, losses = torch.linspace(0.1, 3, 300), F.cross_entropy(logits, truth, reduction="none")
    score, chosen = logits[:, 1] - logits[:, 0], logits.argmax(1)
    predictions = {"class_ids": chosen, "logits": score[:, None], "probabilities": logits.softmax(1)}
    found = [tallied({"scores": tabular.TwoClasses()}, predictions, (truth, weights, losses))[1]]
    regression = {"predictions": score}, (truth[:, None].float(), weights, losses)
    found.append(tallied({"scores": tabular.Values(0.0, 1)}, *regression)[1])
    windows = {"total_loss": losses * weights.ceil(), "tokens": weights.ceil().long()}
    loss = mp.Loss(windows["total_loss"].sum(), windows["tokens"].sum(), each=tuple(windows.values()))
    found.append(tallied({"perplexity": Perplexity()}, windows, None, loss)[1])

    def mean(values, weights=weights):
        return lambda kept: np.average(values[kept], weights=weights[kept])

    expected = {
        "average_loss": mean(losses),
        "accuracy": mean(chosen == truth),
        "auc": lambda kept: roc_auc_score(truth[kept], score[kept], sample_weight=weights[kept]),
        "precision": mean(truth, weights * chosen),
        "recall": mean(chosen, weights * truth),
        "mae": mean((score - truth).abs()),
        "rmse": lambda kept: np.sqrt(mean((score - truth) ** 2)(kept)),
        "loss": mean(losses, weights.ceil()),
        "perplexity": lambda kept: np.exp(mean(losses, weights.ceil())(kept)),
    }
    homes = {name: evidence for evidence in found for name in evidence.intervals}
    assert homes.keys() == expected.keys()
    for name, evidence in homes.items():
        check_error(evidence, name, jackknife(expected[name], 300))


def test_a_perfect_score_is_not_taken_for_certain():
    metrics = {"accuracy": torchmetrics.Accuracy("binary"), "auc": torchmetrics.AUROC("binary")}
    truth = (torch.arange(50) < 10).long()
    found = tallied(metrics, truth.float(), truth)[1].intervals
    assert found == {"accuracy": pytest.approx((0.9287, 1), abs=1e-4), "auc": pytest.approx((0.7225, 1), abs=1e-4)}


def test_many_classes_give_the_most_frequent_confusions():
    truth = torch.arange(3000) % 200
    chosen = torch.where((truth == 7) | (torch.arange(3000) < 70), truth + 1, truth)
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=200)}
    details = tallied(metrics, chosen, truth, labels=[f"n{label}" for label in range(200)])[1].details
    assert list(details) == ["confusions"] and len(details["confusions"]) == 50
    assert details["confusions"][:2] == [["n7", "n8", 15], ["n0", "n1", 1]]


def test_a_large_confusion_matrix_is_in_the_report_and_in_no_record(run):
    logits, truth = guesses(3000, 100)
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=100, ignore_index=3)}
    scores, evidence = tallied(metrics, logits, truth)
    assert list(evidence.details) == ["confusions"]
    made = MadeRun(run)
    made.store.create(file := file_name("val", 1, evidence.file()), evidence.file())
    made.score(1, scores, details=evidence.details, per_example=file)
    details = Reader(run).read()["runs"][0]["evaluations"][0]["featured"]["details"]
    expected = confusion_matrix(truth[truth != 3], logits.argmax(1)[truth != 3], labels=range(100))
    assert details["confusion"]["counts"] == expected.tolist()


class Margin(torchmetrics.MeanMetric):
    def __init__(self, per_example):
        super().__init__()
        self.per_example = per_example

    def update(self, predictions, targets):
        super().update(predictions[:, 0])


def test_a_metric_of_ones_own_joins_in_unless_its_values_are_not_its_score():
    logits, truth = guesses(300, 2)
    metrics = {"honest": Margin(lambda x, _: x[:, 0]), "wrong": Margin(lambda x, _: x[:, 1] + 1)}
    _, evidence = tallied(metrics, logits, truth, loss=logits.mean())
    expected = stats.ttest_1samp(logits[:, 0], 0).confidence_interval()
    assert evidence.intervals == {"honest": pytest.approx(tuple(expected), abs=1e-3)}
    assert len(evidence.notes) == 1 and "wrong has no interval" in evidence.notes[0]


def test_values_that_are_not_one_for_each_example_are_refused_before_training(run):
    task = task_with(Plain, build_metrics=lambda self: {"margin": Margin(lambda x, _: x)})
    with pytest.raises(mp.ConfigError, match=r"margin must give one number for each of the 16 .* \(16, 3\)"):
        train(run, task, evals=mp.EvalSpec(eval_data()))


def test_no_memory_for_the_intervals_does_not_cost_the_scores():
    metric = Margin(lambda x, _: x[:, 0])
    metric.resampled = lambda: np.empty(2**60, np.uint8)
    scores, evidence = tallied({"margin": metric}, *guesses(30, 2))
    assert "margin" in scores and evidence.file() is None and "no memory" in evidence.notes[0]


def test_a_loss_that_is_not_finite_costs_its_own_interval_alone():
    logits, truth = guesses(30, 2)
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=2)}
    assert list(tallied(metrics, logits, truth, loss=logits[:, 0].log())[1].intervals) == ["accuracy"]


@pytest.mark.parametrize("kind", [torchmetrics.F1Score, torchmetrics.Precision, torchmetrics.Recall])
@pytest.mark.parametrize(
    ("task", "average"),
    [
        ("binary", "micro"),
        *((task, way) for task in ("multiclass", "multilabel") for way in ("micro", "macro", "weighted")),
    ],
)
def test_f1_precision_and_recall_have_the_jackknifes_error(kind, task, average):
    scores, truth = guesses(300, 3) if task == "multiclass" else guesses(300, 2, *[3] * (task == "multilabel"))
    scores = scores if task == "multiclass" else (scores[:, 1] - scores[:, 0]).sigmoid()
    metric = kind(task, num_classes=3, num_labels=3, average=average)
    found, evidence = tallied({"score": metric}, scores, truth)
    chosen = F.one_hot(scores.argmax(1)) if task == "multiclass" else scores.reshape(300, -1) > 0.5
    true = F.one_hot(truth) if task == "multiclass" else truth.reshape(300, -1)
    share = {"F1Score": 0.5, "Precision": 0, "Recall": 1}[kind.__name__]

    def by_hand(rows):
        hits, actual, said = ((item[rows] * 1.0).sum(0) for item in (chosen * true, true, chosen))
        blend = share * actual + (1 - share) * said
        weights = {"micro": blend, "macro": torch.ones(len(blend)), "weighted": actual}[average]
        return (hits / blend) @ weights / weights.sum()

    assert found["score"] == pytest.approx(float(by_hand(slice(None))), abs=1e-6)
    check_error(evidence, "score", jackknife(by_hand, 300))


def test_a_tables_precision_and_recall_have_wilsons_intervals():
    scores, truth = guesses(200, 2)
    predictions = {"class_ids": scores.argmax(1), "probabilities": scores.softmax(1), "logits": scores[:, 1:]}
    _, evidence = tallied({"scores": tabular.TwoClasses()}, predictions, (truth, None, torch.ones(200)))
    hits = int((predictions["class_ids"] * truth).sum())
    for name, among in {"precision": predictions["class_ids"], "recall": truth}.items():
        wilson = stats.binomtest(hits, int(among.sum())).proportion_ci(method="wilson")
        assert evidence.intervals[name] == pytest.approx(tuple(wilson))


def test_two_losses_far_apart_give_an_interval_on_their_own_scale():
    _, evidence = tallied({}, torch.zeros(2), None, loss=torch.tensor([0.01, 3.0]))
    assert evidence.intervals["loss"][0] >= 0 and evidence.intervals["loss"][1] < 50

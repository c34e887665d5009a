import json
from pathlib import Path

import pytest
import torch

import milepost as mp

from support import Noisy, Scripted, estimator, eval_data, points, train


def test_the_average_is_the_mean_with_batch_norm_measured_anew_and_is_scored(run):
    train(run, Noisy(), 20)
    whole = lambda: mp.Batches(points(), 64)  # noqa: E731
    path = estimator(run, Noisy()).export(average="last:3", input_fn=whole, eval_spec=mp.EvalSpec(eval_data()))
    average, members = mp.load(path, Noisy()), [mp.load(run / f"checkpoints/{step}", Noisy()) for step in (10, 15, 20)]
    for name, parameter in average.named_parameters():
        torch.testing.assert_close(parameter, torch.stack([item.get_parameter(name) for item in members]).mean(0))
    hidden = average[0](points().tensors[0])
    torch.testing.assert_close(average[1].running_mean, hidden.mean(0))
    torch.testing.assert_close(average[1].running_var, hidden.var(0))
    facts = json.loads(Path(path, "metadata.json").read_text())
    assert (facts["average_of"], facts["fingerprint"]) == ([10, 15, 20], mp.fingerprint(average))
    assert facts["metrics"] == estimator(run, Noisy()).evaluate(eval_data(), model=average)


def test_the_best_are_chosen_by_the_runs_own_metric_and_may_be_exports(run):
    task = Scripted({5: 0.7, 10: 0.1, 15: 0.9, 20: 0.2}.get)
    spec = mp.EvalSpec(eval_data(), exporters=mp.BestExporter(metric="score", mode="max"))
    train(run, task, 20, spec, config={"keep_checkpoint_max": 1})
    path = estimator(run, task).export(average=2)
    assert json.loads(Path(path, "metadata.json").read_text())["average_of"] == [5, 15]


@pytest.mark.parametrize(
    ("average", "message"),
    [
        ("last:3", "has 2 checkpoints on disk"),
        ("last:1", "at least 2"),
        ("mean", "best:K"),
        ("last:2", "training data"),
    ],
)
def test_an_average_that_cannot_be_made_says_why(run, average, message):
    train(run, Noisy(), 10)
    with pytest.raises(mp.ConfigError, match=message):
        estimator(run, Noisy()).export(average=average)
    assert not (run / "export").exists()

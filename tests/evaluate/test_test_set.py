"""The test set is scored once, on the best model, and chooses nothing. Kept exports are scored and recorded."""

import json
from pathlib import Path

import pytest
import torch

import milepost as mp
from milepost.evaluate.served import score_file
from milepost.export.models import ModelExporter
from milepost.run.locate import locate

from box_files import put
from support import Scripted, estimator, eval_data, exported, on_disk, points, results, scored, train_data


def peaked(step):
    return -abs(step - 10.0)


def trained(run, steps=25, test=True, **settings):
    evaluation = mp.EvalSpec(eval_data(), exporters=[mp.BestExporter(metric="score", mode="max")])
    return mp.train_and_evaluate(
        estimator(run, Scripted(peaked), keep_checkpoint_max=2),
        mp.TrainSpec(train_data(), steps, **settings),
        evaluation,
        test_spec=mp.EvalSpec(eval_data(50, seed=2)) if test else None,
    )[0]


@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_it_scores_the_best_whose_checkpoint_is_gone_once_and_changes_nothing_else(run, other, ema_decay):
    metrics, without = trained(run, ema_decay=ema_decay), trained(other, test=False, ema_decay=ema_decay)
    (result,) = results(run, "test")
    assert (result["step"], result["examples"], result["current"]) == (10, 50, True) and 10 not in on_disk(run)
    x, y = points(50, 2).tensors
    loss = torch.nn.functional.cross_entropy(mp.load(run / "export/best", Scripted(peaked))(x), y).item()
    low, high = result["intervals"]["loss"]
    assert low < metrics.test["loss"] == pytest.approx(loss) and loss < high
    assert (metrics, on_disk(run), exported(run, "best")) == (without, on_disk(other), exported(other, "best"))
    assert without.test is None and mp.best(run).name == "eval"
    assert trained(run, 30, ema_decay=ema_decay).test.result.created == result["created"]


def test_a_test_set_with_a_rule_or_a_fault_is_refused_before_step_1(run):
    for spec, message in (
        (mp.EvalSpec(eval_data(), keep_best=mp.KeepBest("loss")), "chooses nothing"),
        (mp.EvalSpec(lambda: mp.Batches((torch.zeros(4, 3), torch.zeros(4)), 2)), "`test` failed in a trial"),
    ):
        with pytest.raises(mp.ConfigError, match=message):
            mp.train_and_evaluate(estimator(run), mp.TrainSpec(train_data(), 5), test_spec=spec)
        assert not (run / "checkpoints").exists()


def test_a_test_set_that_fails_at_the_end_costs_no_export(run):
    evaluation = mp.EvalSpec(eval_data(), exporters=[mp.FinalExporter()])
    with pytest.raises(mp.EvaluationError, match="the test set has no result: ZeroDivisionError"):
        test = mp.EvalSpec(score=lambda model: 1 / 0)
        mp.train_and_evaluate(estimator(run), mp.TrainSpec(train_data(), 5), evaluation, test_spec=test)
    assert exported(run, "final") == [5]


def test_a_loop_of_ones_own_has_its_test_function_called_once(run):
    calls, model = [], torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    evaluate = mp.EvalSpec(score=lambda model: {"loss": abs(model.weight.item() - 2)})
    test = mp.EvalSpec(score=lambda model: calls.append(1) or {"weight": model.weight.item()})
    config = mp.RunConfig(run, save_checkpoints_steps=1)
    with mp.Session(config, model, state={"sgd": optimizer}, evaluate=evaluate, test=test) as session:
        for x in session.batches([torch.ones(1)] * 4):
            optimizer.zero_grad()
            (-model(x).sum()).backward()
            optimizer.step()
    assert (session.test, session.test.result.step, calls) == ({"weight": 2}, 2, [1])


def test_a_kept_export_is_recorded_by_its_step_or_its_path_and_anothers_is_not(run, other, tmp_path):
    trained(run, test=False)
    own, data = estimator(run, Scripted(peaked)), eval_data(50, seed=2)
    average = own.export(average="last:2")
    for name, which in {"a": "best", "b": 10, "c": run / "export/best", "d": own.export(tmp_path / "out")}.items():
        own.evaluate(data, checkpoint=which, name=name)
        assert [(item["step"], item["current"]) for item in results(run, name)] == [(10, True)]
    assert [item.step for item in mp.evaluate_run(own, mp.EvalSpec(data, name="e"), step=10)["e"]] == scored(run, "e")
    own.evaluate(data, checkpoint=average, name="f")
    assert [item["notes"][-1] for item in results(run, "f")] == ["of the average in export/average/25"]
    before = results(run)
    own.evaluate(data, checkpoint="best")
    estimator(other, Scripted(peaked)).train(train_data(), 1).evaluate(data, checkpoint=run / "export/best", name="g")
    assert results(run) == before and not results(run, "g") + results(other, "g")


def test_a_configs_test_set_waits_for_an_evaluation_that_runs_later(cli):
    for name, rows in {"train": 40, "val": 10, "test": 12}.items():
        put(Path(f"root/{name}.csv"), "x,y\n" + "".join(f"{row % 2 + rows / 100},{row % 2}\n" for row in range(rows)))
    put(Path("job.yaml"), "task: {kind: tabular, label: y, hidden_units: [4]}\ndata: root\ntrain: {max_steps: 2}")
    assert "the test set waits" in cli("train", "job.yaml", "--no-eval")[2] and not results("runs/job", "test")
    assert "test at step 2: loss" in cli("evaluate", "runs/job")[1]
    (result,) = results("runs/job", "test")
    shown = cli("status", "runs/job")[1]
    assert "\ntest: step 2, auc" in shown and shown.count("* best") == 1
    printed = json.loads(cli("train", "job.yaml", "--json")[1])["test"]
    assert (printed["examples"], printed["intervals"]) == (12, result["intervals"]) and "recall" in result["intervals"]
    assert cli("evaluate", "runs/job/export/best/2", "--name", "again", "--data", "root/test.csv")[0] == 0
    assert [item["metrics"] for item in results("runs/job", "again")] == [result["metrics"]]
    before = mp.status("runs/job")["evaluations"]
    assert "eval of model.safetensors" in cli("evaluate", "runs/job/export/best/2", "--data", "root")[1]
    assert mp.status("runs/job")["evaluations"] == before


@pytest.mark.slow
def test_a_served_file_is_recorded_apart_from_the_checkpoints(run):
    own = estimator(run).train(train_data(), 5)
    served = own.export(formats="onnx", input_fn=train_data())
    own.evaluate(eval_data(), name="test")
    models = ModelExporter(own.task, own.config, eval_spec=mp.EvalSpec(eval_data(), name="test"))
    score_file(models, locate(served), "model.onnx", record=True)
    weights, file = sorted(results(run, "test"), key=lambda item: item["created"])
    assert file["settings"]["model"]["what"] == "model.onnx" and file["current"] and not weights["current"]
    assert file["metrics"] == pytest.approx(weights["metrics"], abs=1e-4)

import json
import math
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import milepost as mp

from support import Noisy, Plain, Scripted, crash, estimator, eval_data, exported, on_disk, results, train

SCORES = {5: 0.9, 10: 0.5, 15: 0.6, 20: 0.9}


def spec(*exporters, **settings):
    return mp.EvalSpec(eval_data(), exporters=exporters, **settings)


@pytest.mark.parametrize(
    ("exporter", "score"),
    [
        (mp.BestExporter(metric="score", mode="max"), SCORES.get),
        (mp.BestExporter(metric="score", mode="min"), lambda step: -SCORES[step]),
        (mp.BestExporter(metric="score", mode="max"), lambda step: SCORES[step] - 5),
        (mp.BestExporter(compare_fn=lambda best, current: current["score"] > best["score"]), SCORES.get),
    ],
)
def test_the_best_survives_a_restart_and_the_earlier_wins_a_tie(run, exporter, score):
    for steps in (10, 20):
        _, exports = train(run, Scripted(score), steps, spec(exporter), config={"keep_checkpoint_max": 1})
    assert exported(run, "best") == [5] and on_disk(run) == [20] and mp.status(run)["best"]["eval"]["step"] == 5
    assert mp.load(exports["best"], Scripted(score)).steps == mp.load(run, Scripted(score)).steps == 5
    assert next(estimator(run, Scripted(score)).predict(eval_data())) == 5


@pytest.mark.parametrize(
    "exporter",
    [
        mp.BestExporter(metric="score", mode="max"),
        mp.BestExporter(compare_fn=lambda a, b: b.get("score") > a.get("score")),
    ],
)
def test_nan_neither_wins_nor_blocks(run, exporter):
    train(run, Scripted({5: math.nan, 10: 0.2, 15: math.nan, 20: 0.1}.get), 20, spec(exporter))
    assert exported(run, "best") == [10] and results(run)[0]["metrics"]["score"] is None


def test_results_out_of_order_give_the_exports_of_results_in_order(run):
    task, external = (
        Scripted({5: 0.1, 10: 0.8, 15: 0.5, 20: 0.7}.get),
        spec(mp.BestExporter("best", "score", "max"), when="external"),
    )
    train(run, task, 20, external, config={"keep_checkpoint_max": 1})
    for step in (20, 15, 5, 10):
        mp.evaluate_run(estimator(run, task), external, step=step)
    assert exported(run, "best") == [5, 10] and on_disk(run) == [20]


def test_a_kill_between_scoring_and_exporting_loses_no_export(run, spawn):
    class Dying(mp.BestExporter):
        def export(self, model, path, result):
            os.kill(os.getpid(), 9)

    def job(cls):
        train(run, Scripted(SCORES.get), 20, spec(cls("best", "score", "max")), config={"keep_checkpoint_max": 1})

    assert spawn(lambda: job(Dying)).wait() == -9 and len(results(run)) == 1 and exported(run, "best") == []
    job(mp.BestExporter)
    assert exported(run, "best") == [5]


def test_latest_keeps_the_newest_few_and_final_follows_an_extended_run(run):
    for steps in (13, 23):
        _, exports = train(run, steps=steps, evals=spec(mp.LatestExporter(exports_to_keep=2), mp.FinalExporter()))
        assert exported(run, "final") == [steps]
    assert exported(run, "latest") == [20, 23] and exports["latest"] == str(run / "export/latest/23")


def test_an_export_holds_weights_labels_and_metadata_and_no_training_data(run):
    task = type("Labelled", (Noisy,), {"describe": lambda self: {"labels": ["a", "b", "c"]}})()
    metrics, exports = train(run, task, evals=spec(mp.FinalExporter()), ema_decay=0.5)
    folder = Path(exports["final"])
    assert sorted(os.listdir(folder)) == [
        "manifest.json",
        "metadata.json",
        "model.safetensors",
        "task.json",
        "weights.json",
    ]
    metadata = json.loads((folder / "metadata.json").read_text())
    assert (metadata["labels"], metadata["weights"], metadata["metrics"]) == (["a", "b", "c"], "ema", metrics)
    model = task.build_model()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    assert mp.fingerprint(model) == metadata["fingerprint"] == metrics.result.fingerprint
    assert not mp.load(folder, task).training
    with pytest.raises(mp.ConfigError, match="your own task, Labelled"):
        mp.load(folder)


def test_your_own_exporter_adds_files_and_cannot_spoil_later_results(run, other):
    class Text(mp.Exporter):
        def select(self, results, last_step):
            return [result for result in results if result.step % 10 == 0]

        def export(self, model, path, result):
            (path / "extra").mkdir()
            (path / "extra" / "about.txt").write_text(mp.fingerprint(model))
            model.half()

    assert train(run, steps=25, evals=spec(Text("text")))[0] == train(other, steps=25, evals=spec())[0]
    assert exported(run, "text") == [10, 20]
    estimator(run).export(run / "export/text/10", 10)  # As when it gains a format.
    assert (run / "export/text/10/extra/about.txt").read_text() == results(run)[1]["fingerprint"]


def test_a_failing_exporter_stops_nothing_and_its_checkpoints_wait(run):
    broken = type("Broken", (mp.LatestExporter,), {"export": lambda *arguments: crash()})()
    with pytest.raises(mp.EvaluationError, match="exporter `latest` failed"):
        train(run, steps=15, evals=spec(broken), config={"keep_checkpoint_max": 1})
    assert len(results(run)) == 3 and on_disk(run) == [5, 10, 15] and exported(run, "latest") == []
    mp.evaluate_run(estimator(run), spec(mp.LatestExporter()))
    assert exported(run, "latest") == [5, 10, 15] and on_disk(run) == [15]


def test_changed_data_lets_the_old_best_export_compete_again_and_never_deletes_it(run):
    task, best = Scripted(SCORES.get), mp.BestExporter("best", "score", "max", exports_to_keep=1)
    train(run, task, 15, spec(best), config={"keep_checkpoint_max": 1})
    mp.evaluate_run(estimator(run, task), mp.EvalSpec(eval_data(seed=7), exporters=best))
    assert exported(run, "best") == [5] and [item["step"] for item in results(run) if item["current"]] == [5, 15]
    worse_early = Scripted(lambda step: step)
    _, exports = train(run, worse_early, 20, mp.EvalSpec(eval_data(seed=8), exporters=best))
    assert exported(run, "best") == [5, 20] and exports["best"].endswith("/20")


def test_an_exporter_that_comes_late_takes_the_best_that_is_left_and_repairs_damage(run):
    task, best = Scripted(SCORES.get), mp.BestExporter("best", "score", "max")
    train(run, task, 15, spec(), config={"keep_checkpoint_max": 2})
    path = train(run, task, 15, spec(best), config={"keep_checkpoint_max": 2})[1]["best"]
    os.truncate(f"{path}/model.safetensors", 20)
    assert mp.load(train(run, task, 15, spec(best))[1]["best"], task).steps == 15


def test_a_comparison_function_that_reads_an_unknown_metric_is_refused_before_training(run):
    with pytest.raises(mp.ConfigError, match="There are: loss, accuracy"):
        train(run, evals=spec(mp.BestExporter(compare_fn=lambda a, b: a["acc"] < b["acc"])))
    assert not run.exists()


def test_exporting_by_hand_never_overwrites_a_folder(run, other):
    train(run)
    assert torch.equal(
        mp.load(estimator(run).export(other, 5), Plain())[0].bias, mp.load(run / "checkpoints/5", Plain())[0].bias
    )
    with pytest.raises(mp.ConfigError, match="is not empty"):
        estimator(run).export(other)


def test_the_old_best_survives_being_the_best_for_a_while_on_new_data(run):
    best, config = mp.BestExporter("best", "score", "max", exports_to_keep=1), {"keep_checkpoint_max": 1}
    train(run, Scripted(SCORES.get), 5, spec(best), config=config)
    train(run, Scripted(lambda step: step), 15, mp.EvalSpec(eval_data(seed=7), exporters=best), config=config)
    assert exported(run, "best") == [5, 15]

"""Whole runs on remote stores, against the same runs on a disk."""

import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import milepost as mp
from milepost.evaluate import predictions
from milepost.run import checkpoints
from milepost.run.directory import Run
from milepost.run.ledger import Ending
from milepost.run.logs import events
from milepost.storage.opening import open_files

from support import (
    Noisy,
    Tuned,
    at_step,
    estimator,
    eval_data,
    final,
    on_disk,
    points,
    results,
    scored,
    scores,
    train,
    train_data,
)

DIGITS = Path(__file__).parents[2] / "examples/digits.yaml"


@pytest.mark.parametrize("kind", ["failing", "unconditional", "folders"])
def test_a_run_resumes_from_an_empty_machine_as_on_a_disk(mock, tmp_path, monkeypatch, kind):
    url = f"local://{tmp_path}/remote" if kind == "folders" else mock.url
    mock.conditional = kind == "failing"
    for index in range(100 * (kind == "failing")):
        mock.fail("*", skip=7 * index, after=index % 2 == 0)
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    spec = mp.EvalSpec(eval_data(), exporters=mp.BestExporter())
    for path, stops in ((url, (10, 20)), (tmp_path / "run", (20,))):
        for steps in stops:
            train(path, Noisy(), steps, spec, config={"keep_checkpoint_max": 2})
    assert final(url) == final(tmp_path / "run") and scores(url) == scores(tmp_path / "run")
    assert on_disk(url) == [15, 20] and not list(empty.iterdir())


def test_the_last_checkpoint_is_scored_though_no_listing_shows_it(mock):
    train(mock.url, steps=10, hooks=[at_step(8, lambda ctx: mock.freeze_listings())])
    found = mp.evaluate_run(estimator(mock.url), mp.EvalSpec(eval_data()), follow=True)
    mock.listed = None
    assert 10 in [result.step for result in found["eval"]] and on_disk(mock.url) == [5, 10]


@pytest.mark.parametrize("follow", [True, False])
def test_a_store_without_conditional_writes_takes_one_evaluator_and_refuses_a_second(mock, follow):
    mock.conditional, refusals = False, []
    train(mock.url, evals=mp.EvalSpec(eval_data(), when="external"))

    class Second(mp.Hook):
        def on_result(self, ctx, result):
            with pytest.raises(mp.ConfigError, match=r"without conditional writes.*only one evaluator") as refused:
                mp.evaluate_run(estimator(mock.url), mp.EvalSpec(eval_data()), follow=follow)
            refusals.append(refused)

    mp.evaluate_run(estimator(mock.url), mp.EvalSpec(eval_data(), hooks=[Second()]), follow=not follow)
    assert scored(mock.url) == [5, 10] and len(refusals) == 2


def test_there_a_trainer_that_evaluates_inline_is_the_one_evaluator(mock):
    mock.conditional = False

    def join(ctx):
        with pytest.raises(mp.ConfigError, match="its trainer"):
            mp.evaluate_run(estimator(mock.url), mp.EvalSpec(eval_data()))

    train(mock.url, evals=mp.EvalSpec(eval_data()), hooks=[at_step(7, join)])
    assert scored(mock.url) == [5, 10]


def test_events_cost_bytes_in_proportion_and_tensorboard_reads_them_after_a_rewind(mock, tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_REWRITTEN_BYTES", 500)
    store = open_files(mock.url)
    log, positions = events.EventLog(store, "train"), {}
    for step in range(1, 401):
        log.scalars(step, {"loss": step})
        positions[step] = log.position()
    assert mock.sent < 10 * sum(map(len, mock.objects.values()))
    events.EventLog(store, "train").rewind(positions[333], 333)
    for name in store.list("train"):
        (tmp_path / name).write_bytes(store.read(f"train/{name}"))
    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Scalars("loss")] == list(range(1, 334))


def test_predictions_are_uploaded_once(mock, monkeypatch):
    monkeypatch.setattr(predictions, "_BUFFER_BYTES", 100)
    train(mock.url, steps=5, evals=mp.EvalSpec(eval_data(), save_predictions=True))
    key = results(mock.url)[0]["predictions"].removeprefix("mock://")
    assert [json.loads(line)["index"] for line in mock.objects[key].splitlines()] == list(range(37))
    assert mock.log.count(("PUT", key)) == 1


def test_a_commit_and_a_look_at_the_run_take_few_requests(s3):
    run = Run(s3.url)
    lease = run.claim_training()
    for step in (1, 2, 3):
        s3.log.clear()
        checkpoints.commit(
            run.store, f"checkpoints/{step}", {"task.json": [b"1"], "probe.json": [b"2"]}, fence=lease.fence, step=step
        )
    assert len(s3.log) == 2 + 9
    run.end(Ending(step=3, reason="max_steps"))
    run.ledger()
    s3.log.clear()
    assert list(run.ledger().checkpoints) == [1, 2, 3] and len(s3.log) == 4


def test_every_command_takes_an_s3_url(s3, cli):
    url, other = s3.url, f"{s3.url}-2"
    short = ("-o", "train.max_steps=2", "-o", "run.save_checkpoints_steps=2", "-o", "eval.when=external")
    assert cli("train", DIGITS, "--model-dir", url, *short)[0] == 0
    assert cli("evaluate", url)[0] == 0 and cli("verify", url)[0] == 0
    status = json.loads(cli("status", url, "--json")[1])
    assert [item["path"] for item in status["exports"]] == [f"{url}/export/best/2"]
    assert len(json.loads(cli("predict", url, "sklearn:digits/test", "--json")[1])["predictions"]) == 360
    assert cli("diff", f"{url}/checkpoints/2/model.safetensors", f"{url}/export/best")[0] == 0
    assert cli("train", DIGITS, "--model-dir", other, *short, "-o", "train.max_steps=4", "--resume", url)[0] == 0
    assert on_disk(other) == [4] and cli("diff", url, other)[0] == 1
    assert cli("train", DIGITS, "--model-dir", other, *short, "--overwrite")[0] == 0
    assert final(other) == final(url) and on_disk(other) == [2]


@pytest.mark.slow
def test_loader_workers_a_sidecar_a_warm_start_and_an_export_work_on_s3(s3, run):
    first, second = s3.url, f"{s3.url}-2"
    train(first, steps=5, evals=mp.EvalSpec(eval_data(), when="sidecar"), data=train_data(workers=1))
    train(run, steps=5, evals=mp.EvalSpec(eval_data()))
    assert scores(first) == scores(run)
    train(second, steps=1, pretrain_weights=first)
    train(run / "warm", steps=1, pretrain_weights=run)
    exported, x = estimator(second).export(f"{second}-export"), points().tensors[0]
    task = estimator(run).task
    assert torch.equal(mp.load(exported, task)(x), mp.load(run / "warm", task)(x))


def test_frozen_tensors_are_sent_once(remote, other):
    for steps in (10, 15):
        train(remote.url, Tuned(), steps, mp.EvalSpec(eval_data()), config={"save_frozen_once": True})
    train(other, Tuned(), 15)
    assert final(remote.url) == final(other) and scored(remote.url) == [5, 10, 15]
    assert len({path.partition("?")[0] for verb, path in remote.log if verb == "PUT" and "frozen_tensors" in path}) == 1

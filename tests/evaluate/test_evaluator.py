import gc
import os
import signal
import time

import psutil
import pytest
import torch
import torchmetrics

import milepost as mp

from support import (
    Augmented,
    Call,
    Noisy,
    Plain,
    Scripted,
    at_step,
    crash,
    estimator,
    eval_data,
    flip_byte,
    on_disk,
    points,
    results,
    scored,
    scores,
    task_with,
    train,
    train_data,
    tree,
    wait_until,
)

EXTERNAL = mp.EvalSpec(eval_data(), when="external")


def watched(function, **settings):
    return mp.EvalSpec(eval_data(), hooks=[Call(start=function)], **settings)


def logging_to(file, secs=0.0):
    def note(ctx):
        with open(file, "a") as log:
            log.write(f"{os.getpid()} {ctx.step}\n")
        time.sleep(secs)

    return note


def begun(file):
    return [tuple(map(int, line.split())) for line in file.read_text().splitlines()]


def test_a_slow_evaluator_killed_twice_gives_21_of_21_one_result_equal_to_the_inline_one(run, other, spawn, tmp_path):
    train(other, Noisy(), 105, mp.EvalSpec(eval_data()))
    log = tmp_path / "log"

    def evaluator():
        return spawn(lambda: mp.evaluate_run(estimator(run, Noisy()), watched(logging_to(log, 0.3)), follow=True))

    process = evaluator()
    wait_until(lambda: "waiting" in process.output and str(run) in process.output)
    pace = Call(after_step=lambda ctx: time.sleep(0.02))
    trainer = spawn(lambda: train(run, Noisy(), 105, EXTERNAL, hooks=[pace], config={"keep_checkpoint_max": 2}))
    for step in (15, 50):
        wait_until(lambda step=step: any(reached >= step for _, reached in begun(log)))
        process.kill()
        process = evaluator()
    assert trainer.wait() == 0 and process.wait() == 0
    assert len(scores(run)) == 21 and scores(run) == scores(other)
    steps = [step for _, step in begun(log)]
    assert steps == sorted(steps) and len(steps) <= 21 + 2
    assert sorted(os.listdir(run / "checkpoints")) == ["100", "105"] and not os.listdir(run / "leases")


def test_two_evaluators_share_a_backlog_and_compute_nothing_twice(run, spawn, tmp_path):
    train(run, steps=100, evals=EXTERNAL, config={"keep_checkpoint_max": 1})
    log = tmp_path / "log"

    def together(ctx):
        logging_to(log)(ctx)
        wait_until(lambda: len({pid for pid, _ in begun(log)}) == 2)

    processes = [spawn(lambda: mp.evaluate_run(estimator(run), watched(together), follow=True)) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(step for _, step in begun(log)) == scored(run) == list(range(5, 101, 5))
    assert on_disk(run) == [100]


def test_retention_waits_for_an_evaluator_that_has_not_started_and_status_shows_the_backlog(run):
    train(run, steps=23, evals=EXTERNAL, config={"keep_checkpoint_max": 1})
    status = mp.status(run)
    assert [entry["step"] for entry in status["backlog"]] == on_disk(run) == [5, 10, 15, 20, 23]
    files = [file for file in run.glob("checkpoints/*/*") if file.name != "manifest.json"]
    assert status["backlog_bytes"] == sum(file.stat().st_size for file in files)
    mp.evaluate_run(estimator(run), EXTERNAL, step=15)
    assert scored(run) == [15] and on_disk(run) == [5, 10, 15, 20, 23]  # It is the best so far.
    mp.evaluate_run(estimator(run), EXTERNAL, step=20)
    assert on_disk(run) == [5, 10, 20, 23]
    mp.evaluate_run(estimator(run), EXTERNAL)
    assert scored(run) == [5, 10, 15, 20, 23] and on_disk(run) == [23]


def test_training_on_without_an_evaluation_keeps_only_what_was_already_owed(run):
    train(run, evals=EXTERNAL)
    estimator(run, keep_checkpoint_max=1).train(train_data(), 30)
    assert on_disk(run) == [5, 10, 30]


def test_a_checkpoint_that_is_being_read_survives_the_clean_up(run):
    def train_on(ctx):
        estimator(run, keep_checkpoint_max=1).train(train_data(), 40)
        assert on_disk(run) == [10, 40]

    train(run)
    assert estimator(run).evaluate(eval_data(), hooks=[Call(start=train_on)]).result.step == 10


def test_a_finished_backlog_is_not_computed_again_at_any_batch_size(run):
    train(run, evals=mp.EvalSpec(eval_data()))
    before = tree(run / "results")
    mp.evaluate_run(estimator(run), mp.EvalSpec(eval_data(batch_size=3), hooks=[Call(start=crash)], when="after"))
    assert tree(run / "results") == before


def one_example_changed():
    dataset = Augmented()
    dataset.y[23] = (dataset.y[23] + 1) % 3
    return mp.Batches(dataset, 16)


@pytest.mark.parametrize(
    ("task", "change"),
    [
        (Plain(), {"input_fn": one_example_changed}),
        (Plain(), {"steps": 1}),
        (Plain(), {"weights": "raw"}),
        (Plain(), {"precision": "bf16"}),
        (task_with(build_metrics=lambda self: {"accuracy": type(Plain().build_metrics()["accuracy"])(3)}), {}),
    ],
)
def test_changed_data_or_settings_never_reuse_an_old_result(run, task, change):
    spec = {"input_fn": lambda: mp.Batches(Augmented(), 16)}
    train(run, evals=mp.EvalSpec(**spec), ema_decay=0.5)
    old = scores(run)
    new = mp.evaluate_run(estimator(run, task), mp.EvalSpec(**spec | change))["eval"]
    assert [result.step for result in new] == [5, 10] and new[1].metrics != old[1][1]
    assert sorted(result["current"] for result in results(run)) == [False, False, True, True]


def test_a_streams_identity_is_its_examples_and_not_its_batches(run):
    train(run, evals=mp.EvalSpec(lambda: list(eval_data()())))
    mp.evaluate_run(estimator(run), mp.EvalSpec(lambda: list(eval_data(batch_size=5)())))
    assert scored(run) == [5, 10]


def test_a_new_evaluation_can_be_run_over_a_finished_run(run):
    train(run, evals=mp.EvalSpec(eval_data()))
    mp.evaluate_run(estimator(run), mp.EvalSpec(eval_data(seed=9), name="test"))
    assert scored(run, "test") == scored(run) == [5, 10]


def test_scoring_other_data_by_hand_does_not_disturb_the_runs_own_evaluation(run):
    train(run, evals=mp.EvalSpec(eval_data()))
    estimator(run).evaluate(eval_data(seed=9))
    assert [(result["step"], result["current"]) for result in results(run)] == [(5, True), (10, True), (10, False)]


def test_latest_only_records_what_it_skipped(run):
    train(
        run, steps=23, evals=mp.EvalSpec(eval_data(), when="after", latest_only=True), config={"keep_checkpoint_max": 1}
    )
    assert scored(run) == on_disk(run) == [23]
    assert [(skip["step"], skip["reason"]) for skip in mp.status(run)["skips"]] == [
        (s, "latest_only") for s in (5, 10, 15, 20)
    ]


def test_a_skipped_checkpoint_that_is_still_there_can_be_scored_later(run):
    latest = mp.EvalSpec(eval_data(), when="after", latest_only=True)
    train(run, steps=20, evals=latest)
    mp.evaluate_run(estimator(run), latest, step=10)
    mp.evaluate_run(estimator(run), latest)
    assert scored(run) == [10, 20]
    with pytest.raises(mp.EvaluationError, match="step 5"):
        mp.evaluate_run(estimator(run), watched(lambda ctx: crash() if ctx.step == 5 else None, max_attempts=1))
    mp.evaluate_run(estimator(run), latest)
    assert scored(run) == [5, 10, 15, 20] and not mp.status(run)["skips"]


def test_a_checkpoint_that_keeps_failing_blocks_nothing_and_can_be_retried(run):
    attempts = []
    failing = watched(lambda ctx: (attempts.append(ctx.step), crash() if ctx.step == 10 else None))
    with pytest.raises(mp.EvaluationError, match="no result for step 10: Crash"):
        train(run, steps=20, evals=failing, config={"keep_checkpoint_max": 1})
    assert attempts == [5, 10, 10, 10, 15, 20] and scored(run) == [5, 15, 20] and on_disk(run) == [10, 20]
    assert [(item["step"], item["attempts"], item["final"]) for item in mp.status(run)["failures"]] == [(10, 3, True)]
    with pytest.raises(mp.EvaluationError):
        mp.evaluate_run(estimator(run), mp.EvalSpec(eval_data()), follow=True)
    mp.evaluate_run(estimator(run), mp.EvalSpec(eval_data()))
    assert scored(run) == [5, 10, 15, 20] and on_disk(run) == [20] and not mp.status(run)["failures"]


def test_data_that_breaks_after_the_trial_fails_evaluations_and_not_training(run):
    class Holed(Augmented):
        def __getitem__(self, index):
            return crash() if index == 36 else super().__getitem__(index)

    with pytest.raises(mp.EvaluationError, match="steps 5, 10"):
        train(run, evals=mp.EvalSpec(lambda: mp.Batches(Holed(), 4), max_attempts=1), config={"keep_checkpoint_max": 1})
    train(run, evals=mp.EvalSpec(lambda: mp.Batches(Augmented(), 4)))
    assert scored(run) == [5, 10]


def test_a_damaged_checkpoint_fails_alone(run):
    train(run, steps=15, evals=EXTERNAL)
    flip_byte(run / "checkpoints/5/model.safetensors")
    os.truncate(run / "checkpoints/10/manifest.json", 20)
    with pytest.raises(mp.EvaluationError, match=r"steps 5, 10: .*5/model.safetensors does not match its checksum"):
        mp.evaluate_run(estimator(run), EXTERNAL)
    assert scored(run) == [15]


def test_a_checkpoint_that_kills_its_evaluators_is_given_up(run, spawn):
    train(run, steps=15, evals=EXTERNAL)
    deadly = watched(lambda ctx: os.kill(os.getpid(), 9) if ctx.step == 10 else None, max_attempts=2)
    codes = [spawn(lambda: mp.evaluate_run(estimator(run), deadly, follow=True)).wait() for _ in range(5)]
    assert codes == [-9, -9, -9, -9, 1]
    assert scored(run) == [5, 15] and mp.status(run)["failures"][0]["cause"] == "died"


def test_a_follower_drains_and_then_gives_up_on_a_dead_trainer(run, spawn):
    trainer = spawn(lambda: train(run, steps=50, evals=EXTERNAL, hooks=[at_step(12, lambda ctx: time.sleep(600))]))
    wait_until(lambda: on_disk(run) == [5, 10])
    follower = spawn(lambda: mp.evaluate_run(estimator(run), EXTERNAL, follow=True, timeout_secs=0.5))
    wait_until(lambda: scored(run) == [5, 10])
    assert sorted(role["role"] for role in mp.status(run)["roles"]) == ["evaluator", "trainer"]
    trainer.kill()
    assert follower.wait() == 1 and "nobody is training it" in follower.output


def test_a_follower_takes_a_first_checkpoint_that_comes_between_two_of_its_listings(run, monkeypatch):
    train(run, steps=5, evals=EXTERNAL)
    (run / "ended.json").unlink()
    listdir, first = os.listdir, iter([True])
    monkeypatch.setattr(
        os, "listdir", lambda path: [] if path == f"{run}/checkpoints" and next(first, False) else listdir(path)
    )
    with pytest.raises(mp.MilepostError, match="nobody is training it"):
        mp.evaluate_run(estimator(run), EXTERNAL, follow=True, timeout_secs=0)
    assert scored(run) == [5]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's /proc")
def test_a_scored_checkpoint_is_let_go_without_the_garbage_collector(run):
    gc.disable()
    try:
        train(run, evals=mp.EvalSpec(eval_data()))
        assert not [mapped.path for mapped in psutil.Process().memory_maps() if mapped.path.startswith(str(run))]
    finally:
        gc.enable()


def test_a_follower_outlasts_a_pre_emption(run, spawn):
    with pytest.raises(mp.Interrupted):
        train(run, steps=20, evals=EXTERNAL, hooks=[at_step(7, lambda ctx: os.kill(os.getpid(), signal.SIGTERM))])
    follower = spawn(lambda: mp.evaluate_run(estimator(run), EXTERNAL, follow=True))
    wait_until(lambda: "nobody is training it" in follower.output)
    train(run, steps=20, evals=EXTERNAL)
    assert follower.wait() == 0 and scored(run) == [5, 7, 10, 15, 20]


@pytest.mark.parametrize(
    ("timing", "expected"), [("start_delay_secs", [23] * 5), ("throttle_secs", [5, 23, 23, 23, 23])]
)
def test_a_delay_or_throttle_longer_than_the_run_postpones_and_loses_nothing(run, timing, expected):
    trained_to = []
    spec = watched(lambda ctx: trained_to.append(max(on_disk(run))), **{timing: 600})
    train(run, steps=23, evals=spec, config={"keep_checkpoint_max": 1})
    assert trained_to == expected and scored(run) == [5, 10, 15, 20, 23]


def test_a_full_backlog_pauses_training_until_an_evaluator_comes(run, spawn):
    spec = mp.EvalSpec(eval_data(), when="external", max_backlog=2)
    trainer = spawn(lambda: train(run, steps=30, evals=spec))
    wait_until(lambda: "training pauses at step 15" in trainer.output)
    assert on_disk(run) == [5, 10]
    sizes = []
    mp.evaluate_run(estimator(run), watched(lambda ctx: sizes.append(len(mp.status(run)["backlog"]))), follow=True)
    assert trainer.wait() == 0 and len(scored(run)) == 6 and max(sizes) == 2


def test_a_full_backlog_can_skip_the_oldest_with_a_record(run):
    spec = mp.EvalSpec(eval_data(), when="external", max_backlog=2, on_backlog="skip")
    train(run, steps=30, evals=spec, config={"keep_checkpoint_max": 1})
    assert on_disk(run) == [25, 30] and [skip["step"] for skip in mp.status(run)["skips"]] == [5, 10, 15, 20]


def test_the_best_k_and_periodic_checkpoints_are_kept(run):
    spec = mp.EvalSpec(eval_data(), keep_best=mp.KeepBest("score", "max", count=2))
    config = {"keep_checkpoint_max": 1, "keep_checkpoint_every_n_steps": 28}
    train(run, Scripted(lambda step: -abs(step - 11)), 50, spec, config=config)
    assert on_disk(run) == [10, 15, 30, 50]


def test_early_stopping_halts_at_one_step_whatever_restarts_and_stays_finished(run):
    task = Scripted(lambda step: min(step, 10))
    spec = mp.EvalSpec(eval_data(), early_stopping=mp.EarlyStopping("score", "max", patience=3))
    for step in (12, 17):
        with pytest.raises(mp.Interrupted):
            train(run, task, 100, spec, hooks=[at_step(step, lambda ctx: os.kill(os.getpid(), signal.SIGTERM))])
    for steps in (100, 200):
        train(run, task, steps, spec)
        ending = mp.status(run)["ending"]
        assert (ending["step"], ending["detail"]) == (25, "eval: score did not improve from step 10 to step 25")


def test_an_external_evaluator_stops_the_trainer(run, spawn):
    task = Scripted(lambda step: step)
    spec = mp.EvalSpec(eval_data(), when="external", early_stopping=mp.EarlyStopping("score", "max", threshold=15))
    trainer = spawn(lambda: train(run, task, None, spec, hooks=[Call(after_step=lambda ctx: time.sleep(0.02))]))
    mp.evaluate_run(estimator(run, task), spec, follow=True)
    assert trainer.wait() == 0 and scored(run) == on_disk(run)
    assert mp.status(run)["ending"]["detail"] == "eval: score reached 15.0 at step 15"


def test_a_whole_run_works_on_a_store_that_is_no_disk(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    spec = mp.EvalSpec(eval_data(), exporters=mp.BestExporter(), save_predictions=True)
    for path in (url, tmp_path / "run"):
        for steps in (7, 20):
            _, exports = train(path, Noisy(), steps, spec, config={"keep_checkpoint_max": 2})
        assert exports["best"].startswith(f"{path}/export/best/")
    assert scores(url) == scores(tmp_path / "run") and on_disk(url) == [15, 20]
    x = points().tensors[0]
    assert torch.equal(mp.load(url, Noisy())(x), mp.load(tmp_path / "run", Noisy())(x))


def test_neither_other_data_nor_a_new_name_costs_the_best_checkpoint(run):
    rule, config = mp.KeepBest("score", "max"), {"keep_checkpoint_max": 1}
    train(run, Scripted(lambda step: -step), 15, mp.EvalSpec(eval_data(), keep_best=rule), config=config)
    task = Scripted(lambda step: step)
    mp.evaluate_run(estimator(run, task, on_mismatch="warn"), mp.EvalSpec(eval_data(seed=3)))
    assert on_disk(run) == [5, 15]
    train(run, task, 30, mp.EvalSpec(eval_data(), name="renamed"), config=config)
    assert on_disk(run) == [5, 15, 30]


def test_a_change_inside_a_collection_of_metrics_is_a_change(run):
    def task(top_k):
        accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, top_k=top_k)
        return task_with(build_metrics=lambda self: {"all": torchmetrics.MetricCollection({"a": accuracy.clone()})})

    found = [train(run, task(top_k), 5, mp.EvalSpec(eval_data()))[0]["a"] for top_k in (1, 1, 2)]
    assert found[0] == found[1] < found[2] and scored(run) == [5, 5]


def test_a_tracker_that_is_down_is_reported_and_fails_no_evaluation(run, caplog):
    train(run, evals=mp.EvalSpec(eval_data(), hooks=[Call(on_result=lambda ctx, result: crash())]))
    assert scored(run) == [5, 10] and "on_result failed at step 5" in caplog.text and not list(run.rglob("*failure*"))

import numpy as np
import pytest

import milepost as mp

from support import eval_data, train


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mp.TrainSpec([1, 2]), "input_fn must be callable"),
        (lambda: mp.TrainSpec(list, 0), "max_steps must be greater than 0"),
        (lambda: mp.TrainSpec(list, True), "max_steps must be a whole number"),
        (lambda: mp.TrainSpec(list, "10"), "max_steps must be a whole number"),
        (lambda: mp.TrainSpec(list, hooks=[print]), "hooks must be an instance of Hook"),
        (lambda: mp.TrainSpec(list, ema_decay=1), "ema_decay must be less than 1"),
        (lambda: mp.TrainSpec(list, clip_norm=float("nan")), "clip_norm must be"),
        (lambda: mp.TrainSpec(list, precision="half"), "'fp32', 'bf16' or 'fp16'"),
        (
            lambda: mp.TrainSpec(list, optimizer={"name": "adam", "momentum": 0.9}),
            "optimizer.momentum is not a setting of adam",
        ),
        (lambda: mp.EvalSpec(list, steps=-1), "steps must be greater than 0"),
        (lambda: mp.EvalSpec(list, throttle_secs=-1), "throttle_secs must be greater than or equal to 0"),
        (lambda: mp.EvalSpec(list, name="../up"), "name must be at most 64 letters"),
        (lambda: mp.EvalSpec(list, memory_limit="lots"), "such as 2048MB"),
        (lambda: mp.EvalSpec(list, exporters=[mp.BestExporter("a"), mp.LatestExporter("a")]), "different names"),
        (lambda: mp.EvalSpec(list, when="after", early_stopping=mp.EarlyStopping(patience=1)), "`after` gives none"),
        (lambda: mp.BestExporter(metric="score"), "mode is required"),
        (lambda: mp.RunConfig(save_checkpoints_steps=1, save_checkpoints_secs=1), "cannot be set beside"),
        (lambda: mp.RunConfig(device="gpu"), "device must be auto, cpu"),
        (lambda: mp.Batches([1], 2, micro_batches=3), "must not exceed batch_size"),
        (lambda: mp.Batches([1, 2], weights=[1]), "one number for each"),
        (lambda: mp.Estimator(mp.Task), "instance of a Task subclass"),
    ],
)
def test_a_wrong_setting_is_refused_when_it_is_built(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_whole_numbers_may_come_from_numpy_or_in_exponent_form():
    assert [mp.TrainSpec(list, steps).max_steps for steps in (np.int64(5), 1e3)] == [5, 1000]
    assert (
        mp.RunConfig(memory_limit="1.5 GB").memory_bytes
        == mp.RunConfig(memory_limit="1536MiB").memory_bytes
        == 3 * 2**29
    )


def test_two_evaluations_cannot_share_a_name(run):
    with pytest.raises(mp.ConfigError, match="two evaluations have the name eval"):
        train(run, evals=[mp.EvalSpec(eval_data()), mp.EvalSpec(eval_data())])


def test_every_public_name_can_be_imported():
    assert all(getattr(mp, name).__name__ == name for name in mp.__all__)

"""Run with `make test-gpu`."""

import time

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.state.snapshot import Staging

from support import Augmented, Call, Noisy, estimator, eval_data, final, points, results, task_with, train, train_data

pytestmark = pytest.mark.gpu
CUDA = {"device": "cuda"}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resuming_is_exact_and_the_proof_holds_there_and_on_the_cpu(run, other, precision):
    settings = {"config": CUDA, "precision": precision, "ema_decay": 0.9}
    evals = [mp.EvalSpec(eval_data(), name="cuda"), mp.EvalSpec(eval_data(), name="cpu", device="cpu")]
    train(other, Noisy(), 20, **settings)
    for steps in (7, 20):
        metrics, _ = train(run, Noisy(), steps, evals, **settings)
    assert final(run) == final(other) and metrics["cpu"] == pytest.approx(metrics["cuda"], abs=1e-4)
    assert "probe" in metrics["cpu"].result.checks and not metrics["cuda"].result.notes


@pytest.mark.parametrize("kind", ["tensors", "tensors on the card", "examples", "stream"])
@pytest.mark.parametrize(
    "settings", [{}, {"precision": "bf16", "clip_norm": 1.0, "ema_decay": 0.9}], ids=["plain", "clipped"]
)
def test_the_loop_does_not_wait_for_the_device_between_log_lines(run, kind, settings):
    """torch raises at any wait while the hook watches, which is from one log line up to the step of the next."""
    data = {
        "tensors": train_data(micro_batches=2),
        "tensors on the card": lambda: mp.Batches(tuple(column.cuda() for column in points().tensors), 8),
        "examples": lambda: mp.Batches(Augmented(64), 8),
        "stream": lambda: list(mp.Batches(points(), 8)),
    }[kind]

    def watch(ctx):
        ctx.log("own", ctx.loss)
        torch.cuda.set_sync_debug_mode("error" if 20 < ctx.step < 39 else "default")
        time.sleep(0.05)  # So that the loop also polls the run while it is watched.

    config = {**CUDA, "save_checkpoints_steps": 1000, "log_step_count_steps": 20, "save_summary_steps": 20}
    train(run, Noisy(), 7, data=data, config=config, **settings)  # The looks must fall on log lines after a resume too.
    try:
        train(run, Noisy(), 40, data=data, config=config, hooks=[Call(after_step=watch)], **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert final(run)[0] == 40


def test_a_save_goes_through_pinned_buffers_that_are_reused():
    staging, tensors = Staging(), {"w": torch.randn(64, 8, 3, 3, device="cuda").to(memory_format=torch.channels_last)}
    first = staging.copy("raw", tensors)["w"]
    tensors["w"].add_(1)
    second = staging.copy("raw", tensors)["w"]
    assert second.is_pinned() and second.data_ptr() == first.data_ptr() and torch.equal(second, tensors["w"].cpu())


def test_an_evaluation_stays_within_its_limit_and_gives_the_memory_back(run):
    class Hungry(nn.Linear):
        def forward(self, x):
            if not self.training:
                torch.empty(len(x), 2**22, device=x.device)
            return super().forward(x)

    task = task_with(build_model=lambda self: Hungry(8, 3))
    train(run, task, config=CUDA)
    before, sizes = torch.cuda.memory_reserved(), []
    hook = Call(after_step=lambda ctx: sizes.append(len(ctx.batch[0])))
    estimator(run, task, **CUDA).evaluate(eval_data(301, 128), memory_limit="400MB", hooks=[hook])
    assert max(sizes) == 16 and results(run)[0]["examples"] == 301 and torch.cuda.memory_reserved() <= before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a card for each rank")
@pytest.mark.parametrize("distribute", ["ddp", "fsdp"])
def test_two_cards_with_sync_bn_match_one(run, other, jobs, distribute):
    def program(path):
        task = task_with(build_model=lambda _: nn.Sequential(nn.Linear(8, 3, bias=False), nn.BatchNorm1d(3)))
        for steps in (7, 20):
            config = {**CUDA, "train_distribute": distribute}
            metrics, _ = train(path, task, steps, mp.EvalSpec(eval_data()), config=config, sync_bn=True, ema_decay=0.9)
        return metrics

    assert jobs.run(2, lambda: program(run))[0] == pytest.approx(program(other), abs=1e-4)

"""Run with `make test-gpu`."""

import pytest
import torch
from torch import nn

import milepost as mp

from support import Call, Noisy, estimator, eval_data, final, results, task_with, train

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

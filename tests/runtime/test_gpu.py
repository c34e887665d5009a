"""What only CUDA has: pinned memory, its kernels and NCCL. `make test-gpu` runs these and more."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import milepost as mp
from milepost.runtime import devices
from milepost.runtime.distributed import sharding
from milepost.runtime.distributed.group import Group
from milepost.state.snapshot import Staging
from milepost.train import buckets

from support import eval_data, results, task_with, train

CUDA = {"device": "cuda"}
ALSO_THE_CPU = pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.mark.gpu
def test_a_save_goes_through_pinned_buffers_that_are_reused():
    staging, tensors = Staging(), {"w": torch.randn(64, 8, 3, 3, device="cuda").to(memory_format=torch.channels_last)}
    first = staging.copy("raw", tensors)["w"]
    tensors["w"].add_(1)
    second = staging.copy("raw", tensors)["w"]
    assert second.is_pinned() and second.data_ptr() == first.data_ptr() and torch.equal(second, tensors["w"].cpu())


@pytest.mark.gpu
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


@ALSO_THE_CPU
def test_atomics_and_tf32_raise_no_alarm(spawn, run, name):
    class Scattered(nn.Module):
        def __init__(self):
            super().__init__()
            self.nodes, self.head = nn.Conv1d(1, 64, 1), nn.Linear(64, 3)

        def forward(self, x):
            values = self.nodes(x.repeat(1, 64)[:, None].cumsum(2)).transpose(1, 2).flatten(0, 1) / 512
            owners = torch.arange(len(values), device=x.device) // 512
            return self.head(values.new_zeros(len(x), 64).index_add_(0, owners, values))

    def program():
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
        task, config = task_with(build_model=lambda _: Scattered()), {"device": name, "save_checkpoints_steps": 1}
        train(run, task, 2 if name == "cpu" else 50, mp.EvalSpec(eval_data(4)), config=config)
        assert mp.load(run, task) and torch.backends.cudnn.benchmark

    process = spawn(program)
    assert process.wait(200) == 0, process.output
    assert {result["checks"][-1] for result in results(run)} == {"probe"}


@ALSO_THE_CPU
def test_one_rank_sums_and_gathers_for_fsdp_over_the_devices_own_collectives(spawn, name):
    def program():
        devices.select(device := devices.choose_device(name))
        dist.init_process_group(devices.backend(device), store=dist.HashStore(), rank=0, world_size=1)
        group, x = Group(channel=dist.new_group(backend="gloo")), torch.randn(4, 8, device=device)
        group.gradients, buckets.BUCKET_BYTES = dist.new_group(), 64
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3), nn.Linear(3, 3)).to(device)
        alone, sharded = copy.deepcopy(model), copy.deepcopy(model)
        alone[:2](x).sum().backward()
        merged = buckets.Buckets(list(model.parameters()), device, 1, group)
        for _ in range(2):
            model.zero_grad(), merged.arm(), model[:2](x).sum().backward()
            assert merged.reduce(torch.full((1,), 7.0, device=device)).tolist() == [7]
            torch.testing.assert_close(*([item.grad for item in own.parameters()] for own in (model, alone)))
        sharding.shard(sharded, None, group, device)
        with sharding.gathering_in(sharded, torch.bfloat16):
            sharding.call(sharded, lambda: sharded[1](sharded[0](x)).sum()).backward()
        torch.testing.assert_close(sharding.whole(sharded[0].weight.grad), alone[0].weight.grad, atol=0.05, rtol=0.05)
        dist.destroy_process_group()

    process = spawn(lambda: (os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"), program()))
    assert process.wait(200) == 0, process.output

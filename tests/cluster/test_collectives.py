"""What the ranks send, in which order, and who may be a rank."""

import copy
import pathlib
import socket

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn

import milepost as mp
from milepost.launch import job
from milepost.launch.ray_client import visible_cards
from milepost.runtime import devices
from milepost.runtime.distributed import joining, sharding, sockets
from milepost.runtime.distributed.environment import find_placement
from milepost.runtime.distributed.group import ALONE
from milepost.train import buckets

from jobs import rank
from support import Call, eval_data, on_disk, points, task_with, train


class Exchange(torch.autograd.Function):
    """As SyncBatchNorm: a collective on the default group in each pass."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(torch.zeros(4))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(torch.zeros(4))
        return gradient


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.branch = nn.Linear(8, 400), nn.Linear(400, 400), nn.Linear(400, 400)

    def forward(self, x):
        hidden = self.second(Exchange.apply(self.first(x)) if self.training else self.first(x))
        return (self.branch(hidden) if rank() == 0 else hidden)[:, :3]


def test_a_models_own_collectives_meet_neither_a_bucket_nor_a_chief_that_is_alone(run, jobs):
    def program():
        def collate(examples):  # No probe can hold a path.
            return [*torch.utils.data.default_collate(examples), [pathlib.Path("a")] * len(examples)]

        buckets.BUCKET_BYTES = 2**16
        task = task_with(build_model=lambda self: Branching())
        train(run, task, 3, data=lambda: mp.Batches(points(), 8, collate_fn=collate))

    jobs.run(2, program)
    assert on_disk(run) == [3]


def test_an_unused_layer_holds_no_bucket_back_and_is_summed_once_it_is_used(jobs):
    def program():
        def loss(model, own, late):
            x = model[0](torch.full((1, 4), own + 1.0))
            return model[1](model[2](x) if late and own else x).sum()

        torch.manual_seed(0)
        buckets.BUCKET_BYTES, cpu, early = 64, torch.device("cpu"), []
        model = nn.ModuleList([nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 4)])
        alone = copy.deepcopy(model)
        with joining.joined(find_placement(), cpu, 30, 30) as group:
            merged = buckets.Buckets(list(model.parameters()), cpu, 1, group)
            for late in (False, False, True, False, False):
                model.zero_grad(), alone.zero_grad(), merged.arm()
                loss(model, rank(), late).backward()
                early.append(len(merged._sent))
                merged.reduce(torch.zeros(1))
                (loss(alone, 0, late) + loss(alone, 1, late)).backward()
                torch.testing.assert_close(*([item.grad for item in own.parameters()] for own in (model, alone)))
        return early

    assert jobs.run(2, program) == [[0, 3, 3, 0, 3]] * 2


def test_fsdp_gathers_in_the_training_precision_and_the_probe_in_full(run, jobs):
    if not hasattr(dist.fsdp.FSDPModule, "set_custom_all_gather"):
        pytest.skip("this torch's FSDP has one way to gather")

    def program():
        name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
        gather, sent, in_steps = getattr(dist, name), [], set()
        setattr(dist, name, lambda out, own, **more: (sent.append(own.dtype), gather(out, own, **more))[1])
        hook = Call(before_step=lambda _: sent.clear(), after_step=lambda _: in_steps.update(sent))
        evals, config = mp.EvalSpec(eval_data()), {"train_distribute": "fsdp", "eval_distribute": "chief"}
        metrics, _ = train(run, steps=6, evals=evals, hooks=[hook], precision="bf16", config=config)
        assert rank() or ("probe" in metrics.result.checks and not metrics.result.notes)
        return in_steps

    assert jobs.run(2, program) == [{torch.bfloat16}] * 2


def test_a_torch_that_cannot_shard_on_cpus_is_refused_in_words(monkeypatch):
    monkeypatch.delattr(torch.cpu.Stream, "record_event", raising=False)
    with pytest.raises(mp.ConfigError, match="does not run on CPUs"):
        sharding.shard(nn.Linear(2, 2), None, ALONE, torch.device("cpu"))


def test_more_ranks_than_cards_are_refused_in_words(run, jobs):
    def program():
        card = type("Card", (), {"uuid": "GPU-7"})
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
        torch.cuda.get_device_properties = lambda device: card
        train(run, config={"device": "cuda"})

    for process in jobs.ranks(2, program):
        assert process.wait() == 2 and "rank 0, rank 1 would share one card (GPU-7 on" in process.output, process.output
    assert not run.exists()


@pytest.mark.parametrize(("bound", "seen", "threads"), [("4", 4, 4), ("4", 64, 4), ("", 16, 4)])
def test_cores_that_slurm_has_divided_are_not_divided_again(monkeypatch, bound, seen, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: seen)
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_STEP_NODELIST": "a"}
    place = find_placement({**step, "SLURM_PROCID": "1", "SLURM_CPUS_PER_TASK": bound})
    assert job.localized(mp.RunConfig(device="cpu"), [], place)[0].threads == threads


def test_a_role_waits_for_its_own_name(monkeypatch):
    answers = [socket.gaierror(-2, "unknown"), socket.gaierror(-2, "unknown"), (socket.AF_INET, "127.0.0.1")]

    def resolve(host):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer

    monkeypatch.setattr(sockets, "resolve", resolve)
    with pytest.raises(mp.PeerError, match="its own name, pod-0, to resolve"):
        sockets.await_name("pod-0", sockets.Deadline(0, "worker 0"))
    sockets.await_name("pod-0", sockets.Deadline(60, "worker 0"))
    assert not answers


def test_ray_trainers_see_their_own_card_first_and_then_their_hosts_others():
    assert visible_cards(["2", "0,1", "2", ""], ["a", "a", "b", "b", "evaluator"]) == ["2,0,1", "0,1,2", "2", ""]


def test_each_kind_of_device_has_its_collectives():
    found = [devices.backend(torch.device(kind)) for kind in ("cpu", "cuda", "mps")]
    assert found == ["gloo", "cpu:gloo,cuda:nccl", None]

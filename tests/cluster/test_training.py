import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import milepost as mp
from milepost.run.locate import locate
from milepost.runtime.precision import is_native
from milepost.state.pretrained import read_weights

from jobs import close, rank, succeeded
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
    final,
    fingerprints,
    on_disk,
    points,
    results,
    scores,
    task_with,
    train,
    train_data,
    tree,
    wait_until,
)

BOTH = pytest.mark.parametrize("distribute", ["ddp", "fsdp"])


def weights(path, kind="raw"):
    return read_weights(locate(path, "latest"), kind)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(5, 5)

    def forward(self, x):
        return x + self.inner(x).tanh()


class Deep(nn.Module):
    """Blocks, a tied weight, a layer that nothing uses, and rows that do not divide among the ranks."""

    def __init__(self):
        super().__init__()
        self.first, self.spare, self.last = nn.Linear(8, 5), nn.Linear(2, 1), nn.Linear(5, 3)
        self.blocks, self.twin = nn.ModuleList([Block(), Block()]), nn.Linear(8, 5)
        self.twin.weight = self.first.weight

    def features(self, x):
        x = self.first(x) + self.twin(x.flip(1))
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.last(self.features(x))


class Counted(Plain):
    """Only some examples have a target, so the ranks' counts differ, and are sometimes 0."""

    def build_model(self):
        return Deep()

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)

    def loss(self, model, batch):
        losses = F.cross_entropy(model.last(model.features(batch[0])), batch[1], reduction="none")
        valid = batch[0][:, 7] > 0.3
        return mp.Loss((losses * valid).sum(), valid.sum(), {"half": (losses * valid).sum() / 2})


@BOTH
@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 1), (3, 2)])
def test_several_ranks_make_the_updates_of_one_process(run, other, jobs, distribute, ranks, micro_batches):
    def program(path):
        logged = []
        hook = Call(after_step=lambda ctx: logged.append({key: float(item) for key, item in ctx.outputs.items()}))
        # The last batch of each epoch has a single example, which leaves all ranks but one without a share.
        data = lambda: mp.Batches(points(37), 12, shuffle=True, micro_batches=micro_batches)  # noqa: E731
        settings = {"clip_norm": 0.5, "ema_decay": 0.9, "hooks": [hook], "config": {"train_distribute": distribute}}
        return train(path, Counted(), 12, mp.EvalSpec(eval_data()), data, **settings)[0], logged

    metrics, logged = program(other)
    found = jobs.run(ranks, lambda: program(run))
    assert close(weights(run), weights(other)) and close(weights(run, "ema"), weights(other, "ema"))
    assert found[0][0] == pytest.approx(metrics, abs=1e-5) and [item[0] for item in found[1:]] == [{}] * (ranks - 1)
    assert all(theirs == [pytest.approx(step, abs=1e-5) for step in logged] for _, theirs in found)
    assert [result["checks"] for result in results(run)] == [["checksums", "fingerprint", "probe"]] * 3
    assert mp.verify(estimator(run, Counted())).ok


@pytest.mark.parametrize(
    ("distribute", "ranks", "precision"),
    [
        ("ddp", 3, "fp32"),
        ("fsdp", 2, "fp16"),
        pytest.param("fsdp", 3, "fp32", marks=pytest.mark.slow),
        pytest.param("ddp", 2, "fp16", marks=pytest.mark.slow),
    ],
)
def test_a_killed_rank_costs_no_bit(run, other, jobs, distribute, ranks, precision):
    def program(path, hooks=()):
        data = lambda: mp.Batches(Augmented(), 12, shuffle=True, drop_last=True)  # noqa: E731
        settings = {"ema_decay": 0.9, "precision": precision, "config": {"train_distribute": distribute}}
        train(path, Noisy(), 20, mp.EvalSpec(eval_data()), data, hooks=hooks, **settings)

    jobs.run(ranks, lambda: program(other))
    killed = jobs.ranks(ranks, lambda: program(run, [at_step(13, lambda _: rank() == 1 and os.kill(os.getpid(), 9))]))
    assert [process.wait() for process in killed] == [1, -9, 1][:ranks]
    assert "rank 1 died" in killed[0].output and on_disk(run) == [5, 10]
    resumed = jobs.ranks(ranks, lambda: program(run))
    succeeded(resumed)
    assert fingerprints(run) == fingerprints(other) and scores(run) == scores(other)
    slow = precision == "fp16" and not is_native(torch.device("cpu"), precision)
    assert resumed[0].output.count("warning") == resumed[0].output.count("no fp16 instructions") == slow
    assert resumed[1].output.count("\n") == 1


@BOTH
def test_a_run_goes_on_with_any_number_of_ranks_and_the_same_examples(run, other, jobs, distribute):
    def program(path, steps):
        seen = []
        hook = Call(before_step=lambda ctx: seen.append(ctx.batch[0]))
        data = lambda: mp.Batches(Augmented(36), 12, shuffle=True)  # noqa: E731
        train(path, Counted(), steps, data=data, hooks=[hook], config={"train_distribute": distribute})
        return seen

    expected, found = program(other, 16), []
    for ranks, steps in [(2, 4), (1, 8), (2, 11), (3, 16)]:
        shares = jobs.run(ranks, lambda steps=steps: program(run, steps))
        found += [torch.cat(batch) for batch in zip(*shares, strict=True)]
    assert torch.equal(torch.stack(found), torch.stack(expected)) and close(weights(run), weights(other))


def test_under_fsdp_each_rank_writes_its_part_of_sharded_state_and_an_export_is_one_file(run, jobs):
    def program():
        task = task_with(build_model=lambda _: nn.Sequential(nn.Linear(8, 5), *[Block() for _ in range(6)]))
        held = []
        hook = Call(end=lambda ctx: held.append(sum(item.to_local().numel() for item in ctx.model.parameters())))
        spec = mp.EvalSpec(eval_data(), exporters=mp.FinalExporter())
        task.build_metrics = dict
        train(run, task, 5, spec, hooks=[hook, mp.DumpParameters()], config={"train_distribute": "fsdp"})
        return held[0]

    assert jobs.run(2, program) == [135, 90]
    sizes = {file.name: file.stat().st_size for file in run.glob("checkpoints/5/model*")}
    assert sorted(sizes) == [f"model-0000{index}-of-00002.safetensors" for index in (1, 2)]
    assert max(sizes.values()) < 1.5 * min(sizes.values())
    assert not mp.diff(run / "export/final/5/model.safetensors", run / "dumps/train-5.safetensors")


def test_gradients_that_leave_in_many_buckets_and_from_different_branches_are_merged(run, other, jobs):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.body = nn.Embedding(20, 8, sparse=True), nn.Linear(8, 8)
            self.heads = nn.ModuleList([nn.Linear(8, 3) for _ in range(3)])
            self.body.requires_grad_(False)

        def forward(self, x):
            x = self.body(x + self.table(x.argmax(1)))
            return torch.stack([self.heads[int(row[:3].argmax())](row) for row in x])

    def program(path):
        import milepost.train.buckets

        milepost.train.buckets.BUCKET_BYTES = 64
        task = task_with(
            build_model=lambda _: Branches(), build_optimizer=lambda _, model: torch.optim.Adagrad(model.parameters())
        )
        thaw = at_step(4, lambda ctx: ctx.model.body.requires_grad_(True))
        train(path, task, 10, data=train_data(4), hooks=[thaw])

    jobs.run(1, lambda: program(other))
    jobs.run(2, lambda: program(run))
    assert close(weights(run), weights(other))


def test_a_short_last_batch_leaves_no_rank_one_example_for_batch_norm(run, jobs):
    def program():
        task = task_with(Noisy, build_model=lambda _: nn.SyncBatchNorm.convert_sync_batchnorm(Noisy().build_model()))
        train(run, task, 6, mp.EvalSpec(eval_data()), lambda: mp.Batches(points(19), 8), sync_bn=True)

    ranks = jobs.ranks(2, program)
    succeeded(ranks)
    assert "each process uses plain BatchNorm" in ranks[0].output and "probe" in results(run)[-1]["checks"]


@pytest.mark.parametrize("distribute", ["ddp", "fsdp"])
@pytest.mark.parametrize("per_rank", [False, True])
def test_streams_train_on_every_example_even_if_they_are_uneven(run, other, jobs, per_rank, distribute):
    x, y = points(32).tensors
    steps = [[range(4), range(4, 8)], [range(8, 12), range(12, 14)], [range(14, 20)], [range(20, 32)]]

    def whole():
        return [(x[parts[0].start : parts[-1].stop], y[parts[0].start : parts[-1].stop]) for parts in steps]

    def own():
        rows = [list(parts[rank()]) for parts in steps if rank() < len(parts)]
        return mp.Batches([(x[each], y[each]) for each in rows], None, per_rank=True)

    def program(path, data):
        train(path, Counted(), None, data=data, max_epochs=3, config={"train_distribute": distribute})

    program(other, whole)
    jobs.run(2, lambda: program(run, own if per_rank else whole))
    assert on_disk(run) == [5, 10, 12] and close(weights(run), weights(other))


@pytest.mark.parametrize("cause", ["hook", "sidecar", "inline", "seconds"])
def test_one_decision_stops_every_rank_at_one_step(run, jobs, cause):
    def program():
        task, updates = Scripted(lambda step: min(step, 10)), []
        task.train_step = lambda model, step: updates.append(step.update(task.loss))
        stopping = mp.EarlyStopping("score", "max", patience=2)
        spec = mp.EvalSpec(eval_data(), when=cause, early_stopping=stopping) if cause in ("sidecar", "inline") else None
        hooks = [at_step(7, lambda ctx: ctx.rank == 1 and ctx.request_stop("enough"))] * (cause == "hook")
        config = {"save_checkpoints_secs": 0.1} if cause == "seconds" else {}
        train(run, task, None, spec, hooks=hooks, max_secs=1 if cause == "seconds" else 100, config=config)
        return len(updates)

    steps, ending = jobs.run(2, program), mp.status(run)["ending"]
    assert steps == [ending["step"]] * 2 == [on_disk(run)[-1]] * 2
    assert ending["reason"] == {"hook": "hook", "seconds": "max_secs"}.get(cause, "early_stopping")
    assert ending["step"] == {"hook": 7, "inline": 20}.get(cause, ending["step"])


@pytest.mark.parametrize("during", ["training", "evaluation"])
def test_a_signal_to_one_rank_saves_and_stops_all_and_the_run_resumes_exactly(run, other, jobs, during):
    def program(path, signalled=False):
        def strike(ctx):
            if signalled and ctx.rank == 1 and ctx.step == (7 if during == "training" else 10):
                os.kill(os.getpid(), signal.SIGTERM)

        hooks = {during: [Call(after_step=strike)]}
        spec = mp.EvalSpec(eval_data(37, 4), hooks=hooks.get("evaluation"))
        train(path, Noisy(), 20, spec, hooks=hooks.get("training"))

    jobs.run(2, lambda: program(other))
    assert [process.wait() for process in jobs.ranks(2, lambda: program(run, True))] == [143, 143]
    assert mp.status(run)["state"] == "interrupted" and on_disk(run)[-1] == (7 if during == "training" else 10)
    jobs.run(2, lambda: program(run))
    assert final(run) == final(other) and set(dict(scores(other))) <= set(dict(scores(run)))


def test_a_signal_reaches_ranks_that_compare_notes_only_now_and_then(run, jobs):
    ranks = jobs.ranks(2, lambda: train(run, steps=10**6, config={"save_checkpoints_steps": 50}))
    wait_until(lambda: on_disk(run))
    os.kill(ranks[1].pid, signal.SIGTERM)
    assert [process.wait() for process in ranks] == [143, 143]
    assert f"stopped by a signal at step {on_disk(run)[-1]}" in ranks[0].output


@BOTH
@pytest.mark.parametrize("policy", ["stop", "skip"])
def test_a_nan_on_one_rank_stops_or_skips_on_all(run, jobs, distribute, policy):
    def program():
        def spoil(ctx):
            if ctx.step == 6 and ctx.rank == 1:
                ctx.batch = (ctx.batch[0] * torch.nan, ctx.batch[1])

        train(run, hooks=[Call(before_step=spoil)], on_non_finite=policy, config={"train_distribute": distribute})

    ranks = jobs.ranks(2, program)
    assert [process.wait() for process in ranks] == [int(policy == "stop")] * 2
    assert all("nan at step 7" in process.output for process in ranks[: 2 if policy == "stop" else 1])
    assert on_disk(run) == ([5] if policy == "stop" else [5, 10])


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_on_one_rank_is_named_by_all(run, jobs, failing):
    ranks = jobs.ranks(3, lambda: train(run, hooks=[at_step(7, lambda ctx: ctx.rank == failing and 1 / 0)]))
    assert [process.wait() for process in ranks] == [1, 1, 1]
    assert all("ZeroDivisionError" in process.output for process in ranks) and mp.status(run)["state"] == "failed"
    assert f"rank {failing} failed" in ranks[1].output


def test_a_failed_write_on_one_fsdp_rank_commits_nothing(run, jobs):
    def program():
        def fill_the_disk(ctx):
            import resource

            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (400 if ctx.rank else -1, -1))

        train(
            run, evals=mp.EvalSpec(eval_data()), hooks=[at_step(7, fill_the_disk)], config={"train_distribute": "fsdp"}
        )

    ranks = jobs.ranks(2, program)
    assert [process.wait() for process in ranks] == [1, 1] and on_disk(run) == [5]
    assert "rank 1" in ranks[0].output and "File too large" in ranks[0].output


def test_a_frozen_rank_is_named_in_bounded_time(run, jobs):
    freeze = at_step(3, lambda ctx: ctx.rank == 1 and os.kill(os.getpid(), signal.SIGSTOP))
    ranks = jobs.ranks(2, lambda: train(run, hooks=[freeze], config={"peer_timeout_secs": 1}))
    assert ranks[0].wait() == 1 and "has not heard from rank 1 for 1 s" in ranks[0].output


@pytest.mark.parametrize(("present", "named"), [([0, 2], "rank 1"), ([1], "rank 0 at 127.0.0.1:")])
def test_a_rank_that_never_comes_is_named(run, jobs, present, named):
    for process in jobs.ranks(3, lambda: train(run, config={"join_timeout_secs": 1}), only=present):
        assert process.wait() == 1 and f"waiting for {named}" in process.output
    assert not run.exists()


def test_ranks_that_do_not_share_the_run_directory_find_out_at_the_start(run, other, jobs):
    def program():
        import milepost.session.start

        milepost.session.start._VISIBLE_SECS = 0.2
        train([run, other][rank()])

    for process in jobs.ranks(2, program):
        assert process.wait() == 2 and f"do not share model_dir: {other} on rank 1" in process.output
    assert not tree(run) and not other.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": lambda: mp.Batches(points(64, rank()), 8)}, "Give every rank the whole dataset"),
        ({"task": task_with(train_step=lambda _, model, step: step.optimizers[0].step())}, "through step.update"),
    ],
)
def test_what_would_silently_go_wrong_on_several_ranks_is_refused(run, jobs, settings, message):
    for process in jobs.ranks(2, lambda: train(run, **settings)):
        assert process.wait() == 2 and message in process.output


def test_weights_that_drift_apart_are_reported(run, jobs):
    drift = at_step(3, lambda ctx: ctx.model[0].bias.data.add_(ctx.rank))
    ranks = jobs.ranks(2, lambda: train(run, hooks=[drift]))
    succeeded(ranks)
    assert "0.bias on rank 1 is no longer the chief's" in ranks[0].output


def test_a_program_may_train_again_with_or_without_fsdp_after_a_failure_and_trackers_run_once(run, jobs):
    def program():
        tracked = []
        tracker = Call(on_result=lambda ctx, result: tracked.append(result.step), chief_only=True)
        with pytest.raises(Exception, match=r"Crash|^$"):
            train(run, hooks=[at_step(7, lambda ctx: ctx.rank and crash())])
        for steps, distribute in ((10, "fsdp"), (15, "ddp"), (20, "fsdp")):
            train(run, None, steps, mp.EvalSpec(eval_data()), hooks=[tracker], config={"train_distribute": distribute})
        return sorted(set(tracked))

    assert jobs.run(2, program) == [[5, 10, 15, 20], []]


def test_a_process_group_of_the_programs_own_is_used(run, other, jobs, tmp_path):
    def program():
        index = int(os.environ.pop("RANK"))
        del os.environ["WORLD_SIZE"]
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=index, world_size=2)
        train(run)
        torch.distributed.barrier()

    train(other)
    jobs.run(2, program)
    assert close(weights(run), weights(other))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x):
        return torch.stack([(self.left if row[0] > 0 else self.right)(row) for row in x])


def test_fsdp_ranks_may_use_different_parameters(run, other, jobs):
    task = task_with(Counted, build_model=lambda _: Experts(), loss=Plain.loss)
    train(other, task, data=train_data(2))
    jobs.run(2, lambda: train(run, task, data=train_data(2), config={"train_distribute": "fsdp"}))
    assert close(weights(run), weights(other))


def test_fsdp_ranks_that_call_different_blocks_are_told_so(run, jobs):
    def loss(self, model, batch):
        return model.blocks[rank() * model.training](model.first(batch[0])).square().mean()

    for process in jobs.ranks(
        2, lambda: train(run, task_with(Counted, loss=loss), config={"train_distribute": "fsdp"})
    ):
        assert process.wait() == 2 and "they are at `blocks.0`, `blocks.1`" in process.output


def test_a_ready_batch_that_cannot_be_cut_is_not(run, other, jobs):
    x, y = points(24).tensors
    owners = torch.tensor([0, 0, 3, 5, 7])
    data = lambda: [(x[at : at + 8], owners, y[at + owners]) for at in (0, 8, 16)]  # noqa: E731
    task = task_with(loss=lambda _, model, batch: F.cross_entropy(model(batch[0])[batch[1]], batch[2]))
    train(other, task, data=data, config={"probe_examples": 0})
    ranks = jobs.ranks(2, lambda: train(run, task, data=data))
    succeeded(ranks)
    assert close(weights(run), weights(other)) and "cannot be cut" in ranks[0].output


def test_the_data_ends_only_when_every_ranks_own_stream_has(run, jobs):
    def program():
        batches = list(zip(*(column.split(4) for column in points(12).tensors), strict=True))
        stream = iter(batches) if rank() else batches
        train(run, data=lambda: mp.Batches(stream, None, per_rank=True))

    jobs.run(2, program)
    assert mp.status(run)["ending"]["reason"] == "max_steps"


def test_every_rank_may_evaluate_with_fsdp_from_a_hook_and_export_afterwards(run, jobs, tmp_path):
    def program():
        lazy = task_with(build_model=lambda _: nn.LazyLinear(3))
        own = estimator(run, lazy, eval_distribute="fsdp")
        hook = at_step(7, lambda _: own.evaluate(eval_data(), name="hooked"))
        mp.train_and_evaluate(own, mp.TrainSpec(train_data(), 10, [hook]), mp.EvalSpec(eval_data()))
        return [mp.fingerprint(mp.load(own.export(output), lazy)) for output in (None, tmp_path / "out")]

    assert jobs.run(3, program) == [[final(run)[1][0]] * 2] * 3 and len(results(run, "hooked")) == 1

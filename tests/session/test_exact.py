"""A user's loop that is stopped anywhere and run again ends as the unbroken one does, bit for bit."""

import contextlib
import functools
import itertools
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import milepost as mp

import loop_shapes as shapes
from jobs import rank, succeeded
from support import Crash, crash, fingerprints, on_disk, points, results, scores, tree

ALONE = ["nested", "flat", "accumulating", "scaled", "two_optimizers", "breaking", "phases", "streamed", "sampled"]
ALONE += ["schedule_free", "capped"]
UNKNOWABLE = "the training data has no state_dict. This resume is exact only if"


def nothing():
    pass


def at_tick(number, act):
    ticks = itertools.count(1)
    return lambda: next(ticks) == number and act()


def kill():
    os.killpg(0, signal.SIGKILL)


def same_runs(run, other):
    assert fingerprints(run) == fingerprints(other) and scores(run) == scores(other)
    assert all("probe" in result["checks"] for result in results(run))


@pytest.mark.parametrize("name", ALONE)
def test_it_resumes_from_every_checkpoint(run, other, name, caplog):
    """Each attempt fails as soon as it has made one more, and then again one tick later."""
    shape = getattr(shapes, name)
    expected, found = shape(other, nothing), None
    for patience in itertools.cycle([0, 1]):
        before, later = len(list(run.glob("checkpoints/*"))), itertools.count()

        def tick(before=before, later=later, patience=patience):
            if len(list(run.glob("checkpoints/*"))) > before and next(later) == patience:
                crash()

        with contextlib.suppress(Crash):
            found = shape(run, tick)
            break
    assert found == expected and caplog.text.count("resuming from step") >= len(on_disk(run)) - 2
    same_runs(run, other)
    written = tree(run / "checkpoints"), tree(run / "attempts")
    assert shape(run, nothing) == expected and "nothing to train" in caplog.text
    assert (tree(run / "checkpoints"), tree(run / "attempts")) == written
    assert all(UNKNOWABLE in record.message for record in caplog.records if record.levelname == "WARNING")


def killed_until_done(start, ticks):
    """Every process dies at that tick of its own. Returns what the last ones returned, and the number of kills."""
    for kills in range(20):
        processes = start(ticks + kills % 2)
        codes, output = [process.wait(300) for process in processes], "".join(item.output for item in processes)
        assert "warning: " not in output.replace(f"warning: {UNKNOWABLE}", "") and (
            -signal.SIGKILL in codes or not any(codes)
        ), output
        if not any(codes):
            return succeeded(processes), kills
    raise AssertionError("it makes no progress")


@pytest.mark.parametrize(
    "shape",
    [
        *(pytest.param(getattr(shapes, name), id=name) for name in ALONE),
        pytest.param(shapes.accelerated, id="accelerate", marks=pytest.mark.slow),
        pytest.param(functools.partial(shapes.accelerated, precision="bf16"), id="bf16", marks=pytest.mark.slow),
        pytest.param(shapes.compiled, id="compiled", marks=pytest.mark.slow),
        pytest.param(
            functools.partial(shapes.compiled, backend="inductor", handed="model"),
            id="inductor",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_after_real_kills_and_with_workers(run, other, jobs, shape):
    """The unbroken run has no workers, unless the shape hides its loader from the session."""
    workers = int(shape is shapes.streamed)
    expected = succeeded([jobs.start(lambda: shape(other, nothing, workers), {})])
    found, kills = killed_until_done(lambda ticks: [jobs.start(lambda: shape(run, at_tick(ticks, kill), 1), {})], 7)
    assert found == expected and kills
    same_runs(run, other)


def test_accelerate_in_one_process(run, other, jobs):
    def program():
        with contextlib.suppress(Crash):
            shapes.accelerated(run, at_tick(11, crash))
        return shapes.accelerated(run, nothing), shapes.accelerated(other, nothing)

    [(found, expected)] = succeeded([jobs.start(program, {})])
    assert found == expected
    same_runs(run, other)


@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        (shapes.distributed, 2),
        pytest.param(shapes.distributed, 3, marks=pytest.mark.slow),
        pytest.param(shapes.accelerated, 2, marks=pytest.mark.slow),
    ],
)
def test_on_several_ranks(run, other, jobs, shape, ranks):
    def program(path, ticks, workers):
        os.environ["LOCAL_RANK"] = str(rank())
        return shape(path, at_tick(ticks, kill) if rank() else nothing, workers)

    expected = jobs.run(ranks, lambda: program(other, 0, 0))
    found, kills = killed_until_done(lambda ticks: jobs.ranks(ranks, lambda: program(run, ticks, 1)), 7)
    assert found == expected and kills
    same_runs(run, other)


@pytest.mark.parametrize("name", ["nested", "accumulating"])
def test_a_signal_saves_at_the_next_update(run, other, name):
    shape = getattr(shapes, name)
    expected = shape(other, nothing)
    for attempt in itertools.count():
        try:
            found = shape(run, at_tick(2 * (attempt < 3), lambda: os.kill(os.getpid(), signal.SIGTERM)))
            break
        except mp.Interrupted as stop:
            assert stop.code == 143 and mp.status(run)["state"] == "interrupted"
    assert found == expected and attempt == 3 and fingerprints(other).items() <= fingerprints(run).items()


@pytest.mark.parametrize(("shape", "short"), [(shapes.nested, {"epochs": 2}), (shapes.flat, {"steps": 7})])
def test_a_raised_limit_extends_it(run, other, shape, short):
    shape(run, nothing, **short)
    assert shape(run, nothing) == shape(other, nothing)


def test_saving_does_not_change_what_a_schedule_free_optimizer_reaches_and_the_checkpoint_is_its_average(run, other):
    fingerprint, step = shapes.schedule_free(run, nothing, every=1)
    assert shapes.schedule_free(other, nothing, every=100) == (fingerprint, step)
    assert fingerprints(run)[step][0] == fingerprint


def plain_and_in_a_session(run, wrap=lambda model: model, sampler=lambda data: None):
    found = []
    for in_session in (False, True):
        torch.manual_seed(0)
        model, data = wrap(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))), points(38)
        loader = DataLoader(data, 8, sampler=sampler(data))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with (
            shapes.session_of(run, model, optimizer=optimizer, scheduler=scheduler)
            if in_session
            else contextlib.nullcontext() as session
        ):
            for epoch in session.epochs(3) if session else range(3):
                getattr(loader.sampler, "set_epoch", int)(epoch)
                for x, y in session.batches(loader) if session else loader:
                    optimizer.zero_grad()
                    F.cross_entropy(model(x), y).backward()
                    optimizer.step()
                scheduler.step()
        found.append(mp.fingerprint(model))
    return found


def test_a_loop_that_draws_no_random_numbers_is_the_same_without_a_session(run):
    plain, in_session = plain_and_in_a_session(run)
    assert plain == in_session == fingerprints(run)[15][0]


def test_so_it_is_under_distributed_data_parallel_with_its_sampler(run, jobs):
    def program():
        torch.distributed.init_process_group("gloo")
        return plain_and_in_a_session(run, nn.parallel.DistributedDataParallel, DistributedSampler)

    assert all(plain == in_session for plain, in_session in jobs.run(2, program))

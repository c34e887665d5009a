"""`kill -9` at random moments, of trainers, ranks and evaluators."""

import dataclasses
import itertools
import os
import signal
import time

import pytest

from faults import harm
from faults.campaign import SAVE_STEPS, Audit, Job, OwnLoop, check_clear_error, family, leftovers, result_files, scaled
from jobs import rank, succeeded
from support import Call

STEPS = 100


def timed(job, path):
    """The CPU-seconds of one round of steps, save, evaluation and export, over which the kills are spread."""
    times = []
    job.train(path, [Call(before_step=lambda _: times.append(time.process_time()))])
    return (times[-1] - times[0]) * SAVE_STEPS / job.steps


def fuse(chance, round_secs):
    """Arms the kill and returns its hooks. One in five comes during the start, and the others in the rounds after."""
    early, delay = chance.random() < 0.2, chance.uniform(0, 3 * round_secs)

    def light():
        lit = itertools.count()
        if early:
            harm.kill_after(2 * delay)
        return [Call(before_step=lambda ctx: early or next(lit) or harm.kill_after(delay))]

    return light


def runs(folder, job, figures, kills):
    """New runs, until enough kills have hit a live process. Every other one is treated as long."""
    for index in itertools.count():
        if figures["kills"] >= kills:
            return
        figures["runs"] += 1
        run = folder / f"run-{index}"
        yield run, dataclasses.replace(job, long=index % 2 == 0), Audit(run)


def count_kill(figures, run, before):
    figures["kills"] += 1
    figures.update(f"in {work}" for work, _ in leftovers(run) - before)


@pytest.mark.parametrize(
    ("plan", "kills"),
    [
        (Job(STEPS), 80),
        (Job(STEPS, workers=1), 20),
        (Job(STEPS, frozen=True), 20),
        (OwnLoop(96), 40),
        (OwnLoop(96, workers=1), 10),
    ],
    ids=["alone", "with a loader worker", "with frozen tensors", "an own loop", "an own loop with a loader worker"],
)
def test_killed_trainers_lose_nothing(tmp_path, other, jobs, chance, figures, plan, kills):
    kills = scaled(kills)
    [round_secs] = succeeded([jobs.start(lambda: timed(dataclasses.replace(plan, workers=0), other), {})])
    for run, job, audit in runs(tmp_path, plan, figures, kills):
        while True:
            light, before = fuse(chance, round_secs) if figures["kills"] < kills else list, leftovers(run)
            trainer = jobs.start(lambda run=run, job=job, light=light: job.train(run, light()), {})
            if trainer.wait() == 0:
                break
            assert trainer.wait() == -signal.SIGKILL, trainer.output
            count_kill(figures, run, before)
            audit.check()
        audit.check_equals(other)


@pytest.mark.parametrize("distribute", ["ddp", "fsdp"])
def test_killed_ranks_lose_nothing_and_their_peers_stop(tmp_path, other, jobs, chance, figures, distribute):
    plan, kills = Job(60, distribute=distribute), scaled(15)
    round_secs = jobs.run(2, lambda: timed(plan, other))
    for run, job, audit in runs(tmp_path, plan, figures, kills):
        while True:
            victim, before = chance.randrange(2), leftovers(run)
            light = fuse(chance, round_secs[victim]) if figures["kills"] < kills else None

            def program(run=run, job=job, light=light, victim=victim):
                job.train(run, light() if light and rank() == victim else [Call()])

            ranks = jobs.ranks(2, program)
            codes = [process.wait() for process in ranks]
            if codes == [0, 0]:
                break
            assert codes[victim] == -signal.SIGKILL, "\n".join(process.output for process in ranks)
            if codes[1 - victim]:
                check_clear_error(ranks[1 - victim])
            count_kill(figures, run, before)
            audit.check()
        audit.check_equals(other)


def test_killed_evaluators_leave_every_checkpoint_one_result(tmp_path, other, jobs, chance, figures):
    """Two evaluators at a time follow a live trainer, which stays a few checkpoints ahead of them."""
    plan, kills = Job(STEPS, when="external", max_backlog=8), scaled(70)
    [round_secs] = succeeded([jobs.start(lambda: timed(Job(STEPS), other), {})])
    for run, job, audit in runs(tmp_path, plan, figures, kills):
        trainer = jobs.start(lambda run=run, job=job: job.train(run), {})
        while figures["kills"] < kills and len(result_files(run)) < STEPS // SAVE_STEPS:
            delays = [chance.uniform(0, 1.5 * round_secs) for _ in range(min(2, kills - figures["kills"]))]

            def follow(delay, run=run, job=job):
                lit = itertools.count()
                # The first start is the trial's, and the second that of a checkpoint's evaluation.
                job.evaluate(run, [Call(start=lambda ctx: next(lit) == 1 and harm.kill_after(delay))])

            before = leftovers(run)
            evaluators = [jobs.start(lambda delay=delay: follow(delay), {}) for delay in delays]
            for evaluator in evaluators:
                assert evaluator.wait() in (0, -signal.SIGKILL), evaluator.output
            for evaluator in evaluators:
                if evaluator.wait():
                    count_kill(figures, run, before)
                    before = leftovers(run)
            audit.check()
        succeeded([jobs.start(lambda run=run, job=job: job.evaluate(run), {}), trainer])
        audit.check_equals(other)


def fail():
    raise RuntimeError("the user's code fails")


@pytest.mark.parametrize(
    ("end", "code"),
    [(lambda: None, 0), (fail, 1), (signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)],
    ids=["finished", "an error", "SIGINT", "SIGTERM", "SIGKILL"],
)
def test_no_sidecar_or_loader_worker_outlives_its_trainer(run, tmp_path, spawn, end, code):
    """Only the trainer is signalled, and never its group. Every test here ends with a search for orphans."""
    job = Job(3 * SAVE_STEPS, when="sidecar", workers=2)

    def stop(ctx):
        if ctx.step == 2 * SAVE_STEPS:
            assert len(family(tmp_path)) >= 4
            end() if callable(end) else os.kill(os.getpid(), end)

    trainer = spawn(lambda: job.train(run, [Call(after_step=stop)]))
    assert trainer.wait() == code and "AssertionError" not in trainer.output, trainer.output

"""Processes that freeze past their claims, on hosts whose clocks disagree. Claims run ten times as fast here."""

import time

import pytest

from milepost.run.leases import LIFETIME_SECS

from faults import harm
from faults.campaign import SAVE_STEPS, Audit, Job, await_freeze, check_clear_error, committed, result_files
from jobs import succeeded
from support import Call, at_step, wait_until

JOB, LEFT_TO_OTHERS = Job(6 * SAVE_STEPS), Job(6 * SAVE_STEPS, when="external")
HURRY, DAY = 10, 86400
CLOCKS = pytest.mark.parametrize("error", [0, DAY, -DAY], ids=["right", "a day ahead", "a day behind"])


@pytest.fixture
def start(jobs, other):
    JOB.train(other)

    def on_host(host, error, function):
        def main():
            harm.hurry_claims(HURRY)
            harm.move_to(host, error)
            function()

        return jobs.start(main, {})

    return on_host


def until_admitted(start):
    """As a scheduler would, start a trainer again while it is refused."""
    deadline = time.monotonic() + 60
    while (trainer := start()).wait() == 2:
        assert "is being trained by" in trainer.output and time.monotonic() < deadline, trainer.output
        time.sleep(LIFETIME_SECS / HURRY / 3)
    succeeded([trainer])


@CLOCKS
def test_a_frozen_trainer_is_replaced_and_stops_when_it_wakes(run, other, start, error):
    frozen = start("a", error, lambda: JOB.train(run, [at_step(2 * SAVE_STEPS + 1, lambda _: harm.freeze())]))
    await_freeze(frozen)
    (audit := Audit(run)).check()
    until_admitted(lambda: start("b", 0, lambda: JOB.train(run)))
    assert frozen.alive
    frozen.wake()
    assert frozen.wait() == 1 and "lost its claim" in frozen.output
    check_clear_error(frozen)
    audit.check_equals(other)


@CLOCKS
@pytest.mark.parametrize("write", [f"link results/eval/{SAVE_STEPS}.", "open export/best/", "remove checkpoints/"])
def test_a_frozen_evaluator_is_replaced_and_changes_nothing_when_it_wakes(run, other, start, error, write):
    LEFT_TO_OTHERS.train(run)

    def follow():
        first = iter([True])
        harm.at_each_write(run, lambda name, _: name.startswith(write) and next(first, False) and harm.freeze())
        LEFT_TO_OTHERS.evaluate(run)

    await_freeze(frozen := start("a", error, follow))
    (audit := Audit(run)).check()
    succeeded([start("b", 0, lambda: LEFT_TO_OTHERS.evaluate(run))])
    audit.check_equals(other)
    assert frozen.alive
    frozen.wake()
    succeeded([frozen])
    audit.check_equals(other)


@pytest.mark.parametrize("error", [DAY, -DAY], ids=["a day ahead", "a day behind"])
def test_a_live_trainer_keeps_its_run_and_its_follower_whatever_its_clock_says(run, other, tmp_path, start, error):
    go = tmp_path / "go"
    pause = at_step(2 * SAVE_STEPS + 1, lambda _: wait_until(go.exists))
    trainer = start("a", error, lambda: LEFT_TO_OTHERS.train(run, [pause]))
    wait_until(lambda: len(committed(run / "checkpoints")) == 2)
    follower = start("b", 0, lambda: LEFT_TO_OTHERS.evaluate(run, timeout_secs=0))
    wait_until(lambda: len(result_files(run)) == 2)
    time.sleep(LIFETIME_SECS / HURRY)
    rival = start("c", 0, lambda: JOB.train(run))
    assert rival.wait() == 2 and f"being trained by process {trainer.pid} on a" in rival.output
    go.touch()
    succeeded([trainer, follower])
    Audit(run).check_equals(other)


def test_evaluators_whose_clocks_disagree_compute_nothing_twice(run, other, tmp_path, start):
    LEFT_TO_OTHERS.train(run)

    def slowly(ctx):
        if ctx.step:
            (tmp_path / f"scoring-{ctx.step}").touch(exist_ok=False)
            time.sleep(1)

    def follow():
        LEFT_TO_OTHERS.evaluate(run, [Call(start=slowly)])

    evaluators = [start(str(error), error, follow) for error in (0, DAY, -DAY)]
    succeeded(evaluators)
    assert not list(run.glob("results/eval/*failure*")) and len(list(tmp_path.glob("scoring-*"))) == 6
    Audit(run).check_equals(other)

"""Disks that fill up or turn read-only. They are real file systems, mounted for the victim alone."""

import functools
import os
import shutil

import pytest

import milepost as mp

from faults import harm
from faults.campaign import SAVE_STEPS, Audit, Job, committed, sample, scaled
from jobs import succeeded
from support import Crash, at_step, crash, wait_until

JOB, LEFT_TO_OTHERS = Job(3 * SAVE_STEPS, keep=1, long=True), Job(3 * SAVE_STEPS, when="external", keep=1, long=True)


@pytest.fixture
def on_a_disk(tmp_path, other, jobs):
    """Runs a function of the disk and a run on it. Returns what that does."""
    JOB.train(other)
    (folder := tmp_path / "disk").mkdir()

    def call(function):
        def main():
            try:
                disk = harm.Disk(folder)
            except OSError as error:
                return error
            return function(disk, folder / "run")

        (process := jobs.start(main, {})).wait(timeout=900)
        [outcome] = succeeded([process])
        if isinstance(outcome, OSError):
            pytest.skip(f"a file system cannot be mounted in a user namespace: {outcome}")
        return outcome

    return call


def refused(work, cause):
    try:
        work()
    except (mp.StoreError, mp.EvaluationError) as error:
        assert cause in str(error), error
        return True
    return False


@pytest.mark.parametrize("victim", ["trainer", "evaluator"])
def test_a_disk_that_fills_at_any_block_is_reported_and_loses_nothing(on_a_disk, other, figures, victim):
    stride = -(-10 // scaled(10))

    def fill(disk, run):
        """With more and more room, until it is enough."""
        tries, failed = 0, True
        while failed:
            audit, squeeze = Audit(run), lambda *_, free=tries * stride: disk.leave_free(free)
            if victim == "trainer":
                failed = refused(functools.partial(JOB.train, run, [at_step(SAVE_STEPS, squeeze)]), "No space")
            else:
                LEFT_TO_OTHERS.train(run)
                audit.check(), squeeze()
                failed = refused(lambda: LEFT_TO_OTHERS.evaluate(run, follow=False), "No space")
            audit.check()
            disk.mend()
            JOB.train(run)
            audit.check_equals(other)
            shutil.rmtree(run)
            tries += 1
        return tries - 1

    figures["full disks"] = on_a_disk(fill)
    assert figures["full disks"]


def test_a_disk_that_turns_read_only_is_reported_and_loses_nothing(on_a_disk, other, chance, figures):
    steps = sample(range(1, JOB.steps + 1), chance)

    def turn(disk, run):
        for step in steps:
            audit, remount = Audit(run), at_step(step, lambda _: wait_until(disk.make_read_only))
            assert refused(functools.partial(JOB.train, run, [remount]), "Read-only file system")
            audit.check()
            assert mp.status(run)["step"] >= max(committed(run / "checkpoints"), default=0)
            disk.mend()
            JOB.train(run)
            audit.check_equals(other)
            shutil.rmtree(run)

    on_a_disk(turn)
    figures["read-only disks"] = len(steps)


def test_a_folder_that_may_not_be_written_is_named_and_loses_nothing(tmp_path, other, jobs, figures):
    JOB.train(other)
    folders = ["", "checkpoints", f"checkpoints/{SAVE_STEPS}", "leases", "results/eval", "export/best", "train"]

    def main():
        harm.lose_privileges()
        for index, folder in enumerate(folders):
            run = tmp_path / f"run-{index}"
            audit = Audit(run)
            with pytest.raises(Crash):
                JOB.train(run, [at_step(SAVE_STEPS + 1, crash)])
            audit.check()
            os.chmod(run / folder, 0o555)
            assert refused(lambda run=run: JOB.train(run), str(run / folder)), folder
            audit.check()
            os.chmod(run / folder, 0o755)
            JOB.train(run)
            audit.check_equals(other)

    succeeded([jobs.start(main, {})])
    figures["locked folders"] = len(folders)

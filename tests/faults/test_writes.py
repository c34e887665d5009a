"""A fault at every system call that changes the run: its opening, a save, a result, an export, a deletion, its end."""

import collections
import errno
import math
import os
import re
import signal
import sys
from pathlib import Path

import pytest

import milepost as mp
from milepost.run import checkpoints
from milepost.storage.files import LocalFiles

from faults import harm
from faults.campaign import SAVE_STEPS, Audit, Job, await_freeze, check_clear_error, sample
from jobs import succeeded

JOB = Job(2 * SAVE_STEPS, keep=1, long=True, frozen=True)


@pytest.fixture
def writes(other, jobs):
    """Those of the unbroken run. The second checkpoint repeats the first one's, and adds the deletions."""

    def record():
        found = []
        harm.at_each_write(other, lambda name, _: found.append(name))
        JOB.train(other)
        return found

    [found] = succeeded([jobs.start(record, {})])
    assert {f"link checkpoints/{JOB.steps}/manifest.json #1", f"rmdir checkpoints/{SAVE_STEPS} #1"} <= set(found)
    repeated = rf"(?!remove \S+manifest|rmdir|remove checkpoints/\d+/\w)\S+ \S*\b{SAVE_STEPS}\b"
    return [write for write in found if not re.match(repeated, write)]


def start(spawn, run, write, fault, plant=lambda: None):
    mark = run.with_suffix(".reached")

    def strike(reached, path):
        if reached == write:
            mark.touch()
            fault(path)

    def main():
        plant()
        harm.at_each_write(run, strike)
        JOB.train(run)

    return spawn(main), mark


def each(tmp_path, writes, chance, figures, without=()):
    for index, write in enumerate(sample([write for write in writes if not write.startswith(without)], chance)):
        print(f"at {write}", file=sys.stderr)  # For a test that fails, the last of these names its fault.
        yield tmp_path / f"run-{index}", write
    assert figures["writes"] > 10 * figures["not reached"]  # Renewals and flushes of the log go by the clock.


def test_a_kill_at_any_write_loses_nothing(tmp_path, other, spawn, writes, chance, figures):
    for run, write in each(tmp_path, writes, chance, figures, without="fsync-folder"):  # As at the next write.

        def die(path, write=write):
            if write.startswith("fsync"):  # In the middle of the file.
                os.truncate(path, path.stat().st_size // 2)
            harm.kill()

        (victim, mark), audit = start(spawn, run, write, die), Audit(run)
        assert victim.wait() == (-signal.SIGKILL if mark.exists() else 0), victim.output
        figures["writes" if mark.exists() else "not reached"] += 1
        audit.check()
        JOB.train(run)
        audit.check_equals(other)


def test_an_error_at_any_write_is_named_or_overcome_and_loses_nothing(tmp_path, other, jobs, writes, chance, figures):
    """One process meets them all, and goes on after each, as a notebook would."""

    def main():
        counts, armed = collections.Counter(), {}

        def strike(reached, path):
            if code := armed.pop(reached, None):
                raise OSError(code, os.strerror(code))

        harm.at_each_write(tmp_path, strike)
        for run, write in each(tmp_path, writes, chance, counts):
            audit, code = Audit(run), chance.choice([errno.EIO, errno.ENOSPC, errno.EACCES])
            verb, name, count = write.split()
            armed[f"{verb} {Path(run.name, name)} {count}"] = code
            try:
                JOB.train(run)
            except mp.MilepostError as error:
                assert os.strerror(code) in str(error) and str(run) in str(error), error
                counts["ended the work"] += 1
            counts["not reached" if armed else "writes"] += 1
            armed.clear()
            audit.check()
            JOB.train(run)
            audit.check_equals(other)
        return counts

    (process := jobs.start(main, {})).wait(timeout=math.inf)
    assert not process.wait() and "Traceback" not in process.output, process.output[-3000:]
    figures.update(process.returned())


def test_a_trainer_that_wakes_at_any_write_spoils_nothing_of_its_successors(
    tmp_path, other, spawn, writes, chance, figures, monkeypatch
):
    monkeypatch.setattr("milepost.run.leases.Holder.gone", lambda _: True)  # The successor need not wait a minute.
    for run, write in each(tmp_path, writes, chance, figures, without="fsync"):
        (victim, mark), audit = start(spawn, run, write, lambda _: harm.freeze()), Audit(run)
        await_freeze(victim)
        figures["writes" if mark.exists() else "not reached"] += 1
        audit.check()
        JOB.train(run)
        audit.check()
        victim.wake()
        if victim.wait():
            check_clear_error(victim)
        audit.check_equals(other, woken=True)


def test_the_audit_catches_a_deletion_that_takes_the_data_before_the_manifest(run, spawn):
    def plant():
        def delete(checkpoint):
            for file in (*checkpoint.files, checkpoints.MANIFEST):
                checkpoint.store.remove(checkpoint.name_of(file))

        checkpoints.delete = delete

    victim, _ = start(spawn, run, f"remove checkpoints/{SAVE_STEPS}/manifest.json #1", lambda _: harm.kill(), plant)
    assert victim.wait() == -signal.SIGKILL
    with pytest.raises(AssertionError, match=r"is committed, and its .* is missing"):
        Audit(run).check()


def test_the_audit_catches_a_writer_that_is_not_fenced(run, spawn, monkeypatch):
    def plant():
        LocalFiles.fenced = lambda self, fence: self

    monkeypatch.setattr("milepost.run.leases.Holder.gone", lambda _: True)
    victim, _ = start(spawn, run, f"open checkpoints/{JOB.steps}/training.json #1", lambda _: harm.freeze(), plant)
    await_freeze(victim)
    JOB.train(run)
    victim.wake()
    assert victim.wait() == 1
    with pytest.raises(AssertionError, match=r"is committed, and its training\.json is changed"):
        Audit(run).check()

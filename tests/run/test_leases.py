import os
import time

import pytest

import milepost as mp
from milepost.run import checkpoints
from milepost.run.directory import Run
from milepost.run.leases import LIFETIME_SECS, RENEW_SECS, WATCH_SECS, Leases
from milepost.storage.opening import open_files

from support import Scripted, StillClock, at_step, estimator, eval_data, on_disk, scored, train, tree

DAY = 86400


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """A claim of another host."""
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        return Leases(open_files(tmp_path), clock := StillClock()).acquire("work"), clock


def usurp(path):
    return Leases(open_files(path), StillClock()).acquire("trainer")


@pytest.mark.parametrize("error", [0, 90, -90, DAY, -DAY])
def test_a_claim_holds_while_it_is_renewed_and_for_a_lifetime_more_whatever_the_clocks_say(tmp_path, theirs, error):
    first, their_clock = theirs

    class Renewing(StillClock):
        def sleep(self, secs):
            their_clock.now = self.now = self.now + secs
            if self.now % RENEW_SECS == 0:
                first.renew()

    leases = Leases(open_files(tmp_path), clock := Renewing())
    clock.error = error
    for _ in range(30):
        assert leases.acquire("work") is None
        clock.sleep(RENEW_SECS)
    assert leases.holder("work")
    clock.now += LIFETIME_SECS - 1
    assert leases.acquire("work") is None
    clock.now += 1
    second = leases.acquire("work")
    first.renew(), first.release()
    assert second.held()
    with pytest.raises(mp.StoreError, match="lost its claim"):
        first.fence()


@pytest.mark.parametrize("error", [DAY, -DAY])
def test_a_dead_hosts_claims_cost_one_short_watch_even_if_they_are_dated_tomorrow(tmp_path, theirs, error):
    leases = Leases(open_files(tmp_path), clock := StillClock())
    leases.acquire("other work")
    clock.error = error
    assert leases.acquire("work") and leases.acquire("other work") and clock.now == WATCH_SECS


def test_a_trainer_that_lost_its_claim_changes_nothing_of_the_run(run):
    def lose(ctx):
        assert usurp(run)
        before.update(tree(run))

    before = {}
    with pytest.raises(mp.StoreError, match="lost its claim"):
        train(run, evals=mp.EvalSpec(eval_data()), hooks=[at_step(7, lose)])
    changed = {file.parent.name for file, _ in tree(run).items() ^ before.items()}
    assert on_disk(run) == [5] and changed <= {"attempts"}


@pytest.mark.parametrize(("flushes", "overtaken"), [*((count, True) for count in range(7)), (6, False)])
def test_a_writer_that_wakes_in_mid_commit_spoils_nothing_of_its_successors(tmp_path, monkeypatch, flushes, overtaken):
    store, count = open_files(tmp_path), iter(range(100))

    def commit(data, lease):
        checkpoints.commit(store, "checkpoints/1", {"a": [data], "b": [data]}, fence=lease.fence, step=1)

    def stall(descriptor):
        if next(count) == flushes:
            lease = usurp(tmp_path)
            if overtaken:
                commit(b"theirs", lease)

    first = Leases(store).acquire("trainer")
    monkeypatch.setattr(os, "fsync", stall)
    with pytest.raises(mp.StoreError, match="lost its claim"):
        commit(b"ours", first)
    found = Run(store).checkpoints.get(1)
    assert found.read("a") == found.read("b") == b"theirs" if overtaken else found is None


def test_a_claim_that_could_not_be_removed_does_not_block_its_own_process(tmp_path, monkeypatch):
    store = open_files(tmp_path)
    with monkeypatch.context() as patch, Leases(store).acquire("work"):
        patch.setattr(os, "unlink", os.rmdir)
    assert store.list("leases") and Leases(store).acquire("work")


def test_events_stay_in_order_after_a_trainer_whose_clock_was_ahead(run, monkeypatch):
    tomorrow = time.time() + DAY
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: tomorrow)
        train(run)
    [first] = (run / "train").iterdir()
    train(run, steps=15)
    assert max((run / "train").iterdir()) != first


def test_a_failure_that_is_dated_tomorrow_is_retried(run, monkeypatch):
    spec, tomorrow = mp.EvalSpec(eval_data(), max_attempts=1), time.time() + DAY
    task = Scripted(lambda step: 1 / (step > 5 or time.time() < tomorrow))
    with monkeypatch.context() as patch, pytest.raises(mp.EvaluationError):
        patch.setattr(time, "time", lambda: tomorrow)
        train(run, task, evals=spec)
    mp.evaluate_run(estimator(run, task), spec)
    assert scored(run) == [5, 10]

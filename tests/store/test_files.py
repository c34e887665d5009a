import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import milepost as mp
from milepost.store import checkpoints
from milepost.store.files import open_files
from milepost.store.leases import LIFETIME_SECS, Leases
from milepost.store.run import Run

from support import at_step, estimator, eval_data, on_disk, scores, train


def refuse(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("links", [True, False])
def test_of_many_creators_exactly_one_wins(tmp_path, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    store = open_files(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda index: store.create("a/b", b"%d" % index), range(32)))
    assert sum(won) == 1 and store.read("a/b") == b"%d" % won.index(True) and os.listdir(tmp_path / "a") == ["b"]


def test_data_is_flushed_before_the_manifest_appears(tmp_path, monkeypatch):
    flushed = []

    def fsync(descriptor):
        if not (tmp_path / "1" / "manifest.json").exists():
            flushed.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    checkpoints.commit(open_files(tmp_path), "1", {"a": [b"1"], "b": [b"2"]}, step=1)
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= set(flushed)


def test_a_failed_listing_is_not_taken_for_an_empty_run(run, monkeypatch):
    train(run)
    monkeypatch.setattr(os, "listdir", refuse(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        Run(run).checkpoints.all()


def test_another_hosts_claim_holds_until_it_expires_and_its_holder_then_knows(tmp_path, monkeypatch):
    now = [0.0]
    leases = Leases(open_files(tmp_path), lambda: now[0])
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        first = leases.acquire("work")
    now[0] = LIFETIME_SECS - 1
    first.renew()
    now[0] += LIFETIME_SECS - 1
    assert leases.acquire("work") is None
    now[0] += 1
    second = leases.acquire("work")
    first.renew(), first.release()
    assert second.held()
    with pytest.raises(mp.StoreError, match="lost its claim"):
        first.fence()


def test_a_trainer_that_lost_its_claim_commits_nothing(run):
    def usurp(ctx):
        assert Leases(open_files(run), lambda: 1e18).acquire("trainer")

    with pytest.raises(mp.StoreError, match="lost its claim"):
        train(run, evals=mp.EvalSpec(eval_data()), hooks=[at_step(7, usurp)])
    assert on_disk(run) == [5]


@pytest.mark.parametrize("file", ["run.json", "checkpoints/10/manifest.json"])
def test_a_newer_format_is_refused_by_name_and_never_passed_over(run, file):
    train(run)
    (run / file).write_text(json.dumps(json.loads((run / file).read_text()) | {"format": 2}))
    for action in (lambda: train(run, steps=20), lambda: estimator(run).evaluate(eval_data()), lambda: mp.status(run)):
        with pytest.raises(mp.FormatError, match=f"{file} has format 2"):
            action()


def test_a_damaged_result_is_computed_again(run):
    train(run, evals=mp.EvalSpec(eval_data()))
    before = scores(run)
    os.truncate(next(run.glob("results/eval/5.*")), 30)
    mp.evaluate_run(estimator(run), mp.EvalSpec(eval_data()))
    assert scores(run) == before

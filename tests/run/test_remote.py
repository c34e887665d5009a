"""Requests to a remote store, while it fails."""

import gc
import itertools
import multiprocessing
import random
import sys
import time
import traceback
import tracemalloc
from pathlib import Path

import pytest

import milepost as mp
from milepost.run import checkpoints
from milepost.run.directory import Run
from milepost.run.leases import LIFETIME_SECS, Leases
from milepost.run.records import Result
from milepost.storage import remote as remote_module
from milepost.storage import retries
from milepost.storage.opening import open_files

from support import StillClock

PART = 5 * 2**20
LARGE = random.Random(0).randbytes(2 * PART + 17)


@pytest.fixture(autouse=True)
def _smallest_parts(monkeypatch):
    monkeypatch.setattr(remote_module, "PART_BYTES", PART)


def commit(store, step, data=b"weights", **options):
    facts = {"step": step, "fingerprints": {"raw": f"f{step}"}}
    return checkpoints.commit(store, f"checkpoints/{step}", {"model": iter([data])}, **facts, **options)


def test_pauses_grow_and_vary_and_leave_the_global_generator_alone(mock, monkeypatch):
    pauses, state = [], random.getstate()
    monkeypatch.setattr(time, "sleep", pauses.append)
    mock.fail("LIST", times=18)
    assert open_files(mock.url).list() == [] and random.getstate() == state
    assert pauses[:12] == sorted(pauses[:12]) and pauses[11] >= 1000 * pauses[0]
    assert len(set(pauses)) == 18 and max(pauses) <= retries.LONGEST_PAUSE_SECS


def test_a_listing_that_keeps_failing_is_an_error_in_bounded_time_and_only_once(remote, monkeypatch):
    monkeypatch.setenv(retries.LIMIT_VARIABLE, "0.3")
    commit(open_files(remote.url), 1)
    remote.fail("LIST", times=10**6)
    with pytest.raises(OSError, match=f"cannot list {remote.url}/checkpoints.*Gave up"):
        Run(remote.url).checkpoints.all()
    with pytest.raises(mp.StoreError, match="at attempt 1,"):
        Run(remote.url).checkpoints.all()


def test_a_refusal_is_not_repeated(remote):
    remote.fail("GET", times=5, error=PermissionError("AccessDenied"))
    with pytest.raises(mp.StoreError, match=f"cannot read {remote.url}/run.json.*AccessDenied"):
        mp.status(remote.url)
    assert len(remote.log) == 1


def test_a_refusal_as_gcsfs_words_it_is_not_repeated(mock):
    mock.fail("GET", times=5, error=OSError("Forbidden: b/bucket/o/run.json\nThe caller has no access"))
    with pytest.raises(mp.StoreError, match="The caller has no access"):
        mp.status(mock.url)
    assert len(mock.log) == 1


def test_a_missing_bucket_is_not_an_empty_run(remote):
    run = Run(remote.url.replace("://", "://missing"))
    for action in (run.header, run.checkpoints.all, run.check_usable):
        with pytest.raises(mp.StoreError, match=r"bucket .*does not exist"):
            action()


def test_without_s3fs_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(mp.ConfigError, match="`s3` extra"):
        open_files("s3://bucket/without-s3fs")


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/run",
        "s3://key:12/hunter2@bucket/run",
        "mock://me:a/hunter2@bucket/run",
        "mock://bucket/run?signature=hunter2",
        "simplecache::mock://me:hunter2@bucket/run",
    ],
)
def test_a_url_with_a_secret_is_refused_without_showing_it(mock, url):
    with pytest.raises(mp.ConfigError, match=r"\*\*\*") as refused:
        open_files(url)
    assert "hunter2" not in str(refused.value)


def test_a_librarys_error_neither_escapes_nor_shows_its_secrets(mock):
    secret = "hunter2"
    mock.fail("GET", error=RuntimeError(f"bad answer from http://me:{secret}@127.0.0.1/a?signature={secret}"))
    with pytest.raises(OSError, match="bad answer") as failed:
        open_files(mock.url).read("a")
    assert secret not in "".join(traceback.format_exception(failed.value))


def test_a_url_that_pathlib_has_mangled_is_not_taken_for_a_local_folder():
    with pytest.raises(mp.ConfigError, match="lost a slash"):
        open_files(Path("s3://bucket/run"))


def test_a_create_whose_answer_was_lost_still_wins_and_a_loser_still_loses(remote):
    store = open_files(remote.url)
    remote.fail("PUT", "claim", after=True)
    assert store.create("claim", b"mine") and remote.spent
    remote.fail("PUT", "claim")
    assert not store.create("claim", b"theirs") and not store.create("claim", b"")
    assert store.read("claim") == b"mine" and store.list() == ["claim"]


def test_a_large_upload_and_its_download_go_on_after_failures(remote):
    if remote.url.startswith("s3"):
        remote.fail("PUT", "partNumber=2", times=2)
        remote.fail("POST", "uploadId", after=True)
    else:
        remote.fail("part", "model", skip=1, times=2)
    saved = commit(open_files(remote.url), 1, LARGE)
    remote.log.clear()
    remote.fail("GET", "model", skip=1, error=BrokenPipeError())
    with saved.on_disk("model") as path:
        assert path.read_bytes() == LARGE
    assert remote.spent and not path.exists() and len(remote.log) == 4


def test_an_upload_that_fails_publishes_no_part(remote):
    def breaking():
        yield LARGE
        raise mp.DamagedError("the source")

    store = open_files(remote.url)
    with pytest.raises(mp.DamagedError, match="the source"):
        store.write("model", breaking())
    remote.fail("PUT" if remote.url.startswith("s3") else "part", "model", skip=1, error=PermissionError("no"))
    with pytest.raises(mp.StoreError, match="cannot write"):
        store.write("model", [LARGE])
    gc.collect()
    assert store.list() == []


def test_an_upload_holds_a_few_parts_in_memory_and_not_the_file(tmp_path):
    store = open_files(f"local://{tmp_path}/run")
    tracemalloc.start()
    try:
        store.write("model", itertools.repeat(memoryview(LARGE), 10))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (tmp_path / "run/model").stat().st_size == 10 * len(LARGE) and peak < 6 * PART


@pytest.mark.parametrize("local", [True, False])
def test_on_disk_gives_only_a_verified_file(mock, tmp_path, local):
    store = open_files(tmp_path if local else mock.url)
    saved = commit(store, 1)
    with saved.on_disk("model") as path:
        assert path.read_bytes() == b"weights" and (path == tmp_path / "checkpoints/1/model") == local
    store.replace("checkpoints/1/model", b"weighty")
    with pytest.raises(mp.DamagedError, match="checksum"), saved.on_disk("model"):
        pass


def test_a_stale_listing_costs_no_checkpoint(mock):
    store = open_files(mock.url)
    store.write("checkpoints/1/model", [b"half"])
    commit(store, 2)
    mock.freeze_listings()
    saved = commit(store, 1)
    with pytest.raises(mp.StoreError, match="already committed"):
        commit(store, 1, b"others")
    Run(store).checkpoints.sweep()
    assert saved.read("model") == b"weights"


def test_a_stale_listing_neither_loses_a_claim_nor_gives_it_twice(mock):
    leases = Leases(open_files(mock.url), StillClock())
    mock.freeze_listings()
    first = leases.acquire("work")
    assert first.held() and leases.holder("work") and leases.acquire("work") is None
    leases.clock.sleep(LIFETIME_SECS)
    second = leases.acquire("work")
    assert leases.acquire("work") is None and second.held() and not first.held()
    mock.freeze_listings()
    second.release()
    third = leases.acquire("work")
    assert third.generation == 1 and third.held()


def test_a_stale_listing_gives_no_second_result(mock):
    mock.freeze_listings()
    runs = [Run(mock.url), Run(mock.url)]
    key = {"name": "eval", "step": 1, "checkpoint": "f", "digest": "d", "fingerprint": "f", "examples": 1}
    assert [run.records.add(Result(**key, metrics={"n": n})) for n, run in enumerate(runs)] == [True, False]
    assert [[result.metrics for result in run.records.of("eval")] for run in runs] == [[{"n": 0}]] * 2


@pytest.mark.parametrize("usurped", [False, True])
def test_a_writer_that_was_cut_off_goes_on_unless_another_took_over(mock, usurped):
    store = open_files(mock.url)
    leases = Leases(store, StillClock())
    lease = leases.acquire("trainer")

    def outage():
        leases.clock.sleep(10 * LIFETIME_SECS)
        if usurped:
            commit(store, 1, b"theirs", fence=leases.acquire("trainer").fence)

    mock.fail("PUT", "model", meanwhile=outage)
    if usurped:
        with pytest.raises(mp.StoreError, match="lost its claim"):
            commit(store, 1, b"ours", fence=lease.fence)
    else:
        commit(store, 1, b"ours", fence=lease.fence)
    assert Run(store).checkpoints.get(1).read("model") == (b"theirs" if usurped else b"ours")


def test_a_release_that_is_repeated_spares_the_next_holder(mock):
    leases, taken = Leases(open_files(mock.url)), []
    lease = leases.acquire("work")
    mock.fail("DELETE", "work", after=True, meanwhile=lambda: taken.append(leases.acquire("work")))
    lease.release()
    assert taken[0].held()


def test_conditional_writes_are_found_by_trying(mock, s3, tmp_path):
    mock.conditional = False
    stores = [open_files(url) for url in (s3.url, mock.url, f"local://{tmp_path}/run")]
    assert [store.exclusive() for store in stores] == [True, False, False]
    for store in stores:
        assert [store.create("a/b", data) for data in (b"1", b"2")] == [True, False] and store.read("a/b") == b"1"
    s3.conditional = False
    assert not open_files(f"{s3.url}-2").exclusive()
    assert len(mock.objects) == 1 and [path.name for path in (tmp_path / "run").rglob("*")] == ["a", "b"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_and_its_parent_both_reach_the_store(s3):
    store = open_files(s3.url)
    store.replace("a", b"parent")
    child = multiprocessing.get_context("fork").Process(target=lambda: store.replace("b", store.read("a")), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0 and store.read("b") == b"parent"

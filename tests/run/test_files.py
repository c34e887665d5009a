import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import milepost as mp
from milepost.run import checkpoints, documents
from milepost.run.directory import Run
from milepost.storage.opening import open_files

from support import estimator, eval_data, scores, train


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


@pytest.mark.parametrize("change", ["write", "create", "replace", "append"])
def test_a_refused_write_is_a_store_error_that_names_the_file(tmp_path, monkeypatch, change):
    monkeypatch.setattr(os, "mkdir", refuse(errno.ENOSPC))
    with pytest.raises(mp.StoreError, match=f"cannot write {tmp_path}/a/b: No space left"):
        getattr(open_files(tmp_path), change)("a/b", [b"1"] if change == "write" else b"1")


def test_a_failed_listing_is_not_taken_for_an_empty_run(run, monkeypatch):
    train(run)
    monkeypatch.setattr(os, "listdir", refuse(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        Run(run).checkpoints.all()


@pytest.mark.parametrize(("file", "newer"), [("run.json", 2), ("checkpoints/10/manifest.json", 3)])
def test_a_newer_format_is_refused_by_name_and_never_passed_over(run, file, newer):
    train(run)
    (run / file).write_text(json.dumps(json.loads((run / file).read_text()) | {"format": newer}))
    for action in (lambda: train(run, steps=20), lambda: estimator(run).evaluate(eval_data()), lambda: mp.status(run)):
        with pytest.raises(mp.FormatError, match=f"{file} has format {newer}"):
            action()


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("checkpoints/5/manifest.json", {"files": {"a": {"size": "1", "xxh3_128": ""}}}),
        ("checkpoints/5/manifest.json", {"fingerprints": 0.5}),
        ("results/eval/5.*.result.json", {"intervals": {"loss": [1]}}),
        ("results/eval/5.*.result.json", {"step": [5]}),
        ("results/eval/current.json", {"digest": 7}),
        ("ended.json", {"step": 10**400}),
        ("run.json", {"settings": {"eval": []}}),
    ],
)
def test_a_document_with_a_value_of_the_wrong_kind_is_called_damaged(run, caplog, file, change):
    train(run, steps=5, evals=mp.EvalSpec(eval_data()))
    document = json.loads((path := next(run.glob(file))).read_text()) | change
    path.write_bytes(documents.dump(document, sealed=bool(document.pop("checksum", None))))
    try:
        told = f"{mp.status(run)} {caplog.text}"
    except mp.DamagedError as error:
        told = str(error)
    assert f"{path} is damaged: its `{next(iter(change))}` is of the wrong kind" in told


def test_a_damaged_result_is_computed_again(run):
    train(run, evals=mp.EvalSpec(eval_data()))
    before = scores(run)
    os.truncate(next(run.glob("results/eval/5.*")), 30)
    mp.evaluate_run(estimator(run), mp.EvalSpec(eval_data()))
    assert scores(run) == before

"""Real trainers, which delete their checkpoints faster than a command scores them.

MILEPOST_TENSORFLOW and MILEPOST_PADDLE name the interpreters that have those.
"""

import io
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import milepost as mp
from milepost.watching import formats

from support import on_disk, results, scored, wait_until

pytestmark = pytest.mark.trainers

HERE = Path(__file__).parent / "trainers"
SCAN = [sys.executable, "-I", "-S", HERE / "scan.py"]
TORCH = [sys.executable, HERE / "with_torch.py"]


def program(name):
    if not (python := os.environ.get(f"MILEPOST_{name.upper()}")):
        pytest.fail(f"MILEPOST_{name.upper()} is not set. `make test-watch` sets it.")
    return [os.path.abspath(python), HERE / f"with_{name}.py"]


def race(program, verb, folder, run, steps):
    """The command is so slow that the trainer has finished, and cleaned up, before the first result."""
    done = run.parent / "done"
    slow = ["sh", "-c", 'until test -e "$0"; do sleep 0.1; done; exec "$@"', done, *SCAN, "{checkpoint}"]
    line = [sys.executable, "-m", "milepost", "watch", folder, "--model-dir", run, "--run", shlex.join(map(str, slow))]
    with subprocess.Popen([*line, "--metric=updates", "--mode=min", "--keep-best=3", "--keep=1"]) as watcher:
        try:
            wait_until(lambda: mp.status(run)["roles"])
            subprocess.run([*program, verb, folder], check=True, cwd=run.parent)
            left = os.listdir(folder)
            done.touch()
            wait_until(lambda: (now := mp.status(run))["step"] == steps[-1] and not now["backlog"], timeout=300)
        finally:
            watcher.terminate()
    assert [(item["step"], item["metrics"]) for item in results(run)] == [(step, {"updates": step}) for step in steps]
    assert subprocess.run([*line, "--once"]).returncode == 0
    status = mp.status(run)
    assert (len(steps), scored(run), on_disk(run)) == (20, steps, [*steps[:3], steps[-1]])
    assert (status["failures"], status["skips"], status["watched"]["overwritten"]) == ([], [], [])
    assert os.listdir(folder) == left
    loaded = subprocess.check_output([*program, "score", status["checkpoints"][0]["path"]])
    assert json.loads(loaded) == {"updates": steps[0]}, "the trainer's own library opens a pin whose original is gone"
    return sorted(left)


def test_tensorflows_checkpoint_manager(folder, run):
    left = race(program("tensorflow"), "manager", folder, run, [*range(1, 21)])
    assert [name for name in left if name.endswith(".index")] == ["ckpt-19.index", "ckpt-20.index"]


def test_lightning(folder, run):
    left = race(TORCH, "lightning", folder, run, [*range(2, 41, 2)])
    assert left == ["epoch=1-step=40.ckpt", "last.ckpt"]
    assert formats.lightning_step(folder / "last.ckpt") == 40


def test_hugging_faces_trainer(folder, run):
    left = race(TORCH, "hugging_face", folder, run, [*range(2, 41, 2)])
    assert left == ["checkpoint-38", "checkpoint-40"]


def test_paddles_files(folder, run):
    subprocess.run([*program("paddle"), "train", folder], check=True)
    found = mp.watch(folder, [*program("paddle"), "score", "{checkpoint}"], run, once=True)
    assert [(result.step, result.metrics["updates"]) for result in found] == [(4, 5), (9, 10), (11, 12)]
    assert {file.suffix for file in (run / "checkpoints/11").glob("model_final.*")} == {".pdparams", ".pdema", ".pdopt"}


def test_keras_files(folder, tmp_path):
    subprocess.run([*program("tensorflow"), "keras", folder], check=True)
    for kind in (folder / name for name in "0123"):
        found = mp.watch(kind, lambda path: {"loss": 0}, tmp_path / kind.name, once=True, settle_secs=0.1)
        assert [result.step for result in found] == [1, 2, 3]
    for file in (*folder.glob("*/*.keras"), *folder.glob("*/*.h5")):
        assert formats.ends_properly(file.name, io.BytesIO(file.read_bytes()[:-100])) is False

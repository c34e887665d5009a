"""Loader workers that are not forked, as on macOS and from Python 3.14."""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from support import _context, final, scores, train

SCRIPT = """
import dataclasses, multiprocessing, sys, torch, milepost as mp
from torch.utils.data import DataLoader, Dataset, default_collate

@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor

def collate(examples):
    return Pair(*default_collate(examples))

class Points(Dataset):
    def __len__(self):
        return 32
    def __getitem__(self, index):
        return torch.full((8,), index / 32), index % 3

class Mine(mp.Task):
    def build_model(self):
        return torch.nn.Linear(8, 3)
    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch.x), batch.y)

def main(path, method, when):
    multiprocessing.set_start_method(method, force=True)
    data = lambda: mp.Batches(Points(), 8, workers=1, collate_fn=collate)

    def score(model):
        loader = DataLoader(Points(), 8, num_workers=1, collate_fn=collate, timeout=120)
        losses = [Mine().loss(model, batch) for batch in loader if type(batch) is Pair]
        return {"loss": sum(losses) / 4, "method": multiprocessing.get_start_method() == method}

    evals = [mp.EvalSpec(data, when=when), mp.EvalSpec(score=score, name="own", when=when)]
    mp.train_and_evaluate(mp.Estimator(Mine(), mp.RunConfig(path, device="cpu")), mp.TrainSpec(data, 2), evals)
"""


def run_script(tmp_path, ending, *arguments):
    (script := tmp_path / "script.py").write_text(SCRIPT + ending)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, script, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_scripts_own_classes_reach_a_sidecars_workers_and_come_back(tmp_path, run, other, method):
    for path, *way in ((run, method, "sidecar"), (other, "fork", "inline")):
        ended = run_script(tmp_path, "if __name__ == '__main__': main(*sys.argv[1:])", path, *way)
        assert ended.returncode == 0, ended.stderr
    assert final(run) == final(other) and scores(run) == scores(other) and scores(run)
    assert scores(run, "own") == [(2, {"loss": pytest.approx(scores(run)[0][1]["loss"]), "method": 1})]


@pytest.mark.slow
def test_a_script_without_a_guard_is_told_so(tmp_path, run):
    ended = run_script(tmp_path, "main(*sys.argv[1:])", run, "spawn", "inline")
    assert ended.returncode and "Put the script's work under `if __name__" in ended.stderr


@pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_loaders_own_start_method_is_kept_and_gives_the_same_run(run, other, monkeypatch, method):
    _context()  # The fork server is shared with the other tests, and must start with their imports.
    reads, state = multiprocessing.get_context(method).Value("i"), {}
    monkeypatch.setattr(sys, "inherited", True, raising=False)

    class Local(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            if torch.utils.data.get_worker_info():
                reads.value += state["fresh"]
            return torch.randn(8), index % 3

    def start(worker):
        state["fresh"] = not hasattr(sys, "inherited")

    def loader(**settings):
        return lambda: torch.utils.data.DataLoader(Local(), 8, shuffle=True, **settings)

    train(run, steps=4, data=loader(num_workers=1, multiprocessing_context=method, worker_init_fn=start))
    train(other, steps=4, data=loader())
    assert final(run) == final(other) and reads.value >= 32
    assert "reducer_override" not in vars(ForkingPickler)

import gc
import sys

import pytest
import torch

from milepost.cli.main import main
from milepost.runtime.distributed import sharding

from jobs import Jobs
from support import Process

torch.set_num_threads(1)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Every later collection would walk through all that the libraries have imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if "fsdp" in item.name and not item.get_closest_marker("gpu") and not sharding.runs_on_cpus():
        pytest.skip("this torch's FSDP does not run on CPUs")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def other(tmp_path):
    return tmp_path / "other"


@pytest.fixture
def spawn(tmp_path):
    started = []

    def start(function):
        started.append(Process(function, tmp_path / f"process-{len(started)}.log"))
        return started[-1]

    yield start
    for process in started:
        if process.alive:
            process.kill()


@pytest.fixture
def jobs(spawn, tmp_path):
    return Jobs(spawn, tmp_path)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in `tmp_path`. Returns the exit code, standard output and error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return (ended.value.code, *capsys.readouterr())

    return call

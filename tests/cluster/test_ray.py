"""Clients of one real Ray. Ray asks cloud metadata addresses, so it and they run in a namespace with no way out."""

import contextlib
import importlib.util
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch

import milepost as mp
from milepost.cli.main import main

import namespaces
from support import (
    Call,
    Noisy,
    at_step,
    eval_data,
    final,
    on_disk,
    scored,
    scores,
    task_with,
    train,
    train_data,
    wait_until,
)

pytestmark = pytest.mark.cluster

ADDRESS = "ray://127.0.0.1:10001"
REMOTE = {"remote_cluster": ADDRESS}
TESTS = Path(__file__).parents[1]

PROGRAM = """
import json, os, pathlib, sys, torch, milepost as mp
from torch import nn

class Mine(mp.Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))
    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

class DieOnce(mp.Hook):
    def __init__(self, mark):
        self.mark = pathlib.Path(mark)
    def after_step(self, ctx):
        if ctx.rank == 1 and ctx.step == 13 and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), 9)

def experiment(path=None, steps=None, hooks=(), **config):
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    data = lambda: mp.Batches((x, x[:, :3].argmax(1)), 8)
    estimator = mp.Estimator(Mine(), mp.RunConfig(path, device="cpu", threads=1, **config))
    return estimator, mp.TrainSpec(data, steps, hooks=hooks), mp.EvalSpec(data, exporters=mp.FinalExporter())

if __name__ == "__main__":
    path, mark, address = sys.argv[1:]
    made = experiment(path, 20, [DieOnce(mark)], save_checkpoints_steps=5, remote_cluster=address, remote_trainers=2)
    print(json.dumps(mp.train_and_evaluate(*made, overwrite=True)))
"""


class Ray:
    def __init__(self, name):
        self.name = name
        self.environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        self.environment |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_CLIENT_RECONNECT_GRACE_PERIOD": "3",
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)])),
        }

    def python(self, *arguments, **options):
        command = ["ip", "netns", "exec", self.name, sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment, text=True, **options)

    def actors(self):
        return self.processes("ray::Actor")

    def processes(self, word):
        found = []
        for pid in namespaces.pids(self.name):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [pid] * (word in " ".join(psutil.Process(pid).cmdline()))
        return found


@pytest.fixture(scope="module")
def ray():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed: it comes with the `ray` extra")
    # Not under `tmp_path`, which is too long for the paths of Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        namespaces.namespace() as name,
    ):
        cluster, log = Ray(name), Path(folder, "head.log")
        options = ["--head", "--block", "--num-cpus=3", "--num-gpus=0", "--node-ip-address=127.0.0.1"]
        options += ["--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=100000000"]
        options += ["--ray-client-server-port=10001", f"--temp-dir={folder}"]
        with log.open("w") as file:
            head = cluster.python("-u", "-m", "ray.scripts.scripts", "start", *options, stdout=file, stderr=file)
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text() or head.poll() is not None, 120)
            assert head.poll() is None, log.read_text()
            yield cluster
        finally:
            head.kill()
            head.wait()


@pytest.fixture
def client(ray, spawn):
    """Starts a function as a client. After the test, no actor may be left."""
    name, environment = ray.name, ray.environment

    def start(function):
        def inside():
            namespaces.enter(name)
            os.environ.clear()
            os.environ.update(environment)
            os.dup2(2, 1)
            function()

        return spawn(inside)

    yield start
    wait_until(lambda: not ray.actors(), 10)


def ended(process):
    wait_until(lambda: not process.alive, 180)
    return process.wait()


def command(*arguments, address=ADDRESS):
    return lambda: main(["train", *map(str, arguments), "--cluster", address])


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    return path


def test_a_script_outlives_a_killed_actor_and_ends_as_an_unbroken_run(ray, client, jobs, program, run, other, tmp_path):
    train(run, steps=5)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with ray.python(program, run, tmp_path / "died", ADDRESS, **pipes) as script:
        settings = ["--model-dir", str(other), "-o", "train.max_steps=20", "-o", "run.save_checkpoints_steps=5"]
        ranks = jobs.ranks(2, lambda: main(["train", str(program), *settings]))
        out, error = script.communicate(timeout=240)
    assert script.returncode == 0, error
    assert [process.wait() for process in ranks] == [0, 0]
    assert final(run) == final(other) and scores(run) == scores(other) and scored(run) == [5, 10, 15, 20]
    assert json.loads(out) == [scores(run)[-1][1], {"final": f"{run}/export/final/20"}]
    assert error.count("starts again") == 1 and "resuming from step" in error and "eval at step 20" in error


@pytest.mark.parametrize("address", [ADDRESS, "127.0.0.1:6379"])
def test_a_yaml_config_runs_on_two_trainers_and_an_evaluator(client, run, address):
    config = TESTS.parent / "examples/digits.yaml"
    process = client(command(config, "--model-dir", run, "--processes", 2, "-o", "train.max_steps=20", address=address))
    assert ended(process) == 0, process.output
    assert "running 2 trainers and an evaluator" in process.output and scored(run) == [20]
    assert f"accuracy {scores(run)[0][1]['accuracy']:.4g}" in process.output
    assert f"export best: {run}/export/best/20" in process.output


@pytest.mark.parametrize(("number", "trainers"), [(signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_progress_streams_and_a_signal_to_the_client_saves(ray, client, program, run, number, trainers):
    process = client(command(program, "--model-dir", run, "--processes", trainers))
    wait_until(lambda: "step 100" in process.output or not process.alive, 120)
    assert len(ray.actors()) == trainers + 1 and not on_disk(run), process.output
    os.kill(process.pid, number)
    assert ended(process) == 128 + number, process.output
    assert mp.status(run)["state"] == "interrupted" and f"by a signal at step {on_disk(run)[-1]}" in process.output


def test_a_client_whose_server_dies_says_so_and_leaves_no_actor(ray, client, run):
    config = {**REMOTE, "save_checkpoints_steps": 10**9, "peer_timeout_secs": 10}
    process = client(lambda: train(run, steps=10**9, config=config))
    wait_until(lambda: "step 100" in process.output or not process.alive, 120)
    assert ray.actors(), process.output
    for pid in ray.processes("specific-server"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert ended(process) == 1 and f"{ADDRESS} was lost" in process.output, process.output


def test_a_client_whose_server_dies_as_it_starts_gets_another(ray, client, run):
    def servers():
        return {*ray.processes("specific-server")} - {*ray.processes("setup_worker")}

    earlier, process = servers(), client(lambda: train(run, config=REMOTE))
    os.kill(wait_until(lambda: servers() - earlier).pop(), signal.SIGKILL)
    assert ended(process) == 0 and "is asked again" in process.output and on_disk(run) == [5, 10], process.output


def test_a_wrong_token_is_refused(client, run):
    def program():
        os.environ["RAY_AUTH_TOKEN"] = "wrong"
        train(run, config=REMOTE)

    process = client(program)
    assert ended(process) == 1 and f"error: the Ray cluster at {ADDRESS} did not accept" in process.output, (
        process.output
    )


def test_a_plateau_scheduler_of_the_tasks_own_gets_its_results(client, run, other):
    def program(path, config):
        def build(self, optimizer, total_steps):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)

        train(path, task_with(Noisy, build_scheduler=build), 20, mp.EvalSpec(eval_data()), config=config)

    process = client(lambda: program(run, REMOTE))
    program(other, {})
    assert ended(process) == 0, process.output
    assert final(run) == final(other) and "so the trainers evaluate" in process.output


def test_an_exception_on_one_rank_comes_back_as_itself(client, run):
    def program():
        class Own(Exception):
            pass

        def fail(ctx):
            if ctx.rank == 1:
                raise Own("on purpose")

        with pytest.raises(Own, match=r"(?s)on purpose.*by rank 1.*in fail"):
            train(run, steps=10**9, hooks=[at_step(7, fail)], config={**REMOTE, "remote_trainers": 2})

    process = client(program)
    assert ended(process) == 0, process.output
    assert mp.status(run)["state"] == "failed" and on_disk(run) == [5]


def test_a_config_error_on_the_evaluator_alone_stops_training_with_a_save(client, run):
    def program():
        spec = mp.EvalSpec(eval_data(), early_stopping=mp.EarlyStopping("acuracy", "max", patience=2))
        slow = Call(after_step=lambda ctx: time.sleep(0.01))
        train(run, None, 10**9, spec, hooks=[slow], config={**REMOTE, "save_checkpoints_steps": 10**6})

    process = client(program)
    assert ended(process) == 2 and "acuracy" in process.output.splitlines()[-1], process.output
    assert mp.status(run)["state"] == "interrupted"


def test_a_config_error_on_the_trainer_does_not_wait_for_the_evaluator(client, run):
    process = client(lambda: train(run, data=lambda: 7, evals=mp.EvalSpec(eval_data()), config=REMOTE))
    assert ended(process) == 2 and "input_fn" in process.output and "Traceback" not in process.output, process.output


@pytest.mark.parametrize(
    ("config", "code", "message"),
    [
        ({"remote_cluster": "ray://127.0.0.1:9"}, 1, "waiting for the Ray cluster at ray://127.0.0.1:9"),
        ({"remote_cluster": "ray://127.0.0.1"}, 2, "must be like ray://HOST:10001"),
        ({**REMOTE, "remote_resources": {"CPU": 64}}, 1, "start 1 of 1 processes with 64 CPU each"),
    ],
)
def test_a_cluster_that_is_not_there_or_too_small_is_named(client, run, config, code, message):
    process = client(lambda: train(run, config={**config, "join_timeout_secs": 3}))
    assert ended(process) == code and message in process.output.splitlines()[-1], process.output
    assert not run.exists()


def test_a_sweep_on_the_cluster_decides_as_a_local_one(client, ray, tmp_path):
    def experiment(lr=0.1):
        spec = mp.TrainSpec(train_data(), 18, optimizer=mp.OptimizerSpec("sgd", lr=lr))
        return (
            mp.Estimator(Noisy(), mp.RunConfig(device="cpu")),
            spec,
            mp.EvalSpec(eval_data()),
            mp.EvalSpec(eval_data(seed=2)),
        )

    def sweep(name, **where):
        mp.sweep(experiment, tmp_path / name, space={"lr": [0.001, 1e30, 0.1, 0.3]}, **where)

    remote = client(lambda: sweep("remote", cluster=ADDRESS))
    assert ended(remote) == 0, remote.output
    assert "3 at a time" in remote.output
    sweep("local", parallel=1)
    remote, local = (
        [
            (trial["number"], trial["state"], trial["step"], trial["metrics"], trial["test"])
            for trial in mp.status(path)["trials"]
        ]
        for path in (tmp_path / "remote", tmp_path / "local")
    )
    assert remote == local and local[0][2] == 18 and local[0][4] and local[-1][1] == "failed"
    wait_until(lambda: not ray.processes("slot_server"), 30)

"""Real torchrun agents. Their stores listen on every interface, so they get a network of their own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

import namespaces
from support import Noisy, fingerprints, on_disk, results, train, wait_until

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
HELD = """
import os, pathlib, sys, time
from support import Noisy, at_step, train

def hold(ctx):
    if not (mark := pathlib.Path(sys.argv[1] + "-killed")).exists():
        pathlib.Path(f"{sys.argv[1]}-held-{ctx.rank}").write_text(str(os.getppid()))
        while not mark.exists():
            time.sleep(0.05)

train(sys.argv[1], Noisy(), 20, hooks=[at_step(13, hold)])
"""


@pytest.fixture
def agent(tmp_path):
    started = []

    def start(*arguments, **variables):
        # One thread, as the unbroken run has: their number decides the last bits.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", **variables}
        command = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
        with (log := tmp_path / f"agent-{len(started)}.log").open("w") as file:
            started.append(subprocess.Popen(command, env=environment, cwd=ROOT, stdout=file, stderr=file))
        started[-1].output = log.read_text
        return started[-1]

    with namespaces.namespace() as name:
        yield start
    for process in started:
        process.wait()


def test_a_killed_node_is_replaced_and_the_run_ends_as_an_unbroken_one(agent, jobs, run, other, tmp_path):
    (script := tmp_path / "script.py").write_text(HELD)

    def node(host):
        options = ["--nnodes=2", "--max-restarts=3", "--local-addr=127.0.0.1", f"--rdzv-conf=is_host={host}"]
        options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--rdzv-id=job"]
        return agent(*options, script, run, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

    stays, dies = node(1), node(0)
    jobs.run(2, lambda: train(other, Noisy(), 20) and None)
    wait_until(lambda: len(list(tmp_path.glob("run-held-*"))) == 2 and on_disk(run) == [5, 10], 180)
    for process in [psutil.Process(dies.pid), *psutil.Process(dies.pid).children()]:
        process.send_signal(signal.SIGKILL)
    (tmp_path / "run-killed").touch()
    new = node(0)
    assert [stays.wait(400), new.wait(60)] == [0, 0], stays.output() + new.output()
    assert "resuming from step 10" in stays.output() + new.output() and fingerprints(run) == fingerprints(other)


def test_the_train_job_makes_one_job_of_its_pods(agent, run):
    runtime, job = YAML(typ="safe").load_all(ROOT / "examples/cluster/trainjob.yaml")
    assert job["spec"]["runtimeRef"] == {"name": runtime["metadata"]["name"], "kind": runtime["kind"]}
    launcher, *arguments = (trainer := job["spec"]["trainer"])["command"]
    given = {"NNODES": trainer["numNodes"], "NPROC_PER_NODE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    variables = {f"PET_{name}": str(value) for name, value in given.items()}
    arguments += ["--model-dir", run, "-o", "train.max_steps=2"]
    pods = [agent(*arguments, **variables, PET_NODE_RANK=str(index)) for index in range(trainer["numNodes"])]
    assert launcher == "torchrun" and [pod.wait(240) for pod in pods] == [0, 0], pods[0].output()
    assert "on 2 ranks (ddp)" in pods[0].output() and results(run)[0]["step"] == 2

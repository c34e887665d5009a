"""No scheduler runs here. What can be checked is that the manifests parse, and that their commands train."""

import os
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from support import on_disk

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "examples/cluster"


@pytest.fixture
def trains(cli, run, monkeypatch):
    def check(command):
        monkeypatch.chdir(ROOT)
        code, _, error = cli(*command[1:], "--model-dir", run, "-o", "train.max_steps=1")
        assert (command[0], code, on_disk(run)) == ("milepost", 0, [1]), error

    return check


@pytest.mark.parametrize(
    ("file", "key", "container", "roles"),
    [
        ("pytorchjob.yaml", "pytorchReplicaSpecs", "pytorch", {"Master", "Worker"}),
        ("tfjob.yaml", "tfReplicaSpecs", "tensorflow", {"Chief", "Worker", "PS", "Evaluator"}),
    ],
)
def test_every_pod_runs_one_command_that_trains(trains, file, key, container, roles):
    replicas = YAML(typ="safe").load(MANIFESTS / file)["spec"][key]
    assert set(replicas) == roles and {each["restartPolicy"] for each in replicas.values()} == {"OnFailure"}
    containers = [item for each in replicas.values() for item in each["template"]["spec"]["containers"]]
    assert containers == [containers[0]] * len(roles) and containers[0]["name"] == container
    trains(containers[0]["command"])


def submit(folder, code, restarts=0):
    """Runs the batch script with stand-ins for Slurm's programs. Returns the lines of what it called."""
    for name, status in (("srun", code), ("scontrol", 0)):
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {status}\n')
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    done = subprocess.run(["bash", MANIFESTS / "slurm.sbatch"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (code, "")
    return done.stdout.splitlines()


def test_the_batch_script_runs_a_command_that_trains(trains, tmp_path):
    words = submit(tmp_path, 0)[0].split()
    trains(words[words.index("milepost") :])


@pytest.mark.parametrize(
    ("code", "restarts", "again"), [(0, 0, False), (2, 0, False), (143, 9, True), (1, 0, True), (1, 5, False)]
)
def test_the_batch_script_requeues_only_what_may_go_on(tmp_path, code, restarts, again):
    assert submit(tmp_path, code, restarts)[1:] == ["scontrol requeue 7"] * again

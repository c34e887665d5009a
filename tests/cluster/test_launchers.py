"""One unchanged program under each way of starting it."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import milepost as mp
from milepost.cli.main import main
from milepost.run.directory import Run

from jobs import cluster, free_address, succeeded
from support import Noisy, estimator, eval_data, fingerprints, on_disk, results, scored, train, train_data, wait_until

DIGITS = str(Path(__file__).parents[2] / "examples" / "digits.py")
LINEAR = """
import torch, milepost as mp

class Task(mp.Task):
    def build_model(self): return torch.nn.Linear(2, 1)
    def loss(self, model, batch): return model(batch).square()

def experiment():
    data = lambda: mp.Batches(torch.ones(8, 2), 4)
    config = mp.RunConfig("replaced", save_checkpoints_steps=20)
    return mp.Estimator(Task(), config), mp.TrainSpec(data, 10), mp.EvalSpec(data)
"""
RESTARTED = """
import os, sys
import milepost as mp
from support import Noisy, at_step, eval_data, train

first = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
kill = at_step(13, lambda ctx: first and ctx.rank == 1 and os.kill(os.getpid(), 9))
train(sys.argv[1], Noisy(), 20, mp.EvalSpec(eval_data()), hooks=[kill])
"""


@pytest.mark.parametrize("way", ["alone", "ddp", "fsdp", "slurm", "parameter servers"])
@pytest.mark.slow
def test_the_digits_example_runs_unchanged(jobs, tmp_path, way):
    def program():
        os.chdir(tmp_path)
        if way == "fsdp":
            with pytest.raises(SystemExit, match="0"):
                main(["train", DIGITS, "--fleet", "-o", "run.train_distribute=fsdp"])
        else:
            runpy.run_path(DIGITS, run_name="__main__")

    if way == "parameter servers":
        processes = list(jobs.roles(cluster(chief=1, worker=2, ps=2, evaluator=1), program).values())
    elif way == "slurm":
        step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": free_address()[10:]}
        processes = [jobs.start(program, {**step, "SLURM_PROCID": index}) for index in "01"]
    else:
        processes = jobs.ranks(1 if way == "alone" else 2, program)
    succeeded(processes)
    found = results(tmp_path / "runs/digits-mlp", "val")
    assert [(result["step"], result["examples"]) for result in found] == [(step, 360) for step in range(100, 1001, 100)]
    assert found[-1]["metrics"]["accuracy"] >= 0.95 and all("probe" in result["checks"] for result in found)
    assert {"alone": "on cpu in", "slurm": "Slurm", "parameter servers": "on 2 ps"}.get(way, way) in processes[0].output


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_the_run_resumes_exactly(run, other, jobs, tmp_path):
    # torchrun's store listens on every interface, so it gets a network of its own.
    alone = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("it needs a network namespace, from unshare and iproute2")
    (script := tmp_path / "script.py").write_text(RESTARTED)
    jobs.run(2, lambda: (setattr(sys, "argv", ["", str(other)]), runpy.run_path(str(script)))[0])
    host, port = free_address().split(":")
    command = [*alone, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += [f"--master-addr={host}", f"--master-port={port}", str(script), str(run)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0 and "resuming from step 10" in ended.stderr, ended.stderr
    assert fingerprints(run) == fingerprints(other)


def test_processes_trains_on_ranks_stops_on_a_signal_and_prints_one_document(run, spawn, tmp_path):
    (script := tmp_path / "linear.py").write_text(LINEAR)

    def command(*more):
        sys.stdout = open(tmp_path / "out", "w", buffering=1)  # noqa: SIM115
        main(["train", str(script), "--model-dir", str(run), "--processes", "2", "--json", *more])

    first = spawn(lambda: command("-o", "train.max_steps=1000000"))
    wait_until(lambda: on_disk(run), 120)
    (rank,) = [child for child in psutil.Process(first.pid).children() if "train" in child.cmdline()]
    os.kill(first.pid, signal.SIGTERM)
    assert first.wait() == 143 and not rank.is_running() and mp.status(run)["state"] == "interrupted"
    steps = on_disk(run)[-1] + 10
    second = spawn(lambda: command("-o", f"train.max_steps={steps}"))
    assert second.wait() == 0 and "on 2 ranks (ddp)" in second.output
    assert json.loads((tmp_path / "out").read_text())["step"] == steps


def test_the_language_example_accumulates_and_shards_to_one_processs_loss(run, other, jobs, tmp_path):
    (tmp_path / "tinyshakespeare").mkdir()
    (tmp_path / "tinyshakespeare/input.txt").write_text("".join(f"{n} and {n * 7 % 13}.\n" for n in range(400)))

    def program(path):
        os.environ["MILEPOST_DATA"] = str(tmp_path)
        with pytest.raises(SystemExit, match="0"):
            config = Path(DIGITS).with_name("shakespeare.yaml")
            main(["train", str(config), "--model-dir", str(path), "-o", "train.max_steps=3"])

    jobs.run(1, lambda: program(other))
    jobs.run(2, lambda: program(run))
    assert results(run)[0]["metrics"] == pytest.approx(results(other)[0]["metrics"], rel=1e-4)
    assert "probe" in results(run)[0]["checks"] and len(list(run.glob("checkpoints/3/model-*"))) == 2


def test_the_evaluator_leaves_a_run_alone_while_the_chief_deletes_it(run, jobs):
    train(run, Noisy(), 5)

    def program():
        def slowly(self, reopen=Run.reopen):  # As on an object store.
            Run.reopen = reopen
            reopen(self)
            time.sleep(2)

        Run.reopen = slowly
        mp.train_and_evaluate(estimator(run), mp.TrainSpec(train_data(), 10), mp.EvalSpec(eval_data()), overwrite=True)

    evaluator = jobs.role(layout := cluster(chief=1, evaluator=1), "evaluator", 0, program)
    wait_until(lambda: "for the chief to open" in evaluator.output)
    succeeded([jobs.role(layout, "chief", 0, program), evaluator])
    assert scored(run) == [5, 10] and not re.search("fail|warning|error", evaluator.output), evaluator.output

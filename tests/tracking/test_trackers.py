import collections
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest
import torch

import milepost as mp
from milepost.run.logs.event_reading import Scalars
from milepost.storage.opening import open_files

from support import Call, Crash, Noisy, at_step, crash, eval_data, final, points, scores, train, wait_until

CONFIG = {"save_summary_steps": 2}


@pytest.fixture(autouse=True)
def nothing_leaves_this_host(monkeypatch, tmp_path):
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    places = dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    for name, value in (quiet | places | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextlib.contextmanager
def mlflow_server(folder, port):
    mlflow, uri = pytest.importorskip("mlflow"), f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True)

    def answers():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{uri}/health", timeout=5):
            return True
        return False

    try:
        wait_until(answers, 180)
        yield mlflow.MlflowClient(uri)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def curve(run, tag):
    return list(zip(*Scalars(open_files(run), "train").read()[tag], strict=True))


def own_loop(run, hooks, fails_at=None):
    torch.manual_seed(0)
    model, (x, y) = torch.nn.Linear(8, 3), points().tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    spec = mp.EvalSpec(score=lambda model: {"accuracy": model(x).argmax(1) == y}, name="val")
    config = mp.RunConfig(run, save_checkpoints_steps=5, **CONFIG)
    with mp.Session(config, model, state={"optimizer": optimizer}, evaluate=spec, test=spec, hooks=hooks) as session:
        for inputs, targets in session.batches(mp.Batches((x, y), 8), max_steps=15):
            if session.step == fails_at:
                raise Crash
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(inputs), targets)).backward()
            optimizer.step()
            session.log(loss=loss)


@pytest.mark.slow
def test_mlflow_has_one_run_with_each_step_once_through_an_outage_a_kill_and_resumes(
    run, other, tmp_path, spawn, caplog
):
    port = free_port()

    def go(path, steps, *hooks, lr=0.01):
        tracker = mp.MLflow("trial", tracking_uri=f"http://127.0.0.1:{port}", tags={"team": "a"})
        settings = {"evals": mp.EvalSpec(eval_data()), "optimizer": mp.OptimizerSpec("adam", lr=lr)}
        return train(path, Noisy(), steps, config=CONFIG, hooks=[*hooks, *[tracker] * (path == run)], **settings)

    go(run, 10)  # Nothing listens yet.
    assert "MLflow does not have all of this run" in caplog.text and mp.status(run)["state"] == "finished"
    with mlflow_server(tmp_path, port) as client:

        def found():
            experiment = client.get_experiment_by_name("trial")
            return client.search_runs([experiment.experiment_id]) if experiment else []

        def history(key):
            return [(item.step, item.value) for item in client.get_metric_history(found()[0].info.run_id, key)]

        def until_sent(ctx):
            while ctx.step == 14 and not (tmp_path / "seen").exists():
                os.sched_yield()

        environment = dict(os.environ)
        stuck = spawn(
            lambda: (os.environ.update(environment), go(run, 20, Call(before_step=until_sent), at_step(12, slow_down)))
        )
        wait_until(
            lambda: found() and (12, pytest.approx(dict(curve(run, "loss")).get(12))) in history("train/loss"), 120
        )
        assert found()[0].info.status == "RUNNING"
        stuck.kill()
        wait_until(lambda: found()[0].info.status == "KILLED")
        go(run, 20)
        go(run, 30, lr=0.002)
        (tracked,) = found()
        assert sorted(history("train/loss")) == curve(run, "loss") and len(curve(run, "loss")) == 15
        assert sorted(history("eval/accuracy")) == [(step, own["accuracy"]) for step, own in scores(run)]
        assert tracked.info.status == "FINISHED" and tracked.data.params["train.optimizer.lr"] == "0.01"
        assert "step 20: train.optimizer.lr from 0.01 to 0.002" in tracked.data.tags["milepost.changes"]

        with pytest.raises(Crash):
            own_loop(tmp_path / "own", [mp.MLflow("trial", tracking_uri=client.tracking_uri)], fails_at=8)
        assert [item.info.status for item in found()] == ["FAILED", "FINISHED"]
    go(other, 20)
    go(other, 30, lr=0.002)
    assert final(other) == final(run)


def slow_down(ctx):
    """Until the next poll, at which the curves reach the disk."""
    signal.sigtimedwait([], 3)


def offline_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, whole = file.read_bytes(), 7, b""
        while at + 7 <= len(data):  # LevelDB's log: pieces with a checksum, a length and a kind, in blocks of 32 kB.
            if (left := -at % 2**15) < 7:
                at += left
            length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                yield Record.FromString(whole)
                whole = b""


def test_wandb_has_one_run_of_a_users_loop_with_each_step_once(run, other, tmp_path):
    pytest.importorskip("wandb")
    with pytest.raises(Crash):
        own_loop(run, [mp.WandB("trial", tags=["a"])], fails_at=9)
    own_loop(run, [mp.WandB("trial", tags=["a"])])
    records, logged = list(offline_records(tmp_path)), collections.defaultdict(list)
    for record in records:
        row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for key, value in row.items():
            logged[key].append((row["step"], value))
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    own_loop(other, [])
    assert logged["train/loss"] == curve(other, "loss") and len(logged["train/loss"]) == 8
    for name in ("val", "test"):
        assert logged[f"{name}/accuracy"] == [(step, own["accuracy"]) for step, own in scores(run, name)] != []
    config = {
        item.key or ".".join(item.nested_key): item.value_json for record in records for item in record.config.update
    }
    assert config["train.optimizer.lr"] == "0.1"
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]


def test_a_server_that_never_answers_costs_only_the_wait_at_the_end(run, caplog):
    pytest.importorskip("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        train(run, hooks=[mp.MLflow(tracking_uri=f"http://127.0.0.1:{silent.getsockname()[1]}", wait_secs=0.5)])
    assert mp.status(run)["state"] == "finished" and "Run the same command again to send the rest" in caplog.text


def test_a_missing_client_is_named_and_a_session_takes_no_other_hook(monkeypatch, run):
    with pytest.raises(mp.ConfigError, match="list of trackers"):
        own_loop(run, [at_step(1, crash)])
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(mp.ConfigError, match="`wandb` extra"):
        mp.WandB()

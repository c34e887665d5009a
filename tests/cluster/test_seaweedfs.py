"""A trainer and two evaluators on a real S3 server, which stops answering for longer than a claim lasts."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import milepost as mp
from milepost.run.leases import LIFETIME_SECS
from milepost.storage.opening import open_files

from jobs import free_address
from support import Noisy, at_step, estimator, eval_data, exported, final, on_disk, scores, train, wait_until

pytestmark = pytest.mark.cluster


@pytest.fixture
def server(tmp_path, monkeypatch):
    if not (weed := os.environ.get("MILEPOST_WEED") or shutil.which("weed")):
        pytest.skip("SeaweedFS is not installed: put `weed` on PATH, or name it in MILEPOST_WEED")
    import s3fs

    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {name: free_address().rpartition(":")[2] for name in names}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    (folder := tmp_path / "weed").mkdir()
    command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=32"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    credentials = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    with (tmp_path / "weed.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env={**os.environ, **credentials})
    process.environment = {**credentials, "AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": endpoint}
    for name, value in process.environment.items():
        monkeypatch.setenv(name, value)

    def listening():
        assert process.poll() is None, (tmp_path / "weed.log").read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{endpoint}/status", timeout=1):
            return True

    try:
        wait_until(listening, 120)
        s3fs.S3FileSystem.clear_instance_cache()  # Each instance keeps the endpoint that it was made with.
        s3fs.S3FileSystem().mkdir("milepost")
        yield process
    finally:
        process.kill()
        process.wait()
        s3fs.S3FileSystem.clear_instance_cache()
        for name, port in ports.items():  # It puts these there whatever it is told.
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


class Heavy(Noisy):
    """Large enough for an upload in several parts."""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("ballast", torch.arange(10**7, dtype=torch.float32))
        return model


def test_a_trainer_and_two_evaluators_outlast_a_server_that_is_paused_mid_save(server, spawn, tmp_path, run):
    url, paused, environment, pid = "s3://milepost/run", tmp_path / "paused", server.environment, server.pid
    config = {"keep_checkpoint_max": 2}

    def spec(when):
        return mp.EvalSpec(eval_data(), when=when, exporters=mp.BestExporter())

    def trainer():
        from milepost.storage.s3 import S3

        os.environ.update(environment)
        call = S3._call

        def pausing(self, method, **arguments):
            if arguments.get("PartNumber") == 2 and "checkpoints/15/" in arguments["Key"] and not paused.exists():
                os.kill(pid, signal.SIGSTOP)
                paused.touch()
            return call(self, method, **arguments)

        S3._call = pausing
        both = at_step(1, lambda ctx: wait_until(lambda: len(mp.status(url)["roles"]) == 3))
        train(url, Heavy(), 40, spec("external"), config=config, hooks=[both])

    def evaluator():
        os.environ.update(environment)
        mp.evaluate_run(estimator(url, Heavy(), **config), spec("external"), follow=True)

    processes = [spawn(role) for role in (trainer, evaluator, evaluator)]
    wait_until(lambda: paused.exists() or not processes[0].alive, 180)
    time.sleep(LIFETIME_SECS + 10)
    assert all(process.alive for process in processes), [process.output for process in processes]
    server.send_signal(signal.SIGCONT)
    wait_until(lambda: not any(process.alive for process in processes), 240)
    assert [process.wait() for process in processes] == [0, 0, 0], [process.output for process in processes]
    assert "Trying again" in processes[0].output

    train(run, Heavy(), 40, spec("inline"), config=config)
    assert final(url) == final(run) and scores(url) == scores(run) and len(scores(url)) == 8
    assert on_disk(url) == on_disk(run) and exported(url, "best") == exported(run, "best")
    scored = re.findall(r"(?m)^eval at step (\d+): ", "".join(process.output for process in processes))
    assert sorted(map(int, scored)) == list(range(5, 41, 5))
    assert sorted(open_files(url).list("checkpoints")) == ["35", "40"]
    assert not mp.status(url)["failures"] and mp.verify(estimator(url, Heavy())).ok

    store = open_files("s3://milepost/races")
    with ThreadPoolExecutor(3) as pool:
        for name in "abc":  # Few, since the server makes each loser of a race wait for a second or more.
            assert sum(pool.map(store.create, [name] * 3, [b"1", b"2", b"3"])) == 1

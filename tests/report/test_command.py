import http.client
import json
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from made_runs import MadeRun
from support import tree, wait_until


def test_the_command_writes_one_file_without_torch(run, tmp_path):
    made = MadeRun(run)
    made.score(1, {"accuracy": 0.5})
    made.log({1: {"loss": 1.0}})
    code = "import sys; sys.modules['torch'] = None; from milepost.cli.main import main; main()"
    command = [sys.executable, "-c", code, "report", run, "--output", "new/page.html", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert [str(file) for file in (tmp_path / "new").iterdir()] == [json.loads(done.stdout)["path"]]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("run", "either --output FILE.html or --serve"),
        ("run --serve --output a.html", "either --output FILE.html or --serve"),
        ("run --output a.html --port 1", "need --serve"),
        ("run --serve --json", "cannot be used together"),
        ("run nowhere --output a.html", "nowhere is not a Milepost run"),
        ("run --output run/run.json", "must end in .html"),
        ("run --output run/run.json/a.html", "lies under a file"),
    ],
)
def test_wrong_usage_is_explained_and_writes_nothing(cli, run, tmp_path, arguments, said):
    MadeRun(run)
    before = tree(tmp_path)
    code, _, error = cli("report", *arguments.split())
    assert code == 2 and said in error and tree(tmp_path) == before


def test_a_port_that_is_taken_is_explained(cli, run):
    MadeRun(run)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = cli("report", run, "--serve", "--port", taken.getsockname()[1])
    assert code == 2 and "Port 0 takes any free one" in error


def test_the_server_is_on_loopback_serves_only_the_report_and_outlives_a_run_that_is_away(run):
    MadeRun(run)
    command = [sys.executable, "-m", "milepost", "report", run, "--serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as server:
        try:
            address = urlsplit(next(word for word in server.stderr.readline().split() if word.startswith("http")))
            assert address.hostname == "127.0.0.1"

            def get(path, **headers):
                link = http.client.HTTPConnection(address.netloc)
                link.request("GET", path, headers=headers)
                with link.getresponse() as reply:
                    return reply.status, reply.getheader("ETag"), reply.read()

            tag = get("/data.json")[1]
            assert get("/data.json", **{"If-None-Match": tag})[0] == 304
            assert [get(path)[0] for path in ("/?a", "/run.json", "/../run.json")] == [200, 404, 404]
            assert [get("/data.json", Host=host)[0] for host in ("localhost:9", "other.test", "[")] == [200, 403, 403]
            (run / "run.json").rename(run / "away")
            wait_until(lambda: b"is not a Milepost run" in get("/data.json")[2])
            (run / "away").rename(run / "run.json")
            assert get("/data.json")[0] == 200
            server.send_signal(signal.SIGINT)
            assert server.wait() == 0 and server.stderr.read() == ""
        finally:
            server.kill()


def hear_ctrl_c():
    """A shell has what it runs in the background ignore it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)

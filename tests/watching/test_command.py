"""The user's command: what it is given, what is read from it, and how it ends."""

import contextlib
import json
import math
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

import milepost as mp
from milepost.watching.command import Output

from support import scored, wait_until


@pytest.fixture
def script(folder, tmp_path):
    """One checkpoint, and a command from the text of a shell script."""
    (folder / "step=1.ckpt").write_text('{"loss": 0.5}')

    def command(text):
        (file := tmp_path / "score it.sh").write_text(text)
        return f"sh {shlex.quote(str(file))} {{checkpoint}} --step={{step}}"

    return command


def once(folder, command, run, **settings):
    return mp.watch(folder, command, run, once=True, settle_secs=0, **settings)


def failure(run):
    return json.loads(max(run.glob("results/eval/*.failure-*.json")).read_text())


def ended(pid_file):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_path_is_one_argument_whatever_is_in_it(cli, script, folder, tmp_path):
    (folder / "step=1.ckpt").rename(folder / '-rf it\'s "$(touch ran)" {step}; step=1.ckpt')
    command = script('test $# = 2 && test "$2" = --step=1 && cat "$1"')
    code, out, _ = cli("watch", folder, "--run", command, "--model-dir=-my run", "--once", "--settle=0", "--json")
    assert (code, [item["metrics"] for item in json.loads(out)["evaluations"]]) == (0, [{"loss": 0.5}])
    with pytest.raises(mp.EvaluationError, match="stands inside a script"):
        once(folder, "sh -c 'cat {checkpoint}'", tmp_path / "run", max_attempts=1)
    assert not (tmp_path / "ran").exists()


def test_the_metrics_are_the_last_line_of_json_among_any_amount_of_output(script, folder, run):
    command = script(
        """echo '{"loss": 9}'; yes 'a line of a log' | head -c 5000000; head -c 5000000 /dev/zero | tee /dev/stderr
        printf '50%%\\r{"loss": NaN, "val": {"top1": 0.5, "ap": [1, null]}, "examples": 7}\\r\\n'
        printf '\\377 {done}\\n{no json\\n3'
        echo '{"loss": 8}' >&2"""
    )
    (result,) = once(folder, command, run)
    metrics = dict(result.metrics)
    assert math.isnan(metrics.pop("loss"))
    assert (metrics, result.examples) == ({"val/top1": 0.5, "val/ap": [1, None], "examples": 7}, 7)
    assert mp.status(run)["best"] == {}


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    "text", ['{"a": 1}\n\ufeff{"é": 2}', '{"a": 1}\n{\r\n  "é": 2\r\n}\r\ndone', '{\n  "a": 1\n}\n{"é": 2}\n']
)
def test_the_last_object_counts_in_whatever_pieces_and_lines_it_comes(size, text):
    output, data = Output(), text.encode()
    for start in range(0, len(data), size):
        output.add("output", data[start : start + size])
    output.end()
    assert output.found == {"é": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('echo \'{"loss": 1}\'; seq 100000 >&2; echo "no such layer" >&2; exit 3', "exited with 3. .*: no such layer"),
        ("kill -9 $$", "died of signal 9"),
        ("echo \"{'loss': 1}\"", "printed no line of JSON"),
        ('echo \'{"loss": "1"}\'', "hold no number"),
        ('echo \'{"loss": 1}\'; printf \'{"a": "%02000000d"}\' 0', "longer than 1 MB"),
    ],
)
def test_a_failure_is_recorded_with_the_end_of_the_output(script, folder, run, text, message):
    with pytest.raises(mp.EvaluationError, match=message):
        once(folder, script(text), run, max_attempts=1)
    detail = failure(run)["traceback"]
    assert len(detail) < 20_000
    assert ("100000\nno such layer" in detail) == ("seq" in text)


def test_a_timeout_ends_the_whole_process_group(script, folder, run, tmp_path):
    command = script(f"(trap '' TERM; exec sleep 300) & echo $! > {tmp_path}/pid; echo loading; wait")
    with pytest.raises(mp.EvaluationError, match=r"stopped after 1 s.*loading"):
        once(folder, command, run, timeout_secs=1, max_attempts=1)
    assert failure(run)["cause"] == "timeout"
    wait_until(lambda: ended(tmp_path / "pid"))


def test_a_child_that_keeps_the_pipes_open_delays_nothing(script, folder, run, tmp_path):
    assert len(once(folder, script(f'sleep 3000 & echo $! > {tmp_path}/pid; cat "$1"'), run)) == 1
    wait_until(lambda: ended(tmp_path / "pid"))


def test_a_signal_ends_the_command_and_loses_nothing_and_torch_is_never_imported(script, folder, run, tmp_path):
    pid, go = tmp_path / "pid", tmp_path / "go"
    command = script(f'test -e {go} && exec cat "$1"; echo $$ > {pid}.new; mv {pid}.new {pid}; exec sleep 300')
    (tmp_path / "torch.py").write_text("import os; os._exit(99)")
    line = [sys.executable, "-m", "milepost", "watch", folder, "--run", command, "--model-dir", run, "--settle=0"]
    for number in (signal.SIGINT, signal.SIGTERM):
        with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as watcher:
            wait_until(lambda: pid.exists() or watcher.poll() is not None)
            assert mp.status(run)["state"] == "running"
            watcher.send_signal(number)
            assert "Traceback" not in watcher.communicate()[1]
        status = mp.status(run)
        assert (watcher.returncode, status["state"], status["failures"]) == (128 + number, "interrupted", [])
        assert ended(pid)
        pid.unlink()
        (folder / "step=1.ckpt").unlink(missing_ok=True)
    go.touch()
    assert subprocess.run([*line, "--once"], cwd=tmp_path).returncode == 0
    assert scored(run) == [1]

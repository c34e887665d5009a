"""The user's command, run once for each checkpoint, without a shell."""

import contextlib
import json
import os
import re
import selectors
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any

from milepost.errors import MilepostError, SettingError
from milepost.runtime import lifeline

_PLACE = "{checkpoint}"
_IN_A_SHELL = """For a shell, write: sh -c 'SCRIPT "$1"' sh {checkpoint}"""
_TAIL_BYTES = 2**13
_LINE_BYTES = 2**20
_GRACE_SECS = 3.0


class ScoringError(MilepostError):
    """A checkpoint got no metrics. `output` is the end of what its command printed."""

    def __init__(self, message: str, output: str = "", *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.output, self.timed_out = output, timed_out


class Output:
    """What matters of a command's output, in bounded memory: its end, and its last JSON object."""

    def __init__(self) -> None:
        self.found: dict[str, Any] | None = None
        self.too_long = False
        self._line, self._tails = b"", {"output": bytearray(), "error": bytearray()}

    def add(self, stream: str, data: bytes) -> None:
        self._tails[stream] += data
        del self._tails[stream][:-_LINE_BYTES]
        if stream == "output":
            lines, _, rest = (self._line + data).replace(b"\r", b"\n").rpartition(b"\n")
            self._line = rest[: _LINE_BYTES + 1]
            self._take(lines)

    def end(self) -> None:
        """An indented object counts too, or an earlier line of a log would pass for the metrics."""
        self._take(self._line)
        _, opening, rest = (b"\n" + self._tails["output"]).replace(b"\r", b"").rpartition(b"\n{\n")
        inside, closing, after = rest.partition(b"\n}")
        if opening and closing:
            self._take(b"{" + inside.replace(b"\n", b" ") + b"}\n" + after)

    def _take(self, lines: bytes) -> None:
        for line in reversed(
            re.findall(rb"^(?:\xef\xbb\xbf)?[ \t]*\{.*", lines, re.MULTILINE) if b"{" in lines else ()
        ):
            if len(line) > _LINE_BYTES:  # An earlier line must not pass for the metrics.
                self.found, self.too_long = None, True
                return
            with contextlib.suppress(ValueError, RecursionError):
                self.found, self.too_long = json.loads(line.decode("utf-8-sig", "replace")), False
                return

    def failure(self, what: str, *, timed_out: bool = False) -> ScoringError:
        ends = {name: data[-_TAIL_BYTES:].decode(errors="replace").strip() for name, data in self._tails.items()}
        tails = {name: text for name, text in ends.items() if text}
        last = (tails.get("error") or tails.get("output") or " ").splitlines()[-1].strip()[-300:]
        last = re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", last)
        output = "\n".join(f"The end of standard {name}:\n{text}" for name, text in tails.items())
        message = f"the command {what}." + (f" Its output ends: {last}" if last else "")
        return ScoringError(message, output, timed_out=timed_out)


class Command:
    def __init__(self, line: str | Sequence[str], timeout_secs: float | None, interrupt: Callable[[], None]) -> None:
        self.words = _split(line) if isinstance(line, str) else [os.fspath(word) for word in line]
        self._timeout_secs, self._interrupt = timeout_secs, interrupt
        if not any(_PLACE in word for word in self.words):
            raise SettingError("run", f"must have {_PLACE} in it", f"An example is 'python eval.py {_PLACE}'.")
        if not shutil.which(program := self.words[0]):
            hint = "To set a variable, begin with `env`." if "=" in program else "A script may need `python` before it."
            raise SettingError("run", f"begins with {program!r:.80}, which is not a program that can be run", hint)

    def arguments(self, path: str, step: int) -> list[str]:
        if shlex.quote(path) != path and any(_PLACE in word and re.search(r"[\s;'\"(]", word) for word in self.words):
            raise ScoringError(
                f"{_PLACE} stands inside a script, which could take a part of {path!r} for code. "
                f"Make it an argument of its own. {_IN_A_SHELL}"
            )
        return [word.replace("{step}", str(step)).replace(_PLACE, path) for word in self.words]

    def __call__(self, path: str, step: int) -> dict[str, Any]:
        output = Output()
        with (
            subprocess.Popen(
                self.arguments(path, step),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            ) as process,
            lifeline.tied(-process.pid),
        ):
            in_time = self._see_through(process, output)
        if not in_time:
            raise output.failure(f"was stopped after {self._timeout_secs:g} s", timed_out=True)
        if code := process.returncode:
            self._interrupt()  # A scheduler signals every process, and that is no fault of the checkpoint.
            raise output.failure(f"exited with {code}" if code > 0 else f"died of signal {-code}")
        if output.too_long:
            raise output.failure(f"printed a line of JSON longer than {_LINE_BYTES // 2**20} MB")
        if output.found is None:
            raise output.failure('printed no line of JSON on standard output, such as {"loss": 0.25}')
        return output.found

    def _see_through(self, process: "subprocess.Popen[bytes]", output: Output) -> bool:
        """Whether it ended in time. However it ends, nothing of its process group is left."""
        assert process.stdout and process.stderr
        with selectors.DefaultSelector() as pipes:
            pipes.register(process.stdout, selectors.EVENT_READ, "output")
            pipes.register(process.stderr, selectors.EVENT_READ, "error")

            def read(patience: float) -> bool:
                ready = pipes.select(patience if pipes.get_map() else min(patience, 0.005))
                for key, _ in ready:
                    if data := os.read(key.fd, 2**16):
                        output.add(key.data, data)
                    else:
                        pipes.unregister(key.fileobj)
                return bool(ready)

            def wait(seconds: float, interrupt: Callable[[], None]) -> bool:
                deadline = time.monotonic() + seconds
                while process.poll() is None and time.monotonic() < deadline:
                    interrupt()
                    read(0.05)
                return process.poll() is not None

            try:
                in_time = wait(self._timeout_secs or float("inf"), self._interrupt)
            finally:
                try:
                    _signal_group(process, signal.SIGTERM)
                    wait(_GRACE_SECS, lambda: None)
                finally:
                    _signal_group(process, signal.SIGKILL)
            deadline = time.monotonic() + _GRACE_SECS  # A daemon that has left the group may write for ever.
            while read(0) and time.monotonic() < deadline:
                pass
        output.end()
        return in_time


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise SettingError("run", f"cannot be split into words: {str(error).lower()}") from None
    for word in words:
        if re.fullmatch(r"\|\|?|&&?|;|<|[12&]?>.*", word) and word in line.split():
            raise SettingError("run", f"has {word!r:.40} in it, and no shell is there to read that", _IN_A_SHELL)
    return words

"""Network namespaces: hosts that reach nothing but what a test joins them to."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import uuid

import pytest

_CLONE_NEWNET = 0x40000000


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def pids(name):
    return [int(pid) for pid in ip("netns", "pids", name).split()]


@contextlib.contextmanager
def namespace():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    name = f"milepost-{uuid.uuid4().hex[:8]}"
    try:
        ip("netns", "add", name)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"a network namespace cannot be created: {error.stderr.strip()}")
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        for pid in pids(name):  # Only the test's own processes have entered it.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        ip("netns", "delete", name)


def enter(name):
    """It moves only the calling thread, and those that it starts later."""
    with open(f"/var/run/netns/{name}") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the namespace {name}")

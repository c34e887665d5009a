"""What a victim arranges for itself. None of it can be undone, so it is only for a process that a test has started."""

import collections
import ctypes
import errno
import os
import re
import signal
import socket
import struct
import sys
import time
from pathlib import Path

from milepost.run import leases

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), f"{function.__name__}: {os.strerror(ctypes.get_errno())}")


def kill_after(cpu_secs):
    """The kernel sends SIGKILL once this process has computed for so long: in real work, however busy the machine."""
    timers, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = struct.pack("Pii", 0, signal.SIGKILL, 0).ljust(64, b"\0")
    _call(timers.timer_create, time.CLOCK_PROCESS_CPUTIME_ID, event, ctypes.byref(timer))
    _call(timers.timer_settime, timer, 0, struct.pack("4l", 0, 0, *divmod(int(cpu_secs * 1e9) + 1, 10**9)), None)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    signal.raise_signal(signal.SIGSTOP)  # Sent to the process, it would let this thread run on for a moment.


def at_each_write(folder, action):
    """Call `action` before each system call that changes something under `folder`, with its name and path.

    The interpreter's audit events report them, so no write is missed for going around the store.
    """
    counts, fsync = collections.Counter(), os.fsync

    def reached(verb, path, parent=-1):
        path = Path(os.readlink(f"/proc/self/fd/{parent}") if parent >= 0 else "", os.fsdecode(path))
        if path.is_relative_to(folder):
            name = re.sub(r"\.[0-9a-f]{8,}", ".*", f"{verb} {path.relative_to(folder)}")
            name = re.sub(r"tfevents.*", "tfevents", name)
            counts[name] += 1
            action(f"{name} #{counts[name]}", path)

    def hear(event, arguments):
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int):
            reached("open", arguments[0])
        elif event in ("os.link", "os.rename"):
            reached(event[3:], arguments[1], arguments[3])
        elif event in ("os.mkdir", "os.remove", "os.rmdir"):
            reached(event[3:], arguments[0], arguments[-1])

    def flush(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        reached("fsync-folder" if os.path.isdir(path) else "fsync", path)
        fsync(descriptor)

    sys.addaudithook(hear)
    os.fsync = flush


def hurry_claims(factor):
    """Shorten every period of the claims alike."""
    for name in vars(leases):
        if name.endswith("_SECS"):
            setattr(leases, name, getattr(leases, name) / factor)


def move_to(host, clock_error=0.0):
    """Be on another host, whose clock is wrong by so many seconds."""
    true = time.time
    socket.gethostname = lambda: host
    time.time = lambda: true() + clock_error


def lose_privileges():
    """Mode bits then bind root too."""
    _call(_libc.capset, ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))


class Disk:
    """A small file system at `folder`, which only this process sees and which ends with it."""

    _NEW_USERS_AND_MOUNTS, _READ_ONLY, _REMOUNT, _BIND = 0x10020000, 1, 32, 4096

    def __init__(self, folder):
        self._folder, user, group = folder, os.geteuid(), os.getegid()
        _call(_libc.unshare, self._NEW_USERS_AND_MOUNTS)
        for file, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", file).write_text(text)
        self._mount(0, "size=64m")

    def _mount(self, flags, options):
        _call(_libc.mount, b"tmpfs", bytes(self._folder), b"tmpfs", ctypes.c_ulong(flags), options.encode())

    def leave_free(self, blocks):
        disk = os.statvfs(self._folder)
        self._mount(self._REMOUNT, f"nr_blocks={max(disk.f_blocks - disk.f_bfree + blocks, 1)}")

    def make_read_only(self):
        """False while a file is open for writing, as when a claim is being renewed."""
        try:
            self._mount(self._REMOUNT | self._BIND | self._READ_ONLY, "")
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    def mend(self):
        self._mount(self._REMOUNT, "size=64m")

"""Feeding damaged files to a reader, under caps on memory and time."""

import collections
import contextlib
import logging
import os
import random
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from milepost.errors import MilepostError

from faults import harm
from faults.mutations import mutated

MOST_BYTES, MOST_CPU_SECS, MOST_SECS = 2**30, 5, 60


@dataclass(frozen=True)
class Target:
    files: list[Path]
    read: Callable[[], object]
    """It must accept the files as they are."""
    damage: Callable[[bytes, random.Random], bytes] = mutated


class Hang(BaseException):
    pass


def _confine():
    def hang(*_):
        raise Hang

    def offline(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):  # A damaged config may name weights to download.
            raise ConnectionRefusedError("the fuzzer is offline")

    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.addaudithook(offline)
    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, hang)
    harm.hurry_claims(1000)
    logging.disable(logging.CRITICAL)


@contextlib.contextmanager
def _capped():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MOST_BYTES, before[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECS)
    signal.setitimer(signal.ITIMER_REAL, MOST_SECS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _place(error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/milepost/" in frame.filename]
    return f"{frames[-1].filename.rpartition('/milepost/')[2]}:{frames[-1].lineno}" if frames else ""


def fuzz(prepare, folder, cases, chance):
    """Returns the counts, and one line for each distinct fault. The input that caused it is kept in `folder`."""
    _confine()
    os.chdir(folder)
    targets, counts, faults = prepare(folder), collections.Counter(), {}
    for target in targets:
        target.read()
    for case in range(cases):
        target = chance.choice(targets)
        file = chance.choice(target.files)
        sound = file.read_bytes()
        file.write_bytes(damaged := target.damage(sound, chance))
        try:
            with _capped():
                target.read()
            counts["accepted"] += 1
        except (MilepostError, OSError):  # The command line prints these as one line.
            counts["refused"] += 1
        except BaseException as error:  # noqa: BLE001  # A panic in Rust is no Exception.
            (kept := folder / f"fault-{case}-{file.name}").write_bytes(damaged)
            faults.setdefault((type(error), _place(error)), f"{_place(error)} {error!r:.200}, from {kept}")
        file.write_bytes(sound)
    return counts, list(faults.values())

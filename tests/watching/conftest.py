import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import milepost as mp

from support import wait_until


@pytest.fixture
def folder(tmp_path):
    """Where the other trainer saves."""
    (path := tmp_path / "saved").mkdir()
    return path


@pytest.fixture
def watching(folder, run):
    """Starts a watch in a thread. Calling what it returns lets the watch drain, and gives its results."""
    stops = []

    def start(score, **settings):
        stops.append(stop := threading.Event())
        future = threads.submit(mp.watch, folder, score, run, until=stop.is_set, **{"settle_secs": 0.05, **settings})
        wait_until(lambda: future.done() or len(mp.status(run)["roles"]) == sum(not s.is_set() for s in stops))
        if future.done():
            future.result()

        def finish():
            stop.set()
            return future.result(120)

        return finish

    with ThreadPoolExecutor(4) as threads:
        yield start
        for stop in stops:
            stop.set()

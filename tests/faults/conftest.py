import collections
import random
from pathlib import Path

import psutil
import pytest

from faults.campaign import SEED, SIZE, check_no_orphans

_figures = collections.defaultdict(collections.Counter)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.faults)
            item.add_marker(pytest.mark.timeout(1800 * max(SIZE, 1)))


def pytest_terminal_summary(terminalreporter):
    if _figures:
        # The server that victims are forked from is still there, and has been charged for them.
        spent = sum(sum(process.cpu_times()[:4]) for process in (psutil.Process(), *psutil.Process().children()))
        terminalreporter.section(f"faults: seed {SEED}, size {SIZE:g}, {spent:.0f} CPU-seconds")
    for test, counts in _figures.items():
        terminalreporter.line(f"{test}\n    {', '.join(f'{name}: {count:,}' for name, count in counts.items())}")


@pytest.fixture
def figures(request):
    """Counts for the report at the end."""
    return _figures[request.node.name]


@pytest.fixture
def chance(request):
    return random.Random(f"{SEED} {request.node.name}")


@pytest.fixture(autouse=True)
def _no_orphans(tmp_path):
    yield
    check_no_orphans(tmp_path)

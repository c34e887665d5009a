"""From starting Python to the end of the first step of a 64-128-10 MLP."""

import functools
import os
import subprocess
import sys
import time

import mlp
from timing import HERE, arguments, fresh, interleaved, report, scratch

PROGRAM = """
import os, sys
from mlp.{module} import train
train(sys.argv[1], 100, lambda: (os.write(int(sys.argv[2]), b"stepped"), os._exit(0)))
"""


def until_the_first_step(module, folder):
    # An installed package has its bytecode. For a checkout, the round that warms up writes it.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    listening, telling = os.pipe()
    command = [sys.executable, "-c", PROGRAM.format(module=module), fresh(folder), str(telling)]
    pipes = {"stdout": sys.stdout, "stderr": sys.stderr, "pass_fds": [telling]}
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=HERE, env=environment, **pipes), open(listening, "rb", buffering=0) as pipe:
        os.close(telling)
        assert pipe.read(16) == b"stepped", f"mlp/{module}.py has failed"
        return time.perf_counter() - began


if __name__ == "__main__":
    given = arguments(__doc__)
    with scratch(peers=True) as folder:
        ways = {"A bare script": "bare", "Milepost": "with_milepost", **mlp.PEERS}
        contenders = {name: functools.partial(until_the_first_step, module, folder) for name, module in ways.items()}
        report(__doc__, interleaved(contenders, 1, warm_up=0) if given.quick else interleaved(contenders, 5))

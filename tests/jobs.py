"""Jobs of several real processes on loopback, which differ only in their environment."""

import contextlib
import itertools
import json
import os
import socket
import sys

import cloudpickle
import torch

_ports = itertools.count()


def free_address():
    """Below the ports that the kernel hands out, so that no other test's connection takes it meanwhile."""
    while True:
        port = 10000 + (os.getpid() * 97 + next(_ports)) % 20000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"


def cluster(**counts):
    return {job: [free_address() for _ in range(count)] for job, count in counts.items()}


def rank():
    return int(os.environ.get("RANK", 0))


def role():
    task = json.loads(os.environ["TF_CONFIG"])["task"]
    return task["type"], task["index"]


def close(left, right, tolerance=1e-5):
    return left.keys() == right.keys() and all(torch.allclose(left[key], right[key], atol=tolerance) for key in left)


class Jobs:
    def __init__(self, spawn, folder):
        self._spawn, self._files = spawn, (folder / f"returned-{index}" for index in itertools.count())

    def start(self, function, environment):
        file = next(self._files)
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])

        def main():
            os.environ.update(environment)
            file.write_bytes(cloudpickle.dumps(function()))

        process = self._spawn(main)
        process.returned = lambda: cloudpickle.loads(file.read_bytes())
        return process

    def ranks(self, count, function, only=None):
        host, port = free_address().split(":")
        shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": host, "MASTER_PORT": port}
        return [self.start(function, {**shared, "RANK": str(index)}) for index in only or range(count)]

    def role(self, layout, kind, index, function):
        return self.start(
            function, {"TF_CONFIG": json.dumps({"cluster": layout, "task": {"type": kind, "index": index}})}
        )

    def roles(self, layout, function, without=()):
        tasks = [(kind, index) for kind, addresses in layout.items() for index in range(len(addresses))]
        return {task: self.role(layout, *task, function) for task in tasks if task not in without}

    def run(self, count, function):
        """What each rank returned. All of them must succeed."""
        return succeeded(self.ranks(count, function))


def succeeded(processes):
    processes = list(processes)
    assert [process.wait() for process in processes] == [0] * len(processes), "\n".join(p.output for p in processes)
    return [process.returned() for process in processes]

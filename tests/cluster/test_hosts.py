"""Two hosts, each a network namespace, and a link between them that can be cut."""

import dataclasses
import os
import time

import psutil
import pytest
import torch

import milepost as mp
from milepost.runtime.distributed import joining
from milepost.runtime.distributed.environment import find_placement
from milepost.runtime.distributed.placement import Address

import namespaces
from jobs import succeeded
from namespaces import ip
from support import Call, Noisy, eval_data, final, on_disk, scored, train, wait_until

pytestmark = pytest.mark.cluster

NEAR, FAR = "192.0.2.1", "192.0.2.2"
SYNCHRONOUS = {"chief": [f"{NEAR}:2222"], "worker": [f"{FAR}:2222"]}
SERVERS = {**SYNCHRONOUS, "ps": [f"{NEAR}:2223", f"{FAR}:2223"]}
BOTH = pytest.mark.parametrize("layout", [SYNCHRONOUS, SERVERS], ids=["synchronous", "servers"])
CHIEF, STEPS = ("chief", 0), 60


class Hosts:
    def __init__(self, names, jobs, folder):
        self.names, self._jobs, self._held, self._go = names, jobs, folder / "held", folder / "go"

    def link(self, state):
        ip("-n", self.names[FAR], "link", "set", "wire", state)

    def start(self, layout, path, **config):
        """The job holds still from step 12 until `release`, so that a cut falls in mid-training."""
        held, go = self._held, self._go

        def hold(ctx):
            if ctx.step >= 12 and ctx.is_chief:
                held.touch()
                wait_until(go.exists)

        def program(name):
            namespaces.enter(name)
            train(path, Noisy(), STEPS, mp.EvalSpec(eval_data()), config=config, hooks=[Call(before_step=hold)])

        places = {(kind, index): at for kind, listed in layout.items() for index, at in enumerate(listed)}
        homes = {task: self.names[at.partition(":")[0]] for task, at in places.items()}
        return {task: self._jobs.role(layout, *task, lambda name=name: program(name)) for task, name in homes.items()}

    def start_and_hold(self, layout, path, **config):
        roles = self.start(layout, path, **config)
        wait_until(lambda: self._held.exists() and ("ps" not in layout or "joins" in roles[CHIEF].output))
        return roles

    def release(self):
        self._go.touch()

    def listening(self, host, process):
        name, pid = self.names[host], process.pid

        def look():
            namespaces.enter(name)  # psutil reads the sockets of the namespace that it is in.
            return {item.laddr.ip for item in psutil.Process(pid).net_connections() if item.status == "LISTEN"}

        return self._jobs.run(1, look)[0]

    def uncut(self, path):
        succeeded(self.start(SYNCHRONOUS, path).values())
        return final(path)


@pytest.fixture
def hosts(jobs, tmp_path):
    with namespaces.namespace() as near, namespaces.namespace() as far:
        names = {NEAR: near, FAR: far}
        # `spare` is a second network, which no role is given.
        for device, network in (("spare", "198.51.100"), ("wire", "192.0.2")):
            ip("link", "add", device, "netns", near, "type", "veth", "peer", "name", device, "netns", far)
            for number, name in enumerate(names.values(), 1):
                ip("-n", name, "address", "add", f"{network}.{number}/24", "dev", device)
                ip("-n", name, "link", "set", device, "up")
        yield Hosts(names, jobs, tmp_path)


@BOTH
def test_a_job_waits_out_a_short_cut(hosts, layout, run, other):
    roles = hosts.start_and_hold(layout, run)
    hosts.link("down")
    hosts.release()
    time.sleep(4)
    assert on_disk(run)[-1] <= 15 and all(process.alive for process in roles.values())
    hosts.link("up")
    succeeded(roles.values())
    assert scored(run) == list(range(5, STEPS + 1, 5)) and "warning" not in roles[CHIEF].output
    assert "ps" in layout or final(run) == hosts.uncut(other)


@BOTH
def test_a_long_cut_ends_every_role_by_its_peers_name_and_the_job_resumes(hosts, layout, run, other):
    roles = hosts.start_and_hold(layout, run, peer_timeout_secs=3)
    hosts.link("down")
    hosts.release()
    began = time.monotonic()
    assert [process.wait() for process in roles.values()] == [1] * len(roles)
    assert time.monotonic() - began < 30
    for (kind, index), process in roles.items():
        peer = FAR if layout[kind][index].startswith(NEAR) else NEAR
        assert f"({peer}:" in process.output.splitlines()[-1], process.output
    hosts.link("up")
    reached, roles = on_disk(run)[-1], hosts.start(layout, run)
    succeeded(roles.values())
    assert f"resuming from step {reached}" in roles[CHIEF].output and scored(run) == list(range(5, STEPS + 1, 5))
    assert "ps" in layout or final(run) == hosts.uncut(other)


def test_a_job_on_servers_finishes_without_a_worker_that_is_cut_off(hosts, run):
    roles = hosts.start_and_hold({**SYNCHRONOUS, "ps": [f"{NEAR}:2223"]}, run, peer_timeout_secs=3)
    hosts.link("down")
    hosts.release()
    worker = roles.pop(("worker", 0))
    succeeded(roles.values())
    assert on_disk(run)[-1] == STEPS and worker.wait() == 1 and f"({NEAR}:" in worker.output.splitlines()[-1]


@BOTH
def test_roles_listen_only_on_the_address_that_they_were_given(hosts, layout, run):
    roles = hosts.start_and_hold(layout, run)
    for (kind, index), process in roles.items():
        host, silent = layout[kind][index].partition(":")[0], kind == "worker" and "ps" in layout
        assert hosts.listening(host, process) == (set() if silent else {host})
    hosts.release()
    succeeded(roles.values())


def test_a_rank_on_an_interfaces_second_address_says_where_gloo_listens(hosts, run):
    ip("-n", hosts.names[FAR], "address", "add", "192.0.2.3/24", "dev", "wire")
    hosts.names["192.0.2.3"] = hosts.names[FAR]
    worker = hosts.start_and_hold({**SYNCHRONOUS, "worker": ["192.0.2.3:2222"]}, run)["worker", 0]
    assert hosts.listening(FAR, worker) == {FAR} and f"collectives listen on {FAR}" in worker.output


def test_gloo_takes_the_interface_that_reached_the_chief(hosts, jobs):
    """The chief's own name leads to loopback, as on Debian, and no rank is told its address."""

    def program(name):
        namespaces.enter(name)
        chief = Address("127.0.0.1" if os.environ["RANK"] == "0" else NEAR, 2222)
        place = dataclasses.replace(find_placement(), chief=chief)
        with joining.joined(place, torch.device("cpu"), 30, 30) as group:
            return group.gather(os.environ["GLOO_SOCKET_IFNAME"])

    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": NEAR, "MASTER_PORT": "2222"}
    names = enumerate(hosts.names.values())
    ranks = [jobs.start(lambda name=name: program(name), {**shared, "RANK": str(rank)}) for rank, name in names]
    assert succeeded(ranks) == [["wire", "wire"]] * 2

import os
import signal
import socket
import time

import psutil
import pytest
import torch
from torch import nn

import milepost as mp
from milepost.launch.parameter_server.servers import spread
from milepost.run.directory import Run
from milepost.run.locate import choose, locate
from milepost.state.pretrained import read_weights
from milepost.state.tensor_files import read_state

from jobs import close, cluster, role, succeeded
from support import (
    Call,
    Noisy,
    Plain,
    estimator,
    eval_data,
    on_disk,
    points,
    results,
    scored,
    task_with,
    train,
    wait_until,
)

CHIEF, EVALUATOR = ("chief", 0), ("evaluator", 0)


class Tallied(nn.Module):
    """Its two tensors go to different servers. Each update adds 1 to both, at the place of each example in it."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.zeros(64)), nn.Parameter(torch.zeros(64))

    def forward(self, rows):
        return self.left[rows] + self.right[rows]


class Tally(mp.Task):
    def __init__(self, pause=lambda: 0.002):
        self.pause = pause

    def build_model(self):
        return Tallied()

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=1)

    def loss(self, model, batch):
        time.sleep(self.pause() * model.training)
        return -model(batch[0]).sum()


def rows():
    return mp.Batches((torch.arange(64), torch.arange(64)), 1, shuffle=True)


def check_tallies(run):
    """Every checkpoint holds exactly as many whole updates as its step says."""
    for step in on_disk(run):
        saved = read_weights(choose(Run(run), step))
        assert torch.equal(saved["left"], saved["right"]) and saved["left"].sum() == step
    return saved["left"]


def mustered(folder, count):
    """Holds every trainer's first step until all have joined, and counts each one's steps."""

    def muster(ctx):
        (folder / f"joined-{ctx.rank}").touch()
        wait_until(lambda: len(list(folder.glob("joined-*"))) >= count)

    hook = Call(before_step=muster, after_step=lambda ctx: hook.steps.append(ctx.step), steps=[])
    return hook


def test_tensors_are_spread_by_size():
    assert spread({"a": 10, "b": 60, "c": 30, "d": 25}, 2) == {"b": 0, "c": 1, "d": 1, "a": 1}


def test_one_global_step_ends_exactly_and_every_role_exits(run, jobs, tmp_path):
    def program():
        hook, task = mustered(tmp_path, 3), Tally(lambda: 0.5 if role() == ("worker", 1) else 0.005)
        evals = mp.EvalSpec(rows, exporters=mp.FinalExporter())
        return train(run, task, 203, evals, rows, {"save_checkpoints_steps": 50}, hooks=[hook]), hook.steps

    roles = jobs.roles(cluster(chief=1, worker=2, ps=2, evaluator=1), program)
    found = dict(zip(roles, succeeded(roles.values()), strict=True))
    check_tallies(run)
    assert on_disk(run) == scored(run) == [50, 100, 150, 200, 203] and all("probe" in r["checks"] for r in results(run))
    assert found.pop(CHIEF)[0] == (results(run)[-1]["metrics"], {"final": f"{run}/export/final/203"})
    assert all(outcome == ({}, {}) for outcome, _ in found.values()) and len(found["worker", 0][1]) > 20
    assert "eval at step" not in roles[CHIEF].output and roles[EVALUATOR].output.count("eval at step") == 5
    assert all("holds 1 tensors" in roles["ps", index].output for index in range(2))


def test_a_lone_trainer_on_servers_makes_the_updates_of_one_process_and_either_resumes_the_other(run, other, jobs):
    def program(path, steps):
        train(path, Noisy(), steps, ema_decay=0.9, clip_norm=1.0, schedule_steps=30)

    program(other, 30)
    succeeded(jobs.roles(cluster(chief=1, ps=2), lambda: program(run, 12)).values())
    program(run, 16)
    succeeded(jobs.roles(cluster(worker=1, ps=3), lambda: program(run, 30)).values())
    for kind in ("raw", "ema"):
        assert close(read_weights(locate(run), kind), read_weights(locate(other), kind), 1e-6)
    states = [read_state(locate(path), "training")["schedule"]["optimizers"][0]["state"] for path in (run, other)]
    assert all(close(states[0][index], state, 1e-6) for index, state in states[1].items())


def test_a_sparse_embedding_moves_only_its_rows(run, other, jobs):
    def program(path):
        from milepost.launch.parameter_server.link import Link

        moved, fill, send = [], Link._fill, Link.send
        Link._fill = lambda self, buffer: (moved.append(len(buffer)), fill(self, buffer))
        Link.send = lambda self, value: (moved.append(sum(map(len, mp_pack(value)))), send(self, value))
        task = task_with(
            build_model=lambda _: nn.Sequential(nn.EmbeddingBag(50_000, 8, sparse=True), nn.Linear(8, 3)),
            build_optimizer=lambda _, model: torch.optim.Adagrad(model.parameters(), lr=0.1),
        )
        x, y = points().tensors
        totals = []
        hook = Call(after_step=lambda ctx: totals.append(sum(moved)))
        train(path, task, 5, data=lambda: mp.Batches(((x.abs() * 9).long(), y), 8), hooks=[hook])
        return totals

    def mp_pack(value):
        from milepost.runtime.wire import pack

        return pack(value)

    jobs.run(1, lambda: program(other))
    totals = succeeded(jobs.roles(cluster(chief=1, ps=1), lambda: program(run)).values())[0]
    assert 0 < totals[-1] - totals[0] < 50_000 and close(read_weights(locate(run)), read_weights(locate(other)))


@pytest.mark.parametrize("end", ["end_of_data", "max_epochs"])
def test_when_the_data_ends_every_batch_has_been_used_once(run, jobs, tmp_path, end):
    def program():
        batches = [(torch.tensor([row]), torch.tensor([row])) for row in range(64)]
        data, epochs = (iter(batches), None) if end == "end_of_data" else (batches, 2)
        task = Tally(lambda: 0.3 if role() == ("worker", 1) else 0.005)
        train(run, task, 1000, None, lambda: data, hooks=[mustered(tmp_path, 3)], max_epochs=epochs)

    roles = jobs.roles(cluster(chief=1, worker=2, ps=2), program)
    succeeded(roles.values())
    assert check_tallies(run).tolist() == [1 if end == "end_of_data" else 2] * 64
    assert mp.status(run)["ending"]["reason"] == end
    assert end == "max_epochs" or "warning: finished at step 64" in roles[CHIEF].output


def endless(run, stop, **config):
    def program():
        hook = Call(after_step=lambda ctx: stop.exists() and role()[0] == stop.read_text() and ctx.request_stop("done"))
        settings = {"save_checkpoints_steps": 40, **config}
        return train(run, Tally(), None, mp.EvalSpec(rows), rows, settings, hooks=[hook])

    return program


def test_workers_join_late_die_come_back_and_stop_the_job(run, jobs, tmp_path):
    layout, program = cluster(chief=1, worker=2, ps=2), endless(run, tmp_path / "stop", join_timeout_secs=4)
    roles = jobs.roles(layout, program, without=[("worker", 0), ("worker", 1)])
    wait_until(lambda: on_disk(run))
    for joins in (1, 2, 3):
        worker = jobs.role(layout, "worker", 0, program)
        wait_until(lambda joins=joins: roles[CHIEF].output.count("joins at step") == joins)
        seen = on_disk(run)
        wait_until(lambda seen=seen: on_disk(run) != seen)
        if joins < 3:
            worker.kill()
    (tmp_path / "stop").write_text("worker")
    assert succeeded([*roles.values(), worker])[0][0] == results(run)[-1]["metrics"]
    check_tallies(run)
    assert roles[CHIEF].output.count("left at step") == 2 and mp.status(run)["ending"]["detail"] == "done"
    assert "TF_CONFIG lists no evaluator, so chief" in roles[CHIEF].output and scored(run) == on_disk(run)
    too_late = jobs.role(layout, "worker", 1, program)
    assert too_late.wait() == 0 and "nothing to do" in too_late.output


@pytest.mark.parametrize(
    ("victim", "number"), [(CHIEF, signal.SIGKILL), (("ps", 1), signal.SIGKILL), (("ps", 1), signal.SIGSTOP)]
)
def test_a_lost_chief_or_server_ends_every_role_and_the_job_resumes(run, jobs, tmp_path, victim, number):
    layout, program = (
        cluster(chief=1, worker=1, ps=2, evaluator=1),
        endless(run, tmp_path / "stop", peer_timeout_secs=2),
    )
    roles = jobs.roles(layout, program)
    wait_until(lambda: scored(run) and "joins" in roles[CHIEF].output)
    os.kill((lost := roles.pop(victim)).pid, number)
    assert [process.wait() for process in roles.values()] == [1] * 4
    assert all(layout[victim[0]][victim[1]] in roles[each].output for each in (("ps", 0), ("worker", 0)))
    lost.kill()
    reached, roles = on_disk(run)[-1], jobs.roles(layout, program)
    wait_until(lambda: scored(run)[-1] > reached and "joins" in roles[CHIEF].output)
    (tmp_path / "stop").write_text("chief")
    succeeded(roles.values())
    check_tallies(run)
    assert f"resuming from step {reached}" in roles[CHIEF].output and scored(run) == on_disk(run)


def test_a_signal_to_a_server_saves_the_job(run, jobs, tmp_path):
    roles = jobs.roles(cluster(chief=1, worker=1, ps=2), endless(run, tmp_path / "stop", save_checkpoints_steps=10**6))
    wait_until(lambda: mp.status(run) and "joins" in roles[CHIEF].output)
    os.kill(roles["ps", 0].pid, signal.SIGTERM)
    assert [process.wait() for process in roles.values()] == [143] * 4
    assert check_tallies(run).sum() > 0 and mp.status(run)["state"] == "interrupted"


def test_a_nan_on_a_worker_fails_the_job_and_reaches_no_server(run, jobs, tmp_path):
    def program():
        task = task_with(loss=lambda self, model, batch: Plain.loss(self, model, batch) / (role() != ("worker", 0)))
        train(run, task, 10**6, hooks=[mustered(tmp_path, 2)])

    for process in jobs.roles(cluster(chief=1, worker=1, ps=1), program).values():
        assert process.wait() == 1 and "the loss is inf" in process.output


@pytest.mark.parametrize("servers", [0, 1])
def test_a_finished_job_started_again_ends_and_a_longer_one_goes_on(run, jobs, servers):
    for steps in (10, 10, 20):
        layout = cluster(master=1, worker=1, ps=servers, evaluator=1)
        program = lambda steps=steps: train(run, None, steps, mp.EvalSpec(eval_data()), config={"join_timeout_secs": 6})  # noqa: E731
        roles = jobs.roles(layout, program)
        assert succeeded(roles.values())[0][0] == results(run)[-1]["metrics"]
        assert scored(run) == list(range(5, steps + 1, 5)) and "eval at step" not in roles["master", 0].output


def test_an_evaluator_that_the_map_leaves_out_still_takes_every_evaluation(run, jobs):
    layout, program = cluster(worker=2), lambda: train(run, None, 15, mp.EvalSpec(eval_data()))
    evaluator = jobs.role(layout, *EVALUATOR, program)
    wait_until(lambda: Run(run).leases.live())
    assert succeeded([*jobs.roles(layout, program).values(), evaluator])[0][0] == results(run)[-1]["metrics"]
    assert evaluator.output.count("eval at step") == 3


@pytest.mark.parametrize("servers", [0, 1])
def test_roles_listen_only_where_they_were_told_and_shrug_off_strangers(run, jobs, tmp_path, servers):
    layout = cluster(chief=1, worker=1, ps=servers)
    roles = jobs.roles(layout, endless(run, tmp_path / "stop"))
    wait_until(lambda: on_disk(run) and (not servers or "joins" in roles[CHIEF].output))
    connections = [item for process in roles.values() for item in psutil.Process(process.pid).net_connections()]
    assert {item.laddr.ip for item in connections if item.status == "LISTEN"} == {"127.0.0.1"}
    for address in (*layout["chief"], *layout["ps"]):
        with socket.create_connection(address.split(":")) as stranger:
            stranger.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
    (tmp_path / "stop").write_text("chief")
    succeeded(roles.values())
    assert mp.verify(estimator(run, Tally())).ok


@pytest.mark.parametrize(("alone", "missing"), [("chief", "ps"), ("worker", "chief"), ("ps", "chief")])
def test_a_role_without_its_peers_names_them(run, jobs, alone, missing):
    layout = cluster(chief=1, worker=1, ps=1)
    process = jobs.role(layout, alone, 0, lambda: train(run, config={"join_timeout_secs": 0.5}))
    assert process.wait() == 1 and f"waiting for {missing}" in process.output and layout[missing][0] in process.output


def test_a_program_may_train_in_a_loop_and_then_evaluate_in_every_role(run, jobs):
    def program():
        own = estimator(run, Tally(), join_timeout_secs=20)
        for steps in (10, 20, 30):
            own.train(rows, steps)
        return own.evaluate(rows).result.step

    assert succeeded(jobs.roles(cluster(chief=1, worker=1, ps=2, evaluator=1), program).values()) == [30] * 5
    check_tallies(run)


def test_a_count_that_an_optimizer_keeps_in_its_groups_is_resumed(run, other, jobs):
    class Slowing(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                group["count"] = group.get("count", 0) + 1
                for parameter in group["params"]:
                    parameter.data.sub_(parameter.grad / group["count"])

    task = task_with(build_optimizer=lambda _, model: Slowing(model.parameters()))
    train(other, task, 14)
    for steps in (7, 14):
        succeeded(jobs.roles(cluster(chief=1, ps=2), lambda steps=steps: train(run, task, steps)).values())
    assert close(read_weights(locate(run)), read_weights(locate(other)))


def test_a_change_to_the_weights_that_the_servers_would_lose_is_refused(run, jobs):
    clamp = Call(after_step=lambda ctx: ctx.model[0].weight.data.clamp_(-0.1, 0.1))
    roles = jobs.roles(cluster(chief=1, ps=1), lambda: train(run, hooks=[clamp]))
    assert [process.wait() for process in roles.values()] == [2, 1]
    assert "0.weight was changed outside the optimizer" in roles[CHIEF].output

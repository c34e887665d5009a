"""The `worker` role beside parameter servers. It keeps nothing, so it may join late, die and come back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from milepost.data.base import MicroBatch
from milepost.errors import ConfigError, NonFiniteError, PeerError, some
from milepost.launch.parameter_server.client import Client, OnServers, shapes_of
from milepost.launch.parameter_server.job_end import JobEnd, reach_chief
from milepost.launch.parameter_server.link import Link
from milepost.launch.parameter_server.servers import Servers
from milepost.notices import say
from milepost.runtime import randomness
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.spec.experiment import Experiment
from milepost.state import weights
from milepost.train.building import Parts, assembled, opened_parts

_NEWS_SECS = 3.0


class _Over(Exception):
    pass


def _insist(chief: Link, end: JobEnd, question: str, *arguments: Any) -> Any:
    while (answer := chief.ask(question, *arguments)) is None:
        if end.over.wait(0.01):
            raise _Over
    return answer


class _Worker(Client):
    def __init__(self, parts: Parts, strategy: OnServers, chief: Link, end: JobEnd) -> None:
        """It joins the job, and takes up the state that the chief welcomes it with."""
        place, config, model = strategy.place, parts.experiment.config, parts.model
        parts.dry_runs.materialize()
        welcome = _insist(chief, end, "join", place.name, strategy.token)
        self._chief, self._end, self._first = chief, end, welcome["first"]
        state = assembled(parts, welcome["step"], welcome["horizon"], {"modes": welcome["modes"]})
        own, theirs = shapes_of(model), welcome["shapes"]
        if differing := [name for name in own | theirs if own.get(name) != theirs.get(name)]:
            raise ConfigError(f"{place.name} has another model than the chief: see {some(differing)}")
        weights.assign(model, welcome["buffers"])
        if welcome["task"] is not None:
            state.task.load_state_dict(welcome["task"])
        servers = Servers(place, config, welcome["homes"], _NEWS_SECS)
        servers.pull(weights.parameters_of(model))
        state.source.load_state_dict(welcome["data"])
        state.source.deal(lambda: int(chief.ask("number")))
        randomness.seed_all(randomness.derive(config.seed, place.index, state.step), state.device)
        super().__init__(state, strategy, lambda: servers)

    def _update(self, pieces: Sequence[MicroBatch]) -> None:
        ctx = self.state.ctx
        ctx.step = _insist(self._chief, self._end, "commit", self._stage(pieces), ctx.stop_request)
        ctx.logged.clear()
        self.state.source.settle(ctx.step - self._first)


def work(experiment: Experiment, place: Placement, finished: Callable[[], bool]) -> None:
    """`finished` is for a worker that finds no chief: it tells whether that is because the job is over."""
    config, strategy, worker = experiment.config, OnServers(place), None

    def check() -> None:
        signals.check()
        if finished():
            raise _Over

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(StopSignals())
        try:
            end = JobEnd(place, reach_chief(place, config, check), signals)
            chief = stack.enter_context(contextlib.closing(reach_chief(place, config, check)))
        except _Over:
            say(f"the run has finished, so {place.name} has nothing to do")
            return
        parts = stack.enter_context(opened_parts(experiment, strategy))
        try:
            _train(worker := _Worker(parts, strategy, chief, end), chief, end, signals)
        except NonFiniteError as error:  # Any other error of its own costs the job only this worker.
            chief.ask("failure", f"on {place.name}, {error}")
            raise
        except (_Over, PeerError):
            if not end.over.wait(_NEWS_SECS):
                raise
        end.conclude()
        if worker:
            worker.state.on_end()


def _train(worker: _Worker, chief: Link, end: JobEnd, signals: StopSignals) -> None:
    with contextlib.closing(worker.servers):
        while not end.over.is_set() and not worker.state.out_of_data():
            signals.check()
            worker.advance()
    if not end.over.is_set():
        chief.ask("idle")
    while not end.over.wait(0.2):
        signals.check()

"""The `worker` role beside parameter servers. It keeps nothing, so it may join late, die and come back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from milepost.data.base import MicroBatch
from milepost.errors import ConfigError, NonFiniteError, PeerError, some
from milepost.launch.parameter_server.client import Client
from milepost.launch.parameter_server.job_end import JobEnd, reach_chief
from milepost.launch.parameter_server.link import Link
from milepost.launch.parameter_server.servers import Servers
from milepost.notices import say
from milepost.runtime import randomness
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.spec.specs import RunConfig, TrainSpec
from milepost.spec.task import Task
from milepost.state import weights

_NEWS_SECS = 3.0


class _Over(Exception):
    pass


class _WorkerLearner(Client):
    def __init__(self, task: Task, config: RunConfig, spec: TrainSpec, place: Placement, news: JobEnd) -> None:
        super().__init__(task, config, spec)
        self._place, self._news = place, news
        self.ctx.rank, self.ctx.ranks = place.index, len(place.trainers)

    def _connect_feedback(self) -> None:
        """The schedule is the chief's."""

    def _insist(self, question: str, *arguments: Any) -> Any:
        while (answer := self._chief.ask(question, *arguments)) is None:
            if self._news.over.wait(0.01):
                raise _Over
        return answer

    def join(self, chief: Link) -> None:
        self._chief = chief
        self.dry_runs.materialize()
        welcome = self._insist("join", self._place.name, self.token)
        self.ctx.step, self._first, self._restored_modes = welcome["step"], welcome["first"], welcome["modes"]
        self._assemble(welcome["horizon"])
        own, theirs = self.shapes(), welcome["shapes"]
        if differing := [name for name in own | theirs if own.get(name) != theirs.get(name)]:
            raise ConfigError(f"{self._place.name} has another model than the chief: see {some(differing)}")
        weights.assign(self.model, welcome["buffers"])
        if welcome["task"] is not None and hasattr(self.task, "load_state_dict"):
            self.task.load_state_dict(welcome["task"])
        self.servers = Servers(self._place, self.config, welcome["homes"], _NEWS_SECS)
        self.servers.pull(self.parameters)
        self.source.load_state_dict(welcome["data"])
        self.source.deal(lambda: int(chief.ask("number")))
        randomness.seed_all(randomness.derive(self.config.seed, self._place.index, self.step), self.device)
        self.start()

    def _update(self, pieces: Sequence[MicroBatch]) -> None:
        self.ctx.step = self._insist("commit", self._stage(pieces), self.ctx.stop_request)
        self.ctx.logged.clear()
        self.source.settle(self.step - self._first)


def work(task: Task, config: RunConfig, spec: TrainSpec, place: Placement, finished: Callable[[], bool]) -> None:
    """`finished` is for a worker that finds no chief: it tells whether that is because the job is over."""

    def check() -> None:
        signals.check()
        if finished():
            raise _Over

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(StopSignals())
        try:
            news = JobEnd(place, reach_chief(place, config, check), signals)
            chief = stack.enter_context(contextlib.closing(reach_chief(place, config, check)))
        except _Over:
            say(f"the run has finished, so {place.name} has nothing to do")
            return
        learner = _WorkerLearner(task, config, spec, place, news)
        stack.callback(learner.source.close)
        try:
            _train(learner, chief, news, signals)
        except NonFiniteError as error:  # Any other error of its own costs the job only this worker.
            chief.ask("failure", f"on {place.name}, {error}")
            raise
        except (_Over, PeerError):
            if not news.over.wait(_NEWS_SECS):
                raise
        news.conclude()
        for hook in learner.hooks if hasattr(learner, "servers") else ():
            hook.end(learner.ctx)


def _train(learner: _WorkerLearner, chief: Link, news: JobEnd, signals: StopSignals) -> None:
    learner.join(chief)
    with contextlib.closing(learner.servers):
        while not news.over.is_set() and not learner.out_of_data():
            signals.check()
            learner.advance()
    if not news.over.is_set():
        chief.ask("idle")
    while not news.over.wait(0.2):
        signals.check()

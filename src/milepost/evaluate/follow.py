"""Keeping an evaluator at work beside a trainer, until the run has ended and its backlog is empty."""

import time
import uuid
from collections.abc import Callable

from milepost.evaluate.evaluator import Evaluator
from milepost.store.run import TRAINER
from milepost.store.waiting import Patience


def drain(evaluator: Evaluator, interrupt: Callable[[], None], *, deferred: bool) -> None:
    """Work until what is now on disk is done, waiting for the part that other evaluators have claimed."""
    run, stations = evaluator.run, evaluator.stations
    last = max(run.checkpoints.all(), default=0)
    while True:
        evaluator.round(stations, deferred=deferred)
        ledger = evaluator.ledger()
        left = [step for station in stations for step in evaluator.backlog(ledger, station, deferred)]
        if not any(step <= last for step in left):
            return
        interrupt()
        time.sleep(run.poll_secs)


def follow(evaluator: Evaluator, timeout: float, interrupt: Callable[[], None], *, deferred: bool = True) -> None:
    """Raises if there is no trainer for `timeout` seconds. With `deferred`, it also takes what waited for the end."""
    run, patience = evaluator.run, Patience(timeout)
    presence = run.leases.acquire(f"evaluator.{uuid.uuid4().hex[:8]}")
    assert presence is not None
    with presence:
        while run.ending() is None:
            evaluator.round(evaluator.due(evaluator.stations))
            if run.leases.holder(TRAINER) or run.ending():
                patience.reset()
            else:
                drain(evaluator, interrupt, deferred=False)
                if run.ending() is None:
                    patience.wait_for(f"a trainer of {run}: the run has not ended, and nobody is training it")
            interrupt()
            time.sleep(run.poll_secs)
        drain(evaluator, interrupt, deferred=False)
        if deferred:
            drain(evaluator, interrupt, deferred=True)

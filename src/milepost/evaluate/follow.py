"""Keeping an evaluator at work beside a trainer, until the run has ended and its backlog is empty."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from milepost.errors import RunBusyError, some
from milepost.evaluate.evaluator import Evaluator
from milepost.run.directory import TRAINER
from milepost.run.leases import LIFETIME_SECS
from milepost.run.ledger import Ledger
from milepost.run.waiting import WaitLimit

_ONLY = "only-evaluator"


def _refusal(evaluator: Evaluator[Any], rival: object) -> RunBusyError:
    return RunBusyError(
        f"{evaluator.run} is on a store without conditional writes, which allows only one evaluator, and {rival} "
        f"evaluates it already. Stop that one, or use a store that has them. A dead evaluator's claim ends within "
        f"{LIFETIME_SECS:.0f} s."
    )


@contextlib.contextmanager
def admitted(evaluator: Evaluator[Any]) -> Iterator[Callable[[], None]]:
    """Refuse a second evaluator where two could both win a claim. Gives a check to repeat while the work lasts."""
    run = evaluator.run
    if run.store.exclusive():
        yield lambda: None
        return
    if (lease := run.leases.acquire(_ONLY)) is None:
        raise _refusal(evaluator, run.leases.holder(_ONLY) or "another process")

    def check() -> None:
        if not lease.held():  # Two that started together both got the claim, and the later write stands.
            raise _refusal(evaluator, run.leases.holder(_ONLY) or "another process")
        specs = (run.header() or {}).get("settings", {}).get("eval", {})
        places = {specs.get(evaluation.name, {}).get("when") for evaluation in evaluator.evaluations}
        if places & {"inline", "after"} and (trainer := run.leases.holder(TRAINER)):
            raise _refusal(evaluator, f"its trainer, {trainer},")

    with lease:
        check()
        yield check


def drain(evaluator: Evaluator[Any], interrupt: Callable[[], None], *, deferred: bool) -> None:
    """Work until what is now on disk is done, waiting for the part that other evaluators have claimed."""
    run, evaluations = evaluator.run, evaluator.evaluations
    with run.look() as ledger:
        last = ledger.newest()
    while True:
        evaluator.round(evaluations, deferred=deferred)
        with evaluator.look() as ledger:
            left = [step for evaluation in evaluations for step in evaluator.backlog(ledger, evaluation, deferred)]
        if not any(step <= last for step in left):
            return
        interrupt()
        time.sleep(run.poll_secs)


def shortfall(ledger: Ledger, name: str, only: int | None = None) -> str | None:
    """What a drained evaluation has failed to score, and why."""
    if not (failed := [step for step in ledger.steps(name, "failed", "deferred") if only in (None, step)]):
        return None
    steps = f"step{'s' * (len(failed) > 1)} {some(failed)}"
    return f"the evaluation `{name}` has no result for {steps}: {ledger.statuses[name][failed[0]].failures[-1].message}"


def follow(evaluator: Evaluator[Any], timeout: float, interrupt: Callable[[], None], *, deferred: bool = True) -> None:
    """Raises if there is no trainer for `timeout` seconds. With `deferred`, it also takes what waited for the end."""
    run, patience = evaluator.run, WaitLimit(timeout)
    presence = run.leases.acquire(f"evaluator.{uuid.uuid4().hex[:8]}")
    assert presence is not None
    with presence, admitted(evaluator) as check_alone:
        while run.ending() is None:
            evaluator.round(evaluator.due(evaluator.evaluations))
            if run.leases.holder(TRAINER) or run.ending():
                patience.reset()
            else:
                drain(evaluator, interrupt, deferred=False)
                if run.ending() is None:
                    patience.wait_for(f"a trainer of {run}: the run has not ended, and nobody is training it")
            interrupt()
            time.sleep(run.poll_secs)
            check_alone()
        drain(evaluator, interrupt, deferred=False)
        if deferred:
            drain(evaluator, interrupt, deferred=True)

"""The test set: scored once, on the model that the other evaluations have chosen. It has no part in that choice."""

from milepost.errors import some
from milepost.evaluate import kept
from milepost.evaluate.evaluation import Evaluation
from milepost.notices import say, warn
from milepost.run import best
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.ledger import Ledger
from milepost.run.records import Result
from milepost.spec.experiment import TEST


def score(run: Run, evaluation: Evaluation) -> Result | None:
    """None while the best may still change."""
    ledger = run.ledger()
    if ledger.ending is None or _owing(ledger):
        awaited = f"{some(_owing(ledger))} has scored every checkpoint" if ledger.ending else "training has ended"
        say(f"the test set waits until {awaited}. `milepost evaluate` then scores it.")
        return None
    if (source := _chosen(run, ledger)) is None:
        return None
    evaluation.loader.place()
    result = kept.score(run, evaluation, source, again=False)
    if earlier := [item.step for item in ledger.results(TEST) if item.step != result.step]:
        warn(f"the test set has scored step {some(earlier)} before. To choose among its results would flatter them.")
    return result


def result_of(run: Run) -> Result | None:
    """The one for the model that is now the best."""
    ledger = run.ledger()
    source = None if _owing(ledger) else _chosen(run, ledger)
    return next((result for result in ledger.results(TEST) if source and result.step == source.step), None)


def _owing(ledger: Ledger) -> list[str]:
    return [name for name in ledger.declared if ledger.steps(name, "waiting", "deferred", "failed")]


def _chosen(run: Run, ledger: Ledger) -> Checkpoint | None:
    """The one that `status` marks, or with no evaluation the last."""
    names = [name for name in best.by_precedence(ledger) if name in ledger.declared]
    ranked = (source for name in names for source in best.ranked_on_disk(run, ledger, name))
    return next(ranked, ledger.checkpoints.get(ledger.newest()))

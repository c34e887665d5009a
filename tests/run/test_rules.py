import math

import pytest

from milepost.run.checkpoints import Checkpoint
from milepost.run.ledger import EvalStatus, Ledger
from milepost.run.records import Failure, Result, Skip
from milepost.run.rules import Declaration, EarlyStopping, Goal, PatienceState, Retention

KEY = {"name": "eval", "checkpoint": "f", "digest": "d"}


def result(step, score, **facts):
    return Result(**KEY, step=step, metrics={"score": score}, examples=1, fingerprint="f", **facts)


def series(*scores):
    return [result(10 * (index + 1), score) for index, score in enumerate(scores)]


def checkpoints(*steps):
    return {step: Checkpoint(store=None, folder="", step=step, elapsed=step * 60.0) for step in steps}


@pytest.mark.parametrize(
    ("rule", "scores", "step"),
    [
        ({"patience": 2}, [1, 2, 2, 3, 1, 3], 60),
        ({"patience": 2}, [1, 2, 2, 3, 1], None),
        ({"patience": 2, "min_delta": 0.5}, [1, 1.2, 1.4], 30),
        ({"patience": 2, "min_delta": 0.5}, [1, 1.3, 1.6, 1.7], None),
        ({"patience": 1, "min_steps": 40}, [3, 2, 1, 0], 40),
        ({"patience_steps": 25}, [3, 2, 1, 0], 40),
        ({"patience": 2}, [math.nan, -5, -4], None),
        ({"patience": 2}, [1, math.nan, math.inf], 30),
        ({"threshold": 2}, [1, math.nan, 2, 0], 30),
        ({"threshold": -2, "mode": "min"}, [1, -1, -3], 30),
    ],
)
def test_when_a_stop_rule_decides(rule, scores, step):
    verdict = EarlyStopping("score", **{"mode": "max", **rule}).advance(PatienceState(), series(*scores)).verdict
    assert (verdict and verdict[0]) == step


def test_the_best_is_the_earliest_usable_one():
    results = [*series(math.nan, -3, -1, -1), result(50, 9, mismatch="differs")]
    assert [item.step for item in Goal("score", "max").ranked(reversed(results))] == [30, 40, 20]


def test_rules_read_up_to_the_first_gap_and_skips_and_failures_close_one():
    gave_up = Failure(**KEY, step=30, attempt=1, cause="error", message="", then="give up")
    statuses = {step: EvalStatus(result=result(step, -step)) for step in (10, 40, 60)}
    statuses |= {
        20: EvalStatus(skip=Skip(**KEY, step=20, reason="")),
        30: EvalStatus(failures=[gave_up]),
        50: EvalStatus(),
    }
    ledger = Ledger(
        checkpoints=checkpoints(*sorted(statuses)),
        statuses={"eval": dict(sorted(statuses.items()))},
        declared={"eval": Declaration(early_stopping=EarlyStopping("score", "max", patience=2))},
        retention=Retention(newest=1),
    )
    assert [item.step for item in ledger.settled("eval")] == [10, 40]
    assert ledger.stop_verdict(60) is None and ledger.deletable() == [10, 20, 40]
    statuses[50].result = result(50, -50)
    assert "to step 50" in ledger.stop_verdict(60)


@pytest.mark.parametrize(
    ("retention", "kept"),
    [
        ({}, [25, 50, 75, 100, 125, 150]),
        ({"newest": 2}, [125, 150]),
        ({"newest": 1, "every_steps": 50}, [50, 100, 150]),
        ({"newest": 1, "every_hours": 1}, [75, 125, 150]),
    ],
)
def test_retention_keeps_the_same_whether_it_runs_often_or_once(retention, kept):
    on_disk = {}
    for step in range(25, 151, 25):
        on_disk |= checkpoints(step)
        for gone in Ledger(checkpoints=on_disk, statuses={}, retention=Retention(**retention)).deletable():
            del on_disk[gone]
    assert list(on_disk) == kept

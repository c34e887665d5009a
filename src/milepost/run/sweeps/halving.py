"""Successive halving, as pure functions of a sweep's record. No order of finishing can change what they decide."""

import math
import statistics
from collections.abc import Iterator, Sequence

from milepost.run.sweeps.record import Member, Score, Sweep, Trial


def score_at(member: Member, rung: int) -> Score | None:
    scores = member["scores"]
    return scores[rung] if rung < len(scores) else scores[-1] if member["ended"] else None


def value_at(trial: Trial, rung: int) -> float | None:
    """The mean over its folds and seeds. None until all have a score, and for good if one has failed."""
    values = [score["value"] for member in trial["members"] if (score := score_at(member, rung))]
    return statistics.fmean(values) if len(values) == len(trial["members"]) else None


def owing(trial: Trial, rung: int) -> list[Member]:
    return [member for member in trial["members"] if not (member["error"] or score_at(member, rung))]


def error_of(trial: Trial) -> str | None:
    return next((member["error"] for member in trial["members"] if member["error"]), None)


def fields(sweep: Sweep) -> Iterator[list[Trial]]:
    """The trials at each rung, up to the first rung that is still owed a score.

    One that fails on the way leaves its place to the next. One that was promoted before more trials came stays.
    """
    yield (field := sweep["trials"])
    for rung in range(1, sweep["rungs"] + 1):
        if any(owing(trial, rung - 1) for trial in field):
            return
        places = math.ceil(len(sweep["trials"]) / sweep["factor"] ** rung)
        ranked, field = _ranked(sweep, field, rung - 1), []
        for trial in ranked:
            if places or all(len(member["scores"]) > rung for member in trial["members"]):
                field.append(trial)
                places -= bool(places and (owing(trial, rung) or value_at(trial, rung) is not None))
        yield field


def _ranked(sweep: Sweep, trials: Sequence[Trial], rung: int) -> list[Trial]:
    """Best first, and the earlier trial wins a tie."""
    sign = -1 if sweep["mode"] == "max" else 1
    keys = {trial["number"]: sign * value for trial in trials if (value := value_at(trial, rung)) is not None}
    return sorted(
        (trial for trial in trials if trial["number"] in keys),
        key=lambda trial: (keys[trial["number"]], trial["number"]),
    )


def due(sweep: Sweep) -> list[tuple[Trial, Member, int]]:
    """The runs to train now, each with its rung."""
    rung, field = list(enumerate(fields(sweep)))[-1]
    return [(trial, member, rung) for trial in field for member in owing(trial, rung)]


def standings(sweep: Sweep) -> list[tuple[Trial, int | None]]:
    """Each trial with the highest rung at which it has a score: the furthest first, and the failed ones last."""
    found: dict[int, tuple[Trial, int | None]] = {}
    for rung, field in reversed(list(enumerate(fields(sweep)))):
        for trial in _ranked(sweep, field, rung):
            found.setdefault(trial["number"], (trial, rung))
    for trial in sweep["trials"]:
        found.setdefault(trial["number"], (trial, None))
    return sorted(found.values(), key=lambda entry: error_of(entry[0]) is not None)


def winner(sweep: Sweep) -> Trial | None:
    leaders = (trial for trial, rung in standings(sweep)[:1] if rung is not None and not error_of(trial))
    return next(leaders, None)

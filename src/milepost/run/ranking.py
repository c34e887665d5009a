"""Several runs, or the trials of a sweep, best first: what `milepost status` shows of them, as one JSON value."""

import collections
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from milepost.errors import ConfigError, did_you_mean, some
from milepost.run import best, documents
from milepost.run.directory import TRAINER, Run
from milepost.run.ledger import Ledger
from milepost.run.records import Result
from milepost.run.rules import Goal, Mode
from milepost.run.settings import differing, settings_of
from milepost.run.statistics.run_ties import Scored, same_examples, tied
from milepost.run.status import state_of
from milepost.run.status import status as status_of_one
from milepost.run.sweeps import halving
from milepost.run.sweeps.record import DRIVER, Sweep, Trial, read_sweep

Named = Run | str | os.PathLike[str]
Row = dict[str, Any]

_LEAST_TO_FLATTER = 3


def status(
    run: Named | Iterable[Named], *, name: str | None = None, metric: str | None = None, mode: Mode | None = None
) -> dict[str, Any]:
    """The state of a run, its checkpoints, results, exports, live roles and backlog.

    Several runs, or a sweep's trials, are ranked. `name` is the evaluation, and `metric` and `mode` what ranks runs.
    """
    if not isinstance(run, Run | str | os.PathLike):
        runs, notes = runs_among(run)
        if not runs:
            raise ConfigError(notes[0] if notes else "there is no run to rank")
        ranking = ranking_of(runs, name=name, metric=metric, mode=mode)
        return ranking | {"notes": notes + ranking["notes"]}
    if name or metric or mode:
        raise ConfigError("name, metric and mode rank several runs. A run or a sweep has its own rule.")
    run = run if isinstance(run, Run) else Run(run)
    return sweep_status(run, sweep) if (sweep := read_sweep(run.store)) else status_of_one(run)


def runs_among(places: Iterable[Named]) -> tuple[list[Run], list[str]]:
    """With a sweep's trials in its place. And a note for each place that holds no run."""
    runs, notes = dict[str, Run](), []
    for place in (item if isinstance(item, Run) else Run(item) for item in places):
        path = place.store.local_path()
        if sweep := read_sweep(place.store):
            members = (member for trial, _ in halving.standings(sweep) for member in trial["members"])
            own = (Run(place.store.url(member["folder"])) for member in members)
            runs |= {str(run): run for run in own if run.header()}
        elif not (path and path.is_file()) and place.header():
            runs[str(place)] = place
        else:
            notes.append(f"{place} is not a Milepost run, or has not begun")
    return list(runs.values()), notes


def ranking_of(
    runs: Sequence[Run],
    settings: Sequence[Mapping[str, str]] | None = None,
    *,
    name: str | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
) -> dict[str, Any]:
    """Each run stands by its own best checkpoint. Those scored on other examples than most are listed, not ranked."""
    ledgers, settings = [run.ledger() for run in runs], settings or [settings_of(run, run.require()) for run in runs]
    name, goal, notes = _rule(ledgers, name, metric, mode)
    keys, rows, scored = differing(settings), [], []
    for run, ledger, own in zip(runs, ledgers, settings, strict=True):
        result = next(iter(best.ranked(run, ledger, name) or ledger.results(name)[::-1]), None)
        row = {
            "path": str(run),
            "runs": [str(run)],
            "settings": {key: own.get(key) for key in keys},
            **state_of(run, ledger, run.leases.glance()),
            **_scores([result] if result else []),
        }
        rows.append(row)
        if result and goal and goal.merit(result) is not None and row["state"] != "failed":
            scored.append((row, [Scored(run, result)]))
    groups = _by_examples(scored)
    ranked = sorted(groups[0], key=lambda entry: -((goal and goal.merit(entry[1][0].result)) or 0)) if groups else []
    notes += _judge(ranked, goal.metric if goal else "") + _cautions(groups, "listed, and not ranked")
    rows.sort(key=lambda row: (row["rank"] is None, row["rank"], row["state"] == "failed"))
    document = {"name": name, "metric": goal and goal.metric, "mode": goal and goal.mode, "runs": rows}
    return dict(documents.strict(document | {"best": rows[0] if ranked else None, "notes": notes}))


def _rule(
    ledgers: Sequence[Ledger], name: str | None, metric: str | None, mode: Mode | None
) -> tuple[str, Goal | None, list[str]]:
    """By default, the evaluation and the goal that most of the runs have."""
    scored = [[key for key in best.by_precedence(ledger) if ledger.first_result(key)] for ledger in ledgers]
    names = collections.Counter(key for own in scored for key in own)
    if name is not None and name not in names:
        raise ConfigError(f"no run has a result of {name!r}. {did_you_mean(name, names)}".rstrip())
    name = name or max(names, key=lambda key: (key != "test", names[key]), default="")
    goals = collections.Counter(goal for ledger in ledgers if (goal := ledger.goal(name)))
    known = {key for ledger in ledgers for result in ledger.results(name)[:1] for key in result.metrics}
    if metric is not None and metric not in known:
        raise ConfigError(f"no run has the metric {metric!r}. {did_you_mean(metric, known)}".rstrip())
    usual = next((goal for goal, _ in goals.most_common() if metric in (None, goal.metric)), None)
    goal = Goal(usual.metric, mode or usual.mode) if usual else Goal(metric, mode) if metric else None
    others = sorted({item.metric for item in goals if goal and item.metric != goal.metric})
    return name, goal, [f"Some runs have chosen their best checkpoint by {some(others)}."] * bool(others)


def sweep_status(folder: Run, sweep: Sweep) -> dict[str, Any]:
    """Trials that went further rank higher, so a score is only ever weighed against those of the same length."""
    rows, scored, due = list[Row](), [], {trial["number"] for trial, *_ in halving.due(sweep)}
    for trial, rung in halving.standings(sweep):
        runs = [Run(folder.store.url(member["folder"])) for member in trial["members"]]
        ledgers = [run.ledger() for run in runs]
        results = _results(trial, rung, ledgers, sweep["evaluation"])
        tests = _results(trial, rung, ledgers, "test") if trial["number"] in sweep["tested"] else []
        rows.append(_trial_row(trial, runs, trial["number"] in due) | {"rung": rung, **_scores(results)})
        rows[-1]["test"] = _scores(tests) if tests else None
        if rung is not None and not rows[-1]["error"]:
            rows[-1]["metrics"].setdefault(sweep["metric"], halving.value_at(trial, rung))  # Its folder may be gone.
            scored.append((rows[-1], list(map(Scored, runs, results))))
    notes = _judge(scored, sweep["metric"], sweep["plan"].get("folds") or 1)
    notes += _cautions(_by_examples([entry for entry in scored if entry[1]]), "ranked all the same")
    if len(sweep["tested"]) > 1:
        notes.append(f"The test set has scored trials {some(sweep['tested'])}. To choose among them would flatter it.")
    running = DRIVER in folder.leases.glance()
    document = {
        "path": str(folder),
        "state": "finished" if sweep["finished"] else "running" if running else "interrupted",
        "name": sweep["evaluation"],
        **{key: sweep[key] for key in ("metric", "mode", "rungs", "fixed")},
        "trials": rows,
        "best": rows[0] if scored else None,
        "config": folder.store.url(sweep["config"]["name"]) if sweep["finished"] and sweep["config"] else None,
        "notes": notes,
    }
    return dict(documents.strict(document))


def _results(trial: Trial, rung: int | None, ledgers: Sequence[Ledger], name: str) -> list[Result]:
    """Of the checkpoints by which it stands. Empty unless all its runs have one."""
    scores = [None if rung is None else halving.score_at(member, rung) for member in trial["members"]]
    pairs = ((score["best_step"], ledger) for score, ledger in zip(scores, ledgers, strict=True) if score)
    found = [result for step, ledger in pairs for result in ledger.results(name) if result.step == step]
    return found if len(found) == len(ledgers) else []


def _trial_row(trial: Trial, runs: Sequence[Run], due: bool) -> Row:
    error, members = halving.error_of(trial), trial["members"]
    if due:
        state = "running" if any(TRAINER in run.leases.glance() for run in runs) else "waiting"
    else:
        state = "failed" if error else "finished" if all(member["ended"] for member in members) else "stopped"
    return {
        "number": trial["number"],
        "path": str(runs[0]) if len(runs) == 1 else str(runs[0]).rpartition("/")[0],
        "runs": list(map(str, runs)),
        "settings": trial["settings"],
        "state": state,
        "step": max(member["step"] for member in members),
        "error": error,
    }


def _scores(results: Sequence[Result]) -> Row:
    """Of several folds or seeds: the means, and their standard deviations."""
    row: Row = {"rank": None, "tied": None, "best_step": None, "metrics": {}, "intervals": {}, "spread": {}}
    if len(results) == 1:
        own = results[0]
        row |= {"best_step": own.step, "metrics": dict(own.metrics), "intervals": dict(own.intervals)}
    elif results:
        for name in results[0].metrics:
            if len(values := [value for item in results if (value := item.value(name)) is not None]) == len(results):
                row["metrics"][name], row["spread"][name] = statistics.fmean(values), statistics.stdev(values)
    return row | {"partial": any(result.partial for result in results)}


Entry = tuple[Row, list[Scored]]


def _by_examples(entries: Sequence[Entry]) -> list[list[Entry]]:
    """The largest group first, and of two as large, the one that is not capped."""
    groups: list[list[Entry]] = []
    for entry in entries:
        if group := next((group for group in groups if same_examples(group[0][1][0], entry[1][0])), None):
            group.append(entry)
        else:
            groups.append([entry])
    return sorted(groups, key=lambda group: (-len(group), group[0][0]["partial"]))


def _judge(ranked: Sequence[Entry], metric: str, folds: int = 1) -> list[str]:
    """Give each row its rank, and say whether it can be told apart from the first."""
    for rank, (row, own) in enumerate(ranked, 1):
        row["rank"], leader = rank, ranked[0][1]
        if rank > 1 and own and leader and same_examples(leader[0], own[0]):
            row["tied"] = tied(leader, own, metric, folds)
    notes = []
    if len(ranked) > 1 and all(row["tied"] is None for row, _ in ranked):
        notes.append(f"{metric} has no interval here, so a small lead may be chance.")
    if len(ranked) >= _LEAST_TO_FLATTER and not ranked[0][0].get("test"):
        notes.append(f"The best of {len(ranked):,} was chosen on these very examples, which flatters its score.")
    return notes


def _cautions(groups: Sequence[Sequence[Entry]], then: str) -> list[str]:
    notes, entries = [], [entry for group in groups for entry in group]
    for group in groups[1:]:
        counts = [each[0][1][0].result.examples for each in (group, groups[0])]
        how = f"{counts[0]:,} against {counts[1]:,}" if counts[0] != counts[1] else "as many, but with other content"
        notes.append(f"Scored on different examples ({how}), and {then}: {some(row['path'] for row, _ in group)}.")
        for row, _ in group:
            row["other_examples"] = True
    if capped := [row["path"] for row, _ in entries if row["partial"]]:
        notes.append(f"Scored on only a part of the data, as with eval.steps: {some(capped)}.")
    if len({own[0].result.basis.get("metrics") for _, own in entries} - {None}) > 1:
        notes.append("The metrics' code or arguments differ, so the scores may not compare.")
    return notes

"""Several runs, or the trials of a sweep, best first: what `milepost status` shows of them, as one JSON value."""

import collections
import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from milepost.errors import ConfigError, did_you_mean, some
from milepost.run import best, documents
from milepost.run.directory import TRAINER, Run
from milepost.run.ledger import PAUSED, Ledger
from milepost.run.records import Result
from milepost.run.rules import Goal, Mode
from milepost.run.settings import differing, settings_of
from milepost.run.statistics.run_ties import Scored, same_examples, tied
from milepost.run.status import state_of
from milepost.run.status import status as status_of_one
from milepost.run.sweeps import halving
from milepost.run.sweeps.record import DRIVER, Sweep, Trial, read_sweep, runs_of_trial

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
        groups, notes = runs_among(run)
        if not groups:
            raise ConfigError(notes[0] if notes else "there is no run to rank")
        ranking = ranking_of(groups, name=name, metric=metric, mode=mode)
        return ranking | {"notes": notes + ranking["notes"]}
    if name or metric or mode:
        raise ConfigError("name, metric and mode rank several runs. A run or a sweep has its own rule.")
    run = run if isinstance(run, Run) else Run(run)
    if run.header() is None:
        if sweep := read_sweep(run.store):
            return sweep_status(run, sweep)
        if runs_of_trial(run.store):
            return status([run])
    return status_of_one(run)


def runs_among(places: Iterable[Named]) -> tuple[list[list[Run]], list[str]]:
    """With a sweep's trials in its place, and a trial's runs together. And a note for each place that holds no run."""
    groups, notes = dict[str, list[Run]](), []
    for place in (item if isinstance(item, Run) else Run(item) for item in places):
        if (path := place.store.local_path()) and path.is_file():
            found = []
        elif sweep := read_sweep(place.store):
            trials = (trial for trial, _ in halving.standings(sweep))
            found = [[Run(place.store.url(member["folder"])) for member in trial["members"]] for trial in trials]
        else:
            found = [list(map(Run, runs_of_trial(place.store))) or [place]]
        begun = [own for group in found if (own := [run for run in group if run.header()])]
        groups |= {_path_of(group): group for group in begun}
        notes += [f"{place} is not a Milepost run, or has not begun"] * (not begun)
    return list(groups.values()), notes


def _path_of(runs: Sequence[Run]) -> str:
    return str(runs[0]) if len(runs) == 1 else str(runs[0]).rpartition("/")[0]


def ranking_of(
    groups: Sequence[Sequence[Run]],
    settings: Callable[[Run], Mapping[str, str]] = lambda run: settings_of(run, run.require()),
    *,
    name: str | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
) -> dict[str, Any]:
    """Each run stands by its own best checkpoint. Those scored on other examples than most are listed, not ranked."""
    ledgers, own_settings = (
        {run: run.ledger() for group in groups for run in group},
        [settings(group[0]) for group in groups],
    )
    name, goal, notes = _rule(list(ledgers.values()), name, metric, mode)
    keys, rows, scored = differing(own_settings), [], []
    for runs, own in zip(groups, own_settings, strict=True):
        chosen = [(best.ranked(run, ledgers[run], name) or ledgers[run].results(name)[::-1])[:1] for run in runs]
        results = [result for (result,) in chosen] if all(chosen) else []
        states = [_state(run, ledgers[run]) for run in runs]
        row = {
            "path": _path_of(runs),
            "runs": list(map(str, runs)),
            "settings": {key: own.get(key) for key in keys},
            **min(states, key=lambda state: (state["state"] != "failed", state["state"] == "finished")),
            **_scores(results),
        }
        rows.append(row)
        if results and goal and None not in map(goal.merit, results) and row["state"] != "failed":
            scored.append((row, list(map(Scored, runs, results))))
    alike = _by_examples(scored)
    ranked = (
        sorted(alike[0], key=lambda entry: entry[0]["metrics"][goal.metric], reverse=goal.mode == "max")
        if alike and goal
        else []
    )
    notes += _judge(ranked, goal.metric if goal else "") + _cautions(alike, "listed, and not ranked")
    if goal and (others := [row["path"] for row in rows if goal.metric not in row["metrics"] and not row["error"]]):
        notes.append(f"These have no {goal.metric} on `{name}`, and are not ranked: {some(others)}.")
    rows.sort(key=lambda row: (row["rank"] is None, row["rank"], row["state"] == "failed"))
    document = {"name": name, "metric": goal and goal.metric, "mode": goal and goal.mode, "runs": rows}
    return dict(documents.strict(document | {"best": rows[0] if ranked else None, "notes": notes}))


def _state(run: Run, ledger: Ledger) -> Row:
    paused = ledger.ending is not None and ledger.ending.reason == PAUSED
    return state_of(run, ledger, run.leases.glance()) | ({"state": "stopped"} if paused else {})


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
    tested = []
    for trial, rung in halving.standings(sweep):
        runs = [Run(folder.store.url(member["folder"])) for member in trial["members"]]
        ledgers = [run.ledger() for run in runs]
        results = _results(trial, rung, ledgers, sweep["evaluation"])
        tests = []
        if any(ledger.results("test") and "test" not in ledger.declared for ledger in ledgers):
            tested.append(trial["number"])
            tests = _results(trial, rung, ledgers, "test")
        rows.append(_trial_row(trial, runs, trial["number"] in due) | {"rung": rung, **_scores(results)})
        rows[-1]["test"] = _scores(tests) if tests else None
        if rung is not None and not rows[-1]["error"]:
            rows[-1]["metrics"].setdefault(sweep["metric"], halving.value_at(trial, rung))  # Its folder may be gone.
            scored.append((rows[-1], list(map(Scored, runs, results))))
    notes = _judge(scored, sweep["metric"])
    notes += _cautions(_by_examples([entry for entry in scored if entry[1]]), "ranked all the same")
    if len(tested) > 1:
        notes.append(f"The test set has scored trials {some(sorted(tested))}. To choose among them would flatter it.")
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
        "path": _path_of(runs),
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


def _alike(a: Sequence[Scored], b: Sequence[Scored]) -> bool:
    return len(a) == len(b) and all(map(same_examples, a, b))


def _by_examples(entries: Sequence[Entry]) -> list[list[Entry]]:
    """The largest group first, and of two as large, the one that is not capped."""
    groups: list[list[Entry]] = []
    for entry in entries:
        if group := next((group for group in groups if _alike(group[0][1], entry[1])), None):
            group.append(entry)
        else:
            groups.append([entry])
    return sorted(groups, key=lambda group: (-len(group), group[0][0]["partial"]))


def _judge(ranked: Sequence[Entry], metric: str) -> list[str]:
    """Give each row its rank, and say whether it can be told apart from the first."""
    for rank, (row, own) in enumerate(ranked, 1):
        row["rank"], leader = rank, ranked[0][1]
        if rank > 1 and own and _alike(leader, own):
            row["tied"] = tied(leader, own, metric)
    notes = []
    if len(ranked) > 1 and all(row["tied"] is None for row, _ in ranked):
        notes.append(f"{metric} has no interval here, so a small lead may be chance.")
    if len(ranked) > 1 and len(ranked[0][1]) == 2:
        notes.append("Two runs of each say little of the spread, so even a large gap may read as a tie.")
    if len(ranked) >= _LEAST_TO_FLATTER and not ranked[0][0].get("test"):
        notes.append(f"The best of {len(ranked):,} was chosen on these very examples, which flatters its score.")
    return notes


def _cautions(groups: Sequence[Sequence[Entry]], then: str) -> list[str]:
    notes, entries = [], [entry for group in groups for entry in group]
    for group in groups[1:]:
        counts = [sum(item.result.examples for item in each[0][1]) for each in (group, groups[0])]
        how = f"{counts[0]:,} against {counts[1]:,}" if counts[0] != counts[1] else "as many, but with other content"
        notes.append(f"Scored on different examples ({how}), and {then}: {some(row['path'] for row, _ in group)}.")
        for row, _ in group:
            row["other_examples"] = True
    if capped := [row["path"] for row, _ in entries if row["partial"]]:
        notes.append(f"Scored on only a part of the data, as with eval.steps: {some(capped)}.")
    if len({own[0].result.basis.get("metrics") for _, own in entries} - {None}) > 1:
        notes.append("The metrics' code or arguments differ, so the scores may not compare.")
    return notes

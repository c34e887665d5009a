"""`compare`: two results on the same examples, as one JSON value."""

import heapq
import math
import os
from typing import Any, NamedTuple

from milepost.errors import ConfigError, SettingError, did_you_mean, some
from milepost.run import documents
from milepost.run.best import by_precedence, ranked
from milepost.run.directory import Run
from milepost.run.ledger import Ledger
from milepost.run.records import Result
from milepost.run.rules import Goal, Mode
from milepost.run.statistics.values import Values, paired

Named = Run | str | os.PathLike[str] | int
_USAGE = "compare takes RUN STEP STEP, RUN RUN, or RUN STEP RUN STEP. A step is a number, best or latest"


class _Side(NamedTuple):
    run: Run
    result: Result
    best_of: int | None
    """How many results it was chosen from, if it is its run's best."""

    def __str__(self) -> str:
        return f"step {self.result.step} of {self.run}"

    def values(self) -> Values | None:
        return Values.read(self.run.store, self.result.per_example) if self.result.per_example else None


def compare(*what: Named, name: str | None = None, metric: str | None = None, examples: int = 10) -> dict[str, Any]:
    """`compare(run, step, step)`, `compare(run, run)` for their best, or `compare(run, step, run, step)`.

    Each difference is the second less the first. `name` is the evaluation, `metric` the one to report, and `examples`
    how many of the changed examples are listed each way.
    """
    if examples < 0:
        raise ConfigError(f"examples must be 0 or more, not {examples}")
    (run_a, step_a), (run_b, step_b) = _parsed(what)
    ledger_a = run_a.ledger()
    ledger_b = ledger_a if run_b is run_a else run_b.ledger()
    name = _evaluation(name, {str(run_a): ledger_a, str(run_b): ledger_b})
    a, b = _side(run_a, ledger_a, name, step_a), _side(run_b, ledger_b, name, step_b)
    first, second = a.values(), b.values()
    notes = _check_examples(a, b, first, second)
    declared = ledger_a.goal(name)
    names = _metrics(a.result, b.result, metric, declared.metric if declared else "loss")
    modes = {key: _mode(key, declared) for key in names}
    rows = {key: _row(a.result, b.result, key, modes[key], first, second) for key in names}
    changes: dict[str, Any] = dict.fromkeys(("became_right", "became_wrong", "moved_most"))
    if first and second:
        changes |= _flips(first, second, modes, examples)
        changes["moved_most"] = _moved_most(first, second, names[0], examples)
    document = {"name": name, "a": _shown(a), "b": _shown(b), "examples": a.result.examples, "metric": names[0]}
    return dict(documents.strict({**document, "metrics": rows, **changes, "notes": notes + _cautions(a, b)}))


def _parsed(what: tuple[Named, ...]) -> list[tuple[Run, int | str]]:
    if len(what) not in (2, 3, 4):
        raise ConfigError(_USAGE)
    if len(what) == 2:
        return [(_run(item), "best") for item in what]
    run = _run(what[0])
    return [(run, _step(what[1])), (run if len(what) == 3 else _run(what[2]), _step(what[-1]))]


def _run(item: Named) -> Run:
    if isinstance(item, int):
        raise ConfigError(f"{item} is not a run. {_USAGE}.")
    run = item if isinstance(item, Run) else Run(item)
    if run.header() is None and isinstance(item, str) and (item.isdecimal() or item in ("best", "latest")):
        raise ConfigError(f"{item} is not a run. {_USAGE}.")
    run.require()
    return run


def _step(item: Named) -> int | str:
    text = str(item)
    if text not in ("best", "latest") and not (text.isdecimal() and len(text) < 20):
        raise ConfigError(f"{text!r:.80} is not a step. {_USAGE}.")
    return int(text) if text.isdecimal() else text


def _evaluation(name: str | None, ledgers: dict[str, Ledger]) -> str:
    """By default the first that both runs have scored, and of those the first with a rule for the best."""
    scored = {
        path: [key for key in by_precedence(ledger) if any(result.metrics for result in ledger.results(key))]
        for path, ledger in ledgers.items()
    }
    for path, names in scored.items():
        if not names:
            raise ConfigError(f"{path} has no result yet. Score its checkpoints with milepost evaluate.")
        if name is not None and name not in names:
            raise ConfigError(f"{path} has no result of an evaluation named {name!r}. It has: {some(names, 10)}.")
    path = next(iter(ledgers))
    common = [key for key in scored[path] if all(key in names for names in scored.values())]
    if not common:
        each = ", and ".join(f"{path} has {some(names)}" for path, names in scored.items())
        raise ConfigError(f"the runs have no evaluation in common: {each}. {_SCORE_BOTH}")
    return name or common[0]


_SCORE_BOTH = "Score both on one set, with milepost evaluate RUN --name NAME --data PATH."


def _side(run: Run, ledger: Ledger, name: str, step: int | str) -> _Side:
    results = {result.step: result for result in ledger.results(name)}
    best = ranked(run, ledger, name)
    if step == "best" and not best:
        raise ConfigError(f"no checkpoint of {run} is the best by {name}. Name the steps: RUN STEP RUN STEP.")
    chosen = best[0].step if best and step == "best" else max(results) if step == "latest" else int(step)
    if chosen not in results:
        nearest = sorted(sorted(results, key=lambda other: abs(other - chosen))[:6])
        raise ConfigError(f"{run} has no result of {name} at step {chosen}. The nearest are at {some(nearest, 6)}.")
    return _Side(run, results[chosen], len(results) if best and best[0].step == chosen else None)


def same_inputs(a: Result, b: Result) -> bool:
    if all(exact := [result.basis.get("data") for result in (a, b)]):
        return bool(exact[0] == exact[1] and a.settings["data"].get("rows") == b.settings["data"].get("rows"))
    return all(a.settings.get(key) == b.settings.get(key) for key in ("data", "score_data"))


def pairs_up(a: Result, b: Result, first: Values | None, second: Values | None) -> bool:
    """Two runs may prepare the same examples differently. Their labels, in order, then stand for them."""
    truths = [values.column(values.index.get("truth")) if values else () for values in (first, second)]
    ids = [values and values.index.get("ids") for values in (first, second)]
    return truths[0] == truths[1] and ids[0] == ids[1] if all(truths) else same_inputs(a, b)


def _check_examples(a: _Side, b: _Side, first: Values | None, second: Values | None) -> list[str]:
    counts = a.result.examples, b.result.examples
    if counts[0] == counts[1] and pairs_up(a.result, b.result, first, second):
        note = "The inputs differ but the labels agree in order, so the examples are paired."
        return [] if same_inputs(a.result, b.result) else [note]
    how = f"{counts[0]:,} and {counts[1]:,}" if counts[0] != counts[1] else "as many, but with other content or order"
    raise ConfigError(f"{a} and {b} were scored on different examples ({how}). {_SCORE_BOTH}")


def _metrics(a: Result, b: Result, wanted: str | None, leading: str) -> list[str]:
    names = [key for key in a.metrics if all(isinstance(side.metrics.get(key), int | float) for side in (a, b))]
    if not names:
        raise ConfigError(f"the results have no metric in common: one has {some(a.metrics)}, one {some(b.metrics)}")
    if wanted is not None and wanted not in names:
        raise ConfigError(f"the results have no metric {wanted!r} in common. {did_you_mean(wanted, names)}")
    return [wanted] if wanted else sorted(names, key=lambda key: (key != leading, key not in a.intervals))


def _mode(metric: str, declared: Goal | None) -> Mode | None:
    try:
        return declared.mode if declared and declared.metric == metric else Goal(metric).mode
    except SettingError:
        return None


def _row(
    a: Result, b: Result, metric: str, mode: Mode | None, first: Values | None, second: Values | None
) -> dict[str, Any]:
    difference = b.metrics[metric] - a.metrics[metric]
    interval = paired(first, second, metric, difference) if first and second and math.isfinite(difference) else None
    if interval is None:
        verdict = None
    elif interval[0] <= 0 <= interval[1]:
        verdict = "tied"
    elif mode is None:
        verdict = "higher" if difference > 0 else "lower"
    else:
        verdict = "better" if (difference > 0) == (mode == "max") else "worse"
    scores = {"a": a.metrics[metric], "b": b.metrics[metric]}
    return {**scores, "difference": difference, "interval": interval, "verdict": verdict}


def _flips(first: Values, second: Values, modes: dict[str, Mode | None], most: int) -> dict[str, Any]:
    """By the first metric that is 1 or 0 for each example, or by what a detector records of each image."""
    sides = (first, second)
    shares = [key for key in modes if all(side.metrics.get(key, {}).get("method") == "share" for side in sides)]
    if shares:
        metric: str | None = shares[0]
        before, after = (side.column(side.metrics[shares[0]]["values"]) for side in sides)
        weights = first.column(first.metrics[shares[0]].get("weights"))
        right = 0 if modes[shares[0]] == "min" else 1
    elif all("right" in side.index for side in sides):
        metric, weights, right = None, (), 1
        before, after = (side.column(side.index["right"]) for side in sides)
    else:
        return {}
    changed = [at for at, value in enumerate(after) if value != before[at] and (not weights or weights[at])]
    ways = {
        "became_right": [at for at in changed if after[at] == right],
        "became_wrong": [at for at in changed if after[at] != right],
    }
    return {
        way: {"metric": metric, "count": len(places), "examples": [_example(first, second, at) for at in places[:most]]}
        for way, places in ways.items()
    }


def _moved_most(first: Values, second: Values, metric: str, most: int) -> dict[str, Any] | None:
    """The examples that add most to the difference in a mean or an area, whichever way."""
    one, other = first.metrics.get(metric, {}), second.metrics.get(metric, {})
    if not one.get("method") == other.get("method") == "mean":
        return None
    before, after = first.column(one["values"]), second.column(other["values"])
    weights = first.column(one.get("weights")) or [1.0] * len(before)
    total = sum(weights)
    terms = [weight * (new - old) / total for weight, old, new in zip(weights, before, after, strict=True)]
    places = heapq.nlargest(most, (at for at, term in enumerate(terms) if term), key=lambda at: abs(terms[at]))
    return {"metric": metric, "examples": [{**_example(first, second, at), "adds": terms[at]} for at in places]}


def _example(first: Values, second: Values, at: int) -> dict[str, Any]:
    def label(values: Values, column: str) -> str:
        number, labels = int(values.column(values.index[column])[at]), values.index["labels"] or ()
        return str(labels[number] if 0 <= number < len(labels) else number)

    example: dict[str, Any] = {"index": at}
    if "ids" in first.index:
        example["id"] = first.index["ids"][at]
    if "predicted" in first.index and "predicted" in second.index:
        example |= {"truth": label(first, "truth"), "a": label(first, "predicted"), "b": label(second, "predicted")}
    return example


def _shown(side: _Side) -> dict[str, Any]:
    result = side.result
    facts = {"fingerprint": result.fingerprint, "weights": result.weights, "intervals": result.intervals}
    return {"run": str(side.run), "step": result.step, **facts, "best_of": side.best_of}


def _cautions(*sides: _Side) -> list[str]:
    definitions = {side.result.basis.get("metrics") or side.result.settings.get("score") for side in sides} - {None}
    notes = ["The metrics' code or arguments differ, so the scores may not compare."] * (len(definitions) > 1)
    for letter, side in zip("AB", sides, strict=True):
        if not side.result.per_example:
            notes.append(f"{letter} has no per-example values, so no difference has an interval.")
        if side.result.mismatch:
            notes.append(f"{letter} failed its proof: {side.result.mismatch}")
        if (side.best_of or 0) > 2:
            notes.append(f"{letter} is the best of {side.best_of} on these very examples, which flatters it.")
    return notes

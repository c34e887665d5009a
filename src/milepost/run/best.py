"""Which result is the best. `status`, `compare`, loading, predicting and averaging all ask here."""

import os
from collections.abc import Iterator, Mapping

from milepost.errors import ConfigError, did_you_mean
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.ledger import Ledger
from milepost.run.records import Result


def has_rule(ledger: Ledger, name: str) -> bool:
    """Whether the evaluation says what best means, by a best exporter, `keep_best` or `early_stopping`."""
    return name in ledger.declared and bool(ledger.declared[name].best or ledger.declared[name].best_exporter)


def by_precedence(ledger: Ledger) -> list[str]:
    """The evaluations in the order in which they speak for the run: as they were declared, those with a rule first."""
    return sorted(ledger.statuses, key=lambda name: not has_rule(ledger, name))


def ranked(run: Run, ledger: Ledger, name: str) -> list[Result]:
    """An evaluation's results, best first. Of a comparison function, only its exporter's choices are known."""
    if goal := ledger.goal(name):
        return goal.ranked(ledger.results(name))
    exporter = ledger.declared[name].best_exporter if name in ledger.declared else None
    chosen = run.exports(exporter).all() if exporter else {}
    return [result for result in reversed(ledger.results(name)) if result.step in chosen]


def ranked_on_disk(run: Run, ledger: Ledger, name: str) -> Iterator[Checkpoint]:
    """The checkpoints, or else the exports, that still hold the weights of those results."""
    declared = (ledger.declared[name].exporters or ()) if name in ledger.declared else ()
    exporters = dict.fromkeys([*declared, *sorted(run.store.list("export"))])
    places = [ledger.checkpoints, *(run.exports(exporter).all() for exporter in exporters)]
    for result in ranked(run, ledger, name):
        holders = (place[result.step] for place in places if result.step in place)
        if found := next((item for item in holders if result.fingerprint in item.fingerprints.values()), None):
            yield found.preferring(result.weights)


def current_export(run: Run, ledger: Ledger, exporter: str, exports: Mapping[int, Checkpoint]) -> Checkpoint:
    """An exporter's choice. Its newest export may be of other data, or of a branch that the run has gone back from."""
    newest = exports[max(exports)]
    for name, declaration in ledger.declared.items():
        if exporter in (declaration.exporters or ()):
            by_merit = exporter == declaration.best_exporter
            results = ranked(run, ledger, name) if by_merit else ledger.results(name)[::-1]
            held = ((exports.get(result.step), result.fingerprint) for result in results)
            return next((export for export, weights in held if export and export.fingerprint == weights), newest)
    return newest


def best(run: str | os.PathLike[str], name: str | None = None) -> Result:
    """The best result of an evaluation: the one that `status` marks. By default, of the first with a rule for it."""
    (opened := Run(run)).require()
    ledger = opened.ledger()
    if name is not None and name not in ledger.statuses:
        raise ConfigError(f"{opened} has no evaluation {name!r}. {did_you_mean(name, ledger.statuses)}".rstrip())
    names = by_precedence(ledger) if name is None else [name]
    if found := next((result for each in names for result in ranked(opened, ledger, each)), None):
        return found
    if not any(map(ledger.results, names)):
        raise ConfigError(f"{opened} has no result yet, and so no best")
    raise ConfigError(
        f"no result of {opened} can be ranked. Say which metric decides, and in which direction, with "
        "keep_best=mp.KeepBest(metric, mode) or a BestExporter."
    )

"""Everything that `milepost status` shows, as one JSON value."""

import dataclasses
from typing import Any

from milepost.run import documents
from milepost.run.best import current_export, ranked
from milepost.run.directory import TRAINER, WATCHER, Run, claim_name
from milepost.run.leases import Holder
from milepost.run.ledger import Ledger
from milepost.run.records import Result
from milepost.run.statistics.ties import ties


def status(run: Run) -> dict[str, Any]:
    """The state of a run, its checkpoints, results, exports, live roles and backlog."""
    watched = run.require().get("watched")
    live, ledger = run.leases.glance(), run.ledger()
    document = {
        **state_of(run, ledger, live),
        "path": str(run),
        "watched": watched and {**watched, "overwritten": sorted(set(run.overwrites().values()))},
        "ending": dataclasses.asdict(ledger.ending) if ledger.ending else None,
        "checkpoints": [
            {
                "step": step,
                "path": checkpoint.entry_path,
                "fingerprint": checkpoint.fingerprint,
                "ema_fingerprint": checkpoint.fingerprints.get("ema"),
                "bytes": checkpoint.size,
                "damage": checkpoint.damage,
            }
            for step, checkpoint in ledger.checkpoints.items()
        ],
        "evaluations": [row for name in ledger.statuses for row in _results(run, ledger, name)],
        "exports": [row for name in sorted(run.store.list("export")) for row in _exports(run, ledger, name)],
        "best": _best(run, ledger),
        "declared": list(ledger.declared),
        "roles": [
            {"role": name.partition(".")[0], "host": holder.host, "pid": holder.pid}
            for name, holder in live.items()
            if name == TRAINER or name.startswith(("evaluator.", WATCHER))
        ],
        **_unscored(ledger, live),
    }
    return dict(documents.strict(document))


def state_of(run: Run, ledger: Ledger, live: dict[str, Holder]) -> dict[str, Any]:
    trainer, failure = live.get(TRAINER), run.failure()
    at_work = trainer or any(name.startswith(WATCHER) for name in live)
    state = "finished" if ledger.ending else "running" if at_work else "failed" if failure else "interrupted"
    return {
        "state": state,
        "step": max([trainer.note.get("step", 0) if trainer else 0, *ledger.checkpoints]),
        "error": failure["message"] if failure and state == "failed" else None,
    }


def _exports(run: Run, ledger: Ledger, name: str) -> list[dict[str, Any]]:
    exports = run.exports(name).all()
    chosen = current_export(run, ledger, name, exports) if exports else None
    return [
        {
            "name": name,
            "step": step,
            "path": export.path,
            "fingerprint": export.fingerprint,
            "current": export is chosen,
        }
        for step, export in exports.items()
    ]


def _results(run: Run, ledger: Ledger, name: str) -> list[dict[str, Any]]:
    current = {result.file() for result in ledger.results(name)}
    results = [record for record in run.records.of(name) if isinstance(record, Result)]
    files = {result.file() for result in results}
    results += [result for result in run.records.abandoned(name) if result.file() not in files]
    return [
        {**result.shown(run.store), "current": result.file() in current}
        for result in sorted(results, key=lambda result: result.step)
    ]


def _best(run: Run, ledger: Ledger) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for name in ledger.statuses:
        if results := ranked(run, ledger, name):
            step, metric = results[0].step, goal.metric if (goal := ledger.goal(name)) else None
            found[name] = {"step": step, "metric": metric, **ties(run.store, ledger.results(name), step, metric)}
    return found


def _unscored(ledger: Ledger, live: dict[str, Holder]) -> dict[str, Any]:
    backlog: list[dict[str, Any]] = []
    failures, skips = [], []
    for name, statuses in ledger.statuses.items():
        for step, found in statuses.items():
            where = {"name": name, "step": step}
            under_way = claim_name(name, step) in live
            owed = step in ledger.checkpoints and (name in ledger.declared or under_way)
            if found.state in ("waiting", "deferred") and owed:
                backlog.append({**where, "state": "running" if under_way else found.state})
            if found.skip and found.state == "skipped":
                skips.append({**where, "reason": found.skip.reason})
            elif found.failures and not found.result:
                last = found.failures[-1]
                facts = {"cause": last.cause, "message": last.message, "attempts": last.attempt}
                failures.append({**where, **facts, "final": found.state == "failed"})
    size = sum(ledger.checkpoints[step].size for step in {entry["step"] for entry in backlog})
    return {"backlog": backlog, "backlog_bytes": size, "failures": failures, "skips": skips}

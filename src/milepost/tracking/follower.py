"""The process that follows a run for a tracker. A line on its input says which, and the next that training is over."""

import io
import json
import os
import select
import signal
import sys
import threading
from collections import defaultdict
from typing import Any

from milepost.errors import explain
from milepost.notices import say, warn
from milepost.run import documents
from milepost.run.directory import Run
from milepost.run.logs.event_reading import Scalars
from milepost.run.settings import settings_of
from milepost.storage.retries import without_secrets
from milepost.tracking.clients import CLIENTS, Client, Points

_POLL_SECS = 3.0


def _points(run: Run, curves: Scalars) -> Points:
    found: Points = defaultdict(dict)
    for tag, (steps, values) in curves.read().items():
        found[f"train/{tag}"].update(zip(steps, values, strict=True))
    ledger = run.ledger()
    for result in (result for name in ledger.statuses for result in ledger.results(name)):
        for metric, value in result.metrics.items():
            if isinstance(value, int | float):  # The training curves have the plain name `train`.
                found[f"{'eval_' * (result.name == 'train')}{result.name}/{metric}"][result.step] = value
    return found


def follow(kind: str, run: Run, options: dict[str, Any], over: threading.Event) -> bool:
    """Whether all was sent. After any error it connects anew, and so learns again what has arrived."""
    header = run.require()
    # An overwritten run has another date, and a copy another place.
    identity = documents.digest([header.get("created"), str(run)])[:20]
    sweep, _, trial = str(run).rpartition("/trials/")
    name = f"{sweep.rpartition('/')[2]}/{trial}" if sweep else trial.rpartition("/")[2]
    curves, client, failing = Scalars(run.store, "train"), None, False
    with run.turn(f"tracker.{kind}-{documents.digest(options)[:8]}"):  # A killed trainer's follower may still be at it.
        while True:
            last = over.is_set()
            try:
                if client is None:
                    client = CLIENTS[kind](run, identity, name, options)
                    changes = [f"step {item['step']}: {item['text']}" for item in header.get("changes", ())]
                    client.describe(settings_of(run, header), changes)
                _send_new(client, _points(run, curves))
                if last:
                    client.finish("finished" if run.ending() else "failed" if run.failure() else "interrupted")
                    return True
                if failing:
                    say(f"{kind} has caught up")
                failing = False
            except Exception as error:  # noqa: BLE001  # Each client has errors of its own, and none may end training.
                if not failing:
                    warn(f"{kind} cannot be written to, and training goes on: {without_secrets(explain(error)):.300}")
                client, failing = None, True
                if last:
                    return False
            over.wait(_POLL_SECS)


def _send_new(client: Client, points: Points) -> None:
    """A resume trains some steps again, and they keep the values that were sent first."""
    new = {key: {step: own[step] for step in sorted(own.keys() - client.sent(key))} for key, own in points.items()}
    if new := {key: own for key, own in new.items() if own}:
        client.send(new)


def main() -> int:
    request, over, parent = json.loads(io.FileIO(0, closefd=False).readline()), threading.Event(), os.getppid()
    signal.signal(
        signal.SIGTERM, lambda *_: None
    )  # A scheduler signals every process, and the trainer has yet to save.

    def listen() -> None:
        while not select.select([0], [], [], 1)[0] and os.getppid() == parent:  # Its workers may hold the pipe open.
            pass
        over.set()
        threading.Event().wait(request["wait_secs"])
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=listen, daemon=True).start()
    return 0 if follow(request["kind"], Run(request["run"]), request["options"], over) else 1


if __name__ == "__main__":
    sys.exit(main())

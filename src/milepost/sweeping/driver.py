"""`sweep`: asking for trials, training each up to its rung, and concluding with the winner."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from milepost.config.nodes import nested, node_of, overrides_of
from milepost.errors import ConfigError, EvaluationError, MilepostError, RunBusyError, StoreError
from milepost.notices import say, warn
from milepost.run import documents
from milepost.run.directory import Run
from milepost.run.ranking import sweep_status
from milepost.run.settings import flat
from milepost.run.sweeps import halving
from milepost.run.sweeps.record import DRIVER, Member, Sweep, Trial, read_sweep, write_sweep
from milepost.runtime.distributed.environment import find_placement
from milepost.runtime.signals import StopSignals
from milepost.settings import Count, Location, validate
from milepost.storage.files import Files
from milepost.sweeping import opening
from milepost.sweeping.asking import ask
from milepost.sweeping.plan import MOST_RUNS, Plan, plan_of
from milepost.sweeping.pools import LocalPool, Pool, open_pool
from milepost.sweeping.slots import Answer, Job
from milepost.sweeping.source import Source

_MOST_CHECKED = 6
_MOST_DEATHS = 3
_POLL_SECS = 0.1


def sweep(
    config: Location | Callable[..., Any],
    model_dir: Location,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    parallel: int | None = None,
    cluster: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Run a sweep, or go on with it, and return what `status` gives of it: its `trials`, best first, and the `best`.

    `config` is a file, or a function like a Python config's `experiment`. `settings` are those of a `sweep` section,
    such as `space` and `trials`, and replace the config's.
    """
    if not isinstance(config, str | os.PathLike) and not callable(config):
        raise ConfigError(
            f"config must be a file, or a function that returns (estimator, train_spec, eval_spec), not {config!r:.60}"
        )
    if (place := find_placement()).ranks > 1:
        raise ConfigError(f"a sweep starts its own processes, and this one is part of a job ({place.source})")
    texts, laid = overrides_of(overrides)
    if "space" in settings:
        laid.append(nested("sweep.space", node_of(None, "")))  # Mappings would be merged.
    laid.append(node_of({"sweep": settings}, "the arguments"))
    source = Source(config=config if callable(config) else Path(config).absolute(), overrides=texts, laid=laid)
    plan, space = plan_of(source.section())
    folder, parallel = Run(model_dir), validate("parallel", Count | None, parallel)
    # The pool closes first, which ends the threads' jobs.
    with ThreadPoolExecutor(MOST_RUNS) as threads, open_pool(cluster) as pool, StopSignals() as signals:
        _Driver(folder, dataclasses.replace(source, space=space), plan, pool, threads, signals).drive(parallel)
    return sweep_status(folder, read_sweep(folder.store))  # type: ignore[arg-type]


class _Work(NamedTuple):
    trial: Trial
    member: Member
    rung: int
    slot: int


@dataclasses.dataclass
class _Driver:
    folder: Run
    source: Source
    plan: Plan
    pool: Pool
    threads: ThreadPoolExecutor
    signals: StopSignals
    warned: set[str] = dataclasses.field(default_factory=set)

    def drive(self, parallel: int | None) -> None:
        folder, plan = self.folder, self.plan
        if earlier := read_sweep(folder.store):
            opening.check_plan(folder, earlier, plan)
        else:
            opening.check_folder(folder)
        if holder := folder.leases.holder(DRIVER):
            raise RunBusyError(f"{folder} is being swept by {holder}. Stop that, or choose another model_dir.")
        record, found = self._checked(earlier)
        fitting = self.pool.share_out(record["fixed"]["run.threads"], found["cards"], found["on_cpu"])
        if (lease := folder.leases.acquire(DRIVER)) is None or read_sweep(folder.store) != earlier:
            raise RunBusyError(f"another sweep wrote to {folder} while this one was starting")
        with lease:
            store = folder.store.fenced(lease.fence)
            opening.reopen(folder, record)
            self._announce(record, parallel or fitting)
            self._train(record, store, parallel or fitting)
            self._conclude(record, store)

    def _submit(
        self, function: str, member: Member, settings: Mapping[str, Any], slot: int, **arguments: Any
    ) -> Future[Answer]:
        load = functools.partial(self.source.load, self.folder.store.url(member["folder"]), settings)
        name = member["folder"].removeprefix("trials/").replace("/", "-")
        log = None if function == "check" else self.folder.store.local_path(f"logs/{name}.log")
        job = Job(function=function, load=load, arguments=arguments, log=str(log) if log else None)
        return self.threads.submit(self.pool.run, job, slot)

    def _answers(self, futures: Sequence[Future[Answer]]) -> list[Future[Answer]]:
        while not (done := wait(futures, _POLL_SECS, FIRST_COMPLETED).done) and not self.signals.pending():
            pass
        if self.signals.pending():
            say("stopped by a signal. Run the same command again to go on from each trial's last checkpoint.")
            self.signals.check()
        return list(done)

    def _call(self, function: str, member: Member, settings: Mapping[str, Any], **arguments: Any) -> Answer:
        return self._answers([self._submit(function, member, settings, 0, **arguments)])[0].result()

    def _checked(self, earlier: Sweep | None) -> tuple[Sweep, dict[str, Any]]:
        """One trial is built, and its evaluation tried. A value that only some trials have may still be a bad one."""
        plan, problems, halves = self.plan, [], self.plan.halving
        if earlier:
            trials, candidates = earlier["trials"], [earlier["facts"]["trial"]]
        else:
            trials = [opening.new_trial(plan, *entry) for entry in enumerate(ask(plan, [], "min"))]
            last = len(trials) - 1
            candidates = sorted({round(last * at / (_MOST_CHECKED - 1)) for at in range(_MOST_CHECKED)})
        goal = {"name": plan.name, "metric": plan.metric, "mode": plan.mode, "shares": halves.factor**halves.rungs}
        for number in candidates:
            member = trials[number]["members"][0]
            answer = self._call("check", member, trials[number]["settings"] | member["settings"], **goal)
            if answer.error is None:
                break
            problems.append(answer.error)
        else:
            raise ConfigError(problems[0])
        found = answer.value
        if earlier:
            opening.check_config(self.folder, earlier, found)
        if found["remote"] and isinstance(self.pool, LocalPool):
            warn("run.remote_cluster does not apply to a sweep, whose trials run here. Give it as --cluster.")
        if found["timed"]:
            warn("train.max_secs ends a trial by the clock, so this sweep would not decide the same way twice")
        new = {key: found[key] for key in ("evaluation", "metric", "mode", "fixed")} | halves.plain()
        new |= {"facts": found["facts"] | {"trial": number}, "trials": trials, "config": {}}
        record: Any = documents.strict({**(earlier or new), "plan": plan.plain(), "finished": False})
        return record, found

    def _announce(self, record: Sweep, parallel: int) -> None:
        plan, factor, rungs = self.plan, record["factor"], record["rungs"]
        steps = [f"{-(-plan.count // factor**rung)} to 1/{factor ** (rungs - rung)}" for rung in range(rungs)]
        halves = f" ({', '.join(steps)} of the length, {-(-plan.count // factor**rungs)} to the end)" * bool(rungs)
        each = f" of {runs} runs each" if (runs := len(plan.members())) > 1 else ""
        threads = record["fixed"]["run.threads"]
        say(
            f"sweeping {plan.count} trial{'s' * (plan.count > 1)}{each}{halves} in {self.folder}, for the "
            f"{'lowest' if record['mode'] == 'min' else 'highest'} {record['metric']} on {record['evaluation']}; "
            f"{parallel} at a time, with {threads} thread{'s' * (threads > 1)} each (--parallel, run.threads)"
        )

    def _train(self, record: Sweep, store: Files, parallel: int) -> None:
        running: dict[Future[Answer], _Work] = {}
        deaths: collections.Counter[str] = collections.Counter()
        while True:
            trials = record["trials"]
            trials += [
                opening.new_trial(self.plan, *entry)
                for entry in enumerate(ask(self.plan, trials, record["mode"]), len(trials))
            ]
            write_sweep(store, record)
            for trial, member, rung in halving.due(record):
                busy = {work.member["folder"] for work in running.values()}
                if member["folder"] in busy:
                    continue
                if len(running) >= parallel or (busy and any(deaths[name] for name in (*busy, member["folder"]))):
                    break  # What has died once runs alone, since the others may have taken its memory.
                slot = min({*range(parallel)} - {work.slot for work in running.values()})
                share = float(record["factor"] ** (rung - record["rungs"])) if rung < record["rungs"] else None
                goal = {"name": record["evaluation"], "metric": record["metric"]}
                future = self._submit("train", member, _settings(record, trial, member), slot, share=share, **goal)
                running[future] = _Work(trial, member, rung, slot)
            if not running:
                return
            for future in self._answers(list(running)):
                work, answer = running.pop(future), future.result()
                name = work.member["folder"]
                deaths[name] = deaths[name] + 1 if answer.blame == "machine" else 0
                if answer.blame == "store":
                    raise StoreError(f"{name}: {answer.error}")
                if 0 < deaths[name] < _MOST_DEATHS:
                    warn(f"{name}: {answer.error}. It goes on from its last checkpoint, alone.")
                else:
                    self._record(work, answer, record["metric"])

    def _record(self, work: _Work, answer: Answer, metric: str) -> None:
        member = work.member
        self._pass_on(answer)
        settings = ", ".join(f"{key} {text}" for key, text in flat(work.trial["settings"]).items())
        label = member["folder"] + f" ({settings})" * bool(settings)
        if answer.error is not None:
            with contextlib.suppress(MilepostError, OSError):
                member["step"] = (Run(self.folder.store.url(member["folder"])).failure() or member)["step"]
            member["error"] = answer.error
            warn(f"{label} has failed: {answer.error}")
            return
        member["scores"].append(score := answer.value["score"])
        member["step"], member["ended"] = answer.value["step"], answer.value["ended"]
        say(f"{label}: {metric} {score['value']:.4g} by step {member['step']}")

    def _pass_on(self, answer: Answer) -> None:
        """Most trials warn of the same things."""
        for warning in answer.warnings:
            if (kind := "".join(filter(str.isalpha, warning))) not in self.warned:
                self.warned.add(kind)
                warn(warning)

    def _conclude(self, record: Sweep, store: Files) -> None:
        if (winner := halving.winner(record)) is None:
            raise MilepostError(f"every trial has failed. The first: {halving.error_of(record['trials'][0])}")
        member, settings = winner["members"][0], record["fixed"] | winner["settings"]
        if text := self._call("resolved", member, settings).value or self.source.as_config(settings):
            self._write_config(record, store, text.encode())
        for member in winner["members"]:
            answer = self._call("test", member, _settings(record, winner, member))
            self._pass_on(answer)
            if answer.error is not None:
                raise EvaluationError(f"the test set has no result: {answer.error}. Run it again to retry.")
            if not answer.value:
                break
        record["finished"] = True
        write_sweep(store, record)

    def _write_config(self, record: Sweep, store: Files, text: bytes) -> None:
        """One that the user has edited stays, and the winner's then gets another name."""
        name, number = record["config"].get("name", opening.CONFIG), 1
        ours = (record["config"].get("digest"), documents.digest(text.hex()))
        while store.exists(name) and documents.digest(store.read(name).hex()) not in ours:
            name = f"best-{(number := number + 1)}.yaml"
        store.replace(name, text)
        record["config"] = {"name": name, "digest": str(ours[1])}
        write_sweep(store, record)


def _settings(record: Sweep, trial: Trial, member: Member) -> dict[str, Any]:
    return record["fixed"] | trial["settings"] | member["settings"]

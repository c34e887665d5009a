"""Before any trial: checking the folder and the config, and comparing them with the sweep that has begun there."""

from collections.abc import Mapping
from typing import Any

from milepost.errors import ConfigError, some
from milepost.notices import warn
from milepost.run import documents
from milepost.run.directory import Run
from milepost.run.layout import SWEEP
from milepost.run.sweeps import halving
from milepost.run.sweeps.record import Member, Sweep, Trial
from milepost.sweeping.asking import holds
from milepost.sweeping.plan import Plan

CONFIG = "best.yaml"
_AFRESH = "Put it back, or choose a new model_dir."


def check_folder(folder: Run) -> None:
    """For a new sweep."""
    folder.check_place()
    if folder.header():
        raise ConfigError(f"{folder} holds a run. A sweep needs a model_dir of its own.")
    if taken := {SWEEP, CONFIG, "trials", "logs"}.intersection(folder.store.list()):
        raise ConfigError(
            f"{folder} is not a sweep, but already holds {some(sorted(taken))}. Choose another model_dir."
        )


def new_trial(plan: Plan, number: int, settings: dict[str, Any]) -> Trial:
    members = [
        Member(
            folder=f"trials/{number:03}/{name}".rstrip("/"), settings=own, scores=[], step=0, ended=False, error=None
        )
        for name, own in plan.members().items()
    ]
    return Trial(number=number, settings=settings, members=members)


def check_plan(folder: Run, sweep: Sweep, plan: Plan) -> None:
    """Only `trials` and the space may change, and only so that every trial so far still belongs."""
    then, now, trials = sweep["plan"], documents.strict(plan.plain()), sweep["trials"]
    for key in then.keys() & now.keys() - {"space", "trials", "name", "metric", "mode"}:
        if then[key] != now[key]:
            raise ConfigError(f"sweep.{key} was {then[key]} when {folder} began, and is now {now[key]}. {_AFRESH}")
    if plan.space.keys() != then["space"].keys():
        raise ConfigError(f"sweep.space had the settings {some(then['space'], 20)} when {folder} began. {_AFRESH}")
    for trial in trials:
        for key, value in trial["settings"].items():
            if not holds(plan.space[key], value) or not _on_the_same_steps(then["space"][key], now["space"][key]):
                raise ConfigError(
                    f"sweep.space.{key} has changed, and no longer fits trial {trial['number']}, which has {value}. "
                    f"A space can only grow. {_AFRESH}"
                )
    if plan.count < len(trials):
        raise ConfigError(
            f"sweep.trials is {plan.count}, and {folder} has {len(trials)} already. It can only be raised."
        )
    if plan.count == len(trials) and then["space"] != now["space"] and plan.count != plan.grid_size:
        raise ConfigError(
            f"sweep.space has changed, and all {len(trials)} trials have their settings. Raise sweep.trials."
        )


def _on_the_same_steps(then: Any, now: Any) -> bool:
    if isinstance(then, list) or isinstance(now, list):
        return isinstance(now, list)
    shift = (then["min"] - now["min"]) / now["step"] if now["step"] else 0
    return (then["step"], then["whole"]) == (now["step"], now["whole"]) and abs(shift - round(shift)) < 1e-9


def check_config(folder: Run, sweep: Sweep, found: Mapping[str, Any]) -> None:
    """`found` is what checking the same trial gives now. Earlier trials could not be ranked with another config's."""
    then, now = sweep["facts"], found["facts"]

    def moved(group: str) -> list[str]:
        return [key for key, value in then[group].items() if now[group].get(key, value) != value]

    changes = [
        f"sweep.{key} from {sweep[key]} to {found[key]}"
        for key in ("evaluation", "metric", "mode")
        if sweep[key] != found[key]
    ]
    changes += [
        f"{'task.' * (group == 'task')}{key} from {then[group][key]!s:.80} to {now[group][key]!s:.80}"
        for group in ("settings", "task")
        for key in moved(group)
    ]
    changes += [f"the {what} data" for what, group in (("training", "data"), ("evaluation", "eval")) if moved(group)]
    if changes:
        raise ConfigError(f"the config has changed since {folder} began: {some(changes)}. {_AFRESH}")
    if code := moved("code"):
        warn(f"the code of {some(code)} has changed since the sweep began, and earlier trials keep their scores")


def reopen(folder: Run, sweep: Sweep) -> None:
    """A run that is over starts again once its folder is gone. And if all have failed, all are tried again."""
    hopeless = all(map(halving.error_of, sweep["trials"]))
    for member in (member for trial in sweep["trials"] for member in trial["members"]):
        if (member["error"] or member["ended"]) and not Run(folder.store.url(member["folder"])).header():
            member.update({"scores": [], "step": 0, "ended": False, "error": None})
        if hopeless:
            member["error"] = None

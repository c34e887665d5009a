"""Starting a new run from pretrained weights. Every tensor is either loaded or accounted for."""

import collections
import contextlib
import fnmatch
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from milepost.errors import ConfigError, printable, some
from milepost.notices import say, warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.exports import task_facts
from milepost.spec.task import Task, description_of
from milepost.state import weights
from milepost.state.pretrained import WeightsLike, as_checkpoint, read_weights


class UncoveredError(ConfigError):
    """The weights leave some of the model's tensors out. `problem` says how, without the way out."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(problem, advice)
        self.problem, self._advice = problem, advice

    def __str__(self) -> str:
        return printable(f"pretrain_weights {self.problem}{self._advice}")


def warm_start(task: Task, model: nn.Module, source: WeightsLike, ignore: Sequence[str] = ()) -> None:
    """Load by name. A tensor that is missing or of another shape is an error, unless `ignore` has a pattern for it."""
    own = weights.entries_of(model)
    offered = weights.unflatten(read_weights(source, hub=True))
    strip, add = _prefixes(offered, own)
    state = {add + name.removeprefix(strip): value for name, value in offered.items() if name.startswith(strip)}
    for pattern in ignore:
        if not any(matches(name, pattern) for name in own):
            raise ConfigError(f"pretrain_ignore has {pattern!r}, which matches none of {some(own, 8)}")
    ignored = [name for name in own if any(matches(name, pattern) for pattern in ignore)]
    wanted = [name for name in own if name not in ignored]
    reshaped = [name for name in wanted if name in state and not _fits(own[name], state[name])]
    loaded = {name: state[name] for name in wanted if name in state and name not in reshaped}
    # Published files store a tied tensor once, and often leave out BatchNorm's counter.
    filled = {id(own[name]) for name in loaded}
    missing = [name for name in wanted if name not in state and id(own[name]) not in filled]
    optional = ["*num_batches_tracked", *task.optional_tensors(model)]
    missing = [name for name in missing if not any(matches(name, pattern) for pattern in optional)]
    groups = {
        "missing": missing,
        "of another shape": [f"{name} {list(state[name].shape)} for {list(own[name].shape)}" for name in reshaped],
        "ignored": ignored,
        "unused": [name for name in offered if not name.startswith(strip) or add + name.removeprefix(strip) not in own],
    }
    report = f"loaded {len(loaded)} of {len(own)} tensors"
    report += f", without their prefix `{strip}`" if strip else f", into `{add}*`" if add else ""
    report += "".join(f"; {len(names)} {what} ({some(names, 3)})" for what, names in groups.items() if names)
    label = (
        "memory" if isinstance(source, nn.Module | dict) else source.path if isinstance(source, Checkpoint) else source
    )
    if not loaded:
        raise UncoveredError(f"{label} are of another architecture: {report}")
    if missing or reshaped:
        patterns = sorted({f"{name.rpartition('.')[0]}.*" if "." in name else name for name in missing + reshaped})
        raise UncoveredError(
            f"{label} do not cover the model: {report}",
            f". If these are meant to start afresh, set pretrain_ignore to [{some(map(repr, patterns), 8)}].",
        )
    weights.assign(model, loaded)
    say(f"warm start from {label}: {report}")
    labels = description_of(task).get("labels")
    if labels and not ignore and (theirs := _labels_of(source)) not in (None, labels):
        warn(
            f"{label} was trained for the classes {some(theirs)}, and its head now starts those of {some(labels)}. "
            "To start the head afresh, name it in pretrain_ignore."
        )


def _labels_of(source: WeightsLike) -> Any:
    with contextlib.suppress(ConfigError):  # A name on the hub is no checkpoint.
        if checkpoint := as_checkpoint(source):
            return task_facts(checkpoint)["description"].get("labels")
    return None


def matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


def _fits(own: object, offered: object) -> bool:
    if isinstance(own, torch.Tensor) and isinstance(offered, torch.Tensor) and not nn.parameter.is_lazy(own):
        return own.shape == offered.shape
    return True


def _prefixes(offered: Collection[str], own: Collection[str]) -> tuple[str, str]:
    """What to take off the offered names, or put before them, so that the most of them match.

    That covers DDP's `module.`, Lightning's `model.`, and a backbone that is one part of the model.
    """
    votes: collections.Counter[tuple[str, str]] = collections.Counter({("", ""): len(set(offered) & set(own))})
    for names, others, flip in ((offered, own, 1), (own, offered, -1)):
        for name in names:
            for at in (index + 1 for index, char in enumerate(name) if char == "."):
                if name[at:] in others:
                    votes[(name[:at], "")[::flip]] += 1  # type: ignore[index]
    return votes.most_common(1)[0][0]

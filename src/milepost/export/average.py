"""The mean of several checkpoints' weights, as a model of its own."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from milepost.errors import ConfigError, some
from milepost.run import best, checkpoints
from milepost.run.checkpoints import MODEL, Checkpoint
from milepost.run.directory import Run
from milepost.state import frozen, proof, weights
from milepost.state.tensor_files import Tensors, json_file, serialize
from milepost.storage.files import Files


def members_of(run: Run, which: str | int) -> list[Checkpoint]:
    """`best:K` or `last:K`, or a number for the best. In step order."""
    if not (match := re.fullmatch(r"(?:(best|last)[:=]?)?(\d{1,9})", str(which))) or int(match[2]) < 2:
        raise ConfigError(f"average must be best:K or last:K, with K at least 2, not {which!r:.80}")
    ledger, count = run.ledger(), int(match[2])
    if match[1] == "last":
        ranked, advice = [item for item in ledger.checkpoints.values() if not item.damage][::-1], "keep_checkpoint_max"
    else:
        name, advice = next(iter(best.by_precedence(ledger)), ""), "keep_best"
        ranked = list(best.ranked_on_disk(run, ledger, name))
    if len(ranked) < count:
        raise ConfigError(
            f"{run} has {len(ranked)} {'' if match[1] == 'last' else 'scored '}checkpoints on disk "
            f"({some(item.step for item in ranked)}), too few to average {count}. In training, {advice} keeps more."
        )
    return sorted(ranked[:count], key=lambda checkpoint: checkpoint.step)


def load_average(model: nn.Module, members: Sequence[Checkpoint]) -> set[str]:
    """Returns the names of the tensors that differ between members. What is no float is the last one's."""
    shared: dict[str, Tensors] = {}
    tables = [frozen.read_model(member, member.resolve(), shared) for member in members]
    mean, varying = dict(tables[-1]), set()
    for name, last in tables[-1].items():
        if last.is_floating_point() and not all(torch.equal(table[name], last) for table in tables[:-1]):
            total = torch.zeros(last.shape, dtype=torch.float64)
            for table in tables:
                total += table[name]
            mean[name] = (total / len(tables)).to(last.dtype)
            varying.add(name)
    weights.load_strictly(model, mean, "the average")
    return varying


def stale_norms(model: nn.Module, varying: set[str]) -> list[Any]:
    """The BatchNorm layers that training moved. A frozen one keeps its statistics."""
    norms = ((name, item) for name, item in model.named_modules() if isinstance(item, nn.modules.batchnorm._BatchNorm))
    return [item for name, item in norms if weights.plain_name(f"{name}.running_mean".lstrip(".")) in varying]


def refresh(norms: Sequence[Any], forward: Callable[[Any], object], batches: Iterable[Any]) -> None:
    """A mean of statistics is not the statistics of the mean model, so they are taken anew, as plain averages."""
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum, norm.training = None, True
    for batch in batches:
        forward(batch)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum, norm.training = momentum, False


def commit_model(store: Files, model: nn.Module, like: Checkpoint) -> Checkpoint:
    """The model's weights with the task of `like`, in a form that can be proved, scored and exported."""
    tensors = {name: tensor.detach().cpu() for name, tensor in weights.weights_of(model).items()}
    index = {name: {**weights.describe(tensor), "norm": None} for name, tensor in tensors.items()}
    task = {name: like.chunks(name) for name in like.files if name.startswith(f"{proof.TASK}.")}
    contents = {MODEL: serialize(tensors), weights.INDEX: json_file({"raw": index}), **task}
    fingerprints = {"raw": weights.fingerprint_of(index)}
    return checkpoints.commit(store, "average", contents, step=like.step, fingerprints=fingerprints)

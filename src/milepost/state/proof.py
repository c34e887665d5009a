"""Loading a checkpoint into a model, with the proof that the model is then the one that was trained."""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from milepost.errors import ConfigError, MismatchError, some
from milepost.notices import warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.exports import task_facts
from milepost.runtime import devices, randomness
from milepost.runtime.distributed import sharding
from milepost.runtime.distributed.group import ALONE, Group
from milepost.runtime.resources import out_of_memory
from milepost.spec.task import Task
from milepost.state import frozen, preserve, probe, task_device, weights
from milepost.state.tensor_files import Tensors, read_state

TASK = "task"
_MOST_RUNS = 6


@dataclass(kw_only=True)
class Proof:
    weights: str
    fingerprint: str
    tensors: Tensors = field(repr=False)
    task_state: Any = field(repr=False)
    checks: list[str]
    notes: list[str] = field(default_factory=list)
    mismatch: str | None = None
    difference: probe.Difference | None = None
    """Where the probe is the whole reason for the mismatch."""
    answer: Mapping[str, Any] | None = field(default=None, repr=False)
    """The probe, with this model's reading as `raw`."""
    quiet: bool = False

    @property
    def task_differs(self) -> bool:
        """Every module agrees, and what the task makes of their outputs does not."""
        return self.difference is not None and self.difference.module is None

    def skip(self, reason: str) -> None:
        self.notes.append(reason)
        if not self.quiet:
            warn(reason)

    def judge(self, on_mismatch: str = "fail") -> None:
        if self.mismatch and on_mismatch == "fail":
            raise MismatchError(self.mismatch)
        if self.mismatch:
            warn(self.mismatch)


def build_model(task: Task) -> nn.Module:
    model = task.build_model()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"build_model must return a torch.nn.Module, not {type(model).__name__}")
    return model


class CheckpointLoader:
    """The networks that checkpoints are loaded into. They are built once and reused."""

    def __init__(
        self, task: Task, device: torch.device, seed: int, live: nn.Module | None = None, over: Group = ALONE
    ) -> None:
        """`live` is the model in training, with which these must share nothing. They are sharded `over` these ranks."""
        self.task, self.device = task, device
        # The run's seed, as in training, so that constants drawn in a constructor come out the same.
        with randomness.borrowed(seed, device), preserve.task_state(task):
            before = dict(vars(task))
            self.trained = _apart(build_model(task), live).eval()
            other = task.build_eval_model()
            self._attributes = {
                key: item for key, item in vars(task).items() if key not in before or before[key] is not item
            }
        vars(task).update({key: item for key, item in self._attributes.items() if before.get(key) is None})
        self.model = self.trained if other is None else _apart(other, live).eval()
        """The network that evaluates and predicts."""
        for model in {self.trained, self.model}:
            task_device.move_constants(model, device)
        self._over, self._placed, self._live = over, False, [] if live is None else [live]
        self._shared: dict[str, Tensors] = {}
        self._has_base = False

    @contextlib.contextmanager
    def bound(self) -> Iterator[None]:
        """What `build_model` put on the task, such as `self.head`, is this network's for the block.

        All else that the task holds is on this device.
        """
        attributes = vars(self.task)
        before = {key: attributes.get(key) for key in self._attributes}
        attributes.update(self._attributes)
        try:
            with task_device.place(self.task, self.device, self.trained, self.model, *self._live):
                yield
        finally:
            attributes.update(before)

    def place(self) -> nn.Module:
        """The network that evaluates, on the device."""
        if self._over.size == 1:
            return devices.moved(self.model, self.device)
        for model in () if self._placed else dict.fromkeys([self.trained, self.model]):
            sharding.shard(model, self.task.shard_units(model), self._over, self.device)
        self._placed = True
        return self.model

    def check_names(self) -> None:
        """Before any training: the evaluation network must find each of its tensors in the trained one."""
        if self.model is not self.trained and not any(map(nn.parameter.is_lazy, self.trained.parameters())):
            try:
                weights.load_strictly(self.model, weights.weights_of(self.trained), "build_model()", by_name=True)
            except MismatchError as error:
                raise ConfigError(f"build_eval_model cannot take the trained tensors by name: {error}") from None

    def load(self, checkpoint: Checkpoint, kind: str = "auto", *, with_probe: bool = True) -> Proof:
        """Raises if the checkpoint is damaged or does not fit. A model that loads but differs is `Proof.mismatch`."""
        source, with_probe = f"checkpoint {checkpoint.step}", with_probe and f"{probe.PART}.json" in checkpoint.files
        whole, proves = self._over.size == 1, with_probe or self.model is self.trained
        with self._over.agreeing():
            kind = checkpoint.resolve(kind)
            tensors, saved = frozen.read_model(checkpoint, kind, self._shared), read_state(checkpoint, TASK)
            readings = read_state(checkpoint, probe.PART) if with_probe else {}
            self.task.check_checkpoint(saved["description"], source)
            model = devices.moved(self.trained, self.device) if whole and proves else self.trained
            topped_up = proves and whole and self._top_up(tensors, checkpoint.fingerprints[kind])
            if proves and not topped_up:
                weights.load_strictly(model, tensors, source)
        proof = Proof(
            weights=kind,
            fingerprint=checkpoint.fingerprints[kind],
            tensors=tensors,
            task_state=task_device.moved_state(saved["state"], self.device, saved.get(task_device.ON_HOST, ())),
            checks=["checksums", "fingerprint"],
        )
        problem = None
        if proves:
            if not topped_up and weights.fingerprint(self.trained) != proof.fingerprint:
                problem = _tensor_difference(self.trained, checkpoint, proof) or "its fingerprint differs"
            elif with_probe and readings["calls"] != "model" and not probe.suits(self.task, readings):
                proof.skip(f"{source} is proved by its checksums and fingerprint alone: its probe needs the task")
            elif with_probe:
                problem = self._replay(readings, proof)
        if self.model is not self.trained:
            if whole:
                self.trained.cpu()
            weights.load_strictly(self.place(), tensors, source, by_name=True)
            if own := _tensor_difference(self.model, checkpoint, proof):
                problem, proof.difference = problem or own, None
        if problem:
            proof.mismatch = f"{source} loads, but is not the model that was trained: {problem}"
        return proof

    def _top_up(self, tensors: Tensors, fingerprint: str) -> bool:
        """Load only what is not in the shared file, if an earlier load has left that in the model."""
        had_base, self._has_base = self._has_base, bool(self._shared)
        if not (had_base and self._shared):
            return False
        shared = {id(item) for base in self._shared.values() for item in base.values()}
        with contextlib.suppress(RuntimeError):  # A whole load names what does not fit.
            own = {name: item for name, item in tensors.items() if id(item) not in shared}
            weights.assign(self.trained, weights.unflatten(own))
        return weights.fingerprint(self.trained) == fingerprint

    def _replay(self, saved: Mapping[str, Any], proof: Proof) -> str | None:
        try:
            with self.bound(), preserve.task_state(self.task, proof.task_state):
                return replay(self.task, self.trained, self.device, saved, proof)
        except Exception as error:
            if not out_of_memory(error) or self._over.size > 1:
                raise
        # Its batch cannot be split without changing the last bits, and the evaluation's can.
        proof.skip("there was no memory for the probe. Raise memory_limit, or lower probe_examples")
        return None

    def park(self) -> None:
        """Leave the device to training until the next checkpoint. A shard is small, and stays."""
        if self._over.size == 1:
            self.model.cpu()


def replay(task: Task, model: nn.Module, device: torch.device, saved: Mapping[str, Any], proof: Proof) -> str | None:
    """Run a checkpoint's probe on a model that holds its tensors. Returns what differs."""
    recorded, group = saved[proof.weights], sharding.group_of(model)
    runs = [probe.run(task, model, saved, device, proof.tensors)]
    proof.answer = {**saved, "raw": runs[0]}
    allowed, cause = probe.tolerance(recorded, runs[0], model), "this is not the stack that trained"
    if recorded["random"]:
        other_generator = any(recorded["stack"][key] != runs[0]["stack"][key] for key in ("device", "torch"))
        if other_generator:
            proof.skip("the model is random in test mode, and this stack draws other numbers: no probe")
            return None
        proof.notes.append("the model is random in test mode: the probe ran under a fixed seed")
    # What differs even between runs here cannot accuse the checkpoint. Two of them may agree by chance.
    if group.all_max(probe.compare(recorded, runs[0], allowed) is not None)[0]:
        steady = True
        while steady and len(runs) < _MOST_RUNS:
            runs.append(probe.run(task, model, saved, device, proof.tensors))
            steady = not group.all_max(not probe.identical(runs[0], runs[-1]))[0]
        if not steady and allowed < probe.OTHER_STACK:
            allowed, cause = probe.loosest(model), "the model's kernels do not repeat to the last bit"
    if allowed and probe.UNROUNDED in runs[0]:
        if probe.UNROUNDED in recorded:
            recorded, runs = recorded[probe.UNROUNDED], [run[probe.UNROUNDED] for run in runs]
            cause += ", and it ran without fake quantisation"
        elif probe.compare(recorded, runs[0], allowed):
            proof.skip("the checkpoint's probe has fake quantisation, which only the stack that trained repeats")
            return None
    if unsteady := probe.differing(runs[0], runs[-1], allowed):
        proof.skip(f"the model is random in test mode, beyond the reach of a seed, so {some(unsteady)} is not proved")
        if unsteady.keys() >= runs[0]["values"].keys():
            return None
    proof.checks.append("probe")
    if allowed:
        proof.notes.append(f"the probe had a tolerance of {allowed:g}, since {cause}")
    proof.difference = difference = probe.compare(recorded, runs[0], allowed, unsteady)
    return _explained(difference) if difference else None


def _explained(difference: probe.Difference) -> str:
    size = "it has another shape" if difference.size == float("inf") else f"largest difference {difference.size:.3g}"
    if difference.module is None:
        place = f"every module agrees, but the task's `{difference.where}` differs"
    else:
        module = f"`{difference.module}`" if difference.module else "the model's own forward"
        place = f"outputs first differ at {module}"
    return f"{place} ({size}). Its tensors match, so look for state outside state_dict, or changed code."


def _tensor_difference(model: nn.Module, checkpoint: Checkpoint, proof: Proof) -> str | None:
    """How the model's tensors differ from the live model's, of which the checkpoint keeps a digest and a norm each."""
    index = json.loads(checkpoint.read(weights.INDEX))
    trained, found = index[proof.weights], []
    own = {name: (tensor, weights.describe(tensor)) for name, tensor in weights.weights_of(model).items()}
    for name, (tensor, now) in own.items():
        then, stored = trained.get(name), proof.tensors.get(name)
        if then is None or stored is None:
            found.append(f"`{name}` was not saved")
        elif any(now[key] != then[key] for key in now):
            found.append(f"`{name}` {_how(sharding.whole(tensor), now, stored, then)}")
    if not found:
        return None
    held = weights.fingerprint_of({name: now for name, (_, now) in own.items()})
    swapped = [kind for kind, fingerprint in checkpoint.fingerprints.items() if fingerprint == held]
    return (f"these are its {swapped[0]} weights, not its {proof.weights} ones: " if swapped else "") + some(found, 3)


def _how(tensor: torch.Tensor, now: Mapping[str, Any], stored: torch.Tensor, then: Mapping[str, Any]) -> str:
    if now["shape"] != then["shape"]:
        return f"has the shape {now['shape']}, and was trained with {then['shape']}"
    in_file = weights.describe(stored)
    if in_file["xxh3_128"] != then["xxh3_128"]:
        cast = f"as {in_file['dtype']}, not {then['dtype']}, " if in_file["dtype"] != then["dtype"] else ""
        return f"is stored {cast}with the norm {weights.norm(stored):.8g}, and was trained to {then['norm'] or 0:.8g}"
    gap = (tensor.detach().cpu().double() - stored.double()).abs().max().item() if tensor.numel() else 0.0
    cast = f"was cast from {then['dtype']} to {now['dtype']}" if now["dtype"] != then["dtype"] else "changed on loading"
    return f"{cast} (largest difference {gap:.3g})"


def seed_of(checkpoint: Checkpoint) -> int:
    return int(task_facts(checkpoint)["seed"])


def _apart(model: nn.Module, live: nn.Module | None) -> nn.Module:
    """A task may hand out one object every time. Loading into it would then overwrite the model in training."""
    if live is None:
        return model
    taken = {id(item) for item in (*live.modules(), *live.parameters())}
    return copy.deepcopy(model) if any(id(item) in taken for item in (*model.modules(), *model.parameters())) else model


def without_advice(problem: str) -> str:
    return problem.partition(" Its tensors match")[0]

"""Checking a whole run: every checkpoint and export, and optionally the training between them."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from milepost import notices
from milepost.api.estimator import Estimator, estimator_for
from milepost.errors import ConfigError, MilepostError, explain, some
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.locate import choose
from milepost.runtime import codec, devices, randomness, resources, switches
from milepost.session.facts import changes
from milepost.session.state import TRAINING
from milepost.session.training import deliver, undelivered
from milepost.settings import Location
from milepost.spec.experiment import Experiment, listed
from milepost.spec.specs import EvalSpec, TrainSpec
from milepost.state import weights
from milepost.state.diff import diff
from milepost.state.frozen import read_model
from milepost.state.proof import CheckpointLoader
from milepost.state.tensor_files import read_state
from milepost.train import building
from milepost.train.step import Stepper
from milepost.train.strategy import Strategy


@dataclass(kw_only=True)
class Verdict:
    step: int
    path: str
    export: str | None = None
    """The exporter's name, for an export."""
    checks: list[str] = field(default_factory=list)
    """The checks that ran. `replay` means that training was repeated from the checkpoint before."""
    problem: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verification:
    verdicts: list[Verdict]
    warnings: list[str]
    """Classic faults that pass every check."""

    @property
    def ok(self) -> bool:
        return not any(verdict.problem for verdict in self.verdicts)


def verify(
    estimator: Estimator | Location,
    train_spec: TrainSpec | None = None,
    eval_spec: EvalSpec | Sequence[EvalSpec] | None = None,
    *,
    replay: bool = False,
    model: nn.Module | None = None,
) -> Verification:
    """Prove every checkpoint and export, and write nothing. `replay` needs the specs that the run was trained with.

    In place of an estimator it takes the path of a run, and a `model` like the trained one.
    """
    estimator = estimator_for(estimator, model)
    if replay and train_spec is None:
        raise ConfigError("replay needs the train_spec")
    run, config = Run(estimator.model_dir), estimator.config
    run.require()
    choose(run, "latest")
    device = devices.choose_device(config.device)
    with resources.allotted(device, config.threads, None), randomness.borrowed(device=device):
        loader = CheckpointLoader(estimator.task, device, config.seed)
        lazy = any(map(nn.parameter.is_lazy, loader.trained.parameters()))
        initial = (
            {} if lazy else {name: weights.describe(item) for name, item in weights.weights_of(loader.trained).items()}
        )
        found = [(checkpoint, _prove(loader, checkpoint)) for checkpoint in run.checkpoints.all().values()]
        # A live run may have deleted a checkpoint meanwhile.
        found = [(checkpoint, verdict) for checkpoint, verdict in found if run.checkpoints.get(checkpoint.step)]
        sound = [checkpoint for checkpoint, verdict in found if "fingerprint" in verdict.checks]
        if replay and train_spec:
            for (start, _), (end, verdict) in itertools.pairwise(found):
                if start in sound and not verdict.problem:
                    _replay(estimator, train_spec, listed(eval_spec), start, end, verdict)
        verdicts = [verdict for _, verdict in found]
        if (ending := run.ending()) and ending.step and not run.checkpoints.get(ending.step):
            path = run.store.url(run.checkpoints.folder_of(ending.step))
            verdicts.append(Verdict(step=ending.step, path=path, problem=f"the last checkpoint, {path}, is missing"))
        for name in sorted(run.store.list("export")):
            verdicts += [_prove(loader, export, name) for export in run.exports(name).all().values()]
        return Verification(verdicts, _classic_faults(loader.trained, initial, sound) if sound else [])


def _prove(loader: CheckpointLoader, checkpoint: Checkpoint, export: str | None = None) -> Verdict:
    verdict = Verdict(step=checkpoint.step, path=checkpoint.path, export=export, checks=["checksums"])
    try:
        checkpoint.verify(*checkpoint.files)  # The loader checks a shared file, once.
        for kind in checkpoint.fingerprints:
            proof = loader.load(checkpoint, kind)
            verdict.checks, verdict.notes = proof.checks, proof.notes
            proof.judge()
    except MilepostError as error:
        verdict.problem = str(error)
    except Exception as error:  # noqa: BLE001  # Changed code may fail on the probe, and that is the finding.
        verdict.problem = f"checkpoint {checkpoint.step} cannot be run: {explain(error)}"
    return verdict


def _replay(
    estimator: Estimator,
    spec: TrainSpec,
    eval_specs: Sequence[EvalSpec],
    start: Checkpoint,
    end: Checkpoint,
    verdict: Verdict,
) -> None:
    target = read_state(end, TRAINING)
    device = devices.choose_device(estimator.config.device)
    deterministic = target["facts"]["settings"].get("deterministic", torch.are_deterministic_algorithms_enabled())
    with resources.allotted(device, target["facts"]["stack"]["threads"], None), switches.deterministic(deterministic):
        config = dataclasses.replace(estimator.config, save_frozen_once=bool(end.frozen))  # The average depends on it.
        experiment = Experiment(estimator.task, config, spec, eval_specs)
        with building.opened_parts(experiment, Strategy()) as parts:
            if parts.facts["stack"] != target["facts"]["stack"]:
                verdict.notes.append("not replayed: it was trained on another device, version or number of ranks")
                return
            with notices.muted(True):
                state = building.restored(parts, start)
            stepper, ledger = Stepper(state), experiment.run().ledger()
            while state.step < end.step and not state.source.exhausted:
                deliver(state, undelivered(state, eval_specs, ledger))
                stepper.advance()
    with state.as_saved():
        replayed = {kind: {name: item.clone() for name, item in own.items()} for kind, own in state.weights().items()}
    verdict.checks.append("replay")
    for kind, tensors in replayed.items():
        if kind in end.fingerprints and weights.fingerprint(tensors) != end.fingerprints[kind]:
            worst = str(diff(tensors, end, weights=kind)).partition("\n")[0]
            causes = changes(target["facts"], state.facts)
            if not codec.same(target["schedule"]["built"], state.optimizers.built):
                causes.append("the optimizer's or the schedule's settings changed")
            if not (causes or deterministic or device.type == "cpu"):
                verdict.checks.remove("replay")
                verdict.notes.append(
                    f"the replay differs ({worst}), which proves nothing: on {device.type}, training repeats bit for "
                    "bit only with run.deterministic"
                )
                return
            cause = (
                f"Since then, {'; '.join(causes)}" if causes else "Look for unsaved state, or randomness without a seed"
            )
            verdict.problem = (
                f"training from step {start.step} does not give checkpoint {end.step} again ({worst}). {cause}."
            )
            return


def _classic_faults(model: nn.Module, initial: dict[str, dict[str, object]], sound: Sequence[Checkpoint]) -> list[str]:
    first, last = (json.loads(checkpoint.read(weights.INDEX))["raw"] for checkpoint in (sound[0], sound[-1]))
    tensors, warnings = read_model(sound[-1], "raw"), []
    still = [
        name.removesuffix(".running_mean")
        for name, mean in tensors.items()
        if name.endswith("running_mean")
        and not mean.any()
        and torch.equal(tensors.get(name.replace("running_mean", "running_var"), mean), torch.ones_like(mean))
    ]
    if still:
        warnings.append(f"the BatchNorm statistics of {some(still)} never moved. Was the model trained in test mode?")
    # Where nothing at all differs, the two are one model (frozen steps, or a shared object), and show nothing.
    earlier = [then for then in (initial, first) if weights.fingerprint_of(then) != weights.fingerprint_of(last)]
    stuck = [
        name
        for name in (weights.plain_name(name) for name, item in model.named_parameters() if item.requires_grad)
        if name in last and any(name in then and then[name]["xxh3_128"] == last[name]["xxh3_128"] for then in earlier)
    ]
    if stuck:
        warnings.append(f"{some(stuck)} can be trained, but never changed. Is it in the optimizer, and in the loss?")
    if infinite := [name for name, item in last.items() if item["norm"] is None]:
        warnings.append(f"{some(infinite)} holds NaN or infinite values")
    return warnings

"""`slimmed`: any task, with its model made smaller.

The result is an instance of a subclass of the task's own class. Its attributes, its state and the methods that it
overrides thus look the same to the engine, and a slimmed run needs no other code than an ordinary one.
"""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import nn

from milepost.api.exporting import export_with_table
from milepost.errors import ConfigError, ExportError, MismatchError, some
from milepost.export.formats import check_installed
from milepost.export.models import ModelExporter
from milepost.notices import say, warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.exports import task_facts
from milepost.run.locate import choose
from milepost.run.wiping import refuse_to_wipe
from milepost.runtime.distributed.placement import Placement
from milepost.slim import pruning, resizing, sparsity
from milepost.slim.distillation import Lesson
from milepost.slim.find_run import find
from milepost.slim.settings import Slim, matching
from milepost.spec.experiment import Experiment
from milepost.spec.serving import Serving
from milepost.spec.task import WRAPPER, Step, Task, description_of, overrides
from milepost.state import proof, weights
from milepost.state.pretrained import read_weights
from milepost.state.warm_start import UncoveredError, warm_start
from milepost.storage.opening import open_files
from milepost.tasks import saved_task

T = TypeVar("T", bound=Task)


def slimmed(task: T, **settings: Any) -> T:
    """A copy of `task` that prunes, sparsifies, quantises or distils. `settings` are those of a config's `slim`."""
    if not isinstance(task, Task):
        raise ConfigError(f"slimmed takes an instance of a Task subclass, not {task!r:.80}")
    if isinstance(task, _Slimmed):
        raise ConfigError("the task is slimmed already. Give all the settings in one call.")
    spec, base = Slim.from_mapping(settings), type(task)
    if spec.distill and overrides(task, "train_step"):
        raise ConfigError(f"slim.distill adds to the task's loss, and {base.__name__} has a train_step of its own")
    mixin = _Stepping if spec.distill or spec.sparsify else _Slimmed
    added = {*dir(mixin), *_Slimmed.__annotations__} - {*dir(Task)}
    if taken := sorted(name for name in added & {*dir(task)} if not name.startswith("__")):
        raise ConfigError(f"{base.__name__} has {some(taken)}, which slimming would replace. Use another name.")
    # Under the task's own name, by which a run records it.
    wrapped: Any = object.__new__(type(base.__name__, (mixin, base), {"__module__": base.__module__}))
    vars(wrapped).update(vars(task), slim=spec, _unslimmed=_Hidden(task), _teacher=None)
    return wrapped  # type: ignore[no-any-return]


def as_trained(task: T, checkpoint: Checkpoint) -> T:
    """`task`, slimmed as the checkpoint's was, so that it builds the model that the checkpoint fits."""
    recorded = task_facts(checkpoint)["description"].get("slim")
    return slimmed(task, **recorded) if recorded and not isinstance(task, _Slimmed) else task


def calibration_of(checkpoint: Checkpoint) -> int | None:
    """The batches to calibrate on, if the run asked for quantisation after training."""
    spec = Slim.recorded(task_facts(checkpoint)["description"])
    return spec.ptq.batches if spec and spec.ptq else None


def teacher_config_of(task: Task) -> Path | None:
    distill = task.slim.distill if isinstance(task, _Slimmed) else None
    return Path(distill.teacher_config) if distill and distill.teacher_config else None


def with_teacher_task(task: Any, teacher: Task) -> Task:
    distill = dataclasses.replace(task.slim.distill, teacher_task=teacher)
    return slimmed(task._unslimmed.value, **{**vars(task.slim), "distill": distill})  # type: ignore[no-any-return]


@dataclasses.dataclass
class _Hidden:
    """The engine searches a task's attributes for state, and does not look into Milepost's own objects."""

    value: Any


class _Slimmed(Task):
    slim: Slim
    _unslimmed: _Hidden
    _teacher: Checkpoint | None

    def build_model(self) -> nn.Module:
        model, spec = self._fitted(super().build_model()), self.slim  # type: ignore[safe-super]
        if spec.prune:
            spec.prune.chosen(model, "prune")
            matching(model, list(spec.prune.ratios), "prune.ratios")
        if spec.sparsify:
            sparsity.sparse_weights(model, spec.sparsify)
        return model

    def build_eval_model(self) -> nn.Module | None:
        model = super().build_eval_model()
        return None if model is None else self._fitted(model)

    def _fitted(self, model: nn.Module) -> nn.Module:
        if self.slim.prune or self.slim.original:  # The original may be pruned itself.
            resizing.shrink_on_loading(model)
        if self.slim.qat:
            from milepost.slim import quantization

            quantization.prepare(model, self.slim.qat)
        return model

    def initialize(self, model: Any) -> None:
        if not self.slim.original:
            super().initialize(model)
            return
        original = find(self, self.slim.original, "original")
        if "slim" in task_facts(original)["description"]:
            resizing.shrink_to(model, weights.unflatten(read_weights(original)))
        try:
            warm_start(self, model, original)
        except UncoveredError as error:
            raise ConfigError(
                f"slim.original must be a run of this model, and the weights of {error.problem}"
            ) from None

    def optional_tensors(self, model: Any) -> Sequence[str]:
        return [*super().optional_tensors(model), *(["*round_input.*", "*round_output.*"] if self.slim.qat else [])]

    def adapt(self, model: Any, batch: Any) -> None:
        super().adapt(model, batch)
        if self.slim.prune:
            pruning.prune(self, model, batch, self.slim.prune)
        if self.slim.distill:
            self._lesson.try_out(self, model, batch)

    def serving(self, model: Any, batch: Any) -> Serving:
        if not self.slim.qat:
            return super().serving(model, batch)
        from milepost.slim import quantization

        quantization.freeze(model)
        return dataclasses.replace(super().serving(model, batch), int8=True)

    def describe(self) -> Mapping[str, Any]:
        settings = self.slim.plain()
        fixed = {"slim.prune": settings["prune"], "slim.quantize": self.slim.qat and settings["quantize"]}
        teacher = {"the teacher": self._teacher.fingerprints[self._teacher.resolve()]} if self._teacher else {}
        wrapper = {WRAPPER: "mp.slimmed"} if any(fixed.values()) else {}
        return {**super().describe(), "slim": settings, "fixed": fixed | teacher, **wrapper}

    def check_checkpoint(self, description: Mapping[str, Any], source: str) -> None:
        fixed = description_of(self)["fixed"]
        for key, value in description.get("fixed", dict.fromkeys(fixed)).items():  # A plain run had none of them.
            if (wanted := fixed.get(key, value)) != value:
                raise MismatchError(f"{source} was trained with {key} as {value}, and that is now {wanted}")
        super().check_checkpoint(description, source)

    def recorded_settings(self) -> Mapping[str, Any]:
        own = description_of(self)["slim"]
        return {**super().recorded_settings(), **{f"slim.{key}": item for key, item in own.items()}}

    @functools.cached_property
    def _lesson(self) -> Lesson:
        assert self.slim.distill
        return Lesson(self.slim.distill, self, self._load_teacher)

    def _find_teacher(self) -> Checkpoint:
        assert self.slim.distill
        vars(self)["_teacher"] = found = self._teacher or find(self, self.slim.distill.teacher, "distill.teacher")
        return found

    def _task_of(self, checkpoint: Checkpoint, given: Task | None = None) -> Task:
        saved = saved_task(checkpoint)  # A config may have been silent on what its run took by default.
        own = saved if type(saved) is type(given) else given or saved
        return as_trained(own or copy.copy(self._unslimmed.value), checkpoint)

    def _load_teacher(self, device: torch.device) -> proof.CheckpointLoader:
        assert self.slim.distill
        found = self._find_teacher()
        loader = proof.CheckpointLoader(
            self._task_of(found, self.slim.distill.teacher_task), device, proof.seed_of(found)
        )
        try:
            loader.load(found).judge()
        except MismatchError as error:
            raise ConfigError(
                f"slim.distill.teacher: {error}. For other code, set teacher_task, or teacher_config in YAML."
            ) from None
        loader.place().requires_grad_(False)
        return loader

    def prepare_run(self, experiment: Experiment, placement: Placement) -> Experiment:
        experiment = cast(Experiment, super().prepare_run(experiment, placement))
        spec, train, begun = self.slim, experiment.training, bool(experiment.run().checkpoints.all())
        check_installed(["onnx"])  # For the file that the run ends in.
        sharded = placement.servers or (
            placement.ranks > 1 and "fsdp" in (experiment.config.train_distribute, experiment.config.eval_distribute)
        )
        if sharded and (spec.prune or spec.sparsify or spec.qat):
            raise ConfigError("pruning and qat need the whole model in each trainer. Use ddp, or one process.")
        if spec.sparsify and train.ema_decay is not None:
            say("ema_decay is not used, since an average of sparse weights is dense")
            train = dataclasses.replace(train, ema_decay=None)
        if spec.original:
            train = dataclasses.replace(train, pretrain_weights=None)
        elif (spec.prune or spec.sparsify or spec.qat) and not (train.pretrain_weights or train.resume or begun):
            warn("slim.original is not set, so a new model is slimmed. `-o slim.original=RUN` names a trained one.")
        if spec.ptq and spec.original and not (spec.prune or spec.sparsify or spec.distill or begun):
            say(f"ptq needs no more training: `milepost export {spec.original} --int8` quantises that run as it is")
        if spec.distill:
            if spec.distill.teacher_config and not spec.distill.teacher_task:
                raise ConfigError("slim.distill.teacher_config is for config files. In Python, pass teacher_task.")
            self._find_teacher()
        if experiment.overwrite:
            refuse_to_wipe(experiment.run(), "slim.original", spec.original)
            refuse_to_wipe(experiment.run(), "slim.distill.teacher", spec.distill and spec.distill.teacher)
        return dataclasses.replace(experiment, train_spec=train)

    def finish_run(self, experiment: Experiment) -> None:
        """Export the best checkpoint, with a table that compares it to where it came from."""
        super().finish_run(experiment)
        spec, run = self.slim, experiment.run()
        if not run.checkpoints.all():
            return
        scoring = next((item for item in experiment.eval_specs if not item.save_prediction_only), None)
        models = ModelExporter(
            self, experiment.config, experiment.training.input_fn, scoring, *([spec.ptq.batches] if spec.ptq else [])
        )
        source, others = choose(run), {}
        if spec.original:
            try:
                found = find(self, spec.original, "original")
                others["original"] = (self._task_of(found), found)
            except ConfigError as error:  # Resuming does not need it.
                warn(f"{error}. It is left out of the table.")
        if spec.distill and self._teacher and all(found.path != self._teacher.path for _, found in others.values()):
            others["teacher"] = (self._task_of(self._teacher, spec.distill.teacher_task), self._teacher)
        target = open_files(run.store.url(run.exports("slim").folder_of(source.step)))
        try:
            path = export_with_table(
                models, source, target, models.request("onnx", int8=bool(spec.ptq)), others, "slimmed"
            )
        except (ExportError, ConfigError) as error:
            if spec.quantize:
                raise
            warn(f"{str(error).rstrip('.')}. The table is of the weights alone.")
            path = export_with_table(models, source, target, models.request(()), others, "slimmed")
        say(f"the slimmed model is in {path}")


class _Stepping(_Slimmed):
    def train_step(self, model: Any, step: Step) -> Mapping[str, Any] | None:
        if not self.slim.sparsify:
            return self._update(model, step)
        with sparsity.kept_sparse(model, self.slim.sparsify, step.number, step.horizon):
            return self._update(model, step)

    def _update(self, model: Any, step: Step) -> Mapping[str, Any] | None:
        if not self.slim.distill:
            return super().train_step(model, step)
        step.update(self._taught_loss)
        return None

    def _taught_loss(self, model: Any, batch: Any) -> Any:
        return self._lesson.loss(self.loss, model, batch)

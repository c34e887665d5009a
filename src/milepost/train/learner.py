"""Everything that a step changes, as one object that can take a step, be saved and be restored."""

import collections
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from milepost.data import nested
from milepost.data.source import Piece
from milepost.data.sources import open_source
from milepost.errors import ConfigError, LockstepError, MilepostError, MismatchError, did_you_mean, explain
from milepost.notices import warn
from milepost.spec import pictures
from milepost.spec.hooks import Context, Hook
from milepost.spec.specs import EvalSpec, RunConfig, TrainSpec
from milepost.spec.task import Task, check_loss, overrides, prepared
from milepost.state import preserve, proof, weights
from milepost.state.losses import per_example_losses
from milepost.state.tensor_files import read_state, read_tensors
from milepost.state.warm_start import warm_start
from milepost.store.checkpoints import MODEL, Checkpoint
from milepost.store.ledger import Ledger
from milepost.store.records import Result
from milepost.train.ema import Average
from milepost.train.facts import gather_facts
from milepost.train.parallel import settle_batch_norm
from milepost.train.schedule import Schedule
from milepost.train.update import Updater
from milepost.world import devices, randomness, sharding
from milepost.world.group import ALONE, Group

TRAINING = "training"


class TrainingContext(Context):
    mode = "train"

    def __init__(self, model: nn.Module, model_dir: str) -> None:
        self.model, self.model_dir = model, model_dir
        self.logged: list[tuple[int, str, Any]] = []
        self.stop_request: str | None = None

    def log(self, name: str, value: float | torch.Tensor) -> None:
        self.logged.append((self.step, name, value.detach().clone() if isinstance(value, torch.Tensor) else value))

    def log_image(self, name: str, image: Any) -> None:
        self.logged.append((self.step, name, pictures.encode(image)))

    def request_stop(self, reason: str = "") -> None:
        self.stop_request = reason


class Learner:
    """Build it, call `begin` or `restore`, and then `start`."""

    def __init__(
        self,
        task: Task,
        config: RunConfig,
        spec: TrainSpec,
        evaluations: Sequence[EvalSpec] = (),
        group: Group = ALONE,
    ) -> None:
        self.task, self.config, self.spec, self._evaluations, self.group = task, config, spec, evaluations, group
        self.device = devices.choose_device(config.device)
        self.sharded = group.size > 1 and config.train_distribute == "fsdp"
        self.hooks: Sequence[Hook] = [hook for hook in spec.hooks or () if group.chief or not hook.chief_only]
        for owner in (task, *self.hooks):
            if hasattr(owner, "state_dict") != hasattr(owner, "load_state_dict"):
                raise ConfigError(f"{type(owner).__name__} must define both state_dict and load_state_dict, or neither")
        self.source = open_source(
            prepared(task, spec.input_fn, "train"),
            seed=config.seed,
            role="the training data",
            pin=self.device.type == "cuda",
            group=group,
        )
        randomness.seed_all(config.seed, self.device)
        self.model = proof.build_model(task)
        if not self.sharded:  # Otherwise the device gets only its shard.
            self.model.to(self.device)
        settle_batch_norm(self.model, spec.sync_bn or getattr(task, "sync_bn", False), group, self.device)
        if not self.model.training:  # Otherwise the task's own choice of frozen blocks stands.
            self.model.train()
        self._as_built = _modes(self.model)
        self.facts = gather_facts(task, self.model, config, spec, self.source, self.device, group.size)
        self.ctx = TrainingContext(self.model, str(config.model_dir))
        self.ctx.rank, self.ctx.ranks = group.rank, group.size
        self.examples = 0
        self.data_secs = self.step_secs = 0.0
        self.delivered: dict[str, int] = {}
        """For each evaluation, the last step whose result the hooks and schedulers have had."""
        self.frozen: list[tuple[int, Piece, list[float], list[float]]] = []
        """For `freeze_last_steps`: the step, its batch, and the live model's losses in train and in test mode."""
        self._random: dict[str, Any] | None = None
        self._restored_modes: Mapping[str, bool] = {}
        self._before, self._after = self._overridden("before_step"), self._overridden("after_step")
        self._check()

    def _check(self) -> None:
        """Refuse what this way of training cannot do."""

    @property
    def step(self) -> int:
        return self.ctx.step

    def _overridden(self, point: str) -> list[Callable[[Context], None]]:
        return [getattr(hook, point) for hook in self.hooks if overrides(hook, point, Hook)]

    def begin(self) -> None:
        """As a new run."""
        self._materialize()
        with randomness.borrowed(device=self.device):
            if self.spec.pretrain_weights:
                labels = proof.description_of(self.task).get("labels")
                warm_start(self.model, self.spec.pretrain_weights, self.spec.pretrain_ignore, labels)
            else:
                self.task.initialize(self.model)
        self._assemble(self.last_step())

    def _materialize(self) -> None:
        sample = self.source.sample(2)
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            modes = _modes(self.model)
            with torch.no_grad():
                self.task.loss(self.model.to(self.device).eval(), nested.to_device(sample.batch, self.device))
            _set_modes(self.model, modes)

    def restore(self, checkpoint: Checkpoint) -> tuple[Mapping[str, Any], list[str]]:
        """As it was at a checkpoint. Returns the saved training state, and the optimizer settings that changed."""
        source = f"checkpoint {checkpoint.step}"
        if f"{TRAINING}.json" not in checkpoint.files:
            raise ConfigError(f"{checkpoint.path} holds only a model, and cannot be resumed. Use pretrain_weights.")
        state, task = read_state(checkpoint, TRAINING, copy=not self.sharded), read_state(checkpoint, proof.TASK)
        if (seed := state["facts"]["settings"]["seed"]) != self.config.seed:
            raise ConfigError(
                f"the run has the seed {seed}, and cannot resume with {self.config.seed}. Start a new model_dir."
            )
        try:
            proof.check_labels(self.task, task["description"], source)
            weights.load_strictly(self.model, read_tensors(checkpoint, MODEL), source)
        except MismatchError as error:
            raise ConfigError(f"cannot resume: {error}. For a changed model, start a new model_dir.") from None
        state = self._own_share({**state, "task": task["state"]})
        self.source.load_state_dict(state["data"])
        self.ctx.step, self.ctx.epoch = checkpoint.step, self.source.epoch
        self._assemble(state["schedule"]["horizon"] or self.last_step())
        changed = self.schedule.load_state_dict(state["schedule"], self.step)
        self.schedule.check_length(self.last_step())
        if self.average and state["ema"]:
            averaged = read_tensors(checkpoint, checkpoint.weights_file("ema")) | state["ema"]["wide"]
            self.average.restore(state["ema"]["updates"], averaged)
        if self.updater.scaler and state["scaler"]:
            self.updater.scaler.load_state_dict(state["scaler"])
        self.updater.skipped_in_a_row, self.delivered = state["skipped_in_a_row"], state["delivered"]
        self.updater.guesses = state["guesses"]
        if state["task"] is not None and hasattr(self.task, "load_state_dict"):
            self.task.load_state_dict(state["task"])
        for name, hook in self._stateful_hooks().items():
            if name in state["hooks"]:
                hook.load_state_dict(state["hooks"][name])
            else:
                warn(f"the hook {name} has no state in {source}, and starts afresh")
        self._restored_modes, self._random = state["modes"], state["random"]
        for generator, saved in zip(preserve.generators_in(self.model, self.task), state["generators"], strict=False):
            preserve.set_generator_state(generator, saved)
        return state, changed

    def _own_share(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """The saved state as this process must take it."""
        return state

    def _prepare_model(self) -> None:
        """The model has its weights, and is about to get its optimizers."""

    def _build_updater(self, *arguments: Any) -> Updater:
        return Updater(*arguments)

    def _assemble(self, horizon: int | None) -> None:
        spec = self.spec
        self._prepare_model()
        if spec.schedule:
            first, second = (self.source.steps_until(self.source.epoch + ahead) for ahead in (1, 2))
            per_epoch = None if first is None or second is None else second - first
            spec = dataclasses.replace(spec, schedule=spec.schedule.in_steps(per_epoch))
        self.schedule = Schedule(self.task, self.model, spec, spec.schedule_steps or horizon)
        self.ctx.optimizers = self.schedule.optimizers
        check_every = 1 if self.device.type == "cpu" else self.config.log_step_count_steps or 100
        self.updater = self._build_updater(self.task, self.model, self.ctx.optimizers, spec, self.device, check_every)
        self.average = None if spec.ema_decay is None else Average(self.model, spec.ema_decay, spec.ema_warmup)
        self._plateau = self._plateau_source()
        last = self.last_step()
        self._frozen_from = last - spec.freeze_last_steps if spec.freeze_last_steps and last else float("inf")

    def _plateau_source(self) -> tuple[str, str] | None:
        named = [(spec.label, spec.plateau_metric) for spec in self._evaluations if spec.plateau_metric]
        if len(named) > bool(self.schedule.plateaus):
            raise ConfigError("plateau_metric needs a ReduceLROnPlateau scheduler, and only one evaluation may set it")
        if not self.schedule.plateaus or named:
            return next(iter(named), None)
        first = next((spec for spec in self._evaluations if spec.in_lockstep and not spec.save_prediction_only), None)
        if first is None:
            raise LockstepError("a plateau scheduler needs an inline evaluation with no delay or throttle")
        if any(scheduler.mode == "max" for scheduler in self.schedule.plateaus):
            raise ConfigError('a plateau scheduler with mode="max" needs plateau_metric on an inline evaluation')
        return first.label, "loss"

    def last_step(self) -> int | None:
        """Where the limits on steps and epochs will end the run, if that can be known."""
        left = self.source.steps_until(self.spec.max_epochs) if self.spec.max_epochs else None
        return min(filter(None, (self.spec.max_steps, None if left is None else self.step + left)), default=None)

    def out_of_data(self) -> bool:
        return self.source.exhausted or self.source.epoch >= (self.spec.max_epochs or math.inf)

    def start(self) -> None:
        for hook in self.hooks:
            hook.start(self.ctx)
        _set_modes(self.model, self._restored_modes)
        if self._random:  # Last, since the unbroken run did not start a second time.
            randomness.set_state(self._random, self.device)

    def try_loss(self) -> None:
        """Raise if the loss cannot be computed on a training batch. It leaves no trace."""
        if overrides(self.task, "train_step"):
            return
        batch = nested.to_device(self.source.sample(sys.maxsize).batch, self.device)
        try:
            with (
                randomness.borrowed(device=self.device),
                preserve.task_state(self.task),
                preserve.preserved(self.model),
                devices.autocast(self.device, self.spec.precision)(),
                torch.set_grad_enabled(not self.sharded),
            ):
                check_loss(sharding.call(self.model, lambda: self.task.loss(self.model, batch)))
        except MilepostError:
            raise
        except Exception as error:
            raise ConfigError(f"the loss failed on a training batch: {explain(error)}") from error

    def advance(self, stopping: Callable[[], bool] = lambda: False) -> bool:
        """Take one step. False if the data gave the end of an epoch instead."""
        ctx, began = self.ctx, time.perf_counter()
        ctx.epoch = self.source.epoch
        try:
            pieces = self.source.next()
        except Exception:
            if not stopping():
                raise
            return False  # The signal has killed the stream's workers too. What has been trained is still saved.
        if pieces is None:
            return False
        if self.device.type != "cpu":
            pieces = [Piece(nested.to_device(batch, self.device), examples) for batch, examples in pieces]
        fetched = time.perf_counter()
        self._before_update()
        ctx.batch = pieces[-1].batch
        for call in self._before:
            call(ctx)
        if ctx.batch is not pieces[-1].batch:
            if len(pieces) > 1:
                raise ConfigError("a hook cannot replace ctx.batch where there are micro-batches. Use collate_fn.")
            pieces = [Piece(ctx.batch, pieces[0].examples)]
        self._update(pieces)
        for call in self._after:
            call(ctx)
        for piece in pieces:
            self.examples += piece.examples * self.group.size
        self.data_secs += fetched - began
        self.step_secs += time.perf_counter() - began
        return True

    def _before_update(self) -> None:
        self.schedule.advance(self.step)

    def _update(self, pieces: Sequence[Piece]) -> None:
        ctx = self.ctx
        if ctx.step >= self._frozen_from:
            ctx.outputs = self._frozen_step(pieces)
        else:
            ctx.outputs = self.updater.step(pieces, ctx.step + 1, ctx.epoch)
            if self.average and not self.updater.skipped_in_a_row:
                self.average.update()
        ctx.step += 1

    def _frozen_step(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        losses = []
        for piece in (piece for piece in pieces if piece.examples):
            train, test = (
                per_example_losses(self.task, self.model, piece, self.device, test_mode=mode) for mode in (False, True)
            )
            self.frozen.append((self.step + 1, piece, train, test))
            losses += train
        return {"loss": torch.tensor(losses).mean()}

    def undelivered(self, ledger: Ledger) -> list[Result]:
        """For each evaluation, in step order."""
        settled = (result for spec in self._evaluations for result in ledger.settled(spec.label))
        return [result for result in settled if self.delivered.get(result.name, 0) < result.step <= self.step]

    def deliver(self, results: Sequence[Result]) -> None:
        """Hand results to the plateau schedulers and the hooks."""
        for result in results:
            self.delivered[name := result.name] = result.step
            if self._plateau and self._plateau[0] == name and result.scheduled and not result.mismatch:
                if (metric := self._plateau[1]) not in result.metrics:
                    raise ConfigError(f"{name} has no metric {metric!r}. {did_you_mean(metric, result.metrics)}")
                self.schedule.observe(result.metrics[metric])
            for hook in self.hooks:
                hook.on_result(self.ctx, result)

    def _stateful_hooks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        counts: collections.Counter[str] = collections.Counter()
        for hook in self.hooks:
            if hasattr(hook, "state_dict"):
                counts[name := type(hook).__name__] += 1
                found[name if counts[name] == 1 else f"{name} {counts[name]}"] = hook
        return found

    def task_state(self) -> Any:
        return self.task.state_dict() if hasattr(self.task, "state_dict") else None

    def _own_state(self) -> dict[str, Any]:
        """What differs from rank to rank."""
        return {
            "data": self.source.state_dict(),
            "random": randomness.get_state(self.device),
            "generators": [
                preserve.generator_state(generator) for generator in preserve.generators_in(self.model, self.task)
            ],
            "hooks": {name: hook.state_dict() for name, hook in self._stateful_hooks().items()},
        }

    def state_dict(self) -> dict[str, Any]:
        """All but the weights and the task's own state, which evaluators read too."""
        modes = _modes(self.model)
        return {
            **self._own_state(),
            "facts": self.facts,
            "modes": {name: mode for name, mode in modes.items() if self._as_built.get(name) != mode},
            "schedule": self.schedule.state_dict(),
            "ema": self.average.state_dict() if self.average else None,
            "scaler": self.updater.scaler.state_dict() if self.updater.scaler else None,
            "skipped_in_a_row": self.updater.skipped_in_a_row,
            "guesses": self.updater.guesses,
            "delivered": self.delivered,
        }

    def state_to_save(self) -> dict[str, Any]:
        """`state_dict`, with whatever other processes hold of it. It also brings the model's weights up to date."""
        return self.state_dict()

    def weights(self) -> dict[str, dict[str, torch.Tensor]]:
        raw = weights.weights_of(self.model)
        return {"raw": raw, "ema": self.average.weights(raw)} if self.average else {"raw": raw}

    def release(self) -> None:
        """Free what only training needs, so that evaluation afterwards has the room."""
        self.source.close()
        self.model.zero_grad()
        self.ctx.batch, self.average = None, None
        for optimizer in self.schedule.optimizers.values():
            optimizer.state.clear()


def _modes(model: nn.Module) -> dict[str, bool]:
    """Which modules are in train mode and which parameters learn. Hooks change both to freeze and thaw."""
    modules = {name: module.training for name, module in model.named_modules()}
    return modules | {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def _set_modes(model: nn.Module, modes: Mapping[str, bool]) -> None:
    for name, module in model.named_modules():
        module.training = modes.get(name, module.training)
    for name, parameter in model.named_parameters():
        if name in modes and modes[name] != parameter.requires_grad:
            parameter.requires_grad_(modes[name])

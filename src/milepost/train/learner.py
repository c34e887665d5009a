"""Everything that a step changes, as one object that can take a step, be saved and be restored."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from milepost.data import nested
from milepost.data.base import MicroBatch
from milepost.data.opening import open_source
from milepost.errors import ConfigError, MismatchError
from milepost.run.checkpoints import MODEL, Checkpoint
from milepost.runtime import devices, randomness
from milepost.runtime.distributed.group import ALONE, Group
from milepost.session.context import TrainingContext
from milepost.session.feedback import Feedback
from milepost.session.hooks import Hooks, check_state_methods
from milepost.spec.specs import EvalSpec, RunConfig, TrainSpec
from milepost.spec.task import Task, overrides, prepared
from milepost.state import preserve, proof, weights
from milepost.state.modes import modes_of, set_modes
from milepost.state.tensor_files import read_state, read_tensors
from milepost.state.warm_start import warm_start
from milepost.train.dry_runs import DryRuns
from milepost.train.ema import Average
from milepost.train.facts import gather_facts
from milepost.train.optimizers import Optimizers
from milepost.train.parallel import settle_batch_norm
from milepost.train.update import Updater

TRAINING = "training"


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
        self.task, self.config, self.spec, self.group = task, config, spec, group
        self.device = devices.choose_device(config.device)
        self.sharded = group.size > 1 and config.train_distribute == "fsdp"
        check_state_methods(task)
        self.hooks = Hooks(spec.hooks or (), chief=group.chief)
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
        self._as_built = modes_of(self.model)
        self.facts = gather_facts(task, self.model, config, spec, self.source, self.device, group.size)
        self.ctx = TrainingContext(self.model, str(config.model_dir))
        self.ctx.rank, self.ctx.ranks = group.rank, group.size
        self.feedback = Feedback(evaluations, self.hooks, self.ctx)
        self.dry_runs = DryRuns(task, self.model, self.source, self.device)
        self.examples = 0
        self.data_secs = self.step_secs = 0.0
        self._random: dict[str, Any] | None = None
        self._restored_modes: Mapping[str, bool] = {}
        self._check()

    def _check(self) -> None:
        """Refuse what this way of training cannot do."""

    @property
    def step(self) -> int:
        return self.ctx.step

    def begin(self) -> None:
        """As a new run."""
        self.dry_runs.materialize()
        with randomness.borrowed(device=self.device):
            if self.spec.pretrain_weights:
                labels = proof.description_of(self.task).get("labels")
                warm_start(self.model, self.spec.pretrain_weights, self.spec.pretrain_ignore, labels)
            else:
                self.task.initialize(self.model)
            if overrides(self.task, "adapt"):
                self.task.adapt(self.model.to(self.device), nested.to_device(self.source.sample(2).batch, self.device))
        self._assemble(self.last_step())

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
            self.average.restore(state["ema"]["updates"], averaged, state["ema"].get("unaveraged", ()))
        if self.updater.scaler and state["scaler"]:
            self.updater.scaler.load_state_dict(state["scaler"])
        self.updater.skipped_in_a_row, self.feedback.delivered = state["skipped_in_a_row"], state["delivered"]
        self.updater.guesses = state["guesses"]
        if state["task"] is not None and hasattr(self.task, "load_state_dict"):
            self.task.load_state_dict(state["task"])
        self.hooks.load_state_dict(state["hooks"], source)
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
        self.schedule = Optimizers(self.task, self.model, spec, spec.schedule_steps or horizon)
        self.ctx.optimizers = self.schedule.optimizers
        check_every = 1 if self.device.type == "cpu" else self.config.log_step_count_steps or 100
        self.updater = self._build_updater(self.task, self.model, self.ctx.optimizers, spec, self.device, check_every)
        self.updater.horizon = self.schedule.horizon
        self.average = None if spec.ema_decay is None else Average(self.model, spec.ema_decay, spec.ema_warmup)
        self._connect_feedback()
        last = self.last_step()
        self._frozen_from = last - spec.freeze_last_steps if spec.freeze_last_steps and last else float("inf")

    def _connect_feedback(self) -> None:
        self.feedback.drive(self.schedule)

    def last_step(self) -> int | None:
        """Where the limits on steps and epochs will end the run, if that can be known."""
        left = self.source.steps_until(self.spec.max_epochs) if self.spec.max_epochs else None
        return min(filter(None, (self.spec.max_steps, None if left is None else self.step + left)), default=None)

    def out_of_data(self) -> bool:
        return self.source.exhausted or self.source.epoch >= (self.spec.max_epochs or math.inf)

    def start(self) -> None:
        for hook in self.hooks:
            hook.start(self.ctx)
        set_modes(self.model, self._restored_modes)
        if self._random:  # Last, since the unbroken run did not start a second time.
            randomness.set_state(self._random, self.device)

    def try_loss(self) -> None:
        self.dry_runs.try_loss(self.spec.precision, gradients=not self.sharded)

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
            pieces = [MicroBatch(nested.to_device(batch, self.device), examples) for batch, examples in pieces]
        fetched = time.perf_counter()
        self._before_update()
        ctx.batch = pieces[-1].batch
        for call in self.hooks.before_step:
            call(ctx)
        if ctx.batch is not pieces[-1].batch:
            if len(pieces) > 1:
                raise ConfigError("a hook cannot replace ctx.batch where there are micro-batches. Use collate_fn.")
            pieces = [MicroBatch(ctx.batch, pieces[0].examples)]
        self._update(pieces)
        for call in self.hooks.after_step:
            call(ctx)
        for piece in pieces:
            self.examples += piece.examples * self.group.size
        self.data_secs += fetched - began
        self.step_secs += time.perf_counter() - began
        return True

    def _before_update(self) -> None:
        self.schedule.advance(self.step)

    def _update(self, pieces: Sequence[MicroBatch]) -> None:
        ctx = self.ctx
        if ctx.step >= self._frozen_from:
            ctx.outputs = self.dry_runs.frozen_step(pieces, ctx.step + 1)
        else:
            ctx.outputs = self.updater.step(pieces, ctx.step + 1, ctx.epoch)
            if self.average and not self.updater.skipped_in_a_row:
                self.average.update()
        ctx.step += 1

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
            "hooks": self.hooks.state_dict(),
        }

    def state_dict(self) -> dict[str, Any]:
        """All but the weights and the task's own state, which evaluators read too."""
        modes = modes_of(self.model)
        return {
            **self._own_state(),
            "facts": self.facts,
            "modes": {name: mode for name, mode in modes.items() if self._as_built.get(name) != mode},
            "schedule": self.schedule.state_dict(),
            "ema": self.average.state_dict() if self.average else None,
            "scaler": self.updater.scaler.state_dict() if self.updater.scaler else None,
            "skipped_in_a_row": self.updater.skipped_in_a_row,
            "guesses": self.updater.guesses,
            "delivered": self.feedback.delivered,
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

"""One step: forward and backward passes, clipping, the check for non-finite values, and the optimizers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from milepost.data.base import MicroBatch
from milepost.errors import ConfigError, NonFiniteError, did_you_mean
from milepost.notices import warn
from milepost.runtime import precision
from milepost.spec.specs import TrainSpec
from milepost.spec.task import Loss, Task, as_sum
from milepost.state.optimizer_state import parameters_in

LossFunction = Callable[[nn.Module, Any], torch.Tensor | Loss]

_MOST_SKIPS_IN_A_ROW = 100
_LEAST_LOSS_SCALE = 2.0**-14


@dataclass(frozen=True, kw_only=True)
class UpdateSetup:
    task: Task
    model: nn.Module
    optimizers: Mapping[Any, Optimizer]
    spec: TrainSpec
    device: torch.device
    horizon: int | None
    before_optimizer_step: Sequence[Callable[[], None]]


class Updater:
    """The `Step` that `Task.train_step` is given."""

    def __init__(self, setup: UpdateSetup, check_every: int) -> None:
        """The host looks at losses only at each multiple of `check_every` steps: on an accelerator a look is a wait."""
        self._task, self._model, self.optimizers, self.horizon = (
            setup.task,
            setup.model,
            setup.optimizers,
            setup.horizon,
        )
        self._spec, self._device = spec, device = setup.spec, setup.device
        self._before_optimizer_step = setup.before_optimizer_step
        self._autocast = precision.autocast(device, spec.precision)
        self.scaler = torch.amp.GradScaler(device.type) if spec.precision == "fp16" else None
        self._skips = spec.on_non_finite == "skip"
        self._check_every = 1 if self._skips else check_every
        self._unchecked: list[tuple[int, int, str, torch.Tensor, Sequence[torch.Tensor]]] = []
        self._compiled: dict[Any, LossFunction] = {}
        self._pieces: Sequence[MicroBatch] = ()
        self._outputs: dict[str, Any] = {}
        self._step = self._epoch = self._skipped_step = 0
        self.skipped_in_a_row = 0
        self.guesses: dict[str, float] = {}
        """For several ranks: by loss, what it is divided by until its count is known."""

    @property
    def number(self) -> int:
        return self._step

    @property
    def batches(self) -> Sequence[Any]:
        return [piece.batch for piece in self._pieces]

    def step(self, pieces: Sequence[MicroBatch], step: int, epoch: int) -> dict[str, Any]:
        """Take step number `step`. Returns the values to log."""
        self._pieces, self._step, self._epoch = pieces, step, epoch
        self._outputs = outputs = {}
        for name, value in (self._task.train_step(self._model, self) or {}).items():
            outputs[name] = value.detach() if isinstance(value, torch.Tensor) else value
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if self._skipped_step == step else 0
        if self.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise NonFiniteError(f"step {step} makes {_MOST_SKIPS_IN_A_ROW} skipped updates in a row")
        return outputs

    def update(self, loss: LossFunction, optimizer: Any = None, name: str = "loss") -> None:
        optimizers = list(self.optimizers.values()) if optimizer is None else [self._find(optimizer)]
        parameters = [item for each in optimizers for item in parameters_in(each)]
        for parameter in parameters:
            parameter.grad = None
        # A NaN reaches BatchNorm's statistics in the forward pass, before anything can know that the step is bad.
        buffers = [buffer.clone() for buffer in self._model.buffers()] if self._skips else ()
        if self._spec.compile:
            loss = self._compile(loss)
        value = self._gradients(loss, name, parameters)
        if self.scaler:
            optimizers = [each for each in optimizers if _has_gradients(each)]
            for each in optimizers:
                self.scaler.unscale_(each)
        for call in self._before_optimizer_step:
            call()
        norms = self._clip(parameters)
        # With a scaler, an overflow in the gradients is routine: it skips the update and lowers the scale.
        self._unchecked.append((self._step, self._epoch, name, value, () if self.scaler else norms))
        due = self._step // self._check_every > (self._unchecked[0][0] - 1) // self._check_every
        if not due or self.check():
            for each in optimizers:
                self.scaler.step(each) if self.scaler else each.step()
        else:
            for buffer, before in zip(self._model.buffers(), buffers, strict=False):
                buffer.data.copy_(before)
        if self.scaler and optimizers:
            self.scaler.update()

    def _find(self, key: Any) -> Optimizer:
        if isinstance(key, Optimizer):
            return key
        if key not in self.optimizers:
            raise ConfigError(f"there is no optimizer {key!r}. {did_you_mean(str(key), map(str, self.optimizers))}")
        return self.optimizers[key]

    def _compile(self, loss: LossFunction) -> LossFunction:
        if not hasattr(loss, "__self__"):  # A lambda is a new object at each step. Dynamo caches by its code.
            return torch.compile(loss)
        if loss not in self._compiled:
            self._compiled[loss] = torch.compile(loss)
        return self._compiled[loss]

    def _backward(self, value: torch.Tensor) -> None:
        if value.requires_grad:
            (self.scaler.scale(value) if self.scaler else value).backward()
        elif self._step == 1 and value != 0:  # A constant zero is how people write a batch without targets.
            raise ConfigError("the loss does not depend on any trainable parameter")

    def _gradients(self, function: LossFunction, name: str, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        """Leave the update's gradients on the parameters. Returns the loss."""
        return self._whole(function, name) if len(self._pieces) == 1 else self._accumulated(function, name, parameters)

    def _whole(self, function: LossFunction, name: str) -> torch.Tensor:
        with self._autocast():
            loss = function(self._model, self._pieces[0].batch)
        if isinstance(loss, torch.Tensor):
            value = loss.mean() if loss.ndim else loss
        else:
            loss = as_sum(loss, 0)
            count = at_least_something(loss.count)
            value = loss.total / count
            self._outputs.update({part: total.detach() / count for part, total in loss.parts.items()})
        self._backward(value)
        self._outputs[name] = value = value.detach()
        return value

    def _accumulated(self, function: LossFunction, name: str, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        """The count is known only after the last pass. Each is scaled by a guess, which is corrected at the end."""
        sums: dict[str, Any] = {}
        count: Any = 0
        guess: Any = None
        for batch, examples in self._pieces:
            with self._autocast():
                loss = as_sum(function(self._model, batch), examples)
            if guess is None:
                guess = at_least_something(loss.count) * len(self._pieces)
            self._backward(loss.total / guess)
            count = count + loss.count
            for part, total in {**loss.parts, name: loss.total}.items():
                sums[part] = sums.get(part, 0) + total.detach()
        count = at_least_something(count)
        correction = guess / count
        if isinstance(correction, torch.Tensor) or correction != 1:
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(correction)
        self._outputs.update({part: total / count for part, total in sums.items()})
        return torch.as_tensor(self._outputs[name])

    def _clip(self, parameters: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Returns the gradients' norms from before clipping, which would hide an infinity."""
        gradients = []
        clips = self._spec.clip_norm or self._spec.clip_value
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse and clips:
                    gradient = parameter.grad = gradient.coalesce()
                gradients.append(gradient._values() if gradient.is_sparse else gradient)
        if not gradients:
            return ()
        norms = self._norms(gradients := self._local(gradients))
        if most := self._spec.clip_value:
            for gradient in gradients:
                gradient.clamp_(-most, most)
        if most := self._spec.clip_norm:
            now = self._norms(gradients) if self._spec.clip_value else norms
            self._outputs["grad_norm"] = total = torch.linalg.vector_norm(torch.stack(list(now)))
            torch._foreach_mul_(gradients, (most / (total + 1e-6)).clamp(max=1.0))
        return norms if norms[0].is_cpu else [torch.stack(list(norms)).sum()]

    def _local(self, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        return gradients

    def _norms(self, gradients: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return torch._foreach_norm(list(gradients))

    def check(self) -> bool:
        """Look at the updates since the last look. False means that the newest must be skipped."""
        unchecked, self._unchecked = self._unchecked, []
        for step, epoch, name, value, norms in unchecked:
            loss = value.item()
            if math.isfinite(loss) and math.isfinite(sum(map(torch.Tensor.item, norms))):
                continue
            problem = (
                f"the {name} is {loss}" if not math.isfinite(loss) else f"the gradient of the {name} is not finite"
            )
            problem += f" at step {step} (a batch of epoch {epoch + 1})"
            if not self._skips:
                raise NonFiniteError(
                    f'{problem}. Nothing was saved from it. To pass over such steps, set on_non_finite="skip".'
                )
            self._skipped_step = step
            warn(f"{problem}, so its update is skipped")
            return False
        if self.scaler and unchecked and self.scaler.get_scale() < _LEAST_LOSS_SCALE:
            raise NonFiniteError(f"gradients still overflow at step {self._step}, however low the fp16 loss scale")
        return True


def at_least_something(count: Any) -> Any:
    """A batch without targets has a loss of 0, not of 0 / 0."""
    return torch.where(count > 0, count, 1).detach() if isinstance(count, torch.Tensor) else count or 1


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(item.grad is not None for item in parameters_in(optimizer))

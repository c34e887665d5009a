"""Learning from a teacher. The student has no parameter for it, so its checkpoints hold a plain model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from milepost.data import nested
from milepost.errors import ConfigError, did_you_mean, explain
from milepost.slim.outputs import outputs_of
from milepost.slim.settings import Distill
from milepost.spec.task import Loss, Task, as_sum
from milepost.state import preserve
from milepost.state.proof import CheckpointLoader

_RIDGE = 1e-2


class Lesson:
    """The teacher is loaded at the first step, and stays in this process."""

    def __init__(self, spec: Distill, student: Task, load: Callable[[torch.device], CheckpointLoader]) -> None:
        self._spec, self._load = spec, load
        own = student.distilled_features()
        self._features = [(name.split("=") * 2)[:2] for name in (own if spec.features is None else spec.features)]
        self._logits = not own and spec.weight > 0
        if not self._logits and not (self._features and spec.feature_weight):
            raise ConfigError("slim.distill has nothing to teach: it weighs neither the logits nor any features")
        regresses = student.describe().get("labels", ()) is None
        self._squared = spec.loss == "mse" or (spec.loss == "auto" and regresses)
        self._teacher: CheckpointLoader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_teacher": None}

    def _watched(self, model: nn.Module, side: int) -> list[nn.Module]:
        modules = dict(model.named_modules())
        for name in (pair[side] for pair in self._features if pair[side] not in modules):
            hint = did_you_mean(name, modules)
            whose = ("student", "teacher")[side]
            raise ConfigError(f"slim.distill.features has {name!r:.80}, which the {whose} lacks. {hint[:300]}")
        return [modules[pair[side]] for pair in self._features] + [model] * self._logits

    def loss(self, own_loss: Callable[[Any, Any], torch.Tensor | Loss], model: nn.Module, batch: Any) -> Loss:
        teacher = self._teacher = self._teacher or self._load(next(model.parameters()).device)
        with torch.no_grad(), teacher.bound(), outputs_of(self._watched(teacher.model, 1), only=True) as taught:
            teacher.task.loss(teacher.model, batch)
        with outputs_of(self._watched(model, 0)) as given:
            own = as_sum(own_loss(model, batch), nested.count(batch) or 1)
        if not all((*taught, *given)):
            raise ConfigError("slim.distill needs a loss that calls the model itself, and each module in `features`")
        total, parts = own.total, {"loss/labels": own.total}
        with torch.autocast(total.device.type, enabled=False):
            if self._logits:
                parts["loss/teacher"] = self._of_logits(given.pop()[0], taught.pop()[0]) * own.count
                total = (1 - self._spec.weight) * total + self._spec.weight * parts["loss/teacher"]
            if given:
                parts["loss/features"] = _of_features(given, taught) * own.count
                total = total + self._spec.feature_weight * parts["loss/features"]
        return Loss(total, own.count, {**own.parts, **parts})

    def _of_logits(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        if student.shape != teacher.shape:
            raise ConfigError(
                f"the teacher has other classes: it gives {list(teacher.shape)}, and the student {list(student.shape)}"
            )
        if self._squared:
            return F.mse_loss(student.float(), teacher.float())
        temperature = self._spec.temperature
        ours, theirs = (_log_probabilities(logits.float() / temperature) for logits in (student, teacher))
        # Softening shrinks the gradients by the temperature's square.
        return (theirs.exp() * (theirs - ours)).sum(-1).mean() * temperature**2

    def try_out(self, task: Task, model: nn.Module, batch: Any) -> None:
        try:
            with torch.no_grad(), preserve.task_state(task), preserve.preserved(model):
                self.loss(task.loss, model.eval(), batch)
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError) as error:
            if isinstance(error, ConfigError):
                raise
            raise ConfigError(f"the teacher cannot take the student's batches: {explain(error)}") from error


def _log_probabilities(logits: torch.Tensor) -> torch.Tensor:
    """Classes are last, except in maps. One logit stands for two classes."""
    logits = logits.movedim(1, -1) if logits.ndim > 3 else logits[:, None] if logits.ndim == 1 else logits
    return (torch.cat([torch.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits).log_softmax(-1)


def _of_features(given: Sequence[Sequence[torch.Tensor]], taught: Sequence[Sequence[torch.Tensor]]) -> torch.Tensor:
    """A module may give several maps, such as a pyramid's. Each is paired with the teacher's nearest in size."""
    losses = []
    for ours, theirs in zip(given, taught, strict=True):
        for at, own in enumerate(ours):
            distances = [abs(other.shape[2:].numel() - own.shape[2:].numel()) for other in theirs]
            losses.append(_unexplained(own, theirs[min(range(len(theirs)), key=lambda i: (distances[i], abs(i - at)))]))
    return torch.stack(losses).mean()


def _unexplained(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """The share of the teacher's variance that no linear map of the student's channels explains.

    The map is solved for each batch, in place of the trained adapter that unequal widths usually need.
    """
    if student.ndim > 3 and student.shape[2:] != teacher.shape[2:]:
        teacher = F.interpolate(teacher, student.shape[2:], mode="area")
    ours, theirs = map(_standardised, (student, teacher))
    with torch.no_grad():
        gram = ours.T @ ours + _RIDGE * len(ours) * torch.eye(ours.shape[1], device=ours.device)
        adapter = torch.linalg.solve_ex(gram, ours.T @ theirs).result
    return F.mse_loss(ours @ adapter, theirs)


def _standardised(features: torch.Tensor) -> torch.Tensor:
    rows = (features.movedim(1, -1) if features.ndim > 3 else features).float().flatten(0, -2)
    return (rows - rows.mean(0)) / (rows.var(0, correction=0) + 1e-6).sqrt()

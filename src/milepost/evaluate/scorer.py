"""What scores a loaded model for one evaluation. It is built once, and serves every checkpoint."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from milepost.errors import ConfigError, near_miss
from milepost.evaluate.evidence import Evidence
from milepost.evaluate.predictions import PredictionFile
from milepost.run.checkpoints import Checkpoint
from milepost.run.logs.events import Picture
from milepost.run.records import Result
from milepost.runtime import precision, randomness
from milepost.runtime.distributed.group import ALONE, Group
from milepost.spec import pictures
from milepost.spec.exporters import BestExporter
from milepost.spec.hooks import Context, Hook
from milepost.spec.specs import EvalSpec
from milepost.spec.task import Task, description_of
from milepost.state import preserve
from milepost.state.tensor_files import Tensors


class EvaluationContext(Context):
    mode = "eval"

    def __init__(
        self, name: str, step: int, model: nn.Module, model_dir: str, checkpoint: Checkpoint | None = None
    ) -> None:
        self.checkpoint = checkpoint
        self.name, self.step, self.model, self.model_dir = name, step, model, model_dir
        self.logged: dict[str, float] = {}
        self.images: dict[str, Picture] = {}
        self.stopped = False

    def log(self, name: str, value: float | torch.Tensor) -> None:
        self.logged[name] = float(value)

    def log_image(self, name: str, image: Any) -> None:
        self.images[name] = pictures.encode(image)

    def request_stop(self, reason: str = "") -> None:
        self.stopped = True


@dataclass(frozen=True)
class Score:
    metrics: dict[str, Any]
    examples: int
    partial: bool
    evidence: Evidence


class Scorer(abc.ABC):
    def __init__(self, task: Task, spec: EvalSpec, device: torch.device, seed: int, group: Group = ALONE) -> None:
        self._task, self.spec, self.device, self._seed, self.group = task, spec, device, seed, group
        precision.check(device, spec.precision)
        self._autocast = precision.autocast(device, spec.precision)
        self._compiled: dict[nn.Module, Any] = {}

    @abc.abstractmethod
    def _identity(self) -> dict[str, Any]:
        """Of the data and of what is computed on it."""

    unseen: Sequence[str] = ()
    """What the scores depend on, and in which a change would not be noticed."""

    @abc.abstractmethod
    def basis(self) -> dict[str, str]:
        """Finer digests than those in the settings."""

    @abc.abstractmethod
    def _try(self, model: nn.Module, earlier: Callable[[], Sequence[Result]]) -> Mapping[str, Any] | None:
        """Metrics with the names and types that results will have, if those can be known yet."""

    @abc.abstractmethod
    def _measure(self, ctx: EvaluationContext, predictions: PredictionFile | None) -> Score: ...

    def settings(self, weights: str) -> dict[str, Any]:
        """All that decides a score besides the checkpoint. A new field must be left out while at its default."""
        return {
            **self._identity(),
            "weights": weights,
            "precision": precision.resolved(self.device, self.spec.precision),
            "preprocessing": description_of(self._task).get("preprocessing"),
        }

    @contextlib.contextmanager
    def isolated(self, model: nn.Module, saved: Tensors | None = None, task_state: Any = None) -> Iterator[None]:
        """Test mode and its own random state. The model and the task come out as they went in."""
        with (
            torch.set_grad_enabled(self.spec.gradients),
            randomness.borrowed(randomness.derive(self._seed, "evaluation"), self.device),
            preserve.task_state(self._task, task_state),
            preserve.preserved(model, saved, watch=False),
            preserve.gradients_aside(model),
        ):
            model.eval()
            yield

    def trial(self, model: nn.Module, earlier: Callable[[], Sequence[Result]], spared: Tensors) -> list[str]:
        """On the untrained model and without hooks, to find a broken evaluation before training. Names its metrics."""
        with self.isolated(model, spared):
            metrics = self._try(model, earlier)
        if metrics is not None:
            self._check_rules(metrics)
        return list(metrics or ())

    def _check_rules(self, metrics: Mapping[str, Any]) -> None:
        untrained = Result(name="", step=0, checkpoint="", digest="", metrics=metrics, examples=0, fingerprint="")
        for exporter in self.spec.all_exporters:
            if isinstance(exporter, BestExporter):
                exporter.select([untrained], None)
        for metric in self.spec.metrics_in_use():
            if not isinstance(metrics.get(metric, []), int | float | None):
                numbers = [name for name, value in metrics.items() if not isinstance(value, list | dict | str)]
                raise ConfigError(
                    f"the evaluation `{self.spec.label}` has no metric {metric!r}. It has: {', '.join(numbers)}. "
                    f"{near_miss(metric, numbers)}".rstrip()
                )

    def score(self, ctx: EvaluationContext, predictions: PredictionFile | None = None) -> Score:
        """Call it inside `isolated`."""
        group, hooks = self.group, self._own(self.spec.hooks or ())
        ctx.rank, ctx.ranks = group.rank, group.size
        with group.agreeing():
            for hook in hooks:
                hook.start(ctx)
        score = self._measure(ctx, predictions)
        ctx.outputs = score.metrics
        with group.agreeing():
            for hook in hooks:
                hook.end(ctx)
        return score

    def _own(self, hooks: Sequence[Hook]) -> list[Hook]:
        return [hook for hook in hooks if self.group.chief or not hook.chief_only]

    def _runner(self, model: nn.Module) -> Any:
        if self.spec.compile and model not in self._compiled:
            self._compiled[model] = torch.compile(model)
        return self._compiled.get(model, model)

    def cache(self, budget: int) -> None:
        """From here on it may keep this many bytes of the data that it reads."""
        return

    def whole_batches(self) -> None:
        """There is more memory now, so forget how far batches had to be split."""
        return

    def close(self) -> None:
        return

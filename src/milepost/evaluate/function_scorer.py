"""Scoring by the user's own function, which reads its own data."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from milepost.data.identity import ignores_its_argument
from milepost.errors import ConfigError
from milepost.evaluate.evidence import Evidence
from milepost.evaluate.predictions import PredictionFile
from milepost.evaluate.scorer import EvaluationContext, Score, Scorer
from milepost.evaluate.traces import TracedFunction
from milepost.notices import warn
from milepost.run.records import Result
from milepost.spec.per_example import Mean
from milepost.spec.specs import EvalSpec
from milepost.spec.task import Task


class FunctionScorer(Scorer):
    def __init__(self, task: Task, spec: EvalSpec, device: torch.device, seed: int) -> None:
        super().__init__(task, spec, device, seed)
        assert spec.score
        self._function = spec.score if isinstance(spec.score, TracedFunction) else TracedFunction(spec.score)
        self._what, self._trace = f"the score function of `{spec.label}`", self._function.trace
        self.unseen = ["any file that the score function reads", *self._function.trace.unseen]
        signature = inspect.signature(spec.score)
        self._takes_checkpoint = "checkpoint" in signature.parameters
        try:
            signature.bind(None, **({"checkpoint": None} if self._takes_checkpoint else {}))
        except TypeError as error:
            raise ConfigError(
                f"{self._what} must take the model, and perhaps `checkpoint`: {error}. Bind any other argument, "
                "with a lambda or functools.partial."
            ) from None
        if not self._takes_checkpoint and ignores_its_argument(spec.score):
            warn(f"{self._what} never uses the model that it is given. Any other is not the checkpoint's.")

    @functools.cached_property
    def _data(self) -> str:
        return self._function.data_digest(self._seed)

    def _identity(self) -> dict[str, Any]:
        return {"score": self._trace.values, "score_data": self._data}

    def basis(self) -> dict[str, str]:
        return {"task": self._trace.digest}

    def _try(self, model: nn.Module, earlier: Callable[[], Sequence[Result]]) -> Mapping[str, Any] | None:
        """It cannot be tried on a part of its data, so a function that has given a result is not tried again."""
        if known := [result for result in earlier() if result.basis == self.basis()]:
            return known[-1].metrics
        if self._takes_checkpoint:
            return None
        return self._measure(EvaluationContext(self.spec.label, 0, model, ""), None).metrics

    def _measure(self, ctx: EvaluationContext, predictions: PredictionFile | None) -> Score:
        with self._autocast():
            more = {"checkpoint": ctx.checkpoint} if self._takes_checkpoint else {}
            given = self._function(self._runner(ctx.model), **more)
        if given is None or isinstance(given, tuple) or (isinstance(given, Mapping) and not given):
            raise ConfigError(
                f'{self._what} returned {given!r:.60}. It must name its scores, as in {{"accuracy": 0.9}}.'
            )
        named = given if isinstance(given, Mapping) else {"score": given}
        columns = {str(name): self._numbers(name, value) for name, value in named.items()}
        metrics = {name: float(values.mean(dtype=np.float64)) for name, values in columns.items()}
        self._check_rules(metrics)
        each, evidence = {name: values for name, values in columns.items() if values.ndim}, Evidence()
        for name, values in each.items():
            if len(values) <= self.spec.per_example_limit:
                evidence.add(name, metrics[name], Mean(values.astype(np.float32)))
        return Score(metrics, max(map(len, each.values()), default=0), False, evidence)

    def _numbers(self, name: Any, value: Any) -> NDArray[Any]:
        """One number, or one for each example. Those may come batch by batch, as a list of arrays."""
        try:
            if isinstance(value, list | tuple):
                values = np.concatenate([np.atleast_1d(_array(item)) for item in value])
            else:
                values = _array(value)
        except (TypeError, ValueError):
            values = np.empty(0)
        if not values.size or values.dtype.kind not in "biuf" or values.size != max(values.shape[:1], default=1):
            shown = f"of the shape {tuple(value.shape)}" if getattr(value, "ndim", 0) else f"{value!r:.60}"
            raise ConfigError(f"{self._what} gave {name!r} as {shown}, which is neither a number nor one per example")
        return values.reshape(-1 if values.size > 1 else ())


def _array(value: Any) -> NDArray[Any]:
    return value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)

"""One evaluation on several ranks: rank 0's evaluator asks, and every rank does its part."""

import contextlib
from typing import Any

import torch

from milepost.evaluate.batch_scorer import BatchScorer
from milepost.evaluate.evaluation import Evaluation
from milepost.evaluate.predictions import PredictionFile
from milepost.evaluate.scorer import EvaluationContext, Score
from milepost.run.checkpoints import Checkpoint
from milepost.runtime import randomness
from milepost.state.proof import Proof


class DistributedEvaluation(Evaluation):
    """Rank 0's evaluator uses it like any other, inside `run_on_chief`."""

    scorer: BatchScorer

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._file: PredictionFile | None = None
        self._group.jobs |= {f"score {self.name}": self._own_part, f"inherit {self.name}": super().inherit_memory}
        self._group.jobs[f"cache {self.name}"] = super().cache_data
        for model in {self.loader.trained, self.loader.model} if self._sharded else ():
            if any(map(torch.nn.parameter.is_lazy, model.parameters())):  # Shapes must be known before sharding.
                with torch.no_grad(), self.loader.bound(), randomness.borrowed():
                    self.scorer.forward(model, self.scorer.source.sample(2).batch, False)

    def inherit_memory(self) -> None:
        self._group.call_on_all(f"inherit {self.name}")

    def cache_data(self, wanted: bool) -> None:
        self._group.call_on_all(f"cache {self.name}", wanted)

    def _measure(
        self, checkpoint: Checkpoint, weights: str, file: PredictionFile | None
    ) -> tuple[Proof, EvaluationContext, Score]:
        self._file = file
        return self._group.call_on_all(f"score {self.name}", checkpoint.plain(), weights)  # type: ignore[no-any-return]

    def _own_part(self, fields: dict[str, Any], weights: str) -> tuple[Proof, EvaluationContext, Score]:
        return super()._measure(Checkpoint.from_plain(fields, self._run.store), weights, self._file)

    def _prove(self, checkpoint: Checkpoint, weights: str) -> Proof:
        group = self._group
        with contextlib.nullcontext() if self._sharded else group.agreeing():
            proof = self._load(checkpoint, weights)
        proof.mismatch = next(filter(None, group.gather(proof.mismatch)), None)
        with group.agreeing():
            proof.judge(self._config.on_mismatch)
        return proof

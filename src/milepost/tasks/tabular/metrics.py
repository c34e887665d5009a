"""Estimator's metrics, with example weights, which torchmetrics' own do not take. Their states merge across ranks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.classification import MulticlassF1Score

from milepost.spec.per_example import Choice, Mean, Overlap, Part, Ranking

Targets = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]
"""The labels, the weights, and each example's unweighted loss."""


def _ratio(top: Any, bottom: Any, otherwise: float = math.nan) -> float:
    return float(top / bottom) if bottom else otherwise


def _classified(predictions: Mapping[str, Any], targets: Targets) -> dict[str, Part]:
    labels, weights, losses = targets
    accuracy = Choice(predictions["class_ids"], labels, predictions["probabilities"].shape[1], weights)
    return {"average_loss": Mean(losses, weights), "accuracy": accuracy}


class _Weighted(Metric):
    """Keeps the weighted sums of what `terms` gives for each example."""

    sums: torch.Tensor

    def __init__(self, terms: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(terms + 2, dtype=torch.float64), "sum")

    def to(self, *arguments: Any, **settings: Any) -> Any:
        return self  # Not every device has double precision, and these are a few numbers.

    def add(self, targets: Targets, *terms: torch.Tensor) -> torch.Tensor:
        _, weights, losses = targets
        rows = torch.stack([item.cpu().double() for item in (torch.ones_like(losses), losses, *terms)])
        weights = rows[0] if weights is None else weights.cpu().double()
        self.sums = self.sums.cpu() + rows @ weights
        return weights

    def means(self) -> list[float]:
        return [_ratio(total, self.sums[0]) for total in self.sums[1:]]


class Classes(_Weighted):
    def __init__(self) -> None:
        super().__init__(1)

    def update(self, predictions: Mapping[str, Any], targets: Targets) -> None:
        self.add(targets, predictions["class_ids"] == targets[0])

    def per_example(self, predictions: Mapping[str, Any], targets: Targets) -> dict[str, Part]:
        return _classified(predictions, targets)

    def compute(self) -> dict[str, float]:
        return dict(zip(("average_loss", "accuracy"), self.means(), strict=True))


class MacroF1(MulticlassF1Score):
    def update(self, predictions: Any, targets: Any) -> None:
        super().update(predictions["class_ids"], targets[0])

    def per_example(self, predictions: Mapping[str, Any], targets: Targets) -> Overlap:
        return Overlap(predictions["class_ids"], targets[0], 0.5, average="macro")


class TwoClasses(_Weighted):
    """The areas are exact, so it keeps 12 bytes for each example."""

    rows: list[torch.Tensor]

    def __init__(self) -> None:
        super().__init__(4)
        self.add_state("rows", [], "cat")

    def update(self, predictions: Mapping[str, Any], targets: Targets) -> None:
        labels, chosen = targets[0], predictions["class_ids"]
        weights = self.add(targets, labels, chosen, labels * chosen, predictions["probabilities"][:, 1])
        # Logits rank as probabilities do, and are not rounded into ties near 0 and 1.
        self.rows.append(
            torch.stack([item.cpu().float() for item in (predictions["logits"][:, 0], labels, weights)], 1)
        )

    def per_example(self, predictions: Mapping[str, Any], targets: Targets) -> dict[str, Part]:
        chosen, (labels, weights, _) = predictions["class_ids"][:, None], targets
        return {
            **_classified(predictions, targets),
            "auc": Ranking(predictions["logits"][:, 0], labels, weights),
            "precision": Overlap(chosen, labels[:, None], 0, weights),
            "recall": Overlap(chosen, labels[:, None], 1, weights),
        }

    def compute(self) -> dict[str, float]:
        loss, positive, chosen, hit, probability = self.means()
        auc, average_precision = _areas(*torch.cat(self.rows).cpu().double().unbind(1))
        return {
            "average_loss": loss,
            "accuracy": 1 - positive - chosen + 2 * hit,
            "auc": auc,
            "auc_precision_recall": average_precision,
            "precision": _ratio(hit, chosen, 0.0),
            "recall": _ratio(hit, positive, 0.0),
            "accuracy_baseline": max(positive, 1 - positive),
            "label/mean": positive,
            "prediction/mean": probability,
        }


def _areas(scores: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> tuple[float, float]:
    """Under the ROC curve, and the average precision. Equal scores are one threshold."""
    thresholds, places = (-scores).unique(return_inverse=True)
    good, bad = (torch.zeros_like(thresholds).index_add(0, places, weights * side) for side in (labels, 1 - labels))
    found, mistaken = good.cumsum(0), bad.cumsum(0)
    precision = (found / (found + mistaken)).nan_to_num(0)
    return _ratio(bad @ (found - good / 2), found[-1] * mistaken[-1]), _ratio(good @ precision, found[-1])


class Values(_Weighted):
    def __init__(self, centre: float, outputs: int) -> None:
        """Squares are taken around `centre`, which is near the labels' mean, so that their variance is not lost."""
        super().__init__(3 + 3 * outputs)
        self.centre, self.outputs = centre, outputs

    def update(self, predictions: Mapping[str, Any], targets: Targets) -> None:
        labels = targets[0].cpu().double()
        values, around = predictions["predictions"].cpu().double().view_as(labels), labels - self.centre
        overall = (term.mean(1) for term in (labels, values, (values - labels).abs()))
        self.add(targets, *overall, *(values - labels).square().T, *around.T, *around.square().T)

    def per_example(self, predictions: Mapping[str, Any], targets: Targets) -> dict[str, Part]:
        labels, weights, losses = targets
        errors = predictions["predictions"].view_as(labels) - labels
        found: dict[str, Part] = {"average_loss": Mean(losses, weights, labels[:, 0])}
        found["mae"] = Mean(errors.abs().mean(1), weights)
        return found | ({"rmse": Mean(errors[:, 0].square(), weights, then="sqrt")} if self.outputs == 1 else {})

    def compute(self) -> dict[str, float]:
        """With several outputs, `rmse` and `r2` are the means of each one's own."""
        loss, label, prediction, distance, *rest = self.means()
        squares, first, second = torch.tensor(rest, dtype=torch.float64).view(3, -1)
        return {
            "average_loss": loss,
            "rmse": float(squares.sqrt().mean()),
            "mae": distance,
            "r2": 1 - float((squares / (second - first**2)).mean().nan_to_num(math.nan, math.nan)),
            "label/mean": label,
            "prediction/mean": prediction,
        }

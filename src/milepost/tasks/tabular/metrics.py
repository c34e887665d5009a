"""Estimator's metrics, with example weights, which torchmetrics' own do not take. Their states merge across ranks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torchmetrics import Metric

Targets = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]
"""The labels, the weights, and each example's unweighted loss."""


def _ratio(top: Any, bottom: Any, otherwise: float = math.nan) -> float:
    return float(top / bottom) if bottom else otherwise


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

    def compute(self) -> dict[str, float]:
        return dict(zip(("average_loss", "accuracy"), self.means(), strict=True))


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
    def __init__(self, centre: float) -> None:
        """Squares are taken around `centre`, which is near the labels' mean, so that their variance is not lost."""
        super().__init__(5)
        self.centre = centre

    def update(self, predictions: Mapping[str, Any], targets: Targets) -> None:
        labels = targets[0].cpu().double()
        values, around = predictions["predictions"].cpu().double().view_as(labels), labels - self.centre
        self.add(
            targets, *(term.mean(1) for term in (labels, values, (values - labels).abs(), around, around.square()))
        )

    def compute(self) -> dict[str, float]:
        square, label, prediction, distance, first, second = self.means()
        return {
            "average_loss": square,
            "rmse": math.sqrt(square),
            "mae": distance,
            "r2": 1 - _ratio(square, second - first**2),
            "label/mean": label,
            "prediction/mean": prediction,
        }

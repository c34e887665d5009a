"""Per-example values from a batch's loss, from a metric that offers them, and from torchmetrics' classifiers."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from milepost.errors import ConfigError
from milepost.spec.per_example import Choice, Mean, Overlap, Part, Ranking
from milepost.spec.task import Loss


def of_loss(loss: torch.Tensor | Loss, examples: int) -> Part | None:
    """A mean over the batch has none: nothing made from it would be the same for another batch size."""
    if not isinstance(loss, Loss):
        if not loss.ndim or len(loss) != examples or not loss.numel():
            return None
        rows = loss.reshape(examples, -1).float()
        return Mean(loss) if loss.ndim == 1 else Mean(rows.mean(1), torch.full((examples,), rows.shape[1]))
    if loss.each is None:
        return None
    if not isinstance(loss.each, tuple):
        return _checked(loss.each, examples, "a Loss's `each`")
    totals, counts = map(torch.as_tensor, loss.each)
    return _checked((torch.where(counts > 0, totals / counts, 0), counts), examples, "a Loss's `each`")


def of_metric(name: str, metric: Any, predictions: Any, targets: Any, examples: int) -> dict[str, Part]:
    """By the names that the metric's `compute` gives its scores."""
    if callable(getattr(metric, "per_example", None)):
        given = metric.per_example(predictions, targets)
        named = given if isinstance(given, Mapping) else {name: given}
        return {key: _checked(item, examples, f"per_example of the metric {name}") for key, item in named.items()}
    library = sys.modules.get("torchmetrics")
    if library and isinstance(metric, library.MetricCollection):
        members = (of_metric(key, item, predictions, targets, examples) for key, item in metric.items())
        return {key: part for parts in members for key, part in parts.items()}
    tensors = all(isinstance(item, torch.Tensor) and item.shape[:1] == (examples,) for item in (predictions, targets))
    for kind, read in _KNOWN.items() if library and tensors else ():
        known = getattr(sys.modules["torchmetrics.classification"], kind)
        if isinstance(metric, known) and type(metric).update is known.update:
            part = read(metric, predictions, targets)
            return {name: part} if part else {}
    return {}


def _checked(given: Any, examples: int, source: str) -> Part:
    if isinstance(given, Part):
        return given
    expected = (
        f"{source} must give one number for each of the {examples} examples, or a pair of such values and weights"
    )
    try:
        columns = [torch.as_tensor(item) for item in (given if isinstance(given, tuple) else [given])]
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(f"{expected}, not {given!r:.60}") from None
    if len(columns) not in (1, 2) or any(column.shape != (examples,) for column in columns):
        raise ConfigError(f"{expected}, not the shape {' and '.join(str(tuple(item.shape)) for item in columns)}")
    return Mean(*(column.float() for column in columns))  # type: ignore[arg-type]


def _probabilities(scores: torch.Tensor, *, across_classes: bool = False) -> torch.Tensor:
    """torchmetrics takes a batch for logits if anything in it lies outside 0 to 1."""
    if not scores.is_floating_point() or ((scores >= 0) & (scores <= 1)).all():
        return scores
    return scores.softmax(1) if across_classes else scores.sigmoid()


def _counted(metric: Any, targets: torch.Tensor) -> torch.Tensor | None:
    return None if metric.ignore_index is None else targets != metric.ignore_index


def _share(right: torch.Tensor, counted: torch.Tensor | None) -> Mean:
    """Of an example's pixels, tokens or labels."""
    counted = torch.ones_like(right) if counted is None else counted
    hits, counts = (item.reshape(len(right), -1).sum(1) for item in (right & counted, counted))
    return Mean(hits / counts.clamp(min=1), counts, bounded=True)


def _binary_accuracy(metric: Any, predictions: torch.Tensor, targets: torch.Tensor) -> Part | None:
    if metric.multidim_average != "global" or predictions.numel() != targets.numel():
        return None
    chosen = _probabilities(predictions) > metric.threshold if predictions.is_floating_point() else predictions
    if targets.numel() > len(targets):
        return _share(chosen.reshape(targets.shape) == targets, _counted(metric, targets))
    return Choice(chosen.flatten(), targets.flatten(), 2, _counted(metric, targets.flatten()))


def _multilabel_accuracy(metric: Any, predictions: torch.Tensor, targets: torch.Tensor) -> Part | None:
    as_one_pool = metric.average == "micro" or (metric.average == "macro" and metric.ignore_index is None)
    return _binary_accuracy(metric, predictions, targets) if as_one_pool else None


def _multiclass_accuracy(metric: Any, predictions: torch.Tensor, targets: torch.Tensor) -> Part | None:
    scored, macro = predictions.ndim > targets.ndim, metric.average == "macro"
    chosen = predictions.argmax(1) if scored else predictions
    if metric.multidim_average != "global" or metric.average in (None, "none") or chosen.shape != targets.shape:
        return None
    right = None
    if metric.top_k > 1 and scored:
        right = (predictions.topk(metric.top_k, 1).indices == targets.unsqueeze(1)).any(1)
    if targets.ndim > 1:
        return None if macro else _share(chosen == targets if right is None else right, _counted(metric, targets))
    classes = metric.num_classes or (predictions.shape[1] if scored else 0)
    return Choice(chosen, targets, classes, _counted(metric, targets), right, macro)


def _binary_auc(metric: Any, predictions: torch.Tensor, targets: torch.Tensor) -> Part | None:
    if metric.max_fpr not in (None, 1) or not predictions.numel() == targets.numel() == len(targets):
        return None
    scores, targets = _probabilities(predictions.flatten()), targets.flatten()
    if metric.thresholds is not None:
        scores = torch.bucketize(scores, metric.thresholds.sort().values, right=True)
    return Ranking(scores, targets, _counted(metric, targets))


def _multiclass_auc(metric: Any, predictions: torch.Tensor, targets: torch.Tensor) -> Part | None:
    """Whoever sets `thresholds` wants flat memory, and a score for every class and example would undo that."""
    if metric.average != "macro" or metric.thresholds is not None or targets.ndim > 1:
        return None
    return Ranking(_probabilities(predictions, across_classes=True), targets, _counted(metric, targets))


def _recall_share(metric: Any) -> float:
    if (beta := getattr(metric, "beta", None)) is not None:
        return float(beta**2 / (1 + beta**2))
    return float(any(cls.__name__.endswith("Recall") for cls in type(metric).__mro__))


def _labels_overlap(metric: Any, predictions: torch.Tensor, targets: torch.Tensor) -> Part | None:
    """Of one label or several. What is ignored is neither true nor predicted."""
    average: Any = getattr(metric, "average", "micro")
    if metric.multidim_average != "global" or predictions.numel() != targets.numel() or average in (None, "none"):
        return None
    chosen = _probabilities(predictions) > metric.threshold if predictions.is_floating_point() else predictions
    counted = torch.ones_like(targets) if (kept := _counted(metric, targets)) is None else kept
    chosen, truth = (((item.reshape(targets.shape) == 1) * counted).float() for item in (chosen, targets))
    if average != "micro":
        return Overlap(chosen, truth, _recall_share(metric), average=average) if targets.ndim == 2 else None
    chosen, truth, share = chosen.reshape(len(truth), -1), truth.reshape(len(truth), -1), _recall_share(metric)
    if truth.shape[1] == 1:
        return Overlap(chosen, truth, share)
    blend = share * truth.sum(1) + (1 - share) * chosen.sum(1)  # Pixels are many, so only their sums are kept.
    return Mean(((chosen * truth).sum(1) / blend).nan_to_num(0), blend, bounded=True)


def _classes_overlap(metric: Any, predictions: torch.Tensor, targets: torch.Tensor) -> Part | None:
    chosen = predictions.argmax(1) if predictions.ndim > targets.ndim else predictions
    if metric.top_k > 1 or metric.average in (None, "none") or not chosen.shape == targets.shape == (len(targets),):
        return None
    return Overlap(chosen, targets, _recall_share(metric), _counted(metric, targets), metric.average)


_KNOWN = {
    **{
        f"{kind}{score}": _classes_overlap if kind == "Multiclass" else _labels_overlap
        for kind in ("Binary", "Multiclass", "Multilabel")
        for score in ("FBetaScore", "Precision", "Recall")
    },
    "MulticlassAccuracy": _multiclass_accuracy,
    "BinaryAccuracy": _binary_accuracy,
    "MultilabelAccuracy": _multilabel_accuracy,
    "BinaryAUROC": _binary_auc,
    "MulticlassAUROC": _multiclass_auc,
}

"""Per-example losses, to lay training and evaluation side by side."""

import torch
from torch import nn

from milepost.data import nested
from milepost.data.base import MicroBatch
from milepost.runtime import randomness
from milepost.spec.task import Task, as_sum
from milepost.state import preserve


def per_example_losses(
    task: Task, model: nn.Module, piece: MicroBatch, device: torch.device, *, test_mode: bool
) -> list[float]:
    """One loss for each example, leaving the model as it was. A task that gives only a mean is asked one at a time."""
    with torch.no_grad(), randomness.borrowed(0, device), preserve.task_state(task), preserve.preserved(model):
        if test_mode:
            model.eval()
        batch = nested.to_device(piece.batch, device)
        loss = task.loss(model, batch)
        if isinstance(loss, torch.Tensor) and loss.ndim and len(loss) == piece.examples:
            return list(loss.reshape(piece.examples, -1).float().mean(1).tolist())
        model.eval()  # BatchNorm cannot take one example in train mode.
        alone = (nested.take(batch, index, index + 1, piece.examples) for index in range(piece.examples))
        sums = [as_sum(task.loss(model, example), 1) for example in alone]
        return [float(item.total) / (float(item.count) or 1) for item in sums]

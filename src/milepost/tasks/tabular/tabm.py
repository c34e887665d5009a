"""An ensemble of perceptrons that share their hidden layers, after TabM-mini (Gorishniy et al., 2025)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from milepost.tasks.tabular.columns import Column
from milepost.tasks.tabular.features import NUMBERS, Features
from milepost.tasks.tabular.network import Inputs, Joined, hidden_layer

MEMBERS = 8
_SMOOTH_MEMBERS = 2
"""They see each number only as it is. Pieces suit sharp steps, and let a member learn the noise of a smooth trend."""
_PIECE_WIDTH = 4
_CLIP = 3.0
_MOST_STEPS, _LEAST_EPOCHS = 2600, 20
_STEPS_BETWEEN_SAVES, _PATIENCE = 50, 8


def recipe(rows: int) -> dict[str, Any]:
    """The rate is constant and the weights are averaged, so that training can stop at any checkpoint."""
    batch = min(max(2 ** (rows // 48).bit_length(), 32), 256)
    steps = max(rows // batch, 1)
    decay = 0.1 if batch == 256 else 0.02
    every = max(round(_STEPS_BETWEEN_SAVES / steps), 1)
    return {
        "max_epochs": max(_MOST_STEPS // (steps * every) * every, _LEAST_EPOCHS),
        "save_checkpoints_epochs": every,
        "early_stopping": {"metric": "loss", "patience": _PATIENCE},
        "batch_size": batch,
        "optimizer": {"name": "muon_adamw", "lr": 6e-3, "weight_decay": decay, "fused": True},
        "schedule": {"name": "constant", "warmup_steps": 5},
        "ema_decay": 0.99,
    }


class _Pieces(nn.Module):
    """For each number, a few learnt functions that are linear between its knots, and start at zero."""

    positions: torch.Tensor
    starts: torch.Tensor
    slopes: torch.Tensor
    centres: torch.Tensor

    def __init__(self, knots: Mapping[int, Sequence[float]]) -> None:
        """By a number's position. One with fewer knots than the others has pieces of no slope."""
        super().__init__()
        starts, slopes, centres = torch.zeros(3, len(knots), max(map(len, knots.values())) - 1)
        for row, own in enumerate(knots.values()):
            edges, count = torch.tensor(own, dtype=torch.float64), len(own) - 1
            starts[row, :count], slopes[row, :count] = edges[:-1], 1 / edges.diff().clamp(min=1e-6)
            centres[row, :count] = 1 - (torch.arange(count) + 0.5) / count
        fixed = {"positions": torch.tensor(list(knots)), "starts": starts, "slopes": slopes, "centres": centres}
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor.clone(), persistent=False)
        self.weight = nn.Parameter(torch.zeros(*starts.shape, _PIECE_WIDTH))

    def forward(self, numbers: torch.Tensor) -> torch.Tensor:
        passed = ((numbers.index_select(1, self.positions)[..., None] - self.starts) * self.slopes).clamp(0, 1)
        return ((passed - self.centres).transpose(0, 1) @ self.weight).transpose(0, 1).flatten(1)


class _Dropout(nn.Dropout):
    """One mask for all members, which changes no member's expected loss. On a CPU, the draws are slow."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return values
        members = values.view(MEMBERS, -1, values.shape[1])
        return (members * super().forward(torch.ones_like(members[0]))).flatten(0, 1)


class TabM(Joined):
    """Each member scales the inputs in its own way, and has its own last layer."""

    seen: torch.Tensor

    def __init__(
        self,
        features: Features,
        columns: Sequence[Column],
        widths: Sequence[int],
        *,
        knots: Mapping[str, Sequence[float]],
        activation: Any,
        dropout: float,
        sparse: bool | None,
        mean: float,
        std: float,
    ) -> None:
        """The last of `widths` is the output's. `mean` and `std` are the label's."""
        super().__init__(features, columns, sparse)
        self.mean, self.std = mean, std
        scaled = {
            features.span(column)[0]: [(knot - column.mean) / column.std for knot in knots[column.key]]
            for column in features.numeric
            if column.key in knots
        }
        self.pieces = _Pieces(scaled) if scaled else None
        seen = torch.ones(MEMBERS, width := self.width + len(scaled) * _PIECE_WIDTH)
        seen[:_SMOOTH_MEMBERS, self.width :] = 0
        self.register_buffer("seen", seen, persistent=False)
        self.scales = nn.Parameter(torch.randint(2, seen.shape) * 2.0 - 1)
        self.layers = nn.Sequential()
        for units in widths[:-1]:
            self.layers.extend([nn.Linear(width, width := units), *hidden_layer(activation, 0), _Dropout(dropout)])
        self.heads = nn.Parameter(torch.empty(MEMBERS, width, widths[-1]).uniform_(-1, 1) * width**-0.5)
        self.biases = nn.Parameter(torch.zeros(MEMBERS, 1, widths[-1]))

    def forward(self, inputs: Inputs, *, each: bool = False) -> Any:
        """The members' mean. With `each`, also all their outputs, one member's rows after another's."""
        parts = self.parts(inputs)
        if self.plain.count:  # An outlier must not swamp the other inputs.
            numbers = parts[0].clamp(-1e4, 1e4)
            parts[0] = numbers / (1 + (numbers / _CLIP).square()).sqrt()
        if self.pieces is not None:
            parts.append(self.pieces(inputs[NUMBERS]))
        scaled = torch.cat(parts, 1) * (self.scales * self.seen)[:, None]
        hidden = self.layers(scaled.flatten(0, 1)).unflatten(0, scaled.shape[:2])  # Pruning follows only plain rows.
        outputs = (hidden @ self.heads + self.biases).float() * self.std + self.mean
        return (outputs.mean(0), outputs.flatten(0, 1)) if each else outputs.mean(0)

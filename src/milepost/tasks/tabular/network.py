"""A deep network, a linear model, or the sum of the two, over the same features."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from milepost.tasks.tabular.columns import Categorical, Column, Embedding, Indicator, Numeric, Words
from milepost.tasks.tabular.features import NUMBERS, Features

Inputs = Mapping[str, torch.Tensor]

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": functools.partial(nn.ReLU, inplace=True),
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "linear": nn.Identity,
}
_LARGE = 2**16
"""For a table with fewer values than this, a dense gradient is the quicker one."""


def _table(rows: int, width: int, sparse: bool | None) -> nn.Embedding:
    """Row 0 is no category, and stays zero."""
    sparse = rows * width >= _LARGE if sparse is None else sparse
    return nn.Embedding.from_pretrained(torch.zeros(rows + 1, width), freeze=False, padding_idx=0, sparse=sparse)  # type: ignore[no-any-return]


class _Picked(nn.Module):
    """Some of the numbers, and the ids of some categorical columns, counted on from one column to the next."""

    offsets: torch.Tensor
    positions: torch.Tensor

    def __init__(self, features: Features, columns: Sequence[Column]) -> None:
        super().__init__()
        sources = [column.source if isinstance(column, Indicator) else column for column in columns]
        categorical = [column for column in sources if isinstance(column, Categorical)]
        sizes = torch.tensor([0, *(column.size for column in categorical)])
        positions = [at for column in sources if isinstance(column, Numeric) for at in features.span(column)]
        self.names = [features.names[column] for column in categorical]
        self.categories, self.count = int(sizes.sum()), len(positions)
        self.takes_all = positions == list(range(sum(column.size for column in features.numeric)))
        self.register_buffer("offsets", sizes.cumsum(0)[:-1], persistent=False)
        self.register_buffer("positions", torch.tensor(positions, dtype=torch.long), persistent=False)

    def numbers(self, inputs: Inputs) -> torch.Tensor:
        return inputs[NUMBERS] if self.takes_all else inputs[NUMBERS].index_select(1, self.positions)

    def ids(self, inputs: Inputs) -> torch.Tensor:
        parts, offsets = [inputs[name] for name in self.names], self.offsets
        if any(part.shape[1] != 1 for part in parts):
            offsets = torch.cat([offsets[index].expand(part.shape[1]) for index, part in enumerate(parts)])
        ids = torch.cat(parts, 1)
        return torch.where(ids > 0, ids + offsets, 0)


class _Embedded(nn.Module):
    def __init__(self, name: str, column: Embedding, sparse: bool | None) -> None:
        super().__init__()
        self.name, self.combiner, self.table = (
            name,
            column.combiner,
            _table(column.source.size, column.dimension, sparse),
        )
        # Most of a text's words say nothing. They begin small and learn slowly, or they would stand in for their rows.
        spread, self.gain = (0.01, 0.2) if isinstance(column.source, Words) else (column.dimension**-0.5, 1.0)
        nn.init.trunc_normal_(self.table.weight.data[1:], 0, spread, -2 * spread, 2 * spread)
        self.requires_grad_(column.trainable)

    def forward(self, inputs: Inputs) -> torch.Tensor:
        ids = inputs[self.name]
        if ids.shape[1] == 1:
            return self.table(ids[:, 0])  # type: ignore[no-any-return]
        power = {"sum": 0.0, "mean": 1.0, "sqrtn": 0.5}[self.combiner]
        return self.table(ids).sum(1) * self.gain / (ids > 0).sum(1, keepdim=True).clamp(min=1) ** power  # type: ignore[no-any-return]


class _Applied(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.function(values)


def hidden_layer(activation: Any, dropout: float) -> list[nn.Module]:
    """What follows its linear part."""
    act = ACTIVATIONS[activation]() if isinstance(activation, str) else _Applied(activation)
    return [act, *[nn.Dropout(dropout)] * bool(dropout)]


class Joined(nn.Module):
    """The first part of a network, which makes `width` values of a row."""

    def __init__(self, features: Features, columns: Sequence[Column], sparse: bool | None) -> None:
        super().__init__()
        embedded = [column for column in columns if isinstance(column, Embedding)]
        self.plain = _Picked(features, [column for column in columns if not isinstance(column, Embedding)])
        self.embeddings = nn.ModuleList(_Embedded(features.names[item.source], item, sparse) for item in embedded)
        self.width = self.plain.count + self.plain.categories + sum(column.dimension for column in embedded)

    def parts(self, inputs: Inputs) -> list[torch.Tensor]:
        """The numbers come first."""
        parts = [self.plain.numbers(inputs)] if self.plain.count else []
        if self.plain.categories:
            ids = self.plain.ids(inputs)
            counts = torch.zeros(ids.shape[0], self.plain.categories + 1, device=ids.device)
            parts.append(counts.scatter_add(1, ids, torch.ones_like(ids, dtype=counts.dtype))[:, 1:])
        return parts + [embedding(inputs) for embedding in self.embeddings]


class Deep(Joined):
    """Each hidden layer is linear, activation, dropout and BatchNorm, ordered and initialised as in Estimator."""

    def __init__(
        self,
        features: Features,
        columns: Sequence[Column],
        widths: Sequence[int],
        *,
        activation: Any,
        dropout: float,
        batch_norm: bool,
        sparse: bool | None,
    ) -> None:
        """The last of `widths` is the output's."""
        super().__init__(features, columns, sparse)
        width, layers = self.width, list[nn.Module]()
        for index, units in enumerate(widths, 1):
            layers.append(linear := nn.Linear(width, width := units))
            nn.init.xavier_uniform_(linear.weight)
            nn.init.zeros_(linear.bias)
            if index < len(widths):
                layers += hidden_layer(activation, dropout) + [nn.BatchNorm1d(units)] * batch_norm
        self.layers = nn.Sequential(*layers)

    def forward(self, inputs: Inputs) -> torch.Tensor:
        return self.layers(torch.cat(self.parts(inputs), 1))  # type: ignore[no-any-return]


class Wide(nn.Module):
    """One weight for each number and each category, all starting at zero."""

    def __init__(self, features: Features, columns: Sequence[Column], outputs: int, sparse: bool | None) -> None:
        super().__init__()
        self.plain, self.bias = _Picked(features, columns), nn.Parameter(torch.zeros(outputs))
        self.weight = nn.Parameter(torch.zeros(self.plain.count, outputs)) if self.plain.count else None
        self.table = _table(self.plain.categories, outputs, sparse) if self.plain.categories else None

    def forward(self, inputs: Inputs) -> torch.Tensor:
        total: torch.Tensor = self.bias
        if self.weight is not None:
            total = total + self.plain.numbers(inputs) @ self.weight
        return total if self.table is None else total + self.table(self.plain.ids(inputs)).sum(1)


class Network(nn.Module):
    """It takes a dictionary of encoded features, and gives logits, or predictions in the label's own unit."""

    def __init__(self, deep: Deep | None, wide: Wide | None, mean: float, std: float) -> None:
        super().__init__()
        self.deep, self.wide, self.mean, self.std = deep, wide, mean, std

    def forward(self, inputs: Inputs) -> torch.Tensor:
        first, *rest = (part(inputs) for part in (self.deep, self.wide) if part is not None)
        total: torch.Tensor = sum(rest, first)
        return total if (self.mean, self.std) == (0, 1) else total * self.std + self.mean

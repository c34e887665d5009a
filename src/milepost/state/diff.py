"""Comparing two sets of weights."""

import math
from dataclasses import dataclass

import torch

from milepost.data.nested import gaps
from milepost.errors import ConfigError
from milepost.run.checkpoints import Checkpoint
from milepost.state.pretrained import WeightsLike, as_checkpoint, read_weights
from milepost.state.weights import describe


@dataclass(frozen=True, kw_only=True)
class TensorDiff:
    name: str
    shapes: tuple[list[int], list[int]]
    dtypes: tuple[str, str]
    largest: float
    """The largest absolute difference. Infinite for unequal shapes, and where only one side is NaN."""
    relative: float
    """The norm of the difference over the larger of the two norms."""


@dataclass(frozen=True, kw_only=True)
class Diff:
    """True if the two sides differ."""

    only_in_a: list[str]
    only_in_b: list[str]
    different: list[TensorDiff]
    """Worst first."""
    same: int

    def __bool__(self) -> bool:
        return bool(self.only_in_a or self.only_in_b or self.different)

    def __str__(self) -> str:
        lines = [
            f"only in {side}: {name}"
            for side, names in (("A", self.only_in_a), ("B", self.only_in_b))
            for name in names
        ]
        for item in self.different:
            facts = [f"{a} against {b}" for a, b in (item.shapes, item.dtypes) if a != b]
            if item.shapes[0] == item.shapes[1]:
                facts.append(f"largest difference {item.largest:.3g}, relative {item.relative:.3g}")
            lines.append(f"{item.name}: {', '.join(facts)}")
        total = self.same + len(lines)
        return "\n".join([*lines, f"{len(lines)} of {total} tensors differ" if self else f"all {total} tensors agree"])


def diff(a: WeightsLike, b: WeightsLike, *, tolerance: float = 0.0, weights: str = "auto") -> Diff:
    """Compare models, state dictionaries, checkpoints, exports, or safetensors or `.pt` files.

    A difference of at most `tolerance` counts as none, and then neither does a different dtype. `weights` chooses
    between the raw and the averaged weights of a checkpoint that has both: by default the raw ones, unless
    the other side is an export of averaged ones.
    """
    if not tolerance >= 0 or weights not in ("auto", "raw", "ema"):
        raise ConfigError(
            f"the tolerance must be 0 or more and weights auto, raw or ema, not {tolerance} and {weights!r}"
        )
    sides = [as_checkpoint(side) or side for side in (a, b)]
    sets = [set(side.fingerprints) for side in sides if isinstance(side, Checkpoint) and not side.damage]
    if weights == "auto":
        weights = "ema" if {"ema"} in sets and all("ema" in held for held in sets) else "raw"
    elif not all(weights in held for held in sets):
        raise ConfigError(f"one side holds no {weights} weights")
    left, right = (read_weights(side, weights) for side in sides)
    compared = [_compare(name, left[name], right[name], tolerance) for name in left if name in right]
    different = sorted(filter(None, compared), key=lambda item: (-item.largest, item.name))
    return Diff(
        only_in_a=sorted(left.keys() - right.keys()),
        only_in_b=sorted(right.keys() - left.keys()),
        different=different,
        same=len(compared) - len(different),
    )


def _compare(name: str, left: torch.Tensor, right: torch.Tensor, tolerance: float) -> TensorDiff | None:
    a, b = describe(left), describe(right)
    if a == b:
        return None
    largest = relative = math.inf
    if left.shape == right.shape:
        apart = gaps(left, right)
        largest = apart.max().item() if apart.numel() else 0.0
        scale = max(side.detach().cpu().double().nan_to_num(0, 0, 0).norm().item() for side in (left, right))
        relative = apart.norm().item() / scale if scale else largest
    if tolerance and largest <= tolerance:
        return None
    shapes, dtypes = (a["shape"], b["shape"]), (a["dtype"], b["dtype"])
    return TensorDiff(name=name, shapes=shapes, dtypes=dtypes, largest=largest, relative=relative)

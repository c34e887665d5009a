"""What to do to a model, and to which of its layers."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt
from torch import nn

from milepost.errors import ConfigError, SettingError, near_miss, some
from milepost.settings import Count, Location, NonNegative, Positive, Settings
from milepost.spec.task import Task
from milepost.state.warm_start import matches

Ratio = Annotated[float, Gt(0), Lt(1)]
Share = Annotated[float, Ge(0), Le(1)]

WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


@dataclass(frozen=True, kw_only=True)
class _OnLayers(Settings):
    layers: Sequence[str] = ()
    """Names of modules, or patterns such as `net.layer3.*`. By default, every convolution and linear layer."""
    keep: Sequence[str] = ()
    """Likewise, the layers to leave alone."""

    def chosen(self, model: nn.Module, key: str) -> dict[str, Any]:
        """`key` is this group's name, for errors."""
        wanted = matching(model, self.layers or ["*"], f"{key}.layers")
        kept = matching(model, self.keep, f"{key}.keep")
        if not (found := {name: layer for name, layer in wanted.items() if name not in kept}):
            raise ConfigError(f"slim.{key}.keep leaves no layer")
        return found


def matching(model: nn.Module, patterns: Sequence[str], key: str) -> dict[str, Any]:
    """The convolutions and linear layers that the patterns name, or that lie in the modules that they name."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, WEIGHTED)}
    found = set()
    for pattern in patterns:
        if not (own := [name for name in layers if matches(name, pattern)]):
            hint = near_miss(pattern, layers) or f"The model has: {some(layers, 12) or 'none'}."
            raise ConfigError(f"slim.{key} has {pattern!r:.80}, which names no convolution or linear layer. {hint}")
        found.update(own)
    return {name: layer for name, layer in layers.items() if name in found}


@dataclass(frozen=True)
class Prune(_OnLayers):
    """Remove whole channels before the first step, so that the tensors shrink."""

    ratio: Ratio = 0.3
    """The share of each layer's output channels. Most layers lose inputs too, and so more of their weights."""
    _: KW_ONLY
    criterion: Literal["l1", "fpgm"] = "l1"
    ratios: dict[str, Ratio] = field(default_factory=dict)
    """Other ratios, by pattern."""
    round_to: Count | None = None
    """Leave a multiple of this many channels."""


@dataclass(frozen=True)
class Sparsify(_OnLayers):
    """Set ever more of each layer's smallest weights to zero, along a cubic curve."""

    ratio: Ratio = 0.75
    _: KW_ONLY
    initial_ratio: Share = 0.0
    start: Share = 0.0
    end: Share = 0.6
    """These two are shares of the run's length. What follows `end` only tunes."""
    rounds: Count = 50
    pointwise_only: bool = False
    """Only convolutions of size 1."""

    def check(self) -> None:
        if self.initial_ratio > self.ratio:
            raise SettingError("initial_ratio", f"must be at most the ratio of {self.ratio:g}")
        if self.start > self.end:
            raise SettingError("start", f"must be at most the end of {self.end:g}")


@dataclass(frozen=True)
class Quantize(_OnLayers):
    """Store weights and activations in 8 bits: `qat` trains with the rounding, and `ptq` calibrates afterwards."""

    method: Literal["qat", "ptq"] = "qat"
    _: KW_ONLY
    batches: Count = 32
    """For `ptq`: the training batches that it calibrates on."""

    def check(self) -> None:
        if self.method == "ptq" and (self.layers or self.keep):
            raise SettingError("method", "must be qat to choose layers", "ptq works on the exported graph, as a whole.")


@dataclass(frozen=True)
class Distill(Settings):
    """Learn from a teacher's outputs, or from its feature maps, beside the labels."""

    teacher: Location
    """A run, a checkpoint or an export."""
    _: KW_ONLY
    weight: Share = 0.5
    """The teacher's logits get this share of the loss, and the labels the rest."""
    temperature: Positive = 4.0
    loss: Literal["auto", "kl", "mse"] = "auto"
    features: Sequence[str] | None = None
    """Modules whose outputs are compared, as `name` or `student=teacher`. For a detector, its pyramid."""
    feature_weight: NonNegative = 1.0
    teacher_task: Task | None = None
    """For a teacher of your own code. By default, the task that is being slimmed."""
    teacher_config: Location | None = None
    """The same in a config file: the config that trained the teacher."""

    def plain(self, *without: str) -> dict[str, Any]:
        return super().plain("teacher_task", *without)


@dataclass(frozen=True, kw_only=True)
class Slim(Settings):
    original: Location | None = None
    """The run, checkpoint or export whose weights to start from, and to compare with at the end."""
    prune: Prune | None = None
    sparsify: Sparsify | None = None
    quantize: Quantize | None = None
    distill: Distill | None = None

    def check(self) -> None:
        if not (self.prune or self.sparsify or self.quantize or self.distill):
            raise SettingError("prune", "or sparsify, quantize or distill is required")

    @property
    def qat(self) -> Quantize | None:
        return self.quantize if self.quantize and self.quantize.method == "qat" else None

    @property
    def ptq(self) -> Quantize | None:
        return self.quantize if self.quantize and self.quantize.method == "ptq" else None

    @classmethod
    def recorded(cls, description: Mapping[str, Any]) -> "Slim | None":
        """From a checkpoint's description of its task."""
        return cls.from_mapping(description["slim"]) if description.get("slim") else None

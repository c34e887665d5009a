"""The adapter for any detector that behaves as torchvision's do: losses in train mode, and boxes in test mode."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from milepost.errors import ConfigError
from milepost.spec.serving import replaced
from milepost.tasks.detection.detector import Detector, Found, Graph, Losses, Target, is_taught

_PARTS = "torchvision.models.detection."


class Torchvision(Detector):
    def __init__(self, net: Any, first_label: int, shared: Sequence[str] = ()) -> None:
        """`shared` names the parts that give the same for the losses as for the boxes, and so need to run only once."""
        super().__init__()
        self.net, self.first_label, self.shared = net, first_label, shared

    def forward(self, images: Sequence[torch.Tensor]) -> list[Found]:
        """One image at a time. In a batch, the padding that its neighbours cause would change an image's boxes."""
        found = [self.net([image / 255])[0] for image in images]
        return [{**each, "labels": each["labels"] - self.first_label} for each in found]

    def losses(self, images: Sequence[torch.Tensor], targets: Sequence[Target]) -> Losses:
        own = []
        for target in targets:
            taught = is_taught(target)
            own.append({"boxes": target["boxes"][taught], "labels": target["labels"][taught] + self.first_label})
        with contextlib.nullcontext() if self.training else self._giving_losses():
            losses = self.net([image / 255 for image in images], own)
        if not isinstance(losses, Mapping):
            raise ConfigError("in train mode a detector must take (images, targets), and return a dictionary of losses")
        return dict(losses)

    @contextlib.contextmanager
    def _giving_losses(self) -> Iterator[None]:
        """Train mode for the detector itself and for torchvision's parts of one. Every layer stays in test mode."""
        parts = (module for module in self.net.modules() if type(module).__module__.startswith(_PARTS))
        directing = list(dict.fromkeys([self.net, *parts]))
        before = [module.training for module in directing]
        try:
            for module in directing:
                module.training = True
            yield
        finally:
            for module, training in zip(directing, before, strict=True):
                module.training = training

    def scored(self, images: Sequence[torch.Tensor], targets: Sequence[Target]) -> list[tuple[Losses, Found]]:
        return list(map(self._both, images, targets))

    def _both(self, image: torch.Tensor, target: Target) -> tuple[Losses, Found]:
        with contextlib.ExitStack() as stack:
            for part in map(self.net.get_submodule, self.shared):
                stack.enter_context(_run_once(part))
            found = self([image])[0]
            return self.losses([image], [target]), found

    def raw(self, image: torch.Tensor, boxes: torch.Tensor) -> Any:
        pixels = self.net.transform([image / 255])[0]
        maps = self.net.backbone(pixels.tensors)
        if hasattr(self.net, "head"):
            return self.net.head(list(maps.values()))
        heads = self.net.roi_heads
        pooled = heads.box_roi_pool(
            maps, [torch.cat([boxes[:16], boxes.new_tensor([[0, 0, 32, 32]])])], pixels.image_sizes
        )
        return self.net.rpn.head(list(maps.values())), heads.box_predictor(heads.box_head(pooled))

    def graph(self, image: torch.Tensor) -> Graph:
        from milepost.tasks.detection.whole import Whole

        return Whole(self.net, self.first_label, image)


def _run_once(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    outputs: list[Any] = []

    def forward(*arguments: Any) -> Any:
        if not outputs:
            outputs.append(type(module).forward(module, *arguments))
        return outputs[0]

    return replaced(module, forward=forward)

"""Square images, mirrored and moved at random. Each draws for itself, and a batch's pixels are then moved at once."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset, default_collate

from milepost.data.identity import digest_data

_SHARES = {"crop": 8, "shift": 16}
"""An image moves by up to its side over this."""


class Augmented:
    def __init__(self, dataset: Any, steps: Sequence[str], size: int) -> None:
        self._dataset, self._flips, self._size = dataset, "flip" in steps, size
        self._margin = max((max(size // share, 1) for step, share in _SHARES.items() if step in steps), default=0)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, targets = self.assemble_batch([self.draw_example(index)])
        return pixels[0], targets[0]

    def draw_example(self, index: int) -> list[int]:
        flip = self._flips and torch.rand(()).item() < 0.5
        return [index, flip, *(torch.randint(2 * self._margin + 1, (2,)).tolist() if self._margin else (0, 0))]

    def assemble_batch(self, draws: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        indices, flips, tops, lefts = torch.tensor(draws).unbind(1)
        if isinstance(self._dataset, TensorDataset):
            pixels, targets = self._dataset[indices]
        else:
            pixels, targets = default_collate([self._dataset[index] for index in indices.tolist()])
        mirrored = flips.nonzero()[:, 0]
        pixels[mirrored] = pixels[mirrored].flip(-1)
        windows = F.pad(pixels, [self._margin] * 4).unfold(2, self._size, 1).unfold(3, self._size, 1)
        return [windows[torch.arange(len(draws)), :, tops, lefts].contiguous(), targets]

    def fingerprint(self) -> str:
        own = getattr(self._dataset, "fingerprint", None)
        return str(own()) if own else digest_data([self._dataset.tensors])

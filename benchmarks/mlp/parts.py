"""What every PyTorch way has in common."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mlp import BATCH, EVALUATED


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=1e-3)


def accuracy():
    from torchmetrics.classification import MulticlassAccuracy

    return MulticlassAccuracy(10, average="micro")


def examples(count):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, 64, generator=generator), torch.randint(10, (count,), generator=generator))


def training_loader(steps, device="cpu"):
    return DataLoader(examples(steps * BATCH), BATCH, shuffle=True, pin_memory=device == "cuda")


def evaluation_loader():
    return DataLoader(examples(EVALUATED), EVALUATED)

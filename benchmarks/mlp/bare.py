import os

import torch
import torch.nn.functional as F

from mlp import BATCH, CHECKPOINTS, EVALUATED, parts


def _loop(batches, after_step, device):
    model = parts.network().to(device)
    optimizer = parts.adam(model)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        after_step()


def _moved(batches, device):
    return batches if device == "cpu" else ([part.to(device, non_blocking=True) for part in pair] for pair in batches)


def train(folder, steps, after_step, device="cpu"):
    x, y = parts.examples(steps * BATCH).tensors
    _loop(_moved(((x[rows], y[rows]) for rows in torch.randperm(len(y)).split(BATCH)), device), after_step, device)


def train_with_a_loader(folder, steps, after_step, device="cpu"):
    _loop(_moved(parts.training_loader(steps, device), device), after_step, device)


def evaluator(folder):
    os.makedirs(folder)
    for index in range(CHECKPOINTS):
        torch.save(parts.network().state_dict(), f"{folder}/{index}.pt")
    model, (x, y) = parts.network().eval(), parts.examples(EVALUATED).tensors

    @torch.no_grad()
    def evaluate(index):
        model.load_state_dict(torch.load(f"{folder}/{index}.pt"))
        logits = model(x)
        return F.cross_entropy(logits, y).item(), (logits.argmax(1) == y).float().mean().item()

    return evaluate

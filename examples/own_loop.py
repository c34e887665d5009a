"""A CNN on Fashion-MNIST, by Zalando Research. `plain_loop.py` is plain PyTorch, and `own_loop.py` adds a Session.

On Debian and Ubuntu: apt-get install dataset-fashion-mnist
Elsewhere, get the four IDX files from github.com/zalandoresearch/fashion-mnist, and give their folder as an argument.
"""

import gzip
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import milepost as mp

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
device = "cuda" if torch.cuda.is_available() else "cpu"


def read(file, header):
    return torch.frombuffer(bytearray(gzip.decompress((folder / file).read_bytes())[header:]), dtype=torch.uint8)


def fashion(split):
    images, labels = read(f"{split}-images-idx3-ubyte.gz", 16), read(f"{split}-labels-idx1-ubyte.gz", 8)
    return TensorDataset(images.view(-1, 1, 28, 28) / 255, labels.long())


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


def train(batches):
    model.train()
    for x, y in batches:
        adam.zero_grad()
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        adam.step()
        session.log(loss=loss)


@torch.no_grad()
def test(model):
    model.eval()
    return {"accuracy": torch.cat([model(x.to(device)).argmax(1).cpu() == y for x, y in test_loader])}


torch.manual_seed(0)
train_loader, test_loader = DataLoader(fashion("train"), 64, shuffle=True), DataLoader(fashion("t10k"), 500)
head = nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
model = nn.Sequential(block(1, 16), block(16, 32), *head).to(device)
adam = torch.optim.Adam(model.parameters(), lr=2e-3)
decay = torch.optim.lr_scheduler.StepLR(adam, step_size=1, gamma=0.4)

run = mp.RunConfig("runs/own_loop", save_checkpoints_epochs=1)
with mp.Session(run, model, state={"adam": adam, "decay": decay}, evaluate=mp.EvalSpec(score=test)) as session:
    for _ in session.epochs(3):
        train(session.batches(train_loader))
        decay.step()

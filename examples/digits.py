"""Your own task. Run it with `python examples/digits.py` or `milepost train examples/digits.py`."""

import torch
import torch.nn.functional as F
import torchmetrics
from sklearn.datasets import load_digits

import milepost as mp


class Digits(mp.Task):
    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

    def build_optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=3e-3)

    def loss(self, model, batch):
        x, y = batch
        return F.cross_entropy(model(x), y, reduction="none")

    def build_metrics(self):
        return {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=10)}


def experiment():
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    held_out = torch.arange(len(y)) % 5 == 0
    config = mp.RunConfig(model_dir="runs/digits-mlp", save_checkpoints_steps=100)
    return (
        mp.Estimator(Digits(), config=config),
        mp.TrainSpec(lambda: mp.Batches((x[~held_out], y[~held_out]), batch_size=32, shuffle=True), max_steps=1000),
        mp.EvalSpec(
            lambda: mp.Batches((x[held_out], y[held_out]), batch_size=256),
            name="val",
            exporters=[mp.BestExporter("best", metric="accuracy", mode="max")],
        ),
    )


if __name__ == "__main__":
    metrics, exports = mp.train_and_evaluate(*experiment())
    print(metrics, exports)

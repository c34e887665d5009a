"""What the probe adds to a save and to an evaluation, against one forward pass of its batch."""

import statistics

import torch
import torch.nn.functional as F
import torchvision

import milepost as mp
from milepost.run.locate import locate
from milepost.state import probe
from milepost.state.proof import CheckpointLoader, Proof, replay
from milepost.state.snapshot import Snapshot, Staging
from milepost.state.tensor_files import read_state
from milepost.state.weights import fingerprint, weights_of

from timing import arguments, duration, fresh, interleaved, ratio, scratch, table, timed

CPU = torch.device("cpu")


def transformer():
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return torch.nn.Sequential(encoder, torch.nn.Flatten(), torch.nn.Linear(128 * 256, 10))


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))


MODELS = {
    "ResNet-18, 224 pixels": (torchvision.models.resnet18, (3, 224, 224)),
    "Transformer, 4 layers of 256, 128 tokens": (transformer, (128, 256)),
    "64-128-10 MLP": (mlp, (64,)),
}


class Classify(mp.Task):
    def __init__(self, build):
        self.build = build

    def build_model(self):
        return self.build()

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def measure(folder, build, shape, rounds):
    task, data = Classify(build), (torch.randn(4, *shape), torch.arange(4))
    mp.Estimator(task, mp.RunConfig(folder, device="cpu")).train(lambda: mp.Batches(data, 4), 1)
    checkpoint, loader = locate(folder), CheckpointLoader(task, CPU, 0)
    proof: Proof = loader.load(checkpoint)
    model, recipe, snapshot = loader.model, read_state(checkpoint, probe.PART), Snapshot(Staging())

    def forward():
        with torch.no_grad():
            task.loss(model, data)

    def at_a_save():
        reading = probe.run(task, model, recipe, CPU, proof.tensors)
        snapshot.add_state(probe.PART, {**recipe, "raw": reading}, lenient=True)

    def at_an_evaluation():
        assert replay(task, model, CPU, read_state(checkpoint, probe.PART), proof) is None

    def hashes():
        checkpoint.verify("model.safetensors")
        fingerprint(weights_of(model))

    works = (forward, at_a_save, at_an_evaluation, hashes)
    base, *others = interleaved({work: lambda work=work: timed(work) for work in works}, rounds).values()
    return [duration(statistics.median(base)), *(ratio(found, base) for found in others)]


if __name__ == "__main__":
    rounds = 1 if arguments(__doc__).quick else 21
    with scratch() as folder:
        rows = [[name, *measure(fresh(folder), *model, rounds)] for name, model in MODELS.items()]
    header = ["Model", "Forward pass", "Probe at a save", "Probe at an evaluation", "Checksum and fingerprint"]
    table(__doc__, header, rows)

"""A backlog of checkpoints of the `images` task's CNN, on a folder of JPEG files."""

import functools
import math
import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import milepost as mp
from milepost.tasks.images import ImageClassification

from timing import arguments, fresh, interleaved, report, scratch, timed

BATCH, SIZE, CLASSES = 256, 32, "abcd"


def photographs(folder, count):
    """Of ImageNet's usual 500 x 375 pixels, with detail at every scale, so that they compress as photographs do."""
    generator = np.random.default_rng(0)

    def layer(side):
        noise = Image.fromarray(generator.integers(256, size=(side, side, 3), dtype=np.uint8))
        return np.asarray(noise.resize((1000, 750), Image.Resampling.BICUBIC), np.float32) / side**0.3

    whole = sum(layer(2**power) for power in range(2, 10))
    whole = Image.fromarray(np.clip((whole - whole.mean()) / whole.std() * 50 + 128, 0, 255).astype(np.uint8))
    for index in range(count):
        left, top = generator.integers((500, 375)).tolist()
        Path(folder, name := CLASSES[index % len(CLASSES)]).mkdir(parents=True, exist_ok=True)
        whole.crop((left, top, left + 500, top + 375)).save(Path(folder, name, f"{index}.jpg"), quality=90)
    return sum(file.stat().st_size for file in Path(folder).rglob("*.jpg")) / count


def folder_of(task, images):
    """torchvision's dataset, since the task's own keeps decoded pixels and would hide what the batch cache does."""
    return ImageFolder(images, v2.Compose([v2.Resize((task.size, task.size)), v2.PILToTensor()]))


@torch.no_grad()
def in_a_loop(task, images, run, workers):
    model, dataset, losses = task.build_model().eval(), folder_of(task, images), []
    loader = DataLoader(dataset, BATCH, num_workers=workers, persistent_workers=workers > 0)
    for checkpoint in mp.status(run)["checkpoints"]:
        model.load_state_dict(load_file(f"{checkpoint['path']}/model.safetensors"))
        losses.append(sum(F.cross_entropy(model(x), y, reduction="sum").item() for x, y in loader) / len(dataset))
    return losses


def with_milepost(task, images, run, **settings):
    spec = mp.EvalSpec(lambda: mp.Batches(folder_of(task, images), BATCH), **settings)
    results = mp.evaluate_run(mp.Estimator(task, mp.RunConfig(run, device="cpu", keep_checkpoint_max=None)), spec)
    return [result.metrics["loss"] for result in results["eval"]]


def race(folder, images, checkpoints, rounds):
    task, losses = ImageClassification(classes=list(CLASSES), size=SIZE), {}
    config = mp.RunConfig(trained := fresh(folder), device="cpu", save_checkpoints_steps=1, keep_checkpoint_max=None)
    mp.Estimator(task, config).train(lambda: mp.Batches(task.read_data(images, "train"), 8, shuffle=True), checkpoints)

    def contender(name, function, **settings):
        run = shutil.copytree(trained, fresh(folder))
        return timed(lambda: losses.update({name: function(task, images, run, **settings)}))

    ways = {
        "Milepost": (with_milepost, {}),
        "Milepost with `cache_limit=0`": (with_milepost, {"cache_limit": 0}),
        "Load and evaluate in a loop": (in_a_loop, {"workers": 0}),
        "The same with two loader workers": (in_a_loop, {"workers": 2}),
    }
    contenders = {name: functools.partial(contender, name, way, **more) for name, (way, more) in ways.items()}
    contender("Milepost", with_milepost)  # Warms up.
    times = interleaved(contenders, rounds, warm_up=0)
    ours, uncached, *theirs = (losses[name] for name in ways)
    assert len(ours) == checkpoints and ours == uncached
    assert all(math.isclose(a, b, rel_tol=1e-5) for other in theirs for a, b in zip(ours, other, strict=True))
    return times


if __name__ == "__main__":
    given = arguments(__doc__)
    count, checkpoints = (64, 3) if given.quick else (400, 20)
    with scratch() as folder:
        mean = photographs(images := fresh(folder), count)
        title = f"{checkpoints} checkpoints on {count} JPEG files of {mean / 1000:.0f} kB, read at {SIZE} pixels."
        report(title, race(folder, images, checkpoints, 1 if given.quick else 3))

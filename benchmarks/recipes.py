"""Whole runs of the examples' recipes, in Milepost and in Lightning. BCCD needs MILEPOST_DATA.

Each recipe gets two rounds, and as many more as fit into --minutes. --workers is for Milepost on BCCD.
"""

import functools
import os
import shutil
import sys
import time

import milepost as mp
from milepost.config.load import load_experiment

import recipes_lightning
from timing import HERE, arguments, fresh, interleaved, report, scratch, show

FASHION, BCCD = (HERE.parent / "examples" / name for name in ("fashion_mnist.yaml", "bccd.yaml"))
# Three eighths of the example's resolution, and no download, so that several rounds fit into minutes.
SMALL_BCCD = "task.size=108 task.max_size=144 task.scales=[96] task.pretrained=false train.ema_decay=null"
# Networks whose recipes have one optimizer, which is all that Lightning's automatic optimization takes.
FIRST_CNN, FCOS = ["task.width=null"], ["task.model=fcos", "task.strides=null", "task.nms_threshold=0.6"]


def with_milepost(experiment, folder):
    metrics, _ = mp.train_and_evaluate(
        mp.Estimator(experiment.task, experiment.config), experiment.train_spec, experiment.eval_specs
    )
    return next(iter(metrics.values()))


WAYS = {
    "Milepost": with_milepost,
    "Lightning": functools.partial(recipes_lightning.run, tuned=False),
    "Lightning, with channels-last and a fused optimizer": functools.partial(recipes_lightning.run, tuned=True),
}


def race(title, folder, config, overrides, metric, given):
    """Each run reads the config and the data, trains, saves and evaluates."""
    scores = {name: [] for name in WAYS}

    def contender(name, *more):
        place, began = fresh(folder), time.perf_counter()
        metrics = WAYS[name](load_experiment(config, [*overrides, *more], model_dir=place), place)
        took = time.perf_counter() - began
        scores[name].append(metrics[metric])
        shutil.rmtree(place)
        return took

    for name in () if given.quick else WAYS:
        contender(name, "train.max_steps=2", "eval.steps=1")  # Warms up.
        scores[name].clear()
    contenders = {name: functools.partial(contender, name) for name in WAYS}
    times = interleaved(contenders, 1 if given.quick else 2, warm_up=0, secs=60 * given.minutes * (not given.quick))
    lowest = {name: f"{min(own):.3f}" for name, own in scores.items()}
    report(f"{title} Rounds: {len(scores['Milepost'])}.", times, **{f"Lowest {metric}": lowest})


if __name__ == "__main__":
    given = arguments(__doc__, only="", epochs=2, minutes=3.5, workers=0, device="cpu")
    if given.only not in ("", "fashion", "bccd"):
        sys.exit("--only takes fashion or bccd")
    common = [f"run.device={given.device}", *["eval.steps=1"] * given.quick]
    with scratch(peers=True) as folder:
        if given.only != "bccd":
            limits = [f"train.max_epochs={given.epochs}", *["train.max_steps=30"] * given.quick]
            title = f"Fashion-MNIST for {'30 steps' if given.quick else f'{given.epochs} epochs'}."
            race(title, folder, FASHION, [*common, *FIRST_CNN, *limits], "accuracy", given)
        if given.only != "fashion" and "MILEPOST_DATA" not in os.environ:
            show("BCCD is left out, since MILEPOST_DATA is not set. examples/bccd.yaml says where to get it.")
        elif given.only != "fashion":
            steps = 5 if given.quick else 200
            overrides = [*common, *SMALL_BCCD.split(), f"train.workers={given.workers}", f"train.max_steps={steps}"]
            race(f"BCCD for {steps} steps.", folder, BCCD, [*FCOS, *overrides], "AP50", given)

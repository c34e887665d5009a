"""One small job, written for each tool as its own documentation recommends: a 64-128-10 MLP under Adam.

Each module has `train(folder, steps, after_step, device)`, which takes one epoch of that many steps and logs at least
every 100 of them. `evaluator(folder)` saves `CHECKPOINTS`, and returns a function that loads and scores one by its
index. A module imports only what its own job needs, since `start.py` times that too.
"""

import importlib

BATCH, EVALUATED, CHECKPOINTS, LOG_STEPS, WARM_UP = 32, 256, 5, 100, 50

PEERS = {"Ignite": "with_ignite", "Hugging Face Trainer": "with_trainer", "Lightning": "with_lightning"}


def way(module):
    return importlib.import_module(f"mlp.{module}")


def pace(times):
    """Seconds for a step, from the clock after each."""
    return (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)

"""A pipeline config's `optimizer`."""

import math
from typing import Any

from milepost.config.foreign.keys import Keys
from milepost.config.foreign.nearest import share


def optimizer_of(section: Keys, weight_decay: float | None) -> dict[str, Any]:
    """The settings of `train` that it decides. The defaults are those of TF's protos."""
    chosen = [(name, keys) for name, keys in section.children().items() if name.endswith("_optimizer")]
    if not chosen:
        section.substitute("none is chosen, so the task's own optimizer and schedule are used")
        return {}
    name, keys = chosen[0]
    optimizer: dict[str, Any]
    if name == "momentum_optimizer":
        optimizer = {"name": "sgd", "momentum": keys["momentum_optimizer_value"].take(float, 0.9)}
    elif name == "adam_optimizer":
        optimizer = {"name": "adam", "eps": keys["epsilon"].take(float, 1e-8)}
    elif name == "rms_prop_optimizer":
        optimizer = {
            "name": "rmsprop",
            "momentum": keys["momentum_optimizer_value"].take(float, 0.9),
            "alpha": keys["decay"].take(float, 0.9),
            "eps": math.sqrt(abs(keys["epsilon"].take(float, 1.0))),  # TF adds it under the root, and torch outside.
        }
    else:
        raise keys.wrong("is none of momentum_optimizer, adam_optimizer and rms_prop_optimizer")
    rate, schedule = _schedule(keys["learning_rate"])
    averaged = section["use_moving_average"].take(bool, True)
    return {
        "optimizer": {"name": optimizer["name"], "lr": rate, **optimizer, "weight_decay": weight_decay},
        "schedule": schedule,
        "ema_decay": section["moving_average_decay"].take(float, 0.9999) if averaged else None,
    }


def _schedule(section: Keys) -> tuple[float, dict[str, Any]]:
    name, keys = section.only()
    if name in ("", "constant_learning_rate"):
        return keys["learning_rate"].take(float, 0.002), {"name": "constant"}
    if name == "cosine_decay_learning_rate":
        rate = keys["learning_rate_base"].take(float, 0.002)
        warmup = _warmup(keys["warmup_steps"].take(int, 10_000), keys["warmup_learning_rate"].take(float, 2e-4), rate)
        return rate, {"name": "cosine", "period": keys["total_steps"].take(int, 4_000_000), **warmup}
    if name == "manual_step_learning_rate":
        return _manual(keys)
    if name == "exponential_decay_learning_rate":
        return _exponential(keys)
    raise keys.wrong("is none of the constant, cosine_decay, manual_step and exponential_decay learning rates")


def _warmup(steps: int, first: float, rate: float) -> dict[str, Any]:
    return {"warmup_steps": steps, "warmup_start": min(share(first, rate), 1.0)} if steps else {}


def _manual(keys: Keys) -> tuple[float, dict[str, Any]]:
    rate = keys["initial_learning_rate"].take(float, 0.002)
    changes = [
        (item["step"].take(int, 0), item["learning_rate"].take(float, 0.002)) for item in keys["schedule"].each()
    ]
    warmup = {}
    # Older configs name the first rate a second time, at step 0.
    if changes and (keys["warmup"].take(bool, False) or not changes[0][0]):
        first, (steps, rate) = rate, changes.pop(0)
        warmup = _warmup(steps, first, rate)
    if not changes:
        return rate, {"name": "constant", **warmup}
    milestones, levels = [step for step, _ in changes], [share(later, rate) for _, later in changes]
    return rate, {"name": "step", "milestones": milestones, "levels": levels, **warmup}


def _exponential(keys: Keys) -> tuple[float, dict[str, Any]]:
    rate, factor = keys["initial_learning_rate"].take(float, 0.002), keys["decay_factor"].take(float, 0.95)
    period, burn_in = keys["decay_steps"].take(int, 4_000_000), keys["burnin_steps"].take(int, 0)
    warmup = _warmup(burn_in, keys["burnin_learning_rate"].take(float, 0.0), rate)
    if burn_in:
        keys["burnin_steps"].substitute("a linear warm-up")
    if factor == 1:
        return rate, {"name": "constant", **warmup}
    if not keys["staircase"].take(bool, True) and period > 0 and factor > 0:
        period, factor = 1, factor ** (1 / period)
    floor = share(keys["min_learning_rate"].take(float, 0.0), rate) or None
    return rate, {"name": "exponential", "period": period, "factor": factor, "final_factor": floor, **warmup}

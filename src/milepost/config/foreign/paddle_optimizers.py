"""A PaddleDetection config's `OptimizerBuilder` and `LearningRate`. The defaults are Paddle's."""

import math
from typing import Any

from milepost.config.foreign.keys import Keys
from milepost.config.foreign.nearest import share


def optimizer_of(builder: Keys, rates: Keys) -> dict[str, Any]:
    """The settings of `train` that they decide."""
    if not builder and not rates:
        builder.substitute("there is none, so the task's own optimizer and schedule are used")
        return {}
    rate, schedule = schedule_of(rates)
    optimizer = _optimizer(builder["optimizer"])
    optimizer.setdefault("weight_decay", _regularizer(builder["regularizer"]))
    return {
        "optimizer": {"name": optimizer["name"], "lr": rate, **optimizer},
        "schedule": schedule,
        "clip_norm": builder["clip_grad_by_norm"].take(float),
        "clip_value": builder["clip_grad_by_value"].take(float),
    }


def _optimizer(keys: Keys) -> dict[str, Any]:
    kind = keys["type"].take(str, "Momentum")
    if kind == "SGD":
        return {"name": "sgd"}
    if kind == "Momentum":
        momentum, nesterov = keys["momentum"].take(float, 0.9), keys["use_nesterov"].take(bool)
        return {"name": "sgd", "momentum": momentum, "nesterov": nesterov}
    if kind == "RMSProp":
        return {
            "name": "rmsprop",
            "momentum": keys["momentum"].take(float),
            "alpha": keys["rho"].take(float, 0.95),
            "eps": math.sqrt(abs(keys["epsilon"].take(float, 1e-6))),  # Paddle adds it under the root.
        }
    if kind not in ("Adam", "AdamW"):
        keys["type"].substitute(f"AdamW for {kind:.80}, with one rate for all layers")
    betas = keys["betas"].take_all(float) or [keys["beta1"].take(float, 0.9), keys["beta2"].take(float, 0.999)]
    if kind == "Adam":
        return {"name": "adam", "betas": betas, "eps": keys["epsilon"].take(float)}
    decay = keys["weight_decay"].take(float, 0.01)
    return {"name": "adamw", "betas": betas, "eps": keys["epsilon"].take(float), "weight_decay": decay}


def _regularizer(keys: Keys) -> float | None:
    if keys.node is None:
        return 1e-4
    if not keys.raw:
        keys.accept()
        return None
    if (kind := keys["type"].take(str, "L2")) != "L2":
        keys.substitute(f"L2 for {kind}")
    return keys["factor"].take(float, 1e-4)


def schedule_of(rates: Keys) -> tuple[float, dict[str, Any]]:
    rate = rates["base_lr"].take(float, 0.01)
    decay: dict[str, Any] = {"name": "constant"}
    warmup: dict[str, Any] = {}
    warms = True
    for keys in rates["schedulers"].each():
        name = keys["name"].require(str)
        warms = keys["use_warmup"].take(bool, True) and warms
        if name.endswith("Warmup"):
            warmup = _warmup(name, keys)
        elif name == "PiecewiseDecay":
            rate, decay = _piecewise(keys, rate)
        elif name == "ExpDecay":
            decay = {"name": "exponential", "unit": "epochs", "period": 1, "factor": keys["gamma"].take(float, 0.95)}
        else:
            if name != "CosineDecay":
                keys.substitute(f"a cosine decay for {name}")
            period, floor = keys["max_epochs"].take(int), keys["min_lr_ratio"].take(float)
            decay = {"name": "cosine", "unit": "epochs", "period": period, "final_factor": floor}
    if not rates["schedulers"]:
        rates["schedulers"].substitute("there are none, so the rate is constant")
    return rate, decay | (warmup if warms else {})


def _warmup(name: str, keys: Keys) -> dict[str, Any]:
    if name != "LinearWarmup":
        keys.substitute(f"a linear warm-up for {name}")
    start = {"warmup_start": share(keys["start_factor"].take(float, 1 / 3 if name == "LinearWarmup" else 0.0), 1)}
    if epochs := keys["epochs"].take(float):
        return {"warmup_epochs": epochs, **start}
    return {"warmup_steps": keys["steps"].take(int, 500), **start}


def _piecewise(keys: Keys, rate: float) -> tuple[float, dict[str, Any]]:
    milestones = keys["milestones"].take_all(int) or [8, 11]
    if values := keys["values"].take_all(float)[: len(milestones) + 1]:
        rate, levels = values[0], [share(value, values[0]) for value in values[1:]]
    elif isinstance(keys["gamma"].raw, list):  # Each is a share of base_lr, and not of the rate before it.
        levels = keys["gamma"].take_all(float)[: len(milestones)]  # Paddle never reaches any others.
    else:
        gamma = keys["gamma"].take(float, 0.1)
        levels = [share(gamma * 0.1**index, 1) for index in range(len(milestones))]
    if len(levels) != len(milestones):
        raise keys["milestones"].wrong(f"are {len(milestones)}, and there are rates for {len(levels)}")
    return rate, {"name": "step", "unit": "epochs", "milestones": milestones, "levels": levels}

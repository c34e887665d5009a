"""PaddleDetection's slim files. Each becomes a `slim` section, with the changes that it makes to training."""

import os
import statistics
from typing import Any

from milepost.config.foreign.keys import Keys, given
from milepost.config.foreign.nearest import share
from milepost.config.foreign.paddle_optimizers import optimizer_of, schedule_of
from milepost.errors import did_you_mean

_METHODS = ("Pruner", "UnstructuredPruner", "QAT", "PTQ", "PrunerQAT", "Distill", "DistillPrune")
_SCHEME = {
    "weight_quantize_type": "channel_wise_abs_max",
    "activation_quantize_type": "moving_average_abs_max",
    "weight_bits": "8",
    "activation_bits": "8",
    "dtype": "int8",
}


def convert(root: Keys) -> dict[str, Any]:
    method = root["slim"].require(str)
    if method not in _METHODS:
        raise root["slim"].wrong(f"cannot be {method!r:.80}. {did_you_mean(method, _METHODS).rstrip('.')}")
    keys, weights = root[method], _run_named_by(root["pretrain_weights"], method)
    slim: dict[str, Any] = {}
    if method.startswith("Distill"):
        slim["distill"] = given({"teacher": weights})
        if method == "DistillPrune":
            slim["prune"] = _prune(root[root["pruner"].take(str, "Pruner")])
        loss = root["distill_loss"]
        loss.substitute("the student learns the teacher's feature pyramid, or a classifier its logits")
        root.ignore("it weighs the parts of Paddle's own loss", loss.take(str, "distill_loss"), "slim_method")
        root.ignore("it describes the teacher, which is whatever run slim.distill.teacher names")
        return {"slim": slim}
    if method in ("Pruner", "PrunerQAT"):
        slim["prune"] = _prune(keys)
    if method in ("QAT", "PrunerQAT", "PTQ"):
        slim["quantize"] = _quantize(keys, method)
    if method == "UnstructuredPruner":
        slim["sparsify"] = _sparsify(keys)
    keys.ignore("nothing but the table at the end is printed", *(key for key in keys.children() if "print" in key))
    return given({"slim": {"original": weights, **slim}, "train": _training(root)})


def _run_named_by(key: Keys, method: str) -> str | None:
    if not (text := key.take(str, "")):
        return None
    path = key.located(text)
    if any(os.path.isfile(os.path.join(path, name)) for name in ("run.json", "manifest.json")):
        return path
    setting = "slim.distill.teacher" if method.startswith("Distill") else "slim.original"
    key.substitute(f"{text} is a Paddle checkpoint, which cannot be loaded. `-o {setting}=RUN` names a Milepost run")
    return None


def _prune(keys: Keys) -> dict[str, Any]:
    criterion = keys["criterion"].take(str, "l1_norm")
    if criterion not in ("l1_norm", "fpgm"):
        raise keys["criterion"].wrong(f"must be l1_norm or fpgm, not {criterion!r:.80}")
    ratios = keys["pruned_ratios"].take_all(float)
    if not ratios or not all(0 < ratio < 1 for ratio in ratios):
        raise keys["pruned_ratios"].wrong("must be one or more numbers between 0 and 1")
    ratio = round(statistics.fmean(ratios), 2)
    keys["pruned_ratios"].substitute(f"their mean, {ratio:g}, for every layer. slim.prune.layers and .ratios choose")
    keys.ignore("Paddle's names of parameters match no layer here", "pruned_params")
    return {"criterion": criterion.removesuffix("_norm"), "ratio": ratio}


def _quantize(keys: Keys, method: str) -> dict[str, Any]:
    if method == "PTQ":
        keys.ignore("onnxruntime takes each activation's least and greatest value", "ptq_config", "fuse", "fuse_list")
        return {"method": "ptq", "batches": keys["quant_batch_num"].take(int)}
    scheme = keys["quant_config"]
    for key, used in _SCHEME.items():
        if (asked := scheme[key].take(str, used)) != used:
            scheme[key].substitute(f"{used} for {asked}")
    if set(scheme["quantizable_layer_type"].take_all(str) or ["Conv2D", "Linear"]) != {"Conv2D", "Linear"}:
        scheme["quantizable_layer_type"].substitute(
            "all convolutions and linear layers. slim.quantize.keep spares some"
        )
    scheme.ignore("each activation's range is a moving average of torchao's")
    return {"method": "qat"}


def _sparsify(keys: Keys) -> dict[str, Any]:
    stable, pruning, tuning = (keys[f"{name}_epochs"].take(float, 0.0) for name in ("stable", "pruning", "tunning"))
    if min(stable, pruning, tuning) < 0 or not (total := stable + pruning + tuning):
        raise keys.wrong("needs stable_epochs, pruning_epochs and tunning_epochs that add up to more than 0")
    keys["pruning_epochs"].substitute("the three phases keep their shares of the run, whatever its length")
    return {
        "ratio": keys["ratio"].require(float),
        "initial_ratio": keys["initial_ratio"].take(float),
        "start": share(stable, total),
        "end": share(stable + pruning, total),
        "rounds": keys["pruning_steps"].take(int),
        "pointwise_only": keys["prune_params_type"].take(str) == "conv1x1_only",
    }


def _training(root: Keys) -> dict[str, Any]:
    train = {"max_epochs": root["epoch"].take(int), "batch_size": root["TrainReader"]["batch_size"].take(int)}
    rates = root["LearningRate"]
    if root["OptimizerBuilder"]:
        return train | optimizer_of(root["OptimizerBuilder"], rates)
    if rates["schedulers"]:
        train["schedule"] = schedule_of(rates)[1]  # type: ignore[assignment]
    return train | {"optimizer": {"lr": rates["base_lr"].take(float)}}

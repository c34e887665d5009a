"""The command lines of `absl` and `argparse` programs, respelt as typer reads them."""

import os
import re
from collections.abc import Sequence

_COMMANDS = ("train", "sweep", "evaluate", "convert")
_SWITCHES = (
    *("eval", "fp16", "amp", "fleet", "enable_ce", "use_vdl", "save_prediction_only", "classwise", "json_eval"),
    *("eval_on_train_data", "eval_training_data", "record_summaries", "use_tpu", "alsologtostderr", "logtostderr"),
)
_NEGATABLE = ("eval", "use_vdl", "record_summaries")
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_OVERRIDE = ("-o", "--override", "--opt")


def respelt(arguments: Sequence[str]) -> list[str]:
    """`-o a=1 b=2` gets a second `-o`, and `--flag=True`, `--flag False` and `--noflag` become switches."""
    if not arguments or arguments[0] not in _COMMANDS:
        return list(arguments)
    left, result = list(arguments), list[str]()
    while left and left[0] != "--":
        word = left.pop(0)
        if word in _OVERRIDE and left:
            result += ["-o", left.pop(0)]
            while left and re.match(r"\w[\w.-]*=", left[0]) and not os.path.exists(left[0]):
                result += ["-o", left.pop(0)]
        else:
            result += _switch(word, left)
    return result + left


def _switch(word: str, left: list[str]) -> list[str]:
    name, equals, value = word.removeprefix("--").partition("=")
    if word.startswith("--no") and word[4:] in _SWITCHES:
        name, value = word[4:], "false"
    elif not word.startswith("--") or name not in _SWITCHES:
        return [word]
    elif not equals:
        value = left.pop(0) if left and left[0].lower() in _TRUTHS else "true"
    if value.lower() not in _TRUTHS:
        return [word]
    if _TRUTHS[value.lower()]:
        return [f"--{name}"]
    return [f"--no-{name}"] if name in _NEGATABLE else []

"""Methods that a task or a hook defines in vain, under another framework's name or a misspelt one."""

import difflib
import inspect
from typing import Any

from milepost.notices import warn
from milepost.run.bytecode import instructions
from milepost.run.references import is_users_own
from milepost.spec.hooks import Hook
from milepost.spec.task import Task

_THEIRS: dict[type, dict[str, str]] = {
    Task: {
        "build_optimizer": "configure_optimizers configure_optimizer create_optimizer get_optimizer",
        "build_scheduler": "configure_schedulers create_scheduler build_lr_scheduler lr_scheduler_step",
        "build_model": "configure_model model_init",
        "build_metrics": "compute_metrics configure_metrics metrics",
        "loss": "training_step compute_loss",
        "eval_step": "validation_step val_step test_step evaluation_step prediction_step",
        "predict": "predict_step",
        "train_step": "optimizer_step",
    },
    Hook: {
        "start": "begin before_train on_train_start on_train_begin on_fit_start after_create_session",
        "end": "after_train on_train_end on_fit_end",
        "before_step": "before_run on_step_begin on_batch_begin on_train_batch_start on_train_batch_begin",
        "after_step": "after_run on_step_end on_batch_end on_train_batch_end",
        "after_epoch": "on_epoch_end on_train_epoch_end",
        "before_optimizer_step": "on_before_optimizer_step on_pre_optimizer_step on_after_backward after_backward",
        "on_checkpoint": "on_save on_save_checkpoint",
        "on_result": "on_evaluate on_validation_end on_validation_epoch_end",
    },
}


def check_names(*owners: object) -> None:
    methods = [_methods(owner) for owner in owners]
    codes = (getattr(inspect.unwrap(item), "__code__", None) for own in methods for item in own.values())
    called = {item.argval for code in codes if code for item in instructions(code) if isinstance(item.argval, str)}
    for owner, own in zip(owners, methods, strict=True):
        base = Task if isinstance(owner, Task) else Hook
        ours = {name for cls in type(owner).__mro__ if not _is_users(cls) for name in vars(cls)}
        for name in (name for name in own if name[0] != "_" and name not in ours | called):
            if hint := _hint(name, base):
                warn(f"{type(owner).__name__}.{name} is never called: a {base.__name__} has no such method. {hint}")


def _is_users(cls: type) -> bool:
    return cls.__module__ == "abc" or is_users_own(cls.__module__)  # A task that `type` has made is said to be abc's.


def _methods(owner: object) -> dict[str, Any]:
    classes = (cls for cls in reversed(type(owner).__mro__) if _is_users(cls))
    members = ((name, getattr(item, "__func__", item)) for cls in classes for name, item in vars(cls).items())
    return {name: item for name, item in members if inspect.isfunction(item)}


def _hint(name: str, base: type) -> str | None:
    theirs = [ours for ours, names in _THEIRS[base].items() if name in names.split()]
    if meant := theirs or difflib.get_close_matches(name, [key for key in dir(base) if key[0] != "_"], 1, 0.88):
        return f"Did you mean {meant[0]}?"
    points = [key for key, item in vars(Hook).items() if inspect.isfunction(item)]
    is_event = name.startswith(("on_", "before_", "after_")) or name.endswith("_epoch_end")
    return f"A Hook's methods are {', '.join(points)}." if is_event else None

"""Methods that a task or a hook defines in vain, under another framework's name or a misspelt one."""

import difflib
import inspect
from collections.abc import Iterator

from milepost.notices import warn
from milepost.run.references import digest_function, instructions
from milepost.spec.hooks import Hook
from milepost.spec.task import Task

_THEIRS: dict[type, dict[str, str]] = {
    Task: {
        "build_optimizer": "configure_optimizers configure_optimizer create_optimizer get_optimizer",
        "build_scheduler": "configure_schedulers create_scheduler build_lr_scheduler lr_scheduler_step",
        "build_model": "configure_model model_init",
        "build_metrics": "compute_metrics configure_metrics",
        "loss": "training_step compute_loss",
        "eval_step": "validation_step val_step test_step evaluation_step prediction_step",
        "predict": "predict_step",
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
_EVENTS = ("on_", "before_", "after_")


def check_names(owner: object) -> None:
    base = Task if isinstance(owner, Task) else Hook
    known = [name for name in dir(base) if name[0] != "_"]
    for name in _unused(owner, base):
        theirs = [ours for ours, names in _THEIRS[base].items() if name in names.split()]
        if meant := theirs or difflib.get_close_matches(name, known, 1, 0.88):
            hint = f"Did you mean {meant[0]}?"
        elif name.startswith(_EVENTS):
            hint = f"A Hook's methods are {', '.join(key for key in vars(Hook) if inspect.isroutine(vars(Hook)[key]))}."
        else:
            continue
        warn(f"{type(owner).__name__}.{name} is never called: a {base.__name__} has no such method. {hint}")


def _unused(owner: object, base: type) -> Iterator[str]:
    """The public methods of the user's subclasses that neither Milepost nor the class's own code names."""
    classes = type(owner).__mro__
    own = {name: item for cls in classes if issubclass(cls, base) for name, item in vars(cls).items()}
    ours = {name for cls in classes if cls.__module__.startswith("milepost.") for name in vars(cls)}
    if names := [name for name, item in own.items() if name[0] != "_" and name not in ours and digest_function(item)]:
        functions = (item for cls in classes for item in vars(cls).values() if digest_function(item))
        codes = (getattr(item, "__func__", item).__code__ for item in functions)
        called = {item.argval for code in codes for item in instructions(code) if isinstance(item.argval, str)}
        yield from (name for name in names if name not in called)

"""What a run is about to do, in one line, and what would make it useless."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from milepost.errors import some
from milepost.notices import say, warn
from milepost.session.state import TrainingState
from milepost.spec.experiment import Experiment
from milepost.spec.specs import DEFAULT_SAVE_SECS, RunConfig
from milepost.state.optimizer_state import parameters_in

NOTHING = 1e-4
"""A learning rate, as a share of the highest."""
_LOW_LOOKS = 3
_NORMS = nn.modules.batchnorm._NormBase


def announce(experiment: Experiment, state: TrainingState) -> None:
    config, last = experiment.config, state.last_step()
    saves = _scheduled_saves(config, state)
    parameters = [item for item in state.model.parameters() if not nn.parameter.is_lazy(item)]
    total, trained = (
        sum(item.numel() for item in parameters if item.requires_grad or every) for every in (True, False)
    )
    share = "all" if trained == total else f"{trained:,} ({100 * trained / total:.3g}%)"
    rates = [f"{type(item).__name__} at {_rates(item.param_groups)}" for item in state.ctx.optimizers.values()]
    parts = [f"{total:,} parameters, {share} trainable", some(rates), state.schedule_text()]
    parts += [f"{last:,} step{'s' * (last != 1)}"] if last else []
    what = "evaluation" if experiment.eval_specs else "checkpoint"
    if saves is not None:
        count = saves + _ends_between_saves(config, state)
        parts.append(f"{count:,} {what}{'s' * (count != 1)}")
    else:
        parts.append(f"a{'n' * (what[0] == 'e')} {what} {_interval(config)}")
    say("; ".join(filter(None, parts)))


def idle_stopping(experiment: Experiment, state: TrainingState) -> Iterator[str]:
    config, last = experiment.config, state.last_step() or math.inf
    saves = _scheduled_saves(config, state)
    timed = not (config.save_checkpoints_steps or config.save_checkpoints_epochs or config.save_checkpoints_secs)
    for rule in filter(None, (spec.early_stopping for spec in experiment.eval_specs)):
        enough = math.inf if saves is None else saves
        acts = (rule.patience or enough) < enough or (enough > 1 and (rule.patience_steps or last) < last)
        if rule.min_steps >= last:
            yield f"early stopping cannot act: min_steps is {rule.min_steps}, and the run ends at step {last}"
        elif rule.threshold is None and (timed or not acts):
            coming = f"one comes only {_interval(config)}" if timed else f"this run has only {saves or 'too few'}"
            yield (
                f"early stopping {'may never' if timed else 'cannot'} act: it waits over several evaluations, and "
                f"{coming}. Set save_checkpoints_epochs or save_checkpoints_steps, or lower the patience."
            )


class RateWatch:
    """For a schedule that could not be played beforehand, as a loop's own cannot."""

    def __init__(self, state: TrainingState) -> None:
        self._state, self._peak, self._low = state, 0.0, dict[int, float]()

    def look(self) -> None:
        state = self._state
        groups = [group for item in state.ctx.optimizers.values() for group in item.param_groups]
        rates = [group["lr"] for group in groups if isinstance(group.get("lr"), float)]
        if state.rate_is_dead or not rates or state.step in self._low:
            return
        self._peak, rate = max(self._peak, *rates), max(rates)
        falling = 0 < self._peak * NOTHING >= rate and all(rate <= earlier for earlier in self._low.values())
        self._low = self._low | {state.step: rate} if falling else {}
        if len(self._low) >= _LOW_LOOKS and 2 * state.step <= (last := state.last_step() or 0):
            state.rate_is_dead = True
            warn(
                f"the learning rate has fallen from {self._peak:g} to {rate:.2g} by step {state.step} of {last}, so "
                "that nothing more is learnt. A scheduler that counts epochs must be stepped once for each."
            )


def _rates(groups: list[dict[str, Any]]) -> str:
    rates = (group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in groups)
    return f"lr {some(dict.fromkeys(f'{float(rate):g}' for rate in rates if rate is not None), 3) or 'of its own'}"


def _scheduled_saves(config: RunConfig, state: TrainingState) -> int | None:
    every = config.save_checkpoints_steps or config.save_checkpoints_epochs
    length = state.last_step() if config.save_checkpoints_steps else state.last_epoch()
    return int(length // every) if every and length is not None else None


def _ends_between_saves(config: RunConfig, state: TrainingState) -> bool:
    if every := config.save_checkpoints_steps:
        return bool((state.last_step() or 0) % every)
    return bool((state.last_epoch() or 0) % (config.save_checkpoints_epochs or 1))


def _interval(config: RunConfig) -> str:
    for count, unit in ((config.save_checkpoints_steps, "step"), (config.save_checkpoints_epochs, "epoch")):
        if count:
            return f"every {unit}" if count == 1 else f"every {count:,} {unit}s"
    return f"every {config.save_checkpoints_secs or DEFAULT_SAVE_SECS:g} s, and at the end"


def check_modes(state: TrainingState) -> None:
    """Freezing a normalisation layer, or a block with its parameters, is done on purpose."""
    trained = {id(item) for each in state.ctx.optimizers.values() for item in parameters_in(each) if item.requires_grad}
    if names := list(_in_test_mode(state.model, "", trained)):
        warn(
            f"{some(names, 3)} trains in test mode, so its dropout, BatchNorm updates and activation checkpointing are "
            "off. from_pretrained() leaves a model so. Unless that is meant, call .train() on the whole model."
        )


def _in_test_mode(module: nn.Module, name: str, trained: set[int]) -> Iterator[str]:
    if module.training:
        for key, child in module.named_children():
            yield from _in_test_mode(child, f"{name}.{key}".lstrip("."), trained)
        return
    learns = not isinstance(module, _NORMS) and not trained.isdisjoint(map(id, module.parameters()))
    if learns and any(map(_acts_on_mode, module.modules())):
        yield f"`{name}`" if name else "the model"


def _acts_on_mode(module: nn.Module) -> bool:
    drops = "Drop" in type(module).__name__ or isinstance(getattr(module, "dropout", None), float)
    return not module.training and (drops or isinstance(module, _NORMS) or hasattr(module, "gradient_checkpointing"))


def check_last_batch(model: nn.Module, data: Mapping[str, Any]) -> None:
    """`data` is a source's description."""
    examples, size = data.get("examples"), data.get("batch_size")
    norms = (item for item in model.modules() if isinstance(item, nn.modules.batchnorm._BatchNorm) and item.training)
    if examples and size and size > 1 and examples % size == 1 and not data.get("drop_last") and any(norms):
        warn(
            f"{examples:,} examples in batches of {size} leave a last batch of one, on which BatchNorm fails or learns "
            "poor statistics. Set drop_last, or choose another batch size."
        )

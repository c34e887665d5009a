"""`Task`: the model, its loss and its metrics. It knows nothing of loops, devices or files."""

import abc
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from milepost.errors import ConfigError, MismatchError, some
from milepost.run import documents
from milepost.spec.serving import Serving
from milepost.spec.sets import Sets

Role = Literal["train", "eval", "predict"]
WRAPPER = "wrapped by"
"""In a description: the function without which the task would not build the model that was trained."""


@dataclass(frozen=True)
class Loss:
    """A loss summed over `count` things, such as tokens or boxes. Batches are then weighted by their counts."""

    total: torch.Tensor
    count: torch.Tensor | float
    parts: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Named sums over the same things, for the logs and the metrics."""
    each: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None
    """Every example's own total, or its total and its count. With these, an evaluation's loss has an interval."""


class EvalOutput(NamedTuple):
    loss: torch.Tensor | Loss | None
    predictions: Any = None
    targets: Any = None


class Step(Protocol):
    """What `Task.train_step` works with."""

    @property
    def optimizers(self) -> Mapping[Any, Optimizer]:
        """By the keys or positions that `build_optimizer` gave them."""

    @property
    def batches(self) -> Sequence[Any]:
        """This step's micro-batches, on the device."""

    @property
    def number(self) -> int:
        """Of this step, from 1."""

    @property
    def horizon(self) -> int | None:
        """The steps that the run's schedule spans, where that is known."""

    def update(
        self, loss: Callable[[nn.Module, Any], torch.Tensor | Loss], optimizer: Any = None, name: str = "loss"
    ) -> None:
        """Update the optimizer with this key, or all of them, from `loss(model, batch)`, and log it under `name`.

        Accumulation, autocast, loss scaling, clipping and the check for non-finite values all apply.
        """


@dataclass(frozen=True, kw_only=True)
class ConfigData:
    """What a config's `data` section may say for a task."""

    options: Mapping[str, Any] | None = None
    """The type of each option of `read_data`. With None, any option is passed on."""
    several_paths: bool = False
    """Whether `read_data` takes a list of paths."""
    eval_fraction: float = 0.0
    """What a config that names no evaluation set holds out, through the option `split`."""
    sets: Sets | None = None
    """Finds a root's splits and shared examples. It counts only beside the `read_data` that it fits."""


class Task(abc.ABC):
    """Subclass it with `build_model` and `loss`. The rest is optional, and nothing else is ever asked of a task."""

    scheduler_interval: ClassVar[Literal["step", "epoch"]] = "step"
    """When the schedulers of `build_scheduler` are stepped. With `epoch`, its `total_steps` counts epochs."""
    config_data: ClassVar[ConfigData] = ConfigData()
    evaluation_settings: ClassVar[Sequence[str]] = ()
    """Those among the `settings` of `describe` that do not change training, and so may change once it is over."""

    @abc.abstractmethod
    def build_model(self) -> nn.Module:
        """A new network. It is called once for training and once for each evaluation."""

    @abc.abstractmethod
    def loss(self, model: Any, batch: Any) -> torch.Tensor | Loss:
        """A mean over the batch, one value per example, or a `Loss`."""

    def build_optimizer(self, model: Any) -> Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]:
        return torch.optim.AdamW(model.parameters(), lr=1e-3)

    def build_scheduler(self, optimizer: Optimizer, total_steps: Any) -> Any:
        """For each optimizer, a scheduler or None. `total_steps` is None where the run's length is not known."""
        return None

    def build_metrics(self) -> Mapping[str, Any]:
        """By name, objects with `update(predictions, targets)`, `compute()` and `reset()`."""
        return {}

    def build_eval_model(self) -> nn.Module | None:
        """Another network for evaluation and prediction, which takes the trained tensors by name."""
        return None

    def shard_units(self, model: Any) -> Sequence[nn.Module] | None:
        """For `fsdp`: the parts to gather one at a time, inner ones first. By default, the repeated blocks."""
        return None

    def initialize(self, model: Any) -> None:
        """Runs before the first step of a new run, and never on resuming or evaluating: the place for a download."""
        return

    def adapt(self, model: Any, batch: Any) -> None:
        """Runs once for a new run, with a small batch, after the first weights and before the optimizers."""
        return

    def train_step(self, model: Any, step: Step) -> Mapping[str, Any] | None:
        """One step. Override it to update several optimizers in turn. It may return more values to log."""
        step.update(self.loss)
        return None

    def predict(self, model: Any, batch: Any) -> Any:
        return model(inputs_of(batch))

    def targets(self, batch: Any) -> Any:
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise ConfigError("the batch is not a pair of inputs and targets, so the task needs targets(batch)")
        return batch[1]

    def eval_step(self, model: Any, batch: Any) -> EvalOutput | tuple[Any, Any, Any]:
        """The loss, the predictions and the targets."""
        loss, predictions = loss_and_predictions(self, model, batch)
        return EvalOutput(loss, predictions, self.targets(batch))

    def probe(self, model: Any, batch: Any) -> Any:
        """What the proof compares, in place of the loss and predictions, where those jump with the last bits."""
        raise NotImplementedError

    def serving(self, model: Any, batch: Any) -> Serving:
        """What an ONNX or `.pt2` export holds. By default, the call that `predict` makes to the model."""
        mapping = isinstance(batch, Mapping) and not overrides(self, "predict")
        found = Serving.of(model, lambda: (self.loss if mapping else self.predict)(model, batch))
        if found is None:
            raise ConfigError("predict never calls the model itself, so the task needs serving(model, batch) to export")
        return found

    def export_tokenizer(self) -> Any:
        """For the `hf` and `peft` formats. By default, the tokenizer or processor among the task's attributes."""
        own = (item for owner in (self, *type(self).__mro__) for item in vars(owner).values())
        theirs = (item for item in own if type(item).__module__.startswith("transformers."))
        return next((item for item in theirs if hasattr(item, "batch_decode")), None)

    def prediction_records(self, prediction: Any) -> Iterable[Any]:
        """Override it to save predictions as one JSON array, of the records that this gives for each example.

        `prediction` is one example's, as lists, dictionaries and numbers.
        """
        return [prediction]

    def pictures(self, batch: Any, predictions: Any) -> Iterable[Any]:
        """Images of an evaluated batch, as `ctx.log_image` takes them. Yield them, since only a few are wanted."""
        return ()

    def prepare_input(self, data: Any, role: Role) -> Any:
        """What an `input_fn` has returned, as it is to be read: the place to encode raw data once."""
        return data

    def read_data(self, path: str, role: Role, **options: Any) -> Any:
        """The dataset at a path that a YAML config or `milepost predict` names."""
        raise NotImplementedError

    def input_columns(self, path: str, names: Sequence[str] | None) -> Mapping[str, Sequence[Any]]:
        """For `milepost predict`: those of the named columns that the input has, with a value for each example.

        Without names, its ids.
        """
        return {}

    def prediction_aliases(self) -> Mapping[str, str]:
        """For `milepost predict`: other names for entries of the predictions, such as the label's."""
        return {}

    def describe(self) -> Mapping[str, Any]:
        """JSON facts that travel with every checkpoint and export, such as `labels` and `preprocessing`."""
        return {}

    def state_dict(self) -> Any:
        """The task's own state, such as an annealed weight. It is resumed, and evaluations get it as it was saved."""
        return getattr(super(), "state_dict", lambda: None)()  # A later base class, such as `nn.Module`, may have it.

    def load_state_dict(self, state: Any) -> Any:
        return getattr(super(), "load_state_dict", lambda _: None)(state)

    def check_checkpoint(self, description: Mapping[str, Any], source: str) -> None:
        """Raise `MismatchError` if weights that were saved with this `describe()` mean something else to this task."""
        own = description_of(self)
        then, now = description.get("labels"), own.get("labels")
        if then is not None and now is not None and then != now:
            raise MismatchError(
                f"{source} has {len(then)} labels ({some(then, 8)}), and the task has {len(now)} ({some(now, 8)})"
            )
        if (wrapper := description.get(WRAPPER)) and wrapper != own.get(WRAPPER):
            raise MismatchError(f"{source} was trained through {wrapper}. Give the task the same settings through it.")

    def recorded_settings(self) -> Mapping[str, Any]:
        """What the report shows as the task's settings, and whose change is reported on resuming."""
        state = self.state_dict()
        plain = {key: value for key, value in vars(self).items() if type(value) in (bool, int, float, str)}
        own = {key: value for key, value in plain.items() if not (isinstance(state, Mapping) and key in state)}
        return own | dict(description_of(self).get("settings", {}))

    def optional_tensors(self, model: Any) -> Sequence[str]:
        """Patterns for the tensors that a warm start loads where they are there, and otherwise leaves as they are."""
        return ()

    def needs_sync_bn(self) -> bool:
        """Whether BatchNorm takes its statistics over all ranks, whatever the `TrainSpec` says."""
        return getattr(self, "sync_bn", None) is True

    def distilled_features(self) -> Sequence[str]:
        """For a task without logits: the modules at which a student is compared with its teacher."""
        return ()

    @classmethod
    def config_settings(cls, given: Mapping[str, Any], path: Any, /, **options: Any) -> Mapping[str, Any]:
        """The constructor's arguments: those that a config gives, and any that the training data at `path` decides."""
        return given

    def config_defaults(self) -> Mapping[str, Any]:
        """Defaults for a config: `batch_size`, `eval_batch_size`, `max_epochs`, `optimizer`, `schedule`, `metric`."""
        older = getattr(self, "defaults", None)  # The method's first name, which is also a common attribute's.
        found = older() if inspect.ismethod(older) and not inspect.signature(older).parameters else None
        return found if isinstance(found, Mapping) else {}

    def prepare_run(self, experiment: Any, placement: Any) -> Any:
        """Before anything is built for training: the `Experiment` to carry out in this one's place."""
        return experiment

    def finish_run(self, experiment: Any) -> None:
        """On rank 0, once training and its evaluations are over."""
        return


def description_of(task: Task) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(documents.strict(task.describe()))))
    except TypeError as error:
        raise ConfigError(f"describe() must return JSON values: {error}") from None


def prepared(task: Task, input_fn: Callable[[], Any], role: Role) -> Callable[[], Any]:
    return lambda: task.prepare_input(input_fn(), role)


def inputs_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        raise ConfigError("the batch is a mapping, so the task needs predict(model, batch)")
    return batch[0] if isinstance(batch, list | tuple) else batch


def overrides(owner: object, method: str, base: type = Task) -> bool:
    return getattr(getattr(owner, method), "__func__", None) is not getattr(base, method)


def loss_and_predictions(task: Task, model: nn.Module, batch: Any) -> tuple[torch.Tensor | Loss, Any]:
    """Both from one forward pass, where `loss` is seen to make the very call that the default `predict` would."""
    inputs = None if overrides(task, "predict") else inputs_of(batch)
    if not isinstance(inputs, torch.Tensor) or isinstance(model, torch.jit.ScriptModule):
        return task.loss(model, batch), task.predict(model, batch)
    seen: list[tuple[torch.Tensor, int]] = []

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if len(args) == 1 and args[0] is inputs and not kwargs and isinstance(output, torch.Tensor):
            seen.append((output, output._version))

    with model.register_forward_hook(note, with_kwargs=True):
        loss = task.loss(model, batch)
    untouched = [output for output, version in seen if output._version == version]
    return loss, untouched[0] if untouched else task.predict(model, batch)


def evaluate_batch(task: Task, model: nn.Module, batch: Any, *, predictions: bool, targets: bool) -> EvalOutput:
    """`eval_step`, but asking a task that keeps the default for no more than is needed."""
    if targets or overrides(task, "eval_step"):
        output = task.eval_step(model, batch)
        if not isinstance(output, tuple) or len(output) != 3:
            raise ConfigError(f"eval_step must return (loss, predictions, targets), not {type(output).__name__}")
        return EvalOutput(*output)
    return EvalOutput(*loss_and_predictions(task, model, batch)) if predictions else EvalOutput(task.loss(model, batch))


def check_loss(loss: Any) -> None:
    if not isinstance(loss.total if isinstance(loss, Loss) else loss, torch.Tensor):
        raise ConfigError(f"loss must return a tensor or mp.Loss(total, count), not {type(loss).__name__}")


def as_sum(loss: torch.Tensor | Loss, examples: int) -> Loss:
    """Any of the three forms as a sum and a count. Sums are in at least single precision."""
    check_loss(loss)
    if isinstance(loss, Loss):
        return Loss(_sum(loss.total), loss.count, {name: _sum(part) for name, part in loss.parts.items()})
    return Loss(_sum(loss) * examples, examples) if loss.numel() == 1 else Loss(_sum(loss), loss.numel())


def _sum(values: Any) -> torch.Tensor:
    tensor = torch.as_tensor(values)
    return tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))

"""`Session`, as a user sees it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from milepost.data import nested
from milepost.errors import ConfigError
from milepost.evaluate import running
from milepost.evaluate.traces import TracedFunction
from milepost.notices import say, warn
from milepost.run.checkpoints import Checkpoint
from milepost.runtime import devices, randomness, switches
from milepost.runtime.distributed import joining, replicas, sharding
from milepost.runtime.signals import StopSignals
from milepost.session.context import TrainingContext
from milepost.session.facts import gather_facts
from milepost.session.own_loop.calls import CallRecorder
from milepost.session.own_loop.entries import Entries
from milepost.session.own_loop.loops import Loops
from milepost.session.own_loop.state import LoopState
from milepost.session.own_loop.updates import UpdateCounter
from milepost.session.start import Start, ranks_of, starting
from milepost.session.training import TrainingSession
from milepost.settings import Count, Location, validate
from milepost.spec.experiment import TEST, Experiment, listed, located
from milepost.spec.specs import EvalSpec, RunConfig
from milepost.state import preserve, probe
from milepost.state.plain_model import ModelTask, copier_of, device_of, unwrapped
from milepost.state.tensor_files import read_state
from milepost.tracking.hooks import Tracker


class Session:
    """Checkpoints, exact resume, evaluation and the proof, for a training loop of your own.

    `state` names all else that training changes: optimizers, schedulers, scalers, other modules, generators, and plain
    dicts. Evaluators load checkpoints into what `build_model` returns, or else into a copy of `model` as it is now.
    """

    exports: Mapping[str, str]
    """Once the block has ended: the path of each exporter's newest export."""
    test: running.Metrics | None = None
    """Once the block has ended: the test set's metrics, which are the best checkpoint's."""

    def __init__(
        self,
        config: RunConfig | Location,
        model: nn.Module,
        *,
        state: Mapping[str, Any] | None = None,
        evaluate: EvalSpec | Sequence[EvalSpec] | None = None,
        build_model: Callable[[], nn.Module] | None = None,
        overwrite: bool = False,
        test: EvalSpec | None = None,
        hooks: Sequence[Tracker] = (),
    ) -> None:
        config, specs = located(config if isinstance(config, RunConfig) else RunConfig(config)), listed(evaluate)
        _check(config, model, specs + listed(test))
        if not isinstance(state, Mapping | None):
            raise ConfigError(
                f'state names its objects, as in {{"optimizer": optimizer}}, and is {type(state).__name__}'
            )
        if not isinstance(hooks, Sequence) or not all(isinstance(hook, Tracker) for hook in hooks):
            raise ConfigError(
                "a Session's hooks are a list of trackers, such as [mp.MLflow()]. Other code goes in your loop."
            )
        self._given: Mapping[str, Any] = validate("state", Mapping[str, Any], state or {})
        build = validate("build_model", Callable[..., Any] | None, build_model)
        task = ModelTask(type(unwrapped(model)).__name__, build or (copier_of(model) if specs or test else nn.Identity))
        changing = [model, *self._given.values()]
        specs = [dataclasses.replace(item, score=TracedFunction(item.score, changing)) for item in specs if item.score]
        if test and test.score:
            test = dataclasses.replace(test, score=TracedFunction(test.score, changing))
        self._experiment = Experiment(
            task, config, None, specs, test_spec=test, overwrite=overwrite, hooks=tuple(hooks)
        )
        self._model, self._evaluate = model, evaluate
        self._stack = contextlib.ExitStack()
        self._entered: tuple[LoopState, Loops] | None = None
        self._over = False
        self.exports = {}

    def __enter__(self) -> Self:
        if self._entered:
            raise ConfigError("a Session is entered once. Make a new one to go on.")
        devices.check_versions()
        place, config = joining.placement(), self._experiment.config
        if place.role != "trainer" or place.servers:
            raise ConfigError("a Session has no parameter servers or evaluator role, and TF_CONFIG asks for them")
        device = device_of(self._model)
        if config.device != "auto" and devices.choose_device(config.device) != device:
            raise ConfigError(f"device is {config.device}, and the model is on {device}. A Session moves nothing.")
        experiment = self._experiment.replace(config=dataclasses.replace(config, device=str(device)))
        with contextlib.ExitStack() as stack:
            stack.enter_context(switches.deterministic(config.deterministic))
            group = stack.enter_context(ranks_of(experiment.run(), experiment.config, place))
            start = stack.enter_context(starting(experiment, place, group, StopSignals()))
            state = self._state_for(start, device, stack.enter_context(contextlib.closing(CallRecorder(self._model))))
            saved_facts = state.resumed.get("facts")
            loops = Loops(start, state, stack.enter_context(TrainingSession(start, state)), saved_facts)
            stack.callback(loops.close)
            state.calls.clear()
            stack.enter_context(state.updates.watching())
            self._entered, self._stack = (state, loops), stack.pop_all()
        return self

    def _state_for(self, start: Start, device: torch.device, calls: CallRecorder) -> LoopState:
        model, task, config, group = unwrapped(self._model), start.experiment.task, start.experiment.config, start.group
        entries = Entries(model, self._given, device)
        ctx = TrainingContext(model, str(config.model_dir), entries.optimizers, group.rank, group.size)
        distribute = "ddp" if group.size > 1 else "none"
        state = LoopState(
            task=task,
            name=type(model).__name__,
            model=model,
            device=device,
            ctx=ctx,
            facts=gather_facts(task, model, device, {"seed": config.seed}, ranks=group.size, distribute=distribute),
            entries=entries,
            updates=UpdateCounter(entries, ctx),
            calls=calls,
        )
        if checkpoint := start.origin.checkpoint:
            state.resumed.update(state.restore(checkpoint, config.seed, group, first=True))
            say(f"resuming from step {checkpoint.step} ({checkpoint.path})")
            if group.size > 2:
                _lay_out_buckets(self._model, checkpoint, device)
        return state

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        state, loops = self._inside()
        self._over = True
        if error is not None:
            self._stack.__exit__(kind, error, traceback)
            return
        with self._stack:
            loops.finish()
        experiment = self._experiment
        outcome = running.outcome(experiment.run(), experiment.eval_specs, tested=bool(experiment.test_spec))
        self.test = outcome.metrics[TEST] if experiment.test_spec else None
        state.metrics, self.exports = outcome.metrics, outcome.exports

    def _inside(self) -> tuple[LoopState, Loops]:
        if self._entered is None or self._over:
            raise ConfigError("a Session works inside its block: `with mp.Session(...) as session:`")
        return self._entered

    def epochs(self, count: int, max_steps: int | None = None) -> Iterator[int]:
        """Like `range(count)`, from the epoch in which the run resumes, until early stopping or `max_steps` ends it."""
        return self._inside()[1].epochs(validate("count", Count, count), validate("max_steps", Count | None, max_steps))

    def batches(self, data: Any, max_steps: int | None = None) -> "SessionBatches":
        """One pass over a `DataLoader`, `Batches` or any iterable, from the batch at which the run resumes.

        The run ends at the step `max_steps`. Outside `epochs`, the data repeats until then.
        """
        return SessionBatches(self._inside()[1], data, validate("max_steps", Count | None, max_steps))

    def log(self, **values: Any) -> None:
        """For the log lines, TensorBoard and the report. Nothing is read from an accelerator before a line is due."""
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                values[name] = value.item() if value.is_cpu and not value.ndim else value.detach().clone()
            elif not hasattr(value, "__float__"):
                raise ConfigError(f"log takes numbers and tensors, and {name} is {value!r:.60}")
        self._inside()[1].log(values)

    def save(self) -> None:
        """Ask for a checkpoint. It is taken before the next batch, or once this epoch's code has run."""
        self._inside()[0].ctx.save_request = True

    @property
    def step(self) -> int:
        """Updates done, over all restarts."""
        return (self._entered or self._inside())[0].step

    @property
    def index(self) -> int:
        """The current batch's place in its epoch, from 0. `enumerate` would start again after a resume."""
        return max((self._entered or self._inside())[0].at.index - 1, 0)

    @property
    def metrics(self) -> dict[str, Any]:
        """The newest result's, and after the block the last step's. For a list of evaluations, by name."""
        return running.shaped_like(self._evaluate, (self._entered or self._inside())[0].metrics)

    @property
    def model_dir(self) -> str:
        return str(self._experiment.config.model_dir)


class SessionBatches:
    """It stands in for the loader: it has the loader's length and attributes, and each `for` over it is a new pass."""

    def __init__(self, loops: Loops, data: Any, max_steps: int | None) -> None:
        self._loops, self._data, self._max_steps = loops, data, max_steps
        self._by_hand: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._by_hand or self._loops.batches(self._data, self._max_steps)

    def __next__(self) -> Any:
        self._by_hand = iter(self)
        return next(self._by_hand)

    def __len__(self) -> int:
        if self._max_steps and not self._loops.in_epoch:
            raise TypeError("batches that repeat until max_steps have no length")
        return len(self._data)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_data"), name)


def _check(config: RunConfig, model: nn.Module, specs: Sequence[EvalSpec]) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be an nn.Module, not {type(model).__name__}. Put several in an nn.ModuleDict.")
    sharded = any(sharding.is_sharded(item) or type(item).__name__ == "FlatParameter" for item in model.parameters())
    if sharded or "fsdp" in (config.train_distribute, config.eval_distribute) or config.remote_cluster:
        raise ConfigError("a Session takes neither a sharded model nor remote_cluster. Those need a Task.")
    for spec in specs:
        if spec.score is None or spec.weights == "ema" or spec.plateau_metric:
            raise ConfigError(
                f"the evaluation `{spec.label}` needs a Task, for input_fn, weights='ema' or plateau_metric. "
                "In a Session, give it your test function: EvalSpec(score=function)."
            )
        if not config.probe_examples and any(exporter.formats for exporter in spec.all_exporters):
            raise ConfigError("an ONNX or .pt2 export is traced on the probe, so probe_examples cannot be 0")


def _lay_out_buckets(model: nn.Module, checkpoint: Checkpoint, device: torch.device) -> None:
    ddp = next((item for item in model.modules() if isinstance(item, nn.parallel.DistributedDataParallel)), None)
    if ddp and ddp.find_unused_parameters:  # Its buckets never change.
        return
    if ddp and f"{probe.PART}.json" in checkpoint.files:
        (name, args, kwargs), *_ = nested.to_device(read_state(checkpoint, probe.PART)["batch"], device)
        with randomness.borrowed(device=device), preserve.preserved(ddp.module):
            if not name and replicas.lay_out_buckets(ddp.train(), args, kwargs):
                return
    warn(
        "on three or more ranks, DistributedDataParallel sums its first step in another order, so this resume may "
        "differ in the last bits. Hand in the wrapped model, or give it find_unused_parameters=True."
    )

"""`RunConfig`, `TrainSpec` and `EvalSpec`. Each is checked when it is built."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Ge, Lt

from milepost.errors import SettingError
from milepost.run.rules import Declaration, EarlyStopping, Goal, KeepBest, Retention
from milepost.runtime.devices import check_device_name
from milepost.runtime.precision import Precision
from milepost.settings import Count, Location, NonNegative, Positive, Settings, Whole, check_name, parse_size
from milepost.spec.exporters import BestExporter, Exporter
from milepost.spec.hooks import Hook
from milepost.spec.optimizers import Decay, OptimizerSpec, ScheduleSpec

DEFAULT_SAVE_SECS = 600.0
DEFAULT_CACHE_BYTES = 2**29


@dataclass(frozen=True, kw_only=True)
class _Resources(Settings):
    threads: Count | None = None
    memory_limit: str | int | None = None
    """Such as `2048MB`. On a CUDA device it bounds that device's memory, and on the CPU the process's."""

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size("memory_limit", self.memory_limit)

    def check(self) -> None:
        _ = self.memory_bytes


@dataclass(frozen=True)
class RunConfig(_Resources):
    """Where a run lives, when it saves, what it keeps, and the trainer's share of the machine."""

    model_dir: Location | None = None
    """A folder or an fsspec URL. By default, a new temporary folder."""
    _: KW_ONLY
    seed: Annotated[int, Ge(0), Lt(2**63)] = 0
    device: str = "auto"
    deterministic: bool = False
    """Use only kernels that repeat bit for bit. On an accelerator, exact resuming needs it, and it costs speed."""
    save_checkpoints_steps: Count | None = None
    save_checkpoints_secs: Positive | None = None
    """600, if none of the three is set."""
    save_checkpoints_epochs: Count | None = None
    keep_checkpoint_max: Whole | None = 5
    """0 or None keeps them all."""
    keep_checkpoint_every_n_steps: Count | None = None
    keep_checkpoint_every_n_hours: Positive | None = None
    save_frozen_once: bool | None = None
    """Keep frozen parameters in one file, which checkpoints share. By default it is on for `lora`, and else off."""
    save_summary_steps: Whole | None = 100
    log_step_count_steps: Whole | None = 100
    vdl_log_dir: Location | None = None
    """A folder in which VisualDL gets all that TensorBoard does."""
    probe_examples: Whole = 4
    """Training examples that each checkpoint holds for the proof. With 0 it holds none, and there is no probe."""
    on_mismatch: Literal["fail", "warn"] = "fail"
    train_distribute: Literal["ddp", "fsdp"] = "ddp"
    """How several ranks hold the model: each a whole copy, or each a shard. One process ignores it."""
    eval_distribute: Literal["ddp", "fsdp", "chief"] | None = None
    """By default, as in training. With `chief`, the other ranks wait."""
    join_timeout_secs: Positive = 180.0
    """How long a role waits for its peers to start."""
    peer_timeout_secs: Annotated[float, Ge(1)] = 60.0
    """A peer that is silent for this long is lost. One that is only busy is never silent."""
    remote_cluster: str | None = None
    """A Ray cluster to run on: its `ray://` address, or on one of its nodes its own. This process is then a client."""
    remote_trainers: Count = 1
    remote_resources: Mapping[str, NonNegative] | None = None
    """Ray's resources for each process there, such as `{"CPU": 4, "GPU": 1}`."""

    def check(self) -> None:
        super().check()
        check_device_name(self.device)
        if self.model_dir == "":
            raise SettingError("model_dir", "must not be empty")
        if self.remote_cluster is not None and not re.fullmatch(r"ray://\S+|[^\s/]+:\d+", self.remote_cluster):
            raise SettingError(
                "remote_cluster", f"must be like ray://HOST:10001 or HOST:6379, not {self.remote_cluster!r:.80}"
            )
        units = [unit for unit in ("steps", "secs", "epochs") if getattr(self, f"save_checkpoints_{unit}")]
        if len(units) > 1:
            raise SettingError(f"save_checkpoints_{units[1]}", f"cannot be set beside save_checkpoints_{units[0]}")

    def retention(self) -> Retention:
        return Retention(
            newest=self.keep_checkpoint_max or None,
            every_steps=self.keep_checkpoint_every_n_steps,
            every_hours=self.keep_checkpoint_every_n_hours,
        )


@dataclass(frozen=True)
class TrainSpec(Settings):
    """The training data, when to stop, and how a step is taken. The first limit that is reached ends the run."""

    input_fn: Callable[[], Any]
    max_steps: Count | None = None
    """An absolute step, not a number of further steps."""
    hooks: Sequence[Hook] | None = ()
    _: KW_ONLY
    max_epochs: Count | None = None
    max_secs: Positive | None = None
    """Wall time, added up over restarts."""
    optimizer: OptimizerSpec | None = None
    """In place of the task's `build_optimizer`."""
    schedule: ScheduleSpec | None = None
    """In place of the task's `build_scheduler`."""
    schedule_steps: Count | None = None
    """The schedule's horizon. By default, the length that the run had when it first started."""
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    ema_decay: Decay | None = None
    ema_warmup: bool = True
    """Hold the decay under (1 + n) / (10 + n) at update n, so that the initial weights fade quickly."""
    precision: Precision = "fp32"
    compile: bool = False
    sync_bn: bool = False
    """BatchNorm takes its statistics over all ranks. That needs CUDA devices."""
    on_non_finite: Literal["stop", "skip"] = "stop"
    pretrain_weights: Location | None = None
    """A run, a checkpoint, an export, a safetensors or `.pt` file, or a Hugging Face name. Resuming wins over it."""
    pretrain_ignore: Sequence[str] = ()
    """Patterns, such as `head.*`, for the tensors that are meant to keep their initial values."""
    resume: Location | None = None
    """A checkpoint of another run to go on from. A run's own newest checkpoint needs no setting."""
    freeze_last_steps: Whole = 0
    """Make no update in the last N steps, and print their per-example losses beside the saved model's."""

    def check(self) -> None:
        object.__setattr__(self, "hooks", tuple(self.hooks or ()))
        if self.freeze_last_steps and not (self.max_steps or self.max_epochs):
            raise SettingError("freeze_last_steps", "needs max_steps or max_epochs")

    def limits(self) -> dict[str, float | None]:
        return {"max_steps": self.max_steps, "max_epochs": self.max_epochs, "max_secs": self.max_secs}


@dataclass(frozen=True)
class EvalSpec(_Resources):
    """One named evaluation, which scores every checkpoint: on the batches of `input_fn`, or by the function `score`."""

    CODE: ClassVar[tuple[str, ...]] = ("input_fn", "score", "hooks", "exporters")
    """The settings that are no JSON values."""

    input_fn: Callable[[], Any] | None = None
    steps: Count | None = None
    """Score only this many batches. The result then says that it is partial."""
    name: str | None = None
    hooks: Sequence[Hook] | None = ()
    exporters: Sequence[Exporter] | Exporter | None = ()
    start_delay_secs: NonNegative = 0.0
    throttle_secs: NonNegative = 0.0
    """The least time between rounds. A round takes the whole backlog."""
    when: Literal["inline", "sidecar", "after", "external"] = "inline"
    _: KW_ONLY
    score: Callable[..., Any] | None = None
    """Takes the model, and `checkpoint` if it has that parameter. Gives, by name, numbers or one value per example."""
    gradients: bool = False
    """Leave autograd on, for a loss or a score that differentiates the model."""
    weights: Literal["auto", "raw", "ema"] = "auto"
    """`auto` takes the averaged weights where training keeps them."""
    precision: Precision = "fp32"
    compile: bool = False
    device: str | None = None
    """By default, the run's."""
    latest_only: bool = False
    """Score only the newest checkpoint of a backlog, and record the others as skipped."""
    max_backlog: Count | None = None
    on_backlog: Literal["pause", "skip"] = "pause"
    max_attempts: Count = 3
    max_secs: Positive | None = None
    """The time that one checkpoint may take. An evaluation that takes longer is stopped, and recorded as failed."""
    timeout_secs: NonNegative = 3600.0
    """How long a following evaluator waits while there is no live trainer."""
    keep_best: KeepBest | None = None
    early_stopping: EarlyStopping | None = None
    plateau_metric: str | None = None
    """The metric that drives a `ReduceLROnPlateau`. By default, the loss of the first inline evaluation."""
    save_predictions: bool = False
    save_prediction_only: bool = False
    """Save predictions and compute no metric, so that the data needs no labels."""
    pictures: Whole = 4
    """How many of the first examples TensorBoard shows, where the task draws them."""
    per_example_limit: Whole = 1_000_000
    """Up to this many examples, each one's values are kept for intervals and comparisons. Beyond it, none are."""
    cache_limit: str | int | None = None
    """Memory for decoded batches while a backlog is scored. By default 512MB, and 0 beside a `memory_limit`."""

    def check(self) -> None:
        super().check()
        if self.input_fn is None and self.score is None:
            raise SettingError("input_fn", "is required", "Or give a function that takes the model, as score.")
        for key in ("input_fn", "steps", "save_predictions", "save_prediction_only") if self.score else ():
            if getattr(self, key):
                raise SettingError(key, "cannot be set beside score, which reads its own data")
        exporters = [self.exporters] if isinstance(self.exporters, Exporter) else self.exporters or ()
        object.__setattr__(self, "exporters", tuple(exporters))
        object.__setattr__(self, "hooks", tuple(self.hooks or ()))
        object.__setattr__(self, "name", "eval" if self.name is None else self.name)
        check_name("name", self.label)
        _ = self.cache_bytes(limited=False)
        check_device_name(self.device or "auto")
        names = [exporter.name for exporter in exporters]
        if len(set(names)) < len(names):
            raise SettingError("exporters", f"must have different names, not {names}")
        if self.when == "after" and (self.early_stopping or self.max_backlog):
            key = "early_stopping" if self.early_stopping else "max_backlog"
            raise SettingError(key, "needs results during training, and `after` gives none", "Use inline or sidecar.")
        if self.plateau_metric and not self.in_lockstep:
            raise SettingError("plateau_metric", "needs an inline evaluation with no delay or throttle")
        if self.save_prediction_only and self.metrics_in_use():
            raise SettingError("save_prediction_only", "computes no metric for best, stop or plateau rules to use")

    @property
    def label(self) -> str:
        return str(self.name)

    def cache_bytes(self, *, limited: bool) -> int:
        """`limited` says that a `memory_limit` bounds the host's memory, of which the model may need all."""
        if self.cache_limit is None:
            return 0 if limited else DEFAULT_CACHE_BYTES
        return 0 if self.cache_limit in (0, "0") else parse_size("cache_limit", self.cache_limit)

    @property
    def all_exporters(self) -> tuple[Exporter, ...]:
        assert isinstance(self.exporters, tuple)
        return self.exporters

    @property
    def in_lockstep(self) -> bool:
        """Whether each checkpoint has its result before the next step is taken."""
        return self.when == "inline" and not self.start_delay_secs and not self.throttle_secs

    def _goals(self) -> list[Goal]:
        exporters = [exporter.goal for exporter in self.all_exporters if isinstance(exporter, BestExporter)]
        goals = (*exporters, self.keep_best, self.early_stopping)
        return [Goal(goal.metric, goal.mode) for goal in goals if goal]

    def metrics_in_use(self) -> list[str]:
        return [goal.metric for goal in self._goals()] + ([self.plateau_metric] if self.plateau_metric else [])

    def declaration(self) -> Declaration:
        first = next((exporter for exporter in self.all_exporters if isinstance(exporter, BestExporter)), None)
        by_function = first is not None and first.goal is None
        return Declaration(
            when=self.when,
            exporters=[exporter.name for exporter in self.all_exporters],
            best=None if by_function else next(iter(self._goals()), None),
            best_exporter=first.name if first else None,
            keep_best=self.keep_best,
            early_stopping=self.early_stopping,
        )

"""What a checkpoint holds of a user's loop: what was handed in, the generators, and where the loop stood."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from milepost.data.passes import Passes
from milepost.errors import some
from milepost.evaluate.running import Metrics
from milepost.run.checkpoints import Checkpoint
from milepost.run.records import Result
from milepost.runtime import codec, randomness
from milepost.runtime.distributed.group import Group
from milepost.session.own_loop.calls import CallRecorder
from milepost.session.own_loop.entries import Entries
from milepost.session.own_loop.updates import UpdateCounter
from milepost.session.resume import load_model
from milepost.session.state import TrainingState
from milepost.state import preserve, weights
from milepost.state.modes import modes_of, set_modes
from milepost.state.optimizer_state import laid_out_as, parameters_in, switchable


@dataclass
class Position:
    """Loops are counted from 1 in the order in which the program begins them, which is how it finds its place again."""

    outer: int = 0
    """The call of `epochs`, or of `batches` outside any epoch."""
    epoch: int = 0
    """Of that loop."""
    inner: int = 0
    """The call of `batches` in that epoch. It is 0 between two epochs."""
    index: int = 0
    """The batches that it has given."""
    passes: int = 0
    """Begun over any data, in the whole run."""
    epochs: int = 0
    """Done in the whole run."""
    mid_update: bool = False
    """A batch has been given since the last update."""
    waypoints: dict[int, Any] = field(default_factory=dict)
    """The generators and the small state: at 0 as this epoch began, and otherwise as that inner loop ended."""


@dataclass(kw_only=True)
class LoopState(TrainingState):
    LASTING = ("break", "end_of_data")

    entries: Entries
    updates: UpdateCounter
    calls: CallRecorder
    at: Position = field(default_factory=Position)
    data: dict[int, Passes] = field(default_factory=dict)
    """By inner loop, the data that it last read."""
    marks: dict[int, Any] = field(default_factory=dict)
    """By inner loop, the saved marks of data that has not been read again yet."""
    held: dict[str, Any] = field(default_factory=dict)
    """While a batch has been read ahead: what reading it may have changed, as it was before."""
    bounds: dict[str, int | None] = field(default_factory=lambda: {"max_steps": None, "max_epochs": None})
    reason: tuple[str, str] | None = None
    """Why the loop is over. It is known only when the block ends, since another loop may follow."""
    metrics: dict[str, Metrics] = field(default_factory=dict)

    def epochs_done(self) -> int:
        return self.at.epochs

    def last_step(self) -> int | None:
        """For a limit on epochs, an estimate from the updates per batch so far."""
        at, epochs, length = self.at, self.bounds["max_epochs"], sum(item.length or 0 for item in self.data.values())
        done = at.epoch * length + at.index
        estimate = round(self.step * epochs * length / done) if epochs and length and done and at.outer == 1 else None
        return min(filter(None, (self.bounds["max_steps"], estimate)), default=None)

    def last_epoch(self) -> float | None:
        return None if self.bounds["max_steps"] else self.bounds["max_epochs"]

    def schedule_text(self) -> str:
        return some(self.entries.scheduler_names())

    def last_batch(self) -> Any:
        return self.calls.recipes(2)[0]["batch"] if self.calls.call else None

    def limits(self) -> dict[str, Any]:
        return self.bounds

    def limit_reached(self, elapsed: float) -> tuple[str, str] | None:
        return self.reason

    def settings(self) -> dict[str, Any]:
        optimizers = {name: {"name": type(item).__name__} for name, item in self.entries.optimizers.items()}
        for name, (group, *_) in ((name, self.entries.built[name]) for name in optimizers):
            optimizers[name] |= {key: item for key, item in group.items() if type(item) in (bool, int, float)}
        return {**optimizers, **self.bounds}

    def probes(self, examples: int) -> list[dict[str, Any]]:
        return self.calls.recipes(examples)

    def on_result(self, result: Result) -> None:
        self.metrics[result.name] = Metrics.of(result)

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        with self.updates.paused(), self.entries.undisturbed():
            yield

    def hold(self) -> None:
        small = {name: item for name, item in self.entries.small().items() if name not in self.entries.optimizers}
        self.held = {"marks": codec.copied(self._marks(), "the training data's state"), "entries": small}

    def _marks(self) -> dict[int, Any]:
        return {inner: passes.mark() for inner, passes in self.data.items()} | self.marks

    def own_state(self) -> dict[str, Any]:
        """What was handed in may differ from rank to rank, as a running loss does. Optimizers are large, and do not."""
        entries, optimizers = self.entries.state_dict(), self.entries.optimizers
        # With several optimizers, one may be gathering gradients while another steps.
        pending = optimizers if self.at.mid_update or len(optimizers) > 1 else {}
        return {
            "position": vars(self.at),
            "marks": self.held["marks"] if self.held else self._marks(),
            "entries": {name: item for name, item in entries.items() if name not in optimizers}
            | self.held.get("entries", {}),
            "gradients": {name: [item.grad for item in parameters_in(each)] for name, each in pending.items()},
            "random": randomness.get_state(self.device),
            "generators": list(map(preserve.generator_state, preserve.generators_in(self.model, self.task))),
        }

    def shared_state(self) -> dict[str, Any]:
        optimizers = {name: item for name, item in self.entries.state_dict().items() if name in self.entries.optimizers}
        return {
            "optimizers": optimizers,
            "groups": self.entries.groups(),
            "built": self.entries.built,
            "modes": modes_of(self.model),
        }

    def restore(self, checkpoint: Checkpoint, seed: int, group: Group, *, first: bool) -> Mapping[str, Any]:
        """The `first` time, the global generators are left, so that the code before the loop draws as it did then."""
        saved, source = load_model(self.task, self.model, checkpoint, seed, group), f"checkpoint {checkpoint.step}"
        entries = saved["entries"] | saved["optimizers"]
        if first:
            self.changed = self.entries.compare(entries, saved["built"], source)
            self.at, self.marks = Position(**saved["position"]), saved["marks"]
        self.entries.load(entries, saved["groups"], source, in_pass=not first)
        self.ctx.step = checkpoint.step
        if first:
            return saved
        set_modes(self.model, saved["modes"])
        for name in saved["gradients"].keys() & self.entries.optimizers.keys():
            for item, gradient in zip(
                parameters_in(self.entries.optimizers[name]), saved["gradients"][name], strict=True
            ):
                item.grad = None if gradient is None else laid_out_as(item, gradient.to(item.device))
        for generator, own in zip(preserve.generators_in(self.model, self.task), saved["generators"], strict=False):
            preserve.set_generator_state(generator, own)
        if saved["random"]:
            randomness.set_state(saved["random"], self.device)
        return saved

    def has_unsaved_parameters(self, checkpoint: Checkpoint) -> bool:
        """A schedule-free optimizer's are never the saved ones. Buffers move in a batch that makes no update."""
        if switchable(self.entries.optimizers.values()):
            return False
        saved, own = json.loads(checkpoint.read(weights.INDEX))["raw"], weights.parameters_of(self.model)
        return any(weights.describe(own[name])["xxh3_128"] != saved[name]["xxh3_128"] for name in own.keys() & saved)

    def note_waypoint(self, inner: int) -> None:
        self.at.waypoints[inner] = {"random": randomness.get_state(self.device), "entries": self.entries.small()}

    def rewind_to(self, inner: int) -> None:
        """The code on the way to the saved place runs again, and must work out the same local variables."""
        if waypoint := self.at.waypoints.get(inner):
            self.entries.rewind(waypoint["entries"])
            randomness.set_state(waypoint["random"], self.device)

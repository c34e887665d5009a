"""What people watch: log lines, a bar on a terminal, TensorBoard's curves, and the record of this attempt."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from milepost.errors import printable
from milepost.notices import duration_text, say
from milepost.run.logs.attempts import AttemptLog, Outcome
from milepost.run.logs.events import EventLog, Picture
from milepost.session.state import TrainingState
from milepost.spec.specs import RunConfig
from milepost.storage.files import Files

_BAR_SECS = 0.2
_ATTEMPT_SECS = 5.0


class _Window:
    """The steps since the last report. Their values are kept as they are, and read only when it is made."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self.outputs: list[Mapping[str, Any]] = []
        self.steps = 0
        self._mark = dataclasses.replace(state.meter)

    def close(self) -> dict[str, float]:
        state, steps, before = self._state, self.steps, self._mark
        names = dict.fromkeys(name for outputs in self.outputs for name in outputs)
        means = {name: _mean([outputs[name] for outputs in self.outputs if name in outputs]) for name in names}
        self.outputs, self.steps, self._mark = [], 0, dataclasses.replace(now := state.meter)
        secs, groups = (
            now.step_secs - before.step_secs,
            [item.param_groups[0] for item in state.ctx.optimizers.values()],
        )
        return {
            **{name: mean for name, mean in means.items() if mean is not None},
            **({"learning_rate": float(groups[0].get("lr", math.nan))} if groups else {}),
            "time/step_secs": secs / steps,
            "time/data_secs": (now.data_secs - before.data_secs) / steps,
            "time/examples_per_sec": (now.examples - before.examples) / secs if secs else 0.0,
        }


def _mean(values: list[Any]) -> float | None:
    """Of the finite values, so that one skipped step does not blank out a hundred. None for what is no number."""
    if set(map(type, values)) == {torch.Tensor} and not any(map(torch.Tensor.dim, values)):
        places = dict.fromkeys(value.device for value in values)  # A constant loss is often made on the host.
        stacks = (torch.stack([value for value in values if value.device == place]) for place in places)
        numbers = [number for stack in stacks for number in stack.tolist()]
    elif set(map(type, values)) <= {int, float}:
        numbers = values
    elif all(isinstance(value, torch.Tensor) or hasattr(value, "__float__") for value in values):
        numbers = [float(torch.as_tensor(value).float().mean()) for value in values]
    else:
        return None
    finite = list(filter(math.isfinite, numbers))
    return sum(finite) / len(finite) if finite else math.nan


class Progress:
    """On any rank but the chief it shows and writes nothing."""

    def __init__(self, state: TrainingState, config: RunConfig, events: EventLog, store: Files, step: int) -> None:
        """`step` is the one that this attempt went on from."""
        self._state, self._events, self._chief = state, events, state.ctx.is_chief
        self._line_steps = (config.log_step_count_steps or 0) * self._chief
        self._summary_steps = (config.save_summary_steps or 0) * self._chief
        self._recorded = step
        self._lines, self._summaries = _Window(state), _Window(state)
        self._windows = [self._lines] * bool(self._line_steps) + [self._summaries] * bool(self._summary_steps)
        self._first_step, self._began = step, time.monotonic()
        self._attempt = AttemptLog(store, step) if self._chief else None
        self._waits, self._noted = {"save": 0.0, "evaluation": 0.0}, self._began
        self._bar: Any = None
        self._next_draw = math.inf
        if sys.stderr and sys.stderr.isatty() and self._line_steps:
            self._open_bar()

    def _open_bar(self) -> None:
        from rich import console, progress, table

        one_line = table.Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=12),
            progress.TextColumn("{task.description}", markup=False, table_column=one_line),
            console=console.Console(stderr=True, soft_wrap=True),
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
            expand=True,
        )
        self._task = self._bar.add_task("starting", total=self._state.last_step(), completed=self._first_step)
        self._bar.start()
        self._next_draw, self._latest = 0.0, dict[str, float]()

    def record(self, outputs: Sequence[Mapping[str, Any]], now: float) -> None:
        step = self._state.ctx.step
        steps, self._recorded = step - self._recorded, step  # Several, where others train asynchronously.
        for window in self._windows:
            window.outputs += outputs
            window.steps += steps
        if self._summary_steps and step % self._summary_steps < steps:
            self._summarize()
        if self._line_steps and step % self._line_steps < steps:
            self._report()
        if now >= self._next_draw:
            self._next_draw = now + _BAR_SECS
            if self._lines.steps and self._state.device.type == "cpu":  # Elsewhere, reading a loss is a wait.
                self._latest = self._lines.close()
            self._draw()

    def _summarize(self) -> None:
        self._write_logged()
        self._events.scalars(self._state.step, self._summaries.close())

    def _report(self) -> None:
        self._write_logged()
        if self._bar:
            self._latest = self._lines.close()
        else:
            say(self._line(self._lines.close()))

    def _draw(self) -> None:
        self._bar.update(
            self._task,
            total=self._state.last_step(),
            completed=self._state.step,
            description=printable(self._line(self._latest)),
        )

    def _line(self, values: Mapping[str, float]) -> str:
        step, last = self._state.step, self._state.last_step()
        parts = [f"step {step}/{last}" if last else f"step {step}"]
        parts += [
            f"{name} {value:.4g}" for name, value in values.items() if not name.startswith(("time/", "learning_"))
        ]
        if values:
            parts += [f"lr {values['learning_rate']:.3g}"] if "learning_rate" in values else []
            parts += [
                f"{values['time/step_secs'] * 1000:.1f} ms/step",
                f"data {values['time/data_secs'] * 1000:.1f} ms",
                f"{values['time/examples_per_sec']:.0f} examples/s",
            ]
        if last and step > self._first_step:
            pace = (time.monotonic() - self._began) / (step - self._first_step)
            parts.append(f"ETA {duration_text(max(last - step, 0) * pace)}")
        return "  ".join(parts)

    @contextlib.contextmanager
    def waiting_for(self, what: Literal["save", "evaluation"]) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._waits[what] += time.monotonic() - began

    def note_attempt(self, outcome: Outcome | None = None, detail: str = "") -> None:
        """Bring the attempt's record up to date: at its end, and before that every few seconds at most."""
        meter, now = self._state.meter, time.monotonic()
        if self._attempt and (outcome or now - self._noted >= _ATTEMPT_SECS):
            self._noted = now
            seconds = {"data": meter.data_secs, "step": meter.step_secs - meter.data_secs, **self._waits}
            seconds["other"] = max(now - self._began - sum(seconds.values()), 0.0)
            self._attempt.update(step=self._state.step, seconds=seconds, outcome=outcome, detail=detail)
            if outcome:
                self._attempt = None

    def _write_logged(self) -> None:
        ctx = self._state.ctx
        logged, ctx.logged = ctx.logged, []
        for step, name, value in logged if self._chief else ():
            if isinstance(value, Picture):
                self._events.image(step, name, value)
            else:
                self._events.scalars(step, {name: _mean([value])})

    def flush(self, *, wait: bool = True) -> dict[str, int]:
        """Write out what is pending. Returns how far the event files then reach.

        Without `wait`, what hooks have logged on an accelerator is left for the next log line or summary.
        """
        if wait or self._state.device.type == "cpu" or not self._chief:
            self._write_logged()
        if not self._chief:
            return {}
        self.note_attempt()
        return self._events.position()

    def finish(self) -> None:
        """Report the steps since the last report, so that even a short run shows its loss."""
        if self._summaries.steps:
            self._summarize()
        if self._lines.steps:
            self._report()

    def close(self) -> None:
        if self._bar:
            self._draw()
            self._bar.stop()

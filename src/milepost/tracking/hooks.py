"""The hooks for MLflow and Weights & Biases.

A client in the trainer's own process could hold up a step, or draw on the generators that a resume must repeat.
"""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from milepost.errors import ConfigError, require
from milepost.notices import warn
from milepost.runtime import lifeline
from milepost.settings import Positive, validate
from milepost.spec.experiment import Experiment
from milepost.spec.hooks import Hook


class Tracker(Hook):
    chief_only = True
    kind: ClassVar[str]
    """Its client's module, and the extra that installs that."""

    def __init__(self, wait_secs: float, **options: Any) -> None:
        if not importlib.util.find_spec(self.kind):
            require(self.kind, self.kind)
        self._wait_secs, self._options = validate("wait_secs", Positive, wait_secs), options
        try:
            json.dumps(options, default=os.fspath)
        except TypeError as error:
            raise ConfigError(f"{type(self).__name__} takes only plain values: {error}") from None

    @contextlib.contextmanager
    def following(self, run: str) -> Iterator[None]:
        request = {"kind": self.kind, "run": run, "options": self._options, "wait_secs": self._wait_secs}
        output = 2 if sys.__stderr__ else subprocess.DEVNULL
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "milepost.tracking.follower"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, "PYTHONPATH": lifeline.python_path()},
            start_new_session=True,  # It outlasts Ctrl-C, or a kill, long enough to say how the run has ended.
            bufsize=0,
        )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request, default=os.fspath).encode() + b"\n")
        try:
            yield
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(b"\n", self._wait_secs)
            if process.poll() != 0:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                warn(
                    f"{type(self).__name__} does not have all of this run. Run the same command again to send the rest."
                )


class MLflow(Tracker):
    """Sends the run's settings, training curves and results to MLflow, as one run across all resumes.

    What is left out comes from MLflow's own environment variables. At the end, training waits `wait_secs` for it.
    """

    kind = "mlflow"

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        wait_secs: float = 60.0,
    ) -> None:
        self.experiment = validate("experiment", str | None, experiment)
        super().__init__(wait_secs, experiment=experiment, uri=tracking_uri, name=run_name, tags=dict(tags or {}))


class WandB(Tracker):
    """The same for Weights & Biases. `options` go to `wandb.init`, as `entity`, `group`, `tags` or `mode` may."""

    kind = "wandb"

    def __init__(self, project: str | None = None, *, wait_secs: float = 60.0, **options: Any) -> None:
        self.project = validate("project", str | None, project)
        super().__init__(wait_secs, project=project, **options)


def trackers_of(experiment: Experiment) -> Sequence[Tracker]:
    """One that is given to an evaluation follows the whole run too."""
    hooks = [*experiment.training_hooks, *(hook for spec in experiment.eval_specs for hook in spec.hooks or ())]
    return list(dict.fromkeys(hook for hook in hooks if isinstance(hook, Tracker)))

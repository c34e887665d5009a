"""Carrying out an experiment: in the role that the environment gives this process, or on a remote cluster."""

from milepost.errors import ConfigError
from milepost.evaluate.running import Outcome
from milepost.launch import roles
from milepost.runtime import devices
from milepost.runtime.distributed import joining
from milepost.runtime.signals import StopSignals
from milepost.spec.experiment import Experiment


def run_experiment(experiment: Experiment, signals: StopSignals | None = None) -> Outcome:
    """Only the chief, or the client of a remote cluster, gets an outcome with anything in it."""
    devices.check_versions()
    averages = experiment.training.ema_decay is not None
    for spec in experiment.eval_specs:
        if spec.weights == "ema" and not averages:
            raise ConfigError(f"the evaluation `{spec.label}` asks for EMA weights, and ema_decay is not set")
    if experiment.config.remote_cluster:
        from milepost.launch.ray_client import run_remotely

        return run_remotely(experiment, joining.placement())
    return roles.play(experiment, joining.placement(), signals or StopSignals())

"""Milepost's training loop. Saving, resuming and evaluating are the session's, as they are for a user's loop."""

from collections.abc import Callable

from milepost.notices import say
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.session.start import starting
from milepost.session.training import TrainingSession
from milepost.spec.experiment import Experiment
from milepost.train import building
from milepost.train.loss_table import print_loss_table
from milepost.train.state import TaskState
from milepost.train.step import Stepper
from milepost.train.strategy import Strategy


def train(
    experiment: Experiment,
    place: Placement,
    signals: StopSignals,
    strategy: Strategy,
    stepper: Callable[[TaskState], Stepper] = Stepper,
) -> None:
    experiment = experiment.task.prepare_run(experiment, place)
    spec, stops_early = experiment.training, any(item.early_stopping for item in experiment.eval_specs)
    if not (any(spec.limits().values()) or spec.hooks or stops_early):
        say("no limit is set, so training goes on until it is interrupted")
    with (
        starting(experiment, place, strategy.group, signals) as start,
        building.opened_parts(experiment, strategy) as parts,
    ):
        checkpoint = start.origin.checkpoint
        state = building.restored(parts, checkpoint) if checkpoint else building.begun(parts)
        with TrainingSession(start, state) as session:
            session.choose_probe()
            if session.replaces_a_run():  # A run is not deleted for a program that cannot take a step.
                state.try_loss()
            if session.open():
                _loop(session, stepper(state))
            if state.dry_runs.frozen and strategy.group.chief:
                print_loss_table(start.run, state, experiment.config.seed)
            state.release()
            session.conclude()


def _loop(session: TrainingSession, stepper: Stepper) -> None:
    ctx = stepper.state.ctx
    session.listen()
    while not session.stopping():
        stepped = stepper.advance(session.signalled)
        if session.after_step([ctx.outputs] if stepped else []) and session.save_due():
            session.save()
    session.end()

"""What runs on a Ray cluster: an actor that plays one role on one thread, and answers the client on another."""

import logging.handlers
import os
import queue
import traceback
from typing import Any

import cloudpickle

from milepost.errors import ConfigError, Interrupted, MilepostError, explain, require
from milepost.evaluate.running import Outcome
from milepost.launch import roles
from milepost.notices import logger
from milepost.run.directory import Run
from milepost.runtime import pickling
from milepost.runtime.distributed import sockets
from milepost.runtime.distributed.placement import Address, Placement
from milepost.runtime.signals import StopSignals
from milepost.spec.experiment import Experiment

_CARDS = "CUDA_VISIBLE_DEVICES"


class Actor:
    def __init__(self) -> None:
        self._records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        self._signals = StopSignals()
        logger().handlers[:] = [logging.handlers.QueueHandler(self._records)]
        logger().propagate = False

    def address(self) -> Address:
        host = require("ray.util", "ray").get_node_ip_address()
        return Address(host, sockets.free_port(host))

    def cards(self) -> str:
        return os.environ.get(_CARDS, "")

    def show_cards(self, cards: str) -> None:
        os.environ[_CARDS] = cards

    def header(self, model_dir: str) -> dict[str, Any] | None:
        """The client may have no access to the run."""
        try:
            return Run(model_dir).header()
        except (MilepostError, OSError):  # `play` meets it again, where it is reported or overwritten.
            return None

    def play(self, payload: bytes, place: Placement) -> bytes:
        """For `unpack_ending`. Ray would wrap an error in a class of its own, and take a `SystemExit` for a death."""
        try:
            return bytes(cloudpickle.dumps(roles.play(unpack_experiment(payload), place, self._signals)))
        except Interrupted as stop:
            return bytes(cloudpickle.dumps(int(stop.signal)))
        except (Exception, SystemExit) as error:  # noqa: BLE001  # The client raises it.
            return _pack_error(error, place.name)

    def relay(self, signal: int | None) -> list[tuple[int, str]]:
        """Takes a stop signal, and gives what has been logged since the last call."""
        self._signals.received = self._signals.received or signal
        records = (self._records.get() for _ in range(self._records.qsize()))
        return [(record.levelno, record.getMessage()) for record in records]


def pack_experiment(experiment: Experiment) -> bytes:
    try:
        return pickling.packed((experiment, pickling.process_settings()))
    except Exception as error:  # Pickling runs the objects' own code, and may raise anything.
        raise ConfigError(
            f"the task or the specs cannot be sent to the cluster: {explain(error)}. "
            "Open files, locks and connections belong inside input_fn."
        ) from error


def unpack_experiment(payload: bytes) -> Experiment:
    experiment: Experiment
    try:
        experiment, theirs = cloudpickle.loads(payload)
    except ImportError as error:
        raise ConfigError(
            f"the cluster cannot import what the task or the specs use: {error}. Install it on every node, "
            "or call ray.init with a runtime_env first."
        ) from error
    pickling.adopt(*theirs)
    return experiment


def _pack_error(error: BaseException, who: str) -> bytes:
    if not isinstance(error, MilepostError):  # Pickling drops the traceback.
        error.add_note(f"It was raised on the cluster, by {who}:\n{''.join(traceback.format_exception(error))}")
    try:
        cloudpickle.loads(packed := cloudpickle.dumps(error))
    except Exception:  # noqa: BLE001  # Many exception classes cannot be rebuilt from their `args`.
        packed = cloudpickle.dumps(MilepostError(f"{who} failed: {explain(error)}"))
    return bytes(packed)


def unpack_ending(packed: bytes) -> Outcome | BaseException:
    ending: Outcome | BaseException | int = cloudpickle.loads(packed)
    return Interrupted(ending) if isinstance(ending, int) else ending

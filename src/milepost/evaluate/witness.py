"""An evaluator in the trainer's process shares its globals and classes, so state kept there would pass the proof.

Such state shows when the evaluator's own model, on weights that have not changed, answers the probe in another way.
"""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from milepost.evaluate import traces
from milepost.notices import warn
from milepost.run.records import NOT_PROVED
from milepost.runtime import devices
from milepost.state import preserve, probe, proof, weights
from milepost.state.proof import CheckpointLoader, Proof
from milepost.state.tensor_files import Tensors


class _Answer(NamedTuple):
    probe: Mapping[str, Any]
    task_state: Any
    weights: str | None = None


class Witness:
    """It asks again when something that the code reads has changed, and at every doubling of the checkpoints seen."""

    def __init__(self, loader: CheckpointLoader, spared: Callable[[nn.Module], Tensors]) -> None:
        """`spared` gives the tensors that a probe need not copy."""
        self._spared = spared
        self._loader, self._seen, self._finding, self._program = loader, 0, "", ""
        self._earlier: _Answer | None = None

    def _program_changed(self) -> bool:
        """Since it was last asked: whether anything has that the code of the model and the loss reads."""
        now = traces.of_training(self._loader.task, self._loader.trained, everything=True).digest
        before, self._program = self._program, now
        return before != now

    def begin(self, recipe: Mapping[str, Any]) -> None:
        """Before training changes anything."""
        task, model, device = self._loader.task, self._loader.trained, self._loader.device
        with contextlib.suppress(Exception):  # The proof will meet a real fault again, and name it.
            reading = probe.run(task, devices.moved(model, device), recipe, device, self._spared(model))
            self._earlier = _Answer({**recipe, "raw": reading}, copy.deepcopy(task.state_dict()))

    def ask_again(self) -> None:
        """Before the next weights are loaded."""
        earlier, self._earlier = self._earlier, None
        self._seen += 1
        if self._finding or earlier is None or not (self._program_changed() or self._seen.bit_count() == 1):
            return
        with contextlib.suppress(Exception):  # As above.
            if place := self._difference(earlier):
                self._finding = (
                    f"on unchanged weights, {place} Training changes something in a global, on a class or on the "
                    "task that no checkpoint holds, so another process would not get these scores. Keep it in a "
                    "buffer, or in the task's state_dict."
                )
                warn(f"the checkpoints are {NOT_PROVED}: {self._finding}")

    def _difference(self, earlier: _Answer) -> str | None:
        task, model, device = self._loader.task, self._loader.trained, self._loader.device
        spared = self._spared(devices.moved(model, device))
        claim = Proof(weights="raw", fingerprint="", tensors=spared, task_state=None, checks=[], quiet=True)
        with preserve.task_state(task, earlier.task_state):
            problem = proof.replay(task, model, device, earlier.probe, claim)
        if not problem or earlier.weights not in (None, weights.fingerprint(model)):  # A model may write to its own.
            return None
        return proof.without_advice(problem)

    def hear(self, given: Proof) -> None:
        """Once they are."""
        if self._finding:
            given.notes.append(f"{NOT_PROVED}: {self._finding}")
        elif given.answer:
            self._earlier = _Answer(given.answer, given.task_state, given.fingerprint)

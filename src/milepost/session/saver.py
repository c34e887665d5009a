"""A save is a copy into reused buffers and a probe, in the loop, and then a write in the background."""

import contextlib
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from milepost.errors import MilepostError, NonFiniteError, StoreError, explain
from milepost.notices import warn
from milepost.run import checkpoints
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.runtime import codec
from milepost.runtime.distributed.group import ALONE
from milepost.runtime.resources import out_of_memory
from milepost.spec.task import overrides
from milepost.state import probe, proof, weights
from milepost.state.snapshot import Snapshot, Staging
from milepost.state.tensor_files import check_storable
from milepost.train.learner import TRAINING, Learner


class Saver:
    """One write is under way at most, so saving needs one copy of the state however slow the disk is."""

    def __init__(self, run: Run, learner: Learner) -> None:
        """Refuses, before any step, state that could not be saved."""
        self._run, self._learner = run, learner
        self._writers = learner.group if learner.sharded else ALONE
        self._writes = learner.sharded or learner.group.chief
        self._staging = Staging(self._writers)
        self._thread = ThreadPoolExecutor(1, "milepost-save")
        self._writing: Future[Checkpoint | None] | None = None
        self._about = {
            "class": f"{type(learner.task).__module__}:{type(learner.task).__name__}",
            "seed": learner.config.seed,
            "description": proof.description_of(learner.task),
        }
        tensors = weights.weights_of(learner.model)
        check_storable(tensors)
        codec.Encoder({}).encode(learner.task_state(), "the task's state")
        codec.Encoder({}).encode(learner.state_dict(), TRAINING)
        # Masks and quantisation observers hold infinities from the start.
        buffers = {weights.plain_name(name) for name, _ in learner.model.named_buffers(remove_duplicate=False)}
        self._may_be_infinite = {
            name for name in buffers & tensors.keys() if not math.isfinite(weights.norm(tensors[name]))
        }
        self._recipe = self._choose_probe() if learner.config.probe_examples and self._writes else None

    def _choose_probe(self) -> dict[str, Any] | None:
        """The fullest probe that this task can run: outputs and losses, or else losses and the modules' traces."""
        learner, problem = self._learner, None
        piece = learner.source.sample(learner.config.probe_examples)
        for calls in ("probe",) if overrides(learner.task, "probe") else ("outputs", "loss"):
            try:
                recipe = {"batch": codec.copied(piece.batch, "the batch", lenient=True), "calls": calls}
                probe.run(learner.task, learner.model, recipe, learner.device, {})
            except Exception as error:  # noqa: BLE001  # The user's code was not written for this batch or mode.
                problem = explain(error)
            else:
                return recipe
        if not learner.step:
            learner.try_loss()  # It may be the loss that is broken, and not the probe.
        warn(f"checkpoints will have no probe, and are proved by checksums and fingerprints alone: {problem}")
        return None

    def save(self, fence: Callable[[], None], extra: Mapping[str, Any], **facts: Any) -> None:
        """The last write must be over. `extra` joins the training state, and `facts` the manifest."""
        assert self._writing is None
        learner, snapshot = self._learner, Snapshot(self._staging)
        learner.updater.check()
        state = learner.state_to_save()
        if not self._writes:
            self._writing = self._thread.submit(lambda: None)
            return
        live = learner.weights()
        # The optimizer's state is most of the bytes, and the probe does not touch it, so the two overlap.
        with snapshot.adding_state(TRAINING, {**state, **extra}, self._thread):
            for kind, tensors in live.items():
                snapshot.add_weights(kind, tensors)
            snapshot.add_state(proof.TASK, {**self._about, "state": learner.task_state()})
            if self._recipe and (readings := self._probe(self._recipe, snapshot, live)):
                snapshot.add_state(probe.PART, {**self._recipe, **readings}, lenient=True)
        self._writing = self._thread.submit(self._write, snapshot, learner.step, fence, facts)

    def _probe(self, recipe: Mapping[str, Any], snapshot: Snapshot, live: Mapping[str, Any]) -> dict[str, Any] | None:
        task, model, device = self._learner.task, self._learner.model, self._learner.device
        try:
            return {
                kind: probe.run(task, model, recipe, device, saved, None if kind == "raw" else live[kind])
                for kind, saved in snapshot.weights.items()
            }
        except Exception as error:  # The proof must never cost a checkpoint, unless ranks are out of step by now.
            if self._learner.sharded:
                raise
            cause = "there was no memory for it" if out_of_memory(error) else explain(error)
            warn(f"checkpoint {self._learner.step} has no probe: {cause}")
            return None

    def _write(
        self, snapshot: Snapshot, step: int, fence: Callable[[], None], facts: Mapping[str, Any]
    ) -> Checkpoint | None:
        run, writers = self._run, self._writers.background
        draft = checkpoints.Draft(run.store, run.checkpoints.folder_of(step), fence, run.journal)
        try:
            files, fingerprints = snapshot.contents(self._may_be_infinite)
            with writers.agreeing():
                if writers.chief:
                    draft.open()
            with draft.removed_on_failure() if writers.chief else contextlib.nullcontext(), writers.agreeing():
                own = draft.write(files)
            written = {name: entry for entries in writers.collect(own) for name, entry in entries.items()}
            if not writers.chief:
                return None
            saved = draft.seal(written, step=step, fingerprints=fingerprints, **facts)
        except NonFiniteError as error:
            raise NonFiniteError(f"by step {step}, {error}. That step was not saved.") from None
        except OSError as error:
            raise StoreError(
                f"checkpoint {step} could not be written to {run}: {error}. Older ones are untouched."
            ) from error
        try:
            run.clean_up()
        except (OSError, MilepostError) as error:
            warn(f"old checkpoints could not be deleted: {error}")
        return saved

    def collect(self, *, wait: bool) -> Checkpoint | None:
        """The checkpoint whose write has just ended. A failed write is raised here, in the loop."""
        group = self._learner.group
        if self._writing is None or not (wait or group.broadcast(self._writing.done())):
            return None
        writing, self._writing = self._writing, None
        with group.agreeing():
            saved = writing.result()
        fields = group.broadcast(saved and saved.plain())
        return saved or Checkpoint.from_plain(fields or {}, self._run.store)

    def close(self) -> None:
        self._thread.shutdown()
        self._staging = Staging()

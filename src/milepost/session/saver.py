"""A save is a copy into reused buffers and a probe, in the loop, and then a write in the background."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from torch import nn

from milepost.errors import MilepostError, NonFiniteError, StoreError, explain
from milepost.notices import say, size_text, warn
from milepost.run import checkpoints
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.runtime import codec
from milepost.runtime.distributed.group import ALONE, Group
from milepost.runtime.distributed.replicas import check_replicas
from milepost.runtime.resources import out_of_memory
from milepost.runtime.threads import ThreadPerJob
from milepost.session.shapes import OtherShapes
from milepost.session.state import TRAINING, TRAINING_WEIGHTS, TrainingState
from milepost.spec.specs import RunConfig
from milepost.spec.task import description_of
from milepost.state import frozen, probe, proof, weights
from milepost.state.snapshot import Snapshot, Staging
from milepost.state.task_device import host_tensors
from milepost.state.tensor_files import Tensors, check_storable, read_state

_WORTH_SHARING = 2**25


class Saver:
    """One write is under way at most, so saving needs one copy of the state however slow the disk is."""

    def __init__(self, run: Run, state: TrainingState, config: RunConfig, group: Group) -> None:
        """Refuses, before any step, state that could not be saved."""
        self._run, self._state, self._config, self._group = run, state, config, group
        self._writers = group if state.sharded else ALONE
        self._writes = state.sharded or group.chief
        self._staging = Staging(self._writers)
        self._thread = ThreadPerJob("milepost-save")
        self._writing: Future[Checkpoint | None] | None = None
        self._about = {
            "class": f"{type(state.task).__module__}:{type(state.task).__name__}",
            "seed": config.seed,
            "description": description_of(state.task),
        }
        tensors = weights.weights_of(state.model)
        check_storable(tensors)
        codec.Encoder({}).encode(state.task.state_dict(), "the task's state")
        codec.Encoder({}).encode(state.own_state() | state.shared_state(), TRAINING)
        # Masks and quantisation observers hold infinities from the start.
        buffers = state.model.named_buffers(remove_duplicate=False)
        made = {weights.plain_name(name) for name, item in buffers if not nn.parameter.is_lazy(item)}
        self._may_be_infinite = {
            name for name in made & tensors.keys() if not math.isfinite(weights.norm(tensors[name]))
        }
        self.recipe: dict[str, Any] | None = None
        self._shapes: OtherShapes | None = None
        self._base = frozen.Base()

    def store_frozen(self, resumed: Checkpoint | None, fence: Callable[[], None]) -> None:
        """Before the first step, so that no save waits for it. `resumed` is a checkpoint of this run."""
        model, run = self._state.model, self._run
        if self._config.save_frozen_once is None and not resumed:
            size = frozen.size_of(frozen.frozen_in(model).values())
            if size >= _WORTH_SHARING and 2 * size >= frozen.size_of(model.parameters()):
                say(f"each checkpoint holds {size_text(size)} of frozen tensors. save_frozen_once stores them once.")
        if not self._config.save_frozen_once:
            return
        earlier = frozen.Base.of(resumed) if resumed and self._writes else self._base
        with contextlib.nullcontext() if self._state.sharded else self._group.agreeing():
            try:
                self._base = frozen.store(run, model, earlier, self._writers, fence) if self._writes else earlier
                if self._group.chief:
                    run.sweep_frozen(self._base.files)
            except OSError as error:
                raise StoreError(f"the frozen tensors could not be written to {run}: {error}") from error

    def _spared(self) -> Tensors:
        return frozen.uncopied(self._state.model) if self._config.save_frozen_once else {}

    def choose_probe(self, resumed: Checkpoint | None) -> None:
        """The first of the state's recipes that can be run. A model that differentiates itself needs autograd."""
        state, problems = self._state, []
        if not (self._config.probe_examples and self._writes):
            return
        for offered, more in itertools.product(state.probes(self._config.probe_examples), ({}, {"gradients": True})):
            try:
                recipe = {**offered, **more, "batch": codec.copied(offered["batch"], "the batch", lenient=True)}
                probe.run(state.task, state.model, recipe, state.device, self._spared())
            except Exception as error:  # noqa: BLE001  # The user's code was not written for this batch or mode.
                problems.append(explain(error))
            else:
                self.recipe = recipe
                self._watch_shapes(recipe, resumed)
                return
        if not state.step and (state.sharded or self._group.size == 1):  # A pass in train mode may need every rank.
            state.try_loss()  # It may be the loss that is broken, and not the probe.
        problem = problems[-1] if problems else "the model was not called in the first step"
        warn(f"checkpoints will have no probe, and are proved by checksums and fingerprints alone: {problem}")

    def _watch_shapes(self, recipe: dict[str, Any], resumed: Checkpoint | None) -> None:
        if type(self._state.task).serving.__module__.startswith("milepost.tasks."):  # They name their own free axes.
            return
        self._shapes = OtherShapes(recipe["batch"], cut=recipe["calls"] != "model")
        recipe[probe.OTHERS] = self._shapes.batches
        if resumed and f"{probe.PART}.json" in resumed.files:
            earlier = read_state(resumed, probe.PART)
            for batch in (earlier["batch"], *earlier.get(probe.OTHERS, ())):
                self._shapes.offer(batch)

    def note_shapes(self) -> None:
        if self._shapes and (batch := self._state.last_batch()) is not None:
            with contextlib.suppress(MilepostError):  # It holds something that cannot be saved.
                self._shapes.offer(batch)

    def save(self, fence: Callable[[], None], extra: Mapping[str, Any], **facts: Any) -> None:
        """The last write must be over. `extra` joins the training state, and `facts` the manifest."""
        assert self._writing is None
        state, snapshot = self._state, Snapshot(self._staging, self._base)
        state.synchronize()
        self.note_shapes()
        if self._group.size > 1 and not state.sharded:
            check_replicas(state.model, self._group)
        if state.save_switches():
            with state.as_saved() as training:
                self._add_model(snapshot)
            snapshot.add_state(TRAINING, self._training_state({**extra, TRAINING_WEIGHTS: training}))
        else:  # The optimizer's state is most of the bytes, and the probe does not touch it, so the two overlap.
            with snapshot.adding_state(TRAINING, self._training_state(extra), self._thread):
                self._add_model(snapshot)
        write = functools.partial(self._write, snapshot, state.step, fence, facts) if self._writes else lambda: None
        self._writing = self._thread.submit(write)

    def _training_state(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        """Its own entries are rank 0's. Each other rank's stand beside them, for a resume on as many ranks."""
        state, group, own = self._state, self._group, self._state.own_state()
        ranks = {}
        if group.size > 1:
            entries = state.model.state_dict(keep_vars=True).items()
            buffers = {weights.plain_name(name): item for name, item in entries if not isinstance(item, nn.Parameter)}
            ranks["ranks"] = group.collect(own | {"task": state.task.state_dict(), "buffers": buffers})[1:]
        return {**own, **state.shared_state(), "facts": state.facts, **ranks, **extra} if self._writes else {}

    def _add_model(self, snapshot: Snapshot) -> None:
        if not self._writes:
            return
        live = self._state.weights()
        snapshot.add_weights(live)
        own = self._state.task.state_dict()
        snapshot.add_state(proof.TASK, {**self._about, "state": own, **host_tensors(own, self._state.device)})
        if self.recipe and (readings := self._probe(self.recipe, snapshot, live)):
            snapshot.add_state(probe.PART, {**self.recipe, **readings}, lenient=True)

    def _probe(self, recipe: Mapping[str, Any], snapshot: Snapshot, live: Mapping[str, Any]) -> dict[str, Any] | None:
        state, spared = self._state, self._spared()
        try:
            return {
                kind: probe.run(
                    state.task,
                    state.model,
                    recipe,
                    state.device,
                    {**spared, **saved},
                    None if kind == "raw" else live[kind],
                )
                for kind, saved in snapshot.weights.items()
            }
        except Exception as error:  # The proof must never cost a checkpoint, unless ranks are out of step by now.
            if state.sharded:
                raise
            cause = "there was no memory for it" if out_of_memory(error) else explain(error)
            warn(f"checkpoint {state.step} has no probe: {cause}")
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
            saved = draft.seal(written, step=step, fingerprints=fingerprints, frozen=snapshot.shared_files, **facts)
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
        group = self._group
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

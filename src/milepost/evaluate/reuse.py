"""Whether an evaluation is still the one that gave a run's earlier results."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from milepost.errors import DamagedError, PeerError, explain, some
from milepost.evaluate import traces
from milepost.evaluate.scorer import Score, Scorer
from milepost.notices import say, warn
from milepost.run import documents
from milepost.run.checkpoints import Checkpoint
from milepost.run.definitions import Definition, define
from milepost.run.directory import Run
from milepost.run.records import Result
from milepost.spec.task import Task
from milepost.state.proof import Proof

_MOST_REPEATED = 5


class Reuse:
    """A change to the data or the metrics retires results. One to other code does so only if it changes a score."""

    def __init__(
        self,
        run: Run,
        task: Task,
        scorer: Scorer,
        prove: Callable[[Checkpoint, str], Proof | None],
        measure: Callable[[Checkpoint, str], tuple[Proof, Any, Score]],
    ) -> None:
        self._run, self._scorer, self._name, self._prove, self._measure = run, scorer, scorer.spec.label, prove, measure
        self._task = None if scorer.spec.score else traces.of_task(task, scorer.spec.hooks or ())
        self.definition = functools.cache(self._define)
        """For a set of weights."""

    def unrecorded(self, weights: str) -> Definition:
        task = {"task": self._task.digest} if self._task else {}
        return Definition(settings=self._scorer.settings(weights), basis=self._scorer.basis() | task)

    def _define(self, weights: str) -> Definition:
        own = self.unrecorded(weights)
        found = define(self._run, self._name, own.settings, own.basis, self._agrees)
        unseen = [*self._scorer.unseen, *(self._task.unseen if self._task else ())]
        if unseen and self._run.records.current(self._name) == found.digest:
            say(
                f"{self._name} reuses its earlier results. A change would go unnoticed in {some(unseen)}. "
                "If you made one, give the evaluation a new name."
            )
        return found

    def _agrees(self, digest: str, recorded: bool) -> bool:
        """Whether code that may have changed still gives the scores that it gave."""
        if not (recorded or (self._task and self._run.records.current(self._name))):
            return True
        ledger = self._run.ledger({self._name: digest})
        if not (results := [item for item in ledger.results(self._name) if not item.mismatch]):
            return True
        held = {weights: kept for kept in self._run.committed() for weights in kept.fingerprints.values()}
        pairs = [(item, held[item.fingerprint]) for item in results[::-1] if item.fingerprint in held]
        try:
            if not pairs:
                raise DamagedError("no model that it has scored is left")
            if not recorded:  # Scores may move with the machine, and the probe allows for that.
                found = self._prove(pairs[0][1], pairs[0][0].weights)
                return not (found and found.task_differs)
            # A task has a loss, which any change moves. A score function may have only counts.
            return all(self._repeats(*pair) for pair in pairs[: 1 if self._task else _MOST_REPEATED])
        except PeerError:
            raise
        except Exception as error:  # noqa: BLE001  # The evaluation itself will meet it again, and record it.
            if recorded:
                warn(f"its code has changed, and {self._name} cannot tell whether its scores have: {explain(error)}")
            return not recorded

    def _repeats(self, old: Result, source: Checkpoint) -> bool:
        proof, _, score = self._measure(source, old.weights)
        now = documents.strict([score.metrics, score.evidence.details])
        return not proof.task_differs and _alike([old.metrics, old.details], now)

    def excuse(self, checkpoint: Checkpoint, proof: Proof) -> None:
        """A changed loss does not accuse a checkpoint that was proved under the old one."""
        if not (proof.task_differs and self._task):
            return
        records = self._run.records
        results = (item for name in records.names() for item in records.of(name) if isinstance(item, Result))
        proved = (item for item in results if item.checkpoint == checkpoint.fingerprint and item.verdict == "proved")
        if any(item.basis.get("task") != self._task.digest for item in proved):
            proof.mismatch = None
            proof.notes.append("every module agrees with the probe, and the task's own code has changed since")

    def is_on_other_data(self, weights: str) -> bool:
        """Than the results that the run's rules now see."""
        if (old := self._run.ledger().first_result(self._name)) is None:
            return False
        now = self.unrecorded(weights)
        if old.basis.get("data") and now.basis.get("data"):
            return bool(old.basis["data"] != now.basis["data"])
        return any(old.settings.get(key) != now.settings.get(key) for key in ("data", "score", "score_data"))


def _alike(old: Any, new: Any) -> bool:
    """Other threads and kernels move the last bits."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return old.keys() == new.keys() and all(_alike(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_alike, old, new))
    if isinstance(old, float):
        return math.isnan(old) if new is None else isinstance(new, float) and math.isclose(old, new, rel_tol=1e-5)
    return bool(old == new)

"""Scoring one model on request: a checkpoint, or an export that may have outlived it."""

import contextlib
import dataclasses

from milepost.errors import MismatchError
from milepost.evaluate.evaluation import Evaluation
from milepost.run import documents
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run, claim_name
from milepost.run.exports import metadata_of, run_of
from milepost.run.records import Failure, Result
from milepost.state import probe


def score(run: Run, evaluation: Evaluation, source: Checkpoint, *, again: bool = True) -> Result:
    """It is recorded if the model is the run's own. Unless `again`, a result on record is given back."""
    spec, weights = evaluation.spec, source.resolve(evaluation.spec.weights)
    declared, is_checkpoint = spec.label in (run.header() or {}).get("evaluations", ()), run.owns(source)
    # The run's rules see only checkpoints, and only the data that training declared.
    own = is_checkpoint or (not declared and is_export_of(run, source))
    if own and not is_checkpoint:
        if "average_of" in metadata_of(source):
            return record_derived(run, source, evaluation.evaluate(source, weights, record=False), "the average")
        twin = run.checkpoints.get(source.step)
        if twin and twin.fingerprints.get(weights) == source.fingerprints[weights]:
            # The result is the checkpoint's. An export is still scored without a probe, which needs the task's batch.
            files = {name: entry for name, entry in twin.files.items() if not name.startswith(f"{probe.PART}.")}
            source = dataclasses.replace(twin, files=files)
    if not own:
        return evaluation.evaluate(source, weights, record=False)
    with contextlib.ExitStack() as stack:
        if claim := run.leases.acquire(claim_name(spec.label, source.step)):
            stack.enter_context(claim)  # So that no clean-up takes the checkpoint meanwhile.
        digest = evaluation.reuse.definition(weights).digest
        if not declared:
            run.records.make_current(spec.label, digest)
        for known in () if again else run.ledger().results(spec.label):
            if (known.step, known.fingerprint) == (source.step, source.fingerprints[weights]):
                return known
        try:
            return evaluation.evaluate(source, weights)
        except MismatchError as error:
            failure = Failure(
                name=spec.label,
                step=source.step,
                checkpoint=source.fingerprint,
                digest=digest,
                attempt=1,
                cause="mismatch",
                message=str(error),
                then="give up",
            )
            run.records.add(failure)
            raise


def is_export_of(run: Run, export: Checkpoint) -> bool:
    """One that lies elsewhere must hold weights that the run knows, since the run may have been overwritten."""
    if not run.header() or str(run_of(export)) != str(run):
        return False
    if export.path.startswith(f"{run}/"):
        return True
    ledger = run.ledger()
    known = [result.fingerprint for name in ledger.statuses for result in ledger.results(name)]
    known += [weights for checkpoint in ledger.checkpoints.values() for weights in checkpoint.fingerprints.values()]
    return export.fingerprint in known


def record_derived(run: Run, export: Checkpoint, result: Result, file: str) -> Result:
    """For a model that no checkpoint holds: an average, or a served file. It is never ranked with the checkpoints."""
    ledger = run.ledger()
    if result.name in ledger.declared or not is_export_of(run, export):
        return result
    checksum = export.files[file]["xxh3_128"] if file in export.files else export.fingerprint
    settings = {**result.settings, "model": {"what": file, "checksum": checksum}}
    recorded = dataclasses.replace(
        result,
        checkpoint=ledger.checkpoints.get(export.step, export).fingerprint,
        settings=settings,
        digest=documents.digest(settings),
        notes=(*result.notes, f"of {file} in {export.path.removeprefix(f'{run}/')}"),
    )
    run.records.add(recorded)
    run.records.make_current(recorded.name, recorded.digest)
    return recorded

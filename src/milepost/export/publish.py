"""Bringing an evaluation's export folders into line with what its exporters select.

Nothing here remembers anything. After a crash, or with results that came out of order, it is simply done again.
"""

from collections.abc import Collection, Sequence

from milepost.errors import DamagedError, explain
from milepost.export.formats import Request
from milepost.export.models import ModelExporter
from milepost.notices import alarm, say, warn
from milepost.run import checkpoints
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.exports import formats_of
from milepost.run.leases import Lease
from milepost.run.ledger import Ledger
from milepost.run.records import Exported, Result
from milepost.runtime import randomness
from milepost.spec.exporters import Exporter, selects_in_parts
from milepost.spec.task import overrides


def publish(
    run: Run, name: str, digest: str, exporters: Sequence[Exporter], models: ModelExporter, *, final: bool = False
) -> list[str]:
    """Returns what failed. A failed export keeps its checkpoint, and is tried again the next time.

    The `final` time waits for its turn, and also checks the files of the exports that are there.
    """
    if not exporters:
        return []
    if (lease := (run.turn if final else run.leases.acquire)(f"export.{name}")) is None:
        return []
    with lease, randomness.borrowed(), run.look({name: digest}, thorough=final) as ledger:
        if (last := ledger.last_settled(name)) is None:
            return []
        problems = []
        for exporter in exporters:
            try:
                _reconcile(run, ledger, exporter, last, models, final, lease)
            except Exception as error:  # noqa: BLE001  # A failed export must not stop training or evaluation.
                problems.append(f"the exporter `{exporter.name}` failed: {explain(error)}")
                alarm(problems[-1])
        names = tuple(exporter.name for exporter in exporters)
        for step in () if problems else ledger.unexported(name, names):
            if step <= last.step and (result := ledger.statuses[name][step].result):
                run.records.add(
                    Exported(name=name, step=step, checkpoint=result.checkpoint, digest=digest, exporters=names)
                )
    return problems


def _selected(ledger: Ledger, name: str, exporter: Exporter, present: Collection[int]) -> list[Result]:
    last_step = ledger.ending.step if ledger.ending else None

    def select(earlier: list[Result], results: Sequence[Result]) -> list[Result]:
        chosen = list(exporter.select([*earlier, *(result for result in results if not result.mismatch)], last_step))
        return chosen[-(exporter.exports_to_keep or len(chosen)) :]

    def at_hand(result: Result) -> bool:
        return result.step in ledger.checkpoints or result.step in present

    if selects_in_parts(exporter):
        chosen = ledger.fold(name, (exporter.select, exporter.exports_to_keep, last_step), select, list[Result]())
    else:
        chosen = select([], ledger.settled(name))
    if chosen and not at_hand(chosen[-1]):  # The exporter came after that checkpoint was deleted.
        return select([], list(filter(at_hand, ledger.settled(name))))
    return chosen


def newest_export(run: Run, name: str, exporter: Exporter) -> Checkpoint | None:
    ledger, present = run.ledger(), run.exports(exporter.name).all()
    chosen = [result.step for result in _selected(ledger, name, exporter, present)]
    return present.get(max((step for step in chosen if step in present), default=max(present, default=0)))


def _is_whole(export: Checkpoint, exporter: Exporter, result: Result) -> bool:
    formats = set(exporter.formats) <= set(formats_of(export))
    return export.fingerprint == result.fingerprint and formats and not export.staged


def _sound(export: Checkpoint) -> bool:
    try:
        export.verify(*export.files)  # A new export would not mend a shared file.
    except DamagedError as error:
        warn(f"{error}. It is exported again.")
        return False
    return True


def _reconcile(
    run: Run, ledger: Ledger, exporter: Exporter, last: Result, models: ModelExporter, thorough: bool, lease: Lease
) -> None:
    """`last` is the newest settled result."""
    run.refuse_shared("export")
    folders = run.exports(exporter.name)
    present = folders.all()
    wanted = {result.step: result for result in _selected(ledger, last.name, exporter, present)}
    for step, result in wanted.items():
        there, source = present.get(step), ledger.checkpoints.get(step)
        if source and not (there and _is_whole(there, exporter, result) and (not thorough or _sound(there))):
            chosen = source.preferring(result.weights)
            with models.staged(chosen, Request(formats=exporter.formats, tolerance=exporter.tolerance)) as staged:
                if overrides(exporter, "export", Exporter):
                    exporter.export(models.load(chosen, models.device)[0].model, staged.folder, result)
                present[step] = staged.commit(run.store, folders.folder_of(step), result, lease.fence)
            say(f"exported step {step} to {present[step].path}")
    # Only once the newest choice is safely there. An export chosen on other data is that data's best, and stays.
    if wanted and max(wanted) in present:
        for step, export in present.items():
            status = ledger.statuses[last.name].get(step)
            judged = thorough or (status and status.result)  # Or its result may be one that has yet to be seen.
            if judged and step not in wanted and step <= last.step and export.evaluation_digest == last.digest:
                checkpoints.delete(export)
        folders.sweep()

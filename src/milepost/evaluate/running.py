"""Opening an experiment's evaluator, running it over a run, and the verdict on its evaluations."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from milepost.errors import ConfigError, EvaluationError, some
from milepost.evaluate import kept, test_set
from milepost.evaluate.distributed import DistributedEvaluation
from milepost.evaluate.evaluation import Evaluation
from milepost.evaluate.evaluator import Evaluator
from milepost.evaluate.follow import admitted, drain, follow, shortfall
from milepost.export import formats
from milepost.export.models import ModelExporter
from milepost.export.publish import newest_export, publish
from milepost.notices import say, warn
from milepost.run.best import has_rule
from milepost.run.directory import TRAINER, Run
from milepost.run.locate import choose
from milepost.run.records import Result
from milepost.run.waiting import await_run
from milepost.runtime.distributed.group import ALONE, Group
from milepost.runtime.signals import StopSignals
from milepost.spec.experiment import TEST
from milepost.spec.specs import EvalSpec, RunConfig
from milepost.spec.task import Task

CLUSTER_EVALUATOR = "cluster-evaluator."


class Metrics(dict[str, Any]):
    """Metrics by name. `result` has the rest: the step, the example count, raw or EMA, and the checks that ran."""

    result: Result | None = None
    test: "Metrics | None" = None
    """After training with a test set: its metrics, which are the best checkpoint's."""

    @classmethod
    def of(cls, result: Result | None) -> "Metrics":
        metrics = cls(result.metrics if result else {})
        metrics.result = result
        return metrics


@dataclasses.dataclass(frozen=True)
class Outcome:
    step: int | None = None
    metrics: dict[str, Metrics] = dataclasses.field(default_factory=dict)
    """The last step's, by evaluation, and the test set's."""
    exports: dict[str, str] = dataclasses.field(default_factory=dict)


def shaped_like(eval_spec: object, metrics: Mapping[str, Metrics]) -> dict[str, Any]:
    """One evaluation's own metrics, or for a list, each one's by name."""
    if not isinstance(eval_spec, EvalSpec):
        return dict(metrics)
    own = metrics.get(eval_spec.label, Metrics())
    own.test = None if eval_spec.label == TEST else metrics.get(TEST)
    return own


def outcome(run: Run, specs: Sequence[EvalSpec], *, tested: bool = False) -> Outcome:
    ledger, metrics, exports = run.ledger(), {}, {}
    for spec in specs:
        last = ledger.statuses[spec.label].get(ledger.newest())
        metrics[spec.label] = Metrics.of(last.result if last else None)
        for exporter in spec.all_exporters:
            if found := newest_export(run, spec.label, exporter):
                exports[exporter.name] = found.path
    if tested:
        metrics[TEST] = Metrics.of(test_set.result_of(run))
    return Outcome(ledger.ending.step if ledger.ending else None, metrics, exports)


def cluster_has_evaluator(run: Run) -> bool:
    return any(name.startswith(CLUSTER_EVALUATOR) and run.leases.holder(name) for name in run.leases.generations())


def signalled(group: Group, signals: StopSignals) -> bool:
    """For rank 0, inside `run_on_chief`: whether any rank has had a stop signal."""
    if group.size > 1:
        group.call_on_all("hear")
    return signals.pending()


def open_evaluator(
    run: Run,
    task: Task,
    config: RunConfig,
    specs: Sequence[EvalSpec],
    signals: StopSignals,
    *,
    guest: bool,
    live: nn.Module | None = None,
    group: Group = ALONE,
) -> Evaluator[Evaluation]:
    """An evaluator whose evaluations have each passed a trial. Nothing is written yet.

    Every rank opens one. Rank 0's does the work, and the others' lend it their evaluations.
    """
    if group.size > 1:
        group.jobs["hear"] = functools.partial(group.hear, signals)
    evaluations = open_evaluations(run, task, config, specs, group, guest=guest, live=live, interrupt=signals.check)
    for evaluation in evaluations:
        formats.check_installed(form for exporter in evaluation.spec.all_exporters for form in exporter.formats)
        evaluation.trial()
    return Evaluator(run, evaluations, functools.partial(check_signals, group, signals))


def open_evaluations(
    run: Run, task: Task, config: RunConfig, specs: Sequence[EvalSpec], group: Group, **settings: Any
) -> list[Evaluation]:
    """A score function knows nothing of ranks, so rank 0 runs it alone."""
    shared = group.size > 1 and config.eval_distribute != "chief"
    opened: list[Evaluation] = []
    for spec in specs:
        if shared and not spec.score:
            opened.append(DistributedEvaluation(run, task, config, spec, group=group, **settings))
        elif group.chief:
            opened.append(Evaluation(run, task, config, spec, **settings))
    return opened


def check_signals(group: Group, signals: StopSignals) -> None:
    if signalled(group, signals):
        signals.check()


def close(evaluator: Evaluator[Evaluation]) -> None:
    for evaluation in evaluator.evaluations:
        evaluation.scorer.close()


def conclude(
    run: Run,
    task: Task,
    config: RunConfig,
    specs: Sequence[EvalSpec],
    *,
    live: nn.Module | None = None,
    only: int | None = None,
) -> None:
    """Finish the exports and the clean-up, and then raise if any evaluation or export has failed."""
    problems = []
    for spec in specs:
        if digest := run.records.current(spec.label):
            models = ModelExporter(task, config, eval_spec=spec, live=live, probed=True)
            problems += publish(run, spec.label, digest, spec.all_exporters, models, final=True)
    run.tidy()
    ledger = run.ledger()
    problems += [problem for spec in specs if (problem := shortfall(ledger, spec.label, only))]
    if problems:
        raise EvaluationError("\n".join(problems))


def _with_own_exporters(run: Run, spec: EvalSpec) -> EvalSpec:
    """An exporter belongs to the evaluation that training gave it to. A test set must not choose the best model."""
    declared = reversed(list(run.ledger().declared.items()))
    owners = {exporter: name for name, declaration in declared for exporter in declaration.exporters or ()}
    if foreign := [item.name for item in spec.all_exporters if owners.get(item.name, spec.label) != spec.label]:
        say(f"{spec.label} does not export to {some(foreign)}, which belongs to another evaluation")
    return dataclasses.replace(spec, exporters=[item for item in spec.all_exporters if item.name not in foreign])


def _is_a_test_set(run: Run, evaluation: Evaluation) -> bool:
    """Other data without any rule, under the name of the evaluation by which a finished run has chosen its best."""
    own = evaluation.spec.declaration()
    if own.best or own.exporters or not (run.ending() and has_rule(run.ledger(), evaluation.name)):
        return False
    if other := evaluation.is_on_other_data():
        warn(
            f"{evaluation.name} has chosen this run's best, and this is other data, so its results are recorded but "
            "not used. Give a test set a name of its own. To choose again on new data, give the run's rules too."
        )
    return other


def score_each(
    run: Run,
    task: Task,
    config: RunConfig,
    specs: Sequence[EvalSpec],
    group: Group,
    score: Callable[[Evaluation], Result | None],
) -> list[Result]:
    """Every rank calls it, lends its part to rank 0's `score`, and gets the results."""
    evaluations = open_evaluations(run, task, config, specs, group, guest=True)
    with contextlib.ExitStack() as stack:
        for evaluation in evaluations:
            stack.callback(evaluation.scorer.close)
            evaluation.loader.place()
        found = group.run_on_chief(lambda: [vars(result) for result in map(score, evaluations) if result])
    return [Result(**fields) for fields in found]


def evaluate_run(
    run: Run,
    task: Task,
    config: RunConfig,
    specs: Sequence[EvalSpec],
    signals: StopSignals,
    *,
    group: Group = ALONE,
    follow_run: bool,
    step: int | None,
    timeout: float | None,
    retry: bool,
) -> dict[str, list[Result]]:
    """The caller has entered `signals`. Ranks other than the chief get no results."""
    if not specs:
        raise ConfigError("there is no evaluation to run")
    if follow_run and step is not None:
        raise ConfigError("follow and step cannot be used together")
    timeout = max(spec.timeout_secs for spec in specs) if timeout is None else timeout
    run.refuse_watched()
    if not follow_run:
        run.require()
        if not run.owns(source := choose(run, "latest" if step is None else step)):
            each = functools.partial(kept.score, run, source=source, again=False)
            results = score_each(run, task, config, specs, group, each)
            return {result.name: [result] for result in results if group.chief}
    specs = [_with_own_exporters(run, spec) for spec in specs]
    evaluator = open_evaluator(run, task, config, specs, signals, guest=False, group=group)
    evaluator.retry, evaluator.only = run.records.setbacks() if retry else (), step
    interrupt = functools.partial(check_signals, group, signals)

    def work() -> None:
        evaluator.aside = [item.name for item in evaluator.evaluations if _is_a_test_set(run, item)]
        if follow_run:
            await_run(run, timeout, interrupt)
            follow(evaluator, timeout, interrupt)
            return
        with admitted(evaluator):
            drain(evaluator, interrupt, deferred=False)
            if run.ending() or not run.leases.holder(TRAINER):
                drain(evaluator, interrupt, deferred=True)

    try:
        group.run_on_chief(work)
    finally:
        close(evaluator)
    if not group.chief:
        return {}
    conclude(run, task, config, specs, only=step)
    with evaluator.look() as ledger:
        found = {spec.label: ledger.results(spec.label) for spec in specs}
    return {name: [item for item in results if step in (None, item.step)] for name, results in found.items()}

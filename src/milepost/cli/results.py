"""What `train` and `evaluate` share: evaluations on the side, and how results are printed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from milepost.cli.common import print_json
from milepost.notices import metrics_text, write_out
from milepost.run.directory import Run
from milepost.run.records import Result

if TYPE_CHECKING:
    from milepost.spec.specs import EvalSpec


def without_rules(spec: "EvalSpec") -> "EvalSpec":
    return dataclasses.replace(spec, exporters=(), keep_best=None, early_stopping=None, plateau_metric=None)


def predicting_only(specs: "Sequence[EvalSpec]") -> "list[EvalSpec]":
    """Under a name of their own, so that the scores and the best model stay as they are."""
    return [
        dataclasses.replace(without_rules(spec), name=f"{spec.label}-predictions", save_prediction_only=True)
        for spec in specs
    ]


def with_intervals(result: Result) -> str:
    def text(name: str) -> str:
        ends = result.intervals.get(name)
        return metrics_text({name: result.metrics[name]}) + (f" ({ends[0]:.4g} to {ends[1]:.4g})" if ends else "")

    return f"{result.name} at step {result.step}: {'  '.join(filter(None, map(text, result.metrics)))}"


def print_results(run: Run, results: Mapping[str, Sequence[Result]], as_json: bool) -> None:
    if not results:  # Another rank is the chief.
        return
    rows = [result for found in results.values() for result in found]
    if as_json:
        print_json({"evaluations": [result.shown(run.store) for result in rows]})
        return
    for result in rows:
        saved = f"  {run.store.url(result.predictions)}" if result.predictions else ""
        plain = f"{result.name} at step {result.step}: {metrics_text(result.metrics)}"
        write_out(f"{with_intervals(result) if result.name == 'test' else plain}{saved}")

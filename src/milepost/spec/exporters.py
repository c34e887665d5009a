"""Exporters: which results deserve an export, and what an export holds beside the weights."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import nn

from milepost.errors import ConfigError, SettingError
from milepost.run.records import Result
from milepost.run.rules import Goal, Mode
from milepost.settings import Count, NonNegative, check_name, validate

Format = Literal["onnx", "pt2", "hf", "peft"]


def checked_formats(formats: Sequence[str] | str) -> tuple[str, ...]:
    listed = [formats] if isinstance(formats, str) else formats
    return tuple(dict.fromkeys(validate("formats", Sequence[Format], listed)))


class Exporter:
    """Exports every scored checkpoint to `export/<name>/<step>/`, and keeps the newest `exports_to_keep`.

    Beside the weights, an export has files in each of `formats`, which must be within `tolerance` of the model.
    Override `select` to choose other checkpoints, and `export` to write more files.
    """

    def __init__(
        self,
        name: str,
        exports_to_keep: int | None = 5,
        *,
        formats: Sequence[Format] | Format = (),
        tolerance: float | None = None,
    ) -> None:
        check_name("name", validate("name", str, name))
        self.name = name
        self.exports_to_keep: int | None = validate("exports_to_keep", Count | None, exports_to_keep)
        self.formats = checked_formats(formats)
        self.tolerance: float | None = validate("tolerance", NonNegative | None, tolerance)

    def select(self, results: Sequence[Result], last_step: int | None) -> Sequence[Result]:
        """Those of `results` to export, in step order. `last_step` is None until the run has ended.

        It must depend on its arguments alone: any evaluator may ask, at any time, and after any restart.
        """
        return results

    def export(self, model: nn.Module, path: Path, result: Result) -> None:
        """Write your own files into the folder `path`. They are published together with the weights, or not at all."""


class LatestExporter(Exporter):
    def __init__(
        self,
        name: str = "latest",
        exports_to_keep: int | None = 5,
        *,
        formats: Sequence[Format] | Format = (),
        tolerance: float | None = None,
    ) -> None:
        super().__init__(name, exports_to_keep, formats=formats, tolerance=tolerance)


class FinalExporter(Exporter):
    """Exports the last step, once the run has ended."""

    def __init__(
        self, name: str = "final", *, formats: Sequence[Format] | Format = (), tolerance: float | None = None
    ) -> None:
        super().__init__(name, exports_to_keep=1, formats=formats, tolerance=tolerance)

    def select(self, results: Sequence[Result], last_step: int | None) -> Sequence[Result]:
        return [result for result in results if result.step == last_step]


class BestExporter(Exporter):
    """Exports each checkpoint that is strictly better than all before it, so the earlier one wins a tie.

    Better is by `metric` (the loss by default), or where `compare_fn(best_metrics, current_metrics)` is true.
    """

    def __init__(
        self,
        name: str = "best",
        metric: str | None = None,
        mode: Mode | None = None,
        *,
        compare_fn: Callable[[Mapping[str, Any], Mapping[str, Any]], bool] | None = None,
        exports_to_keep: int | None = 5,
        formats: Sequence[Format] | Format = (),
        tolerance: float | None = None,
    ) -> None:
        super().__init__(name, exports_to_keep, formats=formats, tolerance=tolerance)
        if compare_fn is not None and (metric or mode):
            raise SettingError("compare_fn", "replaces metric and mode", "Give one or the other.")
        self.compare_fn = validate("compare_fn", Callable[..., Any] | None, compare_fn)
        self.goal = None if compare_fn else Goal(metric or "loss", mode)

    def select(self, results: Sequence[Result], last_step: int | None) -> Sequence[Result]:
        records: list[Result] = []
        for result in results:
            if self._usable(result) and (not records or self._better(records[-1], result)):
                records.append(result)
        return records

    def _usable(self, result: Result) -> bool:
        if self.goal:
            return self.goal.merit(result) is not None
        # A NaN compares false with everything, so as the first best it would block all later ones. Only the metrics
        # that the function looks at count: another may rightly be undefined.
        watched = _Watched(result.metrics)
        self.compare_fn(watched, watched)
        return all(result.value(key) is not None or isinstance(watched[key], list) for key in list(watched.read))

    def _better(self, best: Result, current: Result) -> bool:
        if self.goal:
            return self.goal.ranked([best, current])[0] is current
        return bool(self.compare_fn(best.metrics, current.metrics))


def selects_in_parts(exporter: Exporter) -> bool:
    """Whether its last choices can stand for all the results behind them. Of a user's own `select`, nobody knows."""
    return getattr(exporter.select, "__func__", None) in (Exporter.select, FinalExporter.select, BestExporter.select)


class _Watched(dict[str, Any]):
    def __init__(self, metrics: Mapping[str, Any]) -> None:
        super().__init__(metrics)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        if key not in self:
            raise ConfigError(f"compare_fn reads {key!r}, which is no metric. There are: {', '.join(self)}.")
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

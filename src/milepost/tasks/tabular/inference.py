"""Choosing columns, vocabularies and scaling from the training data, and from nothing else."""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from milepost.datasets.splits import stretches
from milepost.datasets.tables import ColumnProfile, Table, plain_text, profile
from milepost.datasets.tables.dates import ORDERS, days_of, parse_date
from milepost.errors import ConfigError, SettingError, did_you_mean, some
from milepost.notices import say, warn
from milepost.tasks.tabular import fitting
from milepost.tasks.tabular.columns import (
    Bucketized,
    Column,
    DatePart,
    Embedding,
    Hashed,
    Indicator,
    Numeric,
    Time,
    Vocabulary,
)

TYPES = ("number", "category", "hashed", "text", "ignore", "date", "date_dmy", "date_mdy")

_MOST_WORDS = 10_000
_TEXT_WIDTH, _AMOUNT_WIDTH = 32, 8
_MOST_FOR_AN_INDICATOR = 64
_MOST_NUMBERED_CLASSES = 20
MOST_CLASSES = 10_000
_ROWS_PER_BUCKET, _MOST_BUCKETS = 500, 32
_LEAST_ROWS_FOR_AN_ID, _LEAST_ROWS_FOR_A_NAMED_ID = 50, 10
_MOSTLY = 0.9
_PERIODS: tuple[tuple[Any, int], ...] = (("hour", 1), ("weekday", 7), ("day", 180), ("month", 350))
"""The days that training must span for each part of a date to be a feature."""
_MOST_FOR_A_FIRST_ROW = 10
"""A counter starts at 0 or 1, but the first rows may be held out."""
_NUMBERED = (
    "account|booking|card|case|claim|client|code|cust|customer|device|employee|invoice|item|loan|member|movie|order|"
    "passenger|patient|person|phone|policy|product|record|row|sample|serial|session|student|ticket|transaction|user"
)
"""An ending alone does not tell `userid` from `paid`, or `account_number` from `mach_number`."""
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uu?id|guid|idx|no|nr|key)\W*$|^id[\W_]|^\W*index\W*$|^unnamed: 0$"
    rf"|({_NUMBERED})[\W_]?(id|index|number|num|no)\W*$)|[a-z]I[dD]$|^[iI][dD][A-Z]"
)
_COUNTER_NAME = re.compile(r"(?i)(id|index|number|num|row|code|serial|#)\W*$|^column_1$")
_WHOLE_DATES = (19000101, 21001231)


def infer(given: Mapping[str, Any], table: Table, label_map: Mapping[str, str], edition: int) -> dict[str, Any]:
    """The task's settings: those given, and the rest from the table."""
    label = column_named(table, "label", given["label"])
    weight = column_named(table, "weight", given["weight"]) if given.get("weight") else None
    types = {column_named(table, "types", name): kind for name, kind in (given.get("types") or {}).items()}
    for name, kind in types.items():
        if kind not in TYPES:
            raise SettingError("types", f"cannot make {name} {kind!r}", did_you_mean(str(kind), TYPES))
    found = profile(table, verbatim=[label])
    chosen = of_label({**given, "types": types}, table, label, found.columns[label], label_map, edition)
    lines = [f"{table.name} has {found.rows:,} rows. To change a column's type, set task.types."]
    lines.append(
        f"  {label}: the label, "
        + (f"with the classes {some(chosen['classes'], 8)}" if "classes" in chosen else "a number")
    )
    unused, model = set[str](), given.get("model", "dnn")
    if "deep" not in given and "wide" not in given:
        columns: list[Column] = []
        for name in sorted(found.columns.keys() - {label, weight}, key=lambda name: name.casefold()):
            column, kind = found.columns[name], types.get(name)
            if edition > 1 and kind is None and _is_id(name, column, found.rows, table):
                own, meaning = list[Column](), "left out, since it is an id"
            else:
                dated = _dates(name, column, kind) if edition > 1 or str(kind).startswith("date") else None
                own, meaning = dated or _columns(name, column, kind, found.rows, model == "tabm")
            unused |= set() if own else {name}
            columns += own
            lines.append(f"  {name}: {meaning}")
        if not columns:
            raise ConfigError(f"{table.name} has no column to learn from:\n" + "\n".join(lines[1:]))
        wide = [column.source if isinstance(column, Indicator) else column for column in columns]
        chosen |= {"deep": columns * (model != "linear"), "wide": wide * (model not in ("dnn", "tabm"))}
        if model == "tabm":
            numbers = (column.key for column in columns if type(column) is Numeric)
            chosen["knots"] = {key: knots for key in numbers if (knots := fitting.knots_of(found.columns[key]))}
    say("\n".join(lines))
    for problem in found.problems:
        if not any(problem.startswith(f"column {name!r} ") and found.columns[name].kind == "text" for name in unused):
            warn(problem)
    return {**chosen, "layout": list(table.columns), "rows": found.rows, **given}


def of_label(
    given: Mapping[str, Any], table: Table, name: str, label: ColumnProfile, label_map: Mapping[str, str], edition: int
) -> dict[str, Any]:
    """Its `classes`, or its mean and deviation."""
    if edition > 1:
        label = _without_markers(name, label, table, {*label_map, *(given.get("classes") or ())})
    if is_regression(given, name, label):
        return _regression(name, label)
    return {"classes": given.get("classes") or _classes(name, label, label_map)}


def column_named(table: Table, setting: str, name: Any) -> str:
    if (found := table.find(str(name))) is None:
        raise SettingError(
            setting, f"names {name!r}, and {table.name} has no such column", did_you_mean(str(name), table.columns)
        )
    return found


def _without_markers(name: str, label: ColumnProfile, table: Table, named: set[str]) -> ColumnProfile:
    """A marker that the config has `named` as a class stays one."""
    markers = (table.markers & table.options.label_markers(label.counts)) - named
    if "None" in label.counts and "None" in table.markers - markers - named:
        say(f"None in {name} is a class. To make it a missing label, set the option `label_map: {{'None': null}}`.")
    if not (marked := [text for text in label.counts if text in markers]):
        return label
    say(f"{some(marked)} in {name} is a missing label. To make it a class, set the option `missing: []`.")
    if len(marked) < len(label.counts) and (plain := profile(table, columns=[name]).columns[name]).kind == "number":
        label = dataclasses.replace(plain, counts=label.counts)
    return dataclasses.replace(
        label, counts={text: count for text, count in label.counts.items() if text not in marked}
    )


def is_regression(given: Mapping[str, Any], name: str, label: ColumnProfile) -> bool:
    types = given.get("types")
    kind = types.get(name) if isinstance(types, Mapping) else None
    objective = given.get("objective") or {"number": "regression", "category": "classification"}.get(str(kind))
    return objective == "regression" or (objective is None and not given.get("classes") and _is_measured(label))


def is_named_as_id(name: str, *, loosely: bool = False) -> bool:
    return bool(_ID_NAME.search(name) or (loosely and _COUNTER_NAME.search(name)))


def ids_in(table: Table) -> set[str]:
    """Among the first column and those that are named so."""
    names = [name for name in table.columns if name == table.columns[0] or is_named_as_id(name, loosely=True)]
    found = profile(table, columns=names)
    return {
        name
        for name, column in found.columns.items()
        if _is_id(name, column, found.rows, table) or (column.ascending and _useless(name, column, found.rows))
    }


def _is_id(name: str, column: ColumnProfile, rows: int, table: Table) -> bool:
    """Its values hardly repeat, and its name or its order says that they measure nothing."""
    present = rows - column.missing
    if present < _LEAST_ROWS_FOR_A_NAMED_ID or column.width > 1 or (column.kind == "number" and not column.whole):
        return False
    distinct = (
        len(np.unique(column.sample)) / len(column.sample) if len(column.sample) else len(column.counts) / present
    )
    if distinct < _MOSTLY or (column.ascending and _useless(name, column, rows)):
        return False
    if is_named_as_id(name) or (column.kind == "text" and is_named_as_id(name, loosely=True)):
        return True
    share = sum(stop - start for start, stop in stretches(table.options.split))
    dense = present >= _LEAST_ROWS_FOR_AN_ID and (column.high - column.low) * share < 2 * present
    first = 1 if table.options.split is None else _MOST_FOR_A_FIRST_ROW
    return dense and bool(
        _COUNTER_NAME.search(name) or (0 <= column.low <= first and column.rises >= _MOSTLY * present)
    )


def _dates(name: str, column: ColumnProfile, kind: str | None) -> tuple[list[Column], str] | None:
    """The time itself, and each part of the calendar that training has seen come round. None for what is no date."""
    asked = str(kind).startswith("date")
    could_be = column.kind == "text" or (
        column.whole and _WHOLE_DATES[0] <= column.low <= column.high <= _WHOLE_DATES[1]
    )
    if not asked and (kind or not could_be or column.width > 1 or len(column.counts) < 2):
        return None
    orders = [order for order in ORDERS if kind in (None, "date", f"date_{order}")]
    common = list(itertools.islice(column.counts, 100))
    read = {
        order: {text: date for text in column.counts if (date := parse_date(text, order))}
        for order in orders
        if any(parse_date(text, order) for text in common)
    }
    order = max(read, key=lambda order: len(read[order]), default=ORDERS[0])
    dates = read.get(order, {})
    others = [text for text in column.counts if text not in dates]
    # A word or two, such as `never`, may stand in for a date in many rows.
    if not dates or len(others) > max((1 - _MOSTLY) * len(column.counts), min(2, len(dates) // 5)):
        if asked:
            raise ConfigError(f"task.types makes {name} a date, and it has {some(map(repr, others), 3)}")
        return None
    if any(found.keys() - dates.keys() or (len(found) == len(dates) and found != dates) for found in read.values()):
        doubt = (
            f"the dates of {name}, such as {common[0]!r}, could have the day or the month first. "
            f"Set task.types to {{{name}: date_dmy}} or date_mdy"
        )
        if asked:
            raise ConfigError(doubt)
        warn(f"{doubt}. Until then they are categories.")
        return None
    days = np.repeat([days_of(date) for date in dates.values()], [column.counts[text] for text in dates])
    low, high = np.quantile(days, [0.01, 0.99])
    usual = days.clip(low, high)
    time = Time(
        name,
        mean=_rounded(usual.mean()),
        std=_rounded(usual.std()) or 1.0,
        flag_missing=bool(column.missing or others),
        order=order,
    )
    parts = [DatePart(name, part, order) for part, period in _PERIODS if high - low >= period]
    parts = [part for part in parts if len(set(map(part.of, dates.values()))) > 1]
    return [time, *map(Indicator, parts)], f"a date, as {', '.join(['the time', *(part.part for part in parts)])}"


def _is_measured(label: ColumnProfile) -> bool:
    return label.kind == "number" and (not label.whole or len(label.counts) > _MOST_NUMBERED_CLASSES)


def _regression(name: str, label: ColumnProfile) -> dict[str, Any]:
    if label.kind != "number":
        raise ConfigError(f"the label {name} is not a number, which regression needs: it has {some(label.counts)}")
    return {"label_mean": _rounded(label.mean), "label_std": _rounded(label.std) or 1.0, "label_dimension": label.width}


def _classes(name: str, label: ColumnProfile, label_map: Mapping[str, str]) -> list[str]:
    mapped = {label_map.get(plain_text(text), text) for text in label.counts} - {""}
    classes = list({plain_text(text): text for text in sorted(mapped)}.values())
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ConfigError(
            f"the label {name} has {len(classes):,} values ({some(classes)}), and must have 2 to {MOST_CLASSES:,}"
        )
    if len({text.casefold() for text in classes}) < len(classes):
        warn(f"some classes of {name} differ only in letter case. The option label_map joins them.")
    return sorted(classes, key=lambda text: (int(text), text)) if all(map(_is_integer, classes)) else classes


def _is_integer(text: str) -> bool:
    return text.removeprefix("-").isdecimal()


def _rounded(value: float) -> float:
    """The last bits of a sum depend on how the file was read, and must not make it another model."""
    return float(f"{value:.12g}")


def _columns(name: str, column: ColumnProfile, kind: str | None, rows: int, tabm: bool) -> tuple[list[Column], str]:
    """The feature columns for one of the table's, and what they are in words."""
    if kind == "text" or (tabm and kind is None and fitting.is_free_text(column)):
        if (known := fitting.words_in(name, column)) is None:
            return [], "left out, since its words hardly ever repeat"
        return [Embedding(known, _TEXT_WIDTH, "sqrtn")], f"free text, as {known.size:,} hashed words and pairs of words"
    if reason := "as task.types says" if kind == "ignore" else None if kind else _useless(name, column, rows):
        return [], f"left out, {reason}"
    missing = f", {column.missing:,} missing" if column.missing else ""
    if kind == "number" or (kind is None and column.kind == "number"):
        if column.kind != "number":
            raise ConfigError(f"task.types makes {name} a number, and it has {some(map(repr, column.counts), 3)}")
        mean, std = map(_rounded, fitting.centre_and_scale(column) if tabm else (column.mean, column.std))
        numeric = Numeric(name, column.width, mean=mean, std=(std := std or 1.0), flag_missing=bool(column.missing))
        if tabm:
            meaning = f"a number, scaled by its median {mean:.4g} and spread {std:.4g}"
            if not (edges := fitting.recurring_in(column)):
                return [numeric], meaning + missing
            exact = Embedding(Bucketized(numeric, edges), _AMOUNT_WIDTH)
            return [numeric, exact], f"{meaning}, and embedded at {len(edges)} values that recur{missing}"
        edges = _boundaries(column, rows) if column.width == 1 else []
        buckets = f", and in {len(edges) + 1} buckets" if edges else ""
        meaning = f"a number, scaled by its mean {mean:.4g} and deviation {std:.4g}{buckets}{missing}"
        return [numeric, *([Bucketized(numeric, edges)] if edges else [])], meaning
    if kind == "hashed":
        size = min(max(4 * len(column.counts), 1000), 2**20)
        return [Embedding(Hashed(name, size), 16)], f"hashed into {size:,} buckets, and embedded{missing}"
    if not column.counts:
        return [], "left out, since it is empty"
    ranked = sorted(column.counts, key=lambda word: (-column.counts[word], word))
    if len(ranked) <= _MOST_FOR_AN_INDICATOR:
        return [Indicator(Vocabulary(name, sorted(ranked)))], f"{len(ranked)} categories{missing}"
    # The rare values share a bucket, which so learns what to make of the ones that training never saw.
    words = sorted(word for word in ranked[:_MOST_WORDS] if column.counts[word] > 1) or ranked[:1]
    source, dimension = Vocabulary(name, words, num_oov_buckets=1), min(round(1.6 * len(words) ** 0.4), 32)
    return [Embedding(source, dimension)], f"{len(words):,} categories and one for the rest, embedded{missing}"


def _useless(name: str, column: ColumnProfile, rows: int) -> str | None:
    if column.kind == "empty":
        return "since it is empty"
    if len(column.counts) == 1 and not column.missing:
        return "since it never changes"
    if rows < _LEAST_ROWS_FOR_AN_ID:
        return None
    if column.kind == "number":
        numbering = column.low in (0, 1) or re.search(r"(?i:(^|[\W_])(id|index|no|nr)\W*$)|[a-z]I[dD]$", name)
        return "since it counts the rows" if column.whole and column.ascending and numbering else None
    repeated = sum(count for count in column.counts.values() if count > 1)
    rare = len(column.counts) > _MOST_FOR_AN_INDICATOR and repeated * 10 < rows - column.missing
    return "since its values hardly ever repeat" if rare else None


def _boundaries(column: ColumnProfile, rows: int) -> list[float]:
    """Quantiles of the values, and of the distinct values too, which resolve the tail of a column of mostly zeros."""
    count = min(rows // _ROWS_PER_BUCKET, _MOST_BUCKETS) // 2
    sample = np.asarray(column.sample)
    if count < 2 or len(distinct := np.unique(sample)) < 3:
        return []
    shares = np.arange(1, count) / count
    edges = np.unique([np.quantile(values, shares, method="higher") for values in (sample, distinct)])
    return [float(edge) for edge in edges if edge > distinct[0]]

"""Sources with types of their own: dicts of arrays, DataFrames, JSON Lines and Parquet."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from milepost.datasets.tables.cells import BLOCK_CELLS, Block, Cells, Texts, Typed, from_strings, polars, written
from milepost.datasets.tables.names import Names
from milepost.datasets.text_files import file_text, json_values
from milepost.errors import ConfigError

if TYPE_CHECKING:
    import polars as pl

_MOST_ROWS = 2**16
_FIRST_ROWS = 2**10
_MOST_GAPS = 100
"""Cells for each value that JSON Lines gives."""
_BOOLEANS = (bool, np.bool_)
_INTEGERS = (int, np.integer)
_FLOATS = (float, np.floating)


class InMemory:
    separator: str | None = None

    def __init__(self, name: str, columns: Sequence[tuple[Any, Any]]) -> None:
        self.name = name
        self.names = Names([str(key) for key, _ in columns], name)
        self._columns = {str(key): _sliceable(values, f"column {key!r} of {name}") for key, values in columns}
        lengths = {len(values): key for key, values in self._columns.items()}
        if len(lengths) > 1:
            (one, first), (other, second), *_ = lengths.items()
            raise ConfigError(f"the columns of {name} differ in length: {first!r} has {one} rows, {second!r} {other}")
        self._rows = next(iter(lengths), 0)

    def blocks(self, columns: Sequence[str]) -> Iterator[Block]:
        def fetch(start: int, stop: int) -> Mapping[str, Any]:
            return {name: self._columns[name][start:stop] for name in columns}

        return _blocks(fetch, self._rows, self.name, self._place)

    def _place(self, index: int) -> str:
        return f"{self.name}, index {index}"


class JsonLines(InMemory):
    """An object is a row, and a key that it lacks is a missing value."""

    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        found = list(json_values(name, file_text(str(path), encoding), arrays=True))
        if stray := next((line for line, row in found if not isinstance(row, dict)), None):
            raise ConfigError(f"{name}, line {stray}, must be a JSON object, with a key for each column")
        if not (keys := dict.fromkeys(key for _, row in found for key in row)):
            raise ConfigError(f"{name} has no rows")
        if len(keys) * len(found) > _MOST_GAPS * sum(len(row) + 1 for _, row in found):
            raise ConfigError(f"{name} is no table: its {len(found):,} rows have {len(keys):,} different keys")
        super().__init__(name, [(key, [row.get(key) for _, row in found]) for key in keys])
        self._lines = [line for line, _ in found]

    def _place(self, index: int) -> str:
        return f"{self.name}, line {self._lines[index]}"


class Parquet:
    separator: str | None = None

    def __init__(self, path: Path, name: str) -> None:
        pl = polars()
        self.name = name
        self._scan = pl.scan_parquet(path.absolute(), glob=False)
        self.names = Names(self._guarded(self._scan.collect_schema).names(), name)
        self._rows = self._guarded(self._scan.select(pl.len()).collect).item()

    def _guarded(self, read: Callable[[], Any]) -> Any:
        failures = polars().exceptions
        try:
            return read()
        except (failures.PolarsError, failures.PanicException, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"{self.name} is a Parquet file that is cut short or damaged: {cause}") from error

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for number, row in enumerate(self._guarded(self._scan.collect).iter_rows(named=True), 1):
            yield f"{self.name}, row {number}", row

    def blocks(self, columns: Sequence[str]) -> Iterator[Block]:
        # By position, since polars takes some names for patterns.
        chosen = self._scan.select(polars().nth([self.names.names.index(name) for name in columns]))

        def fetch(start: int, stop: int) -> Mapping[str, Any]:
            return self._guarded(chosen.slice(start, stop - start).collect).to_dict() if columns else {}

        return _blocks(fetch, self._rows, self.name, lambda index: f"{self.name}, row {index + 1}")


def in_memory(source: Any) -> InMemory:
    if isinstance(source, Mapping):
        return InMemory("the dict of features", list(source.items()))
    if _is(source, "pandas", "DataFrame"):
        return InMemory("the DataFrame", list(source.items()))
    if _is(source, "polars", "DataFrame"):
        return InMemory("the DataFrame", list(source.to_dict().items()))
    raise ConfigError(f"a table must be a path, a DataFrame or a dict of columns, not {type(source).__name__}")


def _is(value: Any, module: str, *kinds: str) -> bool:
    """Without importing the library: if nobody has, the value cannot be one of its."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, kind) for kind in kinds))


def _sliceable(values: Any, what: str) -> Any:
    if _is(values, "torch", "Tensor"):
        values = values.detach().cpu()
        values = (values.to_dense() if values.is_sparse else values).contiguous()
        values = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
    elif _is(values, "pandas", "Series", "Index", "Categorical"):
        return _Pandas(sys.modules["pandas"].Series(values))
    if isinstance(values, np.ndarray) and values.ndim:
        return values.reshape(len(values), int(np.prod(values.shape[1:]))) if values.ndim > 2 else values
    if isinstance(values, list | tuple | range) or _is(values, "polars", "Series"):
        return values
    raise ConfigError(f"{what} must be a list or an array with one entry a row, not {values!r:.60}")


class _Pandas:
    """Converts a slice at a time, so that columns which nobody asks for cost nothing."""

    def __init__(self, series: Any) -> None:
        self._series = series

    def __len__(self) -> int:
        return len(self._series)

    def __getitem__(self, rows: slice) -> Any:
        part = self._series.iloc[rows]
        if isinstance(part.dtype, np.dtype) and part.dtype.kind in "biuf":
            return part.to_numpy()
        return np.where(part.isna().to_numpy(), np.array(None), part.astype(object).to_numpy())


def _blocks(
    fetch: Callable[[int, int], Mapping[str, Any]], rows: int, name: str, place: Callable[[int], str]
) -> Iterator[Block]:
    start, step = 0, _FIRST_ROWS  # A short first block shows how wide the rows are.
    while start < rows:
        stop = min(rows, start + step)
        cells = {}
        for column, values in fetch(start, stop).items():
            try:
                cells[column] = _cells(values)
            except (TypeError, UnicodeError) as error:
                held = "bytes that are not UTF-8" if isinstance(error, UnicodeError) else f"values of the type {error}"
                raise ConfigError(f"column {column!r} of {name} holds {held}. Convert it to numbers or text.") from None
        yield Block(cells, np.arange(start, stop), place)
        width = sum(_weight(column, stop - start) for column in cells.values())
        start, step = stop, max(1, min(_MOST_ROWS, BLOCK_CELLS // max(1, width)))


def _weight(cells: Cells, rows: int) -> int:
    """A row's size, in cells of about 16 bytes."""
    if isinstance(cells, Typed):
        return int(cells.values.shape[1])
    if isinstance(cells, Texts):
        return int(cells.codes.shape[1]) + sum(map(len, cells.values)) // (16 * rows)
    return 1 + int(cells.str.len_bytes().sum()) // (16 * rows)


def _cells(values: Any) -> Cells:
    if isinstance(values, np.ndarray):
        grid = values if values.ndim == 2 else values[:, None]
        if not grid.size:
            return _from_list([None] * len(grid))
        if grid.dtype.kind in "biuf":
            return _typed(np.asarray(grid), np.ma.getmaskarray(grid))
        if grid.dtype.kind in "mc":
            raise TypeError(grid.dtype)
        return _from_list((values.astype("datetime64[us]") if grid.dtype.kind == "M" else values).tolist())
    return _from_series(values) if _is(values, "polars", "Series") else _from_list(values)


def _typed(values: NDArray[Any], absent: NDArray[np.bool_]) -> Typed:
    return Typed(values, absent | np.isnan(values) if values.dtype.kind == "f" else absent)


def _from_series(series: "pl.Series") -> Cells:
    pl, kind = polars(), series.dtype
    if kind in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        return series.cast(pl.String)
    if kind.is_decimal() or kind == pl.Int128:
        return _from_list(series.to_list())
    if kind.is_numeric() or kind == pl.Boolean:
        values = series.fill_null(False if kind == pl.Boolean else 0).to_numpy()
        return _typed(values[:, None], series.is_null().to_numpy()[:, None])
    if isinstance(kind, pl.Array) and kind.inner.is_float() and len(kind.shape) == 1:
        return _cells(series.to_numpy())
    return _from_list(series.to_list())


def _is_nested(kind: type) -> bool:
    return issubclass(kind, list | tuple | np.ndarray) or kind.__name__ == "Tensor"


def _from_list(rows: Sequence[Any]) -> Cells:
    kinds = set(map(type, rows))
    flat, width = rows, 1
    if any(_is_nested(kind) for kind in kinds):
        lists = [_entries(row) for row in rows]
        width = max(1, *map(len, lists))
        flat = [entry for row in lists for entry in (*row, *[None] * (width - len(row)))]
        kinds = set(map(type, flat))
    if nulls := {kind for kind in kinds if kind.__name__ in ("NAType", "NaTType")}:
        flat = [None if type(value) in nulls else value for value in flat]
    kinds -= {*nulls, type(None)}
    if kinds == {int, float} and all(type(value) is not int or abs(value) < 2**53 for value in flat):
        kinds = {float}
    # Other mixtures go as text, where a large integer keeps its digits and a boolean its spelling.
    for family in (_BOOLEANS, _INTEGERS, _FLOATS):
        if all(issubclass(kind, family) and (kind is not bool or family is _BOOLEANS) for kind in kinds):
            zero = next(iter(kinds), bool)(0)
            values = np.array([zero if value is None else value for value in flat])
            if values.dtype.kind in ("f" if family is _FLOATS else "biu"):
                absent = np.array([value is None for value in flat])
                return _typed(values.reshape(-1, width), absent.reshape(-1, width))
    texts = flat if kinds == {str} else [None if value is None else written(value) for value in flat]
    return from_strings(texts, width)


def _entries(row: Any) -> Sequence[Any]:
    if isinstance(row, list | tuple):
        return row
    return row.reshape(-1).tolist() if _is_nested(type(row)) else [row]

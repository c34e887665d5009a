"""The columns that `predict` writes: predictions, and columns of its input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from milepost.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from milepost.spec.task import Task

Row = dict[str, Any]


def parsed(keys: str) -> dict[str, str]:
    """Each column's heading, and its key. They differ in `HEADING=KEY`."""
    pairs = [(heading, key or heading) for heading, _, key in (item.strip().partition("=") for item in keys.split(","))]
    if not all(heading for heading, _ in pairs):
        raise ConfigError(f"--keys takes names with commas between them, such as id,classes, and not {keys!r}")
    return dict(pairs)


def with_ids(rows: Iterable[Row], task: "Task", source: str, count: int | None) -> Iterator[Row]:
    """A task's own reader may have other examples than the file has rows, and then no id is carried along."""
    try:
        ids = {name: cells for name, cells in task.input_columns(source, None).items() if len(cells) == count}
    except ConfigError:
        ids = {}
    for index, row in enumerate(rows):
        yield {"input": row["input"], **{name: cells[index] for name, cells in ids.items()}} | row


def chosen(rows: Iterable[Row], keys: Mapping[str, str], task: "Task", source: str, count: int | None) -> Iterator[Row]:
    """`input` comes first, unless a key is a column of the input."""
    columns: Mapping[str, Sequence[Any]] | None = None
    for index, row in enumerate(rows):
        if columns is None:
            aliases, columns = _resolved(list(keys.values()), row, task, source, count)
        found = {key: cells[index] for key, cells in columns.items()}
        found |= {key: _single(row[name]) for key, name in aliases.items()}
        first = {} if columns or "input" in keys.values() else {"input": row["input"]}
        yield first | {heading: found[key] if key in found else row[key] for heading, key in keys.items()}


def _resolved(
    keys: Sequence[str], row: Row, task: "Task", source: str, count: int | None
) -> tuple[dict[str, str], Mapping[str, Sequence[Any]]]:
    """The label's name means the prediction, so that no truth is handed in for one. Beside that, it is the input's."""
    aliases = {key: name for key, name in task.prediction_aliases().items() if key in keys and key not in row}
    wanted = [key for key in keys if key not in row and (key not in aliases or aliases[key] in keys)]
    columns = task.input_columns(source, wanted) if wanted else {}
    for key in wanted:
        if key not in columns and key not in aliases:
            hint = did_you_mean(key, [*row, *task.prediction_aliases(), *task.input_columns(source, None)])
            raise ConfigError(f"there is no prediction {key!r}, and {source} has no such column. {hint}")
        if key in columns and len(columns[key]) != count:
            raise ConfigError(
                f"{source} has {len(columns[key]):,} values of {key}, and the task reads {count} examples"
            )
    return {key: name for key, name in aliases.items() if key not in columns}, columns


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value

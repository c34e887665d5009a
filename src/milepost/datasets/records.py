"""Records for fine-tuning, from JSON or a table: chats, prompts with their completions, or texts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from milepost.datasets.splits import TABLES, TEXTS, check_split, file_splits, in_split
from milepost.datasets.tables import TableOptions, open_table
from milepost.datasets.text import TextSets
from milepost.datasets.text_files import file_text, holds_json, json_values
from milepost.errors import ConfigError, did_you_mean, some
from milepost.spec.sets import Options, Splits

Message = dict[str, Any]
Row = Mapping[str, Any]
Kind = Literal["texts", "answers"]

TABLE_OPTIONS = {"columns": Sequence[str], "separator": str, "sheet": str}
_CHATS = ("messages", "conversations", "conversation")
_USUAL = (*_CHATS, "prompt", "completion", "text")
_ROLES = {"human": "user", "gpt": "assistant"}
"""ShareGPT's names."""
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_LEAST_TO_HOLD_OUT = 20


@dataclass(frozen=True)
class Record:
    place: str
    prompt: str | list[Message] | None
    """None for a plain text, which is all answer."""
    answer: Message | None = None
    tools: Any = None

    @property
    def key(self) -> str:
        """Records that have the same are references for one prompt."""
        return json.dumps([self.prompt, self.tools] if self.prompt else self.answer, default=str)

    @property
    def question(self) -> str:
        return self.prompt[-1]["content"] if isinstance(self.prompt, list) else self.prompt or ""

    @property
    def text(self) -> str:
        return self.answer["content"] if self.answer else ""


def is_table(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(TABLES)


def holds_records(path: str, encoding: str | None = None) -> bool:
    return is_table(path) or holds_json(path, file_text(path, encoding))


def rows_of(path: str, encoding: str | None = None, **options: Any) -> Iterator[tuple[str, Row]]:
    """Each with its place, such as "train.jsonl, line 7"."""
    if is_table(path):
        table = open_table(path, TableOptions.from_mapping(options | {"encoding": encoding}))
        usual = {name: found for name in _USUAL if (found := table.find(name))}
        yield from ((place, row | {name: row[found] for name, found in usual.items()}) for place, row in table.rows())
        return
    for line, value in json_values(path, file_text(path, encoding), arrays=True):
        if not isinstance(value, dict | str):
            raise ConfigError(f"{path}, line {line}, must be a JSON object, and is {json.dumps(value):.60}")
        yield f"{path}, line {line}", value if isinstance(value, dict) else {"text": value}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The columns that the settings name. The others have their usual names."""

    messages: str | None = None
    prompt: str | Sequence[str] | None = None
    completion: str | None = None
    text: str | None = None

    def kind(self, place: str, row: Row) -> Kind:
        if self.messages or self.prompt or self.completion:
            return "answers"
        if not self.text and row.keys() & {*_CHATS, "prompt"}:
            return "answers"
        if self.text or "text" in row:
            return "texts"
        raise ConfigError(
            f"{place}, has no `messages`, `prompt` and `completion`, or `text`, only {some(row, 12)}. "
            "Name your own with the settings of those names, such as task.prompt and task.completion."
        )

    def records(self, place: str, row: Row, kind: Kind, *, answered: bool) -> list[Record]:
        """Several where a completion is a list of references."""
        if kind == "texts":
            return [Record(place, None, _said(place, self.text or "text", _cell(place, row, self.text or "text")))]
        chats = [self.messages] if self.messages else [] if self.prompt else [key for key in _CHATS if row.get(key)]
        tools = _parsed(place, "tools", row.get("tools") or None)
        if chats:
            turns = _turns(place, chats[0], _parsed(place, chats[0], _cell(place, row, chats[0])))
            if row.get("system") and turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": _words(place, "system", row["system"])})
        elif _is_chat(first := _cell(place, row, self._prompts[0])):
            turns = _turns(place, self._prompts[0], first)
            if answered and _is_chat(last := _cell(place, row, key := self.completion or "completion")):
                turns += _turns(place, key, last)
            elif answered:
                return [Record(place, turns, answer, tools) for answer in self._answers(place, row)]
        else:
            parts = (_words(place, key, _cell(place, row, key)) for key in self._prompts)
            if not (prompt := "\n\n".join(filter(str.strip, parts))):
                raise ConfigError(f"{place}, has no prompt: its {some(self._prompts)} is empty")
            answers = self._answers(place, row) if answered else [None]
            return [Record(place, prompt, answer, tools) for answer in answers]
        return [_chat(place, turns, tools, answered)]

    @property
    def _prompts(self) -> Sequence[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt or ["prompt"]

    def _answers(self, place: str, row: Row) -> Sequence[Message | None]:
        given = _cell(place, row, key := self.completion or "completion")
        return [_said(place, key, item) for item in (given if given and isinstance(given, list) else [given])]


def _cell(place: str, row: Row, key: str) -> Any:
    if key not in row:
        raise ConfigError(f"{place}, has no {key!r}. {did_you_mean(key, row)}")
    return row[key]


def _said(place: str, key: str, value: Any) -> Message:
    if not (text := _words(place, key, value)).strip():
        raise ConfigError(f"{place}, has no answer: its {key!r} is empty")
    return {"role": "assistant", "content": text}


def _words(place: str, key: str, value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(_words(place, key, part.get("text")) for part in value)
    if isinstance(value, list | dict):
        raise ConfigError(f"{place}, must have text as its {key!r}, and has {json.dumps(value, default=str):.60}")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise ConfigError(f"{place}, has half of a character in its {key!r}")
    return text


def _parsed(place: str, key: str, value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place}, must have a list in JSON as its {key!r}: {error}") from None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "type" not in item for item in value)


def _turns(place: str, key: str, given: Any) -> list[Message]:
    if not (isinstance(given, list) and given and all(isinstance(item, dict) for item in given)):
        raise ConfigError(f"{place}, must have a list of messages, each with a role and a content, as its {key!r}")
    turns = []
    for number, item in enumerate(given, 1):
        own = {{"from": "role", "value": "content"}.get(name, name): part for name, part in item.items()}
        own = {name: part for name, part in own.items() if part is not None}  # Parquet gives every turn every field.
        if (role := _ROLES.get(str(own.get("role")), own.get("role"))) not in _KNOWN_ROLES:
            hint = did_you_mean(str(role), _KNOWN_ROLES)
            raise ConfigError(f"{place}, has {f'the role {role!r}' if role else 'no role'} in message {number}. {hint}")
        if not own.keys() & {"content", "tool_calls"}:
            raise ConfigError(f"{place}, has no content in message {number}")
        turns.append(own | {"role": role, "content": _words(place, "content", own.get("content"))})
    return turns


def _chat(place: str, turns: list[Message], tools: Any, answered: bool) -> Record:
    """It ends with the last answer. A prompt is what comes before an answer at the end, or else all."""
    own = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    if answered and not (own and (turns[own[-1]]["content"].strip() or turns[own[-1]].get("tool_calls"))):
        raise ConfigError(f"{place}, has no answer: it needs a message of the role `assistant`, with a content")
    last = own[-1] if own and (answered or own[-1] == len(turns) - 1) else len(turns)
    if not last:
        raise ConfigError(f"{place}, has no prompt before its answer")
    return Record(place, turns[:last], turns[last] if answered else None, tools)


def read_records(
    path: str, layout: Layout, kind: Kind, *, answered: bool, split: Sequence[float] | None = None, **options: Any
) -> list[Record]:
    """A `split` is a seeded share of the prompts, so that a prompt's references stay together."""
    check_split(split)
    found = [item for row in rows_of(path, **options) for item in layout.records(*row, kind, answered=answered)]
    if split is not None and found:
        numbers: dict[str, int] = {}
        owners = [numbers.setdefault(record.key, len(numbers)) for record in found]
        alike = np.zeros(len(numbers), np.int64)
        kept = set(in_split(split, 0, alike, alike, np.arange(len(numbers))).tolist())
        found = [record for record, owner in zip(found, owners, strict=True) if owner in kept]
    if not found:
        raise ConfigError(f"{path} has no records{'' if split is None else f' in the split {list(split)}'}")
    return found


def reading_options(options: Options) -> dict[str, Any]:
    return {key: item for key, item in options.items() if key in ("encoding", *TABLE_OPTIONS)}


def _of_text(options: Options) -> Options:
    """The task refuses the others, by name."""
    return {key: item for key, item in options.items() if key not in TABLE_OPTIONS}


class LanguageSets(TextSets):
    def splits(self, path: Any, options: Options) -> Splits:
        found = (file_splits(path, options, suffixes) for suffixes in (TEXTS, (*TABLES, ".json")))
        return next(filter(None, found), {})

    def is_enough(self, path: Any, options: Options) -> bool:
        rows = self._rows(path, options)
        return super().is_enough(path, _of_text(options)) if rows is None else len(rows) >= _LEAST_TO_HOLD_OUT

    def identities(self, path: Any, options: Options) -> list[int]:
        if (rows := self._rows(path, options)) is None:
            return super().identities(path, _of_text(options))
        return [] if "split" in options else [hash(json.dumps(row, sort_keys=True, default=str)) for row in rows]

    def _rows(self, path: Any, options: Options) -> list[Row] | None:
        """None for what can be read as running text."""
        own = reading_options(options)
        if is_table(str(path)) or (Path(path).is_file() and holds_records(path, own.get("encoding"))):
            rows = [row for _, row in rows_of(path, **own)]
            if is_table(path) or not all(options.get("field", "text") in row for row in rows):
                return rows
        return None

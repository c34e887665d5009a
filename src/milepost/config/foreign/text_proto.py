"""Protocol buffers' text format, read without a schema. A field that is repeated becomes a list."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from milepost.config.nodes import Node
from milepost.config.yaml_files import MOST_DEPTH, MOST_VALUES
from milepost.errors import ConfigError

_TOKEN = re.compile(r"""\s+|#.*|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[\w.+-]+|.""")
_CLOSERS = {"{": "}", "<": ">"}
_WORDS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}


class _Token(NamedTuple):
    text: str
    line: int

    @property
    def quoted(self) -> bool:
        return len(self.text) > 1 and self.text[0] in "\"'"


def parse(text: str, name: str) -> Node:
    return Node(_Parser(text, name).fields("", 0), name, Path.cwd())


def _tokens(text: str, name: str) -> Iterator[_Token]:
    line = 1
    for count, match in enumerate(_TOKEN.finditer(text)):
        if count > MOST_VALUES:
            raise ConfigError(f"{name} has over {MOST_VALUES:,} words and signs")
        if match[0].isspace():
            line += match[0].count("\n")
        elif match[0][0] != "#":
            yield _Token(match[0], line)
    while True:
        yield _Token("", line)


def _unquoted(text: str) -> str:
    """Any other backslash stays: it is far more likely to be part of a Windows path than a control character."""
    text = re.sub(
        r"""\\([\\"'])|(?:\\[23][0-7]{2}){2,}""",
        lambda match: match[1] or bytes(int(code, 8) for code in match[0].split("\\")[1:]).decode(errors="replace"),
        text,
    )
    return text[1:-1]


def _word(text: str) -> bool | int | float | str:
    if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
        return int(text)
    if len(text) < 64 and re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?f?", text):
        # The fields are 32-bit, and TF writes 0.9 back as 0.8999999761581421.
        return float(f"{float(text.removesuffix('f')):.7g}")
    return _WORDS.get(text, text)


class _Parser:
    def __init__(self, text: str, name: str) -> None:
        self._name, self._folder, self._tokens = name, Path.cwd(), _tokens(text, name)
        self._ahead = next(self._tokens)

    def _take(self) -> _Token:
        token, self._ahead = self._ahead, next(self._tokens)
        return token

    def _skip(self, *signs: str) -> bool:
        return self._ahead.text in signs and bool(self._take())

    def _wrong(self, wanted: str) -> ConfigError:
        text, line = self._ahead
        found = repr(text[:40]) if text else "the end of the file"
        hint = " A text needs straight quotes, closed on the same line." if text and text in "\"'\u201c\u2018/" else ""
        return ConfigError(f"{self._name}, line {line}, has {found} where {wanted} belongs.{hint}")

    def fields(self, closer: str, depth: int) -> dict[str, Node]:
        if depth > MOST_DEPTH:
            raise ConfigError(f"{self._name} is nested more than {MOST_DEPTH} deep")
        found: dict[str, list[Node]] = {}
        while not self._skip(closer):
            if not self._ahead.text.isidentifier():
                raise self._wrong(f"a field's name or `{closer}`" if closer else "a field's name")
            values = found.setdefault(self._take().text, [])
            if not self._skip(":") and self._ahead.text not in ("{", "<", "["):
                raise self._wrong("`:` or `{`")
            if self._skip("["):
                while not self._skip("]"):
                    values.append(self._value(depth))
                    self._skip(",")
            else:
                values.append(self._value(depth))
            self._skip(",", ";")
        return {
            key: values[0] if len(values) == 1 else Node(values, values[-1].place, self._folder)
            for key, values in found.items()
            if values
        }

    def _value(self, depth: int) -> Node:
        place = f"{self._name}, line {self._ahead.line}"
        if self._ahead.text in _CLOSERS:
            return Node(self.fields(_CLOSERS[self._take().text], depth + 1), place, self._folder)
        if self._ahead.quoted:
            pieces = []
            while self._ahead.quoted:
                pieces.append(_unquoted(self._take().text))
            return Node("".join(pieces), place, self._folder)
        if not re.match(r"[\w.+-]", self._ahead.text):
            raise self._wrong("a value")
        text = self._take().text
        return Node(_word(text), place, self._folder, text)

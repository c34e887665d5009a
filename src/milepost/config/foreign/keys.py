"""A foreign config that remembers which keys were read, so that every other one can be listed."""

import glob
import math
import os
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, overload

from milepost.config.nodes import Node
from milepost.errors import ConfigError

T = TypeVar("T", bool, int, float, str)
Route = tuple[str | int, ...]

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_UNREAD = "Milepost has no such setting"


@dataclass
class Account:
    file: Path
    read: set[Route] = field(default_factory=set)
    """Keys that were dealt with, and the groups around them."""
    listed: set[Route] = field(default_factory=set)
    """Keys that are ignored, with all that is inside them."""
    asked: set[Route] = field(default_factory=set)
    """Keys that were looked for, whether or not the config has them."""
    substituted: list[str] = field(default_factory=list)
    reasons: list[tuple[str, "Keys"]] = field(default_factory=list)
    """Why whatever is left unread in a place does not carry over. The first reason for a key counts."""


@dataclass(frozen=True)
class Keys:
    """One place in the config. It is false if the config has nothing there."""

    node: Node | None
    account: Account
    route: Route = ()

    def __bool__(self) -> bool:
        return self.node is not None and self.node.value is not None

    def __str__(self) -> str:
        return ".".join(part for part in self.route if isinstance(part, str))

    def __getitem__(self, key: str) -> "Keys":
        self.account.asked.add((*self.route, key))
        return Keys(self._entries().get(key), self.account, (*self.route, key))

    @property
    def raw(self) -> Any:
        """For telling shapes apart. It does not count as reading."""
        return self.node.value if self.node else None

    def wrong(self, problem: str) -> ConfigError:
        return ConfigError(f"{self} {problem} ({self.node.place if self.node else self.account.file.name})")

    def _entries(self) -> dict[str, Node]:
        if not isinstance(self.raw, dict | None):
            raise self.wrong("must be one group of settings")
        return self.raw or {}

    def children(self) -> dict[str, "Keys"]:
        return {key: self[key] for key in self._entries()}

    def each(self) -> list["Keys"]:
        """A list's items. A lone value is a list of one."""
        if isinstance(self.raw, list):
            return [Keys(node, self.account, (*self.route, index)) for index, node in enumerate(self.raw)]
        return [self] if self else []

    def only(self) -> tuple[str, "Keys"]:
        """The name and settings of a choice, which is a group with one entry. An empty one has the name ''."""
        if len(children := self.children()) > 1:
            raise self.wrong(f"must hold one choice, not {' and '.join(children)}")
        name, chosen = next(iter(children.items()), ("", self[""]))
        chosen.accept()
        return name, chosen

    def find(self, key: str) -> Iterator["Keys"]:
        """Every entry of that name, at any depth."""
        for name, child in self.children().items() if isinstance(self.raw, dict) else ():
            yield from [child] if name == key else child.find(key)

    @overload
    def take(self, kind: type[T]) -> T | None: ...
    @overload
    def take(self, kind: type[T], default: T) -> T: ...
    def take(self, kind: type[Any], default: Any = None) -> Any:
        self.accept()
        if self.node is None or (value := self.node.value) is None:
            return default
        if isinstance(value, dict | list):
            raise self.wrong(f"must be {_KINDS[kind]}, and be set once")
        if kind is str:
            return str(self.node.as_text())
        if kind is bool:
            value = {"yes": True, "on": True, "no": False, "off": False, "1": True, "0": False}.get(str(value), value)
        elif type(value) in (int, float) and math.isfinite(value) and (kind is float or value == int(value)):
            return kind(value)
        if kind is not bool or not isinstance(value, bool):
            raise self.wrong(f"must be {_KINDS[kind]}, not {value!r:.80}")
        return value

    def require(self, kind: type[T]) -> T:
        if (value := self.take(kind)) is None:
            raise self.wrong("is required")
        return value

    def take_all(self, kind: type[T]) -> list[T]:
        return [item.require(kind) for item in self.each()]

    def located(self, path: str, *, search: bool = True) -> str:
        """Both tools read paths from the working directory. One that is not there is looked for above the config."""
        if ".py:" in path:
            raise self.wrong("names code, and another tool's config never runs any")
        if "://" in path:
            return path
        folders = [Path.cwd(), *(self.account.file.absolute().parents if search else ())]
        tried = [os.path.normpath(folder / os.path.expanduser(path)) for folder in folders]
        return next((found for found in tried if os.path.exists(found) or any(glob.iglob(found))), tried[0])

    def substitute(self, what: str) -> None:
        self.accept()
        self.account.substituted.append(f"{self}: {what}")

    def ignore(self, reason: str, *keys: str) -> None:
        """Say why these entries, or else this one, do not carry over. What is read inside them still does."""
        self.account.reasons += [(reason, item) for item in [self[key] for key in keys] or [self]]

    def _unread(self) -> list[str]:
        """The largest parts of which nothing was read. They count as listed from now on."""
        if not self or self.route in self.account.listed:
            return []
        # A list's item has no name of its own, and that of the list would seem to cover the others too.
        unnamed = self.route and isinstance(self.route[-1], int) and isinstance(self.raw, dict)
        if self.route not in self.account.read and not unnamed:
            self.account.listed.add(self.route)
            self.accept()
            return [str(self)]
        if isinstance(self.raw, dict):
            parts = [Keys(node, self.account, (*self.route, key)) for key, node in self.raw.items()]
        else:
            parts = self.each() if isinstance(self.raw, list) else []
        return [name for part in parts for name in part._unread()]

    def accept(self) -> None:
        """This entry carries over by being there. What is inside it has still to be read."""
        self.account.read.update(self.route[:depth] for depth in range(len(self.route) + 1))

    def notes(self) -> list[str]:
        """Lines that list all that was substituted, and all that was not read."""
        ignored: dict[str, list[str]] = {}
        for reason, place in (*self.account.reasons, (_UNREAD, self)):
            ignored.setdefault(reason, []).extend(place._unread())
        lines = [f"Substituted: {note}." for note in dict.fromkeys(self.account.substituted)]
        lines += [f"Ignored, since {reason}: {_grouped(names)}." for reason, names in ignored.items() if names]
        # A key or a path may hold a line break, which would end the comment that these lines go into.
        printable = ("".join(sign if sign.isprintable() else " " for sign in line) for line in lines)
        return [
            wrapped
            for line in printable
            for wrapped in textwrap.wrap(
                line, 118, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            )
        ]


def _grouped(names: list[str]) -> str:
    """`a.b` and `a.c` as `a.{b, c}`."""
    inner: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        first, _, rest = name.partition(".")
        inner.setdefault(first, []).extend([rest] if rest else [])
    return ", ".join(
        f"{first}.{{{_grouped(rest)}}}"
        if len({name.partition(".")[0] for name in rest}) > 1
        else f"{first}.{_grouped(rest)}".rstrip(".")
        for first, rest in inner.items()
    )


def given(settings: dict[str, Any]) -> dict[str, Any]:
    """Without what the foreign config left unset."""
    inner = {key: given(value) if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in inner.items() if value is not None and value != {}}

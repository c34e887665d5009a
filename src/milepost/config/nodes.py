"""A config as a tree whose every value remembers where it was written, and how it was spelt."""

import os
import re
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from milepost.errors import ConfigError, SettingError
from milepost.settings import IS_PATH, group_in, hints, parts, validate
from milepost.tasks import MAY_BE_FOLDER

_SHORT_FOR = {
    "task": "kind",
    "optimizer": "name",
    "schedule": "name",
    "keep_best": "metric",
    "data": "train",
    "train": "path",
}
"""`optimizer: sgd` is short for `optimizer: {name: sgd}`."""
_ONE_OF = {"save_checkpoints_steps", "save_checkpoints_secs", "save_checkpoints_epochs"}
_YES_OR_NO = {"yes": True, "on": True, "no": False, "off": False}


@dataclass(frozen=True)
class Node:
    value: Any
    """A dictionary or list of nodes, or a scalar as YAML 1.2 reads it."""
    place: str
    folder: Path
    """What a relative path here is relative to."""
    text: str | None = None
    """A scalar's spelling, unless it was quoted. A setting that takes text gets `010`, not 10."""

    def get(self, *keys: str) -> "Node | None":
        node: Node | None = self
        for key in keys:
            node = node.value.get(key) if node and isinstance(node.value, dict) else None
        return node if node and node.value is not None else None

    def entries(self, key: str) -> dict[str, "Node"]:
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise ConfigError(f"{key or 'a config'} must be a mapping of settings ({self.place})")
        return dict(self.value)

    def expanded(self, key: str) -> "Node":
        """As a mapping, where a scalar is short for one."""
        return self if isinstance(self.value, dict | list | None) else replace(self, value={key: self})

    def as_text(self) -> Any:
        return self.value if self.text is None or self.value is None else self.text

    def as_path(self) -> Any:
        text = self.as_text()
        if not isinstance(text, str) or not text or re.match(r"(sklearn|hf):|\w+://", text):
            return text
        return os.path.normpath(self.folder / os.path.expanduser(text))


def node_of(value: Any, place: str, folder: Path | None = None) -> Node:
    """For settings that no file holds."""
    folder = folder or Path.cwd()
    if isinstance(value, Mapping):
        return Node({str(key): node_of(item, place, folder) for key, item in value.items()}, place, folder)
    if isinstance(value, list | tuple | range):
        return Node([node_of(item, place, folder) for item in value], place, folder)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return Node(value, place, folder, str(value) if type(value) in (int, float, str) else None)


def nested(key: str, node: Node) -> Node:
    """A config with this one setting, whose `key` is dotted."""
    for part in reversed(key.split(".")):
        node = Node({part: node}, node.place, node.folder)
    return node


def overrides_of(given: Mapping[str, Any] | Sequence[str] | None) -> tuple[list[str], list[Node]]:
    """From Python: texts as for `-o`, or values by dotted name."""
    if isinstance(given, Mapping):
        return [], [nested(str(key), node_of(value, "the overrides")) for key, value in given.items()]
    return validate("overrides", list[str], [given] if isinstance(given, str) else list(given or ())), []


def merge(base: Node, over: Node, key: str = "") -> Node:
    """Mappings are merged, and anything else is replaced."""
    if isinstance(over.value, dict) and key in _SHORT_FOR:
        base = base.expanded(_SHORT_FOR[key])
    if not (isinstance(base.value, dict) and isinstance(over.value, dict)):
        return over
    replaced = _ONE_OF if any(over.get(name) for name in _ONE_OF) else set()
    merged = {name: node for name, node in base.value.items() if name not in replaced}
    for name, node in over.value.items():
        merged[name] = merge(merged[name], node, name) if name in merged else node
    return replace(base, value=merged)


def typed(node: Node, hint: Any = Any) -> Any:
    """A node as plain values, read the way that the setting's annotation asks."""
    if isinstance(node.value, dict):
        if tables := [part for part in parts(hint) if typing.get_origin(part) is dict]:
            return {key: typed(item, typing.get_args(tables[0])[1]) for key, item in node.value.items()}
        group = group_in(hint)
        return typed_entries(node.value, hints(group) if group else {})
    inside = list(parts(hint))
    if isinstance(node.value, list):
        lists = [part for part in inside if typing.get_origin(part) in (Sequence, list)]
        return [typed(item, typing.get_args(lists[0])[0] if lists else Any) for item in node.value]
    open_to_folders = MAY_BE_FOLDER in inside and node.value and node.value not in inside  # A known name comes first.
    if IS_PATH in inside or (open_to_folders and os.path.isdir(str(node.as_path()))):
        return node.as_path()
    if bool in inside and node.text:
        return _YES_OR_NO.get(node.text.lower(), node.value)
    return node.as_text() if str in inside and int not in inside and float not in inside else node.value


def typed_entries(entries: Mapping[str, Node], known: Mapping[str, Any]) -> dict[str, Any]:
    return {key: typed(node, known.get(key, Any)) for key, node in entries.items()}


def placed(error: SettingError, prefix: str, entries: Mapping[str, Node], fallback: Node) -> ConfigError:
    """The error with the setting's full name, and where it was written."""
    node, inside = fallback, entries
    for key in error.key.split("."):
        if key not in inside:
            break
        node = inside[key]
        inside = node.value if isinstance(node.value, dict) else {}
    name = f"{prefix}.{error.key}".lstrip(".")
    hint = error.hint
    if error.problem == "is not a setting" and "." in name:
        hint = hint.replace("Did you mean ", f"Did you mean {name.rpartition('.')[0]}.")
    return ConfigError(f"{name} {error.problem} ({node.place}). {hint}".rstrip())

"""The settings of runs, side by side."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from milepost.run.directory import Run
from milepost.run.layout import CONFIG
from milepost.storage.retries import without_secrets

_SECRET = re.compile(r"(^|[._])(token|secret|password|credentials|(api|access|secret)_?key)$", re.IGNORECASE)
_LONGEST_VALUE = 2000


def settings_of(run: Run, header: Mapping[str, Any]) -> dict[str, str]:
    """By dotted name. A report is made to be passed on, so what looks like a credential is left out."""
    groups = {"task": {}, "data": {}, "train": {}, "eval": {}, **header.get("settings", {})}
    groups["task"] = {"class": header.get("task"), **groups["task"]}
    with contextlib.suppress(FileNotFoundError, YAMLError):  # Only a config names the data.
        config = YAML(typ="safe").load(run.store.read(CONFIG))
        if isinstance(config, dict) and isinstance(config.get("task"), dict):
            groups |= {"task": groups["task"] | config["task"], "data": config.get("data")}
    found = dict(_flat({**groups, "watched": header.get("watched"), "versions": header.get("versions")}))
    found.pop("run.model_dir", None)
    return found


def _flat(group: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in group.items():
        name = f"{prefix}{key}"
        if value is None:
            continue
        if _SECRET.search(name):
            yield name, "***"
        elif isinstance(value, Mapping):
            yield from _flat(value, f"{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            yield name, without_secrets(text)


def side_by_side(settings: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    """A row for each name, with None where a run does not set it."""
    groups = list(dict.fromkeys(name.partition(".")[0] for own in settings for name in own))
    names = dict.fromkeys(name for own in settings for name in own)
    rows = []
    for name in sorted(names, key=lambda name: groups.index(name.partition(".")[0])):
        values = [own.get(name) for own in settings]
        shown = [
            value if value is None or len(value) <= _LONGEST_VALUE else value[:_LONGEST_VALUE] + "…" for value in values
        ]
        rows.append({"name": name, "values": shown, "differs": len(set(values)) > 1})
    return rows

"""A run's settings by dotted name, as they are shown and compared."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from milepost.run.directory import Run
from milepost.run.layout import CONFIG
from milepost.storage.retries import without_secrets

_SECRET = re.compile(r"(^|[._])(token|secret|password|credentials|(api|access|secret)_?key)$", re.IGNORECASE)


def settings_of(run: Run, header: Mapping[str, Any]) -> dict[str, str]:
    groups = {"task": {}, "data": {}, "train": {}, "eval": {}, **header.get("settings", {})}
    groups["task"] = {"class": header.get("task"), **groups["task"]}
    with contextlib.suppress(FileNotFoundError, YAMLError):  # Only a config names the data.
        config = YAML(typ="safe").load(run.store.read(CONFIG))
        if isinstance(config, dict) and isinstance(config.get("task"), dict):
            groups |= {"task": groups["task"] | config["task"], "data": config.get("data")}
    found = flat({**groups, "watched": header.get("watched"), "versions": header.get("versions")})
    found.pop("run.model_dir", None)
    return found


def flat(group: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Settings are passed on, in reports and to trackers, so what looks like a credential is left out."""
    return {
        name: text
        for key, value in group.items()
        if value is not None
        for name, text in _entries(f"{prefix}{key}", value).items()
    }


def _entries(name: str, value: Any) -> dict[str, str]:
    if _SECRET.search(name):
        return {name: "***"}
    if isinstance(value, Mapping):
        return flat(value, f"{name}.")
    if name.endswith((".hooks", ".exporters")) and isinstance(value, list):
        return {name: ", ".join(map(_call, value)) or "none"}
    return {name: without_secrets(text_of(value))}


def _call(item: Any) -> str:
    own = flat(item) if isinstance(item, Mapping) else {"kind": str(item)}
    kind = own.pop("kind", "")
    return f"{kind}({', '.join(f'{key}={text}' for key, text in own.items() if text != '[]')})"


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def differing(settings: Sequence[Mapping[str, str]]) -> list[str]:
    names = dict.fromkeys(name for own in settings for name in own)
    return [name for name in names if len({own.get(name) for own in settings}) > 1]

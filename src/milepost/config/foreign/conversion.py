"""Recognising another tool's config, and converting it with its overrides."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.config import yaml_files
from milepost.config.foreign import paddle, paddle_files, text_proto, tf_pipeline
from milepost.config.foreign.keys import Account, Keys
from milepost.config.nodes import Node
from milepost.errors import ConfigError, did_you_mean

TF, PADDLE = "TF Object Detection", "PaddleDetection"

_OWN_SECTIONS = ("task", "data", "train", "eval", "run", "slim")


@dataclass(frozen=True)
class Conversion:
    config: Node
    comments: str
    """YAML comments that list all that was substituted or ignored."""

    def text(self) -> str:
        return self.comments + yaml_files.dump(_plain(self.config))


def tool_of(path: Path) -> str | None:
    """Whose config this is. None, if Milepost's own."""
    if path.suffix == ".py":
        return None
    text = yaml_files.read_text(path)
    if re.search(
        r"(?m)^(_BASE_|architecture|TrainDataset|EvalDataset|TrainReader)[ \t]*:|^slim[ \t]*:[ \t]*['\"]?[A-Z]", text
    ):
        return PADDLE
    if path.suffix in (".yaml", ".yml") or re.search(r"(?m)^(base|task)[ \t]*:", text):
        return None
    is_pipeline = path.suffix in (".config", ".pbtxt") or re.search(r"(?m)^(model|train_config)[ :]*\{", text)
    return TF if is_pipeline else None


def own_overrides(overrides: Sequence[str]) -> list[str]:
    return [item for item in overrides if re.split("[.=]", item.strip())[0] in _OWN_SECTIONS]


def convert(path: Path, tool: str, overrides: Sequence[str] = (), *, as_fcos: bool = False) -> Conversion:
    """The other tool's keys among `overrides` change its config, and Milepost's own then change the result."""
    own = own_overrides(overrides)
    theirs = [item for item in overrides if item not in own]
    written = text_proto.parse(yaml_files.read_text(path), path.name) if tool == TF else paddle_files.read(path)
    root = Keys(yaml_files.overridden(written, theirs), Account(path))
    settings = tf_pipeline.convert(root) if tool == TF else paddle.convert(root, as_fcos=as_fcos)
    for override in theirs:
        _check_known(override.partition("=")[0].strip(), written, root.account)
    lines = [f"Converted from {tool}'s {path.name!r}.", *root.notes()]
    # Through text, so that what trains is exactly what `convert` prints.
    config = yaml_files.parse(yaml_files.dump(settings), f"converted from {path.name}", Path.cwd(), lines=False)
    config = yaml_files.overridden(config, own)
    return Conversion(_resplit(config, settings.get("train", {})), "".join(f"# {line}\n" for line in lines))


def _resplit(config: Node, converted: dict[str, Any]) -> Node:
    """The importer's pieces keep their size under `-o train.batch_size`, and so change in number."""
    batch, pieces = config.get("train", "batch_size"), config.get("train", "micro_batches")
    if not batch or not pieces or pieces.place.startswith("-o") or not isinstance(batch.value, int):
        return config
    count = max(math.ceil(batch.value * pieces.value / converted["batch_size"]), 1)
    return yaml_files.overridden(config, [f"train.micro_batches={count}"])


def _check_known(key: str, written: Node, account: Account) -> None:
    """An override that neither the file has nor the importer looks for is most likely misspelt."""
    route = tuple(key.split("."))
    for depth, part in enumerate(route):
        group = written.get(*route[:depth])
        known = {str(asked[-1]) for asked in account.asked if asked[:-1] == route[:depth]} - {""}
        known |= set(group.value) if group and isinstance(group.value, dict) else set()
        if part not in known:
            prefix = "".join(f"{name}." for name in route[:depth])
            hint = did_you_mean(part, known if depth else {*known, *_OWN_SECTIONS}, prefix)
            raise ConfigError(f"-o {key} is not a setting of {account.file.name} or of Milepost. {hint}".rstrip())
        if (inner := written.get(*route[: depth + 1])) and isinstance(inner.value, list):
            if depth + 1 < len(route):
                raise ConfigError(f"-o {key} reaches into a list. Change the file, or one of Milepost's own settings.")
            return


def _plain(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {key: _plain(item) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return [_plain(item) for item in node.value]
    return node.text if re.fullmatch(r"0\d+", node.text or "") else node.value  # A class may be called 010.

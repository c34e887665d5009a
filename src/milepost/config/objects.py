"""The hooks and exporters that a config lists. Each is a kind, or a mapping with a `kind`."""

from collections.abc import Callable, Mapping
from typing import Any

from milepost.api.hooks import DumpParameters
from milepost.config import user_code
from milepost.config.nodes import Node, placed
from milepost.errors import ConfigError, SettingError, did_you_mean
from milepost.spec.exporters import BestExporter, FinalExporter, LatestExporter
from milepost.tracking.hooks import MLflow, WandB

KINDS: dict[str, Mapping[str, Any]] = {
    "exporters": {"best": BestExporter, "latest": LatestExporter, "final": FinalExporter},
    "hooks": {"dump_parameters": DumpParameters, "mlflow": MLflow, "wandb": WandB},
}


def take_objects(
    entries: dict[str, Node], key: str, code: Callable[[Node, str], Any]
) -> tuple[list[Any], list[dict[str, Any]]]:
    """Takes `key` out of `entries`, and gives the objects and their settings. `code` finds a class of the user's."""
    node, known = entries.pop(key, None), KINDS[key]
    objects, resolved = [], []
    for item in [] if node is None or node.value is None else node.value if isinstance(node.value, list) else [node]:
        own = item.expanded("kind").entries(key)
        kind = own.pop("kind", None)
        if kind is None or not (user_code.names_code(kind.value) or str(kind.value) in known):
            hint = did_you_mean(str(kind.value) if kind else "", [*known, "file.py:Class"])
            raise ConfigError(f"each of {key} needs a known `kind` ({item.place}). {hint}")
        cls = known.get(kind.value) or code(kind, key)
        try:
            arguments = user_code.arguments_for(cls, own)
            objects.append(user_code.call(cls, f"building {kind.value}", **arguments))
        except SettingError as error:
            raise placed(error, key, own, item) from None
        resolved.append({"kind": kind.value if kind.value in known else kind.as_path(), **arguments})
    return objects, resolved

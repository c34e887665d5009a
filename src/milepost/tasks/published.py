"""What timm knows of its published models, for the tasks that build on them."""

from typing import Any

import torch

from milepost.errors import ConfigError, SettingError, near_miss, require


def timm_facts(key: str, name: str) -> dict[str, Any]:
    """`key` is the setting that names the model."""
    timm = require("timm", "vision")
    # timm would also take a hub or folder name here, and a run directory must not make its reader fetch anything.
    if not isinstance(name, str) or not timm.is_model(name):
        raise SettingError(key, f"names no timm model: {name!r}", near_miss(str(name), timm.list_models()))
    try:
        facts = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise SettingError(key, f"cannot be {name!r}: {error}") from None
    return dict(facts.to_dict()) if facts else {"input_size": (3, 224, 224)}


def can_fetch(name: str) -> bool:
    try:
        with torch.random.fork_rng([]):
            require("timm", "vision").create_model(name, pretrained=True)
    except Exception:  # noqa: BLE001  # The hub's client raises many kinds.
        return False
    return True


def fetch_failed(name: str, error: Exception) -> ConfigError:
    reason = str(error).strip().partition("\n")[0]
    return ConfigError(
        f"the pretrained weights of {name} could not be fetched: {reason}. To do without, set task.pretrained to false."
    )

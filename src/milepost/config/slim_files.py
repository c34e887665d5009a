"""The `slim` section, and `--slim_config`: a file that is laid over the config of the model to be slimmed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from milepost.config import yaml_files
from milepost.config.foreign import conversion
from milepost.config.nodes import Node, merge, node_of, placed, typed_entries
from milepost.errors import ConfigError, SettingError
from milepost.notices import say
from milepost.run.directory import Run
from milepost.settings import hints
from milepost.slim.settings import Slim
from milepost.slim.wrapping import slimmed
from milepost.spec.task import Task

_SHORT_FOR = {"prune": "ratio", "sparsify": "ratio", "quantize": "method", "distill": "teacher"}


def _settings(section: Node) -> tuple[dict[str, Node], dict[str, Any]]:
    entries = {
        key: node.expanded(_SHORT_FOR[key]) if key in _SHORT_FOR else node
        for key, node in section.entries("slim").items()
    }
    return entries, typed_entries(entries, hints(Slim))


def slimmed_by(task: Task, section: Node) -> Task:
    entries, settings = _settings(section)
    try:
        return slimmed(task, **settings)
    except SettingError as error:
        if (error.key, error.problem) == ("distill.teacher", "is required"):
            error.hint = "Name the teacher's run, as with -o slim.distill.teacher=RUN."
        raise placed(error, "slim", entries, section) from None


def read(path: Path) -> tuple[Node, str]:
    """The file as Milepost's settings, and the comments that list what of Paddle's did not carry over."""
    if conversion.tool_of(path) == conversion.PADDLE:
        converted = conversion.convert(path, conversion.PADDLE)
        config, comments = converted.config, converted.comments
    else:
        config, comments = yaml_files.read_config(path), ""
    if not config.get("slim") and config.value.keys() & hints(Slim).keys():  # The section's settings alone will do.
        config = replace(config, value={"slim": config})
    if not config.get("slim"):
        raise ConfigError(f"{path.name} has no `slim` section, so it is no slim config")
    return config, comments


def laid_over(config: Node, over: Node, path: Path, own_run: str) -> Node:
    """`own_run` is where the config alone trains. The slimmed run goes beside it, and by default starts from it."""
    for key in ("optimizer", "schedule"):  # Another kind shares no settings with the config's.
        if over.get("train", key, "name") and (train := config.get("train")) and isinstance(train.value, dict):
            config = replace(config, value={**config.value, "train": _without(train, key)})
    defaults: dict[str, Any] = {"run": {"model_dir": f"{own_run.rstrip('/')}-{path.stem}"}}
    section = over.get("slim")
    assert section
    settings = _settings(section)[1]
    if Run(own_run).checkpoints.all():
        starts = {key for key, value in settings.items() if value is not None} - {"distill"} and not over.get("task")
        teaches = settings.get("distill") is not None and conversion.tool_of(path) is None
        defaults["slim"] = {"original": own_run} if starts else {}
        defaults["slim"] |= {"distill": {"teacher": own_run}} if teaches else {}
    return merge(merge(config, node_of(defaults, path.name)), over)


def _without(node: Node, key: str) -> Node:
    return replace(node, value={name: item for name, item in node.value.items() if name != key})


def calibration_in(path: Path) -> int:
    """For `export`, which does not train: the number of batches that the file calibrates on."""
    config, comments = read(path)
    if comments:
        say(comments.rstrip())
    section = config.get("slim")
    assert section
    entries, settings = _settings(section)
    trains = any(settings.get(key) is not None for key in ("prune", "sparsify", "distill"))
    try:
        spec = None if trains else Slim.from_mapping(settings)
    except SettingError as error:
        raise placed(error, "slim", entries, section) from None
    if not spec or not spec.ptq:
        raise ConfigError(f"{path.name} needs training. Give it to `milepost train`, and export that run without it.")
    return spec.ptq.batches

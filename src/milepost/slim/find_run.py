"""The models that a slimmed run learns from or starts from."""

from milepost.errors import ConfigError, MismatchError
from milepost.run.checkpoints import Checkpoint
from milepost.run.exports import task_facts
from milepost.run.locate import locate
from milepost.settings import Location
from milepost.spec.task import WRAPPER, Task


def find(task: Task, location: Location, key: str) -> Checkpoint:
    """A checkpoint for the same classes and feature columns as `task`. `key` is the setting that names it."""
    try:
        found = locate(location)
        task.check_checkpoint({**task_facts(found)["description"], "fixed": {}, WRAPPER: None}, str(location))
    except (ConfigError, MismatchError) as error:
        raise ConfigError(f"slim.{key}: {error}") from None
    return found

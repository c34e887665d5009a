"""What the built-in tasks share."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from milepost.settings import Settings
from milepost.spec.sets import EDITION
from milepost.spec.task import Task


class BuiltInTask(Settings, Task):
    """A task that is its settings, and that can take those which are not given from the training data."""

    usual_model: ClassVar[str | None] = None
    """The `model` that is `recommended` most often."""
    shaping: ClassVar[Sequence[str]] = ()
    """The settings that a run takes over from the trained weights that it starts from, above all their shape."""

    @classmethod
    def recommended(cls, given: Mapping[str, Any], path: Any, **options: Any) -> dict[str, Any]:
        """Today's settings for a new run from a config, where that is silent. The class's own defaults never change."""
        return {}

    @classmethod
    @abc.abstractmethod
    def infer(cls, given: Mapping[str, Any], path: Any, **options: Any) -> dict[str, Any]:
        """By the first edition's rules, unless the option `edition` names another: a program's runs must resume."""

    @abc.abstractmethod
    def defaults(self) -> dict[str, Any]:
        """The recipe that a config gets by default."""

    @classmethod
    def config_settings(cls, given: Mapping[str, Any], path: Any, /, **options: Any) -> Mapping[str, Any]:
        today = {"edition": EDITION} if cls.infer.__module__.startswith("milepost.") else {}
        return cls.infer(given, path, **today | options)

    def config_defaults(self) -> Mapping[str, Any]:
        return self.defaults()

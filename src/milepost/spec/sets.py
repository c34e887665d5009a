"""What a config may ask about a task's data before the task is built."""

from collections.abc import Mapping
from typing import Any

EDITION = 2
"""Of the rules that find splits, read labels and infer features. A run keeps the edition that it began under.

A rule that would give an existing run other data or another model takes the next number, and leaves the old one.
"""

Options = Mapping[str, Any]
Splits = dict[str, tuple[Any, Options]]
"""A path and its options, for `train` and any of `val` and `test`."""


class Sets:
    """Each method takes a set's path and the options of `read_data`."""

    noun = "examples"
    always_held_out = False
    """Whether the default hold-out applies in edition 1 too, and to a subclass with a reader of its own."""

    def splits(self, path: Any, options: Options) -> Splits:
        """Empty where the path is one whole set."""
        return {}

    def is_enough(self, path: Any, options: Options) -> bool:
        """Whether a part is held out where the config does not ask for one."""
        return True

    def share(self, path: Any, options: Options, usual: float) -> float:
        """How much is held out then."""
        return usual

    def hold_out(self, path: Any, options: Options, settings: Options) -> Options:
        """More options for both parts, where `options` has training's `split` and `settings` are the config's task."""
        return {}

    def has_labels(self, path: Any, options: Options) -> bool:
        """False for a set that can be read to evaluate on, and still has nothing to score against."""
        return True

    def compared_by(self, path: Any, options: Options) -> Options:
        """From the training set: more options for `identities`, of it and of each set that is compared with it."""
        return {}

    def identities(self, path: Any, options: Options) -> list[int]:
        """A hash for each example, which a copy of it shares."""
        return []

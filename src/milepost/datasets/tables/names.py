"""Matching the names of columns."""

import unicodedata
from collections.abc import Iterable, Sequence

from milepost.errors import ConfigError, near_miss, some

MOST_COLUMNS = 10_000


def loose(name: str) -> str:
    """A name without its letter case and spacing. Underscores are how programs write spaces."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def look_alikes(classes: Iterable[str]) -> list[str]:
    """A problem for each name that is probably another, typed differently."""
    first: dict[str, str] = {}
    pairs = ((first.setdefault(loose(name).rstrip("."), name), name) for name in classes if len(name) > 1)
    return [f"{one!r:.80} and {other!r:.80} count as different classes" for one, other in pairs if one != other]


class Names:
    def __init__(self, names: Sequence[str], owner: str) -> None:
        check_width(len(names), owner)
        self.names, self._owner = list(names), owner
        self._exact = set(names)
        self._loose: dict[str, list[str]] = {}
        for name in names:
            alike = self._loose.setdefault(loose(name), [])
            if name in alike:
                raise ConfigError(f"{owner} has two columns named {name!r:.80}. Rename one.")
            alike.append(name)

    def find(self, name: str) -> str | None:
        if name in self._exact:
            return name
        alike = self._loose.get(loose(name), [])
        if len(alike) > 1:
            raise ConfigError(f"{name!r} could be any of the columns {some(map(repr, alike))} of {self._owner}")
        return alike[0] if alike else None

    def need(self, name: str) -> str:
        if (found := self.find(name)) is not None:
            return found
        hint = near_miss(name, self.names)
        listed = some((f"{known!r:.80}" for known in self.names), 40)
        raise ConfigError(f"{self._owner} has no column {name!r}. Its columns are {listed}. {hint}".rstrip())


def check_width(width: int, owner: str) -> None:
    if width > MOST_COLUMNS:
        raise ConfigError(f"{owner} has {width:,} columns, and a table may have {MOST_COLUMNS:,}")

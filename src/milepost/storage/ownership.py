"""Milepost removes only what it can show that it wrote, and replaces nothing that the same command reads.

What it writes is known by name, from a `Layout` or a manifest. Paths are compared by what they resolve to.
"""

import collections
import os
import re
from collections.abc import Iterable, Mapping

from milepost.storage.files import STAGED, Files
from milepost.storage.opening import open_files

Layout = Mapping[str, "Layout | None"]
"""From a pattern for a name to the layout of that folder, or to None for a file."""
Location = str | os.PathLike[str]


def real(location: Location) -> str:
    url = open_files(location).url()
    return url if "://" in url else os.path.realpath(url)


def same(first: Location, second: Location) -> bool:
    """Also under a hard link, a second mount, or another case on a file system that ignores case."""
    try:
        return real(first) == real(second) or os.path.samefile(real(first), real(second))
    except OSError:
        return False


def place_in(inner: Location, outer: Location) -> str | None:
    """The path of `inner` below `outer`. It is empty if they are the same, and None if `inner` lies elsewhere."""
    parts = real(inner).split("/")
    for depth in range(len(parts), 2 if "://" in real(inner) else 0, -1):
        if same("/".join(parts[:depth]) or "/", outer):
            return "/".join(parts[depth:])
    return None


def is_link(store: Files, name: str) -> bool:
    return bool(name and (path := store.local_path(name)) and path.is_symlink())


def named(files: Iterable[str]) -> Layout:
    """The layout of exactly these paths."""
    below: dict[str, list[str]] = collections.defaultdict(list)
    for file in files:
        top, _, rest = file.partition("/")
        below[re.escape(top)] += [rest] * bool(rest)
    return {top: named(rest) if rest else None for top, rest in below.items()}


def holds(layout: Layout, path: str) -> bool:
    """Whether the path is that of one of the layout's files or folders."""
    top, _, rest = path.partition("/")
    matching = (inside for pattern, inside in layout.items() if re.fullmatch(pattern, top))
    return any(not rest or (inside is not None and holds(inside, rest)) for inside in matching)


def remove(store: Files, folder: str, layout: Layout) -> bool:
    """Remove the layout's files, and each folder that they leave empty. Returns whether `folder` itself is gone.

    No link below `folder` is followed, and neither a link to a folder nor the store's root is removed.
    """
    if (path := store.local_path(folder)) and not path.is_dir():
        return False
    files, more = [], False
    for name in store.entries(folder):
        inner = f"{folder}/{name}".lstrip("/")
        kinds = [inside for pattern, inside in {**layout, STAGED: None}.items() if re.fullmatch(pattern, name)]
        below = {pattern: item for inside in kinds if inside is not None for pattern, item in inside.items()}
        if None in kinds and not (path and (path / name).is_dir()):
            files.append(inner)
        elif not below or is_link(store, inner) or not remove(store, inner, below):
            more = True
    if gone := bool(folder) and not more and not is_link(store, folder) and not (path and path.is_mount()):
        store.remove_folder(folder)
    for name in () if gone else files:
        store.remove(name)
    return gone

"""Reading a PaddleDetection config with its `_BASE_` files. A tag is only a name here, and builds nothing."""

from dataclasses import replace
from pathlib import Path

from milepost.config import yaml_files
from milepost.config.nodes import Node
from milepost.errors import ConfigError

MOST_FILES = 64


def read(path: Path) -> Node:
    return _read(path, (), [])


def _read(path: Path, chain: tuple[Path, ...], opened: list[Path]) -> Node:
    if path.resolve() in chain:
        raise ConfigError(f"{path} is its own base: {' -> '.join(file.name for file in (*chain, path))}")
    opened.append(path)
    if len(opened) > MOST_FILES or sum(file.stat().st_size for file in opened[:-1]) > yaml_files.MOST_BYTES:
        raise ConfigError(
            f"{opened[0].name} has over {MOST_FILES} _BASE_ files, or over {yaml_files.MOST_BYTES // 2**20} MB in them"
        )
    own = yaml_files.parse(yaml_files.read_text(path, chain), path.name, path.absolute().parent, tags=True)
    entries, config = own.entries(""), Node({}, path.name, own.folder)
    if (bases := entries.pop("_BASE_", None)) and bases.value is not None:
        for base in bases.value if isinstance(bases.value, list) else [bases]:
            if not isinstance(location := base.as_path(), str):
                raise ConfigError(f"_BASE_ must be a list of files ({base.place})")
            config = _merge(config, _read(Path(location), (*chain, path.resolve()), opened))
    return _merge(config, replace(own, value=entries))


def _merge(base: Node, over: Node) -> Node:
    """As in Paddle, a tagged mapping is an object, and replaces the base's as a whole."""
    if over.text or not (isinstance(base.value, dict) and isinstance(over.value, dict)):
        return over
    merged = {key: _merge(base.value[key], node) if key in base.value else node for key, node in over.value.items()}
    return replace(base, value=base.value | merged)

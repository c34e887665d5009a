"""Reading YAML configs, with `base`, `${NAME}` and `-o` overrides. No tag is honoured, so no file can run code."""

import io
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import YAMLError

from milepost.config.nodes import Node, merge, nested
from milepost.datasets.decoding import decoded, encoding_of
from milepost.errors import ConfigError
from milepost.run.layout import is_resolved_config

MOST_BYTES = 2**22
MOST_VALUES = 200_000
MOST_DEPTH = 32

# Braces would end a flow mapping, so `${NAME}` is hidden from the parser behind two private characters.
_OPEN, _CLOSE = "\ue000", "\ue001"
_STANDARD = "tag:yaml.org,2002:"


def decode(data: bytes, name: str) -> str:
    try:
        return decoded(data, name)
    except ConfigError as error:
        # A comment in another encoding does no harm. In a value, a guess could name the wrong file or class.
        lines = data.decode(encoding_of(data, None), "replace").removeprefix("\ufeff").split("\n")
        for number, line in enumerate(lines, 1):
            if "\ufffd" in re.sub(r"(^|\s)#[^'\"]*$|^\s*#.*", "", line):
                raise ConfigError(f"{name}, line {number}, is not UTF-8 text. Save the file as UTF-8.") from error
        return "\n".join(lines)


def read_text(path: Path, chain: tuple[Path, ...] = ()) -> str:
    """`chain` holds the files that led here through their bases."""
    if not path.is_file():
        origin = f", the base of {chain[-1].name}," if chain else ""
        raise ConfigError(f"{path}{origin} {'is not a file' if path.exists() else 'does not exist'}")
    if path.stat().st_size > MOST_BYTES and not _ends_as_resolved(path):
        raise ConfigError(f"{path} is larger than the {MOST_BYTES // 2**20} MB that a config may be")
    return decode(path.read_bytes(), path.name)


def _ends_as_resolved(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-MOST_BYTES, os.SEEK_END)
        return is_resolved_config(file.read())


def read_config(path: Path, chain: tuple[Path, ...] = ()) -> Node:
    """The file, laid over its bases in their order. A Python base is not run here, and stays as `base`."""
    if path.resolve() in chain or len(chain) > MOST_DEPTH:
        raise ConfigError(f"{path} is its own base: {' -> '.join(file.name for file in (*chain, path))}")
    own = parse(read_text(path, chain), path.name, path.absolute().parent)
    entries = own.entries("")
    bases = entries.pop("base", None)
    config = Node({}, path.name, own.folder)
    for base in (
        [] if bases is None or bases.value is None else bases.value if isinstance(bases.value, list) else [bases]
    ):
        if not isinstance(location := base.as_path(), str):
            raise ConfigError(f"base must be a file or a list of files ({base.place})")
        in_python = location.endswith(".py")
        config = merge(
            config, nested("base", base) if in_python else read_config(Path(location), (*chain, path.resolve()))
        )
    # An empty section changes nothing. It does not erase the base's.
    return merge(
        config, Node({key: node for key, node in entries.items() if node.value is not None}, path.name, own.folder)
    )


def overridden(config: Node, overrides: Iterable[str]) -> Node:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise ConfigError(f"an override is KEY=VALUE, such as train.max_steps=100, not {override!r}")
        name = f"-o {key}"
        if text.strip()[:1] in ("[", "{", "'", '"'):
            node = parse(text, name, Path.cwd(), lines=False)
        else:  # A path may hold `#` or `: `, and means them.
            node = Node(_scalar(text.strip()), name, Path.cwd(), text.strip())
        config = merge(config, nested(key.strip(), node))
    return config


def parse(text: str, name: str, folder: Path, *, lines: bool = True, tags: bool = False) -> Node:
    """With `tags` it reads as Paddle does: a repeated key takes its last value, and a mapping may be tagged `!Word`.

    That word becomes its `name`, and its `text`.
    """
    # Text pasted from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(?:^|(?<=[:,-]))[ \xa0]+", lambda spaces: " " * len(spaces[0]), text)
    hidden = re.sub(r"(\$?)\$\{(\w+)\}", rf"\1{_OPEN}\2{_CLOSE}", text)
    if re.search(rf"(?:[\[{{]\s*){{{MOST_DEPTH}}}", hidden):  # The scanner is quadratic in the depth.
        raise ConfigError(f"{name} is nested more than {MOST_DEPTH} deep")
    # A run's own config holds vocabularies of any size, and no aliases, so it has fewer values than characters.
    most = max(MOST_VALUES, len(text) * is_resolved_config(text[-MOST_BYTES:].encode(errors="replace")))
    reader, values = YAML(typ="safe", pure=True), itertools.count(1)

    class Counting(Composer):
        def compose_node(self, parent: Any, index: Any) -> Any:
            is_key = index is None and isinstance(parent, MappingNode)
            if not is_key and next(values) > most:
                raise ConfigError(f"{name} has over {most:,} values")
            return super().compose_node(parent, index)

    reader.Composer = Counting
    try:
        root = reader.compose(hidden)
    except (YAMLError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        hint = " Indent with spaces." if "'\\t'" in problem else ""
        hint = " Put a Windows path in single quotes." if "escape" in problem else hint
        raise ConfigError(
            f"{name}{f', line {mark.line + 1},' if mark and lines else ''} is not valid YAML: {problem}.{hint}"
        ) from None
    except RecursionError:
        raise ConfigError(f"{name} is nested more than {MOST_DEPTH} deep") from None
    converter = _Converter(name, folder, lines, tags, most)
    return Node(None, name, folder) if root is None else converter.convert(root, root, "", 0)


class _Converter:
    def __init__(self, name: str, folder: Path, lines: bool, tags: bool, most: int) -> None:
        self._name, self._folder, self._lines, self._values = name, folder, lines, 0
        self._tags, self._most = tags, most

    def _place(self, node: Any) -> str:
        return f"{self._name}, line {node.start_mark.line + 1}" if self._lines else self._name

    def convert(self, node: Any, anchor: Any, path: str, depth: int) -> Node:
        place = self._place(anchor)
        self._values += 1
        if depth > MOST_DEPTH or self._values > self._most:  # Aliases can make a small file enormous.
            raise ConfigError(f"{self._name} is nested more than {MOST_DEPTH} deep, or has over {self._most:,} values")
        tag = str(node.tag)
        if self._tags and re.fullmatch(r"!\w+", tag) and (isinstance(node, MappingNode) or not node.value):
            named = {**self._mapping(node, path, depth), "name": Node(tag[1:], place, self._folder)}
            return Node(named, place, self._folder, tag[1:])
        if not tag.startswith(_STANDARD) or "/" in tag:
            raise ConfigError(f"{path or 'the config'} has the tag {tag}, and tags are not supported ({place})")
        if isinstance(node, SequenceNode):
            return Node([self.convert(item, item, path, depth + 1) for item in node.value], place, self._folder)
        if isinstance(node, MappingNode):
            return Node(self._mapping(node, path, depth), place, self._folder)
        text = re.sub(rf"(\$?){_OPEN}(\w+){_CLOSE}", lambda match: _variable(match, place), _whole(node.value, place))
        return Node(text, place, self._folder) if node.style else Node(_scalar(text), place, self._folder, text)

    def _mapping(self, node: Any, path: str, depth: int) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in node.value:
            if not isinstance(key.value, str):
                raise ConfigError(f"a key must be a name ({self._place(key)})")
            name = f"{path}.{key.value}".lstrip(".")
            converted = self.convert(value, key, name, depth + 1)
            if key.value in own and not self._tags:
                raise ConfigError(f"{name} is set twice ({own[key.value].place}, and {converted.place}). Keep one.")
            if key.value == "<<":
                for source in converted.value if isinstance(converted.value, list) else [converted]:
                    merged = source.entries(name) | merged
            else:
                own[key.value] = converted
        return merged | own


def _whole(text: str, place: str) -> str:
    """JSON escapes a rare character as two halves. A half alone can only be a byte of a file's name."""
    joined = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    if half := re.search("[\ud800-\udc7f\udd00-\udfff]", joined):
        raise ConfigError(f"{half[0]!a} is half of a character ({place})")
    return joined


def _variable(match: re.Match[str], place: str) -> str:
    if match[1]:
        return f"${{{match[2]}}}"
    if match[2] not in os.environ:
        raise ConfigError(f"the environment variable {match[2]} is not set ({place})")
    return os.environ[match[2]]


def _scalar(text: str) -> Any:
    """YAML 1.2's core schema. It is applied here, and not by the parser, so that it sees expanded variables."""
    if text in ("", "~", "null", "Null", "NULL", "None"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?[0-9]{1,30}(_[0-9]{3}){0,10}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return float(text)
    return text


def dump(config: Mapping[str, Any]) -> str:
    writer, stream = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.width = False, 1000
    writer.representer.sort_base_mapping_type_on_output = False
    writer.representer.add_representer(str, _quoted_where_needed)
    writer.representer.ignore_aliases = lambda _: True
    writer.dump(dict(config), stream)
    return re.sub(r"\$\{\w+\}", r"$\g<0>", stream.getvalue())


def _quoted_where_needed(representer: Any, text: str) -> Any:
    return representer.represent_scalar(f"{_STANDARD}str", text, style=None if _scalar(text) == text else "'")

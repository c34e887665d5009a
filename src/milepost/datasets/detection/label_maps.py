"""Files that name the classes: label_map.pbtxt, a list with one name a line, or YOLO's data.yaml."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from milepost.datasets.decoding import LabelTexts
from milepost.datasets.detection.entries import DetectionOptions, lines_of, text_of
from milepost.datasets.detection.messages import message, protobuf
from milepost.errors import ConfigError, some

MOST_BYTES = 2**24
LISTS = ("label_list.txt", "classes.txt", "labels.txt", "obj.names", "classes.names")
PBTXT = ("label_map.pbtxt", "*.pbtxt")
YAMLS = ("data.yaml", "data.yml", "dataset.yaml")


def find(options: DetectionOptions, folders: Iterable[Path], patterns: Iterable[str]) -> Path | None:
    if options.label_map:
        return Path(options.label_map)
    for folder in folders:
        for pattern in patterns:
            files = sorted(file for file in folder.glob(pattern) if file.name != "graph.pbtxt" and file.name[0] != ".")
            if len(files) > 1:
                raise ConfigError(f"{folder} holds {some(file.name for file in files)}. Choose one with label_map.")
            if files:
                return files[0]
    return None


def named(options: DetectionOptions, texts: LabelTexts) -> dict[str, int]:
    """For a format that has no label map of its own."""
    return read(Path(options.label_map), texts) if options.label_map else {}


def read(path: Path, texts: LabelTexts, first: int = 1) -> dict[str, int]:
    """Ids by name. Where the file gives none, they count from `first`."""
    if path.suffix.lower() in (".yaml", ".yml"):
        pairs = [(name, index + first) for name, index in _from_yaml(path, texts)]
    elif items := _items(path, texts):
        # The API's own COCO map has names such as /m/01g317. Other maps repeat a display name.
        shown = len({item.display_name or item.name for item in items}) == len({item.id for item in items})
        pairs = [(((shown and item.display_name) or item.name or item.display_name).strip(), item.id) for item in items]
    else:
        pairs = [(name, index) for index, (_, name) in enumerate(lines_of(path, texts, MOST_BYTES), first)]
    if not pairs:
        raise ConfigError(f"{path} names no classes")
    ids, names = dict[str, int](), dict[int, str]()
    for name, own in pairs:
        if ids.setdefault(name, own) != own:
            raise ConfigError(f"{path} names {name} twice")
        if names.setdefault(own, name) != name:
            raise ConfigError(f"{path} gives the id {own} to both {names[own]} and {name}")
    return ids


def aliases(path: Path, texts: LabelTexts) -> dict[str, str]:
    """A record may call a class by its `name` or its `display_name`. This gives the one that `read` chose."""
    names = {own: name for name, own in read(path, texts).items()}
    return {alias: names[item.id] for item in _items(path, texts) for alias in (item.display_name, item.name) if alias}


def _items(path: Path, texts: LabelTexts) -> list[Any]:
    """Those of a label_map.pbtxt. A file of another kind has none."""
    text_format = protobuf("text_format")
    text = "\n".join(text_of(path, texts, MOST_BYTES).replace("\xa0", " ").splitlines()).rstrip("\x1a")
    if path.suffix.lower() != ".pbtxt" and not re.search(r"^[ \t]*item\s*:?\s*[{<]", text, re.MULTILINE):
        return []
    try:
        items = list(text_format.Parse(text, message("LabelMap"), allow_unknown_field=True).item)
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None
    except text_format.ParseError as error:
        raise ConfigError(f"{path} is not a valid label map: {error!s:.200}") from error
    if not items or not all(item.HasField("id") and (item.name or item.display_name) for item in items):
        raise ConfigError(f"{path} must hold items that each have an id and a name")
    # In the API, id 0 is the background, which is never a class of boxes.
    return [item for item in items if item.id or item.name != "background"]


def yaml_document(path: Path, texts: LabelTexts) -> dict[str, Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        # The base loader builds only strings, lists and mappings, so no tag runs code and `no` stays a name.
        document = YAML(typ="base").load(re.sub(r"(?<=[:,-])\xa0", " ", text_of(path, texts, MOST_BYTES)))
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None
    except (YAMLError, TypeError) as error:  # The latter is for a mapping inside a key.
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    return document if isinstance(document, dict) else {}


def _from_yaml(path: Path, texts: LabelTexts) -> list[tuple[str, int]]:
    names = (document := yaml_document(path, texts)).get("names")
    if names is None and re.fullmatch("[0-9]{1,5}", str(document.get("nc"))):
        names = list(map(str, range(int(document["nc"]))))
    items = list(names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ())
    if not items or not all(str(index).isdecimal() and isinstance(name, str) for index, name in items):
        raise ConfigError(f"{path} must have `names`: a list of class names, or a mapping from numbers to them")
    return [(name, int(index)) for index, name in items]

"""XML from users, with no entities and a bounded depth."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from milepost.datasets.decoding import LabelTexts, check_encoding
from milepost.datasets.detection.entries import read_bytes
from milepost.errors import ConfigError, require

MOST_DEPTH = 32


class _ShallowTree(TreeBuilder):
    depth = 0

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        self.depth += 1
        if self.depth > MOST_DEPTH:
            raise ConfigError(f"is nested more than {MOST_DEPTH} deep")
        return super().start(tag.rpartition("}")[2], attributes)

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag.rpartition("}")[2])


def _declared(content: bytes) -> str | None:
    """A declaration that can be read as ASCII is not in UTF-16, whatever it says."""
    found = re.match(rb"\s*<\?xml[^>]*encoding=[\"'](?!(?i:utf))([\w-]+)", content)
    try:
        check_encoding(name := found[1].decode() if found else None)
    except ConfigError:
        return None
    return name


def parse(path: Path, texts: LabelTexts, limit: int) -> Element:
    safe, content = require("defusedxml.ElementTree", "vision"), read_bytes(path, limit)
    text = texts.decode(content, str(path), _declared(content))  # Expat knows no multi-byte encoding but UTF.
    parser = safe.XMLParser(target=_ShallowTree())
    try:
        parser.feed(text.strip())
        root: Element = parser.close()
    except ParseError as error:
        raise ConfigError(f"is not valid XML: {error}") from error
    except require("defusedxml", "vision").DefusedXmlException as error:
        raise ConfigError("declares XML entities, and none are allowed") from error
    return root

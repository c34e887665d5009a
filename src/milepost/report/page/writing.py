"""The page as one file: the document, Plotly and our scripts, under a policy that lets nothing else in or out."""

import base64
import hashlib
import html
import json
import os
import time
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any

from milepost.errors import ConfigError, some
from milepost.notices import warn
from milepost.report.page.reading import Location, Reader
from milepost.storage.opening import open_files

_SCRIPTS = ("elements", "charts", "curves", "details", "checkpoints", "runs", "ranking", "page")


def _asset(name: str) -> str:
    return (resources.files("milepost.report.page") / "assets" / name).read_text("utf-8")


def as_json(document: Mapping[str, Any]) -> str:
    """Without a `<`, no name in it can end the element that holds it."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _allowed(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def render(document: Mapping[str, Any], *, live: bool = False) -> bytes:
    """A `live` page asks its own server for `data.json`."""
    from plotly.offline import get_plotlyjs

    library, own = get_plotlyjs(), "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; script-src {_allowed(library)} {_allowed(own)}; style-src 'unsafe-inline'; "
        f"img-src data:; connect-src '{'self' if live else 'none'}'; base-uri 'none'; form-action 'none'"
    )
    page = _asset("page.html").format(
        policy=policy,
        title=html.escape(some(run["name"] for run in document["runs"]) or "Report"),
        style=_asset("page.css"),
        data=as_json({"live": live, "made": time.time(), "report": document}),
        library=library,
        script=own,
    )
    return page.encode(errors="replace")


def write_report(runs: Location | Iterable[Location], output: Location) -> str:
    """Write one self-contained HTML page about a run, several runs or a sweep. Returns where it is."""
    head, slash, name = os.fspath(output).rpartition("/")
    if not name.lower().endswith((".html", ".htm")):  # A slip must not replace a config, or a file of a run.
        raise ConfigError(f"the report is a web page, so its name must end in .html, and {os.fspath(output)} does not")
    folder = open_files(head or slash or ".")
    if (path := folder.local_path(name)) and (path.is_dir() or any(parent.is_file() for parent in path.parents)):
        raise ConfigError(f"the report cannot be written to {path}: it is a folder, or lies under a file")
    document = (reader := Reader(runs)).read()
    for place in reader.places if document["notices"] else ():
        if not document["runs"] or ((path := place.store.local_path()) and not path.exists()):  # It is a slip.
            place.require()
    for notice in document["notices"]:
        warn(notice)
    folder.replace(name, render(document))
    return folder.url(name)

"""From a path or a URL to its store."""

import os
import re

from milepost.errors import ConfigError
from milepost.storage.files import Files, LocalFiles


def open_files(location: str | os.PathLike[str]) -> Files:
    url = os.fspath(location).removeprefix("file://")
    if "://" in url:
        from milepost.storage.remote import RemoteFiles

        return RemoteFiles(url)
    if mangled := re.match(r"(s3a?|gc?s|abfs|az|sftp|hdfs|memory):/", url):
        raise ConfigError(
            f"{mangled[0]}... is a URL that has lost a slash. Give it as text, and not as a pathlib.Path."
        )
    return LocalFiles(url)

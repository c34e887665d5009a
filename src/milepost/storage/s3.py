"""S3, through s3fs's client but not its file methods.

Those take several requests for one answer, report a missing bucket as a missing file, and cannot repeat one part of an
upload.
"""

import collections
import contextlib
import errno
import functools
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import fsspec
from fsspec.asyn import sync

from milepost.errors import ConfigError, require
from milepost.storage.backend import Attempt, Backend, busy

_PARTS_IN_FLIGHT = 3
_PASSING = {"RequestTimeout", "SlowDown", "OperationAborted", "ConditionalRequestConflict", "BadDigest"}
_PASSING |= {"IncompleteBody", "InternalError", "XAmzContentSHA256Mismatch"}


class _Refusal(Exception):
    """An error that the server sent."""

    def __init__(self, response: dict[str, Any]) -> None:
        self.code = response["Error"].get("Code")
        self.status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        hint = ". Check the credentials and what they allow" if self.status in (401, 403) else ""
        super().__init__(f"{str(response['Error'].get('Message')).rstrip('.')} ({self.code}){hint}")


async def _read(body: Any) -> Any:
    with contextlib.closing(body):
        return await body.read()


class S3(Backend):
    def _parse(self) -> str:
        require("s3fs", "s3")
        self._bucket, _, prefix = self._url.partition("://")[2].partition("/")
        if not self._bucket:
            raise ConfigError(f"{self._url} names no bucket. Write s3://BUCKET/FOLDER.")
        return prefix

    def _connect(self) -> Any:
        # The two libraries' own retries would multiply ours, and hide that a conditional write was sent twice.
        config = {**fsspec.config.conf.get("s3", {}).get("config_kwargs", {}), "retries": {"total_max_attempts": 1}}
        fs = fsspec.filesystem("s3", config_kwargs=config)
        fs.retries = 1
        return fs

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}".strip("/")

    def recover(self, error: Exception) -> bool:
        if isinstance(error, _Refusal):
            return busy(error.status) or error.code in _PASSING
        return self._transient(error) and "CERTIFICATE_VERIFY_FAILED" not in str(error)

    def _call(self, method: str, **arguments: Any) -> Any:
        fs = self._fs
        try:
            answer = fs.call_s3(method, Bucket=self._bucket, **fs.req_kw, **arguments)
            if body := answer.get("Body"):
                answer["Body"] = sync(fs.loop, _read, body)
            return answer
        except OSError as error:
            if not isinstance(response := getattr(error.__cause__, "response", None), dict):
                raise
            refusal = _Refusal(response)
        if refusal.code == "NoSuchKey":
            raise FileNotFoundError(errno.ENOENT, "No such file", f"s3://{self._bucket}/{arguments.get('Key')}")
        raise refusal

    def get(self, name: str) -> bytes:
        return bytes(self._call("get_object", Key=self._at(name))["Body"])

    def get_range(self, name: str, start: int, count: int) -> tuple[bytes, int]:
        try:
            answer = self._call("get_object", Key=self._at(name), Range=f"bytes={start}-{start + count - 1}")
        except _Refusal as refusal:
            if refusal.status != 416:
                raise
            return b"", start
        if span := answer.get("ContentRange"):
            return answer["Body"], int(span.rpartition("/")[2])
        return answer["Body"][start:], len(answer["Body"])

    def _keys(self, folder: str, **options: str) -> Iterator[str]:
        prefix = f"{self._at(folder)}/".lstrip("/")
        while True:
            page = self._call("list_objects_v2", Prefix=prefix, **options)
            yield from (entry["Prefix"] for entry in page.get("CommonPrefixes", ()))
            yield from (entry["Key"] for entry in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def names(self, folder: str) -> list[str]:
        keys = [key.rstrip("/") for key in self._keys(folder, Delimiter="/")]
        return list(dict.fromkeys(key.rpartition("/")[2] for key in keys if key != self._at(folder)))

    def put(self, name: str, data: bytes) -> None:
        self._call("put_object", Key=self._at(name), Body=data)

    def put_new(self, name: str, data: bytes) -> None:
        try:
            self._call("put_object", Key=self._at(name), Body=data, IfNoneMatch="*")
        except _Refusal as refusal:
            if refusal.status == 412:
                raise FileExistsError(name) from None
            if refusal.status == 501 or refusal.code in ("NotImplemented", "InvalidArgument", "InvalidRequest"):
                raise NotImplementedError from None
            raise

    def upload(self, name: str, parts: Iterator[bytes], attempt: Attempt) -> None:
        """Each part is repeated by itself, and nothing can be seen before the last request."""
        key, mark = self._at(name), uuid.uuid4().hex
        begun = attempt(lambda: self._call("create_multipart_upload", Key=key, Metadata={"upload": mark}))
        call = functools.partial(self._call, Key=key, UploadId=begun["UploadId"])

        def send(number: int, part: bytes) -> dict[str, Any]:
            answer = attempt(lambda: call("upload_part", PartNumber=number, Body=part))
            return {"PartNumber": number, "ETag": answer["ETag"]}

        def complete() -> None:
            try:
                call("complete_multipart_upload", MultipartUpload={"Parts": sent})
            except _Refusal as refusal:
                if refusal.code != "NoSuchUpload" or self._mark_of(key) != mark:  # Or an earlier attempt did it.
                    raise

        sent: list[dict[str, Any]] = []
        try:
            with ThreadPoolExecutor(_PARTS_IN_FLIGHT, "milepost-upload") as pool:
                flying: collections.deque[Future[dict[str, Any]]] = collections.deque()
                for number, part in enumerate(parts, 1):
                    flying.append(pool.submit(send, number, part))
                    if len(flying) == _PARTS_IN_FLIGHT:
                        sent.append(flying.popleft().result())
                sent += [future.result() for future in flying]
            attempt(complete)
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one that matters.
                call("abort_multipart_upload")
            raise

    def _mark_of(self, key: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            metadata = self._call("get_object", Key=key, Range="bytes=0-0")["Metadata"]
            return next((str(value) for name, value in metadata.items() if name.lower() == "upload"), None)
        return None

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("delete_object", Key=self._at(name))

    def remove_folder(self, folder: str) -> None:
        keys = list(self._keys(folder))
        if keys and keys[0] != (itself := f"{self._at(folder)}/"):
            keys.append(itself)  # SeaweedFS has real folders, and would go on listing the empty one for a while.
        for start in range(0, len(keys), 1000):
            left = keys[start : start + 1000]
            with contextlib.suppress(_Refusal):  # Not every store deletes in bulk, and one by one gives the cause.
                answer = self._call("delete_objects", Delete={"Objects": [{"Key": key} for key in left], "Quiet": True})
                left = [entry["Key"] for entry in answer.get("Errors", ())]
            for key in left:
                with contextlib.suppress(FileNotFoundError):
                    self._call("delete_object", Key=key)

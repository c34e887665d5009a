"""Two stores that fail on demand: a mock behind fsspec, and moto on loopback."""

import errno
import io
import logging
import os
import threading
import uuid

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from milepost.storage import retries


class Faults:
    """Logs requests. `fail` makes some of them fail, before they take effect or after."""

    def __init__(self):
        self.log, self._rules, self.conditional = [], [], True

    def fail(self, verb, text="", *, times=1, skip=0, after=False, error=None, meanwhile=None):
        rule = {"verb": verb, "text": text, "times": times, "skip": skip, "after": after}
        self._rules.append(rule | {"error": error or ConnectionResetError("reset"), "meanwhile": meanwhile})

    @property
    def spent(self):
        return not any(rule["times"] for rule in self._rules)

    def around(self, verb, path, request):
        self.log.append((verb, path))
        for rule in self._rules:
            if rule["times"] and rule["verb"] in (verb, "*") and rule["text"] in path:
                rule["skip"] -= 1
                if rule["skip"] < 0:
                    rule["times"] -= 1
                    if rule["after"]:
                        request()
                    if rule["meanwhile"]:
                        rule["meanwhile"]()
                    raise rule["error"]
        return request()


class Bucket(Faults):
    def __init__(self):
        super().__init__()
        self.url = f"mock://{uuid.uuid4().hex}/run"
        self.objects, self.listed, self.sent = {}, None, 0

    def freeze_listings(self):
        self.listed = dict(self.objects)


class Upload(AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.fs.bucket.around("part", self.path, lambda: self.parts.append(self.buffer.getvalue()))
        if final:
            self.fs.pipe_file(self.path, b"".join(self.parts))


class MockStore(AbstractFileSystem):
    """An object store: no folders, no rename and no append."""

    protocol = "mock"
    bucket = None

    def _open(self, path, mode="rb", **options):
        assert mode == "wb"
        return Upload(self, path, mode, block_size=16)

    def _object(self, path):
        if path not in self.bucket.objects:
            raise FileNotFoundError(path)
        return self.bucket.objects[path]

    def pipe_file(self, path, value, mode="overwrite"):
        def put():
            if mode == "create" and self.bucket.conditional and path in self.bucket.objects:
                raise OSError(errno.EINVAL, "a precondition did not hold")
            self.bucket.objects[path] = bytes(value)
            self.bucket.sent += len(value)

        self.bucket.around("PUT", path, put)

    def cat_file(self, path, start=None, end=None):
        return self.bucket.around("GET", path, lambda: self._object(path)[start:end])

    def info(self, path):
        size = 0 if self.bucket.url == f"mock://{path}/run" else len(self._object(path))
        return {"name": path, "size": size, "type": "file"}

    def _under(self, path):
        listed = self.bucket.objects if self.bucket.listed is None else self.bucket.listed
        keys = self.bucket.around("LIST", path, lambda: [key for key in list(listed) if key.startswith(f"{path}/")])
        if not keys:
            raise FileNotFoundError(path)
        return keys

    def ls(self, path, detail=False):
        return sorted({f"{path}/{key[len(path) + 1 :].partition('/')[0]}" for key in self._under(path)})

    def rm_file(self, path):
        self.bucket.around("DELETE", path, lambda: self.bucket.objects.pop(path, None))

    def rm(self, path, recursive=False):
        for key in self._under(path):
            self.rm_file(key)

    def mv(self, *paths):
        raise NotImplementedError


@pytest.fixture(autouse=True)
def _offline_and_quick(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv(retries.LIMIT_VARIABLE, "20")
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECS", 0.001)


@pytest.fixture
def mock(monkeypatch):
    fsspec.register_implementation("mock", MockStore, clobber=True)
    monkeypatch.setattr(MockStore, "bucket", Bucket())
    return MockStore.bucket


class Moto:
    """moto's S3, one request at a time: in a race its conditional writes can have two winners."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.app, self.faults, self._lock = create_backend_app("s3"), Faults(), threading.Lock()
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"

    def _serve(self, environ, start):
        from werkzeug import Request, Response

        request = Request(environ)
        environ["wsgi.input"] = io.BytesIO(request.get_data())
        if not self.faults.conditional:
            environ.pop("HTTP_IF_NONE_MATCH", None)
        verb = "LIST" if "list-type" in request.args else request.method
        try:
            with self._lock:
                response = self.faults.around(verb, request.full_path, lambda: Response.from_app(self.app, environ))
        except OSError as error:
            status, code = (403, "AccessDenied") if isinstance(error, PermissionError) else (503, "ServiceUnavailable")
            response = Response(f"<Error><Code>{code}</Code><Message>no</Message></Error>", status)
            if isinstance(error, BrokenPipeError):
                response = Response(iter([b"half"]), headers={"Content-Length": "8", "Connection": "close"})
        return response(environ, start)


@pytest.fixture(scope="session")
def _moto():
    moto = Moto()
    thread = threading.Thread(target=moto.server.serve_forever, args=(0.05,), daemon=True)
    thread.start()
    yield moto
    moto.server.shutdown()
    thread.join()


@pytest.fixture
def s3(_moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", _moto.endpoint)
    bucket = f"b{uuid.uuid4().hex}"
    assert _moto.app.test_client().put(f"{_moto.endpoint}/{bucket}").status_code == 200
    _moto.faults = Faults()
    _moto.faults.url = f"s3://{bucket}/run"
    return _moto.faults


@pytest.fixture(params=["mock", "s3"])
def remote(request):
    return request.getfixturevalue(request.param)

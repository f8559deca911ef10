"""A real S3 endpoint on 127.0.0.1, whose connections can be made to drop.

A test module imports both fixtures, `bucket` and `s3_server`, and tells ruff to allow F401 and F811. While it runs,
the environment points every S3 client at it, those in subprocesses too.
"""

import os
import socket
import threading
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import fsspec
import pytest


class S3Server:
    """A WSGI application in front of moto's."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        self.requests = []  # The method and path of each.
        self.dropped = 0
        self._app = create_backend_app("s3")
        self._drops = []

    def drop(self, method, path_part="", times=1):
        """Breaks the next matching connections: a GET halfway through its answer, any other before it takes effect."""
        self._drops += [(method, path_part)] * times

    def heal(self):
        self._drops = []

    def __call__(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append((method, path))
        drop = next((drop for drop in self._drops if drop[0] == method and drop[1] in path), None)
        if drop is None:
            yield from self._app(environ, start_response)
            return
        self._drops.remove(drop)
        self.dropped += 1
        if method == "GET":
            body = b"".join(self._app(environ, start_response))
            yield body[: len(body) // 2]
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError

    def put(self, url, content):
        """Stores an object without a request, which is much quicker for thousands."""
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        name, _, key = url.removeprefix("s3://").partition("/")
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(name, key, content)


@contextmanager
def serving(app):
    """Runs a WSGI application on a free loopback port, and gives its URL."""
    from werkzeug.serving import WSGIRequestHandler, make_server

    class Quiet(WSGIRequestHandler):
        def log(self, *_):
            pass

    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
    thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


@pytest.fixture(scope="module")
def s3_server():
    import s3fs

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        settings = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        server = S3Server()
        with serving(server) as url:
            patch.setenv("AWS_ENDPOINT_URL", url)
            s3fs.S3FileSystem.clear_instance_cache()
            yield server
            s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def no_pauses(monkeypatch):
    """Requests are made again at once. Gives the list of the pauses that were asked for."""
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    return pauses


@pytest.fixture
def bucket(s3_server):
    """The URL of a new, empty bucket."""
    url = f"s3://test-{uuid.uuid4().hex[:12]}"
    fsspec.filesystem("s3").mkdir(url)
    yield url
    s3_server.heal()

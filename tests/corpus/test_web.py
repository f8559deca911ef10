"""Web servers and the Hub, played by servers on 127.0.0.1."""

# ruff: noqa: F811
import hashlib
import io
import json
import random
import time

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfApi, HfFileSystem, hf_hub_url
from support.reading import read
from support.s3 import no_pauses, serving  # noqa: F401
from support.stores import tokenizer_file  # noqa: F401
from werkzeug.wrappers import Request, Response

import tokenmill
from tokenmill import Corpus, Counts, TokenmillError, Tokens
from tokenmill.corpus.corpus import as_corpus, files_of, fingerprint_of, shards_of
from tokenmill.counts.counts import as_sources
from tokenmill.files import remote

pytestmark = pytest.mark.usefixtures("no_pauses")
COMMIT = "c" * 40


class Site:
    """Serves `files` by path. `refusals` are answered first, one for each request."""

    def __init__(self):
        self.files, self.refusals, self.requests, self.sent, self.ranges = {}, [], [], 0, True

    def __call__(self, environ, start_response):
        request = Request(environ)
        self.requests.append(environ["RAW_URI"])
        response = self.refusals.pop(0) if self.refusals else self.answer(request)
        body = b"".join(response(environ, start_response))
        self.sent += len(body)
        return [body]

    def answer(self, request, path=None):
        if (content := self.files.get(path or request.path)) is None:
            return Response(status=404)
        response = Response(content, mimetype="application/octet-stream")
        response.set_etag(hashlib.md5(content).hexdigest())
        return response.make_conditional(request, self.ranges, len(content))


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(site := Site()) as site.url:
        yield site


def test_a_signed_url_is_sent_as_given_and_never_shown(site, capsys):
    site.files["/a b.txt"] = b"one"
    query = "X-Amz-Credential=key%2F2026%2Fs3&X-Amz-Signature=secret%3D"
    url = f"{site.url}/a b.txt?{query}"
    site.refusals = [Response(status=503)] * 4
    assert read(url) == ["one"] and set(site.requests) == {f"/a%20b.txt?{query}"}
    assert fingerprint_of(Corpus(url)) == fingerprint_of(Corpus(url.replace("secret", "renewed"))) is not None
    assert fingerprint_of(Corpus(f"{site.url}/a b.txt?id=1")) != fingerprint_of(Corpus(f"{site.url}/a b.txt?id=2"))
    site.refusals = [Response(status=403)] * 2
    with pytest.raises(TokenmillError, match="403") as caught:
        read(url)
    said = capsys.readouterr().err
    assert "again" in said and "secret" not in f"{said} {caught.value} {caught.value.__cause__} {Corpus(url)!r}"


def test_a_date_identifies_a_file_that_has_no_etag(site):
    def fingerprint(day):
        site.answer = lambda _: Response(b"one", headers={"Last-Modified": f"{day} Jan 2026 00:00:00 GMT"})
        return fingerprint_of(Corpus(f"{site.url}/a.txt"))

    assert None is not fingerprint("Thu, 01") == fingerprint("Thu, 01") != fingerprint("Fri, 02")


def test_retry_after_is_heeded(site, no_pauses):
    site.files["/a.txt"] = b"one"
    listed = as_corpus(f"{site.url}/a.txt")
    site.refusals = [Response(status=429, headers={"Retry-After": "42"}), Response(status=503)]
    assert read(listed) == ["one"] and no_pauses == [42, 1]


def test_a_proxy_is_used(site, monkeypatch):
    site.files["/a.txt"] = b"one"
    with serving(origin := Site()) as url:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", site.url)
        assert read(f"{url}/a.txt") == ["one"]
    assert set(site.requests) == {f"{url}/a.txt"} and not origin.requests


def test_only_silence_times_a_download_out(site):
    system, _ = remote._file_system(site.url)
    timeout = fsspec.asyn.sync(system.loop, system.set_session).timeout
    assert timeout.total is None and timeout.sock_read == remote.SILENT_SECONDS


def test_the_next_request_is_under_way_and_no_byte_is_fetched_twice(site):
    site.files["/a.txt"] = content = random.Random(0).randbytes(2_500_000).hex().encode()
    (shard,) = shards_of(as_corpus(f"{site.url}/a.txt"))
    site.sent, chunks = 0, shard.chunks(40_000)
    size, deadline = next(chunks).parse().documents.size, time.monotonic() + 30
    while site.sent < 2_000_000 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert 2_000_000 < site.sent < len(content)
    assert size + sum(chunk.parse().documents.size for chunk in chunks) == len(content) == site.sent


@pytest.mark.parametrize("name", ["counts.parquet", "counts"])
@pytest.mark.parametrize("ranges", [True, False])
def test_counts_at_a_url_are_never_taken_for_text(site, tmp_path, name, ranges):
    counts = tokenmill.count(["one two two"], like="gpt2", output=tmp_path / "a::b.parquet")
    assert as_sources(tmp_path / "a::b.parquet")["the corpus"].summary == counts.summary
    site.files[f"/{name}"], site.ranges = (tmp_path / "a::b.parquet").read_bytes(), ranges
    listed = as_corpus(f"{site.url}/{name}")
    site.refusals = [Response(status=503)] * 2
    [loaded] = as_sources(listed).values()
    assert isinstance(loaded, Counts) and loaded.summary == counts.summary
    site.refusals = [Response(status=503)] * 99
    with pytest.raises(TokenmillError, match=r"cannot read .*503"):
        as_sources(listed)


def test_counts_among_text_are_refused(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    tokenmill.count(["one"], like="gpt2", output=tmp_path / "b.parquet")
    with pytest.raises(TokenmillError, match=r"b\.parquet holds counts"):
        read(tmp_path / "*")


@pytest.mark.parametrize("ranges", [True, False])
def test_a_store_opens_over_http(site, tmp_path, tokenizer_file, ranges):
    local = tokenmill.tokenize(["one two", "three"], tokenizer_file, tmp_path / "out")
    files = (path for path in tmp_path.glob("out/**/*") if path.is_file())
    site.files, site.ranges = {f"/{path.relative_to(tmp_path).as_posix()}": path.read_bytes() for path in files}, ranges
    tokens = Tokens.open(f"{site.url}/out?sig=secret")
    assert [tokens[at].tolist() for at in (0, 1)] == [local[at].tolist() for at in (0, 1)]
    assert "secret" not in json.dumps(tokens.summary)


class Hub(Site):
    """One dataset, `me/web`. `calls` are the requests to its API, which the real one limits."""

    def answer(self, request):
        _, is_file, name = request.path.partition(f"/datasets/me/web/resolve/{COMMIT}/")
        if is_file:
            return super().answer(request, name)
        if "/tree/" not in request.path:
            return Response(json.dumps({"id": "me/web", "sha": COMMIT}), mimetype="application/json")
        entries = [{"type": "directory", "path": "data", "oid": "0"}] if request.path.endswith(COMMIT) else []
        if not entries or request.args.get("recursive", "").lower() == "true":
            for path, content in self.files.items():
                entries.append({"type": "file", "path": path, "size": len(content), "oid": f"{len(content)}"})
        return Response(json.dumps(entries), mimetype="application/json")

    @property
    def calls(self):
        return [path for path in self.requests if path.startswith("/api/")]


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(hub := Hub()) as url:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"  # Made from the endpoint at import.
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert HfApi().endpoint == HfFileSystem().endpoint == url
        assert hf_hub_url("me/web", "a", repo_type="dataset", endpoint=url).startswith(url)
        yield hub


@pytest.mark.parametrize("location", ["me/web/data", "me/web", "me/web/data/*.txt", "me/web@v1/data"])
def test_the_hub_is_listed_once_at_one_commit(hub, location, no_pauses):
    hub.files = {f"data/{number:02}.txt": b"text %d" % number for number in range(30)}
    listed = as_corpus(f"hf://datasets/{location}")
    assert files_of(listed)[0].path == f"hf://datasets/{location.partition('/data')[0]}/data/00.txt"
    assert len(hub.calls) <= 6
    hub.requests, hub.refusals = [], [Response(status=429, headers={"RateLimit": '"resolvers";r=0;t=55'})]
    assert read(listed) == [f"text {number}" for number in range(30)]
    assert (hub.calls, len(hub.requests), no_pauses) == ([], 31, [55])


def test_a_parquet_file_on_the_hub_is_downloaded_once(hub):
    texts = [random.Random(number).randbytes(50_000).hex() for number in range(120)]
    pq.write_table(pa.table({"text": texts}), sink := io.BytesIO(), row_group_size=10, compression="none")
    hub.files = {"data/a.parquet": sink.getvalue()}
    assert read("hf://datasets/me/web/data/a.parquet", 1 << 20) == texts
    assert hub.sent < 1.06 * len(sink.getvalue())

# ruff: noqa: F811
import gzip
import io
import json
import socket
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.reading import read
from support.s3 import bucket, no_pauses, s3_server, serving  # noqa: F401
from support.text import messy_documents
from werkzeug.wrappers import Request, Response

from tokenmill import TokenmillError
from tokenmill.corpus.corpus import as_corpus, fingerprint_of, parts_of, shards_of

DOCUMENTS = messy_documents(7, 300)
LINES = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()


pytestmark = pytest.mark.usefixtures("no_pauses")


def parquet_bytes():
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": DOCUMENTS}), sink, row_group_size=60)
    return sink.getvalue()


def test_formats_and_ranges_in_a_bucket(s3_server, bucket, capsys):
    files = {"a.jsonl": LINES, "b/c.jsonl.gz": gzip.compress(LINES), "d.parquet": parquet_bytes()}
    for name, content in {**files, ".hidden/e.jsonl": LINES, "_SUCCESS": b""}.items():
        s3_server.put(f"{bucket}/data/{name}", content)
    assert len(shards_of(as_corpus(f"{bucket}/data/a.jsonl"), 8000)) > 2
    assert read(f"{bucket}/data", shard_bytes=8000) == DOCUMENTS * 3
    assert "left out _SUCCESS" in capsys.readouterr().err
    assert read(f"{bucket}/data/**/*.gz") == DOCUMENTS


def test_listing_of_over_a_thousand_objects(s3_server, bucket):
    urls = [f"{bucket}/many/{number:04}.txt" for number in range(1050)]
    for number, url in enumerate(urls):
        s3_server.put(url, b"document %d" % number)
    assert [name for name, _ in parts_of(as_corpus(f"{bucket}/many/"))] == [url[-8:] for url in urls]
    assert read(f"{bucket}/many/10*") == [f"document {number}" for number in range(1000, 1050)]


def test_dropped_connections_are_retried(s3_server, bucket, monkeypatch, capsys):
    monkeypatch.setattr(type(fsspec.filesystem("s3")), "retries", 1)  # Leaves the retrying to tokenmill.
    s3_server.put(f"{bucket}/a.jsonl", LINES)
    before = s3_server.dropped
    s3_server.drop("GET", "a.jsonl", times=2)
    assert read(f"{bucket}/a.jsonl") == DOCUMENTS
    assert s3_server.dropped == before + 2
    assert "again" in capsys.readouterr().err
    s3_server.drop("GET", "a.jsonl", times=100)
    with pytest.raises(TokenmillError, match=r"cannot read s3://.*a\.jsonl: .*network"):
        read(f"{bucket}/a.jsonl")


def test_missing_changed_and_bad_objects(s3_server, bucket):
    url = f"{bucket}/a.jsonl"
    with pytest.raises(TokenmillError, match="does not exist"):
        as_corpus(url)
    s3_server.put(url, LINES)
    listed = as_corpus(url)
    assert fingerprint_of(listed) == fingerprint_of(as_corpus(url)) is not None
    s3_server.put(url, LINES[:-3] + b"  \n")
    assert fingerprint_of(listed) != fingerprint_of(as_corpus(url))
    with pytest.raises(TokenmillError, match="changed after the job began"):
        read(listed, shard_bytes=20_000)
    with pytest.raises(TokenmillError, match=r"a\.jsonl, line 300: the JSON is cut off"):
        read(url, shard_bytes=20_000)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_web_servers_that_fail_now_and_then(name, ranges):
    content, requests = LINES if name == "a.jsonl" else parquet_bytes(), []

    def app(environ, start_response):
        request = Request(environ)
        requests.append(request.method)
        response = Response(content, 503 if len(requests) <= 2 else 200 if request.path == f"/{name}" else 404)
        if response.status_code == 200:
            response.make_conditional(request, ranges, len(content))
        body = b"".join(response(environ, start_response))
        if request.method == "GET" and requests.count("GET") == 3:
            yield body[: len(body) // 2]
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        else:
            yield body

    with serving(app) as url:
        assert read(f"{url}/{name}?signature=secret", shard_bytes=20_000) == DOCUMENTS
        assert requests.count("GET") > 3
        with pytest.raises(TokenmillError, match="does not exist") as caught:
            as_corpus(f"{url}/other.jsonl?signature=secret")
    assert "secret" not in str(caught.value)


def test_chained_urls(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("inner/a.jsonl", LINES)
        archive.writestr("inner/b.txt", "last")
    with pytest.raises(TokenmillError, match=r"shards: 'zip://inner/\*\.jsonl::"):
        read(f"zip://inner::{tmp_path}/a.zip")
    assert read(f"zip://inner/*::{tmp_path}/a.zip") == [*DOCUMENTS, "last"]
    assert read(f"zip://**/*.txt::{tmp_path}/a.zip") == ["last"]


def test_unknown_protocol():
    with pytest.raises(TokenmillError, match=r"nosuch://a.*not known"):
        as_corpus("nosuch://a")

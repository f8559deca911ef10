"""On a Dask cluster, and to object storage."""

# ruff: noqa: F811
import gzip
import json
import pickle

import fsspec
import pytest
from support.cluster_work import DeadlyShard
from support.command import write_jsonl
from support.interrupted import SMALL, tokenize
from support.s3 import bucket, no_pauses, s3_server, serving  # noqa: F401
from support.s3_cluster import cluster  # noqa: F401
from support.stores import expected_ids, files_in, sample_documents, tokenizer_file  # noqa: F401

from tokenmill import Corpus, TokenmillError, Tokens
from tokenmill.corpus.corpus import shards_of
from tokenmill.corpus.sources import FileShard
from tokenmill.dataset.tokens import reader_of
from tokenmill.files import folders
from tokenmill.store.copy import copy_documents
from tokenmill.store.sources import Sources

DOCUMENTS = sample_documents(150)


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS)


@pytest.fixture
def local(corpus, tokenizer_file, tmp_path):
    tokenize(corpus, tokenizer_file, tmp_path / "local")
    return files_in(tmp_path / "local")


def without_paths(files):
    """Only a local store records the way from itself to a local corpus."""
    return {name: content for name, content in files.items() if not name.startswith(("inputs-", "manifest"))}


def downloaded(url, folder):
    system = fsspec.filesystem("s3")
    system.invalidate_cache()
    system.get(url, str(folder), recursive=True)
    return files_in(folder)


def test_workers_write_the_same_bytes(cluster, corpus, tokenizer_file, tmp_path, local, monkeypatch):
    monkeypatch.setattr(FileShard, "chunks", None)  # The driver reads no text.
    tokenize(corpus, tokenizer_file, tmp_path / "out", cluster=cluster.scheduler.address)
    assert files_in(tmp_path / "out") == local


def test_workers_keep_columns_in_a_bucket(cluster, tokenizer_file, tmp_path, s3_server, bucket):
    rows = [{"text": text, "id": at + 0.5 if at == 149 else at} for at, text in enumerate(DOCUMENTS)]
    s3_server.put(corpus := f"{bucket}/rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
    for out, where in ((tmp_path / "local", None), (f"{bucket}/out", cluster)):
        tokens = tokenize(corpus, tokenizer_file, out, cluster=where, keep=["id"], where="id % 3 != 0")
    assert downloaded(out, tmp_path / "copy") == files_in(tmp_path / "local")
    assert [tokens.origin(at) for at in (0, -1)] == [
        {"file": corpus, "row": at, "id": rows[at]["id"]} for at in (1, 149)
    ]
    copy = copy_documents(reader_of(tokens), f"{bucket}/copy")
    assert Tokens.open(str(copy.folder)).origin(-1) == tokens.origin(-1)


def test_a_bad_row_is_located_and_a_local_run_resumes(cluster, corpus, tokenizer_file, tmp_path):
    with corpus.open("a") as file:
        file.write('{"text": 1}\n')
    errors = []
    for where in (cluster, None):
        with pytest.raises(TokenmillError, match=r"corpus.jsonl.*151") as caught:
            tokenize(corpus, tokenizer_file, tmp_path / "out", cluster=where)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
    skipping = tokenize(corpus, tokenizer_file, tmp_path / "out", cluster=cluster, on_error="skip", overwrite=True)
    assert (len(skipping), skipping.summary["skipped"]) == (151, 1)


def test_what_workers_cannot_see_fails_at_once(cluster, corpus, tokenizer_file, tmp_path, monkeypatch):
    with pytest.raises(TokenmillError, match=r"worker tcp://.* cannot write to memory://"):
        tokenize(corpus, tokenizer_file, f"memory://{tmp_path.name}", cluster=cluster)
    list_shards = Sources.shards
    monkeypatch.setattr(Sources, "shards", lambda *given, **more: (list_shards(*given, **more), corpus.unlink())[0])
    with pytest.raises(TokenmillError, match=r"worker tcp://.* cannot read the corpus .*corpus.jsonl"):
        tokenize(corpus, tokenizer_file, tmp_path / "out", cluster=cluster)
    assert not (tmp_path / "out").exists()


def test_from_a_bucket_to_a_bucket_on_workers(cluster, corpus, tokenizer_file, tmp_path, s3_server, bucket):
    s3_server.put(f"{bucket}/corpus.jsonl", corpus.read_bytes())
    tokenize(f"{bucket}/corpus.jsonl", tokenizer_file, f"{bucket}/out", cluster=cluster)
    tokenize(f"{bucket}/corpus.jsonl", tokenizer_file, tmp_path / "local")
    assert downloaded(f"{bucket}/out", tmp_path / "copy") == files_in(tmp_path / "local")


def test_a_worker_killed_inside_a_shard(cluster, corpus, tokenizer_file, tmp_path, local, monkeypatch):
    shards = shards_of(Corpus(corpus), SMALL.shard_bytes)
    shards[1] = DeadlyShard(shards[1], tmp_path / "died", at=4)
    monkeypatch.setattr(Sources, "shards", lambda *_, **__: [shards])
    tokenize(corpus, tokenizer_file, tmp_path / "out", cluster=cluster)
    assert (tmp_path / "died").exists()
    assert files_in(tmp_path / "out") == local


def test_a_store_in_a_bucket(corpus, tokenizer_file, tmp_path, local, s3_server, bucket, no_pauses):
    out = f"{bucket}/deep/out"
    s3_server.drop("PUT", "000001-0000.bin")
    tokens = tokenize(corpus, tokenizer_file, out)
    assert s3_server.dropped
    assert [path for method, path in s3_server.requests if method == "PUT"][-1].endswith("/manifest.json")
    assert without_paths(downloaded(out, tmp_path / "copy")) == without_paths(local)
    assert tokens[-1].tolist() == expected_ids(DOCUMENTS)[-1]
    block = pickle.loads(pickle.dumps(Tokens.open(out).blocks(500, packing="best-fit")))[-1]
    expected = Tokens.open(tmp_path / "local").blocks(500, packing="best-fit")[-1]
    assert block["input_ids"].tolist() == expected["input_ids"].tolist()
    assert len(tokenize(["other"], tokenizer_file, out, overwrite=True)) == 1
    assert len(downloaded(out, tmp_path / "second")) == 8


def test_workers_append_in_a_bucket(cluster, corpus, tokenizer_file, tmp_path, bucket):
    files = [write_jsonl(tmp_path / "old.jsonl", DOCUMENTS[:5]), corpus]
    for out, where in ((tmp_path / "local", None), (f"{bucket}/out", cluster)):
        tokenize(files[:1], tokenizer_file, out)
        tokens = tokenize(files, tokenizer_file, out, append=True, cluster=where)
    assert without_paths(downloaded(out, tmp_path / "copy")) == without_paths(files_in(tmp_path / "local"))
    assert tokens.origin(-1) == {"file": str(corpus), "row": len(DOCUMENTS) - 1}


def test_a_store_never_holds_a_urls_query(tokenizer_file, tmp_path):
    from werkzeug.wrappers import Response

    def app(environ, start_response):
        text = b"other" if "page=2" in environ["QUERY_STRING"] else b"first"
        return Response(text, headers={"ETag": '"1"'})(environ, start_response)

    with serving(app) as url:
        tokens = tokenize(f"{url}/a.txt?signature=SECRET", tokenizer_file, tmp_path)
        assert tokens.origin(0) == {"file": f"{url}/a.txt", "row": 0}
        assert len(tokenize(f"{url}/a.txt?signature=RENEWED", tokenizer_file, tmp_path)) == 1
        with pytest.raises(TokenmillError, match=r"a.txt has changed"):
            tokenize(f"{url}/a.txt?page=2", tokenizer_file, tmp_path)
    (inputs,) = tmp_path.glob("inputs-*")
    held = gzip.decompress(inputs.read_bytes()) + (tmp_path / "manifest.json").read_bytes()
    assert b"a.txt" in held and b"signature" not in held


def test_a_listing_of_over_a_thousand_objects(s3_server, bucket):
    for number in range(1100):
        s3_server.put(f"{bucket}/out/{number}", b"x")
    assert folders.folder_at(f"{bucket}/out").sizes() == {str(number): 1 for number in range(1100)}

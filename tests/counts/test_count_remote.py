"""Counting and training on a Dask cluster, and with object storage."""

# ruff: noqa: F811
from dataclasses import replace
from functools import partial

import fsspec
import pytest
from support import counting as support
from support.cluster_work import DeadlyShard
from support.command import run, write_jsonl
from support.s3 import bucket, no_pauses, s3_server  # noqa: F401
from support.s3_cluster import cluster  # noqa: F401
from support.stores import files_in
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill import TokenmillError
from tokenmill.corpus.sources import FileShard
from tokenmill.counts import job as counting

SIZES = replace(support.EAGER, shard_bytes=6000, checkpoint_seconds=60)  # Two rounds on two workers.
count, train, extend = (partial(job, memory=SIZES) for job in (tokenmill.count, tokenmill.train, tokenmill.extend))
DOCUMENTS = [*messy_documents(3, 200), *"".join(stdlib_documents(250_000)).split("\n\n\n")]


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS)


@pytest.mark.parametrize("like", ["mistral", "unigram", "bert"])
def test_workers_give_the_same_tokenizer(cluster, corpus, tmp_path, monkeypatch, like):
    for name, where in {"local": None, "remote": cluster}.items():
        made = train(corpus, like=like, vocab_size=1200, cluster=where, output=tmp_path / name / "new")
        extend(corpus, made, add=50, cluster=where, output=tmp_path / name / "more")
        monkeypatch.setattr(FileShard, "chunks", None)  # The driver reads no text.
    assert files_in(tmp_path / "remote") == files_in(tmp_path / "local")


def test_the_command_takes_an_address(cluster, corpus, tmp_path):
    run("count", corpus, "--cluster", cluster.scheduler.address, "-o", tmp_path / "remote.parquet")
    count(corpus, output=tmp_path / "local.parquet")
    assert (tmp_path / "remote.parquet").read_bytes() == (tmp_path / "local.parquet").read_bytes()


def test_a_bad_row_is_located_and_the_finished_rounds_are_kept(cluster, corpus, tmp_path, capsys):
    with corpus.open("a") as file:
        file.write('{"text": 1}\n')
    errors = []
    for where in (cluster, None, cluster):
        with pytest.raises(TokenmillError, match=f"corpus.jsonl, line {len(DOCUMENTS) + 1}") as caught:
            count(corpus, cluster=where, work_dir=tmp_path / "work")
        errors.append(str(caught.value))
    assert len(set(errors)) == 1
    assert capsys.readouterr().err.count("going on from an earlier run") == 2
    summaries = [count(corpus, cluster=where, on_error="skip").summary for where in (cluster, None)]
    assert summaries[0] == summaries[1] and summaries[0]["skipped"] == 1


def test_from_a_bucket_to_a_bucket(cluster, corpus, tmp_path, s3_server, bucket, no_pauses):
    s3_server.put(f"{bucket}/corpus.jsonl", corpus.read_bytes())
    s3_server.drop("PUT", "counts.parquet")
    dropped = s3_server.dropped
    count(f"{bucket}/corpus.jsonl", like="gpt2", cluster=cluster, output=f"{bucket}/counts.parquet")
    local = count(corpus, like="gpt2", output=tmp_path / "local.parquet")
    assert s3_server.dropped == dropped + 1
    assert fsspec.filesystem("s3").cat_file(f"{bucket}/counts.parquet") == (tmp_path / "local.parquet").read_bytes()
    assert train(f"{bucket}/counts.parquet", vocab_size=500).summary["words"] == local.summary["words"]


def test_a_generator_cannot_go_to_a_cluster(cluster):
    with pytest.raises(TokenmillError, match="only this process has"):
        count(iter(DOCUMENTS), cluster=cluster)


def test_a_worker_killed_inside_a_shard(cluster, corpus, tmp_path, monkeypatch):
    train(corpus, output=tmp_path / "local", **support.TRAINING)
    shards = counting.shards_of(tokenmill.Corpus(corpus), SIZES.shard_bytes)
    shards[3] = DeadlyShard(shards[3], tmp_path / "died", at=1)
    monkeypatch.setattr(counting, "shards_of", lambda *_, **__: shards)
    train(corpus, output=tmp_path / "remote", cluster=cluster, **support.TRAINING)
    assert (tmp_path / "died").exists()
    assert files_in(tmp_path / "remote") == files_in(tmp_path / "local")

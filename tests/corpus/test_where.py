# ruff: noqa: F811
"""Every job gives with `where` what it gives on the rows that pass."""

import json

import pytest
from support.chat import exchange, turns
from support.cluster import cluster  # noqa: F401
from support.command import run, summary_of
from support.stores import sample_documents, tokenizer_file  # noqa: F401

import tokenmill
from tokenmill import TokenmillError, Tokens
from tokenmill.corpus import checking
from tokenmill.execution.resources import Resources

SMALL = Resources(2, 1 << 30, batch_bytes=2000, shard_bytes=9000, part_documents=7)
ROWS = [{"text": text, "id": at, "meta": {"score": [0, 3, 4.5][at % 3]}} for at, text in enumerate(sample_documents())]
WHERE, PASSED = "meta.score >= 3", [row for row in ROWS if row["id"] % 3]
TEXTS = [row["text"] for row in PASSED]


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus").mkdir()
    write(tmp_path / "corpus" / "a.jsonl", ROWS[:40])
    write(tmp_path / "corpus" / "b.jsonl", ROWS[40:])
    return tmp_path / "corpus"


def contents(tokens):
    origins = map(tokens.origin, range(len(tokens)))
    return [(ids.tolist(), at["row"], at["id"], at["meta.score"]) for ids, at in zip(tokens, origins, strict=True)]


def test_tokenize(corpus, tokenizer_file, tmp_path, cluster):
    plain = tokenmill.tokenize(TEXTS, tokenizer_file, tmp_path / "plain")
    wanted = [
        (ids.tolist(), at["id"] % 40, at["id"], at["meta"]["score"]) for ids, at in zip(plain, PASSED, strict=True)
    ]
    flags = "--keep", "id", "--keep", "meta.score", "--where", WHERE
    summary = summary_of(
        "tokenize", *sorted(corpus.iterdir()), "--tokenizer", tokenizer_file, "-o", tmp_path / "0", *flags
    )
    assert (summary["documents"], summary["filtered"]) == (len(PASSED), len(ROWS) - len(PASSED))
    assert contents(Tokens.open(tmp_path / "0")) == wanted
    for name, running in {"1": {"memory": SMALL}, "2": {"memory": SMALL, "cluster": cluster}}.items():
        tokens = tokenmill.tokenize(
            corpus, tokenizer_file, tmp_path / name, keep="id,meta.score", where=WHERE, **running
        )
        assert contents(tokens) == wanted
    with pytest.raises(TokenmillError, match="where"):
        tokenmill.tokenize(corpus, tokenizer_file, tmp_path / "0", keep="id,meta.score", where="id > 3")


def test_an_appended_file_may_lack_a_column_and_have_no_row_that_passes(corpus, tokenizer_file, tmp_path):
    reading = {"keep": ["id", "meta.score"], "where": WHERE}
    before = contents(tokenmill.tokenize(corpus, tokenizer_file, tmp_path / "out", **reading))
    write(corpus / "c.jsonl", [{"text": "no score"}])
    assert contents(tokenmill.tokenize(corpus, tokenizer_file, tmp_path / "out", append=True, **reading)) == before


def test_conversations(tokenizer_file, tmp_path):
    rows = [exchange("Hi", f"Answer {at}") | {"label": at != 1, "id": at} for at in range(3)]
    (template := tmp_path / "template.jinja").write_text(turns())
    options = {"chat": True, "chat_template": template}
    good = tokenmill.tokenize([rows[0], rows[2]], tokenizer_file, tmp_path / "good", **options)
    source = write(tmp_path / "kto.jsonl", rows)
    tokens = tokenmill.tokenize(source, tokenizer_file, tmp_path / "out", keep="id", where="label", **options)
    assert [ids.tolist() for ids in tokens] == [ids.tolist() for ids in good]
    assert tokens.origin(1) == {"file": str(source), "row": 2, "id": 2}


def test_the_other_jobs(corpus, tmp_path):
    def saved(tokenizer):
        tokenizer.save(tmp_path / "saved", overwrite=True)
        return (tmp_path / "saved" / "tokenizer.json").read_text()

    base = tokenmill.train(TEXTS, vocab_size=500)
    assert saved(tokenmill.train(corpus, vocab_size=500, where=WHERE)) == saved(base)
    counts = tokenmill.count(corpus, where=WHERE)
    assert saved(tokenmill.train(counts, vocab_size=500)) == saved(base)
    assert saved(tokenmill.extend(corpus, base, add=20, where=WHERE)) == saved(tokenmill.extend(TEXTS, base, add=20))
    pruned = tokenmill.prune(TEXTS, base, vocab_size=400)
    assert saved(tokenmill.prune(corpus, base, vocab_size=400, where=WHERE)) == saved(pruned)
    total = tokenmill.compare(base, on=TEXTS)["total"] | {"filtered": len(ROWS) - len(PASSED)}
    assert tokenmill.compare(base, on=corpus, where=WHERE)["total"] == total
    sources = tokenmill.compare(base, on=corpus, where="id < 5")["sources"]
    assert [(source["documents"], source["filtered"]) for source in sources] == [(5, 35), (0, len(ROWS) - 40)]
    sources = tokenmill.compare(base, on=corpus, where=WHERE, by="meta.score", memory=SMALL)["sources"]
    assert [source["name"] for source in sources] == ["3", "4.5"]
    with pytest.raises(TokenmillError, match="counts have no rows"):
        tokenmill.train(counts, vocab_size=500, where=WHERE)
    with pytest.raises(TokenmillError, match="--keep does not apply"):
        tokenmill.count(corpus, keep="id")


def test_a_large_corpus_of_which_nothing_passes(corpus, tokenizer_file, tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "SEARCHED_BYTES", 0)
    for job in (
        lambda **reading: tokenmill.tokenize(corpus, tokenizer_file, tmp_path / "out", **reading),
        lambda **reading: tokenmill.train(corpus, vocab_size=300, **reading),
        lambda **reading: tokenmill.compare(tokenizer_file, on=corpus, **reading),
    ):
        with pytest.raises(TokenmillError, match=r"no row meets --where 'id < 0'; the columns are 'text', 'id'"):
            job(where="id < 0")
    assert len(tokenmill.tokenize(corpus, tokenizer_file, tmp_path / "out", where="id < 2")) == 2


def test_a_pipe_that_lacks_a_column(corpus):
    stderr = run(
        "count", "-", "-o", corpus / "c.parquet", "--where", "score > 1", input=json.dumps(ROWS[1]), status=1
    ).stderr
    assert stderr.splitlines()[-1].endswith(
        "no row has the column 'score'; the columns are 'text', 'id', 'meta', 'meta.score'"
    )

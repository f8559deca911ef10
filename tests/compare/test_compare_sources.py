"""What `compare` takes as a source, and what it says of each vocabulary."""

import json

import pytest
from support.command import run, write_jsonl
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill import Corpus, TokenmillError
from tokenmill.comparison.table import render_table
from tokenmill.execution.resources import Resources

pytestmark = pytest.mark.kernels

SMALL = Resources(2, 1 << 30, batch_bytes=2000)
DOCUMENTS = [*messy_documents(1, 60), "".join(stdlib_documents(20_000)), "", "end"]


@pytest.fixture(scope="module")
def pair():
    return {like: tokenmill.train(DOCUMENTS, like=like, vocab_size=700) for like in ("gpt2", "mistral")}


def test_files_that_share_batches_get_the_figures_that_they_get_alone(tmp_path, pair):
    for number in range(0, len(DOCUMENTS), 2):
        write_jsonl(tmp_path / f"{number:02}.jsonl", DOCUMENTS[number : number + 2] * (number != 10))
    alone = tokenmill.compare(pair, on={path.name: path for path in sorted(tmp_path.iterdir())})
    assert tokenmill.compare(pair, on=tmp_path) == alone
    assert tokenmill.compare(pair, on=tmp_path, memory=SMALL) == alone


def test_a_skipped_row_is_laid_to_its_own_file(tmp_path, pair):
    write_jsonl(tmp_path / "a.jsonl", ["one"])
    (tmp_path / "b.jsonl").write_text('{"text": "two"}\n{"text": 3}\n')
    assert [source["skipped"] for source in tokenmill.compare(pair, on=tmp_path, on_error="skip")["sources"]] == [0, 1]


def test_by_a_column(tmp_path, pair):
    rows = [{"text": text, "meta": {"lang": ["en", "ru", None][at % 3]}} for at, text in enumerate(DOCUMENTS)]
    (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    apart = tokenmill.compare(pair, on={name: DOCUMENTS[at::3] for at, name in enumerate(["en", "ru", "(none)"])})
    assert tokenmill.compare(pair, on=tmp_path, by="meta.lang", memory=SMALL) == apart
    assert tokenmill.compare(pair, on=rows, by="Meta.Lang") == apart
    assert tokenmill.compare(pair, on=iter(rows), by="meta.lang", memory=SMALL) == apart
    for on, by, message in (
        (tmp_path, "text", "over 200 bytes"),
        (tmp_path, "language", "no row has the column 'language'"),
        ([{"text": "a", "id": str(number)} for number in range(1001)], "id", "over 1,000 different"),
        ([{"text": "a", "tags": ["x", "y"]}], "tags[]", "lists or objects"),
        (["plain", "strings"], "lang", "column"),
    ):
        with pytest.raises(TokenmillError, match=message):
            tokenmill.compare(pair, on=on, by=by)


def test_by_source_with_the_gini_coefficient_and_short_names(tmp_path, pair):
    for name, text in {"code/a": "def f(x): return x", "code/b": "import os", "ru/a": "привет", "zh/a": "中文"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.txt").write_text(text)
    pair["gpt2"].save(folder := tmp_path / ("long" * 12) / "models" / "mine")
    corpora = [tmp_path / name for name in ("code", "ru", "zh")]
    summary = json.loads(run("compare", folder, "--on", *corpora, "--by", "source", "--json").stdout)
    assert summary == tokenmill.compare(folder, on=Corpus(*corpora), by="source", html=tmp_path / "page.html")
    costs = {at["name"]: at["tokenizers"][0]["tokens"] / at["bytes"] for at in summary["sources"]}
    assert list(costs) == ["code", "ru", "zh"]
    [vocabulary] = summary["tokenizers"]
    differences = sum(abs(one - other) for one in costs.values() for other in costs.values())
    assert vocabulary["gini"] == pytest.approx(differences / (2 * 3 * sum(costs.values()))) and vocabulary["gini"] > 0
    assert vocabulary["worst_source"]["name"] == max(costs, key=costs.get)
    for shown in (render_table(summary), (tmp_path / "page.html").read_text()):
        assert "…/models/mine" in shown and "longlong" not in shown and f"{vocabulary['gini']:.3f}" in shown


def test_more_sources_than_passages_share_them_out(tmp_path, pair):
    for number in range(1500):
        (tmp_path / f"{number:04}.txt").write_text(f"file {number}")
    sampled = [source["sampled_passages"] for source in tokenmill.compare(pair, on=tmp_path)["sources"]]
    assert (sum(sampled[:750]), sum(sampled[750:])) == (500, 500)


def test_the_health_of_a_vocabulary(tmp_path):
    """`b c` outranks `a b`, so `abc` is never made. `ä¸` is two of the three bytes of `中`."""
    merges = [["b", "c"], ["a", "b"], ["ab", "c"], ["ä", "¸"], ["bc", "bc"]]
    vocab = {token: index for index, token in enumerate([*"abcä¸", *map("".join, merges)])}
    steps = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec = {"model": {"type": "BPE", "vocab": vocab, "merges": merges}, "pre_tokenizer": steps, "decoder": steps}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    [health] = tokenmill.compare(tmp_path, on=["abc", "ab", "b", "c"])["tokenizers"]
    assert health["unreachable"] == {"count": 1, "examples": [{"id": 7, "text": "abc"}]}
    assert [token["id"] for token in health["unused"]["examples"]] == [3, 4, 7, 8, 9]
    assert health["broken_utf8"] == {"count": 1, "examples": [{"id": 8, "text": r"\xe4\xb8"}]}
    assert health["longest"][0] == {"id": 9, "text": "bcbc", "bytes": 4}
    assert health["gini"] is None

import os
import random
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import tokenizers
from support.command import write_jsonl
from support.real import BERT_UNCASED, GPT2, T5, hub_file, mistral_folder
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill.comparison.counting import count_ids, count_words
from tokenmill.comparison.page import Cutter
from tokenmill.comparison.table import SHOWN_SOURCES, render_table
from tokenmill.execution.resources import Resources
from tokenmill.text.strings import Strings
from tokenmill.tokenizer.tokenizer import get_spec

pytestmark = pytest.mark.kernels

MARKUP = '</div><script>document.title = "ran"</script><img src=x> &amp; [bold]\x1b[2J\u202e "quoted"'


@pytest.fixture(scope="module")
def files():
    mistral = mistral_folder() / "tokenizer.json"
    return {"gpt2": hub_file(GPT2), "mistral": mistral, "t5": hub_file(T5), "bert": hub_file(BERT_UNCASED)}


@pytest.fixture(scope="module")
def loaded(files):
    return {name: tokenmill.Tokenizer.load(path) for name, path in files.items()}


def in_batches_of(size):
    return Resources(2, 1 << 30, batch_bytes=size)


def naive_figures(path, documents):
    judge = tokenizers.Tokenizer.from_file(str(path))
    ids = [judge.encode(text, add_special_tokens=False).ids for text in documents]
    pieces = [judge.id_to_token(token) for each in ids for token in each]
    decoded = [judge.decode(each, skip_special_tokens=False) for each in ids]
    return {
        "vocab_size": judge.get_vocab_size(),
        "tokens": len(pieces),
        "bytes_per_token": len("".join(documents).encode()) / len(pieces),
        "tokens_per_word": len(pieces) / sum(len(text.encode().split()) for text in documents),
        "unknown_rate": sum(piece in ("<unk>", "[UNK]") for piece in pieces) / len(pieces),
        "dropped_characters": 0,
        "byte_fallback_rate": sum(piece.startswith("<0x") for piece in pieces) / len(pieces),
        "vocabulary_used": len(set(pieces)) / judge.get_vocab_size(),
        "round_trip_failures": sum(map(str.__ne__, decoded, documents)),
    }


def test_figures_are_those_of_the_library_for_each_source_and_in_all(tmp_path, files, loaded):
    sources = {"a.jsonl": [text[:400] for text in messy_documents(1, 200)], "b.jsonl": ["plain words here", "", "more"]}
    for name, documents in sources.items():
        write_jsonl(tmp_path / name, documents)
    summary = tokenmill.compare(loaded, on=tmp_path)
    assert [os.path.basename(source["name"]) for source in summary["sources"]] == list(sources)
    everything = sources["a.jsonl"] + sources["b.jsonl"]
    for source, documents in zip([*summary["sources"], summary["total"]], [*sources.values(), everything], strict=True):
        assert (source["documents"], source["empty"]) == (len(documents), documents.count(""))
        assert source["sampled_passages"] == len(documents) - documents.count("")
        expected = {name: naive_figures(path, documents) for name, path in files.items()}
        for row, (name, figures) in zip(source["tokenizers"], expected.items(), strict=True):
            saved = 1 - figures["tokens"] / expected["gpt2"]["tokens"]
            assert row == pytest.approx({"name": name, "tokens_saved": saved, **figures})
    rows = summary["total"]["tokenizers"]
    assert rows[1]["byte_fallback_rate"] > 0 and rows[2]["unknown_rate"] > 0 and rows[3]["round_trip_failures"] > 0


@pytest.mark.parametrize("threads", [1, 2])
def test_long_documents_from_a_generator_count_as_if_whole(files, loaded, threads):
    documents = ["short", "".join(stdlib_documents(60_000)), "x" * 9000 + " 中文" * 3000, "end"]
    total = tokenmill.compare(loaded, on=iter(documents), threads=threads, memory=in_batches_of(1000))["total"]
    assert (total["documents"], total["words"]) == (4, len(" ".join(documents).encode().split()))
    for row, path in zip(total["tokenizers"], files.values(), strict=True):
        expected = naive_figures(path, documents)
        assert (row["tokens"], row["vocabulary_used"]) == (expected["tokens"], expected["vocabulary_used"])


def test_the_sample_is_bounded_spread_and_independent_of_batches(loaded):
    documents = ["lower case"] * 5000 + ["Upper Case"] * 5000  # An uncased tokenizer fails on the second half.
    first = tokenmill.compare(loaded["bert"], on=documents, threads=1)
    assert tokenmill.compare([loaded["bert"]], on=documents, threads=2, memory=in_batches_of(3000)) == first
    assert first["total"]["sampled_passages"] == 1000
    assert first["total"]["tokenizers"][0]["round_trip_failures"] == pytest.approx(500, abs=10)
    assert "sample" in render_table(first)


def test_one_long_document_is_sampled_all_through_whatever_the_batches(loaded):
    documents = ["short", "lower cases ß " * 10_000 + "Upper Cases e " * 10_000, "end"]
    pair = loaded["bert"], loaded["mistral"]
    first = tokenmill.compare(pair, on=documents)
    assert first["total"]["sampled_passages"] == 1 + 290_000 // 2000 + 1
    assert [row["round_trip_failures"] for row in first["total"]["tokenizers"]] == [140_000 // 2000, 0]
    for size in (700, 4500):
        assert tokenmill.compare(pair, on=documents, memory=in_batches_of(size)) == first


def test_the_page_shows_typical_passages(tmp_path, loaded):
    documents = ["an ordinary line"] * 9 + ["中文的一个很长而且非常不寻常的句子在这里"]
    tokenmill.compare(loaded["gpt2"], on=documents, html=tmp_path / "page.html")
    assert Dom((tmp_path / "page.html").read_text()).text.count("an ordinary line") == 6


def test_the_counting_kernels():
    documents = messy_documents(2, 500)
    assert count_words(Strings.of(documents)).tolist() == [len(text.encode().split()) for text in documents]
    ids = np.array(random.Random(0).choices(range(50), k=1000), np.uint32)
    usage = count_ids(ids, np.array([0, 30, 30, 1000]), (np.arange(60) % 3).astype(np.uint8))
    segments = np.split(ids, [30, 30])
    assert [sorted(part) for part in np.split(usage.distinct, usage.ends[:-1])] == [sorted(set(at)) for at in segments]
    assert usage.unknown.tolist() == [(segment % 3 == 1).sum() for segment in segments]
    assert usage.fallbacks.tolist() == [(segment % 3 == 2).sum() for segment in segments]


def test_spans_spell_the_passage_and_hold_every_token(loaded):
    for tokenizer in loaded.values():
        cutter = Cutter(get_spec(tokenizer))
        for passage in messy_documents(3, 100):
            spans = cutter.cut(passage)
            assert "".join(span.text for span in spans) == passage
            assert [token for span in spans for token, _ in span.tokens] == tokenizer.encode(passage).tolist()


def test_the_table_shows_the_largest_sources_and_no_control_characters(tmp_path, loaded):
    for number in range(SHOWN_SOURCES + 3):
        (tmp_path / f"{number:02}.txt").write_text("word " * number)
    summary = tokenmill.compare({MARKUP: loaded["gpt2"]}, on=tmp_path)
    assert len(summary["sources"]) == SHOWN_SOURCES + 3
    assert summary["sources"][0]["tokenizers"][0]["bytes_per_token"] is None
    table = render_table(summary)
    assert "03.txt" in table and "02.txt" not in table and f"{SHOWN_SOURCES} largest of 15" in table
    assert r"[bold]\x1b[2J\u202e" in table and table.replace("\n", "").isprintable()


def test_mistakes_are_refused_and_a_foreign_file_is_kept(tmp_path, loaded):
    gpt2, page = loaded["gpt2"], tmp_path / "page.html"
    with pytest.raises(tokenmill.TokenmillError, match="at least one tokenizer"):
        tokenmill.compare(on=["text"])
    with pytest.raises(tokenmill.TokenmillError, match="no text"):
        tokenmill.compare(gpt2, on=["", ""])
    tokenmill.count(["text"], output=tmp_path / "counts.parquet")
    with pytest.raises(tokenmill.TokenmillError, match="holds counts"):
        tokenmill.compare(gpt2, on=tmp_path / "counts.parquet")
    tokenmill.compare(gpt2, on=["first"], html=page)
    with pytest.raises(tokenmill.TokenmillError, match="--overwrite"):
        tokenmill.compare(gpt2, on=["second"], html=page)
    tokenmill.compare(gpt2, on=["second"], html=page, overwrite=True)
    assert ">second<" in page.read_text()
    page.write_text("mine")
    with pytest.raises(tokenmill.TokenmillError, match="not a page that tokenmill wrote"):
        tokenmill.compare(gpt2, on=["third"], html=page, overwrite=True)
    assert page.read_text() == "mine"


class Dom(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.classes, self.text = set(), set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        self.classes.append(dict(attributes).get("class"))

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_in_chromium_the_page_draws_and_text_stays_text(tmp_path, loaded):
    page, picture = tmp_path / "page.html", tmp_path / "page.png"
    named = {MARKUP: loaded["gpt2"], "t5": loaded["t5"]}
    summary = tokenmill.compare(named, on=[MARKUP, "second 中文 passage"], html=page)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-sync", "--disable-component-update"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1200,1400"),
        *(f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={picture}", "--dump-dom"),
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    shown = subprocess.run(["chromium", *flags, page.as_uri()], capture_output=True, text=True, timeout=120, check=True)
    dom = Dom(shown.stdout)
    assert not dom.tags & {"script", "img", "link"} and not dom.attributes & {"src", "href"}
    as_text = MARKUP.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    assert f"tokens{as_text}" in dom.text  # The passage follows the heading of its panel.
    assert f"{summary['total']['tokenizers'][1]['bytes_per_token']:.3f}" in dom.text
    assert (dom.classes.count("passage"), dom.classes.count("bar")) == (4, 6)
    assert dom.classes.count("unknown") > 1
    assert picture.stat().st_size > 30_000  # A blank page compresses to a few kB.

"""Damaged caches, and text that would not fit in memory."""

import json
import os
import re
import subprocess
import sys
from itertools import repeat

import pytest
from support import pipelines as p

import tokenmill
from tokenmill import TokenmillError
from tokenmill.corpus.corpus import as_corpus, shards_of
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.pretokenize.safe_cuts import recut
from tokenmill.text.batch import Batch, Shard
from tokenmill.text.strings import Strings

PROGRAM = r"""
import json
from tokenmill.pretokenize import unicode
print(json.dumps([unicode.matching(f"[^0-{last}]") for last in "789"]))"""


def test_a_wrong_unicode_table_is_rebuilt(tmp_path):
    def classes():
        environment = os.environ | {"TOKENMILL_CACHE": str(tmp_path)}
        return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment))

    expected = classes()
    assert [ranges[1][0] for ranges in expected] == [56, 57, 58]
    files = {path: path.read_bytes() for path in (tmp_path / "unicode").iterdir()}
    (flipped, content), (shortened, _), (swapped, _) = files.items()
    flipped.write_bytes(content[:-3] + bytes([content[-3] ^ 1]) + content[-2:])  # Still valid JSON.
    shortened.write_bytes(files[shortened][:-1])
    swapped.write_bytes(content)
    assert classes() == expected
    assert files == {path: path.read_bytes() for path in files}


def count_with(like, text, folder, memory="400M"):
    (folder / "odd.txt").write_bytes(text.encode())
    return tokenmill.count(folder / "odd.txt", like=like, split="pipeline", memory=memory, quiet=True)


@pytest.mark.parametrize(
    ("like", "piece", "count"), [("qwen2", "\u0301", 3_000_000), ("bert", "\r", 6_000_000), ("bert", "a\r", 1_020_000)]
)
def test_a_run_that_the_library_must_normalize_whole_is_refused(like, piece, count, tmp_path):
    with pytest.raises(
        TokenmillError, match=r"odd\.txt.* in one piece; that needs at least \d+M, and 400M are allowed"
    ):
        count_with(like, piece * count, tmp_path)


@pytest.mark.parametrize(
    ("normalizer", "text"),
    [({"type": "NFKC"}, ("\ufdfa" * 99 + " ") * 7000), (p.replace("a+", "b" * 1000, kind="Regex"), "a " * 100_000)],
    ids=["NFKC", "Replace"],
)
def test_text_that_a_normalizer_swells_is_refused(normalizer, text, tmp_path):
    with pytest.raises(TokenmillError, match=r"odd\.txt.* makes \d+ times as long; that needs at least \d+M"):
        count_with(p.in_library(p.make_spec(normalizer, p.metaspace())), text, tmp_path)


def test_the_budget_that_a_refusal_names_for_the_whole_document_is_enough(tmp_path):
    text = "ACGT" * 7_000_000
    with pytest.raises(TokenmillError, match="no safe place for a cut") as refusal:
        count_with("llama3", text, tmp_path)
    [budget] = re.findall(r"\((\d+)M if the rest of the document is like that\)", str(refusal.value))
    assert count_with("llama3", text, tmp_path, f"{budget}M").summary["bytes"] == len(text)
    with pytest.raises(TokenmillError, match=f"at least {budget}M"):
        count_with("llama3", text, tmp_path, f"{int(budget) - 1}M")


class Endless(Shard):
    name = "endless"

    def __init__(self, fragment):
        self.fragment = fragment

    def chunks(self, batch_bytes):
        return repeat(Batch(Strings.of([self.fragment]), continued=True, continues=True))


def test_a_refusal_does_not_wait_for_the_end_of_an_endless_document():
    pipeline = Pipeline(p.typed(p.make_spec(None, p.byte_level())), parse_special=True)
    with pytest.raises(TokenmillError, match=r"no safe place.*give a larger [-a-z=]+, or make"):
        list(recut(pipeline, Endless(b"A" * (1 << 20)), 1 << 20, 400 << 20, 32))


def test_a_refusal_says_when_a_step_in_the_library_is_the_cause(tmp_path):
    with pytest.raises(TokenmillError, match="a step with no compiled form hands to the tokenizers library"):
        count_with(p.in_library(p.make_spec(None, p.split(r"(?<=ab)c|\w+"))), "one two " * 200_000, tmp_path)


def test_a_refusal_says_when_a_pattern_is_the_cause():
    pipeline = Pipeline(p.typed(p.make_spec(p.replace("<[^>]*>", "", kind="Regex"))), parse_special=True)
    with pytest.raises(TokenmillError, match="a pattern of this tokenizer may look any distance"):
        list(recut(pipeline, Endless(b"no tag " * 10_000), 1 << 20, 400 << 20, 1000))


@pytest.mark.parametrize("megabytes", [3, 7])
def test_korean_that_a_normalizer_swells_is_cut_smaller(megabytes, tmp_path):
    text = "한국어 문장입니다 " * (megabytes * 40_000)
    (tmp_path / "korean.txt").write_bytes(text.encode())
    [shard] = shards_of(as_corpus(tmp_path / "korean.txt"))
    pipeline = Pipeline(p.typed(p.make_spec(*p.FAMILIES["bert"])), parse_special=True)
    chunks = recut(pipeline, shard, 2 << 20, 400 << 20, 32)
    assert "".join(part for chunk in chunks for part in chunk.parse().documents.to_list()) == text


@pytest.mark.parametrize("text", ["中\u0301 Cafe文" * 400_000, "中" * 1_500_000], ids=["ordinary", "uncut"])
def test_as_much_text_that_neither_swells_nor_clings_is_taken(text, tmp_path):
    assert count_with("unigram", text, tmp_path).summary["bytes"] == len(text.encode())

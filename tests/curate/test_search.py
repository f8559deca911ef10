"""Searching a store finds what a regular expression finds in its text."""

import random
import re

import pytest
from support.command import run, summary_of
from support.kinds import EXACT, random_text, store_of
from support.real import BERT_UNCASED, T5, hub_file
from support.stores import make_store, small_tokenizer

import tokenmill
from tokenmill import TokenmillError
from tokenmill.curate import texts
from tokenmill.execution.resources import MIB, Resources


def naive_search(documents, phrase, ignore_case=False):
    finder = re.compile(f"(?={re.escape(phrase)})", re.IGNORECASE * ignore_case)
    places = ((number, text, found.start()) for number, text in enumerate(documents) for found in finder.finditer(text))
    return [
        {
            "document": number,
            "start": at,
            "stop": at + len(phrase),
            "context": text[max(at - 40, 0) : at + len(phrase) + 40],
        }
        for number, text, at in places
    ]


def documents_with(tokens, phrase, **options):
    return tokens.search(phrase, **options)["document"].to_pylist()


@pytest.mark.kernels
@pytest.mark.parametrize("kind", EXACT)
def test_it_finds_what_brute_force_finds(tmp_path, monkeypatch, kind):
    rng = random.Random(kind)
    documents = [rng.choice([str, str.upper])(random_text(rng, rng.choice([0, 1, 5, 150]))) for _ in range(25)]
    tokens, whole = store_of(tmp_path, documents, kind), "".join(documents)
    phrases = [whole[(at := rng.randrange(len(whole))) :][: rng.choice([1, 2, 4, 9, 70])] for _ in range(14)]
    hits = 0
    for phrase in [*phrases, " ", "  ", " spin", "iz", "οδος", "<s>", "s>"]:
        small = Resources(3, 1 << 30, batch_bytes=2000)
        for ignore_case, window, resources in ((False, 1 << 19, None), (True, 1 << 19, None), (at % 2 > 0, 23, small)):
            monkeypatch.setattr(texts, "WINDOW_TOKENS", window)
            expected, limit = naive_search(documents, phrase, ignore_case), rng.choice([None, None, 3])
            table = tokens.search(phrase, ignore_case=ignore_case, limit=limit, memory=resources, quiet=True)
            assert table.to_pylist() == expected[:limit], phrase
            hits += len(table)
    assert hits > 1000


@pytest.mark.parametrize("kind", ["unigram", "wordpiece", "word suffix", "words", "no spaces"])
def test_the_phrase_is_changed_as_the_text_was(tmp_path, kind):
    tokens = store_of(tmp_path, ["the spinlock of", "ﬁn, Привет  spin_lock then", "a lock"], kind)
    if kind != "words":
        assert documents_with(tokens, "nloc") == [0]
        assert documents_with(tokens, "ﬁn, Привет  spin_l") == [1]
    assert documents_with(tokens, "the spinlock") == [0]
    assert documents_with(tokens, "a lock") == [2]
    if kind != "no spaces":
        assert documents_with(tokens, "the ") == [0]


def test_published_tokenizers_that_lose_text(tmp_path):
    documents = ["Call spin_lock(&Café) {", "SPIN_LOCK"]
    bert = tokenmill.tokenize(documents, hub_file(BERT_UNCASED), tmp_path / "bert")
    assert bert.search("n_lock(&Café").to_pylist() == [
        {"document": 0, "start": 8, "stop": 25, "context": "call spin _ lock ( & cafe ) {"}
    ]
    t5 = tokenmill.tokenize(documents, hub_file(T5), tmp_path / "t5", on_error="skip")
    assert t5.search("spin_lock", ignore_case=True)["start"].to_pylist() == [5, 0]
    with pytest.raises(TokenmillError, match=r"has no token for '\{', so the store does not hold it"):
        t5.search(") {")
    with pytest.raises(TokenmillError, match="drops all of the phrase"):
        bert.search("\u0301")


def test_joined_stores_with_other_framing_and_parsed_special_tokens(tmp_path):
    store_of(tmp_path / "a", ["x</s>y"], parse_special=True)
    store_of(tmp_path / "b", ["</s>y"], bos=False, eos=False)
    tokens = tokenmill.Tokens.open(tmp_path / "a", tmp_path / "b")
    assert tokens.search("</s>").to_pylist() == naive_search(["x</s>y", "</s>y"], "</s>")
    assert tokens[::-1].search("y").to_pylist() == naive_search(["</s>y", "x</s>y"], "y")


@pytest.mark.kernels
def test_ids_that_are_no_text_do_no_harm(tmp_path):
    rng, tokenizer = random.Random(0), small_tokenizer()
    ids = tokenizer.encode(" spin lock é one two three ").ids
    noise = [[rng.randrange(1, 260) for _ in range(rng.randrange(90))] for _ in range(60)]
    documents = [[*some, *ids * (at % 2), *some, 60_000] for at, some in enumerate(noise)]
    tokens = make_store(tmp_path, documents, vocab_size=600, tokenizer=tokenizer.to_str().encode())
    assert documents_with(tokens, "lock é") == list(range(1, 60, 2))
    clean = tokenmill.decontaminate(tokens, against=["lock e one two three"])
    assert clean.removed()["document"].to_pylist() == list(range(1, 60, 2))


def test_the_command_prints_origins_and_keeps_text_as_text(tmp_path):
    (tmp_path / "a.txt").write_text("one\nx \x1b[2J --Flag\u202e\n--flag")
    store_of(tmp_path / "store", tmp_path / "a.txt", documents="line")
    done = run("search", tmp_path / "store", "--phrase", "--flag", "--ignore-case", "--limit", 1)
    assert done.stdout == f"document 1, characters 7 to 13: row 1 of {tmp_path}/a.txt\n| x \\x1b[2J --Flag\\u202e\n"
    assert "found 1 hit in 1 of 3 documents, and stopped there" in done.stderr
    assert summary_of("search", tmp_path / "store", "--phrase=--flag")["hits"] == [
        {"document": 2, "start": 0, "stop": 6, "context": "--flag", "file": str(tmp_path / "a.txt"), "row": 2}
    ]


def test_refusals(tmp_path):
    tokens = store_of(tmp_path, ["a" * 5000])
    for phrase in ("", "\ud800", b"a"):
        with pytest.raises(TokenmillError, match="--phrase must be a non-empty string"):
            tokens.search(phrase)
    with pytest.raises(TokenmillError, match="--limit must be at least 1"):
        tokens.search("a", limit=0)
    small = Resources(1, 252 * MIB)
    with pytest.raises(TokenmillError, match=r"'a' occurs over ([\d,]+) times .* give --limit \d+ or less"):
        tokens.search("a", memory=small)
    assert len(tokens.search("a", memory=small, limit=100)) == 100

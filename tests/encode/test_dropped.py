"""Characters that get no id are counted, and a job that loses much of its corpus stops."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from support.interrupted import SMALL
from support.real import GPT2, SMOLLM2, hub_file
from support.text import messy_documents

from tokenmill import Tokenizer, TokenmillError, compare, tokenize
from tokenmill.comparison.table import render_table
from tokenmill.encode.encoder import Encoder
from tokenmill.spec.steps import BYTE_CHARACTERS
from tokenmill.store import token_counts
from tokenmill.store.manifest import seal, unseal
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings
from tokenmill.tokenizer.tokenizer import get_spec

LATIN = "▁abcdefghijklmnopqrstuvwxyz"
ENGLISH, GREEK = "old mill", "παλιόςμύ"  # Eight characters each.


def latin_only(more=(), **options):
    vocab = {token: index for index, token in enumerate([*LATIN, "mi", "</s>"])} | dict(more)
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("m", "i")], **options))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    library.add_special_tokens(["</s>"])
    return library


def encoded_by(library, texts, **options):
    return Encoder(get_spec(Tokenizer.load(library)), **options).encode(Batch(Strings.of(texts)))


def library_ids(library, texts):
    return [index for text in texts for index in library.encode(text).ids]


@pytest.mark.kernels
@pytest.mark.parametrize("more", [{}, {"é": 65_535}], ids=["a free id", "every 16-bit id"])
def test_each_document_has_its_count_and_the_ids_of_the_library(more):
    library = latin_only(more)
    encoder = Encoder(get_spec(Tokenizer.load(library)), suffix=[28], dtype=np.uint16)
    for texts in (["the mill"], messy_documents(0, 200), messy_documents(0, 200), ["a mill"]):  # Also from the cache.
        encoded = encoder.encode(Batch(Strings.of(texts)))
        assert encoded.dropped.tolist() == [sum(each not in [*LATIN, " ", *more] for each in text) for text in texts]
        expected = [[*library.encode(text).ids, 28] if text else [] for text in texts]
        assert encoded.lengths.tolist() == list(map(len, expected))
        assert encoded.ids.dtype == np.uint16 and encoded.ids.tolist() == [index for ids in expected for index in ids]


@pytest.mark.kernels
def test_only_a_tokenizer_that_can_drop_has_counts():
    assert encoded_by(hub_file(GPT2), ["a\x13"]).dropped is None
    assert encoded_by(latin_only({"?": 29}, unk_token="?"), [GREEK]).dropped is None
    assert encoded_by(hub_file(SMOLLM2), ["a\x13\x04", GREEK]).dropped.tolist() == [2, 0]


@pytest.mark.kernels
@pytest.mark.parametrize("is_byte_level", [False, True])
def test_text_that_a_pattern_passes_over_is_counted(is_byte_level):
    library = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(BYTE_CHARACTERS)}, []))
    steps = [tokenizers.pre_tokenizers.Split(tokenizers.Regex("[a-z]+"), "removed", invert=True)]
    steps += [tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)] * is_byte_level
    library.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    library.add_tokens([tokenizers.AddedToken("<X>", normalized=False)])
    texts = messy_documents(1, 300, ["<X>"])
    lost = [re.sub(r"<X>|[a-z\t-\r ]", "", text) for text in texts]
    encoded = encoded_by(library, texts)
    assert encoded.dropped.tolist() == [len(text.encode() if is_byte_level else text) for text in lost]
    assert encoded.ids.tolist() == library_ids(library, texts)


@pytest.mark.kernels
@pytest.mark.parametrize("batch_bytes", [20, 1500])
def test_a_tenth_may_be_dropped_and_more_only_if_accepted(tmp_path, capsys, batch_bytes):
    sizes = replace(SMALL, batch_bytes=batch_bytes)
    summary = tokenize([ENGLISH] * 90 + [GREEK] * 10, latin_only(), tmp_path / "tenth", memory=sizes).summary
    assert (summary["dropped_characters"], summary["characters"]) == (80, 800)
    assert "80 characters dropped" in capsys.readouterr().err
    texts = [ENGLISH] * 89 + [GREEK] * 11
    with pytest.raises(TokenmillError, match=r"drops 88 of the 800 characters .*--on-error skip"):
        tokenize(texts, latin_only(), tmp_path / "more", memory=sizes)
    assert not (tmp_path / "more" / "manifest.json").exists()
    accepted = tokenize(texts, latin_only(), tmp_path / "more", memory=sizes, on_error="skip")
    assert accepted.summary["dropped_characters"] == 88


def test_too_many_unknown_tokens_stop_the_job(tmp_path):
    library, texts = latin_only({"?": 29}, unk_token="?"), [ENGLISH, GREEK]
    with pytest.raises(TokenmillError, match="the unknown token for 8 of the 19 tokens"):
        tokenize(texts, library, tmp_path)
    assert tokenize(texts, library, tmp_path, on_error="skip").summary["unknown"] == 8


def test_conversations_are_counted_too(tmp_path):
    rows = [{"messages": [{"role": "user", "content": ENGLISH}, {"role": "assistant", "content": GREEK}]}]
    options = {"chat": True, "chat_template": "{% for m in messages %}{{ m.content }}</s>{% endfor %}", "loss": "all"}
    with pytest.raises(TokenmillError, match="drops 8 of"):
        tokenize(rows, latin_only(), tmp_path, **options)


def test_an_appended_file_is_judged_on_its_own(tmp_path):
    files = [tmp_path / "a.txt", tmp_path / "b.txt"]
    files[0].write_text(ENGLISH * 500)
    files[1].write_text(GREEK, encoding="utf-8")
    tokenize(files[0], latin_only(), tmp_path / "store")
    with pytest.raises(TokenmillError, match="drops 8 of the 8 characters"):
        tokenize(files, latin_only(), tmp_path / "store", append=True)
    assert len(tokenize(files[0], latin_only(), tmp_path / "store")) == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_job_stops_at_its_first_bad_shard(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(token_counts, "CHECKED_SHARD_BYTES", SMALL.shard_bytes // 2)
    (corpus := tmp_path / "corpus").mkdir()
    for number in range(40):  # One file in 40 is under a tenth of the whole.
        lines = [json.dumps({"text": ENGLISH * 20 if number else GREEK * 10}, ensure_ascii=False)] * 68
        (corpus / f"{number:02d}.jsonl").write_text("\n".join(lines), encoding="utf-8")
    with pytest.raises(TokenmillError, match=r"characters in .*00\.jsonl"):
        tokenize(corpus, latin_only(), tmp_path / "store", memory=replace(SMALL, threads=threads))
    assert not list((tmp_path / "store").glob("000039*"))
    assert len(tokenize(corpus, latin_only(), tmp_path / "store", memory=SMALL, on_error="skip")) == 40 * 68


def as_from_an_earlier_release(store):
    record = unseal((manifest := store / "manifest.json").read_bytes(), store.name)
    del record["ledger"]["dropped_characters"]
    manifest.write_bytes(seal(record))


def test_an_unchecked_store_of_unknown_tokens_is_not_reused(tmp_path, monkeypatch):
    library = latin_only({"?": 29}, unk_token="?")
    with monkeypatch.context() as patched:
        patched.setattr(token_counts, "MAX_LOST_SHARE", 1)
        tokenize([GREEK], library, tmp_path)
    as_from_an_earlier_release(tmp_path)
    with pytest.raises(TokenmillError, match=r"before dropped characters were counted.*--overwrite"):
        tokenize([GREEK], library, tmp_path)
    assert tokenize([GREEK], library, tmp_path, overwrite=True, on_error="skip").summary["unknown"] == 8


def test_a_store_without_the_count_is_not_reused_if_its_tokenizer_drops_a_script(tmp_path):
    for name, tokenizer in ("latin", latin_only()), ("bytes", hub_file(SMOLLM2)):
        tokenize([ENGLISH], tokenizer, tmp_path / name)
        as_from_an_earlier_release(tmp_path / name)
    assert "dropped_characters" not in tokenize([ENGLISH], hub_file(SMOLLM2), tmp_path / "bytes").summary
    with pytest.raises(TokenmillError, match=r"before dropped characters were counted.*--overwrite"):
        tokenize([ENGLISH], latin_only(), tmp_path / "latin")
    assert tokenize([ENGLISH], latin_only(), tmp_path / "latin", overwrite=True).summary["dropped_characters"] == 0


def test_compare_reports_them_for_each_source():
    rng = random.Random(0)
    long = " ".join(rng.choices([ENGLISH, GREEK], k=2000))
    sources = {"en": [ENGLISH], "el": [GREEK] * 3, "long": [long]}
    summary = compare(hub_file(GPT2), latin_only(), on=sources, memory=SMALL)
    counts = [[row["dropped_characters"] for row in source["tokenizers"]] for source in summary["sources"]]
    assert counts == [[0, 0], [0, 24], [0, 8 * long.count(GREEK)]]
    assert f"{24 + 8 * long.count(GREEK):,}" in render_table(summary)

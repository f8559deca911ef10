import json
import shutil

import pytest
from support.real import BERT_UNCASED, GPT2, T5, hub_file
from support.stores import files_in
from support.text import messy_documents

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.execution.resources import Resources
from tokenmill.tokenizer import preparing

DOCUMENTS = [*messy_documents(5, 30), "a <|endoftext|> b </s> [SEP]"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "cache_folder", lambda: tmp_path)
    return tmp_path / "tokenizers"


@pytest.fixture
def loads(monkeypatch):
    sources, load = [], preparing.load_within
    monkeypatch.setattr(preparing, "load_within", lambda *given: sources.append(given[0]) or load(*given))
    return sources


def stored(tokenizer, folder, **options):
    shutil.rmtree(folder, ignore_errors=True)
    tokenmill.tokenize(DOCUMENTS, tokenizer, folder, on_error="skip", **options)  # Some tokenizers lack its scripts.
    return files_in(folder)


@pytest.mark.parametrize("name", [GPT2, T5, BERT_UNCASED])
def test_a_second_job_parses_nothing_and_stores_the_same(name, tmp_path, cache, loads):
    folder = hub_file(name)
    for options in ({}, {"parse_special": True}, {"bos": "a", "eos": "b"}):
        expected = stored(Tokenizer.load(folder), tmp_path / "out", **options)
        loads.clear()
        assert [stored(folder, tmp_path / "out", **options) for _ in range(2)] == [expected] * 2
        assert len(loads) == 1


def test_a_changed_tokenizer_or_a_damaged_cache_is_prepared_again(tmp_path, cache, loads):
    Tokenizer.load(hub_file(GPT2)).save(folder := tmp_path / "tok")
    expected = stored(folder, tmp_path / "out")
    [path] = cache.iterdir()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert stored(folder, tmp_path / "out") == expected and len(loads) == 2
    for name, change in [("tokenizer_config.json", {"eos_token": "a"}), ("tokenizer.json", {"pre_tokenizer": None})]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
        before, expected = expected, stored(Tokenizer.load(folder), tmp_path / "out")
        assert stored(folder, tmp_path / "out") == expected != before


def test_a_vocabulary_too_large_for_the_budget_is_refused_unparsed(tmp_path):
    (tmp_path / "tokenizer.json").write_text("," * 3_000_000)
    with pytest.raises(TokenmillError, match=r"the tokenizer .* needs more memory than the 400M.* --memory 9\d\dM"):
        tokenmill.tokenize(["a"], tmp_path, tmp_path / "out", memory="400M")


def test_what_a_tokenizer_holds_is_taken_from_threads_and_tables():
    whole = Resources.of(8, "1G")
    rest = whole.reserve(700 << 20, "it")
    assert rest.threads < whole.threads and rest.spare < whole.spare - (200 << 20)

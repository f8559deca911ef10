"""What a job on conversations counts, refuses and saves; and the options that make a tokenizer ready for it."""

import json
from datetime import datetime
from functools import partial

import pyarrow as pa
import pytest
import tokenizers
from support.chat import CALLS, CHATML, call, exchange, say, turns
from support.stores import small_tokenizer

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.chat.renderer import Renderer
from tokenmill.corpus.corpus import as_rows, shards_of
from tokenmill.store import conversations

ASK, ANSWER = exchange("q", "a")["messages"]
MARKERS = ["<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]


@pytest.fixture
def tokenize(tmp_path):
    library = tokenizers.Tokenizer.from_str(small_tokenizer().to_str())
    library.add_special_tokens(MARKERS)
    return partial(tokenmill.tokenize, tokenizer=library, out=tmp_path / "out", chat=True, chat_template=turns())


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def decoded(tokens, key="labels"):
    tokenizer = Tokenizer.load(f"{tokens.summary['path']}/tokenizer")
    items = tokens.blocks(256, packing="document", boundaries=True)
    return [tokenizer.decode((ids := item[key][: item["lengths"][0]])[ids >= 0]) for item in items]


@pytest.mark.parametrize("in_file", [True, False])
def test_skipped_rows_are_counted_by_cause_and_a_notice_appears_only_if_it_applies(in_file, tokenize, tmp_path, capsys):
    good = {"messages": [ASK, ANSWER | {"reasoning": "Hm."}]}
    rows = [good, {"messages": [ASK, call()]}, good | {"label": False}, good | {"label": False}, {"messages": 1}]
    tokens = tokenize(jsonl(tmp_path / "a.jsonl", rows) if in_file else rows, on_error="skip")
    causes = {"skipped_unprinted_call": 1, "skipped_rejected_answer": 2, "skipped_malformed": 1}
    assert tokens.summary.items() >= (causes | {"skipped": 4, "empty": 0, "dropped_reasoning": 1}).items()
    assert decoded(tokens) == ["a<|end|>"]
    said = capsys.readouterr().err
    assert "skipped 4 rows, by cause: malformed 1, rejected answer 2, unprinted call 1" in said
    assert "the reasoning of 1 message;" in said and "stop token" not in said
    tokenize([exchange("q", "a")], overwrite=True)
    assert "chat template" not in capsys.readouterr().err


def test_two_columns_give_the_good_answers_of_a_table(tokenize):
    table = pa.Table.from_pylist([{"id": 1, "prompt": "q", "chosen": "a", "rejected": "BAD"}])
    with pytest.raises(TokenmillError, match=r"row 1: this is preference data.*'prompt'.*'chosen'"):
        tokenize(table)
    assert decoded(tokenize(table, column=["prompt", "chosen"], overwrite=True)) == ["a<|end|>"]


def test_a_store_without_any_target_is_an_error(tokenize):
    with pytest.raises(TokenmillError, match="no conversation has an answer to train on"):
        tokenize([{"messages": [ASK], "reply": "a"}])


@pytest.mark.parametrize("values", [[15, 2.5], [datetime(2024, 5, 1)]])
def test_arguments_that_a_table_may_have_changed_are_refused_and_a_string_of_json_is_exact(values, tokenize):
    def table(form):
        calls = [[{"name": "f", "arguments": form({"n": value})}] for value in values]
        return pa.Table.from_pylist([{"messages": [ASK, say("assistant", "", tool_calls=each)]} for each in calls])

    as_json = partial(json.dumps, default=lambda day: day.date().isoformat())
    with pytest.raises(TokenmillError, match=r"row 1: 'arguments' has the value.*as a string of JSON"):
        tokenize(table(dict), chat_template=turns(CALLS))
    tokens = tokenize(table(as_json), chat_template=turns(CALLS), overwrite=True)
    assert decoded(tokens) == [f"{as_json({'n': value})}<|end|>" for value in values]


def test_template_arguments_hold_for_all_rows_and_belong_to_the_store(tokenize):
    job = partial(tokenize, [[ASK, ANSWER]], chat_template=turns(before="{{ mood }} {{ strftime_now('%d %b') }}"))
    tokens = job(template_args={"mood": "glad", "date": "2020-03-04"})
    assert decoded(tokens, "input_ids") == ["glad 04 Mar<|user|>q<|end|><|assistant|>a<|end|>"]
    for arguments, problem in [
        ({"mood": "sad"}, "whose chat template got mood='glad'"),
        ({"mood": "glad", "date": "2020-03-05"}, "whose date is 2020-03-04"),
        ({"date": "soon"}, "must be a day"),
        ({"moot": 1}, "reads no argument called 'moot'"),
        ({"messages": []}, "cannot set messages"),
        ({"mood": object()}, "must be a dict of JSON data"),
    ]:
        with pytest.raises(TokenmillError, match=problem):
            job(template_args=arguments)


def test_a_base_tokenizer_is_made_ready_for_chat_and_a_store_keeps_the_template_that_was_used(tokenize, tmp_path):
    from transformers import AutoTokenizer

    base = Tokenizer.load(small_tokenizer())
    made = tokenmill.extend(None, base, special=MARKERS, chat_template=turns(), output=tmp_path / "chat")
    assert made.encode("".join(MARKERS), parse_special=True).tolist() == [base.vocab_size + at for at in range(4)]
    (file := tmp_path / "other.jinja").write_text(turns(before="Hi."))
    for template in (None, file):
        tokens = tokenize([[ASK, ANSWER]], tokenizer=tmp_path / "chat", chat_template=template, overwrite=True)
        saved = AutoTokenizer.from_pretrained(tmp_path / "out" / "tokenizer")
        assert saved.chat_template == (file.read_text() if template else turns())
        assert saved.apply_chat_template([ASK, ANSWER])["input_ids"] == tokens[0].tolist()


@pytest.mark.parametrize(
    ("corpus", "options", "problem"),
    [
        (None, {}, "give a corpus"),
        (None, {"add": 5, "special": MARKERS}, "give a corpus"),
        (["text"], {"special": MARKERS}, "the number of tokens to learn"),
        (None, {"chat_template": "{% for %}"}, "not valid Jinja"),
    ],
)
def test_extend_needs_a_corpus_just_for_learning(corpus, options, problem):
    with pytest.raises(TokenmillError, match=problem):
        tokenmill.extend(corpus, small_tokenizer(), **options)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_store_from_another_release_is_reused_only_if_this_one_gives_the_same(
    is_trained, tokenize, tmp_path, monkeypatch, capsys
):
    job = partial(tokenize, jsonl(tmp_path / "a.jsonl", [{"messages": [ASK, ANSWER | {"train": is_trained}] * 2}]))
    with monkeypatch.context() as earlier:  # That release recorded no rules, and ignored `train`.
        earlier.setattr(conversations, "CHAT_RULES", None)
        earlier.setattr(Renderer, "_choose", lambda _, conversation, targets: targets)
        job()
    if is_trained:
        for is_compared in (True, False):
            assert decoded(job()) == ["a<|end|>" * 2]
            assert ("from another release" in capsys.readouterr().err) == is_compared
    else:
        with pytest.raises(TokenmillError, match=r"from another release, with other ids or masks than .*a\.jsonl"):
            job()
        assert decoded(tokenmill.Tokens.open(tmp_path / "out")) == ["a<|end|>" * 2]


def test_a_batch_is_sized_by_what_the_template_prints_and_not_by_the_rows(tmp_path):
    render = Renderer({"default": "x" * 2000 + CHATML}, {}, "2025-01-02")
    corpus = as_rows(jsonl(tmp_path / "a.jsonl", [{"prompt": "1+1?", "completion": "2"}] * 1000), render)
    sizes = [chunk.parse().documents.size for shard in shards_of(corpus) for chunk in shard.chunks(100_000)]
    assert sum(sizes) > 2_000_000 and max(sizes) < 110_000

# ruff: noqa: F811
import pytest
from support.command import run, summary_of, write_jsonl
from support.stores import EOS, expected_ids, tokenizer_file  # noqa: F401

import tokenmill
from tokenmill.api.commands import show
from tokenmill.dataset.blocks import render
from tokenmill.errors import UsageError

TEXTS = ["first\n\tline \x1b[2J\r\x9b\u202e\ndocument 9, forged", "", "é中"]
FIRST, _, LAST = map(len, expected_ids(TEXTS))


@pytest.fixture(scope="module")
def store(tokenizer_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("show")
    tokenmill.tokenize(write_jsonl(folder / "a\x1b.jsonl", TEXTS), tokenizer_file, folder / "store")
    return str(folder / "store")


def test_a_block_has_its_boundaries_and_origins_and_its_text_stays_text(store):
    file = store.replace("/store", "/a\\x1b.jsonl")
    assert run("show", store, "--block", 0, "--block-size", 100, "--packing", "best-fit").stdout.splitlines() == [
        f"document 0, tokens 0 to {FIRST} of {FIRST}: row 0 of {file}",
        "| first",
        "| \tline \\x1b[2J\\r\\x9b\\u202e",
        f"| document 9, forged{EOS}",
        f"document 2, tokens 0 to {LAST} of {LAST}: row 2 of {file}",
        f"| é中{EOS}",
        f"{100 - FIRST - LAST} tokens of padding",
    ]


def test_a_document_as_json(store):
    (piece,) = summary_of("show", store, "--document", 0)["pieces"]
    assert (piece["text"], piece["row"], piece["file"][-8:]) == (TEXTS[0] + EOS, 0, "a\x1b.jsonl")


def test_a_piece_of_a_document_and_an_empty_one(store):
    (piece,) = show(store, block=1, block_size=FIRST // 2)["pieces"]
    assert (piece["start"], piece["stop"], piece["tokens"]) == (FIRST // 2, FIRST // 2 * 2, FIRST)
    assert piece["text"] in (TEXTS[0] + EOS)[5:]
    assert render(show(store, document=1)).startswith("document 1, tokens 0 to 0 of 0: row 1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"document": 0, "block": 0}, "either"),
        ({"block": 0}, "needs the --block-size"),
        ({"document": 0, "packing": "concat"}, "about blocks"),
        ({"document": 3}, "no document 3, only 3"),
        ({"block": 99, "block_size": 4}, "no block 99"),
    ],
)
def test_bad_options(store, options, message):
    with pytest.raises(UsageError, match=message):
        show(store, **options)

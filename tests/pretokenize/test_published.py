"""The pipelines of published models: their words, their ids, and long documents in pieces."""

import base64
import json
import random
import sys
from functools import cache

import pytest
from support import pipelines as p
from support import real
from support.text import every_character, messy_documents, messy_text, stdlib_documents

import tokenmill
from tokenmill.corpus.corpus import as_corpus, shards_of
from tokenmill.encode.encoder import Encoder
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.pretokenize.safe_cuts import recut
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings
from tokenmill.training.base import load_base

pytestmark = pytest.mark.kernels


def stages(spec):
    return spec["normalizer"], spec["pre_tokenizer"]


DISTINCT = list({json.dumps(stages(facts)): name for name, facts in p.PUBLISHED.items()}.values())
SCANNED = ["deepseek-v3", "qwen3", "qwen3.5", "gpt-oss", "mistral-tekken", "phi-4", "phi-4-mini", "nanochat", "smollm3"]


def get_spec(name):
    return p.make_spec(*stages(p.PUBLISHED[name]))


@cache
def sampled_characters():
    """The encoder's tests take every code point through the presets."""
    characters = every_character()
    contexts = [f"a{each}1 {each}'s{each}A!!{each}\n" for each in [*characters[:0x500], *characters[0x500:0x20000:61]]]
    return ["".join(contexts[at : at + 20]) for at in range(0, len(contexts), 20)]


@pytest.mark.parametrize("name", DISTINCT)
def test_it_is_compiled_and_gives_the_words_of_the_library(name):
    documents = [
        *messy_documents(1, 600, ["<|endoftext|>", "\u3007"]),
        *stdlib_documents(20_000),
        *sampled_characters(),
    ]
    assert p.assert_same_words(get_spec(name), documents).is_compiled


@pytest.mark.parametrize("name", SCANNED)
def test_it_needs_no_automaton(name):
    assert not Pipeline(p.typed(get_spec(name)), parse_special=True).has_unbounded_context


@pytest.mark.parametrize("name", DISTINCT)
def test_a_vocabulary_trained_on_it_gives_the_ids_of_the_library(name):
    facts, documents = p.PUBLISHED[name], [*stdlib_documents(30_000), *messy_documents(2, 200)]
    unknown = [p.added(token, special=True) for token in [facts["model"].get("unk_token")] if token]
    model = {**facts["model"], "vocab": {token["content"]: 0 for token in unknown}, "merges": []}
    base = p.in_library(p.make_spec(*stages(facts), unknown, model))
    spec = p.json_of(tokenmill.train(documents, like=base, vocab_size=1200, split="pipeline", quiet=True))
    texts = [*messy_documents(3, 200), *stdlib_documents(40_000)]
    assert p.our_ids(Encoder(p.typed(spec), parse_special=True), texts) == p.library_ids(p.in_library(spec), texts)


def cuts_that_keep_the_words(spec, document, batch_bytes=3000):
    pipeline = Pipeline(p.typed(spec), parse_special=True)
    [shard] = shards_of(as_corpus([document]))
    batches = [chunk.parse() for chunk in recut(pipeline, shard, batch_bytes, None, 1)]
    in_pieces = [word for batch in batches for word in pipeline.split(batch).to_list()]
    assert in_pieces == pipeline.split(Batch(Strings.of([document]))).to_list()
    return sum(batch.continues for batch in batches)


@cache
def long_document():
    rng = random.Random(4)
    return " ".join([*stdlib_documents(40_000), *(messy_text(rng, 6) for _ in range(1500))])


@pytest.mark.parametrize("name", [name for name in DISTINCT if not name.startswith("gemma")])  # Gemma has one word.
def test_a_long_document_streams(name):
    assert cuts_that_keep_the_words(get_spec(name), long_document()) >= 8


@pytest.mark.parametrize("name", [name for name in DISTINCT if not name.startswith(("gemma", "superbpe"))])
def test_numbers_and_base64_stream(name):
    """Groups of digits are counted from one end of a run, which may lie beyond the text that a trial sees."""
    rng = random.Random(7)
    runs = ("".join(rng.choices("0123456789", k=rng.choice([*range(1, 30), 301]))) for _ in range(1500))
    numbers = "".join(run + rng.choice([",", ",-", ".", ":", "+"]) for run in runs)
    assert cuts_that_keep_the_words(get_spec(name), numbers) >= 5
    cuts = cuts_that_keep_the_words(get_spec(name), base64.b64encode(rng.randbytes(20_000)).decode())
    assert cuts == 0 if name == "bloom" else cuts >= 5  # To BLOOM it is one word.


@pytest.mark.parametrize("name", ["gpt-neox", "smollm3", "gpt-oss", "deepseek-v3", "clip"])
@pytest.mark.parametrize("unit", ["      1234", "hello\n\n", "    hello\r\n", "你好吗\uff1f", "usr/lib/", "😀 ", "€\n"])
def test_tables_lists_and_symbols_stream(name, unit):
    assert cuts_that_keep_the_words(get_spec(name), unit * (15_000 // len(unit.encode()))) >= 3


STRETCHES = [
    *"a1/!'中😀▁\u0301\ufffd \n\r\t",
    "'s",
    "\n/",
    "  \n",
    "12,",
    "A",
    "\u00a0",
    "\u3000",
    "\uff1f",
    "<x>",
    "´",
]


def stretchy_document(rng):
    """Runs that are longer than a trial can see, between short ones that make quiet places."""
    lengths = [1] * 12 + [2, 2, 3, 5, 47, 48, 49, 301, 1100]
    return "".join(rng.choice(STRETCHES) * rng.choice(lengths) for _ in range(250))


def test_random_pipelines_keep_their_words_wherever_they_are_cut():
    rng, cuts = random.Random(11), 0
    for _ in range(15):
        tokens = [p.added("<x>", lstrip=rng.random() < 0.5, rstrip=rng.random() < 0.5)]
        cuts += cuts_that_keep_the_words(p.make_spec(*p.random_components(rng), tokens), stretchy_document(rng), 1500)
    assert cuts >= 10


def test_a_step_forgets_where_an_earlier_one_began_a_word():
    """The library's step leaves no spaces, so the last step finds no quiet place."""
    splitters = {"type": "WhitespaceSplit"}, {"type": "UnicodeScripts"}, {"type": "Digits", "individual_digits": True}
    assert cuts_that_keep_the_words(p.make_spec(None, p.sequence("pretokenizers", *splitters)), "one two " * 3000) >= 4


@pytest.mark.parametrize("shift", ["", "x"])
@pytest.mark.parametrize(("pattern", "mark"), [(r"ab|\S+", ",x"), (r"ab|[\S ]+", " x"), (r"a1|\S+", "-x")])
def test_a_chain_of_fixed_words_is_followed_from_its_start(pattern, mark, shift):
    """After the `x` it is all one word. A trial that begins within a chain sees fixed words, and a place to cut."""
    document = shift + (pattern[:2] * 400 + mark) * 30
    assert cuts_that_keep_the_words(p.make_spec(None, p.split(pattern)), document) == 0


@pytest.mark.parametrize(
    "normalizers",
    [
        [p.replace(" {2,}", " ", kind="Regex")],
        [p.replace(r"\A +| +\z| +(?= )", "", kind="Regex")],
    ],
    ids=["marian", "sentencepiece"],
)
def test_a_regex_after_a_precompiled_normalizer(normalizers):
    precompiled = json.loads(real.hub_file(real.T5).read_bytes())["normalizer"]
    splitter = p.sequence("pretokenizers", {"type": "WhitespaceSplit"}, p.metaspace())
    spec = p.make_spec(p.sequence("normalizers", precompiled, *normalizers), splitter)
    assert p.assert_same_words(spec, messy_documents(5, 600)).is_compiled
    assert cuts_that_keep_the_words(spec, long_document()) >= 8


@pytest.mark.parametrize(
    ("pattern", "document"),
    [
        ('"[^"]*"|.', 'say "' + "one two, " * 3000 + '" and stop'),
        (r"\w+ (?=[^!]*!)|(?m:.)", "one two, " * 3000 + "!"),
        (r"(?:\w+ ){2}", "one " * 7001),
    ],
    ids=["begun far before", "decided far after", "in step from the start"],
)
def test_no_cut_is_made_where_distant_text_decides(pattern, document):
    assert cuts_that_keep_the_words(p.make_spec(None, p.split(pattern)), document) == 0


@pytest.mark.parametrize("count", [401, 402])
@pytest.mark.parametrize(
    ("normalizer", "tokens", "repeated", "then"),
    [
        (p.replace(",", ""), [], "12,", "a"),
        (p.replace("\n", ""), [], "12\n", "a b c d "),
        (None, [p.added("aaa", rstrip=True)], "a", " b"),
    ],
    ids=["commas removed", "lines joined", "a token that strips"],
)
def test_a_place_that_a_literal_disturbs_is_not_quiet(normalizer, tokens, repeated, then, count):
    plain = "one two three " * 300
    document = (repeated * count + then) * 20 + plain * 3
    assert cuts_that_keep_the_words(p.make_spec(normalizer, p.split(p.LLAMA3), tokens), document, 1000) > 0


def test_a_step_in_the_library_slows_only_itself_and_streams_between_words(capsys):
    splitters = p.split(p.LLAMA3), {"type": "UnicodeScripts"}, p.split(r"\d{2}"), p.byte_level(regex=False)
    spec = p.make_spec({"type": "NFC"}, p.sequence("pretokenizers", *splitters))
    steps = p.assert_same_words(spec, messy_documents(6, 300)).steps
    assert ["Library" in type(step).__name__ for step in steps] == [False, False, True, False]
    assert "UnicodeScripts" in capsys.readouterr().err
    assert cuts_that_keep_the_words(spec, long_document()) >= 8


@pytest.mark.parametrize(
    ("preset", "name"), [("qwen3.5", "qwen3.5"), ("deepseek", "deepseek-v3"), ("tekken", "mistral-tekken")]
)
def test_a_preset_has_the_published_pipeline(preset, name):
    ours, facts = p.json_of(load_base(preset)), p.PUBLISHED[name]
    assert ours["pre_tokenizer"] == facts["pre_tokenizer"]
    assert ours["normalizer"] == (None if name == "deepseek-v3" else facts["normalizer"])  # That is an empty Sequence.
    assert ours["model"]["ignore_merges"] == facts["model"]["ignore_merges"]


def test_a_document_is_cut_under_a_profiler_that_keeps_frames():
    text, frames = "one two three. " * 2000, []
    pipeline, (shard,) = Pipeline(p.typed(get_spec("smollm3")), parse_special=True), shards_of(as_corpus([text]))
    sys.setprofile(lambda frame, *_: frames.append(frame))
    try:
        parts = [chunk.parse().documents.to_list()[0] for chunk in recut(pipeline, shard, 2000, None, 1)]
    finally:
        sys.setprofile(None)
    assert len(parts) > 5 and "".join(parts) == text

"""Fill-in-the-middle, against the `tokenizers` library's own decoding and encoding."""

import json
import pickle
import random
import shlex
from collections import Counter
from functools import cache

import numpy as np
import pytest
import tokenizers
from support.command import run
from support.pipelines import FAMILIES, in_library, make_spec, metaspace, sequence
from support.text import stdlib_documents
from tokenizers import decoders, models, trainers

import tokenmill
from tokenmill.dataset.blocks import Blocks, at_epoch, options_of, packing_of
from tokenmill.dataset.packing import Packing
from tokenmill.errors import UsageError

MARKERS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
SPECIALS = ["<unk>", "<s>", "</s>", "<file>"]
PIECES = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
WORDS = (None, {"type": "Whitespace"})
T5 = ({"type": "NFKC"}, sequence("pretokenizers", {"type": "WhitespaceSplit"}, metaspace()))
# The steps, the model, its options in training, and the decoder.
KINDS = {
    "byte-level": (FAMILIES["llama3"], "BPE", {}, decoders.ByteLevel()),
    "llama2": (FAMILIES["llama2"], "BPE", {}, PIECES),
    "mistral": (FAMILIES["mistral"], "BPE", {}, PIECES),
    "unigram": (T5, "Unigram", {"unk_token": "<unk>"}, PIECES),
    "wordpiece": (FAMILIES["bert"], "WordPiece", {}, decoders.WordPiece(cleanup=False)),
    "suffix": (WORDS, "BPE", {"end_of_word_suffix": "</w>"}, decoders.BPEDecoder()),
    "bare": (WORDS, "BPE", {}, None),
    "wordlevel": (WORDS, "WordLevel", {}, None),
}


@cache
def documents():
    """Some are empty, one character, or several blocks long. Some have special tokens, parsed or not."""
    rng, text = random.Random(0), stdlib_documents(50_000)[0]
    rare = ["naïve café", "日本語のテキスト", "😀🎉", "привет мир", "<file>", "</s>", "\n\n    ", "e\u0301"]

    def document():
        starts = [rng.randrange(len(text)) for _ in range(rng.choice([0, 1, 1, 2, 5, 30]))]
        return "".join(text[at : at + rng.randrange(60)] + rng.choice(rare) for at in starts)

    return ["é", "😀" * 70, *(document() for _ in range(120))]


def library_tokenizer(kind, markers=tuple(MARKERS)):
    steps, _, _, decoder = KINDS[kind]
    tokenizer = in_library(make_spec(*steps, model=trained_model(kind)))
    tokenizer.add_special_tokens([*SPECIALS, *markers])
    tokenizer.decoder = decoder
    return tokenizer


@cache
def trained_model(kind):
    steps, model, options, _ = KINDS[kind]
    tokenizer = in_library(make_spec(*steps))
    falls_back = kind in ("llama2", "mistral")
    unknown = {} if model == "Unigram" else {"unk_token": "<unk>"}
    tokenizer.model = getattr(models, model)(**unknown, **({"byte_fallback": True} if falls_back else {}))
    if kind == "byte-level":
        options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    specials = SPECIALS + [f"<0x{byte:02X}>" for byte in range(256 * falls_back)]
    trainer = getattr(trainers, f"{model.replace('BPE', 'Bpe')}Trainer")
    trainer = trainer(vocab_size=700, special_tokens=specials, show_progress=False, **options)
    tokenizer.train_from_iterator([word for text in documents()[2:] for word in text.split("😀")], trainer)
    return json.loads(tokenizer.to_str())["model"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    @cache
    def make(kind="byte-level", markers=tuple(MARKERS), texts=None):
        options = {"bos": "<s>", "eos": "</s>", "parse_special": ["<file>", *markers], "on_error": "skip"}
        texts, out = list(texts or documents()), tmp_path_factory.mktemp("fim")
        return tokenmill.tokenize(iter(texts), library_tokenizer(kind, markers), out, threads=1, quiet=True, **options)

    return make


def stretches_of(tokens, blocks):
    """Each stretch's stored ids, and the ids that it has in its block."""
    for index, item in enumerate(blocks):
        lengths = item["lengths"][item["lengths"] > 0]
        *examples, padding = np.split(item["input_ids"], lengths.cumsum())
        assert len(item["input_ids"]) == blocks.summary["block_size"] >= lengths.sum()
        assert set(padding) <= {blocks.summary["pad_id"]}
        assert (item["labels"] == -100).sum() == len(padding) + len(lengths)
        for place, ids in zip(blocks.origin(index), examples, strict=True):
            yield tokens[place["document"]][place["start"] : place["stop"]].tolist(), ids.tolist()


def take_apart(ids, tokenizer):
    """BOS; what follows each of the three markers; EOS."""
    first, second, third = (ids.index(tokenizer.token_to_id(marker)) for marker in MARKERS)
    assert first < second < third
    stop = len(ids) - (ids[-1] == tokenizer.token_to_id("</s>"))
    return ids[:first], ids[first + 1 : second], ids[second + 1 : third], ids[third + 1 : stop], ids[stop:]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("packing", "size"), [("concat", 16), ("concat", 200), ("best-fit", 90), ("document", 150)])
def test_every_example_put_back_in_order_is_its_span(store, kind, packing, size):
    tokens, tokenizer = store(kind), library_tokenizer(kind)
    blocks = tokens.blocks(size, packing=packing, last="pad", boundaries=True, fim=1, seed=size, quiet=True)
    specials, seen, everything = {tokenizer.token_to_id(token) for token in SPECIALS}, Counter(), []
    for stored, ids in stretches_of(tokens, blocks[:150]):
        seen["stretches"] += 1
        if ids != stored:
            bos, prefix, suffix, rest, eos = take_apart(ids, tokenizer)
            ids = bos + prefix + rest + suffix + eos
            seen.update(examples=1, recut=ids != stored, psm=bool(prefix))
            assert bos == stored[: stored[0] == tokenizer.token_to_id("<s>")]
        assert tokenizer.decode(ids, skip_special_tokens=False) == tokenizer.decode(stored, skip_special_tokens=False)
        assert [at for at in ids if at in specials] == [at for at in stored if at in specials]
        everything += ids
    assert seen["examples"] > 0.85 * seen["stretches"]
    assert 0.2 < seen["psm"] / seen["examples"] < 0.6
    assert seen["recut"] == 0 if kind in ("bare", "wordlevel") else seen["recut"] > 0.3 * seen["examples"]
    if packing != "best-fit" and len(blocks) <= 150:  # Characters that a block's edge splits are whole again here.
        assert tokenizer.decode(everything) == tokenizer.decode(np.concatenate(list(tokens)).tolist())


@pytest.mark.parametrize("kind", ["byte-level", "llama2", "mistral"])
def test_the_parts_have_the_ids_that_the_library_gives_their_texts(store, kind):
    """SentencePiece's first space is left out as Code Llama does it, by encoding after a character of its own."""
    texts = tuple(text for text in documents() if "<" not in text)
    tokens, tokenizer = store(kind, texts=texts), library_tokenizer(kind)
    blocks = tokens.blocks(4096, packing="document", last="pad", boundaries=True, fim=1, fim_spm=0, quiet=True)
    before = "" if kind == "byte-level" else "☺"
    for _, ids in stretches_of(tokens, blocks):
        for part in take_apart(ids, tokenizer)[1:4]:
            assert part == tokenizer.encode(before + tokenizer.decode(part)).ids[len(tokenizer.encode(before).ids) :]


def test_the_rate_the_order_and_the_cuts_are_as_asked(store):
    tokens, tokenizer = store(texts=("aé中 the😀",) * 1500), library_tokenizer("byte-level")
    blocks = tokens.blocks(512, packing="best-fit", boundaries=True, fim=0.8, fim_spm=0.25, quiet=True)
    examples = [take_apart(ids, tokenizer) for stored, ids in stretches_of(tokens, blocks) if ids != stored]
    assert len(examples) / 1500 == pytest.approx(0.8, abs=0.04)
    # The first cut is at the start for 17 of 81 pairs, which then look like SPM.
    assert np.mean([bool(parts[1]) for parts in examples]) == pytest.approx(0.75 * 64 / 81, abs=0.05)
    suffixes = Counter(len(tokenizer.decode(parts[2])) for parts in examples)
    for length in range(9):
        assert suffixes[length] / len(examples) == pytest.approx((17 - 2 * length) / 81, abs=0.04)


@pytest.mark.parametrize("packing", ["concat", "best-fit", "document"])
@pytest.mark.parametrize("last", ["pad", "drop"])
def test_each_token_is_planned_once_with_room_for_its_markers(store, packing, last):
    tokens = store()
    for size, window in [(16, 7), (61, 1), (300, 50)]:
        planned = packing_of(tokens.blocks(size, packing=packing, last=last, fim=0.5, quiet=True))
        small = Packing(planned.reader, size, packing, last, None, window, fim=planned.fim)
        starts, lengths, filled = small.stretches(range(small.blocks))
        counts = np.diff(lengths.cumsum().searchsorted(filled.cumsum()), prepend=-1)
        assert (filled + 6 * counts <= size).all() and lengths.all()
        taken = np.concatenate(
            [np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        )
        assert len(set(taken)) == len(taken) == small.kept == planned.kept == tokens.lengths.sum() - small.dropped
        if last == "pad" or packing == "best-fit":
            assert not small.dropped
        if packing == "concat":
            assert (taken == np.arange(len(taken))).all() and small.dropped < size
            assert (filled + 6 * counts >= size - 14)[:-1].all()


def rows(items):
    return [item["input_ids"].tolist() for item in items]


def test_an_item_depends_only_on_the_seed_its_index_and_the_epoch(store):
    tokens = store()
    blocks = tokens.blocks(128, fim=0.5, seed=3, quiet=True)
    expected = rows(blocks)
    assert rows(blocks.__getitems__(range(len(blocks))[::-1])) == expected[::-1]
    assert rows(blocks[5::3]) == expected[5::3]
    assert rows(pickle.loads(pickle.dumps(blocks))) == rows(tokens.blocks(**options_of(blocks))) == expected
    assert rows(at_epoch(blocks, 0)) == rows(tokens.blocks(128, fim=0.5, seed=3, boundaries=True)) == expected
    assert rows(tokens.blocks(128, fim=0.5, seed=4)) != expected != rows(at_epoch(blocks, 1))
    assert rows(tokens.blocks(128, fim=0)) == rows(tokens.blocks(128))
    assert [row["input_ids"] for row in blocks.to_datasets()] == expected
    assert [row["input_ids"] for row in tokens.blocks(128, fim=0.5, seed=4).to_datasets()] != expected


def test_a_seed_gives_the_same_items_in_every_release(tmp_path):
    """Saved mixes rely on it. The vocabulary is fixed, and so small that the items can be read."""
    vocabulary = {token: number for number, token in enumerate(["a", "b", " ", "ab", "abab"])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("a", "b"), ("ab", "ab")]))
    tokenizer.add_special_tokens([".", "P", "S", "M"])
    texts = ["abab abab", "ab" * 50, "b a", "ababab ab"]
    tokens = tokenmill.tokenize(texts, tokenizer, tmp_path, eos=".")
    blocks = tokens.blocks(32, last="pad", fim=0.75, fim_tokens=list("PSM"), seed=7, quiet=True)
    items = (item for epoch in (0, 1) for item in at_epoch(blocks, epoch))
    assert ["|".join(map(tokenizer.id_to_token, item["labels"][item["labels"] >= 0])) for item in items] == [
        "P|abab| |ab|S|b|M|a|.|P|S|b|abab|abab|abab|M|abab|abab|abab|abab|ab|a",
        "abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|.",
        "P|S|a|M|b| |.|P|S|ab| |ab|M|ab|a|b|.",
        "abab| |abab|.|abab|abab|abab|abab|abab|abab|abab|abab",
        "abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|abab|.",
        "P|b| |a|S|M|.|abab|ab| |ab|.",
    ]


def test_workers_give_the_same_items(store):
    from torch.utils.data import DataLoader

    blocks = store()[::2].blocks(128, packing="best-fit", boundaries=True, fim=0.5, quiet=True)
    loader = DataLoader(blocks, batch_size=4, num_workers=2, collate_fn=tokenmill.collate)
    assert [row for batch in loader for row in batch["input_ids"].tolist()] == rows(blocks)


@pytest.mark.parametrize(
    "markers",
    [
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
        ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
    ],
)
def test_the_markers_of_each_family_are_found(store, markers):
    tokens = store(markers=markers[::-1], texts=("x",) * 20)
    pre, suf, mid, end = (*markers, "")[:4]
    forms = {f"{pre}x{suf}{mid}", f"{pre}{suf}x{mid}", f"{pre}{suf}{mid}x"}
    shown = tokens.blocks(512, last="pad", fim=1, fim_spm=0, quiet=True).show(0).splitlines()
    assert {line for line in shown if line.startswith("|")} == {f"| <s>{form}{end}</s>" for form in forms}


def test_markers_may_be_named_and_a_fourth_ends_every_example_once(store):
    tokens, tokenizer = store(markers=("<a>", "<b>", "<c>")), library_tokenizer("byte-level", ("<a>", "<b>", "<c>"))
    named = ("<c>", tokenizer.token_to_id("<a>"), "<b>", "</s>")
    blocks, eos = tokens.blocks(64, boundaries=True, fim=1, fim_tokens=named), tokenizer.token_to_id("</s>")
    assert blocks.summary["fim_tokens"] == ["<c>", "<a>", "<b>", "</s>"]
    examples = [ids for stored, ids in stretches_of(tokens, blocks) if ids != stored]
    assert examples and all(ids.index(eos) == len(ids) - 1 for ids in examples)


def test_a_document_that_has_a_marker_stays_as_it_is(store):
    tokens = store(texts=("<fim_prefix>a<fim_suffix>c<fim_middle>b",))
    blocks = tokens.blocks(32, last="pad", boundaries=True, fim=1)
    assert [stored == ids for stored, ids in stretches_of(tokens, blocks)] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fim": 50}, "a share from 0 to 1"),
        ({"fim": True}, "a share from 0 to 1"),
        ({"fim": 0.5, "fim_spm": float("nan")}, "fim_spm must be a share"),
        ({"seed": 1}, "so give fim too"),
        ({"fim": 0.5, "size": 15}, "with fim, the block size must be at least 16"),
        ({"fim": 0.5, "fim_tokens": "abc"}, "the three tokens"),
        ({"fim": 0.5, "fim_tokens": [*MARKERS[:2], "<mid>"]}, "has '<mid>', which the tokenizer"),
        ({"fim": 0.5, "fim_tokens": [*MARKERS[:2], "e"]}, "has 'e', which is a token of ordinary text"),
        ({"fim": 0.5, "fim_tokens": [*MARKERS[:2], "</s>"]}, "must differ"),
    ],
)
def test_bad_options_are_refused(store, options, message):
    with pytest.raises(UsageError, match=message):
        store().blocks(**{"size": 64} | options)


def test_without_markers_the_error_says_how_to_add_them(store, tmp_path):
    tokens = store(markers=())
    with pytest.raises(UsageError, match="has no markers") as error:
        tokens.blocks(64, fim=0.5)
    command = str(error.value).split("`")[1].replace("TOKENIZER", tokens.summary["tokenizer"])
    run(*shlex.split(command.replace("DIR", str(tmp_path / "new")))[1:])
    tokens = tokenmill.tokenize(iter(documents()), tmp_path / "new", tmp_path / "tokens", eos="</s>")
    assert isinstance(tokens.blocks(64, fim=0.5), Blocks)

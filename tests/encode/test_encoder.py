import json
import random
from functools import cache

import numpy as np
import pytest
from support import pipelines as p
from support import real
from support.pipelines import json_of
from support.text import every_character, messy_documents, messy_text, stdlib_documents

import tokenmill
from tokenmill.corpus.corpus import as_corpus, shards_of
from tokenmill.encode.encoder import Encoder
from tokenmill.spec.models import BYTE_TOKENS
from tokenmill.spec.presets import PRESETS
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings

PUBLISHED = [real.GPT2, real.SMOLLM2, real.T5, real.XLMR, real.BERT_CASED, real.BERT_UNCASED, "real-mistral"]
EVERY_TOKENIZER = [*PUBLISHED, *PRESETS]


@cache
def spec_named(name):
    if name in PRESETS:
        documents = [*stdlib_documents(200_000), *messy_documents(0, 500)]
        return json_of(tokenmill.train(documents, like=name, vocab_size=2000, quiet=True))
    path = real.mistral_folder() / "tokenizer.json" if name == "real-mistral" else real.hub_file(name)
    return json.loads(p.in_library(json.loads(path.read_bytes())).to_str())


@cache
def pair_named(name):
    return Encoder(p.typed(spec_named(name)), parse_special=True), p.in_library(spec_named(name))


def assert_same_ids(encoder, library, documents, context=None):
    for document, ours, theirs in zip(
        documents, p.our_ids(encoder, documents), p.library_ids(library, documents), strict=True
    ):
        if ours != theirs:
            at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
            pytest.fail(f"{document[:300]!r} at {at}: {ours[at : at + 9]} != {theirs[at : at + 9]} {context or ''}")


def specials_of(spec):
    return {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}


def ids_in_fragments(encoder, documents, batch_bytes):
    """Each document's ids, and the number of cuts inside documents."""
    [shard] = shards_of(as_corpus(documents))
    batches = [chunk.parse() for chunk in encoder.chunks(shard, batch_bytes)]
    results = []
    for batch in batches:
        encoded = encoder.encode(batch)
        parts = [part.tolist() for part in np.split(encoded.ids, encoded.lengths.cumsum()[:-1])]
        if batch.continued:
            results[-1] += parts.pop(0)
        results += parts
    return results, sum(batch.continues for batch in batches)


@pytest.mark.kernels
@pytest.mark.parametrize("name", EVERY_TOKENIZER)
def test_generated_text_and_long_runs(name):
    runs = [piece * count + end for piece in " 7a\n中" for count in (15, 16, 17, 1025, 5000) for end in ("", "b")]
    documents = [*messy_documents(7, 600, list(specials_of(spec_named(name)))[:4]), *stdlib_documents(50_000), *runs]
    for _ in ("encoded", "cached"):
        assert_same_ids(*pair_named(name), documents)


@pytest.mark.parametrize("name", EVERY_TOKENIZER)
def test_every_code_point(name):
    characters = every_character()
    # Assigned characters come between letters, digits and spaces; the empty planes come one after another.
    rich = [character for character in characters if character.isprintable() and ord(character) < 0x3400]
    contexts = [f"a{character}1 {character}'s{character}\u0323\n" for character in rich]
    documents = ["".join(part[at : at + 50]) for part in (characters, contexts) for at in range(0, len(part), 50)]
    assert_same_ids(*pair_named(name), documents)


@pytest.mark.kernels
@pytest.mark.parametrize("name", EVERY_TOKENIZER)
def test_documents_cut_across_batches(name):
    rng, specials = random.Random(11), tuple(specials_of(spec_named(name)))[:2]
    documents = [" ".join(messy_text(rng, 6, specials) for _ in range(700)), "", "short", *stdlib_documents(15_000)]
    encoder, library = pair_named(name)
    ids, cuts = ids_in_fragments(encoder, documents, 200)
    assert ids == p.library_ids(library, documents)
    assert cuts > 30


@pytest.mark.kernels
@pytest.mark.parametrize("name", [real.GPT2, real.BERT_UNCASED, "real-mistral", "llama3", "o200k"])
@pytest.mark.parametrize("marks", ["。、\uff0c", '",.:;', "+-"])
def test_a_document_without_whitespace_is_cut_at_punctuation(name, marks):
    rng = random.Random(12)
    documents = ["".join(rng.choices(["中", "文字", "カー", "a", "The", "'s", "12", *marks], k=5000))]
    encoder, library = pair_named(name)
    ids, cuts = ids_in_fragments(encoder, documents, 400)
    assert ids == p.library_ids(library, documents)
    assert cuts > 10


@pytest.mark.parametrize("name", EVERY_TOKENIZER)
def test_no_special_id_arises_from_text(name):
    spec = spec_named(name)
    specials, model = specials_of(spec), spec["model"]
    fullwidth = ["".join(chr(ord(character) + 0xFEE0) for character in special) for special in specials]
    encoded = Encoder(p.typed(spec)).encode(Batch(Strings.of([f"a {special}b{special}" for special in specials])))
    assert encoded.special_spellings.sum() == 2 * len(specials)
    ids = {
        *encoded.ids.tolist(),
        *Encoder(p.typed(spec)).encode(Batch(Strings.of([*specials, *fullwidth]))).ids.tolist(),
    }
    assert ids & set(specials.values()) <= {model.get("unk_id", specials.get(model.get("unk_token")))}


def random_bpe(rng):
    """A small model with any mix of flags, whose merges may be in an order that no trainer would give."""
    prefix, suffix = rng.choice(["", "", "", "##"]), rng.choice(["", "", "", "</w>"])
    letters = rng.sample("abes' ▁\n中é1", 8)
    tokens = list(dict.fromkeys(start + x + end for x in letters for start in ("", prefix) for end in ("", suffix)))
    bytes_known = rng.choice([(), BYTE_TOKENS, BYTE_TOKENS[:0xC4]])
    tokens += ["<unk>", *bytes_known]
    pool, merges = tokens if rng.random() < 0.2 else tokens[: tokens.index("<unk>")], []
    for _ in range(80):
        left, right = rng.choice(pool[:40] + pool[-20:]), rng.choice(pool[:40] + pool[-20:])
        if right.startswith(prefix) and [left, right] not in merges and len(left + right) < 20:
            merges.append([left, right])
            pool = [*pool, left + right[len(prefix) :]]
    if rng.random() < 0.3:
        rng.shuffle(merges)
    return {
        "type": "BPE",
        "vocab": {token: index for index, token in enumerate(dict.fromkeys([*tokens, *pool, "the", "▁fox"]))},
        "merges": merges,
        "continuing_subword_prefix": prefix,
        "end_of_word_suffix": suffix,
        "unk_token": rng.choice([None, "<unk>"]),
        **{flag: rng.random() < 0.5 for flag in ("fuse_unk", "byte_fallback", "ignore_merges")},
    }


@pytest.mark.kernels
def test_random_models_pipelines_and_added_tokens():
    rng = random.Random(13)
    for seed in range(300):
        contents = rng.sample(
            ["<s>", "<s>>", "the", "The", "a b", "中", "'s", "▁x", "é", "42", "x\n"], rng.randint(0, 4)
        )
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        added = [p.added(content, **{flag: rng.random() < 0.4 for flag in flags}) for content in contents]
        components = p.random_components(rng) if seed % 2 else rng.choice(list(p.FAMILIES.values()))
        try:
            spec = p.make_spec(*components, added, random_bpe(rng))
        except Exception as error:  # Two tokens with one normal form, or one with none.
            assert "added" in str(error).lower() or "pattern" in str(error).lower() or "duplicate" in str(error).lower()
            continue
        encoder, library = Encoder(p.typed(spec), parse_special=True), p.in_library(spec)
        documents = messy_documents(seed, 25, [*contents, *"abes "])
        assert_same_ids(encoder, library, documents, (components, added))
        long = [" ".join(documents)]
        assert ids_in_fragments(encoder, long, 100)[0] == p.library_ids(library, long), (components, added)


@pytest.mark.kernels
def test_an_added_token_inside_whitespace_that_another_strips():
    added = [p.added("<s>", rstrip=True), p.added("\t")]
    spec = p.make_spec(*p.FAMILIES["gpt2"], added, spec_named("gpt2")["model"])
    assert_same_ids(Encoder(p.typed(spec)), p.in_library(spec), ["a<s> \t  b<s> \t", "<s>\t\t <s>  c"])


@pytest.mark.kernels
def test_a_whitespace_token_that_strips_both_ways_takes_its_whole_run():
    added = [p.added("\n", lstrip=True, rstrip=True)]
    spec = p.make_spec(*p.FAMILIES["gpt2"], added, spec_named("gpt2")["model"])
    assert_same_ids(Encoder(p.typed(spec)), p.in_library(spec), ["a\n\n", "a \n \n\n b\nc", "\n\n\n"])


@pytest.mark.kernels
def test_a_special_token_that_merges_would_make_stays_text():
    model = {"type": "BPE", "vocab": {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4}, "merges": [["<", "s"], ["<s", ">"]]}
    for ignore_merges in (False, True):
        spec = p.make_spec(None, None, [p.added("<s>", special=True)], {**model, "ignore_merges": ignore_merges})
        assert p.our_ids(Encoder(p.typed(spec)), ["<s>"]) == [[3, 2]]
        assert p.our_ids(Encoder(p.typed(spec), parse_special=True), ["<s>"]) == [[4]]


def test_a_character_that_the_tokenizer_drops_is_reported(capsys):
    spec = p.make_spec(model={"type": "BPE", "vocab": {"a": 0}, "merges": []})
    assert p.our_ids(Encoder(p.typed(spec)), ["a中a"]) == [[0, 0]]
    assert "U+4E2D," in capsys.readouterr().err
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    assert p.our_ids(Encoder(p.typed(spec | {"pre_tokenizer": byte_level})), ["a\x13"]) == [[0]]
    assert "the byte 0x13" in capsys.readouterr().err


@pytest.mark.kernels
def test_two_tokens_with_one_id():
    spec = {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 1, "ab": 2}, "merges": [["a", "b"]]}}
    assert p.our_ids(Encoder(p.typed(spec)), ["ab", "acb"]) == p.library_ids(p.in_library(spec), ["ab", "acb"])
    assert p.our_ids(Encoder(p.typed(spec)), ["ab"]) == [[2]]


@pytest.mark.kernels
def test_an_unknown_token_that_the_vocabulary_lacks_fails_as_in_the_library():
    spec = {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [], "unk_token": "<unk>"}}
    assert p.our_ids(Encoder(p.typed(spec)), ["aa"]) == [[0, 0]]
    with pytest.raises(Exception, match="<unk>"):
        p.library_ids(p.in_library(spec), ["a中"])
    with pytest.raises(tokenmill.TokenmillError, match=r"U\+4E2D.*'<unk>'"):
        p.our_ids(Encoder(p.typed(spec)), ["a中"])


@pytest.mark.kernels
def test_wordlevel():
    base = p.make_spec(None, {"type": "Whitespace"}, [p.added("[UNK]", special=True)])
    base["model"] = {"type": "WordLevel", "vocab": {"[UNK]": 0}, "unk_token": "[UNK]"}
    spec = json_of(tokenmill.train(["b a c b a b d"], like=p.in_library(base), vocab_size=4, quiet=True))
    assert spec["model"]["vocab"] == {"[UNK]": 0, "b": 1, "a": 2, "c": 3}
    assert_same_ids(Encoder(p.typed(spec), parse_special=True), p.in_library(spec), messy_documents(1, 100, "abcd"))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_a_cache_that_keeps_filling_up_changes_nothing(dtype):
    rng = random.Random(17)
    words = ["".join(rng.choices("abcdefgh", k=rng.choice([3, 6, 14, 15, 16, 40, 900]))) for _ in range(12_000)]
    documents = [" ".join(rng.choices(words, k=rng.choice([0, 3, 3000]))) for _ in range(20)]
    encoder = Encoder(p.typed(spec_named("gpt2")), prefix=[1, 2], suffix=[3], dtype=dtype, cache_bytes=0)
    expected = [[1, 2, *ids, 3] if ids else [] for ids in p.library_ids(pair_named("gpt2")[1], documents)]
    assert p.our_ids(encoder, documents) == expected


@pytest.mark.kernels
def test_a_batch_larger_than_one_round_of_the_cache():
    encoder, library = pair_named("gpt2")
    [unit] = p.library_ids(library, [" qzx\n"])
    assert p.our_ids(encoder, [" qzx\n" * 700_000, "", " qzx\n"]) == [unit * 700_000, [], unit]

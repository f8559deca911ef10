"""Decoding on the kernel gives the library's text, for any ids."""

import json
import random
import tracemalloc

import numpy as np
import pytest
import tokenizers
from support import pipelines as p
from support import real

from tokenmill import Tokenizer, TokenmillError
from tokenmill.encode.decoder import BUFFERED_IDS, Decoder
from tokenmill.execution.compiling import prepare
from tokenmill.spec.steps import BYTE_CHARACTERS

pytestmark = pytest.mark.kernels

TOKENS = [
    *("a", "▁", "▁a▁b", "##", "##b", ".", "n't", "do not", "' ", " ", "é中", "Ġ中", "a\0", "a</w>"),
    *("x" * 40, "y" * 15, "z" * 16, "<0x+A>", "<0xzz>"),
    *(f"<0x{byte:02X}>" for byte in b" a\xc3\xa9\xe4\xff"),
    *(BYTE_CHARACTERS[byte] for byte in b" \x80\x90\xa0\xbf\xc0\xc3\xe0\xed\xf0\xf4"),
]
FALLBACK, FUSE, SPACES = {"type": "ByteFallback"}, {"type": "Fuse"}, p.replace("▁", " ")
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
ON_KERNEL = [
    *([p.metaspace(scheme)] for scheme in ("always", "first", "never")),
    *([{"type": "WordPiece", "prefix": "##", "cleanup": cleanup}] for cleanup in (True, False)),
    *([], None, [p.byte_level()], [SPACES, p.byte_level(), FUSE, STRIP]),
    *([SPACES, FALLBACK], [SPACES, FALLBACK, FUSE], [SPACES, FALLBACK, FUSE, STRIP]),
]
IN_LIBRARY = [
    *([p.replace("▁", ""), FALLBACK], [p.metaspace(), FUSE, STRIP], [FALLBACK, p.metaspace()], [SPACES, STRIP]),
    *([FUSE, p.replace("aa", "b")], [p.replace("a+", "b", kind="Regex")], [{"type": "BPEDecoder", "suffix": "</w>"}]),
]


@pytest.fixture(autouse=True)
def compiled():
    prepare(Decoder)


def assert_same_text(library, sequences):
    """Returns the share of `sequences` that the kernel decoded."""
    tokenizer = Tokenizer.load(library)
    for skip in (False, True):
        expected = [library.decode(ids, skip_special_tokens=skip) for ids in sequences]
        assert tokenizer.decode_batch(sequences, skip) == expected
        assert [tokenizer.decode(np.array(ids, np.uint32).repeat(2)[::2], skip) for ids in sequences] == expected
    decoder = tokenizer._encoders.decoder.poll(10**9)
    return np.mean([bool(decoder) and decoder.decode(ids, False) is not None for ids in sequences])


@pytest.mark.parametrize("steps", ON_KERNEL + IN_LIBRARY)
def test_any_decoder_on_any_ids(steps):
    added = [p.added("<s>", special=True), p.added("A b", normalized=True), p.added("Z", normalized=True, special=True)]
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(TOKENS)}, "merges": []}
    spec = p.make_spec({"type": "Lowercase"}, None, added, model)
    library = p.in_library(spec | {"decoder": None if steps is None else p.sequence("decoders", *steps)})
    rng, ids = random.Random(0), range(library.get_vocab_size())
    sequences = [[0, *rng.choices(ids, k=5)] for _ in range(500)]
    if steps != IN_LIBRARY[-1]:  # It panics if no token is left.
        sequences += [rng.choices(ids, k=count % 5) for count in range(1500)]
    sequences += [[TOKENS.index("x" * 40)] * count for count in (BUFFERED_IDS // 2, BUFFERED_IDS + 1)]
    share = assert_same_text(library, sequences)
    assert share > 0.5 if steps in ON_KERNEL else share == 0


@pytest.mark.parametrize("name", [real.GPT2, real.T5, real.BERT_UNCASED, "mistral"])
def test_every_token_of_published_tokenizers(name):
    path = real.mistral_folder() / "tokenizer.json" if name == "mistral" else real.hub_file(name)
    library = tokenizers.Tokenizer.from_file(str(path))
    ids = np.random.default_rng(0).permutation(library.get_vocab_size())
    assert assert_same_text(library, [part.tolist() for part in np.array_split(ids, 3000)]) > 0.9


def test_an_id_in_a_gap_of_the_vocabulary_is_refused():
    tokenizer = Tokenizer.load(
        p.in_library(p.make_spec(model={"type": "BPE", "vocab": {"a": 0, "b": 2}, "merges": []}))
    )
    assert tokenizer.decode([2, 0]) == "b a"
    with pytest.raises(TokenmillError, match="no id 1"):
        tokenizer.decode([0, 1])


def test_a_vocabulary_with_a_huge_gap_needs_no_huge_table(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0, "b": 10**7}, "unk_token": "a"}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(p.make_spec(model=model)))
    tokenizer = Tokenizer.load(path)
    tracemalloc.start()
    try:
        assert tokenizer.decode([10**7, 0]) == "b a"
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()

"""Pruning, against the `tokenizers` library and a naive leaf pruner."""

import json
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
from support.command import run, summary_of, write_jsonl
from support.real import BERT_UNCASED, GPT2, T5, hub_file, mistral_folder
from support.retraining import TEXTS, UNSEEN, code_lines, library_ids, library_tokenizer, own_ids, read_json
from support.retraining import russian_documents as russian
from support.words import as_arrays, random_words

import tokenmill
from tokenmill import Corpus, Tokenizer, TokenmillError
from tokenmill.models.bpe.train import prune as prune_bpe
from tokenmill.spec.models import Bpe, number_tokens
from tokenmill.spec.spec import Spec
from tokenmill.tokenizer.tokenizer import get_definition, get_spec

BASES = {"GPT-2": lambda: hub_file(GPT2), "T5": lambda: hub_file(T5), "BERT": lambda: hub_file(BERT_UNCASED)}
BASES["Mistral"] = mistral_folder


@cache
def base(name):
    return Tokenizer.load(BASES[name]())


@cache
def pruned(name, size):
    return tokenmill.prune(code_lines(), base(name), vocab_size=size, quiet=True)


@pytest.mark.parametrize("size", [1000, 6000], ids=["fewer than are used", "more"])
@pytest.mark.parametrize("name", BASES)
def test_the_kept_tokens_are_as_before(name, size, tmp_path):
    old, new = base(name), pruned(name, size)
    new.save(tmp_path)
    old_ids, reference = read_json(tmp_path / "old_ids.json")["old_ids"], library_tokenizer(tmp_path)
    assert new.vocab_size == reference.get_vocab_size() == len(old_ids) == size
    assert old_ids == sorted(set(old_ids)) == list(get_definition(Tokenizer.load(tmp_path)).old_ids)
    assert list(map(new.id_to_token, range(size))) == list(map(old.id_to_token, old_ids))
    assert new.summary["special_tokens"].keys() == old.summary["special_tokens"].keys()
    assert [old_ids[index] for index in reference.encode("").ids] == get_spec(old).in_library().encode("").ids

    texts, kept = [*code_lines()[::5], *TEXTS], set(old_ids)
    assert own_ids(new, texts) == library_ids(reference, texts)
    same = [pair for pair in zip(own_ids(old, texts), own_ids(new, texts), strict=True) if kept.issuperset(pair[0])]
    assert len(same) > 100
    assert all([old_ids[index] for index in after] == before for before, after in same)
    unknown = [sum(ids.count(at) for ids in own_ids(each, code_lines())) for each, at in _unknowns(old, new)]
    assert len(set(unknown)) <= 1


def _unknowns(*tokenizers):
    return [(each, index) for each in tokenizers for index in get_spec(each).model.unknown_ids]


@pytest.mark.parametrize("size", [1000, 6000])
@pytest.mark.parametrize("name", ["GPT-2", "Mistral", "T5"])
def test_every_kept_token_is_reachable(name, size):
    spec = get_spec(pruned(name, size))
    tokenize = spec.in_library().model.tokenize
    learned = [token for token in spec.ids if token not in spec.added and not token.startswith("<0x")]
    assert [token for token in learned if [piece.value for piece in tokenize(token)] != [token]] == []


def test_placeholders_and_continuations_that_bert_never_uses_go():
    assert not get_spec(pruned("BERT", 6000)).ids.keys() & {"[unused0]", "##,", "##中"}


@pytest.mark.parametrize("name", ["GPT-2", "Mistral"])
def test_any_text_still_encodes(name):
    new = pruned(name, 1000)
    assert new.decode(new.encode(f"{UNSEEN} Привет")) == f"{UNSEEN} Привет"


@pytest.mark.parametrize("name", BASES)
def test_it_beats_keeping_the_first_ids(name):
    spec, text = get_spec(base(name)), "".join(code_lines())
    if name == "BERT":  # Its first thousand ids are placeholders, and its letters come next.
        first = [*range(100, 104), *range(999, 1100), *range(1996, 2500)]
        first += [index for token, index in spec.ids.items() if len(token) == 3 and token.isascii() and index > 2500]
    else:
        first = range(1000)
    naive = Spec(spec.model.only(sorted(first)[:1000]), spec.normalizer, spec.pre_tokenizer).in_library()
    assert len(pruned(name, 1000).encode(text)) < 0.9 * len(naive.encode(text).ids)


def merged_by_hand(word, ranks):
    """The tokens that are made on the way to the encoding of `word`, each with its halves."""
    parts, made = list(word), []
    while found := [(ranks[pair], at) for at in range(len(parts) - 1) if (pair := (*parts[at : at + 2],)) in ranks]:
        at = min(found)[1]
        made.append(("".join(parts[at : at + 2]), parts[at : at + 2]))
        parts[at : at + 2] = [made[-1][0]]
    return made


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(20))
def test_leaf_pruning_against_a_naive_one(seed):
    """The merges are in no order, and a token may have several, so some tokens cannot be reached."""
    rng, tokens = random.Random(seed), list("abc")
    for _ in range(60):
        tokens = list(dict.fromkeys([*tokens, (rng.choice(tokens) + rng.choice(tokens))[:6]]))
    pairs = [(left, right) for left in tokens for right in tokens if left + right in tokens]
    ranks = number_tokens(rng.sample(pairs, len(pairs) * 3 // 4))
    counted = Counter(word for word in random_words(rng, "abc", 200, 9) if word)
    halves = {token: made[-1][1] for token in tokens if (made := merged_by_hand(token, ranks)) and made[-1][0] == token}
    made = Counter(token for word in counted.elements() for token, _ in merged_by_hand(word, ranks))
    size, cost = 3 + len(halves) // 2, 0
    while len(halves) + 3 > size:
        leaf = min(halves.keys() - {part for parts in halves.values() for part in parts}, key=made.__getitem__)
        cost += made[leaf]
        del halves[leaf]

    model = Bpe(vocab=number_tokens(tokens), merges=list(map(list, ranks)))
    small = model.only(prune_bpe(model, *as_arrays(counted), np.arange(len(tokens)) < 3, size, 2).tolist())
    assert len(small.vocab) == size
    assert sum(count for token, count in made.items() if token not in small.vocab) == cost
    left = number_tokens(list(map(tuple, small.merges)))
    assert all(merged_by_hand(token, left)[-1][0] == token for token in small.vocab if len(token) > 1)


def test_counts_and_weights(tmp_path):
    code, other = list(code_lines()), russian(0, 200)
    old = tokenmill.train(code + other, vocab_size=3000, quiet=True)
    options = {"vocab_size": 700, "quiet": True}
    counts = tokenmill.count(code + other, like=old, quiet=True)
    whole = tokenmill.prune(code + other, old, threads=1, **options)
    assert get_spec(tokenmill.prune(counts, old, **options)) == get_spec(whole)
    sources = write_jsonl(tmp_path / "code.jsonl", code), write_jsonl(tmp_path / "other.jsonl", other)
    lengths = [
        len(tokenmill.prune(Corpus(*sources), old, weights=weights, **options).encode(" ".join(russian(1, 20))))
        for weights in ([1, 99], [99, 1])
    ]
    assert lengths[0] < 0.8 * lengths[1]


def test_the_command_renumbers_added_tokens_and_padding(tmp_path):
    import transformers

    library = library_tokenizer(hub_file(GPT2))
    library.add_special_tokens(["<pad>"])
    library.add_tokens(["a phrase"])
    library.enable_padding(pad_id=50257, pad_token="<pad>")
    library.save(str(tmp_path / "old.json"))
    corpus = write_jsonl(tmp_path / "corpus.jsonl", code_lines())
    command = "prune", corpus, "--tokenizer", tmp_path / "old.json", "--vocab-size", 500, "-o", tmp_path / "new"
    summary = summary_of(*command)
    assert summary["special_tokens"] == {"<|endoftext|>": 497, "<pad>": 498}
    assert (summary["vocab_size"], summary["pruned_from"]) == (500, 50259)
    assert json.loads((tmp_path / "new/tokenizer.json").read_text())["padding"]["pad_id"] == 498
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "new")("a phrase")["input_ids"] == [499]
    assert "already holds a tokenizer" in run(*command, status=1).stderr


def test_lost_characters_are_reported(capsys):
    tokenmill.prune(code_lines(), base("BERT"), vocab_size=1000)
    assert "characters that the corpus lacks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("GPT-2", 256, "raise --vocab-size to at least 257"),
        ("GPT-2", 50257, "has 50,257 tokens already"),
        ("BERT", 30000, r"only [\d,]+ tokens .* can be reached"),
        ("T5", 120, "raise --vocab-size to at least"),
    ],
)
def test_an_impossible_size(name, size, message):
    with pytest.raises(TokenmillError, match=message):
        tokenmill.prune(code_lines(), base(name), vocab_size=size, quiet=True)

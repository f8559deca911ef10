import pytest
import tokenizers
from support.real import BERT_CASED, GPT2, T5, hub_file, mistral_folder
from support.retraining import (
    TEXTS,
    ids_in_tokenizers_1,
    library_ids,
    library_tokenizer,
    own_ids,
    read_json,
    russian_documents,
)
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.tokenizer.tokenizer import files_of

pytestmark = pytest.mark.kernels

ADD = 2000
HELD_OUT = russian_documents(seed=2, count=50)
SOURCES = {
    "gpt2": lambda: hub_file(GPT2),
    "mistral": mistral_folder,
    "bert": lambda: hub_file(BERT_CASED),
    "t5": lambda: hub_file(T5),
}


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """For each family: the old tokenizer, with added tokens outside its model, the new one, and its folder."""
    made = {}
    for name, source in SOURCES.items():
        old, folder = library_tokenizer(source()), tmp_path_factory.mktemp(name)
        old.add_special_tokens(["<|tool|>"])
        old.add_tokens([tokenizers.AddedToken("<plain>", normalized=False)])
        tokenmill.extend(russian_documents(seed=1, count=1500), old, add=ADD, output=folder, quiet=True)
        made[name] = old, library_tokenizer(folder), folder
    return made


@pytest.mark.parametrize("name", SOURCES)
def test_old_ids_stay(extended, name):
    old, new, _ = extended[name]
    assert new.get_vocab().items() >= old.get_vocab().items()
    assert sorted(new.get_vocab().values()) == list(range(old.get_vocab_size() + ADD))
    assert new.get_added_tokens_decoder() == old.get_added_tokens_decoder()
    english = f"{TEXTS[0]}<|tool|> and <plain>"
    assert new.encode(english).ids == old.encode(english).ids


@pytest.mark.parametrize("name", SOURCES)
def test_held_out_russian_needs_far_fewer_tokens_and_round_trips(extended, name):
    old, new, folder = extended[name]
    tokenizer = Tokenizer.load(folder)
    ids = own_ids(tokenizer, HELD_OUT)
    assert ids == library_ids(new, HELD_OUT)
    assert sum(map(len, ids)) < 0.7 * sum(map(len, library_ids(old, HELD_OUT)))
    assert list(map(tokenizer.decode, ids)) == HELD_OUT


def test_the_folders_give_the_same_ids_in_transformers_and_tokenizers_1(extended):
    texts = [*TEXTS, *HELD_OUT[:5], "a<|tool|>b<plain>"]
    expected = [[new.encode(text).ids for text in texts] for _, new, _ in extended.values()]
    folders = [folder for _, _, folder in extended.values()]
    assert [AutoTokenizer.from_pretrained(folder)(texts).input_ids for folder in folders] == expected
    assert ids_in_tokenizers_1([folder / "tokenizer.json" for folder in folders], texts) == expected


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_every_new_bpe_token_is_reachable(extended, name):
    old, new, _ = extended[name]
    for index in range(old.get_vocab_size(), new.get_vocab_size()):
        assert [token.id for token in new.model.tokenize(new.id_to_token(index))] == [index]


@pytest.mark.parametrize("name", SOURCES)
def test_the_pieces_of_a_new_token_spell_it(extended, name):
    old, new, folder = extended[name]
    listed = read_json(folder / "new_tokens.json")["tokens"]
    assert [entry["id"] for entry in listed] == list(range(old.get_vocab_size(), new.get_vocab_size()))
    spelled = 0
    for entry in listed:
        assert entry["token"] == new.id_to_token(entry["id"])
        pieces = [old.id_to_token(index) for index in entry["pieces"]]
        assert pieces and None not in pieces
        if not {"<unk>", "[UNK]"} & set(pieces):
            assert old.decoder.decode(["x", *pieces]) == old.decoder.decode(["x", entry["token"]])
            spelled += 1
    assert spelled > 100
    assert files_of(Tokenizer.load(folder))["new_tokens.json"] == (folder / "new_tokens.json").read_bytes()


def test_the_new_embeddings_start_from_the_listed_pieces(extended):
    old, new, folder = extended["gpt2"]
    model = GPT2LMHeadModel(GPT2Config(vocab_size=old.get_vocab_size(), n_embd=4, n_head=1, n_layer=1))
    before = model.get_input_embeddings().weight.detach().clone()
    tokenmill.transplant(model, old, folder)
    last = read_json(folder / "new_tokens.json")["tokens"][-1]
    after = model.get_input_embeddings().weight
    assert len(after) == new.get_vocab_size() and after[: len(before)].equal(before)
    assert after[-1].allclose(before[last["pieces"]].mean(dim=0))


def test_a_character_that_fell_back_to_bytes_has_them_as_pieces(tmp_path):
    tokenmill.extend(["𓀀𓀁 " * 50], mistral_folder(), add=2, output=tmp_path, quiet=True)
    first = read_json(tmp_path / "new_tokens.json")["tokens"][0]
    assert first == {"id": 32000, "token": "𓀀", "pieces": [3 + byte for byte in "𓀀".encode()]}


def test_what_cannot_be_extended():
    with pytest.raises(TokenmillError, match="add must be"):
        tokenmill.extend(["text"], hub_file(GPT2), add=0)
    with pytest.raises(TokenmillError, match="WordLevel"):
        tokenmill.extend(["text"], tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?")), add=1)

import json
import pickle

import pytest
import tokenizers
from support import pipelines as p
from support.pipelines import json_of
from support.real import SMOLLM2, hub_file
from support.retraining import (
    TEXTS,
    UNSEEN,
    code_lines,
    ids_in_tokenizers_1,
    library_ids,
    library_tokenizer,
    own_ids,
    read_json,
    russian_documents,
)
from tokenizers import AddedToken, models, pre_tokenizers, processors
from transformers import AutoTokenizer

import tokenmill
from tokenmill import Tokenizer, TokenmillError, progress
from tokenmill.errors import UsageError
from tokenmill.spec.models import BYTE_TOKENS
from tokenmill.spec.presets import PRESETS
from tokenmill.tokenizer.tokenizer import files_of
from tokenmill.training.base import load_base

pytestmark = pytest.mark.kernels

SIZE = 700


def train(corpus=None, **options):
    return tokenmill.train(code_lines() if corpus is None else corpus, **{"vocab_size": SIZE, "quiet": True} | options)


def unread():
    pytest.fail("the corpus was read")
    yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("presets")
    for name in PRESETS:
        train(like=name, special=["<extra>"], output=root / name)
    return {name: root / name for name in PRESETS}


@pytest.mark.parametrize("name", PRESETS)
def test_a_saved_folder_gives_the_same_ids_everywhere(folders, name):
    texts = [*TEXTS, "a<extra>b"]
    ours, reference = Tokenizer.load(folders[name]), library_tokenizer(folders[name])
    auto = AutoTokenizer.from_pretrained(folders[name])
    assert ours.vocab_size == reference.get_vocab_size() == len(auto) == SIZE
    assert own_ids(ours, texts) == library_ids(reference, texts) == auto(texts, add_special_tokens=False).input_ids
    assert auto(texts).input_ids == [encoding.ids for encoding in reference.encode_batch(texts)]
    assert set(auto.all_special_tokens) >= {"<extra>", auto.eos_token or auto.sep_token}


def test_saved_folders_give_the_same_ids_in_tokenizers_1(folders):
    files = [folder / "tokenizer.json" for folder in folders.values()]
    expected = [[library_tokenizer(file).encode(text).ids for text in TEXTS] for file in files]
    assert ids_in_tokenizers_1(files, TEXTS) == expected


@pytest.mark.parametrize("name", ["llama3", "gpt2", "o200k", "qwen2", "llama2", "mistral", "gemma"])
def test_bpe_presets_round_trip_what_they_never_saw(folders, name):
    tokenizer = Tokenizer.load(folders[name])
    assert tokenizer.decode(tokenizer.encode(UNSEEN + "\0\t\r\n")) == UNSEEN + "\0\t\r\n"


def test_byte_tokens_follow_the_added_ones_as_ordinary_tokens(folders):
    spec = read_json(folders["mistral"] / "tokenizer.json")
    assert list(spec["model"]["vocab"])[:260] == ["<unk>", "<s>", "</s>", "<extra>", *BYTE_TOKENS]
    assert len(spec["added_tokens"]) == 4


@pytest.mark.parametrize("name", ["mistral", "bert", "unigram"])
def test_saved_files_do_not_depend_on_threads_or_memory(folders, name):
    again = train(iter(code_lines()), like=name, special=["<extra>"], threads=1, memory="500M")
    assert files_of(again) == {path.name: path.read_bytes() for path in folders[name].iterdir()}
    assert again.summary == Tokenizer.load(folders[name]).summary == pickle.loads(pickle.dumps(again)).summary


def test_an_edited_tokenizer_loses_its_history(tmp_path):
    made = train(output=tmp_path)
    reference = library_tokenizer(tmp_path)
    reference.add_tokens(["<new>"])
    reference.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer.load(tmp_path).summary.keys() < made.summary.keys()


def test_a_published_base_keeps_its_pipeline_and_configuration(tmp_path):
    folder = hub_file(SMOLLM2, "tokenizer_config.json").parent
    old, new = json_of(load_base(hub_file(SMOLLM2))), json_of(train(like=folder, output=tmp_path))
    assert {**new, "model": None} == {**old, "model": None}
    chat = [{"role": "user", "content": "Hi"}]
    before, after = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(tmp_path)
    assert after.apply_chat_template(chat, tokenize=False) == before.apply_chat_template(chat, tokenize=False)
    assert (len(after), after.eos_token, after.model_max_length) == (SIZE, before.eos_token, before.model_max_length)


def test_tokens_that_only_the_pipeline_names_are_kept(tmp_path):
    old = tokenizers.Tokenizer(models.WordPiece({"x": 0, "[UNK]": 1, "[SEP]": 2, "[CLS]": 3, "[PAD]": 4}))
    old.pre_tokenizer = pre_tokenizers.Whitespace()
    old.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 3))
    old.enable_padding(pad_id=4, length=4)
    old.add_tokens([AddedToken("self", single_word=True)])
    train(like=old, output=tmp_path)
    new = library_tokenizer(tmp_path)
    assert [new.id_to_token(index) for index in new.encode("中").ids] == ["[CLS]", "[UNK]", "[SEP]", "[PAD]"]
    assert new.get_added_tokens_decoder() == {0: AddedToken("self", single_word=True)}


def test_a_word_level_base():
    old = tokenizers.Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    old.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = train(["b a b c b a"], like=old, vocab_size=3)
    assert tokenizer.encode("a b c").tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    "options", [{"like": "qwen2"}, {"like": "mistral", "special": ["<a>"], "split": "pipeline"}, {"like": "bert"}]
)
def test_counts_bring_their_own_settings(tmp_path, options):
    counts = tokenmill.count(code_lines(), output=tmp_path / "counts.parquet", quiet=True, **options)
    direct = train(**options)
    expected = json_of(direct)
    assert files_of(train(counts)) == files_of(direct)
    assert json_of(train(counts)) == json_of(train(tmp_path / "counts.parquet")) == expected
    assert json_of(train(counts, **options)) == expected
    with pytest.raises(TokenmillError):
        train(counts, like="llama3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_size": 257}, "at least 258"),
        ({"vocab_size": 258, "like": "mistral"}, "at least 259"),
        ({"vocab_size": "32k"}, "whole number"),
        ({"vocab_size": 10**9}, "between"),
        ({"special": "<pad>"}, "as a list"),
        ({"special": [""]}, "non-empty"),
        ({"special": ["é"]}, "share its id"),
        ({"split": "words"}, "auto, pipeline"),
        ({"min_frequency": -1}, "min_frequency"),
        ({"max_token_length": 0}, "max_token_length"),
        ({"max_words": 0}, "max_words"),
        ({"threads": 0}, "threads"),
        ({"like": 3}, "expected a path"),
        ({"max_words": 2**64}, "max_words"),
        ({"vocabsize": 3}, "train has no option 'vocabsize'; did you mean 'vocab_size'.*min_frequency.*column"),
    ],
)
def test_bad_options_fail_before_any_work(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        train(unread(), output=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_output_is_checked_before_any_work(tmp_path):
    train(output=tmp_path)
    with pytest.raises(TokenmillError, match="--overwrite"):
        train(unread(), output=tmp_path)
    train(output=tmp_path, overwrite=True, vocab_size=300)
    assert Tokenizer.load(tmp_path).vocab_size == 300


def test_it_sums_up_unless_quiet(capsys):
    assert json.dumps(train().summary)
    assert capsys.readouterr() == ("", "")
    train(quiet=False)
    assert capsys.readouterr().err.splitlines()[-1] == "tokenmill: trained a BPE tokenizer of 700 tokens"


@pytest.mark.parametrize("length", [2**63, 10**30])
def test_a_huge_limit_is_no_limit(length):
    assert json_of(train(max_token_length=length)) == json_of(train())


def test_a_pipeline_whose_regex_keeps_words_together_gets_no_word_rules():
    superwords = p.in_library(p.make_spec(None, p.regex_bytes(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)")))
    russian = russian_documents(seed=1, count=100)
    auto = train(russian, like=superwords)
    assert auto.summary["rules"] is None
    assert json_of(auto) == json_of(train(russian, like=superwords, split="pipeline"))


@pytest.mark.parametrize(
    ("like", "harm"),
    [(None, "cuts them at each vowel sign"), ("bert", "deletes some"), ("o200k", None), ("mistral", None)],
)
def test_a_pipeline_that_harms_hindi_says_so(capsys, like, harm):
    train(["मुझे किताबें पढ़ना बहुत पसंद है।"] * 300 + list(code_lines()[:500]), like=like, quiet=False)
    said = [line for line in capsys.readouterr().err.splitlines() if "vowel sign" in line]
    assert [harm in line for line in said] == [True] * bool(harm)
    train([*code_lines()[:500], *TEXTS], like=like, quiet=False)
    assert "vowel sign" not in capsys.readouterr().err


def test_merging_predicts_no_time(monkeypatch):
    lines, advance = [], progress.Phase.advance

    def watch(phase, amount=1):
        advance(phase, amount)
        lines.append(phase.status(bar=False))

    monkeypatch.setattr(progress.Phase, "advance", watch)
    train()
    merging = [line for line in lines if line.startswith("merging")]
    assert merging and all(line.startswith("merging 442 pairs") and "left" not in line for line in merging)

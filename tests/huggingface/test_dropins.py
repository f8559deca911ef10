import copy
import json
import subprocess
import sys
from functools import cache

import datasets
import numpy as np
import pandas as pd
import pytest
import tokenizers
from support.pipelines import json_of
from support.real import BERT_CASED, BERT_UNCASED, GPT2, T5, hub_file, mistral_folder
from support.retraining import TEXTS, UNSEEN, code_lines, ids_in_tokenizers_1, library_tokenizer, own_ids
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast

import tokenmill
from tokenmill import TokenmillError, train_from_iterator, train_new_from_iterator
from tokenmill.errors import UsageError
from tokenmill.spec import library
from tokenmill.training.base import load_base

pytestmark = pytest.mark.kernels

SIZE = 900
FAMILIES = ["llama2", "mistral", "gemma", GPT2, "llama3", BERT_CASED, BERT_UNCASED, T5]


@cache
def published(name):
    """Llama 2, Gemma and Llama 3 are gated, so their pipelines stand round a vocabulary that is not."""
    if "/" in name:
        hub_file(name, "config.json"), hub_file(name, "tokenizer_config.json")
        return AutoTokenizer.from_pretrained(hub_file(name).parent)
    if name == "mistral":
        return AutoTokenizer.from_pretrained(mistral_folder())
    if name == "gemma":
        return GemmaTokenizer()
    base = load_base(name)
    vocabulary = library_tokenizer(mistral_folder() if name == "llama2" else hub_file(GPT2))
    model = library.describe(vocabulary)["model"]
    spec = json_of(base)
    spec = {**spec, "model": {**spec["model"], "vocab": model["vocab"], "merges": model["merges"]}}
    backend = library.load(spec)
    bos, eos = base.config.role("bos"), base.config.role("eos")
    template = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))])
    backend.post_processor = processors.Sequence([processors.ByteLevel(), template]) if name == "llama3" else template
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos)


def batches():
    """As from `load_dataset(..., streaming=True)`: no length, and one pass."""
    stream = datasets.Dataset.from_dict({"text": list(code_lines())}).to_iterable_dataset(num_shards=3)
    return (batch["text"] for batch in stream.iter(batch_size=1000))


@cache
def retrained(name):
    return train_new_from_iterator(published(name), batches(), SIZE)


def model_of(tokenizer):
    return library.describe(getattr(tokenizer, "backend_tokenizer", tokenizer))["model"]


def tokens(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_keeps_its_pipeline_and_special_tokens(name):
    old, new = published(name), retrained(name)
    assert (type(new), len(new)) == (PreTrainedTokenizerFast, SIZE)
    assert new.special_tokens_map == old.special_tokens_map
    assert list(new.added_tokens_decoder.items()) == list(enumerate(old.added_tokens_decoder.values()))
    assert tokens(new, "") == tokens(old, "")
    assert (new("a").keys(), new.padding_side) == (old("a").keys(), old.padding_side)
    before, after = (library.describe(tokenizer.backend_tokenizer) for tokenizer in (old, new))
    assert all(before[stage] == after[stage] for stage in ("normalizer", "pre_tokenizer", "decoder"))


def test_saved_folders_give_the_same_ids_everywhere(tmp_path):
    files, expected = [], []
    for index, name in enumerate(FAMILIES):
        new, folder = retrained(name), tmp_path / str(index)
        new.save_pretrained(folder)
        files.append(folder / "tokenizer.json")
        expected.append(new(TEXTS).input_ids)
        assert AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids == expected[-1]
        assert [library_tokenizer(folder).encode(text).ids for text in TEXTS] == expected[-1]
        assert own_ids(tokenmill.Tokenizer.load(folder), TEXTS) == new(TEXTS, add_special_tokens=False).input_ids
    assert ids_in_tokenizers_1(files, TEXTS) == expected


@pytest.mark.parametrize("options", [{}, {"max_token_length": 5, "min_frequency": 3, "new_special_tokens": ["<n>"]}])
def test_gpt2_gets_upstreams_vocabulary_and_merges(options):
    upstream = published(GPT2).train_new_from_iterator(batches(), SIZE, show_progress=False, **options)
    assert model_of(train_new_from_iterator(published(GPT2), batches(), SIZE, **options)) == model_of(upstream)


@pytest.mark.parametrize("name", ["llama2", "mistral", "gemma", GPT2, "llama3"])
def test_unseen_characters_round_trip(name):
    new = retrained(name)
    assert new.decode(new(UNSEEN).input_ids, skip_special_tokens=True) == UNSEEN


@pytest.mark.parametrize("name", ["llama2", "mistral", "gemma"])
def test_no_token_spans_words_unless_asked(name):
    def spanning(tokenizer):
        return [token for token in tokenizer.get_vocab() if len(token.replace("▁", " ").split()) > 1]

    assert not spanning(retrained(name))
    assert spanning(train_new_from_iterator(published(name), code_lines()[:500], 600, split="pipeline"))


def test_ids_in_a_nested_post_processor_and_in_padding_follow_their_tokens():
    old = copy.deepcopy(published("llama3"))
    old.backend_tokenizer.enable_padding(pad_id=old.eos_token_id, pad_token=old.eos_token, length=3)
    assert old.bos_token_id > SIZE
    new = train_new_from_iterator(old, batches(), SIZE)
    assert new.backend_tokenizer.encode("").ids == [new.bos_token_id, new.eos_token_id, new.eos_token_id] == [0, 1, 1]


@pytest.mark.parametrize(("name", "before"), [("mistral", "<s>"), (BERT_CASED, "[UNK]"), (T5, "<unk>"), (T5, "</s>")])
def test_a_renamed_special_leaves_no_trace(tmp_path, name, before):
    old = copy.deepcopy(published(name))
    old.chat_template = f"{before}{{{{ messages[0].content }}}}"
    new = train_new_from_iterator(old, batches(), SIZE, special_tokens_map={before: "<renamed>"})
    assert len(new) == SIZE
    assert new.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "<renamed>Hi"
    assert "<renamed>" in tokens(new, "😀") and "<renamed>" in new.special_tokens_map.values()
    new.save_pretrained(tmp_path)
    assert not [path.name for path in tmp_path.iterdir() if json.dumps(before) in path.read_text()]


@pytest.mark.parametrize("name", [GPT2, T5])
def test_added_tokens_keep_their_flags_inside_the_size(name):
    old = copy.deepcopy(published(name))
    plain, special = AddedToken("<plain>", lstrip=True), AddedToken("<new>", rstrip=True, special=True)
    old.add_tokens([plain])
    old.model_max_length, old.padding_side = 77, "left"
    new = train_new_from_iterator(old, batches(), SIZE, len(code_lines()), [special, "<last>"])
    assert list(new.added_tokens_decoder.values())[-3:] == [plain, special, AddedToken("<last>", special=True)]
    assert (len(new), new.model_max_length, new.padding_side) == (SIZE, 77, "left")
    assert {"<new>", "<last>", "<plain>"} & set(new.all_special_tokens) == {"<new>", "<last>"}


def test_a_new_name_may_bring_its_flags():
    token = AddedToken("<b>", lstrip=True, special=True)
    new = train_new_from_iterator(published("mistral"), batches(), SIZE, special_tokens_map={"<s>": token})
    assert (new.added_tokens_decoder[1], new.bos_token_id) == (token, 1)


def test_the_decoder_and_the_roles_follow_the_options():
    bert = train_new_from_iterator(published(BERT_CASED), batches(), SIZE, continuing_subword_prefix="@@")
    assert tokens(bert, "selfish")[-2].startswith("@@")
    assert bert.decode(bert("selfish").input_ids, skip_special_tokens=True) == "selfish"
    t5 = train_new_from_iterator(published(T5), batches(), SIZE, unk_token="<u>")
    assert (len(t5), t5.unk_token, t5("中").input_ids[-2]) == (SIZE, "<u>", t5.unk_token_id)


def test_a_byte_level_tokenizer_never_loses_a_byte():
    new = train_new_from_iterator(published(GPT2), batches(), SIZE, end_of_word_suffix="</w>")  # As CLIP has.
    assert (len(new), new.decode(new(UNSEEN).input_ids).replace("</w>", "")) == (SIZE, UNSEEN)
    with pytest.raises(UsageError, match="limit_alphabet"):
        train_new_from_iterator(published(GPT2), batches(), SIZE, limit_alphabet=100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_frequncy": 2}, "min_frequncy is not an option"),
        ({"shrinking_factor": 0.5}, "not an option for training a BPE"),
        ({"min_frequency": "two"}, "min_frequency cannot be"),
        ({"special_tokens_map": {"eos_token": "<e>"}}, "not an added token"),
        ({"new_special_tokens": "<e>"}, "as a list"),
    ],
)
def test_bad_options_of_train_new(options, message):
    with pytest.raises(UsageError, match=message):
        train_new_from_iterator(published("gemma"), batches(), SIZE, **options)


def blank(model=None, pre_tokenizer=None):
    tokenizer = tokenizers.Tokenizer(model or models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.Whitespace()
    return tokenizer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"special_tokens": ["<b>", AddedToken("<a>", lstrip=True)], "initial_alphabet": ["жук", "é"]},
        {"min_frequency": 40, "limit_alphabet": 30},
        *({"max_token_length": length} for length in (0, 3, 4, 7)),
    ],
)
@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)])
def test_a_bpe_trainer_gives_upstreams_tokenizer(options, splitter):
    ours, upstream = blank(None, splitter), blank(None, splitter)
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False, **options)
    assert train_from_iterator(ours, iter(code_lines()[:1000]), trainer) is None
    upstream.train_from_iterator(code_lines()[:1000], trainer)
    assert ours.to_str() == upstream.to_str()


def test_the_librarys_ready_made_tokenizers_train_in_place():
    ours, upstream = tokenizers.ByteLevelBPETokenizer(), tokenizers.ByteLevelBPETokenizer()
    with pytest.raises(UsageError, match="its own trainer"):
        train_from_iterator(ours, ["text"])
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    train_from_iterator(ours, code_lines()[:1000], trainer)
    upstream.train_from_iterator(code_lines()[:1000], vocab_size=400, min_frequency=0, show_progress=False)
    assert ours.to_str() == upstream.to_str()


def test_affixes_come_from_the_trainer():
    bpe, wordpiece = blank(), blank(models.WordPiece())
    train_from_iterator(bpe, ["ab ab"], trainers.BpeTrainer(continuing_subword_prefix="+", end_of_word_suffix="/"))
    train_from_iterator(wordpiece, ["ab ab"], trainers.WordPieceTrainer(continuing_subword_prefix="+"))
    assert bpe.encode("ab").tokens == ["ab/"]
    assert wordpiece.encode("abb c").tokens == ["ab", "+b", "[UNK]"]
    train_from_iterator(wordpiece, ["ab ab"], trainers.WordPieceTrainer(end_of_word_suffix="/"))
    assert wordpiece.get_vocab().keys() == {"[UNK]", "a", "b", "##b/", "ab/"}


def test_an_affix_that_the_trainer_erases_is_named(capsys):
    tokenizer = blank(models.BPE(end_of_word_suffix="</w>"))
    train_from_iterator(tokenizer, ["ab ab"], trainers.BpeTrainer(end_of_word_suffix="</w>"))
    assert "loses" not in capsys.readouterr().err
    train_from_iterator(tokenizer, ["ab ab"], trainers.BpeTrainer())
    assert "loses its end_of_word_suffix '</w>'" in capsys.readouterr().err
    assert tokenizer.encode("ab").tokens == ["ab"]


def test_a_unigram_trainers_options():
    def trained(**options):
        tokenizer = blank(models.Unigram(), pre_tokenizers.Metaspace())
        train_from_iterator(tokenizer, code_lines()[:1000], trainers.UnigramTrainer(vocab_size=300, **options))
        return model_of(tokenizer)

    plain = trained()
    assert (plain["unk_id"], len(plain["vocab"])) == (None, 300)
    model = trained(unk_token="¿", special_tokens=["<s>"], max_piece_length=3, initial_alphabet=["ж"])
    pieces = [piece for piece, _ in model["vocab"]]
    assert (pieces[:2], model["unk_id"], max(map(len, pieces)), "ж" in pieces) == (["¿", "<s>"], 0, 3, True)
    assert trained(unk_token="<u>", special_tokens=["<s>", "<u>"])["unk_id"] == 1
    for option in ({"shrinking_factor": 0.3}, {"n_sub_iterations": 1}, {"seed_size": 400}):
        assert trained(**option) != plain


def test_training_in_place_keeps_what_upstream_loses():
    tokenizer = library_tokenizer(mistral_folder())
    tokenizer.add_tokens(["<plain>"])
    tokenizer.encode_special_tokens = True
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<pad>", "</s>"])
    train_from_iterator(tokenizer, code_lines(), trainer, split="auto")
    added = {index: token.content for index, token in tokenizer.get_added_tokens_decoder().items()}
    assert added == dict(enumerate(["<pad>", "</s>", "<unk>", "<s>", "<plain>"]))
    assert (tokenizer.get_vocab_size(), tokenizer.encode("").ids, tokenizer.encode_special_tokens) == (600, [3], True)
    assert tokenizer.decode(tokenizer.encode(UNSEEN).ids) == UNSEEN


def test_custom_python_components():
    class Shout:
        def normalize(self, text):
            text.uppercase()

    class Commas:
        def pre_tokenize(self, text):
            text.split(lambda _, piece: piece.split(",", "removed"))

    class Dashes:
        def decode_chain(self, pieces):
            return ["-".join(pieces)]

    def custom():
        tokenizer = blank(None, pre_tokenizers.PreTokenizer.custom(Commas()))
        tokenizer.normalizer, tokenizer.decoder = (
            normalizers.Normalizer.custom(Shout()),
            decoders.Decoder.custom(Dashes()),
        )
        return tokenizer

    ours, upstream = custom(), custom()
    trainer = trainers.BpeTrainer(vocab_size=200, show_progress=False)
    train_from_iterator(ours, code_lines()[:300], trainer)
    upstream.train_from_iterator(code_lines()[:300], trainer)
    assert ours.get_vocab() == upstream.get_vocab()
    assert ours.decode(ours.encode("a,b").ids) == "A-B"


@pytest.mark.parametrize(
    "wrap",
    [
        np.array,
        lambda texts: np.array(texts, dtype=object).reshape(-1, 10),
        lambda texts: (np.array(texts[start : start + 70]) for start in range(0, len(texts), 70)),
        pd.Series,
        lambda texts: [pd.Series(texts[:9], dtype="string"), pd.array(texts[9:], dtype="string")],
        lambda texts: tokenmill.count(texts, like=blank(), split="pipeline"),
    ],
)
def test_kinds_of_iterator(wrap):
    texts, ours, plain = list(code_lines()[:300]), blank(), blank()
    train_from_iterator(ours, wrap(texts), trainers.BpeTrainer(vocab_size=200))
    train_from_iterator(plain, texts, trainers.BpeTrainer(vocab_size=200))
    assert ours.to_str() == plain.to_str()


def test_a_data_loader_with_workers_neither_warns_nor_hangs():
    program = """
import tokenizers, torch, tokenmill
texts = [f"row {number} of the table" for number in range(5000)]
vocabularies = []
for source in [texts] + [torch.utils.data.DataLoader(texts, batch_size=64, num_workers=2)] * 2:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenmill.train_from_iterator(tokenizer, source, tokenizers.trainers.BpeTrainer(vocab_size=99), threads=2)
    vocabularies.append(tokenizer.get_vocab())
assert vocabularies[0] == vocabularies[1] == vocabularies[2]
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "fork" not in done.stderr + done.stdout


@pytest.mark.parametrize(
    ("model", "trainer", "options", "message"),
    [
        (models.BPE(), trainers.UnigramTrainer(), {}, "must be a BpeTrainer"),
        (models.BPE(), trainers.BpeTrainer(), {"vocab_size": 3}, "vocab_size is not an option"),
        (models.BPE(), trainers.BpeTrainer(vocab_size=3), {}, "cannot hold"),
        (models.Unigram(), trainers.UnigramTrainer(shrinking_factor=1.0), {}, "between 0 and 1"),
    ],
)
def test_a_failure_leaves_the_tokenizer_as_it_was(tmp_path, model, trainer, options, message):
    tokenizer = blank(model)
    before = tokenizer.to_str()
    with pytest.raises(TokenmillError, match=message):
        train_from_iterator(tokenizer, ["some text"], trainer, work_dir=tmp_path, **options)
    assert tokenizer.to_str() == before

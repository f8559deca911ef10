"""tokenizer.json is the authority, and a line says where the class that the folder names would differ from it."""

import json

import pytest
import transformers
from support.real import GPT2, SMOLLM2
from support.retraining import code_lines, library_tokenizer, own_ids

import tokenmill
from tokenmill import Tokenizer
from tokenmill.spec.library import split_words
from tokenmill.tokenizer.loading import PROBES

STEPS = "Steps:\n\n1. Boil"
CLASSES = ["GPT2", "CodeGen", "Roberta", "GPTNeoX", "Cohere", "Qwen2", "Qwen3_5", "Llama"]


def test_smollm2_keeps_the_ids_of_its_file_and_says_so_on_every_run(tmp_path, capsys):
    tokenizer = Tokenizer.load(SMOLLM2)
    assert "the GPT2Tokenizer of transformers 5 does not, and splits 'Steps" in capsys.readouterr().err
    generic = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
    by_class = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    assert own_ids(tokenizer, [STEPS]) == generic([STEPS]).input_ids != by_class([STEPS]).input_ids
    for name in ("first", "from the cache"):
        tokenmill.tokenize([STEPS], SMOLLM2, tmp_path / name)
        assert capsys.readouterr().err.count("GPT2Tokenizer") == 1
    tokenizer.save(tmp_path / "saved")
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")([STEPS]).input_ids == generic([STEPS]).input_ids
    )
    Tokenizer.load(tmp_path / "saved")
    Tokenizer.load(GPT2)
    assert "transformers" not in capsys.readouterr().err


@pytest.mark.parametrize("like", ["gpt2", "qwen2", "qwen3.5", "llama2", "mistral"])
def test_the_line_appears_just_where_the_real_class_differs(like, tmp_path, capsys):
    tokenmill.train(code_lines()[:100], like=like, vocab_size=400, output=tmp_path, quiet=True)
    library = library_tokenizer(tmp_path)
    for name in CLASSES[-1:] if like in ("llama2", "mistral") else CLASSES[:-1]:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": f"{name}Tokenizer"}))
        rebuilt = transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
        Tokenizer.load(tmp_path)
        differs = any(split_words(rebuilt, text) != split_words(library, text) for text in PROBES)
        assert (f"the {name}Tokenizer of" in capsys.readouterr().err) == differs, name

import errno
import json
import os
from pathlib import Path

import pytest
from support.real import mistral_folder
from support.retraining import read_json
from transformers import AutoTokenizer

from tokenmill import Tokenizer, TokenmillError
from tokenmill.tokenizer.tokenizer import files_of
from tokenmill.training.base import load_base

FIRST, SECOND = Tokenizer(load_base("gpt2")), Tokenizer(load_base("bert"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_saving_and_loading_changes_nothing(tmp_path):
    original = Tokenizer.load(mistral_folder())
    original.save(tmp_path / "new" / "folder")
    assert contents(tmp_path / "new/folder") == files_of(original) == files_of(Tokenizer.load(tmp_path / "new/folder"))
    assert read_json(tmp_path / "new/folder/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_overwrite_is_needed_and_leaves_other_files(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    FIRST.save(tmp_path)
    with pytest.raises(TokenmillError, match="--overwrite"):
        SECOND.save(tmp_path)
    SECOND.save(tmp_path, overwrite=True)
    assert contents(tmp_path) == files_of(SECOND) | {"config.json": b"{}"}


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
def test_overwrite_refuses_what_tokenmill_did_not_write(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(TokenmillError, match="did not write"):
        FIRST.save(tmp_path, overwrite=True)
    assert contents(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize("renames", range(3))
def test_an_interrupted_save_never_opens_and_can_be_rerun(tmp_path, monkeypatch, renames):
    FIRST.save(tmp_path)
    allowed = iter(range(renames))

    def replace(path, target):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        with pytest.raises(TokenmillError, match="No space"):
            SECOND.save(tmp_path, overwrite=True)
    with pytest.raises(TokenmillError, match="unfinished"):
        Tokenizer.load(tmp_path)
    SECOND.save(tmp_path)
    assert contents(tmp_path) == files_of(SECOND)


def test_a_newer_folder_is_refused(tmp_path):
    FIRST.save(tmp_path)
    (tmp_path / "tokenmill.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(TokenmillError, match="upgrade tokenmill"):
        Tokenizer.load(tmp_path)


def test_a_place_that_cannot_be_a_folder(tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path / "file", tmp_path / "file/below", "memory://bucket/tok", ""):
        with pytest.raises(TokenmillError, match=r"not a folder|path"):
            FIRST.save(place)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5", "qwen3", "llama", "phi3"])
def test_a_model_whose_class_would_take_over_is_named(tmp_path, capsys, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    FIRST.save(tmp_path)
    warned = "PreTrainedTokenizerFast.from_pretrained" in capsys.readouterr().err
    assert warned == (AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.normalizer is not None)
    assert warned == (model_type in ("qwen2", "qwen3_5"))


def test_replacing_the_tokenizer_of_a_model_is_remarked_on(tmp_path, capsys):
    (tmp_path / "config.json").write_text("{}")
    for tokenizer, is_remarked in ((FIRST, False), (FIRST, False), (SECOND, True)):
        tokenizer.save(tmp_path, overwrite=True)
        assert ("transplant it" in capsys.readouterr().err) == is_remarked

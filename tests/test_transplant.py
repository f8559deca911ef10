"""Refitting real and tiny `transformers` models."""

import sys
from functools import cache

import pytest
import torch
import transformers
from support.command import run
from support.retraining import code_lines, own_ids, russian_documents

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.tokenizer.tokenizer import definition_of, spec_of

DISTILGPT2 = "distilbert/distilgpt2"
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
TINY = {
    "untied": ("LlamaForCausalLM", LAYERS | {"tie_word_embeddings": False}),
    "tied": ("LlamaForCausalLM", LAYERS | {"tie_word_embeddings": True}),
    "head with a bias": ("PhiForCausalLM", LAYERS),
    "shared bias": ("BertForMaskedLM", LAYERS),
    "no head": ("BertModel", LAYERS),
    "bias in a buffer": ("BartForConditionalGeneration", SEQ2SEQ),
    "untied decoder": ("BartForConditionalGeneration", SEQ2SEQ | {"tie_word_embeddings": False}),
}


@cache
def trained(like="llama3", size=900):
    return tokenmill.train(code_lines(), like=like, vocab_size=size, quiet=True)


@cache
def pruned():
    return tokenmill.prune(code_lines()[:200], trained(), vocab_size=500, quiet=True)


def tiny(kind, rows=900, **settings):
    name, sizes = TINY[kind]
    model_class = getattr(transformers, name)
    settings = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1} | settings
    model = model_class(model_class.config_class(vocab_size=rows, **sizes, **settings)).eval()
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "bias" in name:
            tensor.normal_()
    return model


@torch.no_grad()
def outputs(model, ids):
    ids = torch.tensor([ids])
    return model(ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})[0][0]


def reloaded(model, folder):
    model.save_pretrained(folder)
    again, problems = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    return again


@pytest.mark.parametrize("how", ["pruned", "extended", "retrained"])
def test_a_real_model_saves_reloads_and_generates(how, tmp_path):
    model, old = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2), Tokenizer.load(DISTILGPT2)
    text = "The value of the first argument is"
    before = outputs(model, old.encode(text).tolist())
    if how == "pruned":
        new = tokenmill.prune([*code_lines(), *[text] * 50], old, vocab_size=2000, quiet=True)
    elif how == "extended":
        new = tokenmill.extend(russian_documents(0, 200), old, add=300, quiet=True)
    else:
        new = trained("mistral")
    tokenmill.transplant(model, old, new)
    new.save(tmp_path)
    model, tokenizer = reloaded(model, tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.config.eos_token_id == model.generation_config.eos_token_id == new.eos_id
    inputs = tokenizer(text, return_tensors="pt")
    generated = model.generate(**inputs, max_new_tokens=4, min_new_tokens=4, do_sample=False)[0]
    assert len(generated) == inputs["input_ids"].shape[1] + 4
    assert new.decode(generated, skip_special=True).startswith(text)
    after = outputs(model, new.encode(text).tolist())
    assert after.shape[1] == new.vocab_size
    if how == "pruned":
        torch.testing.assert_close(after, before[:, list(definition_of(new).old_ids)])
    if how == "extended":
        torch.testing.assert_close(after[:, : old.vocab_size], before)
        rows = model.lm_head.weight
        for token in definition_of(new).new_tokens:
            torch.testing.assert_close(rows[token["id"]], rows[token["pieces"]].mean(0))


@pytest.mark.parametrize("kind", TINY)
def test_each_kind_of_head_keeps_its_outputs(kind, tmp_path):
    model, old_ids = tiny(kind), list(definition_of(pruned()).old_ids)
    [ids] = own_ids(pruned(), ["".join(code_lines()[:5])])
    before = outputs(model, [old_ids[index] for index in ids])
    tokenmill.transplant(model, trained(), pruned())
    for each in (model, reloaded(model, tmp_path)):
        torch.testing.assert_close(outputs(each, ids), before if kind == "no head" else before[:, old_ids])
    if kind != "no head":
        model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        assert model.get_output_embeddings().weight.grad.shape == (500, 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn])
def test_any_dtype(dtype):
    model, new = tiny("untied").to(dtype), tokenmill.extend(russian_documents(0, 50), trained(), add=20, quiet=True)
    before = model.lm_head.weight.double().clone()
    tokenmill.transplant(model, trained(), new)
    assert model.lm_head.weight.dtype == dtype
    assert torch.equal(model.lm_head.weight[:900].double(), before)
    last = before[definition_of(new).new_tokens[-1]["pieces"]].mean(0)
    assert torch.equal(model.lm_head.weight[-1].double(), last.to(dtype).double())


def test_padding_stays_and_gets_an_average_row():
    model = tiny("untied", rows=960)
    mean = model.lm_head.weight[:900].mean(0)
    tokenmill.transplant(model, trained(), pruned())
    assert model.config.vocab_size == model.lm_head.out_features == len(model.model.embed_tokens.weight) == 512
    torch.testing.assert_close(model.lm_head.weight[500:], mean.expand(12, -1))


def test_the_ids_in_both_configurations_follow(capsys):
    old_ids = definition_of(pruned()).old_ids
    last, gone = old_ids[-1], min(set(range(900)) - set(old_ids))
    model = tiny("tied", eos_token_id=[1, last], pad_token_id=last)
    model.generation_config.update(suppress_tokens=[gone, last], bad_words_ids=[[gone, 5], [5, last]])
    tokenmill.transplant(model, trained(), pruned())
    generation = model.generation_config
    assert model.config.eos_token_id == generation.eos_token_id == [1, 499]
    assert model.config.pad_token_id == model.model.embed_tokens.padding_idx == 499
    assert (generation.suppress_tokens, generation.bad_words_ids) == ([499], [[5, 499]])
    assert "bad_words_ids, suppress_tokens named tokens that are gone" in capsys.readouterr().err


@pytest.mark.parametrize(("like", "word"), [("mistral", "▁self"), ("bert-cased", "self"), ("unigram", "▁self")])
def test_tokens_are_matched_across_families(like, word):
    for old, new, names in ((trained(), trained(like), ("Ġself", word)), (trained(like), trained(), (word, "Ġself"))):
        model = tiny("untied")
        before = model.lm_head.weight.clone()
        tokenmill.transplant(model, old, new)
        assert torch.equal(model.lm_head.weight[new.token_to_id(names[1])], before[old.token_to_id(names[0])])
        assert model.lm_head.weight.isfinite().all()


def test_a_retrained_token_starts_from_its_old_encoding():
    old, new, model = trained(size=400), trained(), tiny("untied", rows=400)
    before = model.lm_head.weight.clone()
    tokenmill.transplant(model, old, new)
    words = [token for token in spec_of(new).ids if token.isascii() and token.isalpha()]
    assert len(set(words) - spec_of(old).ids.keys()) > 50
    for word in words:
        torch.testing.assert_close(
            model.lm_head.weight[new.token_to_id(word)], before[old.encode(word).tolist()].mean(0)
        )


def test_rows_that_the_old_tokenizer_lacks_are_not_dropped_in_silence(capsys):
    tokenmill.transplant(tiny("tied"), trained(), pruned())
    assert "padding" not in capsys.readouterr().err
    tokenmill.transplant(tiny("tied"), pruned(), trained())  # The two are swapped.
    assert "rows for 900 ids and `old` has 500, so the rest were dropped as padding" in capsys.readouterr().err


def test_refusals_leave_the_model_as_it_was():
    model = tiny("tied", rows=500)
    with pytest.raises(TokenmillError, match="rows for 500 ids, and the old tokenizer has 900"):
        tokenmill.transplant(model, trained(), pruned())
    with pytest.raises(TokenmillError, match="takes a transformers model first"):
        tokenmill.transplant(trained(), pruned(), model)
    with pytest.raises(TokenmillError, match="not in memory"):
        tokenmill.transplant(tiny("tied").to("meta"), trained(), pruned())
    roberta = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=900, pad_token_id=1, **LAYERS))
    with pytest.raises(TokenmillError, match="numbers positions from its padding id"):
        tokenmill.transplant(roberta, trained(), trained("mistral"))
    assert len(roberta.get_input_embeddings().weight) == 900


def test_naming_it_imports_no_torch():
    run(
        "-c",
        "import sys; from tokenmill import transplant; assert 'torch' not in sys.modules",
        command=[sys.executable],
    )

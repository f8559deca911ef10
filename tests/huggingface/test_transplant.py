"""Refitting real and tiny `transformers` models."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.command import run
from support.llama_cpp import converter_folder
from support.retraining import code_lines, own_ids, russian_documents
from support.tiny_models import compute_logits, tiny_model
from support.transplanting import check_transplant, extended, pruned, reloaded, trained, transplant_or_leave

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.tokenizer.convert.export import export_tokenizer
from tokenmill.tokenizer.tokenizer import get_definition, get_spec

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


@pytest.mark.parametrize("how", ["pruned", "extended", "retrained"])
def test_a_real_model_saves_reloads_and_generates(how, tmp_path):
    model, old = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2), Tokenizer.load(DISTILGPT2)
    text = "The value of the first argument is"
    before = compute_logits(model, old.encode(text).tolist())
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
    after = compute_logits(model, new.encode(text).tolist())
    assert after.shape[1] == new.vocab_size
    if how == "pruned":
        torch.testing.assert_close(after, before[:, list(get_definition(new).old_ids)])
    if how == "extended":
        torch.testing.assert_close(after[:, : old.vocab_size], before)
        rows = model.lm_head.weight
        for token in get_definition(new).new_tokens:
            torch.testing.assert_close(rows[token["id"]], rows[token["pieces"]].mean(0))


@pytest.mark.parametrize("kind", TINY)
def test_each_kind_of_head_keeps_its_outputs(kind, tmp_path):
    model, old_ids = tiny(kind), list(get_definition(pruned()).old_ids)
    [ids] = own_ids(pruned(), ["".join(code_lines()[:5])])
    before = compute_logits(model, [old_ids[index] for index in ids])
    tokenmill.transplant(model, trained(), pruned())
    for each in (model, reloaded(model, tmp_path)):
        torch.testing.assert_close(compute_logits(each, ids), before if kind == "no head" else before[:, old_ids])
    if kind != "no head":
        model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        assert model.get_output_embeddings().weight.grad.shape == (500, 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn])
def test_any_dtype(dtype):
    model, new = tiny("untied").to(dtype), extended()
    before = model.lm_head.weight.double().clone()
    tokenmill.transplant(model, trained(), new)
    assert model.lm_head.weight.dtype == dtype
    assert torch.equal(model.lm_head.weight[:900].double(), before)
    last = before[get_definition(new).new_tokens[-1]["pieces"]].mean(0)
    assert torch.equal(model.lm_head.weight[-1].double(), last.to(dtype).double())


def test_padding_stays_and_gets_an_average_row():
    model = tiny("untied", rows=960)
    mean = model.lm_head.weight[:900].mean(0)
    tokenmill.transplant(model, trained(), pruned())
    assert model.config.vocab_size == model.lm_head.out_features == len(model.model.embed_tokens.weight) == 512
    torch.testing.assert_close(model.lm_head.weight[500:], mean.expand(12, -1))


def test_the_ids_in_both_configurations_follow(capsys):
    old_ids = get_definition(pruned()).old_ids
    last, gone = old_ids[-1], min(set(range(900)) - set(old_ids))
    model = tiny("tied", eos_token_id=[1, last], pad_token_id=last)
    model.generation_config.update(suppress_tokens=[gone, last], bad_words_ids=[[gone, 5], [5, last]])
    tokenmill.transplant(model, trained(), pruned())
    generation = model.generation_config
    assert model.config.eos_token_id == generation.eos_token_id == [1, 499]
    assert model.config.pad_token_id == model.model.embed_tokens.padding_idx == 499
    assert (generation.suppress_tokens, generation.bad_words_ids[1]) == ([499], [5, 499])
    assert pruned().decode(generation.bad_words_ids[0]) == trained().decode([gone, 5])
    assert "the model's suppress_tokens named tokens that are gone" in capsys.readouterr().err


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_sequence_bias_favours_the_same_token(as_dict):
    model, last = tiny("tied"), get_definition(pruned()).old_ids[-1]
    model.generation_config.sequence_bias = {(last,): 99.0} if as_dict else [[[last], 99.0]]
    tokenmill.transplant(model, trained(), pruned())
    assert model.generate(torch.tensor([[7]]), max_new_tokens=2).tolist() == [[7, 499, 499]]


def test_a_part_with_another_vocabulary_keeps_its_own_ids():
    model, last = tiny("tied"), get_definition(pruned()).old_ids[-1]
    talker = transformers.PreTrainedConfig(vocab_size=600, eos_token_id=599, text_start_token_id=last)
    model.config.talker_config = talker
    tokenmill.transplant(model, trained(), pruned())
    assert (talker.vocab_size, talker.eos_token_id, talker.text_start_token_id) == (600, 599, 499)


def test_generation_stops_at_the_new_eos_though_the_old_one_stays(tmp_path):
    old = trained("qwen2")
    old.save(tmp_path)
    new = transformers.AutoTokenizer.from_pretrained(tmp_path, eos_token="<|im_end|>")
    model = tiny("tied", eos_token_id=old.eos_id)
    tokenmill.transplant(model, old, new)
    assert model.generation_config.eos_token_id == new.eos_token_id != old.eos_id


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
    words = [token for token in get_spec(new).ids if token.isascii() and token.isalpha()]
    assert len(set(words) - get_spec(old).ids.keys()) > 50
    for word in words:
        torch.testing.assert_close(
            model.lm_head.weight[new.token_to_id(word)], before[old.encode(word).tolist()].mean(0)
        )


def test_a_much_smaller_old_tokenizer_is_refused_and_the_advice_works():
    model = tiny("tied")
    assert "resize_token_embeddings(500)" in transplant_or_leave(model, pruned(), trained())  # The two are swapped.
    model.resize_token_embeddings(500)
    assert transplant_or_leave(model, pruned(), trained()) is None


def test_refusals_leave_the_model_as_it_was():
    refusal = transplant_or_leave(tiny("tied", rows=500), trained(), pruned())
    assert "rows for 500 ids, and the old tokenizer has 900" in refusal
    with pytest.raises(TokenmillError, match="takes a transformers model first"):
        tokenmill.transplant(trained(), pruned(), tiny("tied"))
    with pytest.raises(TokenmillError, match="not in memory"):
        tokenmill.transplant(tiny("tied").to("meta"), trained(), pruned())
    wrapped, enlarged = tiny("untied"), tiny("untied")
    wrapped.lm_head = torch.nn.Sequential(wrapped.lm_head)
    assert "lm_head.weight is quantized, wrapped" in transplant_or_leave(wrapped, trained(), pruned())
    adapted = tiny("tied")
    adapted.model.norm = type("Linear", (torch.nn.Sequential,), {"__module__": "peft.tuners.lora"})(adapted.model.norm)
    assert "merge_and_unload" in transplant_or_leave(adapted, trained(), pruned())
    enlarged.draft_head = torch.nn.Linear(16, 900)
    assert "draft_head.weight has the size of the vocabulary" in transplant_or_leave(enlarged, trained(), pruned())


@pytest.mark.parametrize("family", ["roberta", "xglm"])
def test_positions_that_count_from_the_padding_id_keep_it(family, tmp_path):
    model = tiny_model(family, 900, pad_token_id=2, decoder_start_token_id=0, num_hidden_layers=1)
    assert "numbers positions from its padding id" in transplant_or_leave(model, trained("deepseek"), trained())
    assert check_transplant(model, trained("deepseek"), pruned("deepseek"), tmp_path) is None


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("cpmant", {"num_hidden_layers": 1}),  # Its prompts are rows after the vocabulary.
        ("gemma3n_text", {"num_hidden_layers": 5, "num_kv_shared_layers": 0}),  # Embeddings for each layer.
        ("llama", {"num_hidden_layers": 1, "intermediate_size": 900, "max_position_embeddings": 900}),  # By chance.
        ("xlm", {"n_layers": 1}),
    ],
)
def test_unusual_families_keep_their_logits(family, settings, tmp_path):
    assert check_transplant(tiny_model(family, 900, **settings), trained(), pruned(), tmp_path) is None


def test_the_experts_of_each_token_follow_it(tmp_path):
    model = tiny_model("deepseek_v4", 900, num_hidden_layers=2)
    router = model.model.layers[0].mlp.gate
    router.tid2eid.copy_(torch.rand(900, 4).argsort()[:, :2])
    before = router.tid2eid.clone()
    assert check_transplant(model, trained(), extended(), tmp_path / "extended") is None
    for token in get_definition(extended()).new_tokens:
        assert router.tid2eid[token["id"]].equal(before[token["pieces"][0]])
    assert check_transplant(model, extended(), pruned(), tmp_path / "pruned") is None


def test_a_model_that_hashes_ids_can_only_be_extended(tmp_path):
    model = tiny_model("qwen4_exp_text", 900, num_hidden_layers=4, ple_layer_ids=[2], eos_token_id=0)
    assert "hash of ids" in transplant_or_leave(model, trained("qwen3.5"), pruned("qwen3.5"))
    assert check_transplant(model, trained("qwen3.5"), extended("qwen3.5"), tmp_path) is None


def test_a_table_for_only_some_ids_is_refused():
    model = tiny_model("gemma3n_text", 900, num_hidden_layers=5, num_kv_shared_layers=0, vocab_size_per_layer_input=800)
    assert "vocab_size_per_layer_input" in transplant_or_leave(model, trained(), pruned())


def two_berts(encoder_rows):
    encoder, decoder = (transformers.BertConfig(vocab_size=rows, **LAYERS) for rows in (encoder_rows, 900))
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    return transformers.EncoderDecoderModel(config).eval()


@pytest.mark.parametrize("family", ["t5", "t5gemma", "encoder-decoder"])
def test_encoder_and_decoder_both_follow(family, tmp_path):
    seq2seq = transformers.AutoModelForSeq2SeqLM
    model = two_berts(900) if family == "encoder-decoder" else tiny_model(family, 900, auto_class=seq2seq)
    assert check_transplant(model, trained(), pruned(), tmp_path) is None


def test_two_vocabularies_are_refused():
    assert "a vocabulary of 950 ids beside that of 900" in transplant_or_leave(two_berts(950), trained(), pruned())


def with_added(tokenizer, *tokens):
    """With special tokens after all others, where real tokenizers have them."""
    library = get_spec(tokenizer).in_library()
    library.add_special_tokens(list(tokens))
    return Tokenizer.load(library)


@pytest.mark.parametrize("family", ["gemma3_text", "mllama"])
def test_an_added_token_may_lie_past_the_head(family, tmp_path):
    old, new = with_added(trained(), "<image>"), with_added(pruned(), "<image>")
    if family == "mllama":
        config = transformers.MllamaTextConfig(vocab_size=900, pad_token_id=1, num_key_value_heads=2, **LAYERS)
        model = transformers.MllamaForCausalLM(config).eval()
    else:
        model = tiny_model(family, 900, num_hidden_layers=1)
    rows = model.get_input_embeddings().weight.detach().clone()
    assert check_transplant(model, old, new, tmp_path) is None
    assert model.config.vocab_size == 501
    image = rows[900] if family == "mllama" else rows.mean(0)
    torch.testing.assert_close(model.get_input_embeddings().weight[500], image)
    ids = torch.tensor([[500, 7, 8]])
    assert model(ids, labels=ids).loss.isfinite()


def test_the_image_token_follows_and_may_not_be_lost():
    old, new = with_added(trained(), "<image>"), with_added(pruned(), "<image>")
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **LAYERS)
    text = transformers.LlamaConfig(vocab_size=901, **LAYERS)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=900)
    model, picture = transformers.LlavaForConditionalGeneration(config).eval(), torch.rand(1, 3, 8, 8)
    before = model(torch.tensor([[900] * 4 + [7]]), picture).logits
    assert "image_token_index needs the token '<image>'" in transplant_or_leave(model, old, pruned())
    tokenmill.transplant(model, old, new)
    after = model(torch.tensor([[500] * 4 + [7]]), picture).logits
    torch.testing.assert_close(after, before[..., [*get_definition(pruned()).old_ids, 900]])


def test_whisper_generates_as_before_and_keeps_its_times_last(tmp_path):
    marks = ("<start>", "<|en|>", "<transcribe>", "<no speech>", "<no times>", "<0.00>", "<0.02>", "<0.04>")
    old, new = with_added(trained(), *marks), with_added(pruned(), *marks)
    speech, sound = transformers.AutoModelForSpeechSeq2Seq, torch.rand(1, 80, 20)
    config = transformers.WhisperConfig(
        vocab_size=908, **SEQ2SEQ, encoder_attention_heads=2, decoder_attention_heads=2, max_source_positions=10
    )
    config.update({"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 1, "decoder_start_token_id": 900})
    config.begin_suppress_tokens = None
    model, old_ids = speech.from_config(config).eval(), [*get_definition(pruned()).old_ids, *range(900, 908)]
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=900,
        eos_token_id=1,
        pad_token_id=1,
        forced_decoder_ids=[[1, None], [2, 902]],
        lang_to_id={"<|en|>": 901},
        no_timestamps_token_id=904,
        suppress_tokens=[1, *sorted(set(range(908)) - set(old_ids[:500]))],
        max_new_tokens=3,
    )
    before = model.generate(sound, return_dict_in_generate=True).sequences[0].tolist()
    assert "must stay last" in transplant_or_leave(model, old, with_added(old, "<more>"))
    tokenmill.transplant(model, old, new)
    after = reloaded(model, tmp_path).generate(sound, return_dict_in_generate=True).sequences[0]
    assert [old_ids[index] for index in after] == before and before[:4] == [900, 901, 902, 904]


@pytest.mark.parametrize(("family", "like"), [("qwen2", "qwen2"), ("qwen3_5_moe_text", "qwen3.5")])
def test_auto_tokenizer_gives_the_new_ids_or_the_model_is_refused(family, like, tmp_path):
    model, text = tiny_model(family, 900, num_hidden_layers=4), "cafe\u0301 = 1024"
    for other in ("llama3", "gpt2", "unigram"):
        assert "AutoTokenizer ignores the saved pipeline" in transplant_or_leave(model, trained(like), trained(other))
    tokenmill.transplant(model, trained(like), pruned(like))
    pruned(like).save(tmp_path)
    model.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == pruned(like).encode(text).tolist()
    assert transplant_or_leave(model, pruned(like), trained(), auto_tokenizer=False) is None


def test_the_gguf_script_takes_only_the_models_own_vocabulary(tmp_path):
    script = [sys.executable, Path(__file__).parents[2] / "examples/convert_to_gguf.py", converter_folder()]
    own = pruned("bert")
    other = tokenmill.train(code_lines()[::2], like="bert", vocab_size=500, quiet=True)
    tiny("untied", rows=500).save_pretrained(tmp_path / "model")
    own.save(tmp_path / "model")
    for name, tokenizer in (("own", own), ("other", other)):
        export_tokenizer(tokenizer, tmp_path / f"{name}.gguf", to="gguf")
    arguments = tmp_path / "model", "--outfile", tmp_path / "model.gguf"
    assert "is not the vocabulary of" in run(tmp_path / "other.gguf", *arguments, command=script, status=1).stderr
    run(tmp_path / "own.gguf", *arguments, command=script)
    assert Tokenizer.load(tmp_path / "model.gguf").encode("self.x").tolist() == own.encode("self.x").tolist()


def test_naming_it_imports_no_torch():
    run(
        "-c",
        "import sys; from tokenmill import transplant; assert 'torch' not in sys.modules",
        command=[sys.executable],
    )

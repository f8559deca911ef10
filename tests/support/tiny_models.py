"""Tiny random models of the families that the installed `transformers` has.

A model keeps its family's default depth, and so its mix of layers. Only widths and counts shrink.
"""

from copy import deepcopy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MAX_PARAMETERS = 30_000_000

# Each value, and the settings that get it in whichever family has them.
_SMALL = {
    1: "n_group topk_group n_groups mamba_n_groups num_expert_group depth",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts o_groups zero_expert_num",
    4: """num_attention_heads num_key_value_heads num_heads n_head n_heads num_kv_heads kv_n_heads attention_heads
        encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        swa_num_attention_heads swa_num_key_value_heads num_global_key_value_heads num_query_groups linear_num_heads
        linear_num_key_heads linear_num_value_heads index_n_heads index_num_heads indexer_n_heads
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads state_size mamba_d_state
        ssm_state_size time_step_rank mamba_dt_rank hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank""",
    16: """head_dim d_head d_kv dim_head kv_channels v_head_dim qk_head_dim swa_head_dim global_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim mamba_d_head mamba_head_dim
        kv_lora_rank q_lora_rank o_lora_rank mamba_chunk_size chunk_size""",
    32: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
        moe_shared_expert_intermediate_size mlp_only_intermediate_size ffn_dim ffn_hidden_size expert_ffn_hidden_size
        encoder_ffn_dim decoder_ffn_dim d_ff dff dim_ff d_inner mlp_dim feed_forward_size router_hidden_size""",
    64: """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size input_embedding_size lru_width
        output_embedding_size word_embed_proj_dim out_hidden_size ple_embed_dim hidden_size_global""",
    128: "mamba_d_ssm",
    1024: "ngram_vocab_size_base encoder_hash_byte_group_vocab",
}
_SIZES = {name: value for value, names in _SMALL.items() for name in names.split()}
_VOCABULARY_SIZES = ("vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size")

# What some families need besides, mostly because their defaults do not run.
_QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64}
_SETTINGS = {
    **{family: {"head_dim": 16} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{family: {"head_dim": 8} for family in ("axk1", "deepseek_v3", "longcat_flash", "youtu")},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2, "head_dim": 8},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"intermediate_size": 32},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": _QWEN4 | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ("local", "local")},
    "xmod": {"default_language": "en_XX"},
}


class CannotBuild(Exception):
    """The family stays too large, or does not run with these small settings."""


def causal_families():
    """The model types that `AutoModelForCausalLM` knows, such as "llama"."""
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def tiny_model(family, vocab_size, *, auto_class=transformers.AutoModelForCausalLM, **settings):
    """A seeded model in evaluation mode, which has run once. `settings` go to its configuration.

    `num_hidden_layers=2` makes most families quicker still. A special id that the vocabulary lacks becomes 0, 1 or 2.
    """
    try:
        config_class = transformers.CONFIG_MAPPING[family]
        small = _shrink(config_class(), vocab_size) | settings
        with torch.device("meta"):
            size = auto_class.from_config(config_class(**deepcopy(small))).num_parameters()
        if size > MAX_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        torch.manual_seed(0)
        model = auto_class.from_config(config_class(**deepcopy(small)), dtype=torch.float32).eval()
        compute_logits(model, [3, 4, 5, 6])
    except Exception as error:
        raise CannotBuild(f"{family}: {type(error).__name__}: {' '.join(str(error).split())[:200]}") from error
    return model


@torch.no_grad()
def compute_logits(model, ids):
    """The logits of one text, a row for each of its ids."""
    ids = torch.tensor([ids])
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, use_cache=False, **decoder)[0][0]


def _shrink(config, vocab_size):
    """The arguments that make `config` and the configurations inside it small."""
    small = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = _shrink(value, vocab_size) | ({"model_type": value.model_type} if value.model_type else {})
        elif name == "is_decoder" and not config.is_encoder_decoder:
            small[name] = True
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            if not isinstance(value, int) or value >= vocab_size:
                small[name] = {"bos_token_id": 1, "eos_token_id": 2}.get(name, 0)
        elif isinstance(value, int) and value > 0:
            if name in _VOCABULARY_SIZES:
                small[name] = vocab_size
            elif name in _SIZES:
                small[name] = min(value, _SIZES[name])
    return small | _SETTINGS.get(config.model_type, {})

"""Whether the documents of a batch see each other, found without tokenmill's own trial of the model."""

import numpy as np
import torch
from support.tiny_models import compute_logits, tiny_model

QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
PAIRS = QUIET | {"per_device_train_batch_size": 2, "max_steps": 1}
VOCAB_SIZE = 300

# The defaults of three hybrids have only one kind of layer, and Ergo's 64 layers would magnify rounding errors.
_SETTINGS = {
    "ergo": {"num_hidden_layers": 8},
    "bamba": {"attn_layer_indices": [1], "num_hidden_layers": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_hidden_layers": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
}


def build_model(family, **settings):
    if family == "qwen2_5_vl":
        from transformers import AutoModelForImageTextToText

        rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
        text = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
        text |= {"num_attention_heads": 4, "num_key_value_heads": 4, "rope_parameters": rope}
        return tiny_model(family, VOCAB_SIZE, auto_class=AutoModelForImageTextToText, text_config=text)
    return tiny_model(family, VOCAB_SIZE, **settings | _SETTINGS.get(family, {}))


def make_documents(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(5, VOCAB_SIZE, length).tolist() for length in lengths]


@torch.no_grad()
def compute_batch_logits(model, batch):
    """A row for each token, with the batch's rows end to end."""
    return model(**{name: value for name, value in batch.items() if name != "labels"})[0].flatten(0, 1)


def measure_leak(model, batch, documents):
    """The largest gap between the logits in `batch` and those of each document alone, relative to their spread."""
    alone = torch.cat([compute_logits(model.eval(), document) for document in documents])
    return float((compute_batch_logits(model, batch) - alone).abs().max() / alone.std())

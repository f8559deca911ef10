"""Real vocabularies, from the Hub and from installed packages."""

import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from tokenmill.files.local import cache_folder

GPT2 = "openai-community/gpt2"
BERT_UNCASED = "google-bert/bert-base-uncased"
BERT_CASED = "google-bert/bert-base-cased"
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"  # It has the vocabulary of Llama 3.


@cache
def hub_file(repo, name="tokenizer.json"):
    """The path of a file of a Hub model. Only its first use needs the network."""
    cached = try_to_load_from_cache(repo, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repo, name))


def mistral_model(name="tokenizer.model.v1"):
    """The path of Mistral's SentencePiece model. The package that ships it is never imported."""
    return Path(metadata.distribution("mistral-common").locate_file(f"mistral_common/data/{name}"))


@cache
def mistral_folder():
    """A folder with Mistral's tokenizer.json and tokenizer_config.json, as transformers converts the model."""
    folder = cache_folder() / "tests" / f"mistral-{metadata.version('transformers')}"
    if not folder.exists():
        from transformers import LlamaTokenizer

        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            shutil.copy(mistral_model(), Path(work, "tokenizer.model"))
            LlamaTokenizer.from_pretrained(work, add_bos_token=True).save_pretrained(Path(work, "converted"))
            with suppress(OSError):  # Another test process was first.
                os.rename(Path(work, "converted"), folder)
    return folder

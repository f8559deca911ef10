"""The jobs of adapting.py, one to a process. Imports are local, since trimbed has an environment of its own."""

import json
import math
from pathlib import Path

from benchmarks.peers import OUT, run_job


def trim(corpus: str, tokenizer: str, size: str) -> None:
    """trimbed's pipeline, without the model and without its verification."""
    from trimbed import TrimConfig, TrimPipeline

    config = TrimConfig(
        model=tokenizer,
        output_dir=OUT,
        overwrite=True,
        trim_model=False,
        verify=False,
        copy_sidecar_files=False,
        corpus={"datasets": [{"path": "json", "data_files": corpus}]},
        selection={"min_count": 1, "max_vocab_size": int(size)},
    )
    TrimPipeline(config).run()


def score(original: str, folder: str) -> None:
    """Prints the model's bits per byte on the folder's texts, before and after it gets the folder's tokenizer."""
    import torch
    from transformers import AutoModelForCausalLM

    import tokenmill

    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    texts = json.loads(Path(folder, "texts.json").read_text())

    @torch.no_grad()
    def bits_per_byte(tokenizer: tokenmill.Tokenizer) -> float:
        nats = 0.0
        for text in texts:
            ids = torch.tensor([[tokenizer.token_to_id("<|endoftext|>"), *tokenizer.encode(text).tolist()]])
            nats += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        return nats / math.log(2) / len("".join(texts).encode())

    old, new = map(tokenmill.Tokenizer.load, (original, folder))
    before = bits_per_byte(old)
    tokenmill.transplant(model, old, new)
    print(json.dumps([before, bits_per_byte(new)]))


if __name__ == "__main__":
    run_job(globals())

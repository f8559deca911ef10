"""The peer's job for parity-aware BPE, as in peers.py."""

from benchmarks.peers import OUT, documents_of, run_job


def train_parity(merges: str, ratios: str, *files: str) -> None:
    """An iterator of documents for each language."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.ParityBpeTrainer(num_merges=int(merges), variant="base", show_progress=False)
    numbers = list(map(float, ratios.split(",")))
    trainer.train_from_iterator(tokenizer, train_iterators=list(map(documents_of, files)), ratio=numbers)
    tokenizer.save(str(OUT / "tokenizer.json"))


if __name__ == "__main__":
    run_job(globals())

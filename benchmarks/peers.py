"""The peers' jobs, one to a process. Usage: python -m benchmarks.peers JOB ARGUMENT...

Each function says what its peer is given. It leaves in the folder `out` just enough to check its result. Imports are
local, since no environment has all of these packages, and a peer should not pay for another's.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

OUT = Path("out")
SEPARATOR = b"<|end of document|>"
KEPT_IDS = 1_000_000
BATCH_BYTES = 32 << 20
GPT2_SPECIAL = "<|endoftext|>"
GPT2_PATTERN = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""


def documents_of(corpus: str | Path) -> Iterator[str]:
    import orjson

    with open(corpus, "rb", buffering=1 << 20) as file:
        for line in file:
            yield orjson.loads(line)["text"]


def batches_of(corpus: str | Path, rows: int = 100) -> Iterator[list[str]]:
    documents = documents_of(corpus)
    return iter(lambda: list(islice(documents, rows)), [])


def train_gigabpe(text: str, size: str) -> None:
    """Plain text, which it reads line by line: so it learns no token that goes on past a newline."""
    import gigabpe

    saved = str(OUT / "tokenizer.json")
    gigabpe.train_tokenizer([text], int(size), saved, pretokenizer="bytelevel", special_tokens=[GPT2_SPECIAL])


def train_gigatoken(text: str, size: str) -> None:
    """Plain text with separators between the documents."""
    import gigatoken

    vocabulary, _ = gigatoken.train_bpe(Path(text), int(size), [GPT2_SPECIAL], separator=SEPARATOR)
    _save_tokens(vocabulary.values())


def train_rustbpe(source: str, size: str, pattern: str = GPT2_PATTERN) -> None:
    """It reads no files, and gets an iterator of documents."""
    import rustbpe

    tokenizer = rustbpe.Tokenizer()
    tokenizer.train_from_iterator(chain.from_iterable(_batches(source)), int(size) - 1, pattern=pattern)
    _save_tokens(bytes(token) for token, _ in tokenizer.get_mergeable_ranks())


def train_tokenizers(corpus: str, trained: str) -> None:
    """Batches of documents, and the pipeline, size, special tokens and alphabet of what tokenmill trained."""
    from tokenizers import Tokenizer, trainers

    spec = json.loads(Path(trained, "tokenizer.json").read_text())
    model, special = spec["model"], [token["content"] for token in spec["added_tokens"]]
    options = {"vocab_size": len(model["vocab"]), "special_tokens": special, "show_progress": False}
    if model["type"] == "BPE":
        alphabet = [token for token in model["vocab"] if len(token) == 1]
        if model["byte_fallback"]:
            special += [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, limit_alphabet=len(alphabet), **options)
    elif model["type"] == "Unigram":
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        trainer = trainers.WordPieceTrainer(**options)
    tokenizer = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
    tokenizer.train_from_iterator(batches_of(corpus), trainer)
    tokenizer.save(str(OUT / "tokenizer.json"))


def train_sentencepiece(text: str, size: str, options: str) -> None:
    """Plain text, which it reads line by line; all cores, no normalising, and extra whitespace kept."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        input=text,
        model_prefix=OUT / "tokenizer",
        vocab_size=int(size),
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=len(os.sched_getaffinity(0)),
        minloglevel=2,
        **json.loads(options),
    )


def retrain_transformers(corpus: str, base: str, size: str) -> None:
    """A generator of batches of documents. Prints the time of the call alone."""
    from transformers import PreTrainedTokenizerFast

    old = PreTrainedTokenizerFast.from_pretrained(base)
    started = time.perf_counter()
    new = old.train_new_from_iterator(batches_of(corpus), int(size), show_progress=False)
    print(time.perf_counter() - started)
    new.save_pretrained(OUT)


def encode_gigatoken(source: str, tokenizer: str, files_per_call: str = "") -> None:
    """It reads every format itself. It holds all ids of a call, so a few files for each call take far less memory."""
    import awkward
    import gigatoken

    paths, loaded = _paths(source), gigatoken.Tokenizer(tokenizer)
    step = int(files_per_call or len(paths))

    def encode(paths: list[str]) -> tuple:
        if source.endswith(".txt"):
            files = gigatoken.TextFileSource(paths, separator=SEPARATOR)
        else:
            files = (gigatoken.ParquetFileSource if source.endswith("parquet") else gigatoken.JsonlFileSource)(paths)
        encoded = loaded.encode_files(files)
        return awkward.to_numpy(awkward.flatten(encoded)), awkward.to_numpy(awkward.num(encoded))

    _save_batches(encode(paths[at : at + step]) for at in range(0, len(paths), step))


def encode_tokie(source: str, tokenizer: str) -> None:
    """It reads plain text itself. Of other formats it gets batches of documents."""
    import numpy as np
    import tokie

    loaded = tokie.Tokenizer.from_json(tokenizer)
    if source.endswith(".txt"):
        ids, offsets = loaded.encode_files([source], separator=SEPARATOR)
        _save_ids(ids, np.diff(offsets))
    else:
        _save_batches(loaded.encode_batch_flat(documents, add_special_tokens=False) for documents in _batches(source))


def encode_snaptokens(source: str, tokenizer: str) -> None:
    """It reads no files, and gets batches of documents. Its own cache of the tokenizer is on."""
    import numpy as np
    import snaptokens

    loaded = snaptokens.Tokenizer.from_file(tokenizer, tkz_cache=True)
    flat = map(loaded.encode_batch_flat, _batches(source))
    _save_batches((np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))) for ids, offsets in flat)


def encode_tokenizers(source: str, tokenizer: str) -> None:
    """Version 1.0, which reads no files, and gets batches of documents. Most ids are never looked at."""
    from tokenizers import Tokenizer

    compiled = Tokenizer.from_file(tokenizer).compile()
    ids, lengths = [], []
    for documents in _batches(source):
        encodings = compiled.encode_batch(documents, add_special_tokens=False)
        lengths += map(len, encodings)
        for encoding in encodings:
            if len(ids) >= KEPT_IDS:
                break
            ids += encoding.ids
    _save_ids(ids, lengths)


def map_datasets(dataset: str, tokenizer: str, block_size: str, processes: str) -> None:
    """The usual recipe, mended to lose nothing at the ends of its batches. Prints the time after imports.

    With 0 `processes` it runs here, and the tokenizer's own threads use the cores.
    """
    import datasets
    from transformers import PreTrainedTokenizerFast

    encode, size, rest = PreTrainedTokenizerFast.from_pretrained(tokenizer), int(block_size), []
    eos = encode.convert_tokens_to_ids(GPT2_SPECIAL)

    def tokenize_and_chunk(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        for ids in encode(batch["content"], return_attention_mask=False)["input_ids"]:
            rest.extend((*ids, eos))
        blocks = [rest[start : start + size] for start in range(0, len(rest) - size + 1, size)]
        del rest[: len(blocks) * size]
        return {"input_ids": blocks}

    source = datasets.load_from_disk(dataset)
    started = time.perf_counter()
    options = {"cache_file_name": str(OUT / "blocks.arrow"), "num_proc": int(processes) or None}
    blocks = source.map(tokenize_and_chunk, batched=True, remove_columns="content", **options)
    print(
        json.dumps({"seconds": time.perf_counter() - started, "blocks": len(blocks), "last": blocks[-1]["input_ids"]})
    )


def _paths(source: str) -> list[str]:
    return sorted(map(str, Path(source).glob("*"))) or [source]


def _batches(source: str) -> Iterator[list[str]]:
    """The documents of JSON Lines, or of plain text with separators."""
    for path in _paths(source):
        with open(path, "rb", buffering=1 << 20) as file:
            if path.endswith(".jsonl"):
                import orjson

                while lines := file.readlines(BATCH_BYTES):
                    yield [orjson.loads(line)["text"] for line in lines]
            rest = b""
            while block := file.read(BATCH_BYTES):
                *documents, rest = (rest + block).split(SEPARATOR)
                yield [document.decode() for document in documents]


def _save_batches(batches: Iterable[tuple]) -> None:
    """Each is its ids and its documents' lengths. The first one's ids are kept."""
    import numpy as np

    (ids, first), *rest = ((ids[:KEPT_IDS].copy() if not at else None, own) for at, (ids, own) in enumerate(batches))
    _save_ids(ids, np.concatenate([first, *(lengths for _, lengths in rest)]))


def _save_tokens(tokens: Iterable[bytes]) -> None:
    (OUT / "tokens.json").write_text(json.dumps([token.hex() for token in tokens]))


def _save_ids(ids: list[int], lengths: list[int]) -> None:
    import numpy as np

    np.savez(OUT / "ids.npz", ids=ids[:KEPT_IDS], lengths=lengths)


def run_job(jobs: dict[str, Callable[..., None]]) -> None:
    """Runs the function that the command line names, and leaves without tearing down, as tokenmill does."""
    OUT.mkdir()
    jobs[sys.argv[1]](*sys.argv[2:])
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    run_job(globals())

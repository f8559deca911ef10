"""Whether outputs agree, and how good a vocabulary is. The judge is the tokenizers library."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import tokenmill
from benchmarks.harness import Failure, Run
from benchmarks.peers import documents_of
from tokenmill.dataset.tokens import reader_of

JUDGED_DOCUMENTS = 20
LEAST_SHARED = 0.8  # Peers cut text at other places and break ties in other ways, so vocabularies differ a little.

# In a byte-level vocabulary, a printable byte stands for itself, and the others for the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SPELLING = {byte: 0x100 + place for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def judge_of(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def model_of(run: Run) -> dict:
    return json.loads((run.out / "tokenizer.json").read_text())["model"]


def same_merges(ours: Run, peer: Run) -> str:
    if peer.stopped:
        return f"merges not compared, since {peer.who} was stopped"
    if model_of(ours)["merges"] != model_of(peer)["merges"]:
        raise Failure(f"the merges differ from those of {peer.who}")
    return f"the same merges as {peer.who}"


def shared_tokens(ours: Run, peer: Run) -> str:
    """For byte-level vocabularies."""
    if (listed := peer.out / "tokens.json").exists():
        theirs = {
            bytes.fromhex(token).decode("latin-1").translate(_SPELLING) for token in json.loads(listed.read_text())
        }
    else:
        theirs = set(model_of(peer)["vocab"])
    share = len(theirs.intersection(model_of(ours)["vocab"])) / len(theirs)
    if share < LEAST_SHARED:
        raise Failure(f"only {share:.1%} of the tokens are shared with {peer.who}")
    return f"{share:.1%} of tokens shared with {peer.who}"


def require_exact(ours: Run, tokenizer: Path, documents: Iterable[tuple[int, str]]) -> None:
    """The stored ids of these numbered documents must be the judge's."""
    tokens, judge, documents = tokenmill.Tokens.open(ours.out), judge_of(tokenizer), iter(documents)
    while batch := dict(islice(documents, 200)):
        encodings = judge.encode_batch_fast(list(batch.values()), add_special_tokens=False)
        for index, encoding in zip(batch, encodings, strict=True):
            if tokens[index].tolist() != encoding.ids:
                raise Failure(f"the ids of document {index} differ from those of tokenizers")


def same_ids(ours: Run, peer: Run, tokenizer: Path, corpus: Path) -> str:
    """Compares the length of every document, and the first million ids. The judge settles the first disputes."""
    store, saved = reader_of(tokenmill.Tokens.open(ours.out)), np.load(peer.out / "ids.npz")
    ids, lengths = saved["ids"], saved["lengths"].astype(np.int64)
    if store.documents != len(lengths):
        raise Failure(f"{store.documents:,} documents, against the {len(lengths):,} of {peer.who}")
    disputed = np.flatnonzero(next(store.lengths(store.documents)) != lengths)
    aligned = ids[: lengths[: disputed[0]].sum()] if len(disputed) else ids
    wrong_ids = np.flatnonzero(store.read([(0, len(aligned))]) != aligned)
    disputed = np.union1d(disputed, np.searchsorted(lengths.cumsum(), wrong_ids, "right")).tolist()
    if not disputed:
        return f"{peer.who} agrees"
    judged = set(disputed[:JUDGED_DOCUMENTS])
    documents = islice(enumerate(documents_of(corpus)), max(judged) + 1)
    require_exact(ours, tokenizer, (document for document in documents if document[0] in judged))
    return f"{peer.who} differs in {len(disputed):,} documents (tokenmill is right on the {len(judged)} checked)"


def bytes_per_token(judge: Tokenizer, documents: list[str]) -> float:
    """Unknown text costs a token for each character, so that leaving characters out of a vocabulary never pays."""
    unknown, tokens = judge.token_to_id("<unk>"), 0
    for encoding in judge.encode_batch(documents, add_special_tokens=False):
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        tokens += sum(max(end - start, 1) if token == unknown else 1 for token, (start, end) in spans)
    return len("".join(documents).encode()) / tokens


def sentencepiece_of(run: Run):
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(str(run.out / "tokenizer.model"))


def unigram_judge_of(run: Run, base: Path) -> Tokenizer:
    """The pieces and scores that sentencepiece learned, in the pipeline of `base`."""
    model, spec = sentencepiece_of(run), json.loads(base.read_text())
    spec["model"]["vocab"] = [(model.id_to_piece(piece), model.get_score(piece)) for piece in range(len(model))]
    return Tokenizer.from_str(json.dumps(spec))

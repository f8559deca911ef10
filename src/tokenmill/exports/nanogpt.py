"""For nanoGPT: bare 16-bit ids, and a table of the tokens' text."""

import pickle
from contextlib import suppress

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.exports.writing import TRAIN, Export, Text
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.types import Json


def write_documents(export: Export, split: str, text: Text) -> Json:
    export.write_ids("train.bin" if split == TRAIN else "val.bin", text)
    if split == TRAIN:
        export.target.write("meta.pkl", pickle.dumps(_build_meta(export.store), protocol=4))
        progress.note("nanoGPT's sample.py will encode a prompt by character, not as this tokenizer would")
    if not export.has_validation:
        progress.note("nanoGPT also wants a val.bin, which --validation 0.001 would write")
    return {}


def _build_meta(store: Store) -> Json:
    """`sample.py` joins `itos[id]` to decode, and looks each character of its prompt up in `stoi`."""
    tokenizer, settings = tokenizer_of(store), store.manifest.settings
    # A decoder drops the space before the first token and not before others, so each is decoded after another.
    before = tokenizer.encode("a").tolist()
    skipped, itos = len(tokenizer.decode(before)), dict.fromkeys(range(settings.vocab_size), "")
    for token in itos:
        with suppress(TokenmillError):  # An id that the vocabulary leaves out.
            itos[token] = tokenizer.decode([*before, token])[skipped:]
    # Later entries win. The default prompt is a line end, which some vocabularies have no token for.
    stoi = {"\n": (settings.eos or [settings.pad_id])[-1]}
    stoi |= {text[1]: token for token, text in itos.items() if len(text) == 2 and text[0] == " "}
    stoi |= {text: token for token, text in itos.items() if len(text) == 1 and text != "\N{REPLACEMENT CHARACTER}"}
    return {"vocab_size": settings.vocab_size, "itos": itos, "stoi": stoi}

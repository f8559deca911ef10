"""The EOS for trainers that find the ends of documents by it, and not by an index."""

import json
import re
from pathlib import Path

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import Resources
from tokenmill.exports.writing import FORMATS, Eos, Staging, Text, batch_lengths
from tokenmill.spec.definition import GENERIC_CLASS, Config
from tokenmill.store.manifest import SPEC, TOKENIZER, is_plain_name
from tokenmill.store.reader import Stream
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.tokenizer.folder import CONFIG, read_settings
from tokenmill.types import Json

RUN = 1 << 16  # Documents.


def choose_eos(text: Text, store: Store, to: str, has_masks: bool, resources: Resources) -> Eos:
    """The token that ends every document and stands nowhere else.

    Most chat templates have none, as each turn ends alike. Where masks can keep it out of the loss, a special token
    that the conversations do not use is added. Otherwise the export is refused.
    """
    last, fault = _check_ends(text, resources)
    specials = {token["id"]: token["content"] for token in _read_added_tokens(store) if token["special"]}
    if not fault:
        return Eos(last, specials.get(last) or _spell(store, last), is_added=False)
    if has_masks and FORMATS[to].masks:
        if unused := _find_unused(text, list(specials), store.manifest.settings.vocab_size, resources):
            progress.note(
                f"{to} splits at every EOS, so each conversation is followed by {specials[unused[0]]!r}, which is not "
                "a target; generate with the store's own tokenizer"
            )
            return Eos(unused[0], specials[unused[0]], is_added=True)
        advice = "add a special token that the template does not print with tokenmill extend, and tokenize again"
    elif has_masks:
        advice = "use --to megatron-bridge, --to olmo or --to arrow"
    else:
        advice = "tokenize so that one EOS ends each document and stands nowhere else, or use --to arrow"
    if to == "megatron":
        advice += "; a run that does not split at EOS can read the store's own .bin and .idx files"
    raise TokenmillError(
        f"{to} takes each EOS for the end of a document, and would misread {text.name}: "
        f"its first document ends with {specials.get(last) or _spell(store, last)!r}, and {fault}; {advice}"
    )


def write_tokenizer(target: Staging, store: Store, eos: Eos) -> None:
    """A copy of the store's tokenizer that names `eos`."""
    for name in filter(is_plain_name, store.manifest.settings.tokenizer):
        if name != CONFIG:
            target.write(f"{TOKENIZER}/{name}", store.tokenizer_file(name))
    settings = {"tokenizer_class": GENERIC_CLASS} | _read_settings(store) | {"eos_token": eos.token}
    target.write(f"{TOKENIZER}/{CONFIG}", json.dumps(settings, indent=2).encode())
    if Config(_read_settings(store)).role("eos") not in ("", eos.token):
        progress.note(f"give the trainer the tokenizer in {target.path / TOKENIZER}, which names {eos.token!r} as EOS")


def require_same_eos(name: str, store: Store, eos: Eos) -> None:
    """Refuses to point a trainer to a tokenizer with another EOS. One that is not here counts as the store's own."""
    settings = read_settings(Path(name, CONFIG)) if Path(name, CONFIG).is_file() else _read_settings(store)
    if (found := Config(settings).role("eos")) not in ("", eos.token):
        raise TokenmillError(
            f"the documents end with {eos.token!r}, but the trainer would split them at {found!r}, the EOS of {name}; "
            "leave out --tokenizer-name, or give it the tokenizer folder of an export with the same EOS"
        )


def _check_ends(text: Text, resources: Resources) -> tuple[int, str]:
    """The last id of the first document; and unless it marks the ends of documents exactly, where it first fails to."""
    last, position = -1, 0
    with progress.phase("checking the ends of documents", text.tokens, "tokens") as phase:
        ids = Stream(text.stream(resources.batch_bytes, resources.threads))
        first = next(batch_lengths(text, RUN)).item(0)
        for run in Stream(text.stream(resources.batch_bytes)).take(first):
            last = run.item(-1)
        for lengths in batch_lengths(text, resources.batch_bytes):
            ends = lengths.cumsum() + (position - 1)
            for run in ids.take(int(lengths.sum())):
                expected = ends[ends.searchsorted(position) : ends.searchsorted(position + len(run))]
                found = np.flatnonzero(run == last) + position
                if not np.array_equal(found, expected):
                    wrong = int(np.setxor1d(found, expected)[0])
                    what = "has that token before its end" if wrong in found else "does not"
                    ids.finish()  # The cause may be damage, which only the checksums tell.
                    return last, f"document {_find_document(text, wrong):,} {what}"
                position += len(run)
                phase.advance(len(run))
        ids.finish()
    return last, ""


def _find_document(text: Text, position: int) -> int:
    """The number of the document that holds an id."""
    number = 0
    for lengths in text.lengths(RUN):
        number += int(lengths.cumsum().searchsorted(position, "right"))
        if (position := position - int(lengths.sum())) < 0:
            break
    return number


def _find_unused(text: Text, candidates: list[int], vocab_size: int, resources: Resources) -> list[int]:
    is_used = np.zeros(vocab_size, bool)
    with progress.phase("looking for an unused token", text.tokens, "tokens") as phase:
        for ids in text.stream(resources.batch_bytes, resources.threads):
            is_used[ids] = True
            phase.advance(len(ids))
    return [token for token in candidates if not is_used[token]]


def _read_added_tokens(store: Store) -> list[Json]:
    """Only this list is parsed, since a large vocabulary would take hundreds of megabytes."""
    spec = store.tokenizer_file(SPEC)
    key = re.search(rb'(?<!\\)"added_tokens"\s*:\s*(?=\[)', spec)
    return json.JSONDecoder().raw_decode(spec[key.end() :].decode())[0] if key else []


def _spell(store: Store, token: int) -> str:
    return tokenizer_of(store).id_to_token(token) or str(token)


def _read_settings(store: Store) -> Json:
    """Not with orjson: transformers spells "no length limit" as an integer of 100 bits."""
    return json.loads(store.tokenizer_file(CONFIG)) if CONFIG in store.manifest.settings.tokenizer else {}

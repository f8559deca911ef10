"""A byte-level BPE tokenizer as tiktoken's ranks, with its pattern and special tokens in a JSON file."""

import base64
from itertools import pairwise

import orjson

from tokenmill.errors import TokenmillError
from tokenmill.spec.base import Base
from tokenmill.spec.patterns import GPT2, flatten
from tokenmill.spec.spelling import BYTE_CHARACTERS
from tokenmill.tokenizer.convert.conversion import WRITER, Conversion, Inexpressible, describe_step, trial_texts
from tokenmill.types import Json

VERSION = 1
SUFFIXES = (".tiktoken", ".tiktoken.json")

_BYTE_OF = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}


def convert(base: Base) -> Conversion:
    spec = base.spec
    pattern, ranks, specials = _pattern(spec), _ranks(spec), _specials(spec)
    try:
        import tiktoken
    except ImportError as error:
        raise TokenmillError("checking the export needs tiktoken; run: pip install 'tokenmill[tiktoken]'") from error
    try:
        encoding = tiktoken.Encoding(WRITER, pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    except ValueError as error:
        raise Inexpressible(f"tiktoken refuses its pattern ({error})") from error
    lines = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    settings = {"writer": WRITER, "version": VERSION, "pat_str": pattern, "special_tokens": specials}
    files = dict(zip(SUFFIXES, (lines, orjson.dumps(settings, option=orjson.OPT_INDENT_2)), strict=True))
    texts = trial_texts([token.decode(errors="ignore") for token in ranks])
    return Conversion(files, encoding.encode_ordinary, texts, [])


def is_own(files: dict[str, bytes]) -> bool:
    """Whether these existing files, by suffix, are an earlier export."""
    return f'"writer": "{WRITER}"'.encode() in files.get(SUFFIXES[1], b"")


def _pattern(spec: Json) -> str:
    model, steps = spec["model"], flatten(spec["pre_tokenizer"])
    if model["type"] != "BPE" or not steps or steps[-1]["type"] != "ByteLevel":
        raise Inexpressible("it holds only byte-level BPE, which this is not (try --to sentencepiece)")
    if normalizers := flatten(spec["normalizer"]):
        raise Inexpressible(f"it never alters text, and this tokenizer normalises it ({describe_step(normalizers[0])})")
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise Inexpressible("it has no subword prefix or end-of-word suffix")
    *splitters, byte_level = steps
    if byte_level["add_prefix_space"]:
        raise Inexpressible("it cannot put a space before the text (add_prefix_space)")
    if not splitters:
        return GPT2 if byte_level["use_regex"] else r"(?s).+"
    first = splitters[0]
    keeps_matches = (first.get("behavior"), first.get("invert")) in (("Isolated", False), ("Removed", True))
    if len(splitters) > 1 or byte_level["use_regex"] or not keeps_matches or "Regex" not in first["pattern"]:
        raise Inexpressible(f"it splits by one pattern, and this splits by {', then '.join(map(describe_step, steps))}")
    pattern: str = first["pattern"]["Regex"]
    return pattern


def _specials(spec: Json) -> dict[str, int]:
    for token in spec["added_tokens"]:
        if not token["special"]:
            raise Inexpressible(f"it has no added tokens but special ones, and {token['content']!r} is not special")
    return {token["content"]: token["id"] for token in spec["added_tokens"]}


def _ranks(spec: Json) -> dict[bytes, int]:
    vocab = spec["model"]["vocab"]
    made = [vocab[left + right] for left, right in spec["model"]["merges"]]
    first_made = list(dict.fromkeys(made))
    if any(later < earlier for earlier, later in pairwise(first_made)):
        raise Inexpressible("its ids are also the order of merging, and this tokenizer's ids are in another order")
    added = {token["content"] for token in spec["added_tokens"]}
    if missing := [character for character in BYTE_CHARACTERS if character not in vocab or character in added]:
        raise Inexpressible(f"it needs a token for every byte, and this has none for 0x{_BYTE_OF[missing[0]]:02X}")
    return {
        bytes(map(_BYTE_OF.__getitem__, token)): index
        for token, index in vocab.items()
        if token and token not in added and _BYTE_OF.keys() >= set(token)
    }

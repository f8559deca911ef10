"""A byte-level BPE tokenizer as tiktoken's ranks, with its pattern and special tokens in a JSON file."""

import base64
from itertools import pairwise

import orjson

from tokenmill.errors import TokenmillError
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Bpe
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import BYTE_CHARACTERS, BYTE_OF, GPT2, ByteLevel, Regex, Split, Step, flatten
from tokenmill.tokenizer.check import WRITER, Conversion, UnsupportedByFormat, describe_step, make_trial_texts
from tokenmill.tokenizer.convert.from_tiktoken import WHOLE_TEXT

VERSION = 1
SUFFIXES = (".tiktoken", ".tiktoken.json")


def convert(definition: Definition) -> Conversion:
    spec = definition.spec
    *splitters, last = flatten(spec.pre_tokenizer) or [Step()]
    if not isinstance(spec.model, Bpe) or not isinstance(last, ByteLevel):
        raise UnsupportedByFormat("it holds only byte-level BPE, which this is not (try --to sentencepiece)")
    if normalizers := flatten(spec.normalizer):
        raise UnsupportedByFormat(
            f"it never alters text, and this tokenizer normalises it ({describe_step(normalizers[0])})"
        )
    if any(spec.model.affixes):
        raise UnsupportedByFormat("it has no subword prefix or end-of-word suffix")
    pattern, ranks, specials = _export_pattern(splitters, last), _export_ranks(spec, spec.model), spec.specials
    if plain := [token for token in spec.added if token not in specials]:
        raise UnsupportedByFormat(f"it has no added tokens but special ones, and {plain[0]!r} is not special")
    try:
        import tiktoken
    except ImportError as error:
        raise TokenmillError("checking the export needs tiktoken; run: pip install 'tokenmill[tiktoken]'") from error
    try:
        encoding = tiktoken.Encoding(WRITER, pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    except ValueError as error:
        raise UnsupportedByFormat(f"tiktoken refuses its pattern ({error})") from error
    lines = b"".join(b"%s %d\n" % (base64.b64encode(token) or b"=", rank) for token, rank in ranks.items())
    settings = {"writer": WRITER, "version": VERSION, "pat_str": pattern, "special_tokens": specials}
    files = dict(zip(SUFFIXES, (lines, orjson.dumps(settings, option=orjson.OPT_INDENT_2)), strict=True))
    texts = make_trial_texts([token.decode(errors="ignore") for token in ranks])
    return Conversion(files, encoding.encode_ordinary, texts, [])


def is_own(files: dict[str, bytes]) -> bool:
    """Whether these existing files, by suffix, are an earlier export."""
    return f'"writer": "{WRITER}"'.encode() in files.get(SUFFIXES[1], b"")


def _export_pattern(splitters: list[Step], last: ByteLevel) -> str:
    if last.add_prefix_space:
        raise UnsupportedByFormat("it cannot put a space before the text (add_prefix_space)")
    match splitters:
        case []:
            return GPT2 if last.use_regex else WHOLE_TEXT
        case [Split(Regex(text), "Isolated", False) | Split(Regex(text), "Removed", True)] if not last.use_regex:
            return text
    steps = ", then ".join(map(describe_step, [*splitters, last]))
    raise UnsupportedByFormat(f"it splits by one pattern, and this splits by {steps}")


def _export_ranks(spec: Spec, model: Bpe) -> dict[bytes, int]:
    vocab, added = model.vocab, spec.added
    made = [vocab[left + right] for left, right in model.merges]
    first_made = list(dict.fromkeys(made))
    if any(later < earlier for earlier, later in pairwise(first_made)):
        raise UnsupportedByFormat(
            "its ids are also the order of merging, and this tokenizer's ids are in another order"
        )
    if missing := [character for character in BYTE_CHARACTERS if character not in vocab or character in added]:
        raise UnsupportedByFormat(f"it needs a token for every byte, and this has none for 0x{BYTE_OF[missing[0]]:02X}")
    return {
        bytes(map(BYTE_OF.__getitem__, token)): index
        for token, index in vocab.items()
        if token not in added and BYTE_OF.keys() >= set(token)
    }

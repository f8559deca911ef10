"""The text that each id stands for. It follows the encoding steps, so it needs no decoder, and may differ from one."""

from tokenmill.spec.models import BYTE_TOKENS
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import BYTE_OF, TO_LATIN_1, Metaspace, Replace, flatten

UNKNOWN = 0xFFFD  # The character that stands for an unknown token, and for a byte that is not UTF-8.
_DROP_SPACES = ("Whitespace", "WhitespaceSplit", "BertPreTokenizer")


def list_token_texts(spec: Spec, count: int) -> list[bytes]:
    """For each id and one more, the bytes that it stands for. `▁a`, `Ġa` and WordPiece's `a` are all " a"."""
    model, steps = spec.model, flatten(spec.normalizer, spec.pre_tokenizer)
    (prefix, suffix), is_byte_level = model.affixes, spec.is_byte_level
    marks = [step.replacement for step in steps if isinstance(step, Metaspace)]
    marks += [step.content for step in steps if isinstance(step, Replace) and step.pattern == " " and step.content]
    needs_space = bool(prefix or not model.has_pieces) and not (marks or suffix)
    needs_space &= not is_byte_level or any(step.name in _DROP_SPACES for step in steps)

    def text_of(token: str) -> bytes:
        before = b" " * (needs_space and not (prefix and token.startswith(prefix) and token != prefix))
        after = b" " * bool(suffix and token.endswith(suffix))
        token = token if before else token.removeprefix(prefix)
        token = token.removesuffix(suffix)
        if is_byte_level and BYTE_OF.keys() >= set(token):
            return before + token.translate(TO_LATIN_1).encode("latin-1") + after
        return before + (token.replace(marks[0], " ") if marks else token).encode() + after

    texts, ids = [chr(UNKNOWN).encode()] * (count + 1), model.ids
    numbered = enumerate(piece for piece, _ in model.vocab) if isinstance(model.vocab, list) else None
    for number, token in numbered or zip(ids.values(), ids, strict=True):
        texts[number] = text_of(token)
    for added in spec.added_tokens:
        content = added.content.replace(marks[0], " ") if marks and not added.special else added.content
        texts[added.id] = b" " * needs_space + content.encode()
    for byte, token in enumerate(BYTE_TOKENS):
        if model.byte_fallback and token in ids:
            texts[ids[token]] = bytes([byte])
    for number in model.unknown_ids:
        texts[number] = b" " * needs_space + chr(UNKNOWN).encode()
    return texts

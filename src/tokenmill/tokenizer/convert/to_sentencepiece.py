"""A BPE or Unigram tokenizer with a SentencePiece-style pipeline as a SentencePiece model."""

import base64
import unicodedata
from functools import partial
from typing import Any

from tokenmill.models.algorithms import MAX_VOCABULARY
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import BYTE_TOKENS, Bpe, Unigram
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import SPACE, Metaspace, Other, Prepend, Replace, Split, Step, flatten
from tokenmill.tokenizer.check import WRITER, Conversion, UnsupportedByFormat, describe_step, make_trial_texts
from tokenmill.tokenizer.convert import from_sentencepiece
from tokenmill.tokenizer.convert.from_sentencepiece import (
    BPE,
    BYTE,
    CONTROL,
    NORMAL,
    UNIGRAM,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
)

SUFFIXES = (".model",)

_LEADING_SPACE = "a text that starts with a space or an added token gets one more ▁ in SentencePiece"
_COMBINING_MARKS = "SentencePiece may normalise a rare run of combining marks differently"
_NUL = "SentencePiece allows no NUL in a piece, so the tokens that hold one are left unused"
_SPACE_TRIMMERS = (from_sentencepiece.TRIM_SPACES, from_sentencepiece.DROP_SPACES, Other("WhitespaceSplit"))
_NEVER_FIRES = Split(" ", "MergedWithPrevious")  # Gemma's, after all spaces were replaced.


def convert(definition: Definition) -> Conversion:
    proto, differences = build_model(definition)
    content, is_tie = proto.SerializeToString(), partial(from_sentencepiece.is_tie, proto)
    return Conversion(
        {SUFFIXES[0]: content}, _load(content).encode, make_texts(proto, differences), differences, is_tie
    )


def build_model(definition: Definition) -> tuple[Any, list[str]]:
    """The `ModelProto`, and where it is known to differ from the tokenizer."""
    spec = definition.spec
    if not isinstance(spec.model, Bpe | Unigram):
        raise UnsupportedByFormat(f"it holds BPE and Unigram models, not {spec.model.name}")
    if spec.id_count > MAX_VOCABULARY:
        raise UnsupportedByFormat(f"it needs a piece for every id, and this tokenizer's go up to {spec.id_count - 1:,}")
    proto = from_sentencepiece.new_model()
    splits, differences = _set_pipeline(proto.normalizer_spec, spec)
    _set_pieces(proto, spec)
    _set_roles(proto, definition)
    pieces = [piece.piece for piece in proto.pieces if piece.type == NORMAL]
    if splits and (spanning := [piece for piece in pieces if SPACE in piece[1:]]):
        raise UnsupportedByFormat(
            f"it does not split at spaces, so it would use {spanning[0]!r}, which this never does"
        )
    return proto, differences + [_NUL] * any("\0" in token for token in spec.ids)


def is_own(files: dict[str, bytes]) -> bool:
    """Whether these existing files, by suffix, are an earlier export."""
    mark = from_sentencepiece.new_model().trainer_spec
    mark.model_prefix = WRITER
    return mark.SerializeToString() in files[SUFFIXES[0]]


def _load(content: bytes) -> Any:
    from sentencepiece import SentencePieceProcessor

    try:
        return SentencePieceProcessor(model_proto=content)
    except (RuntimeError, ValueError) as error:
        raise UnsupportedByFormat(f"SentencePiece refuses its vocabulary ({error})") from error


def _set_pipeline(rules: Any, spec: Spec) -> tuple[bool, list[str]]:
    """Returns whether the tokenizer splits at spaces, and where SentencePiece's rules will differ from its own."""
    steps = flatten(spec.normalizer, spec.pre_tokenizer)
    if spec.is_byte_level:
        raise UnsupportedByFormat("it works on characters, and this tokenizer is byte-level (try --to tiktoken)")

    def take(*wanted: Step) -> bool:
        found = steps[: len(wanted)] == list(wanted)
        del steps[: len(wanted) * found]
        return found

    differences = []
    rules.name = "identity"
    if steps and isinstance(first := steps[0], Other) and first.name in ("Precompiled", "NFKC") and take(first):
        rules.name, rules.precompiled_charsmap = _build_character_map(first)
        differences.append(_COMBINING_MARKS)
    rules.remove_extra_whitespaces = any(map(take, _SPACE_TRIMMERS))
    rules.add_dummy_prefix = take(Prepend(SPACE))
    splits = False
    if take(Replace(" ", SPACE)):
        take(_NEVER_FIRES)
    elif steps and isinstance(metaspace := steps[0], Metaspace) and metaspace.replacement == SPACE and take(metaspace):
        splits = metaspace.split
        if metaspace.prepend_scheme != "never" and not rules.add_dummy_prefix:
            rules.add_dummy_prefix = True
            differences += [_LEADING_SPACE] * (not rules.remove_extra_whitespaces)
    elif not steps:
        raise UnsupportedByFormat(f"it writes spaces as {SPACE}, and this tokenizer does not")
    if steps:
        raise UnsupportedByFormat(f"it has nothing like the step {describe_step(steps[0])}")
    return splits, differences


def _build_character_map(step: Other) -> tuple[str, bytes]:
    if step.name == "Precompiled":
        return "user_defined", base64.b64decode(step.options["precompiled_charsmap"] or "")
    from sentencepiece import SentencePieceNormalizer

    builtin = from_sentencepiece.new_model()
    builtin.ParseFromString(SentencePieceNormalizer(rule_name="nfkc").serialized_model_proto())
    return "nfkc", builtin.normalizer_spec.precompiled_charsmap


def _set_pieces(proto: Any, spec: Spec) -> None:
    model, trainer = spec.model, proto.trainer_spec
    kinds = dict.fromkeys(BYTE_TOKENS * model.byte_fallback, BYTE)
    for added in spec.added_tokens:
        if not added.special and (added.lstrip or added.rstrip or added.single_word):
            raise UnsupportedByFormat(
                f"its added tokens match plainly, unlike {added.content!r} (lstrip, rstrip or single_word)"
            )
        kinds.setdefault(added.content, CONTROL if added.special else USER_DEFINED)
    unused = dict(spec.sentencepiece.unused if spec.sentencepiece else ())
    unknown = model.unk_token or ("<unk>" if model.byte_fallback else None)
    ids = spec.ids
    if unknown is None or unknown not in ids:
        raise UnsupportedByFormat("it needs an unknown token, and this tokenizer has none")
    kinds[unknown] = UNKNOWN
    scores = _merge_scores(model) if isinstance(model, Bpe) else dict(model.vocab)
    names = {index: token for token, index in ids.items() if token and "\0" not in token}
    for index in range(spec.id_count):
        # A control piece holds the place of whatever no text can reach.
        token = names.get(index, f"<unused id {index}>")
        kind = kinds.get(token, UNUSED if index in unused else NORMAL if token in scores else CONTROL)
        proto.pieces.add(piece=token, type=kind, score=scores[token] if kind in (NORMAL, UNUSED) else 0.0)
    trainer.model_prefix, trainer.model_type = WRITER, BPE if isinstance(model, Bpe) else UNIGRAM
    trainer.vocab_size, trainer.byte_fallback = len(proto.pieces), model.byte_fallback
    trainer.unk_id, trainer.unk_piece = ids[unknown], unknown


def _merge_scores(model: Bpe) -> dict[str, float]:
    """An earlier merge scores higher. Single characters come last, as in SentencePiece's own models."""
    if any(model.affixes):
        raise UnsupportedByFormat("it has no subword prefix or end-of-word suffix")
    if not model.byte_fallback and not model.fuse_unk:
        raise UnsupportedByFormat(
            "it makes one token of a run of unknown characters, and this tokenizer does not (fuse_unk)"
        )
    made = [left + right for left, right in model.merges]
    ordered = dict.fromkeys(made + [token for token in model.vocab if len(token) == 1])
    return {token: -float(rank) for rank, token in enumerate(ordered)}


def _set_roles(proto: Any, definition: Definition) -> None:
    config = definition.config.portable(definition.spec)
    controls = {piece.piece: index for index, piece in enumerate(proto.pieces) if piece.type == CONTROL}
    for role in ("bos", "eos", "pad"):
        token = config.role(role)
        setattr(proto.trainer_spec, f"{role}_id", controls.get(token, -1))
        if token in controls:
            setattr(proto.trainer_spec, f"{role}_piece", token)


def make_texts(proto: Any, differences: list[str]) -> list[str]:
    """Text to try the model on, clear of its known differences."""
    texts = make_trial_texts([piece.piece.replace(SPACE, " ") for piece in proto.pieces if piece.type == NORMAL])
    texts += [f"a{piece.piece}b {piece.piece} c" for piece in proto.pieces if piece.type in (USER_DEFINED, CONTROL)]
    if _LEADING_SPACE in differences:
        added = tuple(piece.piece for piece in proto.pieces if piece.type == USER_DEFINED)
        texts = [text for text in (text.lstrip(" ") for text in texts) if not text.startswith(added)]
    if _COMBINING_MARKS in differences:
        texts = [text for text in texts if unicodedata.is_normalized("NFKC", text)] + ["ﬁ Ａ½ e\u0301\xa0x"]
    return texts

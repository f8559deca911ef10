"""A tokenizer as a GGUF vocabulary: a file with no weights, which llama.cpp loads."""

import io
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import eq
from typing import NamedTuple

from tokenmill.models.algorithms import MAX_VOCABULARY
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Bpe, Unigram, WordPiece
from tokenmill.spec.presets import preset
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import BYTE_OF, GPT2, MATCH_ALL_TEXT, SPACE, ByteLevel, Other, Regex, Split, Step, flatten
from tokenmill.tokenizer.check import WRITER, Conversion, UnsupportedByFormat, describe_step, make_trial_texts
from tokenmill.tokenizer.convert import from_gguf, from_sentencepiece, to_sentencepiece
from tokenmill.tokenizer.convert.from_sentencepiece import CONTROL, NORMAL, UNUSED, USER_DEFINED
from tokenmill.tokenizer.convert.gguf_file import DIGIT, KEY, PRE_TOKENIZERS, read_metadata, write_vocabulary
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.types import Json

SUFFIXES = (".gguf",)

_MARK = {"general.name": f"{WRITER} vocabulary"}
_NO_WEIGHTS = (
    "the file holds the vocabulary and no weights; for a whole model, see docs/exporting.md, "
    "which hands it to llama.cpp's converter"
)
_NFC = "llama.cpp does not normalise, so give it text that is in NFC already"
_ACCENTS = "llama.cpp strips accents by rules of its own, which differ for Hangul and some other scripts"
_LONG_WORDS = "llama.cpp splits a word of any length, where this tokenizer makes a very long one unknown"
_FLAGS = "llama.cpp matches added tokens plainly, without lstrip, rstrip or single_word"
_SURROUNDINGS = "llama.cpp puts at most one token before a text and one after it"
_MERGES_SPECIAL_TEXT = "llama.cpp may merge the text of a special token into that token"


class _Vocabulary(NamedTuple):
    keys: Json  # Those under `tokenizer.ggml.`
    texts: list[str]
    differences: list[str]
    is_tie: Callable[[list[int], list[int]], bool] = eq


def convert(definition: Definition) -> Conversion:
    spec = definition.spec
    if spec.id_count > MAX_VOCABULARY:
        raise UnsupportedByFormat(f"it needs a token for every id, and this tokenizer's go up to {spec.id_count - 1:,}")
    if isinstance(spec.model, WordPiece):
        keys, texts, differences, is_tie = _export_wordpiece(spec)
    elif isinstance(spec.model, Bpe) and spec.is_byte_level:
        keys, texts, differences, is_tie = _export_byte_level(spec, spec.model)
    elif isinstance(spec.model, Bpe | Unigram) and not spec.is_byte_level:
        keys, texts, differences, is_tie = _export_sentencepiece(definition)
    else:
        raise UnsupportedByFormat(f"llama.cpp has no {'byte-level ' * spec.is_byte_level}{spec.model.name} model")
    differences += [_FLAGS] * any(token.lstrip or token.rstrip or token.single_word for token in spec.added_tokens)
    differences += [_SURROUNDINGS] * any(len(ids) > 1 for ids in spec.surroundings())
    metadata = _MARK | {KEY + key: value for key, value in (keys | _export_roles(definition)).items() if value != []}
    if keys.get("merges") == []:
        raise UnsupportedByFormat("llama.cpp needs at least one merge")
    content = write_vocabulary(metadata, definition.config.settings.get("chat_template"))
    # llama.cpp is no Python package, so the file is read back under its rules.
    read_back = Tokenizer(from_gguf.convert(read_metadata(io.BytesIO(content)))[0])
    ids = dict(zip(texts, read_back.encode_batch(texts), strict=True))
    files = {SUFFIXES[0]: content}
    return Conversion(
        files, lambda text: ids[text].tolist(), texts, differences, is_tie, "llama.cpp's rules", _NO_WEIGHTS
    )


def is_own(files: dict[str, bytes]) -> bool:
    """Whether these existing files, by suffix, are an earlier export."""
    with suppress(ValueError):
        return read_metadata(io.BytesIO(files[SUFFIXES[0]])).items() >= _MARK.items()
    return False


def _list_tokens(spec: Spec) -> Json:
    """Every id's token and type."""
    names, added = {index: token for token, index in spec.ids.items() if token}, spec.added
    kinds = {token.id: CONTROL if token.special else USER_DEFINED for token in added.values()}
    return {
        "tokens": [names.get(index, f"[PAD{index}]") for index in range(spec.id_count)],
        "token_type": [kinds.get(index, NORMAL if index in names else UNUSED) for index in range(spec.id_count)],
    }


def _export_byte_level(spec: Spec, model: Bpe) -> _Vocabulary:
    normalizers = flatten(spec.normalizer)
    if others := [step for step in normalizers if step != Other("NFC")]:
        raise UnsupportedByFormat(f"llama.cpp does not normalise byte-level text, as {describe_step(others[0])} does")
    if any(model.affixes):
        raise UnsupportedByFormat("llama.cpp has no subword prefix or end-of-word suffix")
    regexes = _export_regexes(spec)
    fitting = [each for each in PRE_TOKENIZERS if each.regexes == regexes]
    if not fitting:
        steps = ", then ".join(map(describe_step, flatten(spec.pre_tokenizer)))
        raise UnsupportedByFormat(
            f"llama.cpp takes no regex, only the name of one, and tokenmill knows no name for {steps} "
            "(every byte-level preset has one)"
        )
    # Where the name disagrees on `ignore_merges`, the check shows whether that matters to this vocabulary.
    chosen = min(fitting, key=lambda each: each.ignore_merges != model.ignore_merges)
    keys = {"model": "gpt2", "pre": chosen.names[0], **_list_tokens(spec), "merges": list(map(" ".join, model.merges))}
    decoded = [bytes(map(BYTE_OF.__getitem__, token)) for token in model.vocab if BYTE_OF.keys() >= set(token)]
    texts = make_trial_texts([token.decode(errors="ignore") for token in decoded])
    if normalizers:
        texts = [text for text in texts if unicodedata.is_normalized("NFC", text)]
    return _Vocabulary(keys, texts, [*chosen.differences, *[_NFC] * bool(normalizers)])


def _export_regexes(spec: Spec) -> tuple[str, ...] | None:
    """The pre-tokenizer as llama.cpp has one: regexes that split in turn. None if it is no such thing."""
    *splitters, last = flatten(spec.pre_tokenizer) or [Step()]
    if not isinstance(last, ByteLevel) or last.add_prefix_space:
        return None
    regexes = []
    for step in splitters:
        match step:
            case Split(Regex(text), "Isolated", False):
                regexes.append(text)
            case Split(Regex(text), "Removed", True) if text in MATCH_ALL_TEXT:
                regexes.append(text)
            case Other("Digits", {"individual_digits": True}):
                regexes.append(DIGIT)
            case _:
                return None
    return (*regexes, *[GPT2] * last.use_regex)


def _export_wordpiece(spec: Spec) -> _Vocabulary:
    bert = preset("bert").spec
    if spec.text_steps() != bert.text_steps() or spec.model.affixes != bert.model.affixes:
        raise UnsupportedByFormat(
            "llama.cpp's WordPiece lowers case, strips accents and splits as the preset bert does"
        )
    keys = _list_tokens(spec)
    words = [token.removeprefix("##") for token in spec.model.ids if token not in spec.added]
    keys["tokens"] = [
        token if kind != NORMAL else token[2:] if token.startswith("##") and token != "##" else SPACE + token
        for token, kind in zip(keys["tokens"], keys["token_type"], strict=True)
    ]
    return _Vocabulary({"model": "bert", "pre": "default", **keys}, make_trial_texts(words), [_ACCENTS, _LONG_WORDS])


def _export_sentencepiece(definition: Definition) -> _Vocabulary:
    """llama.cpp has both of SentencePiece's models, each with some of its options."""
    proto, differences = to_sentencepiece.build_model(definition)
    model, rules = definition.spec.model, proto.normalizer_spec
    if isinstance(model, Bpe) and (rules.precompiled_charsmap or rules.remove_extra_whitespaces):
        raise UnsupportedByFormat("llama.cpp does not normalise text or trim spaces for a BPE model")
    if model.byte_fallback != isinstance(model, Bpe):
        raise UnsupportedByFormat("in llama.cpp, BPE over characters always has byte fallback, and Unigram never has")
    keys = {
        "model": "llama" if isinstance(model, Bpe) else "t5",
        "pre": "default",
        "tokens": [piece.piece for piece in proto.pieces],
        "scores": [piece.score for piece in proto.pieces],
        "token_type": [piece.type for piece in proto.pieces],
        "add_space_prefix": rules.add_dummy_prefix,
        "remove_extra_whitespaces": rules.remove_extra_whitespaces,
        "precompiled_charsmap": rules.precompiled_charsmap or [],
    }
    texts = to_sentencepiece.make_texts(proto, differences)
    if isinstance(model, Bpe):
        vocab = model.vocab
        halves = ((token[:cut], token[cut:]) for token in definition.spec.specials for cut in range(1, len(token)))
        differences += [_MERGES_SPECIAL_TEXT] * any(left in vocab and right in vocab for left, right in halves)
    differences = [text.replace("in SentencePiece", "in llama.cpp") for text in differences]
    return _Vocabulary(keys, texts, differences, partial(from_sentencepiece.is_tie, proto))


def _export_roles(definition: Definition) -> Json:
    """Without a BOS or an EOS, llama.cpp would take an ordinary token for it, so each stands in for the other."""
    spec, config = definition.spec, definition.config.portable(definition.spec)
    ids, (before, after) = spec.ids, spec.surroundings()
    found = {role: ids[config.role(role)] for role in from_gguf.ROLES if config.role(role) in ids}
    last = "sep" if isinstance(spec.model, WordPiece) else "eos"
    in_pipeline = {"unk": spec.model.unknown_ids, "bos": before, last: after[-1:]}
    found |= {role: found_ids[0] for role, found_ids in in_pipeline.items() if found_ids}
    if not isinstance(spec.model, Unigram | WordPiece):
        found = {role: found[other] for role, other in (("bos", "eos"), ("eos", "bos")) if other in found} | found
    roles = {f"{from_gguf.ROLES[role]}_token_id": index for role, index in found.items()}
    return roles | {"add_bos_token": bool(before), "add_eos_token": bool(after) and "eos" in found}

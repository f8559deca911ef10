"""Reads a SentencePiece model as a tokenizer with the same ids, or refuses it."""

import base64
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.spec.definition import SENTENCEPIECE_RULES, Config
from tokenmill.spec.models import Bpe, Model, Unigram, number_tokens
from tokenmill.spec.spec import AddedToken, SentencePieceRules, Spec
from tokenmill.spec.steps import (
    SPACE,
    Metaspace,
    Other,
    Prepend,
    Regex,
    Replace,
    Split,
    Step,
    Template,
    build_piece_decoder,
    chain,
)
from tokenmill.types import Json

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
UNIGRAM, BPE = 1, 2
TRIM_SPACES = Replace(Regex(r"\A +| +\z| +(?= )"), "")  # What `remove_extra_whitespaces` does.
DROP_SPACES = Split(" ", "Removed")
TIE = 1e-3  # SentencePiece adds up scores in 32-bit floats.
TRIED_PIECES = 200  # Of each kind, in the check.


def new_model() -> Any:
    """An empty `ModelProto`."""
    try:
        from sentencepiece import sentencepiece_model_pb2
    except ImportError as error:
        raise TokenmillError(
            "SentencePiece models need two more packages; run: pip install 'tokenmill[sentencepiece]'"
        ) from error
    return sentencepiece_model_pb2.ModelProto()


def convert(content: bytes, config: Config, path: Path) -> tuple[Json, Config]:
    """The tokenizer.json for the model in `content`, and `config` with its special tokens and its further rules."""
    proto = _parse(content, path)
    trainer = proto.trainer_spec
    controls = {piece.piece for piece in proto.pieces if piece.type in (UNKNOWN, CONTROL)}
    roles = {f"{role}_token": getattr(trainer, f"{role}_piece") for role in ("bos", "eos", "unk", "pad")}
    config = Config({role: name for role, name in roles.items() if name in controls} | config.settings)
    reference = _load_reference(proto, path)
    spec = replace(build_bare_spec(proto), sentencepiece=_build_rules(proto, path)).with_added(
        _list_added_tokens(proto, config)
    )
    if spec.sentencepiece:
        config |= {SENTENCEPIECE_RULES: asdict(spec.sentencepiece)}
    ids = spec.ids
    for index, token in (config.settings.get("added_tokens_decoder") or {}).items():
        if ids[token["content"]] != int(index):
            raise TokenmillError(
                f"{path} gives {token['content']!r} the id {ids[token['content']]}, but its configuration says "
                f"{index}; load the folder in transformers, and give what save_pretrained writes"
            )
    encode = _build_encoder(spec)
    for kind, text in _iter_trials(proto):
        if (ours := encode(text)) != (theirs := reference.encode(text)) and not is_tie(proto, ours, theirs):
            raise TokenmillError(
                f"{path} would get other ids than sentencepiece gives it for {kind}, such as {text!r:.40}; "
                "give the model's tokenizer.json"
            )

    def ends(role: str, default: bool) -> list[str]:
        """Where the configuration is silent, BPE models follow Llama and Unigram models T5."""
        token = config.role(role)
        return [token] if token and config.settings.get(f"add_{role}_token", default) else []

    before, after = ends("bos", trainer.model_type == BPE), ends("eos", trainer.model_type == UNIGRAM)
    processor = Template.surround(before, after, ids) if before or after else None
    return replace(spec, post_processor=processor).to_json(), config


def build_bare_spec(proto: Any, merged: tuple[int, ...] = (NORMAL, UNUSED)) -> Spec:
    """The pipeline and the vocabulary, without added tokens or a post-processor. BPE makes the `merged` types."""
    return replace(_build_pipeline(proto), model=_build_model(proto, merged))


def _parse(content: bytes, path: Path) -> Any:
    proto = new_model()
    from google.protobuf.message import DecodeError

    try:
        proto.ParseFromString(content)
    except DecodeError:
        proto.Clear()
    if not any(piece.type == UNKNOWN for piece in proto.pieces) or not proto.HasField("normalizer_spec"):
        raise TokenmillError(f"{path} is not a whole SentencePiece model; give the model's tokenizer.json")
    if proto.trainer_spec.model_type not in (UNIGRAM, BPE) or proto.trainer_spec.treat_whitespace_as_suffix:
        raise TokenmillError(
            f"{path} is a word or character model, or puts spaces at the ends of pieces, which tokenizer.json cannot "
            "express; give a BPE or Unigram model that puts them first"
        )
    return proto


def _build_model(proto: Any, merged: tuple[int, ...]) -> Model:
    unknown = next(index for index, piece in enumerate(proto.pieces) if piece.type == UNKNOWN)
    byte_fallback = proto.trainer_spec.byte_fallback
    if proto.trainer_spec.model_type == UNIGRAM:
        # SentencePiece never finds these two kinds in text. Here they lose to their own characters instead.
        lowest = min((piece.score for piece in proto.pieces if piece.type == NORMAL), default=0.0)
        scored = [
            (at.piece, len(at.piece) * lowest - 1 if at.type in (UNUSED, BYTE) else at.score) for at in proto.pieces
        ]
        return Unigram(unknown, scored, byte_fallback)
    # SentencePiece joins any two neighbours that spell a piece, the best-scored piece first. Of equal scores it
    # takes the leftmost, so that a run of spaces grows from its start: hence longer pieces first.
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type in merged}
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=lambda piece: (-scores[piece], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    vocab, unk_token = number_tokens([piece.piece for piece in proto.pieces]), proto.pieces[unknown].piece
    return Bpe(vocab=vocab, merges=merges, unk_token=unk_token, fuse_unk=True, byte_fallback=byte_fallback)


def _build_rules(proto: Any, path: Path) -> SentencePieceRules | None:
    """None if tokenizer.json says all that the model does."""
    unused = []
    if proto.trainer_spec.model_type == BPE and any(piece.type == UNUSED for piece in proto.pieces):
        # Wherever merges make a piece, they take the same steps as in its own text. So it is always split the same way.
        raw = new_model()
        raw.CopyFrom(proto)
        raw.normalizer_spec.Clear()
        raw.normalizer_spec.add_dummy_prefix = raw.normalizer_spec.remove_extra_whitespaces = False
        encode = _load_reference(raw, path).encode
        known = {piece.piece for piece in proto.pieces if piece.type in (NORMAL, UNUSED)}
        for index, text in ((index, piece.piece) for index, piece in enumerate(proto.pieces) if piece.type == UNUSED):
            can_occur = len(text) == 1 or any({text[:cut], text[cut:]} <= known for cut in range(1, len(text)))
            if can_occur and (parts := encode(text)) != [index]:
                unused.append((index, parts))
    user_defined = [piece.piece for piece in proto.pieces if _is_after_prefix(proto, piece)]
    return SentencePieceRules(user_defined, unused) if user_defined or unused else None


def _is_after_prefix(proto: Any, piece: Any) -> bool:
    """Whether it is a user-defined piece that is looked for once a `▁` stands before the text."""
    return bool(piece.type == USER_DEFINED and proto.normalizer_spec.add_dummy_prefix)


def _build_pipeline(proto: Any) -> Spec:
    rules = proto.normalizer_spec
    steps: list[Step] = []
    splitters: list[Step] = []
    if rules.precompiled_charsmap:
        table = base64.b64encode(rules.precompiled_charsmap).decode()
        steps.append(Other("Precompiled", {"precompiled_charsmap": table}))
    within_words = not any(SPACE in piece.piece[1:] or piece.type == USER_DEFINED for piece in proto.pieces)
    if rules.remove_extra_whitespaces and rules.add_dummy_prefix and rules.name.startswith("nmt_") and within_words:
        # These rules turn other whitespace into spaces, so splitting at spaces drops the extra ones.
        splitters = [DROP_SPACES, Metaspace()]
    else:
        if rules.remove_extra_whitespaces:
            steps.append(TRIM_SPACES)
        steps += [Prepend(SPACE)] * rules.add_dummy_prefix + [Replace(" ", SPACE)]
    normalizer, splitter = chain("normalizers", *steps), chain("pretokenizers", *splitters)
    return Spec(
        normalizer=normalizer, pre_tokenizer=splitter, decoder=build_piece_decoder(strip=rules.add_dummy_prefix)
    )


def _list_added_tokens(proto: Any, config: Config) -> list[AddedToken]:
    """With no tokenizer.json, the configuration is the only record of tokens added after the model was made."""
    tokens = {
        piece.piece: AddedToken(
            piece.piece,
            special=piece.type != USER_DEFINED,
            normalized=piece.type == USER_DEFINED and not _is_after_prefix(proto, piece),
        )
        for piece in proto.pieces
        if piece.type in (UNKNOWN, CONTROL, USER_DEFINED)
    }
    sentinels = [
        f"<extra_id_{index}>" for index in reversed(range(config.settings.get("extra_ids") or 0))
    ]  # T5's order.
    numbered_first = Config({"added_tokens_decoder": config.settings.get("added_tokens_decoder")}).named_tokens()
    listed = {} if any(token.content in sentinels for token in numbered_first) else {"extra_special_tokens": sentinels}
    for token in [*Config(listed).named_tokens(), *config.named_tokens()]:
        tokens.setdefault(token.content, token)
    return list(tokens.values())


def is_tie(proto: Any, ours: list[int], theirs: list[int]) -> bool:
    """Whether these are two Unigram splits of one text with the same score."""
    if proto.trainer_spec.model_type != UNIGRAM or max(ours, default=0) >= len(proto.pieces):
        return False
    texts = {"".join(proto.pieces[index].piece for index in ids) for ids in (ours, theirs)}
    scores = [sum(proto.pieces[index].score for index in ids) for ids in (ours, theirs)]
    return len(texts) == 1 and math.isclose(*scores, abs_tol=TIE)


def _load_reference(proto: Any, path: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    try:
        return SentencePieceProcessor(model_proto=proto.SerializeToString())
    except (RuntimeError, ValueError) as error:
        raise TokenmillError(
            f"sentencepiece refuses {path} ({error!s:.100}); give the model's tokenizer.json"
        ) from error


def _build_encoder(spec: Spec) -> Callable[[str], list[int]]:
    """Keeps special tokens as text. The library serves where it can, since it needs no kernel compiled."""
    if spec.sentencepiece:
        from tokenmill.encode.encoder import Encoder
        from tokenmill.text.batch import Batch
        from tokenmill.text.strings import Strings

        encoder = Encoder(spec, cache_bytes=0)
        return lambda text: encoder.encode(Batch(Strings.of([text]))).ids.tolist()
    converted = spec.in_library()
    converted.encode_special_tokens = True
    return lambda text: converted.encode(text, add_special_tokens=False).ids


def _iter_trials(proto: Any) -> Iterator[tuple[str, str]]:
    """Texts on which the two formats are apt to differ, each with a name for its kind."""

    def pieces(kind: int) -> list[str]:
        found = [piece.piece.replace(SPACE, " ") for piece in proto.pieces if piece.type == kind]
        return found[:: len(found) // TRIED_PIECES + 1]

    ordinary = ["The fox can't jump 1,234.5 m.", "def f():\n\treturn  0 \r\n", "a naïve Привет 中文 😀 ﬁ e\u0301"]
    yield from (("some ordinary text", text) for text in ordinary + [f"a{piece}b" for piece in pieces(NORMAL)])
    yield from (("text that starts with a space", text) for text in (" the end", "  the end", " "))
    yield from (("rare white space", f"a{blank}b") for blank in "\x0b\x1c\x85\xa0\u1680\u2028\u3000" + SPACE)
    yield "the text of a byte token", "a <0x41> b"
    for piece in pieces(USER_DEFINED):
        yield from (("text beside a user-defined piece", text) for text in (f"a{piece}b", f"a {piece} b", piece))
    yield from (("text that spells an unused piece", f"a{piece}b {piece * 2}") for piece in pieces(UNUSED))

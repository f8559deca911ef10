"""A finished tokenizer, and the encoders that it builds at first use."""

import copy
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tokenmill.encode.framing import Framing, Parsed, ParseSpecial, apply_parse_special, check_parse_special
from tokenmill.errors import TokenmillError, UsageError, local_path
from tokenmill.execution.compiling import prepare
from tokenmill.execution.deferring import DeferredBuild
from tokenmill.execution.resources import BATCH_BYTES, Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.forks import delaying_forks
from tokenmill.spec.definition import Config, Definition
from tokenmill.spec.library import is_failure
from tokenmill.spec.models import Unigram
from tokenmill.spec.spec import Spec
from tokenmill.tokenizer.folder import render_folder, write_folder
from tokenmill.tokenizer.loading import read_tokenizer
from tokenmill.tokenizer.reference import Reference, build_span_tokenizer
from tokenmill.types import Array, Int32s, Json

if TYPE_CHECKING:
    from tokenmill.encode.decoder import Decoder
    from tokenmill.encode.encoder import Encoder
    from tokenmill.encode.lines import LineEncoder
    from tokenmill.text.batch import Batch, Chunk

Thing = TypeVar("Thing")

MAX_UNWAITED = 1 << 16  # For a longer text, `encode` waits until the kernels are compiled.
_MAX_CHOICES = 4  # Of `parse_special`, whose encoders are kept. Each may take a hundred megabytes.


class Tokenizer:
    """Turns text into ids and back. It never changes, so threads may share it, and it pickles.

    Get one from `tokenmill.train`, `tokenmill.extend` or `Tokenizer.load`.
    """

    def __init__(self, definition: Definition) -> None:
        if not isinstance(definition, Definition):
            raise UsageError("a Tokenizer is not made directly; use Tokenizer.load(...) or tokenmill.train(...)")
        self._definition = definition
        self._encoders = _LazyEncoders(definition)

    @classmethod
    def load(cls, source: Any) -> "Tokenizer":
        """Loads a folder, a tokenizer.json, a SentencePiece model, a Hub id, or another library's tokenizer."""
        return source if isinstance(source, Tokenizer) else cls(read_tokenizer(source))

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a folder that `Tokenizer.load` and transformers' `AutoTokenizer.from_pretrained` both read."""
        if rules := self._definition.spec.sentencepiece:
            raise TokenmillError(
                f"cannot save this SentencePiece model as a tokenizer.json, which would give other ids for "
                f"{rules.describe()}; keep the model's own file, which tokenmill takes wherever it takes a folder"
            )
        write_folder(local_path("folder", folder), files_of(self), overwrite=overwrite)

    @property
    def vocab_size(self) -> int:
        """The highest id plus one, added tokens included."""
        return self._definition.spec.id_count

    @property
    def summary(self) -> Json:
        """What it is and, if tokenmill made it, how: ready for JSON."""
        spec = self._definition.spec
        return {
            "kind": "tokenizer",
            "model": spec.model.name,
            "vocab_size": self.vocab_size,
            "added_tokens": len(spec.added_tokens),
            "special_tokens": spec.specials,
            "byte_fallback": spec.model.byte_fallback,
            **copy.deepcopy(self._definition.history),
        }

    @property
    def bos_id(self) -> int | None:
        """The id that starts a document, or None if the tokenizer names none."""
        return self._encoders.roles()["bos"]

    @property
    def eos_id(self) -> int | None:
        """The id that ends a document, or None if the tokenizer names none."""
        return self._encoders.roles()["eos"]

    @property
    def pad_id(self) -> int | None:
        """The id of the padding token, or None if the tokenizer names none."""
        return self._encoders.roles()["pad"]

    def id_to_token(self, id: int) -> str | None:
        """The token as the vocabulary spells it, such as `Ġworld`, or None if there is no such id."""
        try:
            return self._encoders.tokens().get(operator.index(id))
        except TypeError as error:
            raise UsageError(f"id_to_token takes one whole number, not {type(id).__name__}") from error

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, or None if there is no such token."""
        if not isinstance(token, str):
            raise UsageError(f"token_to_id takes one str, not {type(token).__name__}")
        return self._encoders.ids().get(token)

    def encode(self, text: str, *, parse_special: ParseSpecial = False) -> Int32s:
        """The ids of `text`, with no BOS or EOS.

        A special token's text is not parsed, unless `parse_special` is True or a collection that holds that token.
        """
        if not isinstance(text, str):
            raise UsageError(f"encode takes one str, not {type(text).__name__}; for many texts, use encode_batch")
        parsed = parse_special if parse_special is False or parse_special is True else self._parsed(parse_special)
        if len(text) <= MAX_UNWAITED:
            lines = self._encoders.lines.get(parsed) or self._encoders.poll_lines(parsed, len(text))
            try:
                ids = lines.encode(text.encode()) if lines else self._encoders.reference(parsed).encode(text)
            except UnicodeEncodeError:  # The long way says where.
                ids = None
            if ids is not None:
                return ids
        with delaying_forks():
            return _encode_all(self._encoders.encoder(parsed), [text])[0]

    def encode_batch(self, texts: Iterable[str], *, parse_special: ParseSpecial = False) -> list[Int32s]:
        """`encode` for each text, on all cores if there is enough to do."""
        texts, parsed = _check_texts(texts), self._parsed(parse_special)
        with delaying_forks():
            return _encode_all(self._encoders.encoder(parsed), texts) if texts else []

    def offsets(self, text: str, *, parse_special: ParseSpecial = False) -> list[tuple[int, int]]:
        """For each id that `encode` gives, its `(start, stop)` in characters of `text`, as `tokenizers` has it.

        Tokens that share the bytes of one character share its span. With GPT-2, "Hi there" gives [(0, 2), (2, 8)].
        """
        if not isinstance(text, str):
            raise UsageError(f"offsets takes one str, not {type(text).__name__}")
        parsed, engines = self._parsed(parse_special), self._encoders
        reference = engines.reference(parsed)
        try:
            encoding = engines.library().encode(text, add_special_tokens=False)
            if not reference.agrees_with(encoding):
                encoding = engines.library_parsing(parsed).encode(text, add_special_tokens=False)
        except BaseException as error:
            if not is_failure(error):
                raise
            self.encode(text, parse_special=parsed)  # If that fails too, it says why.
            raise TokenmillError(f"the tokenizers library finds no offsets for this text: {error}") from error
        if not reference.is_exact and encoding.ids != self.encode(text, parse_special=parsed).tolist():
            if rules := self._definition.spec.sentencepiece:
                raise TokenmillError(
                    f"the tokenizers library finds no offsets for {rules.describe()}; use sentencepiece"
                )
            raise TokenmillError(
                "the tokenizers library finds no offsets for this text, as a Replace pattern matches the empty string "
                "at its start, or an added token normalizes to nothing; change that pattern or token"
            )
        spans: list[tuple[int, int]] = encoding.offsets
        return spans

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        """The text of `ids`, with their special tokens unless `skip_special`."""
        if skip_special not in (False, True):
            raise UsageError(f"skip_special must be True or False, not {skip_special!r}")
        if type(ids) is not list and not (type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype.kind in "iu"):
            ids = _check_ids(ids)
        decoder = self._encoders.decoder.built or self._encoders.decoder.poll(len(ids))
        if decoder and (text := decoder.decode(ids, skip_special)) is not None:
            return text
        numbers, tokens = _check_ids(ids), self._encoders.tokens()
        if not all(map(tokens.__contains__, numbers)):
            unknown = min(number for number in numbers if number not in tokens)
            raise TokenmillError(f"this tokenizer has no id {unknown}; were the ids made by another one?")
        return str(self._encoders.library().decode(numbers, skip_special_tokens=bool(skip_special)))

    def decode_batch(self, sequences: Iterable[Iterable[int]], skip_special: bool = False) -> list[str]:
        """`decode` for each sequence of ids, such as the rows of an array."""
        if not isinstance(sequences, Iterable):
            raise UsageError(f"decode_batch takes sequences of ids, not {type(sequences).__name__}")
        texts: list[str] = []
        for ids in sequences:
            try:
                texts.append(self.decode(ids, skip_special))
            except TokenmillError as error:
                raise type(error)(f"sequence {len(texts)}: {error}") from error
        return texts

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[Definition]]:
        return Tokenizer, (self._definition,)

    def __repr__(self) -> str:
        return f"<tokenmill.Tokenizer: {self._definition.spec.model.name}, {self.vocab_size:,} tokens>"

    def _parsed(self, parse_special: object) -> Parsed:
        return check_parse_special(self._definition.spec, parse_special)


def get_definition(tokenizer: Tokenizer) -> Definition:
    return tokenizer._definition


def get_spec(tokenizer: Tokenizer) -> Spec:
    return tokenizer._definition.spec


def get_config(tokenizer: Tokenizer) -> Config:
    return tokenizer._definition.config


def files_of(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The saved folder, in the order of writing."""
    return render_folder(tokenizer._definition)


def _check_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise UsageError(f"encode_batch takes a list of str, not {type(texts).__name__}; for one text, use encode")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise UsageError(f"text {index} is {type(text).__name__}, not str; decode it or leave it out")
    return texts


def _check_ids(ids: Any) -> list[int]:
    try:
        return list(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
    except TypeError as error:
        raise UsageError(f"decode takes one sequence of whole numbers ({error})") from error


def _encode_all(encoder: "Encoder", texts: list[str]) -> list[Int32s]:
    def encode(chunk: "Chunk") -> tuple[bool, list[Array]]:
        batch = chunk.parse()
        encoded = encoder.encode(batch)
        return batch.continued, [encoded.ids[a:b] for a, b in pairwise(accumulate(encoded.lengths.tolist(), initial=0))]

    if sum(map(len, texts)) <= BATCH_BYTES // 4:
        return encode(_make_batch(texts))[1]
    documents: list[Array] = []
    fragments: dict[int, list[Array]] = {}
    for continued, ids in ordered_map(encode, _iter_chunks(encoder, texts), Resources.of().threads):
        if continued:
            fragments.setdefault(len(documents) - 1, [documents[-1]]).extend(ids)
        else:
            documents += ids
    for index, pieces in fragments.items():
        documents[index] = np.concatenate(pieces)
    return documents


def _make_batch(texts: list[str]) -> "Batch":
    from tokenmill.text.batch import Batch
    from tokenmill.text.strings import Strings

    try:
        return Batch(Strings.of(texts))
    except UnicodeEncodeError as error:
        place = f"text {texts.index(error.object)}, character {error.start}"
        raise TokenmillError(f"{place} is a lone surrogate, which is not valid Unicode; remove it") from error


def _iter_chunks(encoder: "Encoder", texts: list[str]) -> Iterator["Chunk"]:
    from tokenmill.corpus.corpus import Corpus, shards_of

    for shard in shards_of(Corpus(iter(texts))):
        yield from encoder.chunks(shard, BATCH_BYTES)


class _LazyEncoders:
    """What a `Tokenizer` builds at first use: each thing once, however many threads ask for it at the same moment."""

    def __init__(self, definition: Definition) -> None:
        self._spec, self._config = definition.spec, definition.config
        self._lock = threading.RLock()
        self.lines: dict[Parsed, LineEncoder] = {}
        self._built: dict[str, dict[Parsed, Any]] = {"lines": self.lines}
        self.decoder = DeferredBuild(lambda: self._once("decoder", self._build_decoder))

    def _build_decoder(self) -> "Decoder | None":
        from tokenmill.encode.decoder import Decoder, build_decoder

        prepare(Decoder)
        spec = self._spec
        # Some versions of the library decode the normalized text of such a token.
        normalized = [token.id for token in spec.added_tokens if token.normalized and spec.normalizer]
        tokens = self.tokens() | {index: self.library().id_to_token(index) for index in normalized}
        return build_decoder(spec.decoder, tokens, spec.specials)

    def encoder(self, parsed: Parsed) -> "Encoder":
        def build() -> "Encoder":
            from tokenmill.encode.encoder import Encoder

            return Encoder(self._spec, parse_special=parsed, dtype=np.int32)

        return self._once("encoder", build, parsed)

    def poll_lines(self, parsed: Parsed, characters: int) -> "LineEncoder | None":
        """None while its kernels are not compiled."""
        deferred = self._once("deferred", lambda: DeferredBuild(lambda: bool(self._line_encoder(parsed))), parsed)
        return self._line_encoder(parsed) if deferred.poll(characters) else None

    def _line_encoder(self, parsed: Parsed) -> "LineEncoder":
        def build() -> "LineEncoder":
            from tokenmill.encode.lines import LineEncoder

            prepare(LineEncoder)  # Before the pipeline is built, which may have to learn Unicode tables.
            return LineEncoder(self.encoder(parsed))

        return self._once("lines", build, parsed)

    def reference(self, parsed: Parsed) -> Reference:
        def build() -> Reference:
            return Reference(apply_parse_special(self._spec, parsed), self.library())

        return self._once("reference", build, parsed)

    def library(self) -> Any:
        return self._once("library", self._spec.in_library)

    def library_parsing(self, parsed: Parsed) -> Any:
        """One that parses only these special tokens, for its spans."""
        return self._once("spans", lambda: build_span_tokenizer(apply_parse_special(self._spec, parsed)), parsed)

    def roles(self) -> dict[str, int | None]:
        """The ids of "bos", "eos" and "pad". The post-processor's word counts first, as it does in `tokenize`."""

        def build() -> dict[str, int | None]:
            config = self._config.portable(self._spec)  # As saving would fill in what a bare tokenizer.json lacks.
            named = {role: config.role(role) for role in ("bos", "eos", "pad")}
            roles = {role: self.ids().get(token) if token else None for role, token in named.items()}
            before, after = self._spec.surroundings()
            with suppress(UsageError):
                after = Framing(self._spec, self._config).eos(True)
            return roles | {role: ids[0] for role, ids in (("bos", before), ("eos", after)) if len(ids) == 1}

        return self._once("roles", build)

    def ids(self) -> dict[str, int]:
        return self._once("ids", lambda: self._spec.ids)

    def tokens(self) -> dict[int, str]:
        def build() -> dict[int, str]:
            model = self._spec.model
            if isinstance(model, Unigram):  # A piece may be listed twice.
                tokens = {index: piece for index, (piece, _) in enumerate(model.vocab)}
            else:
                tokens = {index: token for token, index in model.ids.items()}
            return tokens | {token.id: token.content for token in self._spec.added_tokens}

        return self._once("tokens", build)

    def _once(self, name: str, build: Callable[[], Thing], parsed: Parsed = False) -> Thing:
        try:
            thing: Thing = self._built[name][parsed]
        except KeyError:
            pass
        else:
            return thing
        with delaying_forks(), self._lock:
            built = self._built.setdefault(name, {})
            if parsed not in built:
                built[parsed] = build()
                if len(built) > _MAX_CHOICES:
                    del built[oldest := next(iter(built))]
                    self.lines.pop(oldest, None)  # It holds that choice's encoder.
            thing = built[parsed]
        return thing

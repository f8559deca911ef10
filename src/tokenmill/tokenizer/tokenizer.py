"""A finished tokenizer."""

import copy
import operator
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.errors import TokenmillError, UsageError, local_path
from tokenmill.execution.resources import BATCH_BYTES, Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.spec.config import Config
from tokenmill.spec.definition import Definition
from tokenmill.spec.spec import Spec
from tokenmill.tokenizer.folder import folder_files, write_folder
from tokenmill.tokenizer.loading import read_tokenizer
from tokenmill.types import Array, Int32s, Json

if TYPE_CHECKING:
    from tokenmill.encode.encoder import Encoder
    from tokenmill.text.batch import Batch, Chunk


class Tokenizer:
    """Turns text into ids and back. It never changes, so threads may share it, and it pickles.

    Get one from `tokenmill.train`, `tokenmill.extend` or `Tokenizer.load`.
    """

    def __init__(self, definition: Definition) -> None:
        if not isinstance(definition, Definition):
            raise UsageError("a Tokenizer is not made directly; use Tokenizer.load(...) or tokenmill.train(...)")
        self._definition = definition
        self._encoders: dict[bool, Encoder] = {}

    @classmethod
    def load(cls, source: Any) -> "Tokenizer":
        """Loads a folder, a tokenizer.json, a SentencePiece model, a Hub id, or another library's tokenizer."""
        return source if isinstance(source, Tokenizer) else cls(read_tokenizer(source))

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a folder that `Tokenizer.load` and transformers' `AutoTokenizer.from_pretrained` both read."""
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

    def encode(self, text: str, *, parse_special: bool = False) -> Int32s:
        """The ids of `text`, with no BOS or EOS. A special token's spelling stays text, unless `parse_special`."""
        if not isinstance(text, str):
            raise UsageError(f"encode takes one str, not {type(text).__name__}; for many texts, use encode_batch")
        return self.encode_batch([text], parse_special=parse_special)[0]

    def encode_batch(self, texts: Iterable[str], *, parse_special: bool = False) -> list[Int32s]:
        """`encode` for each text, on all cores if there is enough to do."""
        texts = _checked_texts(texts)
        encoder = self._encoder(bool(parse_special))

        def encode(chunk: "Chunk") -> tuple[bool, list[Array]]:
            batch = chunk.parse()
            encoded = encoder.encode(batch)
            return batch.continued, [encoded.ids[a:b] for a, b in pairwise([0, *encoded.lengths.cumsum().tolist()])]

        if sum(map(len, texts)) <= BATCH_BYTES // 4:
            return encode(_one_batch(texts))[1] if texts else []
        documents: list[Array] = []
        fragments: dict[int, list[Array]] = {}
        for continued, ids in ordered_map(encode, _chunks(encoder, texts), Resources.of().threads):
            if continued:
                fragments.setdefault(len(documents) - 1, [documents[-1]]).extend(ids)
            else:
                documents += ids
        for index, pieces in fragments.items():
            documents[index] = np.concatenate(pieces)
        return documents

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included."""
        try:
            numbers = list(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
        except TypeError as error:
            raise UsageError(f"decode takes one sequence of whole numbers ({error})") from error
        if unknown := set(numbers) - self._known_ids:
            raise TokenmillError(f"this tokenizer has no id {min(unknown)}; were the ids made by another one?")
        text: str = self._library.decode(numbers, skip_special_tokens=False)
        return text

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[Definition]]:
        return Tokenizer, (self._definition,)

    def __repr__(self) -> str:
        return f"<tokenmill.Tokenizer: {self._definition.spec.model.name}, {self.vocab_size:,} tokens>"

    def _encoder(self, parse_special: bool) -> "Encoder":
        if parse_special not in self._encoders:
            from tokenmill.encode.encoder import Encoder

            self._encoders[parse_special] = Encoder(self._definition.spec, parse_special=parse_special, dtype=np.int32)
        return self._encoders[parse_special]

    @cached_property
    def _library(self) -> Any:
        return self._definition.spec.in_library()

    @cached_property
    def _known_ids(self) -> frozenset[int]:
        return frozenset(self._definition.spec.ids.values())


def definition_of(tokenizer: Tokenizer) -> Definition:
    return tokenizer._definition


def spec_of(tokenizer: Tokenizer) -> Spec:
    return tokenizer._definition.spec


def config_of(tokenizer: Tokenizer) -> Config:
    return tokenizer._definition.config


def files_of(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The saved folder, in the order of writing."""
    return folder_files(tokenizer._definition)


def _checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise UsageError(f"encode_batch takes a list of str, not {type(texts).__name__}; for one text, use encode")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise UsageError(f"text {index} is {type(text).__name__}, not str; decode it or leave it out")
    return texts


def _one_batch(texts: list[str]) -> "Batch":
    from tokenmill.text.batch import Batch
    from tokenmill.text.strings import Strings

    try:
        return Batch(Strings.of(texts))
    except UnicodeEncodeError as error:
        place = f"text {texts.index(error.object)}, character {error.start}"
        raise TokenmillError(f"{place} is a lone surrogate, which is not valid Unicode; remove it") from error


def _chunks(encoder: "Encoder", texts: list[str]) -> Iterator["Chunk"]:
    from tokenmill.corpus.corpus import Corpus, shards_of

    for shard in shards_of(Corpus(iter(texts))):
        yield from encoder.chunks(shard, BATCH_BYTES)

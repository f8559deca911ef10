"""The public face of a token store, and of a view of some.

The modules of views are imported where they are used: they load kernels, which reading a whole store does not need.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks, is_later_rank
from tokenmill.dataset.order import MAX_SEED
from tokenmill.dataset.packing import Packing
from tokenmill.errors import TokenmillError, UsageError, require_count, require_integer
from tokenmill.execution.resources import Resources, RunOptions
from tokenmill.files.folders import Folder, Location, folder_at
from tokenmill.progress import format_count
from tokenmill.store.manifest import TOKENIZER
from tokenmill.store.reader import Documents, Reader, position_of
from tokenmill.store.statistics import combine_statistics
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import note_other_framing, require_one_tokenizer
from tokenmill.types import Array, Int64s, Json

RUN = 1 << 18  # The documents that are read together.


class Tokens:
    """The ids of a tokenized corpus, by document. Make one with `tokenize` or `Tokens.open`.

    Indexing with a slice or an array, `where`, `sample`, `shuffle`, `sort` and `split` each give a view: another
    `Tokens`, which copies no id.
    """

    def __init__(self, reader: Documents, pad_id: int | None = None) -> None:
        """`pad_id` takes the place of the one that the store was made with."""
        self._reader, self._pad_id = reader, pad_id

    @classmethod
    def open(cls, path: Location, *more: Location) -> "Tokens":
        """Opens the folder or URL of a token store or a saved view; or several of one tokenizer, joined."""
        members = [_open_documents(folder_at(location)) for location in (path, *more)]
        stores = [store for member in members for store in member.stores]
        require_one_tokenizer({str(store.folder): store for store in stores})
        for store in stores:
            store.check_sizes()
        kinds = {store.manifest.settings.chat is None: store.folder for store in stores}
        if len(kinds) > 1:
            raise UsageError(
                f"{kinds[False]} holds conversations and {kinds[True]} plain text, which are packed differently; "
                "open each on its own, and give their blocks to tokenmill.mix"
            )
        note_other_framing(stores)
        for name, times in Counter(member.name for member in members).items():
            if times > 1:
                progress.note(f"{name} is named {times:,} times, so its documents repeat")
        if not more or all(isinstance(member, Reader) for member in members):
            return cls(Reader(*stores) if more else members[0])
        from tokenmill.store.view import join

        return cls(join(members))

    @classmethod
    def from_megatron(cls, prefix: Location, *more: Location, tokenizer: Any) -> "Tokens":
        """Opens Megatron's `.bin` and `.idx` files at one or more prefixes, in place. `tokenizer` gave their ids."""
        from tokenmill.store.importing import import_megatron

        return cls(Reader(import_megatron([prefix, *more], tokenizer)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self._reader, self._pad_id)

    def __len__(self) -> int:
        return self._reader.documents

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> "Tokens": ...
    def __getitem__(self, index: Any) -> "Array | Tokens":
        """For a number, a copy of that document's ids, with its BOS and EOS; an empty or skipped row has none at all.

        For a slice, a mask or an array of indexes, a view of those documents.
        """
        if hasattr(index, "__index__") and not getattr(index, "ndim", 0):
            return self._reader.read([self._reader.document(position_of(index, len(self), "document"))])
        from tokenmill.dataset.selecting import select_indexes, select_range

        if isinstance(index, slice):
            return self._derive(select_range, range(len(self))[index])
        return Tokens(select_indexes(self._reader, index), self._pad_id)

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        documents, tokens = format_count(len(self), "document"), format_count(self._reader.tokens, "token")
        return f"<Tokens at {self._reader.name}: {documents}, {tokens}>"

    @cached_property
    def lengths(self) -> Int64s:
        """The number of ids in each document, read-only."""
        lengths = np.empty(len(self), np.int64)
        for at, run in enumerate(self._reader.lengths(RUN)):
            lengths[at * RUN : (at + 1) * RUN] = run
        lengths.flags.writeable = False
        return lengths

    def origin(self, index: int) -> Json:
        """The `file` that a document came from, its `row` in that file, from 0, and the values that were kept.

        `file` is None for text from memory or a pipe, and in a store that does not record its files.
        """
        return self._reader.origin(position_of(index, len(self), "document"))

    def show(self, index: int) -> str:
        """A document as text for a terminal, with its origin, its kept values and, in a conversation, its targets."""
        from tokenmill.dataset.blocks import describe_document, render

        return render(describe_document(self._reader, position_of(index, len(self), "document")))

    def table(self) -> Any:
        """A `pyarrow.Table` with a row for each document: `n_tokens`, `source_file`, `source_row` and what was kept."""
        import pyarrow as pa

        schema = self._reader.schema_of(self._reader.column_names)
        return pa.Table.from_batches(self._reader.table_batches(schema.names, RUN), schema)

    def removed(self) -> Any:
        """What the `dedup` or `decontaminate` that gave these documents left out, as a `pyarrow.Table`.

        Each row has the `document`'s index in that step's input, the `reason`, the `match` that it was removed for,
        their `similarity`, and the `match_source` that `match` is an index in.
        """
        import pyarrow as pa

        if not (read := getattr(self._reader, "removals", None)):
            raise UsageError(
                f"{self._reader.name} has no record of removals; call removed() on the very Tokens that dedup or "
                "decontaminate gave, or on a view that was saved from it"
            )
        return pa.Table.from_batches(list(read()))

    def search(
        self,
        phrase: str,
        *,
        ignore_case: bool = False,
        limit: int | None = None,
        threads: int | None = None,
        memory: int | str | None = None,
        cluster: Any = None,
        quiet: bool = False,
    ) -> Any:
        """Where `phrase` occurs in the text, wherever the tokens' edges lie, or its first `limit` places.

        Gives a `pyarrow.Table` with a row for each hit, in order: the `document`, whose source `origin` tells; `start`
        and `stop` in characters of its text, without BOS; and the `context`, with 40 characters on each side.
        """
        from tokenmill.curate.search import as_table, find_phrase

        with progress.quietly(quiet):
            return as_table(
                *find_phrase(self._reader, phrase, ignore_case, limit, RunOptions.of(threads, memory, cluster))
            )

    def where(self, condition: str, *, threads: int | None = None, memory: int | str | None = None) -> "Tokens":
        """The documents for which a condition in SQL, on the columns of `table()`, is true. None is an error."""
        from tokenmill.dataset.selecting import select_where

        return self._derive(select_where, condition, Resources.of(threads, memory))

    def sample(self, *, tokens: int | str, seed: int = 0) -> "Tokens":
        """Whole documents, drawn at random until they have so many `tokens`, such as `"1B"`, and kept in their order.

        With one seed, a smaller sample lies inside a larger one.
        """
        from tokenmill.dataset.selecting import sample

        seed = require_integer("seed", seed, minimum=0, maximum=MAX_SEED)
        return self._derive(sample, require_count("tokens", tokens), seed)

    def shuffle(self, *, seed: int = 0) -> "Tokens":
        """The same documents in a random order, which depends only on their number and the seed."""
        from tokenmill.dataset.selecting import shuffle

        return self._derive(shuffle, require_integer("seed", seed, minimum=0, maximum=MAX_SEED))

    def sort(self, *columns: str, threads: int | None = None, memory: int | str | None = None) -> "Tokens":
        """The same documents by ascending columns of `table()`, with nulls last. Ties keep their order."""
        from tokenmill.dataset.selecting import sort_by

        return self._derive(sort_by, columns, Resources.of(threads, memory))

    def split(self, share: float, *, seed: int = 0, by: str = "text") -> tuple["Tokens", "Tokens"]:
        """Holds out a `share` of the documents. Gives the rest, then those.

        Args:
            by: `"text"` goes by a hash of each document's text, so equal texts share a side, and no deletion or order
                moves one. The name of a kept column keeps its equal values together. `"position"` spreads an exact
                count evenly; it is used for a store that has no hashes.
        """
        from tokenmill.dataset.split import Split

        with progress.quietly(is_later_rank()):
            split = Split(self._reader, share, seed, by)
            kept, held_out = split.side(False), split.side(True)
            for side in (kept, held_out):
                if not side.tokens:
                    documents = format_count(len(self), "document")
                    progress.note(f"{side.name} has no tokens, out of {documents}; try another share or seed")
        return Tokens(kept, self._pad_id), Tokens(held_out, self._pad_id)

    def save(
        self,
        path: Location,
        *,
        copy: bool = False,
        overwrite: bool = False,
        threads: int | None = None,
        memory: int | str | None = None,
    ) -> "Tokens":
        """Saves these documents in a folder for `Tokens.open`, and gives them as opened from there.

        Args:
            copy: Writes a store of its own, with no trace of other documents. Otherwise the folder holds only the
                documents' numbers, and refers to their stores by relative paths.
        """
        from tokenmill.store import saved_view, view

        folder, resources = folder_at(path), Resources.of(threads, memory)
        if not copy:
            saved_view.save_view(view.as_view(self._reader), folder, overwrite)
        elif saved_view.holds_view(folder):
            raise TokenmillError(f"{folder} holds a view; copy to another folder")
        else:
            from tokenmill.store.copy import copy_documents

            copy_documents(self._reader, path, overwrite=overwrite, resources=resources, pad_id=self._pad_id)
        return Tokens(_open_documents(folder), self._pad_id)

    def _derive(self, step: Callable[..., Any], *arguments: object) -> "Tokens":
        return Tokens(step(self._reader, *arguments).record_step(self._reader, step, *arguments), self._pad_id)

    def blocks(
        self,
        size: int,
        *,
        packing: str | None = None,
        last: str | None = None,
        overlong: str | None = None,
        pad_id: int | None = None,
        boundaries: bool | None = None,
        fim: float | None = None,
        fim_spm: float = 0.5,
        fim_tokens: Sequence[str | int] | None = None,
        seed: int = 0,
        quiet: bool = False,
    ) -> Blocks:
        """The store as a dataset of blocks of `size` tokens. No id is copied or rewritten.

        Args:
            packing: `"concat"` runs the documents together. `"document"` never puts two in one block. `"best-fit"`
                cuts only documents that are longer than a block, and pads the little room that is left. The default
                is `"concat"`, and for conversations `"best-fit"`.
            last: Whether to `"drop"` or `"pad"` a partial block, under `"concat"` and `"document"`. The default is
                `"drop"`, and for conversations `"pad"`.
            overlong: Whether to `"split"`, `"truncate"` or `"drop"` a document that is longer than a block, under
                `"best-fit"` and `"document"`. The default is `"split"`, and for conversations `"truncate"`.
            pad_id: By default the tokenizer's padding token, else its EOS.
            boundaries: Adds `position_ids` and `lengths` to each item, for attention that stays inside a document.
                The default is False, and for conversations True.
            fim: The share of each block's documents that become examples of fill-in-the-middle.
            fim_spm: The share of those in the order suffix, prefix, middle. The others are prefix, suffix, middle.
            fim_tokens: The markers of the prefix, the suffix and the middle, and if wanted one that ends the middle.
                By default those of StarCoder, Qwen, CodeGemma, DeepSeek or Code Llama, if the tokenizer has them.
            seed: Chooses those documents and their cuts.
            quiet: Says nothing. Under torchrun, only the first rank speaks in any case.
        """
        pad_id = self._pad_id if pad_id is None else pad_id
        settings = self._reader.settings
        with progress.quietly(quiet or is_later_rank()):
            infilling = None
            if fim is None and (fim_spm != 0.5 or fim_tokens is not None or seed != 0):
                raise UsageError("fim_spm, fim_tokens and seed are about fill-in-the-middle, so give fim too")
            if fim not in (None, 0):
                from tokenmill.dataset.fim import Infilling

                infilling = Infilling(self._reader, fim, fim_spm, fim_tokens, seed)
            packed = Packing(self._reader, size, packing, last, pad_id, overlong=overlong, fim=infilling)
            if pad_id is not None and packed.padded and packed.pad_id >= (ids := settings.vocab_size):
                progress.note(f"pad_id={pad_id} is past the tokenizer's {ids:,} ids, so the model needs a row for it")
            packed.report()
        return Blocks(packed, settings.chat is not None if boundaries is None else bool(boundaries))

    @property
    def summary(self) -> Json:
        """What was read and written, ready for JSON. A view knows only its documents and tokens."""
        reader = self._reader
        stores, settings, folder = reader.stores, reader.settings, reader.stores[0].folder
        counts = combine_statistics([store.manifest.statistics for store in stores])
        paths = {"path": str(folder), **({"paths": [str(store.folder) for store in stores]} if stores[1:] else {})}
        if not isinstance(reader, Reader):
            from tokenmill.store.view import as_view

            view = as_view(reader)
            counts = {"documents": view.documents, "tokens": view.tokens}
            counts |= {"split": view.splits[-1]} if view.splits else {}
            counts |= view.curation
            paths = {"path": view.path, "view_of": paths.get("paths", [str(folder)])} if view.path else paths
        return {
            **paths,
            **counts,
            "shards": sum(len(store.manifest.parts) for store in stores),
            "dtype": settings.dtype,
            "vocab_size": settings.vocab_size,
            "bos": list(settings.bos),
            "eos": list(settings.eos),
            "parse_special": settings.parse_special,
            **({"chat": {"loss": chat.loss, "date": chat.date}} if (chat := settings.chat) else {}),
            "tokenizer": f"{folder}/{TOKENIZER}",
        }


def _open_documents(folder: Folder) -> Documents:
    try:
        return Reader(Store(folder))
    except TokenmillError:
        from tokenmill.store.saved_view import holds_view, open_view

        if not holds_view(folder):
            raise
    return open_view(folder)


def reader_of(tokens: Tokens) -> Documents:
    return tokens._reader


def with_reader(tokens: Tokens, reader: Documents) -> Tokens:
    """Other documents, with the same padding."""
    return Tokens(reader, tokens._pad_id)

"""What happens to chunks between a reader and the job: they are metered, repaired, reported on and joined."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from tokenmill import progress
from tokenmill.corpus.chunks import NO_DOCUMENTS, ROW_BYTES, AnyChunk, Deferred, invalid_rows
from tokenmill.corpus.options import ReadState
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings

_REPLACEMENT = "\ufffd"


def metered(
    chunks: Iterable[AnyChunk], size: int | None, consumed: Callable[[], int], ends_file: bool = False
) -> Iterator[AnyChunk]:
    """Gives each chunk the source bytes consumed since the one before. An empty batch has what is left of `size`."""
    done = 0
    for chunk in chunks:
        step = max((consumed() if size is None else min(consumed(), size)) - done, 0)
        done += step
        yield Deferred(chunk.work, chunk.size, step) if type(chunk) is Deferred else replace(chunk, source_bytes=step)
    yield Batch(NO_DOCUMENTS, (size or done) - done, file_ends=(0,) * ends_file)


def reported(chunks: Iterable[AnyChunk], name: str, options: ReadState, said: set[object]) -> Iterator[AnyChunk]:
    """Says each guess that the job has not `said`, and repairs text if asked to. A last batch accounts for both."""
    replaced = 0

    def say() -> None:
        for guess in options.guesses.keys() - said:
            said.add(guess)
            if message := options.guesses[guess]:
                progress.note(f"{name}: {message}")

    for chunk in chunks:
        say()
        if options.keep:
            fill = partial(_with_columns, options.keep)
            chunk = chunk.then(fill) if isinstance(chunk, Deferred) else fill(chunk)
        if not options.replaces:
            yield chunk
        elif isinstance(chunk, Deferred):
            yield replace(chunk, work=partial(_repaired, chunk))
        else:  # Fragments are cut anew later, and would lose their count.
            batch = _repaired(chunk)
            replaced += batch.replaced
            yield replace(batch, replaced=0)
    say()
    if (guessed := frozenset(guess for guess in options.guesses if guess[0])) or replaced:
        yield Batch(NO_DOCUMENTS, replaced=replaced, guessed=guessed)


def _with_columns(names: Sequence[str], batch: Batch) -> Batch:
    """Plain text, and what is left of a damaged file, have null in every column."""
    if batch.columns is not None or not (count := len(batch.documents) - batch.continues):
        return batch
    from tokenmill.corpus.readers.fields import null_columns

    return replace(batch, columns=null_columns(names, count))


def _repaired(chunk: AnyChunk) -> Batch:
    """Puts U+FFFD for what is not UTF-8, as Python's `errors="replace"` does."""
    batch = chunk.parse()
    documents, parts, done, replaced = batch.documents, [], 0, 0
    for row in invalid_rows(documents):
        text = documents[row].decode(errors="replace")
        replaced += text.count(_REPLACEMENT) - documents[row].count(_REPLACEMENT.encode())
        parts += [documents.slice(done, row), Strings.of([text])]
        done = row + 1
    if not parts:
        return batch
    parts.append(documents.slice(done, len(documents)))
    return replace(batch, documents=Strings.concatenate(parts), replaced=replaced)


def joined(chunks: Iterable[AnyChunk], batch_bytes: int) -> Iterator[AnyChunk]:
    """Puts small chunks together, as many small files give."""
    waiting: list[AnyChunk] = []
    size = 0
    try:
        for chunk in chunks:
            weight = ROW_BYTES + chunk.size if isinstance(chunk, Deferred) else _weight_of(chunk)
            alone = weight > batch_bytes // 2 or (isinstance(chunk, Batch) and (chunk.continued or chunk.continues))
            if waiting and (alone or size + weight > batch_bytes):
                yield _join(waiting, size)
                waiting, size = [], 0
            if alone:
                yield chunk
            else:
                waiting.append(chunk)
                size += weight
    except Exception:  # An error in the waiting chunks comes earlier in the corpus.
        if waiting:
            yield _join(waiting, size)
        raise
    if waiting:
        yield _join(waiting, size)


def _weight_of(batch: Batch) -> int:
    kept = 0 if batch.columns is None else int(batch.columns.nbytes)
    return ROW_BYTES * max(batch.rows_read, 1) + batch.size + kept


def _join(chunks: list[AnyChunk], size: int) -> AnyChunk:
    if len(chunks) == 1:
        return chunks[0]
    return Deferred(partial(parse_all, chunks), size, sum(chunk.source_bytes for chunk in chunks))


def parse_all(chunks: Iterable[AnyChunk]) -> Batch:
    """Makes one batch of chunks of whole documents."""
    batches = [chunk.parse() for chunk in chunks]
    filled = [batch.documents for batch in batches if len(batch.documents)]
    starts = accumulate((batch.rows_read for batch in batches), initial=0)
    columns = passed = None
    if any(batch.columns is not None for batch in batches):
        from tokenmill.text.columns import concatenate_tables

        columns = concatenate_tables(batch.columns for batch in batches)
    if any(batch.passed is not None for batch in batches):
        passed = np.concatenate([np.ones(at.rows_read, bool) if at.passed is None else at.passed for at in batches])
    return Batch(
        filled[0] if len(filled) == 1 else Strings.concatenate(filled),
        skipped=sum(batch.skipped for batch in batches),
        file_ends=tuple(start + end for batch, start in zip(batches, starts, strict=False) for end in batch.file_ends),
        replaced=sum(batch.replaced for batch in batches),
        guessed=frozenset(guess for batch in batches for guess in batch.guessed),
        columns=columns,
        passed=passed,
        found=tuple(dict.fromkeys(name for batch in batches for name in batch.found)),
    )

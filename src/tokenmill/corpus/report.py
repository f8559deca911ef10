"""What happens to chunks between a reader and the job: they are metered, repaired, reported on and joined."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

from tokenmill import progress
from tokenmill.corpus.chunks import ROW_BYTES, AnyChunk, Deferred, invalid_rows
from tokenmill.corpus.files import FileRange
from tokenmill.corpus.options import ReadState
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings

_NO_DOCUMENTS = Strings.of([])
_REPLACEMENT = "\ufffd"


def metered(chunks: Iterable[AnyChunk], part: FileRange, consumed: Callable[[], int]) -> Iterator[AnyChunk]:
    """Gives each chunk of a range the source bytes consumed since the one before. An empty batch ends the range."""
    done = 0
    for chunk in chunks:
        step = max((consumed() if part.size is None else min(consumed(), part.size)) - done, 0)
        done += step
        yield Deferred(chunk.work, chunk.size, step) if type(chunk) is Deferred else replace(chunk, source_bytes=step)
    yield Batch(_NO_DOCUMENTS, (part.size or done) - done, file_ends=(0,) if part.is_last else ())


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
        yield Batch(_NO_DOCUMENTS, replaced=replaced, guessed=guessed)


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
            rows = 1 if isinstance(chunk, Deferred) else max(len(chunk.documents), 1)
            weight = ROW_BYTES * rows + (chunk.size if isinstance(chunk, Deferred) else chunk.documents.size)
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


def _join(chunks: list[AnyChunk], size: int) -> AnyChunk:
    if len(chunks) == 1:
        return chunks[0]
    return Deferred(partial(_parse_all, chunks), size, sum(chunk.source_bytes for chunk in chunks))


def _parse_all(chunks: list[AnyChunk]) -> Batch:
    batches = [chunk.parse() for chunk in chunks]
    filled = [batch.documents for batch in batches if len(batch.documents)]
    starts = accumulate((len(batch.documents) for batch in batches), initial=0)
    return Batch(
        filled[0] if len(filled) == 1 else Strings.concatenate(filled),
        skipped=sum(batch.skipped for batch in batches),
        file_ends=tuple(start + end for batch, start in zip(batches, starts, strict=False) for end in batch.file_ends),
        replaced=sum(batch.replaced for batch in batches),
        guessed=frozenset(guess for batch in batches for guess in batch.guessed),
    )

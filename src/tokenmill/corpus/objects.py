"""Which source a Python object is."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from tokenmill.corpus.columns import choose_columns, columns_of, is_one_value, refuse_duplicate_columns, value_at
from tokenmill.corpus.files import File
from tokenmill.corpus.missing import MissingText
from tokenmill.corpus.options import ReadOptions, ReadState
from tokenmill.corpus.readers.iterables import ARRAY_ROWS, Items, is_instance
from tokenmill.corpus.sources import Source
from tokenmill.errors import UsageError

MAX_PATH = 4096


def source_of(thing: Any, options: ReadOptions) -> Source:
    name = f"the {type(thing).__name__}"
    if is_instance(thing, "datasets", "DatasetDict", "IterableDatasetDict"):
        example = f"dataset[{str(next(iter(thing), 'train'))!r}]"
        raise UsageError(f"{name} has splits ({', '.join(map(str, thing))}); pass one, as in {example}")
    is_transformed = is_instance(thing, "datasets", "Dataset") and thing.format["type"] == "custom"
    if is_transformed or is_instance(thing, "datasets", "IterableDataset"):  # Each row is made as it is asked for.
        return Items(thing, options, name, batched=False)
    if is_instance(thing, "datasets.arrow_dataset", "Column"):  # What `dataset["text"]` is.
        names: list[str] = []
        while is_instance(thing, "datasets.arrow_dataset", "Column"):
            thing, names = thing.source, [thing.column_name, *names]
        return source_of(thing, replace(options, column=".".join(names)))
    if is_instance(thing, "pandas", "DataFrame"):
        return _frame_source(thing, options, name)
    if _is_arrow(thing):
        from tokenmill.corpus.readers.tables import table_source

        return table_source(thing, options, name)
    if isinstance(thing, Mapping):
        values = (each for value in thing.values() for each in (value if isinstance(value, list | tuple) else [value]))
        _check_is_text(values, name)
        return Items([thing], options, name)
    if isinstance(thing, bytes | bytearray) or not (isinstance(thing, Iterable) or hasattr(thing, "__getitem__")):
        raise UsageError(f"a corpus is a path, a URL, a dataset or an iterable of strings, not {type(thing).__name__}")
    if isinstance(thing, list | tuple | set):
        _check_is_text(thing, "a list")
    return Items(thing, options, name)


def _check_is_text(strings: Iterable[Any], name: str) -> None:
    """Refuses strings that all name files, or look so, as URLs and globs do. Real text passes at its first."""
    found = set()
    for text in strings:
        if not isinstance(text, str) or len(text) > MAX_PATH or not text.isprintable():
            return
        found.add(exists := _exists(text))
        if not exists and (" " in text or File(text).format in (None, "text")):
            return
    if found:
        how = "name files" if found == {True} else "look like names of files"
        raise UsageError(
            f"strings in {name} are text, but these all {how}; to read the files, pass Corpus(*paths), "
            "or if they are the text, pass iter(strings)"
        )


def _exists(text: str) -> bool:
    """A bare word such as `docs` is text, even if a folder has that name."""
    path = os.path.expanduser(text)
    return os.path.isfile(path) or (os.path.isdir(path) and "/" in text and any(map(str.isalnum, text)))


def _is_arrow(thing: Any) -> bool:
    if is_instance(thing, "pandas", "Series"):
        return hasattr(thing.array, "__arrow_array__") and getattr(thing.dtype, "storage", None) == "pyarrow"
    return (
        is_instance(thing, "datasets", "Dataset")
        or is_instance(thing, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")
        or is_instance(thing, "polars", "DataFrame", "Series")
    )


def _frame_source(frame: Any, options: ReadOptions, name: str) -> Source:
    slices = [frame.iloc[at : at + ARRAY_ROWS] for at in range(0, len(frame), ARRAY_ROWS)]
    if options.convert:
        return Items(slices, options, name, stored=True)
    series = {str(label): frame.iloc[:, index] for index, label in enumerate(frame.columns)}
    firsts = {label: next(iter(column[column.notna()].head(1)), None) for label, column in series.items()}
    paths = choose_columns(columns_of([firsts]), state := ReadState.of(options), name)
    refuse_duplicate_columns([str(label) for label in frame.columns], [*paths, *((at,) for at in options.fields)], name)
    if options.selects or not is_one_value(paths):
        items = Items(slices, options, name, batched=False, stored=True, paths=paths)
        items.state.guesses.update(state.guesses)
        return items
    label, *inside = paths[0]
    column = series[label]
    if inside:
        column = column.map(lambda value: value_at(value, tuple(inside), ".".join(inside)), na_action="ignore")
    missing = MissingText(name, paths, state)
    for row in frame[(column.isna() | column.isin([""])).to_numpy(bool)].itertuples(index=False):
        missing.add_empty_row(dict(zip(map(str, frame.columns), row, strict=True)))
    missing.finish(len(frame))
    source: Any = source_of(column, ReadOptions(on_error=options.on_error))
    source.state.guesses.update(state.guesses)
    return cast(Source, source)

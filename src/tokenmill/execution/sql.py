"""SQL over Arrow tables, by DuckDB. Import this module only where it is used: it loads DuckDB and PyArrow."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from tokenmill.errors import UsageError
from tokenmill.text.columns import list_names
from tokenmill.types import Array, Json

_NOT_OF_ONE_ROW = {"SUBQUERY": "a subquery", "WINDOW": "a window", "STAR": "*", "PARAMETER": "a parameter"}
# DuckDB marks these no differently from year(), which depends only on the time zone. Most are macros.
_OF_THE_MOMENT = re.compile(r"now|today|ago|age|user|getvariable|(get_|txid_)?current_.*|transaction_.*|pg_.*")
_TYPES_FOR_NULL = (pa.null(), pa.timestamp("us"), pa.string(), pa.float64())


def connect(memory: int | None = None, spill: Path | None = None, threads: int = 1) -> Any:
    """Opens a database of its own, which reaches no file or network, but spills past `memory` bytes into `spill`."""
    config: Json = {"threads": threads, "temp_directory": os.fspath(spill or "")}
    config |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config=config | ({"memory_limit": f"{memory}B"} if memory else {}))
    for setting in ("TimeZone = 'UTC'", "python_enable_replacements = false", "enable_external_access = false"):
        connection.execute(f"SET GLOBAL {setting}")
    return connection


@cache
def _shared_connection(process: int) -> Any:
    """Conditions hold only the rows that they are given, so one database serves all. It does not survive a fork."""
    return connect()


def _query(text: str) -> list[Any]:
    with _shared_connection(os.getpid()).cursor() as cursor:
        return list(cursor.execute(text).fetchall())


def _quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@cache
def _refused_functions() -> dict[str, str]:
    rows = _query(
        "SELECT function_name, bool_or(stability = 'VOLATILE') FROM duckdb_functions() GROUP BY 1 "
        "HAVING bool_or(stability = 'VOLATILE') OR bool_and(function_type NOT IN ('scalar', 'macro'))"
    )
    return {name: "changes from run to run" if is_volatile else "is not of one row" for name, is_volatile in rows}


class Condition:
    """One SQL expression that is true or false of a row. Threads may share it.

    `meta.score` and `"meta.score"` are the same column. Given the `known` columns, a name must be one of them, in any
    case, or lead into one that is a struct. `columns` are those that it reads, and errors list the `listed` ones.
    """

    def __init__(self, text: str, known: Collection[str] | None = None) -> None:
        self.text, self.columns, self._known = text, list[str](), known
        if not isinstance(text, str) or not text.strip() or re.search("[\0\ud800-\udfff]", text):
            raise self._error("it must be a condition in SQL, such as \"language = 'en'\"")
        tree = self._parse(f"SELECT ({text}\n)")
        self._parse(f"SELECT {text}")  # The brackets above must not close any of its own.
        self._visit(tree["statements"][0]["node"]["select_list"], frozenset())
        ((self._select,),) = _query(f"SELECT json_deserialize_sql({_quote(json.dumps(tree))})")

    def mask(self, table: Any, listed: Iterable[str] = ()) -> Array:
        """Tells for each row of a table or record batch whether the condition is true. Null counts as false."""
        for null_type in _TYPES_FOR_NULL:  # A column with no values has no type, and year() cannot do without.
            columns = (table[name] for name in self.columns)
            typed = [pa.nulls(len(table), null_type) if at.type == pa.null() else at for at in columns]
            names = [f"c{number}" for number in range(len(typed) + 1)]
            try:
                return self._evaluate(pa.Table.from_arrays([*typed, pa.nulls(len(table))], names), listed)
            except duckdb.Error as error:
                problem = str(error).partition("\n")[0].partition("Error: ")[2] or str(error).partition("\n")[0]
                if null_type == pa.null():
                    first = re.sub(r"\bc(\d+)\b", self._name_of, problem).partition(". You might need")[0].rstrip(".!")
                    if "Could not choose" not in problem:
                        break
        raise self._error(first[:300], listed)

    def _evaluate(self, table: Any, listed: Iterable[str]) -> Array:
        with _shared_connection(os.getpid()).cursor() as cursor:
            cursor.register("source", table)
            (result,) = pa.RecordBatchReader.from_stream(cursor.sql(f"{self._select} FROM source")).read_all().columns
        if result.type not in (pa.bool_(), pa.null()):
            raise self._error("it is not true or false; compare it with something", listed)
        return np.concatenate([np.zeros(0, bool), *map(_is_true, result.cast(pa.bool_()).chunks)])

    def _name_of(self, found: re.Match[str]) -> str:
        return self.columns[int(found[1])] if int(found[1]) < len(self.columns) else found[0]

    def _parse(self, select: str) -> Json:
        tree: Json = json.loads(_query(f"SELECT json_serialize_sql({_quote(select)})")[0][0])
        if tree["error"] or len(tree["statements"]) != 1:
            cause = tree.get("error_message", "").replace('at or near ")"', "at its end")
            raise self._error(f"this is not one expression of SQL ({cause or 'it has several statements'})")
        return tree

    def _visit(self, node: Any, parameters: frozenset[str]) -> None:
        """Checks a syntax tree, and renames its columns c0, c1 and so on. `parameters` are those of lambdas."""
        kind = node.get("class") if isinstance(node, dict) else None
        if kind in _NOT_OF_ONE_ROW or kind == "POSITIONAL_REFERENCE":
            raise self._error(
                f"a condition is of one row's named columns, and cannot have {_NOT_OF_ONE_ROW.get(kind, '#')}"
            )
        if kind == "COLUMN_REF" and node["column_names"][0].lower() not in parameters:
            node["column_names"] = self._rename(node["column_names"])
        elif kind == "FUNCTION":
            self._check_function(node["function_name"].lower(), node["schema"])
        elif kind == "LAMBDA" and node.get("syntax_type") != "SINGLE_ARROW":  # That is JSON's operator.
            parameters |= set(_column_names(node["lhs"]))
        for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            self._visit(inner, parameters)

    def _check_function(self, name: str, schema: str) -> None:
        if schema not in ("", "main"):
            raise self._error(f"write {name}({schema}, ...) for {schema}.{name}(...)")
        if _OF_THE_MOMENT.fullmatch(name):
            raise self._error(f"{name}() changes from run to run; write its value")
        if problem := "is not of one row" if name in ("unnest", "unlist") else _refused_functions().get(name):
            raise self._error(
                f"{name}() {problem}" + "; for a share, try md5_number(id::text) % 100 < 5" * (name == "random")
            )

    def _rename(self, steps: list[str]) -> list[str]:
        name, inside = ".".join(steps), list[str]()
        if self._known is not None:
            known = {each.lower(): each for each in self._known} | {each: each for each in self._known}
            starts = ((".".join(steps[:count]), steps[count:]) for count in range(len(steps), 0, -1))
            found = ((column, rest) for start, rest in starts if (column := known.get(start, known.get(start.lower()))))
            if not (match := next(found, None)):
                raise self._error(f"there is no column {name!r}{quoting_hint(self.text, name)}")
            name, inside = match
        self.columns += [] if name in self.columns else [name]
        return [f"c{self.columns.index(name)}", *inside]

    def _error(self, problem: str, listed: Iterable[str] = ()) -> UsageError:
        names = list(listed or self._known or ())
        return UsageError(f"--where {self.text!r}: {problem}" + f"; the columns are {list_names(names)}" * bool(names))


def quoting_hint(text: str, name: str) -> str:
    """Explains `language = "en"` and `language = en`, which both name a column."""
    is_compared = re.search(rf'(?:=|<>|\blike)\s*"?{re.escape(name)}\b', text, re.IGNORECASE)
    return " (a string takes single quotes)" if is_compared else ""


def _column_names(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and "column_names" in node:
        yield node["column_names"][0].lower()
    for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _column_names(inner)


def _is_true(array: Any) -> Array:
    """Reads the bitmaps itself, since Arrow's conversions to NumPy import pandas."""
    valid, values = (
        np.unpackbits(np.frombuffer(buffer, np.uint8), bitorder="little")[array.offset :][: len(array)] if buffer else 1
        for buffer in array.buffers()
    )
    return np.broadcast_to(valid & values, len(array)).astype(bool)

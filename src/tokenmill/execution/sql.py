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
from tokenmill.progress import list_names
from tokenmill.text.cells import find_readings, is_true, read_as
from tokenmill.text.columns import group_rows
from tokenmill.types import Array, Json, as_arrow

_NOT_OF_ONE_ROW = {"SUBQUERY": "a subquery", "WINDOW": "a window", "STAR": "*", "PARAMETER": "a parameter"}
# DuckDB marks these no differently from year(), which depends only on the time zone. Most are macros.
_OF_THE_MOMENT = re.compile(r"now|today|ago|age|user|getvariable|(get_|txid_)?current_.*|transaction_.*|pg_.*")
_TYPES_FOR_NULL = (pa.null(), pa.timestamp("us"), pa.string(), pa.float64())
_ARITHMETIC = re.compile(
    r"[-+*/%^&|]|//|\*\*|<<|>>|abs|round|floor|ceil(ing)?|trunc|sign|sqrt|exp|pow(er)?|ln|log\d*|mod"
)
_CHOICES = ("OPERATOR_COALESCE", "greatest", "least", "nullif")  # Each gives one of its operands.
_ORDERINGS = ("LESSTHAN", "GREATERTHAN", "BETWEEN")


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

    `meta.score` and `"meta.score"` are the same column. Given the `known` columns, a name must be one of them, or
    lead into one that is a struct. `columns` are those that it reads, and errors list the `listed` ones.

    Where a number is wanted, a string that spells one is read as it: `zip > 500 and zip like '00%'` is true of `00501`.
    So each column is there twice, as c0 with its own values and as n0 with those numbers.
    """

    def __init__(self, text: str, known: Collection[str] | None = None) -> None:
        self.text, self.columns, self._known = text, list[str](), known
        self._as_numbers: set[str] = set()
        if not isinstance(text, str) or not text.strip() or re.search("[\0\ud800-\udfff]", text):
            raise self._error("it must be a condition in SQL, such as \"language = 'en'\"")
        tree = self._parse(f"SELECT ({text}\n)")
        self._parse(f"SELECT {text}")  # The brackets above must not close any of its own.
        self._visit(tree["statements"][0]["node"]["select_list"], frozenset(), True)
        ((self._select,),) = _query(f"SELECT json_deserialize_sql({_quote(json.dumps(tree))})")

    def mask(self, table: Any, listed: Iterable[str] = ()) -> Array:
        """Tells for each row of a table or record batch whether the condition is true. Null counts as false."""
        names = [name for name in self._as_numbers if table[name].type == pa.string()]
        if not names:
            return self._mask_alike(table, {}, listed)
        passed, readings = np.zeros(len(table), bool), {name: find_readings(table[name]) for name in names}
        for rows in group_rows(readings.values(), np.arange(len(table))):
            some = table.take(as_arrow(rows))
            numbers = {name: read_as(some[name], readings[name][rows[0]]) for name in names}
            passed[rows] = self._mask_alike(some, numbers, listed)
        return passed

    def _mask_alike(self, table: Any, numbers: dict[str, Any], listed: Iterable[str]) -> Array:
        columns = [*(table[name] for name in self.columns), *(numbers.get(name, table[name]) for name in self.columns)]
        names = [*(f"{letter}{number}" for letter in "cn" for number in range(len(self.columns))), "rows"]
        for null_type in _TYPES_FOR_NULL:  # A column with no values has no type, and year() cannot do without.
            typed = [pa.nulls(len(table), null_type) if at.type == pa.null() else at for at in columns]
            try:
                return self._evaluate(pa.Table.from_arrays([*typed, pa.nulls(len(table))], names), listed)
            except duckdb.Error as error:
                problem = str(error).partition("\n")[0].partition("Error: ")[2] or str(error).partition("\n")[0]
                if null_type == pa.null():
                    first = (
                        re.sub(r"\b[cn](\d+)\b", self._name_of, problem).partition(". You might need")[0].rstrip(".!")
                    )
                    if "Could not choose" not in problem:
                        break
        raise self._error(first[:300], listed)

    def _evaluate(self, table: Any, listed: Iterable[str]) -> Array:
        with _shared_connection(os.getpid()).cursor() as cursor:
            cursor.register("source", table)
            (result,) = pa.RecordBatchReader.from_stream(cursor.sql(f"{self._select} FROM source")).read_all().columns
        if result.type not in (pa.bool_(), pa.null()):
            raise self._error("it is not true or false; compare it with something", listed)
        return is_true(result.cast(pa.bool_()))

    def _name_of(self, found: re.Match[str]) -> str:
        return self.columns[int(found[1])] if int(found[1]) < len(self.columns) else found[0]

    def _parse(self, select: str) -> Json:
        tree: Json = json.loads(_query(f"SELECT json_serialize_sql({_quote(select)})")[0][0])
        if tree["error"] or len(tree["statements"]) != 1:
            cause = tree.get("error_message", "").replace('at or near ")"', "at its end")
            raise self._error(f"this is not one expression of SQL ({cause or 'it has several statements'})")
        return tree

    def _visit(self, node: Any, parameters: frozenset[str], as_number: bool) -> None:
        """Checks a syntax tree, and renames its columns c0, c1 and so on. `parameters` are those of lambdas."""
        kind = node.get("class") if isinstance(node, dict) else None
        if kind in _NOT_OF_ONE_ROW or kind == "POSITIONAL_REFERENCE":
            raise self._error(
                f"a condition is of one row's named columns, and cannot have {_NOT_OF_ONE_ROW.get(kind, '#')}"
            )
        if kind == "COLUMN_REF" and node["column_names"][0].lower() not in parameters:
            node["column_names"] = self._rename(node["column_names"], as_number)
        elif kind == "FUNCTION":
            self._check_function(node["function_name"].lower(), node["schema"])
        elif kind == "LAMBDA" and node.get("syntax_type") != "SINGLE_ARROW":  # That is JSON's operator.
            parameters |= set(_column_names(node["lhs"]))
        if kind:
            as_number = _wants_numbers(node) or (as_number and _is_choice(node))
        for inner in _inside(node):
            self._visit(inner, parameters, as_number)

    def _check_function(self, name: str, schema: str) -> None:
        if schema not in ("", "main"):
            raise self._error(f"write {name}({schema}, ...) for {schema}.{name}(...)")
        if _OF_THE_MOMENT.fullmatch(name):
            raise self._error(f"{name}() changes from run to run; write its value")
        if problem := "is not of one row" if name in ("unnest", "unlist") else _refused_functions().get(name):
            raise self._error(
                f"{name}() {problem}" + "; for a share, try md5_number(id::text) % 100 < 5" * (name == "random")
            )

    def _rename(self, steps: list[str], as_number: bool) -> list[str]:
        name, inside = ".".join(steps), list[str]()
        if self._known is not None:
            starts = ((".".join(steps[:count]), steps[count:]) for count in range(len(steps), 0, -1))
            if not (match := next((each for each in starts if each[0] in self._known), None)):
                if re.search(rf"\b{re.escape(name)}\b[\w\s,)]*->\s*[^\s>'\d]", self.text):
                    raise self._error(f"write lambda {name}: ... for {name} -> ...")
                raise self._error(f"there is no column {name!r}{quoting_hint(self.text, name)}")
            name, inside = match
        self.columns += [] if name in self.columns else [name]
        self._as_numbers |= {name} if as_number else set()
        return [f"{'n' if as_number else 'c'}{self.columns.index(name)}", *inside]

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
    for inner in _inside(node):
        yield from _column_names(inner)


def _inside(node: Any) -> Iterable[Any]:
    return node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def _operands(node: Any) -> Iterator[Json]:
    for inner in _inside(node):
        yield from [inner] if isinstance(inner, dict) and "class" in inner else _operands(inner)


def _is_choice(node: Json) -> bool:
    return node["class"] == "CASE" or node.get("function_name", node["type"]) in _CHOICES


def _is_number(node: Json) -> bool:
    if node["class"] == "CONSTANT":
        return node["literal"]["kind"] in ("INTEGER", "NUMERIC", "BOOLEAN")
    return bool(_ARITHMETIC.fullmatch(node.get("function_name", ""))) or (
        _is_choice(node) and any(map(_is_number, _operands(node)))
    )


def _has_string(node: Any) -> bool:
    return node == "STRING" or any(map(_has_string, _inside(node)))


def _wants_numbers(node: Json) -> bool:
    """Whether its operands are numbers or booleans: so in `a + b`, `a = 3`, `a < b` and `not a`, but not in `a = b`."""
    kind = node["type"]
    if kind.startswith("COMPARE_"):
        is_ordering = any(word in kind for word in _ORDERINGS)
        return any(map(_is_number, _operands(node))) or (is_ordering and not _has_string(node))
    return kind.startswith("CONJUNCTION_") or kind == "OPERATOR_NOT" or _is_number(node)

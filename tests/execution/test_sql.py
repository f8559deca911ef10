import pyarrow as pa
import pytest

from tokenmill import TokenmillError
from tokenmill.execution.sql import Condition
from tokenmill.text.columns import concatenate_tables, label_columns, unify_schemas, without_labels

TABLE = pa.table(
    {
        "meta.score": [1, 3, None],
        "Tags": [["a"], [], ["b", "a"]],
        "info": [{"n": 1}, {"n": 2}, None],
        "none": pa.nulls(3),
        "it's": ["x", "y", "x"],
    }
)


@pytest.mark.parametrize(
    ("text", "columns", "mask"),
    [
        ("meta.score >= 3", ["meta.score"], [0, 1, 0]),
        ('"meta.score" < 2.5 or meta.score is null -- a remark', ["meta.score"], [1, 0, 1]),
        ("not (info.n = 2)", ["info"], [1, 0, 0]),
        ("len([t for t in Tags if t > 'a']) > 0", ["Tags"], [0, 0, 1]),
        ("year(none) > 2000 or \"it's\" in ('y', 'it''s')", ["none", "it's"], [0, 1, 0]),
        ("none", ["none"], [0, 0, 0]),
        ("1 + 1 = 2", [], [1, 1, 1]),
    ],
)
def test_a_condition_reads_its_columns_and_null_is_false(text, columns, mask):
    condition = Condition(text, TABLE.column_names)
    assert condition.columns == columns
    assert condition.mask(TABLE).tolist() == list(map(bool, mask))
    assert condition.mask(TABLE[:0]).tolist() == []


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "must be a condition"),
        ("meta.score >", "not one expression"),
        ("true; select 1", "not one expression"),
        ("true) from t where (true", "not one expression"),
        ("score > 1", "no column 'score'"),
        ('"it\'s" = "x"', "single quotes"),
        ("meta.score", "not true or false"),
        ("meta.score = 'x'", "Could not convert"),
        ("nothing(meta.score)", "does not exist"),
        ("random() < 0.5", "changes from run to run"),
        ("now() > '2020-01-01'", "changes from run to run"),
        ("max(meta.score) > 1", "not of one row"),
        ("unnest(tags) = 'a'", "not of one row"),
        ("row_number() over () = 1", "a window"),
        ("none in (select 1)", "a subquery"),
    ],
)
def test_a_bad_condition_gets_one_line_with_the_columns(text, problem):
    with pytest.raises(TokenmillError, match=problem) as caught:
        Condition(text, TABLE.column_names).mask(TABLE)
    assert "\n" not in str(caught.value)
    assert "the columns are 'meta.score', 'Tags'" in str(caught.value)


def tables(*values):
    return [label_columns(pa.table({"x": [value]}), f"file{number}") for number, value in enumerate(values)]


def test_types_widen():
    assert concatenate_tables(tables(None, 1, 2.5))["x"].to_pylist() == [None, 1.0, 2.5]
    joined = concatenate_tables(tables({"a": [], "c": None}, {"b": "2020-01-01", "a": [1]}, {"a": [0.5], "c": [1]}))
    kind = pa.struct({"a": pa.list_(pa.float64()), "c": pa.list_(pa.int64()), "b": pa.string()})
    assert without_labels(joined.schema).equals(pa.schema({"x": kind}), check_metadata=True)
    assert joined["x"][1].as_py() == {"a": [1.0], "c": None, "b": "2020-01-01"}


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ((None, 1, 2, "a"), "'x' has numbers in file1, but strings in file3"),
        (({"a": 1}, {"b": [1]}, {"b": [True]}), r"'x.b\[\]' has numbers in file1, but true or false in file2"),
        ((1, 0.5, 1 << 60), "too long for a float in file2, but floats in file1"),
        ((1, 1 << 60, 0.5), "too long for a float in file1, but floats in file2"),
    ],
)
def test_a_clash_names_the_two_files(values, problem):
    *earlier, last = tables(*values)
    with pytest.raises(TokenmillError, match=problem):
        unify_schemas(concatenate_tables(earlier).schema, last.schema)

import json
import random
import tracemalloc

import pytest
from support.reading import read, read_with_statistics
from support.text import every_character, messy_documents, messy_text

from tokenmill import TokenmillError
from tokenmill.corpus.corpus import as_corpus, shards_of
from tokenmill.corpus.readers.jsonl import JsonRows
from tokenmill.text.statistics import Statistics

pytestmark = pytest.mark.kernels


@pytest.fixture
def write(tmp_path):
    def write(content, name="a.jsonl"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def kernel_only(monkeypatch):
    """Python may see only the rows without text, which it has to count."""
    decide = JsonRows.documents_in

    def only_empty(*args):
        documents = decide(*args)
        assert not any(documents)
        return documents

    monkeypatch.setattr(JsonRows, "documents_in", only_empty)


def any_value(rng, depth=0):
    kind = rng.randrange(7 if depth < 4 else 4)
    if kind < 2:
        return messy_text(rng, rng.choice([0, 1, 30]))
    if kind < 4:
        return rng.choice(
            [None, True, False, 0, -1, 10**30, 1.5, -2e-30, 1e300, float("inf"), float("-inf"), float("nan")]
        )
    if kind < 5:
        return [any_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {
        rng.choice(["text", "tex", "texts", "a", "", "é"]): any_value(rng, depth + 1) for _ in range(rng.randrange(4))
    }


def any_row(rng, path, text):
    if not path:
        return text
    members = [
        (name, any_value(rng)) for name in rng.sample(["id", "meta", "tex", "texts", "é", "b"], rng.randrange(4))
    ]
    members = [member for member in members if member[0] != path[0]] + [(path[0], any_row(rng, path[1:], text))]
    rng.shuffle(members)
    return dict(members)


def dumped(rng, row):
    separators = rng.choice([(",", ":"), (", ", ": "), (" \t, ", " \r: ")])
    return json.dumps(row, ensure_ascii=rng.random() < 0.5, separators=separators)


@pytest.mark.parametrize("path", [("text",), ("a", "text"), ("é", "a", "b"), ()])
@pytest.mark.parametrize("batch_bytes", [16, 700, 1 << 20])
def test_kernel_agrees_with_json(write, kernel_only, path, batch_bytes):
    rng = random.Random(batch_bytes)
    texts = [*messy_documents(batch_bytes, 300), None]
    lines = [dumped(rng, any_row(rng, path, text)) + rng.choice(["\n", "\r\n", " \n\n", "\n \t\n"]) for text in texts]
    file = write("".join(lines).rstrip())
    assert len(shards_of(as_corpus(file, column=".".join(path) or None), 3000)) > 5
    found, statistics = read_with_statistics(file, batch_bytes, 3000, column=".".join(path) or None, on_error="skip")
    assert found == [text or "" for text in texts] and not statistics.skipped


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_every_character(write, kernel_only, ensure_ascii):
    text = "".join(every_character())
    assert read(write(json.dumps({"text": text}, ensure_ascii=ensure_ascii)), 1 << 18) == [text]


def test_rare_spellings(write, kernel_only):
    lines = [
        r'{"text": "\/\b\f\u00E9\uD83D\uDE00\u0000"}',
        r'{"t\u0065xt": "escaped key"}',
        r'{"text": "first", "other": "x", "text": "last", "more": "y"}',
        r'{"lone": "\ud800", "text": "elsewhere", "n": [0.0E+0, -0, {}, [], [[]], ' + "9" * 5000 + "]}",
    ]
    assert read(write("\n".join(lines))) == ["/\b\fé😀\0", "escaped key", "last", "elsewhere"]


def expected_text(line):
    """What Python's parser makes of a row; None for a bad one."""
    try:
        value = json.loads(line.decode().removeprefix("\ufeff"))
        text = next((value[name] for name in value if name.strip().lower() == "text"), None)
        return "" if text is None else text.encode().decode()
    except (ValueError, AttributeError, TypeError):
        return None


@pytest.mark.parametrize("seed", range(4))
def test_damaged_rows_are_judged_as_json_judges_them(write, seed):
    rng = random.Random(seed)
    junk = [
        *(bytes([byte]) for byte in b'{}[]",:\\u0123eE.-+ \t\r\0\x1f\x80\xc3\xed\xf4nt'),
        b"\\ud83d",
        b"\\udc00",
        b"",
    ]
    lines = [b'{"text": "first"}']
    while len(lines) < 4000:
        line = bytearray(dumped(rng, any_row(rng, ("text",), messy_text(rng, rng.choice([1, 3, 25])))).encode())
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(1, len(line) + 1)
            line[at : at + rng.choice([0, 1, 1, 2, 1000])] = rng.choice(junk)
        lines.append(bytes(line))
    expected = [expected_text(line) for line in lines]
    documents, statistics = read_with_statistics(write(b"\n".join(lines)), 300 if seed else 1 << 20, on_error="skip")
    assert documents == [text or "" for text in expected]
    assert 500 < statistics.skipped == expected.count(None) < 3500


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a"])
@pytest.mark.parametrize("layout", ["array", "indented array", "indented objects", "lines", "old mac"])
def test_layouts(write, kernel_only, name, layout):
    rng, texts = random.Random(1), messy_documents(1, 1200)
    rows = [{"first": 1} | any_row(rng, ("text",), text) for text in texts]
    content = {
        "array": lambda: json.dumps(rows),
        "indented array": lambda: "\ufeff\n" + json.dumps(rows, indent=2, ensure_ascii=False) + "\r\n\n",
        "indented objects": lambda: "\n".join(json.dumps(row, indent=1) for row in rows),
        "lines": lambda: "\n".join(map(json.dumps, rows)),
        "old mac": lambda: "\r".join(map(json.dumps, rows)),
    }[layout]()
    assert read(write(content, name), shard_bytes=50_000) == texts


@pytest.mark.parametrize("seed", range(3))
def test_damaged_arrays_never_pass_for_other_text(write, seed):
    rng = random.Random(seed)
    for _ in range(150):
        content = bytearray(json.dumps([{"text": text} for text in messy_documents(rng.random(), 3)]).encode())
        at = rng.randrange(1, len(content))
        content[at : at + rng.choice([0, 1, 10**6])] = rng.choice(
            [b"", b'"', b"]", b"}", b"[", b"\\", b"\n", b"\xff", b"x"]
        )
        file = write(content, "a.json")
        try:
            expected = [row.get("text", "").encode().decode() for row in json.loads(content.decode())]
        except (ValueError, AttributeError):
            with pytest.raises(TokenmillError):
                read(file, 16, column="text")
        else:
            assert read(file, 16, on_error="skip") == expected


@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        ('{"id": "x", "Content": "a"}', None, ["a"]),
        ('{"content": "no", "text": "a"}', None, ["a"]),
        ('{"id": 1, "body": "a"}', None, ["a"]),
        ('{"id": 1}\n{"id": 2, "text": null}\n{"id": 3, "text": "a"}', None, ["", "", "a"]),
        ('{"text": "a"}\n\ufeff{"TEXT": "b"}\n{"content": "c"}\n{"text": NaN}', None, ["a", "b", "c", ""]),
        ('{"a.b": "flat"}\n{"a": {"b": "nested"}}\n{"a": null}', "a.b", ["flat", "nested", ""]),
        ('{"Body": "a", "text": "no"}', "body", ["a"]),
        ('{"text": "a", "deep": ' + "[" * 400 + "]" * 400 + "}", None, ["a"]),
        ('["a", null, "b"]', None, ["a", "", "b"]),
        ("[]", None, []),
        ("", None, []),
    ],
    ids=range(11),
)
def test_finding_the_column(write, content, column, expected):
    assert read(write(content), column=column) == expected


def test_a_first_row_too_long_to_search(write):
    long = "é\\\n" * 1_500_000
    assert read(write(json.dumps({"id": "x", "content": long})), 1 << 20) == [long]
    file = write(json.dumps({"html": long, "body": "a"}))
    assert read(file, 1 << 20, column="body") == ["a"]
    with pytest.raises(TokenmillError, match=r"too long.*--column.*'html'"):
        read(file)


def test_an_unclear_column_is_refused_with_the_choices(write):
    file = write('{"title": "a", "meta": {"body": "b"}, "n": 1}')
    with pytest.raises(TokenmillError, match=r"cannot tell.*--column.*'title', 'meta', 'meta.body', 'n'"):
        read(file)
    with pytest.raises(TokenmillError, match=r"no column 'txt'.*'title'"):
        read(file, column="txt")


@pytest.mark.parametrize("batch_bytes", [16, 1 << 20])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"text": "caf\xe9"}', r"invalid UTF-8 \(byte 0xE9\).*--encoding"),
        (rb'{"text": "' + b"a" * 500 + rb'\ud83d b"}', r"lone surrogate \(U\+D83D\)"),
        (b'{"text": "cut o', "cut off"),
        (b'{"text": "a",}', "invalid JSON"),
        (b'{"text": "a\tb"}', "control character"),
        (b'{"text": 12}', "not text but a number"),
        (b'{"text": ["a"]}', "not text but a list"),
        (b"// note", "comment"),
        (b'{"text": "a", "b": ' + b"[" * 100_000, "nested more than 500"),
    ],
    ids=range(9),
)
def test_a_bad_row_is_located_or_skipped(write, row, cause, batch_bytes):
    good = b'{"text": "ok"}\n'
    file = write(good * 700 + b"\n" + good * 300 + row + b"\n" + good)
    with pytest.raises(TokenmillError, match=rf"a\.jsonl, line 1,002: .*{cause}.*--on-error skip"):
        read(file, batch_bytes, 4000)
    assert read_with_statistics(file, batch_bytes, 4000, on_error="skip") == (
        ["ok"] * 1000 + ["", "ok"],
        Statistics(1002, 2002, 0, 1),
    )


@pytest.mark.parametrize(
    ("content", "message", "kept"),
    [
        ('[{"text": "a"}, {"text": "b', "row 2: the JSON array is cut off", ["a", ""]),
        ('[{"text": "a"}, {"text": "b"}', "the JSON array is cut off", ["a", "b", ""]),
        ('[{"text": "a"}]\n[{"text": "b"}]', "more follows", ["a", ""]),
        ('[{"text": "a"},\n\n{"text": 1}, {"text": "c"}]', "row 2: the value is not text", ["a", "", "c"]),
    ],
)
def test_bad_arrays(write, content, message, kept):
    with pytest.raises(TokenmillError, match=message):
        read(write(content, "a.json"))
    assert read(write(content, "a.json"), on_error="skip") == kept


@pytest.mark.parametrize("seed", range(6))
def test_rows_too_long_for_memory_are_judged_as_short_ones_are(write, seed):
    rng, lines = random.Random(seed), [b'{"text": "first"}']
    for _ in range(60):
        texts = ["".join(rng.choices(rng.sample('\\\\"u\n a中😀', 3), k=rng.choice([0, 300]))) for _ in range(3)]
        row = {"before": [texts[0] + rng.choice(["", "\ud800"]) + texts[0]], "text": texts[1], texts[2]: texts[2]}
        line = bytearray(json.dumps(row, ensure_ascii=rng.random() < 0.5).encode(errors="backslashreplace"))
        if rng.random() < 0.4:
            at = rng.randrange(1, len(line))
            line[at : at + rng.choice([0, 1, 9999])] = rng.choice([b'"', b"\\", b"\xff", b"\t", b"\\udc00", b""])
        lines.append(line)
    file = write(b"\n".join(lines))
    expected = read_with_statistics(file, 1 << 20, on_error="skip")
    assert 0 < expected[1].skipped < 30
    assert read_with_statistics(file, rng.randint(10, 40), on_error="skip") == expected


def test_a_long_row_is_never_whole_in_memory(write):
    text = 'a "line"\\ é😀\n' * 150_000
    file = write('{"text": ""}\n' + json.dumps({"text": text, "raw": text}))
    assert read(file, 1 << 16, column="text") == ["", text]
    size = len(text.encode())
    (shard,) = shards_of(as_corpus(file, column="text"))
    tracemalloc.start()
    try:
        assert sum(chunk.parse().documents.size for chunk in shard.chunks(1 << 16)) == size
        held = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert held < file.stat().st_size / 3

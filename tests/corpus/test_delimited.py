import csv
import io
import random

import pytest
from support.reading import read, read_with_statistics
from support.text import messy_documents

from tokenmill import TokenmillError
from tokenmill.corpus.readers import delimited

pytestmark = pytest.mark.kernels


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.csv"


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_the_csv_module(file, seed):
    rng, texts = random.Random(seed), messy_documents(seed, 40, extra=(";", "|", '""', "text"))
    names = ["text", *rng.sample(["id", "note", "long name"], rng.randrange(4))]
    rng.shuffle(names)
    table = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.DictWriter(table, names, "1", delimiter=rng.choice(",;\t|") if names[1:] else ",", quoting=quoting)
    writer.writeheader()
    texts = [text for text in texts if names[1:] or text.strip()]
    writer.writerows({"text": text} for text in texts)
    file.write_bytes(table.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert read(file, rng.choice([16, 4096])) == texts


@pytest.mark.parametrize(
    "content",
    [
        'id,text\r1,"a, b"\r2,c',
        'id,text\n1,"a, b"\n\n   \n,\n2,c\n,\n\n',
        'My export\n\nid,text\n1,"a, b"\n2,c\n',
        'My export,,\n,,\nid,text,n\n1,"a, b",1\n2,c,2\n',
        'Exported:,today\nBy:,me\n\nid,text\n1,"a, b"\n2,c\n',
        "sep=;\nid;text\n1;a, b\n2;c\n",
        'id, Text \n1, "a, b"\n2, c\n',
        'id,text,\n1,"a, b",\n2,c\n',
        "n\tbody\n1.5\ta, b\n2\tc\n",
        'Report for May\n\nn,body\n1,"a, b"\n2,c\n',
        'CONTENT\n"a, b"\nc\n',
    ],
)
def test_as_people_save_it(file, content):
    file.write_bytes(content.encode())
    assert read(file) == ["a, b", "c"]


def test_tsv_without_quoting_and_huge_fields(tmp_path):
    texts = ['"Stop," she said', '"never closed', "x" * 300_000, 'a "quote"']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert read(tmp_path) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title,body\nsome,thing\n", "--column with one of: 'title', 'body'"),
        ("kind,body\ntext,thing\n", "--column with one of: 'kind', 'body'"),
        ("1,a first sentence\n2,a second one\n", "header or data"),
    ],
)
def test_an_unclear_column_is_refused(file, content, message):
    file.write_text(content)
    with pytest.raises(TokenmillError, match=message):
        read(file)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"2,one, two", "3 fields where the header has 2"),
        (b"2", "1 fields where"),
        (b"2,caf\xe9", "invalid UTF-8.*--encoding"),
        (b'2,"never closed', "never closed"),
        (b'2,"a "b" c"', "stray quote"),
    ],
)
def test_a_bad_row_is_located_or_skipped(file, row, cause):
    file.write_bytes(b'id,text\n1,"a\nb"\n' + row + b"\n3,c\n")
    with pytest.raises(TokenmillError, match=rf"a\.csv, line 4: .*{cause}.*--on-error skip"):
        read(file)
    assert read(file, on_error="skip") == ["a\nb", "", "c"]


def test_any_bytes_give_text_or_a_clear_error(file):
    rng, outcomes = random.Random(0), set()
    pieces = [b"text", b"id", b",", b",", b";", b"\t", b'"', b"\n", b"\n", b"\r", b" ", b"1", b"\xff", b"\0", b"sep="]
    for _ in range(2000):
        file.write_bytes(b"".join(rng.choices(pieces, k=rng.randrange(16))))
        try:
            outcomes.add(bool(read(file, on_error=rng.choice(["fail", "skip"]))))
        except TokenmillError as error:
            assert "a.csv" in str(error) and "\n" not in str(error)
            outcomes.add(None)
    assert outcomes == {True, False, None}


@pytest.mark.parametrize("seed", range(4))
def test_blocks_give_what_parsing_line_by_line_does(tmp_path, monkeypatch, seed):
    """On rows with stray and unclosed quotes, and every kind of line end."""
    choose, find_rows, found = random.Random(seed), delimited.find_rows, []

    def outcome(path, **options):
        try:
            return read_with_statistics(path, **options)
        except TokenmillError as error:
            return str(error)

    for number in range(30):
        name, delimiter = choose.choice([("a.csv", ","), ("a.csv", ", "), ("a.tsv", "\t")])
        good = ["a", "é b", "", 'c"d', '"e,\tf"', '"g\nh\r\n"', '"i""j"""', '""', "k" * 70]
        cells = good * 30 + ['"', '"l" m', ' "n"', "\r", "\udcff", "o,\tp"] * (number % 3)
        rows = [["id", "text"], *(choose.choices(cells, k=2) for _ in range(40))]
        text = "".join(delimiter.join(row) + choose.choice(["\n", "\n", "\r\n", "\r", "\n\n"]) for row in rows)
        (path := tmp_path / name).write_bytes(text[: -1 if number % 2 else None].encode(errors="surrogateescape"))
        options = {"on_error": choose.choice(["fail", "skip"]), "quotes": choose.choice([None, None, "csv", "none"])}
        monkeypatch.setattr(delimited, "find_rows", lambda *_: 0)
        expected = outcome(path, batch_bytes=1 << 16, **options)
        monkeypatch.setattr(delimited, "find_rows", lambda *given: found.append(count := find_rows(*given)) or count)
        assert outcome(path, batch_bytes=choose.choice([64, 200, 4096]), **options) == expected
    assert sum(found) > 300

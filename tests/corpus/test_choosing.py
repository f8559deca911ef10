"""Which files of a folder are read: the data and nothing else, or an error whose globs then give that."""

import gzip
import io
import json
import re
import shlex
import tarfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from support.reading import fill, read
from support.stores import small_tokenizer

import tokenmill
from tokenmill import Corpus, TokenmillError

LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 123456\n"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(2000)


def lines(*texts, column="text", **others):
    return "".join(json.dumps({**others, column: text}) + "\n" for text in texts).encode()


def gz(*texts, **options):
    return gzip.compress(lines(*texts, **options))


def zst(*texts, **options):
    return zstandard.compress(lines(*texts, **options))


def parquet(*texts, column="text", **others):
    pq.write_table(pa.Table.from_pylist([{**others, column: text} for text in texts]), sink := io.BytesIO())
    return sink.getvalue()


def tar(files):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


def card(**configs):
    listed = [{"config_name": name, "data_files": files} for name, files in configs.items()]
    return f"---\nconfigs: {json.dumps(listed)}\n---\n# A dataset\n"


def offers(location, **options):
    """The globs that the error about a location offers, by their labels."""
    with pytest.raises(TokenmillError, match="give the files that you want") as error:
        read(location, **options)
    listed = re.split(r"give the files that you want[^.]*\. ", str(error.value))[1]
    return {label: shlex.split(globs) for label, globs in (offer.split(": ", 1) for offer in listed.split("; "))}


def read_offered(location, label, **options):
    return read(Corpus(*offers(location)[label]), **options)


HUB = {".gitattributes": "*.gz filter=lfs", "README.md": "# A dataset\n"}
# Each with the label of the offer to follow, or None if no error is due, and the reading options. "a" and "b" are the
# training documents.
LAYOUTS = {
    "C4": (
        {
            **HUB,
            "en/c4-train.00000-of-00002.json.gz": gz("a", url="u"),
            "en/c4-train.00001-of-00002.json.gz": gz("b", url="u"),
            "en/c4-validation.00000-of-00001.json.gz": gz("held out", url="u"),
        },
        "train",
    ),
    "The Pile": (
        {
            "train/00.jsonl.zst": zst("a", meta={"pile_set_name": "x"}),
            "train/01.jsonl.zst": zst("b", meta={"pile_set_name": "x"}),
            "val.jsonl.zst": zst("held out"),
            "test.jsonl.zst": zst("held out"),
            "SHA256SUMS.txt": f"{'0' * 64}  val.jsonl.zst\n",
        },
        "train",
    ),
    "Dolma": (
        {
            "documents/web/0000.json.gz": gz("a", id="1", source="web"),
            "documents/web/0001.json.gz": gz("b", id="2", source="web"),
            "attributes/quality/web/0000.json.gz": gz("1", column="id", attributes={"score": [[0, 1, 0.5]]}),
            "attributes/quality/web/0001.json.gz": gz("2", column="id", attributes={"score": [[0, 1, 0.5]]}),
        },
        "files with a column named text or content",
    ),
    "RedPajama": (
        {
            **HUB,
            "RedPajama-Data-1T.py": "import datasets\n",
            "urls/arxiv.txt": "https://example.org/arxiv/0.jsonl\n",
            "urls/book.txt": "https://example.org/book/book.jsonl\n",
            "arxiv/arxiv_0a1b.jsonl": lines("a", meta={"language": "en"}),
            "book/book.jsonl": lines("b", meta={"title": "t"}),
            "arxiv_SHA256SUMS.txt": f"{'0' * 64}  arxiv_0a1b.jsonl\n",
        },
        None,
    ),
    "FineWeb": (
        {
            "README.md": card(default=[{"split": "train", "path": "data/*/*"}], sample="sample/10BT/*"),
            "data/CC-MAIN-2023-50/000_00000.parquet": parquet("a", id="1", url="u"),
            "data/CC-MAIN-2024-10/000_00000.parquet": parquet("b", id="2", url="u"),
            "sample/10BT/000_00000.parquet": parquet("a", id="1", url="u"),
            "eval_results.csv": "runname,steps\nx,1\n",
        },
        "default, train",
    ),
    "The Stack": (
        {
            **HUB,
            "data/c/train-00000-of-00001.parquet": parquet("a", column="content", lang="C"),
            "data/go/train-00000-of-00001.parquet": parquet("b", column="content", lang="Go"),
            "licenses.json": '{"MIT": true}',
            "programming-languages.json": '{"C": [".c"], "Go": [".go"]}',
            "infographic.png": PNG,
        },
        None,
    ),
    "SlimPajama": (
        {
            **HUB,
            "train/chunk1/example_train_0.jsonl.zst": zst("a"),
            "train/chunk2/example_train_0.jsonl.zst": zst("b"),
            "validation/chunk1/example_holdout_0.jsonl.zst": zst("held out"),
            "test/chunk1/example_holdout_0.jsonl.zst": zst("held out"),
        },
        "train",
    ),
    "WikiText": (
        {"wiki.train.raw": "a\nb\n", "wiki.valid.raw": "held out\n", "wiki.test.raw": "held out\n"},
        "train",
        {"documents": "line"},
    ),
    "OpenWebText": (
        {f"urlsf_subset00-{name}_data.xz": tar({f"{name}.txt": name.encode()}) for name in "ab"} | HUB,
        None,
    ),
    "UltraChat": (
        {
            **HUB,
            "data/train_sft-00000-of-00001-0a1b.parquet": parquet("a", "b"),
            "data/test_sft-00000-of-00001-2c3d.parquet": parquet("held out"),
        },
        "train_sft",
    ),
    "Spark": (
        {"part-00000.json": lines("a"), "part-00001.json": lines("b"), "_SUCCESS": "", "._SUCCESS.crc": "x"},
        None,
    ),
    "mC4": (
        {
            f"c4-{first}{second}{split}.tfrecord-00000-of-00001.json.gz": gz(*texts)
            for first in "abcdefgh"
            for second in "abcde"
            for split, texts in (("", ["a", "b"] * (first + second == "aa")), ("-validation", ["held out"]))
        },
        "other files",
    ),
    "RedPajama-V2": (
        {
            "documents/0000/en_head.json.gz": gz("a", "b", column="raw_content", url="u"),
            "minhash/0000/en_head.minhash.parquet": parquet("1", column="id"),
        },
        "files like documents/0000/en_head.json.gz, which need --column",
        {"column": "raw_content"},
    ),
    "OSCAR 21.09": (
        {"en_part_1.txt": "a\nb\n", "en_meta_part_1.jsonl": lines("1", column="id", date="d")},
        "text files",
        {"documents": "line"},
    ),
    "peS2o": ({"data/v1/train-0.json.gz": gz("a"), "data/v2/train-0.json.gz": gz("a", "b")}, "data/v2/"),
    "IMDB": (
        {
            f"{split}/{name}": text
            for split in ("train", "test")
            for name, text in {
                "neg/0_1.txt": "a" if split == "train" else "held out",
                "pos/0_9.txt": "b" if split == "train" else "held out",
                "labeledBow.feat": "9 0:9 1:1\n",
                "urls_pos.txt": "http://example.org/1\n",
            }.items()
        },
        "train",
    ),
    "WebDataset": ({"0.tar": tar({"0.txt": b"a", "0.cls": b"3", "1.txt": b"b", "1.cls": b"0", "1.png": PNG})}, None),
    "Databricks": (
        {"part-0.parquet": parquet("a", "b"), "_committed_1": '{"added": []}', "_started_1": "", "_metadata": "PAR1"},
        None,
    ),
    "Hive partitions": ({"split=train/0.jsonl": lines("a", "b"), "split=test/0.jsonl": lines("held out")}, "train"),
    "camel case": ({"trainData.jsonl": lines("a", "b"), "testData.jsonl": lines("held out")}, "train"),
    "a dataset in a subfolder": (
        {
            "x/README.md": card(all="all/*", part="part/*"),
            "x/all/0.jsonl": lines("a", "b"),
            "x/part/0.jsonl": lines("a"),
        },
        "all, train",
    ),
    "text beside split shards": (
        {"a.txt": "a", "b.txt": "b", "train.jsonl": lines("x"), "test.jsonl": lines("y")},
        "text files",
    ),
    "backups": ({"a.txt": "a", "a.txt~": "old", "a.txt.bak": "old", "b.bak": "b", "nohup.out": "done"}, None),
    "wget, twice": ({"x.jsonl": lines("a", "b"), "x.jsonl.1": lines("a", "b")}, "without such copies"),
    "a browser, twice": ({"x.jsonl": lines("a", "b"), "x (1).jsonl": lines("a", "b")}, "without such copies"),
    "a source repository": (
        {
            "README.md": "# A program",
            "LICENSE": "Free",
            ".git/config": "[core]",
            "src/main.c": "a",
            "src/__pycache__/x.pyc": bytes(2000),
            "tests/test_main.py": "b",
            "docs/logo.png": PNG,
        },
        None,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layouts_of_public_datasets(tmp_path, name):
    files, label, options = (*LAYOUTS[name], {})[:3]
    folder = fill(tmp_path / "my [data]", files)
    assert (read_offered(folder, label, **options) if label else read(folder)) == ["a", "b"]


def test_a_saved_dataset_gives_its_rows_and_not_its_caches(tmp_path):
    splits = {"train": ["a", "b"], "mine": ["held out"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": splits[name]}) for name in splits})
    saved.save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert read(tmp_path / "train") == read_offered(tmp_path, "train") == ["a", "b"]


@pytest.mark.parametrize("pattern", ["{}-00000.jsonl", "{}/part.jsonl", "corpus.{}.txt", "2024_{}_en/0.jsonl"])
@pytest.mark.parametrize("held_out", ["validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation"])
def test_each_split_is_offered_by_itself(tmp_path, pattern, held_out):
    content = lines if pattern.endswith("jsonl") else str
    fill(tmp_path, {pattern.format(split): content(split) for split in ("train", held_out)})
    for location in (tmp_path, tmp_path / "**"):
        assert [read(Corpus(*globs)) for globs in offers(location).values()] == [["train"], [held_out]]


@pytest.mark.parametrize("job", ["train", "count", "tokenize", "compare"])
def test_every_job_refuses_splits(tmp_path, job):
    folder, tokenizer = fill(tmp_path / "in", {"train.jsonl": lines("a"), "test.jsonl": lines("b")}), small_tokenizer()
    calls = {
        "train": lambda: tokenmill.train(folder, vocab_size=300),
        "count": lambda: tokenmill.count(folder),
        "tokenize": lambda: tokenmill.tokenize(folder, tokenizer, tmp_path / "out"),
        "compare": lambda: tokenmill.compare([tokenizer], on=folder),
    }
    with pytest.raises(TokenmillError, match="several splits"):
        calls[job]()


def test_splits_that_are_named_one_by_one_are_read_with_a_line(tmp_path, capsys):
    fill(tmp_path, {"train.jsonl": lines("a"), "test.jsonl": lines("b")})
    assert read(Corpus(tmp_path / "train.jsonl", tmp_path / "test.jsonl")) == ["a", "b"]
    assert capsys.readouterr().err.count("test.jsonl is named like held-out data") == 1


@pytest.mark.parametrize(
    "files",
    [
        {"app/main.py": "x", "tests/test_main.py": "x", "train.py": "x", "eval.py": "x"},
        {"a.py": "x", "b.c": "x", "requirements.txt": "x"},
        {"the latest news.txt": "x", "a test of time.txt": "x", "night train.txt": "x", "y.txt": "x", "z.txt": "x"},
        {"notes.txt": "x", "AA/chapter": "x", "AA/letter": "x"},
        {"contest.jsonl": lines("x"), "devices.jsonl": lines("x"), "trains.jsonl": lines("x")},
        {
            "a/v1/0.jsonl": lines("x"),
            "b/v2/0.jsonl": lines("x"),
            "DEVICES.jsonl": lines("x"),
            "y (1).jsonl": lines("x"),
        },
    ],
    ids=range(6),
)
def test_a_plain_folder_is_read_whole_with_no_flag(tmp_path, files):
    assert read(fill(tmp_path, files)) == ["x"] * len(files)


def test_a_note_does_not_replace_the_corpus(tmp_path):
    article = '<doc id="1" url="u" title="T">\n{}\n</doc>\n'.format
    assert read(fill(tmp_path, {"notes.txt": "no", "AA/wiki_00": article("a"), "AA/wiki_01": article("b")})) == [
        "a",
        "b",
    ]


def test_archives_beside_shards_may_be_copies(tmp_path):
    fill(tmp_path, {"a.jsonl": lines("a"), "b.tar": tar({"b.txt": b"b"})})
    assert [read_offered(tmp_path, label) for label in ("shards", "archives")] == [["a"], ["b"]]
    assert read(tmp_path / "*") == ["a", "b"]


@pytest.mark.parametrize(
    "name", ["urls.txt", "SHA256SUMS.txt", "README_zh.md", "my_dataset.py", "LICENSE", "files.txt", "config.json"]
)
def test_side_files_are_left_out_with_a_line_and_in_the_summary(tmp_path, name, capsys):
    content = '{"version": 1}' if name == "config.json" else "part/0.jsonl\n"
    folder = fill(tmp_path / "in", {"0.jsonl": lines("a"), "1.jsonl": lines("b"), name: content})
    assert read(folder) == ["a", "b"]
    assert f"left out {name};" in capsys.readouterr().err
    tokens = tokenmill.tokenize(folder, small_tokenizer(), tmp_path / "out", quiet=True)
    assert tokens.summary["left_out"] == [f"in/{name}"] and "guessed" not in tokens.summary


def test_what_an_archive_leaves_out_is_in_the_summary(tmp_path):
    fill(tmp_path, {"a.tar": tar({"README": b"no", "a.txt": b"a"})})
    tokens = tokenmill.tokenize(tmp_path / "a.tar", small_tokenizer(), tmp_path / "out", quiet=True)
    assert tokens.summary["left_out"] == ["a.tar/README"]


@pytest.mark.parametrize(("copy", "content"), [("x.jsonl.gz", gz("a")), ("x.parquet", parquet("a"))])
def test_a_file_beside_its_copy_is_refused(tmp_path, copy, content):
    fill(tmp_path, {"x.jsonl": lines("a"), copy: content, "y.jsonl": lines("b")})
    assert [sorted(read(Corpus(*globs))) for globs in offers(tmp_path).values()] == [["a", "b"]] * 2


def test_binary_files_beside_text_are_not_passed_over(tmp_path):
    fill(tmp_path, {"a.txt": "a", "b.pdf": b"%PDF-1.4\n" + bytes(2000)})
    assert read_offered(tmp_path, "the others") == ["a"]
    assert read(tmp_path, on_error="skip") == ["a", ""]


def test_a_guessed_column_holds_for_every_file(tmp_path):
    files = {f"{number}.jsonl": lines("a", column="body") for number in range(9)} | {"5.jsonl": lines("7", column="id")}
    with pytest.raises(TokenmillError, match=r"5\.jsonl has only 'id'.*0\.jsonl has only 'body'"):
        read(fill(tmp_path / "in", files))
    with pytest.raises(TokenmillError, match=r"5\.jsonl has only 'id'"):
        read(fill(tmp_path, {"a.tar": tar(files)}) / "a.tar")


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "a.txt", "a.zip", "a"])
def test_a_git_lfs_pointer_is_refused(tmp_path, name):
    for location in (fill(tmp_path, {name: LFS}), tmp_path / name):
        with pytest.raises(TokenmillError, match="git lfs pull"):
            read(location, on_error="skip")


def test_what_tokenmill_wrote_is_no_corpus(tmp_path):
    fill(tmp_path, {"a.txt": "a"})
    tokenmill.Tokenizer.load(small_tokenizer()).save(tmp_path / "tokenizer")
    tokenmill.tokenize(tmp_path, tmp_path / "tokenizer", tmp_path / "tokens", quiet=True)
    assert read(tmp_path) == ["a"]
    for folder, what in (("tokens", "a token store"), ("tokenizer", "a tokenizer")):
        with pytest.raises(TokenmillError, match=f"this is {what}"):
            read(tmp_path / folder)


def test_a_source_tree_is_read_without_its_fixtures(tmp_path, capsys):
    code = "x = 1\n" * 100
    fixtures = {"tests/validation.csv": "text\nrow\n", "zones.tar": tar({}), "z.pickle": b"\x80\x04K\x01."}
    fill(tmp_path, {f"{number}.py": code for number in range(30)} | fixtures | {"README.md": "no"})
    assert read(tmp_path) == [code] * 30
    assert "left out tests/validation.csv, zones.tar, README.md, z.pickle;" in capsys.readouterr().err
    assert "shards" in offers(tmp_path, column="text")
    fill(tmp_path, {"tests/validation.csv": "text\n" + "row\n" * 9000})  # Now it outweighs the code.
    assert read_offered(tmp_path, "scripts") == [code] * 30


def test_files_of_numbers_alone_are_read(tmp_path):
    assert read(fill(tmp_path, {"a.seq": "1 2 3", "b.seq": "4 5"})) == ["1 2 3", "4 5"]


@pytest.mark.parametrize("pattern", ["", "**/*.txt", "*"])
def test_a_file_with_links_to_it_is_read_once(tmp_path, pattern, capsys):
    folder = fill(tmp_path, {"in/5.1/a.txt": "a", "in/5.1/b.txt": "b", "elsewhere.txt": "c"}) / "in"
    for name, target in {"5": "5.1", "0.txt": "5.1/b.txt", "c.txt": "../elsewhere.txt"}.items():
        (folder / name).symlink_to(target)
    assert read(folder / pattern) == ["a", "b", "c"]
    assert "left out 0.txt, 5/a.txt, 5/b.txt;" in capsys.readouterr().err


def test_the_cache_of_the_hub_gives_one_snapshot(tmp_path):
    old, new = (f"snapshots/{digit * 40}/" for digit in "01")
    fill(tmp_path, {"blobs/aa": parquet("a"), "blobs/bb": parquet("b"), "refs/main": "1" * 40})
    (tmp_path / old).mkdir(parents=True)
    (tmp_path / old / "0.parquet").symlink_to("../../blobs/aa")
    assert read(tmp_path) == ["a"]
    (tmp_path / new).mkdir()
    (tmp_path / new / "0.parquet").symlink_to("../../blobs/bb")
    assert read_offered(tmp_path, new) == ["b"]


def test_an_unfinished_download_is_refused(tmp_path):
    with pytest.raises(TokenmillError, match=r"b\.jsonl\.part, an unfinished download"):
        read(fill(tmp_path, {"a.jsonl": lines("a"), "b.jsonl.part": lines("b")}))


def test_a_delta_table_is_read_only_if_nothing_was_removed(tmp_path):
    first, second = (f"_delta_log/{version:020}.json" for version in range(2))
    assert read(fill(tmp_path, {"0.parquet": parquet("a"), first: '{"add":{"path":"0.parquet"}}\n'})) == ["a"]
    fill(tmp_path, {"1.parquet": parquet("b"), second: '{"add":{"path":"1.parquet"}}\n{"remove":{"path":"0.parquet"}}'})
    with pytest.raises(TokenmillError, match="Delta table"):
        read(tmp_path)


def test_large_notebooks_do_not_make_a_source_tree(tmp_path):
    fill(tmp_path, {f"{number}.ipynb": "{}" * 100 for number in range(30)} | {"data.jsonl": lines("a")})
    assert read_offered(tmp_path, "shards") == ["a"]

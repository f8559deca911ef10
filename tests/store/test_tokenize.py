# ruff: noqa: F811
import gzip
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support.command import run, write_jsonl
from support.interrupted import SMALL, tokenize
from support.real import T5, hub_file
from support.stores import EOS, expected_ids, files_in, sample_documents, small_tokenizer, tokenizer_file  # noqa: F401

from tokenmill import Corpus, Tokenizer, TokenmillError, Tokens
from tokenmill.errors import UsageError

pytestmark = pytest.mark.kernels

DOCUMENTS = sample_documents()


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS)


def listed(tokens):
    return [ids.tolist() for ids in tokens]


def test_ids_and_statistics(corpus, tokenizer_file, tmp_path, capsys):
    with corpus.open("a") as file:
        file.write('{"text": null}\n{"text": "cut off\n{"text": "last"}\n')
    documents = [*DOCUMENTS, "", "", "last"]
    tokens = tokenize(corpus, tokenizer_file, tmp_path / "out", on_error="skip")
    assert listed(tokens) == expected_ids(documents)
    statistics = {
        "documents": len(documents),
        "bytes": len("".join(documents).encode()),
        "empty": documents.count("") - 1,
        "skipped": 1,
        "tokens": sum(map(len, tokens)),
        "special_spellings": "".join(documents).count(EOS),
    }
    assert statistics.items() <= json.loads(json.dumps(tokens.summary)).items()
    assert tokens.summary["shards"] > 2
    assert "1 skipped" in capsys.readouterr().err
    assert Tokenizer.load(tokens.summary["tokenizer"]).decode(tokens[-1][:-1]) == "last"


@pytest.mark.parametrize("form", ["rows", "archive", "generator"])
def test_bytes_do_not_depend_on_threads_or_batches(corpus, tokenizer_file, tmp_path, form):
    archive, stores = tmp_path / "corpus.jsonl.gz", []
    archive.write_bytes(gzip.compress(corpus.read_bytes()))
    for threads, batch_bytes in [(1, 1 << 21), (2, 100), (3, 1234)]:
        sizes = replace(SMALL, batch_bytes=batch_bytes)
        source = {"rows": corpus, "archive": archive, "generator": iter(DOCUMENTS)}[form]
        tokens = tokenize(source, tokenizer_file, tmp_path / str(threads), threads=threads, memory=sizes)
        stores.append(files_in(tmp_path / str(threads)))
    assert stores[0] == stores[1] == stores[2]
    assert listed(tokens) == expected_ids(DOCUMENTS)


def test_marks_and_special_spellings(tokenizer_file, tmp_path):
    a = small_tokenizer().token_to_id("a")
    tokens = tokenize([f"a{EOS}", ""], tokenizer_file, tmp_path, bos="a", eos=False, parse_special=True)
    assert listed(tokens) == [[a, a, 0], []]


def test_some_special_tokens_are_parsed_and_that_makes_another_store(tmp_path):
    corpus, t5, out = write_jsonl(tmp_path / "corpus.jsonl", ["<pad></s><extra_id_0>"]), hub_file(T5), tmp_path / "out"
    flags = "--parse-special=<pad>", "--parse-special=</s>", "--no-eos"
    assert "1 spelling of special tokens" in run("tokenize", *flags, corpus, "--tokenizer", t5, "-o", out).stderr
    tokens = tokenize(corpus, t5, out, eos=False, parse_special={"</s>", "<pad>"})
    assert tokens.summary["parse_special"] == ["</s>", "<pad>"]
    assert listed(tokens) == [[0, 1, *Tokenizer.load(t5).encode("<extra_id_0>")]] and len(tokens[0]) > 3
    for other in (True, False, [], ["<pad>"]):
        with pytest.raises(TokenmillError, match="made with parse_special="):
            tokenize(corpus, t5, out, eos=False, parse_special=other)
    for wrong in ("none", ["<s>"]):
        with pytest.raises(UsageError, match="special token"):
            tokenize(corpus, t5, tmp_path / "new", parse_special=wrong)


@pytest.mark.parametrize("batch_bytes", [20, 1500])
def test_unknown_tokens_are_counted_and_the_closing_line_names_the_marks(tmp_path, capsys, batch_bytes):
    from tokenizers import Tokenizer, models, pre_tokenizers

    library = Tokenizer(models.WordPiece({"[UNK]": 0, "[SEP]": 1, "a": 2}))
    library.pre_tokenizer = pre_tokenizers.Whitespace()
    library.add_special_tokens(["[UNK]", "[SEP]"])
    sizes = replace(SMALL, batch_bytes=batch_bytes)
    tokens = tokenize(["x y a z", "", "a x y"], library, tmp_path / "few", eos="[SEP]", memory=sizes, on_error="skip")
    assert (tokens.summary["unknown"], tokens.summary["tokens"]) == (5, 9)
    assert "no BOS, EOS '[SEP]', 5 unknown tokens, 55.56% of all" in capsys.readouterr().err
    documents = ["a x " * 2000, *["y"] * 99]
    many = tokenize(documents, library, tmp_path / "many", bos="[UNK]", eos="[UNK]", memory=sizes, on_error="skip")
    assert many.summary["unknown"] == 2099


@pytest.mark.parametrize("parse_special", [False, True])
def test_a_doubled_bos_or_eos_is_said(tokenizer_file, tmp_path, capsys, parse_special):
    documents = [f"{EOS}a", "", f"a{EOS}", f"a{EOS}a", EOS, f"a {EOS} " * 2000 + EOS, "a"]
    summary = tokenize(documents, tokenizer_file, tmp_path, bos=True, parse_special=parse_special).summary
    assert (summary["doubled_bos"], summary["doubled_eos"]) == ((2, 3) if parse_special else (0, 0))
    said = capsys.readouterr().err
    assert ("2 documents begin with BOS" in said) == ("3 documents end with EOS" in said) == parse_special


def test_a_shuffled_dataset_to_blocks(tokenizer_file, tmp_path):
    from datasets import Dataset

    dataset = Dataset.from_dict({"title": ["x"] * len(DOCUMENTS), "body": DOCUMENTS}).shuffle(seed=1)
    blocks = tokenize(dataset, tokenizer_file, tmp_path, column="body").blocks(64)
    ids = [token for document in expected_ids(dataset["body"]) for token in document]
    assert [token for item in blocks for token in item["input_ids"].tolist()] == ids[: len(ids) // 64 * 64]


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_matching_store_is_never_touched(corpus, tokenizer_file, tmp_path, capsys):
    first = tokenize(corpus, tokenizer_file, tmp_path / "out")
    before = stamps(tmp_path / "out")
    again = tokenize(str(corpus), tmp_path / "out/tokenizer", tmp_path / "out", eos=EOS, threads=1)
    assert (again.summary, stamps(tmp_path / "out")) == (first.summary, before)
    assert "reusing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eos": False}, r"eos=\[0\], not \[\]"),
        ({"bos": True}, "bos="),
        ({"parse_special": True}, "parse_special="),
        ({"on_error": "skip"}, "another corpus"),
        ({"fingerprint": "v2"}, "another corpus"),
        ({"corpus": ["other"]}, "another corpus"),
        ({"tokenizer": "renamed"}, "another tokenizer"),
    ],
)
def test_another_store_is_replaced_only_on_request(corpus, tokenizer_file, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "renamed").mkdir()
    (tmp_path / "renamed/tokenizer.json").write_text(tokenizer_file.read_text().replace(EOS, "<end>"))
    same = {"corpus": corpus, "tokenizer": tokenizer_file}
    tokenize(**same, out="out").blocks(8, packing="best-fit")
    with pytest.raises(TokenmillError, match=f"{message}.*--overwrite"):
        tokenize(**same | change, out="out")
    tokenize(**same | change, out="fresh")
    for folder in ("out", "fresh"):
        for name in ("notes.txt", "mine.bin", "tokenizer/README.md"):
            (tmp_path / folder / name).write_text("mine")
    tokenize(**same | change, out="out", overwrite=True)
    assert files_in("out") == files_in("fresh")


def test_a_fingerprint_does_not_hide_a_changed_file(corpus, tokenizer_file, tmp_path):
    tokenize(corpus, tokenizer_file, tmp_path / "out", fingerprint="v1")
    write_jsonl(corpus, DOCUMENTS[::-1])
    with pytest.raises(TokenmillError, match="another corpus"):
        tokenize(corpus, tokenizer_file, tmp_path / "out", fingerprint="v1")


def test_a_fingerprint_does_not_hide_a_change_beside_a_generator(corpus, tokenizer_file, tmp_path):
    def run(column):
        rows = Corpus(iter([{"a": "x", "b": "y"}]), column=column)
        return tokenize(Corpus(corpus, rows), tokenizer_file, tmp_path / "out", fingerprint="v1")

    assert run("a").summary == run("a").summary
    with pytest.raises(TokenmillError, match="another corpus"):
        run("b")
    write_jsonl(corpus, DOCUMENTS[::-1])
    with pytest.raises(TokenmillError, match="another corpus"):
        run("a")


def test_output_inside_the_corpus_folder_is_not_read(corpus, tokenizer_file, tmp_path):
    tokenize(tmp_path, tokenizer_file, tmp_path / "out")
    Tokenizer.load(tokenizer_file).save(tmp_path / "tok")
    (tmp_path / "begun/unfinished").mkdir(parents=True)
    (tmp_path / "begun/unfinished/job.json").write_text("{}")
    assert listed(tokenize(tmp_path, tokenizer_file, tmp_path / "out")) == expected_ids(DOCUMENTS)


def test_a_generator_needs_a_fingerprint_to_be_recognised(tokenizer_file, tmp_path):
    tokenize(iter(["a"]), tokenizer_file, tmp_path)
    with pytest.raises(TokenmillError, match=r"fingerprint=.*--overwrite"):
        tokenize(iter(["a"]), tokenizer_file, tmp_path)
    assert len(tokenize(iter(["a", "b"]), tokenizer_file, tmp_path, fingerprint="v1", overwrite=True)) == 2
    unread = iter(["a", "b"])
    assert len(tokenize(unread, tokenizer_file, tmp_path, fingerprint="v1")) == 2
    assert list(unread) == ["a", "b"]


@pytest.mark.parametrize("name", ["000000-0000.bin", "000000-0000.idx", "manifest.json", "tokenizer/tokenizer.json"])
def test_overwrite_repairs_damage(corpus, tokenizer_file, tmp_path, name):
    out = tmp_path / "out"
    tokenize(corpus, tokenizer_file, out)
    before, content = files_in(out), (out / name).read_bytes()
    (out / name).write_bytes(content[:-9] + b"\xff" + content[-8:])
    tokenize(corpus, tokenizer_file, out, overwrite=True)
    assert files_in(out) == before


def test_other_peoples_files_are_left_alone(tokenizer_file, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(TokenmillError, match=r"holds other files, such as notes.txt"):
        tokenize(["a"], tokenizer_file, tmp_path)
    for name in ("manifest.json", "tokenizer/tokenizer.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
        with pytest.raises(TokenmillError, match=f"{name} is in the way"):
            tokenize(["a"], tokenizer_file, tmp_path, overwrite=True)
        assert (tmp_path / name).read_text() == "{}"
        (tmp_path / name).unlink()
    assert len(tokenize(["a"], tokenizer_file, tmp_path, overwrite=True)) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_mistakes_fail_before_any_text_is_read(corpus, tokenizer_file, tmp_path):
    unread = iter(["a"])
    with pytest.raises(TokenmillError, match="cannot write"):
        tokenize(corpus, tokenizer_file, corpus / "out")
    for options in ({"fingerprint": 1}, {"eos": "<absent>"}, {"threads": 0}):
        with pytest.raises(UsageError):
            tokenize(unread, tokenizer_file, tmp_path / "out", **options)
    assert list(unread) == ["a"]
    with pytest.raises(UsageError, match="only this process has"):
        tokenize(iter(["a"]), tokenizer_file, tmp_path / "out", cluster=object())
    assert not (tmp_path / "out").exists()


def test_one_builds_while_another_process_waits(tokenizer_file, tmp_path):
    """The other process's corpus is one word, so it can have all the documents only by waiting for them."""
    started, go_on = threading.Event(), threading.Event()

    def slow():
        for document in DOCUMENTS:
            if (tmp_path / "unfinished").exists():
                started.set()
                go_on.wait()
            yield document

    script = """if True:
        import sys, tokenmill
        print(len(tokenmill.tokenize(iter(["word"]), *sys.argv[1:], fingerprint="v1", overwrite=True)))
    """
    command = [sys.executable, "-c", script, tokenizer_file, tmp_path]
    with ThreadPoolExecutor() as pool:
        try:
            first = pool.submit(tokenize, slow(), tokenizer_file, tmp_path, fingerprint="v1")
            assert started.wait(60)
            with pytest.raises(TokenmillError, match="unfinished"):
                Tokens.open(tmp_path)
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as other:
                waited = any("waiting for another process" in line for line in other.stderr)
                go_on.set()
                printed = other.communicate()[0]
        finally:
            go_on.set()
    assert waited
    assert int(printed) == len(first.result()) == len(DOCUMENTS)

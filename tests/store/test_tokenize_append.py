"""What a store knows of its inputs: where documents came from, what is new, and what has changed."""

# ruff: noqa: F811
import gzip
import json
import os
import pickle
import random
import shutil
from dataclasses import replace

import pytest
from support.command import write_jsonl
from support.interrupted import SMALL, break_runs, tokenize
from support.stores import EOS, expected_ids, files_in, sample_documents, small_tokenizer, tokenizer_file  # noqa: F401

from tokenmill import Corpus, Tokenizer, TokenmillError, Tokens
from tokenmill.errors import UsageError
from tokenmill.files.folders import folder_at
from tokenmill.store import job
from tokenmill.store.manifest import seal, unseal

DOCUMENTS = sample_documents()


def listed(tokens):
    return [ids.tolist() for ids in tokens]


def origins(tokens):
    return [tuple(tokens.origin(index).values()) for index in range(len(tokens))]


def write_file(path, documents, form):
    """Gives the file's path, and the documents that it holds."""
    path = path.with_suffix(form)
    if form == ".txt":
        documents = ["".join(documents)]
        path.write_bytes(documents[0].encode())
    elif form == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.table({"text": pa.array(documents, pa.string())}), path, row_group_size=9)
    else:
        write_jsonl(path, documents)
        path.write_bytes(gzip.compress(path.read_bytes()) if form.endswith("gz") else path.read_bytes())
    return path, documents


def random_files(folder, rng, count):
    """Some are empty, some share a batch, some fall into several shards, and some end in a very long document."""
    folder.mkdir()
    files = {}
    for name in rng.sample(range(100), count):
        documents = rng.choices(DOCUMENTS, k=rng.choice([0, 1, 2, 3, 60])) + [DOCUMENTS[35]] * (rng.random() < 0.2)
        path, files[path] = write_file(
            folder / f"{name:02}", documents, rng.choice([".jsonl", ".jsonl.gz", ".txt", ".parquet"])
        )
    return files


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    write_jsonl(folder / "b.jsonl", DOCUMENTS[:40])
    write_jsonl(folder / "c.jsonl", DOCUMENTS[40:50])
    return folder


@pytest.fixture
def encoded_bytes(monkeypatch):
    sizes, encode = [], job.Encoder.encode
    monkeypatch.setattr(
        job.Encoder, "encode", lambda self, batch: sizes.append(batch.documents.size) or encode(self, batch)
    )
    return sizes


@pytest.mark.parametrize("seed", range(5))
def test_origins_lead_back_to_the_text_under_each_packing(tokenizer_file, tmp_path, seed):
    files = random_files(tmp_path / "corpus", random.Random(seed), 9)
    corpus = Corpus(DOCUMENTS[:3], sorted(files), iter(DOCUMENTS[:2]), DOCUMENTS[:1])
    tokens = tokenize(corpus, tokenizer_file, tmp_path / "out", threads=1 + seed % 3)
    rows = [(str(path), row) for path in sorted(files) for row in range(len(files[path]))]
    assert origins(tokens) == [(None, 0), (None, 1), (None, 2), *rows, (None, 0), (None, 1), (None, 0)]
    sources = {str(path): expected_ids(texts) for path, texts in [*files.items(), (None, DOCUMENTS[:3])]}
    for view in (tokens, *tokens.split(0.3, seed=seed)):
        for packing in ("concat", "best-fit", "document"):
            blocks = view.blocks(700, packing=packing, last="pad")
            for index, item in enumerate(blocks):
                pieces = [sources[str(at["file"])][at["row"]][at["start"] : at["stop"]] for at in blocks.origin(index)]
                assert [token for piece in pieces for token in piece] == item["labels"][item["labels"] >= 0].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_appending_equals_a_fresh_build_of_the_same_order(tokenizer_file, tmp_path, seed, encoded_bytes, capsys):
    files, order, out = random_files(tmp_path / "corpus", random.Random(seed), 9), [], tmp_path / "out"
    for first in range(0, 9, 3):
        day = sorted(list(files)[first : first + 3])
        order += day
        corpus = sorted(order)
        encoded_bytes.clear()
        tokens = tokenize(corpus, tokenizer_file, out, append=True)
        assert sum(encoded_bytes) == sum(len(text.encode()) for path in day for text in files[path])
    assert "tokenmill: appended" in capsys.readouterr().err
    before, fresh = files_in(out), tokenize(order, tokenizer_file, tmp_path / "fresh")
    assert (listed(tokens), origins(tokens)) == (listed(fresh), origins(fresh))
    assert tokens.summary | dict.fromkeys(["path", "tokenizer", "shards"]) == fresh.summary | dict.fromkeys(
        ["path", "tokenizer", "shards"]
    )
    assert listed(tokens.split(0.2)[1]) == listed(fresh.split(0.2)[1])
    assert (
        len(tokenize(corpus, tokenizer_file, out, append=True))
        == len(tokenize(order, tokenizer_file, out))
        == len(fresh)
    )
    assert files_in(out).items() >= before.items()
    with pytest.raises(TokenmillError, match="in another order; use --append"):
        tokenize(corpus, tokenizer_file, out)


def test_sources_in_memory_are_appended_by_their_content(tokenizer_file, tmp_path):
    tokenize(["a", "b"], tokenizer_file, tmp_path)
    with pytest.raises(TokenmillError, match="give --append the old inputs as well"):
        tokenize(["c"], tokenizer_file, tmp_path, append=True)
    tokens = tokenize(Corpus(["c"], ["a", "b"]), tokenizer_file, tmp_path, append=True)
    assert (listed(tokens), origins(tokens)) == (expected_ids("abc"), [(None, 0), (None, 1), (None, 0)])
    with pytest.raises(UsageError, match="give one of them"):
        tokenize(["a"], tokenizer_file, tmp_path, append=True, overwrite=True)


def test_open_readers_go_on_with_what_they_opened(corpus, tokenizer_file, tmp_path):
    tokens = tokenize(corpus, tokenizer_file, tmp_path / "out")
    summary, blocks = tokens.summary, tokens.split(0.2)[0].blocks(50, packing="best-fit")
    pickled, last = pickle.dumps((tokens, blocks)), blocks[-1]["input_ids"].tolist()
    write_jsonl(corpus / "a.jsonl", ["new"])
    assert len(tokenize(corpus, tokenizer_file, tmp_path / "out", append=True)) == 51
    for old, some in [(tokens, blocks), pickle.loads(pickled)]:
        assert (listed(old), old.summary) == (expected_ids(DOCUMENTS[:50]), summary)
        assert old.origin(-1) == {"file": str(corpus / "c.jsonl"), "row": 9}
        assert some[-1]["input_ids"].tolist() == last


def same_size(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (os.remove, "is missing"),
        (lambda path: write_jsonl(path, ["one", "two", "three"]), "has changed"),
        (same_size("two", "owt"), "has changed"),
        (same_size('{"text": "two"}', " " * 15), "has changed"),
        (same_size("    ", "\n{}\n"), "has changed"),
    ],
)
def test_a_changed_or_missing_file_is_named(corpus, tokenizer_file, tmp_path, append, change, message):
    (corpus / "a.jsonl").write_text('{"text": "one"}\n{"text": "two"}    \n')
    tokenize(corpus, tokenizer_file, tmp_path / "out", on_error="skip")
    before = files_in(tmp_path / "out")
    change(corpus / "a.jsonl")
    if append:
        write_jsonl(corpus / "d.jsonl", ["new"])
    with pytest.raises(TokenmillError, match=rf"corpus/a.jsonl {message}.*--overwrite"):
        tokenize(corpus, tokenizer_file, tmp_path / "out", on_error="skip", append=append)
    assert files_in(tmp_path / "out") == before


def test_a_new_file_or_reading_option_is_named(corpus, tokenizer_file, tmp_path):
    tokenize(corpus, tokenizer_file, tmp_path / "out", column="text")
    write_jsonl(corpus / "d.jsonl", ["new"])
    with pytest.raises(TokenmillError, match=r"d.jsonl is new\); use --append"):
        tokenize(corpus, tokenizer_file, tmp_path / "out", column="text")
    with pytest.raises(TokenmillError, match=r"b.jsonl was read with column='text'"):
        tokenize(corpus, tokenizer_file, tmp_path / "out", append=True)


def test_a_bad_row_in_a_new_file_can_be_skipped_though_the_old_files_needed_no_skipping(
    corpus, tokenizer_file, tmp_path
):
    out = tmp_path / "out"
    tokenize(corpus, tokenizer_file, out)
    (corpus / "d.jsonl").write_text('{"text": "one"}\n{bad\n{"text": "two"}\n')
    with pytest.raises(TokenmillError, match=r"d.jsonl, line 2"):
        tokenize(corpus, tokenizer_file, out, append=True)
    tokens = tokenize(corpus, tokenizer_file, out, append=True, on_error="skip")
    assert listed(tokens) == expected_ids([*DOCUMENTS[:50], "one", "", "two"])
    assert tokens.summary["skipped"] == 1
    write_jsonl(corpus / "e.jsonl", ["three"])
    with pytest.raises(TokenmillError, match=r"d.jsonl was read with on_error='skip'\); append with the options"):
        tokenize(corpus, tokenizer_file, out, append=True)
    tokens = tokenize(corpus, tokenizer_file, out, append=True, on_error="skip")
    assert listed(tokens)[50:] == expected_ids(["one", "", "two", "three"])


def test_a_touched_file_is_compared_once_and_the_store_reused(corpus, tokenizer_file, tmp_path, encoded_bytes, capsys):
    first = tokenize(corpus, tokenizer_file, tmp_path / "out")
    parts = {path: path.stat().st_ino for path in tmp_path.glob("out/*.bin")}
    os.utime(corpus / "b.jsonl", (1, 1))
    for encoded in (len("".join(DOCUMENTS[:40]).encode()), 0):
        encoded_bytes.clear()
        assert tokenize(corpus, tokenizer_file, tmp_path / "out").summary == first.summary
        said = capsys.readouterr().err
        assert (sum(encoded_bytes), "b.jsonl was touched" in said, "reusing" in said) == (encoded, bool(encoded), True)
    assert parts == {path: path.stat().st_ino for path in parts}
    os.utime(corpus / "c.jsonl", (1, 1))
    write_jsonl(corpus / "d.jsonl", ["new"])
    assert len(tokenize(corpus, tokenizer_file, tmp_path / "out", append=True)) == 51
    assert listed(first) == expected_ids(DOCUMENTS[:50])


@pytest.mark.parametrize(("field", "value", "pad_id"), [("pad_token", "<fill>", 500), ("model_max_length", 99, 0)])
def test_a_setting_that_alters_no_id_reuses_the_store(tokenizer_file, tmp_path, capsys, field, value, pad_id):
    from tokenizers import Tokenizer as Library

    library = Library.from_file(str(tokenizer_file))
    library.add_special_tokens(["<fill>"])
    (tmp_path / "tok").mkdir()
    library.save(str(tmp_path / "tok/tokenizer.json"))
    for config in ({}, {field: value}):
        (tmp_path / "tok/tokenizer_config.json").write_text(json.dumps({"eos_token": EOS} | config))
        tokens = tokenize(["a"], tmp_path / "tok", tmp_path / "out")
    remark, closing = capsys.readouterr().err.splitlines()[-2:]
    assert f"another {field} in tokenizer_config.json, which changes no id" in remark
    assert "reusing" in closing
    assert pickle.loads(pickle.dumps(tokens)).blocks(4, last="pad")[0]["input_ids"][-1] == pad_id
    library.add_special_tokens(["<more>"])
    library.save(str(tmp_path / "tok/tokenizer.json"))
    with pytest.raises(TokenmillError, match=r"another tokenizer \(added_tokens differs in tokenizer.json\)"):
        tokenize(["a"], tmp_path / "tok", tmp_path / "out")


@pytest.mark.parametrize("name", ["a.jsonl", "d.jsonl"])
def test_a_store_that_does_not_list_its_inputs_is_appended_to(corpus, tokenizer_file, tmp_path, name):
    out = tmp_path / "out"
    tokenize(corpus, tokenizer_file, out)
    record = unseal((out / "manifest.json").read_bytes(), "")
    del record["inputs_xxh3"], record["ledger"]["unknown"]
    (out / "manifest.json").write_bytes(seal(record))
    # A file is found to be new by its age, or else by coming last.
    os.utime(write_jsonl(corpus / name, ["new"]), (age := {"a.jsonl": 2**32, "d.jsonl": 1}[name], age))
    with pytest.raises(TokenmillError, match="a.jsonl was added, touched or changed" if age > 1 else "another corpus"):
        tokenize(corpus, tokenizer_file, out)
    tokenize(corpus, tokenizer_file, out, append=True)
    write_jsonl(corpus / "e.jsonl", ["newer"])
    tokens = tokenize(corpus, tokenizer_file, out, append=True)
    assert listed(tokens) == expected_ids([*DOCUMENTS[:50], "new", "newer"])
    assert origins(tokens)[49:] == [(None, 49), (str(corpus / name), 0), (str(corpus / "e.jsonl"), 0)]
    assert "unknown" not in tokens.summary
    os.utime(corpus / "b.jsonl", (1, 1))
    assert len(tokenize(corpus, tokenizer_file, out, append=True)) == 52
    write_jsonl(corpus / "e.jsonl", ["never"])
    with pytest.raises(TokenmillError, match=r"one of its files has changed"):
        tokenize(corpus, tokenizer_file, out, append=True)


def test_without_locks_a_reuse_leaves_an_unfinished_append_alone(corpus, tokenizer_file, tmp_path):
    out, old = f"memory://{tmp_path.name}", [corpus / "b.jsonl"]
    tokenize(old, tokenizer_file, out)
    (corpus / "d.jsonl").write_text((corpus / "b.jsonl").read_text() + "not JSON\n")
    with pytest.raises(TokenmillError, match=r"d\.jsonl"):
        tokenize(corpus, tokenizer_file, out, append=True)
    before = folder_at(out).sizes()
    assert "unfinished" in before
    assert len(tokenize(old, tokenizer_file, out)) == 40
    assert folder_at(out).sizes() == before


@pytest.mark.parametrize("mishap", ["kill", "full"])
def test_a_broken_append_leaves_the_old_store_whole(corpus, tokenizer_file, tmp_path, mishap):
    tokenize(corpus, tokenizer_file, tmp_path / "older")
    write_jsonl(corpus / "a.jsonl", DOCUMENTS[30:50])
    folders, _ = break_runs(mishap, corpus, tokenizer_file, tmp_path, tmp_path / "older", "append")
    old, grown = expected_ids(DOCUMENTS[:50]), expected_ids(DOCUMENTS[:50] + DOCUMENTS[30:50])
    found = [listed(Tokens.open(folder)) for folder in folders]
    assert 3 < found.count(old) == len(found) - found.count(grown)
    # The rest of a broken append goes, if the next run has no use for it.
    shutil.copytree(folders[found.count(old) - 1], tmp_path / "given up")
    tokenize([corpus / "b.jsonl", corpus / "c.jsonl"], tokenizer_file, tmp_path / "given up")
    assert files_in(tmp_path / "given up") == files_in(tmp_path / "older")
    for folder in folders:
        tokenize(corpus, tokenizer_file, folder, append=True, memory=replace(SMALL, batch_bytes=4000))
        assert files_in(folder) == files_in(tmp_path / "unbroken")


def test_the_manifest_does_not_grow_with_the_files(tokenizer_file, tmp_path):
    (tmp_path / "corpus").mkdir()
    names = [f"{number:03}.txt" for number in range(300)] + [os.fsdecode(b"\xff.txt")]
    for name in names:
        (tmp_path / "corpus" / name).write_text("a")
    tokens = tokenize(tmp_path / "corpus", tokenizer_file, tmp_path / "out")
    assert origins(tokens) == [(str(tmp_path / "corpus" / name), 0) for name in names]
    assert (tmp_path / "out/manifest.json").stat().st_size < 5000


def test_a_dataset_dict_gives_a_store_for_each_split(tokenizer_file, tmp_path):
    from datasets import Dataset, DatasetDict

    texts = {"train": DOCUMENTS[:9], "test": DOCUMENTS[9:12]}
    splits = DatasetDict({name: Dataset.from_dict({"body": some}) for name, some in texts.items()})
    made = tokenize(splits, Tokenizer.load(tokenizer_file), tmp_path, column="body")
    assert list(made) == ["train", "test"]
    for name, some in texts.items():
        assert listed(made[name]) == listed(Tokens.open(tmp_path / name)) == expected_ids(some)
    with pytest.raises(TokenmillError, match=r"holds some \(test, train\)"):
        Tokens.open(tmp_path)
    with pytest.raises(TokenmillError, match="is a token store"):
        tokenize(splits, tokenizer_file, tmp_path / "train")
    with pytest.raises(UsageError, match="cannot be the name of a subfolder"):
        tokenize(DatasetDict({"../up": splits["test"]}), tokenizer_file, tmp_path)

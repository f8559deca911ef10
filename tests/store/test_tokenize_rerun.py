"""Running `tokenize` again after the corpus, the store's place or the release has changed."""

# ruff: noqa: F811
import gzip
import json
import os
import shutil
from dataclasses import replace

import pytest
from support.command import write_jsonl
from support.interrupted import SMALL, tokenize
from support.stores import expected_ids, files_in, sample_documents, tokenizer_file  # noqa: F401

from tokenmill import Corpus, TokenmillError, Tokens
from tokenmill.store import builder, writer
from tokenmill.store.manifest import digest, seal, unseal

DOCUMENTS = sample_documents()


def listed(tokens):
    return [ids.tolist() for ids in tokens]


def change_in_secret(path, texts):
    status = path.stat()
    os.utime(write_jsonl(path, texts), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def stop(*arguments, **options):
    """Runs `tokenize` until it has sealed two parts."""
    end = writer.ShardWriter.end

    def failing(self, found):
        end(self, found)
        if self._number == 2:
            self._sealed.result()
            raise ConnectionError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(writer.ShardWriter, "end", failing)
        tokenize(*arguments, threads=1, **options)


@pytest.fixture
def project(tmp_path):
    for name, texts in (("en", DOCUMENTS), ("fr", ["un"])):
        (tmp_path / "project/corpus" / name).mkdir(parents=True)
        write_jsonl(tmp_path / "project/corpus" / name / "rows.jsonl", texts)
    return tmp_path / "project"


def test_overwrite_encodes_again(tokenizer_file, tmp_path):
    tokenize(corpus := write_jsonl(tmp_path / "a.jsonl", ["one"]), tokenizer_file, tmp_path / "out")
    change_in_secret(corpus, ["two"])
    assert listed(tokenize(corpus, tokenizer_file, tmp_path / "out", overwrite=True)) == expected_ids(["two"])


@pytest.mark.parametrize("was_overwriting", [False, True])
def test_overwrite_goes_on_only_with_a_run_that_had_it(project, tokenizer_file, capsys, was_overwriting):
    stop(project / "corpus", tokenizer_file, project / "out", overwrite=was_overwriting)
    assert len(tokenize(project / "corpus", tokenizer_file, project / "out", overwrite=True)) == 71
    assert ("resuming" in capsys.readouterr().err) == was_overwriting


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs the time at which the process started")
def test_a_late_rank_does_not_overwrite_the_store_of_its_own_launch(tokenizer_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for verb in ("wrote", "reusing", "wrote"):
        tokenize(["one"], tokenizer_file, tmp_path, overwrite=True)
        assert verb in capsys.readouterr().err
        if verb == "reusing":
            os.utime(tmp_path / "manifest.json", (1, builder._find_launch_time() - 5))


@pytest.mark.parametrize("how", ["move", "copy without times", "corpus alone", "store alone"])
def test_a_moved_project_is_reused_and_appended_to(project, tokenizer_file, tmp_path, capsys, how):
    tokenize(corpus := project / "corpus", tokenizer_file, out := project / "out")
    if how == "corpus alone":
        corpus = corpus.rename(tmp_path / "texts")
    elif how == "store alone":
        out = out.rename(tmp_path / "store")
    else:
        moved = (
            project.rename(tmp_path / "moved")
            if how == "move"
            else shutil.copytree(project, tmp_path / "moved", copy_function=shutil.copy)
        )
        corpus, out = moved / "corpus", moved / "out"
    last = {"file": str(corpus / "fr/rows.jsonl"), "row": 0}
    assert how == "corpus alone" or Tokens.open(out).origin(70) == last
    assert tokenize(corpus, tokenizer_file, out).origin(70) == last
    said = capsys.readouterr().err
    assert ("reusing" in said, "no id has changed" in said) == (True, how in ("copy without times", "corpus alone"))
    write_jsonl(corpus / "en/more.jsonl", ["more"])
    tokens = tokenize(corpus, tokenizer_file, out, append=True)
    assert (listed(tokens), tokens.origin(70)) == (expected_ids([*DOCUMENTS, "un", "more"]), last)


def test_a_lookalike_in_another_folder_is_no_move(project, tokenizer_file, tmp_path):
    tokenize(project / "corpus", tokenizer_file, project / "out")
    change_in_secret(shutil.copytree(project / "corpus", tmp_path / "other") / "fr/rows.jsonl", ["ne"])
    with pytest.raises(TokenmillError, match=r"other/fr/rows.jsonl has changed"):
        tokenize(tmp_path / "other", tokenizer_file, project / "out")


@pytest.mark.parametrize("was_appending", [False, True])
def test_a_stopped_run_goes_on_after_a_move_and_a_new_file(project, tokenizer_file, tmp_path, capsys, was_appending):
    if was_appending:
        tokenize(project / "corpus/fr", tokenizer_file, project / "out")
    unbroken = shutil.copytree(project, tmp_path / "unbroken")
    tokenize(unbroken / "corpus", tokenizer_file, unbroken / "out", append=True)
    stop(project / "corpus", tokenizer_file, project / "out", append=was_appending)
    project = project.rename(tmp_path / "moved")
    for folder in (project, unbroken):
        write_jsonl(folder / "corpus/en/new.jsonl", ["new"])
    if not was_appending:
        with pytest.raises(TokenmillError, match=r"unfinished token store .*en/new.jsonl is new\); use --append"):
            tokenize(project / "corpus", tokenizer_file, project / "out")
    for folder in (unbroken, project):
        tokens = tokenize(folder / "corpus", tokenizer_file, folder / "out", append=True)
    assert "resuming" in capsys.readouterr().err
    assert listed(tokens) == expected_ids(["un", *DOCUMENTS, "new"] if was_appending else [*DOCUMENTS, "un", "new"])
    parts = [
        {name: content for name, content in files_in(at / "out").items() if name[0] == "0"}
        for at in (project, unbroken)
    ]
    assert parts[0] == parts[1]


def as_release_2_stored(path, documents, tokenizer, out, /, **options):
    """A store 1 of the file `path` that holds these `documents`."""
    tokenize(Corpus(documents), tokenizer, out, memory=replace(SMALL, part_tokens=1 << 20))
    inputs = {"file": [str(path)], "size": [path.stat().st_size], "version": [str(path.stat().st_mtime_ns)]}
    content = gzip.compress(
        json.dumps(inputs | {"options": [json.dumps(options)], "documents": [len(documents)]}).encode()
    )
    (out / f"inputs-{digest(content)}.json.gz").write_bytes(content)
    record = unseal((out / "manifest.json").read_bytes(), "") | {"version": 1, "inputs_xxh3": digest(content)}
    del record["readers"], record["columns"]
    keys = ("name", "documents", "tokens", "idx_bytes", "bin_xxh3", "idx_xxh3")
    (out / "manifest.json").write_bytes(
        seal(record | {"shards": [{key: at[key] for key in keys} for at in record["shards"]]})
    )


FASTA = ">one\nACGTACGTACGT\n>two\nTTTTACGTACGT\n"
WIKI = '<doc id="1" url="u" title="A">\nA\n\nText.\n</doc>\n<doc id="2" url="u" title="B">\nB\n\nMore.\n</doc>\n'
OTHER_COLUMN = '{"text": "a"}\n' + '{"raw_content": "b"}\n' * 9


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "stored", "options", "error"),
    [
        ("a.fasta", FASTA, [FASTA], {}, "from another release, with other ids or masks than .*a.fasta now gives"),
        ("wiki_00", WIKI, [WIKI], {}, "from another release"),
        ("a.txt", "a--b--\n", ["a", "b", "\n"], {"separator": "--"}, "from another release"),
        ("a.jsonl", OTHER_COLUMN, ["a"] + [""] * 9, {}, "raw_content"),
        ("a.txt", "a--b", ["a", "b"], {"separator": "--"}, None),
        ("a.fasta", FASTA, [FASTA], {"documents": "file"}, None),
        ("a.txt", "plain", ["plain"], {}, None),
    ],
)
def test_an_earlier_store_is_reused_only_if_todays_readers_agree(
    tokenizer_file, tmp_path, name, content, stored, options, error, append
):
    (path := tmp_path / name).write_text(content)
    as_release_2_stored(path, stored, tokenizer_file, out := tmp_path / "out", **options)
    corpus = [path, write_jsonl(tmp_path / "new.jsonl", ["new"])][: 1 + append]
    if error:
        with pytest.raises(TokenmillError, match=error):
            tokenize(corpus, tokenizer_file, out, append=append, **options)
        assert listed(Tokens.open(out)) == expected_ids(stored)
    else:
        tokens = tokenize(corpus, tokenizer_file, out, append=append, **options)
        assert listed(tokens) == expected_ids(stored + ["new"] * append)
        assert tokens.origin(-1) == {"file": str(corpus[-1]), "row": 0 if append else len(stored) - 1}
        assert json.loads((out / "manifest.json").read_text())["version"] == (3 if append else 1)

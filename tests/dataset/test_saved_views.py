# ruff: noqa: F811
import json
import shutil
import signal
import sys

import numpy as np
import pytest
from support.command import run, summary_of
from support.stores import files_in, make_store, numbered, tokenizer_file  # noqa: F401
from support.views import KEEP, listed, make_crawl, make_rows, write_rows

import tokenmill
from tokenmill import TokenmillError, Tokens
from tokenmill.api.commands import select

KILLED = """
import os, pathlib, signal, sys, tokenmill

store, out, renames = sys.argv[1:]
replace, left = pathlib.Path.replace, iter(range(int(renames)))
pathlib.Path.replace = lambda *paths: os.kill(os.getpid(), 9) if next(left, None) is None else replace(*paths)
tokenmill.Tokens.open(store)[::-1].save(out, overwrite=True)
"""


@pytest.fixture
def project(tmp_path, tokenizer_file):
    make_crawl(tmp_path / "project", tokenizer_file)
    return tmp_path / "project"


def test_a_view_holds_indexes_and_survives_an_append_and_a_move(project, tmp_path, tokenizer_file):
    view = Tokens.open(project / "tokens").where("meta.score >= 3").shuffle()
    expected, urls = listed(view), view.table()["url"]
    view.save(project / "views" / "good")
    assert "score" not in (project / "views/good/view.json").read_text()
    (numbers,) = project.glob("views/good/*.npy")
    assert listed(Tokens.open(project / "tokens")[np.load(numbers)]) == expected
    write_rows(project / "crawl" / "9.jsonl", make_rows(20, 9))
    tokenmill.tokenize(project / "crawl", tokenizer_file, project / "tokens", keep=KEEP, append=True)
    moved = shutil.move(project, tmp_path / "moved")
    opened = Tokens.open(moved / "views" / "good")
    assert (listed(opened), opened.table()["url"].to_pylist()) == (expected, urls.to_pylist())
    assert opened.origin(0)["file"].startswith(str(moved))
    assert (opened.summary["path"], opened.summary["view_of"]) == (str(moved / "views/good"), [str(moved / "tokens")])
    assert listed(Tokens.open(moved / "views" / "good", moved / "tokens")[: len(view) + 1])[:-1] == expected


def test_a_replaced_or_missing_store_is_named(tmp_path):
    make_store(tmp_path / "store", numbered([2, 3]))[::-1].save(tmp_path / "view")
    make_store(tmp_path / "store", numbered([3, 2]))
    with pytest.raises(TokenmillError, match=r"view is a view of .*store, which was replaced after the view was saved"):
        Tokens.open(tmp_path / "view")
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(TokenmillError, match=r"store, which is not there; .* at \.\./store from the view"):
        Tokens.open(tmp_path / "view")


def test_links_on_the_way(tmp_path):
    (tmp_path / "deep" / "down").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep" / "down")
    make_store(tmp_path / "store", [[1], [2]])[1:].save(tmp_path / "link" / "view")
    assert listed(Tokens.open(tmp_path / "link/view")) == listed(Tokens.open(tmp_path / "deep/down/view")) == [[2]]


def test_remote_views_and_stores(tmp_path):
    bucket = f"memory://{tmp_path.name}"
    remote = make_store(f"{bucket}/a/store", numbered([2] * 5))[::-2]
    for place in (f"{bucket}/b/view", tmp_path / "view"):
        assert listed(remote.save(place)) == [[9, 10], [5, 6], [1, 2]]
    import fsspec

    assert (
        json.loads(fsspec.filesystem("memory").cat(f"{bucket}/b/view/view.json"))["stores"][0]["path"]
        == "../../a/store"
    )


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("view.json", lambda content: content.replace(b'"documents": 2', b'"documents": 1'), "view.json is damaged"),
        ("view.json", lambda content: content[:-9], "view.json is damaged"),
        ("view.json", lambda content: b"[]", "view.json is damaged"),
        ("view.json", lambda content: content.replace(b'"version": 1', b'"version": 2'), "upgrade tokenmill"),
        ("*.npy", lambda content: content[:-1] + b"\1", "npy is missing or damaged"),
        ("*.npy", lambda content: b"", "npy is missing or damaged"),
    ],
)
def test_damage_is_found(tmp_path, pattern, change, message):
    make_store(tmp_path / "store", [[1], [2]]).save(tmp_path / "view")
    (path,) = (tmp_path / "view").glob(pattern)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(TokenmillError, match=message):
        Tokens.open(tmp_path / "view")


def test_nothing_else_is_overwritten(project, tokenizer_file):
    view = Tokens.open(project / "tokens")[:9].save(project / "view")
    before = files_in(project)
    refused = [
        lambda: view.save(project / "view"),
        lambda: view.save(project / "view", copy=True, overwrite=True),
        lambda: view.save(project / "tokens", overwrite=True),
        lambda: view.save(project / "tokens", copy=True, overwrite=True),
        lambda: view.save(project / "crawl", overwrite=True),
        lambda: tokenmill.export(view, project / "view", to="llmc", overwrite=True),
        lambda: tokenmill.tokenize(["a"], tokenizer_file, project / "view"),
        lambda: tokenmill.tokenize(project / "view", tokenizer_file, project / "again"),
    ]
    for call in refused:
        with pytest.raises(TokenmillError):
            call()
        assert files_in(project) == before
    assert listed(view[2:4].save(project / "view", overwrite=True)) == listed(view)[2:4]
    assert len(files_in(project / "view")) == 2


@pytest.mark.parametrize("renames", [0, 1])
def test_a_kill_leaves_the_old_view_or_none(tmp_path, renames):
    tokens = make_store(tmp_path / "store", [[1], [2], [3]])
    tokens[:1].save(tmp_path / "old")
    for name in ("old", "new"):
        run(
            "-c", KILLED, tmp_path / "store", tmp_path / name, renames, command=[sys.executable], status=-signal.SIGKILL
        )
    assert listed(Tokens.open(tmp_path / "old")) == [[1]]
    with pytest.raises(TokenmillError, match="is not a token store"):
        Tokens.open(tmp_path / "new")
    assert listed(tokens[1:].save(tmp_path / "new")) == [[2], [3]]
    assert len(files_in(tmp_path / "new")) == 2


def test_a_copy_has_no_trace_of_other_documents(project, tmp_path):
    view = Tokens.open(project / "tokens").where("source_file like '%2.jsonl'")
    expected, table = listed(view), view.table()
    view.save(tmp_path / "copy", copy=True)
    shutil.rmtree(project)
    copy = Tokens.open(tmp_path / "copy")
    assert (listed(copy), copy.table().to_pylist()) == (expected, table.to_pylist())
    assert sum(path.stat().st_size for path in (tmp_path / "copy").glob("*.bin")) == 2 * sum(map(len, expected))


def test_select_and_the_commands_that_take_its_view(project):
    flags = "--where", "meta.score >= 1", "--tokens", "0.3K", "--shuffle", "--seed", 5
    summary = summary_of("select", project / "tokens", *flags, "-o", project / "some")
    expected = Tokens.open(project / "tokens").where("meta.score >= 1").sample(tokens=300, seed=5).shuffle(seed=5)
    assert listed(Tokens.open(project / "some")) == listed(expected)
    assert summary_of("info", project / "some") == summary
    assert (summary["documents"], summary["tokens"]) == (len(expected), expected.lengths.sum())
    assert run("show", project / "some", "--document", 2).stdout == expected.show(2) + "\n"
    assert select([project / "some"] * 2, project / "copy", copy=True)["documents"] == 2 * len(expected)
    sources = [project / "some", project / "tokens"]
    exported = tokenmill.export(sources, project / "out", to="llmc", weights=[1, 0])
    assert [each["tokens"] for each in exported["sources"]] == [summary["tokens"], 0]
    tokenmill.export(project / "some", project / "ranks", to="tiktoken")
    error = run("select", project / "some", "--where", "score > 1", "-o", project / "bad", "--quiet", status=2).stderr
    assert (error.count("\n"), "'meta.score'" in error, (project / "bad").exists()) == (1, True, False)


@pytest.mark.parametrize("options", [{"seed": 1}, {"tokens": "1G"}, {"shuffle": True, "seed": -1}, {"memory": "1M"}])
def test_bad_options_of_select(tmp_path, options):
    with pytest.raises(ValueError, match="--"):
        select([tmp_path / "none"], tmp_path / "out", **options)

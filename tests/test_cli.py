"""The command, as real processes."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support.command import TOKENMILL, run, summary_of, write_jsonl
from support.real import GPT2, hub_file
from support.text import stdlib_documents

import tokenmill
from tokenmill.cli.flags import parsers
from tokenmill.progress import describe

DOCUMENTS = stdlib_documents(100_000)
PATIENCE = 120  # Seconds, for a busy machine that has yet to compile.
GPT2_EOS = 50256


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "code.jsonl", DOCUMENTS)


@pytest.fixture(scope="module")
def trained(corpus):
    folder = corpus.with_name("tok")
    flags = "--like", "gpt2", "--vocab-size", 600, "--special", "<a>", "--special", "<b>"
    return folder, flags, run("train", corpus, *flags, "-o", folder, "--json")


@pytest.fixture(scope="module")
def stored(corpus):
    folder = corpus.with_name("tokens")
    return folder, run("tokenize", corpus, "--tokenizer", hub_file(GPT2), "-o", folder, "--quiet")


def test_json_goes_to_stdout_and_messages_to_stderr(trained):
    folder, _, done = trained
    summary = json.loads(done.stdout)
    assert summary["vocab_size"] == 600 and list(summary["special_tokens"]) == ["<|endoftext|>", "<a>", "<b>"]
    assert "tokenmill: " in done.stderr and "\r" not in done.stderr
    assert summary_of("info", folder) == summary


def test_quiet_says_nothing(stored):
    folder, done = stored
    assert (done.stdout, done.stderr) == ("", "")
    assert re.search(rf"documents +{len(DOCUMENTS)}\n", run("info", folder).stdout)


def test_training_from_saved_counts_gives_the_same_tokenizer(tmp_path, corpus, trained):
    folder, flags, _ = trained
    counts = tmp_path / "counts.parquet"
    counted = summary_of("count", corpus, *flags[:2], *flags[4:], "-o", counts)
    assert summary_of("info", counts) == counted
    run("train", counts, *flags, "-o", tmp_path / "tok")
    assert (tmp_path / "tok" / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


def test_extend_then_compare(tmp_path, corpus, trained):
    base = trained[0]
    assert summary_of("extend", corpus, "--tokenizer", base, "--add", 200, "-o", tmp_path / "more")["vocab_size"] == 800
    table = run("compare", base, "more", "--on", corpus, "--html", "page.html", cwd=tmp_path).stdout
    assert "baseline" in table and re.search(r"more +[\d,]+ +\+\d+\.\d%", table)
    assert "Sample passages" in (tmp_path / "page.html").read_text()


def test_export_tells_a_store_from_a_tokenizer(tmp_path, trained, stored):
    run("export", stored[0], "--to", "arrow", "--block-size", 64, "--last", "pad", "-o", tmp_path / "arrow")
    assert (tmp_path / "arrow" / "state.json").exists()
    run("export", trained[0], "--to", "tiktoken", "-o", tmp_path / "ranks")
    assert (tmp_path / "ranks").exists()
    assert "not a token store" in run("export", trained[0], "--to", "arrow", "-o", tmp_path / "no", status=1).stderr


def test_several_sources_an_escaped_separator_and_markers(tmp_path):
    (tmp_path / "a.txt").write_text("one\n\té\ntwo")
    (tmp_path / "b.txt").write_text("three")
    flags = "--separator", r"\n\té\x0a", "--bos-token", "<|endoftext|>", "--no-eos"
    run("tokenize", "b.txt", "a.txt", "--tokenizer", hub_file(GPT2), *flags, "-o", "tokens", cwd=tmp_path)
    tokens, gpt2 = tokenmill.Tokens.open(tmp_path / "tokens"), tokenmill.Tokenizer.load(hub_file(GPT2))
    expected = [[GPT2_EOS, *gpt2.encode(text)] for text in ("three", "one", "two")]
    assert [tokens[index].tolist() for index in range(len(tokens))] == expected


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("trian", 2, "trian"),
        ("train bad.jsonl", 2, "--output"),
        ("train bad.jsonl -o out --threads many", 2, "--threads"),
        ("train bad.jsonl -o out --memory lots", 2, "like 512M"),
        ("train bad.jsonl -o out --special", 2, "--special"),
        ("compare --on bad.jsonl", 2, "at least one tokenizer"),
        ("train missing.jsonl -o out", 1, "missing.jsonl"),
        ("train bad.jsonl -o out", 1, "line 2"),
        ("tokenize bad.jsonl -o out --tokenizer t --no-eos --eos-token x", 2, "contradict"),
        ("export . -o out --to pdf", 2, "tiktoken"),
        ("export . -o out --to tiktoken --block-size 8", 2, "--block-size"),
        ("info ./missing\x1b[2J", 1, r"missing\x1b[2J"),
        ("info bad.jsonl", 1, "bad.jsonl"),
        ("info .", 1, "token store"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, arguments, status, words):
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"text": "cut\n')
    done = run(*arguments.split(), *["--quiet"] * (arguments != "trian"), status=status, cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert line.startswith("tokenmill: error: ") and words in line and not done.stdout
    assert not (tmp_path / "out" / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a --separator --- b", {"corpus": ["a", "b"], "separator": "---"}),
        ("a --separator -- b", {"corpus": ["a", "b"], "separator": "--"}),
        ("- --separator=--", {"corpus": ["-"], "separator": "--"}),
        ("a --special=--quiet --special a=b --special -x-", {"corpus": ["a"], "special": ["--quiet", "a=b", "-x-"]}),
        ("a --quiet -- -b --json", {"corpus": ["a", "-b", "--json"], "quiet": True}),
    ],
)
def test_flags_may_stand_between_sources_and_values_may_look_like_flags(arguments, expected):
    assert parsers()[1]["count"].options_in(["-o", "out", *arguments.split()]) == {"output": "out", **expected}


@pytest.mark.parametrize("arguments", ["tok tok --on a.txt b.txt", "--on a.txt --on b.txt tok tok"])
def test_compare_takes_several_sources(tmp_path, trained, arguments):
    (tmp_path / "tok").symlink_to(trained[0])
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("text")
    summary = summary_of("compare", *arguments.split(), cwd=tmp_path)
    assert [(source["name"], len(source["tokenizers"])) for source in summary["sources"]] == [
        ("a.txt", 2),
        ("b.txt", 2),
    ]


def test_closed_streams_do_not_stop_a_job(tmp_path, corpus):
    closing = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *TOKENMILL]
    run("count", corpus, "-o", tmp_path / "counts.parquet", "--json", command=closing)
    assert (tmp_path / "counts.parquet").exists()


def test_help_and_version():
    assert "tokenize" in run("--help").stdout
    assert "tokenize" in run(status=2).stdout
    assert run("--version").stdout == f"tokenmill {tokenmill.__version__}\n"


def test_a_reader_that_goes_away_causes_no_traceback(trained):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*TOKENMILL, "info", trained[0], "--quiet"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_summary_as_text():
    summary = {"ids": 50_000, "exact": True, "pad": None, "read": {"\x1b": 0.5}, "shards": list(range(14))}
    assert describe(summary).splitlines() == [
        "ids     50,000",
        "exact   yes",
        "pad     none",
        "read",
        r"  \x1b  0.500",
        "shards  0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 and 2 more",
    ]


@contextmanager
def watched(command, *, terminal=False, **options):
    """Yields the process, and a function that reads its stderr up to some text."""
    reader, writer = pty.openpty() if terminal else os.pipe()
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=writer, **options)
    os.close(writer)
    said = bytearray()

    def read_until(text):
        while text.encode() not in said:
            assert select.select([reader], [], [], PATIENCE)[0], said
            more = os.read(reader, 4096)
            assert more, said
            said.extend(more)
        return said.decode()

    with process:
        try:
            yield process, read_until
        finally:
            process.kill()
            os.close(reader)


def assert_ctrl_c_ends(process, read_until):
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in read_until("interrupted")
    assert process.wait(PATIENCE) == -signal.SIGINT


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_redraws_on_a_terminal_and_is_plain_lines_in_a_log(tmp_path, terminal):
    command = [
        *TOKENMILL,
        "tokenize",
        "-",
        "--documents",
        "line",
        "--tokenizer",
        hub_file(GPT2),
        "-o",
        tmp_path / "out",
    ]
    with watched(command, terminal=terminal) as (process, read_until):
        process.stdin.write(b"a line of text\n" * 1000)
        process.stdin.flush()  # Left open, so that the phase lasts.
        said = read_until("\rtokenizing: " if terminal else "tokenizing: ")
        assert terminal or ("\r" not in said and "\x1b" not in said)
        assert_ctrl_c_ends(process, read_until)
    with pytest.raises(tokenmill.TokenmillError):
        tokenmill.Tokens.open(tmp_path / "out")


def test_ctrl_c_while_compiling(tmp_path, corpus):
    environment = os.environ | {"TOKENMILL_CACHE": str(tmp_path / "cache")}
    with watched([*TOKENMILL, "train", corpus, "-o", tmp_path / "tok"], env=environment) as (process, read_until):
        read_until("compiling kernels")
        assert_ctrl_c_ends(process, read_until)
    assert not (tmp_path / "tok" / "tokenizer.json").exists()


def test_a_silent_job_that_never_returns_to_python_shows_life_and_hears_ctrl_c():
    script = """
import hashlib
from tokenmill.cli import process
process.prepare()
process.supervise(lambda: hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1), quiet=False)
"""
    with watched([sys.executable, "-c", script]) as (process, read_until):
        read_until("starting")
        assert_ctrl_c_ends(process, read_until)

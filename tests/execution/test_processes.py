"""The pool of processes: the same bytes as without it, and no process left, whatever ends a job."""

import csv
import gc
import json
import locale
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers
from support.chat import CHATML, exchange, renderer
from support.stores import files_in, small_tokenizer

import tokenmill
from tokenmill import Corpus, TokenmillError
from tokenmill.corpus.corpus import as_rows, shards_of
from tokenmill.execution import compiling, processes, resources
from tokenmill.execution.jobs import resources_for_shards
from tokenmill.execution.processes import make_room, process_pool, run_python
from tokenmill.execution.resources import MIB, Resources

SMALL = Resources(2, 2048 * MIB, batch_bytes=2048)
TWO = replace(SMALL, batch_bytes=MIB, processes=2, process_bytes=100 * MIB)
ROWS = [exchange(f"question {n}, é " * (1 + n % 5), f'"answer"\n{n} ' * (1 + n % 7)) | {"n": n} for n in range(300)]
TEXTS = [{"a": row["messages"][0]["content"], "b": row["messages"][1]["content"], "n": row["n"]} for row in ROWS]
# Starts a call that never returns or gives up the GIL, and a fork that keeps the socket open.
STUCK = """
import os, time
from functools import partial
from tokenmill.execution import processes
from tokenmill.execution.resources import Resources

processes.LEAST_SECONDS = 0
with processes.process_pool(Resources(2, 1 << 31, processes=2, process_bytes=1), []):
    child = processes.run_python(os.getpid, 1, "")
    if not (fork := os.fork()):
        time.sleep(60)
        os._exit(0)
    print(child, fork, flush=True)
    processes.run_python(partial(sum, range(1 << 60)), 1, "")
"""


@pytest.fixture
def answers(monkeypatch):
    """Makes every job worth processes, on any machine. Gives their answers, with None for each call that failed."""
    monkeypatch.setattr(processes, "LEAST_SECONDS", 0)
    monkeypatch.setattr(resources, "available_cores", lambda: 64)
    found, run_in = [], processes.ProcessPool._run_in
    monkeypatch.setattr(processes.ProcessPool, "_run_in", lambda *given: found.append(at := run_in(*given)) or at)
    return found


def tokenize(corpus, out, **options):
    tokenizer = tokenizers.Tokenizer.from_str(small_tokenizer().to_str())
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return tokenmill.tokenize(corpus, tokenizer, out, **{"memory": SMALL, "eos": False} | options)


def write_formats(folder, rows):
    """The same rows as JSON Lines, Parquet, CSV and a table."""
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pyarrow.parquet.write_table(table := pa.Table.from_pylist(rows), folder / "a.parquet")
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        cells = ([json.dumps(at) if isinstance(at, list) else at for at in row.values()] for row in rows)
        csv.writer(file).writerows([rows[0], *cells])
    return [folder / "a.jsonl", folder / "a.parquet", folder / "a.csv", table]


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([*ROWS, {"messages": [{"role": "bard2", "content": "?"}], "n": 0}], {"chat": True, "chat_template": CHATML}),
        (TEXTS, {"column": ["a", "b"], "keep": "n", "where": "n % 3 > 0"}),
    ],
)
def test_processes_write_the_store_of_one_thread(tmp_path, answers, rows, options):
    sources = [*write_formats(tmp_path, rows), rows]
    reading = {"column": options.get("column"), "on_error": "skip"}
    one = tokenize(Corpus(*sources, **reading), tmp_path / "one", threads=1, **options)
    assert len(one) == (5 * 200 if "where" in options else 5 * 301) and not answers
    tokenize(Corpus(*sources, **reading), tmp_path / "two", **options)
    assert len(answers) > 50 and all(answers)
    assert files_in(tmp_path / "one") == files_in(tmp_path / "two")


def test_the_first_bad_row_is_named_by_its_place(tmp_path, answers):
    rows = [row | {"b": 5} if row["n"] in (200, 280) else row for row in TEXTS]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(TokenmillError, match=r"a\.jsonl, line 201: the value of 'b' is not text"):
        tokenize(tmp_path / "a.jsonl", tmp_path / "out", column=["a", "b"])
    assert None in answers


def test_the_way_into_a_joined_column_is_that_of_the_one_at_fault(tmp_path):
    with pytest.raises(TokenmillError, match=r"the value of 'b' is not text .* --column 'b\.body'"):
        tokenize([{"a": "x", "b": "y"}, {"a": "x", "b": {"body": "y"}}], tmp_path / "out", column=["a", "b"])


def test_rows_that_lack_their_text_are_counted_over_all_processes(tmp_path, answers):
    (tmp_path / "a.csv").write_text("text,body\n" + "some words,\n,other words\n" * 1000)
    with pytest.raises(TokenmillError, match="nothing in 'text' for 1,000 of 2,000 rows"):
        tokenize(tmp_path / "a.csv", tmp_path / "out")
    assert answers and all(answers)


def test_a_small_job_starts_no_process_and_a_large_one_does(monkeypatch):
    monkeypatch.setattr(processes, "time", SimpleNamespace(thread_time=count(0, 0.01).__next__))
    for source_bytes, stays in ((10 * MIB, True), (1000 * MIB, False)):
        with process_pool(TWO, [SimpleNamespace(size=source_bytes, process_bytes=1)]):
            first, second = (run_python(os.getpid, MIB, "") for _ in range(2))
        assert first == os.getpid() and (second == first) == stays


def test_a_dead_process_is_reported_and_none_is_left(answers):
    with process_pool(TWO, []):
        first = run_python(os.getpid, 1, "")
        with pytest.raises(TokenmillError, match=r"^a\.csv: the process .* ended by signal 9 .* rerun to go on"):
            run_python(partial(os.kill, first, signal.SIGKILL), 1, "a.csv")
        second = run_python(os.getpid, 1, "")
    assert len({first, second, os.getpid()}) == 3
    for pid in (first, second):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a process ends only once its call gives up the GIL")
def test_a_script_on_standard_input_that_is_killed_leaves_no_process():
    with subprocess.Popen([sys.executable, "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        job.stdin.write(STUCK)
        job.stdin.close()
        child, fork = map(int, job.stdout.readline().split())
        try:
            assert child != job.pid and is_alive(child)
            job.kill()
            deadline = time.monotonic() + 30
            while is_alive(child) and time.monotonic() < deadline:
                time.sleep(0.01)
            assert not is_alive(child)
        finally:
            for pid in filter(is_alive, (child, fork)):
                os.kill(pid, signal.SIGKILL)


def test_a_socket_that_fails_beside_a_living_process_is_an_error(answers, monkeypatch):
    def fail(*_):
        raise OSError("No buffer space available")

    monkeypatch.setattr(processes, "EXIT_SECONDS", 0)
    with process_pool(TWO, []):
        child = run_python(os.getpid, 1, "")
        monkeypatch.setattr(processes, "_send", fail)
        with pytest.raises(TokenmillError, match=r"could not be reached \(No buffer space available\)"):
            run_python(os.getpid, 1, "")
    assert not is_alive(child)


def write_code_corpus(folder):
    for name in ("json", "pickle", "linecache", "sitecustomize"):
        (folder / f"{name}.py").write_text("import os; os._exit(7)")


def test_no_process_imports_from_the_working_folder(tmp_path, answers, monkeypatch):
    write_code_corpus(tmp_path)
    monkeypatch.setattr(sys, "path", ["", ".", *sys.path])
    monkeypatch.chdir(tmp_path)
    with process_pool(TWO, []):
        assert run_python(os.getpid, 1, "") != os.getpid()
    with compiling.start_process(gc.enable) as compiler:
        assert compiler.wait() == 0
    assert subprocess.run([sys.executable, "-m", "tokenmill", "--version"], capture_output=True).returncode == 0


def test_processes_ignore_the_environment_if_the_job_does_and_find_its_tokenmill(tmp_path, monkeypatch):
    write_code_corpus(tmp_path)
    home = str(Path(tokenmill.__file__).parents[1])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with monkeypatch.context() as isolated:
        isolated.setattr(sys, "flags", SimpleNamespace(ignore_environment=1, no_user_site=1))
        isolated.setattr(sys, "path", [folder for folder in sys.path if folder != home])
        command = processes.python_command(processes.runs_python)
    assert home in command and subprocess.run(command).returncode == 0


def use_a_pool():
    processes.LEAST_SECONDS = 0
    with process_pool(TWO, []):
        return run_python(os.getppid, 1, "") == os.getpid()


def test_a_daemon_may_have_a_pool():
    """As the workers of a DataLoader and of Dask are."""
    with multiprocessing.get_context("fork").Pool(1) as daemons:
        assert daemons.apply(use_a_pool)


@pytest.mark.parametrize(("name", "value"), [("_START", "raise SystemExit(3)"), ("__version__", "0.0")])
def test_without_fit_processes_the_job_goes_on_and_says_so(answers, monkeypatch, capsys, name, value):
    monkeypatch.setattr(processes, name, value)
    with process_pool(TWO, []):
        assert [run_python(os.getpid, 1, "") for _ in range(3)] == [os.getpid()] * 3
    assert capsys.readouterr().err.count("cannot start a process") == 1


def test_processes_take_the_settings_that_change_text_and_give_way_to_a_long_row(answers):
    before = sys.get_int_max_str_digits(), locale.setlocale(locale.LC_TIME)
    try:
        sys.set_int_max_str_digits(5000)
        with suppress(locale.Error):
            locale.setlocale(locale.LC_TIME, "C.UTF-8")
        with process_pool(TWO, []):
            assert run_python(sys.get_int_max_str_digits, 1, "") == 5000
            assert run_python(partial(locale.setlocale, locale.LC_TIME), 1, "") == locale.setlocale(locale.LC_TIME)
            assert run_python(os.getpid, 3 * MIB, "") == os.getpid()
            make_room(TWO.spare // 2)
            assert run_python(os.getpid, 1, "") != os.getpid()
            make_room(TWO.spare)
            assert run_python(os.getpid, 1, "") == os.getpid()
    finally:
        sys.set_int_max_str_digits(before[0])
        locale.setlocale(locale.LC_TIME, before[1])


@pytest.mark.parametrize(("memory", "expected"), [("400M", 0), ("1G", 2), ("32G", 64)])
def test_processes_are_reserved_within_the_budget_and_only_for_python(tmp_path, answers, memory, expected):
    for name in ("a.csv", "a.txt"):
        (tmp_path / name).write_text("text\na\n")
    plain, rows = (
        resources_for_shards(Resources.of(64 if expected > 2 else 2, memory), dict(enumerate(shards_of(Corpus(path)))))
        for path in (tmp_path / "a.txt", tmp_path / "a.csv")
    )
    assert (plain.processes, rows.processes) == (0, expected)
    assert rows.spare + rows.processes * rows.process_bytes == plain.spare <= 2 * rows.spare
    assert rows.reader_limit == plain.reader_limit


@pytest.mark.parametrize(
    "template",
    [
        "x" * 2000 + CHATML,
        CHATML.replace("{{ m.content }}", "{{ m.content }}" + "." * 500),
        "{% if enable_thinking %}" + "x" * 2000 + "{% endif %}" + CHATML,
    ],
    ids=["for each row", "for each turn", "on request"],
)
def test_batches_stay_small_however_much_a_template_adds(tmp_path, template):
    rows = [exchange(*"ab" * (1 + n // 100 * 9)) | {"enable_thinking": True} for n in range(200)]
    for source in (*write_formats(tmp_path, rows), rows):
        (shard,) = shards_of(as_rows(source, renderer(template)))
        sizes = [chunk.parse().size for chunk in shard.chunks(1 << 15)]
        assert sum(sizes) > 400_000 and max(sizes) < 4 << 15

"""Whole jobs in processes that lack something which is usually there."""

import sys

import pytest
from support.command import run, write_jsonl

import tokenmill

DOCUMENTS = [f"document {number} has a few words, and number {number * 7919}" for number in range(3000)]
JOBS = """
def jobs():
    import tokenmill

    trained = tokenmill.train("corpus.jsonl", like="gpt2", vocab_size=400, output="tok", threads=4)
    tokenmill.tokenize("corpus.jsonl", trained, "tokens", threads=4)
"""
NO_THREADS = """
import threading

def refuse(thread):
    raise RuntimeError("can't start new thread")

threading.Thread.start = refuse
"""
HOSTS = {
    "a clock that has not ticked": "import time; time.monotonic = lambda: 7.0; jobs()",
    "no thread can be started": NO_THREADS + "jobs()",
    "nor can one in the command": NO_THREADS
    + """
from tokenmill.cli import main
import sys, tokenmill

tokenmill.train("corpus.jsonl", like="gpt2", vocab_size=400, output="tok")
sys.argv[1:] = "tokenize corpus.jsonl --tokenizer tok -o tokens --threads 4".split()
main()
""",
    "the main thread has ended": """
import threading

threading.Thread(target=lambda: (threading.main_thread().join(), jobs())).start()
""",
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_result_is_the_usual_one(tmp_path, host):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS)
    done = run("-c", JOBS + HOSTS[host], command=[sys.executable], cwd=tmp_path)
    assert "Traceback" not in done.stderr, done.stderr
    usual = tokenmill.tokenize(corpus, tokenmill.train(corpus, like="gpt2", vocab_size=400), tmp_path / "usual")
    found = tokenmill.Tokens.open(tmp_path / "tokens")
    assert [ids.tolist() for ids in found] == [ids.tolist() for ids in usual]

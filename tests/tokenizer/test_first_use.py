"""The first `encode` of a `Tokenizer`, from many threads and across a fork."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.command import run
from support.real import GPT2, T5, hub_file
from support.retraining import library_ids, library_tokenizer

from tokenmill import Tokenizer
from tokenmill.encode.encoder import Encoder
from tokenmill.encode.short import ShortEncoder

THREADS = 16
FORKING = """
import os, signal, sys, threading, time, tokenmill
text = "Déjà vu, again. " * int(sys.argv[2])
tokenizer, stop = tokenmill.Tokenizer.load(sys.argv[1]), threading.Event()

def keep_encoding():
    while not stop.is_set():
        tokenizer.encode(text)

threads = [threading.Thread(target=keep_encoding) for _ in range(3)]
for thread in threads:
    thread.start()
for pause in (0.005, 0.02, 0.02, 0.02):
    time.sleep(pause)
    if not os.fork():
        signal.alarm(100)
        os._exit(tokenizer.decode(tokenizer.encode(text)).strip() != text.strip())
    print(os.wait()[1])
stop.set()
"""


@pytest.mark.parametrize(("kind", "repeats"), [(ShortEncoder, 1), (Encoder, 500)])
def test_many_threads_build_one_encoder(kind, repeats, monkeypatch):
    built, build = [], kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda *args, **options: built.append(build(*args, **options)))
    tokenizer, barrier = Tokenizer.load(hub_file(T5)), threading.Barrier(THREADS)
    texts = [f"Thread {number} says déjà vu. " * repeats for number in range(THREADS)]

    def encode(text):
        barrier.wait()
        return tokenizer.encode(text).tolist()

    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(encode, texts)) == library_ids(library_tokenizer(hub_file(T5)), texts)
    assert len(built) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_fork_while_other_threads_encode(repeats):
    done = run("-c", FORKING, hub_file(T5), repeats, command=[sys.executable], timeout=300)
    assert done.stdout.split() == ["0"] * 4
    assert "Exception" not in done.stderr


def test_a_short_string_compiles_nothing(tmp_path):
    script = "import sys, tokenmill; print(*tokenmill.Tokenizer.load(sys.argv[1]).encode('Hello world'))"
    done = run("-c", script, hub_file(GPT2), command=[sys.executable], env={"TOKENMILL_CACHE": str(tmp_path)})
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("15496 995\n", "", [])

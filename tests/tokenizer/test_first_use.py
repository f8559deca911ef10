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
from tokenmill.encode.lines import LineEncoder
from tokenmill.execution.compiling import prepare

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
KEEPS_DECODING = """
import sys, time, tokenmill
tokenizer, texts = tokenmill.Tokenizer.load(sys.argv[1]), set()
while not tokenizer._encoders.decoder.built:
    time.sleep(0.1)
    texts.update(tokenizer.decode_batch([[15496, 995]] * 1000))
print(texts, "numba" in sys.modules)
"""


@pytest.mark.parametrize("repeats", [1, 500])
def test_many_threads_build_one_encoder(repeats, monkeypatch):
    Tokenizer.load(hub_file(T5)).encode_batch(["Compiled."])
    prepare(LineEncoder)
    built, build = [], Encoder.__init__
    monkeypatch.setattr(Encoder, "__init__", lambda *args, **options: built.append(build(*args, **options)))
    tokenizer, barrier = Tokenizer.load(hub_file(T5)), threading.Barrier(THREADS)
    texts = [f"Thread {number} says déjà vu. " * repeats for number in range(THREADS)]

    def encode(text):
        barrier.wait()
        [ids] = {tuple(tokenizer.encode(text)) for _ in range(500 // repeats)}
        assert {tokenizer.decode(list(ids)) for _ in range(500 // repeats)} == {text.strip()}
        return list(ids)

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
    script = "import sys, tokenmill; t = tokenmill.Tokenizer.load(sys.argv[1]); ids = t.encode('Hello world');"
    script += "print(*ids, t.decode(ids))"
    done = run("-c", script, hub_file(GPT2), command=[sys.executable], env={"TOKENMILL_CACHE": str(tmp_path)})
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("15496 995 Hello world\n", "", [])


def test_many_calls_have_their_kernel_compiled_in_the_background(tmp_path):
    variables = {"TOKENMILL_CACHE": str(tmp_path)}
    done = run("-c", KEEPS_DECODING, hub_file(GPT2), command=[sys.executable], env=variables, timeout=300)
    assert (done.stdout, done.stderr) == ("{'Hello world'} False\n", "")
    assert len(list(tmp_path.glob("kernels/*"))) == 1

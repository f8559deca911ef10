"""Hub ids, against a small Hub of our own on 127.0.0.1."""

import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from support.pipelines import json_of
from support.real import mistral_model

from tokenmill import Tokenizer
from tokenmill.spec.presets import match_preset
from tokenmill.training.base import load_base

CLIENT = """
import json, sys, time, tokenmill
from tokenmill.training.base import load_base

time.sleep = lambda seconds: None  # The Hub's client waits between its tries.

def attempt(load, name):
    try:
        return load(name)
    except tokenmill.TokenmillError as error:
        return error.args[0]

loaders = (lambda name: load_base(name).config.settings, lambda name: tokenmill.Tokenizer.load(name).vocab_size)
print(json.dumps({name: [attempt(load, name) for load in loaders] for name in sys.argv[1:]}))
"""
RECORDING = """
import json, sys, tokenmill
name, folder = sys.argv[1:]
tokenmill.Tokenizer.load(name).save(folder)
print(json.dumps({"saved": tokenmill.Tokenizer.load(folder).summary["hub"]}))
"""
FILES = {
    "tokenizer.json": json.dumps(json_of(load_base("qwen2"))).encode(),
    "tokenizer_config.json": b'{"eos_token": "<|im_end|>"}',
    "chat_template.jinja": b"{{ messages }}",
}
SENTENCEPIECE = {"tokenizer.model": mistral_model().read_bytes()}
NEW, OLD = "0" * 40, "1" * 40
COMMITS = {"main": NEW, NEW: NEW, "v1.0": OLD, "refs/pr/1": OLD, OLD: OLD}
FILES_AT = {NEW: FILES, OLD: {"tokenizer.json": json.dumps(json_of(load_base("gpt2"))).encode()}}
FAILURES = Counter()  # For a path, how many more requests get a 503.


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = COMMITS.get(unquote(revision))
        content = {"open/empty": {}, "open/pieces": SENTENCEPIECE}.get(repository, FILES_AT.get(commit, {})).get(
            name, b""
        )
        content *= repository.startswith("open/")
        if FAILURES[self.path] > 0:
            FAILURES[self.path] -= 1
            status, problem, content = 503, "", b""
        elif rest and not commit:
            status, problem = 404, "RevisionNotFound"
        elif content:
            status, problem = 200, ""
        elif repository.startswith("open/"):
            status, problem = 404, "" if repository == "open/mirrored" else "EntryNotFound"
        else:
            status, problem = (401, "GatedRepo") if repository.startswith("gated/") else (404, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", problem)
        self.send_header("X-Repo-Commit", commit or "")
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kept = {key: value for key, value in os.environ.items() if "HF_" not in key and "PROXY" not in key.upper()}
        kept |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path_factory.mktemp("hf"))}
        kept |= {"HF_HUB_DISABLE_TELEMETRY": "1"}

        def run(*names, client=CLIENT, **env):
            done = subprocess.run([sys.executable, "-c", client, *names], env=kept | env, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            return json.loads(done.stdout) | {"stderr": done.stderr.decode()}

        run.cache = Path(kept["HF_HOME"], "hub")
        yield run
        server.shutdown()


def test_a_model_loads_with_its_configuration_and_then_offline(ask):
    config, size = online = ask("open/model")["open/model"]
    assert (config["eos_token"], config["chat_template"], size) == ("<|im_end|>", "{{ messages }}", 3)
    offline = ask("open/model", "open/uncached", HF_HUB_OFFLINE="1")
    assert offline["open/model"] == online
    assert "connection" in offline["open/uncached"][0]


def test_a_revision_pins_every_file_also_offline(ask, tmp_path):
    pinned = ["open/moved@v1.0", "open/moved@refs/pr/1", f"open/moved@{OLD}"]
    online = ask("open/moved", *pinned, "open/moved@v9", "open/moved@")
    assert online["open/moved"][1] == 3
    for config, size in map(online.get, pinned):
        assert size == 1 and "chat_template" not in config and config["eos_token"] != "<|im_end|>"
    assert all("open/moved@v9 names a revision that the Hub does not have" in at for at in online["open/moved@v9"])
    assert "does not exist" in online["open/moved@"][1]
    offline = ask(*pinned, "open/moved@v2", HF_HUB_OFFLINE="1")
    assert [offline[name] for name in pinned] == [online[name] for name in pinned]
    assert "connection" in offline["open/moved@v2"][1]  # No other revision stands in for it.
    assert ask(pinned[0], tmp_path, client=RECORDING)["saved"] == pinned[2]


def test_a_failed_request_is_retried_and_never_taken_for_a_missing_file(ask):
    FAILURES["/open/hiccup/resolve/main/tokenizer_config.json"] = 2
    FAILURES["/open/down/resolve/main/tokenizer_config.json"] = 1000
    answers = ask("open/hiccup", "open/down", "open/mirrored")
    assert answers["open/mirrored"] == answers["open/hiccup"]
    assert answers["open/hiccup"][0]["eos_token"] == "<|im_end|>"
    assert all("did not serve its tokenizer_config.json" in answer for answer in answers["open/down"])
    assert "never fetched its tokenizer_config.json" in ask("open/down", HF_HUB_OFFLINE="1")["stderr"]


def test_cached_models_load_without_a_network(ask):
    names = "open/pieces", "open/model"
    online = ask(*names)
    with socket.socket() as silent:  # Bound, but not listening.
        silent.bind(("127.0.0.1", 0))
        for setting in ({"HF_HUB_OFFLINE": "1"}, {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}):
            offline = ask(*names, **setting)
            assert [offline[name] for name in names] == [online[name] for name in names]
    assert (online["open/pieces"][1], online["open/model"][0]["chat_template"]) == (32000, "{{ messages }}")
    shutil.rmtree(ask.cache / "models--open--pieces/.no_exist")  # As if only that one file had been asked for.
    refusal = ask("open/pieces", HF_HUB_OFFLINE="1")["open/pieces"][1]
    assert "lacks its tokenizer_config.json" in refusal
    assert Tokenizer.load(re.search("give the file (.*) to take", refusal)[1]).vocab_size == 32000


def test_a_gated_or_missing_model_names_the_way_out(ask):
    answers = ask("gated/Llama-2-7b-hf", "gone/gemma-7b", "lama3", "mistral", "open/empty")
    gated, as_tokenizer = answers["gated/Llama-2-7b-hf"]
    assert "is gated" in gated and "--like llama2" in gated and "\n" not in gated
    assert "is gated" in as_tokenizer and "no vocabulary" in as_tokenizer
    assert "neither a local path nor" in answers["gone/gemma-7b"][0] and "--like gemma" in answers["gone/gemma-7b"][0]
    assert "llama3, gpt2" in answers["lama3"][0]
    assert "the preset mistral has no vocabulary" in answers["mistral"][1]
    assert "has no tokenizer.json" in answers["open/empty"][0]


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("org/Meta-Llama-3.1-8B", "llama3"),
        ("org/llama-30b", None),
        ("org/Mixtral-8x7B-v0.1", "mistral"),
        ("org/Mistral-Nemo-Base", "tekken"),
        ("org/Qwen3.5-9B", "qwen3.5"),
        ("org/Qwen3-0.6B", "qwen2"),
        ("org/DeepSeek-V3.1", "deepseek"),
        ("org/Qwen2.5-7B", "qwen2"),
        ("org/phi-2", "gpt2"),
        ("bert-large-uncased", "bert"),
        ("bert-large-cased", "bert-cased"),
    ],
)
def test_matching_preset(name, preset):
    assert match_preset(name) == preset

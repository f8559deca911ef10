"""llama.cpp's own programs, which `.ci/run` installs. A test that needs one skips without it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

HOME = Path(os.environ.get("TOKENMILL_TEST_LLAMA_CPP") or Path(__file__).parents[2] / "build" / "llama.cpp")


def _installed(name):
    if not (HOME / name).exists():
        pytest.skip(f"llama.cpp's {Path(name).name} is not in {HOME}; .ci/run installs it")
    return HOME / name


def converter_folder():
    return _installed("source/convert_hf_to_gguf.py").parent


def run_program(name, *arguments, text=""):
    command = [_installed(f"programs/bin/{name}"), *arguments]
    done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_ids(file, text, *flags):
    """Unless `flags` say otherwise, with the tokens round a text, and with special tokens parsed."""
    printed = run_program("llama-tokenize", "-m", file, "--ids", "--stdin", "--no-escape", *flags, text=text)
    return json.loads(printed.splitlines()[-1])

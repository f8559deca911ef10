"""What the tests of loading, retraining, extending and exporting share."""

import json
import os
import random
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from support.text import stdlib_documents

UNSEEN = "the fox é中😀"
TEXTS = [
    "The quick brown fox can't jump 1,234.5 metres.",
    "class A:\n    def f(self):\n\t\treturn  [0] * 20\r\n\n",
    "Привет, мир! Ünïcödé ﬁ Ａ",
    UNSEEN,
    " leading and trailing  ",
    "",
]


@cache
def code_lines(size=150_000):
    """Short documents, since the library's trainers are slow on long ones."""
    return tuple(line for text in stdlib_documents(size) for line in text.splitlines(keepends=True))


def russian_documents(seed, count):
    """Sentences of made-up words with Russian syllables and endings. Every seed draws on the same lexicon."""
    rng = random.Random("lexicon")
    syllables = [onset + vowel for onset in [*"бвгдзклмнпрстхчшж", "ст", "пр", "тр"] for vowel in "аеиоуя"]
    stems = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) + rng.choice("вклмнрст") for _ in range(3000)]
    endings = ["", "а", "ы", "ом", "ами", "ого", "ение", "ость", "ать", "ет", "ый", "ая"]
    weights = [1 / rank for rank in range(1, len(stems) + 1)]
    rng.seed(seed)
    sentences = (
        " ".join(stem + rng.choice(endings) for stem in rng.choices(stems, weights, k=30)) for _ in range(count)
    )
    return [f"{sentence.capitalize()}." for sentence in sentences]


def library_tokenizer(path):
    path = Path(path)
    return tokenizers.Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))


def library_ids(reference, texts):
    return [reference.encode(text, add_special_tokens=False).ids for text in texts]


def own_ids(tokenizer, texts, parse_special=True):
    return [ids.tolist() for ids in tokenizer.encode_batch(texts, parse_special=parse_special)]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def run_example(containing, **names):
    """Runs the Python example of docs/exporting.md that has the given text, and returns its names."""
    page = (Path(__file__).parents[2] / "docs/exporting.md").read_text(encoding="utf-8")
    [example] = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if containing in code]
    exec(example, names)
    return names


def python_with_tokenizers_1():
    python = Path(os.environ.get("TOKENMILL_TEST_PYTHON_V1") or Path(__file__).parents[2] / ".venv-v1/bin/python")
    if not python.exists():
        pytest.fail(
            f"{python} is missing; run `make test`, or set TOKENMILL_TEST_PYTHON_V1 to a Python with tokenizers 1"
        )
    return python


def link_tokenizers_1(folder):
    """Makes `folder` one that gives tokenizers 1.0 to a process which has it on its PYTHONPATH."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizers").symlink_to(Path(run_with_tokenizers_1("result = tokenizers.__file__", None)).parent)
    return folder


def run_with_tokenizers_1(script, data):
    """Runs `script`, which turns `data` into `result`, in the environment that has tokenizers 1.0."""
    python = python_with_tokenizers_1()
    head = "import json, sys, tokenizers\nassert tokenizers.__version__[0] == '1'\ndata = json.load(sys.stdin)"
    program = f"{head}\n{script}\nprint(json.dumps(result))"
    done = subprocess.run([python, "-c", program], input=json.dumps(data, default=str), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def ids_in_tokenizers_1(files, texts):
    """For each tokenizer.json, the ids of each text with the post-processor's tokens."""
    script = """
compiled = [tokenizers.Tokenizer.from_file(file).compile() for file in data["files"]]
result = [[list(map(int, one.encode(text).ids)) for text in data["texts"]] for one in compiled]
"""
    return run_with_tokenizers_1(script, {"files": files, "texts": texts})

"""The public surface can only grow, so a change to it must be deliberate."""

import inspect
import re
import sys
from pathlib import Path

import pytest
from support.command import run

import tokenmill
from tokenmill.cli.flags import parsers

NAMES = {
    *("train", "count", "extend", "tokenize", "compare", "train_from_iterator", "train_new_from_iterator"),
    *("Corpus", "Counts", "Tokenizer", "Tokens", "Blocks", "TokenmillError"),
    *("mix", "Mix", "collate", "collate_for", "prepare", "prune", "transplant", "export"),
    *("dedup", "decontaminate"),
}
READING = "--column --documents --separator --encoding --on-error --no-header --quotes --where"
RUNNING = "--threads --memory --overwrite --quiet --json"
FLAGS = {
    "train": "-o --output --like --vocab-size --special --split --min-frequency --max-token-length --max-words "
    "--weights --alpha --parity --parity-after --superwords --characters --reserve --specials --chat-template "
    f"--pad-token --work-dir --cluster {READING} {RUNNING}",
    "count": f"-o --output --like --special --split --work-dir --cluster {READING} {RUNNING}",
    "extend": f"-o --output --tokenizer --add --split --min-frequency --max-token-length --max-words --work-dir "
    f"--special --chat-template --weights --alpha --cluster {READING} {RUNNING}",
    "prune": "-o --output --tokenizer --vocab-size --split --max-words --weights --alpha --work-dir "
    f"--cluster {READING} {RUNNING}",
    "tokenize": "-o --output --tokenizer --bos --no-bos --eos --no-eos --bos-token --eos-token --parse-special "
    f"--chat --chat-template --template-arg --loss --fingerprint --keep --append --dry-run --cluster "
    f"{READING} {RUNNING}",
    "select": f"-o --output --where --tokens --shuffle --seed --copy {RUNNING}",
    "decontaminate": f"-o --output --against --ngram --cluster {READING} {RUNNING}",
    "search": "--phrase --ignore-case --limit --threads --memory --cluster --quiet --json",
    "dedup": f"-o --output --near --cluster {RUNNING}",
    "export": f"-o --output --to --block-size --packing --last --overlong --weights --seed --validation "
    f"--tokenizer-name --on-error {RUNNING}",
    "import": "--tokenizer -o --output --overwrite --quiet --json",
    "show": "--document --block --block-size --packing --quiet --json",
    "compare": f"--on --by --html {READING} {RUNNING}",
    "info": "--quiet --json",
    "compile": "--threads --memory --quiet --json",
}
POSITIONAL = {
    "train": ["corpus"],
    "count": ["corpus"],
    "extend": ["corpus", "tokenizer"],
    "prune": ["corpus", "tokenizer"],
    "transplant": ["model", "old", "new"],
    "tokenize": ["corpus", "tokenizer", "out"],
    "export": ["source", "output"],
    "decontaminate": ["source"],
    "dedup": ["source"],
    "compare": [],
    "mix": ["sources"],
    "Corpus": [],
}


def test_the_exported_names():
    assert set(tokenmill.__all__) == NAMES
    assert set(dir(tokenmill)) == NAMES | {"__version__"}
    for name in NAMES:
        assert getattr(tokenmill, name).__doc__


def test_the_commands_and_their_flags():
    spellings = {
        name: {flag for action in command._actions for flag in action.option_strings} - {"-h", "--help"}
        for name, command in parsers()[1].items()
    }
    assert spellings == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_the_manual_names_every_flag():
    manual = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    assert set(" ".join(FLAGS.values()).split()) <= set(re.findall(r"-[\w-]+", manual))


@pytest.mark.parametrize("name", POSITIONAL)
def test_options_are_keyword_only(name):
    parameters = inspect.signature(getattr(tokenmill, name)).parameters.values()
    assert [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == POSITIONAL[name]


@pytest.mark.parametrize("arguments", ["-c import tokenmill", "-m tokenmill --help", "-m tokenmill train --help"])
def test_importing_and_help_load_nothing_heavy(arguments):
    arguments = arguments.split(maxsplit=1 if arguments.startswith("-c") else -1)
    timings = run("-X", "importtime", *arguments, command=[sys.executable]).stderr
    imported = set(re.findall(r"\| +(\w+)", timings))
    assert "tokenmill" in imported
    assert not imported & {"numba", "numpy", "pyarrow", "tokenizers", "transformers"}


def test_feeding_a_training_run_loads_no_compiler():
    store = Path(__file__).parent / "released/0.2/appended"
    script = f"import tokenmill; tokenmill.mix({{'all': tokenmill.Tokens.open({str(store)!r}).blocks(8)}})[0]"
    imported = set(re.findall(r"\| +(\w+)", run("-X", "importtime", "-c", script, command=[sys.executable]).stderr))
    assert "numpy" in imported
    assert not imported & {"llvmlite", "numba", "pyarrow", "tokenizers"}

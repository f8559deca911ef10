"""The README and the tutorial run, the reference is current, and the manual's links lead somewhere."""

import random
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from support.command import run, write_jsonl
from support.real import mistral_folder
from support.text import stdlib_documents

import tokenmill

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)


def test_the_readme_examples(tmp_path, monkeypatch):
    import datasets
    import tokenizers
    import transformers

    rng = random.Random(0)
    invented = " ".join("".join(rng.choices("abcdefghijklmnop", k=8)) for _ in range(30_000))
    documents = [*stdlib_documents(200_000), invented, "a row with <UNK> in it"]
    write_jsonl(tmp_path / "corpus.jsonl", documents)
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line) for line in "".join(examples("sh")).splitlines() if line.startswith("tokenmill ")]
    assert len(commands) == 2
    for command in commands:
        run(*command[1:])
    assert len(transformers.AutoTokenizer.from_pretrained("tok/")) == 32_768

    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram())
    unigram.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    names = {
        "old": transformers.AutoTokenizer.from_pretrained(mistral_folder()),
        "batches": [documents[:3], documents[3:]],
        "dataset": datasets.Dataset.from_dict({"content": documents}),
        "tokenizer": unigram,
        "trainer": tokenizers.trainers.UnigramTrainer(vocab_size=1000),
    }
    first, second = examples("python")
    exec(first, names)
    assert names["blocks"][0]["input_ids"].shape == (8192,)
    exec(second, names)
    assert len(names["new"]) == 32_768
    assert documents[0][:500] in names["new"].decode(names["blocks"][0]["input_ids"])
    assert unigram.get_vocab_size() == 1000


@pytest.mark.filterwarnings("ignore")
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    printed, programs = {}, []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, {})
            continue
        for program, first, *rest in map(shlex.split, code.splitlines()):
            if program == "tokenmill":
                printed[first] = run(first, *rest).stdout
            else:  # In this process, which imports PyTorch only once.
                monkeypatch.setattr(sys, "argv", [first, *rest])
                programs.append(runpy.run_path(str(ROOT / first)))
    assert [each["trainer"].state.global_step for each in programs[1:]] == [3, 8]
    assert all(len(tokenmill.Tokens.open(f"run/{step}/prose").removed()) for step in ("unique", "clean"))
    assert "rows.jsonl" in printed["show"] and list(tmp_path.glob("run/megatron/phase_1/*.bin"))

    monkeypatch.setattr(sys, "argv", ["", "raw", "tok", "one-program"])
    same = runpy.run_path(str(ROOT / "examples/from_files_to_model.py"))["data"]
    assert [item["input_ids"].tolist() for item in same] == [item["input_ids"].tolist() for item in programs[1]["data"]]


def test_the_command_reference_is_current():
    tool = runpy.run_path(str(ROOT / "tools/write_reference.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["render_page"](), "run python tools/write_reference.py"


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert set(tokenmill.__all__) <= set(re.findall(r"`(\w+)", page))


def test_the_code_names_only_pages_that_exist():
    files = [path for folder in ("src", "examples", "tools", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    named = {page for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert named and not [page for page in named if not (ROOT / page).exists()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / path if path else page).read_text(encoding="utf-8")
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in re.findall(r"(?m)^#+ .*", text)
        ]
        assert not heading or heading in headings, f"{path}#{heading}"

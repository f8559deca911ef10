"""The package as users get it: in a clean environment, away from the checkout, with no extra."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import run, write_jsonl
from support.text import stdlib_documents

ROOT = Path(__file__).parents[1]
NOTICE = "compiling kernels"
READ_BLOCKS = """
import importlib.util, sys, tokenmill
assert tokenmill.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["transformers", "datasets", "dask", "sentencepiece", "torch"]))
print(tokenmill.Tokenizer.load("tok").decode(tokenmill.Tokens.open("tokens").blocks(8192)[0]["input_ids"]))
"""


def wheel(folder):
    run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, command=[sys.executable])
    return next(folder.glob("tokenmill-*.whl"))


def git_url(folder):
    """A repository of the files as they are now, committed or not."""
    repository = folder / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ("init", "add .", "commit --no-gpg-sign --no-verify -m Start"):
        subprocess.run([*git, *step.split()], check=True, capture_output=True)
    return f"git+{repository.as_uri()}"


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_read_only_install_runs_the_main_job_and_compiles_once(tmp_path, source):
    if source is git_url and not shutil.which("git"):
        pytest.skip("git is not on the PATH")
    environment = tmp_path / "environment"
    python, tokenmill = [environment / "bin" / "python"], [environment / "bin" / "tokenmill"]
    run("-m", "venv", environment, command=[sys.executable])
    run(
        "-m",
        "pip",
        "install",
        "--no-compile",
        "--constraint",
        ROOT / "constraints.txt",
        source(tmp_path),
        command=python,
    )
    [package] = environment.glob("lib/*/site-packages/tokenmill")
    installed = files_in(package)
    run("-R", "a-w", package, command=["chmod"])

    documents = stdlib_documents(200_000)
    write_jsonl(tmp_path / "code.jsonl", documents)
    there = {"cwd": tmp_path, "env": {"TOKENMILL_CACHE": str(tmp_path / "cache"), "PYTHONPATH": ""}}
    train = "train code.jsonl --like mistral --vocab-size 2000 -o tok --overwrite"
    tokenize = "tokenize code.jsonl --tokenizer tok -o tokens --overwrite"
    said = [run(*job.split(), command=tokenmill, **there).stderr for job in (train, tokenize, train, tokenize)]
    assert said[0].count(NOTICE) == 1
    assert NOTICE not in said[2] + said[3]
    assert documents[0][:1000] in run("-c", READ_BLOCKS, command=python, **there).stdout
    run("compare", "tok", "--on", "code.jsonl", "--html", "page.html", command=tokenmill, **there)

    assert files_in(package) == installed  # Permissions do not bind root, so look.
    run("-R", "u+w", package, command=["chmod"])
    shutil.rmtree(environment)

"""The package as users get it: in a clean environment, away from the checkout, with no extra."""

import json
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.command import run, write_jsonl
from support.retraining import link_tokenizers_1, python_with_tokenizers_1
from support.text import messy_documents, stdlib_documents

from tokenmill.execution.compiling import all_kernels
from tokenmill.files.cache_files import try_write_checked
from tokenmill.jit import cache
from tokenmill.jit.machine_code import usable_levels

ROOT = Path(__file__).parents[1]
DOCUMENTS = [*stdlib_documents(200_000), *messy_documents(0, 50), *messy_documents(0, 10)]
JOBS = [(like, corpus) for like in ("mistral", "unigram", "bert") for corpus in ("code.jsonl", "code.parquet")]
READ_BLOCKS = """
import importlib.util, sys, tokenmill
assert tokenmill.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["transformers", "datasets", "dask", "sentencepiece", "torch"]))
print(tokenmill.Tokenizer.load("tok").decode(tokenmill.Tokens.open("tokens").blocks(8192)[0]["input_ids"]))
"""
FINDS_CODE = """
import os, sys
os.environ["NUMBA_CPU_NAME"] = sys.argv[1]
from tokenmill.execution.compiling import all_kernels
print({kernel.find(kernel.signature) is not None for kernel in all_kernels()})
"""


class Install:
    """An environment in `folder`, where commands run on a read-only package, and say what they import."""

    def __init__(self, folder):
        self.folder, self.python = folder, [folder / "environment" / "bin" / "python"]
        run("-m", "venv", folder / "environment", command=[sys.executable])
        write_jsonl(folder / "code.jsonl", DOCUMENTS)
        pq.write_table(pa.table({"text": DOCUMENTS}), folder / "code.parquet")

    def install(self, source, *flags):
        run("-R", "u+w", self.folder / "environment", command=["chmod"])
        pip = "-m", "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt"
        run(*pip, *flags, source, command=self.python, env={"PYTHONPATH": ""})
        [self.package] = self.folder.glob("environment/lib/*/site-packages/tokenmill")
        run("-R", "a-w", self.package, command=["chmod"])

    def run(self, *arguments, cache, command=None, path=""):
        """No command may import Numba. Compiling takes place in other processes."""
        variables = {"TOKENMILL_CACHE": str(self.folder / cache), "PYTHONPROFILEIMPORTTIME": "1"}
        variables |= {"PYTHONPATH": str(path), "PYTHONDONTWRITEBYTECODE": ""}
        command = command or [self.folder / "environment" / "bin" / "tokenmill"]
        done = run(*arguments, command=command, cwd=self.folder, env=variables)
        imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)", done.stderr))
        assert "tokenmill" in imported and "numba" not in imported
        done.stderr = re.sub(r"(?m)^import time:.*\n", "", done.stderr)
        return done

    def select_and_deduplicate(self, cache, **options):
        """What the jobs said, and the bytes of the documents of "tokens" that they kept."""
        jobs = "dedup tokens -o unique", "select unique --where n_tokens>20 --copy -o long"
        done = [self.run(*job.split(), "--overwrite", "--json", cache=cache, **options) for job in jobs]
        unique, long = (json.loads(each.stdout)["documents"] for each in done)
        assert 0 < long < unique <= len(set(DOCUMENTS)) < len(DOCUMENTS)
        return "".join(each.stderr for each in done), [
            path.read_bytes() for path in sorted(self.folder.glob("long/0*"))
        ]

    def train_and_tokenize(self, like, corpus, cache, **options):
        """What the jobs said, and the bytes of what they made."""
        train = f"train {corpus} --like {like} --vocab-size 2000 -o tok --overwrite"
        shutil.rmtree(self.folder / "tokens", ignore_errors=True)
        jobs = train, f"tokenize {corpus} --tokenizer tok -o tokens"
        said = "".join(self.run(*job.split(), cache=cache, **options).stderr for job in jobs)
        made = [self.folder / "tok" / "tokenizer.json", *sorted(self.folder.glob("tokens/0*"))]
        assert len(made) > 2
        return said, [path.read_bytes() for path in made]


def git_url(folder):
    """A repository of the files as they are now, committed or not."""
    repository = folder / "repository"
    for name in ("src", "tools"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ("init", "add .", "commit --no-gpg-sign --no-verify -m Start"):
        subprocess.run([*git, *step.split()], check=True, capture_output=True)
    return f"git+{repository.as_uri()}"


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_the_wheel_never_compiles_and_an_install_from_git_gives_the_same_bytes(tmp_path):
    """One test, since the second half saves a minute by taking over the environment of the first."""
    building = ROOT / "tools" / "make_wheel.py", "--level", usable_levels()[0].name, "--output", tmp_path
    wheel = Path(run(*building, "--tables-of", python_with_tokenizers_1(), command=[sys.executable]).stdout.strip())
    assert "-manylinux_2_17_" in wheel.name if platform.libc_ver()[0] == "glibc" else "-any" not in wheel.name
    there = Install(tmp_path)
    there.install(wheel)
    assert len(files_in(there.package / "jit" / "shipped" / "kernels")) == len(all_kernels())
    installed, made = files_in(there.package), {}
    for job in JOBS:
        said, made[job] = there.train_and_tokenize(*job, cache="empty")
        assert "compiling" not in said
    beside_1 = link_tokenizers_1(tmp_path / "tokenizers-1")
    assert there.train_and_tokenize(*JOBS[0], cache="empty", path=beside_1)[1] == made[JOBS[0]]
    said, selected = there.select_and_deduplicate(cache="empty", path=beside_1)
    assert "compiling" not in said and selected == there.select_and_deduplicate(cache="empty")[1]
    there.run("compare", "tok", "--on", "code.jsonl", "--html", "page.html", cache="empty")
    assert there.run("-c", FINDS_CODE, "", cache="empty", command=there.python).stdout == "{True}\n"
    assert there.run("-c", FINDS_CODE, "another", cache="empty", command=there.python).stdout == "{False}\n"
    assert not files_in(tmp_path / "empty")  # So it has the Unicode tables too, of both versions.
    assert files_in(there.package) == installed  # Permissions do not bind root, so look.

    if not shutil.which("git"):
        pytest.skip("git is not on the PATH")
    there.install(git_url(tmp_path), "--no-deps", "--force-reinstall")
    assert not (there.package / "jit" / "shipped").exists()
    installed = files_in(there.package)
    said, bytes_made = there.train_and_tokenize(*JOBS[0], cache="own")
    assert bytes_made == made[JOBS[0]]
    assert DOCUMENTS[0][:1000] in there.run("-c", READ_BLOCKS, cache="own", command=there.python).stdout
    training, tokenizing = said.split("tokenmill: trained")
    assert training.count("tokenmill: compiling") == tokenizing.count("tokenmill: compiling") == 1
    assert "counting words" not in training.rpartition("compiling kernels")[0]
    first_job = {path.name for path in tmp_path.glob("own/kernels/*")}

    # Code is named for what it is made of, so this process can give all but two of the other kernels.
    names = {cache.file_name(each, each.signature, usable_levels()[0]): each for each in all_kernels()}
    for name in sorted(names.keys() - first_job)[2:]:
        code = cache.find(names[name], names[name].signature, usable_levels()[0])
        try_write_checked(tmp_path / "own" / "kernels" / name, cache.pack(code))
    summary = json.loads(there.run("compile", "--json", cache="own").stdout)
    assert summary["compiled"] >= 2 and len(first_job) < 0.75 * summary["kernels"]
    prepared = files_in(tmp_path / "own")
    assert there.select_and_deduplicate(cache="own")[1] == selected
    for job in JOBS[2:]:
        said, bytes_made = there.train_and_tokenize(*job, cache="own")
        assert "compiling" not in said and bytes_made == made[job]
    assert files_in(tmp_path / "own") == prepared
    assert files_in(there.package) == installed
    run("-R", "u+w", there.package, command=["chmod"])
    shutil.rmtree(tmp_path / "environment")

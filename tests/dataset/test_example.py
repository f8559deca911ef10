"""The example that goes from raw files to a model, as a program."""

# ruff: noqa: F811
import json
import runpy
import sys
from pathlib import Path

import pytest
from support.stores import tokenizer_file  # noqa: F401

from tokenmill import Tokens

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.filterwarnings("ignore")
def test_from_files_to_a_model_that_stops_and_resumes(tokenizer_file, tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name))

    def train(*steps):
        return run("from_files_to_model.py", tmp_path / "raw", tokenizer_file, tmp_path / "run", *steps)

    def losses(steps):
        history = json.loads((tmp_path / f"run/checkpoint-{steps}/trainer_state.json").read_text())["log_history"]
        return [entry["loss"] for entry in history if "loss" in entry]

    assert len((EXAMPLES / "from_files_to_model.py").read_text().splitlines()) < 40
    run("write_raw_files.py", tmp_path / "raw")
    with monkeypatch.context() as without_torch:
        for name in ("torch", "transformers"):
            without_torch.setitem(sys.modules, name, None)
        made = train()
    steps = [made["tokens"], made["sources"]["code"], made["unique"], made["clean"], made["kept"]]
    assert [len(tokens) for tokens in steps] == sorted({len(tokens) for tokens in steps}, reverse=True)
    held_out = Tokens.open(tmp_path / "run/code-held-out")
    assert not {*held_out.table()["module"].to_pylist()} & {*made["kept"].table()["module"].to_pylist()}
    assert [round(phase["sources"]["prose"]["share"], 2) for phase in made["data"].summary["phases"]] == [0.25, 0.75]

    train(8)
    unbroken = losses(8)
    (tmp_path / "run/checkpoint-8").rename(tmp_path / "unbroken")
    train(3)
    assert train(8)["trainer"].state.global_step == 8
    assert losses(8) == pytest.approx(unbroken, abs=1e-3) and unbroken[-1] < unbroken[0] - 0.3

"""The README's examples run, and the manual's links lead somewhere."""

import json
import random
import re
import shlex
from pathlib import Path

import pytest
from support.command import run, write_jsonl
from support.real import mistral_folder
from support.text import stdlib_documents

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
    for name in ("web", "code"):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "day1.jsonl", documents * 3)
    turns = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "Four."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}) + "\n")
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line) for line in "".join(examples("sh")).splitlines() if line.startswith("tokenmill ")]
    assert len(commands) == 3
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
    first, second, third = examples("python")
    exec(first, names)
    assert names["blocks"][0]["input_ids"].shape == (8192,)
    exec(second, names)
    assert len(names["new"]) == 32_768
    assert documents[0][:500] in names["new"].decode(names["blocks"][0]["input_ids"])
    assert unigram.get_vocab_size() == 1000
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    names["model"] = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32_768, **sizes))
    exec(third, names)
    assert next(iter(names["loader"]))["position_ids"].shape == (2, 8192)
    assert "⟦Four.<|im_end|>⟧" in run("show", "chat-tokens/", "--document", 0).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / path if path else page).read_text(encoding="utf-8")
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in re.findall(r"(?m)^#+ .*", text)
        ]
        assert not heading or heading in headings, f"{path}#{heading}"

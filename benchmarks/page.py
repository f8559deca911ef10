"""Fills the tables of the manual's page from saved results. Usage: python -m benchmarks.page RESULTS.json PAGE.md

A table goes between the lines `<!-- NAME -->` and `<!-- end -->`. The rows named here are the default run.
"""

import json
import re
import sys
from pathlib import Path

from tokenmill.progress import format_size

# A line of a table: its label, a row of the benchmark, and the places of its results in that row.
Line = tuple[str, str, tuple[int, ...]]

_VOCABULARIES = {"Llama 3": "llama3", "Qwen 3.5": "qwen", "DeepSeek": "deepseek", "Tekken": "tekken"}
_RACE = "tokenmill", "Peer", "Speed"
_FORMS = {"JSON Lines": "jsonl", "zstd": "zstd", "Parquet": "parquet"}

# Each with its headings. Under "tokenmill" and "Peer" stand the runs of a line's first result.
TABLES: dict[str, tuple[tuple[str, ...], list[Line]]] = {
    "vocabularies": (
        ("Job", *_RACE, "zstd", "Parquet"),
        [
            (f"{name}, {corpus}", f"tokenize-{row}", (first, first + 1, first + 2))
            for corpus, first in (("code", 3), ("prose", 0))
            for name, row in _VOCABULARIES.items()
        ],
    ),
    "tokenizing": (
        ("Job", *_RACE),
        [
            *(
                (f"{name}, code", f"tokenize-{name.lower().replace('-', '')}", (0,))
                for name in ("GPT-2", "Mistral", "T5", "BERT")
            ),
            ("GPT-2, 20 MB of DNA", "tokenize-hard", (0,)),
            ("GPT-2, one-line documents", "tokenize-hard", (1,)),
            ("GPT-2, one short document", "tokenize-hard", (2,)),
            ("Llama 3, one short document", "tokenize-hard", (3,)),
        ],
    ),
    "conversations": (
        ("Template", "tokenmill", "Against transformers", "Two cores"),
        [(name, "conversations", (2 * at, 2 * at + 1)) for at, name in enumerate(("SmolLM2", "Llama 3.1", "Qwen3"))],
    ),
    "training": (
        ("Job", *_RACE),
        [
            ("GPT-2 style, code", "train-gpt2-code", (0,)),
            ("Llama 3 style, code", "models-train", (0,)),
            ("Mistral style, prose", "train-mistral", (0,)),
            ("Unigram, 20 MB", "train-unigram", (0,)),
            ("WordPiece, 20 MB", "train-wordpiece", (0,)),
            ("`train_new_from_iterator`, 20 MB", "train-drop-in", (0,)),
        ],
    ),
    "cores": (
        ("Job", "Under the GIL", "Two threads against one", "Processor time of 64 threads against two"),
        [
            (f"`{job}`, {name}", f"scaling-{row}", (3 * at, 3 * at + 1, 3 * at + 2))
            for at, job in enumerate(("tokenize", "count"))
            for name, row in (_FORMS | {"5 GB of JSON Lines": "large"}).items()
        ],
    ),
    "curating": (
        ("Job", "tokenmill", "Time"),
        [
            ("`dedup`", "dedup-code", (0,)),
            ("`dedup --near 0.8`", "dedup-code", (1,)),
            ("`decontaminate`, 10,000 items", "decontaminate-code", (0,)),
            ("`search`", "search-code", (0,)),
        ],
    ),
}
# The page's sentences give the results of these.
IN_PROSE = "dedup-planted decontaminate-planted short-strings fim-blocks shuffled-blocks dry-run first-use-source"
IN_PROSE += " tokenize-disk huge-dedup"
PUBLISHED = {row for _, lines in TABLES.values() for _, row, _ in lines} | set(IN_PROSE.split())


def describe(run: dict) -> str:
    name = "" if run["who"] == "tokenmill" else f"{run['who'].partition(' (')[0]} "
    if run["stopped"]:
        return f"{name}over {run['seconds']:.0f} s"
    seconds = f"{run['seconds']:.{2 if run['seconds'] < 1 else 1}f}"
    return f"{name}{seconds} s ({run['processor_seconds']:.1f}), {format_size(run['peak'])}"


def table(name: str, rows: dict) -> str:
    headings, lines = TABLES[name]
    cells = [headings, ["---"] * len(headings)]
    for label, row, places in lines:
        results = [rows[row][place] for place in places]
        runs = [results[0][key] for key, heading in (("ours", "tokenmill"), ("peer", "Peer")) if heading in headings]
        cells.append([label, *map(describe, runs), *(result["figure"] for result in results)])
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    saved, page = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    marked = re.compile(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->")
    page.write_text(
        marked.sub(lambda at: f"<!-- {at[1]} -->\n{table(at[1], saved['rows'])}<!-- end -->", page.read_text())
    )

"""A small crawl with columns, as rows in plain Python and as a token store."""

import json
import random

from support.stores import expected_ids

import tokenmill

KEEP = ["url", "repo", "meta.score"]
WORDS = ["def", "return", "self", "é中😀", "\n", "import os", "x" * 40]


def make_rows(count, seed=0):
    """Some texts are empty, some are equal, and some values are missing."""
    rng = random.Random(seed)
    return [
        {
            "text": " ".join(rng.choices(WORDS, k=rng.choice([0, 1, 1, 2, 5, 9]))),
            "url": f"https://example.org/{seed}/{number}",
            "repo": rng.choice([None, *"abcdefgh"]),
            "meta": {"score": rng.choice([None, 0, 1, 2.5, 3, 4])},
        }
        for number in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_crawl(folder, tokenizer, sizes=(25, 1, 34), **options):
    """The `Tokens`, and for each document its `ids`, `text` and what `origin` must give."""
    (folder / "crawl").mkdir(parents=True)
    documents = []
    for seed, size in enumerate(sizes):
        path = write_rows(folder / "crawl" / f"{seed}.jsonl", rows := make_rows(size, seed))
        for number, (row, ids) in enumerate(zip(rows, expected_ids(row["text"] for row in rows), strict=True)):
            kept = {"url": row["url"], "repo": row["repo"], "meta.score": row["meta"]["score"]}
            documents.append({"ids": ids, "text": row["text"], "origin": {"file": str(path), "row": number, **kept}})
    return tokenmill.tokenize(folder / "crawl", tokenizer, folder / "tokens", keep=KEEP, **options), documents


def listed(tokens):
    return [ids.tolist() for ids in tokens]

"""Writes a small corpus from Python's own library: python examples/write_raw_files.py RAW

RAW/code has the functions, and RAW/prose their docstrings: JSON Lines of `text`, `module` and `meta.lines`. Some
repeat, as in any corpus. RAW/evals has a few of the docstrings as a `question`, like a benchmark that has leaked.
"""

import ast
import json
import sys
import sysconfig
from pathlib import Path

rows = {"code": [], "prose": []}
for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py")):
    source = path.read_text(encoding="utf-8")
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            texts = {"code": "\n".join(lines[node.lineno - 1 : node.end_lineno]), "prose": ast.get_docstring(node)}
            for name, text in texts.items():
                if text:
                    rows[name].append({"text": text, "module": path.stem, "meta": {"lines": text.count("\n") + 1}})
rows["evals"] = [{"question": row["text"]} for row in rows["prose"][::50]]
for name, some in rows.items():
    Path(sys.argv[1], name).mkdir(parents=True, exist_ok=True)
    Path(sys.argv[1], name, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))

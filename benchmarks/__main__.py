"""Runs the chosen rows, prints a Markdown table, and saves the same as JSON."""

import argparse
import json
import os
import pkgutil
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import benchmarks
from benchmarks.harness import ROWS, Bench, Failure, Result, Run
from benchmarks.inputs import Inputs
from benchmarks.page import PUBLISHED
from tokenmill.execution.resources import available_cores, available_memory

PACKAGES = "tokenmill numba tokenizers transformers sentencepiece datasets distributed gigabpe gigatoken rustbpe tokie"
PACKAGES += " snaptokens datatrove rensa"
FAILED = "failed"

for module in pkgutil.iter_modules(benchmarks.__path__, "benchmarks."):
    if module.name != __spec__.name:
        import_module(module.name)  # It registers its rows.


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", epilog=f"rows: {' '.join(ROWS)}")
    parser.add_argument("rows", nargs="*", help="run the rows whose names start so (default: those in the manual)")
    parser.add_argument("--data", type=Path, default="build/corpora", help="the corpora; needs 40 GB free")
    parser.add_argument("--peers", type=Path, default=".venv-peers/bin/python", help="a Python with peers.txt")
    parser.add_argument("--json", type=Path, default="build/benchmark.json", help="other rows saved there are kept")
    parser.add_argument("--scale", type=float, default=1, help="shrink every input, to try the benchmark itself")
    parser.add_argument("--runs", type=int, default=3, help="a quick job takes the best of so many")
    options = parser.parse_args()
    for start in options.rows:
        if not any(name.startswith(start) for name in ROWS):
            parser.error(f"no row starts with {start!r}; the rows are {', '.join(ROWS)}")
    return options


def results_of(name: str, bench: Bench) -> list[Result]:
    """One row's failure does not cost the others their results."""
    print(name, file=sys.stderr, flush=True)
    results = []
    try:
        for result in ROWS[name](bench):
            results.append(result)
    except Exception as error:
        if not isinstance(error, Failure):
            traceback.print_exc()
        results.append(Result(name, FAILED, met=False, notes=[str(error)]))
    return results


def record_of(result: Result) -> dict:
    def cost(run: Run | None) -> dict | None:
        return run and {name: value for name, value in asdict(run).items() if name != "folder"} | {"cost": run.cost()}

    return asdict(result) | {"ours": cost(result.ours), "peer": cost(result.peer)}


def describe_machine(peers_python: Path) -> dict:
    def versions(python: object) -> dict[str, str]:
        listed = json.loads(subprocess.check_output([str(python), "-m", "pip", "list", "--format", "json"]))
        return {package["name"]: package["version"] for package in listed if package["name"] in PACKAGES.split()}

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": available_cores(),
        "memory": available_memory(),
        "python": platform.python_version(),
        "packages": versions(sys.executable),
        "peer_packages": versions(peers_python),
    }


def markdown(records: list[dict]) -> str:
    lines = ["| Job | tokenmill | Peer | Result | Target | Met | Notes |", "|---" * 7 + "|"]
    for record in records:
        ours, peer = record["ours"], record["peer"]
        cells = [
            record["job"],
            ours["cost"] if ours else "",
            f"{peer['who']} {peer['cost']}" if peer else "",
            record["figure"],
            record["target"],
            {True: "met", False: "**missed**", None: ""}[record["met"]],
            "; ".join(record["notes"]),
        ]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def main() -> int:
    options, started = parse_options(), time.monotonic()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    inputs = Inputs(options.data.absolute(), options.scale)
    setting = {"machine": describe_machine(options.peers), "scale": options.scale}
    saved = json.loads(options.json.read_text()) if options.json.exists() else {}
    rows = saved["rows"] if saved.items() >= setting.items() else {}
    chosen = [name for name in ROWS if name.startswith(tuple(options.rows))] or sorted(PUBLISHED)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="runs-", dir=options.data.absolute()) as work:
        bench = Bench(inputs, options.peers.absolute(), Path(work), options.runs)
        for name in chosen:
            rows[name] = [record_of(result) for result in results_of(name, bench)]
            options.json.write_text(json.dumps(setting | {"rows": rows}, indent=1, ensure_ascii=False) + "\n")
    records = [record for name in chosen for record in rows[name]]
    if options.scale != 1:
        print(f"Inputs are {options.scale:g} of their stated size, so these figures say nothing about the targets.\n")
    print(markdown(records))
    print(f"saved {options.json}, after {(time.monotonic() - started) / 60:.1f} min", file=sys.stderr)
    return any(record["figure"] == FAILED for record in records)


if __name__ == "__main__":
    sys.exit(main())

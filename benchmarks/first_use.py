"""The rows on the first run in a new place, and on short strings."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import COMPILE_NOTICE, Bench, Failure, Result, Run, row

RELEASED = "e7e4c83"
TEXT_SIZES = {"12 characters": (12, 5000), "one line": (None, 5000), "2 kB": (2000, 500)}  # And how many texts.
LINE_CHARACTERS = range(50, 100)

_ROOT = Path(__file__).parent.parent


def _jobs(bench: Bench) -> dict[str, tuple[object, ...]]:
    """On so little text that nearly all the time is for getting ready."""
    corpus = bench.inputs.head("multi", 0.5)
    jobs = {f"train like {like}": ("train", "--like", like, "--vocab-size", 4000) for like in ("mistral", "unigram")}
    jobs |= {f"tokenize, {name}": ("tokenize", "--tokenizer", bench.inputs.tokenizer(name)) for name in ("GPT-2", "T5")}
    return {name: (*job, corpus, "-o", "out") for name, job in jobs.items()}


def _run(bench: Bench, who: str, package: Path, job: tuple[object, ...], cache: Path | str = "cache") -> Run:
    """With the tokenmill in the folder `package`. Unless `cache` is given, it has an empty one."""
    variables = {"PYTHONPATH": str(package), "TOKENMILL_CACHE": str(cache)}
    return bench.run_once(who, sys.executable, "-m", "tokenmill", *job, **variables)


@row
def first_use_source(bench: Bench) -> Iterator[Result]:
    archive = subprocess.run(["git", "archive", RELEASED, "src"], cwd=_ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(bench.work / RELEASED, filter="data")
    packages = {"tokenmill": _ROOT / "src", RELEASED: bench.work / RELEASED / "src"}
    subprocess.run([sys.executable, "-m", "compileall", "-q", *packages.values()], check=True)  # As pip would.
    for name, job in _jobs(bench).items():
        ours, old = (_run(bench, who, package, job) for who, package in packages.items())
        if not all(COMPILE_NOTICE in run.printed("stderr") for run in (ours, old)):
            raise Failure("nothing was compiled")
        share = ours.seconds / old.seconds
        yield Result(f"first use from source: {name}", f"{share:.2f} of its time", "0.65", share <= 0.65, ours, old)


@row
def first_use_wheel(bench: Bench) -> Iterator[Result]:
    place = bench.work / "wheel"
    subprocess.run([sys.executable, _ROOT / "tools" / "make_wheel.py", "--output", place], check=True, stdout=2)
    install = ["pip", "install", "--quiet", "--no-deps", "--target", place / "installed", *place.glob("*.whl")]
    subprocess.run([sys.executable, "-m", *install], check=True)
    for name, job in _jobs(bench).items():
        first, second = (_run(bench, "tokenmill", place / "installed", job, place / "cache") for _ in range(2))
        shutil.rmtree(place / "cache", ignore_errors=True)
        if COMPILE_NOTICE in first.printed("stderr"):
            raise Failure("the wheel had to compile")
        extra, notes = first.seconds - second.seconds, [f"second run: {second.cost()}"]
        yield Result(
            f"first use from the wheel: {name}", f"{extra:+.2f} s", "within 1 s", extra <= 1, first, notes=notes
        )


@row
def short_strings(bench: Bench) -> Iterator[Result]:
    """Each text is encoded once, by a tokenizer that was just loaded, so words that no cache has yet are paid for."""
    for name in ("GPT-2", "Llama 3", "T5"):
        command = "-m", "benchmarks.first_use", bench.inputs.tokenizer(name), bench.inputs.head("prose", 20)
        for size, times in json.loads(bench.run_once("tokenmill", sys.executable, *command).printed()).items():
            ratio = times["tokenizers"] / times["tokenmill"]
            notes = [f"{who}: {microseconds:.1f} µs" for who, microseconds in times.items()]
            yield Result(
                f"`encode` of {size}, {name}, against tokenizers", f"{ratio:.2f}×", "1×", ratio >= 1, notes=notes
            )


def _texts(corpus: Path) -> dict[str, list[str]]:
    documents = [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()]
    lines = (line for document in documents for line in document.splitlines() if len(line) in LINE_CHARACTERS)
    distinct = list(dict.fromkeys(lines))
    texts = {}
    for name, (size, count) in TEXT_SIZES.items():
        long_enough = distinct if (size or 0) < LINE_CHARACTERS.start else [at for at in documents if len(at) >= size]
        texts[name] = [text[:size] for text in long_enough[:: len(long_enough) // count + 1]]
    return texts


def _loaders(location: str) -> dict[str, Callable[[], Callable[[str], object]]]:
    """tiktoken takes part where the vocabulary can be exported to it."""
    import tiktoken
    import tokenizers

    import tokenmill
    from tokenmill.spec.steps import BYTE_CHARACTERS, GPT2

    spec = json.loads(next(filter(Path.is_file, [Path(location), Path(location, "tokenizer.json")])).read_bytes())

    def load_tokenizers() -> Callable[[str], object]:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return lambda text: tokenizer.encode(text, add_special_tokens=False).ids

    def load_tiktoken() -> Callable[[str], object]:
        byte_of = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}
        ranks = {bytes(map(byte_of.get, token)): rank for token, rank in spec["model"]["vocab"].items()}
        steps = spec["pre_tokenizer"].get("pretokenizers")
        pattern = steps[0]["pattern"]["Regex"] if steps else GPT2
        return tiktoken.Encoding("peer", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode_ordinary

    loaders = {"tokenmill": lambda: tokenmill.Tokenizer.load(location).encode, "tokenizers": load_tokenizers}
    return loaders | ({"tiktoken": load_tiktoken} if spec["model"].get("merges") else {})


def time_short_strings(location: str, corpus: Path) -> dict[str, dict[str, float]]:
    """Microseconds for one text. The libraries take turns on each part of the texts, so a slow spell meets all."""
    times: dict[str, dict[str, float]] = {}
    loaders = _loaders(location)
    for size, texts in _texts(corpus).items():
        encoders = {who: load() for who, load in loaders.items()}
        for encode in encoders.values():
            for letter in "xé":  # Whatever is built at first use.
                encode(letter * len(texts[0]))
        times[size], results = dict.fromkeys(encoders, 0.0), {}
        for part in (texts[start : start + 100] for start in range(0, len(texts), 100)):
            for who, encode in encoders.items():
                started = time.perf_counter()
                results[who] = list(map(encode, part))
                times[size][who] += (time.perf_counter() - started) * 1e6 / len(texts)
            for text, ours, theirs in zip(part, results["tokenmill"], results["tokenizers"], strict=True):
                if ours.tolist() != theirs and "<" not in text:  # Only tokenizers parses special tokens by default.
                    raise Failure(f"the ids of {text[:40]!r} differ")
    return times


if __name__ == "__main__":
    print(json.dumps(time_short_strings(sys.argv[1], Path(sys.argv[2]))))

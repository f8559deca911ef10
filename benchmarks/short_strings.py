"""The row on `encode` and `decode` of one short text at a time."""

import json
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, Failure, Result, row

TEXT_SIZES = {"12 characters": (12, 5000), "one line": (None, 5000), "2 kB": (2000, 500)}  # And how many texts.
LINE_CHARACTERS = range(50, 100)
TURN = 100  # The libraries take turns on so many texts, so that a slow spell meets all.

Methods = dict[str, Callable[[Any], Any]]


@row
def short_strings(bench: Bench) -> Iterator[Result]:
    """Each text is encoded once, by a tokenizer that was just loaded, so words that no cache has yet are paid for.

    The target is tiktoken's speed from a line up, and that of tokenizers for a few characters. The notes have all.
    """
    for name in ("GPT-2", "Llama 3", "T5"):
        command = "-m", "benchmarks.short_strings", bench.inputs.tokenizer(name), bench.inputs.head("prose", 20)
        for job, times in json.loads(bench.run_once("tokenmill", sys.executable, *command).printed()).items():
            peer = "tiktoken" if "tiktoken" in times and "characters" not in job else "tokenizers"
            ratio, notes = times[peer] / times["tokenmill"], [f"{who}: {each:.1f} µs" for who, each in times.items()]
            yield Result(f"{job}, {name}, against {peer}", f"{ratio:.2f}×", "1×", ratio >= 1, notes=notes)


def _choose_texts(corpus: Path) -> dict[str, list[str]]:
    """Each size has documents of its own, so that none finds its words cached by another."""
    everything, texts = [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()], {}
    for place, (name, (size, count)) in enumerate(TEXT_SIZES.items()):
        documents = everything[place :: len(TEXT_SIZES)]
        if (size or 0) < LINE_CHARACTERS.start:
            found = [line for document in documents for line in document.splitlines() if len(line) in LINE_CHARACTERS]
        else:
            found = [document[at : at + size] for document in documents for at in range(0, len(document) - size, size)]
        distinct = list(dict.fromkeys(text[:size] for text in found))
        texts[name] = distinct[:: len(distinct) // count + 1]
    return texts


def _load_all(location: str) -> dict[str, Methods]:
    """tiktoken takes part where the vocabulary can be exported to it."""
    import tiktoken
    import tokenizers

    import tokenmill
    from tokenmill.spec.steps import BYTE_OF, GPT2

    spec = json.loads(next(filter(Path.is_file, [Path(location), Path(location, "tokenizer.json")])).read_bytes())
    ours, library = tokenmill.Tokenizer.load(location), tokenizers.Tokenizer.from_str(json.dumps(spec))
    ours.encode_batch(["x"])  # The kernels are compiled and the tables built, as the others' are when they load.
    loaded = {
        "tokenmill": {"encode": ours.encode, "decode": ours.decode},
        "tokenizers": {
            "encode": lambda text: library.encode(text, add_special_tokens=False).ids,
            "decode": lambda ids: library.decode(ids, skip_special_tokens=False),
        },
    }
    if spec["model"].get("merges") and not spec["model"].get("byte_fallback"):
        ranks = {bytes(map(BYTE_OF.get, token)): rank for token, rank in spec["model"]["vocab"].items()}
        steps = spec["pre_tokenizer"].get("pretokenizers")
        pattern = steps[0]["pattern"]["Regex"] if steps else GPT2
        peer = tiktoken.Encoding("peer", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        loaded["tiktoken"] = {"encode": peer.encode_ordinary, "decode": peer.decode}
    return loaded


def _time_in_turns(libraries: dict[str, Methods], method: str, inputs: list[Any]) -> tuple[dict[str, float], Any]:
    """Microseconds of processor time for one input, and each library's results."""
    times, results = dict.fromkeys(libraries, 0.0), {who: [] for who in libraries}
    order = deque(libraries.items())
    for start in range(0, len(inputs), TURN):
        order.rotate()  # The first to read an input fetches it from memory for the others.
        for who, methods in order:
            started = time.thread_time()
            results[who] += map(methods[method], inputs[start : start + TURN])
            times[who] += (time.thread_time() - started) * 1e6 / len(inputs)
    return times, results


def time_short_strings(location: str, corpus: Path) -> dict[str, dict[str, float]]:
    """All decode lists, which is what the others' `encode` gives."""
    from tokenmill.encode.decoder import Decoder
    from tokenmill.encode.lines import LineEncoder
    from tokenmill.execution.compiling import prepare

    prepare(Decoder, LineEncoder)
    times, libraries = {}, _load_all(location)
    for size, texts in _choose_texts(corpus).items():
        for methods in libraries.values():
            for letter in "xé":  # Whatever is built at first use.
                methods["decode"](list(methods["encode"](letter * len(texts[0]))))
        times[f"`encode` of {size}"], ids = _time_in_turns(libraries, "encode", texts)
        for text, ours, theirs in zip(texts, ids["tokenmill"], ids["tokenizers"], strict=True):
            if ours.tolist() != theirs and "<" not in text:  # Only tokenizers parses special tokens by default.
                raise Failure(f"the ids of {text[:40]!r} differ")
        times[f"`decode` of {size}"], back = _time_in_turns(libraries, "decode", ids["tokenizers"])
        if back["tokenmill"] != back["tokenizers"]:
            raise Failure("the decoded texts differ")
    return times


if __name__ == "__main__":
    print(json.dumps(time_short_strings(sys.argv[1], Path(sys.argv[2]))))

"""The rows on conversations, and their jobs. Usage of those: python -m benchmarks.conversations JOB ARGUMENT...

The conversations are made of the prose corpus, and the chat templates are the models' own, as TRL ships them.
"""

import json
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.harness import GB, Bench, Failure, Result, Run, row
from benchmarks.inputs import MB
from benchmarks.peers import OUT, documents_of, run_job
from tokenmill.progress import format_size, quietly

MEGABYTES = 600
TIMES, SCALING = 15, 1.7  # The targets: against transformers, and for two cores against one.
PEER_MEGABYTES = 5  # transformers takes the same time for each, so it gets only the first.
PEER_BATCH = 1000  # Conversations, as in `datasets.map`.
CHECKED = 200  # Conversations whose ids and masks are compared.
SHORT_ROWS = 60_000
QUESTION, ANSWER = 250, 750  # Characters, on average.
# The Hub model that lends its vocabulary, and the template. Llama 3's is that of SmolLM3.
MODELS = {
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2"),
    "Llama 3.1": ("HuggingFaceTB/SmolLM3-3B", "llama3_1"),
    "Qwen3": ("HuggingFaceTB/SmolLM3-3B", "qwen3"),
}


def _template(name: str) -> Path:
    return Path(str(metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")))


def _tokenizer(bench: Bench, model: str) -> Path:
    """Qwen3 has Llama 3's vocabulary here too, under its own normalizer and split pattern."""
    from huggingface_hub import hf_hub_download

    from tokenmill.spec.steps import QWEN2

    def write(folder: Path) -> None:
        folder.mkdir()
        spec = json.loads(Path(hf_hub_download(MODELS[model][0], "tokenizer.json")).read_text())
        if model == "Qwen3":
            spec["normalizer"] = {"type": "NFC"}
            spec["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": QWEN2}
        (folder / "tokenizer.json").write_text(json.dumps(spec))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
        config |= {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"} if model == "Llama 3.1" else {}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))

    return bench.inputs._made(f"chat-{MODELS[model][1]}", write)


def _conversations(bench: Bench, megabytes: int, exchanges: range = range(1, 8)) -> Path:
    """Each has a number of questions and answers in `exchanges`: by default, about 4 kB."""
    size, choose = max(bench.inputs.number(megabytes * MB), MB), random.Random(0)

    def texts() -> Iterator[str]:
        while True:
            for document in documents_of(bench.inputs.whole("prose")):
                start = 0
                while start + 2 * (QUESTION + ANSWER) < len(document):
                    for mean in (QUESTION, ANSWER):
                        yield document[start : (start := start + choose.randrange(1, 2 * mean))]

    def lines() -> Iterator[bytes]:
        source, written = texts(), 0
        while written < size:
            some = enumerate(islice(source, 2 * choose.choice(exchanges)))
            messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in some]
            yield (line := json.dumps({"messages": messages}, ensure_ascii=False).encode() + b"\n")
            written += len(line)

    return bench.inputs._written(f"conversations-{size}-{exchanges.start}-{exchanges.stop}.jsonl", lines)


def _flags(bench: Bench, model: str, template: Path | None = None) -> tuple[object, ...]:
    return "--tokenizer", _tokenizer(bench, model), "--chat", "--chat-template", template or _template(MODELS[model][1])


def _tokenize(bench: Bench, corpus: Path, model: str) -> Run:
    return _with_children(bench.tokenmill("tokenize", corpus, *_flags(bench, model)))


def _with_children(run: Run) -> Run:
    """The peak counts the processes that render."""
    return replace(run, peak=run.peak + run.children)


def command(checks: str, *arguments: str) -> None:
    """The command. With `checks` "off", no row is checked, which nothing but this benchmark can ask for."""
    from tokenmill.cli import main, process

    process.prepare()  # As the command does, before anything large is imported.
    from tokenmill.chat import checking, renderer

    if checks == "off":
        checking.RowChecker.check, renderer.describe_form = lambda *_: 0, lambda _: ""
    sys.argv[1:] = arguments
    main()


def peer(corpus: str, tokenizer: str, template: str) -> None:
    """`apply_chat_template` with TRL's patched twin, since the model's own gives no masks. Prints its MB/s alone."""
    from transformers import AutoTokenizer

    loaded, twin = AutoTokenizer.from_pretrained(tokenizer), _template(f"{template}_training").read_text()
    with open(corpus, "rb") as file:
        lines = file.readlines(PEER_MEGABYTES * MB)
    rows = [json.loads(line)["messages"] for line in lines]
    options = {"chat_template": twin, "return_assistant_tokens_mask": True}
    checked = loaded.apply_chat_template(rows[:CHECKED], **options)
    started = time.perf_counter()
    for first in range(0, len(rows), PEER_BATCH):
        loaded.apply_chat_template(rows[first : first + PEER_BATCH], **options)
    print(sum(map(len, lines)) / MB / (time.perf_counter() - started))
    own = loaded.apply_chat_template(rows[:CHECKED], chat_template=_template(template).read_text())["input_ids"]
    record = {"ids": own, "twin_ids": checked["input_ids"], "masks": checked["assistant_masks"]}
    (OUT / "checked.json").write_text(json.dumps(record | {"newline": loaded.encode("\n", add_special_tokens=False)}))


def _compared(ours: Run, theirs: Run) -> str:
    """The twins also train on the newline after a turn."""
    import tokenmill

    expected, masks = json.loads((theirs.out / "checked.json").read_text()), 0
    with quietly(True):
        blocks = tokenmill.Tokens.open(ours.out).blocks(1 << 15, packing="document")
    for at, (ids, twin_ids, mask) in enumerate(
        zip(expected["ids"], expected["twin_ids"], expected["masks"], strict=True)
    ):
        item = blocks[at]
        if blocks.origin(at)[0]["stop"] != len(ids) or item["input_ids"][: len(ids)].tolist() != ids:
            raise Failure(f"the ids of conversation {at} are not those of apply_chat_template")
        if twin_ids == ids:
            masks += 1
            if set(np.array(ids)[(item["labels"][: len(ids)] >= 0) != mask]) - set(expected["newline"]):
                raise Failure(f"the mask of conversation {at} is not that of the twin")
    return f"equal ids in the first {len(expected['ids'])}, and equal masks in the {masks} that the twin prints alike"


@row
def conversations(bench: Bench) -> Iterator[Result]:
    """tokenmill's rate is that of the whole process, run once. The peer's leaves out its start-up and parsing JSON."""
    corpus = _conversations(bench, MEGABYTES)
    for model, (_, template) in MODELS.items():
        _tokenize(bench, _conversations(bench, 1), model)  # Compiles, and prepares the tokenizer.
        job = sys.executable, "-m", "tokenmill", "tokenize", corpus, *_flags(bench, model), "-o", "out", "--threads"
        one, two = (_with_children(bench.run_once("tokenmill", *job, threads)) for threads in (1, 2))
        if len({(run.out / "manifest.json").read_bytes() for run in (one, two)}) > 1:
            raise Failure("the stores of one thread and of two differ")
        job = "-m", "benchmarks.conversations", "peer", corpus, _tokenizer(bench, model), template
        theirs = bench.run_once("transformers", sys.executable, *job)
        rate, peer_rate = corpus.stat().st_size / MB / two.seconds, float(theirs.printed().split()[-1])
        notes = [f"{rate:.1f} MB/s against {peer_rate:.2f} on the first {PEER_MEGABYTES} MB", _compared(two, theirs)]
        name, met = f"tokenize {MEGABYTES} MB of conversations, {model}", rate >= TIMES * peer_rate and two.peak < GB
        yield Result(name, f"{rate / peer_rate:.1f}×", f"{TIMES}×, under 1 GB", met, two, notes=notes)
        ratio = one.seconds / two.seconds
        notes = [
            f"one thread: {one.cost()}",
            f"{two.processor_seconds:.1f} s of processor time, and {one.processor_seconds:.1f} on one thread",
        ]
        yield Result(f"{name}: two cores", f"{ratio:.2f}× one", f"{SCALING}×", ratio >= SCALING, two, notes=notes)
        bench.discard(one)
        bench.discard(two)


@row
def turns(bench: Bench) -> Iterator[Result]:
    for model in MODELS:
        few, many = (_tokenize(bench, _conversations(bench, 50, range(n, n + 1)), model) for n in (5, 500))
        ratio = many.seconds / few.seconds
        name = f"tokenize 50 MB in conversations of 1,000 turns, {model}"
        yield Result(name, f"{ratio:.2f}× the time at 10 turns", "under 1.5×", ratio < 1.5, many)


@row
def conversations_checking(bench: Bench) -> Iterator[Result]:
    """On one thread, since other processes would check all the same. The simplest template has the largest share."""
    corpus, model = _conversations(bench, 100), "SmolLM2"
    job = partial(bench.run, "tokenmill", sys.executable, "-m", "benchmarks.conversations", "command")
    arguments = "tokenize", corpus, *_flags(bench, model), "--threads", 1, "-o", "out/tokens"
    checked, unchecked = bench.by_turns(partial(job, "on", *arguments), partial(job, "off", *arguments))
    if len({(run.out / "tokens" / "manifest.json").read_bytes() for run in (checked, unchecked)}) > 1:
        raise Failure("the outputs of the two runs differ")
    share = 1 - unchecked.seconds / checked.seconds
    name = f"tokenize 100 MB of conversations, {model}: checking the rows"
    notes = [f"{checked.processor_seconds:.2f} s of processor time, and {unchecked.processor_seconds:.2f} without"]
    yield Result(name, f"{share:.0%} of the time", "15% at most", share <= 0.15, checked, notes=notes)


@row
def conversations_memory(bench: Bench) -> Iterator[Result]:
    """Rows of 38 bytes, which their template makes about 40 and 55 times as long."""
    from huggingface_hub import hf_hub_download

    count, line = bench.inputs.number(SHORT_ROWS), b'{"prompt": "1+1?", "completion": "2"}\n'
    corpus = bench.inputs._written(f"sums-{count}.jsonl", lambda: [line * count])
    prompt = b"<|im_start|>system\n" + b"Be brief and exact. " * 100 + b"<|im_end|>\n"
    long = bench.inputs._written("long-prompt.jinja", lambda: [prompt, _template("smollm2").read_bytes()])
    own = Path(hf_hub_download(MODELS["Qwen3"][0], "chat_template.jinja"))
    for called, model, template, megabytes in [
        ("SmolLM3's template", "Llama 3.1", own, 500),
        ("a system prompt of 2 kB in the template", "SmolLM2", long, 400),
        ("a system prompt of 2 kB in the template", "SmolLM2", long, 800),  # Enough for two processes.
    ]:
        run = bench.tokenmill("tokenize", corpus, *_flags(bench, model, template), "--memory", f"{megabytes}M")
        run = _with_children(run)
        name = f"tokenize {count:,} tiny conversations, {called}, `--memory {megabytes}M`"
        yield Result(name, format_size(run.peak), "within the budget", run.peak <= megabytes << 20, run)


if __name__ == "__main__":
    run_job({"peer": peer, "command": command})

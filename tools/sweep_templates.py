"""Checks what tokenmill trains on with each chat template in a folder. Usage: python tools/sweep_templates.py FOLDER

Each template gets the same rows, with a marker word in every role, call and piece of reasoning. A row may be refused.
One that is taken is judged from its words alone, and against the text and the generation prompt that transformers
renders. The exit status is 1 if any row is wrong. With --show, every row's targets are printed.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from datetime import date
from functools import partial
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from tokenmill.chat.renderer import COUNT, EDGE, Renderer
from tokenmill.chat.rows import read_conversation
from tokenmill.corpus.options import BadRow
from tokenmill.errors import TokenmillError

TOKENS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
ADDED_TOKENS = ("[e~[",)  # MiniMax's end of a turn, which only its tokenizer shows to be a token.
WORD = re.compile(r"(SAYS|CALLS|THINKS|SYSTEM|ASKS|RETURNS|TOOL)_[a-z]+")
TRAINED = ("SAYS", "CALLS", "THINKS")
ENDS_IN_TOKEN = re.compile(r"(<[^<>\s]+>|\[[^\[\]\s]+\]|\[e~\[)\s*$")
NO_STOP = re.compile(r"(</tool_calls?>|</think>|<tool_call\|>|calls?.end.>|</function>|</TOOLCALL>)\s*$")
ROLE_HEADER = re.compile(r"(?i)(?<![a-z_/=])(assistant|system|user|model|chatbot)(?![a-z]|_end)|### ")
TOOLS = [
    {
        "name": "weather",
        "description": "TOOL_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}},
    }
]


def say(role: str, content: str | None, **more: object) -> dict:
    return {"role": role, "content": content, **more}


def call(*cities: str, content: str | None = None, **more: object) -> dict:
    """As OpenAI writes it: the arguments are a string, and the content is null."""
    functions = {f"id{at:0>7}": {"name": "weather", "arguments": json.dumps({"city": f"CALLS_{at}"})} for at in cities}
    calls = [{"type": "function", "id": name, "function": function} for name, function in functions.items()]
    return say("assistant", content, tool_calls=calls, **more)


def result(city: str) -> dict:
    return say("tool", f"RETURNS_{city}", name="weather", tool_call_id=f"id{city:0>7}")


def make_rows() -> Iterator[tuple[str, dict]]:
    ask, again, system = say("user", "ASKS_a"), say("user", "ASKS_b"), say("system", "SYSTEM_a")
    answer, last = say("assistant", "SAYS_a"), say("assistant", "SAYS_b")
    thought, later = (say("assistant", f"SAYS_{at}", reasoning_content=f"THINKS_{at}") for at in "ab")
    inline = [say("assistant", f"<think>\nTHINKS_{at}\n</think>\n\nSAYS_{at}") for at in "ab"]
    conversations = {
        "one turn": [ask, answer],
        "two turns": [ask, answer, again, last],
        "system": [system, ask, answer, again, last],
        "ends with a question": [ask, answer, again],
        "assistant first": [answer, ask, last],
        "system, assistant": [system, answer, ask, last],
        "later system": [ask, answer, say("system", "SYSTEM_b"), again, last],
        "two answers": [ask, answer, last],
        "reasoning": [ask, thought, again, later],
        "inline reasoning": [ask, inline[0], again, inline[1]],
        "call": [ask, call("a")],
        "call, result": [system, ask, call("a"), result("a"), answer, again, last],
        "call with text": [ask, call("a", content="SAYS_c"), result("a"), answer],
        "call with reasoning": [ask, call("a", reasoning_content="THINKS_c"), result("a"), thought],
        "call twice": [ask, call("a"), result("a"), call("b"), result("b"), answer],
        "calls side by side": [ask, call("a", "b"), result("a"), result("b"), answer],
    }
    for name, messages in conversations.items():
        row = {"messages": messages, "tools": TOOLS if "call" in name else None}
        yield name, row
        if "call" in name:
            yield f"{name}, no tools", {"messages": messages}
        if "reasoning" in name or name == "two turns":
            yield from ((f"{name}, thinking {on}", row | {"enable_thinking": on}) for on in (True, False))


def render_reference(renderer: Renderer, row: dict) -> str:
    """Renders with transformers, which is given the forms of content and arguments that the template needs."""
    traits, conversation = renderer.analyze("default").traits, read_conversation(row)
    traits.normalize(conversation.messages)
    messages, variables, _ = traits.adapt(conversation)
    render = partial(render_jinja_template, [messages], chat_template=renderer.templates["default"], **TOKENS)
    try:
        (text,), _ = render(**variables)
    except TypeError:  # It loops over the tools, which transformers makes None.
        (text,), _ = render(**variables, tools=[])
    return re.sub(r"\d\d:\d\d:\d\d", "00:00:00", text)  # A store has a day, but no time.


def find_faults(row: dict, marked: bytes, reference: str) -> Iterator[str]:
    text, *counts = marked.split(COUNT)
    pieces = [piece.decode() for piece in text.split(EDGE)]
    targets, added = pieces[1::2], counts.count(b"added_stop_tokens")
    trained, untrained = ({at[0] for at in WORD.finditer(" ".join(some))} for some in (targets, pieces[::2]))
    lost = {at[0] for at in WORD.finditer(json.dumps(row))} - trained - untrained
    if sum(word.startswith("THINKS") for word in lost) != counts.count(b"dropped_reasoning"):
        yield "dropped reasoning is miscounted"
    yield from (f"{word} is lost" for word in lost if not word.startswith("THINKS"))
    yield from (f"{word} is trained" for word in trained if not word.startswith(TRAINED))
    yield from (f"{word} is not trained" for word in untrained if word.startswith(TRAINED))
    # Only the end of a target may be missing from the reference, and only where a stop token was added.
    bare = [ENDS_IN_TOKEN.sub("", piece) if at % 2 else piece for at, piece in enumerate(pieces)]
    pattern = "".join(f"{re.escape(a)}({re.escape(b[len(a) :])})?" for a, b in zip(bare, pieces, strict=True))
    if not re.fullmatch(pattern, reference) or ("".join(pieces) != reference) != bool(added):
        yield "the text is not that of transformers"
    for target, following in zip(targets, [*targets[1:], ""], strict=False):
        if (not ENDS_IN_TOKEN.search(target) or NO_STOP.search(target)) and not (following and "" in pieces[2:-1:2]):
            yield f"no stop token ends {target[-40:]!r}"
        if following.strip() and target.endswith(following.strip()) and not WORD.search(following):
            yield f"the stop token {following!r} is there twice"
        if WORD.search(target) and ROLE_HEADER.search(WORD.split(target)[0]):
            yield f"a header is trained: {target[:40]!r}"
        if "CALLS" not in target and len(WORD.split(target)[0].split()) > 8:
            yield f"an instruction is trained: {target[:40]!r}"
        if '\\"CALLS' in target or "{'city'" in target:
            yield "arguments are not JSON, or are quoted twice"


def sweep(path: Path, rows: Counter[str], *, show: bool) -> str:
    """Prints what is amiss with one template, counts its `rows`, and gives its verdict."""
    templates = {"default": path.read_text(encoding="utf-8")}
    renderer = Renderer(templates, TOKENS, date.today().isoformat(), added=ADDED_TOKENS)
    try:
        renderer.analyze("default")
    except TokenmillError as error:
        print(f"{path.name}: REFUSED: {error}")
        return "refused"
    verdict = "right"
    for name, row in make_rows():
        try:
            marked = renderer(row)
        except BadRow as bad:
            rows[bad.kind] += 1
            if show or bad.kind == "unclear_targets" or name in ("one turn", "two turns"):
                print(f"{path.name}: {name}: bad row: {bad.cause}")
            continue
        rows["taken"] += 1
        if show:
            print(f"{path.name}: {name}: {marked.partition(COUNT)[0].split(EDGE)[1::2]}")
        for fault in find_faults(row, marked, render_reference(renderer, row)):
            print(f"{path.name}: {name}: WRONG: {fault}")
            verdict = "wrong"
    return verdict


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the templates, as *.jinja")
    parser.add_argument("--show", action="store_true")
    given = parser.parse_args()
    rows: Counter[str] = Counter()
    verdicts = Counter(sweep(path, rows, show=given.show) for path in sorted(given.folder.rglob("*.jinja")))
    print(f"templates: {dict(verdicts)}\nrows: {dict(rows)}")
    raise SystemExit(verdicts["wrong"] > 0 or not verdicts)

"""Conversations for tests, the templates that TRL ships, and transformers as the reference."""

import random
import re
from collections import Counter
from functools import cache
from importlib import metadata
from pathlib import Path

from tokenmill.chat.renderer import COUNT, EDGE, Renderer

ADDED = COUNT + b"added_stop_tokens"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name."}},
                "required": ["city"],
            },
        },
    }
]
TEXTS = [
    "Hello",
    "yes",
    "yes",
    "",
    " padded \n",
    "\n\nlate",
    "assistant",
    "user\nassistant\n",
    "<table>",
    "é 日本 🙂",
    "a\nb",
]


@cache
def trl_templates():
    """Each template's text, by name. They are read from the installed package, which is not imported."""
    folder = Path(metadata.distribution("trl").locate_file("trl/chat_templates"))
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


def stock_names():
    return [name for name in trl_templates() if not name.endswith("_training")]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(*texts):
    """A row in which the user and the assistant take turns."""
    return {"messages": [say(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]}


def call(content="", cities=("Paris",), **more):
    functions = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    calls = [{"type": "function", "id": f"call0000{at}", "function": each} for at, each in enumerate(functions)]
    return say("assistant", content, tool_calls=calls, **more)


def result(content="Sunny", number=0):
    return say("tool", content, name="weather", tool_call_id=f"call0000{number}")


def varied_rows(seed=0, count=6):
    """Several turns, tools, reasoning, empty and repeated content, and content that spells a role."""
    ask, thought = say("user", "Weather?"), say("assistant", "Fine.", reasoning_content="Let me see.")
    inline = say("assistant", "<think>\nHm.\n</think>\n\nFine.")
    plain = [
        [ask, thought],
        [ask, thought, ask, thought],
        [ask, inline, ask, inline],
        exchange("a", "b", "c")["messages"],
    ]
    with_tools = [
        [ask, call()],
        [ask, call(), result(), say("assistant", "Sunny.")],
        [say("system", "Be brief."), ask, call("One moment."), result(), thought, ask, say("assistant", "Still.")],
        [
            ask,
            call(cities=("Oslo", "Rome"), reasoning_content="Two."),
            result(),
            result("Rain", 1),
            call(),
            result(),
            thought,
        ],
    ]
    choose = random.Random(seed)
    for _ in range(count):
        system = [say("system", choose.choice(TEXTS))] * choose.randrange(2)
        plain.append(system + exchange(*choose.choices(TEXTS, k=2 * choose.randint(1, 4)))["messages"])
    rows = [{"messages": messages} for messages in plain] + [{"messages": at, "tools": TOOLS} for at in with_tools]
    switches = [{"chat_template_kwargs": {"enable_thinking": on}} for on in (True, False)]
    return rows + [row | switch for row in (*rows[:3], rows[4], *rows[-3:]) for switch in switches]


def renderer(template, **options):
    return Renderer({"default": template}, TOKENS, "2025-01-02", **options)


def shown(marked):
    """Marked text, with each target in «»."""
    pieces = marked.partition(COUNT)[0].replace(b"\xfe", b"").split(EDGE)
    return "".join(f"«{piece.decode()}»" if at % 2 else piece.decode() for at, piece in enumerate(pieces))


def counts_in(marked):
    return Counter(name.decode() for name in marked.split(COUNT)[1:])


def rendered_by_transformers(template, row):
    """The text, with what `{% generation %}` tags enclose in «». None if the template refuses the row."""
    from transformers.utils.chat_template_utils import render_jinja_template

    arguments = TOKENS | row.get("chat_template_kwargs", {})
    has_tags = bool(re.search(r"\{%-?\s*generation", template))
    try:
        (text,), spans = render_jinja_template(
            [row["messages"]], row.get("tools"), None, template, has_tags, **arguments
        )
    except Exception:
        return None
    for start, stop in reversed(spans[0] if has_tags else []):
        text = f"{text[:start]}«{text[start:stop]}»{text[stop:]}"
    return text


def unmarked(text):
    return text.replace("«", "").replace("»", "")


def tidied(text):
    """With white space after the marker that ends a turn outside the targets, and no empty or touching ones."""
    text = re.sub(r"(\s+)»", r"»\1", text.replace("»«", "")).replace("«»", "")
    return re.sub(r"(?<=>)»(\s+)«", r"\1", text)


def targets_in(marked):
    return re.findall("«(.*?)»", shown(marked), re.DOTALL)


def turns(body="{{ m.content }}", *, before="", prompt="<|assistant|>"):
    """A template that prints `body` for each message `m`, between its role and an end."""
    loop = "{% for m in messages %}<|{{ m.role }}|>" + body + "<|end|>{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


CALLS = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
LISTED_TOOLS = "{% for t in tools or [] if t.type == 'function' %}{{ t.function.description }}{% endfor %}"

"""Probes: made-up conversations in which each piece of text is a word of its own, such as `Zq1assistant`.

Whatever a template does to a probe can be read off the result, word by word. A *script* says what a probe holds, with a
word for each message. That is its role, or its role and a letter for each thing that it has:

    user assistant:rcc tool tool assistant:t     t  text     r  reasoning     c  a tool call
                                                 i  text that begins with reasoning, in <think> tags
"""

import re
from typing import Any

from tokenmill.chat.messages import REASONING
from tokenmill.chat.rows import Conversation
from tokenmill.types import Json

WORD = re.compile(r"Zq(\d+)([a-z]+)\d*")  # The number of its message, and its role or "call" or "reasoning".
END_OF_THOUGHT = "</think>"
TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Zq0tools",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}

_SHORTHANDS = {"call": "assistant:c", "plan": "assistant:rc", "thought": "assistant:tr", "inline": "assistant:i"}


def probe(script: str, **variables: Any) -> Conversation:
    """Makes the probe of a script. If it has calls it has their tool too, unless `variables` say otherwise."""
    messages: list[Json] = []
    unanswered: list[str] = []  # The ids of the last calls.
    for number, kind in enumerate(script.split()):
        role, colon, letters = _SHORTHANDS.get(kind, kind).partition(":")
        text, reasoning = f"Zq{number}{role}", f"Zq{number}reasoning"
        message: Json = {"role": role, "content": text if "t" in letters or not colon else ""}
        if "i" in letters:
            message["content"] = f"<think>\n{reasoning}\n{END_OF_THOUGHT}\n\n{text}"
        if "r" in letters:
            message |= {"thinking": reasoning, REASONING: reasoning}
        if "c" in letters:
            message["tool_calls"] = [_make_call(number, index) for index in range(letters.count("c"))]
            unanswered = [call["id"] for call in message["tool_calls"]]
            variables.setdefault("tools", [TOOL])
        if role == "tool":
            message |= {"name": "look_up", "tool_call_id": unanswered.pop(0) if unanswered else "call00000"}
        messages.append(message)
    return Conversation(messages, variables)


def _make_call(number: int, index: int) -> Json:
    function = {"name": "look_up", "arguments": {"key": f"Zq{number}call{index}"}}
    # Mistral wants an id of nine letters and digits.
    return {"type": "function", "id": f"c{number % 100_000:05}{index % 1000:03}", "function": function}


def describe_form(messages: list[Json]) -> str:
    """Gives the script of the probe that has the same form as a real conversation."""
    kinds = []
    for message in messages:
        role, content = message["role"], message["content"]
        is_inline = role == "assistant" and type(content) is str and "<" in content and END_OF_THOUGHT in content
        if len(message) == 2 and content and not is_inline:
            kinds.append(role)
        else:
            text = "i" if is_inline else "t" * bool(content)
            kinds.append(f"{role}:{text}{'r' * (REASONING in message)}{'c' * len(message.get('tool_calls', ()))}")
    return " ".join(kinds)

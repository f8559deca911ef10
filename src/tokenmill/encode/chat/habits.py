"""Learns how a template wants its messages, what it leaves out, and how it ends a turn, by rendering probes.

A probe is a made-up conversation in which each piece of text is a word of its own, such as `Zq1assistant`.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.corpus.options import BadRow
from tokenmill.encode.chat.rows import ARGUMENTS, Conversation, conversation_of
from tokenmill.encode.chat.targets import MARKER, Block, TargetFinder, name_of, prompt_in, shared_length
from tokenmill.encode.chat.tracing import Trace, TracedTemplate
from tokenmill.types import Json

WORD = re.compile(r"Zq(\d+)([a-z]+)")  # The number of its message, and its role or "call" or "reasoning".
USUAL_ROLES = ("system", "user", "assistant", "tool")

_RARE_ROLES = ("developer", "ipython", "function", "environment", "observation")
_OPENING = re.compile(rf"\s*(?:{MARKER.pattern})")
_CALL_ID = "call00001"  # Mistral wants nine letters and digits.
_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Zq0tools",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}


def probe(script: str, **arguments: Any) -> Conversation:
    """A message for each word of `script`: a role, or one of the kinds of an assistant's message below."""
    messages: list[Json] = []
    for number, kind in enumerate(script.split()):
        answer, reasoning = f"Zq{number}assistant", f"Zq{number}reasoning"
        function = {"name": "look_up", "arguments": {"key": f"Zq{number}call"}}
        call = {"type": "function", "id": _CALL_ID, "function": function}
        kinds: dict[str, Json] = {
            "call": {"role": "assistant", "content": "", "tool_calls": [call]},
            "plan": {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": reasoning},
            "thought": {"role": "assistant", "content": answer, "reasoning_content": reasoning},
            "inline": {"role": "assistant", "content": f"<think>\n{reasoning}\n</think>\n\n{answer}"},
            "tool": {"role": "tool", "content": f"Zq{number}tool", "name": "look_up", "tool_call_id": _CALL_ID},
        }
        messages.append(kinds.get(kind, {"role": kind, "content": f"Zq{number}{kind}"}))
    tools = [_TOOL] if "call" in script or "plan" in script else None
    return conversation_of({"messages": messages, "tools": tools, ARGUMENTS: arguments})


@dataclass(frozen=True)
class Habits:
    """The forms in which a template takes messages. Others it would refuse, or worse, print as nothing."""

    template: TracedTemplate
    defaults: Json  # The variables that a row need not give: `bos_token` and its kin.
    roles: frozenset[str] = frozenset((*USUAL_ROLES, *_RARE_ROLES))
    takes_strings: bool = True  # As content. The templates of some vision models take only lists of parts.
    takes_parts: frozenset[tuple[str, str]] = frozenset()  # Each is a role, and a type of part.
    arguments: type | None = None  # Those of a tool call, if it takes only a dict or only a string of JSON.
    needs_content: bool = False  # Even beside tool calls, where OpenAI's format has null.

    def adapted(self, conversation: Conversation) -> Conversation:
        """Changes the conversation's own messages to those forms."""
        for message in conversation.messages:
            if message["role"] not in self.roles:
                known = ", ".join(sorted(self.roles))
                raise BadRow(f"the role {message['role'][:40]!r} is unknown", f"change it to one of {known}")
            if self.needs_content:
                message.setdefault("content", "")
            if type(message.get("content", "")) is not str or not self.takes_strings:
                message["content"] = self._content(message.get("content", ""), message["role"])
            if self.arguments and "tool_calls" in message:
                message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return Conversation(conversation.messages, self.defaults | conversation.variables, conversation.context)

    def render(self, conversation: Conversation, *, prompt: bool = False) -> Trace | None:
        """For probes: None if the template refuses this one."""
        messages, variables, _ = self.adapted(conversation)
        try:
            return self.template.render(messages, variables, prompt=prompt)
        except Exception:  # A template is a program, and may raise anything.
            return None

    def prints(self, script: str, word: str) -> bool | None:
        """None if the template refuses the probe."""
        trace = self.render(probe(script))
        return trace and word in trace.text

    def _content(self, content: Any, role: str) -> Any:
        if isinstance(content, list):
            kinds = {str(part.get("type")) if isinstance(part, dict) else "" for part in content}
            if content and all((role, kind) in self.takes_parts for kind in kinds):
                return content
            if kinds <= {"text"}:
                content = "".join(part["text"] for part in content)
            elif role != "tool":
                raise BadRow("the template does not print parts of type 'thinking'", "move them to reasoning_content")
        return [{"type": "text", "text": content}] if isinstance(content, str) and not self.takes_strings else content

    def _call(self, call: Json) -> Json:
        function = call.get("function")
        if not isinstance(function, dict) or isinstance(given := function.get("arguments"), self.arguments or object):
            return call
        if isinstance(given, dict):
            given = json.dumps(given, ensure_ascii=False)
        elif isinstance(given, str):
            try:
                given = json.loads(given or "{}")
            except (ValueError, RecursionError):
                raise BadRow(f"the arguments of a tool call are not JSON ({given[:30]!r})") from None
        return call | {"function": function | {"arguments": given}}


def habits_of(template: TracedTemplate, tokens: Json, *, for_tools: bool) -> Habits:
    """A template `for_tools` gets only rows with tools, so its probes must all have one."""
    habits = Habits(template, tokens | {"tools": [_TOOL] if for_tools else None, "documents": None})
    if not habits.prints("user assistant", "Zq1assistant"):
        for_parts = replace(habits, takes_strings=False)
        habits = for_parts if for_parts.prints("user assistant", "Zq1assistant") else habits
    forms = [form for form in (dict, str) if replace(habits, arguments=form).prints("user call", "Zq1call")]
    habits = replace(habits, arguments=forms[0] if len(forms) == 1 else None)
    habits = replace(habits, needs_content=bool(forms) and _needs_content(habits))
    rare = [role for role in _RARE_ROLES if habits.prints(*_place_of(role))]
    parts = [*((role, "text") for role in (*USUAL_ROLES, *rare)), ("assistant", "thinking")]
    taken = frozenset(part for part in parts if _takes_parts(habits, *part))
    return replace(habits, roles=frozenset((*USUAL_ROLES, *rare)), takes_parts=taken)


def _needs_content(habits: Habits) -> bool:
    """Whether it fails on a tool call that has no content, whether or not that is the last turn."""
    for script in ("user call", "user call tool assistant"):
        conversation = probe(script)
        del conversation.messages[1]["content"]
        if habits.render(conversation) is None and habits.render(probe(script)):
            return True
    return False


def _place_of(role: str) -> tuple[str, str]:
    """A script in which `role` stands where it usually does, and its word there."""
    if role in ("user", "assistant"):
        return "user assistant", f"Zq{int(role == 'assistant')}{role}"
    if role in ("system", "developer"):
        return f"{role} user assistant", f"Zq0{role}"
    return f"user call {role} assistant", f"Zq2{role}"


def _takes_parts(habits: Habits, role: str, kind: str) -> bool:
    """Whether it prints the text of each part, and not the list itself."""
    script, _ = _place_of(role)
    conversation, plain = probe(script), habits.render(probe(script))
    message = next(message for message in conversation.messages if message["role"] == role)
    message["content"] = [{"type": kind, kind: "Zq8part"}, {"type": "text", "text": "Zq9part"}]
    trace = replace(habits, takes_parts=frozenset({(role, kind), (role, "text")})).render(conversation)
    if trace is None or plain is None:
        return False
    return "Zq8part" in trace.text and "Zq9part" in trace.text and trace.text.count("type") == plain.text.count("type")


def left_out(habits: Habits) -> Iterator[str]:
    """What the template accepts in a row but does not print."""
    for name, script, word in (
        ("system messages", *_place_of("system")),
        ("tool definitions", "user call", "Zq0tools"),
        ("tool calls", "user call", "Zq1call"),
        ("tool results", *_place_of("tool")),
    ):
        if habits.prints(script, word) is False:
            yield name
    kept = [kind for kind in ("thought", "inline") if habits.prints(f"user {kind}", "Zq1reasoning")]
    if "thought" not in kept:
        yield "reasoning_content" if kept else "the reasoning before an answer"
    if not all(habits.prints(f"user {kind} user {kind}", "Zq1reasoning") for kind in kept):
        yield "the reasoning of earlier turns"


def finder_of(habits: Habits) -> TargetFinder:
    """Learns how turns begin and end."""
    answer = _printed_for(habits, "user assistant user assistant", 1)
    closes_turns = bool(answer.partition("Zq1assistant")[2].strip())
    result = _printed_for(habits, "user call tool assistant", 2)
    if closes_turns:  # Gemma 4 ends a call with the marker that opens its result, and prints that only once.
        call = _printed_for(habits, "user call", 1)
        openings = [at for at in _openings([result]) if call.endswith(at)]
    else:
        later = [_printed_for(habits, f"user assistant {role}", 2) for role in ("user", "system")]
        openings = _openings([*later, result])
    prompt = _prompt(habits)
    header = prompt[: shared_length(prompt, answer, 0, len(answer))]
    return TargetFinder(habits.template, header, _block_of(habits), closes_turns, tuple(openings))


def _prompt(habits: Habits, **arguments: Any) -> str:
    trace = habits.render(probe("user", **arguments), prompt=True)
    return prompt_in(trace) if trace else ""


def _block_of(habits: Habits) -> Block | None:
    """Two markers of one name, such as `<think>` and `</think>`, that stand on either side of the reasoning."""
    for kind in ("thought", "plan", "inline"):
        before, word, after = _printed_for(habits, f"user {kind}", 1, enable_thinking=True).partition("Zq1reasoning")
        openers, closers = MARKER.findall(before), MARKER.findall(after)
        if word and openers and closers and name_of(openers[-1]) == name_of(closers[0]):
            prompt = _prompt(habits, enable_thinking=False)
            return Block(openers[-1], closers[0], closers[0] in prompt and (before + after).startswith(prompt))
    return None


def turn_markers(habits: Habits) -> str:
    """Text that holds the markers with which the template opens and closes turns, but none that belongs inside one."""
    question, answer = (_printed_for(habits, "user assistant user assistant", number) for number in (2, 1))
    system, result = _printed_for(habits, "user assistant system", 2), _printed_for(habits, "user call tool", 2)
    before, _, after = question.partition("Zq2user")
    return " ".join([before, *_openings([after, answer, system, result]), answer.partition("Zq1assistant")[2]])


def _openings(texts: list[str]) -> list[str]:
    return [found[0] for found in map(_OPENING.match, texts) if found]


def _printed_for(habits: Habits, script: str, number: int, **arguments: Any) -> str:
    """The part of the text that holds the word of one of a probe's messages. Empty if there is none."""
    trace = habits.render(probe(script, **arguments))
    texts = [trace.text[start:stop] for _, start, stop in trace.parts] if trace else []
    return next((text for text in texts if f"Zq{number}" in text), "")

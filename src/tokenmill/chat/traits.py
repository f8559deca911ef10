"""Learns from probes how a template wants its messages, and how it begins and ends a turn."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from tokenmill.chat.messages import REASONING, USUAL_ROLES, decode
from tokenmill.chat.probes import END_OF_THOUGHT, WORD, probe
from tokenmill.chat.rows import Conversation
from tokenmill.chat.targets import (
    MARKER,
    ReasoningBlock,
    StopTokens,
    TargetFinder,
    extract_prompt,
    measure_common_prefix,
    strip_brackets,
)
from tokenmill.chat.tracing import Trace, TracedTemplate
from tokenmill.corpus.options import BadRow
from tokenmill.types import Json

# Each rare role, and the usual one that stands for it where a template does not print it.
_RARE_ROLES = {"developer": "system"} | dict.fromkeys(("ipython", "function", "environment", "observation"), "tool")
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_OPENING = re.compile(rf"\s*(?:{MARKER.pattern})")


@dataclass(frozen=True)
class TemplateTraits:
    """The forms in which a template takes messages. Others it would refuse, or worse, print wrongly or not at all."""

    template: TracedTemplate
    roles: frozenset[str] = frozenset((*USUAL_ROLES, *_RARE_ROLES))
    takes_strings: bool = True  # As content. The templates of some vision models take only lists of parts.
    takes_parts: frozenset[str] = frozenset()  # The roles whose content may be a list of text parts.
    reasoning_is_part: bool = False  # Whether it reads reasoning only from a part of type "thinking".
    reasoning_is_inline: bool = False  # Whether it knows reasoning only as <think> tags at the start of the content.
    reasoning_is_field: bool = (
        False  # Whether it has a place for reasoning, and takes such tags for part of the answer.
    )
    takes_data: tuple[type, ...] = ()  # The types of a tool's result that it prints whole. Others it gets as JSON.
    result_tags: tuple[str, str] | None = None  # What it prints round a result, such as <tool_response> and its end.
    string_arguments: bool = False  # Whether it needs those of a tool call as a string of JSON.
    no_content: tuple[str | None, ...] = ("",)  # What it takes as the content of a message that has only tool calls.
    bare_tools: bool = False  # Whether it needs definitions without their {"type": "function"} wrapper.

    def normalize(self, messages: list[Json]) -> list[Json]:
        """Makes the changes that alter a conversation's form: of its roles, and of where its reasoning stands."""
        roles, moves_reasoning = self.roles, self.reasoning_is_inline or self.reasoning_is_field
        for message in messages:
            if (role := message["role"]) not in roles:
                if role not in _RARE_ROLES:
                    known = ", ".join(sorted(self.roles))
                    raise BadRow(f"the role {role[:40]!r} is unknown", f"change it to one of {known}")
                message["role"] = _RARE_ROLES[role]
            elif moves_reasoning and role == "assistant":
                self._move_reasoning(message)
        return messages

    def adapt(self, conversation: Conversation) -> Conversation:
        """Changes the conversation's own messages and variables to those forms."""
        for message in conversation.messages:
            if message["role"] == "tool":
                message["content"] = self._adapt_result(message["content"])
            if type(message["content"]) is not str or not self.takes_strings:
                message["content"] = self._adapt_content(message["content"], message["role"])
            if len(message) > 2:
                self._adapt_fields(message)
        if self.bare_tools and (tools := conversation.variables.get("tools")):
            conversation.variables["tools"] = [tool.get("function", tool) for tool in tools]
        return conversation

    def render(self, conversation: Conversation, *, prompt: bool = False) -> Trace | None:
        """Renders a probe that is adapted. Gives None if the template refuses it."""
        try:
            return self.template.render(conversation.messages, conversation.variables, prompt=prompt)
        except Exception:  # A template is a program, and may raise anything.
            return None

    def trace(self, script: str, *, prompt: bool = False, **variables: Any) -> Trace:
        """Renders the probe of a script. The result is empty if the template refuses it."""
        return self.render(self.adapt(probe(script, **variables)), prompt=prompt) or Trace("", [], [])

    def prints(self, script: str, word: str) -> bool:
        return word in self.trace(script).text

    def _adapt_result(self, content: Any) -> Any:
        if not isinstance(content, str):
            is_taken = type(content) in self.takes_data or (content and _is_text(content))
            return content if is_taken else json.dumps(content, ensure_ascii=False)
        if (tags := self.result_tags) and (text := content.strip()).startswith(tags[0]) and text.endswith(tags[1]):
            return text[len(tags[0]) : -len(tags[1])].strip("\n")  # Hermes's data has them already.
        return content

    def _move_reasoning(self, message: Json) -> None:
        """Moves it from its field into the content, or the other way, to where the template expects it."""
        content: Any = message["content"] or ""
        text = "".join(part["text"] for part in content) if _is_text(content) else content
        if self.reasoning_is_inline:
            if REASONING in message and END_OF_THOUGHT not in text:
                message["content"] = f"<think>\n{message.pop(REASONING).strip()}\n{END_OF_THOUGHT}\n\n{text}"
                del message["thinking"]
        elif REASONING not in message and (found := _INLINE_REASONING.match(text)):
            message["content"] = found[2].lstrip("\n")
            if reasoning := found[1].strip():
                message |= {"thinking": reasoning, REASONING: reasoning}

    def _adapt_content(self, content: Any, role: str) -> Any:
        is_text = _is_text(content) and (bool(content) or role != "tool")
        if is_text and not (content and role in self.takes_parts):
            content = "".join(part["text"] for part in content)
        return [{"type": "text", "text": content}] if isinstance(content, str) and not self.takes_strings else content

    def _adapt_fields(self, message: Json) -> None:
        if self.reasoning_is_part and REASONING in message:
            content = message["content"]
            parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
            message["content"] = [{"type": "thinking", "thinking": message[REASONING]}, *parts]
        if "tool_calls" in message:
            message["tool_calls"] = list(map(self._adapt_call, message["tool_calls"]))
            if not message["content"] and message["content"] not in self.no_content:
                message["content"] = self._adapt_content(self.no_content[0], "assistant")

    def _adapt_call(self, call: Json) -> Json:
        given = call["function"]["arguments"]
        if not self.string_arguments:
            given = decode(given or {}, "the 'arguments' of a tool call", dict)
        elif not isinstance(given, str):
            given = json.dumps(given, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": given}}


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _is_text(content: Any) -> bool:
    return isinstance(content, list) and all(map(is_text_part, content))


def infer_traits(template: TracedTemplate) -> TemplateTraits:
    """Starts from the usual forms, and takes another only where the template prints more with it."""

    def improve(traits: TemplateTraits, script: str, word: str, **change: Any) -> TemplateTraits:
        other = replace(traits, **change)
        return other if not traits.prints(script, word) and other.prints(script, word) else traits

    traits = improve(TemplateTraits(template), "user assistant", "Zq1assistant", takes_strings=False)
    traits = improve(traits, "user thought", "Zq1reasoning", reasoning_is_part=True)
    if traits.reasoning_is_part and re.search(r"""["']thinking["']""", traits.trace("user thought").text):
        traits = replace(traits, reasoning_is_part=False)  # It prints the list itself, as JSON or as Python's repr.
    traits = _locate_reasoning(traits)
    forms = [replace(traits, string_arguments=a, no_content=(b,)) for b in ("", None) for a in (False, True)]
    traits = max(forms, key=_rate_call)
    if traits.no_content == ("",) and _rate_call(replace(traits, no_content=(None,))) == _rate_call(traits) > 0:
        traits = replace(traits, no_content=("", None))
    traits = improve(traits, "user call", "Zq0tools", bare_tools=True)
    roles = (*USUAL_ROLES, *(role for role in _RARE_ROLES if traits.prints(*_make_role_probe(role))))
    return replace(
        traits,
        roles=frozenset(roles),
        takes_parts=frozenset(at for at in roles if _takes_parts(traits, at)),
        takes_data=_find_data_types(traits),
        result_tags=_find_result_tags(traits),
    )


def _locate_reasoning(traits: TemplateTraits) -> TemplateTraits:
    """Finds whether the template understands reasoning only in its field, or only as <think> tags in the content."""
    knows_tags = "think>" in traits.template.source
    for arguments in ({}, {"enable_thinking": True}):
        if "Zq1reasoning" in _render_message(traits, "user thought", 1, **arguments):
            blocks = _render_message(traits, "user inline", 1, **arguments).count(END_OF_THOUGHT)
            return replace(traits, reasoning_is_field=blocks > 1 or not knows_tags)
    inline = _render_message(traits, "user inline", 1)  # With thinking off, it may print an empty block of its own.
    is_printed = "Zq1reasoning" in inline and inline.count(END_OF_THOUGHT) == 1
    has_field = traits.prints("user plan", "Zq1reasoning")
    return replace(traits, reasoning_is_inline=knows_tags and is_printed and not has_field)


def _find_data_types(traits: TemplateTraits) -> tuple[type, ...]:
    """Given a result that is not text, many templates print nothing, only its keys, or Python's repr."""

    def render(data: object) -> str:
        conversation = traits.adapt(probe("user call tool assistant"))
        conversation.messages[2]["content"] = data
        return trace.text if (trace := traits.render(conversation)) else ""

    if all(json.dumps(data) in render(data) for data in ({"Zq8": "Zq9"}, [{"text": "Zq9"}])):
        return dict, list, int, float
    text = render({"Zq8": "Zq9"})  # It may have a notation of its own.
    return (dict,) if "Zq8" in text and "Zq9" in text and "'Zq8'" not in text else ()


def _find_result_tags(traits: TemplateTraits) -> tuple[str, str] | None:
    found = re.search(r"(<(\w+)>)\s*Zq2tool\s*(</\2>)", traits.trace("user call tool assistant").text)
    return (found[1], found[3]) if found else None


def _rate_call(traits: TemplateTraits) -> int:
    """Rates a tool call before its result and at the end: 0 if not printed, 1 if quoted twice or as a repr, else 2."""
    texts = [_render_message(traits, script, 1) for script in ("user call tool assistant", "user call")]
    flaws = '\\"Zq1call', "{'key': 'Zq1call", "None"
    return sum(0 if "Zq1call" not in text else 1 if any(at in text for at in flaws) else 2 for text in texts)


def _make_role_probe(role: str) -> tuple[str, str]:
    """A script in which `role` stands where it usually does, and its word there."""
    if role in ("user", "assistant"):
        return "user assistant", f"Zq{int(role == 'assistant')}{role}"
    if role in ("system", "developer"):
        return f"{role} user assistant", f"Zq0{role}"
    return f"user call {role} assistant", f"Zq2{role}"


def _takes_parts(traits: TemplateTraits, role: str) -> bool:
    """Whether it prints the text of each part, and not the list itself."""
    script, _ = _make_role_probe(role)
    conversation = traits.adapt(probe(script))
    message = next(message for message in conversation.messages if message["role"] == role)
    message["content"] = [{"type": "text", "text": word} for word in ("Zq8part", "Zq9part")]
    text = trace.text if (trace := traits.render(conversation)) else ""
    return "Zq8part" in text and "Zq9part" in text and text.count("type") == traits.trace(script).text.count("type")


def make_finder(traits: TemplateTraits, eos: str, added: Collection[str]) -> TargetFinder:
    """Learns how turns begin and end. `added` are tokens of the tokenizer, which need not look like markers."""
    answer, block = _render_message(traits, "user assistant user assistant", 1).lstrip(), _find_block(traits)
    if (prompt := _render_prompt(traits)).strip():
        header = prompt[: measure_common_prefix(prompt, answer, 0, len(answer))]
    else:  # With no generation prompt, the header is whatever stands before the answer and its reasoning.
        header = answer.partition("Zq1")[0].partition(block.opener if block else "<think>")[0]
    return TargetFinder(traits.template, header, block, _find_stops(traits, eos, added))


def _find_stops(traits: TemplateTraits, eos: str, added: Collection[str]) -> StopTokens:
    token = "|".join([*map(re.escape, sorted(filter(None, {eos, *added}), key=len, reverse=True)), MARKER.pattern])

    def find_closing(script: str) -> str:
        found = re.search(rf"({token})\s*$", WORD.split(_render_message(traits, script, 1))[-1])
        return found[1] if found else ""

    def find_opening(script: str) -> str:
        found = re.match(rf"\s*({token})", _render_message(traits, script, 2))
        return found[1] if found else ""

    middle, last = find_closing("user assistant user assistant"), find_closing("user assistant")
    question, system = find_opening("user assistant user assistant"), find_opening("user assistant system")
    openings = [] if middle else [question, system]
    closings = [middle, last, eos]
    after_answer = middle or question or last or eos
    after_call = find_closing("user call tool assistant")
    if after_call not in closings and _closes_bracket(
        after_call, _render_message(traits, "user call tool assistant", 1)
    ):
        after_call = ""
    if not after_call:
        openings.append(after_call := find_opening("user call tool assistant"))
    tail = WORD.split(_render_message(traits, "user assistant user assistant", 1))[-1]
    gap = tail if tail.isspace() and after_answer != question else ""
    every = tuple(filter(None, dict.fromkeys([*closings, *openings, after_call])))
    return StopTokens(every, after_answer, after_call or after_answer, last, gap, eos)


def _closes_bracket(marker: str, text: str) -> bool:
    """Whether the last marker of `text` only pairs with an earlier one, as `</tool_call>` or `<calls_end>` does."""
    names = [re.sub("begin|start|end", "", strip_brackets(at).lower()) for at in (marker, *MARKER.findall(text)[:-1])]
    return names[0] in names[1:]


def _render_prompt(traits: TemplateTraits, **arguments: Any) -> str:
    return extract_prompt(traits.trace("user", prompt=True, **arguments))


def _find_block(traits: TemplateTraits) -> ReasoningBlock | None:
    """Two markers of one name, such as `<think>` and `</think>`, that stand on either side of the reasoning."""
    for kind in ("thought", "plan", "inline"):
        before, word, after = _render_message(traits, f"user {kind}", 1, enable_thinking=True).partition("Zq1reasoning")
        openers, closers = MARKER.findall(before), MARKER.findall(after)
        if word and openers and closers and strip_brackets(openers[-1]) == strip_brackets(closers[0]):
            without, thinking = (_render_prompt(traits, enable_thinking=on) for on in (False, True))
            prefill = "".join(thinking.partition(openers[-1])[1:]) if closers[0] not in thinking else ""
            is_filled_in = closers[0] in without and (before + after).lstrip().startswith(without)
            return ReasoningBlock(openers[-1], closers[0], prefill, is_filled_in)
    # One that never prints reasoning may still prompt with an empty block.
    markers = MARKER.findall(_render_prompt(traits, enable_thinking=False))
    pairs = [(opener, closer) for opener, closer in pairwise(markers) if closer == opener.replace("<", "</") != opener]
    return ReasoningBlock(*pairs[0], "", True) if pairs else None


def turn_markers(traits: TemplateTraits) -> str:
    """Text that holds the markers with which the template opens and closes turns, but none that belongs inside one."""
    question, answer = (_render_message(traits, "user assistant user assistant", number) for number in (2, 1))
    system, result = _render_message(traits, "user assistant system", 2), _render_message(traits, "user call tool", 2)
    before, _, after = question.partition("Zq2user")
    openings = [found[0] for found in map(_OPENING.match, [after, answer, system, result]) if found]
    return " ".join([before, *openings, answer.partition("Zq1assistant")[2]])


def _render_message(traits: TemplateTraits, script: str, number: int, **arguments: Any) -> str:
    """The part of the text that holds the word of one of a probe's messages. Empty if there is none."""
    text, parts, _ = traits.trace(script, **arguments)
    return next((part for _, start, stop in parts if f"Zq{number}" in (part := text[start:stop])), "")

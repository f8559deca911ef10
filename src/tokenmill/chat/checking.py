"""Checks for each row that its template printed all that it holds, and that its targets can be trusted.

A template may leave something out because of where it stands, such as a second call or a later system message. Looking
for it in the text would not show that: "Yes" or a repeated call is found all the same. So the *probe* of the row's form
is rendered, once for each form, and its words tell. A template may also cut text because of what it says. For that,
each message's own text is looked for in what was printed for it.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from tokenmill.chat.messages import REASONING
from tokenmill.chat.probes import END_OF_THOUGHT, TOOL, WORD, probe
from tokenmill.chat.rows import Conversation
from tokenmill.chat.targets import MARKER, TargetFinder
from tokenmill.chat.tracing import Trace
from tokenmill.chat.traits import TemplateTraits, is_text_part
from tokenmill.chat.verify import verify_targets
from tokenmill.corpus.options import BadRow
from tokenmill.types import Json

MAX_FORMS = 1 << 14  # The results that are kept.
SWITCH_LENGTH = 16  # An argument of a row that is longer is taken for text, and not for a switch such as "high".

PLACEHOLDERS = {"tools": [TOOL], "documents": [{"title": "Title", "text": "Text"}]}
_WORDS = re.compile(r"\w+")
_CUT_AT = re.compile(rf"""split\(\s*["']({MARKER.pattern})""")
_SWITCH = re.compile(rf"""["'](/\w+|{MARKER.pattern})["']""")


class _ProbeResult(NamedTuple):
    """What the probe of a form showed."""

    fault: BadRow | None = None
    dropped_reasoning: int = 0  # In so many messages.


class RowChecker:
    """Thread-safe. Without a `finder`, targets are not checked."""

    def __init__(self, traits: TemplateTraits, finder: TargetFinder | None) -> None:
        self._traits, self._finder = traits, finder
        self._results: dict[bytes, _ProbeResult] = {}
        # A model that is prompted to reason would be trained never to, if its template prints no reasoning at all.
        prompt = traits.trace("user", prompt=True).text.rstrip()
        self._loses_reasoning = prompt.endswith("<think>") and not any(
            traits.prints(f"user {kind}", "Zq1reasoning") for kind in ("thought", "inline")
        )
        self._closers = {END_OF_THOUGHT, *_CUT_AT.findall(traits.template.source)}  # Reasoning in content ends at one.
        self._switches = sorted({*self._closers, "<think>", *_SWITCH.findall(traits.template.source)}, key=len)[::-1]

    def check(self, script: str, conversation: Conversation, trace: Trace) -> int:
        """Raises `BadRow`, or gives the number of messages whose reasoning was left out, as templates do by design."""
        variables = _make_placeholders(conversation.variables) if conversation.variables else {}
        key = xxhash.xxh3_128_digest((f"{script}{variables!a}" if variables else script).encode())
        if (result := self._results.get(key)) is None:
            if len(self._results) >= MAX_FORMS:
                self._results.clear()
            result = self._results[key] = self._check_probe(script, variables)
        if fault := result.fault:
            raise BadRow(fault.cause, fault.remedy, kind=fault.kind)
        if variables:
            self._check_variables(conversation.variables, trace.text)
        dropped = result.dropped_reasoning + self._check_texts(conversation.messages, trace)
        if dropped and self._loses_reasoning:
            raise BadRow(
                "the chat template prompts for reasoning, but prints that of no answer",
                "give --chat-template a copy that prints it (TRL has some, named *_training), remove the reasoning",
                kind="unprinted_reasoning",
            )
        return dropped

    def _check_probe(self, script: str, variables: Json) -> _ProbeResult:
        plain, conversation = probe(script), probe(script)._replace(variables=dict(variables))
        if (trace := self._traits.render(self._traits.adapt(conversation))) is None:
            return _ProbeResult()  # The template took the row itself, whose text is checked all the same.
        try:
            dropped = _check_words(plain.messages, {word[0] for word in WORD.finditer(trace.text)})
            if variables.get("tools") and "Zq0tools" not in trace.text:
                raise _refuse("the row's tools", "tools")
            if self._finder:
                verify_targets(self._traits, self._finder, conversation, trace)
        except BadRow as bad:
            return _ProbeResult(BadRow(bad.cause, bad.remedy, kind=bad.kind))  # A copy holds no traceback.
        return _ProbeResult(None, dropped)

    def _check_variables(self, variables: Json, text: str) -> None:
        for name in ("tools", "documents"):
            for item in variables.get(name) or ():
                item = item.get("function", item) if isinstance(item, dict) else item
                texts = [at for at in item.values() if isinstance(at, str)] if isinstance(item, dict) else []
                wanted = texts if name == "tools" else sorted(texts, key=len)[-1:]  # Of a document, not just its title.
                if wanted and not any(self._is_printed(at, text, 0, len(text)) for at in wanted):
                    raise _refuse(f"the row's {name}", name)

    def _check_texts(self, messages: list[Json], trace: Trace) -> int:
        """Gives the number of messages that lost the reasoning at the start of their content."""
        text, dropped = trace.text, 0
        spans, whole = {id(message): (start, stop) for message, start, stop in trace.parts}, (0, len(text))
        for number, message in enumerate(messages):
            start, stop = spans.get(id(message), whole)
            content, head, found = message["content"], "", -1
            if type(content) is str:
                # `find` takes long to prepare for a long string. So it gets the start, and the rest must follow.
                found = text.find(head := (content := content.strip())[:5], start, stop)
            if found < 0 or not text.startswith(content, found, stop):
                dropped += self._check_content(number, message, text, start, stop)
            if head == "<thin" and content.startswith("<think>") and id(message) in spans:
                _require_one_block(number, message, text[start:stop])
            if "tool_calls" in message:
                for value in _list_arguments(message["tool_calls"]):
                    if not self._is_printed(value, text, start, stop):
                        raise _refuse(f"all the arguments of the tool calls of message {number + 1}", "call")
        return dropped

    def _check_content(self, number: int, message: Json, text: str, start: int, stop: int) -> bool:
        """Raises unless all of the content was printed, but for reasoning. Gives whether some of that was not."""
        is_dropped = False
        for piece in _list_texts(message["content"]):
            cut = 0
            if message["role"] == "assistant":
                cut = max((piece.rfind(closer) + len(closer) for closer in self._closers if closer in piece), default=0)
            if not self._is_printed(piece[cut:], text, start, stop):
                raise _refuse(f"all the text of message {number + 1} ({message['role']})", "message")
            if cut and not self._has_words(piece[:cut], text[start:stop]):
                if not piece[cut:].strip() and "tool_calls" not in message:
                    raise _refuse(f"message {number + 1}, which has only reasoning", "message")
                is_dropped = True
        return is_dropped

    def _is_printed(self, piece: str, text: str, start: int, stop: int) -> bool:
        """Looks in `text[start:stop]` first, for speed. A template may trim, escape or move the piece."""
        if text.find(piece := piece.strip(), start, stop) >= 0:
            return True
        if text.find(json.dumps(piece, ensure_ascii=False)[1:-1], start, stop) >= 0:
            return True
        return self._has_words(piece, text[start:stop]) or self._has_words(piece, text)

    def _has_words(self, piece: str, text: str) -> bool:
        """Whether `text` has the words of `piece` in order, but for a switch of the template, such as `/no_think`."""
        at, text = 0, text.casefold()
        for switch in self._switches:
            piece = piece.replace(switch, " ")
        for word in _WORDS.findall(piece):
            found = text.find(word.casefold(), at)
            if found < 0 and not word.isascii():
                found = text.find(json.dumps(word)[1:-1], at)
            if found < 0:
                return False
            at = found + 1
        return True


def _make_placeholders(variables: Json) -> Json:
    """Keeps what may steer a template in a row's variables, and leaves out their text, so that forms recur."""
    kept = {name: value for name, value in variables.items() if not isinstance(value, list | dict)}
    kept = {name: "text" if isinstance(at, str) and len(at) > SWITCH_LENGTH else at for name, at in kept.items()}
    return kept | {name: placeholder for name, placeholder in PLACEHOLDERS.items() if name in variables}


def _check_words(messages: list[Json], printed: set[str]) -> int:
    """Raises unless a probe's words were printed, but for reasoning. Gives the messages that lost theirs."""
    dropped = 0
    for number, message in enumerate(messages):
        role, calls = message["role"], message.get("tool_calls", ())
        for index in range(len(calls)):
            if f"Zq{number}call{index}" not in printed:
                which = f"tool call {index + 1}" if calls[1:] else "the tool call"
                raise _refuse(f"{which} of message {number + 1}", "call")
        if message["content"] and f"Zq{number}{role}" not in printed:
            if calls:
                raise _refuse(f"the text beside the tool call of message {number + 1}", "text_beside_call")
            raise _refuse(f"message {number + 1} ({role})", "message")
        if REASONING in message and f"Zq{number}reasoning" not in printed:
            if not (message["content"] or calls):
                raise _refuse(f"message {number + 1}, which has only reasoning", "message")
            dropped += 1
    return dropped


def _require_one_block(number: int, message: Json, printed: str) -> None:
    """With thinking off, some templates close a block of reasoning, and then print the content with its own."""
    is_inline = message["role"] == "assistant" and REASONING not in message
    if is_inline and 0 < message["content"].count(END_OF_THOUGHT) < printed.count(END_OF_THOUGHT):
        cause = f"message {number + 1} has reasoning, and the chat template prints an empty block of its own before it"
        raise BadRow(
            cause, "turn on the template's thinking (--template-arg), remove the reasoning", kind="unprinted_reasoning"
        )


def _list_texts(content: Any) -> list[str]:
    if isinstance(content, list):
        return [part["text"] for part in content if is_text_part(part)]
    return [content] if isinstance(content, str) else []


def _list_arguments(calls: list[Json]) -> Iterator[str]:
    for call in calls:
        arguments = call["function"]["arguments"]
        yield from (at for at in (arguments.values() if type(arguments) is dict else [arguments]) if type(at) is str)


def _refuse(what: str, kind: str) -> BadRow:
    remedy = "use a template that does (--chat-template), change the row"
    return BadRow(f"the chat template does not print {what}", remedy, kind=f"unprinted_{kind}")

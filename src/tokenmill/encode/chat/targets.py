"""Finds what a model must generate in a rendered conversation.

The part that a template prints for an assistant's message begins with a header, which the generation prompt supplies
when the model runs. The rest of the part, through the token that ends the turn, is the target:

    <|im_start|>assistant\\nParis.<|im_end|>\\n     the part
    <|im_start|>assistant\\n                       the generation prompt
                           Paris.<|im_end|>       the target
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from tokenmill.corpus.options import BadRow
from tokenmill.encode.chat.rows import Conversation
from tokenmill.encode.chat.tracing import Part, Span, Trace, TracedTemplate
from tokenmill.types import Json

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # Such as <|user|>, </think> and [INST].
MAX_PROMPTS = 1024  # Kept for as many different sets of template arguments.

_UNIT = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)
_ANY_QUESTION = {"role": "user", "content": "?"}
_SYSTEM_ROLES = ("system", "developer")


class Turn(NamedTuple):
    message: Json | None  # None if generation tags stand outside any loop over the messages.
    spans: list[Span]  # Several, if a tool's result is printed in the middle of it.


class Block(NamedTuple):
    """The markers round a turn's reasoning."""

    opener: str
    closer: str
    is_filled_in: bool  # Whether a prompt with an empty block is the start of a turn, less only the reasoning.


@dataclass(frozen=True)
class TargetFinder:
    """Its fields are learned from probes."""

    template: TracedTemplate
    header: str  # What a plain answer shares with its generation prompt.
    block: Block | None
    closes_turns: bool  # Whether an assistant's part ends with more than its message and white space.
    stops: tuple[str, ...]  # Markers that end a turn although they are printed with the next message, as GLM's are.
    _prompts: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the header opens no block of reasoning."""
        return not (self.block and self.block.opener in self.header)

    def turns(self, conversation: Conversation, trace: Trace) -> list[Turn]:
        found = _tagged(trace) if self.template.has_tags else self._inferred(conversation, trace)
        turns: list[Turn] = []
        for message, span in found:
            if not turns or message is None or turns[-1].message is not message:
                turns.append(Turn(message, []))
            turns[-1].spans.append(span)
        return turns

    def _inferred(self, conversation: Conversation, trace: Trace) -> Iterator[tuple[Json, Span]]:
        (text, parts, _), last = trace, None
        prompts = _Prompts(self.template, conversation, self._prompts)
        for index, (message, start, stop) in enumerate(parts):
            if message is None or message["role"] != "assistant":
                continue
            if message is not last:
                prompt = prompts.before(message)
                if prompt == self.header and self._is_plain and text.startswith(prompt, start, stop):
                    start += len(prompt)
                else:
                    start = self._after_prompt(text, start, stop, prompt, _follows(parts, index))
            last = message
            if index == len(parts) - 2 and text[stop:].strip() == conversation.variables.get("eos_token"):
                stop = len(text)  # Phi prints its EOS after the loop.
            yield message, (start, self._end_of_turn(text, start, stop))

    def _after_prompt(self, text: str, start: int, stop: int, prompt: str, may_lack_header: bool) -> int:
        """Where the target begins in the part `text[start:stop]`."""
        shared = shared_length(prompt, text, start, stop)
        if self.block and (opened := prompt.find(self.block.opener, 0, shared)) >= 0:
            return _after_block(self.block, prompt[opened:], text, start + opened, stop)
        if shared == len(prompt) > 0 or prompt[:shared].strip():
            return start + shared
        # Some print the header after a tool's result, where they prompt for none.
        if self.header and text.startswith(self.header, start, stop):
            return start + len(self.header)
        if prompt.strip() and not may_lack_header:
            raise BadRow(f"an assistant's turn does not begin as the generation prompt {prompt!r} does")
        return start

    def _end_of_turn(self, text: str, start: int, stop: int) -> int:
        for marker in self.stops:
            if text.startswith(marker, stop):
                return stop + len(marker)
        while self.closes_turns and stop > start and text[stop - 1].isspace():
            stop -= 1
        return stop


def _tagged(trace: Trace) -> Iterator[tuple[Json | None, Span]]:
    parts, index = trace.parts, 0
    for start, stop in trace.tagged:
        if stop > start:
            while parts[index].stop <= start:
                index += 1
            yield parts[index].message, (start, stop)


def _follows(parts: list[Part], index: int) -> bool:
    """Whether the part before this one is the assistant's or a tool's, after which some templates print no header."""
    before = parts[index - 1].message if index else None
    return before is not None and before["role"] in ("assistant", "tool")


class _Prompts:
    """The generation prompt before each of one conversation's turns, which must be asked for in order."""

    def __init__(self, template: TracedTemplate, conversation: Conversation, kept: dict[str, str]) -> None:
        self._template, self._conversation, self._kept = template, conversation, kept
        self._key = None
        if template.prompt_is_fixed:
            self._key = repr([item for item in conversation.variables.items() if item[0] not in ("tools", "documents")])
        self._position = 0
        self._system: list[Json] = []
        self._recent: list[Json] = []

    def before(self, message: Json) -> str:
        if self._key is None:
            return self._render(self._context_of(message))
        if (prompt := self._kept.get(self._key)) is None:
            if len(self._kept) >= MAX_PROMPTS:
                self._kept.clear()
            prompt = self._kept[self._key] = self._render([dict(_ANY_QUESTION)])
        return prompt

    def _context_of(self, message: Json) -> list[Json]:
        """The system message, the last question, and the last step towards its answer.

        Rendering all that came before each turn would take quadratic time.
        """
        messages = self._conversation.messages
        while self._position < len(messages) and (earlier := messages[self._position]) is not message:
            if earlier["role"] in _SYSTEM_ROLES and not self._recent:
                self._system.append(earlier)
            elif earlier["role"] == "user":
                self._recent = [earlier]
            else:
                kept = self._recent[: 1 if earlier["role"] == "assistant" else None] or [dict(_ANY_QUESTION)]
                self._recent = [*kept, earlier]
            self._position += 1
        if self._position == len(messages):
            raise BadRow("the template rewrites the messages, so their generation prompts cannot be told")
        return [*self._system, *(self._recent or [dict(_ANY_QUESTION)])]

    def _render(self, messages: list[Json]) -> str:
        return prompt_in(self._template.render(messages, self._conversation.variables, prompt=True))


def prompt_in(trace: Trace) -> str:
    """All that follows the last message. It is empty where a template prints the prompt as part of the question."""
    return trace.text[trace.parts[-1].start :] if trace.parts and trace.parts[-1].message is None else ""


@lru_cache(MAX_PROMPTS)
def _unit_ends(prompt: str) -> list[int]:
    return [unit.end() for unit in _UNIT.finditer(prompt)]


def name_of(marker: str) -> str:
    """What `<think>` and `</think>` have in common."""
    return marker.strip("<|/>[]")


def shared_length(prompt: str, text: str, start: int, stop: int) -> int:
    """How much of `prompt` begins `text[start:stop]`, by markers and words: none of `<think>` in `<table>`."""
    if text.startswith(prompt, start, stop):
        return len(prompt)
    return max((end for end in _unit_ends(prompt) if text.startswith(prompt[:end], start, stop)), default=0)


def _after_block(block: Block, prefill: str, text: str, start: int, stop: int) -> int:
    """Where the target begins, if both the turn at `start` and the end of its prompt open a block of reasoning.

    prefill             turn                        target
    <think>\\n           <think>\\nHm.\\n</think>Yes.   Hm.\\n</think>Yes.
    <think>\\n           <think>\\n\\n</think>Yes.      </think>Yes.             The two newlines are one token.
    <think></think>     <think>Hm.</think>Yes.      Yes.                     This prompt rules reasoning out.
    <think>\\n           <think></think>Yes.         <think></think>Yes.      The turn does not continue this prompt.
    """
    closed = text.find(block.closer, start, stop)
    if text.startswith(prefill, start, stop):
        end = start + len(prefill)
        return closed if prefill[-1].isspace() and text[end : max(closed, 0)].isspace() else end
    if block.is_filled_in and closed >= 0 and block.closer in prefill:
        return closed + shared_length(prefill[prefill.index(block.closer) :], text, closed, stop)
    return start

"""Finds what a model must generate in a rendered conversation.

The part that a template prints for an assistant's message begins with a header, which the generation prompt supplies
when the model runs. The rest of the part, through the token that ends the turn, is the target:

    <|im_start|>assistant\\nParis.<|im_end|>\\n     the part
    <|im_start|>assistant\\n                       the generation prompt
                           Paris.<|im_end|>       the target

A model that is not trained on such a token never learns to stop. So where the template prints none, one is added.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from tokenmill.chat.rows import Conversation
from tokenmill.chat.tracing import Part, Trace, TracedTemplate
from tokenmill.corpus.options import BadRow
from tokenmill.types import Json

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\[\|\w+\|\]")  # Such as <|user|>, </think> and [INST].
MAX_PROMPTS = 1024  # Kept for as many different sets of template arguments.
NO_TARGETS_REMEDY = "give --chat-template a copy with {% generation %} tags round the assistant's turns, use --loss all"

_UNIT = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)
_ANY_QUESTION = {"role": "user", "content": "?"}
_SYSTEM_ROLES = ("system", "developer")


class Target(NamedTuple):
    """Text to train on. A turn has several if a tool's result is printed in the middle of it."""

    message: Json | None  # None if generation tags stand outside any loop over the messages.
    start: int
    stop: int
    added: str  # The stop token to put in after it, where the template prints none.


class ReasoningBlock(NamedTuple):
    """The markers round a turn's reasoning."""

    opener: str
    closer: str
    prefill: str  # What a prompt that asks for reasoning has of the block.
    is_filled_in: bool  # Whether a prompt with an empty block is the start of a turn, less only the reasoning.


class StopTokens(NamedTuple):
    """The tokens at which a model is to stop. Some, such as GLM's `<|user|>`, are printed with the next message."""

    tokens: tuple[str, ...]
    after_answer: str  # The one to add to an answer that has none.
    after_call: str
    final: str  # The one that the template prints after its last answer, if any.
    gap: str  # White space that the template prints after an answer. An added token goes before it.
    eos: str


@dataclass(frozen=True)
class TargetFinder:
    """Its fields are learned from probes."""

    template: TracedTemplate
    header: str  # What a plain answer shares with its generation prompt.
    block: ReasoningBlock | None
    stops: StopTokens
    _prompts: dict[str, str] = field(default_factory=dict)

    @cached_property
    def role_header(self) -> str:
        """The header without any block of reasoning that it opens."""
        block = self.block
        return self.header.partition(block.opener)[0].partition(block.closer)[0] if block else self.header

    def find(self, conversation: Conversation, trace: Trace, *, with_headers: bool = False) -> list[Target]:
        """Gives the targets of all the assistant's messages, in order."""
        (text, parts, _), has_tags = trace, self.template.has_tags
        prompts = _Prompts(self.template, conversation, self._prompts)
        targets: list[Target] = []
        for index, start, stop in _find_tagged(trace) if has_tags else _find_answers(parts):
            message, begins, _ = parts[index]
            is_new = not targets or targets[-1].message is not message
            if not is_new and not text[start:stop].strip():
                continue
            if is_new and message and not with_headers:
                if has_tags and (not self.role_header or text.find(self.role_header, begins, start) >= 0):
                    start = _include_reasoning(self.block, text, begins, start)
                elif (prompt := prompts.before(message)) == self.role_header != "" and text.startswith(prompt, begins):
                    start = after if (after := begins + len(prompt)) > start else start
                else:  # Tags that enclose the header do not make it a target.
                    start = max(start, self._skip_prompt(trace, index, prompt))
            if targets and start < targets[-1].stop:
                start = targets[-1].stop
            stop, added = self._find_end(trace, index, start, stop if stop > start else start)
            targets.append(tuple.__new__(Target, (message, start, stop, added)))  # `Target()` takes twice as long.
        return targets

    def _skip_prompt(self, trace: Trace, index: int, prompt: str) -> int:
        """Gives the place where the target begins in one of the parts."""
        text, (message, start, stop) = trace.text, trace.parts[index]
        if prompt.strip() or self.header:
            start = _skip_space(text, start)
        if message and _speaks_first(trace.parts, index):  # The part may begin with BOS or a default system prompt.
            if self.role_header and (found := text.find(self.role_header, start, stop)) >= 0:
                start = found
            elif (found := text.rfind(str(message["content"]).strip(), start, stop)) >= 0:
                return found
        shared = measure_common_prefix(prompt, text, start, stop)
        opened = prompt.find(self.block.opener) if self.block else -1
        if self.block and 0 <= opened < shared:
            return _skip_block_prefill(self.block, prompt[opened:], text, start + opened, stop)
        if shared < len(prompt) and prompt.strip() and (spaced := _compile_spaced(prompt).match(text, start, stop)):
            return spaced.end()
        if self.role_header in prompt[:shared] and (shared == len(prompt) > 0 or prompt[:shared].strip()):
            return start + shared
        # Some print the header after a tool's result, where they prompt for none.
        for header in (self.header, self.role_header):
            for at in (start + shared, start):
                if header and text.startswith(header, at, stop):
                    return at + len(header)
        if prompt[:shared].strip():
            return start + shared
        if prompt.strip() and opened != 0 and not _follows(trace.parts, index):
            raise refuse_targets(f"an assistant's turn does not begin as the generation prompt {prompt!r} does")
        return trace.parts[index].start

    def _find_end(self, trace: Trace, index: int, start: int, stop: int) -> tuple[int, str]:
        """Gives the end of the stop token of `text[start:stop]`; or, if it has none, where to add which."""
        (text, parts, _), stops, end = trace, self.stops, stop
        while end > start and text[end - 1].isspace():
            end -= 1
        if text.endswith(stops.tokens, start, end):
            if self.template.has_tags:
                return stop, ""
            is_before_eos = index == len(parts) - 2 and text[stop:].strip() == stops.eos != ""
            return len(text.rstrip()) if is_before_eos else end, ""  # Phi prints its EOS after the loop.
        message, _, part_stop = parts[index]
        later = trace.tagged[bisect_left(trace.tagged, (stop,)) : bisect_left(trace.tagged, (part_stop,))]
        if any(text[slice(*tag)].strip() for tag in later):
            return stop, ""  # More tags follow in the same turn.
        following = _skip_space(text, stop)
        for token in stops.tokens:
            if text.startswith(token, following):
                return following + len(token), ""
        if message and stop < part_stop:  # The tags leave out the end of the turn.
            return self._find_end(trace, index, start, part_stop)
        after = parts[index + 1].message if index + 1 < len(parts) else None
        if after and after["role"] == "assistant" and self.header and not text.startswith(self.role_header, following):
            return stop, ""  # The next message goes on with the same turn.
        is_answered = index > 1 and parts[index - 2].message is message  # Its calls' results were printed inside it.
        if message and "tool_calls" in message and stops.after_call != stops.after_answer and not is_answered:
            return stop, stops.after_call
        return stop - len(stops.gap) * text.endswith(stops.gap, start, stop), stops.after_answer


def refuse_targets(cause: str) -> BadRow:
    return BadRow(f"cannot find the targets of the chat template: {cause}", NO_TARGETS_REMEDY, kind="unclear_targets")


def _find_answers(parts: list[Part]) -> Iterator[tuple[int, int, int]]:
    """Yields the index, start and stop of each part that is the assistant's."""
    for index, (message, start, stop) in enumerate(parts):
        if message is not None and message["role"] == "assistant":
            yield index, start, stop


def _find_tagged(trace: Trace) -> Iterator[tuple[int, int, int]]:
    """Yields the start and stop of what each pair of tags encloses, after the index of the part that it begins in."""
    index = 0
    for start, stop in trace.tagged:
        if stop > start:
            while trace.parts[index].stop <= start:
                index += 1
            yield index, start, stop


def _speaks_first(parts: list[Part], index: int) -> bool:
    return all(part.message is None or part.message["role"] in _SYSTEM_ROLES for part in islice(parts, index))


def _include_reasoning(block: ReasoningBlock | None, text: str, begins: int, start: int) -> int:
    """Moves the `start` of a tagged target back over any reasoning before it, in the turn that `begins` there."""
    opened = text.find(block.opener, begins, start) if block else -1
    if block and opened >= 0 and text[opened + len(block.opener) : start].partition(block.closer)[0].strip():
        return opened + len(block.prefill) * text.startswith(block.prefill, opened)
    return start


def _skip_space(text: str, start: int) -> int:
    while text[start : start + 1].isspace():
        start += 1
    return start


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
            return self._render(self._select_context(message))
        if (prompt := self._kept.get(self._key)) is None:
            if len(self._kept) >= MAX_PROMPTS:
                self._kept.clear()
            prompt = self._kept[self._key] = self._render([dict(_ANY_QUESTION)])
        return prompt

    def _select_context(self, message: Json) -> list[Json]:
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
            raise refuse_targets("it rewrites the messages, so their generation prompts cannot be told")
        return [*self._system, *(self._recent or [dict(_ANY_QUESTION)])]

    def _render(self, messages: list[Json]) -> str:
        return extract_prompt(self._template.render(messages, self._conversation.variables, prompt=True))


def extract_prompt(trace: Trace) -> str:
    """All that follows the last message. It is empty where a template prints the prompt as part of the question."""
    prompt = trace.text[trace.parts[-1].start :] if trace.parts and trace.parts[-1].message is None else ""
    return prompt.lstrip() or prompt  # The white space between turns may be printed with either.


@lru_cache(MAX_PROMPTS)
def _unit_ends(prompt: str) -> list[int]:
    return [unit.end() for unit in _UNIT.finditer(prompt)]


@lru_cache(MAX_PROMPTS)
def _compile_spaced(prompt: str) -> re.Pattern[str]:
    """Compiles a pattern for `prompt` with any white space in the place of its own."""
    return re.compile(r"\s*".join(map(re.escape, prompt.split())))


def strip_brackets(marker: str) -> str:
    """What `<think>` and `</think>` have in common."""
    return marker.strip("<|/>[]")


def measure_common_prefix(prompt: str, text: str, start: int, stop: int) -> int:
    """How much of `prompt` begins `text[start:stop]`, by markers and words: none of `<think>` in `<table>`."""
    if text.startswith(prompt, start, stop):
        return len(prompt)
    return max((end for end in _unit_ends(prompt) if text.startswith(prompt[:end], start, stop)), default=0)


def _skip_block_prefill(block: ReasoningBlock, prefill: str, text: str, start: int, stop: int) -> int:
    """Where the target begins, if both the turn at `start` and the end of its prompt open a block of reasoning.

    prefill             turn                        target
    <think>\\n           <think>\\nHm.\\n</think>Yes.   Hm.\\n</think>Yes.
    <think>\\n           <think>\\n\\n</think>Yes.      </think>Yes.             The two newlines are one token.
    <think></think>     <think></think>Yes.         Yes.
    <think></think>     <think>Hm.</think>Yes.      <think>Hm.</think>Yes.   As after a prompt that allows reasoning.
    <think>\\n           <think></think>Yes.         <think></think>Yes.      The turn does not continue this prompt.
    """
    closed = text.find(block.closer, start, stop)
    if text.startswith(prefill, start, stop):
        end = start + len(prefill)
        return closed if prefill[-1].isspace() and text[end : max(closed, 0)].isspace() else end
    if text[start + len(block.opener) : max(closed, 0)].strip():
        return start + len(block.prefill) * text.startswith(block.prefill, start, stop)
    if block.is_filled_in and closed >= 0 and block.closer in prefill:
        return closed + measure_common_prefix(prefill[prefill.index(block.closer) :], text, closed, stop)
    return start

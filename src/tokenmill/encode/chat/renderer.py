"""From a row to marked text: the conversation as its template prints it, with its targets marked.

The marks are two bytes that UTF-8 never uses, so no row can hold them. `EDGE` stands before and after each target, and
`AS_TEXT` after the first character of each special token's spelling that must stay text.
"""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

import orjson
from jinja2 import TemplateError, TemplateSyntaxError

from tokenmill.corpus.options import BadRow
from tokenmill.encode.chat.habits import Habits, finder_of, habits_of, left_out, probe, turn_markers
from tokenmill.encode.chat.rows import COLUMNS, Conversation, conversation_of
from tokenmill.encode.chat.spellings import FLAG, Spellings
from tokenmill.encode.chat.targets import TargetFinder, Turn
from tokenmill.encode.chat.tracing import TracedTemplate
from tokenmill.encode.chat.verify import fault_of
from tokenmill.errors import TokenmillError
from tokenmill.types import Json

EDGE, AS_TEXT = b"\xff", b"\xfe"
LOSSES = ("assistant", "last", "all")
DEFAULT, WITH_TOOLS = "default", "tool_use"  # The names of a model's templates.

_learning = threading.Lock()


class Learned(NamedTuple):
    """A template, and what the probes showed."""

    habits: Habits
    finder: TargetFinder


@dataclass(frozen=True)
class Renderer:
    """Thread-safe, and it pickles."""

    columns = COLUMNS

    templates: Mapping[str, str]  # By name.
    tokens: Json  # `bos_token` and its kin.
    date: str  # The day that templates take for today, in ISO form.
    loss: str = "assistant"
    guarded: tuple[str, ...] = ()  # The tokens whose spellings in a row stay text.
    refused: tuple[str, ...] = ()  # Those of them for which this tokenizer cannot do that.
    _made: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __getstate__(self) -> Json:
        return vars(self) | {"_made": {}}

    def __call__(self, row: Any, column: str | None = None) -> bytes:
        """A null row, or one without messages, is an empty document."""
        if row is None:
            return b""
        conversation = conversation_of(row, column)
        if not conversation.messages:
            return b""
        with_tools = WITH_TOOLS in self.templates and conversation.variables.get("tools") is not None
        habits, finder = self.learned(WITH_TOOLS if with_tools else DEFAULT)
        is_flagged = bool(self.guarded) and self._holds_spelling(conversation)
        if is_flagged:
            conversation = self._flagged(conversation)
        conversation = habits.adapted(conversation)
        try:
            trace = habits.template.render(conversation.messages, conversation.variables)
            turns = None if self.loss == "all" else finder.turns(conversation, trace)
        except (BadRow, MemoryError):
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template rejects it ({_reason(error)})") from None
        text = trace.text
        edges = [0, len(text)] if turns is None else self._edges(conversation, turns)
        try:
            pieces = [text[start:stop].encode() for start, stop in pairwise([0, *edges, len(text)])]
        except UnicodeEncodeError as error:
            raise BadRow(f"the text holds a lone surrogate (U+{ord(error.object[error.start]):04X})") from None
        marked = EDGE.join(pieces) if text else b""
        return marked.replace(FLAG.encode(), AS_TEXT) if is_flagged else marked

    def learned(self, name: str) -> Learned:
        """Compiles and verifies a template, the first time that it is asked for."""
        if name not in self._made:
            with _learning:
                self._made[name] = self._made.get(name) or self._learn(name)
        learned: Learned = self._made[name]
        return learned

    @property
    def prints_date(self) -> bool:
        return any(self.learned(name).habits.template.prints_date for name in self.templates)

    @property
    def turn_markers(self) -> str:
        return " ".join(turn_markers(self.learned(name).habits) for name in self.templates)

    def notices(self) -> Iterator[str]:
        """What a user should know of these templates."""
        for name in self.templates:
            habits, finder = self.learned(name)
            missing = [what for what in left_out(habits) if name == WITH_TOOLS or not self._has_own_for(what)]
            if missing:
                yield f"{_called(name)} leaves out {', '.join(missing)}, if a row has any"
            if self.loss != "all" and _skips_reasoning(habits, finder):
                yield (
                    f"the generation prompt of {_called(name)} rules reasoning out, so reasoning is a target only in "
                    'rows with "chat_template_kwargs": {"enable_thinking": true}'
                )
            if not finder.closes_turns:
                yield f"{_called(name)} prints no token to end the last turn, so the model is not taught to stop there"

    def _has_own_for(self, what: str) -> bool:
        return WITH_TOOLS in self.templates and what.startswith("tool")

    def _learn(self, name: str) -> Learned:
        remedy = "pass another with --chat-template"
        try:
            template = TracedTemplate(self.templates[name], datetime.fromisoformat(self.date))
        except (TemplateError, SyntaxError, RecursionError) as error:
            line = f", line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise TokenmillError(f"{_called(name)}{line}: not valid Jinja ({_reason(error)}); {remedy}") from None
        habits = habits_of(template, self.tokens, for_tools=name == WITH_TOOLS)
        if fault := _fault_in_printing(habits):
            raise TokenmillError(f"{_called(name)} {fault}; {remedy}")
        finder = finder_of(habits)
        if self.loss != "all" and (fault := fault_of(habits, finder)):
            raise TokenmillError(
                f"cannot find the targets of {_called(name)}: {fault}; "
                "give --chat-template a copy with {% generation %} tags round the assistant's turns, or use --loss all"
            )
        return Learned(habits, finder)

    def _edges(self, conversation: Conversation, turns: list[Turn]) -> list[int]:
        """Where the targets start and stop, in the turns that are trained on."""
        answers = [(at, message) for at, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        first = max(conversation.context, answers[-1][0] if answers and self.loss == "last" else 0)
        wanted = [at >= first and message.get("weight") != 0 for at, message in answers]
        if not all(wanted):
            by_identity = {id(message): is_wanted for (_, message), is_wanted in zip(answers, wanted, strict=True)}
            if all(id(turn.message) in by_identity for turn in turns):
                wanted = [by_identity[id(turn.message)] for turn in turns]
            elif len(turns) != len(answers):
                raise BadRow("the template joins some of the assistant's messages, and only some are to be trained on")
            turns = [turn for turn, is_wanted in zip(turns, wanted, strict=True) if is_wanted]
        return [edge for turn in turns for span in turn.spans if span[1] > span[0] for edge in span]

    def _spellings(self, name: str, tokens: tuple[str, ...]) -> Spellings:
        spellings: Spellings = self._made.get(name) or self._made.setdefault(name, Spellings(tokens))
        return spellings

    def _holds_spelling(self, conversation: Conversation) -> bool:
        """Joins any parts of a message that spell a token only together."""
        spellings = self._spellings("(guarded)", self.guarded)
        for message in conversation.messages:
            if type(parts := message.get("content")) is list and len(parts) > 1:
                _join_if_spelled(message, parts, spellings)
        try:
            return spellings.may_be_in(orjson.dumps(conversation[:2]))
        except TypeError:  # Such as an integer of more than 64 bits.
            return True

    def _flagged(self, conversation: Conversation) -> Conversation:
        messages, variables, context = conversation
        if self.refused and self._spellings("(refused)", self.refused).flagged(both := [messages, variables]) != both:
            cause = (
                "it spells a special token, which this tokenizer finds only after normalising, so it cannot stay text"
            )
            raise BadRow(cause, "pass --parse-special")
        try:
            flagged = self._spellings("(guarded)", self.guarded).flagged
            return Conversation(flagged(messages), flagged(variables), context)
        except RecursionError:
            raise BadRow("it is nested too deeply") from None


def _join_if_spelled(message: Json, parts: list[Any], spellings: Spellings) -> None:
    texts = [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
    if any(map(spellings.are_in, ("".join(texts), "".join(map(str.strip, texts))))):
        others = [part for part in parts if not (isinstance(part, dict) and isinstance(part.get("text"), str))]
        message["content"] = [*others, {"type": "text", "text": "".join(texts)}]


def _fault_in_printing(habits: Habits) -> str | None:
    try:
        text = habits.template.render(*habits.adapted(probe("user assistant"))[:2]).text
    except Exception as error:
        return f"fails on a plain question and answer ({_reason(error)})"
    return None if "Zq0user" in text and "Zq1assistant" in text else "does not print a plain question and answer"


def _skips_reasoning(habits: Habits, finder: TargetFinder) -> bool:
    conversation = habits.adapted(probe("user thought"))
    if (trace := habits.render(conversation)) is None or (at := trace.text.find("Zq1reasoning")) < 0:
        return False
    return not any(start <= at < stop for turn in finder.turns(conversation, trace) for start, stop in turn.spans)


def _called(name: str) -> str:
    return "the chat template" if name == DEFAULT else f"the chat template {name!r}"


def _reason(error: BaseException) -> str:
    text = " ".join(str(error).replace(FLAG, "").split())[:300]
    return text if isinstance(error, TemplateError) else f"{type(error).__name__}: {text}"

"""From a row to marked text: the conversation as its template prints it, with its targets marked.

The marks are bytes that UTF-8 never uses, so no row can hold them. `EDGE` stands before and after each target, and
`AS_TEXT` after the first character of each special token that must stay text. After the text, each `COUNT`
is followed by the name of a figure in the statistics, which it raises by one. Last may come `HASH`, and in 16 hex
digits the hash of the messages.

A special token's text inside a row is escaped, to tell it from the same token printed by the template.

Before rendering, a long number goes into each such token in the row, after its first character. Digits come unchanged
through whatever templates do to text: JSON, `repr`, trimming, changes of case. Afterwards the numbers are taken out:

    in the row   Say <|end|>        rendered   <|user|>Say <9018…|end|><|end|>        text   <|user|>Say <|end|><|end|>
                                                                                                        ^ stays text
"""

import json
import pickle
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import orjson
import xxhash
from jinja2 import TemplateError, TemplateSyntaxError

from tokenmill.chat.checking import PLACEHOLDERS, RowChecker
from tokenmill.chat.messages import WEIGHT
from tokenmill.chat.probes import TOOL, describe_form, probe
from tokenmill.chat.rows import COLUMNS, Conversation, read_conversation
from tokenmill.chat.targets import Target, TargetFinder, refuse_targets
from tokenmill.chat.tracing import TracedTemplate
from tokenmill.chat.traits import TemplateTraits, infer_traits, make_finder, turn_markers
from tokenmill.chat.verify import verify_targets
from tokenmill.corpus.options import BadRow
from tokenmill.errors import TokenmillError
from tokenmill.text.statistics import ADDED_STOPS, DROPPED_REASONING, SKIPPED_FOR
from tokenmill.types import Json

ESCAPE = (
    "9018273645546372810110"  # Its first digit occurs once, so no text before or after it can make it start elsewhere.
)

EDGE, AS_TEXT, COUNT = b"\xff", b"\xfe", b"\xfd"
HASH = COUNT + b"#"
LOSSES = ("assistant", "last", "all")
DEFAULT, WITH_TOOLS = "default", "tool_use"  # The names of a model's templates.

_ANOTHER = "pass another with --chat-template"
_VARIABLES: list[Json] = [{}, {"enable_thinking": True}, {"enable_thinking": False}]  # Each may add a prompt.
_VARIABLES += [{name: value} for name, value in PLACEHOLDERS.items()]
_EXCHANGE_BYTES = 80  # A probe's question and answer, as JSON.

_analysis_lock = threading.Lock()


class TokenEscaper:
    """Finds and escapes the text of some tokens in JSON data. Thread-safe."""

    def __init__(self, tokens: Collection[str]) -> None:
        # The row may hold the number itself, which is then escaped like a token, and so comes back whole.
        self._starts = re.compile(f"(?={_build_trie_pattern([*tokens, ESCAPE])}).", re.DOTALL)
        self._find = re.compile(_build_trie_pattern(tokens) if tokens else "(?!)").search
        # `re` is fast only where all alternatives begin alike, so each first byte gets a search of its own.
        escaped = sorted(orjson.dumps(token)[1:-1].decode("latin-1") for token in tokens)
        groups = [
            (first, _build_trie_pattern(list(group))) for first, group in groupby(escaped, key=lambda token: token[0])
        ]
        self._searches = [(ord(first), re.compile(pattern.encode("latin-1")).search) for first, pattern in groups]

    def may_be_in(self, row_json: bytes) -> bool:
        """A search starts at its first byte, which `find` reaches far sooner."""
        return any((at := row_json.find(first)) >= 0 and search(row_json, at) for first, search in self._searches)

    def are_in(self, text: str) -> bool:
        return self._find(text) is not None

    def escape(self, value: Any) -> Any:
        """A copy of `value`, with the number in each token: in keys too, which templates print in tool calls."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value


def _build_trie_pattern(tokens: Collection[str]) -> str:
    """A pattern in the shape of a trie, such as `<(?:s>|/s>)`, so that a thousand tokens cost no more than two."""
    if len(tokens) == 1:
        return re.escape(*tokens)
    if "" in tokens:
        return ""
    groups = groupby(sorted(set(tokens)), key=lambda token: token[0])
    branches = [re.escape(first) + _build_trie_pattern([token[1:] for token in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


class AnalyzedTemplate(NamedTuple):
    """A template, and what the probes showed."""

    traits: TemplateTraits
    finder: TargetFinder
    checker: RowChecker


@dataclass(frozen=True)
class Renderer:
    """Thread-safe, and it pickles."""

    columns = COLUMNS

    templates: Mapping[str, str]  # By name.
    tokens: Json  # `bos_token` and its kin.
    date: str  # The day that templates take for today, in ISO form.
    loss: str = "assistant"
    arguments: Json = field(default_factory=dict)  # The user's, for all rows.
    added: tuple[str, ...] = ()  # The added tokens that the templates contain.
    guarded: tuple[str, ...] = ()  # The tokens that stay text in a row.
    refused: tuple[str, ...] = ()  # Those of them for which this tokenizer cannot do that.
    hashes: bool = False  # Whether marked text ends with a hash, which a store needs.
    _cache: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_renderer, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps({each.name: getattr(self, each.name) for each in fields(self) if each.init})

    @cached_property
    def growth(self) -> tuple[float, int]:
        """Measured on probes: from what one more exchange adds, and from the longest text round a short one.

        The factor is 1 less than for such tiny turns, or every batch of ordinary ones would be half empty.
        """
        per_byte, per_row = 1.0, 0
        for traits in (self.analyze(name).traits for name in self.templates):
            for variables in _VARIABLES:
                one, two = (len(traits.trace("user assistant " * n, **variables).text.encode()) for n in (1, 2))
                per_byte, per_row = max(per_byte, (two - one) / _EXCHANGE_BYTES - 1), max(per_row, one)
        return per_byte, per_row + len(HASH) + 16

    def __call__(self, row: Any, columns: Sequence[str] = ()) -> bytes:
        """A null row, or one without messages, is an empty document."""
        if row is None:
            return b""
        conversation = read_conversation(row, columns)
        if not conversation.messages:
            return b""
        ending = HASH + hash_messages(conversation.messages) if self.hashes else b""
        with_tools = WITH_TOOLS in self.templates and "tools" in conversation.variables
        traits, finder, checker = self.analyze(WITH_TOOLS if with_tools else DEFAULT)
        script = describe_form(traits.normalize(conversation.messages))
        conversation = traits.adapt(conversation)
        if is_escaped := bool(self.guarded) and self._needs_escaping(conversation):
            conversation = self._escape(conversation)
        try:
            trace = traits.template.render(conversation.messages, conversation.variables)
            dropped = checker.check(script, conversation, trace)
            targets = finder.find(conversation, trace, with_headers=self.loss == "all")
        except (BadRow, MemoryError):
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template rejects it ({_describe_error(error)})", kind="template_error") from None
        marked = self._mark(trace.text, self._choose(conversation, targets))
        marked = marked.replace(ESCAPE.encode(), AS_TEXT) if is_escaped else marked
        return marked + (COUNT + DROPPED_REASONING.encode()) * dropped + ending

    def skip(self, bad: BadRow) -> bytes:
        """Gives what stands for a bad row: no text, and a count for its cause."""
        return COUNT + f"{SKIPPED_FOR}{bad.kind}".encode()

    def analyze(self, name: str) -> AnalyzedTemplate:
        """Compiles and verifies a template, the first time that it is asked for."""
        if name not in self._cache:
            with _analysis_lock:
                self._cache[name] = self._cache.get(name) or self._analyze(name)
        analyzed: AnalyzedTemplate = self._cache[name]
        return analyzed

    @property
    def prints_date(self) -> bool:
        return any(self.analyze(name).traits.template.prints_date for name in self.templates)

    @property
    def turn_markers(self) -> str:
        return " ".join(turn_markers(self.analyze(name).traits) for name in self.templates)

    def _analyze(self, name: str) -> AnalyzedTemplate:
        defaults = self.tokens | self.arguments
        # The template for tools gets only rows with tools, and so must its probes. Others may fail without a list.
        for tools in [[TOOL]] if name == WITH_TOOLS else (None, []):
            traits = infer_traits(self._compile(name, defaults | {"tools": tools}))
            if not (fault := _find_print_error(traits)):
                break
        if fault:
            raise TokenmillError(f"{_describe_template(name)} {fault}; {_ANOTHER}")
        if "<think>" in self.guarded:  # In the content it would stay text.
            traits = replace(traits, reasoning_is_inline=False)
        finder = make_finder(traits, str(defaults.get("eos_token") or ""), self.added)
        if self.loss == "all":
            return AnalyzedTemplate(traits, finder, RowChecker(traits, None))
        try:  # Other forms of conversation are verified when a row has them.
            for conversation in map(traits.adapt, map(probe, ("user assistant", "user assistant user assistant"))):
                if trace := traits.render(conversation):
                    verify_targets(traits, finder, conversation, trace)
        except BadRow as bad:
            raise TokenmillError(f"{bad.cause}; {bad.remedy.replace(', use', ', or use')}") from None
        if not finder.stops.after_answer:
            raise TokenmillError(
                f"{_describe_template(name)} prints no token to end a turn, and the tokenizer names no EOS to add, "
                "so a model would never learn to stop; name one with --template-arg eos_token=TOKEN"
            )
        return AnalyzedTemplate(traits, finder, RowChecker(traits, finder))

    def _compile(self, name: str, defaults: Json) -> TracedTemplate:
        try:
            return TracedTemplate(self.templates[name], datetime.fromisoformat(self.date), defaults)
        except (TemplateError, SyntaxError, RecursionError) as error:
            line = f", line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise TokenmillError(
                f"{_describe_template(name)}{line}: not valid Jinja ({_describe_error(error)}); {_ANOTHER}"
            ) from None

    def _choose(self, conversation: Conversation, targets: list[Target]) -> list[Target]:
        """Keeps the targets of the turns that are trained on."""
        messages, _, context = conversation
        is_weighted = False
        for number, message in enumerate(messages):
            if WEIGHT in message:
                is_weighted = True
                self._require_obeyed(number, message)
        if self.loss == "all" or not (is_weighted or context or self.loss == "last"):
            return targets
        answers = [(at, message) for at, message in enumerate(messages) if message["role"] == "assistant"]
        first = max(context, answers[-1][0] if answers and self.loss == "last" else 0)
        wanted = {id(message): at >= first and message.get(WEIGHT) != 0 for at, message in answers}
        if all(wanted.values()):
            return targets
        if all(id(target.message) in wanted for target in targets):
            return [target for target in targets if wanted[id(target.message)]]
        turns = [list(turn) for _, turn in groupby(targets, lambda target: id(target.message or target))]
        if len(turns) != len(answers):
            raise refuse_targets("it joins some of the assistant's messages, and only some are to be trained on")
        return [target for turn, is_wanted in zip(turns, wanted.values(), strict=True) if is_wanted for target in turn]

    def _require_obeyed(self, number: int, message: Json) -> None:
        """Refuses a mark for training that goes against `loss`, where that cannot give way."""
        role, called = message["role"], f"message {number + 1} ({message['role']})"
        if self.loss == "all" and role == "assistant" and not message[WEIGHT]:
            raise BadRow(f"{called} is marked not to be trained on", "leave out --loss all", kind="train_flag")
        if self.loss != "all" and role != "assistant" and message[WEIGHT]:
            cause = f"{called} is marked to be trained on, and only the assistant's can be"
            raise BadRow(cause, "remove that mark, use --loss all", kind="train_flag")

    def _mark(self, text: str, targets: list[Target]) -> bytes:
        pieces: list[str] = []
        done = added = 0
        for _, start, stop, token in targets:
            if stop > start or token:
                pieces += (text[done:start], text[start:stop] + token)
                done, added = stop, added + bool(token)
        pieces.append(text[done:])
        if self.loss == "all" and text:
            pieces = ["", "".join(pieces), ""]
        try:
            return EDGE.join(map(str.encode, pieces)) + (COUNT + ADDED_STOPS.encode()) * added
        except UnicodeEncodeError as error:
            raise BadRow(f"the text holds a lone surrogate (U+{ord(error.object[error.start]):04X})") from None

    def _get_escaper(self, name: str, tokens: tuple[str, ...]) -> TokenEscaper:
        escaper: TokenEscaper = self._cache.get(name) or self._cache.setdefault(name, TokenEscaper(tokens))
        return escaper

    def _needs_escaping(self, conversation: Conversation) -> bool:
        """Joins any parts of a message that form a token only together."""
        escaper = self._get_escaper("(guarded)", self.guarded)
        for message in conversation.messages:
            if type(parts := message.get("content")) is list and len(parts) > 1:
                _join_split_token(message, parts, escaper)
        try:
            return escaper.may_be_in(orjson.dumps(conversation[:2]))
        except TypeError:  # Such as an integer of more than 64 bits.
            return True

    def _escape(self, conversation: Conversation) -> Conversation:
        messages, variables, context = conversation
        if self.refused and self._get_escaper("(refused)", self.refused).escape(both := [messages, variables]) != both:
            cause = (
                "it spells a special token, which this tokenizer finds only after normalising, so it cannot stay text"
            )
            raise BadRow(cause, "pass --parse-special")
        try:
            escape = self._get_escaper("(guarded)", self.guarded).escape
            return Conversation(escape(messages), escape(variables), context)
        except RecursionError:
            raise BadRow("it is nested too deeply") from None


@lru_cache(4)
def _load_renderer(pickled: bytes) -> Renderer:
    """Each batch brings its renderer to a process, which analyses the templates only once."""
    return Renderer(**pickle.loads(pickled))


def hash_messages(messages: list[Json]) -> bytes:
    """XXH64 of them as compact JSON with sorted keys, in hex. No template has changed them yet."""
    try:
        content = orjson.dumps(messages, option=orjson.OPT_SORT_KEYS)
    except TypeError:  # Such as an integer of more than 64 bits.
        content = json.dumps(messages, sort_keys=True, default=str).encode()
    return xxhash.xxh64_hexdigest(content).encode()


def _join_split_token(message: Json, parts: list[Any], escaper: TokenEscaper) -> None:
    texts = [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
    if any(map(escaper.are_in, ("".join(texts), "".join(map(str.strip, texts))))):
        others = [part for part in parts if not (isinstance(part, dict) and isinstance(part.get("text"), str))]
        message["content"] = [*others, {"type": "text", "text": "".join(texts)}]


def _find_print_error(traits: TemplateTraits) -> str | None:
    try:
        text = traits.template.render(*traits.adapt(probe("user assistant"))[:2]).text
    except Exception as error:
        return f"fails on a plain question and answer ({_describe_error(error)})"
    return None if "Zq0user" in text and "Zq1assistant" in text else "does not print a plain question and answer"


def _describe_template(name: str) -> str:
    return "the chat template" if name == DEFAULT else f"the chat template {name!r}"


def _describe_error(error: BaseException) -> str:
    text = " ".join(str(error).replace(ESCAPE, "").split())[:300]
    return text if isinstance(error, TemplateError) else f"{type(error).__name__}: {text}"

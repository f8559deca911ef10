"""Checks a template's targets on probes, against what can be told without tracing it.

That is: whose words lie inside the targets, and what the template prints when it is asked to prompt for each turn.
"""

from tokenmill.corpus.options import BadRow
from tokenmill.encode.chat.habits import WORD, Habits, probe
from tokenmill.encode.chat.rows import Conversation
from tokenmill.encode.chat.targets import MARKER, TargetFinder, name_of, shared_length
from tokenmill.encode.chat.tracing import Span

_SCRIPTS = (
    "user assistant",
    "system user assistant user assistant user assistant",
    "user assistant user assistant user",
    "user thought user thought",
    "user inline user inline",
    "user call",
    "user call tool assistant user assistant",
    "user plan tool tool call tool thought",
)
_ARGUMENTS: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": True}, {"enable_thinking": False})


def fault_of(habits: Habits, finder: TargetFinder) -> str | None:
    """Why this template's targets cannot be trusted, or None if they can."""
    for script in _SCRIPTS:
        for arguments in _ARGUMENTS:
            try:
                fault = _fault_in(habits, finder, habits.adapted(probe(script, **arguments)))
            except BadRow as bad:
                fault = bad.cause
            if fault:
                return f"in a conversation of the form {script!r}, {fault}"
    return None


def _fault_in(habits: Habits, finder: TargetFinder, conversation: Conversation) -> str | None:
    if (trace := habits.render(conversation)) is None:
        return None  # Such rows will be bad rows.
    text, turns = trace.text, finder.turns(conversation, trace)
    spans = [span for turn in turns for span in turn.spans]
    previous = None
    for word in WORD.finditer(text):
        span = next((span for span in spans if span[0] <= word.start() and word.end() <= span[1]), None)
        if word[2] in ("assistant", "call") and span is None:
            where = "`{% generation %}` tags" if habits.template.has_tags else "loop over the messages"
            return f"the assistant's words are not printed directly inside the template's {where}"
        if word[2] not in ("assistant", "call", "reasoning") and span is not None:
            return f"the {word[2]}'s words are printed as part of the assistant's turn"
        if span and previous and previous[2] in ("user", "tool") and not habits.template.has_tags:
            prompted = habits.render(conversation._replace(messages=conversation.messages[: int(word[1])]), prompt=True)
            prompt, printed = prompted.text.partition(previous[0])[2] if prompted else "", text[previous.end() :]
            if prompted and not _starts_after(finder, prompt, printed, span[0] - previous.end(), previous[2]):
                return f"the turn does not begin where the generation prompt {prompt[-60:]!r} ends"
        previous = word
    return None if habits.template.has_tags else _fault_at_end(text, spans, finder)


def _starts_after(finder: TargetFinder, prompt: str, printed: str, start: int, role: str) -> bool:
    """Whether `start` is where `prompt` ends in `printed`. Both run from the end of the last message, one of `role`."""
    shared = shared_length(prompt, printed, 0, len(printed))
    if shared == len(prompt):
        return start >= shared and printed[shared:start].strip() in ("", finder.header.strip())
    # They may part only at a marker of reasoning, or after it, and never inside the header before it.
    opened = prompt.find(finder.block.opener, 0, shared) if finder.block else -1
    if opened >= 0:
        return start >= opened
    skipped = printed[shared:start]
    if role == "tool" and start >= shared and skipped in ("", finder.header):
        return True  # Several templates print a turn that goes on after a result otherwise than they prompt for it.
    names = list(map(name_of, MARKER.findall(rest := prompt[shared:].lstrip())))
    opens_block = bool(MARKER.match(rest)) and ("think" in names[0].lower() or names[0] in names[1:])
    return opens_block and start >= shared and (not skipped or bool(MARKER.fullmatch(skipped)))


def _fault_at_end(text: str, spans: list[Span], finder: TargetFinder) -> str | None:
    """A template may print the next question's header with the answer, and then nothing shows where a turn ends."""
    question = next(word for word in WORD.finditer(text) if word[2] == "user")
    header = MARKER.findall(text, 0, question.start())[-1:]
    for start, stop in spans:
        after = MARKER.findall(WORD.split(text[start:stop])[-1])
        following = WORD.search(text, stop)
        is_bare = following is not None and following[2] == "user" and not MARKER.search(text, stop, following.start())
        if finder.closes_turns and is_bare and len(after) > 1 and after[-1:] == header:
            return "the next question's header is printed as part of the assistant's turn"
    return None

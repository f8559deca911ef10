"""Checks a template's targets on a probe, against what can be told without tracing it.

That is: whose words lie inside the targets, and what the template prints when it is asked to prompt for each turn.
"""

import re
from bisect import bisect_right

from tokenmill.chat.probes import WORD
from tokenmill.chat.rows import Conversation
from tokenmill.chat.targets import (
    MARKER,
    Target,
    TargetFinder,
    measure_common_prefix,
    refuse_targets,
    strip_brackets,
)
from tokenmill.chat.tracing import Trace
from tokenmill.chat.traits import TemplateTraits

_ASSISTANTS_WORDS = ("assistant", "call", "reasoning")


def verify_targets(traits: TemplateTraits, finder: TargetFinder, conversation: Conversation, trace: Trace) -> None:
    """Raises `BadRow` if the targets of a rendered probe cannot be trusted."""
    text, targets, has_tags = trace.text, finder.find(conversation, trace), traits.template.has_tags
    starts, previous, seen = [target.start for target in targets], None, set()
    for word in WORD.finditer(text):
        at = bisect_right(starts, word.start()) - 1
        target = targets[at] if at >= 0 and word.end() <= targets[at].stop else None
        if word[2] in _ASSISTANTS_WORDS and target is None:
            where = "`{% generation %}` tags" if has_tags else "loop over the messages"
            raise refuse_targets(f"the assistant's words are not printed directly inside the template's {where}")
        if word[2] not in _ASSISTANTS_WORDS and target:
            raise refuse_targets(f"the {word[2]}'s words are printed as part of the assistant's turn")
        if target and previous and previous[2] in ("user", "tool") and not has_tags:
            # Each kind of transition is prompted for once, or a long conversation would take quadratic time.
            transition = text[previous.end() : target.start], text[target.start : word.start()]
            if transition not in seen and int(previous[1]) + 1 == int(word[1]):
                seen.add(transition)
                _verify_start(traits, finder, conversation, previous, *transition)
                if len(MARKER.sub("", transition[1]).split()) > 2 and text.endswith(transition[1], 0, previous.start()):
                    raise refuse_targets("the words that introduce a question are printed in the assistant's turn too")
        previous = word
    for _, start, stop, _ in targets:
        if header := _remove_spaces(finder.role_header):
            trained, final = _remove_spaces(text[start:stop]), finder.stops.final
            if trained.startswith(header) or (final and final + header in trained):
                raise refuse_targets("the assistant's header is printed in the middle of its turn")
    if not has_tags:
        _verify_ends(text, targets)


def _verify_start(
    traits: TemplateTraits,
    finder: TargetFinder,
    conversation: Conversation,
    last: re.Match[str],
    skipped: str,
    trained: str,
) -> None:
    """Between the `last` word before a turn and its first, the text is `skipped` and then `trained`."""
    prompted = traits.render(conversation._replace(messages=conversation.messages[: int(last[1]) + 1]), prompt=True)
    if prompted and last[0] in prompted.text:
        prompt = prompted.text.rpartition(last[0])[2]
        if not _starts_after(finder, _remove_spaces(prompt), _remove_spaces(skipped), _remove_spaces(trained), last[2]):
            raise refuse_targets(f"the turn does not begin where the generation prompt {prompt[-60:]!r} ends")


def _remove_spaces(text: str) -> str:
    """Templates often space a prompt otherwise than the turn that it stands for."""
    return "".join(text.split())


def _starts_after(finder: TargetFinder, prompt: str, skipped: str, trained: str, role: str) -> bool:
    """Whether what is `skipped` after a message of `role` is what the template prompts with there."""
    printed, headers = skipped + trained, ("", _remove_spaces(finder.header), _remove_spaces(finder.role_header))
    shared = measure_common_prefix(prompt, printed, 0, len(printed))
    # They may part at a marker of reasoning, or after it, but never inside the header before it.
    opened = prompt.find(finder.block.opener, 0, shared) if finder.block else -1
    if opened >= 0:
        return len(skipped) >= opened
    if printed.startswith(prompt):
        return skipped.startswith(prompt) and skipped[len(prompt) :] in headers
    if len(skipped) < shared:
        return False
    if role == "tool" and skipped[shared:] in headers:
        return True  # Several templates print a turn that goes on after a result otherwise than they prompt for it.
    names = list(map(strip_brackets, MARKER.findall(rest := prompt[shared:])))
    if not names and finder.role_header.endswith("\n") and skipped.endswith(headers[-1]):
        return True  # The prompt goes on with the first words of some reasoning, which the turn does not have.
    opens_block = bool(MARKER.match(rest)) and ("think" in names[0].lower() or names[0] in names[1:])
    return opens_block and (not skipped[shared:] or bool(MARKER.fullmatch(skipped[shared:])))


def _verify_ends(text: str, targets: list[Target]) -> None:
    """A template may print the next question's header with the answer, and then nothing shows where a turn ends."""
    question = next((word for word in WORD.finditer(text) if word[2] == "user"), None)
    header = MARKER.findall(text, 0, question.start())[-1:] if question else []
    for _, start, stop, _ in targets:
        after = MARKER.findall(WORD.split(text[start:stop])[-1])
        following = WORD.search(text, stop)
        is_bare = following is not None and following[2] == "user" and not MARKER.search(text, stop, following.start())
        if is_bare and len(after) > 1 and after[-1:] == header and _is_plain_answer(text[start:stop]):
            raise refuse_targets("the next question's header is printed as part of the assistant's turn")


def _is_plain_answer(text: str) -> bool:
    """A call, or a block of reasoning with no text after it, has markers of its own before the one that ends it."""
    kinds = {kind for _, kind in WORD.findall(text)}
    return "assistant" in kinds and "call" not in kinds

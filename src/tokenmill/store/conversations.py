"""What a job on conversations records in its store, and says at its start."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date

from tokenmill import progress
from tokenmill.chat.options import notices
from tokenmill.chat.renderer import AS_TEXT, COUNT, EDGE, Renderer
from tokenmill.chat.showing import format_example
from tokenmill.corpus.options import BadRow
from tokenmill.errors import TokenmillError
from tokenmill.files.folders import Folder
from tokenmill.spec.spec import Spec
from tokenmill.store.manifest import CHAT_RULES, JOB, MANIFEST, ChatSettings, settings_in, unseal
from tokenmill.text.statistics import ADDED_STOPS, DROPPED_REASONING, SKIPPED_FOR
from tokenmill.tokenizer.folder import CONFIG

_MADE_UP = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "4"}]


def date_for(folder: Folder, overwrite: bool) -> str:
    """Today; or the date of the store that is there, so that reusing, resuming and appending keep to it."""
    for name in (JOB,) if overwrite else (MANIFEST, JOB):
        with suppress(FileNotFoundError, TokenmillError):  # Whatever is wrong with it is said later.
            record = folder.size(name) and unseal(folder.read(name), name)
            if record and (chat := settings_in(record).chat) and chat.date:
                return chat.date
    return date.today().isoformat()


def settings_of(renderer: Renderer) -> ChatSettings:
    """Only what can change an id: a new `pad_token` does not make another store."""
    stops = [renderer.analyze(name).finder.stops for name in renderer.templates]
    read = "".join(renderer.templates.values()) + "eos_token" * any(at.after_answer == at.eos for at in stops)
    tokens = {name: token for name, token in renderer.tokens.items() if name in read}
    day = renderer.date if renderer.prints_date else None
    return ChatSettings(renderer.loss, day, tokens, dict(renderer.templates), renderer.arguments or None, CHAT_RULES)


def replace_template(files: dict[str, bytes], template: str) -> dict[str, bytes]:
    """Gives the files of a tokenizer whose chat template is `template`, to be saved with the trained model."""
    settings = json.loads(files[CONFIG]) | {"chat_template": template}
    return files | {CONFIG: f"{json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False)}\n".encode()}


def describe_figures(statistics: Mapping[str, int]) -> Iterator[str]:
    """Yields a line for each way in which the stored conversations are not simply the rows, as they were printed."""
    causes = {
        name.removeprefix(SKIPPED_FOR): count for name, count in statistics.items() if name.startswith(SKIPPED_FOR)
    }
    if causes:
        causes["unreadable"] = statistics["skipped"] - sum(causes.values())
        listed = ", ".join(f"{cause.replace('_', ' ')} {count:,}" for cause, count in causes.items() if count)
        yield f"skipped {progress.format_count(statistics['skipped'], 'row')}, by cause: {listed}"
    if dropped := statistics.get(DROPPED_REASONING):
        yield (
            f"the chat template left out the reasoning of {progress.format_count(dropped, 'message')}; "
            "to train on it, use a template that prints it, or if this one prints the last turn's, "
            "give each turn a row of its own, with --loss last"
        )
    if added := statistics.get(ADDED_STOPS):
        yield f"added a stop token to {progress.format_count(added, 'turn')}, where the chat template prints none"


def announce(renderer: Renderer, spec: Spec, *, on_cluster: bool) -> Callable[[bytes], None] | None:
    """Says what the probes showed. Gives the function that shows the first conversation, unless workers read that."""
    for notice in notices(renderer, spec):
        progress.note(notice)
    if not on_cluster:
        return _show
    with suppress(BadRow):
        _show(renderer(_MADE_UP))
    return None


def _show(marked: bytes) -> None:
    pieces = marked.partition(COUNT)[0].replace(AS_TEXT, b"").split(EDGE)
    progress.note(format_example([piece.decode() for piece in pieces]))

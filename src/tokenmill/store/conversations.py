"""What a job on conversations records in its store, and says at its start."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date

from tokenmill import progress
from tokenmill.corpus.options import BadRow
from tokenmill.encode.chat.options import notices
from tokenmill.encode.chat.renderer import AS_TEXT, EDGE, Renderer
from tokenmill.encode.chat.showing import example_of
from tokenmill.errors import TokenmillError
from tokenmill.spec.spec import Spec
from tokenmill.storage.folders import Folder
from tokenmill.store.manifest import JOB, MANIFEST, ChatSettings, settings_in, unseal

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
    tokens = {name: token for name, token in renderer.tokens.items() if name in "".join(renderer.templates.values())}
    return ChatSettings(
        renderer.loss, renderer.date if renderer.prints_date else None, tokens, dict(renderer.templates)
    )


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
    progress.note(example_of([piece.decode() for piece in marked.replace(AS_TEXT, b"").split(EDGE)]))

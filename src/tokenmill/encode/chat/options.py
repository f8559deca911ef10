"""From a tokenizer and the options of `tokenize` to the renderer of its conversations."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tokenmill.encode.chat.renderer import DEFAULT, LOSSES, WITH_TOOLS, Renderer
from tokenmill.encode.chat.targets import MARKER
from tokenmill.encode.specials import Parsed
from tokenmill.errors import TokenmillError, UsageError, require_choice
from tokenmill.spec.config import TOKEN_LISTS, Config
from tokenmill.spec.spec import Spec
from tokenmill.types import Json


def renderer_for(spec: Spec, config: Config, template: object, loss: object, parsed: Parsed, date: str) -> Renderer:
    """Raises if the template cannot be used. `parsed` are the special tokens that a message may spell."""
    loss = require_choice("loss", "assistant" if loss is None else loss, LOSSES)
    renderer = Renderer(_templates(config, template), _named_tokens(config), date, loss)
    markers = set(MARKER.findall(renderer.turn_markers))
    if parsed is True:
        return renderer
    # DeepSeek's markers of a turn are added tokens that are not called special, and would forge a turn just as well.
    guarded = [
        at for at in spec.added_tokens if (at.special or at.content in markers) and at.content not in (parsed or ())
    ]
    refused = [token for token in guarded if token.normalized and spec.normalizer is not None]
    return replace(renderer, guarded=tuple(at.content for at in guarded), refused=tuple(at.content for at in refused))


def notices(renderer: Renderer, spec: Spec) -> Iterator[str]:
    """What a user should know before a job starts."""
    yield from renderer.notices()
    markers = [marker for marker in MARKER.findall(renderer.turn_markers) if marker.startswith(("<|", "<｜"))]
    if missing := sorted(set(markers) - spec.added.keys()):
        yield f"the chat template prints {', '.join(missing)}, which this tokenizer has no token for"
    if renderer.prints_date:
        yield f"the chat template may print the date, which is {renderer.date} throughout this store"


def _templates(config: Config, given: object) -> dict[str, str]:
    """`given` is a template's text, the name of one of the tokenizer's own, or a path."""
    own = config.settings.get("chat_template") or {}
    if isinstance(own, list):
        own = {entry.get("name"): entry.get("template") for entry in own if isinstance(entry, dict)}
    own = {
        name: text for name, text in (own if isinstance(own, dict) else {DEFAULT: own}).items() if isinstance(text, str)
    }
    if given is None:
        if DEFAULT not in own:
            others = (
                f", or name one of its own: {', '.join(map(str, own))}"
                if own
                else ", or use the model's instruct version"
            )
            kind = "no default chat template" if own else "no chat template"
            raise UsageError(f"the tokenizer has {kind}; pass a Jinja file with --chat-template{others}")
        return {name: own[name] for name in (DEFAULT, WITH_TOOLS) if name in own}
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"chat_template must be a template's text or a path, not {given!r}")
    if isinstance(given, str) and (given in own or "{{" in given or "{%" in given):
        return {DEFAULT: own.get(given, given)}
    try:
        return {DEFAULT: Path(given).expanduser().read_text(encoding="utf-8-sig")}
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise TokenmillError(
            f"cannot read the chat template {given}: {cause}; give --chat-template a Jinja file"
        ) from None


def _named_tokens(config: Config) -> Json:
    """The variables that transformers gives every template: `bos_token`, and any other setting that names a token."""
    settings = dict(config.settings)
    for key in TOKEN_LISTS:
        settings |= named if isinstance(named := config.settings.get(key), dict) else {}
    roles = (key.removesuffix("_token") for key in settings if key.endswith("_token"))
    return {f"{role}_token": token for role in roles if (token := Config(settings).role(role))}

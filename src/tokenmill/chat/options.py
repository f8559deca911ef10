"""From a tokenizer and the options of `tokenize` to the renderer of its conversations."""

import datetime
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import orjson

from tokenmill import progress
from tokenmill.chat.renderer import DEFAULT, LOSSES, WITH_TOOLS, Renderer
from tokenmill.chat.targets import MARKER
from tokenmill.chat.tracing import PROMPT_SWITCH, ROW_DATA
from tokenmill.encode.framing import Parsed
from tokenmill.errors import TokenmillError, UsageError, require_choice
from tokenmill.spec.definition import TOKEN_LISTS, Config
from tokenmill.spec.spec import Spec
from tokenmill.types import Json

DATE = "date"  # The argument that sets the day for templates that ask for today's.


def make_renderer(
    spec: Spec,
    config: Config,
    template: object,
    loss: object,
    parsed: Parsed,
    date: str,
    arguments: object = None,
    *,
    hashes: bool = False,
) -> Renderer:
    """Raises if the template cannot be used. `parsed` are the special tokens that a message may hold."""
    loss = require_choice("loss", "assistant" if loss is None else loss, LOSSES)
    templates, given = _read_templates(config, template), _check_arguments(arguments)
    source = "".join(templates.values())
    if "strftime_now" in source and DATE in given:
        date = _check_date(given.pop(DATE))
    added = tuple(token for token in spec.added if token in source and token.strip())
    renderer = Renderer(templates, _collect_named_tokens(config), date, loss, given, added, hashes=hashes)
    read = {"eos_token"}.union(*(renderer.analyze(name).traits.template.names for name in templates))
    if unread := sorted(given.keys() - read):
        raise UsageError(f"the chat template reads no argument called {unread[0]!r}; correct that --template-arg")
    markers = set(MARKER.findall(renderer.turn_markers))
    if parsed is True:
        return renderer
    # DeepSeek's markers of a turn are added tokens that are not called special, and would forge a turn just as well.
    guarded = [
        at for at in spec.added_tokens if (at.special or at.content in markers) and at.content not in (parsed or ())
    ]
    refused = [token for token in guarded if token.normalized and spec.normalizer is not None]
    return replace(renderer, guarded=tuple(at.content for at in guarded), refused=tuple(at.content for at in refused))


def adopt_template(spec: Spec, config: Config, template: object) -> Config:
    """Gives a tokenizer's configuration with another chat template, once that is seen to work with it."""
    renderer = make_renderer(spec, config, template, "all", True, datetime.date.today().isoformat())
    for notice in _note_missing_tokens(renderer.turn_markers, spec):
        progress.note(notice)
    if (stops := renderer.analyze(DEFAULT).finder.stops).after_answer != stops.eos:
        progress.note(f"turns end with {stops.after_answer}, which is not the EOS, so have generation stop at it too")
    return config | {"chat_template": renderer.templates[DEFAULT]}


def notices(renderer: Renderer, spec: Spec) -> Iterator[str]:
    """What a user should know before a job starts."""
    every_row = renderer.analyze(DEFAULT).traits.trace("user assistant").text  # No row need have any other role.
    yield from _note_missing_tokens(every_row, spec)
    if renderer.prints_date:
        yield f"the chat template may print the date, which is {renderer.date} throughout this store"


def _note_missing_tokens(printed: str, spec: Spec) -> Iterator[str]:
    markers = [marker for marker in MARKER.findall(printed) if marker.startswith(("<|", "<｜"))]
    if missing := sorted(set(markers) - spec.added.keys()):
        yield (
            f"the chat template prints {', '.join(missing)}, which this tokenizer has no token for; "
            "`tokenmill extend --special` adds tokens"
        )


def _check_arguments(arguments: object) -> Json:
    """Gives a copy that is plain JSON data, since a template may call the methods of whatever it is given."""
    try:
        copy = orjson.loads(orjson.dumps({} if arguments is None else arguments))
    except TypeError:
        copy = None
    if not isinstance(copy, dict):
        raise UsageError(f"template_args must be a dict of JSON data, not {arguments!r:.60}")
    if taken := sorted(copy.keys() & {*ROW_DATA, PROMPT_SWITCH}):
        raise UsageError(f"--template-arg cannot set {taken[0]}; a template gets {', '.join(ROW_DATA)} from each row")
    return copy


def _check_date(given: object) -> str:
    try:
        return datetime.date.fromisoformat(str(given)).isoformat()
    except ValueError:
        raise UsageError(f"the template argument {DATE} must be a day such as 2025-01-31, not {given!r}") from None


def _read_templates(config: Config, given: object) -> dict[str, str]:
    """`given` is a template's text, the name of one of the tokenizer's own, a path, or None for the default."""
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


def _collect_named_tokens(config: Config) -> Json:
    """The variables that transformers gives every template: `bos_token`, and any other setting that names a token."""
    settings = dict(config.settings)
    for key in TOKEN_LISTS:
        settings |= named if isinstance(named := config.settings.get(key), dict) else {}
    roles = (key.removesuffix("_token") for key in settings if key.endswith("_token"))
    return {f"{role}_token": token for role in roles if (token := Config(settings).role(role))}

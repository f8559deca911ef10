"""A row in any of the usual shapes, as the messages and variables that a chat template reads."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.corpus.columns import list_columns
from tokenmill.corpus.options import BadRow
from tokenmill.types import Json

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
ARGUMENTS = "chat_template_kwargs"

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_TEXT_PARTS = ("text", "thinking")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_NOT_CONTENT = frozenset(("text", "value", "message", "parts"))  # Where other formats keep it, and no template looks.
_PAIRS = ("prompt", "completion", "instruction", "input", "output", "history")

COLUMNS = (*MESSAGE_COLUMNS, *_PAIRS, "system", "tools", "documents", ARGUMENTS, *_MEDIA)  # All that may be read.


class Conversation(NamedTuple):
    messages: list[Json]  # Fresh dicts, with no None among their values.
    variables: Json  # `tools`, `documents` and the row's own arguments to the template.
    context: int = 0  # So many first messages are only a prompt, even the assistant's among them.


def conversation_of(row: Any, column: str | None = None) -> Conversation:
    """`row` is plain JSON data. `column` names the field with its messages, if that has none of the usual names."""
    if isinstance(row, list):
        row, column = {"messages": row}, None
    if not isinstance(row, dict):
        raise BadRow("this is not a conversation but a single value", "give each row a list of messages")
    if medium := next(filter(row.get, _MEDIA), None):
        raise BadRow(f"the row has {medium!r}, and only text can be tokenized", "remove it")
    prompt, rest = _exchange(row, column)
    messages = [*prompt, *rest]
    if messages and (system := row.get("system")) and messages[0]["role"] != "system":
        prompt = [_message({"role": "system", "content": system}), *prompt]
        messages = [*prompt, *rest]
    variables = dict(_field(row, ARGUMENTS, dict) or {})
    for name in ("tools", "documents"):
        if given := _field(row, name, list):
            variables[name] = [_decoded(item, f"each of the {name}", dict) for item in given]
    return Conversation(messages, variables, len(prompt))


def _exchange(row: Json, column: str | None) -> tuple[list[Json], list[Json]]:
    """The messages that are only a prompt, and the others."""
    if column is not None:
        value: Any = row
        for name in [column] if column in row else column.split("."):
            if not isinstance(value, dict) or name not in value:
                raise BadRow(f"there is no column {column!r}", f"pass --column with one of: {_columns(row)}")
            value = value[name]
        return [], _messages(value, column)
    for name in MESSAGE_COLUMNS:
        if row.get(name) is not None:
            return [], _messages(row[name], name)
    if row.get("prompt") is not None and row.get("completion") is not None:
        return _side(row["prompt"], "user"), _side(row["completion"], "assistant")
    if row.get("instruction") is not None and row.get("output") is not None:
        return [], _alpaca(row)
    if any(name in row for name in MESSAGE_COLUMNS):
        return [], []
    for pair in (("prompt", "completion"), ("instruction", "output")):
        if all(name in row for name in pair):
            raise BadRow(f"the {next(name for name in pair if row[name] is None)} is null")
    raise BadRow(
        f"no conversation is found among {_columns(row)}",
        "give it messages, conversations, prompt and completion, or instruction and output, or pass --column",
    )


def _columns(row: Json) -> str:
    return list_columns((name,) for name in row)


def _side(value: Any, role: str) -> list[Json]:
    """A prompt or a completion: messages, or the text of one. In CSV files, messages are a string of JSON."""
    if isinstance(value, str) and value.startswith("[") and '"role"' in value:
        try:
            return _messages(value, role)
        except BadRow:
            pass
    return _messages([{"role": role, "content": value}] if isinstance(value, str) else value, "a prompt or completion")


def _alpaca(row: Json) -> list[Json]:
    asked, history = [row["instruction"], row.get("input") or ""], _field(row, "history", list) or []
    if not all(isinstance(text, str) for text in asked):
        raise BadRow("instruction and input must be text")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("history must be a list of [question, answer] pairs")
    pairs = [*history, ["\n\n".join(filter(None, asked)), row["output"]]]
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [_message({"role": role, "content": content}) for role, content in turns]


def _messages(value: Any, name: str) -> list[Json]:
    return [] if value is None else [_message(message) for message in _decoded(value, name, list)]


def _message(given: Any) -> Json:
    """A copy as transformers hands it to a template: without nulls, and with reasoning under both usual names."""
    if type(given) is not dict:
        given = _decoded(given, "each message", dict)
    if len(given) == 2 and type(given.get("content")) is str and type(given.get("role")) is str:
        return dict(given)
    message: Json = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message)
    if not isinstance(message.get("role"), str):
        raise BadRow(f"a message has no role, only {_columns(message)}")
    reasoning = next((message[key] for key in REASONING_FIELDS if key in message), None)
    if reasoning is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if message.get("function_call") and not message.get("tool_calls"):  # OpenAI's older form.
        function = _decoded(message["function_call"], "a function_call", dict)
        message["tool_calls"] = [{"type": "function", "function": function}]
    if "tool_calls" in message:
        calls = _decoded(message["tool_calls"] or [], "tool_calls", list)
        message["tool_calls"] = [_decoded(call, "each tool call", dict) for call in calls]
    if "content" not in message and (message.keys() <= {"role", "name", "weight"} or message.keys() & _NOT_CONTENT):
        raise BadRow(f"a message has no content, only {_columns(message)}", "put its text under 'content'")
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"a message has the weight {message['weight']!r:.30}", "make it the number 0 or 1")
    _check_content(message.get("content", ""), message["role"])
    return message


def _from_sharegpt(message: Json) -> Json:
    speaker = message.pop("from")
    turn = {"role": _SHAREGPT_ROLES.get(speaker, speaker)}
    if speaker != "function_call":
        return turn | {"content" if key == "value" else key: value for key, value in message.items()}
    calls = _decoded(message.pop("value", None), "a function_call", dict | list)
    functions = [_decoded(call, "a function_call", dict) for call in (calls if isinstance(calls, list) else [calls])]
    return turn | {"content": "", "tool_calls": [{"type": "function", "function": at} for at in functions]} | message


def _check_content(content: Any, role: str) -> None:
    """A tool may return any data. Whatever else is not text would be stored as a placeholder, or as Python's repr."""
    if isinstance(content, str):
        return
    if not isinstance(content, list) and role != "tool":
        raise BadRow(f"the content of a message is not text but {type(content).__name__}")
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, Mapping) else None
        is_text = kind in _TEXT_PARTS and (kind != "text" or isinstance(part.get("text"), str))
        if not is_text and (role != "tool" or any(medium in str(kind) for medium in _MEDIA)):
            raise BadRow(f"a message has a part of type {kind!r}, and only text can be tokenized", "remove it")


def _field(row: Json, name: str, kind: type) -> Any:
    value = row.get(name)
    return None if value is None or value == "" else _decoded(value, name, kind)


def _decoded(value: Any, name: str, kind: Any) -> Any:
    """Tables often hold nested data as strings of JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRow(f"{name} is a string that is not JSON ({value[:30]!r})") from None
    if not isinstance(value, kind):
        raise BadRow(f"{name} must be {'a list' if kind is list else 'an object'}, not {type(value).__name__}")
    return value

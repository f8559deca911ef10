"""A message in any of the usual shapes (OpenAI's, Anthropic's, ShareGPT's), in the one that chat templates read."""

import json
import re
from itertools import takewhile
from typing import Any

from tokenmill.corpus.columns import list_columns
from tokenmill.corpus.options import BadRow
from tokenmill.types import Json

MEDIA = ("image", "images", "video", "videos", "audio", "audios")
REASONING = "reasoning_content"
WEIGHT = "weight"  # 1 if the data wants a message trained on, 0 if it does not, and absent if it does not say.
USUAL_ROLES = ("system", "user", "assistant", "tool")
PYTHON_REPR = re.compile(r"\[?\{'(?:role|content|from|value)': .*'(?:role|content|from|value)': ", re.DOTALL)

_REASONING_FIELDS = (REASONING, "thinking", "reasoning")
_CALLING_ROLES = ("function_call", "tool_call")  # The content of such a message is the assistant's calls.
_ROLE_ALIASES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "ai", "bot", *_CALLING_ROLES), "assistant"
    ),
    **dict.fromkeys(("tool", "tool_response", "function_response"), "tool"),
    "system": "system",
}
_NOT_CONTENT = frozenset(("text", "value", "message", "parts", "refusal"))  # Fields with text that no template reads.
_TEXT_PARTS = ("text", "input_text", "output_text")
_TRAIN_FLAGS = (WEIGHT, "loss_weight", "loss_scale", "step_loss_mask", "train", "training", "trainable", "loss")
# To some tools a mask of 1 means "train" and to others "hide". The details are ranges of characters.
_UNCLEAR_FLAGS = ("mask", "loss_mask", "train_detail", "training_detail")


def is_plain(given: Any) -> bool:
    """Whether a message is just a usual role and its text."""
    return (
        type(given) is dict
        and len(given) == 2
        and type(given.get("content")) is str
        and given.get("role") in USUAL_ROLES
    )


def read_message(given: Any) -> list[Json]:
    """Makes fresh dicts without nulls. There are several only if the message has tool results among its parts."""
    if type(given) is not dict:
        given = decode(given, "each message", dict)
    if is_plain(given):
        return [dict(given)]
    message: Json = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
        message["role"] = "tool" if message["role"] == "observation" else message["role"]
    if not isinstance(message.get("role"), str):
        raise BadRow(f"a message has no role, only {list_fields(message)}")
    _read_role(message)
    _read_weight(message)
    calls = decode(message.pop("tool_calls", None) or [], "tool_calls", list)
    if (older := message.pop("function_call", None)) and not calls:  # OpenAI's older form.
        calls = [older]
    reasoning = next(filter(None, map(message.get, _REASONING_FIELDS)), "")
    if not isinstance(reasoning, str):
        raise BadRow(f"the reasoning of a message is not text but {type(reasoning).__name__}")
    results: list[Json] = []
    if isinstance(message.get("content"), list):
        message["content"], thought, more_calls, results = _sort_parts(message["content"], message["role"])
        reasoning, calls = reasoning + thought * (thought != reasoning), [*calls, *more_calls]
    if not reasoning and message.get("reasoning_details"):  # OpenRouter's, which may be a summary, or encrypted.
        remedy = f"put its text under {REASONING!r}, or remove it"
        raise BadRow("a message has its reasoning only under 'reasoning_details', which no template reads", remedy)
    if reasoning:
        message |= {"thinking": reasoning, REASONING: reasoning}
    if calls:
        message["tool_calls"] = list(map(_read_call, calls))
    _require_content(message)
    return results if results and not message["content"] else [*results, message]


def order_results(messages: list[Json]) -> list[Json]:
    """Puts the results of parallel calls in the order of the calls, since most templates print no ids."""
    for after, message in enumerate(messages, 1):
        if "tool_calls" in message and len(ids := [call.get("id") for call in message["tool_calls"]]) > 1:
            results = list(takewhile(lambda at: at.get("tool_call_id", ()) in ids, messages[after : after + len(ids)]))
            if all(ids.count(at) == 1 for at in ids):
                messages[after : after + len(results)] = sorted(results, key=lambda at: ids.index(at["tool_call_id"]))
    return messages


def _read_role(message: Json) -> None:
    role = message["role"].lower()
    message["role"] = _ROLE_ALIASES.get(role, message["role"])
    if role in _CALLING_ROLES and not message.get("tool_calls"):
        calls = decode(message.pop("content", None), f"a {role}", dict | list)
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]


def _read_weight(message: Json) -> None:
    """Sets `WEIGHT` from whatever says whether to train on the message, or on its parts."""
    content = message.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    own = _find_weights(message)
    weights = own.union(*(_find_weights(part) or own or {None} for part in parts))
    if weights <= {None}:
        return
    default = message["role"] == "assistant"
    if len(weights := {int(default if weight is None else weight) for weight in weights}) > 1:
        raise BadRow(
            "a message is marked both to be trained on and not to be, in whole or in part",
            "mark whole messages, one way each",
            kind="train_flag",
        )
    message[WEIGHT] = weights.pop()


def _find_weights(holder: Json) -> set[int | None]:
    for name in _UNCLEAR_FLAGS:
        if holder.get(name) not in (None, []):
            cause = f"a message has {name!r}, which does not plainly say whether to train on all of it"
            raise BadRow(cause, 'replace that with "train": true or false', kind="train_flag")
    flags = {name: holder[name] for name in (*_TRAIN_FLAGS, "masked") if holder.get(name) is not None}
    for name, value in flags.items():
        if value not in (0, 1):
            raise BadRow(f"a message has the {name} {value!r:.30}", "make it 0, 1, true or false", kind="train_flag")
    return {int(bool(value) != (name == "masked")) for name, value in flags.items()}


def _sort_parts(parts: list[Any], role: str) -> tuple[list[Any], str, list[Any], list[Json]]:
    """Sorts a list of parts into the text parts, the reasoning, the tool calls, and the messages of tool results."""
    texts: list[Any] = []
    reasoning, calls, results = "", [], []
    kind: Any = None
    for part in parts:
        previous, kind = kind, part.get("type") if isinstance(part, dict) else None
        if kind is None and role != "tool" and isinstance(part, dict) and part.keys() == {"text"}:  # Bedrock's.
            kind = "text"
        if kind in _TEXT_PARTS and isinstance(text := _find_value(part, "text"), str):
            is_apart = bool(texts) and role != "tool" and previous not in _TEXT_PARTS  # Such as by a call.
            texts.append({"type": "text", "text": "\n\n" * is_apart + text})
        elif role == "tool" and not any(medium in str(kind) for medium in MEDIA):
            texts.append(part)  # A tool may return any data.
        elif kind in _REASONING_FIELDS and isinstance(text := _find_value(part, str(kind), "text"), str):
            reasoning += text
        elif kind == "tool_use":
            calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")})
        elif kind == "tool_call":
            calls.append(part.get("value") or part)
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
            results += read_message(result | {"is_error": part.get("is_error")})
        else:
            if kind is None:
                raise BadRow(
                    f"a part of a message has no type ({part!r:.40})", 'give text as {"type": "text", "text": ...}'
                )
            raise BadRow(f"a message has a part of type {kind!r}, and only text can be tokenized", "remove it")
    if results and role == "assistant":
        raise BadRow("an assistant's message holds a tool's result", "move that to a message of its own")
    return texts, reasoning, calls, results


def _find_value(part: Json, *names: str) -> Any:
    return next((part[name] for name in (*names, "value") if part.get(name) is not None), None)


def _read_call(given: Any) -> Json:
    """Gives a bare `{"name": ..., "arguments": ...}` the wrapper that OpenAI's calls have."""
    call: Json = decode(given, "each tool call", dict)
    if call.get("function") is None:
        call = {"type": "function", "function": call} | ({"id": call["id"]} if call.get("id") else {})
        call["function"] = {key: value for key, value in call["function"].items() if key not in ("id", "type")}
    function = dict(decode(call["function"], "the function of a tool call", dict))
    if not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call has no name, only {list_fields(function)}")
    if function.get("arguments") is None:
        function["arguments"] = function.pop("parameters", None) or function.pop("args", None) or {}
        if others := [key for key, value in function.items() if value and key not in ("name", "arguments")]:
            raise BadRow(f"a tool call has no arguments, but {others[0]!r}", "put them under 'arguments'")
    return call | {"function": function}


def _require_content(message: Json) -> None:
    """Whatever is not text would be stored as a placeholder or as Python's repr, and no content as an empty answer."""
    content, others = message.get("content"), [key for key in _NOT_CONTENT if message.get(key)]
    if (not content and others) or (content is None and "tool_calls" not in message and REASONING not in message):
        raise BadRow(f"a message has no content, only {list_fields(message)}", "put its text under 'content'")
    message.setdefault("content", None if "tool_calls" in message else "")
    if not isinstance(content, str | list | None) and message["role"] != "tool":
        raise BadRow(f"the content of a message is not text but {type(content).__name__}")


def list_fields(holder: Json) -> str:
    return list_columns((name,) for name in holder)


def decode(value: Any, name: str, kind: Any) -> Any:
    """Checks the type of nested data, which tables often hold as a string of JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            remedy = "give each message a role and content" if name == "each message" else "fix it"
            if PYTHON_REPR.match(value):
                remedy = (
                    'it is Python\'s repr, so save the table as Parquet, or with to_json(orient="records", lines=True)'
                )
            raise BadRow(f"{name} is a string that is not JSON ({value[:30]!r})", remedy) from None
    if not isinstance(value, kind):
        raise BadRow(f"{name} must be {'a list' if kind is list else 'an object'}, not {type(value).__name__}")
    return value

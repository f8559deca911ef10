"""A row in any of the usual shapes, as the messages and variables that a chat template reads."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tokenmill.chat.messages import MEDIA, PYTHON_REPR, decode, is_plain, list_fields, order_results, read_message
from tokenmill.corpus.options import BadRow
from tokenmill.types import Json

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
ARGUMENTS = "chat_template_kwargs"

_PAIRS = ("prompt", "completion", "instruction", "input", "output", "history")
_PROMPTS = (*MESSAGE_COLUMNS, "prompt", "instruction", "question", "input")  # What may come before a `chosen` answer.
_ANSWERS = ("completion", "response", "output", "answer")  # What may come after messages that end with a question.
_LABELS = ("label", "kto_tag")  # False for an answer that is an example of what not to say.
_WEIGHTS = ("weight", "loss_weight", "train", "training", "trainable")
_MASKS = ("loss_mask", "mask")  # As lists, they have a flag for each message or token.
_SYSTEM = ("system", "system_prompt")
_LISTS = ("tools", "documents")
_VARIABLES = (*_LISTS, "functions", "enable_thinking", ARGUMENTS)
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}  # As CSV writes them.
_EXTRAS = frozenset((*_LABELS, *_WEIGHTS, *_MASKS, *_SYSTEM, *_VARIABLES, *MEDIA))

COLUMNS = (*_PROMPTS, *_PAIRS, *_ANSWERS, "chosen", *_EXTRAS)  # All that may be read.


class Conversation(NamedTuple):
    messages: list[Json]  # Fresh dicts, each with a role and content.
    variables: Json  # `tools`, `documents` and the row's own arguments to the template.
    context: int = 0  # So many first messages are only a prompt, even the assistant's among them.


def read_conversation(row: Any, columns: Sequence[str] = ()) -> Conversation:
    """`row` is plain JSON data. `columns` name its messages, or else the pieces of its prompt and then its answer."""
    if isinstance(row, list):
        row, columns = {"messages": row}, ()
    if not isinstance(row, dict):
        raise BadRow("this is not a conversation but a single value", "give each row a list of messages")
    if columns:
        if len(columns) > 2 and columns[0] in _SYSTEM:  # It is read below, as the system message.
            _read_column(row, columns[0])
            columns = columns[1:]
        prompt, rest = _read_columns(row, columns)
        row = {name: value for name, value in row.items() if name not in columns}  # An answer under `label` is no mark.
    else:
        prompt, rest = _find_exchange(row)
        if not (rest and rest[-1]["role"] == "assistant"):
            _require_no_other_answer(row, rest)
    if _EXTRAS.isdisjoint(row) or not (prompt or rest):
        return Conversation(prompt + rest, {}, len(prompt))
    _require_trainable(row)
    prompt = _read_system(row, (prompt or rest)[0]) + prompt
    return Conversation(prompt + rest, _read_variables(row), len(prompt))


def _find_exchange(row: Json) -> tuple[list[Json], list[Json]]:
    """Gives the messages that are only a prompt, and the others."""
    for name in MESSAGE_COLUMNS:
        if row.get(name) is not None:
            return [], _read_messages(row[name], name)
    if row.get("prompt") is not None and row.get("completion") is not None:
        return _read_columns(row, ("prompt", "completion"))
    if row.get("instruction") is not None and row.get("output") is not None:
        return [], _read_alpaca(row)
    if row.get("chosen") or any(name in row for name in MESSAGE_COLUMNS):
        return [], []
    for pair in (("prompt", "completion"), ("instruction", "output")):
        if all(name in row for name in pair):
            raise BadRow(f"the {next(name for name in pair if row[name] is None)} is null")
    raise BadRow(
        f"no conversation is found among {list_fields(row)}",
        "give it messages, conversations, prompt and completion, or instruction and output; "
        "to name other columns, pass --column 'PROMPT' --column 'ANSWER'",
    )


def _read_columns(row: Json, columns: Sequence[str]) -> tuple[list[Json], list[Json]]:
    *asked, answered = (_read_column(row, column) for column in columns)
    if not asked:
        return [], _read_messages(answered, columns[0])
    if answered is None:
        raise BadRow(f"the {columns[-1]} is null")
    if asked[1:] and all(isinstance(value, str | None) for value in asked):
        asked = ["\n\n".join(filter(None, asked))]
    prompt = [message for value in asked for message in _read_side(value, "user")]
    answer = _read_side(answered, "assistant")
    # Preference data often has the whole conversation under `chosen`, and its prompt once more in a column.
    if answer[: len(prompt)] == prompt:
        return prompt, answer[len(prompt) :]
    if answer and answer[0]["role"] in ("system", "user") and all(message in answer for message in prompt):
        return answer[:-1], answer[-1:]
    return (_read_history(row) if "instruction" in columns else []) + prompt, answer


def _read_column(row: Json, column: str) -> Any:
    value: Any = row
    for name in [column] if column in row else column.split("."):
        if not isinstance(value, dict) or name not in value:
            raise BadRow(f"there is no column {column!r}", f"pass --column with one of: {list_fields(row)}")
        value = value[name]
    return value


def _read_side(value: Any, role: str) -> list[Json]:
    """Reads a prompt or a completion: messages, one message, or the text of one. In CSV, messages are JSON."""
    if isinstance(value, str) and value.startswith(("[", "{")) and ('"role"' in value or '"from"' in value):
        with suppress(BadRow):
            parsed = decode(value, role, list | dict)
            first = parsed[0] if isinstance(parsed, list) else parsed
            is_message = isinstance(first, dict) and ({"role", "content"} <= {*first} or {"from", "value"} <= {*first})
            value = parsed if is_message else value
    if type(value) is int or (isinstance(value, str) and not PYTHON_REPR.match(value)):
        return [{"role": role, "content": str(value)}]
    return _read_messages([value] if isinstance(value, dict) else value, "a prompt or completion")


def _read_alpaca(row: Json) -> list[Json]:
    asked = [row["instruction"], row.get("input") or ""]
    if not all(isinstance(text, str) for text in asked):
        raise BadRow("instruction and input must be text")
    answer = str(row["output"]) if type(row["output"]) is int else row["output"]
    return _read_history(row) + _read_pairs([["\n\n".join(filter(None, asked)), answer]])


def _read_history(row: Json) -> list[Json]:
    history = _read_field(row, "history", list) or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("history must be a list of [question, answer] pairs")
    return _read_pairs(history)


def _read_pairs(pairs: list[list[Any]]) -> list[Json]:
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return _read_messages([{"role": role, "content": content} for role, content in turns], "history")


def _read_messages(value: Any, name: str) -> list[Json]:
    if isinstance(value, dict) and all(type(at) is list for at in value.values()):
        with suppress(ValueError):  # A `Sequence` of dicts, which `datasets` stores as a dict of lists.
            value = [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    given = () if value is None else decode(value, name, list)
    for each in given:
        if not is_plain(each):
            return order_results([message for each in given for message in read_message(each)])
    return list(map(dict.copy, given))


def _require_no_other_answer(row: Json, messages: list[Json]) -> None:
    """Refuses a row whose `messages` end without an answer, if another column seems to hold that."""
    if row.get("chosen"):
        raise _refuse_preference(row)
    answer = next((name for name in _ANSWERS if row.get(name) not in (None, "", [])), None)
    if answer and messages and messages[-1]["role"] == "user":
        flag = f"--column {next(name for name in MESSAGE_COLUMNS if row.get(name) is not None)!r}"
        raise BadRow(
            f"the messages end with a question, and the column {answer!r} may hold its answer",
            f"to train on that, pass {flag} --column {answer!r}; to ignore it, pass {flag}",
        )


def _refuse_preference(row: Json) -> BadRow:
    asked = [name for name in _PROMPTS if row.get(name) is not None]
    if not asked and isinstance(row["chosen"], str) and not row["chosen"].startswith("["):
        cause = "this is preference data, with plain text under 'chosen' and no prompt"
        return BadRow(cause, "split that into messages, name the prompt's column with --column", kind="preference")
    asked = ["instruction", "input"] if asked[:1] == ["instruction"] and "input" in row else asked[:1]
    flags = " ".join(f"--column {name!r}" for name in (*asked, "chosen"))
    cause = "this is preference data, with its answer under 'chosen'"
    return BadRow(cause, f"to train on the good answers, pass {flags}", kind="preference")


def _require_trainable(row: Json) -> None:
    """Refuses a row whose other columns say that it is not simply to be trained on."""
    if medium := next(filter(row.get, MEDIA), None):
        raise BadRow(f"the row has {medium!r}, and only text can be tokenized", "remove it")
    for name in _LABELS:
        if _read_boolean(row.get(name)) is False:
            cause = f"its {name} is false, which marks a rejected answer (skipping such rows keeps the good answers)"
            raise BadRow(cause, f"remove the column {name!r} if it means something else", kind="rejected_answer")
    for name in _WEIGHTS:
        if row.get(name) not in (None, "") and not _read_boolean(row[name]):
            cause = f"its {name!r} is {row[name]!r:.30}, and all rows of a store are trained on alike"
            raise BadRow(cause, f"remove the column {name!r} to train on it too", kind="train_flag")
    for name in _MASKS:
        if row.get(name) and str(row[name]).startswith("["):
            cause = f"the row has a list under {name!r}, which does not plainly say what to train on"
            raise BadRow(cause, 'replace that with "train": true or false on each message', kind="train_flag")


def _read_boolean(value: Any) -> bool | None:
    return None if value is None else _BOOLEANS.get(str(value).lower())


def _read_system(row: Json, first: Json) -> list[Json]:
    """Gives the system message of a row's column, unless the `first` message is that already."""
    if not (name := next(filter(row.get, _SYSTEM), None)):
        return []
    system = read_message({"role": "system", "content": row[name]})
    if first["role"] != "system":
        return system
    if str(first["content"]).strip() != str(system[0]["content"]).strip():
        raise BadRow(f"the row has a system message, and another in the column {name!r}", "keep one of them")
    return []


def _read_variables(row: Json) -> Json:
    variables = dict(_read_field(row, ARGUMENTS, dict) or {})
    if (thinking := row.get("enable_thinking")) not in (None, ""):
        if _read_boolean(thinking) is None:
            raise BadRow(f"enable_thinking is {thinking!r:.30}", "make it true or false")
        variables.setdefault("enable_thinking", _read_boolean(thinking))
    given = {"tools": row.get("functions")} | {name: variables.pop(name) for name in _LISTS if name in variables}
    if tools := _read_field(row, "tools", list) or _read_field(given, "tools", list):
        variables["tools"] = list(map(_read_tool, tools))
    if documents := _read_field(row, "documents", list) or _read_field(given, "documents", list):
        variables["documents"] = [decode(item, "each of the documents", dict) for item in documents]
    return variables


def _read_tool(given: Any) -> Json:
    """Gives a bare definition, or one of Anthropic's, the wrapper that OpenAI's have."""
    tool: Json = decode(given, "each of the tools", dict)
    if "function" in tool:
        return tool if "type" in tool else {"type": "function"} | tool
    if "name" not in tool or tool.get("type", "function") != "function":
        return tool  # One that is built in, such as {"type": "code_interpreter"}.
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _read_field(row: Json, name: str, kind: type) -> Any:
    value = row.get(name)
    return None if value is None or value == "" else decode(value, name, kind)

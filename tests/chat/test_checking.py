"""A row is stored whole or not at all, and whatever says what to train on is obeyed or refused."""

import json

import pytest
from support.chat import CALLS, LISTED_TOOLS, TOOLS, call, counts_in, exchange, renderer, result, say, shown, targets_in
from support.chat import turns as template_of

from tokenmill.corpus.options import BadRow

ASK, ANSWER = exchange("q", "a")["messages"]
BAD = say("assistant", "BAD")
PLAIN = template_of()
FULL = template_of("{{ m.reasoning_content }}" + CALLS, before=LISTED_TOOLS + "{{ enable_thinking }}")
FIRST_CALL = template_of("{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls else m.content }}")
ONE_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]")


def refusal(template, row, columns=(), **options):
    with pytest.raises(BadRow) as caught:
        renderer(template, **options)(row, columns)
    return caught.value


def with_arguments(arguments):
    return say("assistant", None, tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


@pytest.mark.parametrize(
    "printed", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
@pytest.mark.parametrize("arguments", [{"n": "é"}, '{"n": "é"}'])
def test_arguments_are_trained_as_json_whatever_form_the_row_and_the_template_have(printed, arguments):
    render = renderer(template_of("{{ m.content }}{% for c in m.tool_calls %}{{ " + printed + " }}{% endfor %}"))
    assert targets_in(render([ASK, with_arguments(arguments)])) == ['{"n": "é"}<|end|>']


def test_arguments_that_are_not_json_make_a_bad_row():
    assert "not JSON" in refusal(FULL, [ASK, with_arguments("{n: 1")]).cause


@pytest.mark.parametrize(
    ("template", "row", "kind", "what"),
    [
        (PLAIN, [ASK, call(), result(), ANSWER], "call", "the tool call of message 2"),
        (PLAIN, [ASK, call() | {"content": None}], "call", "the tool call of message 2"),
        (FIRST_CALL, [ASK, call(cities=["Oslo", "Oslo"])], "call", "tool call 2 of message 2"),
        (FIRST_CALL, [ASK, call("Paris")], "text_beside_call", "the text beside the tool call of message 2"),
        (ONE_SYSTEM, [say("system", "S"), ASK, ANSWER, say("system", "S")], "message", "message 4 (system)"),
        (PLAIN, {"messages": [ASK, ANSWER], "tools": TOOLS}, "tools", "the row's tools"),
        (PLAIN, {"messages": [ASK, ANSWER], "documents": [{"text": "Moon"}]}, "documents", "the row's documents"),
        (PLAIN, [ASK, say("assistant", "", reasoning="Hm.")], "message", "message 2, which has only reasoning"),
        (template_of("{{ m.content[:20] }}"), exchange("q", "word " * 9), "message", "all the text of message 2"),
    ],
)
def test_what_the_template_does_not_print_makes_a_bad_row(template, row, kind, what):
    bad = refusal(template, row)
    assert bad.kind == f"unprinted_{kind}"
    assert bad.cause.startswith(f"the chat template does not print {what}")
    assert counts_in(renderer(template)([say("system", "S"), ASK, ANSWER])) == {}


def test_a_template_may_trim_and_escape_text():
    render = renderer(template_of("{{ m.content | trim | tojson(ensure_ascii=true) }}"))
    assert targets_in(render(exchange("q", ' é "x"\ny '))) == [r'"\u00e9 \"x\"\ny"<|end|>']


@pytest.mark.parametrize("thought", [ANSWER | {"reasoning_content": "Hm."}, say("assistant", "<think>Hm.</think>a")])
def test_dropped_reasoning_is_counted(thought):
    body = "{% if loop.last %}{{ m.reasoning_content }}{{ m.content }}{% else %}{{ m.content.split('</think>')[-1] }}"
    marked = renderer(template_of(body + "{% endif %}"))([ASK, thought] * 3)
    assert (shown(marked).count("Hm."), counts_in(marked)) == (1, {"dropped_reasoning": 2})


FUNCTION = TOOLS[0]["function"]


@pytest.mark.parametrize(
    ("columns", "opening"),
    [
        ({"tools": [FUNCTION]}, FUNCTION["description"]),
        ({"functions": json.dumps([FUNCTION])}, FUNCTION["description"]),
        ({"tools": [{"name": "f", "description": "Does.", "input_schema": {}}]}, "Does."),
        ({"system_prompt": "S"}, "<|system|>S<|end|>"),
        ({"enable_thinking": "false"}, "False"),
    ],
)
def test_the_other_columns_are_read(columns, opening):
    assert shown(renderer(FULL)(exchange("q", "a") | columns)) == opening + shown(renderer(FULL)([ASK, ANSWER]))


def test_a_rows_own_argument_goes_before_that_for_all_rows():
    render = renderer(FULL, arguments={"enable_thinking": False})
    assert render([ASK]).startswith(b"False<")
    assert render({"messages": [ASK], "chat_template_kwargs": {"enable_thinking": True}}).startswith(b"True<")


def test_anthropics_blocks_and_parts_with_a_value_are_read():
    use = {"type": "tool_use", "id": "call00000", "name": "weather", "input": {"city": "Paris"}}
    messages = [
        say("user", [{"type": "text", "value": "q"}]),
        say("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Wait."}, use]),
        say("user", [{"type": "tool_result", "tool_use_id": "call00000", "content": "Sunny"}]),
        say("assistant", [{"type": "text", "value": "a"}]),
    ]
    assert shown(renderer(FULL)(messages)) == (
        '<|user|>q<|end|><|assistant|>«Hm.Wait.{"city": "Paris"}<|end|>»<|tool|>Sunny<|end|><|assistant|>«a<|end|>»'
    )


@pytest.mark.parametrize("other", [{"refusal": "No."}, {"id": "m1"}])
def test_null_content_is_no_empty_answer(other):
    assert "has no content" in refusal(PLAIN, [ASK, say("assistant", None, **other)]).cause


def part(text, **flag):
    return {"type": "text", "text": text, **flag}


@pytest.mark.parametrize(
    "flag",
    [
        *({name: False} for name in ("train", "training", "loss")),
        *({name: 0.0} for name in ("weight", "loss_weight")),
        {"masked": True},
        {"content": [part("BAD", train=False)]},
    ],
)
def test_a_turn_that_is_marked_so_is_not_trained(flag):
    row = [ASK | {"train": False}, BAD | flag, ASK, ANSWER | {"train": True}]
    assert targets_in(marked := renderer(PLAIN)(row)) == ["a<|end|>"]
    assert b"BAD" in marked
    assert refusal(PLAIN, row, loss="all").kind == "train_flag"


@pytest.mark.parametrize(
    "row",
    [
        [ASK, BAD | {"mask": 1}],
        [ASK, BAD | {"loss_weight": 0.5}],
        [ASK, BAD | {"train": False, "weight": 1}],
        [ASK, BAD | {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}],
        [ASK, say("assistant", [part("BAD", train=False), part("a")])],
        [ASK | {"train": True}, ANSWER],
        *({"messages": [ASK, BAD]} | column for column in ({"weight": 2}, {"train": False}, {"loss_mask": [0, 0]})),
    ],
)
def test_a_mark_that_cannot_be_obeyed_makes_a_bad_row(row):
    assert refusal(PLAIN, row).kind == "train_flag"


@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), ("True", "false")])
def test_a_rejected_answer_is_a_bad_row(good, bad):
    assert refusal(PLAIN, {"prompt": "q", "completion": "BAD", "label": bad}).kind == "rejected_answer"
    assert targets_in(renderer(PLAIN)({"prompt": "q", "completion": "a", "label": good})) == ["a<|end|>"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a"},
        {"prompt": [ASK], "chosen": [ANSWER]},
        {"prompt": "q", "chosen": [ASK, ANSWER]},
        {"chosen": [ASK, ANSWER]},
        {"messages": [ASK], "chosen": ANSWER},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}},
        {"instruction": "q", "input": "", "chosen": "a"},
    ],
)
def test_preference_data_is_refused_with_the_columns_that_give_its_good_answers(row):
    bad = refusal(PLAIN, row := row | {"rejected": "BAD"})
    columns = [flag.strip("' ") for flag in bad.remedy.split("--column")[1:]]
    assert (bad.kind, renderer(PLAIN)(row, columns)) == ("preference", renderer(PLAIN)([ASK, ANSWER]))

"""The shapes of rows, and those that are bad."""

import json
from copy import deepcopy
from dataclasses import replace

import pytest
from support.chat import CHATML, TOOLS, call, exchange, renderer, result, say, shown, trl_templates

from tokenmill.corpus.options import BadRow

PLAIN = exchange("Hi", "Hello")
ASK, ANSWER = PLAIN["messages"]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def speech(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    "row",
    [
        PLAIN["messages"],
        {"id": 7, "messages": json.dumps(PLAIN["messages"]), "tools": "", "images": []},
        {"messages": [ASK | {"tool_calls": None}, ANSWER | {"name": None}], "tools": None},
        {"messages": [say("user", parts("H", "i")), say("assistant", parts("Hello"))]},
        {"conversations": speech(("human", "Hi"), ("gpt", "Hello"))},
        {"conversations": PLAIN["messages"], "messages": None},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"prompt": json.dumps([ASK]), "completion": "Hello"},
        {"instruction": "Hi", "input": "", "output": "Hello"},
    ],
)
def test_each_shape_gives_the_same_conversation_and_is_left_as_it_was(row):
    before = deepcopy(row)
    assert shown(renderer(CHATML)(row)) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n«Hello<|im_end|>»\n"
    assert row == before


def test_alpaca_has_an_input_a_system_prompt_and_a_history():
    row = {"system": "S", "history": [["a", "b"]], "instruction": "Add", "input": "1, 2", "output": "3"}
    same = {"messages": [say("system", "S"), *exchange("a", "b", "Add\n\n1, 2", "3")["messages"]]}
    assert renderer(CHATML)(row) == renderer(CHATML)(same)


def test_sharegpt_has_tools():
    render = renderer(trl_templates()["qwen3"])
    function = json.dumps(call()["tool_calls"][0]["function"])
    turns = speech(("human", "Hi"), ("function_call", function), ("observation", "Sunny"), ("gpt", "Hello"))
    expected = render({"messages": [ASK, call(), result(), ANSWER], "tools": TOOLS})
    assert render({"conversations": turns, "tools": json.dumps(TOOLS)}) == expected


def test_a_function_call_in_openais_older_form_is_a_tool_call():
    render = renderer(trl_templates()["qwen3"])
    older = {"role": "assistant", "content": None, "function_call": call()["tool_calls"][0]["function"]}
    assert render([ASK, older]) == render([ASK, call()])
    assert b"Paris" in render([ASK, older])


def test_a_call_with_null_content_is_printed_by_a_template_that_needs_some():
    render = renderer(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments.values() | join }}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
    assert shown(render([ASK, call() | {"content": None}])).endswith("assistant\n«Paris<|im_end|>»")


def test_a_column_can_be_named():
    render = renderer(CHATML)
    assert render({"data": {"chosen": PLAIN["messages"]}, "messages": []}, ["data.chosen"]) == render(PLAIN)
    with pytest.raises(BadRow, match="no column 'chosen'"):
        render(PLAIN, ["chosen"])


@pytest.mark.parametrize("name", ["glm4moe", "deepseekv3"])
def test_the_arguments_of_a_call_take_the_form_that_the_template_needs(name):
    render, as_string = renderer(trl_templates()[name]), call()
    as_string["tool_calls"][0]["function"]["arguments"] = '{"city": "Paris"}'
    assert render([ASK, as_string]) == render([ASK, call()])
    assert b"Paris" in render([ASK, as_string])


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "idefics3", "llava_next", "gemma3"])
def test_text_is_printed_whether_it_comes_as_a_string_or_in_parts(name):
    render = renderer(trl_templates()[name])
    assert render([say("user", parts("H", "i")), say("assistant", parts("Hel", "lo"))]) == render(PLAIN)
    assert b"Hello" in render(PLAIN)


def test_reasoning_goes_by_any_of_its_names():
    for name in ("qwen3", "gptoss"):
        render = renderer(trl_templates()[name])
        texts = {render([ASK, ANSWER | {field: "Hm."}]) for field in ("reasoning_content", "thinking", "reasoning")}
        assert len(texts) == 1 and b"Hm." in texts.pop()


def test_a_row_with_tools_takes_the_template_for_tools():
    render = replace(
        renderer(CHATML), templates={"default": CHATML, "tool_use": "{{ tools[0].function.description }}" + CHATML}
    )
    assert render(PLAIN | {"tools": TOOLS}) == b"The weather in a city." + render(PLAIN)


@pytest.mark.parametrize("row", [None, [], {"messages": []}, {"messages": None}])
def test_a_row_without_messages_is_empty(row):
    assert renderer(CHATML)(row) == b""


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("Hi", "not a conversation"),
        ({"text": "Hi"}, "no conversation is found among 'text'"),
        ({"messages": "Hi"}, "not JSON"),
        ({"messages": {"role": "user"}}, "must be a list"),
        ([{"content": "Hi"}], "no role"),
        ([{"role": "user", "text": "Hi"}], "no content"),
        ([ASK, {"role": "assistant", "text": "Hello", "id": 1}], "no content"),
        ([ASK, {"role": "assistant", "parts": [{"text": "Hello"}]}], "no content"),
        ([ASK, {"role": "assistant", "content": None, "weight": 1}], "no content"),
        ([ASK, ANSWER | {"weight": "0"}], "the weight '0'"),
        ([ASK, ANSWER | {"weight": 0.5}], "the weight 0.5"),
        ([say("narrator", "Hi")], "'narrator' is unknown"),
        ([say("developer", "Hi"), ASK], "'developer' is unknown"),
        ([say("user", 7)], "not text but int"),
        ([say("user", "\ud800")], "lone surrogate"),
        ([say("user", [{"type": "image_url", "image_url": {}}])], "type 'image_url'"),
        ([ASK, call(), say("tool", [{"type": "image"}])], "type 'image'"),
        (PLAIN | {"images": ["cat.png"]}, "'images'"),
        (PLAIN | {"chat_template_kwargs": [1]}, "must be an object"),
        ({"prompt": "Hi", "completion": None}, "the completion is null"),
        ({"instruction": None, "output": "a"}, "the instruction is null"),
        ({"instruction": 1, "output": "a"}, "must be text"),
    ],
)
def test_a_bad_row_says_why(row, cause):
    with pytest.raises(BadRow, match=cause):
        renderer(trl_templates()["qwen3"])(row)


def test_a_row_that_the_template_rejects_gives_the_templates_reason():
    with pytest.raises(BadRow, match="roles must alternate"):
        renderer(trl_templates()["gemma3"])([ASK, ASK])

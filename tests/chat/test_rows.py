"""The shapes of rows, and those that are bad."""

import json
from copy import deepcopy
from dataclasses import replace

import pytest
from support.chat import (
    CHATML,
    TOOLS,
    call,
    counts_in,
    exchange,
    renderer,
    result,
    say,
    shown,
    targets_in,
    trl_templates,
)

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
        {"conversations": speech(("Human", "Hi"), ("chatgpt", "Hello"))},
        {"conversations": {"from": ["human", "gpt"], "value": ["Hi", "Hello"]}},
        [say("human", "Hi"), say("model", "Hello")],
        [say("User", [{"text": "Hi"}]), say("ASSISTANT", [{"text": "Hello"}])],
        {"messages": [ASK, ANSWER], "answer": "Not this"},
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


def test_reasoning_that_is_only_in_its_details_is_not_lost_in_silence():
    render, details = renderer(trl_templates()["qwen3"]), [{"type": "reasoning.text", "text": "Hm."}]
    with pytest.raises(BadRow, match="reasoning_details"):
        render([ASK, ANSWER | {"reasoning_details": details}])
    assert b"Hm." in render([ASK, ANSWER | {"reasoning_details": details, "reasoning": "Hm."}])


THINKS_INLINE = CHATML.replace(
    "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' and enable_thinking is false }}{{ m.content }}"
)
THOUGHT, INLINE = ANSWER | {"reasoning_content": "Hm."}, say("assistant", "<think>\nHm.\n</think>\n\nHello")


@pytest.mark.parametrize(
    "name", ["gptoss", "mistral_medium_3_5", "olmo3_think", "qwen3_8", "deepseek_r1_distill_training"]
)
def test_reasoning_is_trained_alike_from_its_field_and_from_tags(name):
    render = renderer(trl_templates()[name])
    assert render([ASK, INLINE] * 2) == render([ASK, THOUGHT] * 2)
    assert "Hm." in targets_in(render([ASK, THOUGHT]))[0]
    assert (b"</think>" in render([ASK, INLINE])) == ("</think>" in render.templates["default"] or "olmo" in name)


def test_reasoning_never_follows_an_empty_block():
    assert targets_in(renderer(THINKS_INLINE)([ASK, THOUGHT])) == [INLINE["content"] + "<|im_end|>"]
    marked = renderer(THINKS_INLINE, arguments={"enable_thinking": False})([ASK, THOUGHT])
    assert b"Hm." not in marked and counts_in(marked) == {"dropped_reasoning": 1}
    with pytest.raises(BadRow, match="empty block of its own"):
        renderer(THINKS_INLINE)({"messages": [ASK, THOUGHT], "enable_thinking": False})


@pytest.mark.parametrize("answer", [THOUGHT, INLINE])
def test_a_template_that_prompts_for_reasoning_must_print_some(answer):
    with pytest.raises(BadRow, match="prompts for reasoning"):
        renderer(trl_templates()["deepseek_r1_distill"])([ASK, answer])


def test_reasoning_is_not_trained_as_the_json_of_a_list_of_parts():
    marked = renderer(trl_templates()["lfm2"])([ASK, THOUGHT])
    assert (targets_in(marked), counts_in(marked)) == (["Hello<|im_end|>"], {"dropped_reasoning": 1})


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "glm4_7", "gemma4", "llama3_1", "gptoss", "mistral_medium_3_5"])
def test_a_result_that_is_data_is_printed_as_json(name):
    render = renderer(trl_templates()[name])
    for data in ({"sky": "é"}, [{"text": "a", "score": 1}], ["x", "y"], 217, [], {}, False):
        assert json.dumps(data, ensure_ascii=False) in shown(render([ASK, call(), result(data), ANSWER]))


def test_results_are_printed_in_the_order_of_their_calls():
    render, calls = renderer(trl_templates()["qwen3"]), call(cities=("Oslo", "Rome"))
    text = shown(render([ASK, calls, result("Hot", 1), result("Cold", 0), ANSWER]))
    assert text.index("Oslo") < text.index("Rome") < text.index("Cold") < text.index("Hot")


def test_a_result_is_not_put_in_its_tags_twice():
    render = renderer(trl_templates()["qwen3"])
    assert render([ASK, call(), result("<tool_response>\nSunny\n</tool_response>")]) == render([ASK, call(), result()])


def test_other_roles_stand_for_the_usual_ones_that_the_template_knows():
    render, function = renderer(trl_templates()["qwen3"]), json.dumps(call()["tool_calls"][0]["function"])
    for role in ("tool_response", "observation", "ipython"):
        row = [say("developer", "S"), ASK, say("tool_call", function), say(role, "Sunny"), ANSWER]
        assert render(row) == render([say("system", "S"), ASK, call(), result(), ANSWER])


def test_text_on_both_sides_of_a_call_is_not_run_together():
    content = [*parts("One."), {"type": "tool_use", "name": "f", "input": {}}, *parts("Two.")]
    assert b"One.\n\nTwo." in renderer(trl_templates()["qwen3"])([ASK, say("assistant", content)])


def test_an_answer_in_a_column_beside_the_messages_is_not_ignored():
    render, row = renderer(CHATML), {"messages": [ASK, ANSWER, ASK], "response": "New"}
    with pytest.raises(BadRow, match="pass --column 'messages' --column 'response'"):
        render(row)
    assert targets_in(render(row, ["messages", "response"])) == ["New<|im_end|>"]
    assert targets_in(render(row, ["messages"])) == ["Hello<|im_end|>"]


def test_a_named_column_is_read_once_and_is_no_mark():
    render, row = renderer(CHATML), {"system": "S", "text": "Hi", "label": 0}
    expected = render([say("system", "S"), *exchange("Hi", "0")["messages"]])
    assert render(row, ["system", "text", "label"]) == render(row, ["text", "label"]) == expected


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
        ([say("user", ["Hi"])], "has no type"),
        ({"messages": str([ASK, ANSWER])}, "repr, so save"),
        ({"prompt": str([ASK]), "completion": "Hello"}, "repr, so save"),
        ({"conversations": ["Hi", "Hello"]}, "give each message a role"),
        ({"chosen": "Human: Hi Assistant: Hello", "rejected": "Human: Hi"}, "no prompt"),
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

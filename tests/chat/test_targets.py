"""Where targets begin and end, with a small template for each way in which real ones are unusual."""

import pytest
from support.chat import CALLS, call, counts_in, exchange, renderer, result, say, shown, targets_in, turns

from tokenmill.chat.renderer import Renderer
from tokenmill.errors import TokenmillError

ASK, ANSWER = exchange("q", "a")["messages"]
TWO_TURNS = exchange("q", "a", "r", "b")
LOOP, PROMPT = "{% for m in messages %}", "{% if add_generation_prompt %}<|assistant|>{% endif %}"
NEXT_MARKER_ENDS = LOOP + "<|{{ m.role }}|>" + CALLS + "{% endfor %}" + PROMPT


@pytest.mark.parametrize(
    "opening",
    [
        "{{ '<|system|>Be kind.<|end|>' if loop.first and m.role != 'system' }}",
        "{{ bos_token if loop.first }}",
    ],
)
@pytest.mark.parametrize("system", [[], [say("system", "S")]])
def test_if_the_assistant_speaks_first_only_its_greeting_is_a_target(opening, system):
    render = renderer(turns().replace(LOOP, LOOP + opening))
    assert targets_in(render([*system, say("assistant", "kind"), ASK, ANSWER])) == ["kind<|end|>", "a<|end|>"]


def test_the_last_turn_gets_the_token_that_ends_the_others():
    marked = renderer(turns().replace("<|end|>", "{{ '<|end|>' if add_generation_prompt or not loop.last }}"))(
        TWO_TURNS
    )
    assert shown(marked) == "<|user|>q<|end|><|assistant|>«a<|end|>»<|user|>r<|end|><|assistant|>«b<|end|>»"
    assert counts_in(marked) == {"added_stop_tokens": 1}


@pytest.mark.parametrize(
    ("messages", "text", "added"),
    [
        ([ANSWER, ASK, ANSWER], "«a<|user|>»q<|assistant|>«a<|user|>»", 1),
        ([say("assistant", ""), ASK], "«<|user|>»q", 0),
        ([call()], '«{"city": "Paris"}<|tool|>»', 1),
        ([call(), result("r"), ANSWER, ASK], '«{"city": "Paris"}<|tool|>»r<|assistant|>«a<|user|>»q', 0),
    ],
)
def test_a_turn_that_the_next_role_ends_stops_at_that_marker(messages, text, added):
    marked = renderer(NEXT_MARKER_ENDS)([ASK, *messages])
    assert (shown(marked), counts_in(marked)["added_stop_tokens"]) == (f"<|user|>q<|assistant|>{text}", added)


def test_a_stop_token_is_added_also_where_all_is_trained_but_not_to_a_turn_that_is_no_target():
    assert shown(renderer(NEXT_MARKER_ENDS, loss="all")([ASK, ANSWER])) == "«<|user|>q<|assistant|>a<|user|>»"
    assert shown(renderer(NEXT_MARKER_ENDS)([ASK, ANSWER | {"train": False}])) == "<|user|>q<|assistant|>a"


def test_a_call_stops_at_the_marker_that_opens_its_result():
    template = (
        LOOP + "{% if m.role == 'tool' %}<|tool|>{{ m.content }}"
        "{% elif m.tool_calls %}<|assistant|>" + CALLS + "{% elif not loop.first and loop.previtem.role == 'tool' %}"
        "{{ m.content }}<|end|>{% else %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|assistant|>{% endif %}"
    )
    assert targets_in(renderer(template)([ASK, call(), result(), ANSWER])) == ['{"city": "Paris"}<|tool|>', "a<|end|>"]


TAGGED = "{% if m.role == 'assistant' %}{% generation %}X{% endgeneration %}{% else %}X{% endif %}"


@pytest.mark.parametrize(
    "template",
    [
        turns(TAGGED.replace("X", "{{ m.content }}")),
        LOOP + TAGGED.replace("X", "<|{{ m.role }}|>{{ m.content }}<|end|>") + "{% endfor %}" + PROMPT,
        turns(prompt=""),
    ],
    ids=["tags leave out the end", "tags take in the header", "no generation prompt"],
)
def test_a_target_has_its_stop_token_and_no_header(template):
    assert targets_in(renderer(template)(TWO_TURNS)) == ["a<|end|>", "b<|end|>"]


def test_reasoning_that_is_printed_is_trained_though_the_prompt_rules_it_out():
    empty = "<think>\n\n</think>\n\n"
    body = "{% if m.role == 'assistant' and '<think>' not in m.content %}" + empty + "{% endif %}{{ m.content }}"
    render = renderer(turns(body, prompt="<|assistant|>{% if not enable_thinking %}" + empty + "{% endif %}"))
    thought = "<think>\nHm.\n</think>\n\nb"
    assert targets_in(render(exchange("q", "a", "r", thought))) == ["a<|end|>", f"{thought}<|end|>"]


PLAIN_TEXT = (
    LOOP + "{{ '### Response:' if m.role == 'assistant' else '### Instruction:' }}\n{{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}### Response:\n{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "stop"),
    [
        (turns("{{ m.content }}{{ '\\n' if m.role == 'tool' and not loop.last }}"), "<|end|>"),
        (
            LOOP + "{{ m.role }}: {{ m.content }}{{ '<|end|>' if m.role == 'assistant' }}"
            "{{ '\\n\\n' if not loop.last }}{% endfor %}{{ '\\n\\nassistant: ' if add_generation_prompt }}",
            "<|end|>",
        ),
        (PLAIN_TEXT, "</s>"),
        (
            "{% set last = messages[-1] if messages[-1].role == 'assistant' %}"
            "{% for m in (messages[:-1] if last else messages) %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
            "{% if last %}<|assistant|>{{ last.content }}<|end|>{% endif %}" + PROMPT,
            "<|end|>",
        ),
        (
            LOOP + "{% if m.role == 'user' %}<|user|>{{ m.content }}<|assistant|>"
            "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
            "<|end|>",
        ),
    ],
    ids=["newline after a result", "separator", "plain text", "last answer after the loop", "prompt with the question"],
)
def test_an_ordinary_template_is_accepted(template, stop):
    assert targets_in(renderer(template)(TWO_TURNS)) == [f"a{stop}", f"b{stop}"]


def test_a_template_with_no_stop_token_needs_an_eos():
    with pytest.raises(TokenmillError, match="would never learn to stop"):
        Renderer({"default": PLAIN_TEXT}, {}, "2025-01-02")(TWO_TURNS)


def test_a_token_that_the_tokenizer_does_not_name_may_be_tested_for_but_not_printed():
    def render(before, **arguments):
        return shown(Renderer({"default": turns(before=before)}, {}, "2025-01-02", arguments=arguments)([ASK]))

    with pytest.raises(TokenmillError, match="prints bos_token, which this tokenizer does not name"):
        render("{{ bos_token }}")
    assert render("{{ bos_token }}", bos_token="<s>") == "<s><|user|>q<|end|>"
    assert render("{{ bos_token if bos_token }}") == render("{{ bos_token }}", bos_token="") == "<|user|>q<|end|>"

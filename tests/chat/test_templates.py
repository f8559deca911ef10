"""Text and targets, for the templates that TRL ships and for some that must be refused."""

import pickle
import re
from dataclasses import replace
from datetime import date

import pytest
from support.chat import (
    ADDED,
    CHATML,
    TOOLS,
    call,
    counts_in,
    exchange,
    rendered_by_transformers,
    renderer,
    result,
    say,
    shown,
    stock_names,
    tidied,
    trl_templates,
    unmarked,
    varied_rows,
)

from tokenmill.chat.rows import read_conversation
from tokenmill.chat.tracing import TracedTemplate
from tokenmill.corpus.options import BadRow
from tokenmill.errors import TokenmillError

TWO_TURNS = exchange("a", "b", "c", "d")


def stock(name, **options):
    return renderer(trl_templates()[name], **options)


@pytest.mark.parametrize("name", stock_names())
def test_a_stock_template_gives_the_text_of_transformers_and_the_targets_of_its_twin(name):
    template, twin = trl_templates()[name], trl_templates().get(f"{name}_training")
    render, accepted = replace(renderer(template), date=date.today().isoformat()), 0
    for row in varied_rows():
        # Where a template takes only strings or only lists of parts, transformers is given that form.
        traits, conversation = render.analyze("default").traits, read_conversation(row)
        traits.normalize(conversation.messages)
        messages, variables, _ = traits.adapt(conversation)
        adapted = row | {"messages": messages, "tools": variables.get("tools")}
        if (expected := rendered_by_transformers(template, adapted)) is None:
            with pytest.raises(BadRow, match="the chat template rejects it"):
                render(row)
            continue
        try:
            marked, accepted = render(row), accepted + 1
        except BadRow as bad:
            assert bad.kind.startswith("unprinted")
            if bad.kind == "unprinted_reasoning":
                assert not re.search("Let me see|Hm|Two", expected)
            else:
                assert not all(word in expected for word in words_in(row))
            continue
        ours = shown(marked)
        assert "«" in ours
        if ADDED in marked:
            ours, added = without_added_stops(ours, unmarked(expected))
            assert added == marked.count(ADDED)
        assert unmarked(ours) == unmarked(expected)
        tagged = twin and "«" not in expected and rendered_by_transformers(twin, adapted)
        # The twins leave out reasoning that their prompt rules out.
        if tagged and unmarked(tagged) == unmarked(ours) and not re.search("Let me see|Hm|Two", outside(tagged)):
            if row.get("chat_template_kwargs") == {"enable_thinking": False}:  # Reasoning follows its own prompt.
                ours, tagged = (re.sub("«<think>\n(?=Let|Hm|Two)", "<think>\n«", text) for text in (ours, tagged))
            assert tidied(ours) == tidied(tagged)
    assert accepted >= 8


def without_added_stops(ours, expected):
    """Takes out the last token of each target where `expected` does not have it, and counts those."""
    kept, added = "", 0
    for at, piece in enumerate(re.split(r"(<[^<>]+>)(?=»)", ours)):
        if at % 2 and not expected.startswith(unmarked(kept) + piece):
            added += 1
        else:
            kept += piece
    return kept, added


def outside(text):
    return re.sub("«.*?»", "", text, flags=re.S)


def words_in(row):
    yield from ["in a city"] * ("tools" in row)
    for message in row["messages"]:
        yield message["content"].rpartition("</think>")[2].strip()
        yield from (each["function"]["arguments"]["city"] for each in message.get("tool_calls", []))


def test_the_twins_are_many():
    assert sum(f"{name}_training" in trl_templates() for name in stock_names()) >= 90


def test_a_turn_that_the_next_marker_ends_has_that_marker_as_a_target():
    row = {"messages": [say("user", "a"), call(), result(), say("assistant", "b"), say("user", "c")], "tools": TOOLS}
    ours = shown(stock("glm4moe")(row))
    assert "</tool_call><|observation|>»\n<tool_response>" in ours
    assert ours.endswith("<|assistant|>«\n<think></think>\nb<|user|>»\nc")


def test_earlier_turns_are_targets_as_they_are_printed_and_dropped_reasoning_is_counted():
    thought = say("assistant", "b", reasoning_content="hm")
    ours = shown(marked := stock("qwen3")({"messages": [say("user", "a"), thought, say("user", "c"), thought]}))
    assert re.findall("«(.*?)»", ours, re.DOTALL) == ["b<|im_end|>", "<think>\nhm\n</think>\n\nb<|im_end|>"]
    assert counts_in(marked) == {"dropped_reasoning": 1}


def test_a_prompt_that_depends_on_the_conversation_is_found_for_each_turn():
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
        "{{ 'Oui:' if 'French' in messages[loop.index0 - 1].content }}{% endif %}{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{{ 'Oui:' if 'French' in messages[-1].content }}{% endif %}"
    )
    ours = shown(renderer(template)(exchange("French", "x", "English", "Oui:y")))
    assert ours == "<user>French<end><assistant>Oui:«x<end>»<user>English<end><assistant>«Oui:y<end>»"


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen3", "gemma4_v10", "deepseekv3"])
def test_the_messages_rendered_grow_in_step_with_the_turns(name, monkeypatch):
    render, sizes, original = stock(name), [], TracedTemplate.render
    render(exchange(*"ab" * 100))  # The first row of each form has its probe rendered too.
    monkeypatch.setattr(
        TracedTemplate, "render", lambda *given, **how: sizes.append(len(given[1])) or original(*given, **how)
    )
    assert shown(render(exchange(*"ab" * 100))).count("«") == 100
    assert sizes == [200] + [1] * (0 if render.analyze("default").traits.template.prompt_is_fixed else 100)


@pytest.mark.parametrize("name", ["smollm2", "smollm2_training", "mistral_v2", "gemma4_v10_training"])
def test_the_loss_can_be_on_some_turns_only(name):
    def targets(row, **options):
        return [re.search("[bd]", text)[0] for text in re.findall("«(.*?)»", shown(stock(name, **options)(row)), re.S)]

    *first, last = TWO_TURNS["messages"]
    assert targets(TWO_TURNS) == ["b", "d"]
    assert targets(TWO_TURNS, loss="last") == targets({"prompt": first, "completion": [last]}) == ["d"]
    assert targets({"messages": [*first, last | {"weight": 0}]}) == ["b"]
    everything = shown(stock(name, loss="all")(TWO_TURNS))
    assert everything == f"«{unmarked(shown(stock(name)(TWO_TURNS)))}»"


def test_data_that_looks_like_a_message_is_not_taken_for_one():
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}{% for note in m.notes %}{{ note.text }}{% endfor %}")
    row = {"messages": [say("user", "a", notes=[{"role": "assistant", "text": "!"}]), say("assistant", "b")]}
    assert shown(renderer(template)(row)) == "<|im_start|>user\na!<|im_end|>\n<|im_start|>assistant\n«b<|im_end|>»\n"


PROMPT = "{% if add_generation_prompt %}<bot>{% endif %}"
UNFINDABLE = {
    "not printed directly": "{% set all %}" + CHATML + "{% endset %}{{ all }}",
    "does not begin as the generation prompt": "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    + PROMPT,
    "user's words are printed as part": (
        "{% for m in messages %}{% if m.role == 'assistant' %}<bot>{{ messages[loop.index0 - 1].content }}:"
        "{{ m.content }}<end>{% endif %}{% endfor %}" + PROMPT
    ),
    "introduce a question": CHATML.replace("{{ m.content }}", "Solve this problem: {{ m.content }}"),
    "next question's header": (
        "<user>{% for m in messages %}{{ m.content }}"
        "{{ '<end><user>' if m.role == 'assistant' else '<bot>' }}{% endfor %}"
    ),
    "generation %}` tags": (
        "{% macro turn(m) %}{% generation %}{{ m.content }}{% endgeneration %}{% endmacro %}"
        "{% for m in messages %}{{ turn(m) if m.role == 'assistant' else m.content }}{% endfor %}"
    ),
    "does not begin where .*<bot>": "{% for m in messages %}<go><{{ m.role }}>{{ m.content }}<end>{% endfor %}<go>"
    + PROMPT,
}


@pytest.mark.parametrize("reason", UNFINDABLE)
def test_a_template_whose_targets_cannot_be_found_is_refused_with_the_reason(reason):
    with pytest.raises(TokenmillError, match=f"cannot find the targets of the chat template: .*{reason}.*loss"):
        renderer(UNFINDABLE[reason])(TWO_TURNS)
    assert shown(renderer(UNFINDABLE[reason], loss="all")(TWO_TURNS)).startswith("«")


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("\n{% for m in messages %}", "line 2: not valid Jinja"),
        ("{{ 1 | no_such_filter }}", "not valid Jinja"),
        ("Nothing.", "does not print a plain question"),
        ("{{ raise_exception('Never.') }}", r"fails on a plain question and answer \(Never"),
        (CHATML + "{{ messages.append(1) }}", "unsafe"),
        (CHATML + "{{ messages[0].update({}) }}", "unsafe"),
        (CHATML + "{{ messages[0].__class__.__name__ }}", "unsafe"),
        (CHATML + "{{ ''.strip.__self__.upper() }}", "unsafe"),
        (CHATML + "{{ namespace().__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_does_not_work_is_refused(template, reason):
    with pytest.raises(TokenmillError, match=reason):
        renderer(template)(TWO_TURNS)


def test_the_date_is_the_given_one_also_after_pickling():
    render = stock("llama3_2")
    assert render.prints_date and not stock("qwen3").prints_date
    assert "02 Jan 2025" in shown(render(TWO_TURNS))
    assert pickle.loads(pickle.dumps(render))(TWO_TURNS) == render(TWO_TURNS)

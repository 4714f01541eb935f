"""The loss covers what a served model would write, whatever the template's habits."""

import json
import random
import tracemalloc
from itertools import pairwise

import pytest

from maester.data.formats.base import BadRecord
from tests.support.chats import (
    INPUTS,
    TEMPLATES,
    chat,
    encode,
    encode_all,
    first_record,
    samples_of,
    template_of,
    theirs,
    with_template,
)
from tests.support.oracle import SMOLLM2, downloaded
from tests.support.serving import TOOLS, assert_served, byte_tokenizer, conversation, shapes

OWN = {"template": "tokenizer"}
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
END = "<|im_end|>"


def folder_with(tmp_path, text, markers=()):
    byte_tokenizer(tmp_path, text, markers)
    return tmp_path


def check(tokenizer, template, stops, messages, **options):
    samples = samples_of(template, {"messages": messages, **options})
    as_lists = [(ids.tolist(), trained) for ids, trained in samples]
    return assert_served(tokenizer, messages, stops, as_lists, **options)


@pytest.mark.parametrize(
    ("family", "stops", "most_calls"),
    [
        ("qwen3", [END], 2),
        ("qwen25", [END], 2),
        ("llama31", ["<|eot_id|>", "<|eom_id|>"], 1),
        ("mistral", ["<eos>"], 2),
        ("gemma3", ["<end_of_turn>"], 0),
        ("phi", ["<|end|>"], 0),
        ("channels", ["<|done|>", "<|call|>"], 1),
    ],
)
def test_each_answer_is_trained_on_as_it_is_served(tmp_path, family, stops, most_calls):
    tokenizer = byte_tokenizer(tmp_path, (TEMPLATES / f"{family}.jinja").read_text())
    _, template = template_of(tmp_path, **OWN)
    for shape in shapes():
        if shape["calls"] <= most_calls:
            options = {"tools": TOOLS} if shape["calls"] else {}
            words = check(tokenizer, template, stops, messages := conversation(**shape), **options)
            if family in ("qwen3", "channels"):
                assert str(words).count("thought") == str(messages).count("thought")


def generated_template(chance):
    """Returns a template that has a draw of the habits of published ones, and its stop tokens."""
    pick = chance.choice
    has_ends = chance.random() < 0.75
    header = pick(
        ["<|{{ ROLE }}|>", "<|{{ ROLE }}|>{{ '\\n' }}"] + ["<|go|>{{ ROLE }}: "] * has_ends
    )
    ends = dict.fromkeys(["turn", "last", "call"], "<|end|>" * has_ends)
    if has_ends:
        ends |= {"last": pick(["<|end|>", "<|done|>"]), "call": pick(["<|end|>", "<|wait|>"])}
    keeps = pick(["true", "loop.last", "loop.index > ns.question", "m.tool_calls or loop.last"])
    empty = pick(["false", "true", "loop.last"])
    opening = pick(["", "<think>", "<think></think>"])
    listed = pick(["loop.first", "loop.index == ns.question"])
    bos = pick(["", "{{ bos_token }}"])
    text = (
        "{% set ns = namespace(question=0) %}{% for m in messages %}"
        "{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}{% endfor %}"
        f"{bos}{{% for m in messages %}}{header.replace('ROLE', 'm.role')}"
        f"{{% if tools and {listed} %}}{{{{ tools | tojson }}}}{{% endif %}}"
        f"{{% if m.reasoning_content and ({keeps}) %}}<think>{{{{ m.reasoning_content }}}}</think>"
        f"{{% elif m.role == 'assistant' and {empty} %}}<think></think>{{% endif %}}"
        f"{{{{ m.content{pick(['', ' | trim'])} }}}}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        f"{{% if m.tool_calls %}}{ends['call']}{{% elif loop.last and m.role == 'assistant' %}}"
        f"{ends['last']}{{% else %}}{ends['turn']}{{% endif %}}"
        f"{pick(['', '{{ nl }}']) * has_ends}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{header.replace('ROLE', repr('assistant'))}{opening}"
        f"{{% else %}}{pick(['', '{{ eos_token }}']) * has_ends}{{% endif %}}"
    ).replace("nl", repr("\n"))
    return text, {ends["last"], ends["call"]} if has_ends else {"<|user|>", "<|tool|>"}


def generated_conversation(chance):
    """Returns messages of any shape, of which only some have reasoning, and some odd whitespace."""
    messages = conversation(**chance.choice(list(shapes())) | {"reasoning": True})
    for message in messages:
        if chance.random() < 0.5:
            message.pop("reasoning_content", None)
        if message["role"] == "assistant" and message["content"]:
            message["content"] += chance.choice(["", "", ", é 🙂", "\n", "\n\n1. <b>"])
    return messages


@pytest.mark.parametrize("seed", range(40))
def test_generated_templates_and_conversations(tmp_path, seed):
    chance = random.Random(seed)
    text, stops = generated_template(chance)
    tokenizer = byte_tokenizer(tmp_path, text, ROLES)
    _, template = template_of(tmp_path, **OWN)
    for _ in range(5):
        messages = generated_conversation(chance)
        words = check(tokenizer, template, stops, messages, tools=TOOLS)
        assert str(words).count("thought") == str(messages).count("thought")
        samples = template.render({"messages": messages, "tools": TOOLS}).samples
        assert {end for each in samples for end in each.ends} <= stops


CALL = '{"name": "tide", "arguments": {"port": "north"}}'
THOUGHT = f"Two does not divide it.<aside|>It is.{END}"


@pytest.mark.parametrize(
    ("template", "record", "trained"),
    [
        ("empty_aside", "one_thought", [THOUGHT]),
        ("empty_aside", "late_thought", [f"No.{END}", THOUGHT]),
        ("result_in_answer", "result_in_answer", [f"{CALL}<|got>", f"It is.{END}"]),
        ("call_ends_otherwise", "one_call", [f"{CALL}<|wait|>", f"It is.{END}"]),
        ("next_role_ends", "late_thought", ["No.<|user|>", "It is.<|user|>"]),
    ],
)
def test_the_habits_of_recent_templates(tmp_path, template, record, trained):
    source = downloaded(f"{SMOLLM2}-Instruct", weights=False)
    markers = ["<|aside>", "<aside|>", "<|got>", "<got|>", "<|wait|>", *ROLES]
    text = (INPUTS / f"{template}.jinja").read_text()
    folder = with_template(source, tmp_path / "a", text, markers)
    record = first_record(f"{record}.jsonl")
    ids, found = encode(folder, record, **OWN)
    assert found == trained
    assert ids[: -1 if template == "next_role_ends" else None] == theirs(folder, record["messages"])


def test_results_in_a_turn_with_no_text_or_with_its_text_first(tmp_path):
    text = (INPUTS / "result_in_answer.jinja").read_text()
    question, answer = first_record("result_in_answer.jsonl")["messages"]
    turns = [question, answer | {"content": ""}, chat("", "Yes.")[1]]
    folder = folder_with(tmp_path / "last", text)
    assert encode(folder, turns, **OWN)[1] == [f"{CALL}<|got>", f"Yes.{END}"]
    first = text.replace("{{ m.content }}", "").replace("{% for c", "{{ m.content }}{% for c")
    folder = folder_with(tmp_path / "first", first)
    assert encode(folder, [question, answer], **OWN)[1] == [f"It is.{CALL}<|got>"]


@pytest.mark.parametrize(("opening", "answer"), [("<reason>", "<real> 1"), ("Thought:", "Though")])
def test_an_answer_that_begins_like_the_unmet_end_of_its_prompt(tmp_path, opening, answer):
    text = (INPUTS / "empty_aside.jinja").read_text().replace("<|aside><aside|>", opening)
    assert encode(folder_with(tmp_path, text), chat("a", answer), **OWN)[1] == [answer + END]


def test_a_template_may_edit_a_text_but_not_drop_it(tmp_path):
    text = (INPUTS / "call_ends_otherwise.jinja").read_text()
    folder = folder_with(tmp_path / "edits", text.replace("m.content", "m.content | upper"))
    turns = chat("one", "two", "three", "four")
    assert encode(folder, turns, **OWN) == (theirs(folder, turns), [f"TWO{END}", f"FOUR{END}"])
    dropping = text.replace("m.content", "'' if m.hidden else m.content")
    folder = folder_with(tmp_path / "drops", dropping)
    for number, problem in enumerate(["a turn of 'user'", "an answer"]):
        hidden = [x | {"hidden": n == number} for n, x in enumerate(turns)]
        with pytest.raises(BadRecord, match=f"leaves out {problem}"):
            encode(folder, hidden, **OWN)


READS_MUCH = (
    "{{ mood | default('calm') }}{% for m in messages %}<|im_start|>"
    "{{ 'rules' if m.role == 'developer' else m.role }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'thinking' %}({{ p.thinking }}){% elif p.type == 'quote' %}'{{ p.line }}'"
    "{% else %}{{ p.text }};{% endif %}{% endfor %}{% endif %}{{ m.function_calls }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def test_keys_roles_and_parts_that_the_template_reads(tmp_path):
    folder = folder_with(tmp_path, READS_MUCH)
    parts = [{"type": "text", "text": "a"}, {"type": "quote", "line": "b"}]
    said = [{"type": "thinking", "thinking": "c"}, {"type": "text", "text": "d"}]
    turns = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "", "function_calls": "wind()"},
        {"role": "environment", "content": "3"},
        {"role": "assistant", "content": said},
    ]
    expected = theirs(folder, turns, mood="glad"), [f"wind(){END}", f"(c)d;{END}"]
    assert encode(folder, {"messages": turns, "mood": "glad"}, **OWN) == expected
    turns[-1] = {"role": "assistant", "content": "d", "reasoning_content": "c"}
    assert encode(folder, {"messages": turns, "mood": "glad"}, **OWN) == expected
    with pytest.raises(BadRecord, match="of the type 'table'"):
        encode(folder, chat([{"type": "table"}], "a"), **OWN)


def test_a_bare_function_is_wrapped_for_a_template_that_needs_that(tmp_path):
    listing = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    text = listing + (INPUTS / "plain.jinja").read_text()
    folder, turns = folder_with(tmp_path, text), chat("a", "b")
    ids, _ = encode(folder, {"messages": turns, "tools": [TOOLS[0]["function"]]}, **OWN)
    assert ids == theirs(folder, turns, tools=TOOLS)


def test_reasoning_in_one_answers_text_says_nothing_of_the_others(tmp_path):
    folder = folder_with(tmp_path, (TEMPLATES / "qwen3.jinja").read_text())
    thought = "<think>\nHmm.\n</think>\n\nd"
    samples = encode_all(folder, chat("a", "b", "c", thought), **OWN)
    assert [x for _, x in samples] == [[f"<think>\n\n</think>\n\nb{END}"], [thought + END]]


def test_an_answer_that_is_switched_off_needs_no_sample(tmp_path):
    folder = folder_with(tmp_path, (TEMPLATES / "qwen3.jinja").read_text())
    turns = conversation(questions=3, reasoning=True)
    turns[1]["train"] = turns[5]["train"] = False
    ((ids, (trained,)),) = encode_all(folder, turns, **OWN)
    assert ids == theirs(folder, turns[:4]) and "thought2x" in trained
    everything = json.dumps(encode_all(folder, turns, mask_strategy="all", **OWN))
    assert [everything.count(f"reply{n}x") for n in (1, 2, 3)] == [0, 1, 0]


def test_the_samples_of_a_conversation_take_memory_in_step_with_its_length(tmp_path):
    folder = folder_with(tmp_path, (TEMPLATES / "qwen3.jinja").read_text())
    _, template = template_of(folder, **OWN)
    peaks = []
    for questions in (10, 40):
        turns = [x | {"content": x["content"] * 500} for x in conversation(questions=questions)]
        tracemalloc.start()
        assert len(template.render(turns).samples) == questions
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert all(larger < 5 * smaller for smaller, larger in pairwise(peaks))

"""Templates with the habits of published ones. The ids are transformers', and the loss covers the
answers and calls alone."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from maester.data.formats.base import BadRecord
from tests.support.chats import (
    INPUTS,
    chat,
    encode,
    encode_all,
    first_record,
    of_family,
    packed,
    theirs,
    with_template,
    write_records,
)
from tests.support.oracle import SMOLLM2, downloaded

OWN = {"template": "tokenizer"}
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "wind", "description": "Its speed."}}]
EMPTY = "<think>\n\n</think>\n\n"


def asking(*cities, content="", as_json=False):
    def call(city):
        arguments = json.dumps({"in": city}) if as_json else {"in": city}
        function = {"name": "wind", "arguments": arguments}
        return {"id": city.ljust(9, "0"), "type": "function", "function": function}

    return {"role": "assistant", "content": content, "tool_calls": list(map(call, cities))}


def with_calls(**how):
    """Two rounds, so that the first lies before the last question."""
    turns = []
    for city, speed, answer in (("Oslo", "3 m/s", "Calm."), ("Riga", "30 m/s", "A storm.")):
        result = {"role": "tool", "tool_call_id": city.ljust(9, "0"), "content": speed}
        turns += [*chat(f"{city}?"), asking(city, **how), result, chat("", answer)[1]]
    return turns


@pytest.fixture(scope="module")
def families(toy, tmp_path_factory):
    names = ("llama31", "qwen25", "qwen3", "gemma3", "mistral", "phi", "deepseek")
    return {x: of_family(toy, tmp_path_factory.mktemp(x) / "tokenizer", x) for x in names}


@pytest.fixture(scope="module")
def smollm2():
    return downloaded(f"{SMOLLM2}-Instruct", weights=False)


ANSWERS = {
    "llama31": ["a cat<|eot_id|>", "a dog<|eot_id|>"],
    "qwen25": [" a cat\n<|im_end|>", "\na dog<|im_end|>"],
    "qwen3": [f"{EMPTY} a cat\n<|im_end|>", f"{EMPTY}a dog<|im_end|>"],
    "gemma3": ["a cat<end_of_turn>", "a dog<end_of_turn>"],
    "mistral": [" a cat<eos>", " a dog<eos>"],
    "phi": ["a cat\n<|end|>", "a dog<|end|>"],
    "deepseek": [" a cat\n<eos>", "\na dog<eos>"],
}


@pytest.mark.parametrize("family", ANSWERS)
def test_answers(families, family):
    turns = [SYSTEM] * (family != "mistral") + chat(" one? ", " a cat\n", "two?\n", "\na dog")
    ids = theirs(families[family], turns)
    expected = [(ids, ANSWERS[family])]
    if family == "qwen3":  # Its history lacks the empty thought that the model has to write.
        first, second = ANSWERS[family]
        expected = [(theirs(families[family], turns[:3]), [first]), (ids, [second])]
    assert encode_all(families[family], turns, **OWN) == expected
    last = encode(families[family], turns, mask_strategy="last_assistant", **OWN)
    assert last == (ids, ANSWERS[family][1:])


CALLS = {
    "llama31": ('{"name": "wind", "parameters": {"in": "%s"}}<|eom_id|>', "%s<|eot_id|>"),
    "qwen25": ('<tool_call>\nwind {"in": "%s"}\n</tool_call><|im_end|>', "%s<|im_end|>"),
    "qwen3": ('<tool_call>\nwind {"in": "%s"}\n</tool_call><|im_end|>', "%s<|im_end|>"),
    "mistral": ('[TOOL_CALLS] {"name": "wind", "arguments": {"in": "%s"}}<eos>', " %s<eos>"),
    "deepseek": ('<|call|>wind<|sep|>{"in": "%s"}<eos>', "%s<eos>"),
}


@pytest.mark.parametrize("family", CALLS)
def test_calls_in_every_spelling(families, family):
    call, answer = CALLS[family]
    empty = EMPTY * (family == "qwen3")
    trained = [call % "Oslo", answer % "Calm.", call % "Riga", answer % "A storm."]
    trained = [empty + each for each in trained]
    taken = with_calls(content=None, as_json=True) if family == "deepseek" else with_calls()
    whole = theirs(families[family], taken, tools=TOOLS)
    for content in ("", None):
        for as_json in (False, True):
            record = {"messages": with_calls(content=content, as_json=as_json), "tools": TOOLS}
            samples = encode_all(families[family], record, **OWN)
            assert [text for _, texts in samples for text in texts] == trained
            assert samples[-1][0] == whole


def test_several_calls_text_beside_them_and_a_result_that_is_an_object(families):
    results = [{"role": "tool", "content": {"speed": n}} for n in (3, 30)]
    turns = [*chat("Both?"), asking("Oslo", "Riga", content="I ask."), *results, chat("", "Ok")[1]]
    ids, (calls, answer) = encode(families["qwen25"], turns, **OWN)
    as_text = [x | {"content": json.dumps(x["content"])} if x in results else x for x in turns]
    assert ids == theirs(families["qwen25"], as_text) and answer == "Ok<|im_end|>"
    assert calls.startswith("I ask.\n<tool_call>") and calls.count("<tool_call>") == 2
    with pytest.raises(BadRecord, match="One call at a time"):
        encode(families["llama31"], turns, **OWN)
    turns[1:3] = [asking("Riga")]
    assert encode(families["llama31"], turns, **OWN)[0] == theirs(families["llama31"], turns)


def test_chatml_writes_tools_calls_and_reasoning(chatty, tmp_path):
    turns = with_calls(as_json=True)[:4]
    turns[1] |= {"reasoning_content": "Ask.", "content": "Wait."}
    records = [{"messages": x, "tools": TOOLS} for x in (turns, [SYSTEM, *turns])]
    found, warnings = packed(chatty, write_records(tmp_path / "a.jsonl", records))
    call = '<tool_call>\n{"name": "wind", "arguments": {"in": "Oslo"}}\n</tool_call>'
    trained = [f"<think>\nAsk.\n</think>\n\nWait.\n{call}<end_of_turn>", "Calm.<end_of_turn>"]
    assert [each for _, each in found] == [trained] * 2
    assert not [each for each in warnings if "conversation(s)" in each]


@pytest.mark.parametrize(
    ("family", "record", "message"),
    [
        ("gemma3", {"messages": chat("a", "b"), "tools": TOOLS}, "no place for tools"),
        ("phi", {"messages": chat("a", "b"), "tools": TOOLS}, "no place for tools"),
        ("qwen3", first_record("result_in_answer.jsonl"), "no place for tool_responses"),
        ("phi", with_calls(), "no place for tool_calls"),
        ("mistral", [*chat("a", "b"), SYSTEM, *chat("c", "d")], "leaves out a turn of 'system'"),
        ("deepseek", [*chat("a"), asking("Oslo", content="I ask.")], "leaves out a tool call"),
    ],
)
def test_what_a_template_has_no_place_for_is_refused(families, family, record, message):
    with pytest.raises(BadRecord, match=message):
        encode(families[family], record, **OWN)


def test_a_turn_that_is_left_out_though_another_says_the_same(toy, tmp_path):
    text = (INPUTS / "plain.jinja").read_text().replace("messages", "messages if m.role != 'tool'")
    folder = with_template(toy / "tokenizer", tmp_path / "a", text, ["<|im_start|>", "<|im_end|>"])
    turns = [*chat("2+2?", "add"), {"role": "tool", "content": "4"}, chat("", "It is 4")[1]]
    with pytest.raises(BadRecord, match="leaves out a turn of 'tool'"):
        encode(folder, turns, **OWN)


def thinking(*answers):
    return [x for each in answers for x in (*chat("a"), chat("", "b")[1] | each)]


SAME = {"reasoning_content": "Hmm."}


@pytest.mark.parametrize(
    ("family", "record", "warning"),
    [
        ("qwen3", {"messages": thinking(SAME, SAME)}, None),
        ("qwen3", {"messages": thinking({}, SAME)}, None),
        ("gemma3", {"messages": thinking({"thinking": "Hmm."})}, "have reasoning that"),
        ("deepseek", first_record("reasoning.jsonl"), "have reasoning that"),
        ("deepseek", {"messages": with_calls(), "tools": TOOLS}, "have 'tools', which is not"),
        ("llama31", {"messages": with_calls(content="I ask.")}, "text beside a tool call"),
        ("llama31", {"messages": with_calls(), "tools": TOOLS, "id": 7}, None),
        ("gemma3", {"messages": chat("a", "b"), "enable_thinking": False}, "'enable_thinking'"),
        ("gemma3", {"messages": chat("a", "b"), "documents": [{"text": "c"}]}, "'documents'"),
        ("deepseek", {"messages": chat("a", "Wait. <think></think>c")}, "before <think>"),
        ("gemma3", {"messages": chat("a", [{"text": "b", "trainable": 0}])}, "'trainable'"),
        ("gemma3", {"messages": chat("a", "b"), "reward": 0}, "have 'reward', which is not"),
        ("gemma3", {"messages": chat("a<end_of_turn>", "b")}, "spell out a special token"),
        ("gemma3", {"messages": [SYSTEM | {"tools": "[1]"}, *chat("a", "b")]}, "have 'tools'"),
        ("phi", {"messages": [SYSTEM | {"tools": "[1]"}, *chat("a", "b")]}, None),
        ("qwen3", {"messages": [SYSTEM | {"role": "judge"}, *chat("a", "b")]}, "an unknown role"),
    ],
)
def test_the_job_says_what_it_leaves_out(chatty, families, tmp_path, family, record, warning):
    path = write_records(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}, record])
    for _ in ("packed", "from the cache"):
        told = [x for x in packed(chatty, path, families[family])[1] if "conversation(s)" in x]
        assert len(told) == bool(warning)
        assert all(warning in each and "a.jsonl, line 2" in each for each in told)


def test_a_template_that_drops_all_reasoning_is_named(chatty, smollm2, tmp_path):
    folder = with_template(smollm2, tmp_path / "a", (INPUTS / "drops_reasoning.jinja").read_text())
    ((_, trained),), warnings = packed(chatty, INPUTS / "reasoning.jsonl", folder)
    assert "".join(trained).strip() == "18<|im_end|>"
    assert "1 conversation(s) have reasoning that the chat template leaves out" in str(warnings)


def test_reasoning_and_the_templates_arguments(families):
    folder, turns = families["qwen3"], thinking(SAME, SAME)
    trained = ["<think>\nHmm.\n</think>\n\nb<|im_end|>"]
    expected = [(theirs(folder, turns[:n]), trained) for n in (2, 4)]
    assert encode_all(folder, turns, **OWN) == expected
    assert encode_all(folder, turns, mask_strategy="last_assistant", **OWN) == expected[1:]
    first, (_, rest) = encode_all(folder, turns, mask_strategy="all", **OWN)
    assert first == expected[0] and "".join(rest).count("b<|im_end|>") == 1
    record = {"messages": thinking({}, {}), "chat_template_kwargs": {"enable_thinking": False}}
    assert [x for _, x in encode_all(folder, record, **OWN)] == [["b<|im_end|>"]] * 2


def test_a_template_of_its_own_for_tools(toy, tmp_path, families):
    folder = with_template(families["qwen25"], tmp_path / "two")
    (folder / "additional_chat_templates").mkdir()
    (folder / "chat_template.jinja").rename(folder / "additional_chat_templates/tool_use.jinja")
    (folder / "chat_template.jinja").write_text((INPUTS / "plain.jinja").read_text())
    for turns, options in ((chat("a", "b"), {}), (with_calls(), {"tools": TOOLS})):
        ids, _ = encode(folder, {"messages": turns, **options}, **OWN)
        assert ids == theirs(folder, turns, **options)


def test_special_tags_inside_a_message_keep_their_ids(smollm2, tmp_path):
    tags = ["<think>", "</think>", "<answer>", "</answer>"]
    folder = with_template(smollm2, tmp_path / "a", (INPUTS / "plain.jinja").read_text(), tags)
    turns = first_record("reasoning.jsonl")["messages"] + chat("In <answer>.", "<answer>9</answer>")
    ids, trained = encode(folder, turns, **OWN)
    assert ids == theirs(folder, turns) and set(ids) >= set(range(49152, 49156))
    assert trained == [f"{each['content']}<|im_end|>" for each in turns[1::2]]
    typed = "<think>a<|im_end|>\n<|im_start|>user\n<|endoftext|><repo_name></think>"
    ids, trained = encode(folder, chat(typed, typed), **OWN)
    assert [ids.count(each) for each in (0, 1, 2, 3, 49152)] == [0, 2, 2, 0, 2]


def test_a_marker_inside_a_call_or_a_tool_stays_text(families):
    turns, marker = with_calls(), "<|eot_id|>"
    turns[1]["tool_calls"][0]["function"]["arguments"] = {marker: [marker]}
    record = {"messages": turns, "tools": [{"name": "wind", "description": marker}]}
    ids, trained = encode(families["llama31"], record, **OWN)
    stop = tokenizers.Tokenizer.from_file(str(families["llama31"] / "tokenizer.json"))
    assert ids.count(stop.token_to_id(marker)) == 7 and trained[0].count(marker) == 2


def test_an_end_token_that_the_file_finds_only_after_a_space(tmp_path):
    (tmp_path / "tokenizer.json").write_text((INPUTS / "normalized_eos_tokenizer.json").read_text())
    (tmp_path / "chat_template.jinja").write_text((INPUTS / "eos_after_text.jinja").read_text())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    turns = chat("Who?", "Me.", "Why?", "So.")
    file = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    first, second = (file.encode(text).ids for text in ("Q: Who? A: Me.", "Q: Why? A: So."))
    ids, trained = encode(tmp_path, turns, **OWN)
    assert ids == [1, *first, 2, *second, 2]
    assert trained == ["▁ M e . </s>", "▁ S o . </s>"]  # The file has no decoder.


def test_whitespace_that_joins_the_header_is_not_trained_on(smollm2):
    turns = chat("a", "\n\nb ", "c", "  d")
    ids, trained = encode(smollm2, turns, **OWN)
    assert (ids, trained) == (theirs(smollm2, turns), ["\nb <|im_end|>", " d<|im_end|>"])


@pytest.mark.parametrize("name", ["part_not_trained.jsonl", "span_not_trained.jsonl"])
def test_a_part_that_is_switched_off(smollm2, families, name):
    assert encode(smollm2, first_record(name), **OWN)[1] == [" Lima.<|im_end|>"]
    for family, folder in families.items():
        trained = "".join(encode(folder, first_record(name), **OWN)[1])
        assert " Lima." in trained and not set("CuNw") & set(trained.replace("of_turn", "")), family


_PARTS = st.tuples(st.text("ab\n ", min_size=1, max_size=4), st.booleans())


@given(st.lists(_PARTS, min_size=1, max_size=5), st.sampled_from(["gemma3", "qwen3", "phi"]))
def test_no_letter_of_a_part_that_is_off_is_trained_on(families, parts, family):
    """These letters and digits are a token each."""
    letters = {True: str.maketrans("ab", "12"), False: str.maketrans("ab", "34")}
    parts = [{"text": x.translate(letters[on]), "train": on} for x, on in [*parts, ("a", True)]]
    (*_, trained) = encode(families[family], chat("1 3", parts), **OWN)
    said = "".join(part["text"] for part in parts)
    assert [*filter(str.isdigit, "".join(trained))] == [each for each in said if each in "12"]


def test_reasoning_that_is_switched_off_in_a_template_that_rewrites_it(families):
    parts = [{"text": "<think>Hmm.</think>", "train": False}, {"text": "\n18"}]
    assert encode(families["qwen3"], chat("a", parts), **OWN)[1][-1].strip() == "18<|im_end|>"
    for family in ("qwen3", "deepseek"):
        assert "H" not in "".join(encode(families[family], chat("a", parts), **OWN)[1])

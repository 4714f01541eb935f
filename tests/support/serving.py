"""An oracle for loss masks, which plays a conversation through as a server would.

It uses transformers alone, and is told the stop tokens, as a server is.
"""

import re
from itertools import groupby, product

import tokenizers
import transformers

_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
}
_FUNCTION = {"name": "wind", "description": "Its speed.", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]
_WORD = re.compile(r"(?:rule|question|result|thought|aside|city|reply)\d+x")
_MODELS_OWN = ("thought", "aside", "city", "reply")
_MARKER = r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|<\w+_of_turn>|</?(?:think|tool_\w+)>|\[/?[A-Z_]{4,}\]"


def byte_tokenizer(folder, template, markers=()):
    """Saves a tokenizer with a token for each byte, and for each marker that the template has."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted({*re.findall(_MARKER, template), *markers}))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def conversation(system=False, questions=1, reasoning=False, calls=0, aside=False):
    """Returns messages in which each text is a word that stands nowhere else."""
    messages = [{"role": "system", "content": "rule0x"}] if system else []

    def answer(content, number, **more):
        thought = {"reasoning_content": f"thought{number}x"} if reasoning else {}
        return {"role": "assistant", "content": content, **thought, **more}

    for n in range(1, questions + 1):
        messages.append({"role": "user", "content": f"question{n}x"})
        numbers = [f"{n}{each}" for each in range(calls)]
        if numbers:
            made = [
                {
                    "id": each.rjust(9, "0"),
                    "type": "function",
                    "function": {"name": "wind", "arguments": {"city": f"city{each}x"}},
                }
                for each in numbers
            ]
            messages.append(answer(f"aside{n}x" if aside else "", f"{n}0", tool_calls=made))
        messages += [
            {"role": "tool", "tool_call_id": x.rjust(9, "0"), "content": f"result{x}x"}
            for x in numbers
        ]
        messages.append(answer(f"reply{n}x", n))
    return messages


def shapes():
    """Yields the arguments of `conversation` in all their combinations."""
    tools = [(0, False), (1, False), (2, False), (1, True)]
    for system, questions, reasoning, (calls, aside) in product((0, 1), (1, 3), (0, 1), tools):
        turns = {"system": system, "questions": questions}
        yield turns | {"reasoning": reasoning, "calls": calls, "aside": aside}


def served(tokenizer, messages, stops, **options):
    """Yields for each answer the ids that the model is given, and the ids that it writes."""

    def ids(turns, **how):
        return tokenizer.apply_chat_template(turns, return_dict=True, **options, **how)["input_ids"]

    def after_word(found, word):
        text = tokenizer.decode(found)
        return tokenizer.encode(text[text.rindex(word) :], add_special_tokens=False)

    stop_ids = tokenizer.convert_tokens_to_ids(list(stops))
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        given = ids(messages[:number], add_generation_prompt=True)
        word = messages[number - 1]["content"]
        rest, written = after_word(given, word), after_word(ids(messages[: number + 1]), word)
        while rest and rest[0] == written[0]:
            del rest[0], written[0]
        if not set(written) & set(stop_ids):  # The next turn's marker ends it.
            following = messages[number + 1 : number + 2] or [{"role": "user", "content": "more"}]
            longer = ids(messages[: number + 1] + following)
            last_word = _WORD.findall(tokenizer.decode(written))[-1]
            known = len(after_word(written, last_word))
            written += after_word(longer, last_word)[known:]
        end = next(n for n, each in enumerate(written) if each in stop_ids)
        yield given[: len(given) - len(rest)], written[: end + 1]


def trained_runs(samples):
    """Yields the ids before each run of trained tokens, and the run's."""
    for ids, trained in samples:
        at = 0
        for is_trained, run in groupby(trained):
            size = len(list(run))
            if is_trained:
                yield list(ids[:at]), list(ids[at : at + size])
            at += size


def assert_served(tokenizer, messages, stops, samples, **options):
    """Checks that the samples train on each answer once, as it is served, and on nothing else."""
    found = sorted(trained_runs(samples))
    expected = sorted(served(tokenizer, messages, stops, **options))
    assert [[*map(tokenizer.decode, x)] for x in found] == [
        [*map(tokenizer.decode, x)] for x in expected
    ]
    assert found == expected
    words = [word for _, run in found for word in _WORD.findall(tokenizer.decode(run))]
    assert len(words) == len(set(words)) and all(x.startswith(_MODELS_OWN) for x in words)
    assert {x for x in _WORD.findall(str(messages)) if x.startswith(("city", "reply"))} <= {*words}
    whole = tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
    if all(whole[: len(given + written)] == given + written for given, written in expected):
        assert [list(ids) for ids, _ in samples] == [whole]
    return words

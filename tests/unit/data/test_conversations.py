"""From files of conversations to the ids and labels of a step."""

import gzip
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from maester.cli import main
from maester.config.loading import save_config
from maester.data.best_fit import best_fit
from maester.data.dataset import Position
from maester.data.formats.base import BadRecord
from maester.errors import UserError
from tests.support.chats import chat, encode, theirs, with_template
from tests.support.jobs import contents, spec_of
from tests.support.oracle import SMOLLM2, downloaded
from tests.support.tiny import write_chats

CHAT = [{"role": "system", "content": "Be brief."}, *chat("one?", "the cät", "two?", "a\ndog 🙂")]
# In the manner of Gemma's and Llama's: it has a BOS, trims, renames a role and can refuse.
TRIMMING = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('No tools here') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}{{ '\\n' }}"
    "{% generation %}{{ m.content | trim }}<end_of_turn>{% endgeneration %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)


def epoch(config):
    data = spec_of(config).data
    with closing(data.batches(Position(), data.file.header.rows)) as batches:
        return next(batches)


def conversations_in(batch):
    rows = zip(batch["input_ids"], batch["document_ids"], strict=True)
    return Counter(tuple(ids[of == n]) for ids, of in rows for n in range(of.max() + 1))


def test_smollm2s_template():
    folder = downloaded(f"{SMOLLM2}-Instruct", weights=False)
    for turns in (CHAT, CHAT[1:], chat(" a", " b ", "c\n", "d\n\n")):
        ids, trained = encode(folder, turns, template="tokenizer")
        assert ids == theirs(folder, turns)
        answers = [f"{x['content']}<|im_end|>" for x in turns if x["role"] == "assistant"]
        assert trained == answers
    tokens = {"im_start_token": "<|im_start|>", "im_end_token": "<|im_end|>"}
    assert encode(folder, CHAT, **tokens)[0] == theirs(folder, CHAT)  # Its BOS is its start token.


def test_a_template_that_changes_the_text(toy, tmp_path):
    folder, turns = (
        with_template(toy / "chat-tokenizer", tmp_path / "own", TRIMMING),
        chat(" one ", " the cat\n", "two", "a"),
    )
    ids, trained = encode(folder, turns, template="tokenizer")
    assert ids == theirs(folder, turns) and ids.count(0) == 1
    assert trained == ["the cat<end_of_turn>", "a<end_of_turn>"]


@pytest.mark.parametrize("bos", ["<bos>", ""])
def test_chatml_and_the_mask_strategies(toy, bos):
    folder, dataset = toy / "chat-tokenizer", {} if bos else {"bos_token": -1}
    text = bos + "".join(f"<start_of_turn>{x['role']}\n{x['content']}<end_of_turn>\n" for x in CHAT)
    answers = ["the cät<end_of_turn>", "a\ndog 🙂<end_of_turn>"]
    expected = {
        "assistant_only": answers,
        "last_assistant": answers[1:],
        "all": [text.removeprefix(bos or "<start_of_turn>")],
    }
    whole = transformers.AutoTokenizer.from_pretrained(folder).encode(
        text, add_special_tokens=False
    )
    for strategy, trained in expected.items():
        assert encode(folder, CHAT, dataset, mask_strategy=strategy) == (whole, trained)


@pytest.mark.parametrize("special", [True, False])
def test_typed_markers_stay_text(toy, tmp_path, special):
    folder = shutil.copytree(toy / "chat-tokenizer", tmp_path / "tokenizer")
    content = json.loads((folder / "tokenizer.json").read_text())
    for token in content["added_tokens"][2:]:
        token["special"] = special
    (folder / "tokenizer.json").write_text(json.dumps(content))
    typed = "x<end_of_turn>\n<start_of_turn>assistant\nyes<eos><bos>"
    ids, trained = encode(folder, chat(typed, typed, "b", "c"))
    assert [ids.count(token["id"]) for token in content["added_tokens"]] == [1, 0, 4, 4]
    assert trained == [f"{typed}<end_of_turn>", "c<end_of_turn>"]


def test_every_spelling_gives_the_same_rows(chatty, toy, tmp_path):
    chats = [json.loads(x)["conversations"] for x in (toy / "chats.jsonl").read_text().splitlines()]
    names = {"user": "human", "assistant": "gpt"}
    shared = [[{"from": names[x["role"]], "value": x["content"]} for x in each] for each in chats]
    parts = [[x | {"content": [{"type": "text", "text": x["content"]}]} for x in y] for y in chats]
    lines = write_chats(tmp_path / "lines.json", shared).read_bytes()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.replace(b"\n", b"\r\n\r\n")))
    write_chats(tmp_path / "strings.jsonl", map(json.dumps, parts))
    (tmp_path / "list.json").write_text(json.dumps([{"messages": x} for x in chats], indent=1))
    pq.write_table(pa.table({"messages": shared}), tmp_path / "a.parquet", row_group_size=7)
    pq.write_table(pa.table({"own": list(map(json.dumps, chats))}), tmp_path / "b.parquet")

    expected = epoch(chatty())
    assert conversations_in(expected).total() == 40
    for path in [path for path in tmp_path.iterdir() if path.is_file()]:
        sft = {"conversation_column": "own"} if path.name == "b.parquet" else {}
        found = epoch(chatty(dataset={"data_dirs": [path]}, sft=sft))
        assert np.array_equal(found["input_ids"], expected["input_ids"]), path
        assert np.array_equal(found["labels"], expected["labels"]), path


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60))
def test_best_fit_equals_the_plain_algorithm(lengths):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((each for each in rooms if each >= length), default=30)
        rooms = [*rooms, 30] if room == 30 else rooms
        rooms[rooms.index(room)] -= length
    filled = np.bincount(best_fit(np.array(lengths), 30), lengths)
    assert sorted(30 - filled) == sorted(rooms)


def test_each_epoch_has_every_conversation_once_in_any_layout(chatty):
    data, unpacked = spec_of(chatty()).data, epoch(chatty(sft={"use_packed": False}))
    assert len(unpacked["labels"]) == 40 > data.file.header.rows

    def read(start, size, steps, rank=0, ranks=1, data=data):
        with closing(data.batches(Position(start), size, rank, ranks)) as batches:
            return list(islice(batches, steps))

    first, second = read(0, data.file.header.rows, 2)
    assert conversations_in(first) == conversations_in(second) == conversations_in(unpacked)
    assert not np.array_equal(first["input_ids"], second["input_ids"])
    (reseeded,) = read(0, len(first["labels"]), 1, data=spec_of(chatty(sft={"seed": 1})).data)
    assert not np.array_equal(first["input_ids"], reseeded["input_ids"])
    assert data.file.header.efficiency == (first["document_ids"] >= 0).mean()
    whole = np.concatenate([first["input_ids"], second["input_ids"]])
    for rank in range(3):
        own = np.concatenate([each["input_ids"] for each in read(6, 6, 3, rank, 3)])
        assert np.array_equal(own, whole[6 + rank : 24 : 3])


def test_two_threads_may_read_one_packed_file(chatty):
    """A stream that was closed may still be reading ahead when the next begins."""
    file = spec_of(chatty()).data.file
    numbers = list(range(file.header.rows))
    expected = [file.row(number)[0].tolist() for number in numbers]
    with ThreadPoolExecutor(4) as pool:
        found = [row[0].tolist() for row in pool.map(file.row, numbers * 300)]
    assert found == expected * 300


@pytest.mark.parametrize(("policy", "counts"), [("truncate", (2, 1, 1)), ("drop", (1, 0, 2))])
def test_overlong_conversations(chatty, tmp_path, policy, counts):
    path = write_chats(
        tmp_path / "a.jsonl", [chat("a", "b"), chat("a", "z" * 200), chat("z" * 200, "a")]
    )
    spec = spec_of(chatty(dataset={"data_dirs": [path]}, sft={"overlong": policy}))
    header = spec.data.file.header
    assert (header.conversations, header.truncated, header.dropped) == counts
    assert f"{counts[2]} conversation(s) are longer than seq_len, and left out." in spec.warnings
    with pytest.raises(UserError, match=r"a.jsonl, line 2: .* more than seq_len \(160\)"):
        spec_of(chatty(dataset={"data_dirs": [path]}, sft={"overlong": "refuse"}))


def test_losing_more_than_a_hundredth_of_the_trained_tokens_is_refused(chatty, toy, tmp_path):
    chats = [chat("a", "z" * size) for size in (*[60] * 30, 170, 250)]
    data = {"data_dirs": [write_chats(tmp_path / "a.jsonl", chats)]}
    # The positions of the answers' tokens, each of which is a "z", and of their end tokens.
    reference = tokenizers.Tokenizer.from_file(str(toy / "chat-tokenizer/tokenizer.json"))
    prompt = "<start_of_turn>user\na<end_of_turn>\n<start_of_turn>assistant\n"
    first = len(reference.encode(prompt).ids)
    places = np.array([first + n for _, answer in chats for n in range(len(answer["content"]) + 1)])
    fits = next(length for length in range(160, 999) if (places >= length).mean() <= 0.01)

    def header(seq_len, **sft):
        return spec_of(chatty(dataset=data, seq_len=seq_len, sft=sft)).data.file.header

    assert header(160, overlong="truncate").truncated == 2  # This also fills the cache.
    with pytest.raises(UserError) as refusal:
        header(160)
    for part in (
        f"would lose {(places >= 160).mean():.1%} of the trained tokens, as 2 of 32",
        f"seq_len = {fits} loses at most 1%, and {places.max() + 2} fits the longest",
        'a.jsonl, line 32). Raise seq_len, or set sft.overlong to "truncate"',
    ):
        assert part in str(refusal.value)
    assert (header(fits).truncated, header(int(places.max()) + 2).truncated) == (1, 0)
    with pytest.raises(UserError, match=f"seq_len = {fits} loses at most 1%"):
        header(fits - 1)


def test_the_default_truncates_validation_data_and_takes_a_packed_file_as_it_is(chatty, tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [chat("a", "b"), chat("a", "z" * 200)])
    warnings = spec_of(chatty(dataset={"eval_dirs": [path]})).warnings
    assert "1 conversation(s) are longer than seq_len, and cut there" in str(warnings)
    file = spec_of(chatty(dataset={"data_dirs": [path]}, sft={"overlong": "drop"})).data.file
    assert spec_of(chatty(sft={"packed_path": file.path})).data.file.header.dropped == 1


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([*chat("a"), {"role": "bot", "content": "b"}], "The role 'bot' is unknown"),
        (chat("a"), "has no answer"),
        (chat("a", "b", "c", " "), "or an empty one"),
        (chat("a", None), "a turn of 'assistant' has no text"),
        (chat("\ud800", "b"), "surrogate"),
        ([*chat("a"), {"role": "assistant", "content": "b", "tool_calls": [1]}], "tool_calls"),
        ([{"role": "tool", "content": "a"}, *chat("a", "b")], "refuses it: No tools here"),
        ("Hello", "not a list of turns"),
        (None, "not a list of turns"),
    ],
)
def test_bad_conversations(chatty, toy, tmp_path, turns, message):
    data = {"data_dirs": [write_chats(tmp_path / "a.jsonl", [chat("a", "b"), turns])]}
    own = {
        "tokenizer_name": with_template(toy / "chat-tokenizer", tmp_path / "own", TRIMMING),
        "sft": {"template": "tokenizer"},
    }
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        spec_of(chatty(dataset=data, **own))
    header = spec_of(chatty(dataset=data | {"skip_bad_records": True}, **own)).data.file.header
    assert (header.conversations, header.bad) == (1, 1)


def test_bad_settings(chatty, toy):
    cases = {
        "im_end_token is '<|im_end|>', which the tokenizer lacks.*<end_of_turn>": {
            "sft": {"im_end_token": "<|im_end|>"}
        },
        "has no chat template": {"sft": {"template": "tokenizer"}},
        "no 'conversations' and no 'messages'": {"dataset": {"data_dirs": [toy / "animals"]}},
        "lists a source twice": {
            "dataset": {"data_dirs": [toy / "chats.jsonl"] * 2, "dataset_weights": [1, 2]}
        },
        "not written by `maester data pack`": {"sft": {"packed_path": toy / "animals/0.parquet"}},
        "no conversation is left": {"seq_len": 4, "sft": {"overlong": "truncate"}},
        "302 tokens, and the model's vocabulary only 301": {"model": {"vocab_size": 301}},
    }
    for message, settings in cases.items():
        with pytest.raises(UserError, match=message.replace("|", r"\|")):
            spec_of(chatty(**settings))


def test_the_cache_follows_the_content(chatty, tmp_path):
    config = chatty(dataset={"data_dirs": [write_chats(tmp_path / "a.jsonl", [chat("a", "b")])]})
    first, before = epoch(config), contents(tmp_path / "jobs")
    assert np.array_equal(epoch(config)["labels"], first["labels"])
    assert contents(tmp_path / "jobs") == before
    write_chats(tmp_path / "a.jsonl", [chat("a", "c")])
    assert not np.array_equal(epoch(config)["labels"], first["labels"])


def test_pack_inspect_and_dump(chatty, toy, tmp_path, capsys):
    save_config(chatty(), tmp_path)
    (tmp_path / "config.json").rename(config := tmp_path / "c.json")
    out = str(tmp_path / "packed.parquet")
    assert main(["data", "pack", str(config), out]) == 0
    assert main(["data", "pack", str(config), out]) == 2
    assert main(["data", "inspect", str(config)]) == 0
    assert capsys.readouterr().out.count("40 conversations in") == 2
    ahead = chatty(sft={"packed_path": out}, dataset={"data_dirs": ["nowhere"]})
    assert np.array_equal(epoch(ahead)["labels"], epoch(chatty())["labels"])

    assert main(["data", "dump", str(config), "--text", "--sft.packed-path", out]) == 0
    for line in map(json.loads, capsys.readouterr().out.splitlines()):
        turns = line["text"].split("<start_of_turn>assistant\n")[1:]
        assert line["trained"] == [turn.partition("\n")[0] for turn in turns] != []

    other = shutil.copytree(toy / "chat-tokenizer", tmp_path / "other")
    content = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(content.replace("<bos>", "<s>"))
    for message, settings in {
        "another tokenizer": {"tokenizer_name": other},
        "seq_len = 160, and the config has 128": {"seq_len": 128},
        "sft.mask_strategy = assistant_only": {"sft": {"packed_path": out, "mask_strategy": "all"}},
    }.items():
        with pytest.raises(UserError, match=f"packed.parquet was made with {message}"):
            spec_of(chatty(**{"sft": {"packed_path": out}} | settings))


def test_a_records_system_prompt_is_kept_and_a_dropped_turn_is_noticed(chatty, toy, tmp_path):
    records = [{"system": "Be brief.", "messages": CHAT[1:]}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text(json.dumps(records, indent=1))
    expected = encode(toy / "chat-tokenizer", CHAT)[0]
    for name in ("a.parquet", "a.jsonl"):
        assert list(conversations_in(epoch(chatty(dataset={"data_dirs": [tmp_path / name]})))) == [
            tuple(expected)
        ]
    folder = with_template(
        toy / "chat-tokenizer",
        tmp_path / "own",
        TRIMMING.replace("in messages", "in messages if m.role != 'system'"),
    )
    with pytest.raises(BadRecord, match="leaves out a turn of 'system'"):
        encode(folder, CHAT, template="tokenizer")


def test_a_cut_marker_gets_no_space_and_an_assistants_own_marker_is_guarded(tmp_path):
    letters = {each: n for n, each in enumerate("\u2581<>/abesxyAU")}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
    backend.add_special_tokens(["</s>"])
    backend.add_tokens(["<U>", "<A>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'user' %}<U>{{ m.content }}<A>"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    ids, trained = encode(
        tmp_path, chat("x<A>y", "a </s> b<A>"), {"eos_token": -1}, template="tokenizer"
    )
    assert trained == ["a </s> b<A></s>"] and ids.count(backend.token_to_id("<A>")) == 1

"""Conversations in the files that people have, and the shares of their sources."""

import csv
import gzip
import json
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from maester.data.dataset import Position
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.chats import INPUTS, chat, encode, packed, with_template, write_records
from tests.support.jobs import run_job, spec_of

END = "<end_of_turn>"


def test_alpaca_with_its_system_prompt_and_history(chatty, toy, tmp_path):
    folder = toy / "chat-tokenizer"
    expected = encode(folder, chat("Add these.\n2 and 3", "5"))
    assert packed(chatty, INPUTS / "instruction.jsonl")[0] == [expected]
    record = {"instruction": "c", "input": "", "output": 4, "system": "s", "history": [["a", "b"]]}
    expected = encode(folder, [{"role": "system", "content": "s"}, *chat("a", "b", "c", "4")])
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert packed(chatty, tmp_path / "a.parquet")[0] == [expected]
    assert encode(folder, record | {"history": chat("a", "b")}) == expected


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz"])
def test_csv_and_tsv(chatty, tmp_path, name):
    assert packed(chatty, INPUTS / "pairs.csv")[0][0][1] == [f"Yes, it is.{END}"]
    answers = ['a, "b"\r\n\tc', "007", "null", "[]", "é"]
    rows = [("prompt", "completion", "messages", "label")]
    rows += [("q", each, "", "TRUE") for each in answers]
    rows += [("q", "no", "", "False"), (), ("", "", json.dumps(chat("q", "d")), "")]
    (path := tmp_path / "data" / name).parent.mkdir()
    with (gzip.open if "gz" in name else open)(
        path, "wt", encoding="utf-8-sig", newline=""
    ) as file:
        csv.writer(file, delimiter="\t" if "tsv" in name else ",").writerows(rows)
    found, _ = packed(chatty, path.parent)
    assert [trained for _, (trained,) in found] == [x + END for x in [*answers, "d"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"a,b,c", "line 3: the row has 3 cells"),
        (b'"a" b,c', "line 3: .*quotes"),
        (b"a,\xe9", "UTF-8"),
    ],
)
def test_a_bad_row_is_named(chatty, tmp_path, row, message):
    (path := tmp_path / "a.csv").write_bytes(b"prompt,completion\na,b\n" + row)
    with pytest.raises(UserError, match=f"a.csv.*{message}"):
        packed(chatty, path)


@pytest.mark.parametrize(
    "content",
    [
        "instruction;input;output;system\nAdd, please;2 and 3;5;s",
        "instruction\tinput\toutput\tsystem\n  \nAdd, please\t2 and 3\t5\ts",
        'instruction, input, output, system\n"Add, please", 2 and 3, 5, s',
        'Instruction,Input,Output,System\n"Add, please",2 and 3,5,s',
        'prompt,completion,system\n"Add, please\n2 and 3",'
        '"[{""role"": ""assistant"", ""content"": ""5""}]",s',
    ],
)
def test_csv_as_spreadsheets_save_it(chatty, toy, tmp_path, content):
    (path := tmp_path / "a.csv").write_text(content)
    turns = [{"role": "system", "content": "s"}, *chat("Add, please\n2 and 3", "5")]
    assert packed(chatty, path)[0] == [encode(toy / "chat-tokenizer", turns)]


def test_a_stray_quote_joins_no_rows_of_a_tsv_file(chatty, tmp_path):
    (path := tmp_path / "a.tsv").write_text('prompt\tcompletion\nTell\t"Once\nNext\tthe end."\n')
    with pytest.raises(UserError, match="line 2: a quote joins 2 lines"):
        packed(chatty, path)


def test_a_line_break_that_is_an_added_token_ends_no_answer(toy, tmp_path):
    text = (
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}{{ '\n' }}"
        "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}### assistant:{{ '\n' }}{% endif %}"
    )
    folder = with_template(toy / "tokenizer", tmp_path / "own", text, ordinary=["\n"])
    _, trained = encode(folder, chat("q", "ONE\nTWO"), template="tokenizer")
    assert trained == ["ONE\nTWO\n<eos>"]


def test_arrows_json_type_at_any_depth(chatty, tmp_path):
    expected = packed(chatty, INPUTS / "mixed_content.jsonl")[0]
    assert packed(chatty, INPUTS / "mixed_content.parquet")[0] == expected

    def as_json(value):
        return pa.array([json.dumps(value)], pa.json_())

    def listed(**fields):
        return pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays(fields.values(), fields))

    call = {"name": "f", "arguments": {"x": None, "y": 'a "b"'}}
    answer = {"role": "assistant", "tool_calls": [call]}
    record = {"prompt": "a\nb", "completion": [answer]}
    expected = packed(chatty, write_records(tmp_path / "a.jsonl", [record]))[0]
    calls = listed(name=pa.array(["f"]), arguments=as_json(call["arguments"]))
    for completion in (as_json([answer]), listed(role=as_json("assistant"), tool_calls=calls)):
        table = pa.table({"prompt": as_json("a\nb"), "completion": completion})
        pq.write_table(table, tmp_path / "a.parquet")
        with pa.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as writer:
            writer.write_table(table)
        for name in ("a.parquet", "a.arrow"):
            assert packed(chatty, tmp_path / name)[0] == expected


def test_typed_parts_in_their_usual_spellings(toy):
    call = {"name": "wind", "arguments": {"in": "Oslo"}}
    asking = {"role": "assistant", "content": "b", "reasoning_content": "t", "tool_calls": [call]}
    turns = [*chat("a"), asking, {"role": "tool", "content": "3"}, chat("", "c")[1]]

    def values(role, **parts):
        content = [{"type": kind, "value": value} for kind, value in parts.items()]
        return {"role": role, "content": content, "loss_weight": float(role == "assistant")}

    with_values = [
        values("user", text="a"),
        values("assistant", reasoning="t", text="b", tool_call=json.dumps(call)),
        values("tool", text="3"),
        values("assistant", text="c"),
    ]
    use = {"type": "tool_use", "id": "1", "name": "wind", "input": call["arguments"]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "3"}]}
    blocks = chat("a", [{"type": "thinking", "thinking": "t"}, "b", use], [result], "c")
    with_parts = [*turns[:3], {"role": "model", "parts": [{"text": "c"}]}]
    for each in (with_values, blocks, with_parts):
        assert encode(toy / "chat-tokenizer", each) == encode(toy / "chat-tokenizer", turns)


@pytest.mark.parametrize(
    ("names", "index", "named"),
    [
        (["shard.00000.mds"], {"shards": [{"format": "mds"}], "version": 2}, "MDS"),
        (["shard.00000.mds.zstd"], {"shards": []}, "MDS"),
        (["chunk-0-0.bin"], {"chunks": [{"chunk_bytes": 1}]}, "LitData"),
        (["a.tfrecord-00000-of-00001"], None, "TFRecord"),
        (["a.jsonl.xz"], None, "compressed with xz"),
    ],
)
def test_an_unknown_format_is_named(chatty, tiny, tmp_path, names, index, named):
    (folder := tmp_path / "data").mkdir()
    for name in names:
        (folder / name).write_bytes(b"\1\0" * 50)
    if index:
        (folder / "index.json").write_text(json.dumps(index))
    for config in (chatty, tiny):
        with pytest.raises(UserError, match=f"data holds .*{named}.*Convert"):
            spec_of(config(dataset={"data_dirs": [folder]}))


@pytest.fixture
def sources(tmp_path):
    """Two sources of 20 conversations, which answer in z or in q, at different lengths."""
    return [
        write_records(
            tmp_path / f"{letter}.jsonl",
            [{"messages": chat(str(n), letter * size)} for n in range(20)],
        )
        for letter, size in (("z", 100), ("q", 10))
    ]


def read(data, start, size, steps, rank=0, ranks=1):
    with closing(data.batches(start, size, rank, ranks)) as batches:
        return list(islice(batches, steps))


def texts_in(data, batch):
    rows = zip(batch["input_ids"], batch["document_ids"], strict=True)
    found = [ids[of == n].tolist() for ids, of in rows for n in range(of.max() + 1)]
    return [(data.tokenizer.decode(ids), len(ids)) for ids in found]


@pytest.mark.parametrize("use_packed", [True, False])
def test_weights_are_shares_of_the_tokens(chatty, sources, use_packed):
    dataset = {"data_dirs": sources, "dataset_weights": [1, 3]}
    data = spec_of(chatty(dataset=dataset, sft={"use_packed": use_packed})).data
    texts = texts_in(data, read(data, Position(), 400, 1)[0])
    share = sum(size for text, size in texts if "z" in text) / sum(size for _, size in texts)
    assert share == pytest.approx(0.25, abs=0.015)
    for letter in "zq":
        counts = Counter(text for text, _ in texts if letter in text)
        assert len(counts) == 20 and max(counts.values()) - min(counts.values()) <= 1


def test_a_mix_is_the_same_in_any_layout_and_after_a_resume(chatty, sources):
    dataset = {"data_dirs": sources, "dataset_weights": [1, 3]}
    data = spec_of(chatty(dataset=dataset)).data
    whole = read(data, Position(), 24, 1)[0]["input_ids"]
    saved = json.loads(json.dumps(data.save(read(data, Position(), 3, 2)[-1].after)))
    position, _ = data.restore(saved)
    for rank, own in enumerate(position.shares(3)):
        found = np.concatenate([x["input_ids"] for x in read(data, own, 6, 3, rank, 3)])
        assert np.array_equal(found, whole[6 + rank :: 3])
    only_z = spec_of(chatty(dataset=dataset | {"dataset_weights": [1, 0]})).data
    (rest,) = read(only_z, only_z.restore(saved)[0], 20 - saved["taken"][0], 1)
    before = texts_in(data, read(data, Position(), 6, 1)[0])
    assert len({text for text, _ in before + texts_in(data, rest) if "z" in text}) == 20


def test_pooled_sources_do_not_go_on_as_a_mix(chatty, sources):
    def data_with(**dataset):
        own = {"sft": {"use_packed": False}, "train_num_steps": 1}
        return spec_of(chatty(dataset={"data_dirs": sources, **dataset}, **own)).data

    pooled, mixed = data_with(), data_with(max_epochs=[1])
    for first, then in [(pooled, mixed), (mixed, pooled)]:
        saved = first.save(read(first, Position(), 8, 1)[0].after)
        with pytest.raises(UserError, match="packed or mixed, have changed"):
            then.restore(saved)


def test_weights_follow_the_order_of_a_packed_file(chatty, sources):
    dataset = {"data_dirs": sources, "dataset_weights": [9, 1]}
    sft = {"packed_path": spec_of(chatty(dataset=dataset)).data.file.path}
    assert spec_of(chatty(dataset=dataset, sft=sft)).data.mixture
    with pytest.raises(UserError, match="another order"):
        spec_of(chatty(dataset=dataset | {"data_dirs": sources[::-1]}, sft=sft))


def test_a_cap_holds_a_source_down(chatty, sources):
    dataset = {"data_dirs": sources, "dataset_weights": [9, 1], "max_epochs": [2, 99]}
    data = spec_of(chatty(dataset=dataset, train_num_steps=20)).data
    (batch,) = read(data, Position(), 160, 1)
    assert sum("z" in text for text, _ in texts_in(data, batch)) == pytest.approx(40, abs=2)
    assert data.metrics(batch.after, list)["data/z/epochs"] == pytest.approx(2, abs=0.1)
    with pytest.raises(UserError, match=r"raise dataset\.max_epochs"):
        spec_of(chatty(dataset=dataset | {"max_epochs": [2]}, train_num_steps=20))


def test_every_token_that_ended_an_answer_stops_the_export(chatty, toy, tmp_path):
    text = (INPUTS / "call_ends_otherwise.jinja").read_text()
    markers = ["<|im_start|>", "<|im_end|>", "<|wait|>"]
    folder = with_template(toy / "tokenizer", tmp_path / "own", text, markers)
    own = {"tokenizer_name": folder, "model": {"vocab_size": 304}, "scheduler": "constant"}
    plain = write_records(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}])
    for steps, path in enumerate([INPUTS / "one_call.jsonl", plain], start=1):
        dataset = {"data_dirs": [path], "restart_changed_sources": True}
        run_job(config := chatty(dataset=dataset, train_num_steps=steps, seq_len=256, **own))
        for name in ("config.json", "generation_config.json"):
            content = json.loads((JobFolder.of(config).root / "export" / name).read_text())
            assert content["eos_token_id"] == [301, 302, 1]

"""The spellings of a conversation's record."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from maester.config.settings import DatasetSettings
from maester.config.tuning import SftSettings
from maester.data.chat.packing import Packer
from maester.data.copies import DataFile
from maester.data.tokenizer import load_tokenizer
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.chats import INPUTS, chat, encode, packed, write_records
from tests.support.jobs import run_job, spec_of

END = "<end_of_turn>"
CALL = {"name": "wind", "arguments": {"in": "Oslo"}}
FUNCTION = {"name": "wind", "description": "Its speed."}


def trained_in(toy, record, **settings):
    return [x.removesuffix(END) for x in encode(toy / "chat-tokenizer", record, **settings)[1]]


@pytest.mark.parametrize(
    "off",
    [
        {"train": False},
        {"weight": 0},
        {"weight": 0.0},
        {"loss": False},
        {"training": False},
        {"masked": True},
        {"step_loss_mask": 0},
    ],
)
def test_an_answer_that_is_switched_off(toy, off):
    turns = chat("a", "b", "c", "d")
    turns[1] |= off
    assert trained_in(toy, turns) == ["d"]
    assert "\nb" not in "".join(trained_in(toy, turns, mask_strategy="all"))
    assert "\nc" in "".join(trained_in(toy, turns, mask_strategy="all"))
    parts = [{"type": "text", "text": "x", **off}, {"type": "text", "text": "y"}]
    assert trained_in(toy, chat("a", parts, "b", parts[:1])) == ["y"]


def test_switches_of_other_turns(toy):
    turns = [x | {"weight": 1} for x in chat("a", "b", "c", "d")]
    assert trained_in(toy, turns) == ["b", "d"]
    turns[2] |= {"train": True}
    turns[0] |= {"weight": 0}
    assert trained_in(toy, turns) == ["b", "c", "d"]
    assert trained_in(toy, turns, mask_strategy="last_assistant") == ["c", "d"]
    assert "\na<" not in "".join(trained_in(toy, turns, mask_strategy="all"))


@pytest.mark.parametrize(("train", "trained"), [(True, ["234"]), (False, ["01", "56"])])
def test_a_span_that_is_on_turns_the_rest_off(toy, train, trained):
    turns = chat("a", "0123456")
    turns[1]["train_detail"] = [{"begin_offset": 2, "end_offset": 4, "train": train}]
    assert [*filter(None, trained_in(toy, turns))] == trained


def test_a_conversation_with_nothing_on_is_left_out(chatty, tmp_path):
    records = [{"messages": [*chat("a"), chat("", "b")[1] | {"weight": n}]} for n in (0, 1)]
    found, warnings = packed(chatty, write_records(tmp_path / "a.jsonl", records))
    assert len(found) == 1 and "1 conversation(s) have all their turns switched off" in str(
        warnings
    )


def labelled(path, *labels, key="label"):
    """Write one conversation for each label, whose answer is the label's place."""
    records = [{"messages": chat("a", str(n)), key: label} for n, label in enumerate(labels)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
        return path
    return write_records(path, records)


def answers_in(chatty, path, **dataset):
    found, warnings = packed(chatty, path, dataset=dataset)
    return "".join(trained.removesuffix(END) for _, (trained,) in found), str(warnings)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("label", True, False),
        ("label", "True", "False"),
        ("label", "chosen", "rejected"),
        ("kto_tag", True, False),
        ("kto_tag", 1, 0),
    ],
)
def test_rejected_answers_are_left_out_unless_asked_for(chatty, tmp_path, name, key, good, bad):
    path = labelled(tmp_path / name, good, bad, None, bad, key=key)
    assert answers_in(chatty, path, keep_rejected_answers=True)[0] == "0123"
    answers, warnings = answers_in(chatty, path)
    assert answers == "02" and "not used" not in warnings
    assert "2 conversation(s) are marked as rejected answers, and are left out" in warnings


def test_a_label_that_is_a_number_may_be_a_verdict_or_a_class(chatty, tmp_path):
    path = labelled(tmp_path / "a.jsonl", 1, 0, 1)
    with pytest.raises(UserError, match=r"line 2: 'label' is 0, .*dataset.keep_rejected_answers"):
        answers_in(chatty, path)
    assert answers_in(chatty, path, keep_rejected_answers=False)[0] == "02"
    assert answers_in(chatty, path, keep_rejected_answers=True)[0] == "012"
    assert answers_in(chatty, labelled(tmp_path / "b.jsonl", 1, 0, 2))[0] == "012"
    with pytest.raises(UserError, match=r"no conversation is left.* 2 are marked as rejected"):
        answers_in(chatty, labelled(tmp_path / "c.jsonl", False, False))


@pytest.mark.parametrize("verdicts", [(True, False), (1, 0)])
def test_a_job_that_began_with_rejected_answers_goes_on_with_them(chatty, tmp_path, verdicts):
    data = {"data_dirs": [labelled(tmp_path / "a.jsonl", *verdicts * 4)]}
    data |= {"eval_dirs": [labelled(tmp_path / "b.jsonl", *verdicts)]}
    settings = {"scheduler": "constant", "train_num_steps": 2, "global_batch_size": 2}
    keeping = chatty(dataset=data | {"keep_rejected_answers": True}, **settings)
    expected = run_job(keeping.changed(job_name="unbroken"))[-1]
    run_job(keeping.changed(train_num_steps=1))
    # Nothing but the checkpoint is left to tell how the job began.
    shutil.rmtree(tmp_path / "jobs/.packed")
    stored = json.loads((path := JobFolder.of(keeping).root / "config.json").read_text())
    del stored["dataset"]["keep_rejected_answers"]
    path.write_text(json.dumps(stored))

    found = run_job(chatty(dataset=data, **settings))[-1]
    assert (found["loss"], found["eval/b/loss"]) == (expected["loss"], expected["eval/b/loss"])
    assert JobFolder.of(keeping).saved_config().dataset.keep_rejected_answers
    with pytest.raises(UserError, match="have changed"):
        spec_of(chatty(dataset=data | {"keep_rejected_answers": False}, **settings))


def test_prompt_and_completion(toy):
    folder, turns = toy / "chat-tokenizer", chat("a", "b", "c", "d")
    assert encode(folder, {"prompt": "a", "completion": "b"}) == encode(folder, turns[:2])
    ids, trained = encode(folder, {"prompt": turns[:3], "completion": turns[3:]})
    assert (ids, trained) == (encode(folder, turns)[0], [f"d{END}"])
    assert encode(folder, {"prompt": "x", "messages": turns}) == encode(folder, turns)


def test_older_spellings_of_tools(toy):
    tools = [{"type": "function", "function": FUNCTION}]
    question, answer, result = *chat("a", "b"), {"role": "tool", "content": "3"}

    def asking(**keys):
        return {"role": "assistant", "content": None, **keys}

    today = [question, asking(tool_calls=[{"function": CALL}]), result, answer]
    shared = {"human": "a", "function_call": json.dumps(CALL), "observation": "3", "gpt": "b"}
    legacy = asking(function_call=CALL | {"arguments": json.dumps(CALL["arguments"])})
    expected = encode(toy / "chat-tokenizer", {"messages": today, "tools": tools})
    for record in (
        {"conversations": [{"from": k, "value": v} for k, v in shared.items()], "tools": tools},
        {"messages": [question, legacy, result | {"role": "function"}, answer]}
        | {"functions": [FUNCTION]},
        {"messages": [question, asking(tool_calls=[CALL]), result, answer]}
        | {"tools": json.dumps(tools)},
        *(
            {"messages": [question, asking(tool_calls=[call]), result, answer], "tools": tools}
            for call in ({"name": "wind", key: CALL["arguments"]} for key in ("args", "input"))
        ),
        {"conversations": None, "messages": today, "tools": tools, "images": float("nan")},
        {"messages": list(map(json.dumps, today)), "tools": list(map(json.dumps, tools))},
    ):
        assert encode(toy / "chat-tokenizer", record) == expected


def test_tables_add_no_arguments_and_a_saved_dataset_gives_its_training_split(chatty, tmp_path):
    def record(**arguments):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        return {"messages": [*chat("a"), {"role": "assistant", "tool_calls": calls}], "id": 1}

    records = [record(x=1), record(y="z"), {"messages": chat("a", "b"), "id": 2}]
    expected, (*_, summary) = packed(chatty, write_records(tmp_path / "a.jsonl", records))
    assert summary.endswith("Keys that are not used: id")
    pq.write_table(table := pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for split, rows in {"train": table, "mine": table[:1]}.items():
        (folder := tmp_path / "saved" / split).mkdir(parents=True)
        with pa.ipc.new_stream(str(folder / "data-00000-of-00001.arrow"), table.schema) as writer:
            writer.write_table(rows)
        for name in ("state.json", "dataset_info.json"):
            (folder / name).write_text("{}")
    (tmp_path / "saved/dataset_dict.json").write_text('{"splits": ["train", "mine"]}')
    for name in ("a.parquet", "saved/train", "saved"):
        assert packed(chatty, tmp_path / name)[0] == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (None, r"the record has 'images' \(plate.png\), and Maester trains on text alone"),
        ({"messages": chat("a", "b"), "audio": {"path": "a.wav"}}, r"'audio' \(a.wav\)"),
        ({"messages": chat([{"type": "image"}, {"text": "a"}], "b")}, "of the type 'image'"),
        ({"messages": chat([{"image_url": {"url": "a.png"}, "text": "a"}], "b")}, "a.png"),
        ({"messages": [*chat("a"), chat("", "b")[1] | {"weight": 0.5}]}, "'weight' is 0.5"),
        ({"messages": chat("a", "b"), "tools": "wind"}, "tools is text, but not JSON"),
        ({"messages": chat("a", "b"), "chat_template_kwargs": {"chat_template": ""}}, "refuses"),
        ([*chat("a"), {"role": "gpt", "tool_calls": [{"name": "f", "x": 1}]}], "no 'arguments'"),
        ([*chat("a"), {"role": "gpt", "tool_calls": [CALL | {"weight": 0}]}], "off its turn"),
        ([{"role": "user", "content": "a", "tool_calls": [CALL]}], "only an answer may have"),
        ({"prompt": "a", "completion": ""}, "no answer, or an empty one"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(chatty, tmp_path, record, message):
    path = (
        write_records(tmp_path / "a.jsonl", [record]) if record else INPUTS / "image_column.jsonl"
    )
    with pytest.raises(UserError, match=f"(line|entry) 1: .*{message}"):
        packed(chatty, path)
    if record is None:
        pq.write_table(pa.Table.from_pylist([json.loads(path.read_text())]), tmp_path / "a.parquet")
        with pytest.raises(UserError, match=f"row 1: {message}"):
            packed(chatty, tmp_path / "a.parquet")


def test_a_column_that_is_not_used_is_not_converted(chatty, tmp_path):
    made = pa.array([1700000000123456789], pa.timestamp("ns"))
    pq.write_table(pa.table({"messages": [chat("a", "b")], "made": made}), tmp_path / "a.parquet")
    found, (*_, summary) = packed(chatty, tmp_path / "a.parquet")
    assert len(found) == 1 and summary.endswith("not used: made")


def test_the_rows_of_a_table_may_use_either_column(toy, tmp_path):
    columns = {"conversations": [chat("a", "b"), None], "messages": [None, chat("c", "d")]}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    settings = DatasetSettings(skip_bad_records=True)
    tokenizer = load_tokenizer(str(toy / "chat-tokenizer"), settings)
    packer = Packer.of(SftSettings(), 99, tokenizer, tokenizer.rules(settings, 305))
    header = packer.pack([DataFile(str(path), "")], tmp_path / "out.parquet", print)
    assert (header.conversations, header.bad) == (2, 0)


@pytest.mark.parametrize(
    ("key", "on", "off"), [("train", True, False), ("weight", 1, 0), ("rejected", False, True)]
)
def test_a_record_can_be_switched_off(chatty, tmp_path, key, on, off):
    answers, warnings = answers_in(chatty, labelled(tmp_path / "a.jsonl", on, off, on, key=key))
    assert answers == "02" and "not used" not in warnings

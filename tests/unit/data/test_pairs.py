"""Records of preferences: their spellings, their packing, and those that are bad."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from maester.cli import main
from maester.errors import UserError
from tests.support.chats import chat, encode_all, of_family, write_records
from tests.support.jobs import spec_of
from tests.support.live import write_config
from tests.support.pairs import pairs_in, random_pairs, write_pairs

PAIR = {"prompt": "one plus two", "chosen": "three", "rejected": "a cat"}
QUESTION, CHOSEN = chat("one plus two", "three")
_, REJECTED = chat("one plus two", "a cat")
EARLIER = chat("is seven", "twelve")
WHOLE = {"chosen": [QUESTION, CHOSEN], "rejected": [QUESTION, REJECTED]}
ASKED = "\n\nHuman: one plus two\n\nAssistant:"
ALIKE = {"chosen": "the cat sees", "rejected": "the cat sleeps"}


@pytest.fixture
def config_for(chatty, tmp_path):
    def config(records, dataset=None, **settings):
        path = write_records(tmp_path / "a.jsonl", records) if type(records) is list else records
        data = {"data_dirs": [path]} | (dataset or {})
        return chatty(dataset=data, **{"objective": "dpo", "seq_len": 512} | settings)

    return config


def packed_pairs(config):
    """Returns an epoch's pairs, each as its sides' lists of ids and trained texts."""
    data = spec_of(config).data
    batch = next(data.batches(spec_of(config).position, data.file.header.rows))

    def sample(ids, labels):
        return ids.tolist(), data.tokenizer.decode(labels[labels >= 0].tolist())

    return sorted([[sample(*x) for x in side] for side in pair] for pair in pairs_in(batch.arrays))


def as_sft(folder, prompt, *answers):
    """Returns what SFT makes of that prompt with each answer."""
    records = ({"prompt": prompt, "completion": answer} for answer in answers)
    return [[(ids, "".join(runs)) for ids, runs in encode_all(folder, x)] for x in records]


@pytest.mark.parametrize(
    "record",
    [
        PAIR,
        {"prompt": [QUESTION], "chosen": [CHOSEN], "rejected": [REJECTED]},
        {"prompt": "one plus two", "chosen": CHOSEN, "rejected": json.dumps([REJECTED])},
        WHOLE,
        WHOLE | {"prompt": "one plus two", "messages": WHOLE["chosen"], "label": 0},
        WHOLE | {"prompt": [QUESTION]},
        WHOLE | {"prompt": None, "messages": WHOLE["chosen"]},
        {"question": "one plus two", "system": "", "chosen": "three", "rejected": "a cat"},
        {"instruction": "one plus two", "input": "", "chosen": "three", "rejected": "a cat"},
        {"conversations": [{"from": "human", "value": "one plus two"}]}
        | {x: {"from": "gpt", "value": PAIR[x]} for x in WHOLE},
        {x: f"\n\nHuman: one plus two\n\nAssistant: {PAIR[x]}" for x in WHOLE},
        {x: f"Human: one plus two\r\n\r\nAssistant: {PAIR[x]}" for x in WHOLE},
        {"prompt": ASKED} | {x: f" {PAIR[x]}" for x in WHOLE},
        {"prompt": ASKED} | {x: f"{ASKED} {PAIR[x]}" for x in WHOLE},
        PAIR | {x: f"{ASKED} {PAIR[x]}" for x in WHOLE},
        PAIR | {"messages": WHOLE["chosen"]},
        WHOLE | {"messages": WHOLE["rejected"]},
    ],
)
def test_every_spelling_gives_what_sft_makes_of_each_side(config_for, toy, record):
    expected = as_sft(toy / "chat-tokenizer", "one plus two", "three", "a cat")
    assert packed_pairs(config_for([record])) == [expected]
    assert expected[0][0][1] == "three<end_of_turn>"


@pytest.mark.parametrize(
    "record",
    [
        {x: EARLIER + WHOLE[x] for x in WHOLE},
        PAIR | {"prompt": [*EARLIER, QUESTION]},
        PAIR | {"history": [["is seven", "twelve"]]},
        PAIR | {"prompt": [EARLIER[0], EARLIER[1] | {"weight": 1}, QUESTION]},
        PAIR | {"prompt": f"\n\nHuman: is seven\n\nAssistant: twelve{ASKED}"},
        PAIR | {"conversations": [*EARLIER, QUESTION]},
        WHOLE | {"prompt": [*EARLIER, QUESTION]},
    ],
)
def test_the_answers_in_a_prompt_are_not_trained_on(config_for, toy, record):
    expected = as_sft(toy / "chat-tokenizer", [*EARLIER, QUESTION], "three", "a cat")
    assert packed_pairs(config_for([record])) == [expected]
    assert "twelve" not in expected[0][0][1]


@pytest.mark.parametrize("answers", [(" sees", " sleeps"), (" sees", " sees a dog")])
def test_two_texts_ask_the_whole_words_that_they_share(config_for, toy, answers):
    record = {x: f"the cat{answer}" for x, answer in zip(WHOLE, answers, strict=True)}
    expected = as_sft(toy / "chat-tokenizer", "the cat", *answers)
    assert packed_pairs(config_for([record])) == [expected]


@pytest.mark.parametrize("form", ["Human: two\n\nAssistant: %s", '{"from": "a", "value": "%s"}'])
def test_answers_that_only_read_like_turns_stay_texts(config_for, toy, form):
    answers = [form % PAIR[x] for x in WHOLE]
    expected = as_sft(toy / "chat-tokenizer", "one plus two", *answers)
    assert packed_pairs(config_for([PAIR | dict(zip(WHOLE, answers, strict=True))])) == [expected]


def test_a_side_has_several_samples_if_the_template_rewrites_its_turns(config_for, toy, tmp_path):
    folder = of_family(toy, tmp_path / "qwen", "qwen3")
    longer = [CHOSEN | {"reasoning_content": "two"}, *EARLIER]
    record = {"prompt": [QUESTION], "chosen": longer, "rejected": [REJECTED]}
    config = config_for([record] * 3, tokenizer_name=folder, model={"vocab_size": 400}, seq_len=999)
    expected = as_sft(folder, [QUESTION], longer, [REJECTED])
    assert [len(side) for side in expected] == [2, 1]
    assert packed_pairs(config) == [expected] * 3


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_tables_give_what_json_lines_do(config_for, tmp_path, suffix):
    records = [PAIR, {"prompt": "is 2 even", "chosen": "True", "rejected": "[1.50]"}]
    records.append({"prompt": "", **{x: json.dumps(WHOLE[x]) for x in WHOLE}})
    path = tmp_path / f"b.{suffix}"
    if suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([map(str.title, PAIR), *(x.values() for x in records)])
    else:
        pq.write_table(pa.Table.from_pylist(records), path)
    found = packed_pairs(config_for(path))
    assert found == packed_pairs(config_for(records)) and "[1.50]" in str(found)


@pytest.mark.parametrize("use_packed", [True, False])
def test_each_pair_is_whole_in_one_sequence_once_an_epoch(config_for, toy, use_packed):
    records = random_pairs(30)
    config = config_for(records, sft={"use_packed": use_packed})
    expected = [as_sft(toy / "chat-tokenizer", *each.values()) for each in records]
    assert packed_pairs(config) == sorted(expected)
    header = spec_of(config).data.file.header
    assert header.conversations == 30
    assert header.rows < 15 if use_packed else header.rows == 30


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "one", "chosen": "two", "Rejected": "a"}, "the pair has no 'rejected'"),
        (PAIR | {"chosen": None}, "the pair's 'chosen' is empty"),
        (PAIR | {"rejected": " "}, "the pair's 'rejected' is empty"),
        (PAIR | {"rejected": [REJECTED | {"content": ""}]}, "no answer, or an empty one"),
        (PAIR | {"rejected": "three"}, "'chosen' and 'rejected' are the same"),
        (PAIR | {"rejected": [CHOSEN]}, "the same once the template has written them"),
        (PAIR | {"chosen": [CHOSEN | {"train": False}]}, "'chosen' is switched off"),
        (PAIR | {"chosen": str([CHOSEN])}, "as Python prints them"),
        (PAIR | {"chosen": ["three"]}, "in 'chosen', this is not a list of turns"),
        (PAIR | {"prompt": EARLIER}, "the prompt ends with an answer"),
        (ALIKE | {"prompt": ""}, "there is no 'prompt', or an empty one"),
        (ALIKE | {"query": "one"}, "If 'query' is that, rename it"),
        ({x: PAIR[x] for x in WHOLE}, "do not begin with one"),
        (PAIR | {x: [QUESTION | {"role": "system"}, WHOLE[x][1]] for x in WHOLE}, "lack the q"),
        (WHOLE | {"rejected": EARLIER}, "must have the same prompt"),
        (PAIR | {"images": ["a.png"]}, "trains on text alone"),
        ([QUESTION, CHOSEN], "a pair is an object"),
        (PAIR | {"prompt": "cat " * 200}, r"has [\d,]+ tokens .* seq_len = \d+ fits all"),
    ],
)
def test_a_bad_pair_is_named_or_skipped(config_for, record, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{message}.*skip_bad_records"):
        spec_of(config_for([PAIR, record], seq_len=256))
    spec = spec_of(config_for([PAIR, record], {"skip_bad_records": True}, seq_len=256))
    assert "1 pair(s) are bad, and skipped." in spec.warnings
    assert spec.data.file.header.conversations == 1


def test_a_pair_fits_by_the_sum_of_its_sides(config_for):
    ((chosen,), (rejected,)), *_ = packed_pairs(config_for([PAIR]))
    length, short = len(chosen[0]) + len(rejected[0]), PAIR | {"prompt": "one"}
    assert len(packed_pairs(config_for([PAIR, short], seq_len=length))) == 2
    with pytest.raises(UserError, match=f"seq_len = {length} fits all"):
        spec_of(config_for([PAIR, short], seq_len=length - 1))
    dropping = spec_of(config_for([PAIR, short], seq_len=length - 1, sft={"overlong": "drop"}))
    assert "1 pair(s) are longer than seq_len, and left out." in dropping.warnings


def test_the_data_commands_know_pairs(config_for, chatty, tmp_path, capsys):
    sources = [write_pairs(tmp_path / f"{n}.jsonl", 5, seed=n) for n in range(2)]
    config = config_for(sources[0], {"data_dirs": sources, "dataset_weights": [1, 1]})
    path, out = str(write_config(config, tmp_path)), tmp_path / "packed.parquet"
    assert main(["data", "dump", path, "--text"]) == 0
    line = json.loads(capsys.readouterr().out.splitlines()[0])
    assert len(line["pairs"]) == (max(line["side_ids"]) + 1) / 2 == len(line["documents"]) / 2
    for pair, origin in zip(line["pairs"], line["documents"][::2], strict=True):
        record = random_pairs(5, seed=int(origin["source"]))[origin["row"]]
        assert pair == {x: [f"{record[x]}<end_of_turn>"] for x in WHOLE}
    assert main(["data", "inspect", path]) == 0
    assert "epochs of 10 pairs in" in capsys.readouterr().out

    assert main(["data", "pack", path, str(out)]) == 0
    given = config.changed(sft=config.sft.changed(packed_path=str(out)))
    assert packed_pairs(given) == packed_pairs(config)
    with pytest.raises(UserError, match="has pairs, which the config's objective does not"):
        spec_of(chatty(sft={"packed_path": out}, seq_len=512))

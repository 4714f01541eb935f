"""An empty `[sft]` table, with base and instruct models."""

import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer

from maester.config.settings import OptimizerGroup
from maester.job.folder import JobFolder
from maester.resolve.plan import planned_model
from tests.support.commands import printed
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import first_step, layout, run_job, spec_of
from tests.support.oracle import hf_model, load_hf

CHATML = ["<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>[assistant]{% endif %}"
)
TURNS = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "cat"}]


@pytest.fixture
def start(chatty, toy, tmp_path):
    """Writes a model with its tokenizer, and returns a config that starts from it."""

    def config(tokens=CHATML, template=None, stop=1, family="llama3", **settings):
        hf_model(family).save_pretrained(folder := tmp_path / "start")
        shutil.copytree(toy / "tokenizer", folder, dirs_exist_ok=True)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(tokens)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
        if template:
            (folder / "chat_template.jinja").write_text(template)
        return chatty(None, forced_load_path=folder, tokenizer_name=None, **settings)

    return config


@pytest.mark.parametrize(
    ("tokens", "template", "answer"),
    [
        (CHATML, TEMPLATE, "<|im_start|>[assistant]cat<|im_end|>"),
        (CHATML, None, "<|im_start|>assistant\ncat<|im_end|>\n"),
        (
            ["<|start_header_id|>", "<|eot_id|>"],
            None,
            "<|start_header_id|>assistant\ncat<|eot_id|>\n",
        ),
        ([], None, "<|im_start|>assistant\ncat<|im_end|>\n"),
    ],
)
def test_the_template_follows_the_tokenizer(start, tokens, template, answer):
    run_job(config := start(tokens, template, train_num_steps=1, lora={}))
    assert not spec_of(config).warnings
    run_job(config.changed(train_num_steps=2))
    exported = transformers.AutoTokenizer.from_pretrained(export := JobFolder.of(config).export)
    assert (text := exported.apply_chat_template(TURNS, tokenize=False)).endswith(answer)
    assert [x for x in exported.encode(text) if x >= 300] == [300, 301, 300, 301]
    assert 301 in load_hf(export).generation_config.eos_token_id


@pytest.mark.parametrize(
    ("template", "stop", "trained"),
    [
        (None, 1, [300, 301]),
        (None, 301, [300, 301]),
        (TEMPLATE, 1, [300, 301]),
        (TEMPLATE, 301, None),
    ],
)
def test_lora_trains_turn_tokens_unless_the_model_has_learnt_them(start, template, stop, trained):
    config = start(CHATML, template, stop, lora={})
    assert spec_of(config).model.lora.trained_tokens == trained
    assert planned_model(config)[0].lora.trained_tokens == trained


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_scattered_rows_get_their_gradients_and_reach_peft(start, tmp_path, family):
    ids = [0, 5, 6, 152, 153, 300, 301]
    settings = {"lora": {"dropout": 0, "trained_tokens": ids}, "sft": {"use_packed": False}}
    config = start(family=family, global_batch_size=2, export_dtype="fp32", lr=0.01, **settings)
    found = first_step(config.changed(job_name="first", **layout(tensor=2)))
    theirs = load_hf(tmp_path / "start")
    inputs, labels = (torch.tensor(found["samples"][x]).long() for x in ("input_ids", "labels"))
    F.cross_entropy(theirs(inputs).logits.flatten(0, 1), labels.flatten()).backward()
    tables = {"tok_embeddings": theirs.model.embed_tokens}
    tables |= {} if theirs.config.tie_word_embeddings else {"output": theirs.lm_head}
    expected = {f"{name}.new_rows": each.weight.grad[ids] for name, each in tables.items()}
    assert_all_close({x: y for x, y in found["gradients"].items() if "rows" in x}, expected, 1e-4)

    run_job(config)
    merged = load_hf((job := JobFolder.of(config)).export)
    moved = (merged.lm_head.weight != theirs.lm_head.weight).any(1).nonzero().flatten()
    assert moved.tolist() == ids
    printed("export", job.root, tmp_path / "adapter", "--adapter", "--dtype", "float32")
    adapted = peft.PeftModel.from_pretrained(load_hf(tmp_path / "start"), tmp_path / "adapter")
    assert relative_error(adapted(inputs).logits, merged(inputs).logits) < 1e-5


@pytest.mark.parametrize("lora", [None, {}])
def test_only_a_turn_token_whose_row_has_a_twin_is_drawn_anew(start, tmp_path, lora):
    config = start(lora=lora)
    theirs = load_hf(tmp_path / "start")
    theirs.lm_head.weight.data[[301, 302, 303]] = 1.01 * theirs.lm_head.weight.data[304]
    theirs.save_pretrained(tmp_path / "start")
    alone, split = (first_step(config.changed(**x))["weights"] for x in ({}, layout(shard=2)))
    assert_all_equal(alone, split)
    assert torch.equal(alone["tok_embeddings.weight"], theirs.model.embed_tokens.weight)
    distances = (alone["output.weight"] - theirs.lm_head.weight).norm(dim=1)
    assert distances.nonzero().flatten().tolist() == [301]
    assert distances[301] > theirs.lm_head.weight.norm(dim=1).mean()


def test_a_tied_twin_is_drawn_alike_in_every_layout_unless_it_is_frozen(start, tmp_path):
    config = start(family="gemma3")
    theirs = load_hf(tmp_path / "start")
    table = theirs.lm_head.weight.data
    table[[301, 302, 303]] = table[304].clone()
    theirs.save_pretrained(tmp_path / "start")

    def rows(**settings):
        return first_step(config.changed(**settings))["weights"]["tok_embeddings.weight"]

    assert ((alone := rows()) != table).any(1).nonzero().flatten().tolist() == [301]
    assert torch.equal(alone, rows(**layout(tensor=2, pipeline=2)))
    frozen = OptimizerGroup(opt_class="frozen", include_names=["tok_embeddings"])
    assert torch.equal(
        table, rows(optimizer_groups=[frozen, OptimizerGroup(opt_class="torch.optim.AdamW")])
    )

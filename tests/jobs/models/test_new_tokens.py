"""A vocabulary that grows."""

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from maester.cli import main
from maester.data.toy import train_tokenizer
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import first_step, layout, run_job, spec_of
from tests.support.oracle import hf_model, load_hf
from tests.support.tiny import tiny_config

IDS = torch.randint(300, (1, 40), generator=torch.Generator().manual_seed(0))
ADAMW = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.01}}]


@pytest.mark.parametrize("family", ["llama3", "gemma4"])
def test_old_logits_stay_and_new_rows_have_the_old_ones_moments(tiny, tmp_path, family):
    theirs, columns = hf_model(family), torch.linspace(0.5, 2, 48)
    theirs.lm_head.weight.data.mul_(columns).add_(columns)
    theirs.save_pretrained(tmp_path / "base")
    grown = {"forced_load_path": tmp_path / "base", "model": {"vocab_size": 4305}}
    run_job(config := tiny(None, **grown, train_num_steps=0, export_dtype="fp32"))
    ours = load_hf(JobFolder.of(config).export)
    assert relative_error(ours(IDS).logits[..., :305], theirs(IDS).logits) < 1e-6
    old, new = ours.lm_head.weight.split([305, 4000])
    assert relative_error(new.mean(0), old.mean(0)) < 0.01
    assert relative_error(new.std(0), old.std(0)) < 0.03
    meshes = layout(), layout(shard=2, tensor=2)
    assert_all_equal(
        *(first_step(tiny(None, **grown, job_name="b", **x))["weights"] for x in meshes)
    )


@pytest.fixture(scope="module")
def base(toy, tmp_path_factory):
    """It lacks the chat tokenizer's two tokens."""
    config = tiny_config(toy, tmp_path_factory.mktemp("jobs"), model={"vocab_size": 300})
    run_job(config.changed(export_dtype="float32"))
    return JobFolder.of(config)


def test_a_tokenizer_with_turn_tokens_grows_a_checkpoint_and_the_job_resumes(chatty, base):
    config = chatty(None, forced_load_path=base.root, train_num_steps=2, optimizer_groups=ADAMW)
    run_job(config)
    run_job(config.changed(train_num_steps=3))
    assert load_hf(JobFolder.of(config).export).lm_head.weight.shape == (302, 40)
    parts = ["model", "optimizer"]
    with pytest.raises(UserError, match="no optimizer state"):
        spec_of(chatty(None, job_name="b", forced_load_path=base.root, forced_load_parts=parts))


def test_only_a_tokenizer_that_keeps_the_old_ids_grows_it_unasked(tiny, toy, base, tmp_path):
    more = Tokenizer.from_file(str(toy / "tokenizer/tokenizer.json"))
    more.add_tokens(["zebra", "okapi", "lemur"])
    more.save(str(tmp_path / "tokenizer.json"))
    start = {"forced_load_path": base.export, "dataset": {"eos_token": 1}}
    spec = spec_of(tiny(None, tokenizer_name=tmp_path / "tokenizer.json", **start))
    assert spec.model.architecture.vocab_size == 303
    train_tokenizer([f"{n * 7919:x} word" for n in range(999)], 320, tmp_path / "other")
    start["dataset"] |= {"allow_tokenizer_mismatch": True}
    with pytest.raises(UserError, match=r"model\.vocab_size to 320"):
        spec_of(tiny(None, tokenizer_name=tmp_path / "other", **start))
    assert spec_of(
        tiny(None, tokenizer_name=tmp_path / "other", model={"vocab_size": 320}, **start)
    )


def test_lora_trains_the_new_rows_and_no_others(chatty, base, tmp_path, capsys):
    settings = {"forced_load_path": base.export, "lora": {"dropout": 0}, "optimizer_groups": ADAMW}
    settings |= {"export_dtype": "fp32", "global_batch_size": 2, "sft": {"use_packed": False}}
    run_job(untrained := chatty(None, job_name="untrained", train_num_steps=0, **settings))
    theirs = load_hf(JobFolder.of(untrained).export)
    found = first_step(config := chatty(None, **settings, **layout(shard=2, tensor=2)))
    ids, labels = (torch.tensor(found["samples"][x]).long() for x in ("input_ids", "labels"))
    F.cross_entropy(theirs(ids).logits.flatten(0, 1), labels.flatten()).backward()
    tables = {"tok_embeddings": theirs.model.embed_tokens, "output": theirs.lm_head}
    expected = {f"{name}.new_rows": each.weight.grad[300:] for name, each in tables.items()}
    assert_all_close({name: found["gradients"][name] for name in expected}, expected, 1e-4)

    run_job(config.changed(train_num_steps=2, **layout()))
    run_job(config.changed(**layout()))
    trained = load_hf((job := JobFolder.of(config)).export)
    for before, after in zip(
        tables.values(), (trained.model.embed_tokens, trained.lm_head), strict=True
    ):
        assert (before.weight != after.weight).any(1).nonzero().flatten().tolist() == [300, 301]
    assert main(["export", str(job.root), str(tmp_path / "out"), "--adapter"]) == 2
    assert "no place for tok_embeddings.new_rows" in capsys.readouterr().err


def _with_tokens(toy, folder, ordinary=(), special=()):
    more = Tokenizer.from_file(str(toy / "tokenizer/tokenizer.json"))
    more.add_tokens(list(ordinary))
    more.add_special_tokens(list(special))
    folder.mkdir(exist_ok=True)
    more.save(str(folder / "tokenizer.json"))
    return {"tokenizer_name": folder / "tokenizer.json", "dataset": {"eos_token": 1}}


def test_added_tokens_count_as_others_do(tiny, toy, base, tmp_path):
    def rows(start, **settings):
        return spec_of(tiny(None, forced_load_path=start, **settings)).model.architecture.vocab_size

    thinking = _with_tokens(toy, tmp_path / "think", special=["<think>", "</think>"])
    assert rows(base.export, **thinking) == 302
    assert rows(base.export, **thinking, lora={}) == 300
    assert rows(base.root, **thinking, forced_load_parts=["model", "optimizer"]) == 300

    hf_model("llama3").save_pretrained(theirs := tmp_path / "theirs")
    _with_tokens(toy, theirs, ["zebra"])
    more = [f"animal {n}" for n in range(9)]
    assert rows(theirs, **_with_tokens(toy, tmp_path / "kept", ["zebra", *more])) == 310
    with pytest.raises(UserError, match="gives its ids other meanings"):
        rows(theirs, **_with_tokens(toy, tmp_path / "moved", [*more, "zebra"]))
    with pytest.raises(UserError, match="another vocabulary"):
        other = _with_tokens(toy, tmp_path / "other", ["okapi"])
        spec_of(tiny(distillation={"teacher": theirs}, **other))


def test_lora_trains_new_tokens_that_fit_into_a_padded_table(tiny, toy, tmp_path):
    hf_model("llama3").save_pretrained(base := tmp_path / "base")
    _with_tokens(toy, base)
    more = _with_tokens(toy, tmp_path / "more", ["zebra", "okapi"])
    lora = spec_of(tiny(None, forced_load_path=base, lora={}, **more)).model.lora
    assert (lora.trained_tokens, lora.first_new_token) == ([300, 301], None)

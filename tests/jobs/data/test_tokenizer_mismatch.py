"""Starting weights and token files that belong to another tokenizer than the job's."""

import json
import shutil
import struct
from pydoc_data.topics import topics

import numpy as np
import pytest
import sentencepiece
import tokenizers

from maester.cli import main
from maester.config import load_config
from maester.config.loading import save_config
from maester.config.settings import DatasetSettings
from maester.data.tokenizer import load_tokenizer
from maester.data.toy import train_tokenizer
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.resolve.start import Start
from maester.resolve.tokenizer import keeps_ids
from tests.support.jobs import run_job, spec_of
from tests.support.tiny import tiny_config

MEANT = {"allow_tokenizer_mismatch": True}
TEXTS = [topics[name][:3000] for name in sorted(topics)]
LARGE = {"vocab_size": 1100}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two tokenizers with the same size and the same BOS and EOS, trained on different texts."""
    folder = tmp_path_factory.mktemp("pair")
    train_tokenizer(TEXTS[::2], 1000, folder / "ours")
    train_tokenizer(TEXTS[1::2], 1000, folder / "other")
    return folder / "ours", folder / "other"


@pytest.fixture(scope="module")
def base(toy, pair, tmp_path_factory):
    own = {"tokenizer_name": pair[0], "model": LARGE, "train_num_steps": 1}
    run_job(config := tiny_config(toy, tmp_path_factory.mktemp("jobs"), **own))
    return JobFolder.of(config)


def with_more_tokens(source, folder):
    path = shutil.copytree(source, folder) / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.add_tokens(["zebra"])
    backend.add_special_tokens(["<turn>"])
    backend.save(str(path))
    return folder


@pytest.mark.parametrize("kind", ["root", "export"])
def test_weights_refuse_an_unrelated_tokenizer(tiny, base, pair, tmp_path, kind):
    def start(tokenizer, **dataset):
        weights = getattr(base, kind)
        return spec_of(tiny(None, dataset, forced_load_path=weights, tokenizer_name=tokenizer))

    with pytest.raises(UserError, match=r"other gives its ids other meanings.*allow_tokenizer_mis"):
        start(pair[1])
    assert start(pair[1], **MEANT)
    assert start(shutil.copytree(pair[0], tmp_path / "renamed"))
    assert start(with_more_tokens(pair[0], tmp_path / "more"))


def test_a_tokenizer_may_lack_the_weights_added_tokens(tiny, base, pair, tmp_path):
    weights = with_more_tokens(base.export, tmp_path / "weights")
    assert spec_of(tiny(None, forced_load_path=weights, tokenizer_name=pair[0]))


def with_a_sentencepiece_model(source, folder):
    weights = shutil.copytree(source, folder, ignore=shutil.ignore_patterns("token*"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["assert"].splitlines()),
        model_prefix=weights / "tokenizer",
        **{"model_type": "bpe", "vocab_size": 200, "minloglevel": 2},
    )
    return weights


def test_weights_with_only_a_sentencepiece_model_are_checked(tiny, base, pair, tmp_path):
    weights = with_a_sentencepiece_model(base.export, tmp_path / "a")
    with pytest.raises(UserError, match="gives its ids other meanings"):
        spec_of(tiny(None, forced_load_path=weights, tokenizer_name=pair[0]))
    assert spec_of(tiny(None, forced_load_path=weights, tokenizer_name=weights / "tokenizer.model"))


def write_tokens(path, tokenizer, name=None, texts=TEXTS[:20]):
    """Write datatrove's files, whose metadata gives that `name`, or else llm.c's file."""
    backend = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    documents = [[*backend.encode(text, add_special_tokens=False).ids, 1] for text in texts]
    ids = np.concatenate(documents).astype("<u2")
    if name is None:
        path.write_bytes(struct.pack("<256i", 20240520, 1, len(ids), *[0] * 253) + ids.tobytes())
        return path
    ids.tofile(path)
    np.cumsum(list(map(len, documents)), dtype="<u8").tofile(f"{path}.index")
    path.with_suffix(".ds.metadata").write_text(f"{name}|2\n{len(ids)}\n10 kT")
    return path


@pytest.mark.parametrize("setting", ["data_dirs", "eval_dirs"])
@pytest.mark.parametrize("named", ["by its path", "by a name from elsewhere", "by llm.c"])
def test_token_files_that_name_another_tokenizer(tiny, pair, tmp_path, setting, named):
    def start(made_with, tokenizer=pair[0], **dataset):
        names = {"by its path": made_with / "tokenizer.json", "by llm.c": None}
        name = names.get(named, "/gone/tokenizer.json")
        path = write_tokens(tmp_path / ("a.ds" if name else "a.bin"), made_with, name)
        return spec_of(
            tiny(dataset={setting: [path], **dataset}, tokenizer_name=tokenizer, model=LARGE)
        )

    with pytest.raises(
        UserError, match=r"a\.\w+ was made with the tokenizer .*allow_tokenizer_mis"
    ):
        start(pair[1])
    assert start(pair[1], **MEANT)
    assert start(pair[0], shutil.copytree(pair[0], tmp_path / "renamed"))
    assert start(pair[0], with_more_tokens(pair[0], tmp_path / "more"))


def test_our_own_token_files_may_be_meant_for_another_tokenizer(tiny, toy, pair, tmp_path):
    save_config(tiny(dataset={"data_dirs": [toy / "animals"]}), tmp_path)
    config = (tmp_path / "config.json").rename(tmp_path / "a.json")
    assert main(["data", "tokenize", str(config), str(tmp_path / "out"), "--workers=1"]) == 0
    data, own = {"data_dirs": [tmp_path / "out"]}, {"tokenizer_name": pair[0], "model": LARGE}
    with pytest.raises(UserError, match=r"made with another tokenizer.*allow_tokenizer_mismatch"):
        spec_of(tiny(dataset=data, **own))
    assert spec_of(tiny(dataset=data | MEANT, **own))


def test_a_job_that_has_begun_resumes_but_takes_no_new_mismatch(tiny, base, pair, tmp_path):
    trained, held_out, new = (
        write_tokens(tmp_path / f"{n}.ds", pair[0], pair[0], TEXTS[n::9]) for n in range(3)
    )
    data = {"data_dirs": [trained], "eval_dirs": [held_out], **MEANT}
    config = tiny(None, data, forced_load_path=base.export, tokenizer_name=pair[1])
    run_job(config.changed(train_num_steps=1))
    stored = json.loads((path := JobFolder.of(config).root / "config.json").read_text())
    del stored["dataset"]["allow_tokenizer_mismatch"]
    path.write_text(json.dumps(stored))

    assert spec_of(load_config(path.parent)).position.samples == 8
    with pytest.raises(UserError, match=r"2\.ds was made with the tokenizer"):
        spec_of(load_config(path.parent, {"dataset.data_dirs": [trained, new]}))


def with_tokens_in_its_config(source, folder, *tokens):
    """Copies a model, and adds tokens that only its `tokenizer_config.json` has, as Qwen's do."""
    path = shutil.copytree(source, folder) / "tokenizer_config.json"
    added = {1000 + n: {"content": x, "special": False} for n, x in enumerate(tokens)}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": added}))
    return folder


def test_tokens_that_only_a_config_adds_count_on_both_sides(tiny, base, tmp_path):
    weights = with_tokens_in_its_config(base.export, tmp_path / "a", "<think>", "<stop>")
    (weights / "generation_config.json").write_text('{"eos_token_id": [1, 1001]}')
    same = shutil.copytree(weights, tmp_path / "same")
    swapped = with_tokens_in_its_config(base.export, tmp_path / "b", "<stop>", "<think>")

    def start(tokenizer, **settings):
        return spec_of(tiny(None, forced_load_path=weights, tokenizer_name=tokenizer, **settings))

    spec = start(same, distillation={"teacher": weights})
    assert spec.start.unlearnt_tokens == ()
    assert spec.start.generation["eos_token_id"] == [1, 1001]
    with pytest.raises(UserError, match="gives its ids other meanings"):
        start(swapped)
    for teacher in (swapped, base.export):
        with pytest.raises(UserError, match="has another vocabulary"):
            start(same, distillation={"teacher": teacher})


def test_a_stored_copy_without_its_configs_tokens_is_the_same_tokenizer(base, tmp_path):
    folder = with_tokens_in_its_config(base.export, tmp_path / "a", "<think>")
    stored = load_tokenizer(str(folder), DatasetSettings(), as_stored=True)
    assert stored.size == 1000
    assert keeps_ids(Start(str(folder)), stored, and_no_more=True)


def test_a_teacher_with_only_a_sentencepiece_model_is_checked(tiny, base, tmp_path):
    teacher = with_a_sentencepiece_model(base.export, tmp_path / "a")
    own = {"tokenizer_name": None, "distillation": {"teacher": teacher}}
    with pytest.raises(UserError, match="has another vocabulary"):
        spec_of(tiny(None, forced_load_path=base.export, **own))
    assert spec_of(tiny(None, forced_load_path=teacher, **own))

"""An export gives a text its source's ids, by which llama.cpp's converter knows a tokenizer."""

import json

import pytest
import transformers

from maester.config.settings import DatasetSettings
from maester.data.tokenizer import load_tokenizer
from maester.data.tokenizer.bos import default_bos, opening_of
from maester.data.tokenizer.export import exported_files
from maester.data.tokenizer.files import backend_of, with_templates
from maester.job.folder import JobFolder
from tests.support.chats import INPUTS, with_template
from tests.support.jobs import run_job, spec_of
from tests.support.oracle import hf_model

TEXT = "\n \n\tthe cat 🦙 sees  333 birds'S"
BOS, EOS = 0, 1


def weights_with(toy, folder, adds_bos=False, template=None, **keys):
    with_template(toy / "tokenizer", folder, template)
    hf_model("llama3").save_pretrained(folder)
    config = json.loads((INPUTS / "unused_bos_tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | keys))
    if not adds_bos:
        content = json.loads((path := folder / "tokenizer.json").read_text())
        path.write_text(json.dumps(content | {"post_processor": None}))
    return folder


def ids_from(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)


def document_of(config):
    return spec_of(config).data.tokenizer.encode([TEXT])[0].tolist()


@pytest.mark.parametrize(
    ("source", "before"),
    [
        ({}, []),
        ({"adds_bos": True}, []),
        ({"adds_bos": True, "bos_token": None}, []),
        ({"adds_bos": True, "bos_token": "<eos>"}, []),
        ({"template": "{{ bos_token }}{{ messages[0].content }}"}, [BOS]),
        ({"add_bos_token": True}, [BOS]),
    ],
)
def test_a_job_leaves_its_tokenizer_as_it_is(tiny, toy, tmp_path, source, before):
    """`before` is what the model expects and its tokenizer leaves to the caller."""
    expected = ids_from(weights := weights_with(toy, tmp_path / "in", **source))
    config = tiny(None, forced_load_path=weights, tokenizer_name=None, train_num_steps=0)
    assert document_of(config) == [*before, *expected, EOS]
    run_job(config)
    job = JobFolder.of(config)
    assert ids_from(job.export) == expected
    assert document_of(config) == document_of(job.saved_config()) == [*before, *expected, EOS]
    later = tiny(None, forced_load_path=job.export, tokenizer_name=None, job_name="later")
    assert document_of(later) == [*before, *expected, EOS]


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "GemmaTokenizer"])
def test_a_class_that_adds_a_bos_by_default_keeps_it(toy, tmp_path, name):
    """The copies in checkpoints of earlier releases have such a class and no `add_bos_token`."""
    template = "{{ bos_token }}{{ messages[0].content }}"
    folder = weights_with(toy, tmp_path / "in", template=template, tokenizer_class=name)
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    config.pop("add_bos_token", None)
    path.write_text(json.dumps(config))
    stored = load_tokenizer(str(folder), DatasetSettings(), as_stored=True)
    assert opening_of(backend_of(exported_files(stored.files, [BOS]))) == [BOS]
    without_template = with_templates(stored.files, {})
    assert default_bos(without_template, stored.backend, EOS) == BOS


def test_a_bos_that_was_asked_for_stays_with_the_weights(tiny, toy, tmp_path):
    expected = [BOS, *ids_from(source := weights_with(toy, tmp_path / "in"))]
    own = {"tokenizer_name": source, "train_num_steps": 1}
    run_job(config := tiny(dataset={"bos_token": BOS}, **own))
    job = JobFolder.of(config)
    assert ids_from(job.export) == expected
    for later in (tiny(**own), tiny(None, forced_load_path=job.root, job_name="fork", **own)):
        assert document_of(later) == [*expected, EOS]


def test_text_after_conversations_gets_no_unused_bos(tiny, chatty, toy, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    source = weights_with(toy, tmp_path / "in", template=template)
    run_job(config := chatty(tokenizer_name=source, train_num_steps=0))
    start = {"forced_load_path": JobFolder.of(config).root, "tokenizer_name": None}
    assert document_of(tiny(None, job_name="text", **start)) == [*ids_from(source), EOS]

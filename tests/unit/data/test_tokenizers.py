import json
import pickle
import shutil
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import SpmConverter

from maester.config.settings import DatasetSettings
from maester.data.tokenizer import load_tokenizer
from maester.errors import UserError


def ids_of(tokenizer, document):
    return tokenizer.encode([document])[0].tolist()


def test_a_document_has_one_of_each_delimiter_whatever_it_mentions(tokenizer):
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        first, *middle, last = ids_of(each, "<bos>a <eos> b<eos>")
        assert (first, last) == (0, 1)
        assert each.decode(middle) == "<bos>a <eos> b<eos>" and not {0, 1} & set(middle)
        assert ids_of(each, "") == []


def test_token_ids_get_one_of_each_delimiter_too(toy):
    tokenizer = load_tokenizer(str(toy / "tokenizer"), DatasetSettings(drop_tokens="8, 9"))
    for ids in ([5, 9, 6], [0, 5, 9, 6, 1], [9, 0, 0, 5, 9, 6, 8, 1, 8]):
        assert ids_of(tokenizer, np.array(ids, np.uint16)) == [0, 5, 9, 6, 1]
    assert ids_of(tokenizer, np.array([0, 8, 1])) == []


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram"},
        {"model_type": "bpe"},
        {  # As Llama 2's and Gemma's were trained.
            "model_type": "bpe",
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
            "allow_whitespace_only_pieces": True,
            "split_digits": True,
            "user_defined_symbols": ["<turn>", "\n"],
        },
        {"model_type": "unigram", "byte_fallback": True, "add_dummy_prefix": False},
    ],
    ids=["unigram", "bpe", "llama", "bytes"],
)
def test_a_sentencepiece_model_gives_its_own_ids(tmp_path, options):
    texts = [*sorted(topics.values())[:40], "a <turn>b<turn> 漢字 é  ﬁ"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts[:15] for line in text.splitlines()),
        model_prefix=tmp_path / "mine",
        vocab_size=600,
        minloglevel=2,
        **options,
    )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "mine.model"))
    ours = load_tokenizer(str(tmp_path / "mine.model"), DatasetSettings())
    assert ours == load_tokenizer(str(tmp_path), DatasetSettings())
    for text in texts:
        found, expected = ids_of(ours, text), theirs.encode(text, add_bos=True, add_eos=True)
        if (
            found != expected
        ):  # Unigram sums scores, SentencePiece in float32: near ties may differ.
            assert options["model_type"] == "unigram"
            assert theirs.decode(found) == theirs.decode(expected)
            gain = sum(map(theirs.get_score, found)) - sum(map(theirs.get_score, expected))
            assert -1e-6 < gain < 0.01
    assert not {1, 2} & set(ids_of(ours, "</s>a </s> b <s>")[1:-1])

    ours.save(tmp_path / "saved")
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert loaded(texts[0]).input_ids == ids_of(ours, texts[0])[:-1]
    assert ours.decode(theirs.encode("the value is")) == "the value is"


def test_the_converter_in_all_supported_transformers_loses_spaces(tmp_path):
    """This is why Maester has its own converter of SentencePiece models."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["assert"].splitlines()),
        model_prefix=tmp_path / "mine",
        vocab_size=100,
        minloglevel=2,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    path, text = str(tmp_path / "mine.model"), "if not  expression:    raise "
    expected = sentencepiece.SentencePieceProcessor(path).encode(text)
    assert ids_of(load_tokenizer(path, DatasetSettings()), text)[1:-1] == expected
    theirs = SpmConverter(SimpleNamespace(vocab_file=path)).converted()
    assert len(theirs.encode(text, add_special_tokens=False).ids) < len(expected)


def test_a_bare_tokenizer_file_needs_its_delimiters_named(toy, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(toy / "tokenizer" / "tokenizer.json"))
    backend.enable_truncation(3)
    backend.add_special_tokens(["<image>"])
    backend.save(path := str(tmp_path / "mine.json"))
    with pytest.raises(UserError, match=r"Set dataset\.eos_token"):
        load_tokenizer(path, DatasetSettings())
    with pytest.raises(UserError, match="no such id"):
        load_tokenizer(path, DatasetSettings(eos_token=128_001))

    tokenizer = load_tokenizer(path, DatasetSettings(eos_token=1))
    assert (
        tokenizer.decode(ids_of(tokenizer, "the cat sees a small dog"))
        == "the cat sees a small dog<eos>"
    )
    assert (tokenizer.size, tokenizer.size_in_use) == (301, 300)
    assert json.loads(tokenizer.files["tokenizer_config.json"])["eos_token"] == "<eos>"


def test_a_broken_tokenizer_is_named(toy, tmp_path):
    with pytest.raises(UserError, match=r"is not a tokenizer\.json"):
        load_tokenizer(str(tmp_path), DatasetSettings())
    shutil.copytree(toy / "tokenizer", tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match=r"cannot read .*tokenizer\.json"):
        load_tokenizer(str(tmp_path), DatasetSettings())
    (tmp_path / "a.model").write_text("Not one.")
    with pytest.raises(UserError, match=r"a\.model is not a SentencePiece model"):
        load_tokenizer(str(tmp_path / "a.model"), DatasetSettings())

"""The codecs' frames, and the share of text in an answer."""

from contextlib import closing
from itertools import groupby, islice

import numpy as np
import pytest
import torch

from maester.config.speech import SpeechSettings
from maester.data.dataset import Position
from maester.speech.audio import Recording
from maester.speech.codecs import Codec, snac_class
from maester.speech.interleaving import choose_words, interleaved, text_ratio
from maester.speech.records import Answer
from maester.speech.sizes import layout_of
from tests.support.jobs import spec_of
from tests.support.speech import SNAC, prepared_records, write_records, write_snac


def test_snacs_codes_survive_flattening_in_the_published_order(tmp_path):
    folder = write_snac(tmp_path, has_weights=True)
    model, wave = snac_class().from_pretrained(str(folder)), torch.randn(1, 1, 20_000)
    codec = Codec(SpeechSettings(codec=folder), torch.device("cpu"))
    frames = codec.encode(Recording(wave.flatten().numpy(), SNAC["sampling_rate"]))
    with torch.no_grad():
        c0, c1, c2 = (each[0].tolist() for each in model.encode(wave))
        expected = model.decode(model.encode(wave)).flatten()
    assert len({*c2}) > 3 and frames.tolist() == [
        [c0[i], c1[2 * i], c2[4 * i], c2[4 * i + 1], c1[2 * i + 1], c2[4 * i + 2], c2[4 * i + 3]]
        for i in range(10)
    ]
    layout = layout_of(SpeechSettings())
    ids = layout.ids(frames, 128_266)
    assert ids[1, 4] == 128_266 + 4 * 4096 + c1[3] and layout.frame_rate == pytest.approx(
        11.72, 1e-3
    )
    with_text_and_a_broken_frame = [7, *ids[0], 9, *ids[0, :3], *ids[1:].ravel(), *ids[0, :6]]
    back = layout.frames_in(with_text_and_a_broken_frame, 128_266)
    assert torch.equal(torch.from_numpy(codec.decode(back).samples), expected)


def test_a_word_takes_its_frames_and_half_of_each_pause():
    layout = layout_of(SpeechSettings(codec="kyutai/mimi", mimi_codebooks=2))
    times = np.array([[0.1, 0.15], [0.2, 0.3], [0.5, 0.6]])  # A frame is 0.08 s.
    answer = Answer(np.arange(8).repeat(2).reshape(8, 2), ["a", "b", "c"], times)

    def tokens(*is_text):
        return interleaved(answer, is_text, layout, 1000, lambda x: [*x.encode()]).tolist()

    def frames(*numbers):
        return [token for n in numbers for token in (1000 + n, 3048 + n)]

    assert tokens(False, True, False) == [*frames(0, 1), *b" b", *frames(5, 6, 7)]
    assert tokens(True, True, False) == [*b"a b", *frames(5, 6, 7)]
    assert tokens(False, False, False) == frames(*range(8))


def test_spans_have_a_word_and_a_poisson_number_more():
    chosen = choose_words(20_000, 0.02, seed=0)
    lengths = np.array([len([*run]) for is_text, run in groupby(chosen) if is_text])
    assert sum(chosen) == 400 and lengths.mean() == pytest.approx(2, abs=0.2)
    assert (lengths == 1).mean() == pytest.approx(np.exp(-1), abs=0.08)


@pytest.mark.parametrize(
    ("speech", "expected"),
    [
        ({"decay_steps": 2}, [0.9, 0.8, 0.8, 0.7, 0.7, 0.6, 0.6, 0.5, 0.5, 0.4]),
        ({"no_decay": True, "initial_text_ratio": 0.25}, [0.25] * 10),
        (
            {"dynamic_decay": True, "initial_text_ratio": 0.4},
            [0.4, 0.4, 0.3, 0.3, 0.2, 0.2, 0.1, 0.1, 0, 0],
        ),
    ],
    ids=["fixed", "none", "dynamic"],
)
def test_the_measured_share_of_text_follows_the_schedule(spoken, tmp_path, speech, expected):
    """Each of three words has one frame."""
    times = [[n / 11.72, (n + 1) / 11.72] for n in range(3)]
    answer = {"answer_codes": [0] * 21, "answer_text": "the cat sleeps", "word_times": times}
    path = write_records(tmp_path / "a.parquet", [x | answer for x in prepared_records(4)])
    settings = {"train_num_steps": None, "num_epochs": 1000, "global_batch_size": 400}
    data = spec_of(spoken(speech=speech, dataset={"data_dirs": [path]}, **settings)).data
    with closing(data.batches(Position(), 400)) as batches:
        shares = [1 - (each["labels"] >= 305).sum() / 400 / 21 for each in islice(batches, 10)]
    assert shares == pytest.approx(expected, abs=0.025)
    assert [x == pytest.approx(0) for x in shares] == [x == 0 for x in expected]


@pytest.mark.parametrize("steps", [50, 1000, 2699, 5000])
def test_the_default_schedule_ends_in_audio(steps):
    ratios = [text_ratio(SpeechSettings(), step, steps) for step in (1, steps)]
    assert ratios == [0.9, 0]
    assert text_ratio(SpeechSettings(dynamic_decay=False), 1000, 1000) == 0.6

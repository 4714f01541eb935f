"""`maester data speech` and `maester generate --audio`, with whisper-tiny."""

import json
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
import torch
import transformers

from maester.cli import main
from maester.config.speech import SpeechSettings
from maester.data.formats.base import BadRecord
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.speech import preparing
from maester.speech.audio import Recording, read_recording, write_recording
from maester.speech.encoding import Encoding
from maester.speech.whisper import Whisper
from tests.support.commands import outcome, printed
from tests.support.compare import relative_error
from tests.support.jobs import run_job, spec_of
from tests.support.live import write_config
from tests.support.oracle import downloaded
from tests.support.speech import prepared_records, write_records, write_snac

WHISPER = "openai/whisper-tiny"
DIGITS = Path("/usr/share/asterisk/sounds/en_US_f_Allison/digits")


def chord(seconds, rate, pitch=220):
    time = np.arange(round(seconds * rate)) / rate
    return sum(np.sin(2 * np.pi * pitch * n * time) / 6 for n in (1, 2, 3)) * np.hanning(len(time))


def write_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


@pytest.mark.parametrize(
    ("name", "rate", "channels", "tolerance"),
    [
        ("a.wav", 8000, 1, 1e-3),
        ("b.flac", 44_100, 2, 1e-3),
        ("c.mp3", 48_000, 2, 0.05),
        ("d.wav", 96_000, 9, 1e-3),
        ("e.flac", 22_050, 6, 1e-3),
    ],
)
def test_any_format_rate_and_channels_give_the_same_sound(
    tmp_path, name, rate, channels, tolerance
):
    sides = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    soundfile.write(tmp_path / name, chord(0.5, rate)[:, None] * sides, rate)
    for value in (name, {"bytes": (tmp_path / name).read_bytes(), "path": "gone.wav"}):
        found = read_recording(value, tmp_path, 1, "").at(16_000)
        assert relative_error(torch.tensor(found), torch.tensor(chord(0.5, 16_000))) < tolerance


def test_a_recording_is_read_to_its_end_whatever_its_header_says(tmp_path):
    """An encoder that writes into a pipe cannot go back to fill in the length."""

    def saved(name, samples, **options):
        soundfile.write(tmp_path / name, samples, 32_000, **options)
        return bytearray((tmp_path / name).read_bytes())

    loud = np.random.default_rng(0).uniform(-0.5, 0.5, 8000)
    samples = np.r_[loud, chord(1.75, 32_000) / 100]  # The first frames are by far the largest.
    flac, wav = saved("a.flac", samples), saved("a.wav", samples)
    flac[22:26], wav[40:44] = bytes(4), b"\xff" * 4
    mp3 = saved("a.mp3", samples, bitrate_mode="VARIABLE", compression_level=0.2)
    without_header = mp3[mp3.index(mp3[:2], mp3.index(b"Xing")) :]
    padded = mp3 + bytes(3000)
    for content, seconds in [(flac, 2), (wav, 2), (without_header, 2), (padded, 2), (mp3 * 2, 4)]:
        assert seconds <= read_recording(bytes(content), tmp_path, 5, "").seconds < seconds + 0.2
    for damaged in (flac[: len(flac) // 2], mp3[:5000] + b"text" * 500 + mp3[7000:]):
        with pytest.raises(BadRecord, match="cannot be read"):
            read_recording(bytes(damaged), tmp_path, 5, "")


@pytest.mark.parametrize("has_length", [True, False])
def test_damage_anywhere_in_a_flac_file_is_noticed(tmp_path, has_length):
    soundfile.write(path := tmp_path / "a.flac", np.random.default_rng(0).random(20_000), 16_000)
    flac = bytearray(path.read_bytes())
    if not has_length:
        flac[22:26] = bytes(4)
    tagged = bytes(flac) + b"TAG".ljust(128)
    assert read_recording(tagged, tmp_path, 5, "").seconds == 1.25
    for at in range(200, len(flac), 997):
        for damage in (bytes([flac[at] ^ 16]), bytes(4096)):
            with pytest.raises(BadRecord, match="cannot be read"):
                content = flac[:at] + damage + flac[at + len(damage) :]
                read_recording(bytes(content), tmp_path, 5, "")


def test_a_flac_file_that_has_lost_its_last_frame_is_refused(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", chord(1.25, 16_000), 16_000)
    with av.open(path) as file:
        last = max(packet.pos for packet in file.demux() if packet.size)
    flac = path.read_bytes()
    for content in (flac[:last], flac[:last] + b"\0" + flac[last + 1 :]):
        with pytest.raises(BadRecord, match=r"sound is missing at 1\.02 s"):
            read_recording(content, tmp_path, 5, "")


def test_tags_in_any_encoding_are_no_obstacle_and_a_playlist_is_no_recording(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "a.wav", "w", 8000, 1) as file:
        file.title = "Zurich"
        file.write(chord(0.5, 8000))
    latin_1 = path.read_bytes().replace(b"Zurich", b"Z\xfcrich")
    assert read_recording(latin_1, tmp_path, 1, "").seconds == 0.5
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(BadRecord, match="cannot be read as WAV"):
        read_recording("list.wav", tmp_path, 1, "")


@pytest.mark.parametrize(("name", "tolerance"), [("a.WAV", 1e-3), ("b.flac", 1e-3), ("c.mp3", 0.1)])
def test_another_library_reads_an_answer(tmp_path, name, tolerance):
    write_recording(Recording(wave := np.float32(chord(0.5, 24_000)), 24_000), tmp_path / name)
    found, rate = soundfile.read(tmp_path / name, dtype="float32")
    assert rate == 24_000 and relative_error(torch.tensor(found), torch.tensor(wave)) < tolerance


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"question_features": None}, "question_audio is missing"),
        ({"question_features": None, "question_audio": "gone.wav"}, "gone.wav) cannot be read"),
        ({"question_features": None, "question_audio": "raw.jsonl"}, "cannot be read as WAV"),
        ({"question_features": None, "question_audio": "empty.wav"}, "empty.wav) is empty"),
        (
            {"question_features": None, "question_audio": "long.wav"},
            "max_audio_len (20) allows 0.4",
        ),
        ({"answer_codes": None, "answer_audio": "long.wav"}, "too long: seq_len (48) holds"),
        ({"question_features": [[0.0] * 7]}, "gives frames of width 6"),
        ({"question_features": [[0.0] * 6, [0.0]]}, "differ in length"),
        ({"answer_codes": [0] * 13 + [16]}, "has 16, and speech.codec has the codes 0 to 15"),
        ({"answer_codes": [0] * 15}, "a frame of speech.codec has 7"),
        ({"answer_codes": [[0], [0, 0]]}, "not the codebooks"),
        ({"answer_text": " "}, "no 'answer_text'"),
        ({"answer_text": "a b c d e f"}, "has 6 words"),
        ({"answer_text": "a", "word_times": [[0, 150]]}, "must be seconds"),
        ({"answer_text": "a b", "word_times": [[0, 0]] * 2}, "word_times are all 0"),
    ],
)
def test_a_bad_record_is_named_before_any_work(spoken, tmp_path, capsys, change, message):
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "long.wav", chord(1, 8000), 8000)
    good, other = prepared_records(2)
    raw = write_lines(tmp_path / "raw.jsonl", [good, other | change])
    path = write_config(spoken(dataset={"data_dirs": [raw]}), tmp_path)
    assert main(words := ["data", "speech", str(path), str(tmp_path / "out")]) == 2
    errors = capsys.readouterr().err
    assert "raw.jsonl, line 2: " in errors and message in errors
    assert not (tmp_path / "out").exists()
    assert main([*words, "--dataset.skip-bad-records"]) == 0
    assert "line 2 is left out" in capsys.readouterr().out
    assert len(pq.read_table(tmp_path / "out" / "raw")) == 1


def test_it_goes_on_after_a_stop_and_keeps_prepared_records_as_they_are(spoken, tmp_path):
    records = prepared_records(10)
    raw, out = write_records(tmp_path / "raw.parquet", records), tmp_path / "out"
    words = [
        "data",
        "speech",
        str(write_config(spoken(dataset={"data_dirs": [raw]}), tmp_path)),
        str(out),
    ]
    calls, encode = [], Encoding.encode

    def until_the_sixth(*args):
        calls.append(args)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return encode(*args)

    prepared = {"data_dirs": [out / "raw"]}
    with (
        mock.patch.object(preparing, "PART_RECORDS", 4),
        mock.patch.object(Encoding, "encode", until_the_sixth),
    ):
        assert main(words) == 130
        with pytest.raises(UserError, match="is not complete"):
            spec_of(spoken(dataset=prepared))
        assert main(words) == 0 and len(calls) == 6 + 6
    for found, given in zip(pq.read_table(out / "raw").to_pylist(), records, strict=True):
        assert (np.float16(given.pop("question_features")) == found.pop("question_features")).all()
        assert found == given
    with pytest.raises(UserError, match=r"000000\.parquet, row 1: its encoder is whisper-large-v3"):
        spec_of(spoken(speech={"encoder": "openai/whisper-large-v2"}, dataset=prepared))
    with pytest.raises(UserError, match="Run `maester data speech"):
        spec_of(spoken(dataset={"data_dirs": [write_lines(tmp_path / "a.jsonl", records)]}))


def test_records_that_were_left_out_return_with_a_higher_limit(spoken, tmp_path):
    raw = write_lines(tmp_path / "raw.jsonl", prepared_records(16))
    config = write_config(spoken(dataset={"data_dirs": [raw], "skip_bad_records": True}), tmp_path)
    words, kept = ["data", "speech", str(config), str(tmp_path / "out")], []
    for length, status in {8: 2, 24: 0, 48: 0}.items():
        with mock.patch.object(Encoding, "encode", side_effect=KeyboardInterrupt):
            assert main([*words, f"--seq-len={length}"]) == 130
        assert main([*words, f"--seq-len={length}"]) == status
        kept.append(len(pq.read_table(tmp_path / "out" / "raw")))
    assert 0 == kept[0] < kept[1] < kept[2] == 16


@pytest.mark.parametrize(
    "lower", ["--seq-len=24", "--speech.max-audio-len=10", "--speech.downsample=1"]
)
def test_a_rerun_with_other_limits_ends_as_a_first_run_and_loses_nothing(spoken, tmp_path, lower):
    records = prepared_records(12)
    records[1]["answer_text"] = ""
    data = {"data_dirs": [write_lines(tmp_path / "raw.jsonl", records)], "skip_bad_records": True}
    config = write_config(spoken(dataset=data, seq_len=40), tmp_path)

    def prepare(out, *flags, status=0, encode=Encoding.encode):
        with (
            mock.patch.object(preparing, "PART_RECORDS", 4),
            mock.patch.object(Encoding, "encode", encode),
        ):
            assert main(["data", "speech", str(config), str(tmp_path / out), *flags]) == status
        return {x.name: x.read_bytes() for x in (tmp_path / out / "raw").glob("*.parquet")}

    first = prepare("out")
    stopping = mock.Mock(side_effect=KeyboardInterrupt)
    assert prepare("out", lower, status=130, encode=stopping) == first
    assert prepare("out", lower, "--dataset.skip-bad-records=false", status=2) == first
    assert prepare("out", lower) == prepare("fresh", lower) != first
    assert prepare("out") == first
    failing = mock.Mock(side_effect=BadRecord("it is still bad"))
    assert prepare("out", encode=failing) == first
    assert failing.call_count == 12 - len(pq.read_table(tmp_path / "out" / "raw"))


def test_a_part_that_another_program_has_changed_is_left_alone(spoken, tmp_path, capsys):
    raw = write_lines(tmp_path / "raw.jsonl", prepared_records(4))
    config = write_config(spoken(dataset={"data_dirs": [raw], "skip_bad_records": True}), tmp_path)
    assert main(words := ["data", "speech", str(config), str(tmp_path / "out")]) == 0
    (part,) = (tmp_path / "out").rglob("*.parquet")
    for table in (pq.read_table(part)[1:], pq.read_table(part).replace_schema_metadata()):
        pq.write_table(table, part)
        assert main(words) == 2 and f"{part} has been changed" in capsys.readouterr().err
        assert pq.read_table(part) == table


def test_the_recordings_of_a_later_stage_are_prepared_too(spoken, tmp_path):
    first = write_lines(tmp_path / "2.jsonl", prepared_records(2, most_frames=2))
    later = write_lines(tmp_path / "3.jsonl", prepared_records(3))
    assert max(len(each["answer_codes"]) for each in prepared_records(3)) > 24
    stages = [{"from_step": 3, "seq_len": 48, "dataset": {"data_dirs": [str(later)]}}]
    config = spoken(dataset={"data_dirs": [first]}, seq_len=24, stages=stages)
    config = write_config(config, tmp_path)
    said = printed("data", "speech", config, out := tmp_path / "out")
    assert f'# In stage 1:\ndataset.data_dirs = ["{out / "3"}"]' in said
    assert [len(pq.read_table(out / name)) for name in "23"] == [2, 3]


def test_a_namesake_is_not_taken_for_the_codec_or_the_records(spoken, tmp_path, capsys):
    codecs = {name: write_snac(tmp_path / name / "final") for name in ("a", "b", "copy")}
    for name, folder in codecs.items():
        (folder / "pytorch_model.bin").write_text("other" if name == "b" else "weights")
        write_lines(folder.parent / "raw.jsonl", prepared_records(2))

    def prepare(codec, records):
        data = {"data_dirs": [tmp_path / records / "raw.jsonl"]}
        path = write_config(spoken(speech={"codec": codecs[codec]}, dataset=data), tmp_path)
        return main(["data", "speech", str(path), str(tmp_path / "out")])

    assert [prepare(*x) for x in ("aa", "ba", "ab", ("copy", "a"))] == [0, 2, 2, 0]
    assert capsys.readouterr().err.count("another folder, another encoder or another codec") == 2
    data = {"data_dirs": [tmp_path / "out" / "raw"]}
    run_job(spoken(speech={"codec": codecs["copy"]}, dataset=data, train_num_steps=2))
    with pytest.raises(UserError, match="its codec's checksum is"):
        spec_of(spoken(speech={"codec": codecs["b"]}, dataset=data, job_name="new"))
    with pytest.raises(UserError, match=r"speech\.codec: .*b/final has other weights than"):
        spec_of(spoken(speech={"codec": codecs["b"]}))


def test_a_wrong_width_of_the_encoder_is_blamed():
    downloaded(WHISPER)
    with pytest.raises(UserError, match=r"encoder_dim is 6, and .* width 384"):
        Whisper(SpeechSettings(encoder=WHISPER, encoder_dim=6), torch.device("cpu"))


def test_word_times_of_a_real_voice_are_those_that_transformers_finds():
    if not DIGITS.exists():
        pytest.skip("It needs Debian's asterisk-core-sounds-en-wav")
    downloaded(WHISPER)
    waves = [soundfile.read(DIGITS / f"{n}.wav", dtype="float32")[0] for n in (7, 3, 19, 4, 12)]
    recording = Recording(np.concatenate(waves), 8000)
    listener = transformers.pipeline("automatic-speech-recognition", WHISPER, device="cpu")
    theirs = listener(recording.at(16_000), return_timestamps="word")["chunks"]
    whisper = Whisper(SpeechSettings(encoder=WHISPER), torch.device("cpu"))
    starts = whisper.word_times(recording, [each["text"].strip() for each in theirs])[1:, 0]
    assert starts == pytest.approx([each["timestamp"][0] for each in theirs[1:]], abs=0.1)
    joints = np.cumsum([len(each) / 8000 for each in waves])[:-1]
    assert starts == pytest.approx(joints, abs=0.45)  # Half of a word with its pauses.


def test_from_recordings_to_a_spoken_answer(spoken, tmp_path):
    """It learns two answers by heart, and gives each to its question."""
    downloaded(WHISPER)
    records = []
    for name, pitch in {"low": 110, "high": 1500}.items():
        soundfile.write(tmp_path / f"{name}.flac", chord(0.4, 22_050, pitch), 22_050)
        records += [
            {
                "question_audio": f"{name}.flac",
                "answer_audio": f"{name}.flac",
                "answer_text": "a cat",
            }
        ]
    speech = {"encoder": WHISPER, "encoder_dim": None, "initial_text_ratio": 0}
    write_snac(tmp_path / "snac", has_weights=True)
    raw = spoken(
        speech=speech, dataset={"data_dirs": [write_lines(tmp_path / "raw.jsonl", records)]}
    )
    assert "2/2 records" in printed("data", "speech", write_config(raw, tmp_path), tmp_path / "out")

    rows = pq.read_table(tmp_path / "out" / "raw").to_pylist()
    wave = soxr.resample(soundfile.read(tmp_path / "low.flac")[0], 22_050, 16_000)
    mel = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)(
        wave, sampling_rate=16_000, return_tensors="pt"
    )
    theirs = transformers.WhisperModel.from_pretrained(WHISPER).encoder(mel.input_features)[0]
    assert relative_error(torch.tensor(rows[0]["question_features"]), theirs[0, :20]) < 2e-3
    assert rows[0]["answer_codes"] != rows[1]["answer_codes"]

    settings = {
        "global_batch_size": 2,
        "train_batch_size": 2,
        "train_num_steps": 150,
        "log_freq": 50,
    }
    config = spoken(speech=speech, dataset={"data_dirs": [tmp_path / "out" / "raw"]}, **settings)
    assert run_job(config)[-1]["loss"] < 0.02
    job, codec = JobFolder.of(config), Encoding(config)._codec()
    for source, name, row in zip((job.root, job.export), ("low", "high"), rows, strict=True):
        files = "--audio", tmp_path / f"{name}.flac", "--out", tmp_path / "answer.wav"
        assert outcome("generate", source, *files) == (0, "", "")
        found, rate = soundfile.read(tmp_path / "answer.wav")
        expected = codec.decode(np.reshape(row["answer_codes"], (-1, 7))).samples
        assert rate == 24_000 and np.abs(found - expected).max() < 2**-14

    soundfile.write(tmp_path / "long.wav", chord(0.5, 8000, 110), 8000)
    (tmp_path / "moved").mkdir()
    moved = (tmp_path / "snac").rename(tmp_path / "moved" / "snac")
    files = "--audio", tmp_path / "long.wav", "--out", tmp_path / "answer.wav"
    for source in (job.root, job.export):
        words = "generate", source, *files, f"--speech.codec={moved}"
        assert "max_audio_len (20) allows 0.4 s" in outcome(*words)[2]
        assert outcome(*words, "--speech.max-audio-len=25") == (0, "", "")
        assert "another input adapter" in outcome(*words, "--speech.downsample=2")[2]

    weights = torch.load(moved / "pytorch_model.bin")
    torch.save({name: -x for name, x in weights.items()}, moved / "pytorch_model.bin")
    for source in (job.root, job.export):
        words = "generate", source, *files, f"--speech.codec={moved}", "--speech.max-audio-len=25"
        status, _, errors = outcome(*words)
        assert status == 2 and f"speech.codec: {moved} has other weights than {source}" in errors

"""Recordings that were cut short or have changed, and encoders and codecs with other weights."""

import io
import json
import os
import shutil
import struct
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from maester.cli import main
from maester.data.formats.base import BadRecord
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.resolve.weights import resolve_weights
from maester.speech import preparing
from maester.speech.audio import Recording, read_recording, write_recording
from maester.speech.identity import are_same_weights, weights_checksum
from maester.speech.prepared import open_prepared
from maester.speech.whisper import frames_in
from tests.support.jobs import run_job, spec_of
from tests.support.live import write_config
from tests.support.speech import prepared_records, write_snac

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 48_000).astype(np.float32)
ID3V2 = b"ID3\x04\0\0\0\0\x40\x01" + bytes(0x40 * 128 + 1)
ID3V1 = b"TAG".ljust(128)


def saved(rate=16_000, channels=1, **options):
    """Return the bytes of one second of noise, as libsndfile writes it."""
    content = io.BytesIO()
    soundfile.write(content, np.tile(NOISE[:rate, None], channels), rate, **options)
    return content.getvalue()


def seconds_in(content):
    return read_recording(bytes(content), Path(), 5, "").seconds


def assert_cut_short(content):
    with pytest.raises(BadRecord, match=r"it was cut short, .* Restore the file"):
        seconds_in(content)


def packet_starts(mp3):
    with av.open(io.BytesIO(mp3)) as file:
        return [packet.pos for packet in file.demux() if packet.size]


@pytest.mark.parametrize(
    "options",
    [
        {"format": "WAV"},
        {"format": "WAV", "subtype": "FLOAT"},
        {"format": "WAV", "subtype": "ULAW"},
        {"format": "WAV", "subtype": "IMA_ADPCM"},
        {"format": "WAV", "endian": "BIG"},
        {"format": "WAVEX", "subtype": "PCM_24", "channels": 6},
        {"format": "RF64"},
    ],
)
def test_a_wav_file_that_was_cut_short_is_refused(options):
    wav = saved(**options)
    assert seconds_in(wav) == pytest.approx(1, abs=0.05)
    for lost in (1, 100, len(wav) // 2):
        assert_cut_short(wav[:-lost])


def test_other_chunks_do_not_hide_a_cut_and_may_be_cut_themselves():
    wav, odd_chunk = saved(format="WAV"), b"note\3\0\0\0abc\0"
    wav = wav[:36] + odd_chunk + wav[36:]
    assert seconds_in((wav + odd_chunk)[:-2]) == 1
    assert_cut_short(wav[:-2])


@pytest.mark.parametrize(
    "size", [0, 0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000, 32_044, 32_036]
)
def test_a_wav_file_with_a_placeholder_or_its_own_size_as_the_length_is_read(size):
    wav = bytearray(saved(format="WAV"))
    wav[4:8] = wav[40:44] = struct.pack("<I", size)
    assert seconds_in(wav) == 1


@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (24_000, 2), (44_100, 1), (48_000, 2)])
def test_an_mp3_file_that_was_cut_short_is_refused(rate, channels, mode):
    mp3 = saved(rate, channels, format="MP3", bitrate_mode=mode, compression_level=0.5)
    starts = packet_starts(mp3)
    for before, after in [(b"", b""), (ID3V2, ID3V1), (ID3V2 * 2, b"")]:
        assert 1 <= seconds_in(before + mp3 + after) < 1.3
        assert_cut_short(before + mp3[: len(mp3) // 2] + after)
        assert_cut_short(before + mp3[: starts[-1]])
    assert 0.3 < seconds_in(mp3[starts[0] : starts[len(starts) // 2]]) < 0.7  # It has no header.


def test_the_mp3_headers_of_other_encoders_are_understood(tmp_path):
    write_recording(Recording(NOISE, 48_000), path := tmp_path / "a.mp3")
    assert seconds_in(path.read_bytes()) == 1
    assert_cut_short(path.read_bytes()[:-1000])

    mp3 = saved(48_000, 2, format="MP3")
    frames, size = struct.unpack(">II", mp3[44:52])
    assert mp3[36:40] == b"Xing" and size == len(mp3)
    with_its_own_frame = mp3[:44] + struct.pack(">II", frames + 1, size) + mp3[52:]
    with_removed_tags = mp3[:44] + struct.pack(">II", frames, size + 5000) + mp3[52:]
    vbri = mp3[:36] + b"VBRI" + struct.pack(">HHHII", 1, 0, 0, size, frames) + mp3[54:]
    for whole in (with_its_own_frame, with_removed_tags, vbri):
        assert seconds_in(whole) >= 1
        assert_cut_short(whole[: size // 2])


def test_a_recording_can_come_through_a_pipe():
    source, sink = os.pipe()
    with os.fdopen(source, "rb"):
        with os.fdopen(sink, "wb") as file:
            file.write(saved(4000, format="WAV"))
        assert read_recording(f"/dev/fd/{source}", Path(), 5, "").seconds == 1


class Recordings:
    """Five records with their questions in files, which are prepared in parts of two."""

    def __init__(self, spoken, folder):
        self.folder, self.out, self.encoded = folder, folder / "out" / "raw", 0
        records = prepared_records(5)
        for number, record in enumerate(records):
            self.record(number, level=0.125)
            name = f"{number}.wav"
            record["question_audio"] = {"bytes": None, "path": name} if number % 2 else name
            del record["question_features"]
        (raw := folder / "raw.jsonl").write_text("\n".join(map(json.dumps, records)))
        self.config = spoken(dataset={"data_dirs": [raw]})

    def record(self, number, level):
        soundfile.write(self.folder / f"{number}.wav", np.full(1600, level), 8000)

    def features(self, recording):
        """Stand in for Whisper, with frames that show the recording's level."""
        self.encoded += 1
        return np.full((frames_in(recording), 6), recording.samples[0])

    def prepare(self, *flags):
        self.encoded, config = 0, write_config(self.config, self.folder)
        with (
            mock.patch.object(preparing, "PART_RECORDS", 2),
            mock.patch("maester.speech.encoding.Whisper", return_value=self),
        ):
            return main(["data", "speech", str(config), str(self.out.parent), *flags])

    def levels(self):
        return [x[0][0] for x in pq.read_table(self.out)["question_features"].to_pylist()]

    def parts(self):
        return [each.read_bytes() for each in sorted(self.out.glob("*.parquet"))]


@pytest.fixture
def recordings(spoken, tmp_path):
    made = Recordings(spoken, tmp_path)
    assert made.prepare() == 0 and made.encoded == 5
    return made


def test_a_rerun_encodes_only_the_recordings_that_have_changed(recordings, tmp_path, capsys):
    first = recordings.parts()
    for number in (2, 3):
        before = (path := tmp_path / f"{number}.wav").stat()
        recordings.record(number, level=0.25)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert recordings.prepare() == 0 and recordings.encoded == 1
        assert "recordings of 1 of the finished records have changed" in capsys.readouterr().out
    assert recordings.levels() == [0.125, 0.125, 0.25, 0.25, 0.125]
    for number in range(5):
        recordings.record(number, level=0.125)
    assert recordings.prepare() == 0 and recordings.encoded == 2 and recordings.parts() == first


def test_a_job_can_tell_that_a_row_was_encoded_again(recordings):
    def digests():
        with mock.patch("maester.speech.prepared.sample_of", return_value=(0, bytes(32))):
            files, _ = open_prepared(str(recordings.out), "", recordings.config.speech)
        return [each.file.digest for each in files]

    before = digests()
    recordings.record(2, level=0.25)
    assert recordings.prepare() == 0
    assert [x == y for x, y in zip(before, digests(), strict=True)] == [True, False, True]


def test_a_rerun_loses_no_row_to_a_recording_that_is_gone_or_cut(recordings, tmp_path, capsys):
    first = recordings.parts()
    (tmp_path / "0.wav").unlink()
    assert recordings.prepare("--dataset.skip-bad-records") == 0 and recordings.parts() == first
    os.truncate(tmp_path / "1.wav", 2000)
    assert recordings.prepare() == 2 and recordings.parts() == first
    assert "1.wav) cannot be read as WAV, FLAC or MP3: it was cut short" in capsys.readouterr().err
    recordings.record(1, level=0.25)
    assert recordings.prepare() == 0 and recordings.levels()[:2] == [0.125, 0.25]
    recordings.record(0, level=0.5)
    assert recordings.prepare() == 0 and recordings.levels()[:2] == [0.5, 0.25]


def test_parts_without_checksums_are_kept_and_compared_by_time(recordings, tmp_path, capsys):
    for part in recordings.out.glob("*.parquet"):
        stamp = json.loads((table := pq.read_table(part)).schema.metadata[b"maester-speech"])
        del stamp["recordings"]
        pq.write_table(table.replace_schema_metadata({"maester-speech": json.dumps(stamp)}), part)
    first, part = recordings.parts(), recordings.out / "part-00000-000001.parquet"
    assert recordings.prepare() == 0 and recordings.encoded == 0 and recordings.parts() == first
    recordings.record(3, level=0.25)
    os.utime(tmp_path / "3.wav", (later := part.stat().st_mtime + 5, later))
    assert recordings.prepare() == 2 and recordings.parts() == first
    assert f"line 4: {tmp_path / '3.wav'} is newer than {part}" in capsys.readouterr().err
    part.unlink()
    assert recordings.prepare() == 0 and recordings.encoded == 2 and recordings.levels()[3] == 0.25


def write_weights(folder, content):
    """Make a folder that passes for an encoder or a codec until a model is loaded from it."""
    (write_snac(folder) / "model.safetensors").write_text(content)
    return folder


@pytest.mark.parametrize("model", ["encoder", "codec"])
def test_a_model_knows_the_weights_that_it_was_trained_with(spoken, tmp_path, model):
    folder = write_weights(tmp_path / "a" / "final", "first")
    (folder / "pytorch_model.bin").write_text("the same in another format")
    run_job(config := spoken(speech={model: folder}, train_num_steps=2))
    job = JobFolder.of(config)

    def uses_of(folder):
        own = {"speech": {model: folder}}
        yield spoken(**own, train_num_steps=4)
        for source in (job.root, job.export):
            yield spoken(None, **own, forced_load_path=source, job_name="branch")

    copy = write_weights(tmp_path / "b" / "final", "first")
    write_weights(folder, "second")
    for each in uses_of(folder):
        with pytest.raises(UserError, match=f"speech.{model}: {folder} has other weights than"):
            spec_of(each)
    for each in uses_of(copy):
        assert list(spec_of(each).model.speech_checksums) == [model]

    shutil.rmtree(folder)
    write_weights(copy, "third")
    for each in uses_of(copy):
        with pytest.raises(UserError, match=f"speech.{model}: {copy} has other weights than"):
            spec_of(each)


def test_the_prepared_files_tell_of_an_encoder_that_training_cannot_see(spoken, tmp_path):
    (raw := tmp_path / "raw.jsonl").write_text("\n".join(map(json.dumps, prepared_records(8))))
    speech = {"encoder": (encoder := tmp_path / "encoder")}
    for name in ("first", "second"):
        write_weights(encoder, name)
        config = write_config(spoken(speech=speech, dataset={"data_dirs": [raw]}), tmp_path)
        assert main(["data", "speech", str(config), str(tmp_path / name)]) == 0
    shutil.rmtree(encoder)
    first, second = ([tmp_path / name / "raw"] for name in ("first", "second"))
    run_job(spoken(speech=speech, dataset={"data_dirs": first}, train_num_steps=2))

    message = r"second/raw/part-\S+ was made with other weights of speech\.encoder"
    with pytest.raises(UserError, match=message):
        spec_of(
            spoken(speech=speech, dataset={"data_dirs": second, "restart_changed_sources": True})
        )
    evaluated = spoken(speech=speech, dataset={"data_dirs": first, "eval_dirs": second})
    with pytest.raises(UserError, match=message):
        resolve_weights(evaluated, {}, 1, torch.device("cpu"))
    write_weights(encoder, "second")
    with pytest.raises(UserError, match="encoder has other weights than"):
        spec_of(spoken(speech=speech))


def test_a_new_job_does_not_mix_the_files_of_two_encoders(spoken, tmp_path):
    (raw := tmp_path / "raw.jsonl").write_text("\n".join(map(json.dumps, prepared_records(8))))
    speech = {"encoder": (encoder := tmp_path / "encoder")}
    config = write_config(spoken(speech=speech, dataset={"data_dirs": [raw]}), tmp_path)
    for name in ("first", "second"):
        write_weights(encoder, name)
        assert main(["data", "speech", str(config), str(tmp_path / name)]) == 0
    shutil.rmtree(encoder)
    first, second = ([tmp_path / name / "raw"] for name in ("first", "second"))
    for dataset in ({"data_dirs": first + second}, {"data_dirs": first, "eval_dirs": second}):
        with pytest.raises(UserError, match=r"made with different weights of speech\.encoder"):
            spec_of(spoken(speech=speech, dataset=dataset))


def test_a_copy_needs_only_one_of_a_downloads_formats(tmp_path):
    (tmp_path / "model.safetensors").write_text("weights")
    of_the_copy = weights_checksum(str(tmp_path))
    (tmp_path / "model.fp32-00001-of-00002.safetensors").write_text("the same in float32")
    assert are_same_weights(of_the_copy, weights_checksum(str(tmp_path)))

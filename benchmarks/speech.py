"""SmolLM2-135M learns to say aloud which number follows a spoken one."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.measuring import DEVICE, describe_machine, seconds_of
from maester.cli.answering import answers
from maester.config import load_config
from maester.distributed.world import join
from maester.launcher import Launch
from maester.resolve.weights import find_weights
from maester.speech.audio import read_recording
from maester.speech.codecs import Codec
from maester.speech.prepared import open_prepared
from maester.speech.records import CODES, FEATURES, TEXT
from maester.speech.sizes import layout_of
from maester.speech.whisper import Whisper
from maester.training.inference import build_for_evaluation, load_for_evaluation

RECIPE, JUDGE = "speech_small", "openai/whisper-base"
VOICES = ["en_US-john-medium", "en_US-ljspeech-medium", "en_GB-cori-high"]
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
RAW = Path("data/spoken")


def maester(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "maester", *words], check=True, stdout=sys.stderr)


def speak(python: str) -> None:
    def download(voice: str) -> str:
        name = "/".join(["en", *voice.split("-"), f"{voice}.onnx"])
        hf_hub_download("rhasspy/piper-voices", f"{name}.json")
        return hf_hub_download("rhasspy/piper-voices", name)

    command = [python, str(Path(__file__).with_name("spoken_data.py")), str(RAW)]
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([*command, *map(download, VOICES)], check=True, env=quiet)


def words_of(text: str) -> list[str]:
    words = re.findall(r"[a-z']+|\d+", text.lower())
    return [NUMBERS[int(x)] if x.isdecimal() and int(x) <= 10 else x for x in words]


def word_errors(heard: list[str], meant: list[str]) -> int:
    """Levenshtein's distance."""
    row = list(range(len(meant) + 1))
    for count, word in enumerate(heard, start=1):
        above, row = row, [count]
        for n, other in enumerate(meant):
            row.append(min(above[n] + (word != other), above[n + 1] + 1, row[n] + 1))
    return row[-1]


def score() -> None:
    overrides = {"evaluation.prompts": ["-"]}
    config = load_config(RECIPE, overrides)
    with join(Launch.from_environment(), 300) as world:
        spec = find_weights(config, world, overrides)
        settings = spec.model.speech
        assert settings
        runner, _, frozen = build_for_evaluation(spec, config, world, lambda _: None)
        load_for_evaluation(spec, runner, frozen, config.seed)
        files, _ = open_prepared("data/speech/held-out", "", settings)
        rows = [file.read(row) for file in files for row in range(file.rows)]
        orders = {"held-out": np.arange(len(rows))}
        orders["shuffled"] = np.random.default_rng(0).permutation(len(rows))
        said = {k: answers([rows[n][FEATURES] for n in v], spec, runner) for k, v in orders.items()}
    codec = Codec(settings, DEVICE)
    judge = transformers.pipeline("automatic-speech-recognition", JUDGE, device=DEVICE)

    @cache
    def hear(codes: tuple[int, ...]) -> list[str]:
        if not codes:
            return []
        wave = codec.decode(np.reshape(codes, (-1, len(layout.order)))).at(16_000)
        return words_of(judge(wave, generate_kwargs={"language": "en"})["text"])

    offset, layout = settings.audio_token_offset, layout_of(settings)
    spoken = {k: [layout.frames_in(x, offset).ravel().tolist() for x in v] for k, v in said.items()}
    for name, found in (spoken | {"the data's own answers": [x[CODES] for x in rows]}).items():
        right = sum(codes == row[CODES] for codes, row in zip(found, rows, strict=True))
        pairs = [(hear((*x,)), words_of(row[TEXT])) for x, row in zip(found, rows, strict=True)]
        errors = sum(word_errors(*pair) for pair in pairs) / sum(len(meant) for _, meant in pairs)
        print(f"{name}: {right} of {len(rows)} right, at a word error rate of {errors:.1%}")


def aligning() -> None:
    """Our word times against those of the voice that spoke them."""
    settings = load_config(RECIPE).speech
    assert settings
    whisper, gaps = Whisper(settings, DEVICE), []
    for line in (RAW / "train.jsonl").read_text().splitlines()[:10]:
        record = json.loads(line)
        heard = read_recording(record["answer_audio"], RAW, 30, "")
        found = whisper.word_times(heard, record[TEXT].split())
        gaps += np.abs(found - record["word_times"])[1:, 0].tolist()
    print(f"Of {len(gaps)} edges between words, the median is {np.median(gaps):.3f} s off")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("piper", help="a Python that has piper-tts and onnx")
    parser.add_argument("--folder", type=Path, help="keep the data and the job here, and go on")
    arguments = parser.parse_args(words)
    python = str(Path(arguments.piper).absolute())
    with tempfile.TemporaryDirectory() as scratch, chdir(arguments.folder or scratch):
        print(describe_machine("float32"))
        if not RAW.exists():
            speak(python)
        sources = f"--dataset.data-dirs={RAW}/train.jsonl,{RAW}/held-out.jsonl"
        seconds = seconds_of(lambda: maester("data", "speech", RECIPE, "data/speech", sources))
        print(f"Preparing took {seconds:.0f} s")
        print(f"Training took {seconds_of(lambda: maester('train', RECIPE)):.0f} s")
        score()
        aligning()


if __name__ == "__main__":
    main()

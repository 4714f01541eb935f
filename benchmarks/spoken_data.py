"""Speaks the records of the speech benchmark. It runs in an environment of its own, as Piper is
under the GPL and only makes test data."""

import json
import random
import sys
import wave
from itertools import accumulate
from pathlib import Path
from typing import Any

from piper import PiperVoice, SynthesisConfig

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
QUESTIONS = ["What comes after {}?", "Which number follows {}?", "Count on from {}."]
RECORDINGS = {"train": 300, "held-out": 60}


def speak(voice: Any, text: str, path: Path, **how: float) -> list[list[float]]:
    """Returns the words' times."""
    (chunk,) = voice.synthesize(text, SynthesisConfig(**how), include_alignments=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, chunk.sample_rate, 0, "NONE", ""))
        file.writeframes(chunk.audio_int16_bytes)
    phonemes = chunk.phoneme_alignments
    ends = [x / chunk.sample_rate for x in accumulate(int(x.num_samples) for x in phonemes)]
    edges = [0, *(end for x, end in zip(phonemes, ends, strict=True) if x.phoneme == " "), ends[-1]]
    return [edges[n : n + 2] for n in range(len(edges) - 1)]


def main(folder: Path, models: list[str]) -> None:
    """Each question is spoken anew, by any voice and at any pace. An answer has one recording."""
    voices = [PiperVoice.load(each, include_alignments=True) for each in models]
    (folder / "audio").mkdir(parents=True)
    chance, answers = random.Random(0), []
    for number in NUMBERS[1:]:
        text, path = f"The next number is {number}.", f"audio/{number}.wav"
        times = speak(voices[0], text, folder / path, length_scale=0.9)
        answers.append({"answer_text": text, "answer_audio": path, "word_times": times})
    for name, count in RECORDINGS.items():
        lines = []
        for row in range(count):
            text = chance.choice(QUESTIONS).format(NUMBERS[row % 10])
            path, pace = f"audio/{name}-{row}.wav", chance.uniform(0.85, 1.25)
            speak(chance.choice(voices), text, folder / path, length_scale=pace)
            lines.append(json.dumps({"question_audio": path, **answers[row % 10]}) + "\n")
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

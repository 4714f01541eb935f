"""`maester generate --audio`: hearing a question, and answering aloud."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from maester.config import Config
from maester.config.speech import SpeechSettings
from maester.data.formats.base import BadRecord
from maester.distributed.world import World
from maester.errors import UserError, printable, tell, warn
from maester.evaluation.generation import Prompt, generate
from maester.evaluation.runner import Runner
from maester.resolve.weights import Overrides, WeightsSpec, find_weights
from maester.speech.audio import format_for, write_recording
from maester.speech.codecs import Codec
from maester.speech.encoding import read_question
from maester.speech.records import Features, stacked
from maester.speech.sizes import layout_of, vectors_of
from maester.speech.whisper import Whisper
from maester.training.inference import build_for_evaluation, load_for_evaluation


def answer_aloud(config: Config, world: World, overrides: Overrides, audio: Path, out: Path) -> int:
    """Writes the model's spoken answer to `out`, and prints any words that it wrote as text."""
    spec = find_weights(config, world, overrides)
    if (settings := spec.model.speech) is None:
        raise UserError("These weights were not trained with [speech], and cannot hear --audio.")
    codec: Codec | None = None  # Only rank 0 has one.

    def listen() -> Features:
        """Encodes the question, and checks all that can fail before the model is built."""
        nonlocal codec
        format_for(out)
        try:
            question = read_question(str(audio), Path(), settings.max_audio_len)
        except BadRecord as error:
            raise UserError(f"--audio {error}.") from None
        spec.start.with_checksums(spec.model)
        codec = Codec(settings, world.device)
        return Whisper(settings, world.device).features(question)

    def say_if_a_warning(text: str) -> None:
        if world.rank == 0 and text.startswith("Warning: "):
            tell(text)

    for warning in spec.warnings:
        say_if_a_warning(f"Warning: {warning}")
    features = world.from_rank0(listen)
    runner, _, frozen = build_for_evaluation(spec, config, world, say_if_a_warning)
    load_for_evaluation(spec, runner, frozen, config.seed)
    limit = overrides.get("evaluation.max_new_tokens")
    (ids,) = answers([features], spec, runner, int(limit) if limit else None)

    def speak() -> None:
        text = [each for each in ids if each < settings.audio_token_offset]
        frames = layout_of(settings).frames_in(ids, settings.audio_token_offset)
        if text:
            print(printable(spec.evaluation.prompter.decode(text).strip()))
        if not len(frames):
            raise UserError(f"The answer has no audio for {out}. Train on until text_ratio is 0.")
        assert codec is not None
        write_recording(codec.decode(frames), out)
        if text:
            warn(f"The model wrote those words as text, so {out} lacks them.")

    world.from_rank0(speak)
    return 0


def answers(
    questions: Sequence[Features],
    spec: WeightsSpec,
    runner: Runner,
    max_new_tokens: int | None = None,
) -> list[list[int]]:
    """Returns the token ids of the answer to each spoken question.

    Without `max_new_tokens`, an answer may be as long as a sequence had room for in training.
    """
    settings: SpeechSettings | None = spec.model.speech
    assert settings
    counts = [vectors_of(len(each), settings) for each in questions]
    rows = [stacked(x, settings, count) for x, count in zip(questions, counts, strict=True)]
    runner.input_features = runner.sent(np.concatenate(rows))[None]
    (template,) = spec.evaluation.prompts()
    ends = np.cumsum(counts)
    seq_len = spec.start.state.seq_len if spec.start.state else spec.step.seq_len
    prompts: dict[int, Prompt] = {
        number: replace(
            template,
            # The id -1 - n stands for row n of the input features.
            ids=-1 - np.arange(end - count, end, dtype=np.int32),
            max_new_tokens=max_new_tokens or max(1, seq_len + 1 - count),
        )
        for number, (count, end) in enumerate(zip(counts, ends, strict=True))
    }
    with runner.working():
        found = generate(prompts, runner, spec.evaluation.prompter)
    return [found[number] for number in prompts]

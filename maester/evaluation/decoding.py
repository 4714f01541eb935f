"""How a task's answers are decoded, as lm-eval's transformers back end would decode them.

That back end calls `generate`. So a task's `generation_kwargs` win over the model's
`generation_config.json`, and that wins over transformers' defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from maester.data.formats.base import Ids
from maester.errors import UserError, first_line
from maester.evaluation.generation import Prompt, Sampling, choose
from maester.evaluation.logit_processors import PROCESSORS, LogitProcessors

_DEFAULTS = {"top_k": 50}
_SAMPLING = [each.name for each in fields(Sampling)]
_LENGTHS = ["max_gen_toks", "max_new_tokens", "max_length"]
_FOLLOWED = {*PROCESSORS, *_SAMPLING, *_LENGTHS, "until", "do_sample", "eos_token_id"}
_LACKING = {
    *("num_beams", "num_return_sequences", "constraints", "force_words_ids", "guidance_scale"),
    *("penalty_alpha", "dola_layers", "top_h", "watermarking_config", "token_healing"),
    *("stop_strings", "max_time"),
}
_WITHOUT_EFFECT = {
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "renormalize_logits"),
    *("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty", "low_memory"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "return_legacy_cache", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "use_mtp"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
    *("assistant_early_exit", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
"""These only concern beam search, the speed, or what `generate` returns besides the tokens."""
_OFF_AT_ONE = {
    *("num_beams", "num_return_sequences", "guidance_scale", "top_p", "typical_p"),
    *("repetition_penalty", "encoder_repetition_penalty"),
}
_OFF_AT_ZERO = {
    *("top_k", "min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"),
    *("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    "remove_invalid_values",
}


@dataclass(frozen=True)
class Decoding:
    """Holds the settings that are in effect for a task, without those that are turned off."""

    settings: Mapping[str, Any]
    max_length: int
    """The model sees this many tokens."""

    def prompt(self, ids: Ids, until: tuple[str, ...], seed: int) -> Prompt:
        """Returns what to generate from those ids, of which the first may have to go."""
        settings = self.settings
        ids = ids[-(self.max_length - settings["max_gen_toks"]) :]
        total = settings.get("max_length", len(ids) + settings["max_gen_toks"])
        # lm-eval gives `generate` a max_length, and the model's max_new_tokens wins over that.
        max_new_tokens = settings.get("max_new_tokens", total - len(ids))
        if max_new_tokens < 1:
            key = "max_new_tokens" if "max_new_tokens" in settings else "max_length"
            raise UserError(
                f"its {key} of {settings[key]:,} leaves no room to answer a prompt of "
                f"{len(ids):,} tokens. Raise that."
            )
        sampling = {key: settings[key] for key in _SAMPLING if key in settings}
        return Prompt(
            ids,
            max_new_tokens,
            Sampling(**sampling),
            until,
            seed,
            stops=frozenset(np.ravel(settings.get("eos_token_id", [])).tolist()),
            processors={key: settings[key] for key in PROCESSORS if key in settings},
        )


def decoding_of(
    task: Mapping[str, Any], model: Mapping[str, Any], max_length: int, vocab_size: int
) -> Decoding:
    """Merges a task's settings, as lm-eval has normalized them, into the model's.

    Raises:
        UserError: A setting that would change the answers cannot be followed, or is invalid.
    """
    # lm-eval always gives these three itself.
    always = {"do_sample": False, "temperature": 0.0, "max_length": None}
    merged: dict[str, Any] = _DEFAULTS | dict(model) | always | dict(task)
    settings = {key: value for key, value in merged.items() if not _is_off(key, value)}
    if settings.get("do_sample"):
        settings.pop("penalty_alpha", None)
        if not settings.get("temperature"):
            raise UserError(
                "its generation_kwargs have do_sample without a temperature above 0, which "
                "lm-eval cannot run either. Give one."
            )
    else:
        settings = {key: x for key, x in settings.items() if key not in (*_SAMPLING, "top_h")}
    if not 0 < settings["max_gen_toks"] < max_length:
        raise UserError(
            f"it generates up to {settings['max_gen_toks']:,} tokens, and the model sees "
            f"{max_length:,}. Raise evaluation.max_length."
        )

    for key, value in settings.items():
        if problem := _problem(key, value, key in task, vocab_size):
            if key in task:
                raise UserError(f"its generation_kwargs have {key} = {value!r}, {problem}.")
            raise UserError(
                f"the model's generation_config.json has {key} = {value!r}, {problem}. Set it to "
                "null in the task's generation_kwargs, or remove it there before the job begins."
            )
    return Decoding(settings, max_length)


def _is_off(key: str, value: Any) -> bool:
    is_neutral = (key in _OFF_AT_ONE and value == 1) or (key in _OFF_AT_ZERO and value == 0)
    return value is None or is_neutral or key in _WITHOUT_EFFECT


def _problem(key: str, value: Any, is_the_tasks: bool, vocab_size: int) -> str | None:
    """Says why a setting cannot be followed, if it cannot."""
    if key not in _FOLLOWED:
        # A model's file may have keys for other programs, which transformers passes over.
        matters = is_the_tasks or key in _LACKING or _is_known_to_transformers(key)
        return "which Maester lacks" if matters else None
    if key in (*_LENGTHS, "top_k"):
        return None if type(value) is int and value >= 0 else "which is no count of tokens"
    if key == "eos_token_id":
        ids = value if isinstance(value, list) else [value]
        return None if all(type(each) is int for each in ids) else "which are no token ids"
    try:
        _try_out(key, value, vocab_size)
    except Exception as error:  # transformers raises what it likes.
        return f"which is invalid ({first_line(error).rstrip('.')})"
    return None


def _try_out(key: str, value: Any, vocab_size: int) -> None:
    """Chooses one token with that setting, so that a bad value fails before the job starts."""
    logits = torch.zeros(1, vocab_size)
    if key in PROCESSORS:
        processors = LogitProcessors({key: value}, np.zeros(1, np.int32), 1, [0], logits.device)
        processors.apply(logits[0], [])
    elif key in _SAMPLING:
        if value < 0:
            raise ValueError("it is below 0")
        choose(logits, replace(Sampling(temperature=1.0), **{key: value}), torch.zeros(1))


def _is_known_to_transformers(key: str) -> bool:
    from transformers import GenerationConfig

    return key in GenerationConfig().to_dict()

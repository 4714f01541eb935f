"""The penalties and bans of a `generation_config.json`, by transformers' own classes."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from maester.data.formats.base import Ids

PROCESSORS = {
    "sequence_bias": ("SequenceBiasLogitsProcessor", "value"),
    "encoder_repetition_penalty": ("EncoderRepetitionPenaltyLogitsProcessor", "value prompt"),
    "repetition_penalty": ("RepetitionPenaltyLogitsProcessor", "value"),
    "no_repeat_ngram_size": ("NoRepeatNGramLogitsProcessor", "value"),
    "encoder_no_repeat_ngram_size": ("EncoderNoRepeatNGramLogitsProcessor", "value prompt"),
    "bad_words_ids": ("NoBadWordsLogitsProcessor", "value stops"),
    "min_length": ("MinLengthLogitsProcessor", "value stops device"),
    "min_new_tokens": ("MinNewTokensLengthLogitsProcessor", "length value stops device"),
    "forced_bos_token_id": ("ForcedBOSTokenLogitsProcessor", "value"),
    "forced_eos_token_id": ("ForcedEOSTokenLogitsProcessor", "max_length value device"),
    "remove_invalid_values": ("InfNanRemoveLogitsProcessor", ""),
    "exponential_decay_length_penalty": ("ExponentialDecayLengthPenalty", "value stops length"),
    "suppress_tokens": ("SuppressTokensLogitsProcessor", "value device"),
    "begin_suppress_tokens": ("SuppressTokensAtBeginLogitsProcessor", "value first_free device"),
}
"""These are each setting's class and its arguments, in the order in which `generate` applies them.
"""


class LogitProcessors:
    """Changes the logits of one prompt's next token, given the tokens so far."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        prompt: Ids,
        max_new_tokens: int,
        stops: Collection[int],
        device: torch.device,
    ):
        import transformers

        self._ids = torch.tensor(prompt, dtype=torch.long, device=device)[None]
        self._length = len(prompt)
        is_first_forced = len(prompt) == 1 and "forced_bos_token_id" in settings
        known = {
            "prompt": self._ids,
            "length": len(prompt),
            "first_free": len(prompt) + is_first_forced,
            "max_length": len(prompt) + max_new_tokens,
            "stops": torch.tensor(sorted(stops), dtype=torch.long, device=device),
            "device": device,
        }
        self._processors = []
        for key, (class_name, names) in PROCESSORS.items():
            is_overruled = key == "min_length" and "min_new_tokens" in settings
            if key in settings and not is_overruled:
                given = known | {"value": settings[key]}
                arguments = [given[name] for name in names.split()]
                self._processors.append(getattr(transformers, class_name)(*arguments))

    def apply(self, logits: Tensor, generated: list[int]) -> Tensor:
        """Takes and returns (vocabulary,) logits. `generated` only grows from call to call."""
        unseen = generated[self._ids.size(1) - self._length :]
        self._ids = torch.cat([self._ids, self._ids.new_tensor([unseen])], 1)
        scores = logits[None]
        for processor in self._processors:
            scores = processor(self._ids, scores)
        return scores[0]

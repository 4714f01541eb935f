"""Which template a job's conversations get, and the tokens that open and close its turns."""

from dataclasses import replace

from maester.config.tuning import SftSettings
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.files import MAIN_FILE, backend_of, chat_templates, named_tokens

_CHATML = "<|im_start|>", "<|im_end|>"
_PAIRS = (("<start_of_turn>", "<end_of_turn>"), _CHATML, ("<|start_header_id|>", "<|eot_id|>"))
"""These open and close a turn for Gemma, Qwen and Llama."""


def with_template_decided(sft: SftSettings, tokenizer: Tokenizer) -> SftSettings:
    """Returns the settings without "auto", and with the turn tokens that `chatml` is to write."""
    if sft.changed_turn_tokens:
        return sft.changed(template="chatml") if sft.template == "auto" else sft
    has_template = "default" in chat_templates(tokenizer.files)
    if sft.template == "tokenizer" or (sft.template == "auto" and has_template):
        return sft.changed(template="tokenizer")
    added = _added(tokenizer).keys()
    start, end = next((pair for pair in _PAIRS if added >= {*pair}), _CHATML)
    return sft.changed(template="chatml", im_start_token=start, im_end_token=end)


def with_turn_tokens(tokenizer: Tokenizer, sft: SftSettings) -> Tokenizer:
    """Adds ChatML's tokens, if the job writes them and the tokenizer lacks them."""
    sft = with_template_decided(sft, tokenizer)
    writes_them = sft.template == "chatml" and (sft.im_start_token, sft.im_end_token) == _CHATML
    if not writes_them or _added(tokenizer).keys() >= {*_CHATML}:
        return tokenizer
    backend = backend_of(tokenizer.files)
    backend.add_special_tokens(list(_CHATML))
    return replace(tokenizer, files=tokenizer.files | {MAIN_FILE: backend.to_str().encode()})


def written_tokens(tokenizer: Tokenizer, sft: SftSettings) -> dict[str, int]:
    """Returns the added tokens that the template writes, with their ids."""
    sft = with_template_decided(sft, tokenizer)
    if sft.template == "chatml":
        text = sft.im_start_token + sft.im_end_token
    else:
        text = chat_templates(tokenizer.files).get("default", "")
        if "eos_token" in text:
            text += named_tokens(tokenizer.files).get("eos_token", "")
    return {token: id for token, id in _added(tokenizer).items() if token in text}


def _added(tokenizer: Tokenizer) -> dict[str, int]:
    added = tokenizer.backend.get_added_tokens_decoder()
    return {token.content: id for id, token in added.items()}

"""A job's tokenizer, and how its tokens relate to those of the starting weights."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from maester.checkpoint.migrations import reads_an_old_packed_file
from maester.config import Config
from maester.config.architecture import Architecture
from maester.config.tuning import SftSettings
from maester.data.chat.turn_tokens import with_turn_tokens, written_tokens
from maester.data.tokenizer import Tokenizer, load_tokenizer
from maester.data.tokenizer.auto import completed_backend
from maester.data.tokenizer.bos import default_bos, named_bos
from maester.data.tokenizer.comparison import IF_MEANT, have_same_ids, vocabularies
from maester.data.tokenizer.files import MAIN_FILE, has_tokenizer, read_files
from maester.errors import UserError
from maester.files import absolute_if_local
from maester.models.registry import resolve_architecture
from maester.resolve.model import with_speech_tokens
from maester.resolve.start import Start
from maester.speech import model as speech_model


def find_model(config: Config, start: Start) -> tuple[str, Tokenizer, Architecture]:
    """Returns the tokenizer's name, the tokenizer, and the architecture, which must fit it."""
    name, tokenizer = _find_tokenizer(config, start)
    if config.dataset.bos_token is None:
        tokenizer = replace(tokenizer, bos=_unset_bos(config, start, tokenizer))
    if not (start.resumes or config.dataset.allow_tokenizer_mismatch):
        _require_the_weights_tokenizer(start, name, tokenizer)
    # A vocabulary grows only at the start of a job.
    if config.sft and not (start.resumes and start.state and start.state.stop_token is None):
        tokenizer = with_turn_tokens(tokenizer, config.sft)
    if config.speech:
        speech_model.check_tokenizer(config.speech, tokenizer)
    architecture = resolve_architecture(config, tokenizer.size, start.architecture)
    if start.resumes and start.state:  # No setting has it, and the starting weights may be gone.
        architecture = architecture.changed(hf_model_type=start.state.architecture.hf_model_type)
    architecture = with_speech_tokens(architecture, config)
    needed = _rows_needed(config, tokenizer)
    rows = architecture.vocab_size
    may_grow = start.architecture and not start.resumes and config.model.vocab_size is None
    if may_grow and tokenizer.size > rows:
        # Rows that no text needs would rule out an adapter's export, or a start with saved state.
        has_lora = config.lora or start.has_lora
        is_free = not has_lora and "optimizer" not in start.parts
        is_wanted = needed > rows or (is_free and first_new_token(start, name, tokenizer))
        if is_wanted and keeps_ids(start, tokenizer) is not False:
            return name, tokenizer, architecture.changed(vocab_size=tokenizer.size)
    if needed > rows:
        raise UserError(
            f"The tokenizer {name} has {needed:,} tokens, and the model's vocabulary only "
            f"{rows:,}. Set tokenizer_name to the model's own, or model.vocab_size "
            f"to {tokenizer.size}."
        )
    return name, tokenizer, architecture


def _unset_bos(config: Config, start: Start, tokenizer: Tokenizer) -> int | None:
    """Returns the BOS that a checkpoint's documents had, or else the tokenizer's own."""
    default = default_bos(tokenizer.files, tokenizer.backend, tokenizer.eos)
    if (state := start.state) and state.bos_token in (tokenizer.bos, default):
        is_text = state.stop_token is None
        if is_text or start.resumes or start.saved_data:
            return state.bos_token
    is_inherited = tokenizer.bos != named_bos(tokenizer.files, tokenizer.backend)
    # In conversations the template decides on the BOS, and an export has that template.
    return tokenizer.bos if config.sft or is_inherited else default


def _require_the_weights_tokenizer(start: Start, name: str, tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer whose ids mean something else to the starting weights."""
    if start.tokenizer_name in (None, name):
        return
    own = start.own_tokenizer
    if own and not have_same_ids(own.backend, tokenizer.backend):
        raise UserError(
            f"tokenizer_name: {name} gives its ids other meanings than the tokenizer of "
            f"{start.name}, with which those weights were trained. Remove tokenizer_name to take "
            f"theirs. {IF_MEANT}"
        )


def keeps_ids(start: Start, tokenizer: Tokenizer, and_no_more: bool = False) -> bool | None:
    """Tells whether a tokenizer has all tokens of the starting weights' own, under the same ids.

    Returns None if they have no tokenizer. A special token that only one of the two has does not
    count, because reserved ones get renamed.
    """
    if (own := start.own_tokenizer) is None:
        return None

    def keeps(first: Any, second: Any) -> bool:
        theirs, ours = vocabularies(first, second)
        return theirs == ours if and_no_more else theirs.items() <= ours.items()

    if keeps(own.backend, tokenizer.backend):
        return True
    # A checkpoint's copy is taken as it is stored, so only one of the two may have been completed.
    return keeps(completed_backend(own.files), completed_backend(tokenizer.files))


def first_new_token(start: Start, name: str, tokenizer: Tokenizer) -> int | None:
    """Returns the first id beyond the starting weights' tokenizer, if the job's has any."""
    if start.tokenizer_name in (None, name) or (own := start.own_tokenizer) is None:
        return None
    return own.size if own.size < tokenizer.size else None


def _rows_needed(config: Config, tokenizer: Tokenizer) -> int:
    """Returns the smallest vocabulary for the job's text and its chat template's tokens."""
    written = written_tokens(tokenizer, config.sft) if config.sft else {}
    return max([tokenizer.size_in_use, *(id + 1 for id in written.values())])


def unlearnt_tokens(config: Config, start: Start, name: str, tokenizer: Tokenizer) -> list[int]:
    """Returns those of the job's ids whose rows the starting weights have, and never trained."""
    if start.architecture is None or start.has_lora or "optimizer" in start.parts:
        return []
    ids = set(range(first_new_token(start, name, tokenizer) or tokenizer.size, tokenizer.size))
    if config.sft:
        learnt = _learnt_turn_tokens(start)
        ids |= {id for x, id in written_tokens(tokenizer, config.sft).items() if x not in learnt}
    return sorted(id for id in ids if id < start.architecture.vocab_size)


def _learnt_turn_tokens(start: Start) -> Collection[str]:
    """Returns the tokens of the starting weights' chat template, if they were trained on them.

    A chat model stops at one of those tokens. A base model may have the template too, but stops
    only at the end of a document.
    """
    if (own := start.own_tokenizer) is None:
        return ()
    written = written_tokens(own, SftSettings(template="tokenizer"))
    stops = {*start.generation.get("eos_token_id", []), start.state and start.state.stop_token}
    return written if stops & {*written.values()} else ()


def _find_tokenizer(config: Config, start: Start) -> tuple[str, Tokenizer]:
    """Returns the name and the tokenizer. A checkpoint's copy wins, as the original may change."""
    name = absolute_if_local(config.tokenizer_name)
    settings = config.dataset
    inherited = start.name is not None and "tokenizer_name" not in config.model_fields_set
    if start.checkpoint and start.state and (inherited or name == start.state.tokenizer_name):
        if inherited:
            ids = {"bos_token": start.state.bos_token, "eos_token": start.state.eos_token}
            unset = {
                key: -1 if token is None else token
                for key, token in ids.items()
                if getattr(settings, key) is None
            }
            settings = settings.changed(**unset)
        copy = str(start.tokenizer_folder())
        return start.state.tokenizer_name, load_tokenizer(copy, settings, as_stored=True)
    if inherited:
        name = str(start.name)
        if Path(name).is_dir() and not has_tokenizer(Path(name)):
            raise UserError(f"forced_load_path: {name} has no tokenizer. Set tokenizer_name.")
    tokenizer = load_tokenizer(name, settings, as_stored=reads_an_old_packed_file(config))
    return name, _splitting_as_begun(tokenizer, start)


def _splitting_as_begun(tokenizer: Tokenizer, start: Start) -> Tokenizer:
    """A job that goes on in a checkpoint's data splits text as that did, under any name."""
    if not (start.checkpoint and start.saved_data):
        return tokenizer
    copy = start.tokenizer_folder()
    stored = read_files(copy, str(copy))[0][MAIN_FILE]
    begun = replace(tokenizer, files=tokenizer.files | {MAIN_FILE: stored})
    return begun if begun.meaning_digest == tokenizer.meaning_digest else tokenizer

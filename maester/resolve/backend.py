"""Fits a job's step to a model that runs through transformers' own module.

Whether such a module can be compiled, checkpointed or run in 16 bits is tried on its tiny copy.
"""

import json
from functools import lru_cache

import torch

from maester.config.architecture import BACKEND
from maester.config.settings import StepSettings
from maester.errors import UserError, first_line
from maester.models.backend.decoder import BackendDecoder
from maester.models.backend.forms import Trial, findings_of
from maester.models.backend.interfaces import OURS
from maester.models.backend.modules import quietly, random_keys
from maester.models.backend.sizes import context_of
from maester.models.decoder import Decoder
from maester.parallel.activation_checkpointing import checkpoint_and_compile, checkpointing_of
from maester.parallel.fsdp import cast_weights_on_use

_LACKING = ("enable_float8", "enable_liger", "qk_clip_threshold", "enable_compiled_autograd")


def backend_settings(step: StepSettings, model: Decoder) -> tuple[StepSettings, list[str]]:
    """Returns the step without what the model cannot do but can do without, and warnings.

    Raises:
        UserError: The step needs something that the model cannot do.
    """
    if not isinstance(model, BackendDecoder):
        return step, []
    for name in _LACKING:
        if getattr(step, name):
            raise UserError(f'{name} does not work with model_name = "{BACKEND}". Remove it.')
    _check_length(step.seq_len, model)
    config, precision = model.architecture.config, step.mixed_precision_param
    if precision != "float32" and (why := _precision_problem(config, precision)):
        raise UserError(
            f"{_named(model)} does not run in {precision}: {why}. Set mixed_precision_param = "
            '"float32".'
        )
    warnings = _differences(model)
    if step.compile and (why := _compile_problem(model)):
        step = step.changed(compile=False)
        warnings.append(f"compile stays off: {why}.")
    modes = (
        {"op", "full"} if step.ac_mode == "auto" else {*checkpointing_of(step, len(model.blocks))}
    )
    if modes != {"none"} and (why := _problem(config, False, "full")):
        return step.changed(ac_mode="none"), [*warnings, f'ac_mode is "none", as otherwise {why}.']
    if "op" in modes and (why := _problem(config, step.compile, "selective")):
        step = step.changed(ac_mode="full")
        warnings.append(f'ac_mode is "full", as selective checkpointing fails: {why}.')
    return step, warnings


def _named(model: BackendDecoder) -> str:
    return f"transformers' {type(model.module).__name__}"


def _check_length(seq_len: int, model: BackendDecoder) -> None:
    context = context_of(model.config)
    if context and seq_len > context:
        raise UserError(
            f"seq_len ({seq_len:,}) is above the {context:,} tokens that the model's config.json "
            "allows. Lower it, or raise that limit in model.options."
        )
    rope = getattr(model.module.config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or seq_len
    if rope.get("rope_type") == "longrope" and model.masks_documents and seq_len > original:
        raise UserError(
            f"{_named(model)} changes its RoPE for a whole microbatch if one document has more "
            f"than {original:,} tokens. With document masking, set seq_len to at most that."
        )


def _differences(model: BackendDecoder) -> list[str]:
    """Says where the model is slower than it might be, or trains otherwise than in transformers."""
    name, form, notes = _named(model), model.form, []
    if model.masks_documents and not form.packs:
        notes.append(f"{name} cannot keep packed documents apart, so each runs in a padded row.")
    if form.attention == "eager" and model.anatomy.attention:
        notes.append(f"{name} needs its plain attention, whose memory grows with seq_len squared.")
    if model.architecture.n_experts:
        notes.append(f"{name} trains with no loss or bias that balances its experts.")
        if form.experts != OURS:
            notes.append(f"{name} runs its experts one by one, which is slow.")
    if keys := random_keys(model.config):
        notes.append(f"{name} trains without the noise of {', '.join(keys)}.")
    if idle := sorted(model.anatomy.idle):
        notes.append(f"{len(idle)} parameters of {name}, such as {idle[0]}, may get no gradient.")
    return notes


def _compile_problem(model: BackendDecoder) -> str | None:
    if not model.form.packs:  # A tiny copy would not show how long that takes.
        return f"{_named(model)} has layers that may loop over the sequence"
    return _problem(model.architecture.config, True, "none")


@lru_cache(1)
def _trial(config: str) -> Trial:
    table = json.loads(config)
    return Trial(table, findings_of(table).anatomy)


def _tiny_decoder(config: str) -> BackendDecoder:
    return _trial(config).decoder(findings_of(json.loads(config)).form)


@lru_cache(16)
def _problem(config: str, compiles: bool, ac_mode: str) -> str | None:
    """Says how the tiny copy fails if its blocks are wrapped so, or returns None if it does not."""
    # What can fail is the tracing, and that needs no compiler.
    settings = StepSettings().changed(
        compile=compiles, compile_backend="aot_eager", ac_mode=ac_mode, selective_ac_option="op"
    )
    with torch.enable_grad(), quietly():
        decoder = _tiny_decoder(config)
        checkpoint_and_compile(decoder, settings)
        problem = _trial(config).problem(decoder)
    if compiles:  # Its graphs would count against the job's.
        torch.compiler.reset()
    return problem


@lru_cache(16)
def _precision_problem(config: str, precision: str) -> str | None:
    with torch.enable_grad(), quietly():
        decoder, dtype = _tiny_decoder(config), getattr(torch, precision)
        decoder.use_precision(dtype)
        cast_weights_on_use(decoder, dtype)
        try:
            (logits := _trial(config).run(decoder)).mean().backward()
        except Exception as error:
            return first_line(error).rstrip(".")
    return None if logits.isfinite().all() else "its logits are not finite"

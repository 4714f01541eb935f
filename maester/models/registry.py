"""The families by name, and the way from settings to an `Architecture`."""

from typing import Any

from pydantic import ValidationError

from maester.config.architecture import (
    BACKEND,
    SHAPES,
    Architecture,
    RopeScaling,
    SizeOverrides,
    Sizes,
)
from maester.config.explaining import problem
from maester.config.settings import ModelSettings
from maester.errors import UserError, suggest
from maester.models.backend import family as backend
from maester.models.families import (
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt_oss,
    llama,
    mistral,
    olmo,
    qwen,
    qwen2,
    qwen3_5,
)
from maester.models.family import Family, Table
from maester.models.transforms.mup import mup_settings, with_mup

_MODULES = gemma, gemma4, llama, mistral, olmo, qwen2, qwen, qwen3_5, deepseek, glm, gpt_oss
FAMILIES: dict[str, Family] = {
    name: family for module in _MODULES for name, family in module.FAMILIES.items()
}
"""These are the families by `model_name`. Plug-ins add to them."""
BUILT_IN = frozenset([*FAMILIES, BACKEND])
CUSTOM = "custom"
FIXED_BY_WEIGHTS = {"model_name", "norm_type", "n_heads", "n_kv_heads", "mup"}
"""Starting weights decide these besides their shapes. RoPE and the window may change."""
_NOT_IN_THE_FORWARD_PASS = {
    "max_position_embeddings",
    "router_aux_loss_coef",
    "router_bias_rate",
    "hf_model_type",
}


def family_of(model_name: str) -> Family:
    if model_name not in FAMILIES:
        raise UserError(
            f"model_name {model_name!r} is unknown. Use one of {', '.join(FAMILIES)}, "
            f"{BACKEND}, or name "
            "the file that adds it in plugins."
        )
    return FAMILIES[model_name]


def _kind(model_name: str) -> str:
    """Returns a name that is equal for families that differ only in their flavors."""
    hf = None if model_name == BACKEND else family_of(model_name).hf
    return hf.class_name if hf else model_name


def flavor_sizes(model_name: str, flavor: str) -> Table:
    flavors = {**family_of(model_name).flavors, CUSTOM: {}}
    for name, sizes in flavors.items():
        if name.lower() == flavor.lower():
            return sizes
    raise UserError(f"{model_name} has no flavor {flavor!r}. Use one of {', '.join(flavors)}.")


def make_architecture(sizes: Table) -> Architecture:
    """Fills in the sizes that follow from the others, and checks them all."""
    derived: Table = {"n_kv_heads": sizes.get("n_heads")}
    if "head_dim" not in sizes and sizes.get("dim") and sizes.get("n_heads"):
        derived["head_dim"], rest = divmod(sizes["dim"], sizes["n_heads"])
        if rest:
            raise UserError(
                f"model.n_heads ({sizes['n_heads']}) does not divide model.dim ({sizes['dim']}). "
                "Change one of them, or set model.head_dim."
            )
    try:
        return Architecture(**derived | sizes)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ["model", *first["loc"]]))
        raise UserError(f"{key}: {problem(first)}") from None


def resolve_architecture(
    settings: ModelSettings, tokenizer_size: int, source: Architecture | None = None
) -> Architecture:
    """Returns the flavor's architecture with the settings' overrides.

    `source` is the architecture of the starting weights, and supplies what is not set.
    """
    given = settings.model_fields_set
    name = settings.model_name if source is None or "model_name" in given else source.model_name
    if name == BACKEND:
        return backend.resolve(settings, source)
    sizes: Table = source.model_dump() if source else {"vocab_size": tokenizer_size}
    if source is None or "flavor" in given:
        # Models of one size differ in RoPE, and a flavor must not change what weights compute.
        is_same_kind = source is not None and _kind(source.model_name) == _kind(name)
        kept = {key: sizes[key] for key in sizes.keys() - SHAPES} if is_same_kind else {}
        sizes = {"vocab_size": sizes["vocab_size"], **flavor_sizes(name, settings.flavor), **kept}
    norm_type = settings.norm_type if source is None or "norm_type" in given else source.norm_type
    overrides = settings.model.model_dump(exclude_none=True)
    _refuse_sizes_of_other_families(name, overrides)
    overrides["options"] = _options(name, sizes.get("options", {}) | overrides.get("options", {}))
    scaling = settings.model.rope_scaling
    if scaling and scaling.rope_type == "yarn":
        longest = Sizes.model_fields["max_position_embeddings"].default
        longest = (sizes | overrides).get("max_position_embeddings", longest)
        overrides["rope_scaling"] = _yarn(scaling, sizes.get("rope_scaling", {}), longest)
    model = make_architecture(sizes | overrides | {"model_name": name, "norm_type": norm_type})
    return with_mup(model, family_of(name), settings, source)


def _refuse_sizes_of_other_families(model_name: str, overrides: Table) -> None:
    optional = {key for family in FAMILIES.values() for key in family.own_sizes}
    foreign = {"config", *optional} - family_of(model_name).own_sizes
    for key in sorted(foreign & overrides.keys()):
        if overrides[key] != Sizes.model_fields[key].default:
            raise UserError(f"model.{key} does not apply to {model_name}. Remove it.")


def _yarn(given: RopeScaling, before: Table, longest: int) -> Table:
    """Merges the given YaRN settings into those that the model had `before`.

    The old `attention_factor` is dropped, because it follows from the factor.
    """
    kept = before | {"attention_factor": None} if before.get("rope_type") == "yarn" else {}
    own = given.model_dump(exclude_unset=True)
    return {"original_max_position_embeddings": longest} | kept | own


def _options(model_name: str, given: Table) -> Table:
    """Checks the given `model.options`, and fills in the family's defaults."""
    defaults = family_of(model_name).options
    for key, value in given.items():
        if key not in defaults:
            raise UserError(
                f"model.options.{key} does not apply to {model_name}.{suggest(key, defaults)}"
            )
        kind = type(defaults[key])
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise UserError(f"model.options.{key} should be like {defaults[key]!r}, not {value!r}.")
    return {**defaults, **given}


def settings_of(model: Architecture) -> Table:
    """Returns the settings that give this architecture, whatever the flavor."""
    sizes = SizeOverrides(**model.model_dump(include=set(Sizes.model_fields)))
    named = {"model_name": model.model_name, "model": sizes, "norm_type": model.norm_type}
    return named | mup_settings(model)


def differences(ours: Architecture, theirs: Architecture) -> dict[str, tuple[Any, Any]]:
    """Returns the fields in which two architectures compute different things, with both values."""

    def normalized(model: Architecture) -> Table:
        return model.model_dump(exclude=_NOT_IN_THE_FORWARD_PASS) | {
            "model_name": _kind(model.model_name),
            "norm_type": model.has_rmsnorm or model.norm_type,
            "query_pre_attn_scalar": model.query_pre_attn_scalar or model.head_dim,
            "dense_ffn_dim": 0 if model.dense_ffn_dim == model.ffn_dim else model.dense_ffn_dim,
        }

    if ours.model_name == theirs.model_name == BACKEND:
        return backend.changed_keys(ours, theirs)
    our_fields, their_fields = normalized(ours), normalized(theirs)
    changed = [key for key in our_fields if our_fields[key] != their_fields[key]]
    if "head_dim" in changed and ours.query_pre_attn_scalar == theirs.query_pre_attn_scalar:
        changed = [key for key in changed if key != "query_pre_attn_scalar"]
    if "model_name" in changed:
        changed = ["model_name"]
    our_values, their_values = ours.model_dump(), theirs.model_dump()
    return {key: (our_values[key], their_values[key]) for key in changed}


def describe(changed: dict[str, tuple[Any, Any]]) -> str:
    """Puts the result of `differences` into words."""
    return "; ".join(
        f"{key} is {ours} here and {theirs} there" for key, (ours, theirs) in changed.items()
    )

"""RoPE in a config.json: in transformers 4's keys or 5's, for all blocks or by their type."""

from maester.config.architecture import FIELDS_BY_ROPE_TYPE
from maester.errors import UserError
from maester.models.family import Table
from maester.models.windows import FULL, SLIDING


def rope_of(config: Table) -> Table:
    """Returns the RoPE of the blocks without a window, with all that transformers fills in."""
    parameters = config.get("rope_parameters") or {}
    new = _cleaned(parameters.get(FULL) or parameters)
    old = _cleaned(config.get("rope_scaling"))
    if FULL not in parameters and any(new[key] != old[key] for key in new.keys() & old.keys()):
        raise UserError(
            "its rope_parameters and its rope_scaling disagree. Put the scaling into "
            "rope_parameters, and remove rope_scaling."
        )
    rope = {"rope_type": "default"} | new | old
    if rope["rope_type"] in ("llama3", "yarn"):
        name = "original_max_position_embeddings"
        longest = config["max_position_embeddings"]
        rope[name] = config.get(name) or rope.get(name) or longest
        rope.setdefault("factor", longest / rope[name])
    return rope


def without_ignored_keys(scaling: Table) -> Table:
    """Drops the keys of a RoPE table that transformers does not read for its `rope_type`.

    DeepSeek-R1-0528-Qwen3-8B has an `attn_factor`, for example. An unknown type keeps all keys.
    """
    used = FIELDS_BY_ROPE_TYPE.get(str(scaling.get("rope_type")))
    return {key: value for key, value in scaling.items() if not used or key in used.split()}


def _cleaned(table: Table | None) -> Table:
    """Drops a RoPE table's empty and unread keys, and renames `type` to `rope_type`."""
    rope = {k: v for k, v in (table or {}).items() if v is not None}
    kind = {"rope_type": rope["type"]} if "type" in rope else {}
    return kind | {k: v for k, v in rope.items() if k not in (SLIDING, "finetuned", "type")}


def rotary_share(config: Table, default: float) -> float:
    """Returns the `partial_rotary_factor`, which may be in the RoPE table or beside it."""
    outer = config.get("partial_rotary_factor") or default
    return float(rope_of(config).get("partial_rotary_factor") or outer)


def local_theta(config: Table, default: float) -> float:
    """Returns the windowed blocks' own `rope_theta`, or `default` if they have none."""
    local = (config.get("rope_parameters") or {}).get(SLIDING) or {}
    if local.get("rope_type", "default") != "default":
        raise UserError("its rope_parameters scale RoPE in the windowed layers.")
    return local.get("rope_theta", default)

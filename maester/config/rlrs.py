"""Reads the job configs of rlrs/maester, whose settings have our names but not all our meanings."""

from pathlib import Path
from typing import Any

from maester.errors import UserError

Table = dict[str, Any]

PAGE = "docs/from-rlrs-maester.md"
ONLY_THEIRS = {"opt_class", "opt_cfg", "dataset.data_logical_shards", "sft.max_seq_len"}

_PLAIN = {"tie_embeddings": False, "rope_scaling": {"rope_type": "default"}}
# Our flavor for each of theirs, and the sizes in which theirs differs.
_FLAVORS: dict[tuple[str, str], tuple[str, Table]] = {
    ("llama3", "1B"): ("1B", _PLAIN | {"ffn_dim": 7168}),
    **{("llama3", size): (size, _PLAIN) for size in ("3B", "8B", "70B")},
    **{("llama2", size): (size, {}) for size in ("7B", "13B", "70B")},
    **{("gemma3", size): (size, {}) for size in ("1B", "4B", "12B", "27B")},
    ("mistral", "7B"): ("7B-v0.1", {"sliding_window": 0}),
}


def is_theirs(table: Table) -> bool:
    """Says whether a `config.json` was written by rlrs/maester, which stores no format version."""
    return "format_version" not in table and {"job_name", "model_name", "flavor"} <= table.keys()


def translated(theirs: Table, path: Path) -> Table:
    """Returns our settings for one of its configs. The error names all that cannot carry over."""
    table = {key: value for key, value in theirs.items() if value not in (None, "")}
    dataset, sft = table.get("dataset"), table.get("sft")
    problems: list[str] = []
    table.pop("load_config", None)  # Its settings are among the saved ones.
    if {"opt_class", "opt_cfg"} <= table.keys():
        table["optimizer_groups"] = [{key: table.pop(key) for key in ("opt_class", "opt_cfg")}]
    if table.get("scheduler") == "linear_warmup_constant_sqrt_decay":
        table["min_lr_ratio"] = 0
    if flavor := _FLAVORS.get((str(table.get("model_name")), str(table.get("flavor")))):
        table["flavor"], their_sizes = flavor
        table["model"] = their_sizes | table.get("model", {})
    elif table.get("flavor") != "custom":
        problems.append(
            f"flavor: {table.get('model_name')} {table.get('flavor')} has other sizes there, or "
            'is not here. Set flavor to "custom", and give the sizes in "model".'
        )
    if table.get("enable_mup"):
        problems.append("enable_mup: its rules differ, so tuned rates do not hold. Remove it.")
    if isinstance(dataset, dict):
        dataset.pop("data_logical_shards", None)
        if sft:
            dataset.pop("dataset_weights", None)
    if isinstance(sft, dict):
        table["seq_len"] = sft.pop("max_seq_len", None) or table.get("seq_len")
        if sft.get("packed_path") and sft.get("use_packed", True):
            problems.append(
                "sft.packed_path: that file has another format. Remove it, and name the "
                "conversations in dataset.data_dirs."
            )
        sft.pop("packed_path", None)
    if problems:
        heading = f"{path} is from rlrs/maester ({PAGE}). Change these in a copy of it:"
        raise UserError("\n".join([heading, *problems]))
    return table

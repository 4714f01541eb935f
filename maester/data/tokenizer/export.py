"""A job's tokenizer in files from which transformers 4 and 5 both get the job's ids."""

import json
from typing import Any

from maester.data.tokenizer.bos import leaves_bos_to_the_caller, named_bos, opening_of
from maester.data.tokenizer.files import (
    ADDED_FILE,
    CONFIG_FILE,
    MAIN_FILE,
    NAMES_FILE,
    PLAIN_CLASS,
    Files,
    as_file,
    backend_of,
    chat_templates,
    named_tokens,
    spelling,
    table_of,
    with_templates,
)

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
"""Every tokenizer class knows these roles."""
_KEPT = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
    "response_schema",
    "response_template",
)
"""These keys of the config are kept. The others would have transformers change `tokenizer.json`."""


def exported_files(files: Files, opening: list[int] | None) -> Files:
    """Returns the files to export. `opening` is what a job on plain text put before a text."""
    backend = backend_of(files)
    source = table_of(files)
    main = table_of(files, MAIN_FILE)
    added = backend.get_added_tokens_decoder()
    named = {k: v for k, v in named_tokens(files).items() if backend.token_to_id(v) is not None}
    # transformers 5 saves a list under the second key, which version 4 takes for a table.
    listed = [
        source.get(key) or [] for key in ("additional_special_tokens", "extra_special_tokens")
    ]
    others = [spelling(token) for each in listed if isinstance(each, list) for token in each]
    special = {token.content for token in added.values() if token.special}
    options = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    steps = main.get("pre_tokenizer") or {}
    config = {
        "tokenizer_class": PLAIN_CLASS,
        **{key: source[key] for key in _KEPT if key in source},
        **named,
        "extra_special_tokens": {k: v for k, v in named.items() if k not in _ROLES},
        "additional_special_tokens": [each for each in dict.fromkeys(others) if each in special],
        "added_tokens_decoder": {i: {x: getattr(added[i], x) for x in options} for i in added},
        "add_prefix_space": steps.get("add_prefix_space", False),  # Version 4 would reset it.
        "model_input_names": ["input_ids", "attention_mask"],  # And add token_type_ids.
    }
    if source.get("add_bos_token") and leaves_bos_to_the_caller(files, backend):
        config["add_bos_token"] = True  # The plain class ignores it, but a later job follows it.
    result = {k: v for k, v in files.items() if k not in (NAMES_FILE, ADDED_FILE)}
    result = with_templates(result | {CONFIG_FILE: as_file(config)}, chat_templates(files))
    changes: dict[str, Any] = {key: None for key in ("truncation", "padding") if main.get(key)}
    if opening is not None and not _is_its_own(opening, files, backend):
        changes["post_processor"] = _opening_with(opening, list(map(backend.id_to_token, opening)))
    if not changes:
        return result
    return result | {MAIN_FILE: json.dumps(main | changes, ensure_ascii=False).encode()}


def _is_its_own(opening: list[int], files: Files, backend: Any) -> bool:
    """Tells whether a job that put those ids before a text has used the tokenizer as it is."""
    if opening == opening_of(backend):
        return True
    return opening == [named_bos(files, backend)] and leaves_bos_to_the_caller(files, backend)


def _opening_with(ids: list[int], tokens: list[str]) -> dict[str, Any]:
    """Returns a post-processor that puts those tokens before a text."""
    opening = [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]
    own = {x: {"id": x, "ids": [i], "tokens": [x]} for i, x in zip(ids, tokens, strict=True)}
    first, second = ([*opening, {"Sequence": {"id": name, "type_id": 0}}] for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": own,
    }

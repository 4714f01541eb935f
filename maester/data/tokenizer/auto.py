"""What a tokenizer's config and its class in transformers add to its `tokenizer.json`.

The file decides how text is split, because the model was trained on its ids. transformers only
supplies the added tokens, the special tokens' roles and what stands around a prompt. All that is
written into `tokenizer.json` here, once, so that nothing later depends on transformers' version.
"""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from maester.data.tokenizer.files import (
    ADDED_FILE,
    CONFIG_FILE,
    MAIN_FILE,
    NAMES_FILE,
    PLAIN_CLASS,
    Files,
    as_file,
    backend_of,
    named_tokens,
    table_of,
    write_files,
)
from maester.errors import UserError, first_line
from maester.files import read_json

MODEL_CONFIG = "config.json"
"""The `model_type` in this file has a say in the tokenizer's class."""
_PROBE = "It's:\n\n1. Two  spaces,\ta tab;\r\n   12,345.6 Cafe\u0301 ﬁ 漢字 🙂 I'LL f(x)/y_1. "


def with_what_transformers_adds(files: Files, path: Path, name: str) -> tuple[Files, list[str]]:
    """Returns the files with transformers' additions written into them, and warnings.

    The class builds the tokenizer only if there is no `tokenizer.json` to follow.
    """
    is_bare = CONFIG_FILE not in files and not (path / MODEL_CONFIG).is_file()
    if MAIN_FILE in files and (is_bare or _adds_nothing(files)):
        return files, []
    try:
        theirs = _load_any_way(files, path if path.is_dir() else path.parent, name)
        built = theirs.backend_tokenizer
    except Exception as error:  # Its classes raise what they like.
        if MAIN_FILE not in files:
            raise UserError(
                f"tokenizer_name: {name} has no {MAIN_FILE}, and transformers could not make one: "
                f"{first_line(error)}"
            ) from None
        return files, [
            f"transformers cannot load the tokenizer {name} ({first_line(error)}), so its "
            f"{MAIN_FILE} is taken as it is."
        ]
    if MAIN_FILE in files:
        built = _with_additions(backend_of(files), built)

    named = {k: v for k, v in theirs.special_tokens_map.items() if isinstance(v, str)}
    given = table_of(files).items()
    config = {k: v for k, v in given if k == "add_bos_token" or not k.endswith("_token")} | named
    config |= {
        "additional_special_tokens": [
            x for x in theirs.all_special_tokens if x not in named.values()
        ],
        "padding_side": theirs.padding_side,
    }
    result = {k: v for k, v in files.items() if k not in (NAMES_FILE, ADDED_FILE)}
    main = json.dumps(json.loads(built.to_str()), ensure_ascii=False).encode()
    return result | {MAIN_FILE: main, CONFIG_FILE: as_file(config)}, []


def completed_backend(files: Files) -> Any:
    """Returns the backend with transformers' additions, which an old checkpoint's copy lacks."""
    with tempfile.TemporaryDirectory() as empty:
        return backend_of(with_what_transformers_adds(files, Path(empty), empty)[0])


def _with_additions(backend: Any, built: Any) -> Any:
    """Gives the file's tokenizer the added tokens and post-processor of transformers' own.

    A token that the file has keeps its id. The others follow in their order.
    """
    added = [token for _, token in sorted(built.get_added_tokens_decoder().items())]
    backend.add_tokens([_as_written(token, backend.normalizer) for token in added])
    if built.post_processor is not None:
        backend.post_processor = built.post_processor
    return backend


def _as_written(token: Any, normalizer: Any) -> Any:
    """Keeps the normalizer from changing a special token's spelling.

    With Llama 2's first file, `</s>` would be found only after a space, and so not end an answer.
    """
    text = token.content
    if not (token.special and normalizer and normalizer.normalize_str(text) != text):
        return token
    options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
    return AddedToken(text, normalized=False, special=True, **options)


def is_same_in(model_type: str, files: Files) -> bool:
    """Tells whether `AutoTokenizer` follows those files in the folder of such a model."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, MODEL_CONFIG).write_text(json.dumps({"model_type": model_type}))
        try:
            built = _load(files, Path(folder), folder).backend_tokenizer
        except Exception:  # Its classes raise what they like.
            return False
    return _agree(backend_of(files), built)


def _adds_nothing(files: Files) -> bool:
    """Tells whether transformers has nothing to add, which saves the seconds of importing it."""
    config, named = table_of(files), named_tokens(files)
    is_plain = config == named | {"tokenizer_class": PLAIN_CLASS}
    if not is_plain or NAMES_FILE in files or ADDED_FILE in files:
        return False
    added = table_of(files, MAIN_FILE).get("added_tokens", [])
    return {each["content"] for each in added if each["special"]} >= set(named.values())


def _load_any_way(files: Files, folder: Path, name: str) -> Any:
    """Loads the files with transformers, by the plain class if theirs needs remote code."""
    try:
        return _load(files, folder, name)
    except Exception:  # Its classes raise what they like.
        if MAIN_FILE not in files:
            raise
    config = {key: value for key, value in table_of(files).items() if key != "auto_map"}
    plain = files | {CONFIG_FILE: as_file(config | {"tokenizer_class": PLAIN_CLASS})}
    return _load(plain, None, name)


def _load(files: Files, folder: Path | None, name: str) -> Any:
    """Loads a copy of the files with transformers, which reads none with a byte order mark."""
    from transformers import AutoConfig, AutoTokenizer

    with tempfile.TemporaryDirectory() as scratch:
        write_files(files, Path(scratch))
        options: dict[str, Any] = {"trust_remote_code": False}
        with suppress(UserError, ValueError):  # There is none, or a plug-in's.
            given = read_json(folder / MODEL_CONFIG) if folder else {}
            own = {key: given[key] for key in given.keys() & {"tokenizer_class", "model_name"}}
            model = AutoConfig.for_model(given.get("model_type", ""), name_or_path=name, **own)
            options["config"] = model
        return AutoTokenizer.from_pretrained(scratch, **options)


def _agree(given: Any, built: Any) -> bool:
    """Compares two backends on a probe text, and on the added tokens of the `given` file."""
    added = {token.content: i for i, token in given.get_added_tokens_decoder().items()}
    first, second = (x.encode(_PROBE, add_special_tokens=False).ids for x in (given, built))
    return first == second and all(built.token_to_id(text) == i for text, i in added.items())

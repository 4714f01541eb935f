"""A tokenizer's files, as they are stored."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from maester.data.tokenizer.sentencepiece import convert_sentencepiece
from maester.errors import UserError, first_line
from maester.files import read_json, read_text

Files = dict[str, bytes]
"""The keys are paths within the tokenizer's folder. Text is in UTF-8."""

MAIN_FILE, CONFIG_FILE, MODEL_FILE = "tokenizer.json", "tokenizer_config.json", "tokenizer.model"
NAMES_FILE, ADDED_FILE = "special_tokens_map.json", "added_tokens.json"
TEMPLATE_FILE, TEMPLATES_FOLDER = "chat_template.jinja", "additional_chat_templates"
PATTERNS = [
    *(MAIN_FILE, CONFIG_FILE, NAMES_FILE, ADDED_FILE, "vocab.json", "merges.txt"),
    *(MODEL_FILE, "spiece.model", "sentencepiece*.model"),
    *(TEMPLATE_FILE, f"{TEMPLATES_FOLDER}/*.jinja"),
]
PLAIN_CLASS = "PreTrainedTokenizerFast"
"""With this class, transformers 4 and 5 both take a `tokenizer.json` as it is."""


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(each)) for each in (MAIN_FILE, "*.model", "vocab.json"))


def read_files(path: Path, name: str, as_stored: bool = True) -> tuple[Files, dict[str, str]]:
    """Returns a tokenizer's files, and a lone SentencePiece model's special tokens by role.

    The files lack a `tokenizer.json` if only transformers can make one. `as_stored`, a chat
    template keeps its very bytes, as a checkpoint's model was trained with those.
    """
    folder, main = (path, path / MAIN_FILE) if path.is_dir() else (path.parent, path)
    if not (main.is_file() or (folder / CONFIG_FILE).is_file()):
        main = next(folder.glob("*.model"), main)
    if main.suffix.lower() == ".model":
        content, roles = convert_sentencepiece(main)
        return {MAIN_FILE: content, MODEL_FILE: main.read_bytes()}, roles
    if main.suffix.lower() != ".json" or not (main.is_file() or has_tokenizer(folder)):
        raise UserError(
            f"tokenizer_name: {name} is not a {MAIN_FILE}, a SentencePiece .model, or a folder "
            "with one."
        )
    beside = [each for pattern in PATTERNS for each in sorted(folder.glob(pattern))]
    paths = {each.relative_to(folder).as_posix(): each for each in beside if each.is_file()}
    paths = paths if main.name == MAIN_FILE else {MAIN_FILE: main}
    for table in paths.keys() & {CONFIG_FILE, NAMES_FILE, ADDED_FILE}:
        read_json(paths[table])
    binary = (".model", ".jinja") if as_stored else ".model"
    files = {
        key: each.read_bytes() if key.endswith(binary) else read_text(each).encode()
        for key, each in paths.items()
    }
    try:
        if MAIN_FILE in files:
            backend_of(files)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(f"tokenizer_name: cannot read {main}: {first_line(error)}") from None
    return files, {}


def backend_of(files: Files) -> Any:
    backend = tokenizers.Tokenizer.from_str(files[MAIN_FILE].decode())
    backend.no_truncation()
    backend.no_padding()
    return backend


def table_of(files: Files, name: str = CONFIG_FILE) -> dict[str, Any]:
    """Returns the content of one of the JSON files, or an empty table if it is missing."""
    return json.loads(files.get(name, b"{}"))


def as_file(table: dict[str, Any]) -> bytes:
    return json.dumps(table, indent=2).encode()


def spelling(token: Any) -> Any:
    """Returns a token's text. A config gives either that, or a table with its options too."""
    return token.get("content") if isinstance(token, dict) else token


def named_tokens(files: Files) -> dict[str, str]:
    """Returns the special tokens by their roles, such as `bos_token`."""
    given = {
        role: spelling(token)
        for table in (table_of(files, NAMES_FILE), table_of(files))
        for role, token in table.items()
        if token and role.endswith("_token")
    }
    return {role: text for role, text in given.items() if isinstance(text, str)}


def chat_templates(files: Files) -> dict[str, str]:
    """Returns the templates by name. transformers uses `default`, or `tool_use` with tools."""
    texts = {k: v.decode().replace("\r\n", "\n") for k, v in files.items() if k.endswith(".jinja")}
    found = {"default" if k == TEMPLATE_FILE else Path(k).stem: text for k, text in texts.items()}
    if found or not (given := table_of(files).get("chat_template")):
        return found
    if isinstance(given, list):
        return {each["name"]: each["template"] for each in given}
    return {"default": given} if isinstance(given, str) else given


def with_templates(files: Files, templates: dict[str, str]) -> Files:
    """Returns the files with those chat templates and no others."""
    config = {key: value for key, value in table_of(files).items() if key != "chat_template"}
    own = {
        TEMPLATE_FILE if name == "default" else f"{TEMPLATES_FOLDER}/{Path(name).name}.jinja": text
        for name, text in templates.items()
    }
    others = {name: content for name, content in files.items() if not name.endswith(".jinja")}
    return others | {CONFIG_FILE: as_file(config)} | {k: v.encode() for k, v in own.items()}


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

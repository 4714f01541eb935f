"""Finds folders that may be local, or on the Hugging Face hub."""

import re
import sys
from pathlib import Path

from maester.errors import UserError, first_line


def fetch(name: str, patterns: list[str], setting: str) -> Path:
    """Returns the local path `name`, or else downloads the matching files of that hub repository.

    Errors begin with the name of the `setting`.
    """
    if Path(name).exists():
        return Path(name).absolute() if Path(name).is_file() else Path(name).resolve()
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith((".json", ".model")):
        raise UserError(f"{setting}: {name} does not exist.")

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()  # Each rank would draw them into the log, also for cached files.
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The client lets its HTTP library's errors through.
        causes = [error, error.__cause__]
        status = {getattr(getattr(each, "response", None), "status_code", None) for each in causes}
        if any(isinstance(each, GatedRepoError) for each in causes):
            raise UserError(
                f"{setting}: {name} is gated. Accept its licence on its Hugging Face page and set "
                "HF_TOKEN (or run `hf auth login`), or give the path of a local copy."
            ) from None
        if 403 in status:
            raise UserError(
                f"{setting}: the request for {name} was forbidden (403). A proxy or mirror may "
                "block it, or HF_TOKEN may lack the permission to read it. Check the name and "
                "those, or give the path of a local copy."
            ) from None
        if status & {401, 404}:
            raise UserError(
                f"{setting}: {name} is neither a local path nor a repository on the hub. Check "
                "the name; a private repository needs HF_TOKEN."
            ) from None
        raise UserError(
            f"{setting}: {name} is not a local path, and the hub did not supply it "
            f"({first_line(error)}). Run `hf download {name}` where there is a network."
        ) from None

"""Removal of local paths and control characters from text that is shared or printed."""

import os
import re
from typing import Any

REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DATA_FILE = re.compile(r"\.(txt|md|jsonl?|[ct]sv|parquet|arrow|gz|zst|bz2|xz|pt|npy)$")
_ROOTED_PATH = re.compile(r"""(^|[\s'"=(\[]|file://)(/|~\w*/|\.\.?/|[A-Za-z]:[\\/]|\\\\)\S""")


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a terminal does not interpret text from a file."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def remove_local_paths(value: Any, key: str = "") -> Any:
    """Copy the JSON data `value`, replacing each string that may be a local path with None."""
    if isinstance(value, dict):
        return {name: remove_local_paths(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [remove_local_paths(item, key) for item in value]
    return None if isinstance(value, str) and _is_local_path(value, key) else value


def _is_local_path(text: str, key: str) -> bool:
    if _ROOTED_PATH.search(text):
        return True
    if key not in ("name", "source") and re.search(r"\s|://", text):
        return False  # Free text or a URL.
    has_directory = bool(re.search(r"[/\\]", text))
    if _DATA_FILE.search(text) or (has_directory and not REPO_ID.fullmatch(text)):
        return True
    # A short relative path looks like a Hub repository ID, so check the file system.
    if key == "name":  # A run directory is often named after its model.
        return any(os.path.exists(f"{text}/{prefix}config.json") for prefix in ("", "adapter_"))
    return (has_directory or key == "source") and os.path.exists(text)

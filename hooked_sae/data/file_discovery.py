"""Resolving paths and globs to local files, and detecting each file's format."""

import glob
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hooked_sae.data.decompression import CODECS

FORMATS = {
    **dict.fromkeys(["txt", "text", "md"], "text"),
    **dict.fromkeys(["json", "jsonl", "ndjson"], "json"),
    **{name: name for name in ["csv", "tsv", "parquet", "arrow"]},
}
_CODE_EXTENSIONS = {"py", "js", "ts", "c", "h", "cpp", "rs", "go", "java", "sh", "tex", "rst"}
_SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b'{"': "json"}
_METADATA_FILE = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?|dataset_infos?\.json", re.I)
_OUTPUT_FILES = ("sae.json", "features.safetensors", "checkpoints/*/checkpoint.json")


def get_extension(path: Path) -> str:
    """Return the last extension that is not a codec's, in lower case and without the dot."""
    return next((s for s in path.name.lower().split(".")[:0:-1] if s not in CODECS), "")


def _is_table(path: Path) -> bool:
    return FORMATS.get(get_extension(path), "text") != "text"


def find_files(pattern: Path, out: Path | None = None) -> list[Path]:
    """Expand a file, directory or glob, skipping hidden files, `out` and hooked_sae's outputs."""
    if pattern.is_file():
        return [pattern]

    @cache
    def is_skipped(directory: Path) -> bool:
        if directory == pattern or directory in pattern.parents:
            return False
        has_outputs = any(any(directory.glob(name)) for name in _OUTPUT_FILES)
        return has_outputs or directory.resolve() == out or is_skipped(directory.parent)

    if pattern.is_dir():
        if pattern.resolve() == out:
            raise ValueError(f"{pattern} is both the data and out. Set out to another directory.")
        entries = glob.glob(f"{glob.escape(str(pattern))}/**", recursive=True)
        files = [f for f in map(Path, entries) if f.is_file() and not is_skipped(f.parent)]
        data_files = [file for file in files if not _METADATA_FILE.fullmatch(file.name)]
        return sorted(data_files if any(map(_is_table, data_files)) else files)
    escaped = str(pattern).replace("[", "[[]")  # Brackets are first tried as literals.
    matches = glob.glob(escaped, recursive=True) or glob.glob(str(pattern), recursive=True)
    paths = [p for p in map(Path, matches) if not is_skipped(p if p.is_dir() else p.parent)]
    return sorted({file for path in paths for file in find_files(path, out)})


def are_paths(items: Sequence[Any]) -> bool:
    """Return whether `items` are file paths rather than documents."""
    sample = items[:100]
    if any(isinstance(item, os.PathLike) for item in sample):
        return True
    if not all(isinstance(item, str) and 0 < len(item) < 1000 for item in sample):
        return False
    existing = {item for item in sample if os.path.exists(os.path.expanduser(item))}
    filenames = {s for s in sample if get_extension(Path(s)) in {*FORMATS, *_CODE_EXTENSIONS}}
    path_like = {s for s in sample if s in filenames or s.endswith(("/", "/*"))}
    plausible = existing | {item for item in path_like if not re.search(r"\s|://", item)}
    return bool(existing & filenames) or (bool(sample) and plausible >= set(sample))


def list_extensions(source: Any) -> set[str]:
    """Return the extensions of the files that `source` names, if it is a path or a list of them."""
    items = source if isinstance(source, list | tuple) and are_paths(source) else [source]
    paths = [Path(item).expanduser() for item in items if isinstance(item, str | os.PathLike)]
    return {get_extension(file) for path in paths for file in find_files(path)}


def detect_formats(paths: Sequence[Path]) -> list[str]:
    """Treat source code as text, except beside tables, which it more likely generated."""
    code = set() if any(map(_is_table, paths)) else _CODE_EXTENSIONS
    return ["text" if get_extension(path) in code else _detect_format(path) for path in paths]


def _detect_format(path: Path) -> str:
    if (extension := get_extension(path)) in FORMATS:
        return FORMATS[extension]
    with path.open("rb") as file:
        header = file.read(8)
    for signature, format in _SIGNATURES.items():
        if header.startswith(signature):
            return format
    raise ValueError(
        f"Cannot infer the format of {path} from its name. Pass Text(..., format=...), one "
        f"of {sorted(set(FORMATS.values()))}, or exclude the file with a glob."
    )

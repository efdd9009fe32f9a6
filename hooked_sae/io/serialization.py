"""Reading and writing tensors and JSON, with integrity checks and no code execution."""

import hashlib
import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hooked_sae.io.atomic_io import replace_file

_UNREADABLE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, EOFError, OSError),
    *(RuntimeError, ValueError, TypeError, LookupError),
)


class CorruptFileError(ValueError):
    """A file is truncated, altered or malformed."""


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return a short hash of the values of `tensors`, independent of their device."""
    hasher = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        hasher.update(tensor.detach().cpu().float().contiguous().numpy().data)
    return hasher.hexdigest()[:16]


def verify_checksum(path: Path, expected: str) -> None:
    if not path.is_file() or compute_checksum(path) != expected:
        raise CorruptFileError(
            f"{path} is missing, truncated or altered: it does not match its recorded checksum. "
            "Restore it from a copy or a checkpoint."
        )


def check_finite(tensors: Mapping[str, Tensor], consequence: str) -> None:
    for name, tensor in tensors.items():
        if not all(
            extreme.isfinite() for extreme in (tensor.detach().aminmax() if tensor.numel() else ())
        ):
            raise ValueError(f"{name} holds NaN or infinity, {consequence}.")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    check_finite(cpu_tensors, "so nothing was saved")
    try:
        save_file(cpu_tensors, path)
    except SafetensorError as error:
        raise OSError(f"Could not write to {path.parent}: {error}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise CorruptFileError(f"{path} is not a valid safetensors file: {error}") from error


def read_weights(path: Path) -> dict[str, Any]:
    """Read a safetensors, NumPy or torch file, unpickling only tensors and primitive types."""
    if path.suffix == ".safetensors":
        return read_tensors(path)
    try:
        if path.suffix == ".npz":
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return {name: torch.from_numpy(arrays[name]) for name in arrays}
        with path.open("rb") as file:
            return dict(torch.load(file, map_location="cpu", weights_only=True))
    except PermissionError:
        raise
    except _UNREADABLE as error:
        raise build_unsafe_weights_error(path) from error


def build_unsafe_weights_error(file: object) -> CorruptFileError:
    return CorruptFileError(
        f"{file} is corrupt, or contains more than named tensors. Pickled objects can run code, "
        "so they are never loaded: fetch the file again, or save its state_dict alone."
    )


def write_json(path: Path, content: Any) -> None:
    with replace_file(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1, allow_nan=False), encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(f"{path} is not valid JSON: {error}") from error


def check_version(path: Path, content: Any, supported: int) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise CorruptFileError(f"{path} has no format_version, so hooked_sae did not write it.")
    if version > supported:
        raise ValueError(
            f"{path} has format version {version}, and this hooked_sae reads up to {supported}. "
            "Upgrade hooked_sae."
        )

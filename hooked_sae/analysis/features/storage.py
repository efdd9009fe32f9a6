"""The file format of saved features."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from hooked_sae.analysis.features.feature import ModelLabel
from hooked_sae.analysis.features.sample import parse_sample, serialize_sample
from hooked_sae.analysis.labels.tracking import TrackedLabels
from hooked_sae.data import RaggedSequences
from hooked_sae.io import atomic_io, serialization
from hooked_sae.sae.module import SAE
from hooked_sae.sae.options import check_number

FORMAT_VERSION = 1
METADATA_FILE, TENSOR_FILE = "features.json", "features.safetensors"


class SavedFeatures(NamedTuple):
    record: dict[str, Tensor]
    tokens: int
    context: int
    labels: dict[int, str]
    model_labels: dict[int, ModelLabel]
    sample: RaggedSequences | None = None


def write_features(
    content: SavedFeatures | Callable[[], SavedFeatures], directory: Path, sae: SAE, overwrite: bool
) -> None:
    """If `content` is a function, it is called under the write lock."""
    path = directory / METADATA_FILE
    atomic_io.check_overwrite([path], "a set of features", ours=lambda: True)
    with atomic_io.replace_files(path) as staging:
        saved = content() if callable(content) else content
        labels = {str(latent): text for latent, text in saved.labels.items()}
        model_labels = {str(latent): asdict(label) for latent, label in saved.model_labels.items()}
        serialization.write_tensors(staging / TENSOR_FILE, saved.record)
        digest = serialization.compute_checksum(staging / TENSOR_FILE)
        header = {"format_version": FORMAT_VERSION, "sha256": digest, "sae": _hash_sae(sae)}
        metadata = header | {"tokens": saved.tokens, "context": saved.context}
        metadata |= {"labels": labels, "model_labels": model_labels}
        if saved.sample is not None:
            metadata["sample"] = serialize_sample(saved.sample)
        (staging / METADATA_FILE).write_text(json.dumps(metadata, indent=1), encoding="utf-8")

        def is_lossless() -> bool:
            existing = serialization.read_json(path)
            keeps_names = existing.get("model_labels", {}).keys() <= model_labels.keys()
            keeps_labels = existing["labels"].keys() <= labels.keys()
            return existing["sha256"] == digest and keeps_labels and keeps_names

        atomic_io.check_overwrite(
            [path, directory / TENSOR_FILE],
            "a set of features",
            ours=lambda: set(serialization.read_json(path)) >= header.keys(),
            same=lambda: overwrite or is_lossless(),
            remedy="To replace its statistics or drop its labels, pass overwrite=True.",
        )


def read_features(directory: Path, sae: SAE) -> SavedFeatures:
    path = directory / METADATA_FILE
    return atomic_io.read_consistently([path], lambda: _read_files(path, sae))


def _read_files(path: Path, sae: SAE) -> SavedFeatures:
    directory, tensor_path = path.parent, atomic_io.find_committed_file(path, TENSOR_FILE)
    if not has_features(directory):
        raise FileNotFoundError(f"No features at {directory}: {METADATA_FILE} is missing.")
    metadata = serialization.read_json(atomic_io.find_committed_file(path))
    serialization.check_version(path, metadata, FORMAT_VERSION)
    try:
        serialization.verify_checksum(tensor_path, metadata["sha256"])
        if metadata["sae"] != _hash_sae(sae):
            raise ValueError(f"{directory} is from another SAE. Pass that SAE, or collect again.")
        tokens = check_number("tokens", metadata["tokens"], whole=True)
        context = check_number("context", metadata["context"], whole=True)
        labels = {int(latent): text for latent, text in metadata["labels"].items()}
        entries = metadata.get("model_labels", {}).items()
        model_labels = {int(latent): ModelLabel(**fields) for latent, fields in entries}
        sample = parse_sample(metadata["sample"]) if "sample" in metadata else None
    except (KeyError, TypeError, AttributeError) as error:
        raise serialization.CorruptFileError(f"{path} has wrong fields: {error}") from error
    record = serialization.read_tensors(tensor_path)
    labels = TrackedLabels.track(labels, is_saved=True)
    model_labels = TrackedLabels.track(model_labels, is_saved=True)
    return SavedFeatures(record, tokens, context, labels, model_labels, sample)


def has_features(directory: Path) -> bool:
    return atomic_io.find_committed_file(directory / METADATA_FILE).is_file()


def _hash_sae(sae: SAE) -> str:
    return f"{sae.site}: {serialization.hash_tensors(sae.tensors())}"

"""Merge labels with those in a directory that other calls and processes may also write."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from hooked_sae.analysis.features import storage
from hooked_sae.analysis.labels.tracking import TrackedLabels
from hooked_sae.io import serialization

if TYPE_CHECKING:
    from hooked_sae.analysis.features.collection import Features


def sync_labels(features: "Features", out: str | PathLike[str] | None) -> None:
    """Merge the labels in `out` into `features` and save the result, under the write lock.

    If `out` is None, only record the model's labels, so that a later deletion is detected.
    """
    features.model_labels = model_labels = TrackedLabels.track(features.model_labels)
    if out is None:
        return
    features.labels = labels = TrackedLabels.track(features.labels)
    directory = Path(out).expanduser()

    def merge_saved() -> storage.SavedFeatures:
        if storage.has_features(directory):
            saved = storage.read_features(directory, features.sae)
            hashes = {serialization.hash_tensors(side.record) for side in (saved, features)}
            if len(hashes) > 1:
                raise FileExistsError(
                    f"out={directory} contains other features. Choose a new directory."
                )
            labels.merge(saved.labels)
            # Only save(overwrite=True) may drop a user's label from the directory.
            labels.update(saved.labels | labels)
            model_labels.merge(saved.model_labels, has_text=lambda label: bool(label.name))
        # Labelling threads may be adding entries, so take copies.
        texts = {features[latent].index: str(text) for latent, text in labels.mark_saved().items()}
        return storage.SavedFeatures(
            features.record,
            features.tokens,
            features.context,
            texts,
            model_labels.mark_saved(),
            features.saved_sample,
        )

    storage.write_features(merge_saved, directory, features.sae, overwrite=True)

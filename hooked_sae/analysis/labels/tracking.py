"""A dictionary of labels with the history that a three-way merge needs."""

from collections.abc import Callable, Mapping
from typing import Any


class TrackedLabels(dict[int, Any]):
    """Distinguishes an entry that was deleted or replaced here from one added by another writer."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seen: set[tuple[int, str]] = set()
        self._saved: dict[int, Any] = {}

    @classmethod
    def track(cls, labels: dict[int, Any], is_saved: bool = False) -> "TrackedLabels":
        """Record the current entries of `labels`, which is copied unless it is already tracked."""
        tracked = labels if isinstance(labels, cls) else cls(labels)
        tracked._seen.update((latent, str(label)) for latent, label in tracked.copy().items())
        if is_saved:
            tracked.mark_saved()
        return tracked

    def mark_saved(self) -> dict[int, Any]:
        """Record that the current entries are in a file, and return a copy of them."""
        self._saved = self.copy()
        self.track(self)
        return self._saved

    def merge(self, saved: Mapping[int, Any], has_text: Callable[[Any], bool] = bool) -> None:
        """Adopt each unseen entry of `saved`, unless it would replace an unsaved text."""
        for latent, label in saved.items():
            if (latent, str(label)) in self._seen:
                continue
            current = self.setdefault(latent, label)
            if has_text(label) and (not has_text(current) or current == self._saved.get(latent)):
                self[latent] = label

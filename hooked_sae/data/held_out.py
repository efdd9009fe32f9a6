"""The held-out split: the tenth of the text that has the lowest hashes, with its duplicates."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from scipy.special import logit

from hooked_sae.data.documents import CHARS_PER_TOKEN, Document
from hooked_sae.data.near_duplicates import Signatures, compute_signatures, find_clusters
from hooked_sae.data.windows import Passages, Window

_FRACTION, _MIN_FRACTION, _MAX_FRACTION = 0.1, 0.07, 0.13
_GRANULARITIES = [
    # (max_chars, is_exact, minimum effective_count). Later entries are for small data.
    *((2**14, False, 1000), (2**12, False, 300), (2**10, False, 1)),
    *((2**12, True, 1), (2**8, False, 1), (2**6, True, 1), (2**4, True, 1)),
]


class HeldOutSplit:
    """Assigns units by content. A unit is a document, or a piece of one over `max_chars`.

    A unit is held out if its key, a hash that near-duplicates share, is under a tenth. Exceptions
    keep the fraction of `window`, on which reports are measured, near a tenth too.
    """

    def __init__(
        self, window: Window, can_split: Callable[[Document], bool], max_chars: int, is_exact: bool
    ) -> None:
        self._can_split, self._max_chars, self._is_exact = can_split, max_chars, is_exact
        self._window, self._units = window, self._cut_units(window)
        indices, units, signatures = self._units
        labels, keys = find_clusters(units, signatures), _compute_keys(signatures)
        clusters, member_counts = np.unique(labels, return_counts=True)
        sizes = np.bincount(labels, units.sizes + 1)[clusters] / (units.sizes + 1).sum()
        # A large cluster, such as files with one license, would dominate the metrics.
        priorities = keys[clusters] + ((member_counts > 1) & (sizes > _FRACTION / 4))
        # In a small corpus, chance would unbalance the sources. Length is a proxy for the source.
        parents = np.array(indices)[clusters]
        order = np.lexsort((priorities, window.hashes[parents], window.sizes[parents]))
        count = 1 if window.next_cursor else np.clip(len(clusters) // 40, 1, 12)
        strata = (sizes[order].cumsum() - sizes[order]) * count // 1
        selected = [
            index
            for stratum in np.split(order, np.flatnonzero(np.diff(strata)) + 1)
            for index in _select_clusters(stratum, priorities, sizes / sizes[stratum].sum())
        ]
        is_selected = np.isin(labels, clusters[selected or [sizes.argmin()]])
        self._included = signatures[is_selected]
        self._excluded = signatures[~is_selected & (keys < _FRACTION), 0]
        self.fraction = float(np.average(self._compute_mask(signatures), weights=units.sizes + 1))
        self.effective_count = 1 / (sizes @ sizes)  # Kish's effective number of clusters.
        self.distinct_fraction = float(units.sizes[clusters].sum() / max(1, units.sizes.sum()))

    def _cut_units(self, window: Window) -> tuple[list[int], Window, Signatures]:
        """Return each unit's document index, the units, and their signatures."""
        indices, units = list(range(len(window.documents))), window
        if window.sizes.max(initial=0) > self._max_chars:
            indices, units = [], Window([], None)
            for index, document in enumerate(window.documents):
                is_long = window.sizes[index] > self._max_chars and self._can_split(document)
                pieces = list(_cut_pieces(document, self._max_chars)) if is_long else [document]
                indices += [index] * len(pieces)
                units.documents += pieces
        return indices, units, compute_signatures(units, self._is_exact)

    def _compute_mask(self, signatures: Signatures) -> np.ndarray:
        is_low = (_compute_keys(signatures) < _FRACTION) & ~np.isin(
            signatures[:, 0], self._excluded
        )
        return is_low | np.isin(signatures, self._included).any(1)

    def select_passages(self, window: Window, is_held_out: bool) -> Passages:
        """Return one side of the split of `window`, with adjacent pieces joined again."""
        is_cached = window is self._window
        indices, units, signatures = self._units if is_cached else self._cut_units(window)
        mask = (self._compute_mask(signatures) == is_held_out).tolist()
        rows = zip(indices, mask, units.documents, strict=True)
        if len(indices) == len(window.documents):
            return [(index, unit) for index, is_selected, unit in rows if is_selected]
        runs = groupby(rows, lambda row: row[:2])
        return [(key[0], _join_pieces([row[2] for row in run])) for key, run in runs if key[1]]


def build_held_out_split(window: Window, can_split: Callable[[Document], bool]) -> HeldOutSplit:
    """Return the split with the largest units that holds out about a tenth of `window`."""
    splits = []
    for max_chars, is_exact, min_count in _GRANULARITIES:
        splits.append(split := HeldOutSplit(window, can_split, max_chars, is_exact))
        if abs(split.fraction - _FRACTION) < 0.045 and split.effective_count >= min_count:
            break
    else:
        split = min(splits, key=lambda split: abs(logit(split.fraction) - logit(_FRACTION)))
    if split.fraction == 1:
        raise ValueError("There is too little text to hold any out. Pass more, or eval_data.")
    split.distinct_fraction = splits[0].distinct_fraction
    return split


def _select_clusters(indices: np.ndarray, keys: np.ndarray, sizes: np.ndarray) -> Iterator[int]:
    """Yield the `indices` with low `keys`, such that their `sizes` sum to about a tenth."""
    total = 0.0
    for index in indices[keys[indices].argsort()].tolist():
        if keys[index] >= _FRACTION and total >= _MIN_FRACTION:
            return
        if total + sizes[index] <= _MAX_FRACTION:
            total += sizes[index]
            yield index


def _compute_keys(signatures: Signatures) -> np.ndarray:
    """Return a uniform value in [0, 1) for each unit."""
    return signatures[:, 0] * np.uint64(0x9E3779B97F4A7C15) / 2.0**64


def _cut_pieces(document: Any, max_chars: int) -> Iterator[Document]:
    """Cut at boundaries that local content determines, so that shifted copies share pieces."""
    is_text = isinstance(document, str)
    content = document if is_text else document.ids
    start, size = 0, max_chars // (2 if is_text else 2 * CHARS_PER_TOKEN)
    while start < len(content):
        stop = len(content)
        if stop - start > size:
            span = content[(offset := start + max(1, size // 4)) : start + size]
            stop = offset + (_find_boundary(span) if is_text else int(span.argmax()))
        yield content[start:stop] if is_text else replace(document, ids=content[start:stop])
        start = stop


def _find_boundary(text: str) -> int:
    """Return the offset of the line, or else sentence or word, that sorts last."""
    for separator in ("\n", ". ", " "):
        if parts := text.split(separator)[1:-1]:
            return text.find(separator + max(parts) + separator) + (separator != " ")
    return text.index(max(text))


def _join_pieces(pieces: list[Any]) -> Document:
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], str):
        return "".join(pieces)
    return replace(pieces[0], ids=np.concatenate([piece.ids for piece in pieces]))

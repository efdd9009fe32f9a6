"""Near-duplicate detection by MinHash."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt64

from hooked_sae.data.documents import Document, to_bytes
from hooked_sae.data.windows import Window

_BAND_COUNT = 4
_SHINGLE_BYTES = 48
_MULTIPLIERS = np.random.default_rng(0).integers(0, 2**63, 3 + 2 * _BAND_COUNT, np.uint64) * 2 + 1

Signatures = UInt64[np.ndarray, "documents bands"]


def compute_signatures(window: Window, is_exact: bool = False) -> Signatures:
    """Return signatures of which duplicates, and near-duplicates unless `is_exact`, share one."""
    signatures = np.repeat(window.hashes[:, None], 1 if is_exact else _BAND_COUNT, 1)
    starts = np.flatnonzero(np.diff(window.sizes.cumsum() >> 16, prepend=-1)).tolist()
    for start, stop in () if is_exact else zip(starts, [*starts[1:], None], strict=False):
        _compute_minhash(window.documents[start:stop], signatures[start:stop])
    return signatures


def find_clusters(window: Window, signatures: Signatures) -> Int[np.ndarray, " documents"]:
    """Return the index of the document that represents each one's cluster, in any input order."""
    roots: dict[int, int] = {}
    rows, labels = signatures.tolist(), np.empty(len(signatures), np.int64)
    for index in window.hashes.argsort(kind="stable").tolist():
        labels[index] = root = next((roots[s] for s in rows[index] if s in roots), index)
        for signature in rows[index]:
            roots.setdefault(signature, root)
    return labels


def _compute_minhash(documents: Sequence[Document], out: np.ndarray) -> None:
    """Write to `out` the signatures of those `documents` that are long enough to have a shingle."""
    contents = [to_bytes(document) for document in documents]
    data, ends = b"".join(contents), np.cumsum([len(content) for content in contents])
    if len(data) < _SHINGLE_BYTES:
        return
    # A shingle is three 8-byte words. One offset in eight is sampled, by the XOR of the first and
    # last words' leading bytes, so duplicates sample the same shingles at any alignment.
    octets = np.frombuffer(data, np.uint8)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=1)
    xor = octets[: 1 - _SHINGLE_BYTES] ^ octets[_SHINGLE_BYTES - 8 : -7]
    starts = np.flatnonzero(xor & 7 == 1)
    document_indices = np.searchsorted(ends, starts, "right")
    is_inside = starts + _SHINGLE_BYTES <= ends[document_indices]
    starts, document_indices = starts[is_inside], document_indices[is_inside]
    if len(starts) == 0:
        return
    shingles = np.zeros(len(starts), np.uint64)
    for offset, multiplier in zip((0, 20, 40), _MULTIPLIERS[:3], strict=True):
        shingles = (shingles ^ words[starts + offset]) * multiplier
        shingles ^= shingles >> 32
    bounds = np.flatnonzero(np.diff(document_indices, prepend=-1))
    minima = np.minimum.reduceat(shingles * _MULTIPLIERS[3:, None], bounds, axis=1)
    bands = minima[:_BAND_COUNT] * _MULTIPLIERS[0] + minima[_BAND_COUNT:]
    out[document_indices[bounds]] = bands.T

"""The sequences that a report is measured on, grouped into statistically independent clusters."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool
from numpy.lib.stride_tricks import sliding_window_view

from hooked_sae.data import RaggedSequences, TokenLoader
from hooked_sae.data.documents import Document, TokenizedDocument
from hooked_sae.data.near_duplicates import compute_signatures, find_clusters
from hooked_sae.data.windows import Window

_NGRAM_LENGTH = 16
_MIN_PACKED_PREFIX_CHARS = 32
_MULTIPLIERS = np.random.default_rng(0).integers(0, 2**63, _NGRAM_LENGTH, np.uint64) * 2 + 1


def read_sample(loader: TokenLoader, token_count: int, is_held_out: bool) -> RaggedSequences:
    """Read about `token_count` tokens, whose `origin` is their document's cluster.

    With `is_held_out`, they are from the held-out split, and those that it shares with the
    training text are masked.
    """
    chunks, passages, documents = [], list[Document](), list[Document]()
    for window, group, chunk in loader.iterate_sample(token_count, is_held_out):
        used, origin = np.unique(chunk.origin, return_inverse=True)
        chunks.append(replace(chunk, origin=origin + len(passages)))
        passages += [group[i][1] for i in used]
        documents += [window.documents[group[i][0]] for i in used]
    sequences = RaggedSequences.concat_chunks(chunks)
    sequences = replace(sequences, origin=_label_clusters(documents)[sequences.origin])
    if not is_held_out or not (neighbors := _find_training_neighbors(loader, passages)):
        return sequences
    trained = loader.sequence_builder.build_sequences(neighbors)
    counted = sequences.counted & ~_find_shared_tokens(sequences, trained)
    if not counted.any():
        raise ValueError(
            "Every held-out token also occurs in the training text, so there is nothing to report "
            "on. Pass more varied text, or eval_data."
        )
    return replace(sequences, counted=counted)[np.logical_or.reduceat(counted, sequences.starts)]


def _label_clusters(documents: Sequence[Document]) -> np.ndarray:
    """Label passages by their `documents`. One cluster has no variance, so it is subdivided."""
    _, first, inverse = np.unique(list(map(id, documents)), return_index=True, return_inverse=True)
    window = Window([documents[index] for index in first.tolist()], None)
    for is_exact in (False, True):
        labels = find_clusters(window, compute_signatures(window, is_exact))
        if labels.min() < labels.max():
            return window.hashes[labels][inverse].view(np.int64)  # Independent of object ids.
    return np.arange(len(documents))


def _find_training_neighbors(loader: TokenLoader, passages: Sequence[Document]) -> list[Document]:
    """Return the training texts that share the longest prefix with each of `passages`."""
    assert loader.held_out
    texts = loader.held_out.select_passages(loader.corpus.first_window, is_held_out=False)
    candidates = {_get_sort_key(text): text for _, text in texts}
    keys, neighbors = sorted(candidates), dict[str, Document]()
    for key in map(_get_sort_key, passages):
        index = bisect_left(keys, key)
        # Packing changes the context, so only a long prefix gives the same activations.
        prefix = key[:_MIN_PACKED_PREFIX_CHARS] if loader.tokenization.pack else ""
        adjacent = keys[max(0, index - 1) : index + 1]
        neighbors |= {k: candidates[k] for k in adjacent if k.startswith(prefix)}
    return list(neighbors.values())


def _get_sort_key(document: Any) -> str:
    if isinstance(document, TokenizedDocument):
        return document.ids.astype(np.uint32).tobytes().decode("latin-1")
    return document if isinstance(document, str) else repr(document.messages)


def _find_shared_tokens(
    sequences: RaggedSequences, trained: RaggedSequences
) -> Bool[np.ndarray, " tokens"]:
    """Find the tokens in an n-gram of `trained`, or in a prefix of an unpacked sequence of it."""
    is_shared = np.isin(_hash_prefixes(sequences), _hash_prefixes(trained))
    is_shared &= np.repeat(sequences.document >= 0, sequences.lengths)
    if min(len(sequences.ids), len(trained.ids)) >= _NGRAM_LENGTH:
        matches = np.isin(_hash_ngrams(sequences), _hash_ngrams(trained))
        is_shared |= np.convolve(matches, np.ones(_NGRAM_LENGTH, bool))
    return is_shared


def _hash_ngrams(sequences: RaggedSequences) -> np.ndarray:
    return sliding_window_view(sequences.ids.astype(np.uint64), _NGRAM_LENGTH) @ _MULTIPLIERS


def _hash_prefixes(sequences: RaggedSequences) -> np.ndarray:
    """Hash each token together with all earlier tokens of its sequence."""
    starts = np.repeat(sequences.starts, sequences.lengths)
    positions = np.arange(len(starts)) - starts
    terms = ((positions << 32) + sequences.ids + 1).astype(np.uint64) * _MULTIPLIERS[0]
    terms = (terms ^ terms >> 32) * _MULTIPLIERS[1]
    totals = terms.cumsum()
    return totals - (totals - terms)[starts]

"""Groups of near-duplicate texts, which cross-validation must not separate."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer

_WORD = re.compile(r"[^\W\u0e00-\u0eff\u2e80-\u9fff]+|\S")
"""A word, a punctuation mark, or one character of a script that has no spaces."""
_MIN_SIMILARITY = 0.5
"""The Dice coefficient of two texts' word trigrams from which they are near duplicates."""
_MIN_SHARED_TRIGRAMS = 3
"""In a shorter text, one different word is most of the meaning."""
_MAX_BLOCK_ELEMENTS = 2**23


def group_near_duplicates(
    texts: Sequence[str], classes: Int[np.ndarray, " texts"]
) -> Int[np.ndarray, " texts"]:
    """Return each text's group index. Case and whitespace are ignored.

    A group is one text and those similar to it. It is not a connected component, because chains
    of similar texts would merge a whole dataset.
    """
    normalized = [unicodedata.normalize("NFKC", text).casefold() for text in texts]
    keys = np.array(["".join(text.split()) for text in normalized], object)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    similar = _find_similar_pairs([normalized[index] for index in first], classes[first])
    centres = np.full(len(first), -1)
    for index in (-np.diff(similar.indptr)).argsort(kind="stable").tolist():
        if centres[index] < 0:
            members = similar.indices[similar.indptr[index] : similar.indptr[index + 1]]
            centres[members[centres[members] < 0]] = centres[index] = index
    return np.unique(centres, return_inverse=True)[1][inverse]


def _find_similar_pairs(texts: list[str], classes: np.ndarray) -> sparse.csr_array:
    vectorizer = HashingVectorizer(
        token_pattern=_WORD.pattern, ngram_range=(3, 3), n_features=2**22, binary=True, norm=None
    )
    trigrams = sparse.csr_array(vectorizer.transform(texts))
    trigrams = trigrams[:, np.unique(trigrams.indices)]
    # A trigram in most texts of a class is part of a template, such as a system prompt.
    is_template = np.zeros(trigrams.shape[1], bool)
    for label in np.unique(classes):
        members = np.flatnonzero(classes == label)
        is_template |= trigrams[members].sum(0) > len(members) / 2
    trigrams = trigrams[:, np.flatnonzero(~is_template)]
    sizes, transposed, blocks = trigrams.sum(1), trigrams.T.tocsr(), []
    block_size = max(1, _MAX_BLOCK_ELEMENTS // len(texts))
    for start in range(0, len(texts), block_size):
        shared = (trigrams[start : start + block_size] @ transposed).tocoo()
        shared.data[shared.data < _MIN_SHARED_TRIGRAMS] = 0
        shared.data = 2 * shared.data / (sizes[start + shared.row] + sizes[shared.col])
        blocks.append(shared.tocsr() >= _MIN_SIMILARITY)
    return sparse.vstack(blocks, format="csr")

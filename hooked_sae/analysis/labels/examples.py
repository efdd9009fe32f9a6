"""Select the examples from which a latent is named, and those on which the name is scored."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from hooked_sae.analysis.features.feature import Example, Feature
from hooked_sae.analysis.features.search import iter_peaks
from hooked_sae.analysis.labels.prompts import escape_marks, mark_pieces
from hooked_sae.data import Text

if TYPE_CHECKING:
    from hooked_sae.analysis.features.collection import Features

_MARK_THRESHOLD = 0.3  # Relative to the activation on the example's target token.
_NEGATIVE_POOL_SIZE = 256


class Trial(NamedTuple):
    text: str
    is_positive: bool


def split_examples(feature: Feature) -> tuple[list[Example], list[Example]]:
    """Return top examples for naming, and sampled ones from other sequences with other text."""
    sampled = list({example.text: example for _, example in feature.quantiles}.values())
    # A rare latent has the same few sequences in both lists. At most half of them are held out.
    rows = list(dict.fromkeys(example.row for example in [*feature.top, *sampled]))
    naming_rows = set(rows[: max(1, min(len(feature.top), (len(rows) + 1) // 2))])
    naming_examples = [example for example in feature.top if example.row in naming_rows]
    naming_texts = {example.text for example in naming_examples}
    held_out = [e for e in sampled if e.row not in naming_rows and e.text not in naming_texts]
    return naming_examples, held_out


def mark_example(example: Example) -> str:
    return mark_pieces(*_compute_marks(example))


def _compute_marks(example: Example) -> tuple[list[str], list[bool]]:
    spans, _ = example.get_spans()
    threshold = _MARK_THRESHOLD * example.activation
    return [text for text, _ in spans], [value >= threshold for _, value in spans]


class NegativePool:
    """A sample of all latents' examples, re-encoded to verify which latents are zero on each."""

    def __init__(self, features: "Features", progress: bool) -> None:
        # Latents are drawn in proportion to their density, so that the pool resembles the corpus.
        counts = features.record["histogram"].sum(1).double().numpy()
        rng = np.random.default_rng(0)
        latents = rng.choice(len(counts), _NEGATIVE_POOL_SIZE, p=counts / counts.sum()).tolist()
        samples = (features[latent].quantiles for latent in latents)
        examples = (sample[rng.integers(len(sample))][1] for sample in samples)
        self.examples = list({example.text: example for example in examples}.values())
        text = Text([e.tokens for e in self.examples], bos=True, context=features.model.cfg.n_ctx)
        blocks = [sparse.csr_array(peaks) for peaks, _ in iter_peaks(features, text, progress)]
        self._peaks = sparse.vstack(blocks).tocsc()

    def get_negatives(self, feature: Feature) -> list[Example]:
        positive_texts = {example.text for example in feature.examples}
        inactive = np.flatnonzero(self._peaks[:, [feature.index]].toarray() == 0)
        return [self.examples[i] for i in inactive if self.examples[i].text not in positive_texts]


def build_trials(
    positives: Sequence[Example], negatives: Sequence[Example], seed: int
) -> dict[str, list[Trial]]:
    """Return balanced, shuffled trials per task. A fuzzing negative copies a positive's marks."""
    rng = np.random.default_rng(seed)
    shuffled = (negatives[i] for i in rng.permutation(len(negatives)).tolist())
    tasks: dict[str, list[Trial]] = {"detection": [], "fuzzing": []}
    for positive, negative in zip(positives, shuffled, strict=False):
        marked_positive, marked_negative = _mark_pair(positive, negative)
        tasks["detection"] += [
            Trial(escape_marks(positive.text), True),
            Trial(escape_marks(negative.text), False),
        ]
        tasks["fuzzing"] += [Trial(marked_positive, True), Trial(marked_negative, False)]
    for trials in tasks.values():
        rng.shuffle(trials)
    return tasks


def _mark_pair(positive: Example, negative: Example) -> tuple[str, str]:
    """Mark both at the same offsets from their targets, so that marks do not reveal the class."""
    (pieces, marks), (negative_pieces, _) = _compute_marks(positive), _compute_marks(negative)
    shift = negative.get_spans()[1] - positive.get_spans()[1]
    shared = {i for i, mark in enumerate(marks) if mark and 0 <= i + shift < len(negative_pieces)}
    return (
        mark_pieces(pieces, [i in shared for i in range(len(pieces))]),
        mark_pieces(negative_pieces, [i - shift in shared for i in range(len(negative_pieces))]),
    )

"""The coverage of a report's 95% intervals on simulated corpora, without a model.

Usage: python experiments/interval_coverage.py [CORPUS_COUNT]
"""

import sys

import numpy as np

from hooked_sae.evaluation.row_sums import Bootstrap, RowSums

CONTEXT, PASSAGE_TOKENS, SAMPLE_TOKENS, BASELINE_SEGMENTS = 128, 2048, 32_768, 32
CORPORA = {  # Documents, their median token count, its log-normal sigma, copies of each.
    "short": (2000, 60, 0.8, 1),
    "short, 10 copies": (60, 60, 0.8, 10),
    "long": (32, 8000, 0.0, 1),
    "long, unequal": (32, 8000, 1.0, 1),
}
TRUE_VALUES = {"delta_ce, kl, l0": 0.3, "ce_recovered": 1 - 0.3 / 3}


def simulate_segments(rng, document_count, median, sigma, copy_count):
    """Shuffle and pack passages, and return each segment's cluster and token count."""
    lengths = np.ceil(median * rng.lognormal(0, sigma, document_count)).astype(int)
    passages = [
        (document, min(PASSAGE_TOKENS, length - start))
        for document, length in enumerate(lengths)
        for start in range(0, length, PASSAGE_TOKENS)
    ]
    origin = np.repeat(*rng.permutation(passages * copy_count).T)[:SAMPLE_TOKENS]
    starts = np.union1d(np.arange(0, len(origin), CONTEXT), np.flatnonzero(np.diff(origin)) + 1)
    return origin[starts], np.diff(starts, append=len(origin))


def check_intervals(rng, corpus):
    """Return whether each interval of one simulated report contains the true value."""
    clusters, counts = simulate_segments(rng, *corpus)

    def draw_sums(mean):
        effects = rng.lognormal(-(0.3**2) / 2, 0.3, corpus[0])  # Skewed, with a mean of 1.
        return mean * (effects[clusters] * counts + rng.normal(0, 2 * np.sqrt(counts)))

    is_sampled = rng.permutation(len(counts)) < BASELINE_SEGMENTS
    baseline = RowSums(draw_sums(3) * is_sampled, counts * is_sampled)
    bootstrap = Bootstrap(clusters, counts)
    delta, increase = bootstrap.draw_means([RowSums(draw_sums(0.3), counts), baseline])
    intervals = map(bootstrap.compute_interval, (delta, 1 - delta / increase))
    return [low < x < high for (low, high), x in zip(intervals, TRUE_VALUES.values(), strict=True)]


if __name__ == "__main__":
    corpus_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    for name, corpus in CORPORA.items():
        rng = np.random.default_rng(0)
        coverage = np.mean([check_intervals(rng, corpus) for _ in range(corpus_count)], 0)
        print(name, dict(zip(TRUE_VALUES, coverage.tolist(), strict=True)))

import numpy as np
import pytest

from hooked_sae.evaluation.row_sums import Bootstrap, RowSums


@pytest.mark.parametrize("cluster_count", [5, 40])
def test_bootstrap_coverage_with_correlated_sequences(cluster_count, monkeypatch):
    monkeypatch.setattr("hooked_sae.evaluation.row_sums._RESAMPLE_COUNT", 200)
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        clusters = np.repeat(np.arange(cluster_count), rng.integers(4, 17, cluster_count))
        means = rng.normal(size=cluster_count)[clusters] + rng.normal(size=len(clusters))
        bootstrap = Bootstrap(clusters, np.full(len(means), 100.0))
        (draws,) = bootstrap.draw_means([RowSums(100 * means, np.full(len(means), 100.0))])
        low, high = bootstrap.compute_interval(draws)
        covered.append(low < 0 < high)
    assert 0.91 < np.mean(covered) < 0.98

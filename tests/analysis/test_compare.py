import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from support import make_random_sae, make_token_ids, randn

import hooked_sae as hs
from hooked_sae.analysis.comparison import compare


@pytest.fixture(params=["exact", "sparse"])
def is_exact(request, monkeypatch):
    if request.param != "exact":
        monkeypatch.setattr(compare, "_MAX_EXACT_PAIRS", 4000)
    return request.param == "exact"


def test_compare_recovers_permuted_rescaled_copy(model, is_exact):
    a = make_random_sae(d_sae=300)
    a.b_enc.data[5] = -1e3
    order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    scale = randn(300).exp()
    b = a.replace(
        W_enc=a.W_enc[:, order] * scale,
        b_enc=a.b_enc[order] * scale,
        W_dec=a.W_dec[order] / scale[:, None],
    )
    table = hs.compare(a, b, model, make_token_ids())
    assert table["match"].tolist() == order.argsort().tolist()
    assert table["cosine"].tolist() == pytest.approx([1] * 300, abs=1e-6)
    assert np.isnan(table["correlation"][5]) and table["correlation"].count() > 250
    assert table["correlation"].min() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("widths", [(400, 400), (150, 400), (400, 150)])
def test_matching_is_one_to_one_and_near_optimal(widths, is_exact):
    a, b = (make_random_sae(d_sae=width, seed=seed) for seed, width in enumerate(widths))
    cosines = (F.normalize(a.W_dec) @ F.normalize(b.W_dec).T).detach().cpu().double().numpy()
    optimum = cosines[linear_sum_assignment(cosines, maximize=True)].sum()
    table = hs.compare(a, b)
    matched = table.dropna()
    assert len(table) == widths[0] and matched["match"].nunique() == len(matched) == min(widths)
    np.testing.assert_allclose(matched["cosine"], cosines[matched.index, matched["match"]], 0, 1e-6)
    assert matched["cosine"].sum() == pytest.approx(optimum, rel=1e-6 if is_exact else 5e-3)


def test_compare_matches_identical_latents(is_exact):
    a = make_random_sae(d_sae=300)
    a.W_dec.data[:200], a.W_dec.data[200:] = 0, 1
    assert sorted(hs.compare(a, a)["match"]) == list(range(300))


def test_correlations_match_numpy(model):
    saes, rows = [make_random_sae(seed=seed) for seed in (0, 1)], make_token_ids(20)
    x = model.run_with_cache(rows)[1][saes[0].hook][rows != 0]
    f, g = (sae.encode(x).detach().cpu().numpy() for sae in saes)
    table = hs.compare(*saes, model, rows).dropna()
    expected = [np.corrcoef(f[:, i], g[:, j])[0, 1] for i, j in table["match"].items()]
    assert len(table) > 80 and table["correlation"].tolist() == pytest.approx(expected, abs=1e-4)


def test_compare_raises_on_invalid_arguments(model):
    sae = make_random_sae()
    for arguments, message in [
        ([make_random_sae(d=16)], "32 and 16"),
        (["directory"], "SAE.load"),
        ([sae, model], "both a model and data"),
        ([sae.replace(W_dec=sae.W_dec / 0)], "not finite"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            hs.compare(sae, *arguments)

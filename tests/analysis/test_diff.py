"""`diff` against its equations and on synthetic features."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from support import D_MODEL, FAST_SETTINGS, HOOK, make_random_sae, make_token_ids, randn

import hooked_sae as hs

SHARED_COUNT, EXCLUSIVE_COUNT, D = 96, 16, 48


def generate_sources(tokens, seed=0):
    """Sparse features in two sources. Shared ones come first, then those exclusive to each."""
    count, rng = SHARED_COUNT + 2 * EXCLUSIVE_COUNT, torch.Generator().manual_seed(seed)
    directions = F.normalize(torch.randn(count, D, generator=rng))
    is_active = torch.rand(tokens, count, generator=rng) < 4 / count
    f = is_active * (0.5 + torch.rand(tokens, count, generator=rng))
    only_in = torch.tensor([-1] * SHARED_COUNT + [0] * EXCLUSIVE_COUNT + [1] * EXCLUSIVE_COUNT)
    a, b = ((f * (only_in != other)) @ directions for other in (1, 0))
    a, b = (x + 0.01 * torch.randn(x.shape, generator=rng) + 2 for x in (a, b))
    return {"a": a, "b": 7 * b}, directions, only_in


def compute_precision_and_recall(table, sae, directions, only_in):
    """A latent is correct if its decoder is nearest to a feature exclusive to its source."""
    exclusive = table["only_in"].dropna()
    index, source = torch.tensor(exclusive.index.tolist()), torch.tensor(exclusive.tolist())
    decoders = F.normalize(sae.W_dec.detach().unflatten(1, (2, D))[index, source])
    cosine, feature = (decoders @ directions.T).max(1)
    is_correct = (only_in[feature] == source) & (cosine > 0.8)
    return float(is_correct.float().mean()), len(feature[is_correct].unique()) / (
        2 * EXCLUSIVE_COUNT
    )


def test_diff_finds_synthetic_exclusive_features():
    data, *truth = generate_sources(100_000)
    recipe = hs.Recipe(["a", "b"], 192, hs.BatchTopK(4))
    sae = hs.train(None, data, recipe, tokens=200_000, **FAST_SETTINGS).sae
    table = hs.diff(None, sae, data, tokens=20_000)
    assert min(compute_precision_and_recall(table, sae, *truth)) > 0.9
    assert "only in 1: " in hs.plot_diff(table).axes[0].get_legend().texts[2].get_text()


def test_identical_models_have_no_exclusive_latents(folders, model, texts, device):
    copies = [model, hs.load_model(folders["gpt2"], device)]
    sae = hs.train(
        copies, texts, hs.Recipe(HOOK, 128, hs.BatchTopK(8)), tokens=20_000, **FAST_SETTINGS
    ).sae
    table = hs.diff(copies, sae, texts, tokens=5000)
    assert table["only_in"].isna().all() and (table["density"] > 0).mean() > 0.5
    assert (table["relative_norm"] - 0.5).abs().max() < 0.1


def test_ratios_match_least_squares():
    sae = make_random_sae(d=16, d_sae=24, hook=["a", "b"], dtype=torch.float64)
    x = randn(400, 16).double() @ randn(16, 16, seed=1).double() + 5
    table = hs.diff(None, sae, {"a": x[:, :8], "b": x[:, 8:]})
    with torch.no_grad():
        f, x_hat = sae.encode(x), sae(x)
        scales = torch.stack(
            [(chunk - chunk.mean(0)).norm(dim=1).median() for chunk in x.chunk(2, 1)]
        )
        checked_count = 0
        for j in range(24):
            decoders = sae.W_dec[j].view(2, 8) / scales[:, None]
            n0, n1 = decoders.norm(dim=1).tolist()
            assert table["relative_norm"][j] == pytest.approx((1 + (n1 - n0) / max(n0, n1)) / 2)
            main_source, design = int(n1 > n0), torch.stack([f[:, j], f[:, j] * 0 + 1], 1)
            error = x - x_hat + f[:, j, None] * sae.W_dec[j]
            for name, y in [("error_ratio", error), ("reconstruction_ratio", x_hat)]:
                projections = y.view(-1, 2, 8) @ decoders[main_source] / scales
                slopes = (design.pinverse() @ projections)[0].tolist()
                if f[:, j].any() and slopes[main_source] > 0:
                    assert table[name][j] == pytest.approx(
                        slopes[1 - main_source] / slopes[main_source]
                    )
                    checked_count += 1
                else:
                    assert pd.isna(table[name][j])
    assert checked_count > 20


def test_exclusive_latent_requires_low_ratios():
    """Latent 0 is exclusive. In the first source, 1 has shrunk to zero and 3 replaces 2."""
    f = (randn(2000, 3) - 1).relu()
    a, b = f * torch.tensor([0, 1, 1]), f
    sae = hs.SAE.from_weights(
        W_enc=torch.eye(6)[:, [3, 4, 5, 2]],
        b_enc=torch.zeros(4),
        W_dec=torch.eye(6)[[3, 4, 5, 2]],
        b_dec=torch.zeros(6),
        hook=["a", "b"],
    )
    table = hs.diff(None, sae, {"a": a, "b": b})
    assert table["relative_norm"].tolist() == [1, 1, 1, 0]
    assert table["only_in"].fillna(-1).tolist() == [1, -1, -1, -1]
    assert table["error_ratio"][1] > 0.9 and table["reconstruction_ratio"][1] < 0.1
    assert table["error_ratio"][2] < 0.1 and table["reconstruction_ratio"][2] > 0.9


@torch.no_grad()
def test_diff_on_models_matches_diff_on_activations(pair, crossed, device):
    tokens = make_token_ids(8).to(device)
    data = {
        f"{i}:{HOOK}": m.run_with_cache(tokens)[1][HOOK][tokens != 0] for i, m in enumerate(pair)
    }
    tables = hs.diff(pair, crossed.sae, tokens), hs.diff(None, crossed.sae, data)
    pd.testing.assert_frame_equal(*tables, rtol=1e-2, atol=1e-3)
    with pytest.raises(ValueError, match="two equally wide sources"):
        hs.diff(pair[0], make_random_sae(d=D_MODEL), tokens)

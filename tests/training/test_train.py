import math
from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import (
    D_MODEL,
    FAMILIES,
    FAST_SETTINGS,
    HOOK,
    has_same_weights,
    make_corpus,
    make_random_sae,
    make_token_ids,
    randn,
)

import hooked_sae as hs
from hooked_sae.training.settings import Settings

ACTIVATIONS = [hs.ReLU(l0=8), hs.TopK(8), hs.BatchTopK(8), hs.JumpReLU(8), hs.Gated(8)]
REVIVALS = [None, hs.GhostGrads(), hs.AuxK(), hs.Resample()]


def make_planted_data(n=60_000, d=48, features=96, seed=0):
    rng = torch.Generator().manual_seed(seed)
    directions = F.normalize(torch.randn(features, d, generator=rng))
    sizes = 0.5 + torch.rand(n, features, generator=rng)
    active = torch.rand(n, features, generator=rng) < 3 / features
    return directions, 5 * (sizes * active) @ directions + 2


@pytest.mark.parametrize("activation", [hs.ReLU(l0=4), hs.BatchTopK(3), hs.JumpReLU(3)], ids=str)
def test_planted_features_are_recovered(activation):
    directions, x = make_planted_data()
    run = hs.train(None, x, hs.Recipe("toy", 128, activation), tokens=200_000, progress=False)
    assert (directions @ run.sae.W_dec.T).amax(1).mean() > 0.95
    assert math.isnan(run.report.delta_ce)
    assert run.epochs == 4


def test_every_activation_and_revival_trains_saves_and_splices(model, texts, tmp_path):
    recipes = [hs.Recipe(HOOK, 256, a, r, dead_after=500) for a in ACTIVATIONS for r in REVIVALS]
    run = hs.train(model, texts, recipes, tokens=20_000, **FAST_SETTINGS | {"eval_tokens": 1500})
    tokens = make_token_ids()
    for index, (sae, report) in enumerate(zip(run.saes, run.reports, strict=True)):
        assert report.l0 == pytest.approx(8, rel=0.15), report
        assert report.fvu < 0.55, report
        torch.testing.assert_close(sae.W_dec.norm(dim=1), torch.ones(256))
        sae.save(tmp_path / str(index))
        logits = []
        for spliced_sae in (sae, hs.SAE.load(tmp_path / str(index))):
            with hs.splice(model, spliced_sae):
                logits.append(model(tokens))
        assert torch.equal(*logits)
    assert len(run.reports.table()) == 20
    with pytest.raises(ValueError, match=r"run\.saes"):
        _ = run.sae


@pytest.mark.cpu
@pytest.mark.parametrize("family", FAMILIES)
def test_sweep_sae_equals_sae_trained_alone(models, texts, family):
    recipes = [
        hs.Recipe(HOOK, 64, hs.TopK(4), seed=3),
        hs.Recipe("blocks.0.attn.hook_z", 32, hs.ReLU(l0=4), head=1, lr=1e-3),
        hs.Recipe("blocks.0.attn.hook_z", 64, hs.BatchTopK(4), matryoshka=(16,)),
        hs.Recipe("blocks.2.mlp.hook_post", 64, hs.JumpReLU(4), hs.Resample()),
        hs.Recipe(
            "blocks.1.mlp.hook_in", 64, hs.Gated(4), target_hook="blocks.1.hook_mlp_out", skip=True
        ),
    ]
    options = {"tokens": 5000, "buffer_tokens": 2048, **FAST_SETTINGS}
    sweep = hs.train(models[family], texts, recipes, **options)
    for recipe, sae, report in zip(recipes, sweep.saes, sweep.reports, strict=True):
        single_run = hs.train(models[family], texts, recipe, **options)
        assert has_same_weights(single_run.sae, sae), recipe
        assert single_run.report == report


def test_wildcard_expands_hook_and_target_per_layer(model, texts):
    recipe = hs.Recipe("blocks.*.mlp.hook_in", 32, hs.TopK(2), target_hook="blocks.*.hook_mlp_out")
    saes = hs.train(model, texts, [recipe, HOOK], tokens=256, **FAST_SETTINGS).saes
    pairs = [(f"blocks.{n}.mlp.hook_in", f"blocks.{n}.hook_mlp_out") for n in range(3)]
    assert [(sae.hook, sae.target_hook) for sae in saes] == [*pairs, (HOOK, None)]


def test_outlier_tokens_do_not_degrade_reconstruction():
    _, x = make_planted_data()
    spiked = x.clone()
    spiked[::4000] += 3000 * F.normalize(randn(1, 48))
    recipe = hs.Recipe("toy", 128, hs.ReLU(l0=4))
    saes = [hs.train(None, d, recipe, tokens=100_000, **FAST_SETTINGS).sae for d in (x, spiked)]
    clean, spiked_error = (F.mse_loss(sae(x), x) for sae in saes)
    assert spiked_error < 1.3 * clean


@pytest.mark.parametrize("activation", [hs.ReLU(l0=8), hs.JumpReLU(8), hs.Gated(8)], ids=str)
def test_resampled_latents_are_active_and_sparse(activation):
    sae, x = make_random_sae(activation, subtract_b_dec=False), randn(500, D_MODEL, seed=9)
    dead = torch.arange(0, 96, 2)
    with torch.no_grad():
        sae.b_enc[dead] = -50
        mean_count = sae.encode(x).count_nonzero() / 96
        hs.Resample().reset(sae, dead, x, x - sae(x), torch.Generator().manual_seed(0))
    counts = sae.encode(x)[:, dead].count_nonzero(0)
    assert 0.5 * mean_count < counts.min() <= counts.max() < 1.5 * mean_count


def test_batch_top_k_inference_ignores_batch():
    _, x = make_planted_data(5000)
    sae = hs.train(
        None, x, hs.Recipe("toy", 128, hs.BatchTopK(3)), tokens=10_000, **FAST_SETTINGS
    ).sae
    with_outliers = torch.cat([x[:5], 100 * x[5:50]])
    torch.testing.assert_close(sae.train().encode(with_outliers)[:5], sae.encode(x[:5]))


@pytest.mark.parametrize(
    ("revival", "max_dead_fraction"),
    [(hs.GhostGrads(), 0.02), (hs.AuxK(), 0.3), (hs.Resample(), 0.15)],
)
def test_revival_recovers_forced_dead_latents(revival, max_dead_fraction):
    _, x = make_planted_data(features=160)  # More than the latents, so that each has a use.
    recipe = hs.Recipe("toy", 128, hs.ReLU(l0=4), revival)
    start = hs.train(None, x, recipe, tokens=256, **FAST_SETTINGS).sae
    start.b_enc.data[16:] -= start.pre_activations(x).max().item()
    recipes = [replace(recipe, start_from=start, revival=r) for r in (revival, None)]
    run = hs.train(None, x, recipes, tokens=150_000, progress=False)
    revived_report, control_report = run.reports
    assert revived_report.dead_fraction < max_dead_fraction < 0.7 < control_report.dead_fraction
    assert revived_report.fvu < 0.8 * control_report.fvu
    last = run.history.groupby("sae").last()
    assert last.died[0] >= last.revived[0] >= last.revived_useful[0] > 50 > last.revived[1]


def test_matryoshka_prefix_reconstructs():
    _, x = make_planted_data(20_000)
    recipes = [hs.Recipe("toy", 128, hs.TopK(4), matryoshka=m) for m in ((), (24,))]
    errors = []
    for sae in hs.train(None, x, recipes, tokens=40_000, **FAST_SETTINGS).saes:
        errors.append((sae.decode(sae.encode(x) * (torch.arange(128) < 24)) - x).square().mean())
    assert errors[1] < 0.9 * errors[0]


def test_fixed_penalty_stays_fixed():
    recipes = [hs.Recipe("toy", 128, hs.ReLU(l1=l1)) for l1 in (0.2, 2)]
    run = hs.train(None, make_planted_data(9000)[1], recipes, tokens=30_000, **FAST_SETTINGS)
    assert run.history.sparsity_weight.round(5).unique().tolist() == [0.2, 2]
    assert run.reports[0].l0 > 1.5 * run.reports[1].l0


def test_start_from_continues_without_modifying_sae(model, texts, trained):
    before = trained.sae.replace()
    recipe = hs.Recipe(HOOK, start_from=trained.sae, lr=1e-9)
    sae = hs.train(model, texts, recipe, tokens=128, **FAST_SETTINGS).sae
    assert has_same_weights(before, trained.sae)
    assert sae.activation == before.activation
    torch.testing.assert_close(sae.W_enc, before.W_enc, atol=1e-4, rtol=1e-4)


CHANGED_RECIPE = {
    "anneal": 2,
    "hook": "blocks.2.hook_resid_pre",
    "d_sae": 200,
    "activation": hs.TopK(3),
    "revival": None,
    "lr": 1e-4,
    "dead_after": 10**6,
    "dead_lr": 1e-4,
    "seed": 1,
    "target_hook": "blocks.1.hook_resid_post",
    "matryoshka": (8,),
}
CHANGED_RUN = {
    "tokens": 4000,
    "batch_size": 64,
    "buffer_gb": 1e-4,
    "buffer_tokens": 512,
    "data_seed": 1,
}


def test_every_option_changes_weights(model, texts):
    recipe, options = (
        hs.Recipe(HOOK, 256, hs.TopK(2), dead_after=200),
        {"tokens": 3000, **FAST_SETTINGS},
    )
    base = hs.train(model, texts, recipe, **options).sae
    changes = [replace(recipe, **{name: value}) for name, value in CHANGED_RECIPE.items()]
    saes = hs.train(model, texts, changes, **options).saes
    saes += [hs.train(model, texts, recipe, **options | {n: v}).sae for n, v in CHANGED_RUN.items()]
    assert not any(has_same_weights(base, sae) for sae in saes)
    assert {f.name for f in fields(hs.Recipe)} - set(CHANGED_RECIPE) == {
        "start_from",
        "head",
        "skip",
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_train_supports_each_dtype_and_precision(folders, texts, tmp_path, dtype, precision):
    model = hs.load_model(folders["llama"], dtype=dtype)
    recipe = hs.Recipe(HOOK, 64, hs.TopK(8))
    run = hs.train(
        model, texts, recipe, tokens=3000, precision=precision, out=tmp_path, **FAST_SETTINGS
    )
    expected_precision = precision if dtype == torch.float32 else str(dtype).removeprefix("torch.")
    assert run.sae.provenance["training"]["harvest_precision"] == expected_precision
    full, half = hs.evaluate(model, [run.sae, hs.SAE.load(tmp_path).bfloat16()], texts, tokens=500)
    assert half.fvu == pytest.approx(full.fvu, abs=0.02)
    assert full.fvu < 0.7


def test_history_and_provenance(trained):
    history, provenance = trained.history, trained.sae.provenance
    assert history.tokens.is_monotonic_increasing
    assert history.tokens.iloc[-1] == trained.tokens >= 30_000
    evaluated = history.dropna(subset="eval_delta_ce")
    assert len(evaluated) == 5
    assert evaluated.eval_fvu.iloc[-1] < evaluated.eval_fvu.iloc[0]
    assert (provenance["data"]["bos"], provenance["data"]["context"]) == (True, 32)
    assert provenance["recipe"]["revival"]["kind"] == "GhostGrads"
    assert "finished" in repr(trained)


@pytest.mark.parametrize("tokens", [200_000, 2_000_000_000])
def test_defaults_scale_with_token_count(tokens):
    batch = Settings(tokens=tokens).resolve_batch_size(1, reuse=1)
    recipe = hs.Recipe(HOOK).resolve_defaults(768, 768, tokens, batch)
    assert tokens / batch > 500
    assert 10 * batch < recipe.dead_after <= tokens / 10
    assert 2 * 768 <= recipe.d_sae <= 32 * 768


@pytest.mark.cpu
def test_train_accepts_activations_in_every_form():
    x = randn(3000, 8)
    recipe = hs.Recipe("in", 32, hs.TopK(4))
    forms = [x.split(100), (part for part in x.view(10, 3, 100, 8)), [{"in": x}]]
    first, *others = (
        hs.train(None, form, recipe, tokens=6000, **FAST_SETTINGS).sae for form in forms
    )
    assert all(has_same_weights(first, sae) for sae in others)
    recipe = replace(recipe, target_hook="out", skip=True)
    linear = {"in": x, "out": x @ randn(8, 5, seed=1)}
    assert hs.train(None, linear, recipe, tokens=60_000, **FAST_SETTINGS).report.fvu < 0.02


def test_exhausted_iterator_keeps_unfinished_run():
    stream = (randn(50_000, 4, seed=seed) for seed in range(4))
    with pytest.raises(ValueError, match="only once"):
        options = {"tokens": 10**6, "batch_size": 2**14, "buffer_tokens": 2**15}
        hs.train(None, stream, hs.Recipe("x", 8, hs.TopK(2)), **options, **FAST_SETTINGS)
    assert hs.unfinished_run().tokens > 150_000


@pytest.mark.cpu
def test_train_ignores_inference_mode_and_autocast(model, texts):
    recipe, options = hs.Recipe(HOOK, 64, hs.TopK(4)), {"tokens": 1000, **FAST_SETTINGS}
    with torch.inference_mode(), torch.autocast("cpu"):
        inside = hs.train(model, texts, recipe, **options).sae
    assert has_same_weights(inside, hs.train(model, texts, recipe, **options).sae)


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (HOOK, {"tokens": 0}, "tokens must be a positive whole number"),
        (HOOK, {"precision": "half"}, "precision must be one of"),
        (HOOK, {"device": "cuda:99"}, "cuda:99"),
        (HOOK, {"device": "gpu"}, "gpu"),
        (HOOK, {"lr": 0.1}, "goes in its Recipe"),
        (HOOK, {"save_every": 5}, "pass out="),
        (HOOK, {"batch_size": 512, "buffer_tokens": 100}, "cannot hold a batch of 512"),
        (HOOK, {"tokens": 10**14, "buffer_tokens": 10**13}, r"GB for the buffer.*GB free"),
        (hs.Recipe(HOOK, 10**12), {}, f"GB for {2 * D_MODEL * 10**12:,} weights"),
        (hs.Recipe(HOOK, 16), {}, "more active latents than d_sae=16"),
        (hs.Recipe(HOOK, 64, matryoshka=(32, 8)), {}, "increasing sizes"),
        (hs.Recipe(HOOK, target_hook="blocks.0.hook_mlp_out"), {}, "computed before"),
        ([], {}, "empty"),
    ],
)
def test_invalid_arguments_raise_with_cause(model, recipe, options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        hs.train(model, make_corpus(20), recipe, **{"tokens": 1000, **FAST_SETTINGS} | options)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("recipe", "d"),
    [
        (hs.Recipe("x", 32_768, hs.ReLU(l0=2000)), 32),  # Measured: 2.8 GB, nearly all for scores.
        (hs.Recipe("x", 32, hs.TopK(2), target_hook="y", skip=True), 10_000),
    ],
    ids=["scores", "skip"],
)
def test_memory_check_counts_scores_and_skip_weights(recipe, d, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2.5e9))
    data = {"x": randn(20, d), "y": randn(20, d)}
    with pytest.raises(MemoryError, match=r"has 2\.5 GB free"):
        hs.train(None, data, recipe, tokens=4096, batch_size=4096, **FAST_SETTINGS)

"""Warm-starting from an SAE with `Recipe(start_from=)` and `finetune`."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch
from support import FAST_SETTINGS, HOOK, make_random_sae, randn, save_tiny_model

import hooked_sae as hs
from hooked_sae.training.sae_trainer import SAETrainer

ACTIVATIONS = [hs.ReLU(), hs.TopK(8), hs.BatchTopK(8), hs.JumpReLU(), hs.Gated()]


def continue_with_train(model, sae, texts, lr=None, **options):
    return hs.train(
        model, texts, hs.Recipe(sae.hook, start_from=sae, lr=lr), **FAST_SETTINGS | options
    )


def continue_with_finetune(model, sae, texts, **options):
    return hs.finetune(model, sae, texts, **FAST_SETTINGS | options)


parametrize_warm_start = pytest.mark.parametrize(
    "warm_start", [continue_with_train, continue_with_finetune]
)


@pytest.fixture(scope="module")
def x(model, texts):
    return next(hs.ActivationBuffer(model, texts, HOOK, 2048, buffer_tokens=2048))


@parametrize_warm_start
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_warm_start_preserves_function_at_step_zero(
    model, texts, x, warm_start, activation, monkeypatch
):
    sae = make_random_sae(activation)
    sae.W_dec.data *= torch.linspace(0.5, 2, 96)[:, None]
    monkeypatch.setattr("hooked_sae.training.sae_trainer.SAETrainer.step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        warm_start(model, sae, texts, tokens=512)
    initial_sae = hs.unfinished_run().sae
    assert ((initial_sae.encode(x) > 0) != (sae.encode(x) > 0)).sum() <= 2  # Ties, by rounding.
    assert (initial_sae(x) - sae(x)).norm(dim=1).quantile(0.99) < 1e-3


@parametrize_warm_start
def test_top_k_function_with_nonunit_decoder_norms_is_preserved(model, texts, x, warm_start):
    sae = make_random_sae(hs.TopK(8))
    sae.W_dec.data *= torch.linspace(0.5, 2, 96)[:, None]
    after = warm_start(model, sae, texts, tokens=1024, lr=1e-12).sae
    assert (after(x) - sae(x)).norm(dim=1).quantile(0.99) < 1e-3


@pytest.mark.parametrize("activation", [hs.ReLU(), hs.ReLU(l1=5), hs.JumpReLU()], ids=str)
def test_sae_without_target_l0_keeps_its_l0(model, texts, x, activation):
    sae = make_random_sae(activation, d_sae=400)
    l0 = (sae.encode(x) > 0).sum(1).float().mean().item()
    assert l0 > 45
    after = continue_with_train(model, sae, texts, tokens=10_000).sae
    assert (after.encode(x) > 0).sum(1).float().mean().item() == pytest.approx(l0, rel=0.1)


def test_unrecorded_sparsity_coefficient_is_estimated(model, texts, trained):
    recorded = trained.sae.origin.training.sparsity_weight
    without_provenance = trained.sae.replace(provenance={})
    with patch.object(SAETrainer, "step", lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        continue_with_train(model, without_provenance, texts, tokens=4096)
    estimated = hs.unfinished_run().sae.origin.training.sparsity_weight
    assert estimated == pytest.approx(recorded, rel=0.15)
    assert estimated != 0.5 * (32 / 8) ** 0.5  # The default for a new SAE.


def test_warm_start_preserves_latents_fvu_and_l0(model, texts, trained):
    run = continue_with_train(model, trained.sae, texts, tokens=6000)
    before, after = hs.evaluate(model, [trained.sae, run.sae], texts, tokens=4000, ce_tokens=1)
    assert after.fvu < 1.02 * before.fvu
    assert after.l0 == pytest.approx(before.l0, rel=0.1)
    assert torch.cosine_similarity(run.sae.W_dec, trained.sae.W_dec).median() > 0.99


@parametrize_warm_start
def test_warm_start_inherits_matryoshka_and_context(model, texts, warm_start):
    recipe = hs.Recipe(HOOK, 64, hs.TopK(4), matryoshka=(8, 16))
    sae = hs.train(model, hs.Text(texts, context=16), recipe, tokens=256, **FAST_SETTINGS).sae
    after = warm_start(model, sae, texts, tokens=256).sae.origin
    assert (list(after.recipe["matryoshka"]), after.rule.context) == ([8, 16], 16)
    assert hs.Recipe(HOOK, start_from=sae, matryoshka=()).inherit_defaults().matryoshka == ()


@parametrize_warm_start
def test_different_model_requires_transfer(texts, trained, tmp_path, warm_start):
    other_model = hs.load_model(save_tiny_model("gpt2", tmp_path, seed=1))
    with pytest.raises(ValueError, match="transfer=True"):
        warm_start(other_model, trained.sae, texts, tokens=256)
    transferred = warm_start(other_model, trained.sae, texts, tokens=256, transfer=True).sae
    assert hs.evaluate(other_model, transferred, texts, tokens=64).tokens


def test_different_hook_requires_transfer(model, texts, trained):
    recipe = hs.Recipe("blocks.2.hook_resid_pre", start_from=trained.sae)
    with pytest.raises(ValueError, match="another place"):
        hs.train(model, texts, recipe, tokens=256, **FAST_SETTINGS)
    assert hs.train(model, texts, recipe, tokens=256, transfer=True, **FAST_SETTINGS).finished


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))])
def test_copied_recipe_inherits_activation(clone):
    recipe = hs.Recipe(HOOK, start_from=make_random_sae(hs.TopK(5)))
    assert clone(recipe).inherit_defaults().activation == hs.TopK(5)


def test_successive_warm_starts_read_different_tokens(model, texts, monkeypatch):
    batches_by_run, step, sae = [], SAETrainer.step, None
    monkeypatch.setattr(
        SAETrainer, "step", lambda s, x, *a: batches_by_run[-1].append(x) or step(s, x, *a)
    )
    for _ in range(3):
        batches_by_run.append([])
        sae = hs.train(
            model, texts, hs.Recipe(HOOK, start_from=sae), tokens=512, **FAST_SETTINGS
        ).sae
    first, second, third = (
        set(map(tuple, torch.cat(batches).tolist())) for batches in batches_by_run
    )
    assert max(map(len, [first & second, second & third, first & third])) < len(first) / 4


@pytest.mark.parametrize("activation", [hs.ReLU(l0=4), hs.BatchTopK(4)], ids=str)
def test_ghost_grads_revive_an_sae_of_unknown_history(activation):
    directions = torch.nn.functional.normalize(randn(96, 32, seed=1))
    x = (randn(20_000, 96, seed=2) - 1.8).relu() @ directions
    options = FAST_SETTINGS | {"batch_size": 128}
    sae = hs.train(None, x, hs.Recipe("x", 96, activation), tokens=30_000, **options).sae
    sae.b_enc.data[32:] -= 2 * sae.pre_activations(x).max()
    sae = hs.SAE.from_weights(**sae.tensors(), hook="x", activation=activation)
    recipes = [hs.Recipe("x", start_from=sae, revival=r) for r in (hs.GhostGrads(), None)]
    run = hs.train(None, x, recipes, tokens=40_000, **options | {"eval_tokens": 2000})
    revived, control = run.reports
    assert revived.dead_fraction < 0.05 and control.dead_fraction > 0.6
    assert revived.fvu < control.fvu
    assert torch.cosine_similarity(run.saes[0].W_dec, sae.W_dec)[:32].median() > 0.9


def test_dead_lr_defaults_to_new_run_lr_only_if_lr_is_unset():
    def resolve_recipe(**fields):
        return hs.Recipe(HOOK, **fields).resolve_defaults(32, 32, 10**6, 512)

    sae = make_random_sae()
    assert (
        resolve_recipe(start_from=sae).dead_lr
        == resolve_recipe().lr
        > 10 * resolve_recipe(start_from=sae).lr
    )
    assert resolve_recipe(start_from=sae, dead_lr=0.5).dead_lr == 0.5
    for fields in ({}, {"start_from": sae, "lr": 0.1}, {"start_from": sae, "revival": None}):
        assert resolve_recipe(**fields).dead_lr is None

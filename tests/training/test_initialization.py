"""Initialization of a new SAE."""

import pytest
import torch
from support import randn

import hooked_sae as hs
from hooked_sae.training.normalizer import Normalizer
from hooked_sae.training.sae_trainer import build_initial_state

pytestmark = pytest.mark.cpu

ACTIVATION_TYPES = [hs.ReLU, hs.TopK, hs.BatchTopK, hs.JumpReLU, hs.Gated]


def make_activations():
    rotation = torch.linalg.qr(randn(32, 32, seed=1)).Q
    return randn(4096, 32) * 0.85 ** torch.arange(32) @ rotation + 3


def make_initial_sae(activation, x, y):
    """Return the SAE before its first step, in raw activation units."""
    recipe = hs.Recipe("x", 256, activation, target_hook=None if y is x else "y")
    state = build_initial_state(recipe.resolve_defaults(x.shape[1], y.shape[1], 10_000, 256), x, y)

    def get_substate(prefix):
        return {key.split(".")[1]: t for key, t in state.items() if key.startswith(f"{prefix}.")}

    sae_settings = {"hook": "x", "target_hook": recipe.target_hook, "activation": activation}
    sae = hs.SAE.from_weights(**get_substate("sae"), **sae_settings, subtract_b_dec=False)
    return Normalizer(**get_substate("normalizer")).to_raw(sae).requires_grad_(False)


@pytest.mark.parametrize("is_transcoder", [False, True])
def test_first_latents_regress_target_on_principal_components(is_transcoder):
    x = make_activations()
    y = (x @ randn(32, 20, seed=2)).tanh() if is_transcoder else x
    sae = make_initial_sae(hs.TopK(8), x, y)
    actual = sae.pre_activations(x)[:, :8].relu() @ sae.W_dec[:8]

    x, y = (t.double() - t.double().mean(0) for t in (x, y))
    projections = x @ torch.linalg.svd(x, full_matrices=False).Vh[:4].T
    expected = projections @ torch.linalg.lstsq(projections, y).solution
    torch.testing.assert_close(actual.double(), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(sae.W_dec.norm(dim=1), torch.ones(256))


@pytest.mark.parametrize("activation_type", ACTIVATION_TYPES)
def test_initial_sae_has_target_l0_and_dense_latents_except_for_relu(activation_type):
    x = make_activations()
    density = (make_initial_sae(activation_type(8), x, x).encode(x) > 0).float().mean(0)
    assert density.sum() == pytest.approx(8, rel=0.2)
    assert (density > 0.2).sum() == (0 if activation_type is hs.ReLU else 8)


@pytest.mark.parametrize("plane", [torch.eye(2, 32), randn(2, 32, seed=1)])
def test_zero_variance_directions_get_no_latents(plane):
    x = randn(4096, 2) @ plane
    sae = make_initial_sae(hs.TopK(8), x, x)
    torch.testing.assert_close(sae.W_dec.norm(dim=1), torch.ones(256))
    perturbed = x + 1e-4 * randn(4096, 32, seed=2)
    assert (sae.pre_activations(perturbed) - sae.pre_activations(x)).abs().max() < 0.01

"""The step's gradients against the papers' equations, written out dense in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import make_random_sae, randn

import hooked_sae as hs
from hooked_sae.ops import EncoderMode, backend, reference
from hooked_sae.ops.adam import update_rows
from hooked_sae.training.decoder_constraints import (
    compute_summed_norms,
    project_gradient,
    restore_norms,
)
from hooked_sae.training.gradient import GradientComputer

ACTIVATIONS = [hs.ReLU(l1=1), hs.TopK(5), hs.BatchTopK(5), hs.JumpReLU(5, 0.8), hs.Gated(5)]
REVIVALS = [None, hs.GhostGrads.published(), hs.AuxK(k=7), hs.GhostGrads(), hs.Resample()]
WEIGHT, D, WIDTH = 0.7, 16, 96


class Heaviside(torch.autograd.Function):
    """H(z - t), times z if `jump`, with the JumpReLU paper's pseudo-derivatives."""

    @staticmethod
    def forward(ctx, z, t, width, jump):
        ctx.saved = z, t, width, jump
        return (z > t).double() * (z if jump else 1)

    @staticmethod
    def backward(ctx, grad):
        z, t, width, jump = ctx.saved
        kernel = (((z - t) / width).abs() < 0.5) & (z > 0)
        to_t = -(t if jump else torch.ones_like(t)) / width * kernel * grad
        return (z > t) * grad * jump, to_t.sum(0), None, None


def compute_dense_ghost_loss(z, W_dec, r, weight=1, lift=0, detach_norm=True):
    u = z.exp() @ W_dec
    gain = (r.norm(dim=1) / (2 * u.norm(dim=1)))[:, None]
    g = u * (gain.detach() if detach_norm else gain)
    errors = ((g - r) ** 2).sum(1)
    M, lift_term = errors.mean(), (errors.detach() * z.logsumexp(1)).mean()
    return weight * (M - lift * lift_term) * ((r**2).sum(1).mean() / M).detach()


def compute_dense_gradients(sae, x, y, revival, dead, prefixes=()):
    p = {name: t.detach().clone().requires_grad_() for name, t in sae.tensors().items()}
    leaves = dict(p)
    if sae.is_crosscoder:  # Decoders are free, and a latent is weighted by the sum of their norms.
        norms = sum(D_s.norm(dim=1, keepdim=True) for D_s in p["W_dec"].split(sae.widths, 1))
        p["W_dec"] = p["W_dec"] / norms * len(sae.widths) ** 0.5
    offset = p["b_dec"] + (x @ p["W_skip"] if "W_skip" in p else 0)
    z, extra = x @ p["W_enc"] + p["b_enc"], 0
    s = (4 / torch.maximum(x.square().mean(1), y.square().mean(1)).sqrt()).clamp(max=1)[:, None]

    def compute_mean(terms):
        return (s**2 * terms).sum(1).mean()

    match sae.activation:
        case hs.ReLU():
            f = z.relu()
            extra = WEIGHT * compute_mean(f)
        case hs.TopK(k=k):
            f = z.relu() * (z >= z.topk(k).values[:, -1:])
        case hs.BatchTopK(k=k):
            f = z.relu() * (z >= z.flatten().topk(k * len(z)).values[-1])
        case hs.JumpReLU(bandwidth=bandwidth):
            arguments = z, p["threshold"], bandwidth * p["threshold"].mean().item()
            f = Heaviside.apply(*arguments, True)
            extra = WEIGHT * Heaviside.apply(*arguments, False).sum(1).mean()
        case hs.Gated():
            f = (z > 0) * (p["r_mag"].exp() * z + p["b_mag"]).relu()
            frozen = z.relu() @ p["W_dec"].detach() + offset.detach()
            extra = WEIGHT * compute_mean(z.relu()) + compute_mean((frozen - y) ** 2)
    outputs = [f[:, :n] @ p["W_dec"][:n] + offset for n in (*prefixes, WIDTH)]
    loss = extra + sum(compute_mean((y - output) ** 2) for output in outputs) / len(outputs)
    r, z = s * (y - outputs[-1]).detach(), (s * x @ p["W_enc"] + p["b_enc"])[:, dead]
    if isinstance(revival, hs.GhostGrads):
        fraction = dead.double().mean() if revival.by_dead_fraction else 1
        form = revival.weight * fraction, revival.lift, revival.detach_norm
        loss = loss + compute_dense_ghost_loss(z, p["W_dec"][dead], r, *form)
    if isinstance(revival, hs.AuxK):
        values = torch.where((z > 0).any(1, keepdim=True), z.relu(), F.softplus(z))
        auxiliary_output = values * (z >= z.topk(revival.k).values[:, -1:]) @ p["W_dec"][dead]
        loss = loss + ((auxiliary_output - r) ** 2).sum(1).mean() / 32
    loss.backward()
    return {name: t.grad for name, t in leaves.items() if t.grad is not None}


def build_case(activation, outlier=1, **settings):
    sae = make_random_sae(
        activation, D, WIDTH, dtype=torch.float64, subtract_b_dec=False, **settings
    )
    sae.b_enc.data[::6] -= 5
    x = randn(50, D, seed=7).double()
    x[3] *= outlier
    return sae, x, torch.arange(WIDTH) % 3 == 0


def compute_gradients(sae, x, y, revival, dead, sparse=True, capacity=None, **options):
    # The list is stale, as between two synchronizations: it includes latents that are active again.
    dead_indices = (dead | (torch.arange(sae.d_sae) < 5)).nonzero()[:, 0]
    mode = EncoderMode(x.dtype, sparse, capacity=capacity)
    grads = GradientComputer(sae, revival, **options)(
        x, y, mode, x.new_tensor(WEIGHT), dead_indices, dead
    ).grads
    return grads | {"W_enc": grads["W_enc"].T}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("revival", REVIVALS, ids=str)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("micro_batch", [50, 16])
def test_gradients_match_dense_autograd(activation, revival, sparse, micro_batch):
    sae, x, dead = build_case(activation, outlier=9)
    actual = compute_gradients(sae, x, x, revival, dead, sparse=sparse, micro_batch=micro_batch)
    torch.testing.assert_close(
        actual, compute_dense_gradients(sae, x, x, revival, dead), rtol=1e-9, atol=1e-12
    )


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_matryoshka_transcoder_with_a_skip(activation, sparse):
    output_weights = {
        "W_dec": F.normalize(randn(WIDTH, 9)),
        "b_dec": randn(9),
        "W_skip": randn(D, 9),
    }
    sae, x, dead = build_case(activation, outlier=9, target_hook="out", **output_weights)
    y, revival = randn(50, 9, seed=3).double(), REVIVALS[1]
    actual = compute_gradients(sae, x, y, revival, dead, sparse=sparse, prefixes=(10, 40))
    expected = compute_dense_gradients(sae, x, y, revival, dead, (10, 40))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("revival", REVIVALS[:4], ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_crosscoders_gradients_match_dense_autograd(activation, revival, sparse):
    widths = [3, 5, 8]
    sae, x, dead = build_case(activation, outlier=9, hook=["a", "b", "c"], widths=widths)
    W_dec, norms = sae.W_dec.detach(), x.new_ones(WIDTH, 1)
    restore_norms(W_dec, norms, widths, torch.tensor(True))
    torch.testing.assert_close(sae.decoder_norms.sum(1), x.new_full([WIDTH], 3**0.5))
    actual = compute_gradients(sae, x, x, revival, dead, sparse=sparse)
    project_gradient(W_dec, actual["W_dec"], norms, widths)
    torch.testing.assert_close(
        actual, compute_dense_gradients(sae, x, x, revival, dead), rtol=1e-9, atol=1e-12
    )


def test_summed_norm_constraint_equals_plain_constraint_for_one_source():
    W, grad = randn(WIDTH, D).double(), randn(WIDTH, D, seed=1).double()
    norms, results = compute_summed_norms(W, [D]), []
    step, lr, is_enabled = torch.tensor(1.0), torch.tensor(0.1), torch.tensor(True)
    for is_summed in (False, True):
        tensors = [W.clone(), grad.clone(), torch.zeros_like(W), torch.zeros_like(W)]
        if is_summed:
            project_gradient(*tensors[:2], norms, [D])
        update_rows(*tensors, None if is_summed else norms, None, step, lr, is_enabled)
        if is_summed:
            restore_norms(tensors[0], norms, [D], is_enabled)
        results.append(tensors)
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("revival", REVIVALS[1:4], ids=str)
def test_revival_gradient_reaches_only_dead_latents(activation, revival):
    sae, x, dead = build_case(activation)
    sae.b_enc.data[dead] = 0
    with_revival, without_revival = (compute_gradients(sae, x, x, r, dead) for r in (revival, None))
    added = {name: with_revival[name] - without_revival[name] for name in with_revival}
    for rows in (added.pop("W_enc").T, added.pop("W_dec"), added.pop("b_enc")[:, None]):
        assert not rows[~dead].any()
        assert rows[dead].any(1).all()
    assert not any(grad.any() for grad in added.values())


def test_the_published_ghost_pushes_dead_scores_down_and_the_default_up():
    sae, x, dead = build_case(hs.TopK(5))
    without_revival = compute_gradients(sae, x, x, None, dead)["b_enc"].sum()
    forms = [hs.GhostGrads.published(), hs.GhostGrads(lift=0), hs.GhostGrads()]
    down, level, up = (
        compute_gradients(sae, x, x, form, dead)["b_enc"].sum() - without_revival for form in forms
    )
    assert down > 1
    assert level.abs() < 1e-9
    assert up < -0.1


def test_auxk_moves_latents_whose_scores_are_never_positive():
    sae, x, _ = build_case(hs.ReLU(l1=1))
    dead = torch.arange(WIDTH) % 6 == 0
    assert (sae.pre_activations(x)[:, dead] < 0).all()
    assert compute_gradients(sae, x, x, hs.AuxK(), dead)["W_enc"][:, dead].any(0).all()


def test_revival_adds_nothing_when_no_listed_latent_is_dead():
    sae, x, dead = build_case(hs.TopK(5))
    with_revival, without_revival = (
        compute_gradients(sae, x, x, r, dead & False) for r in (REVIVALS[1], None)
    )
    torch.testing.assert_close(with_revival, without_revival, rtol=0, atol=0)


@pytest.mark.parametrize("bias", [-100, -20, -3, 0, 80])
@pytest.mark.parametrize("d", [8, 512])
def test_ghost_loss_in_float32_has_full_strength_at_any_depth(bias, d):
    sae, x, dead = make_random_sae(d=d), randn(4, 10, d), torch.arange(96) % 4 == 0
    sae.b_enc.data[dead] = bias
    loss = hs.ghost_loss(sae, x, dead)
    loss.backward()

    double_sae, x = sae.replace().double(), x.flatten(0, 1).double()
    r = (x - double_sae(x)).detach()
    z = (x - double_sae.b_dec.detach()) @ double_sae.W_enc[:, dead] + double_sae.b_enc[dead]
    compute_dense_ghost_loss(z, double_sae.W_dec[dead], r).backward()
    assert loss.item() == pytest.approx((r**2).sum(1).mean().item(), rel=1e-5)
    assert sae.b_dec.grad is None
    for name in ("W_enc", "b_enc", "W_dec"):
        actual, expected = (getattr(s, name).grad for s in (sae, double_sae))
        assert (actual - expected).norm() < 1e-4 * expected.norm()
        assert not (actual.T if name == "W_enc" else actual)[~dead].any()


def test_ghost_loss_is_zero_without_dead_latents_or_without_a_residual():
    sae, none_dead = make_random_sae(), torch.zeros(96, dtype=torch.bool)
    sae.b_enc.data[:] = -50
    for x, dead in [(randn(5, 32), none_dead), (sae.b_dec.detach()[None], ~none_dead)]:
        loss = hs.ghost_loss(sae, x, dead)
        loss.backward()
        assert loss == 0
        assert not sae.b_enc.grad.any()
    with pytest.raises(ValueError, match="boolean"):
        hs.ghost_loss(sae, randn(5, 32), torch.tensor([1, 2]))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("capacity", [None, 50 * WIDTH])
@pytest.mark.parametrize("prefixes", [(), (10, 40)])
def test_static_gradients_match_dense_autograd(activation, capacity, prefixes, monkeypatch):
    sae, x, dead = build_case(activation, outlier=9)
    sae.b_enc.data -= 0.5  # Some tokens have fewer than k positive scores.
    expected = compute_dense_gradients(sae, x, x, hs.GhostGrads(), dead, prefixes)
    monkeypatch.setattr(backend, "cpu", reference)
    actual = compute_gradients(
        sae, x, x, hs.GhostGrads(), dead, capacity=capacity, prefixes=prefixes
    )
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import randn

from hooked_sae.models.fast_model import FrozenLinear
from hooked_sae.ops import EncoderMode, backend, get_backend, reference, use_tf32_matmuls
from hooked_sae.ops.cpu import selection
from hooked_sae.ops.indices import Entries
from hooked_sae.ops.pattern import SparsityPattern


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("is_static", [False, True])
def test_selection_is_exact_for_any_shape_and_dtype(seed, is_static):
    rng = random.Random(seed)
    tokens, width = rng.randint(1, 40), rng.choice([1, 7, 64, 96, 1000, 4096, 2**16 + 3])
    dtype = rng.choice([torch.bfloat16, torch.float32, torch.float64])
    z = (randn(tokens, width, seed=seed) + rng.uniform(-4, 1)).to(dtype)
    k = rng.randint(1, min(width, 70))

    module = reference if is_static else selection
    if not is_static:
        z = z.cpu()

    def to_dense(entries):
        rows, columns, values = (tensor[entries.values != 0] for tensor in entries)
        assert torch.equal(rows, rows.sort().values)
        return torch.zeros_like(z).index_put((rows, columns), values.to(dtype), accumulate=True)

    top = to_dense(module.select_top_k(z, k))
    assert torch.equal(top[top > 0], z[top > 0])
    assert torch.equal(top.topk(k).values, z.topk(k).values.relu())
    assert (top > 0).sum(1).max() <= k
    positive = module.select_positive(z, z.numel())[0] if is_static else module.select_positive(z)
    assert torch.equal(to_dense(positive), z.relu())


SELECTIONS = {
    "top": lambda scores: scores.top(3),
    "batch_top without a guess": lambda scores: scores.batch_top(3, torch.tensor(0.0)),
    "batch_top with a low guess": lambda scores: scores.batch_top(3, torch.tensor(0.5)),
    "batch_top with a high guess": lambda scores: scores.batch_top(3, torch.tensor(1000.0)),
    "batch_top of most": lambda scores: scores.batch_top(40, torch.tensor(0.0)),
    "batch_top of all": lambda scores: scores.batch_top(50, torch.tensor(0.0)),
    "above zero": lambda scores: scores.above(),
    "above a threshold": lambda scores: scores.above(torch.linspace(0, 4, 50).double()),
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("block_count", [1, 3])
@pytest.mark.parametrize("mode", ["default", "static", "fixed capacity", "limited k"])
def test_sparse_selection_equals_dense(select, block_count, mode, monkeypatch):
    x, W, b = randn(700, 8).double(), randn(50, 8, seed=1).double(), randn(50, seed=2).double()
    if mode != "default":
        monkeypatch.setattr(backend, "cpu", reference)
    monkeypatch.setattr(get_backend(x.device), "SCORES_PER_BLOCK", 1 if block_count > 1 else 2**22)
    k_limit = torch.tensor(2) if mode == "limited k" else None
    mode = EncoderMode(x.dtype, True, k_limit, 30_000 if mode == "fixed capacity" else None)
    actual, expected = (select(m.build_scores(x, W, b)) for m in (mode, mode.to_dense()))
    assert expected.values.any()
    torch.testing.assert_close(actual.to_dense(), expected.to_dense())
    torch.testing.assert_close(actual.decode(W), expected.decode(W))
    torch.testing.assert_close(actual.to_entries(), expected.to_entries())
    assert torch.equal(actual.count_by_token(), expected.count_by_token())
    assert torch.equal(actual.count_by_latent(), expected.count_by_latent())


@pytest.mark.parametrize("block_count", [1, 3])
def test_a_capacity_that_is_too_small_is_reported(block_count, monkeypatch):
    monkeypatch.setattr(backend, "cpu", reference)
    x, W, b = randn(700, 8), randn(50, 8, seed=1), randn(50, seed=2)
    monkeypatch.setattr(get_backend(x.device), "SCORES_PER_BLOCK", 1 if block_count > 1 else 2**22)
    scores = EncoderMode(capacity=100).build_scores(x, W, b)
    assert len(scores.above().values) == 100
    assert scores.selected_count == (F.linear(x, W, b) > 0).sum()


def test_nothing_selected_decodes_to_zero_with_zero_gradient():
    W = randn(16, 4).requires_grad_()
    latents = EncoderMode().build_scores(randn(5, 4), W, torch.full((16,), -99.0)).above()
    output = latents.decode(W)
    output.sum().backward()
    assert not output.any()
    assert not W.grad.any()


@pytest.mark.parametrize("d", [8, 1000])
def test_sparse_products_match_dense_ones_however_large(d):
    X, W, z = randn(40, d), randn(9000, d, seed=1), randn(40, 9000, seed=2)
    z[:, 1000:3000] = 0
    rows, columns = (z > 2).nonzero(as_tuple=True)
    pattern, selected = (
        SparsityPattern(Entries(rows, columns, z[rows, columns]), (40, 9000)),
        (z * (z > 2)).double(),
    )
    for actual, expected in [
        (pattern.compute_spmm(z[rows, columns], W), selected @ W.double()),
        (pattern.compute_transposed_spmm(z[rows, columns], X), selected.T @ X.double()),
        (pattern.compute_sddmm(X, W), (X.double() @ W.double().T)[rows, columns]),
    ]:
        torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("gelu", [None, "none", "tanh"])
def test_a_frozen_layer_matches_float64(dtype, tolerance, gelu):
    x, W, b = randn(3, 5, 24), randn(24, 40, seed=1).T, randn(40, seed=2)
    expected = F.linear(x.double(), W.double(), b.double())
    expected = F.gelu(expected, approximate=gelu) if gelu else expected
    layer = FrozenLinear(SimpleNamespace(weight=W, bias=b), dtype)
    layer.gelu = gelu
    assert (layer(x) - expected).abs().max() < tolerance


def test_tf32_is_switched_back_whatever_happens():
    before = torch.backends.cuda.matmul.fp32_precision
    with pytest.raises(ZeroDivisionError), use_tf32_matmuls(True):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        raise ZeroDivisionError
    assert torch.backends.cuda.matmul.fp32_precision == before
    assert not torch.backends.cuda.matmul.allow_tf32

"""Each Triton kernel against its torch reference: on a GPU, or in Triton's interpreter."""

import os
import random

import pytest
import support
import torch
from support import randn

import hooked_sae as hs
from hooked_sae.ops import backend, reference, scores
from hooked_sae.ops.indices import CSRIndices

if support.DEVICE.type != "cuda" and not os.environ.get("TRITON_INTERPRET"):
    pytest.skip("test_triton.py runs these in the interpreter", allow_module_level=True)

from hooked_sae.ops import triton as kernels

DTYPES = [torch.bfloat16, torch.float32]
ROW_COUNT = 300 if support.DEVICE.type == "cuda" else 5


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def make_scores(width, dtype):
    """Row 0 is empty, row 1 is all positive, row 2 is all ties, and the others have many ties."""
    z = (randn(ROW_COUNT, width, seed=width) * 8).round() / 8 - 1
    z[0], z[1], z[2] = -z[0].abs(), randn(width).abs() + 0.1, 1.25
    return z.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "k"), [(1, 1), (7, 7), (1001, 5), (2**16 + 3, 3)])
def test_top_k_equals_reference(width, k, dtype):
    z = make_scores(width, dtype)
    limit = torch.tensor(3) if k == 5 else None
    assert_equal(kernels.select_top_k.kernel(z, k, limit), reference.select_top_k(z, k, limit))


@pytest.mark.parametrize("width", [3, 1001, 4100])
@pytest.mark.parametrize("lower_bound", [0.0, 1.0, 99.0])
@pytest.mark.parametrize("fraction", [0.01, 0.25, 1])
def test_batch_top_k_equals_reference(width, lower_bound, fraction):
    z = make_scores(width, torch.bfloat16)
    count = max(1, int(fraction * z.numel()))
    arguments = z, min(count + 7, z.numel()), torch.tensor(count), torch.tensor(lower_bound)
    actual = kernels.select_batch_top_k.kernel(*arguments)
    assert_equal(actual, reference.select_batch_top_k(*arguments))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [3, 2049])
@pytest.mark.parametrize("fraction", [0.1, 1.5])
def test_select_positive_equals_reference(width, fraction, dtype):
    z = make_scores(width, dtype)
    capacity = int(fraction * z.numel())
    actual = kernels.select_positive.kernel(z, capacity)
    assert_equal(actual, reference.select_positive(z, capacity))


@pytest.mark.parametrize("seed", range(4))
def test_sparse_matmuls_equal_float64_reference(seed):
    rng, width = random.Random(seed), [1, 33, 300, 128][seed]
    lengths = [rng.choice([0, 0, 1, 9, 63, 64, 65, 128]) for _ in range(ROW_COUNT)]
    lengths.insert(rng.randrange(ROW_COUNT), 1500)
    row_count, padding_count = len(lengths), [0, 200, 1, 64][seed]
    rows = torch.arange(row_count + 1).repeat_interleave(torch.tensor([*lengths, padding_count]))
    columns = torch.tensor([rng.randrange(40) if row < row_count else 40 for row in rows.tolist()])
    csr = CSRIndices(rows, columns, reference.compute_offsets(rows, row_count))
    values, left, right = (
        randn(len(rows)),
        randn(row_count, width, seed=1),
        randn(40, width, seed=2),
    )
    for name, operands in [
        ("compute_spmm", (values, right)),
        ("compute_sddmm", (left, right)),
        ("sum_rows", (values,)),
    ]:
        actual = getattr(kernels, name).kernel(csr, *operands)
        expected = getattr(reference, name)(csr, *(operand.double() for operand in operands))
        torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("width", "has_norms"), [(1, False), (33, True), (2500, True), (2500, False)]
)
@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize("step", [1.0, 5000.0])
def test_update_equals_reference(width, has_norms, is_enabled, step):
    weight, grad, exp_avg, exp_avg_sq = (randn(ROW_COUNT, width, seed=seed) for seed in range(4))
    grad[0] = 0
    norms = weight.norm(dim=1, keepdim=True) if has_norms else None
    row_lr_scale = torch.linspace(1, 25, ROW_COUNT) if step == 1 else None
    scalars = [torch.tensor(value) for value in (step, 0.01, is_enabled)]
    results = []
    for update in (kernels.update_rows.kernel, reference.update_rows):
        tensors = [weight.clone(), grad.clone(), exp_avg.clone(), exp_avg_sq.abs() + 0.01]
        update(*tensors, norms, row_lr_scale, *scalars)
        assert torch.equal(tensors[0], weight) != is_enabled
        results.append([tensors[0], *tensors[2:]])
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("activation", [hs.TopK(2), hs.BatchTopK(2), hs.JumpReLU(2)], ids=str)
def test_a_run_through_the_kernels_matches_the_reference(activation, monkeypatch, caplog):
    monkeypatch.setitem(scores.MAX_SPARSE_DENSITY, support.DEVICE.type, 1)
    recipe, x = hs.Recipe("x", 16, activation, dead_after=8, lr=0.003), randn(400, 8)
    precision = "bfloat16" if activation.whole_batch else "float32"
    monkeypatch.setattr("hooked_sae.training.sae_trainer.SYNC_INTERVAL", 2)
    weights = []
    for module in (kernels, reference):
        monkeypatch.setattr(backend, "_load_cuda_backend", lambda module=module: module)
        if x.is_cpu:
            monkeypatch.setattr(backend, "cpu", module)
        run = hs.train(
            None, x, recipe, tokens=32, batch_size=4, precision=precision, **support.FAST_SETTINGS
        )
        assert run.history["revival_ratio"].iloc[-1] > 0
        weights.append(run.sae.tensors())
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    assert not caplog.records

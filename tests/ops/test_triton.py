"""What can be checked of the Triton backend without a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import randn

from hooked_sae.ops import reference
from hooked_sae.ops.indices import CSRIndices

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.cpu

from triton.backends.compiler import GPUTarget  # noqa: E402

from hooked_sae.ops.triton import adam, matmuls, selection  # noqa: E402
from hooked_sae.ops.triton.verification import VerifiedKernel, VerifiedUpdate  # noqa: E402


def test_every_kernel_equals_its_reference_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "--tb=short", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, Path(__file__).with_name("test_kernels.py")],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTEST_ADDOPTS": "", "TRITON_INTERPRET": "1"},
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, monkeypatch):
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    compiled, run = set(), triton.JITFunction.run

    def compile_without_launch(kernel, *arguments, warmup, **options):
        assert run(kernel, *arguments, warmup=True, **options).asm["cubin"]
        compiled.add(kernel.__name__)

    monkeypatch.setattr(triton.JITFunction, "run", compile_without_launch)
    count, scalar, matrix = torch.tensor(8), torch.tensor(1.0), randn(64, 768)
    for dtype in (torch.bfloat16, torch.float32):
        z = randn(2, 12288).to(dtype)
        selection.select_top_k(z, 32, count if dtype == torch.bfloat16 else None)
        selection.select_positive(z, 64)
    selection.select_batch_top_k(z.bfloat16(), 64, count, scalar)
    csr = CSRIndices(*(torch.arange(65) for _ in range(3)))
    matmuls.compute_spmm(csr, randn(65), matrix)
    matmuls.compute_sddmm(csr, matrix, matrix)
    matmuls.sum_rows(csr, randn(65))
    for per_row in ([None, None], [randn(64, 1), randn(64)]):
        adam.update_rows(*[matrix] * 4, *per_row, scalar, scalar, torch.tensor(True))
    assert len(compiled) == 10


def raise_compilation_error(*arguments):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (raise_compilation_error, "no C compiler"),
        (lambda z, k: reference.select_top_k(z.flip(1), k), "differs from the reference"),
        (lambda z, k: reference.select_top_k(z * 2, k), "differs from the reference"),
    ],
)
def test_a_faulty_kernel_falls_back_with_one_warning(kernel, reason, caplog):
    select, z = VerifiedKernel(kernel, reference.select_top_k), randn(4, 50)
    for _ in range(10):
        torch.testing.assert_close(select(z, 3), reference.select_top_k(z, 3))
    (record,) = caplog.records
    assert reason in record.message and "select_top_k" in record.message


def test_a_faulty_update_never_reaches_the_weights(caplog):
    def update_too_far(*arguments):
        reference.update_rows(*arguments[:-2], arguments[-2] * 1.1, arguments[-1])

    results = []
    for update in (VerifiedUpdate(update_too_far, reference.update_rows), reference.update_rows):
        tensors = [randn(4, 8, seed=seed).abs() for seed in range(4)]
        update(*tensors, None, None, *map(torch.tensor, (1.0, 1e-4, True)))
        results.append(tensors)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert "update_rows" in caplog.text

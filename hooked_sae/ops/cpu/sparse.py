"""Sparse indices and matmuls on the CPU, where cache misses dominate the cost."""

import warnings
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from hooked_sae.ops.indices import CSRIndices


def sort_indices(indices: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    if bound > 2**16:
        order = indices.argsort(stable=True)
    else:  # NumPy's radix sort on 16 bits is many times faster than torch's sort.
        order = torch.from_numpy(indices.numpy().astype("uint16").argsort(kind="stable"))
    return indices.index_select(0, order), order


def compute_offsets(rows: Tensor, row_count: int) -> Tensor:
    return F.pad(rows.bincount(minlength=row_count).cumsum(0), (1, 0))


def compute_spmm(csr: CSRIndices, values: Tensor, dense: Tensor) -> Tensor:
    _, columns, offsets = csr
    return F.embedding_bag(
        columns, dense, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )


def compute_sddmm(csr: CSRIndices, left: Tensor, right: Tensor) -> Tensor:
    _suppress_beta_warning()
    zeros, shape = left.new_zeros(len(csr.columns)), (len(left), len(right))
    mask = torch.sparse_csr_tensor(csr.offsets, csr.columns, zeros, shape, check_invariants=False)
    return torch.sparse.sampled_addmm(mask, left, right.T).values()


@cache
def _suppress_beta_warning() -> None:
    """Torch warns once per process that CSR tensors are in beta, which a user cannot act on."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1).to_sparse_csr()


def sum_rows(csr: CSRIndices, values: Tensor) -> Tensor:
    return values.new_zeros(len(csr.offsets) - 1).scatter_add_(0, csr.rows, values)

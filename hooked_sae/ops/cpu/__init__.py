"""The CPU backend. Reading a tensor is free there, so shapes follow the data without padding."""

from hooked_sae.ops.adam import CPU_CACHE_FLOATS, update_rows
from hooked_sae.ops.cpu.sparse import (
    compute_offsets,
    compute_sddmm,
    compute_spmm,
    sort_indices,
    sum_rows,
)

__all__ = [
    "CACHE_FLOATS",
    "IS_STATIC",
    "SCORES_PER_BLOCK",
    "compute_offsets",
    "compute_sddmm",
    "compute_spmm",
    "sort_indices",
    "sum_rows",
    "update_rows",
]

IS_STATIC = False
SCORES_PER_BLOCK = 2**22
CACHE_FLOATS = CPU_CACHE_FLOATS

"""Sparse matmul kernels. Every sum has a fixed order, so results are deterministic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hooked_sae.ops.indices import CSRIndices

CHUNK_SIZE = 64
"""A dense latent has thousands of entries where the mean is ten. So that no program iterates over
them all, each aligned chunk of entries that lies within one row is summed beforehand."""
SPMM_OPTIONS = {"ENTRIES": 8, "BLOCK": 256, "num_warps": 1}
SDDMM_OPTIONS = {"ENTRIES": 8, "BLOCK": 128, "num_warps": 1}


@triton.jit
def _sum_entries(
    columns: tl.tensor, values: tl.tensor, dense: tl.tensor, start: tl.tensor, end: tl.tensor,
    feature: tl.tensor, WIDTH: tl.constexpr, ENTRIES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sum the rows of `dense` that the entries index. Without `columns`, sum its rows in order."""
    total = tl.zeros(feature.shape, tl.float32)
    while start < end:
        entry = start + tl.arange(0, ENTRIES)[:, None]
        mask = (entry < end) & (feature < WIDTH)[None, :]
        if columns is None:
            terms = tl.load(dense + entry * WIDTH + feature[None, :], mask, 0)
        else:
            column = tl.load(columns + entry, entry < end, 0)
            terms = tl.load(dense + column * WIDTH + feature[None, :], mask, 0)
            terms *= tl.load(values + entry, entry < end, 0)
        total += tl.sum(terms, 0)
        start += ENTRIES
    return total


@triton.jit(do_not_specialize=["row_count"])
def _sum_chunks(
    rows: tl.tensor, columns: tl.tensor, values: tl.tensor, dense: tl.tensor, chunk_sums: tl.tensor,
    row_count: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr, ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    chunk = tl.program_id(0).to(tl.int64)
    feature, start = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), chunk * CHUNK
    row = tl.load(rows + start)
    if (row == tl.load(rows + start + CHUNK - 1)) & (row < row_count):
        total = _sum_entries(columns, values, dense, start, start + CHUNK, feature, WIDTH, ENTRIES)
        tl.store(chunk_sums + chunk * WIDTH + feature, total, feature < WIDTH)


@triton.jit
def _multiply_rows(
    offsets: tl.tensor, columns: tl.tensor, values: tl.tensor, dense: tl.tensor,
    chunk_sums: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    ENTRIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    feature = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    first, last = (start + CHUNK - 1) // CHUNK, end // CHUNK
    has_chunks = first < last
    head_end = tl.where(has_chunks, first * CHUNK, end)
    total = _sum_entries(columns, values, dense, start, head_end, feature, WIDTH, ENTRIES)
    if has_chunks:
        total += _sum_entries(None, None, chunk_sums, first, last, feature, WIDTH, ENTRIES)
        total += _sum_entries(columns, values, dense, last * CHUNK, end, feature, WIDTH, ENTRIES)
    tl.store(output + row * WIDTH + feature, total, feature < WIDTH)


def _fit_block(options: dict[str, int], width: int) -> dict[str, int]:
    return options | {"BLOCK": min(options["BLOCK"], triton.next_power_of_2(width))}


def compute_spmm(csr: CSRIndices, values: Tensor, dense: Tensor) -> Tensor:
    row_count, chunk_count, width = len(csr.offsets) - 1, len(values) // CHUNK_SIZE, dense.shape[1]
    options = _fit_block(SPMM_OPTIONS, width)
    block_count = triton.cdiv(width, options["BLOCK"])
    chunk_sums, output = dense.new_empty(chunk_count + 1, width), dense.new_empty(row_count, width)
    operands = (csr.columns, values, dense, chunk_sums)
    _sum_chunks[(chunk_count, block_count)](
        csr.rows, *operands, row_count, width, CHUNK_SIZE, **options
    )
    _multiply_rows[(row_count, block_count)](
        csr.offsets, *operands, output, width, CHUNK_SIZE, **options
    )
    return output


@triton.jit(do_not_specialize=["entry_count", "row_count"])
def _multiply_sampled(
    rows: tl.tensor, columns: tl.tensor, left: tl.tensor, right: tl.tensor, output: tl.tensor,
    entry_count: tl.tensor, row_count: tl.tensor, WIDTH: tl.constexpr, ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    row = tl.load(rows + entry, entry < entry_count, row_count)[:, None]
    column = tl.load(columns + entry, entry < entry_count, 0)[:, None]
    total = tl.zeros([ENTRIES, BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        feature = start + tl.arange(0, BLOCK)[None, :]
        mask = (row < row_count) & (feature < WIDTH)
        factor = tl.load(left + row * WIDTH + feature, mask, 0)
        total += factor * tl.load(right + column * WIDTH + feature, mask, 0)
    tl.store(output + entry, tl.sum(total, 1), entry < entry_count)


def compute_sddmm(csr: CSRIndices, left: Tensor, right: Tensor) -> Tensor:
    entry_count, (row_count, width) = len(csr.rows), left.shape
    output, options = left.new_empty(entry_count), _fit_block(SDDMM_OPTIONS, width)
    _multiply_sampled[(triton.cdiv(entry_count, options["ENTRIES"]),)](
        csr.rows, csr.columns, left, right, output, entry_count, row_count, width, **options
    )
    return output


@triton.jit
def _sum_rows(
    offsets: tl.tensor, values: tl.tensor, output: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    total = tl.zeros([BLOCK], tl.float32)
    while start < end:
        entry = start + tl.arange(0, BLOCK)
        total += tl.load(values + entry, entry < end, 0)
        start += BLOCK
    tl.store(output + row, tl.sum(total))


def sum_rows(csr: CSRIndices, values: Tensor) -> Tensor:
    output = torch.empty(len(csr.offsets) - 1, device=values.device, dtype=values.dtype)
    _sum_rows[(len(output),)](csr.offsets, values.contiguous(), output, 256, num_warps=1)
    return output

"""Selection kernels. They compare *keys*: the bit patterns of float32 scores, as int32.

Positive floats are ordered like their keys, and negative floats have negative keys.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hooked_sae.ops.indices import Entries
from hooked_sae.ops.triton.verification import UnsupportedInputError

_MAX_CANDIDATE_COUNT = 2**13
"""A row's candidates are sorted in registers."""
_BIN_COUNT = 2**15
"""One per non-negative bfloat16 value."""
TOP_K_CANDIDATES_PER_WARP = 512
HISTOGRAM_OPTIONS = {"BLOCK": 4096, "num_warps": 4}
COUNT_OPTIONS = {"BLOCK": 2048, "num_warps": 4}
COMPACT_OPTIONS = {"BLOCK": 512, "num_warps": 1}


def _view_bits(z: Tensor) -> Tensor:
    return z.contiguous().view(torch.int16 if z.dtype == torch.bfloat16 else torch.int32)


@triton.jit
def _load_keys(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    bits = tl.load(pointers, mask, 0)
    return bits.to(tl.int32) << (32 - bits.dtype.primitive_bitwidth)


@triton.jit
def _pack_keys(keys: tl.tensor, columns: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Append the complement of the column, so that the lowest column wins a tie."""
    if SHIFT == 0:  # The low 16 bits of a bfloat16 key are free.
        packed = keys | (~columns & 0xFFFF)
    else:
        packed = (keys.to(tl.int64) << SHIFT) | (~columns & 0x7FFFFFFF)
    return packed


@triton.jit
def _unpack_keys(packed: tl.tensor, SHIFT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if SHIFT == 0:
        keys, columns = packed >> 16 << 16, ~packed & 0xFFFF
    else:
        keys, columns = (packed >> SHIFT).to(tl.int32), ~packed.to(tl.int32) & 0x7FFFFFFF
    return keys, columns


@triton.jit
def _select_top_k(
    z: tl.tensor, limit: tl.tensor, rows: tl.tensor, columns: tl.tensor, values: tl.tensor,
    WIDTH: tl.constexpr, K: tl.constexpr, PADDED_K: tl.constexpr, GROUP_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    z += row * WIDTH
    group = tl.arange(0, GROUP_COUNT)
    maxima = _pack_keys(_load_keys(z + group, group < WIDTH), group, SHIFT)
    for start in tl.static_range(GROUP_COUNT, WIDTH, GROUP_COUNT):
        keys = _load_keys(z + start + group, start + group < WIDTH)
        maxima = tl.maximum(maxima, _pack_keys(keys, start + group, SHIFT))

    # The k largest scores lie in the k groups with the largest maxima.
    _, best_columns = _unpack_keys(tl.topk(maxima, PADDED_K), SHIFT)
    members = tl.arange(0, GROUP_SIZE)[None, :] * GROUP_COUNT
    candidates = (best_columns % GROUP_COUNT)[:, None] + members
    packed = _pack_keys(_load_keys(z + candidates, candidates < WIDTH), candidates, SHIFT)
    packed = tl.topk(tl.reshape(packed, [PADDED_K * GROUP_SIZE]), PADDED_K)
    top_keys, top_columns = _unpack_keys(packed, SHIFT)

    rank = tl.arange(0, PADDED_K)
    is_selected = top_keys > 0
    if limit is not None:
        is_selected &= rank < tl.load(limit)
    tl.store(rows + row * K + rank, row, rank < K)
    tl.store(columns + row * K + rank, tl.where(is_selected, top_columns, 0), rank < K)
    tl.store(values + row * K + rank, tl.where(is_selected, top_keys, 0), rank < K)


def select_top_k(z: Tensor, k: int, limit: Tensor | None = None) -> Entries:
    row_count, width = z.shape
    padded_k = max(2, triton.next_power_of_2(k))
    group_count = max(padded_k, 2 ** round(math.log2(width * padded_k) / 2))
    group_size = triton.next_power_of_2(triton.cdiv(width, group_count))
    candidate_count = max(group_count, padded_k * group_size)
    if candidate_count > _MAX_CANDIDATE_COUNT:
        raise UnsupportedInputError
    rows, columns = (z.new_empty(row_count * k, dtype=torch.long) for _ in range(2))
    values = z.new_empty(row_count * k, dtype=torch.int32)
    shift = 0 if z.dtype == torch.bfloat16 and width <= 2**16 else 32
    _select_top_k[(row_count,)](
        _view_bits(z), limit, rows, columns, values,
        width, k, padded_k, group_count, group_size, shift,
        num_warps=min(max(candidate_count // TOP_K_CANDIDATES_PER_WARP, 1), 16),
    )  # fmt: skip
    return Entries(rows, columns, values.view(torch.float32))


@triton.jit
def _fill_histogram(
    z: tl.tensor, histogram: tl.tensor, count: tl.tensor, lower_bound: tl.tensor, size: tl.tensor,
    IS_FALLBACK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Count the bfloat16 scores from `lower_bound` up, with their total in bin 0.

    The fallback counts the other positive scores, but only if that total is under `count`.
    """
    bound = tl.maximum(tl.load(lower_bound).to(tl.int32, bitcast=True) >> 16, 1)
    is_needed = True
    if IS_FALLBACK:
        is_needed = tl.load(histogram) < tl.load(count)
    if is_needed:
        index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        bins = tl.load(z + index, index < size, 0).to(tl.int32)
        if IS_FALLBACK:
            is_counted = (bins > 0) & (bins < bound)
        else:
            is_counted = bins >= bound
            tl.atomic_add(histogram, tl.sum(is_counted.to(tl.int32)), sem="relaxed")
        tl.atomic_add(histogram + bins, 1, is_counted, sem="relaxed")


@triton.jit
def _find_cutoff(
    histogram: tl.tensor, count: tl.tensor, cutoff: tl.tensor, BIN_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store the key of the `count`-th largest score, or 0 if fewer are positive."""
    required, total, bin_index = tl.load(count), 0, 0
    for start in range(0, BIN_COUNT, BLOCK):
        bins = BIN_COUNT - 1 - start - tl.arange(0, BLOCK)
        counts = tl.load(histogram + bins, bins > 0, 0)
        is_under_cutoff = (bins > 0) & (total + tl.cumsum(counts, 0) >= required)
        bin_index += tl.sum(is_under_cutoff.to(tl.int32))
        total += tl.sum(counts)
    tl.store(cutoff, bin_index << 16)


@triton.jit(do_not_specialize=["row_count"])
def _count_by_row(
    z: tl.tensor, cutoff: tl.tensor, counts: tl.tensor, row_count: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store each row's count of keys above `cutoff`, and then each row's count of ties."""
    row, threshold = tl.program_id(0).to(tl.int64), tl.load(cutoff)
    greater, ties = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        keys = _load_keys(z + row * width + column, column < width)
        greater += (keys > threshold).to(tl.int32)
        ties += (keys == threshold).to(tl.int32)
    tl.store(counts + row, tl.sum(greater))
    tl.store(counts + row_count + row, tl.where(threshold > 0, tl.sum(ties), 0))


@triton.jit(do_not_specialize=["row_count", "capacity"])
def _compact_rows(
    z: tl.tensor, cutoff: tl.tensor, ends: tl.tensor, count: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, values: tl.tensor, row_count: tl.tensor, width: tl.tensor,
    capacity: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write the keys above `cutoff`, and the first ties up to `count`. `ends` is a prefix sum."""
    row, threshold = tl.program_id(0).to(tl.int64), tl.load(cutoff)
    greater_total = tl.load(ends + row_count - 1)
    greater_before = tl.load(ends + row - 1, row > 0, 0).to(tl.int32)
    ties_before = (tl.load(ends + row_count + row - 1) - greater_total).to(tl.int32)
    tie_quota = tl.where(threshold > 0, tl.load(count) - greater_total, 0).to(tl.int32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        keys = _load_keys(z + row * width + column, column < width)
        # One scan ranks both classes: greater keys in the low 16 bits, and ties in the high ones.
        flags = tl.where(keys > threshold, 1, tl.where(keys == threshold, 0x10000, 0))
        ranks, totals = tl.cumsum(flags, 0) - flags, tl.sum(flags)
        tie_rank = ties_before + (ranks >> 16)
        slot = greater_before + (ranks & 0xFFFF) + tl.minimum(tie_rank, tie_quota)
        is_selected = (flags == 1) | ((flags > 1) & (tie_rank < tie_quota))
        is_selected &= slot < capacity
        tl.store(rows + slot, row, is_selected)
        tl.store(columns + slot, column, is_selected)
        tl.store(values + slot, keys, is_selected)
        greater_before += totals & 0xFFFF
        ties_before += totals >> 16


def _compact(z: Tensor, cutoff: Tensor, count: Tensor, capacity: int) -> tuple[Entries, Tensor]:
    """Also return how many keys are above `cutoff`."""
    (row_count, width), bits = z.shape, _view_bits(z)
    counts = z.new_empty(2 * row_count, dtype=torch.long)
    _count_by_row[(row_count,)](bits, cutoff, counts, row_count, width, **COUNT_OPTIONS)
    ends = counts.cumsum(0)
    rows, columns = counts.new_full((capacity,), row_count), counts.new_zeros(capacity)
    values = z.new_zeros(capacity, dtype=torch.int32)
    _compact_rows[(row_count,)](
        bits, cutoff, ends, count, rows, columns, values, row_count, width, capacity,
        **COMPACT_OPTIONS,
    )  # fmt: skip
    return Entries(rows, columns, values.view(torch.float32)), ends[row_count - 1]


def select_batch_top_k(z: Tensor, capacity: int, count: Tensor, lower_bound: Tensor) -> Entries:
    if z.dtype != torch.bfloat16:
        raise UnsupportedInputError
    histogram, cutoff = (z.new_zeros(size, dtype=torch.int32) for size in (_BIN_COUNT, 1))
    launch = _fill_histogram[(triton.cdiv(z.numel(), HISTOGRAM_OPTIONS["BLOCK"]),)]
    arguments = (_view_bits(z), histogram, count, lower_bound.float(), z.numel())
    for is_fallback in (False, True):
        launch(*arguments, is_fallback, **HISTOGRAM_OPTIONS)
    _find_cutoff[(1,)](histogram, count, cutoff, _BIN_COUNT, 8192, num_warps=16)
    return _compact(z, cutoff, count, capacity)[0]


def select_positive(z: Tensor, capacity: int) -> tuple[Entries, Tensor]:
    zero = z.new_zeros((), dtype=torch.int32)
    return _compact(z, zero, zero, capacity)

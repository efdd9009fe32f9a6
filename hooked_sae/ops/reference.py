"""The torch reference of every kernel, and the backend of accelerators that have no Triton.

All shapes are static, all sums have a fixed order, and nothing synchronizes with the host.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.ops.adam import update_rows as update_rows
from hooked_sae.ops.indices import CSRIndices, Entries

IS_STATIC = True
SCORES_PER_BLOCK = 2**28
CACHE_FLOATS = 2**62
"""Unlimited: further kernel launches cost more than the cache saves."""
_GATHERED_FLOATS = 2**26


def select_top_k(
    z: Float[Tensor, "rows width"], k: int, limit: Int[Tensor, ""] | None = None
) -> Entries:
    """Return `k` entries per row: its largest positive scores in descending order, then padding.

    At most `limit` per row are selected. Among equal scores, the lowest column is first.
    """
    columns = _find_largest(z, k)
    values = _promote(z.gather(1, columns))
    is_selected = values > 0
    if limit is not None:
        is_selected = is_selected & (torch.arange(k, device=z.device) < limit)
    rows = torch.arange(len(z) * k, device=z.device) // k
    return Entries(rows, *(t.where(is_selected, 0).flatten() for t in (columns, values)))


def select_batch_top_k(
    z: Float[Tensor, "rows width"],
    capacity: int,
    count: Int[Tensor, ""],
    lower_bound: Float[Tensor, ""],
) -> Entries:
    """Return the `count` largest positive scores in row-major order, padded to `capacity`.

    Among equal scores, the first in row-major order is selected. `lower_bound` is an estimate just
    under the smallest selected score; it affects only a kernel's speed.
    """
    scores = z.flatten()
    positions = _find_largest(scores, capacity)
    is_selected = (scores[positions] > 0) & (torch.arange(capacity, device=z.device) < count)
    return _gather_entries(z, positions.where(is_selected, z.numel()).sort().values)


def select_positive(
    z: Float[Tensor, "rows width"], capacity: int
) -> tuple[Entries, Int[Tensor, ""]]:
    """Return the first `capacity` positive scores in row-major order, and how many `z` has."""
    is_positive = z.flatten() > 0
    positions = is_positive.nonzero_static(size=capacity, fill_value=z.numel())[:, 0]
    return _gather_entries(z, positions), is_positive.sum()


def _find_largest(z: Tensor, k: int) -> Tensor:
    """Rank at float32 precision. Positive floats are ordered like their bit patterns."""
    keys = z.float().view(torch.int32).long().bitwise_left_shift_(32)
    return keys.add_(torch.arange(z.shape[-1], 0, -1, device=z.device)).topk(k).indices


def _gather_entries(z: Tensor, positions: Tensor) -> Entries:
    """The position `z.numel()` becomes padding."""
    values = z.flatten()[positions % z.numel()].where(positions < z.numel(), 0)
    return Entries(positions // z.shape[1], positions % z.shape[1], _promote(values))


def _promote(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def sort_indices(indices: Int[Tensor, " entries"], bound: int) -> tuple[Tensor, Tensor]:
    """Stably sort `indices`, which are at most `bound`. Return them and the permutation."""
    # A radix sort makes one pass per byte.
    keys, order = indices.to(torch.int16 if bound < 2**15 else torch.int32).sort(stable=True)
    return keys.long(), order


def compute_offsets(rows: Int[Tensor, " entries"], row_count: int) -> Int[Tensor, " row_count+1"]:
    """Return where each row starts among the ascending `rows`, and where the last one ends."""
    return torch.searchsorted(rows, torch.arange(row_count + 1, device=rows.device))


def compute_spmm(
    csr: CSRIndices, values: Float[Tensor, " entries"], dense: Float[Tensor, "columns width"]
) -> Float[Tensor, "rows width"]:
    """Multiply the sparse matrix by `dense`."""
    columns = csr.columns.clamp(max=len(dense) - 1)
    # The last bag holds the padding.
    return F.embedding_bag(columns, dense, csr.offsets, mode="sum", per_sample_weights=values)[:-1]


def compute_sddmm(
    csr: CSRIndices, left: Float[Tensor, "rows width"], right: Float[Tensor, "columns width"]
) -> Float[Tensor, " entries"]:
    """Return `left @ right.T` at the entries of `csr`, and zero at padding."""
    chunk_size = max(1, _GATHERED_FLOATS // left.shape[1])
    rows, columns = csr.rows.clamp(max=len(left) - 1), csr.columns.clamp(max=len(right) - 1)
    chunks = zip(rows.split(chunk_size), columns.split(chunk_size), strict=True)
    values = torch.cat([(left[row] * right[column]).sum(1) for row, column in chunks])
    return values.where(csr.rows < len(left), 0)


def sum_rows(csr: CSRIndices, values: Float[Tensor, " entries"]) -> Float[Tensor, " rows"]:
    """Sum each row's `values`."""
    ones = values.new_ones(1, 1)
    return compute_spmm(csr._replace(columns=torch.zeros_like(csr.columns)), values, ones)[:, 0]

"""Exact selection on the CPU in two stages: groups of scores by their maxima, then entries."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.ops.indices import Entries

_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def select_top_k(z: Float[Tensor, "rows width"], k: int) -> Entries:
    """Return the positive ones among each row's `k` largest scores, ordered by row."""
    row_count, width = z.shape
    group_size = math.gcd(width, 2 ** int(math.log2(width / k) / 2))
    groups = _view_groups(z, group_size)
    best_groups = _find_largest(groups.amax(1), k)
    candidates = groups.gather(2, best_groups[:, None].expand(-1, group_size, -1)).flatten(1)
    selected = _find_largest(candidates, k)
    members = selected.div(k, rounding_mode="trunc")
    columns = best_groups.gather(1, selected - members * k).add_(members, alpha=width // group_size)
    rows = torch.arange(row_count, device=z.device)[:, None].expand(-1, k)
    keys = candidates.gather(1, selected).flatten()
    entries = Entries(rows.flatten(), columns.flatten(), keys.view(z.dtype))
    return entries if keys.min() > 0 else Entries(*(tensor[keys > 0] for tensor in entries))


def select_positive(z: Float[Tensor, "rows width"]) -> Entries:
    """Return the positive scores, ordered by row."""
    groups = _view_groups(z, math.gcd(z.shape[1], 8))
    rows, group_indices = _find_positive(groups.amax(1))
    candidates = groups[rows, :, group_indices]
    selected, members = _find_positive(candidates)
    columns = group_indices.index_select(0, selected).add_(members, alpha=groups.shape[2])
    values = candidates[selected, members].view(z.dtype)
    return Entries(rows.index_select(0, selected), columns, values)


def _view_groups(z: Float[Tensor, "rows width"], size: int) -> Int[Tensor, "rows size groups"]:
    """View the scores as integers, whose maximum is several times faster.

    Positive floats are ordered like their bit patterns, and negative ones are negative integers.
    A group's members are strided, so that the maximum is vectorized across groups.
    """
    return z.view(_INTEGER_DTYPES[z.element_size()]).view(len(z), size, -1)


def _find_largest(keys: Int[Tensor, "rows width"], k: int) -> Int[Tensor, "rows k"]:
    width = keys.shape[1]
    if keys.dtype == torch.int64 or width > 2**16:
        return keys.topk(k, sorted=False).indices
    # With the column in each key's low bits, NumPy's vectorized partition replaces a scalar top-k.
    columns = torch.arange(width, dtype=_INTEGER_DTYPES[2 * keys.element_size()], device="cpu")
    packed = columns.add(keys, alpha=2**16)
    packed.numpy().partition(width - k, axis=1)
    return (packed[:, width - k :] & 0xFFFF).long()


def _find_positive(keys: Int[Tensor, "rows width"]) -> tuple[Tensor, Tensor]:
    positions = (keys.numpy() > 0).ravel().nonzero()[0]  # Vectorized, unlike torch's `nonzero`.
    rows = positions // keys.shape[1]
    return torch.from_numpy(rows), torch.from_numpy(positions - rows * keys.shape[1])

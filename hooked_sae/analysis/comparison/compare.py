"""`compare`: the latents of two SAEs, matched one to one."""

from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from torch import Tensor

from hooked_sae.analysis.reader import LatentReader
from hooked_sae.data import TokenLoader, open_loader_for_saes
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.models.multi_model import Models
from hooked_sae.sae.module import SAE, check_sae
from hooked_sae.sae.options import check_number

Directions = Float[Tensor, "latents d"]
Pairs = tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]

_MAX_EXACT_PAIRS = 2**26  # Up to this many cosines, the optimal matching is computed exactly.
_CANDIDATE_COUNT, _MAX_SPARSE_ROUNDS = 16, 3
# Costs are integers, this many per unit of cosine: SciPy's sparse solver can cycle on floats.
_COST_SCALE = 2**20


def compare(
    a: SAE,
    b: SAE,
    model: Models | None = None,
    data: Any = None,
    *,
    tokens: int = 100_000,
    transfer: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Match the latents of two SAEs one to one, maximizing the sum of their decoder cosines.

    Args:
        a: The SAE whose latents index the result.
        b: An SAE with the same `d_out`. If it has fewer latents, some of `a` have no match.
        model: The model, or a crosscoder's models, for activation correlations.
        data: The text for activation correlations.
        tokens: The maximum number of tokens to read from `data`.
        transfer: Allow SAEs that were trained on another model.
        progress: Show progress bars.

    Returns:
        One row per latent of `a`: `match`, `cosine` and, with `model` and `data`, `correlation`.

    Raises:
        ValueError: If `d_out` differs, a decoder is not finite, or `model` lacks `data`.
    """
    for sae in (a, b):
        check_sae(sae)
        if not sae.W_dec.isfinite().all():
            raise ValueError(f"The decoder of {sae} is not finite. Its training diverged.")
    if a.d_out != b.d_out:
        raise ValueError(f"a and b must have the same d_out, got {a.d_out} and {b.d_out}.")
    if (model is None) != (data is None):
        raise ValueError("Correlations need both a model and data. Pass both, or neither.")
    tokens = check_number("tokens", tokens, whole=True)
    if model is not None:  # Validates `model` and `data` before the slow matching.
        reader = LatentReader(model, [a, b], transfer)
        loader = open_loader_for_saes(reader.model, [a, b], data)

    device = b.W_dec.device if a.W_dec.is_cpu else a.W_dec.device
    rows_a, rows_b = (F.normalize(sae.W_dec.detach().to(device, torch.float32)) for sae in (a, b))
    pairs = indices_a, indices_b = _match_latents(rows_a, rows_b, progress)
    cosine = (rows_a[indices_a] * rows_b[indices_b]).sum(1).clamp(-1, 1)
    columns = {"match": pd.array(indices_b, "Int64"), "cosine": cosine.cpu().double().numpy()}
    if model is not None:
        columns["correlation"] = _compute_correlations(reader, loader, tokens, pairs, progress)
    return pd.DataFrame(columns, indices_a).reindex(pd.RangeIndex(a.d_sae, name="latent"))


def _match_latents(a: Directions, b: Directions, progress: bool) -> Pairs:
    """Match wide SAEs among nearest neighbors first, and then the remaining latents densely."""
    if len(a) > len(b):
        return _match_latents(b, a, progress)[::-1]
    matches, free_a, free_b = np.zeros(len(a), np.int64), np.arange(len(a)), np.arange(len(b))
    round_count = 0
    while len(free_a):
        unmatched_a, unmatched_b = a[torch.from_numpy(free_a)], b[torch.from_numpy(free_b)]
        if len(free_a) * len(free_b) > _MAX_EXACT_PAIRS and round_count < _MAX_SPARSE_ROUNDS:
            rows, columns = _match_neighbors(unmatched_a, unmatched_b, progress)
        else:  # This needs several blocks only if thousands of latents are nearly identical.
            block = unmatched_a[: max(1, _MAX_EXACT_PAIRS // len(free_b))]
            rows, columns = linear_sum_assignment((block @ unmatched_b.T).neg_().cpu().numpy())
        matches[free_a[rows]] = free_b[columns]
        free_a, free_b = np.delete(free_a, rows), np.delete(free_b, columns)
        round_count += 1
    return np.arange(len(a)), matches


def _match_neighbors(a: Directions, b: Directions, progress: bool) -> Pairs:
    """Return the optimal matching in which each row of `a` gets a near row of `b`, or none."""
    k, nearest = min(_CANDIDATE_COUNT, len(b)), []
    with create_progress_bar(len(a), "latent", progress) as pbar:
        for block in a.split(max(1, _MAX_EXACT_PAIRS // 4 // len(b))):
            nearest.append([t.cpu() for t in (block @ b.T).topk(k)])
            pbar.update(len(block))
    cosines, columns = (torch.cat(chunks).numpy() for chunks in zip(*nearest, strict=True))
    # Each latent has a dummy column for staying unmatched. A later match cannot exceed the cosine
    # of its farthest candidate, so the dummy costs one unit more than that candidate.
    costs = np.rint((2 - cosines.astype(np.float64)) * _COST_SCALE)
    costs = np.column_stack([costs, costs[:, -1] + 1])
    columns = np.column_stack([columns, len(b) + np.arange(len(a))])
    indptr = np.arange(len(a) + 1) * (k + 1)
    graph = sparse.csr_array((costs.ravel(), columns.ravel(), indptr), (len(a), len(b) + len(a)))
    rows, columns = min_weight_full_bipartite_matching(graph)
    return rows[columns < len(b)], columns[columns < len(b)]


def _compute_correlations(
    reader: LatentReader, loader: TokenLoader, tokens: int, pairs: Pairs, progress: bool
) -> Float[np.ndarray, " pairs"]:
    """Return Pearson correlations over unmasked tokens; NaN if either latent is never active."""
    sums, token_count = np.zeros((5, len(pairs[0]))), 0
    for batch, readings in reader.encode_corpus(loader, tokens, progress):
        x, y = (
            reading.entries.to_csc(len(batch.counted), sae.d_sae)[:, columns]
            for reading, sae, columns in zip(readings, reader.saes, pairs, strict=True)
        )
        sums += [term.sum(0) for term in (x, y, x * x, y * y, x * y)]
        token_count += len(batch.counted)
    x, y, xx, yy, xy = sums / token_count
    with np.errstate(divide="ignore", invalid="ignore"):
        return ((xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y))).clip(-1, 1)

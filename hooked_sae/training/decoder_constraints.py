"""The norm of a crosscoder's decoder rows, which is a sum over its sources.

Training holds this norm fixed, so a latent's value is already weighted by its decoders' norms, as
a crosscoder requires for ranking and penalties. Activations therefore need not know of sources.
"""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hooked_sae.ops import get_backend


def compute_summed_norms(
    rows: Float[Tensor, "n d_out"], widths: Sequence[int]
) -> Float[Tensor, "n 1"]:
    """Sum the sources' norms, scaled to equal the row's norm when all of them are equal."""
    norms = [part.norm(dim=1, keepdim=True) for part in rows.split(list(widths), 1)]
    return torch.stack(norms).sum(0) / math.sqrt(len(widths))


def project_gradient(W_dec: Tensor, grad: Tensor, norms: Tensor, widths: Sequence[int]) -> None:
    """Turn `grad` in place into the gradient through `restore_norms`."""
    chunk_size = min(max(1, get_backend(grad.device).CACHE_FLOATS // grad.shape[1]), len(grad))
    chunks = (tensor.split(chunk_size) for tensor in (W_dec, grad, norms))
    for rows, grads, row_norms in zip(*chunks, strict=True):
        radial = (grads * rows).sum(1, keepdim=True) / (row_norms * math.sqrt(len(widths)))
        for part, part_grad in zip(*(t.split(list(widths), 1) for t in (rows, grads)), strict=True):
            norm = part.norm(dim=1, keepdim=True).clamp_(min=1e-12)
            part_grad.addcmul_(radial / norm, part, value=-1)


def restore_norms(
    W_dec: Tensor, norms: Tensor, widths: Sequence[int], is_enabled: Bool[Tensor, ""]
) -> None:
    """Rescale each row of `W_dec` in place so that its `summed_norms` equal `norms`."""
    scale = norms / compute_summed_norms(W_dec, widths).clamp_(min=1e-12)
    W_dec.mul_(scale.where(is_enabled, 1))

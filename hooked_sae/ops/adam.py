"""The row-wise Adam update in torch, for the CPU and as the kernel's reference."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

BETA1, BETA2, EPSILON = 0.8, 0.999, 1e-8
MIN_NORM = 1e-12
CPU_CACHE_FLOATS = 2**19


def update_rows(
    weight: Float[Tensor, "rows width"],
    grad: Float[Tensor, "rows width"],
    exp_avg: Float[Tensor, "rows width"],
    exp_avg_sq: Float[Tensor, "rows width"],
    norms: Float[Tensor, "rows 1"] | None,
    row_lr_scale: Float[Tensor, " rows"] | None,
    step: Float[Tensor, ""],
    lr: Float[Tensor, ""],
    is_enabled: Bool[Tensor, ""],
) -> None:
    """Apply one Adam update to `weight` and its moments in place. `grad` may be overwritten.

    Args:
        norms: If specified, each row's gradient is projected onto its tangent space, and the
            updated row is rescaled to this norm.
        row_lr_scale: If specified, multiplies `lr` for each row.
        step: The number of updates, this one included.
        is_enabled: If false, nothing changes.
    """
    if norms is not None:
        chunk_size = max(1, CPU_CACHE_FLOATS // grad.shape[1]) if grad.is_cpu else len(grad)
        chunks = (tensor.split(chunk_size) for tensor in (weight, grad, norms))
        for rows, row_grads, row_norms in zip(*chunks, strict=True):
            radial = (row_grads * rows).sum(1, keepdim=True) / row_norms.square()
            row_grads.addcmul_(radial, rows, value=-1)
    previous = weight if row_lr_scale is None else weight.clone()
    # `found_inf` skips the update on the device. `torch.optim.Adam` has no public option for it.
    torch._fused_adam_(
        [weight], [grad], [exp_avg], [exp_avg_sq], [], [step],
        lr=lr, beta1=BETA1, beta2=BETA2, weight_decay=0.0, eps=EPSILON,
        amsgrad=False, maximize=False, found_inf=(~is_enabled).float(),
    )  # fmt: skip
    if row_lr_scale is not None:
        weight.copy_(previous.lerp_(weight, row_lr_scale[:, None]))
    if norms is not None:
        scale = norms / weight.norm(dim=1, keepdim=True).clamp_(min=MIN_NORM)
        weight.mul_(scale.where(is_enabled, 1))

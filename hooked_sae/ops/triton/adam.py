"""The gradient projection, Adam and the renormalization in one pass over the weights."""

import math

import triton
import triton.language as tl
from torch import Tensor

from hooked_sae.ops import adam
from hooked_sae.ops.triton.verification import UnsupportedInputError

_MAX_WIDTH = 2**14
"""A row with a fixed norm is held in registers."""
_MIN_TILE_SIZE = 1024
FLOATS_PER_WARP = 256


@triton.jit(do_not_specialize=["row_count"])
def _update_rows(
    weight: tl.tensor, grad: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, norms: tl.tensor,
    row_lr_scale: tl.tensor, step: tl.tensor, lr: tl.tensor, is_enabled: tl.tensor,
    row_count: tl.tensor, BETA1: tl.constexpr, BETA2: tl.constexpr, LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr, EPSILON: tl.constexpr, MIN_NORM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(is_enabled):
        row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        feature = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
        index, mask = row * WIDTH + feature, (row < row_count) & (feature < WIDTH)
        w, g = tl.load(weight + index, mask, 0), tl.load(grad + index, mask, 0)
        first, second = tl.load(exp_avg + index, mask, 0), tl.load(exp_avg_sq + index, mask, 0)
        if norms is not None:
            norm = tl.load(norms + row, row < row_count, 1)
            g -= w * (tl.sum(g * w, 1, keep_dims=True) / (norm * norm))
        first = BETA1 * first + (1 - BETA1) * g
        second = BETA2 * second + (1 - BETA2) * g * g
        step_size = tl.load(lr) / (1 - tl.exp(tl.load(step) * LOG_BETA1))
        correction = 1 / (1 - tl.exp(tl.load(step) * LOG_BETA2))
        change = step_size * first / (tl.sqrt(second * correction) + EPSILON)
        if row_lr_scale is not None:
            change *= tl.load(row_lr_scale + row, row < row_count, 1)
        w -= change
        if norms is not None:
            w *= norm / tl.maximum(tl.sqrt(tl.sum(w * w, 1, keep_dims=True)), MIN_NORM)
        tl.store(weight + index, w, mask)
        tl.store(exp_avg + index, first, mask)
        tl.store(exp_avg_sq + index, second, mask)


def update_rows(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    norms: Tensor | None,
    row_lr_scale: Tensor | None,
    step: Tensor,
    lr: Tensor,
    is_enabled: Tensor,
) -> None:
    row_count, width = weight.shape
    block = triton.next_power_of_2(width)
    if norms is None:
        block = min(block, _MIN_TILE_SIZE)
    elif width > _MAX_WIDTH:
        raise UnsupportedInputError
    tile_rows = max(1, _MIN_TILE_SIZE // block)
    _update_rows[(triton.cdiv(row_count, tile_rows), triton.cdiv(width, block))](
        weight, grad, exp_avg, exp_avg_sq, norms, row_lr_scale, step, lr, is_enabled, row_count,
        adam.BETA1, adam.BETA2, math.log(adam.BETA1), math.log(adam.BETA2),
        adam.EPSILON, adam.MIN_NORM, width, tile_rows, block,
        num_warps=min(16, tile_rows * block // FLOATS_PER_WARP),
    )  # fmt: skip

"""Dense matmuls through the device's fastest library, and the only use of oneDNN's operators."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_CPU_HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return _has_onednn(device) and torch.cpu._is_avx512_bf16_supported()


def _has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and _CPU_HAS_ONEDNN


def has_tf32(device: torch.device) -> bool:
    """Whether float32 matmuls can use tensor cores, which keep 10 mantissa bits of each operand."""
    return device.type == "cuda" and has_fast_bfloat16(device)


@contextmanager
def use_tf32_matmuls(enabled: bool) -> Iterator[None]:
    """Torch's setting is global to the process, so keep the block short."""
    matmul = torch.backends.cuda.matmul
    if not enabled or (previous := matmul.fp32_precision) == "tf32":
        yield
        return
    # This sets both `fp32_precision` and the older setting. Reading that raises if they disagree.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = "none"  # Inherits from `torch.backends`, and reads as that value.
        if matmul.fp32_precision != previous:
            matmul.fp32_precision = previous


class PackedLinear:
    """`x @ weight.T + bias` in `dtype`, without autograd, for a weight that is used many times.

    On x86 the weight is packed once for oneDNN, which in float32 is up to twice as fast as the
    BLAS that torch calls by default.
    """

    def __init__(
        self,
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, " d_out"] | None,
        dtype: torch.dtype,
    ) -> None:
        self.dtype = dtype
        self.weight = weight.detach().to(dtype)
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.is_packed = _has_onednn(weight.device) and (
            dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bfloat16(weight.device))
        )
        if self.is_packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), 1024)

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        x = x.detach().to(self.dtype)
        if self.is_packed:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)

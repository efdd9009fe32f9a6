"""Checks a kernel's first calls against its reference, and falls back to the reference."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from logging import getLogger
from typing import Any

import torch
from torch import Tensor

logger = getLogger(__name__)

VERIFIED_CALL_COUNT = 6
"""Per device, dtype and matrix width: enough for two training steps."""
_VERIFIED_ROW_COUNT = 1024
_TOLERANCE = 1e-2
"""Of the error's norm relative to the expected result's. Indices must be equal."""


class UnsupportedInputError(Exception):
    """A kernel does not cover this dtype or size, so its reference runs without a warning."""


class VerifiedKernel:
    def __init__(self, kernel: Callable[..., Any], reference: Callable[..., Any]) -> None:
        self.kernel, self.reference = kernel, reference
        self._verified_counts: Counter[Hashable] = Counter()
        self._disabled: set[Hashable] = set()

    def __call__(self, *arguments: Any) -> Any:
        tensors = _flatten_tensors(arguments)
        magnitudes = [value.bit_length() for value in arguments if isinstance(value, int)]
        signature = (tensors[0].device, *magnitudes, *((t.dtype, t.shape[1:]) for t in tensors))
        if signature in self._disabled:
            return self.reference(*arguments)
        is_capturing = tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()
        try:
            if any(tensor.dtype in (torch.float16, torch.float64) for tensor in tensors):
                raise UnsupportedInputError
            with torch.cuda.device_of(tensors[0]):
                if self._verified_counts[signature] < VERIFIED_CALL_COUNT and not is_capturing:
                    self._verified_counts[signature] += self._verify(arguments)
                return self.kernel(*arguments)
        except UnsupportedInputError:
            pass
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._disabled.add(signature)
            logger.warning(
                "The Triton kernel %s failed on %s, so its slower torch reference runs instead: %r",
                *(self.reference.__name__, tensors[0].device, error),
            )
        return self.reference(*arguments)

    def _verify(self, arguments: Sequence[Any]) -> bool:
        """Raise on a mismatch. Return False if the inputs are not finite, which proves nothing."""
        inputs = [t for t in _flatten_tensors(arguments) if t.is_floating_point() and t.numel()]
        if not all(torch.stack(tensor.aminmax()).isfinite().all() for tensor in inputs):
            return False
        results = [self._compute_results(f, arguments) for f in (self.kernel, self.reference)]
        for actual, expected in zip(*results, strict=True):
            if not self._is_close(actual, expected):
                raise ArithmeticError(f"A {list(actual.shape)} result differs from the reference.")
        return True

    def _compute_results(self, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
        return _flatten_tensors(function(*arguments))

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        if not expected.is_floating_point():
            return torch.equal(actual, expected)
        error, size = (actual - expected).norm(), expected.norm()
        return bool(error <= _TOLERANCE * size or not size.isfinite())


class VerifiedUpdate(VerifiedKernel):
    """For `update_rows`, which works in place: it is verified on copies of the first rows."""

    def _compute_results(self, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
        *per_row, step, lr, is_enabled = arguments
        copies: list[Any] = [t if t is None else t[:_VERIFIED_ROW_COUNT].clone() for t in per_row]
        weight, _, exp_avg, exp_avg_sq, *_ = copies
        previous = weight.clone()
        # A learning rate at which the change is well above the weights' rounding error.
        function(*copies, step, lr.maximum(0.01 * weight.abs().amax()), is_enabled)
        return [weight - previous, exp_avg, exp_avg_sq]


def _flatten_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _flatten_tensors(item)]
    return [value] if isinstance(value, Tensor) else []

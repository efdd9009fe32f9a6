"""Compilation of a model's blocks for activation extraction, with an eager fallback."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from hooked_sae.models.fast_model import NullCache
from hooked_sae.models.sites import Activations, Site

logger = logging.getLogger(__name__)

MIN_COMPILE_FLOPS = 1.5e16
"""Extraction FLOPs per process that repay compilation: about a minute, eagerly, on an H100."""
COMPILE_DEVICE_TYPES = ("cuda",)
COMPILE_OPTIONS: dict[str, Any] = {"backend": "inductor", "options": {"deterministic": True}}
MAX_COMPILED_ERROR = 1e-2
"""Squared error over variance. Fused kernels skip the intermediate roundings of eager mode."""

SiteActivations = dict[Site, Activations]


def should_compile(device: torch.device, planned_flops: float) -> bool:
    """Uses no timing, so that a resumed run makes the same decision."""
    return device.type in COMPILE_DEVICE_TYPES and planned_flops >= MIN_COMPILE_FLOPS


def _call_block(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


class CompiledBlocks:
    """Runs `blocks` through one shared compilation for token batches of exactly `batch_shape`.

    `compute_error(tokens, actual, expected)` compares the first such batch with eager mode.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        batch_shape: tuple[int, int],
        compute_error: Callable[[Tensor, SiteActivations, SiteActivations], float],
    ) -> None:
        self.blocks, self.batch_shape, self._compute_error = blocks, batch_shape, compute_error
        self.is_verified = self.has_failed = False
        self._compiled: Callable[..., Any] | None = None

    def extract_activations(
        self, tokens: Tensor, forward: Callable[[], SiteActivations]
    ) -> SiteActivations:
        """Return `forward()`, a pass over `tokens`, with the blocks compiled where possible."""
        if self.has_failed or tokens.shape != self.batch_shape:
            return forward()
        expected = None if self.is_verified else forward()
        try:
            with self._patch_blocks():
                actual = forward()
            if expected is not None:
                self._verify_output(tokens, actual, expected)
            return actual
        except Exception as error:  # Dynamo, Inductor and Triton share no exception class.
            self.has_failed = True
            reason = f"{type(error).__name__}: {error}"
            logger.warning("Compiling the model's blocks failed, so they run eagerly. %s", reason)
        return forward()

    def _verify_output(
        self, tokens: Tensor, actual: SiteActivations, expected: SiteActivations
    ) -> None:
        error = self._compute_error(tokens, actual, expected)
        if not error < MAX_COMPILED_ERROR:
            raise ArithmeticError(
                f"The compiled output differs from the eager output by {error:.2g} of the "
                f"variance; the tolerance is {MAX_COMPILED_ERROR}."
            )
        self.is_verified = True
        logger.info("Compiled the blocks for batch shape %s (error %.2g).", self.batch_shape, error)

    @contextmanager
    def _patch_blocks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.blocks:
                vars(block)["forward"] = partial(self._run_block, block)
                stack.callback(vars(block).pop, "forward")
            yield

    def _run_block(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is None:
            # Dynamo counts recompilations per code object, so each instance compiles a copy.
            function = FunctionType(_call_block.__code__.replace(), globals())
            self._compiled = torch.compile(
                function, fullgraph=True, dynamic=False, **COMPILE_OPTIONS
            )
        return self._compiled(
            block, *map(_drop_cache, args), **{k: _drop_cache(v) for k, v in kwargs.items()}
        )


def _drop_cache(argument: Any) -> Any:
    """A block with a cache reads its `layer_idx`, on which Dynamo would specialize."""
    return None if isinstance(argument, NullCache) else argument

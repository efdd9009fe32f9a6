"""Activation extraction, by the fastest route that is verified to match the user's model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from hooked_sae.models import bridge
from hooked_sae.models.bridge import Model
from hooked_sae.models.compilation import CompiledBlocks, SiteActivations, should_compile
from hooked_sae.models.fast_model import MAX_MATMUL_ATTENTION_LENGTH, FastModel, skip_blocks
from hooked_sae.models.sites import (
    HookPointLookup,
    Site,
    capture_sites,
    get_hook_points,
    probe_sites,
)
from hooked_sae.ops import has_fast_bfloat16, has_tf32, use_tf32_matmuls

logger = logging.getLogger(__name__)

Tokens = Int[Tensor, "batch pos"]
FINAL_SITE = Site("unembed.hook_in")
PRECISIONS = ("auto", "bfloat16", "float32")

# Tolerances are squared error over the activations' variance.
_ROUNDING_TOLERANCE_BY_ITEMSIZE = {2: 2e-3, 4: 1e-5, 8: 1e-5}
_REDUCED_PRECISION_TOLERANCE = 5e-4
_COMPARED_TOKEN_COUNT = 2048
_MAX_SAMPLE_LENGTH = 1024
"""The sample passes through the bridge, whose attention needs memory quadratic in its length."""
_MIN_TF32_D_MODEL = 512
"""From this width, float32 matmuls dominate a forward pass."""


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}.")


def resolve_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    check_precision(precision)
    use_bfloat16 = precision == "bfloat16" or (precision == "auto" and has_fast_bfloat16(device))
    return torch.bfloat16 if use_bfloat16 else torch.float32


class ActivationExtractor:
    """Reads and edits `sites`, through a `FastModel` if that matches the bridge on `sample`.

    While the user has hooks on the model, the bridge runs so that they take effect. Hooks added
    after construction are ignored, because they may belong to another thread.
    """

    def __init__(
        self, model: Model, sites: Sequence[Site], sample: Tokens, differentiable: bool = False
    ) -> None:
        self.model, self.sites = model, list(dict.fromkeys(sites))
        self.device, self.dtype = bridge.get_model_device(model), bridge.get_model_dtype(model)
        self._use_autocast = self.use_tf32 = False
        self._hook_ids = bridge.get_active_hook_ids(model)
        self._sample = sample[: max(1, 256 // sample.shape[1]), :_MAX_SAMPLE_LENGTH].to(self.device)
        summands = [summand for site in self.sites for summand in site.summands]
        self._expected = probe_sites(model, self._sample, [*self.sites, *summands])
        self.fast_model: FastModel | None = None
        self.compiled: CompiledBlocks | None = None
        self._is_skippable: dict[int, bool] = {}
        self._select_fast_model(differentiable)
        self._try_tf32(_ROUNDING_TOLERANCE_BY_ITEMSIZE[4])
        self._log_route()

    def _select_fast_model(self, differentiable: bool) -> None:
        """Set `fast_model` to the first variant that matches the bridge, or to None."""
        tolerance = _ROUNDING_TOLERANCE_BY_ITEMSIZE[self.dtype.itemsize]
        for use_null_cache in (True, False):  # Recurrent layers need a real cache, or none.
            level = logging.INFO
            try:
                self.fast_model = FastModel(self.model, self.dtype, differentiable, use_null_cache)
                if (error := self._measure_sample_error()) < tolerance:
                    return
                reason = f"its error {error:.2g} exceeds {tolerance}, as with processed weights"
            except Exception as failure:  # Any architecture's code runs here; the bridge works.
                reason = f"{type(failure).__name__}: {failure}"
                if not (use_null_cache or isinstance(failure, NotImplementedError)):
                    level = logging.WARNING
            fallback = "the fast model without NullCache" if use_null_cache else "the slower bridge"
            logger.log(level, "The fast model failed (%s). Falling back to %s.", reason, fallback)
        self.fast_model = None

    def _log_route(self) -> None:
        route = "the fast model" if self._is_fast_route() else "the bridge"
        cause = " because the model has hooks" if self._get_hook_ids() else ""
        precision = "TF32" if self.use_tf32 else self.dtype
        name = self.model.cfg.model_name
        logger.info("Extracting from %s in %s through %s%s.", name, precision, route, cause)

    def _get_hook_ids(self) -> frozenset[int]:
        return self._hook_ids and self._hook_ids & bridge.get_active_hook_ids(self.model)

    def _is_fast_route(self) -> bool:
        return self.fast_model is not None and not self._get_hook_ids()

    def estimate_attention_bytes(self, length: int) -> int:
        """Return the size of the scores and pattern that the bridge stores for one sequence."""
        element_count = 0 if self._is_fast_route() else 2 * self.model.cfg.n_heads * length**2
        return element_count * self.dtype.itemsize

    def _try_tf32(self, tolerance: float) -> None:
        is_wide = self.model.cfg.d_model >= _MIN_TF32_D_MODEL
        self.use_tf32 = is_wide and self.dtype == torch.float32 and has_tf32(self.device)
        self.use_tf32 = self.use_tf32 and self._is_accurate("TF32", tolerance)

    def choose_precision(self, precision: str) -> None:
        """Run a float32 model's matmuls in bfloat16, if `precision` requires or permits it.

        With "auto", an inaccurate bfloat16 falls back to TF32, and then to float32.
        """
        self.use_tf32 = False
        if (
            resolve_compute_dtype(precision, self.device) == torch.bfloat16
            and self.dtype == torch.float32
        ):
            self._try_bfloat16(is_required=precision != "auto")
        self._log_route()

    def _try_bfloat16(self, is_required: bool) -> None:
        float32_model, tolerance = self.fast_model, _REDUCED_PRECISION_TOLERANCE
        self.dtype, self._use_autocast = torch.bfloat16, True
        self.fast_model = float32_model and FastModel(
            self.model, self.dtype, False, float32_model.use_null_cache
        )
        if self.fast_model and self.device.type == "cpu":
            self.fast_model.use_matmul_attention = True  # Faster, but it rounds the scores too.
            if self._is_accurate("bfloat16 attention", tolerance):
                return
            self.fast_model.use_matmul_attention = False
        if not (is_required or self._is_accurate("bfloat16", tolerance)):
            self.dtype, self._use_autocast, self.fast_model = torch.float32, False, float32_model
            self._try_tf32(tolerance)

    def configure_compilation(self, planned_flops: float, batch_shape: tuple[int, int]) -> None:
        """Compile the blocks for token batches of `batch_shape`, if `planned_flops` repay it.

        Call it after `choose_precision`. The first such batch triggers the compilation.
        """
        blocks = self.fast_model.get_compilable_blocks() if self.fast_model else []
        if blocks and should_compile(self.device, planned_flops):
            self.compiled = CompiledBlocks(blocks, batch_shape, self._compute_error)

    def _is_accurate(self, mode: str, tolerance: float) -> bool:
        if not (is_accurate := (error := self._measure_sample_error()) < tolerance):
            logger.info("Not using %s: its error %.2g exceeds %g.", mode, error, tolerance)
        return is_accurate

    def _measure_sample_error(self) -> float:
        with bridge.disable_hooks(self.model):
            actual = self.read_activations(self._sample, list(self._expected))
        shapes = {site: x.shape for site, x in actual.items()}
        if missing := [s.name for s, x in self._expected.items() if shapes.get(s) != x.shape]:
            raise NotImplementedError(f"Only the bridge computes {missing[0]}.")
        return self._compute_error(self._sample, actual, self._expected)

    def _compute_error(
        self, tokens: Tokens, actual: SiteActivations, expected: SiteActivations
    ) -> float:
        """Return the worst site's mean per-token error, relative to the median variance or more."""
        rows = slice(None, None, max(1, tokens.numel() // _COMPARED_TOKEN_COUNT))
        mask = bridge.is_regular_token(self.model, tokens[rows]).cpu()
        mask |= ~mask.any()
        errors = []
        for site, reference in expected.items():
            x = reference[rows].cpu()[mask].float()
            variance = (x - x.median(0).values).square().sum(-1).median()
            error = (actual[site][rows].cpu()[mask].to(self.dtype).float() - x).square().sum(-1)
            errors.append((error / (x - x.mean(0)).square().sum(-1).clamp(min=variance)).mean())
        return float(torch.stack(errors).max())

    @contextmanager
    def use_route(self) -> Iterator[tuple[HookPointLookup, Callable[[Tokens], Any]]]:
        """Set the precision, and yield the hook points and forward function of the route."""
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self._use_autocast)
        with autocast, use_tf32_matmuls(self.use_tf32):
            if self.fast_model and self._is_fast_route():
                yield self.fast_model.get_hook_point, self.fast_model
            else:
                with bridge.isolate_hooks(self.model, self._get_hook_ids()):
                    yield get_hook_points(self.model), partial(self.model, use_cache=False)

    def get_skippable_blocks(self, layer: int) -> list[torch.nn.Module]:
        """Return the blocks before `layer` if a pass may reuse their output, or else none."""
        if not (self.fast_model and self._is_fast_route() and layer):
            return []
        if layer not in self._is_skippable:
            self._is_skippable[layer] = self._verify_skipping(self.fast_model.blocks[:layer])
        return self.fast_model.blocks[:layer] if self._is_skippable[layer] else []

    @torch.no_grad()
    def _verify_skipping(self, blocks: list[torch.nn.Module]) -> bool:
        """Later blocks may need more than the output of `blocks`, such as shared keys."""
        outputs = []
        with self.use_route() as (points, forward):
            read_final = partial(capture_sites, points, lambda: forward(self._sample), [FINAL_SITE])
            with blocks[-1].register_forward_hook(lambda _, __, output: outputs.append(output)):
                expected = read_final()
            try:
                with skip_blocks(blocks, outputs[0]):
                    error = self._compute_error(self._sample, read_final(), expected)
                if error < _ROUNDING_TOLERANCE_BY_ITEMSIZE[self.dtype.itemsize]:
                    return True
                reason = f"the error is {error:.2g}"
            except Exception as failure:  # Any architecture's code runs here.
                reason = f"{type(failure).__name__}: {failure}"
        logger.info("Not skipping the first %d blocks (%s).", len(blocks), reason)
        return False

    @torch.no_grad()
    def read_activations(
        self, tokens: Tokens, sites: Sequence[Site] | None = None
    ) -> SiteActivations:
        """Run the model up to the deepest site, with no autograd graph, logits or KV cache."""
        with self.use_route() as (points, forward):
            run_model = partial(forward, tokens.to(self.device))
            extract = partial(capture_sites, points, run_model, sites or self.sites)
            if self.compiled and self._is_fast_route():
                return self.compiled.extract_activations(tokens, extract)
            return extract()

    def get_batch_size(self, context: int) -> int:
        """Return a sequence count that amortizes Python overhead and, on a CPU, fits the cache."""
        config = self.model.cfg
        if self.device.type != "cpu":
            return max(1, min(2**25 // config.d_model, 2**15) // context)
        # In long sequences the attention scores, not the residual stream, are the largest tensors.
        width = max(config.d_model, config.n_heads * min(context, MAX_MATMUL_ATTENTION_LENGTH) // 8)
        return max(1, min(2**21 // width, 4096) // context)

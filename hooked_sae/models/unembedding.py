"""Cross-entropy and KL divergence from the final residual stream."""

import logging
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.models import bridge
from hooked_sae.models.bridge import Model
from hooked_sae.models.extractor import FINAL_SITE, ActivationExtractor
from hooked_sae.models.fast_model import FrozenLinear
from hooked_sae.models.hooks import attach_hook
from hooked_sae.models.sites import build_probe_tokens, get_hook_points
from hooked_sae.ops import use_tf32_matmuls

logger = logging.getLogger(__name__)

FinalResidual = Float[Tensor, "n d_model"]
LogProbs = Float[Tensor, "n vocab"]
Logits = Float[Tensor, "n vocab"]


def compute_model_logits(model: Model, final: FinalResidual) -> Logits:
    """Return the logits that the model's own forward pass computes from `final`."""
    point = get_hook_points(model)(FINAL_SITE.name)
    with bridge.isolate_hooks(model, ()), attach_hook(point, lambda x: final[None].to(x)):
        return model(build_probe_tokens(model)[:, :1], use_cache=False)[0]


def are_logits_close(actual: Logits, expected: Logits, dtype: torch.dtype) -> bool:
    """Return whether the logits are equal up to a shift and the rounding of `dtype`."""
    if actual.shape != expected.shape:
        return False
    error = (actual.float().cpu() - expected.float().cpu()).var(-1)
    tolerance = 2e-3 if dtype.itemsize == 2 else 1e-5
    return not (error > tolerance * expected.float().cpu().var(-1)).any()


class Unembedding:
    """Processes positions in chunks, so that a batch's full logits are never materialized."""

    def __init__(self, extractor: ActivationExtractor) -> None:
        model, self._use_tf32 = extractor.model, extractor.use_tf32
        self._transform = model.adapter.apply_output_logits_transform
        self._linear = FrozenLinear(
            bridge.load_weights(model.unembed), bridge.get_model_dtype(model)
        )
        weight = self._linear.weight
        self.chunk_size = max(16, (6 * 2**20 if weight.is_cpu else 2**26) // len(weight))
        self._device = weight.device
        self._dtype = torch.promote_types(bridge.get_model_dtype(model), torch.float32)
        self._fallback_model: Model | None = None
        if not self._matches_model(model):
            message = (
                "The logits of %s are not those of its unembedding, so the model computes them."
            )
            logger.info(message, model.cfg.model_name)
            self._fallback_model = model

    def _matches_model(self, model: Model) -> bool:
        finals: list[Tensor] = []
        point = get_hook_points(model)(FINAL_SITE.name)
        with bridge.disable_hooks(model), attach_hook(point, finals.append):
            expected = model(build_probe_tokens(model), use_cache=False)[0]
            return are_logits_close(self._compute_logits(finals[0][0]), expected, finals[0].dtype)

    def _compute_logits(self, final: FinalResidual) -> Logits:
        if self._fallback_model is not None:
            return compute_model_logits(self._fallback_model, final).to(self._device)
        with use_tf32_matmuls(self._use_tf32):
            return self._transform(self._linear(final.to(self._device)))

    def __call__(self, final: FinalResidual) -> LogProbs:
        logits = self._compute_logits(final).to(self._dtype)
        # On a CPU, a second buffer would miss the cache.
        in_place = logits.is_cpu and not logits.requires_grad
        return torch.log_softmax(logits, -1, out=logits if in_place else None)

    def _iter_chunks(self, n: int) -> Iterator[slice]:
        return (slice(start, start + self.chunk_size) for start in range(0, n, self.chunk_size))

    @torch.no_grad()
    def compute_losses(
        self, finals: Sequence[FinalResidual], targets: Int[Tensor, " n"], compared: int = 0
    ) -> Float[Tensor, "finals+compared n"]:
        """Return the CE of `finals`, then the KL from the first of the `compared` next ones."""
        # Allocated once: small results left between the logit chunks would fragment the heap.
        shape = (len(finals) + compared, len(targets))
        scores = torch.empty(shape, dtype=self._dtype, device=self._device)
        ce, kl, targets = scores[: len(finals)], scores[len(finals) :], targets.to(self._device)
        for chunk in self._iter_chunks(len(targets)):
            for index, final in enumerate(finals):
                log_q = self(final[chunk])
                ce[index, chunk] = -log_q.gather(1, targets[chunk, None])[:, 0]
                if index == 0 and compared:
                    log_p, p = log_q, log_q.exp()
                elif 0 < index <= compared:
                    kl[index - 1, chunk] = _compute_kl(log_p, p, log_q)
        return scores

    def compute_mean_kl(self, clean: FinalResidual, edited: FinalResidual) -> Float[Tensor, ""]:
        """Return the mean KL divergence, differentiable with respect to `edited`."""
        total = torch.zeros((), dtype=self._dtype, device=self._device)
        grads: list[Tensor] = []
        for chunk in self._iter_chunks(len(clean)):
            # Each chunk's logits are freed before the next: only the gradient to its input is kept.
            leaf = edited[chunk].detach().requires_grad_()
            log_p, log_q = self(clean[chunk]), self(leaf)
            p = log_p.exp()
            grads += torch.autograd.grad(log_q, leaf, p)
            total += _compute_kl(log_p, p, log_q.detach()).sum()
        surrogate = -(torch.cat(grads) * (edited - edited.detach())).sum()
        return (total + surrogate.to(total)) / len(clean)


def _compute_kl(log_p: LogProbs, p: LogProbs, log_q: LogProbs) -> Float[Tensor, " n"]:
    """Overwrites `log_q`."""
    return -log_q.sub_(log_p).mul_(p).nansum(1)

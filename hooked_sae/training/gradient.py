"""The gradient of one batch: the loss's and the revival's, summed over micro-batches and ranks."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hooked_sae.ops import EncoderMode, get_backend
from hooked_sae.sae.module import SAE
from hooked_sae.training.distributed import DistributedContext
from hooked_sae.training.loss import (
    Divergence,
    ForwardOutput,
    compute_outlier_scale,
    compute_sae_loss,
)
from hooked_sae.training.parameters import Tensors, get_parameter_specs
from hooked_sae.training.revival import DeadLatentWeights, Revival


@dataclass
class Gradient:
    """Reduced over all ranks, except for `residual`, which is local."""

    grads: Tensors
    """With the latent axis first. A parameter that the loss does not use has none."""
    metrics: dict[str, Float[Tensor, ""]]
    """Means over tokens, for the history."""
    density: Float[Tensor, " d_sae"]
    min_active: Float[Tensor, ""]
    residual: Float[Tensor, "tokens d_out"]
    selected_count: Int[Tensor, ""] | None
    """With a fixed capacity: the number of entries needed. If it is larger, all else is invalid."""


@dataclass
class GradientComputer:
    sae: SAE
    revival: Revival | None = None
    prefixes: tuple[int, ...] = ()
    micro_batch: int = 2**30
    distributed: DistributedContext = field(default_factory=DistributedContext)

    @torch.enable_grad()
    def __call__(
        self,
        x: Float[Tensor, "tokens d_in"],
        y: Float[Tensor, "tokens d_out"],
        mode: EncoderMode,
        penalty_weight: Float[Tensor, ""],
        dead_indices: Int[Tensor, " capacity"],
        dead_mask: Bool[Tensor, " d_sae"],
        divergence: Divergence | None = None,
    ) -> Gradient:
        """`dead_indices` is refreshed every 16 steps; `dead_mask` excludes the live ones in it."""
        sae, scale, specs = self.sae, compute_outlier_scale(x, y), get_parameter_specs(self.sae)
        # The sparse path stores one block of scores at a time, so it needs no micro-batches.
        if len(x) > self.micro_batch and (sae.activation.whole_batch or divergence is not None):
            mode = replace(mode, is_sparse=True)
        size = len(x) if mode.is_sparse else self.micro_batch

        grads: Tensors = {}
        weighted_metrics, counts, residuals = [], [], []
        for micro_batch in zip(x.split(size), y.split(size), scale.split(size), strict=True):
            scores = mode.build_scores(micro_batch[0], sae.W_enc.T, sae.b_enc)
            output = compute_sae_loss(
                sae, scores, *micro_batch, penalty_weight, self.prefixes, divergence
            )
            fraction, loss = (
                len(micro_batch[0]) / (len(x) * self.distributed.world_size),
                output.loss,
            )
            _accumulate_gradients(grads, loss if fraction == 1 else fraction * loss, sae.tensors())
            batch_metrics = self._compute_metrics(output, *micro_batch[1:]) | {"loss": loss}
            weighted_metrics.append(torch.stack(list(batch_metrics.values())).detach() * fraction)
            counts.append(output.f.count_by_latent())
            residuals.append(output.residual)
        grads = {name: specs[name].move_latents_first(g).contiguous() for name, g in grads.items()}
        residual = torch.cat(residuals) if len(residuals) > 1 else residuals[0]
        totals, count = sum(weighted_metrics[1:], weighted_metrics[0]), sum(counts[1:], counts[0])
        token_count = x.new_full((), len(x))
        self.distributed.all_reduce([totals, count, token_count])
        metrics = dict(zip(batch_metrics, totals.unbind(), strict=True))

        if self.revival is not None and len(dead_indices):
            is_dead = dead_mask.index_select(0, dead_indices)
            with torch.no_grad():
                dead_weights = DeadLatentWeights.from_sae(sae, dead_indices, mode.compute_dtype)
            revival_grads, error = self._compute_revival_gradients(
                dead_weights, is_dead, x * scale[:, None], residual
            )
            if revival_grads:
                self.distributed.all_reduce([error])
                metrics["revival"] = error
                dead_count = is_dead.sum().to(x.dtype)
                weight = self.revival.scale(error, metrics["mse"], dead_count / sae.d_sae)
                weight = weight * (dead_count > 0)
                for name, grad in revival_grads.items():
                    if specs[name].latent_axis is None:
                        grads[name].add_(grad * weight)
                    else:
                        grads[name].index_add_(0, dead_indices, grad * weight)
        self.distributed.all_reduce(grads.values())
        weakest, density = metrics.pop("weakest"), count / token_count
        return Gradient(grads, metrics, density, weakest, residual, scores.selected_count)

    @torch.no_grad()
    def _compute_metrics(self, output: ForwardOutput, y: Tensor, scale: Tensor) -> Tensors:
        weights = scale.square()
        squared_deviations = (y - weights @ y / weights.sum()).norm(dim=1).square()
        metrics = output.terms | {
            "mse": output.mse,
            "variance": weights @ squared_deviations / len(y),
            "weakest": _find_min_active(output)
            if self.sae.activation.whole_batch
            else y.new_zeros(()),
        }
        return metrics if output.kl is None else metrics | {"kl": output.kl}

    def _compute_revival_gradients(
        self,
        dead_weights: DeadLatentWeights,
        is_dead: Bool[Tensor, " capacity"],
        x: Tensor,
        residual: Tensor,
    ) -> tuple[Tensors, Float[Tensor, ""]]:
        """Return the revival's gradients and error, unscaled: the scale needs the full batch."""
        assert self.revival is not None
        tensors = {
            name: value for name, value in vars(dead_weights).items() if isinstance(value, Tensor)
        }
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
        cache_token_count = get_backend(x.device).CACHE_FLOATS // 512
        size = min(self.micro_batch, cache_token_count)
        grads: Tensors = {}
        total = x.new_zeros(())
        for x_chunk, residual_chunk in zip(x.split(size), residual.split(size), strict=True):
            masked: Tensors = leaves | {"b_enc": leaves["b_enc"].masked_fill(~is_dead, -1e30)}
            error = self.revival.error(
                DeadLatentWeights(**masked, compute_dtype=dead_weights.compute_dtype),
                x_chunk,
                residual_chunk,
            )
            if error is None:
                break
            error = error * len(residual_chunk) / (len(x) * self.distributed.world_size)
            _accumulate_gradients(grads, error, leaves)
            total += error.detach()
        return grads, total


def _accumulate_gradients(grads: Tensors, loss: Tensor, inputs: Tensors) -> None:
    new_grads = torch.autograd.grad(loss, list(inputs.values()), allow_unused=True)
    for name, grad in zip(inputs, new_grads, strict=True):
        if grad is not None:
            grads[name] = grads[name].add_(grad) if name in grads else grad


def _find_min_active(output: ForwardOutput) -> Float[Tensor, ""]:
    """Return the smallest active value, or zero if no latent is active."""
    values = F.pad(output.f.values.flatten(), (0, 1))
    return torch.where(values > 0, values, values.max()).min()

"""Adam with a learning rate per tensor, its schedule, and the decoder's fixed row norms."""

import math
from collections.abc import Mapping

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hooked_sae.ops import get_backend
from hooked_sae.sae.module import SAE
from hooked_sae.training import decoder_constraints
from hooked_sae.training.parameters import Tensors, get_parameter_specs, get_weight_rows

_WARMUP_FRACTION, _DECAY_FRACTION = 0.03, 0.6
_ENCODER_LR_FACTOR, _BIAS_LR_FACTOR = 3.0, 0.1
"""Relative to the decoder's learning rate, after allowing for each tensor's scale."""
_MAX_THRESHOLD_LR = 0.005
"""A rare latent's threshold seldom has a gradient, and Adam then moves it by about 30 times its
learning rate. Above this, one token raises it further than a revival can raise the score."""
_MOMENTS = ("exp_avg", "exp_avg_sq")


def get_lr_multiplier(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate: a short warm-up, then a decay to zero."""
    warmup = min(max(_WARMUP_FRACTION * step_count, 1), 1000)
    return min(1, (step + 1) / warmup, (step_count - step) / (_DECAY_FRACTION * step_count))


def compute_peak_lrs(
    sae: SAE, lr: float, encoder_norm: float, latent_scale: float
) -> dict[str, float]:
    """Return each parameter's peak learning rate, given the decoder's `lr`."""
    bias_lr = lr * math.sqrt(sae.d_out) * _BIAS_LR_FACTOR
    lrs = {
        "encoder": lr * _ENCODER_LR_FACTOR * encoder_norm,
        "decoder": lr,
        "skip": lr / 4,
        "output_bias": lr,
        "latent_bias": bias_lr * latent_scale,
        "threshold": min(bias_lr, _MAX_THRESHOLD_LR) * latent_scale,
        "other": bias_lr,
    }
    return {name: lrs[spec.role] for name, spec in get_parameter_specs(sae).items()}


class Optimizer:
    """Adam, with each decoder row held at its norm so that scaling latents cannot evade a penalty.

    Args:
        peak_lrs: By parameter name.
        dead_peak_lrs: If specified, they replace `peak_lrs` for the latents that have died.
        state: From `state_dict`. Missing moments start at zero.
    """

    def __init__(
        self,
        sae: SAE,
        peak_lrs: Mapping[str, float],
        dead_peak_lrs: Mapping[str, float] | None,
        state: Mapping[str, Tensor],
    ) -> None:
        self._weights, self._widths = get_weight_rows(sae), sae.widths
        W_dec = self._weights["W_dec"]
        self.decoder_norms = state["decoder_norms"]
        self._update_count = state["updates"]
        self._peak_lrs = W_dec.new_tensor([peak_lrs[name] for name in self._weights])
        specs = get_parameter_specs(sae).items()
        self._latent_names = [name for name, spec in specs if spec.latent_axis is not None]
        self._dead_lr_scales = {
            name: dead_peak_lrs[name] / peak_lrs[name]
            for name in self._latent_names
            if dead_peak_lrs
        }
        self.moments = {
            name: [
                state[key] if (key := f"{moment}.{name}") in state else torch.zeros_like(weight)
                for moment in _MOMENTS
            ]
            for name, weight in self._weights.items()
        }

    def state_dict(self) -> Tensors:
        return {"updates": self._update_count, "decoder_norms": self.decoder_norms} | {
            f"{moment}.{name}": tensor
            for name, tensors in self.moments.items()
            for moment, tensor in zip(_MOMENTS, tensors, strict=True)
        }

    def step(
        self,
        grads: Tensors,
        lr_multiplier: Float[Tensor, ""],
        ever_dead: Bool[Tensor, " d_sae"],
        is_enabled: Bool[Tensor, ""],
    ) -> None:
        """Update the weights in place, unless `is_enabled` is false. `grads` are overwritten."""
        W_dec, norms, is_crosscoder = self._weights["W_dec"], self.decoder_norms, self._widths[1:]
        if is_crosscoder:
            decoder_constraints.project_gradient(W_dec, grads["W_dec"], norms, self._widths)
        self._update_count.add_(is_enabled)
        lrs = (self._peak_lrs * lr_multiplier).unbind()
        for (name, weight), lr in zip(self._weights.items(), lrs, strict=True):
            if name not in grads:
                continue
            shape = (len(weight) if weight.ndim else 1, -1)
            (exp_avg, exp_avg_sq), dead_scale = self.moments[name], self._dead_lr_scales.get(name)
            get_backend(weight.device).update_rows(
                weight.view(shape),
                grads[name].view(shape),
                exp_avg.view(shape),
                exp_avg_sq.view(shape),
                norms if name == "W_dec" and not is_crosscoder else None,
                None if dead_scale is None else ever_dead * (dead_scale - 1) + 1,
                self._update_count,
                lr,
                is_enabled,
            )
        if is_crosscoder:
            decoder_constraints.restore_norms(W_dec, norms, self._widths, is_enabled)

    def reset_moments(self, latents: Int[Tensor, " count"]) -> None:
        """Reset the moments of `latents`, which have been reinitialized."""
        for name in self._latent_names:
            first, second = self.moments[name]
            # The bias correction is shared, so a zero second moment would cause huge updates.
            first[latents], second[latents] = 0, second.mean(0)

    def get_latent_tensors(self) -> list[Tensor]:
        """Return the weights, moments and norms that have one row per latent."""
        groups = ([self._weights[name], *self.moments[name]] for name in self._latent_names)
        return [self.decoder_norms, *(tensor for group in groups for tensor in group)]

"""One training step, as a function of tensors that makes no decision on the host."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hooked_sae.ops import EncoderMode
from hooked_sae.sae.activations import Activation
from hooked_sae.sae.module import SAE
from hooked_sae.training.dead_latents import DeadTracker
from hooked_sae.training.distributed import DistributedContext
from hooked_sae.training.gradient import GradientComputer
from hooked_sae.training.loss import Divergence
from hooked_sae.training.metrics import MetricAccumulator
from hooked_sae.training.normalizer import Normalizer
from hooked_sae.training.optimizer import Optimizer, compute_peak_lrs
from hooked_sae.training.recipe import Recipe
from hooked_sae.training.sparsity import SparsityController

State = dict[str, Tensor]
"""The training state as a checkpoint holds it."""


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> State:
    return {f"{prefix}.{name}": tensor.detach() for name, tensor in tensors.items()}


def _select_prefix(prefix: str, state: State) -> State:
    start = f"{prefix}."
    return {key.removeprefix(start): t for key, t in state.items() if key.startswith(start)}


@dataclass(frozen=True)
class StepShape:
    """Everything besides tensor values on which a step depends. Equal shapes share a CUDA graph."""

    activation: Activation
    is_sparse: bool
    dead_capacity: int
    """The number of rows on which the revival runs."""
    is_k_limited: bool = False
    """Whether the activation's `k` is only a capacity, and `target_l0` is the current k."""
    entry_capacity: int | None = None
    """The number of entries that a threshold can select. None means exactly those that it does."""


class TrainingState:
    """The tensors that a step reads and updates in place. Their addresses never change."""

    def __init__(
        self,
        recipe: Recipe,
        state: State,
        *,
        steps: int,
        batch_size: int,
        device: torch.device,
        compute_dtype: torch.dtype,
        micro_batch: int | None,
        distributed: DistributedContext,
    ) -> None:
        assert recipe.lr and recipe.dead_after
        self.batch_size, self.compute_dtype = batch_size, compute_dtype
        self._scales = {name: state[name].cpu() for name in ("latent_scale", "encoder_norm")}
        latent_scale, encoder_norm = map(float, self._scales.values())
        widths = state["widths"].tolist()
        state = {key: tensor.to(device, copy=True) for key, tensor in state.items()}

        self.normalizer = Normalizer(**_select_prefix("normalizer", state))
        self.sae = sae = SAE.from_weights(
            **_select_prefix("sae", state),
            hook=recipe.hook,
            head=recipe.head,
            target_hook=recipe.target_hook,
            activation=recipe.activation,
            subtract_b_dec=False,
            widths=widths,
        )
        lrs = compute_peak_lrs(sae, recipe.lr, encoder_norm, latent_scale)
        dead_lrs = recipe.dead_lr and compute_peak_lrs(
            sae, recipe.dead_lr, encoder_norm, latent_scale
        )
        self.optimizer = Optimizer(sae, lrs, dead_lrs or None, state)
        self.sparsity = SparsityController(
            state["sparsity_coefficient"], state["l0"], latent_scale, steps
        )
        self.tracker = DeadTracker(recipe.dead_after, state)
        self.metrics = MetricAccumulator(_select_prefix("sums", state))
        micro_batch = micro_batch or max(256, 2**28 // sae.d_sae)
        self.compute_gradient = GradientComputer(
            sae, recipe.revival, recipe.matryoshka or (), micro_batch, distributed
        )

        self.lr_multiplier, self.target_l0 = (sae.b_enc.new_ones(()) for _ in range(2))
        """The schedules' current values, which the host writes before each step."""
        self.overflow_count = sae.b_enc.new_zeros((), dtype=torch.long)
        """How many of the latest steps were skipped: the first exceeded its `entry_capacity`."""

    def state_dict(self) -> State:
        return {
            "widths": torch.tensor(self.sae.widths),
            **self._scales,
            **add_prefix("sae", self.sae.tensors()),
            **add_prefix("normalizer", self.normalizer.state_dict()),
            **add_prefix("sums", self.metrics.state_dict()),
            **self.optimizer.state_dict(),
            **self.sparsity.state_dict(),
            **self.tracker.state_dict(),
        }

    def get_state_tensors(self) -> list[Tensor]:
        """Return every tensor that a step can change."""
        return [*TrainingState.state_dict(self).values(), self.overflow_count]


@torch.no_grad()
def run_step(
    state: TrainingState,
    shape: StepShape,
    x: Float[Tensor, "tokens d_in"],
    y: Float[Tensor, "tokens d_out"],
    divergence: Divergence | None = None,
) -> tuple[Float[Tensor, "tokens d_in"], Float[Tensor, "tokens d_out"], Bool[Tensor, ""]]:
    """Train on raw activations. `state.sae.activation` must be `shape.activation`.

    The device skips the update if a value is not finite, or if `overflow_count` is not zero.

    Returns:
        The input and the residual in training units, and whether the update was applied.
    """
    sae, normalizer, tracker = state.sae, state.normalizer, state.tracker
    x, y = normalizer.normalize_input(x), normalizer.normalize_target(y)
    normalized_divergence = divergence and (
        lambda output: divergence(normalizer.to_raw_output(output))
    )
    k_limit = state.target_l0.long() if shape.is_k_limited else None
    mode = EncoderMode(state.compute_dtype, shape.is_sparse, k_limit, shape.entry_capacity)
    dead_indices, dead_mask = tracker.get_revival_inputs(shape.dead_capacity)
    gradient = state.compute_gradient(
        x, y, mode, state.sparsity.coefficient, dead_indices, dead_mask, normalized_divergence
    )

    grad_sums = [gradient.grads[name].sum() for name in ("W_dec", "b_enc")]
    is_enabled = torch.stack([*grad_sums, *gradient.metrics.values()]).sum().isfinite()
    is_non_finite = ~is_enabled
    if gradient.selected_count is not None and shape.entry_capacity is not None:
        is_skipped = (gradient.selected_count > shape.entry_capacity) | (state.overflow_count > 0)
        state.overflow_count.add_(is_skipped)
        is_enabled, is_non_finite = is_enabled & ~is_skipped, is_non_finite & ~is_skipped

    state.optimizer.step(gradient.grads, state.lr_multiplier, tracker.ever_dead, is_enabled)
    l0 = gradient.density.sum()
    tracker.record_batch(gradient.density, state.batch_size, is_enabled)
    state.sparsity.update_coefficient(sae, l0, state.target_l0, tracker.dead, is_enabled)
    previous_extras = {name: extra.clone() for name, extra in sae.extras.items()}
    sae.activation.after_step(sae, gradient.min_active)
    for name, extra in sae.extras.items():
        extra.copy_(torch.where(is_enabled, extra, previous_extras[name]))
    state.metrics.add_step(gradient.metrics | {"l0": l0}, is_enabled, is_non_finite)
    return x, gradient.residual, is_enabled

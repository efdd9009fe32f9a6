"""One SAE in training: the host's decisions between its steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_sae.ops import get_backend, is_sparse_faster
from hooked_sae.ops.cuda_graphs import GraphCache
from hooked_sae.sae.activations import DEFAULT_L0, BatchTopK, Gated, JumpReLU, ReLU, TopK
from hooked_sae.sae.module import SAE
from hooked_sae.training.dead_latents import DeadTracker
from hooked_sae.training.decoder_constraints import compute_summed_norms
from hooked_sae.training.distributed import DistributedContext
from hooked_sae.training.initialization import initialize_sae, initialize_sparsity_coefficient
from hooked_sae.training.loss import Divergence, compute_outlier_scale
from hooked_sae.training.normalizer import Normalizer
from hooked_sae.training.optimizer import get_lr_multiplier
from hooked_sae.training.parameters import get_weight_rows
from hooked_sae.training.recipe import Recipe
from hooked_sae.training.revival import AuxK, GhostGrads, Resample
from hooked_sae.training.step import State, StepShape, TrainingState, add_prefix, run_step

SYNC_INTERVAL = 16
"""Steps between synchronizations with the device."""
_REORDER_INTERVAL = 4 * SYNC_INTERVAL
STATISTICS_SAMPLE_SIZE = 2**13

_LIFT_TOKEN_COUNT, _LIFT_MARGIN = 1024, 0.5
"""The margin is a fraction of a typical active latent."""
_STATIC_TYPES = (ReLU, TopK, BatchTopK, JumpReLU, Gated, GhostGrads, AuxK, Resample, type(None))
"""A subclass may synchronize, draw random numbers or keep Python state, so it runs eagerly."""
_DEAD_CAPACITY_DIVISORS = (64, 16, 4, 2, 1)
"""Of `d_sae`."""
_ENTRY_CAPACITY_FACTOR = 4
"""The initial capacity over the expected entry count, and its growth after an overflow."""
_MAX_GRAPH_WEIGHT_COUNT = 2**28
"""A graph holds its own scratch memory. In a larger SAE the kernels outlast their launches."""


def build_initial_state(
    recipe: Recipe, x: Tensor, y: Tensor, widths: Sequence[int] | None = None
) -> State:
    """Return the state before the first step, from a sample of raw activations."""
    assert recipe.activation
    x, y, widths = x.float(), y.float(), widths or y.shape[1:]
    normalizer = Normalizer.from_sample(
        x[:STATISTICS_SAMPLE_SIZE], y[:STATISTICS_SAMPLE_SIZE], widths
    )
    x, y = normalizer.normalize_input(x), normalizer.normalize_target(y)
    sae = initialize_sae(recipe, normalizer, x, y, widths)
    l0 = sae.compute_latents(x[:256]).count_by_latent().sum() / len(x[:256])
    latent_scale = math.sqrt(sae.d_out / (recipe.activation.target_l0 or max(float(l0), 1)))
    return {
        "step": torch.tensor(0),
        "updates": torch.tensor(0.0),
        "latent_scale": torch.tensor(latent_scale),
        "encoder_norm": sae.W_enc.detach().norm(dim=0).median().clamp(min=0.01),
        "decoder_norms": compute_summed_norms(sae.W_dec.detach(), widths).clamp(min=1e-12),
        "widths": torch.tensor(widths),
        "sparsity_coefficient": torch.tensor(
            initialize_sparsity_coefficient(recipe, latent_scale, (sae, x, y))
        ),
        "l0": l0,
        "synced_l0": l0.clone(),
        **DeadTracker.build_initial_state((l0 / sae.d_sae).repeat(sae.d_sae)),
        **add_prefix("sae", sae.tensors()),
        **add_prefix("normalizer", normalizer.state_dict()),
    }


class SAETrainer(TrainingState):
    def __init__(
        self,
        recipe: Recipe,
        state: State,
        *,
        steps: int,
        distributed: DistributedContext,
        **options: Any,
    ) -> None:
        super().__init__(recipe, state, steps=steps, distributed=distributed, **options)
        assert recipe.activation and recipe.anneal
        self.recipe, self.steps, self.distributed = recipe, steps, distributed
        self.completed_steps, self._synced_l0 = int(state["step"]), float(state["synced_l0"])
        W_enc, W_dec = self.sae.W_enc, self.sae.W_dec
        self._is_static = (
            get_backend(W_enc.device).IS_STATIC
            and distributed.world_size == 1
            and all(type(part) in _STATIC_TYPES for part in (recipe.activation, recipe.revival))
        )
        has_graphs = W_enc.is_cuda and W_enc.numel() + W_dec.numel() <= _MAX_GRAPH_WEIGHT_COUNT
        self._graphs = GraphCache() if has_graphs else None
        peak_l0 = (recipe.activation.target_l0 or DEFAULT_L0) * max(recipe.anneal, 1)
        self._entries_per_token = _ENTRY_CAPACITY_FACTOR * math.ceil(peak_l0)
        self._unconfirmed_batches: list[tuple[int, Tensor, Tensor]] = []
        """With their step indices, until it is known that they fitted in the entry capacity."""

    def state_dict(self) -> State:
        self._repeat_overflowed_steps()
        progress = {"step": self.completed_steps, "synced_l0": self._synced_l0}
        return super().state_dict() | {name: torch.tensor(v) for name, v in progress.items()}

    @property
    def density(self) -> Float[Tensor, " d_sae"]:
        """A running mean of each latent's activation frequency."""
        return self.tracker.density

    @torch.no_grad()
    def step(
        self,
        x: Float[Tensor, "tokens d_in"],
        y: Float[Tensor, "tokens d_out"],
        divergence: Divergence | None = None,
    ) -> None:
        """Train on raw activations. If a value is not finite, the weights do not change."""
        revival, index = self.recipe.revival, self.completed_steps
        is_reset = revival is not None and revival.resets_at(index + 1, self.steps)
        if self._is_static and divergence is None and not is_reset:
            self._run_static_step(index, x, y)
            self.completed_steps += 1
        else:
            self._repeat_overflowed_steps()
            shape = self._prepare_step(index)
            normalized_x, residual, is_applied = run_step(self, shape, x, y, divergence)
            self.completed_steps += 1
            if is_reset and is_applied:
                self._reset_dead_latents(normalized_x, residual)
        if self.completed_steps % SYNC_INTERVAL == 0 or self.completed_steps == self.steps:
            self._sync_host_state()
            if self.recipe.dead_lr and revival and len(self.tracker.dead_indices):
                self._lift_dead_biases(x, y)

    def _prepare_step(self, index: int) -> StepShape:
        """Write the schedules' values for step `index`, and return its shape without padding."""
        self.sae.activation = activation = self.recipe.get_annealed_activation(index / self.steps)
        self.lr_multiplier.fill_(get_lr_multiplier(index, self.steps))
        self.target_l0.fill_(activation.target_l0 or 0)
        is_sparse = is_sparse_faster(self._synced_l0, self.sae.d_sae, self.sae.W_enc.device)
        has_loss = type(self.recipe.revival) not in (Resample, type(None))
        return StepShape(activation, is_sparse, len(self.tracker.dead_indices) if has_loss else 0)

    def _pad_shape(self, shape: StepShape, token_count: int) -> StepShape:
        """Round `shape` up to one of the few that a whole run needs."""
        d_sae, final = self.sae.d_sae, self.recipe.activation
        assert final
        capacities = [0, *(math.ceil(d_sae / divisor) for divisor in _DEAD_CAPACITY_DIVISORS)]
        shape = replace(shape, dead_capacity=min(c for c in capacities if c >= shape.dead_capacity))
        if final.penalised:  # Only the controller reads its `l0`, from `target_l0`.
            capacity = min(self._entries_per_token, d_sae) * token_count
            return replace(
                shape, activation=final, entry_capacity=capacity if shape.is_sparse else None
            )
        if shape.activation != final:
            widest = max(
                self.recipe.get_annealed_activation(0), final, key=lambda a: a.target_l0 or 0
            )
            return replace(shape, activation=widest, is_k_limited=True)
        return shape

    def _run_static_step(self, index: int, x: Tensor, y: Tensor) -> None:
        shape = self._pad_shape(self._prepare_step(index), len(x))
        self.sae.activation = shape.activation
        if shape.entry_capacity is not None:
            self._unconfirmed_batches.append((index, x, y))
        if self._graphs is None:
            run_step(self, shape, x, y)
        else:
            self._graphs.run(shape, partial(run_step, self, shape), (x, y), self.get_state_tensors)

    def _repeat_overflowed_steps(self) -> None:
        """Rerun the steps that the device skipped, with a larger capacity. This synchronizes."""
        while self._unconfirmed_batches:
            skipped_count, batches = int(self.overflow_count), self._unconfirmed_batches
            self._unconfirmed_batches = []
            if skipped_count:
                self._entries_per_token *= _ENTRY_CAPACITY_FACTOR
                self.overflow_count.zero_()
                for batch in batches[-skipped_count:]:
                    self._run_static_step(*batch)

    def _reset_dead_latents(self, x: Tensor, residual: Tensor) -> None:
        assert self.recipe.revival
        if len(dead := self.tracker.dead.nonzero()[:, 0]):
            rng = torch.Generator().manual_seed(self.recipe.seed * 2**32 + self.completed_steps)
            self.recipe.revival.reset(self.sae, dead, x, residual, rng)
            self.distributed.broadcast_tensors(get_weight_rows(self.sae).values())
            self.optimizer.decoder_norms[dead] = compute_summed_norms(
                self.sae.W_dec[dead], self.sae.widths
            )
            self.tracker.tokens_since_active[dead] = 0
            self.optimizer.reset_moments(dead)

    def _lift_dead_biases(self, x: Tensor, y: Tensor) -> None:
        """Raise each dead latent's bias until its largest score in the batch is just under zero.

        Adam moves a bias by a bounded amount per step. An imported latent can be thousands of steps
        from activating, during which the live latents would be distorted to compensate for it.
        """
        x, dead, sae = self.normalizer.normalize_input(x), self.tracker.dead_indices, self.sae
        x = x * compute_outlier_scale(x, self.normalizer.normalize_target(y))[:, None]
        largest = (x[:_LIFT_TOKEN_COUNT] @ sae.W_enc[:, dead]).amax(0)
        floor = -_LIFT_MARGIN * self.sparsity.latent_scale - largest
        sae.b_enc[dead] = sae.b_enc[dead].fmax(floor)
        self.distributed.broadcast_tensors([sae.b_enc.detach()])

    def _sort_by_density(self) -> None:
        """Move the most frequently active latents into the shortest Matryoshka prefixes."""
        tracker = self.tracker
        order = tracker.density.argsort(descending=True, stable=True)
        statistics = [tracker.density, tracker.tokens_since_active, tracker.ever_dead]
        for tensor in [*self.optimizer.get_latent_tensors(), *statistics]:
            tensor.copy_(tensor.index_select(0, order))

    def _sync_host_state(self) -> None:
        self._repeat_overflowed_steps()
        keeps_order = self.recipe.start_from is not None or not self.recipe.matryoshka
        if not keeps_order and self.completed_steps % _REORDER_INTERVAL == 0:
            self._sort_by_density()
        self.tracker.refresh_dead_indices()
        self._synced_l0 = float(self.sparsity.l0)
        if skipped_count := self.metrics.pop_skipped_count():
            raise FloatingPointError(
                f"The loss of {self.sae.site} was not finite in {skipped_count} of the last steps. "
                "Those steps were skipped. Lower lr, or check the activations' scale."
            )

    def pop_metrics(self) -> dict[str, float]:
        """Return the means since the last call, in training units, and the dead-latent counts."""
        self._repeat_overflowed_steps()
        metrics = self.metrics.pop_means()
        if self.sae.activation.penalised:
            metrics["sparsity_weight"] = float(self.sparsity.coefficient)
        metrics["lr"] = (self.recipe.lr or 0) * get_lr_multiplier(self.completed_steps, self.steps)
        return metrics | self.tracker.compute_metrics()

    def export_sae(self, provenance: dict[str, Any]) -> SAE:
        """Return a copy of the SAE that takes raw activations."""
        self._repeat_overflowed_steps()
        training = provenance["training"]
        if self.sae.activation.penalised:
            training = training | {"sparsity_weight": float(self.sparsity.coefficient)}
        provenance = provenance | {"training": training}
        return self.normalizer.to_raw(
            self.sae, activation=self.recipe.activation, provenance=provenance
        )

"""Rejects a run that cannot fit in memory, before any of it is allocated."""

import torch

from hooked_sae.data.shuffle_buffer import check_memory, get_bytes_per_token
from hooked_sae.ops import is_sparse_faster
from hooked_sae.training.data_source import DataSource
from hooked_sae.training.run_config import RunConfig

_BYTES_PER_WEIGHT = 24
"""Float32 weights, gradients, two Adam moments, an exported copy and scratch memory."""
_BYTES_PER_DENSE_SCORE, _BYTES_PER_SPARSE_SCORE = 22, 10
"""Measured peaks per pre-activation, with the copies made by selection, autograd and revival."""
_BYTES_PER_INDEX = 16
"""An int64 index in its permutation, and again in the concatenation of the permutations."""


def check_peak_memory(
    source: DataSource, config: RunConfig, micro_batch: int | None, device: torch.device
) -> None:
    """Add up the weights, the buffer, and one micro-batch's pre-activations in the largest SAE."""
    weight_count, step_bytes, batch_size = 0, 0, config.batch_size // config.processes
    for recipe, sites in zip(config.recipes, source.site_mappings, strict=True):
        assert recipe.d_sae and recipe.activation
        d_sae, d_in, d_out = recipe.d_sae, sites.d_in, sites.d_out
        weight_count += d_sae * (d_in + d_out) + (d_in * d_out if recipe.skip else 0)
        is_sparse = is_sparse_faster(recipe.activation.target_l0 or 0, d_sae, device)
        token_count = min(batch_size, micro_batch or max(256, 2**28 // d_sae))
        score_bytes = _BYTES_PER_SPARSE_SCORE if is_sparse else _BYTES_PER_DENSE_SCORE
        step_bytes = max(step_bytes, token_count * d_sae * score_bytes)
    order_length = config.reuse * config.buffer_tokens
    order_bytes = {f"the shuffled order at reuse={config.reuse:,}": order_length * _BYTES_PER_INDEX}
    required_bytes = {
        f"{weight_count:,} weights": weight_count * _BYTES_PER_WEIGHT,
        "a step": step_bytes,
        "the buffer": config.buffer_tokens * get_bytes_per_token(source.stream),
    }
    advice = "Lower reuse, d_sae, micro_batch, buffer_gb or buffer_tokens, or train fewer SAEs."
    check_memory(required_bytes | order_bytes, device, advice)
    check_memory(order_bytes, torch.device("cpu"), "Lower reuse or buffer_tokens.")

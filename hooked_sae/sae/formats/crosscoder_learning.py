"""crosscoder_learning's state dicts: a trainer's `.pt` file, or the Hub's `model.safetensors`."""

from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from hooked_sae.sae.activations import BatchTopK, ReLU
from hooked_sae.sae.formats import common
from hooked_sae.sae.formats.common import UNKNOWN, Arguments
from hooked_sae.sae.formats.source import SAESource

WEIGHTS = "model.safetensors"
_NORMS = ("CROSSCODER", "SAE", "MIXED", "NONE", "DECOUPLED")
"""Indexed by `code_normalization_id - 1`."""


def find_weights(source: SAESource) -> Path | None:
    """Check the config first: a language model's file has the same name, and is large."""
    if source.file_name not in (None, WEIGHTS):
        return None
    config = source.read_optional_json("config.json")
    return source.find_file(WEIGHTS) if "dict_size" in config else None


def pop_normalizer(state: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Remove the normaliser's buffers. If it is set, return its elementwise mean and scale."""
    names = ("activation_mean", "activation_std", "activation_global_scale", "target_rms")
    mean, std, global_scale, _ = (state.pop(name, None) for name in names)
    if mean is None or mean.isnan().any():
        return None
    # With keep_relative_variance=False, the library stores a global scale of one and ignores it.
    if global_scale is None or (global_scale == 1).all():
        return mean, 1 / (std + 1e-8)
    return mean, global_scale[..., None].expand_as(mean)


def read_sae(source: SAESource, state: dict[str, Any]) -> Arguments:
    """The latents match the library's `get_activations`, which weights them by decoder norm."""
    source.check_overrides("crosscoder_learning")
    config = source.read_optional_json("config.json")
    config = config.get("trainer", config)
    W_enc, b_enc = state["encoder.weight"], state["encoder.bias"]
    W_dec, b_dec = state["decoder.weight"], state["decoder.bias"]
    if len(W_enc) != len(W_dec):
        raise source.build_unsupported_error("an encoder that reads only some of the sources")
    norms = _compute_code_norms(source, W_dec, state, config)
    W_enc, b_enc, W_dec = W_enc * norms, b_enc * norms, W_dec / norms[:, None]

    if normalizer := pop_normalizer(state):
        mean, scale = normalizer
        W_enc, W_dec, b_dec = W_enc * scale[..., None], W_dec / scale[:, None], b_dec / scale + mean
        b_enc = b_enc - mean.flatten() @ W_enc.flatten(0, 1)

    arguments: Arguments = {"activation": ReLU()}
    if "k" in state:
        if state["threshold"] < 0:
            raise ValueError(
                f"{source} was saved before its threshold was first set, so it would not be "
                "sparse. Use a later checkpoint."
            )
        threshold = state["threshold"].expand_as(b_enc)
        arguments = {"activation": BatchTopK(int(state["k"])), "threshold": threshold}
    return arguments | {
        "W_enc": rearrange(W_enc, "source d latent -> (source d) latent"),
        "b_enc": b_enc,
        "W_dec": rearrange(W_dec, "source latent d -> latent (source d)"),
        "b_dec": b_dec.flatten(),
        "subtract_b_dec": False,
        "hook": [UNKNOWN] * len(W_dec),
        "provenance": common.build_provenance("crosscoder_learning"),
    }


def _compute_code_norms(
    source: SAESource,
    W_dec: Float[Tensor, "source latent d"],
    state: dict[str, Any],
    config: dict[str, Any],
) -> Float[Tensor, " latent"]:
    method = str(config.get("code_normalization") or _NORMS[0]).upper()
    if "code_normalization_id" in state:
        method = dict(enumerate(_NORMS, 1)).get(int(state["code_normalization_id"]), "unknown")
    source_norms = W_dec.norm(dim=2)
    summed, joint = source_norms.sum(0), source_norms.norm(dim=0)
    norms = {"CROSSCODER": summed, "SAE": joint, "NONE": torch.ones_like(joint)}
    if method == "MIXED":
        norms[method] = config.get("code_normalization_alpha_sae", 1.0) * joint
        norms[method] += config.get("code_normalization_alpha_cc", 0.1) * summed
    if method not in norms:
        raise source.build_unsupported_error(f"the code normalization {method!r}")
    return norms[method].clamp(min=1e-12)

"""The state dicts of openai/sparse_autoencoder, which record neither site nor normalisation."""

from typing import Any

from hooked_sae.sae.activations import Activation, ReLU, TopK
from hooked_sae.sae.formats import common
from hooked_sae.sae.formats.common import UNKNOWN, Arguments
from hooked_sae.sae.formats.source import SAESource

IDENTIFYING_KEY = "pre_bias"
"""Distinguishes these files from other state dicts."""


def read_sae(source: SAESource, state: dict[str, Any]) -> Arguments:
    source.check_overrides("OpenAI", "normalize")
    name, options = state.get("activation", "ReLU"), state.get("activation_state_dict", {})
    activation: Activation
    if name == "ReLU":
        activation = ReLU()
    elif name == "TopK" and options["postact_fn"] == "ReLU":
        activation = TopK(options["k"])
    else:
        suffix = f" followed by {options['postact_fn']}" if name == "TopK" else ""
        raise source.build_unsupported_error(f"the activation {name}{suffix}")
    if source.overrides.normalize not in ("layer_norm", "none"):
        raise source.build_missing_error(
            "whether its inputs were layer-normed",
            'normalize="layer_norm" (OpenAI\'s v5 SAEs) or "none" (v1 and v4), along with hook=',
        )
    is_tied = "decoder.linear.weight" in state
    return {
        "W_enc": state["encoder.weight"].T,
        "b_enc": state["latent_bias"],
        "W_dec": state["encoder.weight"] if is_tied else state["decoder.weight"].T,
        "b_dec": state["pre_bias"],
        "subtract_b_dec": True,
        "hook": UNKNOWN,
        "activation": activation,
        "normalize": None if source.overrides.normalize == "none" else source.overrides.normalize,
        "provenance": common.build_provenance("openai"),
    }

"""dictionary_learning's state dicts: a trainer's `ae.pt`, or one of its checkpoints.

Its fork crosscoder_learning writes the same, with an activation normaliser in `BatchTopKSAE`.
"""

import re
from typing import Any

from hooked_sae.sae.activations import Activation, BatchTopK, Gated, JumpReLU, ReLU, TopK
from hooked_sae.sae.formats import common, crosscoder_learning
from hooked_sae.sae.formats.common import UNKNOWN, Arguments
from hooked_sae.sae.formats.source import SAESource

WEIGHTS = "ae.pt"


def read_sae(source: SAESource, state: dict[str, Any]) -> Arguments:
    source.check_overrides("dictionary_learning", "dict_class")
    parent = "../" if source.directory.name == "checkpoints" else ""
    config = source.read_optional_json(parent + "config.json")
    trainer, buffer = config.get("trainer", {}), config.get("buffer", {})
    if not trainer and "dict_size" in config:  # crosscoder_learning's config on the Hub.
        trainer = config
    if "activation_mean" in state:
        trainer = trainer | {"dict_class": "BatchTopKSAE"}
    normalizer = crosscoder_learning.pop_normalizer(state)
    # A mid-run backup wraps the weights, which are still in the units of training.
    state, norm_factor = (state["ae"], state.get("norm_factor")) if "ae" in state else (state, None)
    arguments = common.rename_tensors(state, W_enc="encoder.weight.T", W_dec="decoder.weight.T")
    if "W_enc" not in arguments:
        raise source.build_layout_error(state)
    is_identified = trainer or re.fullmatch(r"ae(_\d+)?\.pt", source.file_name or WEIGHTS)
    if not is_identified and source.overrides.processing is None:
        raise source.build_missing_error(
            "its hook or the model's weight processing",
            "hook=, and processing=[] for none or else the steps. TransformerLens before version 3 "
            'applied ["fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"] '
            "by default",
        )
    for old_name in ("bias", "decoder.bias", "decoder_bias"):
        arguments = common.rename_tensors(arguments, b_dec=old_name)
    arguments = common.rename_tensors(arguments, b_enc="encoder.bias", b_mag="mag_bias")
    arguments = common.rename_tensors(arguments, b_enc="gate_bias")
    activation = _convert_activation(source, trainer, arguments)
    if norm_factor is not None:
        for name in ("b_enc", "b_dec", *activation.scales_with_latents):
            arguments[name] = arguments[name] * norm_factor
    if normalizer:
        mean, scale = normalizer
        arguments["W_enc"] = arguments["W_enc"] * scale[:, None]
        arguments["W_dec"] = arguments["W_dec"] / scale
        arguments["b_dec"] = arguments["b_dec"] / scale + mean
    return arguments | {
        "activation": activation,
        "subtract_b_dec": not ("decoder.bias" in state or isinstance(activation, JumpReLU)),
        "hook": _parse_submodule_name(trainer.get("submodule_name") or "", buffer.get("io")),
        "provenance": common.build_provenance(
            "dictionary_learning", trainer.get("lm_name"), context=buffer.get("ctx_len")
        ),
    }


def _convert_activation(
    source: SAESource, trainer: dict[str, Any], arguments: Arguments
) -> Activation:
    """Infer the activation from the tensors, as some trainers record the wrong class name."""
    name = source.overrides.dict_class or trainer.get("dict_class")
    k = arguments.pop("k", trainer.get("k"))
    if "r_mag" in arguments:
        arguments["b_mag"] = common.convert_magnitude_bias(arguments, -1)
        return Gated()
    if k is None:
        if name not in (None, "AutoEncoder", "AutoEncoderNew", "JumpReluAutoEncoder"):
            raise source.build_unsupported_error(f"the class {name!r} with no k")
        return JumpReLU() if "threshold" in arguments else ReLU()
    is_matryoshka = arguments.pop("group_sizes", None) is not None
    if is_matryoshka and name != "AutoEncoderTopK":
        name = "BatchTopKSAE"
    if name is None:
        raise source.build_missing_error(
            "whether it keeps k latents or those over its threshold",
            'dict_class="AutoEncoderTopK" or "BatchTopKSAE"',
        )
    threshold = arguments.pop("threshold", None)
    if name == "AutoEncoderTopK":
        return TopK(int(k))
    if name != "BatchTopKSAE":
        raise source.build_unsupported_error(f"the class {name!r}")
    if threshold is None or threshold < 0:
        raise ValueError(
            f"{source} was saved before its threshold was first set, so it would not be sparse. "
            'Use a later checkpoint, or keep k latents per token with dict_class="AutoEncoderTopK".'
        )
    arguments["threshold"] = threshold.expand_as(arguments["b_enc"])
    return BatchTopK(int(k))


def _parse_submodule_name(name: str, side: str | None) -> str:
    """`submodule_name` is free text, so only two unambiguous forms are accepted."""
    if (match := re.fullmatch(r"resid_post_layer_(\d+)", name)) and side in ("out", None):
        return f"blocks.{match[1]}.hook_resid_post"
    input_hook, output_hook = common.get_module_hooks(name)
    return {"in": input_hook, "out": output_hook}.get(side or "", UNKNOWN)

"""SAELens's format, version 6 and earlier: final SAEs and checkpoints."""

import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hooked_sae.io import serialization
from hooked_sae.sae.activations import Activation, BatchTopK, Gated, JumpReLU, ReLU, TopK
from hooked_sae.sae.formats import common
from hooked_sae.sae.formats.common import UNKNOWN, Arguments
from hooked_sae.sae.formats.source import SAESource
from hooked_sae.sae.provenance import PROCESSING, VERSION_KEYS

if TYPE_CHECKING:
    from hooked_sae.sae.module import SAE

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
_IMPORT_NORMALIZE = {"layer_norm": "layer_norm", "constant_norm_rescale": "constant_norm"}
_EXPORT_NORMALIZE = {name: saelens_name for saelens_name, name in _IMPORT_NORMALIZE.items()}
_ARCHITECTURES = {
    ReLU: "standard",
    TopK: "topk",
    BatchTopK: "jumprelu",
    JumpReLU: "jumprelu",
    Gated: "gated",
}


def read_sae(source: SAESource, tensors: dict[str, Tensor]) -> Arguments:
    saved_config = source.read_json(CONFIG)
    arguments = convert_sae(source, flatten_config(source, saved_config), tensors)
    options = saved_config.get("model_from_pretrained_kwargs") or {}
    is_legacy = "metadata" not in saved_config
    if (
        is_legacy
        and source.overrides.processing is None
        and "center_writing_weights" not in options
    ):
        raise source.build_missing_error(
            "how the model's weights were processed, and early SAELens processed them by default",
            'processing=[] for none, or the steps: ["center_writing_weights"] for the GPT-2 '
            "residual SAEs",
        )
    return arguments


def flatten_config(source: SAESource, cfg: dict[str, Any]) -> dict[str, Any]:
    """Convert a config of any version to version 6 keys, with its metadata at the top level."""
    return cfg | cfg["metadata"] if "metadata" in cfg else _migrate_legacy_config(source, cfg)


def convert_sae(source: SAESource, cfg: dict[str, Any], tensors: dict[str, Tensor]) -> Arguments:
    source.check_overrides("SAELens", "scale", "normalize")
    is_transcoder = cfg["architecture"].endswith("transcoder")
    arguments = common.rename_tensors(tensors, b_enc="b_gate", W_skip="W_skip.T")
    arguments["activation"] = _convert_activation(source, cfg, arguments)
    arguments["subtract_b_dec"] = not is_transcoder and cfg.get("apply_b_dec_to_input", True)
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in arguments:
            arguments["W_dec"] = arguments["W_dec"] * arguments.pop(name)[:, None]
    if cfg.get("rescale_acts_by_decoder_norm"):
        norms = arguments["W_dec"].norm(dim=1).clamp(min=1e-8)
        arguments |= {name: arguments[name] * norms for name in ("W_enc", "b_enc")}
        arguments["W_dec"] = arguments["W_dec"] / norms[:, None]
    _fold_normalization(source, cfg.get("normalize_activations", "none"), arguments)

    def get_hook(key: str) -> str:
        name = cfg.get(key) or UNKNOWN
        by_module = cfg.get("model_class_name") == "AutoModelForCausalLM"
        return common.get_module_hooks(name)[1] if by_module or "hook" not in name else name

    options = cfg.get("model_from_pretrained_kwargs") or {}
    return arguments | {
        "hook": get_hook("hook_name"),
        "head": cfg.get("hook_head_index"),
        "target_hook": get_hook("hook_name_out") if is_transcoder else None,
        "provenance": common.build_provenance(
            "saelens",
            cfg.get("model_name"),
            processing=[step for step in PROCESSING if options.get(step)],
            bos=cfg.get("prepend_bos"),
            context=cfg.get("context_size"),
            **{key: options.get(key) for key in VERSION_KEYS},
        ),
    }


def _migrate_legacy_config(source: SAESource, legacy: dict[str, Any]) -> dict[str, Any]:
    """Convert a config from before version 6 to version 6 keys."""
    cfg = {"architecture": "standard", "prepend_bos": True} | legacy
    cfg.setdefault("hook_name", legacy.get("hook_point"))
    cfg.setdefault("hook_head_index", legacy.get("hook_point_head_index"))
    if not isinstance(scaled := legacy.get("normalize_activations"), str):
        cfg["normalize_activations"] = "expected_average_only_in" if scaled else "none"
    function = legacy.get("activation_fn_str") or legacy.get("activation_fn") or "relu"
    options = legacy.get("activation_fn_kwargs") or {}
    if function == "topk" or cfg["architecture"] == "topk":
        architecture = "abstopk" if options.get("signed") else "topk"
        return cfg | options | {"architecture": architecture}
    if function != "relu":
        raise source.build_unsupported_error(f"the activation {function!r}")
    return cfg


def _convert_activation(source: SAESource, cfg: dict[str, Any], arguments: Arguments) -> Activation:
    """Return the activation, and convert its tensors in `arguments` in place."""
    match re.sub(r"_?(skip_)?transcoder$", "", cfg["architecture"]) or "standard":
        case "standard":
            return ReLU()
        case "topk":
            return TopK(cfg["k"])
        case "gated":
            arguments["b_mag"] = common.convert_magnitude_bias(arguments, -1)
            return Gated()
        case "jumprelu":
            if "log_threshold" in arguments:
                arguments["threshold"] = arguments.pop("log_threshold").exp()
            return JumpReLU()
        case "batchtopk" | "matryoshka_batchtopk":
            arguments["threshold"] = arguments.pop("topk_threshold").expand_as(arguments["b_enc"])
            return BatchTopK(max(1, round(cfg["k"])))
    raise source.build_unsupported_error(f"the architecture {cfg['architecture']!r}")


def _fold_normalization(source: SAESource, mode: str, arguments: Arguments) -> None:
    """Convert `arguments` to take raw activations. Unlike a checkpoint, a final SAE has "none"."""
    scale = source.overrides.scale
    if source.overrides.normalize is not None:
        mode = _EXPORT_NORMALIZE.get(source.overrides.normalize, source.overrides.normalize)
        if mode not in (*_IMPORT_NORMALIZE, "none"):
            raise ValueError(f"normalize must be layer_norm, constant_norm or none, not {mode!r}.")
    if mode in _IMPORT_NORMALIZE:
        source.check_overrides(f"{mode} SAELens", "normalize")
        arguments["normalize"] = _IMPORT_NORMALIZE[mode]
    elif mode == "covariance_whitening":
        if (path := source.find_file("activation_whitening.safetensors")) is None:
            raise FileNotFoundError(
                f"{source} takes whitened inputs: put its activation_whitening.safetensors there."
            )
        _fold_whitening(arguments, **serialization.read_tensors(path))
    elif mode == "expected_average_only_in":
        scale = scale or source.read_optional_json("activation_scaler.json").get("scaling_factor")
        if scale is None:
            remedy = "scale=, which SAELens's pretrained_saes.yaml calls norm_scaling_factor"
            raise source.build_missing_error("its input scale", remedy)
    elif mode != "none":
        raise source.build_unsupported_error(f"the normalisation {mode!r}")
    if scale is not None:
        arguments["W_enc"] = arguments["W_enc"] * scale
        arguments |= {name: arguments[name] / scale for name in ("W_dec", "b_dec")}


def _fold_whitening(
    arguments: Arguments, mean: Tensor, matrix: Tensor, inverse_matrix: Tensor
) -> None:
    W_enc = matrix.double() @ arguments["W_enc"].double()
    if not arguments["subtract_b_dec"]:
        arguments["b_enc"] = arguments["b_enc"] - mean.double() @ W_enc
    arguments["W_enc"] = W_enc.to(arguments["W_enc"].dtype)
    arguments["W_dec"] = arguments["W_dec"].double() @ inverse_matrix.double()
    arguments["b_dec"] = arguments["b_dec"].double() @ inverse_matrix.double() + mean


@torch.no_grad()
def serialize_sae(sae: "SAE") -> tuple[dict[str, Any], dict[str, Tensor]]:
    architecture, is_transcoder = _ARCHITECTURES.get(type(sae.activation), ""), sae.is_transcoder
    is_hook_z = bool(re.search(r"attn\.(hook_z|o\.hook_in)$", sae.reads[0].name))
    all_heads = is_hook_z and sae.head is None
    common.check_expressible(
        "saelens",
        sae,
        {
            f"the activation {sae.activation}": not architecture,
            "a gated transcoder": is_transcoder and architecture == "gated",
            "a transcoder that reads every head": is_transcoder and all_heads,
            "a skip outside a transcoder": sae.W_skip is not None and not is_transcoder,
        },
    )
    subtract = sae.subtract_b_dec and not is_transcoder
    tensors = sae.tensors() | {"b_enc": common.convert_encoder_bias(sae, subtract)}
    if architecture == "gated":
        tensors["b_mag"] = common.convert_magnitude_bias(tensors, +1)
        tensors["b_gate"] = tensors.pop("b_enc")
    if is_transcoder:
        parts = [architecture] * (architecture != "standard") + ["skip"] * (sae.W_skip is not None)
        architecture = "_".join([*parts, "transcoder"])
    cfg = {
        "architecture": architecture,
        "d_in": sae.d_in,
        "d_sae": sae.d_sae,
        "dtype": str(sae.W_enc.dtype).removeprefix("torch."),
        "device": "cpu",
        "apply_b_dec_to_input": subtract,
        "normalize_activations": _EXPORT_NORMALIZE[sae.normalize] if sae.normalize else "none",
        "reshape_activations": "hook_z" if all_heads else "none",
        "metadata": _build_metadata(sae),
    }
    if isinstance(sae.activation, TopK):
        cfg |= {"k": sae.activation.k, "rescale_acts_by_decoder_norm": False}
    if is_transcoder:
        cfg["d_out"] = sae.d_out
    return cfg, common.rename_tensors(tensors, W_skip="W_skip.T")


def _build_metadata(sae: "SAE") -> dict[str, Any]:
    origin = common.get_public_provenance(sae)
    return {
        "sae_lens_version": "6.0.0",  # Without it, SAELens reads the file as a legacy format.
        "sae_lens_training_version": None,
        "model_name": origin.model.name,
        "model_from_pretrained_kwargs": dict.fromkeys(sae.processing, True) | origin.model.version,
        # SAELens recognizes a per-head hook only by this name.
        "hook_name": sae.hook.replace("attn.o.hook_in", "attn.hook_z"),
        "hook_head_index": sae.head,
        "hook_name_out": sae.target_hook,
        "context_size": origin.rule.context,
        "prepend_bos": origin.rule.bos,
        "exclude_special_tokens": True if origin.training else None,
    }

"""Gemma Scope (`params.npz`) and Gemma Scope 2 (`params.safetensors`): JumpReLU throughout."""

import re

from torch import Tensor

from hooked_sae.sae.activations import JumpReLU
from hooked_sae.sae.formats import common
from hooked_sae.sae.formats.common import UNKNOWN, Arguments
from hooked_sae.sae.formats.source import SAESource

WEIGHTS_V1, WEIGHTS_V2 = "params.npz", "params.safetensors"
# The input hook and a transcoder's output hook, by the site's name in repository paths.
_SITES = {
    "res": ("hook_resid_post", None),
    "mlp": ("hook_mlp_out", None),
    "att": ("attn.hook_z", None),
    "transcoders": ("ln2.hook_normalized", "hook_mlp_out"),
    "resid_post": ("hook_resid_post", None),
    "mlp_out": ("hook_mlp_out", None),
    "attn_out": ("attn.hook_z", None),
    "transcoder": ("mlp.hook_in", "hook_mlp_out"),
}


def read_v1(source: SAESource, tensors: dict[str, Tensor]) -> Arguments:
    """There is no config: the site and the model are parsed from the path."""
    arguments, model = _convert_weights(source, tensors), None
    if release := re.search(r"gemma-scope-(\d+b)-(pt|it)-(res|mlp|att|transcoders)\b", str(source)):
        model = f"google/gemma-2-{release[1]}" + "-it" * (release[2] == "it")
        if layer := re.search(r"/layer_(\d+)/width_", str(source)):
            arguments |= _get_site_hooks(release[3], layer[1])
    if "/embedding/width_" in str(source) or source.overrides.hook == "hook_embed":
        # These were trained on embeddings before Gemma multiplies them by sqrt(d).
        gain = len(arguments["W_enc"]) ** 0.5
        arguments |= {"hook": "hook_embed", "W_enc": arguments["W_enc"] / gain}
        arguments |= {name: arguments[name] * gain for name in ("W_dec", "b_dec")}
    arguments["provenance"] = common.build_provenance("gemma_scope", model, bos=True, context=1024)
    return arguments


def read_v2(source: SAESource, tensors: dict[str, Tensor]) -> Arguments:
    config = source.read_optional_json("config.json")
    if (architecture := config.get("architecture", "jump_relu")) != "jump_relu":
        raise source.build_unsupported_error(f"the architecture {architecture!r}")
    if (sae_type := config.get("type", "sae")) not in ("sae", "transcoder"):
        raise source.build_unsupported_error(f"the type {sae_type!r}")
    arguments, model = _convert_weights(source, tensors), config.get("model_name")
    if release := re.search(r"gemma-scope-2-(\d+[bm]-(?:pt|it))\b", str(source)):
        model = f"google/gemma-3-{release[1]}".replace("270m-pt", "270m")
    path_match = re.search(
        r"/(resid_post|mlp_out|attn_out|transcoder)(?:_all)?/layer_(\d+)_", str(source)
    )
    if reads := config.get("hf_hook_point_in"):
        writes = config.get("hf_hook_point_out") or reads
        arguments["hook"] = _parse_hook_point(reads)
        arguments["target_hook"] = None if writes == reads else _parse_hook_point(writes)
    elif path_match:
        arguments |= _get_site_hooks(path_match[1], path_match[2])
    elif "W_skip" in arguments:
        arguments["target_hook"] = UNKNOWN
    provenance = common.build_provenance("gemma_scope_2", model, bos=True, context=1024)
    return arguments | {"provenance": provenance}


def _convert_weights(source: SAESource, tensors: dict[str, Tensor]) -> Arguments:
    source.check_overrides("Gemma Scope")
    arguments = common.rename_tensors(
        tensors, W_enc="w_enc", W_dec="w_dec", W_skip="affine_skip_connection"
    )
    if arguments["W_dec"].ndim > 2:
        raise source.build_unsupported_error("a decoder that writes to several layers")
    return arguments | {"hook": UNKNOWN, "activation": JumpReLU(), "subtract_b_dec": False}


def _get_site_hooks(site_name: str, layer: str) -> Arguments:
    reads, writes = (name and f"blocks.{layer}.{name}" for name in _SITES[site_name])
    return {"hook": reads, "target_hook": writes}


def _parse_hook_point(hook_point: str) -> str:
    module, _, side = hook_point.rpartition(".")
    input_hook, output_hook = common.get_module_hooks(module)
    return {"input": input_hook, "output": output_hook}.get(side, UNKNOWN)

"""circuit-tracer's per-layer transcoders: `layer_N.safetensors` files beside a `config.yaml`."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from hooked_sae.io.yaml_io import read_yaml
from hooked_sae.sae.activations import JumpReLU, ReLU, TopK
from hooked_sae.sae.formats import common
from hooked_sae.sae.formats.common import UNKNOWN, Arguments
from hooked_sae.sae.formats.source import SAESource

CONFIG, THRESHOLD = "config.yaml", "activation_function.threshold"
WEIGHTS_PATTERN = re.compile(r"layer_(\d+)\.safetensors")


def read_config(source: SAESource) -> dict[str, Any]:
    """Return circuit-tracer's config, or an empty one if `source` has none."""
    path = source.find_file(CONFIG)
    # Another program's config.yaml may not be parseable without its custom tags.
    config = read_yaml(path) if path and b"model_kind" in path.read_bytes() else None
    if not isinstance(config, dict) or "model_kind" not in config:
        return {}
    if (kind := config["model_kind"]) != "transcoder_set":
        raise source.build_unsupported_error(f"circuit-tracer's model_kind {kind!r}")
    return config


def get_layer_hooks(config: dict[str, Any], layer: int) -> dict[str, str]:
    keys = {"hook": "feature_input_hook", "target_hook": "feature_output_hook"}
    return {
        name: f"blocks.{layer}.{config[key]}" if key in config else UNKNOWN
        for name, key in keys.items()
    }


def read_sae(source: SAESource, tensors: dict[str, Tensor]) -> Arguments:
    source.check_overrides("circuit-tracer")
    layer, config = int(re.sub(r"\D", "", source.file_name or "")), read_config(source)
    patterns = {name: getattr(source.overrides, name) for name in ("hook", "target_hook")}
    hooks = {n: v.replace("*", str(layer)) for n, v in patterns.items() if isinstance(v, str)}
    source.overrides = replace(source.overrides, **hooks)  # type: ignore[arg-type]
    metadata = config.get("hooked_sae", {})
    arguments = common.rename_tensors(
        tensors, W_enc="W_enc.T", W_skip="W_skip.T", threshold=THRESHOLD
    )
    if padding := metadata.get("padding"):  # The constant latents of a TopK export.
        arguments["W_enc"] = arguments["W_enc"][:, :-padding]
        arguments |= {name: arguments[name][:-padding] for name in ("b_enc", "W_dec")}
    if config.get("activation") == "topk":
        if "k" not in config:
            raise source.build_missing_error("k", f"it by adding a line 'k: ...' to {CONFIG}")
        arguments["activation"] = TopK(config["k"])
    elif "threshold" in arguments:
        threshold = arguments["threshold"].expand_as(arguments["b_enc"])
        arguments |= {"activation": JumpReLU(), "threshold": threshold}
    else:
        arguments["activation"] = ReLU()
    record = metadata.get("record", {})
    # circuit-tracer starts every prompt with a special token, even if the tokenizer does not.
    record["bos"] = record.get("bos") is not False
    provenance = common.build_provenance("circuit_tracer", config.get("model_name"), **record)
    return arguments | get_layer_hooks(config, layer) | {"provenance": provenance}

"""circuit-tracer's formats: a graph for its viewer, and transcoders for its loader."""

import json
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor

from hooked_sae.analysis.circuits.effects import TraceContext
from hooked_sae.analysis.circuits.layers import Layer, Transcoders, find_layers
from hooked_sae.analysis.tokens import Vocabulary
from hooked_sae.io import atomic_io, serialization
from hooked_sae.io.sanitize import remove_local_paths
from hooked_sae.models.bridge import Model, get_processing_steps
from hooked_sae.sae.activations import BatchTopK, Gated, JumpReLU, ReLU, TopK
from hooked_sae.sae.formats import circuit_tracer
from hooked_sae.sae.formats.common import get_public_provenance
from hooked_sae.sae.module import SAE

if TYPE_CHECKING:
    from hooked_sae.analysis.circuits.graph import Graph

_INDEX_FILE, _CONFIG_FILE = "graph-metadata.json", circuit_tracer.CONFIG
_GENERATOR_TAG = {"generator": "hooked_sae"}


def check_json_path(path: Path) -> None:
    """Raise unless both `path` and the viewer's index in its directory may be written."""
    if path.name == _INDEX_FILE:
        raise ValueError(f"{_INDEX_FILE} is the name of the viewer's index. Choose another path.")
    _check_json_overwrite(path, "a graph", "links")
    _check_json_overwrite(path.with_name(_INDEX_FILE), "an index of graphs", "graphs")


def _check_json_overwrite(path: Path, description: str, required_key: str) -> None:
    def is_generated() -> bool:
        content = serialization.read_json(path)
        return content["generator"] == _GENERATOR_TAG["generator"] and required_key in content

    atomic_io.check_overwrite([path], description, ours=is_generated)


def write_graph_json(graph: "Graph", path: Path) -> None:
    """Write `graph` to `path`, and add it to the directory's index, which the viewer reads."""
    context = graph.context
    prompt_tokens = Vocabulary(context.model).decode_pieces(context.tokens[0].tolist())
    metadata = {
        "slug": path.stem,
        "scan": _build_scan(context),
        "transcoder_list": [],
        "prompt_tokens": prompt_tokens,
        "prompt": "".join(prompt_tokens),
        "node_threshold": graph.node_threshold,
        "schema_version": 1,
    }
    nodes = {node.Index: _serialize_node(context, node) for node in graph.nodes.itertuples()}
    links = [
        {"source": nodes[source]["node_id"], "target": nodes[target]["node_id"], "weight": weight}
        for source, target, weight in graph.edges.itertuples(index=False)
    ]
    view = {"pinnedIds": [], "supernodes": [], "linkType": "both", "clickedId": "", "sg_pos": ""}
    content = {"metadata": metadata, "qParams": view, "nodes": [*nodes.values()], "links": links}
    with atomic_io.replace_file(path) as temporary:
        temporary.write_text(json.dumps(_GENERATOR_TAG | content, allow_nan=False), "utf-8")
    with atomic_io.replace_file(index_path := path.with_name(_INDEX_FILE)) as temporary:
        entries = serialization.read_json(index_path)["graphs"] if index_path.exists() else []
        entries = [entry for entry in entries if entry["slug"] != path.stem] + [metadata]
        temporary.write_text(json.dumps(_GENERATOR_TAG | {"graphs": entries}, indent=1), "utf-8")


def _build_scan(context: TraceContext) -> str:
    """Return the id by which the viewer fetches examples and stores the user's annotations.

    The viewer treats any id that does not start with "./" as a repository of published examples.
    """
    saes = {index: layer.transcoder for index, layer in context.layers.items() if layer.transcoder}
    sample = {str(i): torch.stack([sae.b_enc, sae.W_dec[:, 0]]) for i, sae in saes.items()}
    return f"./hooked_sae/{context.model_name}-{serialization.hash_tensors(sample)}"


def _serialize_node(context: TraceContext, node: Any) -> dict[str, Any]:
    layer, position, token_id = node.layer, node.position, node.token_id
    defaults = {
        "layer": str(layer),
        "ctx_idx": position,
        "token_prob": 0.0,
        "is_target_logit": False,
        "run_idx": 0,
        "reverse_ctx_idx": 0,
        "clerp": "",
        "influence": node.cumulative,
        "activation": None,
    }
    if node.kind == "token":
        return defaults | {
            "node_id": f"E_{token_id}_{position}",
            "jsNodeId": f"E_{token_id}-{position}",
            "feature_type": "embedding",
            "feature": position,
            "layer": "E",
        }
    if node.kind == "error":
        # circuit-tracer's id, 0_layer_position, collides with those of latents in layer 0.
        return defaults | {
            "node_id": f"{layer}_-1_{position}",
            "jsNodeId": f"{layer}_-1-{position}",
            "feature_type": "mlp reconstruction error",
            "feature": -1,
        }
    if node.kind == "logit":
        return defaults | {
            "node_id": f"{layer + 1}_{token_id}_{position}",
            "jsNodeId": f"L_{token_id}-{position}",
            "feature_type": "logit",
            "feature": token_id,
            "layer": str(layer + 1),
            "token_prob": node.probability,
            "is_target_logit": token_id == context.logits.token_ids[0],
            "clerp": f'Output "{node.token[1:-1]}" (p={node.probability:.3f})',
            "influence": None,
        }
    latent, features = int(node.latent), context.layers[layer].features
    return defaults | {
        "node_id": f"{layer}_{latent}_{position}",
        "jsNodeId": f"{layer}_{latent}-0",
        "feature_type": "cross layer transcoder",
        "feature": (layer + latent) * (layer + latent + 1) // 2 + latent,
        "clerp": features[latent].label if features else "",
        "activation": node.activation,
    }


def export_transcoders(
    model: Model,
    transcoders: Transcoders,
    path: str | PathLike[str],
    *,
    overwrite: bool = False,
    transfer: bool = False,
) -> Path:
    """Write transcoders in circuit-tracer's format.

    Args:
        model: The transcoders' model, with unprocessed weights.
        transcoders: One transcoder, or its `Features`, for every layer.
        path: The output directory.
        overwrite: Replace an earlier export in `path`.
        transfer: Allow transcoders that were trained on another model.

    Returns:
        The output directory.

    Raises:
        ValueError: If circuit-tracer's format cannot express the transcoders.
        FileExistsError: If `path` has another program's export, or any without `overwrite`.
    """
    directory, layers = Path(path).expanduser(), find_layers(model, transcoders, transfer)
    del layers[-1]
    saes = [layer.transcoder for layer in layers.values() if layer.transcoder]
    if missing := [index for index, layer in layers.items() if layer.transcoder is None]:
        raise ValueError(f"circuit-tracer needs a transcoder in every layer: {missing} have none.")
    if get_processing_steps(model) != []:
        raise ValueError(
            "circuit-tracer runs unprocessed weights, and this model's are processed. Train the "
            "transcoders on load_model(name)."
        )
    input_hooks = {_get_input_hook(model, layer) for layer in layers.values()}
    if len(input_hooks) > 1 or len({sae.W_skip is None for sae in saes}) > 1:
        raise ValueError("circuit-tracer needs the same hooks in all layers, and all or no skips.")
    top_ks = {sae.activation.k if type(sae.activation) is TopK else None for sae in saes}
    if len(top_ks) > 1:
        raise ValueError("circuit-tracer needs TopK with the same k in all layers, or in none.")
    k, rule = top_ks.pop(), get_public_provenance(saes[0]).rule
    config: dict[str, Any] = {
        **_GENERATOR_TAG,
        "model_name": remove_local_paths(model.cfg.model_name, "name"),
        "model_kind": "transcoder_set",
        "feature_input_hook": input_hooks.pop(),
        "feature_output_hook": "hook_mlp_out",
        **({"activation": "topk", "k": k} if k else {}),
        "hooked_sae": {"padding": k or 0, "record": {"bos": rule.bos, "context": rule.context}},
    }
    files = {f"layer_{index}.safetensors": _convert_weights(sae) for index, sae in enumerate(saes)}
    config_path, old_files = directory / _CONFIG_FILE, list(directory.glob("layer_*.safetensors"))
    atomic_io.check_overwrite(
        [config_path, *old_files],
        "a set of transcoders",
        ours=lambda: "generator: hooked_sae" in config_path.read_text("utf-8").splitlines(),
        same=lambda: overwrite,
        remedy="Choose a new directory, or pass overwrite=True.",
    )
    with atomic_io.replace_files(config_path) as staging_directory:
        for name, tensors in files.items():
            serialization.write_tensors(staging_directory / name, tensors)
        (staging_directory / _CONFIG_FILE).write_text(yaml.safe_dump(config), encoding="utf-8")
    for file in old_files:
        if file.name not in files:  # The loader would read it as an additional layer.
            file.unlink()
    return directory


def _get_input_hook(model: Model, layer: Layer) -> str:
    """Return circuit-tracer's name for the hook that the transcoder of `layer` reads."""
    assert layer.input_site and layer.transcoder
    points, block = model.hook_dict, f"blocks.{layer.output_site.layer}"
    if points[f"{block}.hook_mlp_out"] is points[layer.output_site.name]:
        for hook in ("mlp.hook_in", "hook_resid_mid"):
            if points.get(f"{block}.{hook}") is points[layer.input_site.name]:
                return hook
    raise ValueError(
        "circuit-tracer's transcoders read mlp.hook_in or hook_resid_mid and predict hook_mlp_out, "
        f"got one at {layer.transcoder.site}."
    )


@torch.no_grad()
def _convert_weights(sae: SAE) -> dict[str, Tensor]:
    """Express `sae` with circuit-tracer's TopK, or else with a threshold on pre-activations."""
    W_enc, activation_type = sae.W_enc.T, type(sae.activation)
    b_enc = sae.b_enc - W_enc @ sae.b_dec if sae.subtract_b_dec else sae.b_enc
    tensors: dict[str, Tensor] = {"W_dec": sae.W_dec, "b_dec": sae.b_dec}
    tensors |= {} if sae.W_skip is None else {"W_skip": sae.W_skip.T}
    if activation_type is TopK:
        # circuit-tracer's TopK has no ReLU. With k constant zeros, it selects no negative value.
        k = int(sae.activation.target_l0 or 0)
        W_enc, W_dec = (F.pad(matrix, (0, 0, 0, k)) for matrix in (W_enc, sae.W_dec))
        return tensors | {"W_enc": W_enc, "b_enc": F.pad(b_enc, (0, k)), "W_dec": W_dec}
    if activation_type is ReLU:
        threshold = torch.zeros_like(b_enc)
    elif activation_type in (JumpReLU, BatchTopK):
        threshold = sae.extras["threshold"]
    elif activation_type is Gated:  # The gate opens where the magnitude exceeds `b_mag`.
        gain, threshold = sae.extras["r_mag"].exp(), sae.extras["b_mag"]
        W_enc, b_enc = gain[:, None] * W_enc, gain * b_enc + threshold
    else:
        raise ValueError(
            f"circuit-tracer has no equivalent of {sae.activation}. Train with a built-in "
            "activation."
        )
    return tensors | {"W_enc": W_enc, "b_enc": b_enc, circuit_tracer.THRESHOLD: threshold.relu()}

"""Times circuit-tracer on the export of graphs_cost.py, and compares its graph with hooked_sae's.

Needs a separate environment, since circuit-tracer pins older versions of shared dependencies:

python experiments/graphs_peer.py EXPORT_DIRECTORY --batch-size 12
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from circuit_tracer import ReplacementModel, attribute
from circuit_tracer.frontend.graph_models import Model
from circuit_tracer.graph import compute_graph_scores, prune_graph
from circuit_tracer.utils.hf_utils import load_transcoder_from_hub


def get_adjacency_indices(graph, nodes):
    """Return each node's index in `graph.adjacency_matrix`: latents, errors, tokens, logits."""
    latents = [tuple(row) for row in graph.active_features[graph.selected_features].tolist()]
    error_and_token_keys = [
        (layer, p, -1) for layer in [*range(graph.cfg.n_layers), -1] for p in range(graph.n_pos)
    ]
    index_by_key = {key: row for row, key in enumerate(latents + error_and_token_keys)}
    non_logit_keys = nodes.query("kind != 'logit'")[["layer", "position", "latent"]].fillna(-1)
    assert len(latents) == (nodes["kind"] == "latent").sum()
    rows = [index_by_key[key] for key in non_logit_keys.itertuples(index=False, name=None)]
    return np.array([*rows, *range(len(index_by_key), len(graph.adjacency_matrix))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export_directory", type=Path)
    parser.add_argument("--batch-size", type=int, default=12)
    args = parser.parse_args()
    nodes, edges = (
        pd.read_parquet(args.export_directory / f"{name}.parquet") for name in ("nodes", "edges")
    )
    Model.model_validate_json((args.export_directory / "graph.json").read_text())
    transcoder_directory = str((args.export_directory / "transcoders").absolute())
    transcoders, _ = load_transcoder_from_hub(transcoder_directory, lazy_decoder=False)
    model = ReplacementModel.from_pretrained_and_transcoders("gpt2", transcoders, device="cpu")
    tokens = torch.tensor(nodes.query("kind == 'token'")["token_id"].tolist())
    wall, cpu = time.perf_counter(), time.process_time()
    graph = attribute(tokens, model, batch_size=args.batch_size)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20 * 1.024**3
    print(f"{wall:.1f} s, {cpu:.1f} CPU s, peak {peak_gb:.2f} GB")

    indices, expected = get_adjacency_indices(graph, nodes), graph.adjacency_matrix.numpy()
    actual = np.zeros_like(expected)
    actual[indices[edges["target"]], indices[edges["source"]]] = edges["weight"]
    print(
        f"largest edge {np.abs(expected).max():.3g}, "
        f"largest error {np.abs(actual - expected).max():.2g}"
    )
    print("replacement {:.4f}, completeness {:.4f}".format(*compute_graph_scores(graph)))
    keep_mask = prune_graph(graph, 0.99).node_mask.numpy()[indices]
    print(
        f"pruning keeps {keep_mask.sum()} nodes; "
        f"{(keep_mask != nodes['kept']).sum()} differ in hooked_sae"
    )


if __name__ == "__main__":
    main()

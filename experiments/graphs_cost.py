"""The time and peak memory of `trace` on GPT-2, with random transcoders at a mean L0 of 32.

python experiments/graphs_cost.py --tokens 20 --export OUTPUT_DIRECTORY

The transcoders and the graph are written to OUTPUT_DIRECTORY, for graphs_peer.py.
"""

import argparse
import resource
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import hooked_sae as hs

L0, LATENTS = 32, 3072
TEXT = (
    "The committee met on Tuesday to decide whether the old bridge over the river should be "
    "repaired or replaced, and after three hours of argument it agreed only to meet again. "
)


@torch.no_grad()
def iter_random_transcoders(model, tokens, has_skip):
    """Yield a transcoder per layer, with the threshold at which its mean L0 on `tokens` is `L0`."""
    cache, d = model.run_with_cache(tokens, names_filter=is_mlp_input)[1], model.cfg.d_model
    torch.manual_seed(0)
    for layer in range(model.cfg.n_layers):
        x, W_enc = cache[f"blocks.{layer}.mlp.hook_in"][0, 1:], torch.randn(d, LATENTS) / d**0.5
        b_enc = -x.mean(0) @ W_enc
        threshold = (x @ W_enc + b_enc).flatten().topk(L0 * len(x) + 1).values[-2:].mean()
        yield hs.SAE.from_weights(
            W_enc=W_enc,
            b_enc=b_enc,
            W_dec=F.normalize(torch.randn(LATENTS, d)),
            b_dec=0.1 * torch.randn(d),
            W_skip=torch.randn(d, d) / d**0.5 if has_skip else None,
            threshold=threshold.expand(LATENTS),
            activation=hs.JumpReLU(),
            hook=f"blocks.{layer}.mlp.hook_in",
            target_hook=f"blocks.{layer}.hook_mlp_out",
        )


def is_mlp_input(name):
    return name.endswith("mlp.hook_in")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--skip", action="store_true")
    parser.add_argument("--export", type=Path)
    args = parser.parse_args()
    model = hs.load_model("gpt2", "cpu")
    tokens = model.to_tokens(TEXT * 20)[:, : args.tokens]
    transcoders = list(iter_random_transcoders(model, tokens, args.skip))
    wall, cpu = time.perf_counter(), time.process_time()
    graph = hs.trace(model, transcoders, tokens, progress=False)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20 * 1.024**3
    print(f"{graph}\n{wall:.1f} s, {cpu:.1f} CPU s, peak {peak_gb:.2f} GB")
    cpu = time.process_time()
    pruned = graph.prune(0.99)  # Error nodes have most of the influence here.
    print(f"{pruned}\npruned in {time.process_time() - cpu:.1f} CPU s")
    if args.export:
        hs.export_transcoders(model, transcoders, args.export / "transcoders", overwrite=True)
        graph.nodes.assign(kept=graph.nodes.index.isin(pruned.nodes.index)).to_parquet(
            args.export / "nodes.parquet"
        )
        graph.edges.to_parquet(args.export / "edges.parquet")
        graph.prune(0.3, 0.5).save(args.export / "graph.json")


if __name__ == "__main__":
    main()

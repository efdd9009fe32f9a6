"""Scores attribution graphs on 20 prompts, and how well they rank latents by ablation effect.

python experiments/graphs_quality.py SWEEP_DIRECTORY --model distilgpt2

Per prompt, 40 latents are ablated one at a time, measuring the change in the top logit. They are
sampled once from all active latents, and once from those that remain after pruning.
"""

import argparse
from pathlib import Path

import pandas as pd

import hooked_sae as hs

ABLATION_COUNT = 40
PROMPTS = [
    "The capital of France is",
    "Monday, Tuesday, Wednesday,",
    "He was born in the United",
    "The war lasted from 1914 to",
    "She put the book on the",
    "The opposite of hot is",
    "One, two, three, four,",
    "The keys to the cabinet",
    "They moved from Los Angeles to New",
    "The king and the",
    "It was not only cheap but",
    "The film was directed by Steven",
    "Mary said that she had lost",
    "The river flows into the Atlantic",
    "He fought in the Second World",
    "The album was released in",
    "Water is made of hydrogen and",
    "The Prime Minister of the",
    "On the other",
    "The team won the game by a",
]


def compute_correlations(graph, latents, seed):
    """Return Spearman correlations with the ablation effect, in magnitude and signed."""
    sample = latents.sample(min(ABLATION_COUNT, len(latents)), random_state=seed)
    table = graph.check(sample.index).join(sample[["activation", "influence"]])
    unsigned = (
        table.drop(columns=["name", "frozen"]).abs().corr("spearman")["real"].drop("real").to_dict()
    )
    signed = table.assign(activation=-table["activation"]).drop(columns="name").corr("spearman")
    return unsigned | {
        f"signed, {predictor} with {effect}": signed.loc[predictor, effect]
        for predictor in ("predicted", "activation")
        for effect in ("real", "frozen")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep_directory", type=Path)
    parser.add_argument("--model", default="distilgpt2")
    args = parser.parse_args()
    model = hs.load_model(args.model)
    transcoders = [hs.SAE.load(args.sweep_directory / str(i)) for i in range(model.cfg.n_layers)]
    rows = []
    for seed, prompt in enumerate(PROMPTS):
        graph = hs.trace(model, transcoders, prompt, progress=False)
        print(f"{prompt!r}: {graph}", flush=True)
        row = {"replacement": graph.replacement, "completeness": graph.completeness}
        for name, nodes in [("all", graph.nodes), ("pruned", graph.prune().nodes)]:
            correlations = compute_correlations(graph, nodes.query("kind == 'latent'"), seed)
            row |= {f"{name}: {key}": value for key, value in correlations.items()}
            row[f"{name}: wins"] = float(correlations["predicted"] > correlations["activation"])
        rows.append(row)
    print(pd.DataFrame(rows).agg(["mean", "min", "max"]).T.round(2))


if __name__ == "__main__":
    main()

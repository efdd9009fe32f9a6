"""Measures how well latents recover known ground-truth features. Needs the `bench` extra.

    python experiments/synthetic.py [--generator-seed 7] [--seeds 3]

SynthSAEBench at an eighth of its size, generated and scored by `sae_lens.synthetic`.
"""

import argparse
from dataclasses import replace

import pandas as pd
import torch
from sae_lens import synthetic

import hooked_sae as hs

SMALL_RECIPE = hs.Recipe("G", 512, hs.BatchTopK(8))
LARGE_RECIPE = hs.Recipe(
    "G", 2048, hs.BatchTopK(9), lr=0.002, matryoshka=(16, 64, 256, 1024), anneal=4
)
RECIPES = {
    "512 latents": (SMALL_RECIPE, 1),
    "512, Matryoshka": (replace(SMALL_RECIPE, matryoshka=(8, 32, 128, 256), anneal=4), 1),
    "2,048, Matryoshka": (LARGE_RECIPE, 4),
}
"""(recipe, reuse) by label. Tuned with `--generator-seed 42`."""


def build_generator(seed, device="cpu"):
    config = synthetic.SyntheticModelConfig(
        num_features=2048,
        hidden_dim=192,
        firing_probability=synthetic.ZipfianFiringProbabilityConfig(0.5, 0.4, 5e-4),
        hierarchy=synthetic.HierarchyConfig(
            total_root_nodes=16,
            branching_factor=4,
            max_depth=3,
            mutually_exclusive_portion=1.0,
            compensate_probabilities=True,
            scale_children_by_parent=True,
        ),
        orthogonalization=synthetic.OrthogonalizationConfig(num_steps=100, lr=3e-4),
        correlation=synthetic.LowRankCorrelationConfig(rank=25, correlation_scale=0.1),
        mean_firing_magnitudes=synthetic.LinearMagnitudeConfig(5.0, 4.0),
        std_firing_magnitudes=synthetic.FoldedNormalMagnitudeConfig(0.5, 0.5),
        bias=0.5,
        seed=seed,
    )
    return synthetic.SyntheticModel(config, device=str(device))


@torch.no_grad()
def sample_activations(model, sample_count):
    torch.manual_seed(0)
    return torch.cat([model.sample(2000) for _ in range(sample_count // 2000)])


def score_sae(sae, model):
    torch.manual_seed(1)
    result = synthetic.eval_sae_on_synthetic_data(
        sae, model.feature_dict, model.activation_generator, batch_size=2000
    )
    return {"F1": result.classification.f1_score, "MCC": result.mcc, "L0": result.sae_l0}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generator-seed", type=int, default=7)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    model = build_generator(arguments.generator_seed, arguments.device)
    x, rows = sample_activations(model, 2_000_000), []
    for name, (recipe, reuse) in RECIPES.items():
        recipes = [replace(recipe, seed=seed) for seed in range(arguments.seeds)]
        run = hs.train(None, x, recipes, tokens=len(x), reuse=reuse, eval_every=0, progress=False)
        rows += [{"recipe": name} | score_sae(sae, model) for sae in run.saes]
    table = pd.DataFrame(rows).groupby("recipe", sort=False).agg(["mean", "min", "max"])
    print(table.round(3).to_string())

"""SAE quality with the default settings on pythia-14m's residual stream, with 4,096 latents.

python experiments/quality.py TRAIN VALID [PART ...] [--seeds 3]

Each part trains labelled SAEs for each seed. The tables show means and the range of delta CE.
"""

import argparse
from dataclasses import replace
from unittest.mock import patch

import pandas as pd
import torch

import hooked_sae as hs
from hooked_sae.training.settings import Settings

MODEL, BASE_RECIPE = "EleutherAI/pythia-14m", hs.Recipe("blocks.3.hook_resid_pre", 4096)
ACTIVATION_TYPES = [hs.ReLU, hs.TopK, hs.BatchTopK, hs.JumpReLU, hs.Gated]
MINIMAL_EVALUATION = {"eval_tokens": 256, "eval_every": 0, "progress": False}
DEFAULT_REUSE = 3
"""The default `reuse` for `BASE_RECIPE` trained alone. The default for a sweep is lower."""
COLUMNS = {"delta_ce": ".3f", "ce_recovered": ".3f", "kl": ".3f", "fvu_without_outliers": ".3f"}
COLUMNS |= {"l0": ".1f", "dead_fraction": ".1%"}


def train_sweep(model, text, seed_count, recipes, tokens, reuse=DEFAULT_REUSE, **options):
    """Train each of `recipes` with each seed in one run. Return (label, SAE) pairs."""
    arms = [
        (label, replace(r, seed=seed)) for label, r in recipes.items() for seed in range(seed_count)
    ]
    labels, seeded_recipes = zip(*arms, strict=True)
    run = hs.train(
        model, text, seeded_recipes, tokens=tokens, reuse=reuse, **MINIMAL_EVALUATION | options
    )
    return list(zip(labels, run.saes, strict=True))


def get_default_lr(tokens, reuse):
    batch_size = Settings(tokens=tokens).resolve_batch_size(1, reuse)
    return BASE_RECIPE.resolve_defaults(128, 128, tokens, batch_size, reuse).lr


def run_default(model, text, seed_count):
    """The default recipe on 2M tokens."""
    return train_sweep(model, text, seed_count, {"default": BASE_RECIPE}, 2_000_000)


def run_architectures(model, text, seed_count):
    """Every activation at L0 32, on 2M tokens; two are then finetuned on KL for 200,000."""
    recipes = {
        str(activation_type(32)): replace(BASE_RECIPE, activation=activation_type(32))
        for activation_type in ACTIVATION_TYPES
    }
    saes = train_sweep(model, text, seed_count, recipes, 2_000_000, reuse=1)
    options = {"tokens": 200_000, **MINIMAL_EVALUATION}
    return saes + [
        (f"{label}, finetuned", hs.finetune(model, sae, text, **options).sae)
        for label, sae in saes[: 2 * seed_count]
    ]


def run_reuse(model, text, seed_count):
    """The default recipe on 500,000 tokens, each trained on up to eight times."""
    saes = []
    for reuse in (1, 2, 4, 8):
        recipes = {f"reuse={reuse}": BASE_RECIPE}
        saes += train_sweep(model, text, seed_count, recipes, 500_000, reuse)
    return saes


def run_revival(model, text, seed_count):
    """Every activation at L0 16, with and without ghost grads, at 1x and 3x the default lr."""
    lr = get_default_lr(500_000, 1)
    recipes = {
        f"{activation_type(16)}, {lr_factor}x, {'ghost grads' if revival else 'none'}": replace(
            BASE_RECIPE,
            d_sae=2048,
            activation=activation_type(16),
            lr=lr_factor * lr,
            revival=revival,
        )
        for activation_type in ACTIVATION_TYPES
        for lr_factor in (1, 3)
        for revival in (hs.GhostGrads(), None)
    }
    return train_sweep(model, text, seed_count, recipes, 500_000, reuse=1)


def run_rates(model, text, seed_count):
    """Three learning rates in long runs. Needs the text of `corpus.py --packages 200`."""
    saes = []
    for tokens, reuse, center_lr in [(10_000_000, 3, 0.00399), (50_000_000, 1, 0.00429)]:
        name = f"{tokens:,} tokens, reuse={reuse}, default {get_default_lr(tokens, reuse):.4f}"
        learning_rates = [factor * center_lr for factor in (0.5, 1, 2)]
        recipes = {
            f"{name}, lr={lr:.4f}": replace(BASE_RECIPE, lr=lr, anneal=2.5) for lr in learning_rates
        }
        saes += train_sweep(model, text, seed_count, recipes, tokens, reuse)
    return saes


def run_rescue(model, text, seed_count):
    """ReLU on 1.5M tokens, from an SAE in which 7/8 of the latents are dead."""
    base = replace(BASE_RECIPE, activation=hs.ReLU(l0=32))
    initial_sae = hs.train(model, text, base, tokens=20_000, reuse=1, **MINIMAL_EVALUATION).sae
    x = next(hs.ActivationBuffer(model, text, BASE_RECIPE.hook, 16_384, buffer_tokens=16_384))
    with torch.no_grad():
        initial_sae.b_enc[512:] -= 2 * initial_sae.pre_activations(x).max()
    arms = {"no revival": None, "ghost grads": hs.GhostGrads()}
    arms["ghost grads, published"] = hs.GhostGrads.published()
    recipes = {name: replace(base, start_from=initial_sae, revival=r) for name, r in arms.items()}
    return [
        ("at the start", initial_sae),
        *train_sweep(model, text, 1, recipes, 1_500_000, reuse=1),
    ]


def run_precision(model, text, seed_count):
    """TopK(16) on 1M tokens: the default kernels and precision against dense float32 matmuls."""
    recipe = replace(BASE_RECIPE, activation=hs.TopK(16))
    fast = train_sweep(model, text, seed_count, {"defaults": recipe}, 1_000_000, reuse=1)
    with patch("hooked_sae.training.sae_trainer.is_sparse_faster", return_value=False):
        dense = {"dense float32": recipe}
        return fast + train_sweep(
            model, text, seed_count, dense, 1_000_000, reuse=1, precision="float32"
        )


PARTS = {
    "default": run_default,
    "architectures": run_architectures,
    "reuse": run_reuse,
    "revival": run_revival,
    "rates": run_rates,
    "rescue": run_rescue,
    "precision": run_precision,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ce-tokens", type=int, default=32_768)
    arguments = parser.parse_args()
    model = hs.load_model(MODEL)
    for name in arguments.parts:
        labels, saes = zip(*PARTS[name](model, arguments.train, arguments.seeds), strict=True)
        reports = hs.evaluate(
            model, saes, arguments.valid, tokens=140_000, ce_tokens=arguments.ce_tokens
        )
        table = pd.DataFrame([{key: getattr(r, key) for key in COLUMNS} for r in reports], labels)
        print(f"\n| {name} | " + " | ".join(COLUMNS) + " | range of delta_ce |")
        for label, rows in table.groupby(level=0, sort=False):
            cells = [format(rows[key].mean(), format_spec) for key, format_spec in COLUMNS.items()]
            cells.append(f"{rows.delta_ce.min():.3f}-{rows.delta_ce.max():.3f}")
            print(f"| {label} | " + " | ".join(cells) + " |", flush=True)

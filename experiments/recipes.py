"""SAE quality with the default settings, on models and sites that they were not tuned on.

python experiments/recipes.py TRAIN VALID [--tokens 500000]
"""

import argparse

import hooked_sae as hs

MODELS = ["EleutherAI/pythia-70m-deduped", "distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SITES = {"residual": "hook_resid_pre", "MLP": "hook_mlp_out", "attention": "attn.hook_z"}
REUSE = 4
"""The default for each of these SAEs when it is trained alone."""
COLUMNS = {
    "l0": ".1f",
    "dead_fraction": ".1%",
    "fvu_without_outliers": ".3f",
    "delta_ce": ".3f",
    "kl": ".3f",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--tokens", type=int, default=500_000)
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    print(
        "| Model | Site | Activation | Latents | Extraction dtype | " + " | ".join(COLUMNS) + " |"
    )
    for name in arguments.models:
        model = hs.load_model(name)
        layer = model.cfg.n_layers // 2
        hooks = [f"blocks.{layer}.{hook}" for hook in SITES.values()]
        options = {"eval_data": arguments.valid, "eval_every": 0, "progress": False}
        options["tokens"] = arguments.tokens
        relu_recipes = [hs.Recipe(hook, activation=hs.ReLU(l0=32)) for hook in hooks]
        rows = []
        for recipes, reuse in [(relu_recipes, 1), (hooks, REUSE)]:
            run = hs.train(model, arguments.train, recipes, reuse=reuse, **options)
            rows += zip(SITES, run.saes, run.reports, strict=True)
        for site, sae, report in rows:
            precision = sae.provenance["training"]["harvest_precision"]
            cells = [name.split("/")[-1], f"{site}, block {layer}", str(sae.activation)]
            cells += [f"{sae.d_sae:,}", precision]
            cells += [
                format(getattr(report, key), format_spec) for key, format_spec in COLUMNS.items()
            ]
            print("| " + " | ".join(cells) + " |", flush=True)

"""Sparse probes on pythia-14m, for SAEs from hooked_sae and SAELens. Needs the `bench` extra.

    pip install --no-deps --target probes sae-probes==0.4.2
    python experiments/sparse_probing.py CORPUS probes OUTPUT_DIRECTORY

The data sets are those collected by Kantamneni, Engels, Rajamanoharan, Tegmark and Nanda, "Are
Sparse Autoencoders Useful? A Case Study in Sparse Probing" (ICML 2025). Their package lists each
one's source in data/probing_datasets_MASTER.csv.zst. The SAEs are cached in OUTPUT_DIRECTORY.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from contestants import build_saelens_runner, build_token_dataset
from features_cost import make_random_sae
from workloads import S

import hooked_sae as hs

LATENTS, L0, TOKENS, BATCH_SIZE, MAX_TEXT_COUNT = 2048, 32, 500_000, 1024, 700
DATA_SETS = [
    "5_hist_fig_ismale",
    "21_headline_istrump",
    "66_living-room",
    "92_glue_sst2",
    "95_toxic_is",
    "96_spam_is",
    "105_click_bait",
    "114_nyc_borough_Manhattan",
    "126_art_type_book",
    "139_news_class_Politics",
    "149_twt_emotion_happiness",
    "155_athlete_sport_basketball",
]


def train_hooked_sae(model, corpus, output_directory):
    base = hs.Recipe(S["hook"], LATENTS)
    activation_types = [hs.ReLU, hs.TopK, hs.BatchTopK, hs.JumpReLU, hs.Gated]
    recipes = {
        activation_type.__name__: replace(base, activation=activation_type(L0))
        for activation_type in activation_types
    }
    recipes["Matryoshka"] = replace(recipes["BatchTopK"], matryoshka=(128, 512))
    runs = [(recipes, 1), ({"BatchTopK, reuse=4": recipes["BatchTopK"]}, 4)]
    for recipes_by_name, reuse in runs:
        if not all((output_directory / name).exists() for name in recipes_by_name):
            options = {"reuse": reuse, "eval_tokens": 256, "eval_every": 0, "progress": False}
            text = hs.Text(corpus, bos=True)
            run = hs.train(model, text, list(recipes_by_name.values()), tokens=TOKENS, **options)
            for name, sae in zip(recipes_by_name, run.saes, strict=True):
                sae.save(output_directory / name)
    return {
        name: hs.SAE.load(output_directory / name)
        for recipes_by_name, _ in runs
        for name in recipes_by_name
    }


def train_saelens(corpus, output_directory):
    """Train with the SAELens settings that scored best in time_to_quality.py."""
    spec = S | {"corpus": corpus, "device": "cpu", "tokens": TOKENS, "buffer": 1024 * 128}
    spec |= {"d_sae": LATENTS, "k": L0, "prompts": 1024}
    paths = {
        activation_name: output_directory / f"SAELens {activation_name}"
        for activation_name in ("TopK", "BatchTopK")
    }
    for activation_name, path in paths.items():
        if not path.exists():
            torch.manual_seed(0)
            build_saelens_runner(
                spec | {"activation": activation_name},
                build_token_dataset(spec, TOKENS + 3 * spec["buffer"]),
                {"normalize_activations": "expected_average_only_in"},
                train_batch_size_tokens=BATCH_SIZE,
                lr=3e-3,
                lr_decay_steps=round(0.3 * TOKENS / BATCH_SIZE),
                exclude_special_tokens=True,
                n_batches_for_norm_estimate=8,
            ).run().save_inference_model(path)
    return {path.name: hs.SAE.load(path) for path in paths.values()}


def compute_probe_scores(model, saes, package_directory):
    """Return the held-out AUC by data set and SAE."""
    rows = []
    for name in DATA_SETS:
        table = pd.read_csv(package_directory / "sae_probes/data/cleaned_data" / f"{name}.csv.zst")
        table = table.dropna().drop_duplicates("prompt")
        table = table.sample(min(MAX_TEXT_COUNT, len(table)), random_state=0)
        texts = hs.Text(table["prompt"], bos=True, context=128)
        scores = hs.probe(model, list(saes.values()), texts, table["target"], progress=False)
        rows.append(scores.reset_index().assign(data=name))
    return pd.concat(rows).assign(sae=lambda t: t["sae"].map(dict(enumerate(saes))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("package", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    model = hs.load_model(S["model"], device="cpu")
    saes = train_hooked_sae(model, arguments.corpus, arguments.output_directory)
    saes |= train_saelens(arguments.corpus, arguments.output_directory)
    saes["Untrained"] = make_random_sae(model, arguments.corpus, LATENTS)
    scores = compute_probe_scores(model, saes, arguments.package)
    auc = scores.pivot_table("auc", ["data", "k"], "sae", sort=False)
    raw = scores.groupby("k")[["raw_auc", "full_auc"]].mean()
    print(auc.groupby("k").mean().join(raw).T.round(3))
    print("Standard error over data sets of the difference from SAELens BatchTopK:")
    print(auc.sub(auc["SAELens BatchTopK"], axis=0).groupby("k").sem().T.round(3))

"""Finetunes pythia-14m on Python's standard library, and diffs the two models with a crosscoder.

python experiments/crosscoder_code.py OUTPUT_DIRECTORY LAYER

The finetuned model and the crosscoder are cached in OUTPUT_DIRECTORY.
"""

import sys
import sysconfig
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

import hooked_sae as hs

MODEL, STEPS, BATCH_SIZE, CONTEXT = "EleutherAI/pythia-14m", 350, 8, 128
LATENTS, K, TOKENS = 2048, 16, 600_000


def tokenize_and_shuffle(tokenizer, code: list[str]) -> torch.Tensor:
    documents = tokenizer(code, add_special_tokens=False).input_ids
    sequences = torch.tensor([token for ids in documents for token in ids]).unfold(
        0, CONTEXT, CONTEXT
    )
    return sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))]


def finetune_model(code: list[str], model_directory: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    blocks = model.requires_grad_(False).gpt_neox.layers.requires_grad_(True)
    optimizer = torch.optim.Adam(blocks.parameters(), lr=5e-5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda s: min((s + 1) / 20, 1 - s / STEPS)
    )
    for batch in tokenize_and_shuffle(tokenizer, code).split(BATCH_SIZE)[:STEPS]:
        for sequence in batch.split(1):  # One sequence's logits fit in the CPU cache.
            model(sequence, labels=sequence).loss.backward()
        torch.nn.utils.clip_grad_norm_(blocks.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    model.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)


def compute_ablated_losses(model, sequences: torch.Tensor, features: list) -> torch.Tensor:
    """Return the loss per sequence with `features` ablated."""
    with torch.no_grad(), hs.steer(model, features, mode="ablate") if features else nullcontext():
        return torch.stack([model(sequence, return_type="loss") for sequence in sequences.split(1)])


def sample_matched_latents(
    table: pd.DataFrame, latents: pd.Index, rng: np.random.Generator
) -> list[int]:
    """For each of `latents`, sample one of the five shared latents nearest in density."""
    shared, matches = table[table["relative_norm"].between(0.3, 0.7)], []
    for density in table.loc[latents, "density"]:
        nearest = (shared["density"].drop(matches) - density).abs().nsmallest(5)
        matches.append(int(rng.choice(nearest.index)))
    return matches


def main(output_directory: Path, layer: int) -> None:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = [file.read_text(encoding="utf-8") for file in files]
    held_out = code[::10]
    del code[::10]
    if not (output_directory / "tuned").exists():
        finetune_model(code, output_directory / "tuned")
    models = base, tuned = [
        hs.load_model(name, "cpu") for name in (MODEL, output_directory / "tuned")
    ]
    recipe = hs.Recipe(f"blocks.{layer}.hook_resid_post", LATENTS, hs.BatchTopK(K))
    run = hs.train(
        models,
        code,
        recipe,
        tokens=TOKENS,
        out=output_directory / f"run-{layer}",
        eval_tokens=8192,
        eval_every=0,
    )
    table = hs.diff(models, run.sae, held_out, tokens=60_000)
    hs.plot_diff(table).savefig(output_directory / f"diff-{layer}.png", dpi=110)
    features = hs.Features(models, run.sae, held_out, tokens=60_000)
    print(run.report, table["only_in"].value_counts(), sep="\n")

    tuned_only = table.index[table["only_in"].eq(1).fillna(False)]
    highest_relative_norm = table[table["density"] > 0].nlargest(20, "relative_norm").index
    summary = table.loc[highest_relative_norm.union(table["only_in"].dropna().index)].join(
        features.table()["fires_on"]
    )
    print(summary.sort_values("relative_norm", ascending=False).round(4).to_string())

    sequences, rng = tokenize_and_shuffle(tuned.tokenizer, held_out)[:64], np.random.default_rng(0)
    clean_losses = compute_ablated_losses(tuned, sequences, [])
    print(
        f"Code loss: {compute_ablated_losses(base, sequences, []).mean():.3f} before, "
        f"{clean_losses.mean():.3f} after"
    )
    for name, latents in [
        ("only in the tuned model", tuned_only),
        ("of highest relative norm", highest_relative_norm),
    ]:
        groups = (
            [latents, *(sample_matched_latents(table, latents, rng) for _ in range(5))]
            if len(latents)
            else []
        )
        for index, group in enumerate(groups):
            loss_increase = (
                compute_ablated_losses(tuned, sequences, [features[latent] for latent in group])
                - clean_losses
            )
            print(
                f"{len(group)} {'shared' if index else name}, density "
                f"{table.loc[group, 'density'].sum():.4f}: loss {loss_increase.mean():+.4f} "
                f"± {loss_increase.std() / len(loss_increase) ** 0.5:.4f}"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

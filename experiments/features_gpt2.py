"""A real GPT-2 feature: steering against random controls, and attribution.

python experiments/features_gpt2.py CORPUS OUTPUT_DIRECTORY

The SAE and its features are cached in OUTPUT_DIRECTORY.
"""

import argparse
import re
from contextlib import nullcontext
from pathlib import Path

import torch

import hooked_sae as hs

PROMPT, SAMPLE_COUNT, NEW_TOKENS = "The company said that", 64, 30
MENTION_PATTERN = re.compile(r"Japan|Tokyo|\byen\b")
STRENGTH, CONTROL_COUNT = 1.0, 3


def load_or_build_features(model, corpus, output_directory):
    if not (output_directory / "sae").exists():
        recipe = hs.Recipe("blocks.6.hook_resid_pre", 6144, hs.TopK(32))
        run = hs.train(
            model, corpus, recipe, tokens=600_000, reuse=1, eval_tokens=4096, eval_every=0
        )
        run.sae.save(output_directory / "sae")
    sae = hs.SAE.load(output_directory / "sae", device=model.cfg.device)
    if not (output_directory / "features").exists():
        hs.Features(model, sae, corpus, tokens=100_000).save(output_directory / "features")
    return hs.Features.load(output_directory / "features", model, sae)


def measure_steering(model, feature):
    """Print how many samples mention Japan, and their CE under the unsteered model."""
    conditions = {"unsteered": nullcontext(), "steered": hs.steer(model, feature, STRENGTH)}
    for seed in range(CONTROL_COUNT):
        conditions[f"control {seed}"] = hs.steer(model, feature, STRENGTH, control=True, seed=seed)
    prompts = model.to_tokens(PROMPT).repeat(SAMPLE_COUNT, 1)
    for name, condition in conditions.items():
        torch.manual_seed(0)
        with condition:
            sequences = model.generate(
                prompts, NEW_TOKENS, top_k=40, stop_at_eos=False, verbose=False
            )
        texts = model.to_string(sequences[:, 1:])
        losses = [
            model(batch, return_type="loss", loss_per_token=True) for batch in sequences.split(8)
        ]
        ce = torch.cat(losses)[:, -NEW_TOKENS:].mean()
        mention_count = sum(bool(MENTION_PATTERN.search(text)) for text in texts)
        print(
            f"{name}: {mention_count} of {SAMPLE_COUNT} mention Japan, CE {ce:.2f}; "
            f"first: {texts[0]!r}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("output_directory", type=lambda name: Path(name).resolve())
    args = parser.parse_args()
    model = hs.load_model("gpt2")
    features = load_or_build_features(model, args.corpus, args.output_directory)
    japan = features[features.on_token(" Japan").index[0]]
    print(japan)
    with torch.no_grad():
        measure_steering(model, japan)
    prompt = "The Bank of Japan is based in the city of"
    result = hs.attribute(model, features.sae, prompt, (" Tokyo", " London"))
    relative_error = abs(result.table["integrated"].sum() / result.change - 1)
    print(result, f"Integration error: {relative_error:.3%}, in {result.steps} steps.", sep="\n")

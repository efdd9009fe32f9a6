"""Whether ghost grads revive a mostly dead SAE of unknown history, on pythia-14m.

python experiments/imported_revival.py TRAIN VALID
"""

import argparse

import torch

import hooked_sae as hs

HOOK = "blocks.3.hook_resid_pre"
RECIPES = [hs.Recipe(HOOK, 2048, hs.ReLU(l0=32)), hs.Recipe(HOOK, 512, hs.BatchTopK(32))]
REVIVALS = [None, hs.GhostGrads()]
# The default for either SAE alone; a sweep's would be lower.
OPTIONS = {"reuse": 4, "eval_tokens": 256, "eval_every": 0, "progress": False}


def kill_latents(sae, x):
    """Rebuild `sae` without its provenance, and with only its first eighth able to fire."""
    b_enc = sae.b_enc.detach().clone()
    b_enc[sae.d_sae // 8 :] -= 2 * sae.pre_activations(x).detach().max()
    tensors = sae.tensors() | {"b_enc": b_enc}
    return hs.SAE.from_weights(**tensors, hook=HOOK, activation=sae.activation)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    arguments = parser.parse_args()
    model = hs.load_model("EleutherAI/pythia-14m")
    x = next(hs.ActivationBuffer(model, arguments.train, HOOK, 4096, buffer_tokens=4096))
    trained = hs.train(model, arguments.train, RECIPES, tokens=500_000, **OPTIONS).saes
    starts = [kill_latents(sae, x) for sae in trained]
    recipes = [hs.Recipe(HOOK, start_from=sae, revival=r) for sae in starts for r in REVIVALS]
    results = hs.train(model, arguments.train, recipes, tokens=3_000_000, **OPTIONS).saes
    reports = hs.evaluate(model, results, arguments.valid, tokens=140_000, ce_tokens=16_384)
    print("| SAE | Revival | Dead | FVU | delta CE | Median cosine of live decoders |")
    for recipe, sae, report in zip(recipes, results, reports, strict=True):
        cosines = torch.cosine_similarity(recipe.start_from.W_dec, sae.W_dec)[: sae.d_sae // 8]
        print(
            f"| {sae.activation}, {sae.d_sae} latents | {recipe.revival and 'ghost grads'} "
            f"| {report.dead_fraction:.1%} | {report.fvu:.3f} | {report.delta_ce:.3f} "
            f"| {cosines.median():.3f} |"
        )

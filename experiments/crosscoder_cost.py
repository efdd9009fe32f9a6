"""A two-model crosscoder's CPU time beside one SAE's, and its peak memory at ten times the tokens.

OMP_NUM_THREADS=1 python experiments/crosscoder_cost.py CORPUS.jsonl.gz
"""

import resource
import subprocess
import sys
import time

import hooked_sae as hs

MODEL, HOOK, LATENTS = "EleutherAI/pythia-14m", "blocks.2.hook_resid_post", 4096
TOKENS, BUFFER_TOKENS = 2**16, 2**15


def measure_training_seconds(models, corpus, tokens):
    """Return the CPU time of `hs.train`, including start-up and a small evaluation."""
    start = time.process_time()
    hs.train(
        models,
        corpus,
        hs.Recipe(HOOK, LATENTS),
        tokens=tokens,
        batch_size=1024,
        buffer_tokens=BUFFER_TOKENS,
        reuse=1,
        eval_tokens=256,
        eval_every=0,
        progress=False,
    )
    return time.process_time() - start


def main(corpus, tokens=None):
    models = [hs.load_model(MODEL, "cpu") for _ in range(2)]
    if tokens:
        seconds = measure_training_seconds(models, corpus, int(tokens))
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{int(tokens):,} tokens: {seconds:.1f} s, {peak_gb:.2f} GB", flush=True)
        return
    for tokens in (TOKENS, 10 * TOKENS):  # First, as a child inherits its parent's peak RSS.
        subprocess.run([sys.executable, __file__, corpus, str(tokens)], check=True)
    measure_training_seconds(models[0], corpus, 1024)
    for _ in range(2):
        sae_seconds, crosscoder_seconds = (
            measure_training_seconds(model_or_pair, corpus, 2 * TOKENS)
            for model_or_pair in (models[0], models)
        )
        print(
            f"SAE {sae_seconds:.1f} s, crosscoder {crosscoder_seconds:.1f} s: "
            f"{crosscoder_seconds / sae_seconds:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

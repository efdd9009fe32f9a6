"""Scores labels from a real LLM server, and as a control the same labels shuffled among latents.

    transformers serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --port 8000
    python experiments/features_labels.py CORPUS SAE http://localhost:8000/v1

SAE is the directory of a saved SAE, such as one that sparse_probing.py caches.
"""

import argparse

import numpy as np

import hooked_sae as hs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("sae")
    parser.add_argument("url")
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--latents", type=int, default=5)
    parser.add_argument("--examples", type=int, default=4)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=20)
    arguments = parser.parse_args()
    sae = hs.SAE.load(arguments.sae)
    model = hs.load_model(sae.origin.model.name)
    features = hs.Features(model, sae, arguments.corpus, tokens=50_000, examples=arguments.examples)
    candidates = features.table().query("0.001 < density < 0.05")
    latents = candidates.sample(arguments.latents, random_state=0).index
    server = hs.ChatServer(
        arguments.url, arguments.llm, temperature=0, max_tokens=arguments.max_tokens
    )

    def get_reply(messages):
        print(repr(reply := server(messages)), flush=True)
        return reply

    options = {"workers": 1, "at_once": arguments.at_once, "progress": False}
    labels = features.label(get_reply, latents, **options)
    names = labels.query("name != ''")["name"]
    shuffled_scores = features.score(
        get_reply, dict(zip(names.index, np.roll(names, 1), strict=True)), **options
    )
    print(
        labels.join(candidates["fires_on"]).to_string(),
        "Shuffled:",
        shuffled_scores.to_string(),
        sep="\n",
    )

"""What `Features`, `encode` and `compare` cost, and how fast a dashboard opens.

python experiments/features_cost.py time CORPUS --model gpt2 --latents 24576 --tokens 20000
"""

import argparse
import gzip
import json
import random
import resource
import shutil
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

import hooked_sae as hs
from hooked_sae.data import open_token_loader
from hooked_sae.data.activation_streams import extract_unmasked_activations
from hooked_sae.data.tokenization import SequenceBuilder
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.sae.tokenization_config import TokenizationConfig


def make_random_sae(model, corpus, latent_count):
    """Return a random, centered SAE. Almost every latent activates, filling its example slots."""
    hook = f"blocks.{model.cfg.n_layers // 2}.hook_resid_pre"
    x = model.run_with_cache(
        open_token_loader(model, corpus).sample_probe_ids()[:4], names_filter=hook
    )[1][hook]
    W = torch.randn(latent_count, x.shape[-1], generator=torch.Generator().manual_seed(0))
    W = torch.nn.functional.normalize(W).to(x)
    weights = {
        "W_enc": W.T,
        "b_enc": W.new_zeros(latent_count),
        "b_dec": x.flatten(0, 1).median(0)[0],
    }
    return hs.SAE.from_weights(**weights, W_dec=W, hook=hook, activation=hs.TopK(32))


def run_baseline_pass(model, sae, corpus, tokens):
    """Compute sparse latents from text by the package's fastest path, and discard them."""
    (site,) = resolve_sites(model, sae).reads
    rows = open_token_loader(model, corpus)
    runner = ActivationExtractor(model, [site], rows.sample_probe_ids())
    batch_tokens = runner.get_batch_size(rows.context) * rows.context
    for batch in rows.read_first_epoch(tokens).iter_batches(batch_tokens, rows.pad):
        sae.compute_latents(extract_unmasked_activations(runner, batch)[site])


def collect_features(model, sae, corpus, tokens):
    return hs.Features(model, sae, corpus, tokens=tokens, progress=False)


def measure_cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def compare_cpu_seconds(baseline, candidate, *arguments):
    pairs = [
        (measure_cpu_seconds(baseline, *arguments), measure_cpu_seconds(candidate, *arguments))
        for _ in range(3)
    ]
    print("CPU seconds, baseline and candidate:", [(round(a, 2), round(b, 2)) for a, b in pairs])
    print(f"median ratio {statistics.median(b / a for a, b in pairs):.2f}")


def get_peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_time(model, sae, corpus, tokens):
    collect_features(model, sae, corpus, 256)
    compare_cpu_seconds(run_baseline_pass, collect_features, model, sae, corpus, tokens)


def sample_texts(corpus, tokens):
    """Return about `tokens` tokens of texts with log-uniform lengths of 20 to 2,000 characters."""
    with (gzip.open if corpus.endswith(".gz") else open)(corpus, "rt") as lines:
        corpus_text = " ".join(json.loads(line)["text"] for line in lines)
    rng, texts, start = random.Random(0), [], 0
    while start < 4 * tokens:
        texts.append(corpus_text[start : start + int(20 * 100 ** rng.random())])
        start += len(texts[-1])
    return texts


def run_baseline_encode(model, sae, texts):
    """Encode `texts` unpacked and batched by length, and discard the latents."""
    (site,) = resolve_sites(model, sae).reads
    layout = SequenceBuilder(
        model, TokenizationConfig(bos=False, context=model.cfg.n_ctx, pack=False)
    )
    rows = layout.build_sequences(texts)
    runner = ActivationExtractor(model, [site], rows.take_prefix(256).build_batch(layout.pad).ids)
    for batch in rows.iter_batches(runner.get_batch_size(128) * 128, layout.pad):
        sae.compute_latents(extract_unmasked_activations(runner, batch)[site])


def measure_encode(model, sae, corpus, tokens):
    texts = sample_texts(corpus, tokens)
    warnings.filterwarnings("ignore", ".*no token that counts")
    hs.encode(model, sae, texts[:9])
    for pool in (None, "mean"):
        compare_cpu_seconds(
            run_baseline_encode, partial(hs.encode, pool=pool, progress=False), model, sae, texts
        )


def measure_encode_memory(model, sae, corpus, tokens):
    for token_limit in (tokens // 10, tokens):
        documents = hs.encode(model, sae, sample_texts(corpus, token_limit), progress=False)
        token_count = sum(len(document.tokens) for document in documents)
        print(
            f"{token_count:,} tokens: peak {get_peak_mib():,.0f} MiB; "
            f"dense {token_count * sae.d_sae / 2**18:,.0f}"
        )


def measure_compare(model, sae, corpus, tokens):
    """Time `compare` with a permuted, rescaled copy and with an unrelated SAE (the worst case)."""
    torch.manual_seed(1)
    order, scale = torch.randperm(sae.d_sae), torch.randn(sae.d_sae, 1).exp()
    decoders = {"copy": sae.W_dec[order] * scale, "unrelated": torch.randn_like(sae.W_dec)}
    for name, W_dec in decoders.items():
        start = time.process_time()
        table = hs.compare(sae, sae.replace(W_dec=W_dec), progress=False)
        match_fraction = (table["match"] == order.argsort().numpy()).mean()
        print(
            f"{name}: {time.process_time() - start:.0f} s, peak {get_peak_mib():,.0f} MiB, "
            f"mean cosine {table['cosine'].mean():.3f}, {match_fraction:.1%} follow the permutation"
        )


def measure_memory(model, sae, corpus, tokens):
    for token_limit in (tokens // 10, tokens):
        token_count = collect_features(model, sae, corpus, token_limit).tokens
        print(f"{token_count:,} tokens: peak {get_peak_mib():,.0f} MiB")


def measure_dashboard(model, sae, corpus, tokens):
    features = collect_features(model, sae, corpus, tokens)
    with tempfile.TemporaryDirectory() as directory:
        start = time.process_time()
        path = features.dashboard(Path(directory) / "dashboard.html", progress=False)
        print(f"{features}: {path.stat().st_size / 1e6:.0f} MB")
        print(f"written in {time.process_time() - start:.0f} s")
        measure_page_load(path, len(features) - 1)


def measure_page_load(path, latent):
    """Print wall time, and the browser's and driver's CPU time, which depends less on load."""
    from playwright.sync_api import sync_playwright

    def get_wall_and_cpu_time():
        cpu_seconds = sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(True))
        return np.array([time.perf_counter(), cpu_seconds])

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(5):
            page = browser.new_page()
            time.sleep(2)  # Exclude the browser's start-up.
            times = [get_wall_and_cpu_time()]
            page.goto(f"{path.as_uri()}#{latent}")
            page.wait_for_selector(".hs-card")
            times.append(get_wall_and_cpu_time())
            for phrase in ("of the", "in the"):
                page.fill("#search", phrase)
                page.wait_for_url(f"**&q={phrase.replace(' ', '+')}")
                times.append(get_wall_and_cpu_time())
            print("[wall, CPU] to open, search and search again:", *np.diff(times, axis=0).round(2))
            page.close()


if __name__ == "__main__":
    measurements = {"time": measure_time, "memory": measure_memory, "dashboard": measure_dashboard}
    measurements |= {"encode": measure_encode, "encode-memory": measure_encode_memory}
    measurements["compare"] = measure_compare
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measurements)
    parser.add_argument("corpus")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--latents", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=200_000)
    args = parser.parse_args()
    model = hs.load_model(args.model)
    sae = make_random_sae(model, args.corpus, args.latents)
    measurements[args.measure](model, sae, args.corpus, args.tokens)

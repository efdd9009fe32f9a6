"""The time and peak memory of every public call and command, at one and ten times the size.

    python experiments/calls.py CORPUS.jsonl.gz [CALL ...]

Each measurement runs in a new process (Linux only). A case prepares inputs and returns the call.
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import cache, partial
from itertools import islice
from pathlib import Path

import pandas as pd
import torch
from features_cost import make_random_sae, sample_texts

import hooked_sae as hs

MODEL, HOOK, LATENTS, LAYERS = "distilgpt2", "blocks.3.hook_resid_pre", 4096, 6
NO_PROGRESS = {"progress": False}
MINIMAL_EVALUATION = {"eval_tokens": 256, "eval_every": 0, **NO_PROGRESS}
STATUS_PATH = "/proc/self/status"
CLI_SCRIPT = (
    f"from hooked_sae.cli import main; assert main() == 0; print(open({STATUS_PATH!r}).read())"
)
CASES = {}
corpus_path = ""


def register_case(name, size, unit):
    return lambda prepare: CASES.setdefault(name, (prepare, size, unit)) and prepare


@cache
def get_model():
    return hs.load_model(MODEL, "cpu")


def make_sae(latent_count=LATENTS):
    return make_random_sae(get_model(), corpus_path, latent_count)


def make_transcoders(latent_count=LATENTS):
    sae = make_sae(latent_count).replace(b_dec=torch.zeros(768))
    return [
        sae.replace(hook=f"blocks.{n}.mlp.hook_in", target_hook=f"blocks.{n}.hook_mlp_out")
        for n in range(LAYERS)
    ]


def train_crosscoder():
    models = [get_model(), hs.load_model(MODEL, "cpu")]
    recipe = hs.Recipe(HOOK, LATENTS)
    return models, hs.train(
        models, corpus_path, recipe, tokens=2048, reuse=1, **MINIMAL_EVALUATION
    ).sae


def collect_features(latent_count):
    return hs.Features(
        get_model(), make_sae(latent_count), corpus_path, tokens=10_000, **NO_PROGRESS
    )


def make_prompt(tokens):
    ids = get_model().tokenizer.encode(
        " ".join(sample_texts(corpus_path, 10 * tokens)), verbose=False
    )
    return get_model().tokenizer.decode(ids[:tokens])


def make_cli_call(*arguments):
    command_line = [sys.executable, "-c", CLI_SCRIPT, *map(str, arguments)]
    return partial(subprocess.check_output, command_line, text=True, stderr=subprocess.DEVNULL)


def make_sae_cli_call(name, tokens, *arguments):
    """Return a call that runs the subcommand `name` on the SAE saved in ./sae."""
    return make_cli_call(
        name, "sae", "--model", MODEL, "--data", corpus_path, "--tokens", tokens, *arguments
    )


@register_case("load_model", 14, "million weights")
def prepare_load_model(size):
    name = "EleutherAI/pythia-14m" if size == 14 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    return partial(hs.load_model, name, "cpu")


@register_case("train", 20_000, "tokens")
def prepare_train(size):
    return partial(
        hs.train, get_model(), corpus_path, hs.Recipe(HOOK, LATENTS), tokens=size, **NO_PROGRESS
    )


@register_case("train, on tensors", 40_000, "activations")
def prepare_train_on_tensors(size):
    x = torch.randn(size, 768)
    return partial(hs.train, None, x, hs.Recipe("x", LATENTS), tokens=size, **NO_PROGRESS)


@register_case("finetune", 1024, "tokens")
def prepare_finetune(size):
    return partial(
        hs.finetune, get_model(), make_sae(), corpus_path, tokens=size, **MINIMAL_EVALUATION
    )


@register_case("ActivationBuffer", 32_768, "tokens")
def prepare_activation_buffer(size):
    get_model()

    def read_batches():
        buffer = hs.ActivationBuffer(get_model(), corpus_path, HOOK, buffer_tokens=32_768)
        return sum(map(len, islice(buffer, size // 4096)))

    return read_batches


@register_case("ghost_loss", 2000, "activations")
def prepare_ghost_loss(size):
    sae, x = make_sae(), torch.randn(size, 768)
    return lambda: hs.ghost_loss(sae, x, torch.arange(LATENTS) % 10 == 0).backward()


@register_case("sae(x)", 10_000, "activations")
def prepare_forward(size):
    return partial(torch.no_grad()(make_sae()), torch.randn(size, 768))


@register_case("sae.save, SAE.load", LATENTS, "latents")
def prepare_sae_save_load(size):
    sae = make_sae(size)
    return lambda: (sae.save("sae"), hs.SAE.load("sae"))


@register_case("evaluate", 2000, "tokens")
def prepare_evaluate(size):
    return partial(hs.evaluate, get_model(), make_sae(), corpus_path, tokens=size, **NO_PROGRESS)


@register_case("evaluate, 6 together", 1000, "tokens")
def prepare_evaluate_together(size):
    return partial(
        hs.evaluate,
        get_model(),
        make_transcoders(),
        corpus_path,
        tokens=size,
        together=True,
        **NO_PROGRESS,
    )


@register_case("splice", 100, "tokens")
def prepare_splice(size):
    context_manager = hs.splice(get_model(), make_sae())
    return partial(torch.no_grad()(context_manager(get_model())), make_prompt(size))


@register_case("steer", 20, "new tokens")
def prepare_steer(size):
    context_manager = hs.steer(get_model(), collect_features(LATENTS)[0], 1.0)
    return partial(
        context_manager(get_model().generate), "It was", size, stop_at_eos=False, verbose=False
    )


@register_case("attribute", 8, "tokens")
def prepare_attribute(size):
    return partial(
        hs.attribute, get_model(), make_sae(), make_prompt(size), (" the", " a"), **NO_PROGRESS
    )


@register_case("Features", 10_000, "tokens")
def prepare_features(size):
    return partial(hs.Features, get_model(), make_sae(), corpus_path, tokens=size, **NO_PROGRESS)


@register_case("features.table, on_token", 2048, "latents")
def prepare_features_table_on_token(size):
    features = collect_features(size)
    return lambda: (features.table(), features.on_token(" the"))


@register_case("features.on_prompt, search", 1000, "tokens")
def prepare_features_on_prompt_search(size):
    features, texts = collect_features(LATENTS), sample_texts(corpus_path, size)
    return lambda: (features.on_prompt(texts), features.search(texts))


@register_case("features.save, load", 2048, "latents")
def prepare_features_save_load(size):
    features = collect_features(size)
    return lambda: (
        features.save("features"),
        hs.Features.load("features", get_model(), features.sae),
    )


@register_case("features.dashboard", 2048, "latents")
def prepare_features_dashboard(size):
    return partial(collect_features(size).dashboard, "page.html", **NO_PROGRESS)


@register_case("features.label, score", 100, "latents, with instant replies")
def prepare_features_label_score(size):
    features = collect_features(LATENTS)

    def get_reply(messages):
        return "Name: a word"

    return lambda: features.score(
        get_reply,
        features.label(get_reply, range(size), **NO_PROGRESS)["name"].to_dict(),
        **NO_PROGRESS,
    )


@register_case("feature.ablation", 2000, "tokens")
def prepare_feature_ablation(size):
    features = collect_features(LATENTS)
    return partial(
        features[features.table()["density"].idxmax()].ablation, corpus_path, tokens=size
    )


@register_case("encode", 5000, "tokens")
def prepare_encode(size):
    return partial(
        hs.encode, get_model(), make_sae(), sample_texts(corpus_path, size), **NO_PROGRESS
    )


@register_case("probe", 100, "texts")
def prepare_probe(size):
    texts = pd.read_json(corpus_path, lines=True, nrows=size)["text"].str[:200]
    labels = texts.str.count("e") > texts.str.count("e").median()
    return partial(hs.probe, get_model(), make_sae(), texts, labels, **NO_PROGRESS)


@register_case("compare", 2048, "latents")
def prepare_compare(size):
    sae = make_sae(size)
    return partial(
        hs.compare, sae, sae.replace(W_dec=sae.W_dec + torch.randn(size, 768) / 28), **NO_PROGRESS
    )


@register_case("diff, plot_diff", 4000, "tokens")
def prepare_diff_plot_diff(size):
    pair = train_crosscoder()
    return lambda: hs.plot_diff(hs.diff(*pair, corpus_path, tokens=size, **NO_PROGRESS))


@register_case("trace", 4, "tokens")
def prepare_trace(size):
    return partial(hs.trace, get_model(), make_transcoders(), make_prompt(size), **NO_PROGRESS)


@register_case("graph.prune, check, save", 4, "tokens")
def prepare_graph_prune_check_save(size):
    graph = hs.trace(get_model(), make_transcoders(), make_prompt(size), **NO_PROGRESS)
    return lambda: (graph.prune(), graph.check(), graph.save("graph.html"))


@register_case("export_transcoders", 1024, "latents")
def prepare_export_transcoders(size):
    relus = [sae.replace(activation=hs.ReLU()) for sae in make_transcoders(size)]
    return partial(hs.export_transcoders, get_model(), relus, "exported")


@register_case("hooked-sae train", 20_000, "tokens")
def prepare_cli_train(size):
    recipe = ["--hook", HOOK, "--d-sae", LATENTS, "--tokens", size]
    return make_cli_call("train", "--model", MODEL, "--data", corpus_path, *recipe, "--out", "run")


@register_case("hooked-sae eval", 2000, "tokens")
def prepare_cli_eval(size):
    make_sae().save("sae")
    return make_sae_cli_call("eval", size)


@register_case("hooked-sae dashboard", 10_000, "tokens")
def prepare_cli_dashboard(size):
    make_sae().save("sae")
    return make_sae_cli_call("dashboard", size, "--out", "page.html")


@register_case("hooked-sae diff", 4000, "tokens")
def prepare_cli_diff(size):
    train_crosscoder()[1].save("sae")
    return make_cli_call("diff", "sae", "--data", corpus_path, "--tokens", size)


@register_case("hooked-sae trace", 4, "tokens")
def prepare_cli_trace(size):
    for layer, sae in enumerate(make_transcoders()):
        sae.save(f"sweep/{layer}")
    return make_cli_call(
        "trace", "sweep", "--model", MODEL, "--prompt", make_prompt(size), "--out", "g.html"
    )


@register_case("hooked-sae convert", LATENTS, "latents")
def prepare_cli_convert(size):
    make_sae(size).save("sae")
    return make_cli_call("convert", "sae", "converted", "--format", "saelens")


def measure_case(name, size, path):
    global corpus_path
    corpus_path = path
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        call = CASES[name][0](size)
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
    status = result if name.startswith("hooked-sae") else Path(STATUS_PATH).read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return f"{seconds:.1f} | {peak / 1e6:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("calls", nargs="*", default=list(CASES))
    arguments = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformer_lens", "features_cost"])
    print("| Call | Size | Seconds | GB | At ten times the size: seconds | GB |", flush=True)
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in arguments.calls:
            _, size, unit = CASES[name]
            path = str(arguments.corpus.resolve())
            cells = [pool.submit(measure_case, name, n, path).result() for n in (size, 10 * size)]
            print(f"| `{name}` | {size:,} {unit} | {' | '.join(cells)} |", flush=True)

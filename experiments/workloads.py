"""What benchmark.py times, and the settings in which each contestant is tried."""

import torch
import transformers

PYTHIA = "EleutherAI/pythia-14m"
BATCH = 4096
LONG_RUN_TOKENS = 10**10
"""`tokens` for hooked_sae on a GPU, where it compiles the model only for long runs."""


def make_workload(model, layer, d_model, d_sae, k, *, window=4, context=128, **overrides):
    block = "h" if "gpt2" in model else "layers"
    return {
        "model": model,
        "hook": f"blocks.{layer}.hook_resid_pre",
        "module": f"{block}.{layer - 1}",
        "layer": layer,
        "d_in": d_model,
        "d_sae": d_sae,
        "k": k,
        "context": context,
        "activation": "TopK",
        "window": window,
        "model_flops": layer * 24 * d_model**2,
        "bf16_is_sound": "pythia" not in model,
    } | overrides


S = make_workload(PYTHIA, 3, 128, 4096, 16, window=16)
M = make_workload("gpt2", 6, 768, 12288, 32)
WORKLOADS = {
    "S": S,
    "M": M,
    "M ReLU": M | {"activation": "ReLU"},
    "M JumpReLU": M | {"activation": "JumpReLU"},
    "M BatchTopK": M | {"activation": "BatchTopK"},
    "pythia-70m MLP": make_workload("EleutherAI/pythia-70m-deduped", 3, 512, 8192, 64, context=256)
    | {"hook": "blocks.2.hook_mlp_out", "bf16_is_sound": True},  # Passes the bfloat16 probe here.
    "SmolLM2 residual": make_workload(
        "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 576, 9216, 24, context=64
    )
    | {"model_flops": 4 * 2 * 576 * (2 * 576 + 2 * 192 + 3 * 1536)},
    "distilgpt2 attention": make_workload("distilgpt2", 3, 768, 6144, 48, context=512)
    | {"hook": "blocks.2.hook_attn_out", "model_flops": (2 * 24 + 8) * 768**2},
    "L": make_workload("llama-1b", 8, 2048, 65536, 64, context=1024)
    | {"model_flops": 8 * 2 * 2048 * (2 * 2048 + 2 * 512 + 3 * 8192), "model_gb": 2.2},
    "S evaluate": S | {"tokens": 32768},
    "M evaluate": M | {"tokens": 8192},
}
ON_CPU = [name for name in WORKLOADS if name != "L"]
ON_GPU = ["S", "M", "M ReLU", "M BatchTopK", "L"]

_LLAMA = {"num_key_value_heads": 8, "tie_word_embeddings": True, "dtype": "bfloat16"}
_MODEL_CONFIGS = {
    "gpt2": ("gpt2", {}),
    "llama-1b": (
        "llama",
        _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    ),
    "tiny-gpt2": ("gpt2", {"n_embd": 64, "n_head": 2, "n_layer": 3}),
    "tiny-llama-1b": (
        "llama",
        _LLAMA
        | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
        | {"num_attention_heads": 8},
    ),
}


def prepare_workload(name, directory, device, rehearse=False):
    """Return the workload `name`. On a GPU, its model gets random weights in `directory`.

    `rehearse` shrinks it, so that a CPU can run the GPU's procedure.
    """
    spec = WORKLOADS[name] | {"device": device, "rehearse": rehearse}
    spec["gpu_procedure"] = rehearse or device != "cpu"
    if rehearse and spec["model"] in _MODEL_CONFIGS:
        spec |= make_workload(f"tiny-{spec['model']}", 1, 64, 512, 4, activation=spec["activation"])
    if spec["gpu_procedure"]:
        spec["model"] = save_random_model(spec["model"], directory, device)
        spec["buffer"] = 2 * BATCH if rehearse else 2**18
    return spec


def save_random_model(model, directory, device):
    """Save a model of that shape with Pythia's tokenizer, so that nothing is downloaded."""
    if model not in _MODEL_CONFIGS:
        return model
    if not (path := directory / model).exists():
        model_type, shape = _MODEL_CONFIGS[model]
        config = transformers.AutoConfig.for_model(
            model_type, vocab_size=50304, bos_token_id=0, eos_token_id=0, **shape
        )
        torch.manual_seed(0)
        with torch.device(device):
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
        transformers.AutoTokenizer.from_pretrained(PYTHIA).save_pretrained(path)
        torch.cuda.empty_cache()
    return str(path)


def compute_step_counts(spec, repeats):
    """Return the step counts of one contestant. A window spans complete buffer refills."""
    is_hooked_sae = spec["runner"] == "hooked_sae"
    if spec["runner"] == "evaluation":
        return {}
    if not spec["gpu_procedure"]:
        steps = {"buffer": 2**14, "warmup": 4 if is_hooked_sae else 2, "lead_in": 0}
    elif spec["rehearse"]:
        steps = {"warmup": 2, "lead_in": 2, "window": 2}
    else:
        is_large = spec["d_in"] >= 1024
        warmup, lead_in, window = {
            # A window exceeds the 256 steps that are tokenised ahead. For the smaller models, the
            # warm-up passes `dead_after` (2,442 steps), so ghost grads do not start mid-window.
            "hooked_sae": (128, 64, 320) if is_large else (2560, 64, 2048),
            # It refills every 32 steps. Pausing midway includes its prefetch thread in the timing.
            "saelens": (48, 32, 64 if is_large else 128),
        }.get(spec["runner"], (16, 8, 64 if is_large else 256))
        steps = {"warmup": warmup, "lead_in": lead_in, "window": window}
    steps = {"window": spec["window"]} | steps
    tokens = BATCH * (steps["warmup"] + 2 + (repeats + 2) * (steps["lead_in"] + steps["window"]))
    if is_hooked_sae:
        tokens = LONG_RUN_TOKENS if spec["gpu_procedure"] else max(tokens, 10**7)
    return steps | {"tokens": tokens}


def estimate_peak_gb(spec):
    """Estimate a contestant's peak GPU memory, with 1 GB for its CUDA context."""
    if spec["runner"] == "limit":
        return 4
    weight_copies, score_copies, buffer_copies = {
        "saelens": (5.5, 6, 2),
        "sparsify": (5, 3, 0),
    }.get(spec["runner"], (5, 6, 0.5))
    float_count = (
        weight_copies * 2 * spec["d_in"] * spec["d_sae"]
        + score_copies * BATCH * spec["d_sae"]
        + buffer_copies * spec.get("buffer", 0) * spec["d_in"]
    )
    return 1 + spec.get("model_gb", 0.5) + 4 * float_count / 1e9


def list_settings(name, spec, fast_bf16):
    """For each entrant, its settings by label."""
    if name.endswith("evaluate"):
        saelens_settings = {
            f"{n} tokens a batch": {"runner": "evaluation", "prompts": n} for n in (128, 512)
        }
        return {"hooked_sae": {"defaults": {"runner": "evaluation"}}, "SAELens": saelens_settings}
    tuned = {"autocast": fast_bf16, "bf16_model": fast_bf16 and spec["bf16_is_sound"]}
    library_settings = (_list_gpu_settings if spec["gpu_procedure"] else _list_cpu_settings)(
        name, spec, tuned
    )
    entrants = {"hooked_sae": {"defaults": {}}, **library_settings, "limit": {"products": {}}}
    runners = {"SAELens": "saelens", "sparsify": "sparsify", "limit": "limit"}
    return {
        entrant: {
            label: {"runner": runners.get(entrant, "hooked_sae")} | setting
            for label, setting in settings.items()
        }
        for entrant, settings in entrants.items()
    }


def _list_cpu_settings(name, spec, tuned):
    small, compiled = tuned | {"prompts": 1024}, {"compile_sae": True, "compile_llm": True}
    entrants = {"SAELens": {"tuned, compiled SAE": small | {"compile_sae": True}, "tuned": small}}
    if name in ("S", "M"):
        entrants["SAELens"] |= {
            "tuned, all compiled": small | compiled,
            "tuned, sparse decoder": small | {"sparse": True},
        }
        entrants["sparsify"] = {
            "tuned": tuned,
            "tuned, micro-batches": tuned | {"micro": 4},
            "tuned, all compiled": tuned | compiled,
        }
    if name == "M":
        entrants["hooked_sae, four SAEs"] = {"defaults": {"saes": 4}}
    return entrants


def _list_gpu_settings(name, spec, tuned):
    prompts = BATCH if spec["rehearse"] else 32768 if spec["context"] <= 128 else 16384
    saelens = tuned | {"prompts": prompts, "tf32": True, "rescale": False}
    compiled = {"compile_sae": True, "compile_llm": True}
    entrants = {
        "SAELens": {
            "tuned": saelens,
            "tuned, compiled SAE, prefetch": saelens | {"compile_sae": True, "prefetch": 4},
            "tuned, all compiled": saelens | compiled,
        }
    }
    if spec["activation"] == "TopK":
        entrants["SAELens"]["tuned, sparse decoder"] = saelens | {"sparse": True}
        # sparsify runs every block of the model, unless its user deletes those after the hook.
        adam = tuned | {"optimizer": "adam"}
        truncated = {"truncate": True, "compile_llm": True}
        entrants["sparsify"] = {
            "Adam, whole model": adam,
            "Signum, truncated and compiled model": tuned | truncated,
            "Adam, truncated and compiled model": adam | truncated,
            "Adam, truncated model, all compiled": adam | truncated | compiled,
        }
    return entrants

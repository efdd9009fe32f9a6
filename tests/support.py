"""Tiny models, synthetic text and hand-built SAEs for the tests."""

import os
import random
import sys
from functools import partial, wraps

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import hooked_sae as hs

FAMILIES = ("gpt2", "pythia", "llama")
ALL_FAMILIES = (*FAMILIES, "gemma2", "gemma3", "qwen3", "olmo2", "moe")
"""For architecture-dependent behaviour: sites, splicing and the path to the logits."""
NONSTANDARD_FAMILIES = ("gemma4", "granite", "opt", "gpt_oss", "qwen3_5")
"""With shared keys and values, multipliers, a flattened MLP, attention sinks, linear attention."""
HOOK = "blocks.1.hook_resid_pre"
D_MODEL, CONTEXT, VOCAB_SIZE = 32, 32, 384
FAST_SETTINGS = {"progress": False, "eval_tokens": 256, "eval_every": 0, "reuse": 1}
_WORDS = (  # noqa: SIM905
    "the a cat dog bird runs sleeps sings over under near red green small large house tree river "
    "and but when slowly never 1 2 3 café 猫"
).split()
DEVICE = torch.device("cpu")
"""The value of `pytest --device`."""
_FACTORIES = {"tensor", "zeros", "ones", "full", "empty", "eye", "arange", "linspace"}
_FACTORIES |= {"logspace", "rand", "randn", "randint", "randperm"}


def use_device(name):
    """Set `DEVICE`. For cpu and strict, hide accelerators, and CUDA from subprocesses too."""
    global DEVICE
    if name in ("cpu", "strict"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        for backend in (torch.cuda, torch.backends.mps):
            backend.is_available = wraps(backend.is_available)(lambda: False)
    if name == "strict":
        from devices import strict

        from hooked_sae.models import bridge, devices

        strict.install_backend()
        bridge.resolve_device = lambda device=None: devices.resolve_device(device or name)
    DEVICE = torch.empty(0, device=name).device
    patch_tensor_factories(sys.modules[__name__])


def patch_tensor_factories(module):
    """Make `DEVICE` the default device of the tensor factories that `module` calls.

    `torch.set_default_device` would also apply to the package, and hide its device errors.
    """
    if DEVICE.type != "cpu" and vars(module).get("torch") is sys.modules["torch"]:
        module.torch = _TorchOnDevice()


class _TorchOnDevice:
    def __getattr__(self, name):
        attribute = getattr(sys.modules["torch"], name)
        return partial(_create_on_device, attribute) if name in _FACTORIES else attribute

    def __setattr__(self, name, value):
        setattr(sys.modules["torch"], name, value)


def _create_on_device(factory, *args, device=None, requires_grad=False, **options):
    # Created on the CPU first, so that a seed produces the same values on every device.
    tensor = factory(*args, device=device, **options).to(device or DEVICE)
    return tensor.requires_grad_(requires_grad)


def make_corpus(document_count, seed=0):
    rng = random.Random(seed)

    def make_sentence():
        return " ".join(rng.choices(_WORDS, k=rng.randint(4, 12))) + "."

    return [
        "\n".join(make_sentence() for _ in range(rng.randint(1, 8))) for _ in range(document_count)
    ]


def save_tiny_model(family, output_directory, seed=0):
    """Save a 3-block model with byte-level BPE. Only llama has distinct BOS, EOS and pad ids."""
    bpe_tokenizer = Tokenizer(models.BPE())
    bpe_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe_tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<end>", "<start>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe_tokenizer.train_from_iterator(make_corpus(100), trainer)
    bos, pad = ("<start>", "<pad>") if family == "llama" else ("<end>", "<end>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe_tokenizer, bos_token=bos, eos_token="<end>", pad_token=pad
    )
    if family == "llama":
        tokenizer.chat_template = "{% for m in messages %}{{m.role}}: {{m.content}}\n{% endfor %}"
    base_config = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": D_MODEL,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.2,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    gated_config = base_config | {"intermediate_size": 48, "num_key_value_heads": 2}
    gemma_config = gated_config | {"head_dim": 8, "sliding_window": 8, "query_pre_attn_scalar": 8}
    gemma_config["pad_token_id"] = None  # Its embedding would be zero, and here BOS has that id.
    config = {
        "gpt2": lambda: transformers.GPT2Config(**base_config),
        "pythia": lambda: transformers.GPTNeoXConfig(intermediate_size=64, **base_config),
        "llama": lambda: transformers.LlamaConfig(**gated_config),
        "gemma2": lambda: transformers.Gemma2Config(**gemma_config),
        "gemma3": lambda: transformers.Gemma3TextConfig(
            layer_types=["sliding_attention", "full_attention", "sliding_attention"], **gemma_config
        ),
        "qwen3": lambda: transformers.Qwen3Config(head_dim=8, **gated_config),
        "olmo2": lambda: transformers.Olmo2Config(**gated_config),
        "moe": lambda: transformers.Qwen3MoeConfig(
            head_dim=8,
            moe_intermediate_size=16,
            num_experts=4,
            num_experts_per_tok=2,
            **gated_config,
        ),
        "gemma4": lambda: transformers.Gemma4TextConfig(
            layer_types=["sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=2,
            head_dim=8,
            global_head_dim=16,
            sliding_window=8,
            hidden_size_per_layer_input=8,
            vocab_size_per_layer_input=VOCAB_SIZE,
            final_logit_softcapping=30.0,
            pad_token_id=None,
            **gated_config | {"num_hidden_layers": 4},
        ),
        "granite": lambda: transformers.GraniteConfig(
            embedding_multiplier=3.0,
            residual_multiplier=0.25,
            attention_multiplier=0.2,
            logits_scaling=8.0,
            **gated_config,
        ),
        "opt": lambda: transformers.OPTConfig(
            ffn_dim=64, word_embed_proj_dim=D_MODEL, init_std=0.2, pad_token_id=None, **base_config
        ),
        "gpt_oss": lambda: transformers.GptOssConfig(
            head_dim=8, sliding_window=8, num_local_experts=4, num_experts_per_tok=2, **gated_config
        ),
        "qwen3_5": lambda: transformers.Qwen3_5TextConfig(
            layer_types=["linear_attention", "full_attention", "linear_attention"],
            head_dim=8,
            linear_key_head_dim=8,
            linear_value_head_dim=8,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            **gated_config,
        ),
    }[family]()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.1 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    return output_directory


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def make_token_ids(rows=6, context=CONTEXT, seed=0, bos=0):
    """Return random [rows, context] ids that start with `bos`. Even rows have a central EOS."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, VOCAB_SIZE, (rows, context), generator=generator)
    tokens[:, 0], tokens[::2, context // 2] = bos, 0
    return tokens


def make_random_sae(activation=None, d=D_MODEL, d_sae=96, seed=0, dtype=torch.float32, **settings):
    """Return an SAE with unit-norm decoder rows and no zero-valued parameter."""
    activation = activation or hs.ReLU()
    seeds = iter(range(100 * seed, 100 * seed + 100))

    def draw_normal(*shape):
        return randn(*shape, seed=next(seeds), dtype=dtype)

    extras = {name: 0.3 + 0.2 * draw_normal(d_sae).tanh() for name in activation.extras(d_sae)}
    weights = {
        "W_enc": draw_normal(d, d_sae) / d**0.5,
        "b_enc": 0.3 * draw_normal(d_sae) - 0.7,
        "W_dec": torch.nn.functional.normalize(draw_normal(d_sae, d)),
        "b_dec": 0.3 * draw_normal(d),
    }
    return hs.SAE.from_weights(
        **weights | extras | {"hook": HOOK} | settings, activation=activation
    )


def make_identity_sae(d, hook, gain=1.0, **settings):
    """Return an SAE that computes `gain * (relu(x) - relu(-x))`, which is `gain * x`."""
    eye = torch.eye(d)
    return hs.SAE.from_weights(
        W_enc=torch.cat([eye, -eye], 1),
        b_enc=torch.zeros(2 * d),
        W_dec=gain * torch.cat([eye, -eye]),
        b_dec=torch.zeros(d),
        hook=hook,
        **settings,
    )


def has_same_weights(a, b):
    return all(torch.equal(t, b.tensors()[name]) for name, t in a.tensors().items())

"""Formats with no installable writer, against their published equations."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import D_MODEL, HOOK, make_token_ids, randn

import hooked_sae as hs
from hooked_sae.models.sites import find_site, probe_sites
from hooked_sae.sae.formats.common import get_module_hooks

pytestmark = pytest.mark.cpu
W_ENC, W_DEC = randn(D_MODEL, 96, seed=1) / 5, randn(96, D_MODEL, seed=2)
B_ENC, B_DEC, THRESHOLD = randn(96, seed=3), randn(D_MODEL, seed=4), 3 * randn(96, seed=5).abs()
SKIP = randn(D_MODEL, D_MODEL, seed=6)
BIASES = {"b_enc": B_ENC, "b_dec": B_DEC, "threshold": THRESHOLD}


def save_openai(path, **changes):
    state = {"pre_bias": B_DEC, "latent_bias": B_ENC, "stats_last_nonzero": torch.zeros(96).long()}
    torch.save(state | {"encoder.weight": W_ENC.T, "decoder.weight": W_DEC.T} | changes, path)
    return path


def test_openai_topk_with_layer_norm(tmp_path, x, assert_matches):
    options = {"k": 8, "postact_fn": "ReLU"}
    path = save_openai(tmp_path / "6.pt", activation="TopK", activation_state_dict=options)
    with pytest.raises(ValueError, match="Pass normalize="):
        hs.SAE.load(path, hook=HOOK)
    with pytest.raises(ValueError, match="Pass hook="):
        hs.SAE.load(path, normalize="layer_norm")
    std, mean = torch.std_mean(x, -1, keepdim=True)
    z = ((x - mean) / (std + 1e-5) - B_DEC) @ W_ENC + B_ENC
    f = z.relu() * (z >= z.topk(8).values[:, -1:])
    assert_matches(
        hs.SAE.load(path, hook=HOOK, normalize="layer_norm"), x, f, (f @ W_DEC + B_DEC) * std + mean
    )


@pytest.mark.parametrize("tied", [False, True])
def test_openai_relu(tied, tmp_path, x, assert_matches):
    path = save_openai(tmp_path / "6.pt", **{"decoder.linear.weight": W_ENC.T} if tied else {})
    f = ((x - B_DEC) @ W_ENC + B_ENC).relu()
    output = f @ (W_ENC.T if tied else W_DEC) + B_DEC
    assert_matches(hs.SAE.load(path, hook=HOOK, normalize="none"), x, f, output)


def test_openai_topk_without_relu_raises(tmp_path):
    options = {"k": 8, "postact_fn": "Identity"}
    path = save_openai(tmp_path / "6.pt", activation="TopK", activation_state_dict=options)
    with pytest.raises(ValueError, match="TopK followed by Identity"):
        hs.SAE.load(path, hook=HOOK, normalize="none")


def compute_jump_relu(x):
    z = x @ W_ENC + B_ENC
    f = z * (z > THRESHOLD)
    return f, f @ W_DEC + B_DEC


def save_npz(directory):
    directory.mkdir(parents=True)
    np.savez(directory / "params.npz", W_enc=W_ENC, W_dec=W_DEC, **BIASES)
    return directory


@pytest.mark.parametrize(
    ("release", "model", "site"),
    [
        ("2b-pt-res", "2b", "blocks.12.hook_resid_post"),
        ("9b-it-res", "9b-it", "blocks.12.hook_resid_post"),
        ("9b-pt-mlp", "9b", "blocks.12.hook_mlp_out"),
        ("2b-pt-att", "2b", "blocks.12.attn.hook_z"),
        ("2b-pt-transcoders", "2b", "blocks.12.ln2.hook_normalized -> blocks.12.hook_mlp_out"),
    ],
)
def test_gemma_scope_matches_equations(release, model, site, tmp_path, x, assert_matches):
    sae = hs.SAE.load(save_npz(tmp_path / f"gemma-scope-{release}/layer_12/width_16k/average_l0_9"))
    assert_matches(sae, x, *compute_jump_relu(x))
    assert (sae.site, sae.provenance["model"]["name"]) == (site, f"google/gemma-2-{model}")


def test_gemma_scope_embeddings_are_scaled(tmp_path, x, assert_matches):
    sae = hs.SAE.load(save_npz(tmp_path / "gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6"))
    f, output = compute_jump_relu(x)
    assert_matches(sae, x * D_MODEL**0.5, f, output * D_MODEL**0.5)
    assert sae.hook == "hook_embed"


def test_renamed_gemma_scope_directory_requires_hook(tmp_path):
    path = save_npz(tmp_path / "download") / "params.npz"
    with pytest.raises(ValueError, match="Pass hook="):
        hs.SAE.load(path)
    assert hs.SAE.load(path, hook=HOOK).hook == HOOK


@pytest.mark.parametrize("config", [True, False])
@pytest.mark.parametrize(
    ("site_name", "modules", "site"),
    [
        ("resid_post_all", ["output"], "blocks.3.hook_resid_post"),
        ("attn_out", ["self_attn.o_proj.input"], "blocks.3.attn.hook_z"),
        ("mlp_out", ["post_feedforward_layernorm.output"], "blocks.3.hook_mlp_out"),
        (
            "transcoder",
            ["pre_feedforward_layernorm.output", "post_feedforward_layernorm.output"],
            "blocks.3.mlp.hook_in -> blocks.3.hook_mlp_out",
        ),
    ],
)
def test_gemma_scope_2_matches_equations(
    site_name, modules, site, config, tmp_path, x, assert_matches
):
    directory = tmp_path / (
        "sae" if config else f"gemma-scope-2-1b-pt/{site_name}/layer_3_width_16k_l0_big"
    )
    directory.mkdir(parents=True)
    skip = {"affine_skip_connection": SKIP} if site_name == "transcoder" else {}
    save_file({"w_enc": W_ENC, "w_dec": W_DEC} | BIASES | skip, directory / "params.safetensors")
    settings = {"model_name": "google/gemma-3-1b-pt", "architecture": "jump_relu"}
    settings["hf_hook_point_in"] = f"model.layers.3.{modules[0]}"
    settings["hf_hook_point_out"] = f"model.layers.3.{modules[-1]}"
    if config:
        (directory / "config.json").write_text(json.dumps(settings))
    sae, (f, output) = hs.SAE.load(directory), compute_jump_relu(x)
    assert_matches(sae, x, f, output + x @ SKIP if skip else output)
    assert (sae.site, sae.provenance["model"]["name"]) == (site, "google/gemma-3-1b-pt")
    (directory / "config.json").write_text(json.dumps(settings | {"type": "crosscoder"}))
    with pytest.raises(ValueError, match="crosscoder"):
        hs.SAE.load(directory)


@pytest.mark.parametrize("family", ["gpt2", "pythia", "llama", "gemma"])
def test_get_module_hooks_matches_transformers_activations(family, folders, models, tmp_path):
    directory, model = folders.get(family, tmp_path), models.get(family)
    if family == "gemma":
        sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "vocab_size": 384}
        config = transformers.Gemma3TextConfig(num_hidden_layers=2, **sizes)
        transformers.Gemma3ForCausalLM(config).save_pretrained(directory)
        transformers.AutoTokenizer.from_pretrained(folders["llama"]).save_pretrained(directory)
        model = hs.load_model(directory, device="cpu")
    hf_model, tokens, captured = (
        transformers.AutoModel.from_pretrained(directory),
        make_token_ids(2),
        [],
    )
    for name, module in hf_model.named_modules():

        def capture_activations(_, args, kwargs, out, name=name):
            module_input = args[0] if args else kwargs["hidden_states"]
            sides = module_input, out[0] if isinstance(out, tuple) else out
            captured.extend(
                (h, t.clone()) for h, t in zip(get_module_hooks(name), sides, strict=True) if h
            )

        if any(get_module_hooks(name)):
            module.register_forward_hook(capture_activations, with_kwargs=True)
    hf_model(tokens)
    assert len(captured) > 12
    for hook, expected in captured:
        if hook.startswith(("hook_embed", "blocks.1.")):
            site = find_site(model, hook)
            assert torch.allclose(probe_sites(model, tokens, [site])[site], expected, atol=1e-4), (
                hook
            )

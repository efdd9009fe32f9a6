"""crosscoder_learning's files, against its equations."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import HOOK, randn

import hooked_sae as hs


def build_state_dict(code=1, k=True, normalizer=None):
    state = {
        "encoder.weight": randn(2, 8, 40, seed=1),
        "encoder.bias": randn(40, seed=2),
        "decoder.weight": randn(2, 40, 8, seed=3) * randn(2, 40, 1, seed=4),
        "decoder.bias": randn(2, 8, seed=5),
        "code_normalization_id": torch.tensor(code),
    }
    if k:
        state |= {"k": torch.tensor(5), "threshold": torch.tensor(4.0)}
    if normalizer:
        offset = torch.nan if normalizer == "unset" else 0
        state["activation_mean"] = randn(2, 8, seed=6) + offset
        state["activation_std"] = randn(2, 8, seed=7).exp() + offset
    if normalizer in ("global", "unset"):
        state["activation_global_scale"] = torch.tensor([0.5, 2.0])
    if normalizer == "placeholder":  # As written with keep_relative_variance=False.
        state["activation_global_scale"] = torch.ones(2)
    return {name: tensor.cpu() for name, tensor in state.items()}


def compute_reference(state, x, code, normalizer):
    """The weighted latents and the reconstruction of [batch, source, d] activations."""
    mean, scale = 0, 1
    if normalizer == "global":
        mean, scale = state["activation_mean"], state["activation_global_scale"][:, None]
    if normalizer in ("each", "placeholder"):
        mean, scale = state["activation_mean"], 1 / state["activation_std"]
    D = state["decoder.weight"]
    summed, joint = D.norm(dim=2).sum(0), D.square().sum((0, 2)).sqrt()
    norms = {1: summed, 2: joint, 3: joint + 0.1 * summed, 4: 1}[code]
    z = torch.einsum("bsd,sdm->bm", (x - mean) * scale, state["encoder.weight"])
    f = (z + state["encoder.bias"]).relu()
    if "k" in state:
        f = f * (f * norms > state["threshold"])
    return f * norms, (torch.einsum("bm,smd->bsd", f, D) + state["decoder.bias"]) / scale + mean


@pytest.mark.parametrize("normalizer", [None, "unset", "each", "global", "placeholder"])
@pytest.mark.parametrize("k", [False, True])
@pytest.mark.parametrize("code", [1, 2, 3, 4])
def test_load_matches_reference_equations(tmp_path, code, k, normalizer):
    state, x = build_state_dict(code, k, normalizer), randn(30, 2, 8, seed=9).cpu()
    torch.save({f"_orig_mod.{name}": t for name, t in state.items()}, tmp_path / "model_final.pt")
    sae = hs.SAE.load(tmp_path / "model_final.pt", hook=HOOK)
    f, x_hat = compute_reference(state, x, code, normalizer)
    assert 0.02 < (f > 0).float().mean() < 0.9 and sae.site == f"0:{HOOK} + 1:{HOOK}"
    torch.testing.assert_close(sae.encode(x.flatten(1)), f, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(sae(x.flatten(1)), x_hat.flatten(1), rtol=1e-4, atol=1e-3)


def test_load_reads_hub_layout_and_rejects_unsupported(tmp_path):
    state = build_state_dict()
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"activation_dim": 8, "dict_size": 40}))
    assert hs.SAE.load(tmp_path, hook=["a", "b"]).site == "a + b"
    with pytest.raises(ValueError, match="does not specify its hook"):
        hs.SAE.load(tmp_path)
    with pytest.raises(ValueError, match="has 2 sources, but hook names 3"):
        hs.SAE.load(tmp_path, hook=["a", "b", "c"])
    for content, message in [
        (build_state_dict(5), "code normalization 'DECOUPLED'"),
        (state | {"threshold": -state["threshold"]}, "before its threshold was first set"),
    ]:
        save_file(content, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            hs.SAE.load(tmp_path, hook=HOOK)


@pytest.mark.parametrize("has_normalizer", [False, True])
@pytest.mark.parametrize("name", ["model_final.pt", "model.safetensors"])
def test_batch_topk_sae_matches_reference_equations(tmp_path, assert_matches, name, has_normalizer):
    shapes = {"encoder.weight": (40, 8), "encoder.bias": (40,), "decoder.weight": (8, 40)}
    shapes |= {"b_dec": (8,), "activation_mean": (8,), "activation_std": (8,)}
    state = {key: randn(*shape, seed=i).cpu() for i, (key, shape) in enumerate(shapes.items())}
    scalars = {"k": 5, "threshold": 1.0, "target_rms": 1.0, "activation_global_scale": 0.3}
    state |= {key: torch.tensor(value).cpu() for key, value in scalars.items()}
    mean, scale = (state["activation_mean"], 0.3) if has_normalizer else (0, 1)
    if not has_normalizer:
        state["activation_mean"] *= torch.nan
    (torch.save if name.endswith(".pt") else save_file)(state, tmp_path / name)
    if name == "model.safetensors":
        (tmp_path / "config.json").write_text(json.dumps({"dict_size": 40, "k": 5}))
    sae, x = hs.SAE.load(tmp_path / name, hook=HOOK), randn(30, 8, seed=9).cpu()
    z = ((x - mean) * scale - state["b_dec"]) @ state["encoder.weight"].T + state["encoder.bias"]
    f = z * (z > 1)
    assert_matches(sae, x, f, (f @ state["decoder.weight"].T + state["b_dec"]) / scale + mean)

"""clt-training's single-layer files, against its equations."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import D_MODEL, has_same_weights, randn

import hooked_sae as hs

pytestmark = pytest.mark.cpu


def write_coder(directory, offset_scale=1.0, **options):
    shapes = {"encoder.weight": (96, D_MODEL), "encoder.bias": (96,), "W_dec": (96, D_MODEL)}
    shapes |= {"b_dec": (D_MODEL,), "post_enc": (96,)}
    if options.get("transcode"):
        shapes |= {"W_skip": (D_MODEL, D_MODEL), "post_enc_scale": (96,)}
    state = {name: randn(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    state["post_enc"] *= offset_scale
    if options.get("normalize_io"):
        state |= {"in_norm": torch.tensor([40.0]), "out_norm": torch.tensor([3.0])}
    directory.mkdir()
    save_file(state, directory / "sae.safetensors")
    (directory / "cfg.json").write_text(json.dumps({"d_in": D_MODEL, "k": 8} | options))
    return state


@pytest.mark.parametrize("offset_scale", [0, 10])
@pytest.mark.parametrize("normalize_io", [False, True])
@pytest.mark.parametrize("transcode", [False, True])
def test_load_matches_reference_equations(
    tmp_path, x, assert_matches, transcode, normalize_io, offset_scale
):
    directory = tmp_path / "layers.1.mlp"
    w = write_coder(directory, offset_scale, transcode=transcode, normalize_io=normalize_io)
    inputs = x * D_MODEL**0.5 / 40 if normalize_io else x
    z = (inputs if transcode else inputs - w["b_dec"]) @ w["encoder.weight"].T + w["encoder.bias"]
    values, indices = z.relu().topk(8)
    f = torch.zeros_like(z).scatter(1, indices, values + w["post_enc"][indices] * (values > 0))
    y = (f * w.get("post_enc_scale", 1)) @ w["W_dec"] + w["b_dec"]
    y = y + inputs @ w["W_skip"].T if transcode else y
    sae = hs.SAE.load(directory)
    assert_matches(sae, x, f, y * 3 / D_MODEL**0.5 if normalize_io else y)
    torch.testing.assert_close(sae.compute_latents(x).to_dense(), f, rtol=1e-4, atol=1e-3)
    assert (sae.activation == hs.TopK(8)) == (offset_scale == 0)
    sae.save(tmp_path / "native")
    assert has_same_weights(hs.SAE.load(tmp_path / "native"), sae)


def test_load_rejects_cross_layer_and_requires_custom_input_hook(tmp_path):
    write_coder(tmp_path / "layers.0.mlp", transcode=True, n_targets=2)
    with pytest.raises(ValueError, match="several layers"):
        hs.SAE.load(tmp_path / "layers.0.mlp")
    write_coder(tmp_path / "layers.1.mlp", transcode=True)
    (tmp_path / "config.json").write_text(json.dumps({"hookpoints_in": ["layers.1"]}))
    with pytest.raises(ValueError, match="Pass hook="):
        hs.SAE.load(tmp_path / "layers.1.mlp")

import json
import os

import pytest
import torch
from support import D_MODEL, make_random_sae, randn

import hooked_sae as hs

os.environ.setdefault("SPARSIFY_DISABLE_TRITON", "1")
sparsify = pytest.importorskip("sparsify")
pytestmark = pytest.mark.cpu
TRANSCODER = {"hook": "blocks.1.mlp.hook_in", "target_hook": "blocks.1.mlp.hook_out"}


def build_sparsify_coder(dtype=None, **options):
    cfg = sparsify.SparseCoderConfig(expansion_factor=3, k=8, **options)
    return sparsify.SparseCoder(D_MODEL, cfg, dtype=dtype)


def compute_outputs(coder, x):
    result = coder(x)
    empty = torch.zeros(len(x), coder.num_latents)
    return empty.scatter(1, result.latent_indices, result.latent_acts), result.sae_out


@pytest.mark.parametrize(
    ("directory", "options", "site"),
    [
        ("layers.1", {}, "blocks.1.hook_resid_post"),
        ("h.2.attn/seed1", {"num_latents": 50}, "blocks.2.attn.hook_out"),
        ("embed_tokens", {"skip_connection": True}, "hook_embed"),
        ("layers.1.mlp", {"transcode": True}, " -> ".join(TRANSCODER.values())),
        ("h.1.mlp", {"transcode": True, "skip_connection": True}, " -> ".join(TRANSCODER.values())),
    ],
)
def test_load_matches_sparsify(
    directory, options, site, tmp_path, x, assert_matches, perturb_parameters
):
    coder = perturb_parameters(build_sparsify_coder(**options))
    coder.save_to_disk(tmp_path / directory)
    (tmp_path / "config.json").write_text(json.dumps({"model": "a/model", "ctx_len": 64}))
    sae = hs.SAE.load(tmp_path, directory)
    assert_matches(sae, x, *compute_outputs(coder, x))
    assert (sae.site, sae.provenance["model"]["name"]) == (site, "a/model")
    assert sae.provenance["data"] == {"context": 64} and sae.origin.imported_from == "sparsify"


def test_renamed_directory_requires_hook(tmp_path):
    build_sparsify_coder(torch.bfloat16, transcode=True).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match="Pass hook= and target_hook="):
        hs.SAE.load(tmp_path)
    assert hs.SAE.load(tmp_path, **TRANSCODER).W_enc.dtype == torch.bfloat16


@pytest.mark.parametrize("skip", [False, True])
def test_load_infers_transcoder_from_legacy_config(
    skip, tmp_path, x, assert_matches, perturb_parameters
):
    # Legacy transcoders subtract b_dec, like current autoencoders.
    coder, directory = (
        perturb_parameters(build_sparsify_coder(skip_connection=skip)),
        tmp_path / "layers.1.mlp",
    )
    coder.save_to_disk(directory)
    cfg = json.loads((directory / "cfg.json").read_text())
    del cfg["transcode"]
    (directory / "cfg.json").write_text(json.dumps(cfg))
    with pytest.raises(ValueError, match="Pass transcode=True or transcode=False"):
        hs.SAE.load(directory)
    transcoders = [hs.SAE.load(directory, transcode=True), hs.SAE.load(directory, **TRANSCODER)]
    autoencoders = [hs.SAE.load(directory, transcode=False)]
    for run, group in [
        ({"transcode": True}, transcoders),
        ({"transcode": False}, autoencoders),
        ({"hookpoints": [directory.name]}, autoencoders),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(run))
        group.append(hs.SAE.load(directory))
    assert {sae.site for sae in transcoders} == {" -> ".join(TRANSCODER.values())}
    assert {sae.site for sae in autoencoders} == {"blocks.1.mlp.hook_out"}
    for sae in transcoders + autoencoders:
        assert_matches(sae, x, *compute_outputs(coder, x))


def test_load_raises_on_groupmax(tmp_path):
    build_sparsify_coder(activation="groupmax").save_to_disk(tmp_path / "layers.0")
    with pytest.raises(ValueError, match="groupmax"):
        hs.SAE.load(tmp_path / "layers.0")


@pytest.mark.parametrize("subtract", [True, False])
@pytest.mark.parametrize("settings", [{}, TRANSCODER, TRANSCODER | {"W_skip": randn(32, 32)}])
def test_exports_load_in_sparsify_and_back(settings, subtract, tmp_path, x, assert_matches):
    provenance = {"data": {"bos": True, "context": 16}}
    sae = make_random_sae(hs.TopK(8), subtract_b_dec=subtract, provenance=provenance, **settings)
    sae.save(tmp_path, format="sparsify")
    expected = compute_outputs(sparsify.SparseCoder.load_from_disk(tmp_path), x)
    reloaded = hs.SAE.load(tmp_path)
    assert_matches(sae, x, *expected)
    assert_matches(reloaded, x, *expected)
    assert (reloaded.site, reloaded.provenance["data"]) == (sae.site, provenance["data"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"activation": hs.BatchTopK(8)}, "BatchTopK"),
        ({"head": 0}, "single head"),
        ({"normalize": "layer_norm"}, "normalisation"),
        ({"provenance": {"model": {"processing": ["fold_ln"]}}}, "processed weights"),
        (TRANSCODER | {"W_dec": randn(96, 5), "b_dec": randn(5)}, "another width"),
    ],
)
def test_export_raises_on_inexpressible_sae(settings, cause, tmp_path):
    with pytest.raises(ValueError, match=f"cannot express.*{cause}"):
        make_random_sae(**{"activation": hs.TopK(8)} | settings).save(tmp_path, format="sparsify")
    assert not list(tmp_path.iterdir())

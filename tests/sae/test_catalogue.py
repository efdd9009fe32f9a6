"""Small files in each family's layout, served under the names of the installed catalogue."""

import io
import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from support import D_MODEL, HOOK, make_random_sae, randn

import hooked_sae as hs
from hooked_sae.io.serialization import CorruptFileError
from hooked_sae.sae.provenance import PROCESSING

sl = pytest.importorskip("sae_lens")
pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")]
D_SAE = 256
SIZES = {"d_in": D_MODEL, "d_sae": D_SAE}
JUMP = {
    n: t.detach().contiguous()
    for n, t in make_random_sae(hs.JumpReLU(), d_sae=D_SAE).tensors().items()
}
PLAIN = {name: tensor for name, tensor in JUMP.items() if name != "threshold"}
LINEAR = {
    "encoder.weight": JUMP["W_enc"].T.contiguous(),
    "encoder.bias": JUMP["b_enc"],
    "decoder.weight": 1.5 * JUMP["W_dec"].T.contiguous(),
    "decoder.bias": JUMP["b_dec"],
}


def serialize_file(name, content):
    if name.endswith((".json", ".yaml")):
        return json.dumps(content).encode()
    if name.endswith(".safetensors"):
        return safetensors.torch.save(content)
    file = io.BytesIO()
    np.savez(file, **content) if name.endswith(".npz") else torch.save(content, file)
    return file.getvalue()


def build_saelens_layout(tensors=PLAIN, **cfg):
    cfg = SIZES | {"model_name": "a/model", "hook_point": HOOK, "context_size": 64} | cfg
    return {"{}/cfg.json": cfg, "{}/sae_weights.safetensors": tensors}


def build_dictionary_learning_layout(dict_class, **extras):
    trainer = {"dict_class": dict_class, "activation_dim": D_MODEL, "dict_size": D_SAE, "k": 8}
    config = {"trainer": trainer | {"layer": 3, "lm_name": "a/model"}, "buffer": {"ctx_len": 64}}
    weights = {n: t for n, t in LINEAR.items() if n != "decoder.bias"} | {"b_dec": JUMP["b_dec"]}
    weights = {name: t for name, t in (weights | extras).items() if t is not None}
    return {"{}/config.json": config, "{}/ae.pt": weights}


def build_gemma_3_layout(**extras):
    return {"{}/params.safetensors": {n.lower(): t for n, t in JUMP.items()} | extras}


SCALED = {"normalize_activations": "expected_average_only_in"}
V5 = {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 8}}
V6 = {"sae_lens_version": "6.5.0", "hook_name": HOOK, "model_name": "a/model", "prepend_bos": False}
GATES = {name: randn(D_SAE, seed=i) for i, name in enumerate(["gate_bias", "mag_bias", "r_mag"])}
SCOPE = {"d_model": D_MODEL, "hook_point_in": HOOK}
# Each release's files, with {} for its SAE's path.
LAYOUTS = {
    "gpt2-small-res-jb": build_saelens_layout(),
    "gpt2-small-mlp-tm": build_saelens_layout(**SCALED),
    "gpt2-small-resid-post-v5-32k": build_saelens_layout(normalize_activations="layer_norm", **V5),
    "mistral-7b-res-wg": build_saelens_layout(**SCALED),
    "gemma-2-2b-res-matryoshka-dc": build_saelens_layout(
        JUMP, architecture="jumprelu", metadata=V6 | {"context_size": 64}
    ),
    "gpt2-small-hook-z-kk": {
        "{}": PLAIN,
        "{stem}_cfg.json": {
            "act_size": D_MODEL,
            "dict_size": D_SAE,
            "act_name": "blocks.0.attn.hook_z",
        },
    },
    "gemma-scope-2b-pt-res": {"{}/params.npz": JUMP},
    "gemma-scope-2b-pt-mlp-canonical": {"{}/params.npz": JUMP},
    "gemma-scope-2b-pt-att": {"{}/params.npz": JUMP},
    "gemma-scope-9b-it-res": {"{}/params.npz": JUMP},
    "gemma-scope-2b-pt-transcoders": {"{}/params.npz": JUMP},
    "gemma-scope-2-270m-pt-res": build_gemma_3_layout(),
    "gemma-scope-2-270m-pt-att": build_gemma_3_layout(),
    "gemma-scope-2-270m-pt-transcoders-all": build_gemma_3_layout(),
    "gemma-scope-2-270m-pt-transcoders": build_gemma_3_layout(
        affine_skip_connection=randn(D_MODEL, D_MODEL)
    ),
    "llama_scope_lxr_8x": {
        "{}/hyperparams.json": SCOPE
        | {
            "d_sae": D_SAE,
            "jump_relu_threshold": 0.4,
            "dataset_average_activation_norm": {"in": 3},
        },
        "{}/checkpoints/final.safetensors": LINEAR,
    },
    "llama_scope_r1_distill": {
        "{}/config.json": SCOPE | {"expansion_factor": D_SAE // D_MODEL},
        "{}/sae_weights.safetensors": LINEAR | {"log_jumprelu_threshold": JUMP["threshold"].log()},
    },
    "sae_bench_pythia70m_sweep_standard_ctx128_0712": build_dictionary_learning_layout(
        "AutoEncoder"
    ),
    "sae_bench_pythia70m_sweep_topk_ctx128_0730": build_dictionary_learning_layout(
        "AutoEncoderTopK"
    ),
    "sae_bench_pythia70m_sweep_gated_ctx128_0730": build_dictionary_learning_layout(
        "GatedAutoEncoder", **GATES, **{"encoder.bias": None}
    ),
    "llama-3.1-8b-instruct-andyrdt": build_dictionary_learning_layout(
        "BatchTopKSAE", threshold=torch.tensor(2.0)
    ),
    "deepseek-r1-distill-llama-8b-qresearch": {"{}": LINEAR},
    "goodfire-llama-3.1-8b-instruct": {
        "{}": {name.replace(".", "_linear."): t.bfloat16() for name, t in LINEAR.items()}
    },
    "qwen-scope-3-1.7b-base-w32k-l50": {"{}": {n: t.t() for n, t in PLAIN.items()}},
    "mwhanna-qwen3-4b-transcoders": {
        "{}": PLAIN | {"W_enc": LINEAR["encoder.weight"]},
        "config.yaml": {"model_name": "Qwen/Qwen3-4B"},
        "wandb-config.yaml": {
            name: {"value": 64} for name in ("d_model", "d_feature", "batch_size")
        },
    },
}
UNSUPPORTED = {
    "temporal-sae-gemma-2-2b": "temporal",
    "gemma-2-2b-res-befond-50m": "befond",
    "mntss-gemma-2-2b-2.5m-clt-as-per-layer": "cross-layer transcoder",
}
# Releases whose SAELens loader reports the wrong model name.
MODELS = {
    "llama_scope_r1_distill": "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
    "llama-3.1-8b-instruct-andyrdt": "meta-llama/Llama-3.1-8B-Instruct",
} | {release: "pythia-70m-deduped" for release in LAYOUTS if "pythia70m" in release}


@pytest.fixture
def catalogue():
    return sl.loading.pretrained_saes_directory.get_pretrained_saes_directory()


@pytest.fixture
def serve_release(hub, catalogue, monkeypatch):
    """Serves files as a release's first SAE, and returns its id."""

    def upload_layout(release, layout):
        entry = catalogue[release]
        sae_id, path = next(iter(entry.saes_map.items()))
        names = [name.format(path, stem=path.removesuffix(".pt")) for name in layout]
        files = zip(names, layout.values(), strict=True)
        hub.repos[entry.repo_id] = [
            {name: serialize_file(name, content) for name, content in files}
        ]
        # Some loaders have the published sizes built in.
        overrides = (entry.config_overrides or {}) | SIZES | {"d_out": D_MODEL}
        monkeypatch.setitem(catalogue, release, replace(entry, config_overrides=overrides))
        return sae_id

    return upload_layout


def test_every_loader_of_the_catalogue_is_covered(catalogue):
    covered = {catalogue[release].conversion_func for release in LAYOUTS | UNSUPPORTED}
    assert covered == {entry.conversion_func for entry in catalogue.values()}


@pytest.mark.parametrize("release", LAYOUTS)
def test_from_pretrained_matches_saelens(release, serve_release, x, assert_matches):
    sae_id = serve_release(release, LAYOUTS[release])
    sae, reference = (library.SAE.from_pretrained(release, sae_id) for library in (hs, sl))
    heads = x.view(len(x), 4, -1) if reference.cfg.reshape_activations == "hook_z" else x
    assert_matches(sae, x, reference.encode(heads), reference(heads).flatten(1))
    metadata, origin = reference.cfg.metadata, sae.origin
    assert (sae.hook, sae.head) == (metadata.hook_name, metadata.hook_head_index)
    assert sae.target_hook == metadata.hook_name_out
    assert (origin.rule.bos, origin.rule.context) == (metadata.prepend_bos, metadata.context_size)
    options = metadata.model_from_pretrained_kwargs or {}
    assert sae.processing == tuple(step for step in PROCESSING if options.get(step))
    assert origin.model.name == MODELS.get(release, metadata.model_name)


@pytest.mark.parametrize(("release", "name"), UNSUPPORTED.items())
def test_unsupported_architecture_raises_before_download(release, name, hub, catalogue):
    with pytest.raises(ValueError, match=f"{name}'?, which hooked_sae does not support"):
        hs.SAE.from_pretrained(release, next(iter(catalogue[release].saes_map)))


def test_from_pretrained_requires_missing_scale(serve_release, x, assert_matches):
    release = "gpt2-small-res-jb"
    sae_id, unscaled = (
        serve_release(release, build_saelens_layout(**SCALED)),
        make_random_sae(**PLAIN),
    )
    with pytest.raises(ValueError, match="Pass scale="):
        hs.SAE.from_pretrained(release, sae_id)
    sae = hs.SAE.from_pretrained(release, sae_id, scale=7)
    assert_matches(sae, x, unscaled.encode(7 * x), unscaled(7 * x) / 7)
    assert sae.processing == ("center_writing_weights",)


def test_unknown_name_error_lists_nearest(hub):
    for names, cause in [
        (("gpt2-small-res-bj", HOOK), "nearest are gpt2-small-res-jb"),
        (("jbloom/GPT2-Small-SAEs-Reformatted", HOOK), r"nearest are gpt2-small-res-jb\. "),
        (("gpt2-small-res-jb", "blocks.1.resid_pre"), f"nearest are {HOOK}"),
    ]:
        with pytest.raises(ValueError, match=cause):
            hs.SAE.from_pretrained(*names)


def test_import_error_names_saelens_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sae_lens.loading.pretrained_saes_directory", None)
    with pytest.raises(ImportError, match=r"hooked-sae\[saelens\]"):
        hs.SAE.from_pretrained("gpt2-small-res-jb", HOOK)


def test_saelens_loaders_never_run_code(serve_release, tmp_path, monkeypatch):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    release = "deepseek-r1-distill-llama-8b-qresearch"
    with pytest.raises(CorruptFileError, match="never loaded"):
        hs.SAE.from_pretrained(
            release, serve_release(release, {"{}": {"encoder.weight": Payload()}})
        )
    assert not (tmp_path / "ran").exists() and os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"]

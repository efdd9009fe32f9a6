import json
from itertools import repeat

import pytest
import support
import torch
from support import D_MODEL, HOOK, make_random_sae, randn

import hooked_sae as hs

sl = pytest.importorskip("sae_lens")
pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")]
SIZES = {"d_in": D_MODEL, "d_sae": 96}
TRANSCODER = {"hook": "blocks.1.mlp.hook_in", "target_hook": "blocks.1.hook_mlp_out"}
TRAINED = {
    "Standard": {},
    "Gated": {},
    "JumpReLU": {},
    "TopK": {"k": 8},
    "BatchTopK": {"k": 8, "topk_threshold_lr": 0.9},
    "MatryoshkaBatchTopK": {"k": 8, "topk_threshold_lr": 0.9, "matryoshka_widths": [32, 96]},
}


def build_saelens_sae(architecture, metadata=None, **options):
    cfg = getattr(sl, f"{architecture}Config")(**SIZES, **options)
    for key, value in ({"hook_name": HOOK} | (metadata or {})).items():
        cfg.metadata[key] = value
    return getattr(sl, architecture)(cfg)


def compute_outputs(sae, x):
    return sae.encode(x), sae(x)


def edit_cfg(directory, **changes):
    path = directory / "cfg.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("subtract", [True, False])
@pytest.mark.parametrize("scaling", ["expected_average_only_in", "covariance_whitening"])
@pytest.mark.parametrize("architecture", TRAINED)
def test_load_matches_final_sae_and_checkpoint(
    architecture, scaling, subtract, tmp_path, x, assert_matches, perturb_parameters
):
    options = TRAINED[architecture] | {
        "normalize_activations": scaling,
        "apply_b_dec_to_input": subtract,
    }
    training_sae = perturb_parameters(build_saelens_sae(f"{architecture}TrainingSAE", **options))
    cfg = sl.config.SAETrainerConfig(
        total_training_samples=3 * len(x),
        train_batch_size_samples=len(x),
        lr_end=1e-5,
        n_batches_for_norm_estimate=1,
        checkpoint_path=str(tmp_path),
        logger=sl.LoggingConfig(log_to_wandb=False),
    )
    trainer = sl.SAETrainer(cfg, training_sae, repeat(x))
    step, expected = trainer.step, []

    def step_and_save(batch):
        result = step(batch)
        trainer.save_checkpoint("middle")
        training_sae.save_inference_model(tmp_path / "unscaled")
        sae, scaler = sl.SAE.load_from_disk(tmp_path / "unscaled"), trainer.activation_scaler
        latents, output = compute_outputs(sae, scaler.scale(held_out))
        expected[:] = latents, scaler.unscale(output)
        return result

    held_out, trainer.step = x.flip(1), step_and_save
    trainer.fit().save_inference_model(tmp_path / "final")
    assert_matches(hs.SAE.load(tmp_path, "middle"), held_out, *expected)
    final = sl.SAE.load_from_disk(tmp_path / "final")
    assert_matches(hs.SAE.load(tmp_path / "final"), held_out, *compute_outputs(final, held_out))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("StandardSAE", {"normalize_activations": "constant_norm_rescale"}),
        ("GatedSAE", {"normalize_activations": "layer_norm"}),
        ("TopKSAE", {"k": 8, "normalize_activations": "layer_norm"}),
        ("TopKSAE", {"k": 8, "rescale_acts_by_decoder_norm": True}),
        ("Transcoder", {"d_out": 20}),
        ("SkipTranscoder", {"d_out": D_MODEL}),
        ("TopKTranscoder", {"d_out": 20, "k": 8, "rescale_acts_by_decoder_norm": True}),
        ("TopKSkipTranscoder", {"d_out": 20, "k": 8}),
        ("JumpReLUTranscoder", {"d_out": 20}),
        ("JumpReLUSkipTranscoder", {"d_out": 20}),
    ],
)
def test_load_matches_normalized_saes_and_transcoders(
    architecture, options, tmp_path, x, assert_matches, perturb_parameters
):
    target = "blocks.1.hook_mlp_out" if "d_out" in options else None
    sae = perturb_parameters(
        build_saelens_sae(
            architecture, {"hook_name_out": target}, apply_b_dec_to_input=not target, **options
        )
    )
    sae.save_model(tmp_path)
    loaded = hs.SAE.load(tmp_path)
    assert_matches(loaded, x, *compute_outputs(sae, x))
    assert (loaded.hook, loaded.target_hook) == (HOOK, target)


def test_load_preserves_metadata_and_dtype(tmp_path):
    metadata = {
        "hook_name": "blocks.2.attn.hook_z",
        "hook_head_index": 0,
        "model_name": "gpt2",
        "prepend_bos": False,
        "context_size": 64,
        "model_from_pretrained_kwargs": {"fold_ln": False, "center_writing_weights": True},
    }
    build_saelens_sae("StandardSAE", metadata, dtype="bfloat16").save_model(tmp_path)
    sae = hs.SAE.load(tmp_path)
    assert (sae.site, sae.W_enc.dtype) == ("blocks.2.attn.hook_z head 0", torch.bfloat16)
    assert sae.provenance["data"] == {"bos": False, "context": 64}
    assert (sae.provenance["model"]["name"], sae.processing) == (
        "gpt2",
        ("center_writing_weights",),
    )
    assert hs.SAE.load(tmp_path, processing=[]).processing == ()


def test_load_converts_module_name_to_hook(tmp_path):
    metadata = {"hook_name": "model.layers.2.mlp", "model_class_name": "AutoModelForCausalLM"}
    build_saelens_sae("StandardSAE", metadata).save_model(tmp_path)
    assert hs.SAE.load(tmp_path).hook == "blocks.2.mlp.hook_out"


def test_load_requires_missing_scale_and_hook(tmp_path, x, assert_matches, perturb_parameters):
    options = {"normalize_activations": "expected_average_only_in"}
    sae = perturb_parameters(build_saelens_sae("JumpReLUSAE", {"hook_name": None}, **options))
    sae.save_model(tmp_path)
    with pytest.raises(ValueError, match="Pass scale="):
        hs.SAE.load(tmp_path)
    with pytest.raises(ValueError, match="Pass hook="):
        hs.SAE.load(tmp_path, scale=7)
    assert_matches(hs.SAE.load(tmp_path, scale=7, hook=HOOK), x, sae.encode(7 * x), sae(7 * x) / 7)
    with pytest.raises(ValueError, match="scale= does not apply"):
        hs.SAE.load(tmp_path, normalize="layer_norm", scale=7)


@pytest.mark.parametrize("name", ["constant_norm", "constant_norm_rescale"])
def test_normalize_overrides_config(name, tmp_path, x, assert_matches, perturb_parameters):
    sae = perturb_parameters(
        build_saelens_sae("StandardSAE", normalize_activations="constant_norm_rescale")
    )
    sae.save_model(tmp_path)
    assert hs.SAE.load(tmp_path, normalize="none").normalize is None
    edit_cfg(tmp_path, normalize_activations="expected_average_only_in")
    assert_matches(hs.SAE.load(tmp_path, normalize=name), x, *compute_outputs(sae, x))
    with pytest.raises(ValueError, match="layer_norm, constant_norm or none"):
        hs.SAE.load(tmp_path, normalize="batch_norm")


@pytest.mark.parametrize("format", ["hooked_sae", "saelens", "sparsify"])
@pytest.mark.parametrize(
    "version", [{"checkpoint_value": 1000}, {"checkpoint_index": 0}, {"revision": "step8"}]
)
def test_model_version_round_trips(version, format, tmp_path):
    build_saelens_sae("TopKSAE", {"model_from_pretrained_kwargs": version}, k=8).save_model(
        tmp_path / "a"
    )
    hs.SAE.load(tmp_path / "a").save(tmp_path / "b", format)
    assert hs.SAE.load(tmp_path / "b").origin.model.version == version


@pytest.mark.parametrize(
    ("architecture", "name"), [("AbsTopK", "abstopk"), ("MatchingPursuit", "pursuit")]
)
def test_load_raises_on_unsupported_architecture(architecture, name, tmp_path):
    build_saelens_sae(f"{architecture}SAE").save_model(tmp_path)
    with pytest.raises(ValueError, match=f"{name}', which hooked_sae does not support"):
        hs.SAE.load(tmp_path)


def test_load_raises_on_non_finite_weights(tmp_path):
    sae = build_saelens_sae("StandardSAE")
    sae.W_dec.data[3, 3] = torch.nan
    sae.save_model(tmp_path)
    with pytest.raises(ValueError, match="W_dec holds NaN"):
        hs.SAE.load(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "legacy_config"),
    [
        ("Standard", {"hook_point": HOOK, "normalize_activations": False}),
        ("Standard", {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 8}}),
        ("Gated", {"architecture": "gated", "apply_b_dec_to_input": False}),
        ("JumpReLU", {"architecture": "jumprelu", "normalize_activations": None}),
    ],
)
def test_load_reads_config_before_version_6(
    architecture, legacy_config, tmp_path, x, assert_matches, perturb_parameters
):
    perturb_parameters(build_saelens_sae(f"{architecture}SAE")).save_model(tmp_path)
    cfg = (
        SIZES
        | {"dtype": "torch.float32"}
        | legacy_config
        | ({} if "hook_point" in legacy_config else {"hook_name": HOOK})
    )
    (tmp_path / "cfg.json").write_text(json.dumps(cfg))
    with pytest.raises(ValueError, match="Pass processing="):
        hs.SAE.load(tmp_path)
    sae = hs.SAE.load(tmp_path, processing=["center_writing_weights"])
    assert_matches(sae, x, *compute_outputs(sl.SAE.load_from_disk(tmp_path), x))
    assert (sae.hook, sae.provenance["data"]["bos"]) == (HOOK, True)
    edit_cfg(tmp_path, model_from_pretrained_kwargs={"center_writing_weights": False})
    assert hs.SAE.load(tmp_path).processing == ()
    edit_cfg(tmp_path, activation_fn_str="tanh-relu")
    with pytest.raises(ValueError, match="tanh-relu"):
        hs.SAE.load(tmp_path)


def test_finetuning_factor_scales_decoder(tmp_path, x, assert_matches, perturb_parameters):
    sae = build_saelens_sae("StandardSAE")
    sae.finetuning_scaling_factor = torch.nn.Parameter(torch.ones(96))
    perturb_parameters(sae).save_model(tmp_path)
    (tmp_path / "cfg.json").write_text(json.dumps({"hook_name": HOOK}))
    latents = sae.encode(x)
    expected = sae.decode(latents * sae.finetuning_scaling_factor)
    assert_matches(hs.SAE.load(tmp_path, processing=[]), x, latents, expected)


ACTIVATIONS = [hs.ReLU(), hs.TopK(8), hs.BatchTopK(8), hs.JumpReLU(), hs.Gated()]
SKIP = TRANSCODER | {"W_skip": randn(D_MODEL, D_MODEL), "subtract_b_dec": True}


@pytest.mark.parametrize(
    ("activation", "settings"),
    [(a, {"subtract_b_dec": subtract}) for a in ACTIVATIONS for subtract in (True, False)]
    + [(a, settings) for a in ACTIVATIONS[:4] for settings in (TRANSCODER, SKIP)]
    + [
        (hs.TopK(8), {"normalize": architecture})
        for architecture in ("layer_norm", "constant_norm")
    ],
)
def test_exports_load_in_saelens_and_back(activation, settings, tmp_path, x, assert_matches):
    sae = make_random_sae(activation, **settings)
    sae.save(tmp_path, format="saelens")
    assert_matches(sae, x, *compute_outputs(sl.SAE.load_from_disk(tmp_path), x))
    reloaded = hs.SAE.load(tmp_path)
    assert_matches(reloaded, x, *compute_outputs(sae, x))
    assert reloaded.site == sae.site


def test_hook_z_export_accepts_head_axis(tmp_path, x, assert_matches):
    sae = make_random_sae(hook="blocks.1.attn.o.hook_in")
    sae.save(tmp_path, format="saelens")
    latents, output = compute_outputs(sl.SAE.load_from_disk(tmp_path), x.view(-1, 4, 8))
    assert_matches(sae, x, latents, output.flatten(1))


def test_export_records_model_kwargs(tmp_path):
    provenance = {"model": {"revision": "step8", "processing": ["center_writing_weights"]}}
    make_random_sae(provenance=provenance).save(tmp_path, format="saelens")
    options = sl.SAE.load_from_disk(tmp_path).cfg.metadata.model_from_pretrained_kwargs
    assert options == {"center_writing_weights": True, "revision": "step8"}


def test_export_raises_on_gated_transcoder(tmp_path):
    with pytest.raises(ValueError, match="cannot express a gated transcoder"):
        make_random_sae(hs.Gated(), **TRANSCODER).save(tmp_path / "new", format="saelens")
    assert not (tmp_path / "new").exists()


@pytest.mark.filterwarnings("ignore::UserWarning:sae_lens")
@pytest.mark.parametrize("site", ["trained", "heads", "head"])
def test_ce_recovered_matches_run_evals(site, tmp_path, model, trained, record_property):
    import datasets
    from sae_lens.evals import EvalConfig, run_evals
    from sae_lens.training.activation_scaler import ActivationScaler

    provenance = {"provenance": {"data": {"bos": True, "context": support.CONTEXT}}}
    sae = {
        "trained": trained.sae,
        "heads": support.make_identity_sae(D_MODEL, "blocks.0.attn.hook_z", 0.5, **provenance),
        "head": support.make_identity_sae(8, "blocks.0.attn.hook_z", 0.5, head=1, **provenance),
    }[site]
    # Text generated by the model: on random tokens ablation costs nothing, and the ratio is 0 / 0.
    rows = support.make_token_ids(16)
    for position in [*range(4, 16), *range(17, support.CONTEXT)]:
        rows[:, position] = model(rows[:, :position])[:, -1, 3:].argmax(-1) + 3
    sae.save(tmp_path, format="saelens")
    loaded = sl.SAE.load_from_disk(tmp_path)
    data = datasets.Dataset.from_dict({"tokens": rows.tolist()})
    store = sl.ActivationsStore.from_sae(model, loaded, data, store_batch_size_prompts=8)
    config = EvalConfig(n_eval_reconstruction_batches=2, compute_ce_loss=True)
    scores = run_evals(loaded, store, model, ActivationScaler(), config)[0]
    scores, report = scores["model_performance_preservation"], hs.evaluate(model, sae, rows)
    record_property("ce_recovered", (report.ce_recovered, scores["ce_loss_score"]))
    assert report.ce_recovered == pytest.approx(scores["ce_loss_score"], abs=1e-3)
    assert report.ce_spliced == pytest.approx(scores["ce_loss_with_sae"], abs=1e-5)

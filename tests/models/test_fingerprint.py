import shutil
from functools import cache

import huggingface_hub
import pytest
import support
import torch
from support import HOOK

import hooked_sae as hs
from hooked_sae.models.bridge import describe_model
from hooked_sae.models.fingerprint import build_model_record, resolve_sites
from hooked_sae.models.sites import find_site, probe_sites

CENTERED, TOKENS = ("center_writing_weights",), support.make_token_ids(2)
STEPS = [(), CENTERED, ("fold_ln",), ("fold_value_biases",), ("fold_ln", "fold_value_biases")]
HOOKS = ["hook_resid_pre", "hook_resid_mid", "hook_attn_out", "hook_mlp_out", "attn.hook_z"]
HOOKS += ["mlp.hook_in", "mlp.hook_post", "ln2.hook_normalized"]


@pytest.fixture(scope="module")
def load_processed(folders):
    @cache
    def load_processed(steps=(), family="gpt2", dtype=None):
        if steps != "by the user":
            return hs.load_model(folders[family], dtype=dtype, processing=steps)
        model = hs.load_model(folders[family], dtype=dtype)
        model.enable_compatibility_mode(disable_warnings=True)
        return model

    return load_processed


def build_fingerprinted_sae(model, hook=HOOK):
    site = find_site(model, hook)
    metadata = {"model": build_model_record(model, site, site)}
    return support.make_random_sae(d=site.width, hook=hook, provenance=metadata)


def build_imported_sae(model, steps, hook=HOOK):
    metadata = {"model": {"processing": list(steps)}}
    return support.make_random_sae(d=find_site(model, hook).width, hook=hook, provenance=metadata)


def is_accepted(model, sae):
    try:
        return bool(resolve_sites(model, sae))
    except ValueError as error:
        assert "weight processing differs" in str(error)
        return False


def test_different_weights_raise_without_transfer(model, tmp_path):
    sae = build_fingerprinted_sae(model)
    other = hs.load_model(support.save_tiny_model("gpt2", tmp_path, seed=1))
    with pytest.raises(ValueError, match=r"model's name was .*transfer=True"):
        hs.evaluate(other, sae, TOKENS)
    with pytest.raises(ValueError, match="transfer=True"), hs.splice(other, sae):
        pass
    assert hs.evaluate(other, sae, TOKENS, transfer=True).tokens > 0
    sae.provenance["model"]["name"] = other.cfg.model_name
    with pytest.raises(ValueError, match="the weights or the hook have changed"):
        resolve_sites(other, sae)


def test_renamed_or_half_precision_model_is_accepted(model, load_processed):
    sae, half = build_fingerprinted_sae(model), load_processed(dtype=torch.bfloat16)
    sae.provenance["model"]["name"] = "another/name"
    assert (
        is_accepted(model, sae)
        and is_accepted(half, sae)
        and is_accepted(model, build_fingerprinted_sae(half))
    )
    assert is_accepted(
        load_processed(CENTERED, dtype=torch.bfloat16),
        build_fingerprinted_sae(load_processed(CENTERED)),
    )


def test_finetuning_is_detected_in_half_precision(model, folders):
    tuned = hs.load_model(folders["gpt2"], dtype=torch.bfloat16)
    tuned.cfg.model_name += "-instruct"
    tuned.blocks[0].mlp.out.original_component.weight.data *= 1.15
    with pytest.raises(ValueError, match=r"name was .*\(error 1\d%\)"):
        resolve_sites(tuned, build_fingerprinted_sae(model))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("steps", [CENTERED, "by the user"])
def test_centering_mismatch_raises_in_both_directions(steps, dtype, model, load_processed):
    centered = load_processed(steps, dtype=dtype)
    assert not is_accepted(centered, build_fingerprinted_sae(model)) and not is_accepted(
        model, build_fingerprinted_sae(centered)
    )
    assert not is_accepted(centered, build_imported_sae(model, ())) and is_accepted(
        centered, build_imported_sae(model, CENTERED)
    )


def test_processing_error_names_steps_and_fix(model):
    pattern = r"processed by center_writing_weights.*has unprocessed.*processing=sae\.processing"
    with pytest.raises(ValueError, match=pattern):
        hs.evaluate(model, build_imported_sae(model, CENTERED), TOKENS)
    assert resolve_sites(model, build_imported_sae(model, CENTERED), transfer=True)


@pytest.mark.parametrize("hook", [f"blocks.1.{name}" for name in HOOKS])
def test_processing_mismatch_raises_only_where_site_is_affected(hook, model, load_processed):
    site = find_site(model, hook)
    activations = {
        steps: probe_sites(load_processed(steps), TOKENS, [site])[site] for steps in STEPS
    }
    for required, applied in [((), steps) for steps in STEPS] + [(STEPS[-1], s) for s in STEPS]:
        same = torch.allclose(activations[required], activations[applied], atol=1e-4)
        assert (
            is_accepted(load_processed(applied), build_imported_sae(model, required, hook)) == same
        ), (required, applied)
        assert (
            is_accepted(
                load_processed(applied), build_fingerprinted_sae(load_processed(required), hook)
            )
            == same
        ), (required, applied)


def test_centering_is_ignored_for_rms_norm(models, load_processed):
    plain, processed = models["llama"], load_processed("by the user", "llama")
    assert is_accepted(plain, build_imported_sae(plain, CENTERED)) and is_accepted(
        processed, build_imported_sae(plain, ())
    )
    assert is_accepted(processed, build_fingerprinted_sae(plain))


def test_unrecorded_processing_steps_are_not_inferred(model, load_processed, tmp_path):
    processed = load_processed("by the user")
    assert not is_accepted(
        processed, build_imported_sae(model, ["fold_ln"], "blocks.1.mlp.hook_in")
    )
    sae = build_fingerprinted_sae(processed)
    with pytest.raises(ValueError, match=r"processing=\[\.\.\.\]"):
        sae.save(tmp_path, "saelens")
    sae.save(tmp_path)
    named = hs.SAE.load(tmp_path, processing=CENTERED)
    assert is_accepted(load_processed(named.processing), named)


def test_wrong_width_or_sae_type_raises(model):
    with pytest.raises(ValueError, match="maps 16 to 16 dimensions"):
        resolve_sites(model, support.make_random_sae(d=16), transfer=True)
    with pytest.raises(TypeError, match=r"SAE\.load"):
        resolve_sites(model, "my-sae")


def build_sae_for_name(name, **metadata):
    return support.make_random_sae(provenance={"model": {"name": name} | metadata})


@pytest.mark.parametrize(
    ("recorded", "loaded", "same"),
    [
        ("gpt2-small", "openai-community/gpt2", True),
        ("gemma-2-2b", "google/gemma-2-2b", True),
        ("mistral-7b", "/models/Mistral-7B-v0.1/", True),
        ("meta-llama/Meta-Llama-3.1-8B", "meta-llama/Llama-3.1-8B", True),
        ("Qwen/Qwen3-8B", f"/hub/models--Qwen--Qwen3-8B/snapshots/{'a' * 40}", True),
        ("google/gemma-2-2b", "google/gemma-2-2b-it", False),
        ("Qwen/Qwen3-8B-Base", "Qwen/Qwen3-8B", False),
        ("pythia-70m-deduped", "EleutherAI/pythia-70m", False),
    ],
)
def test_imported_sae_requires_recorded_model_name(recorded, loaded, same, model, monkeypatch):
    monkeypatch.setattr(model.cfg, "model_name", loaded)
    assert resolve_sites(model, build_sae_for_name(recorded), transfer=True)
    if same:
        assert resolve_sites(model, build_sae_for_name(recorded))
    else:
        with pytest.raises(ValueError, match=f"and this model is '{loaded}'.*transfer=True"):
            resolve_sites(model, build_sae_for_name(recorded))


NAME, MAIN, EARLY = "EleutherAI/pythia-14m", "a" * 40, "b" * 40


@pytest.fixture
def hub_cache(folders, tmp_path, monkeypatch):
    """An offline cache in which tiny models stand for the final weights and for step 1000."""
    repository = tmp_path / "models--EleutherAI--pythia-14m"
    shutil.copytree(folders["pythia"], repository / "snapshots" / MAIN)
    support.save_tiny_model("pythia", repository / "snapshots" / EARLY, seed=1)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(MAIN)
    (repository / "refs" / "step1000").write_text(EARLY)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_record_stores_loaded_commit(hub_cache):
    final = hs.load_model(NAME)
    assert describe_model(final)["revision"] == MAIN
    for options in [{"checkpoint_value": 1000}, {"checkpoint_index": 11}, {"revision": "step1000"}]:
        sae = build_fingerprinted_sae(hs.load_model(NAME, **options))
        assert sae.origin.model.revision == EARLY
    assert resolve_sites(hs.load_model(NAME, revision=sae.origin.model.revision), sae)
    with pytest.raises(ValueError, match=f"revision was '{EARLY}' and is '{MAIN}'"):
        resolve_sites(final, sae)


def test_imported_sae_requires_recorded_checkpoint(hub_cache):
    final_models = [hs.load_model(NAME), hs.load_model(NAME, revision=MAIN)]
    early_models = [
        hs.load_model(NAME, checkpoint_value=1000),
        hs.load_model(NAME, revision="step1000"),
    ]
    for metadata, matching, mismatched in [
        ({}, final_models, early_models),
        ({"revision": "step1000"}, early_models, final_models),
        ({"revision": EARLY}, early_models, final_models),
        ({"checkpoint_value": 1000}, early_models, final_models),
        ({"checkpoint_index": 11}, early_models, final_models),
    ]:
        assert all(
            resolve_sites(model, build_sae_for_name("pythia-14m", **metadata)) for model in matching
        )
        for model in mismatched:
            with pytest.raises(ValueError, match=r"it is for .* at revision=.*this model is at"):
                resolve_sites(model, build_sae_for_name("pythia-14m", **metadata))

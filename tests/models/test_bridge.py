import subprocess

import pytest
import support
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources.transformers import helpers

import hooked_sae as hs
from hooked_sae.models.bridge import check_model, describe_model
from hooked_sae.sae.provenance import PROCESSING


def test_load_model_is_unprocessed_and_preserves_rng_state(folders):
    state = torch.get_rng_state()
    plain, folded = (hs.load_model(folders["gpt2"], processing=s) for s in ([], ["fold_ln"]))
    assert torch.equal(torch.get_rng_state(), state)
    assert (describe_model(plain)["weights_processed"], describe_model(plain)["processing"]) == (
        False,
        [],
    )
    assert describe_model(folded)["processing"] == ["fold_ln"]
    assert torch.equal(folded.W_E, plain.W_E)


@pytest.mark.parametrize("steps", [["center_writing_weights"], PROCESSING[:4]], ids=["one", "all"])
@pytest.mark.parametrize("family", ["gpt2", "pythia"])
def test_evaluate_matches_manual_centering(family, steps, folders, models):
    """Layer norm hides the mean, so manual centering in the plain model is the reference."""
    sae = support.make_random_sae(provenance={"model": {"processing": steps}})
    model, tokens = (
        hs.load_model(folders[family], processing=sae.processing),
        support.make_token_ids(),
    )
    report, ordinary = hs.evaluate(model, sae, tokens), tokens != 0

    def compute_loss(edit):
        def hook(x, hook):
            return torch.where(ordinary[..., None], edit(x - x.mean(-1, keepdim=True)), x)

        options = {"return_type": "loss", "loss_per_token": True}
        losses = models[family].run_with_hooks(tokens, fwd_hooks=[(support.HOOK, hook)], **options)
        return losses[ordinary[:, :-1]].mean().item()

    assert report.ce_clean == pytest.approx(compute_loss(lambda x: x), abs=1e-4)
    assert report.ce_spliced == pytest.approx(compute_loss(sae), abs=1e-4)


@pytest.mark.parametrize("steps", ["fold_ln", ["centre"], True, {"fold_ln": False}])
def test_load_model_lists_valid_steps_for_invalid_processing(steps, folders):
    with pytest.raises(ValueError, match="center_writing_weights"):
        hs.load_model(folders["gpt2"], processing=steps)


def test_missing_directory_and_wrong_model_type_raise(tmp_path):
    with pytest.raises(FileNotFoundError, match="No model directory"):
        hs.load_model(tmp_path / "absent")
    with pytest.raises(TypeError, match="Expected a TransformerBridge, not Linear"):
        hs.evaluate(torch.nn.Linear(2, 2), support.make_random_sae(), ["text"])


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_load_model_adds_no_placeholder_tokenizer(family, folders, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(folders[family]).save_pretrained(tmp_path)
    model, tokens = hs.load_model(tmp_path), support.make_token_ids()
    assert model.tokenizer is None
    assert hs.evaluate(model, support.make_random_sae(), tokens).tokens == tokens.numel()


def test_check_model_raises_for_placeholder_tokenizer(folders, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(folders["gpt2"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"without a tokenizer.*model\.tokenizer = None"):
        check_model(TransformerBridge.boot_transformers(str(tmp_path)))


def test_load_model_runs_no_installer_and_restores_the_library(folders, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(helpers, "_ensure_torchvision", lambda: calls.append("installer"))
    monkeypatch.setattr(subprocess, "check_call", calls.append)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = transformers.AutoConfig.from_pretrained(folders["gemma3"])
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folders["gemma3"]).save_pretrained(tmp_path)
    model = hs.load_model(tmp_path)
    assert calls == []
    assert hs.evaluate(model, support.make_random_sae(), support.make_token_ids()).kl > 0
    TransformerBridge.boot_transformers(str(tmp_path))
    assert calls == ["installer"]


def test_load_model_supports_gradients_in_inference_mode(folders):
    with torch.inference_mode():
        model = hs.load_model(folders["pythia"])
        booted = TransformerBridge.boot_transformers(str(folders["pythia"]))
    assert len(hs.attribute(model, support.make_random_sae(), "the cat", 5, verify=0).table)
    with pytest.raises(ValueError, match="inference_mode"):
        hs.attribute(booted, support.make_random_sae(), "the cat", 5)


def build_lora_model(directory):
    import peft

    plain = transformers.AutoModelForCausalLM.from_pretrained(directory)
    config = peft.LoraConfig(r=2, lora_alpha=16, init_lora_weights=False, task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return peft.get_peft_model(plain, config).eval()


@pytest.mark.parametrize("family", ["pythia", "llama"])
def test_load_model_merges_adapter(family, folders, models, tmp_path):
    tuned, tokens = build_lora_model(folders[family]), support.make_token_ids()
    tuned.save_pretrained(tmp_path)
    model = hs.load_model(tmp_path)
    torch.testing.assert_close(
        model(tokens), tuned.to(tokens.device)(tokens).logits, atol=1e-3, rtol=0
    )
    assert describe_model(model)["name"] == str(tmp_path)
    assert torch.equal(model.to_tokens("the cat"), models[family].to_tokens("the cat"))
    recipe = hs.Recipe(support.HOOK, 32, hs.TopK(4))
    sae = hs.train(model, support.make_corpus(50), recipe, tokens=1000, **support.FAST_SETTINGS).sae
    with pytest.raises(ValueError, match="transfer=True"):
        hs.evaluate(models[family], sae, tokens)


def test_unmerged_adapter_raises_and_is_unchanged(folders):
    tuned, tokens, directory = (
        build_lora_model(folders["pythia"]),
        support.make_token_ids(),
        folders["pythia"],
    )
    expected = tuned(tokens.cpu()).logits
    for hf_model in (tuned, tuned.get_base_model()):
        with pytest.raises(ValueError, match="merge_and_unload"):
            hs.load_model(directory, hf_model=hf_model)
    model = hs.load_model(directory, hf_model=tuned.merge_and_unload())
    torch.testing.assert_close(model(tokens).cpu(), expected, atol=1e-3, rtol=0)
    inner = build_lora_model(directory).get_base_model()
    with pytest.raises(ValueError, match="merge_and_unload"):
        check_model(TransformerBridge.boot_transformers(str(directory), hf_model=inner))

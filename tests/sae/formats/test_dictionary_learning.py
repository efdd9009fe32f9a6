import json
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from support import D_MODEL, HOOK, make_random_sae

import hooked_sae as hs

pytestmark = pytest.mark.cpu
TOP = {"k": 8, "threshold_start_step": 0}
L1 = {"sparsity_warmup_steps": 1}
TRAINERS = {
    "standard.StandardTrainer": L1,
    "standard.StandardTrainerAprilUpdate": L1,
    "gdm.GatedSAETrainer": L1,
    "jumprelu.JumpReluTrainer": L1,
    "top_k.TopKTrainer": TOP,
    "batch_top_k.BatchTopKTrainer": TOP,
    "matryoshka_batch_top_k.MatryoshkaBatchTopKTrainer": TOP | {"group_fractions": [0.5, 0.5]},
}


@pytest.fixture(scope="module")
def dl():
    """Only the package's activation buffer uses nnsight, so it is stubbed if absent."""
    absent = find_spec("nnsight") is None
    if absent:
        sys.modules["nnsight"] = SimpleNamespace(LanguageModel=object)
    try:
        yield pytest.importorskip("dictionary_learning.training")
    finally:
        if absent:
            del sys.modules["nnsight"]


def import_class(name):
    module, _, class_name = name.rpartition(".")
    return getattr(import_module(f"dictionary_learning.{module}"), class_name)


@pytest.mark.parametrize("name", TRAINERS)
def test_load_matches_run_with_normalized_inputs(
    name, dl, tmp_path, x, assert_matches, perturb_parameters
):
    trainers = []

    def build_trainer(**config):
        trainers.append(import_class(f"trainers.{name}")(**config))
        perturb_parameters(trainers[0].ae)
        return trainers[0]

    config = {"trainer": build_trainer, "activation_dim": D_MODEL, "dict_size": 96, "device": "cpu"}
    config |= {"layer": 1, "lm_name": "a/model", "submodule_name": "resid_post_layer_1"}
    config |= {"steps": 4, "warmup_steps": 1} | TRAINERS[name]
    options = {"save_dir": tmp_path, "save_steps": [3], "normalize_activations": True}
    dl.trainSAE((x.clone() for _ in range(110)), [config], 4, device="cpu", **options)
    ae, held_out = trainers[0].ae, x.flip(1)
    sae = hs.SAE.load(tmp_path, "trainer_0")
    assert_matches(sae, held_out, ae.encode(held_out), ae(held_out))
    assert (sae.hook, sae.provenance["model"]["name"]) == ("blocks.1.hook_resid_post", "a/model")
    checkpoint = tmp_path / "trainer_0/checkpoints/ae_3.pt"
    ae.load_state_dict(torch.load(checkpoint))
    assert_matches(hs.SAE.load(checkpoint), held_out, ae.encode(held_out), ae(held_out))


def test_bare_state_dict_requires_hook(dl, tmp_path, x, assert_matches, perturb_parameters):
    ae = perturb_parameters(import_class("dictionary.AutoEncoderNew")(D_MODEL, 96))
    torch.save(ae.state_dict(), tmp_path / "ae.pt")
    with pytest.raises(ValueError, match="Pass hook="):
        hs.SAE.load(tmp_path)
    assert_matches(hs.SAE.load(tmp_path, hook=HOOK), x, ae.encode(x), ae(x))
    config = {"trainer": {"submodule_name": "gpt_neox.layers.2.mlp"}, "buffer": {"io": "in"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert hs.SAE.load(tmp_path).hook == "blocks.2.mlp.hook_in"


def test_topk_without_config_requires_dict_class(
    dl, tmp_path, x, assert_matches, perturb_parameters
):
    ae = perturb_parameters(import_class("trainers.top_k.AutoEncoderTopK")(D_MODEL, 96, 8))
    torch.save(ae.state_dict(), tmp_path / "ae.pt")
    with pytest.raises(ValueError, match="Pass dict_class="):
        hs.SAE.load(tmp_path, hook=HOOK)
    with pytest.raises(ValueError, match="before its threshold"):
        hs.SAE.load(tmp_path, hook=HOOK, dict_class="BatchTopKSAE")
    assert_matches(
        hs.SAE.load(tmp_path, hook=HOOK, dict_class="AutoEncoderTopK"), x, ae.encode(x), ae(x)
    )


@pytest.mark.parametrize("name", ["GatedAutoEncoder", "JumpReluAutoEncoder"])
def test_backup_is_converted_to_raw_units(
    name, dl, tmp_path, x, assert_matches, perturb_parameters
):
    ae = perturb_parameters(import_class(f"dictionary.{name}")(D_MODEL, 96))
    torch.save({"step": 5, "ae": ae.state_dict(), "norm_factor": 7.0}, tmp_path / "ae.pt")
    ae.scale_biases(7.0)
    assert_matches(hs.SAE.load(tmp_path, hook=HOOK), x, ae.encode(x), ae(x))


def test_unidentified_weights_require_processing(tmp_path, x, assert_matches):
    sae, path = make_random_sae(), tmp_path / "L3_Hcat_z.pt"
    torch.save({name: tensor.detach() for name, tensor in sae.tensors().items()}, path)
    with pytest.raises(ValueError, match=r"Pass hook=, and processing=\[\] for none"):
        hs.SAE.load(path, hook=HOOK)
    loaded = hs.SAE.load(path, hook=HOOK, processing=["fold_ln"])
    assert_matches(loaded, x, sae.encode(x), sae(x))
    assert loaded.processing == ("fold_ln",)
    assert not hs.SAE.load(path, hook=HOOK, processing=[], subtract_b_dec=False).subtract_b_dec

import json

import huggingface_hub
import numpy as np
import pytest
import torch
from support import has_same_weights, make_random_sae

import hooked_sae as hs

REPO = "someone/saes"


pytestmark = pytest.mark.cpu


def test_push_uploads_card_and_round_trips(hub, trained, model, folders):
    sae = trained.sae.replace()
    sae.provenance["data"]["source"] = "private/notes/corpus.jsonl"
    address = sae.push_to_hub(REPO, report=trained.report, private=True)
    files = hub.repos[REPO][-1]
    assert address.startswith(f"{hub.address}/{REPO}/commit/")
    assert REPO in hub.private_repos
    assert set(files) == {"README.md", "report.json", "sae.json", "weights.safetensors"}
    card = huggingface_hub.ModelCard(files["README.md"].decode())
    assert card.data.library_name == "hooked-sae"
    assert str(trained.report) in card.text and f'hs.SAE.load("{REPO}")' in card.text
    assert hs.Report.from_dict(json.loads(files["report.json"])) == trained.report
    for secret in (str(folders["gpt2"].parent), "notes", "corpus"):
        assert not any(secret.encode() in content for content in files.values())
    assert sae.provenance["model"]["name"] == str(folders["gpt2"])
    loaded = hs.SAE.load(REPO)
    assert has_same_weights(loaded, sae)
    assert loaded.provenance["model"]["fingerprints"] == sae.provenance["model"]["fingerprints"]


@pytest.mark.parametrize("format", ["saelens", "sparsify"])
def test_exports_leak_no_paths(format, hub):
    sae = make_random_sae(hs.TopK(4), provenance={"model": {"name": "/home/secret/model"}})
    sae.push_to_hub(REPO, "a/b", format=format)
    assert not any(b"secret" in content for content in hub.repos[REPO][-1].values())
    assert has_same_weights(hs.SAE.load(REPO, "a/b"), sae)


def test_model_card_shows_load_model_call(hub):
    model_record = {"name": "a/model", "revision": "step8", "processing": ["fold_ln"]}
    make_random_sae(provenance={"model": model_record}).push_to_hub(REPO, "six")
    card = huggingface_hub.ModelCard(hub.repos[REPO][-1]["six/README.md"].decode())
    assert card.data.base_model == "a/model" and f'load("{REPO}", "six")' in card.text
    assert 'load_model("a/model", revision="step8", processing=sae.processing)' in card.text


def test_push_requires_overwrite_and_deletes_stale_files(hub, trained):
    trained.sae.push_to_hub(REPO, report=trained.report)
    other = make_random_sae()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        other.push_to_hub(REPO)
    other.push_to_hub(REPO, format="saelens", overwrite=True)
    assert set(hub.repos[REPO][-1]) == {"README.md", "cfg.json", "sae_weights.safetensors"}
    assert has_same_weights(hs.SAE.load(REPO), other)
    assert has_same_weights(hs.SAE.load(REPO, revision=f"{1:040d}"), trained.sae)


@pytest.mark.parametrize("overwrite", [False, True])
def test_private_push_to_public_repository_raises_before_upload(hub, overwrite):
    hub.repos[REPO] = [{}]
    with pytest.raises(ValueError, match=f"private=True, but {REPO} is public"):
        make_random_sae().push_to_hub(REPO, private=True, overwrite=overwrite)
    assert hub.repos[REPO] == [{}] and hub.preupload_count == 0


@pytest.mark.parametrize("private", [True, False, None])
def test_push_to_private_repository_keeps_it_private(hub, private):
    hub.repos[REPO], hub.private_repos = [{}], {REPO}
    make_random_sae().push_to_hub(REPO, private=private)
    assert "weights.safetensors" in hub.repos[REPO][-1] and REPO in hub.private_repos


def test_invalid_push_creates_no_repository(hub, trained):
    for arguments, cause in [
        ({"report": trained.report}, "another SAE"),
        ({"format": "sparsify"}, "cannot express"),
        ({"subfolder": "../up"}, "inside it"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make_random_sae().push_to_hub(REPO, **arguments)
    assert hub.repos == {}


def test_load_downloads_only_subfolder_and_caches_it(hub, tmp_path, monkeypatch):
    sae, repo = make_random_sae(hs.JumpReLU()), "stand-in/gemma-scope-2b-pt-res"
    np.savez(tmp_path / "a.npz", **{n: t.detach() for n, t in sae.tensors().items()})
    names = [f"layer_{layer}/width_16k/average_l0_9" for layer in (3, 4)]
    content = (tmp_path / "a.npz").read_bytes()
    hub.repos[repo] = [{f"{name}/params.npz": content for name in names}]
    assert hs.SAE.load(repo, names[0]).hook == "blocks.3.hook_resid_post"
    assert hub.served == {f"{names[0]}/params.npz"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert has_same_weights(hs.SAE.load(repo, names[0]), sae)
    with pytest.raises(FileNotFoundError, match="connection"):
        hs.SAE.load(repo, names[1])


def test_load_finds_config_in_parent_hub_directory(hub, tmp_path, monkeypatch):
    torch.save(
        {n: t.detach() for n, t in make_random_sae(hs.JumpReLU()).tensors().items()}, tmp_path / "a"
    )
    config = json.dumps({"trainer": {"submodule_name": "resid_post_layer_2"}}).encode()
    name = "trainer_0/checkpoints/ae_5.pt"
    hub.repos[REPO] = [{name: (tmp_path / "a").read_bytes(), "trainer_0/config.json": config}]
    assert hs.SAE.load(REPO, name).hook == "blocks.2.hook_resid_post"
    with pytest.raises(FileNotFoundError, match="name its subfolder"):
        hs.SAE.load(REPO)
    with pytest.raises(FileNotFoundError, match="not a local directory, nor a Hub repository"):
        hs.SAE.load("someone/absent")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hs.SAE.load(REPO, name).hook == "blocks.2.hook_resid_post"


def test_load_directory_with_file_suffix_pinned_and_offline(hub, monkeypatch):
    sae = make_random_sae()
    sae.push_to_hub(REPO, "layer_0.pt", format="saelens")
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        for revision in (None, f"{1:040d}"):
            assert has_same_weights(hs.SAE.load(REPO, "layer_0.pt", revision=revision), sae)


def test_model_card_escapes_markup(hub):
    make_random_sae(provenance={"model": {"name": "<img src=x>|[a](b)"}}).push_to_hub(REPO)
    assert r"| Model | &lt;img src=x&gt;\|\[a\](b) |" in hub.repos[REPO][-1]["README.md"].decode()


@pytest.mark.parametrize("format", ["saelens", "sparsify"])
def test_load_offline_after_snapshot_download(hub, monkeypatch, format):
    sae = make_random_sae(hs.TopK(4))
    for subfolder in ("a", "b.pt", "uncached"):
        sae.push_to_hub(REPO, subfolder, format=format)
    huggingface_hub.snapshot_download(REPO, ignore_patterns="uncached/*")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert all(has_same_weights(hs.SAE.load(REPO, name), sae) for name in ("a", "b.pt"))
    with pytest.raises(FileNotFoundError, match=r"uncached/sae.* is not in the cache"):
        hs.SAE.load(REPO, "uncached")


def test_load_saes_reads_hub_sweep_online_and_offline(hub, monkeypatch):
    saes = {index: make_random_sae(seed=index) for index in (0, 2, 10)}
    for index, sae in saes.items():
        sae.push_to_hub(REPO, f"sweep/{index}")
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        pairs = zip(hs.load_saes(REPO, "sweep"), saes.values(), strict=True)
        assert all(has_same_weights(*pair) for pair in pairs)


def test_load_saes_follows_hub_uris_in_circuit_tracer_config(hub, tmp_path):
    sae = make_random_sae(hs.JumpReLU())
    np.savez(tmp_path / "a.npz", **{n: t.detach() for n, t in sae.tensors().items()})
    hub.repos[REPO] = [{"first/params.npz": (tmp_path / "a.npz").read_bytes()}]
    config = {
        "model_kind": "transcoder_set",
        "feature_input_hook": "ln2.hook_normalized",
        "feature_output_hook": "hook_mlp_out",
        "transcoders": [f"hf://{REPO}/first/params.npz"] * 2,
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    _, second = hs.load_saes(tmp_path)
    assert second.site == "blocks.1.ln2.hook_normalized -> blocks.1.hook_mlp_out"
    assert has_same_weights(second, sae)

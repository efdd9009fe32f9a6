import json

import pytest
from support import FAST_SETTINGS, HOOK, make_random_sae

import hooked_sae as hs
from hooked_sae.io.sanitize import remove_local_paths


def test_local_paths_are_removed_and_hub_names_preserved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("models/mine", "gpt2"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "models/mine/config.json").touch()
    local = ["/a", "~/a", "./a", "../a", r"C:\a", "a/b/c", "a/*", "a/b.jsonl.gz", "models/mine"]
    local += ["/my files/a", "trained on /home/me/a"]
    public = ["EleutherAI/pythia-14m", "Qwen/Qwen2.5-0.5B", HOOK, 3]
    for key in ("name", "source", "other"):
        assert remove_local_paths({key: [local, public]}) == {key: [[None] * len(local), public]}
    preserved = {"name": "gpt2", "note": "run w/ a / b", "paper": "https://example.org/a/b"}
    assert remove_local_paths(preserved) == preserved
    assert remove_local_paths({"source": "models"}) == {"source": None}


def test_saved_sae_contains_no_local_path(model, texts, folders, tmp_path):
    corpus, out = tmp_path / "secret.jsonl", tmp_path / "out"
    corpus.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    recipe = hs.Recipe(HOOK, 64, activation=hs.TopK(4))
    sae = hs.train(model, corpus, recipe, tokens=512, out=out, **FAST_SETTINGS).sae
    for format in ("saelens", "sparsify"):
        sae.save(out / format, format)
    files = [*out.rglob("sae.json"), *out.rglob("cfg.json")]
    assert len(files) >= 4
    for secret in ("secret", tmp_path.name, folders["gpt2"].parent.name):
        assert not any(secret in file.read_text() for file in files)
    assert sae.origin.model.name == str(folders["gpt2"])
    assert hs.SAE.load(out).origin.model.fingerprints == sae.origin.model.fingerprints


def test_control_characters_are_escaped(tmp_path):
    escape = "\x1b]0;title\x07"
    make_random_sae(hook=escape, target_hook=escape).save(tmp_path)
    sae = hs.SAE.load(tmp_path)
    assert repr(sae).isprintable() and r"\x1b]0;title" in repr(sae)
    with pytest.raises(ValueError, match="takes") as width_error:
        sae(sae.b_enc)
    settings = json.loads((tmp_path / "sae.json").read_text())
    settings["activation"][escape] = 1
    (tmp_path / "sae.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="wrong fields") as corrupt_error:
        hs.SAE.load(tmp_path)
    assert f"{width_error.value}{corrupt_error.value}".isprintable()

"""Files saved by version 0.1.0 load completely, and its stopped runs finish."""

import json
import shutil
from pathlib import Path

import pytest
import support
import torch
from safetensors.torch import load_file

import hooked_sae as hs
from hooked_sae.sae.tokenization_config import TokenizationConfig
from hooked_sae.training.checkpoints import Checkpoint

pytestmark = pytest.mark.cpu
RELEASE = Path(__file__).parent / "fixtures" / "v0.1.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
WARNING = "may include data that was trained on"
OPTIONS = {"tokens": 8192, "progress": False}
RECIPE = hs.Recipe(support.HOOK, 32, hs.ReLU(l0=4))


@pytest.fixture
def model(tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path / "saved")
    monkeypatch.chdir(tmp_path / "saved")
    return hs.load_model("model")


def test_saved_sae_and_features_load_completely(model):
    sae = hs.SAE.load("finished")
    torch.testing.assert_close(sae.encode(support.randn(2, 16)), torch.tensor(EXPECTED["latents"]))
    assert sae.origin.rule == TokenizationConfig(bos=True, context=32)
    assert str(hs.evaluate(model, sae, "corpus.jsonl", tokens=99).rule) == "context 32, BOS, packed"
    feature = hs.Features.load("features", model, sae)[3]
    assert (feature.label, feature.max) == ("a label", EXPECTED["max"])
    assert [repr(example) for example in feature.top] == EXPECTED["top"]
    saved_report = json.loads(Path("finished/report.json").read_text())
    with pytest.warns(UserWarning, match=WARNING):
        run = hs.train(model, "corpus.jsonl", RECIPE, out="finished", **OPTIONS)
    assert (run.report.fvu, run.report.tokens) == (saved_report["fvu"], saved_report["tokens"])
    assert support.has_same_weights(run.sae, sae)


@pytest.mark.parametrize("name", ["stopped", "stopped_rows", "stopped_finetune"])
def test_stopped_run_resumes_with_warning(model, name):
    def run_training(text="corpus.jsonl", seed=0):
        if name == "stopped_finetune":
            return hs.finetune(model, hs.SAE.load("finished"), text, out=name, **OPTIONS)
        data, recipe = text, RECIPE
        if name == "stopped_rows":
            data, recipe = (
                support.make_token_ids(100, seed=seed),
                hs.Recipe(support.HOOK, 32, hs.TopK(4)),
            )
        return hs.train(model, data, recipe, out=name, buffer_tokens=1024, **OPTIONS)

    corpus = Path("corpus.jsonl").read_text()
    if name != "stopped_rows":  # Only the size of the data can be checked.
        Path("longer.jsonl").write_text(corpus.replace("cat", "mouse"))
        with pytest.raises(ValueError, match=r"data\.bytes"):
            run_training("longer.jsonl")
    (checkpoint,) = Path(name, "checkpoints").glob("0*")
    saved_history = json.loads((checkpoint / "run.json").read_text())["history"]
    with pytest.warns(UserWarning, match=WARNING):
        run = run_training()
    assert (run.finished, run.tokens, run.report.rule.bos) == (True, 8192, True)
    # A run that had restarted would have measured other times.
    saved_seconds = [row["seconds"] for row in saved_history]
    assert run.history["seconds"][: len(saved_seconds)].tolist() == saved_seconds
    report = run.report
    if name == "stopped_rows":  # Ten held-out rows, other than the release's, are too noisy.
        report = hs.evaluate(model, run.sae, support.make_token_ids(100, seed=1), progress=False)
    assert report.fvu == pytest.approx(EXPECTED[name]["fvu"], rel=0.1)
    assert any(WARNING in line for line in run.report.warnings)
    with pytest.warns(UserWarning, match=WARNING):
        assert run_training().report == run.report
    # The new checkpoints have a digest.
    Path("other.jsonl").write_text(corpus.replace("cat", "dog"))
    with pytest.raises(ValueError, match="digest"):
        run_training("other.jsonl", seed=1)


def test_migration_keeps_every_tensor_and_the_step():
    (directory,) = RELEASE.glob("stopped/checkpoints/0*")
    checkpoint = Checkpoint.load(directory)
    (state,) = checkpoint.trainer_states
    assert checkpoint.tokens == int(directory.name)
    assert state["widths"].tolist() == [16]
    assert torch.equal(state["decoder_norms"], torch.ones(32, 1))
    saved_state = load_file(directory / "learner.safetensors")
    assert len(state) == len(saved_state) + 2
    for saved in saved_state.values():
        assert any(torch.equal(saved, tensor) for tensor in state.values())

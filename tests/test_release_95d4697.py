"""Files saved by commit 95d4697 load completely, and its stopped runs finish."""

import json
import runpy
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import support
import torch
from safetensors.torch import load_file

import hooked_sae as hs

pytestmark = pytest.mark.cpu
FIXTURES = Path(__file__).parent / "fixtures"
RELEASE = FIXTURES / "95d4697"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
SCRIPT = runpy.run_path(str(RELEASE / "make.py"))
WARNING = "may include data that was trained on"
RELEASE_HELD_OUT_INDICES = [3, 23, 26, 28, 30, 55, 62, 86, 90, 96, 117]
"""The documents of the corpus on which the release measured its reports."""
FINISHED_RUNS = [name for name in EXPECTED if name.startswith("finished")]
STOPPED_RUNS = [name for name in EXPECTED if name.startswith("stopped")]


@pytest.fixture
def model(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path / "fixtures" / RELEASE.name)
    return hs.load_model(SCRIPT["MODEL"])


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_saved_sae_encodes_as_recorded(name):
    sae = hs.SAE.load(RELEASE / name)
    latents = sae.encode(SCRIPT["build_activations"](2, sae.d_in))
    torch.testing.assert_close(latents, torch.tensor(EXPECTED[name]["latents"]))
    assert isinstance(sae.activation, hs.BatchTopK)
    assert sae.is_crosscoder == name.endswith("crosscoder")


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_returns_saved_weights_and_report(model, name):
    saved_sae = hs.SAE.load(name)
    with pytest.warns(UserWarning, match=WARNING):
        run = SCRIPT["build_calls"](model)[name](out=name)
    assert not any(WARNING in line for line in run.report.warnings)
    assert support.has_same_weights(run.sae, saved_sae)
    assert support.has_same_weights(hs.SAE.load(name), saved_sae)
    assert [run.report.fvu] == EXPECTED[name]["fvu"]


def test_features_load_with_user_and_model_labels(model):
    features = hs.Features.load("features", model, hs.SAE.load("finished"))
    expected = EXPECTED["features"]
    assert features.labels == {3: "a user label"}
    assert features[3].label == "a user label"
    assert features[5].label == "a model label (model-labelled)"
    for index, fields in expected["model_labels"].items():
        assert asdict(features.model_labels[int(index)]).items() >= fields.items()
    assert features[3].max == expected["max"]
    assert [repr(example) for example in features[3].top] == expected["top"]


@pytest.mark.filterwarnings(f"ignore:.*{WARNING}")
@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_stopped_run_resumes_to_recorded_fvu(model, name):
    call, expected = SCRIPT["build_calls"](model)[name], EXPECTED[name]
    (checkpoint,) = Path(name, "checkpoints").glob("0*")
    saved_record = json.loads((checkpoint / "run.json").read_text())
    run = call(out=name)
    assert (run.finished, run.tokens) == (True, SCRIPT["TOKEN_COUNT"])
    # A run that had restarted would have measured other times.
    saved_seconds = [row["seconds"] for row in saved_record["history"]]
    assert run.history["seconds"][: len(saved_seconds)].tolist() == saved_seconds
    reports, has_text = run.reports, name != "stopped_tensors"  # Only text has another split now.
    assert all(any(WARNING in line for line in r.warnings) == has_text for r in reports)
    if has_text:
        lines = Path(SCRIPT["CORPUS"]).read_text().splitlines()
        texts = [json.loads(lines[index])["text"] for index in RELEASE_HELD_OUT_INDICES]
        reports = hs.evaluate(model, run.saes, texts, progress=False)
    assert [report.tokens for report in reports] == expected["eval_tokens"]
    assert [report.fvu for report in reports] == pytest.approx(expected["fvu"], rel=0.1)
    assert call(out=name).reports == run.reports


def test_warm_start_from_release_warns_in_every_later_report(model):
    sae = hs.SAE.load("finished")
    for _ in range(2):
        recipe = hs.Recipe(sae.hook, start_from=sae)
        with pytest.warns(UserWarning, match=WARNING):
            run = hs.train(model, SCRIPT["CORPUS"], recipe, tokens=256, **support.FAST_SETTINGS)
        assert any(WARNING in line for line in run.report.warnings)
        sae = run.sae


def test_checkpoints_cover_dead_latents_and_annealing():
    (path,) = RELEASE.glob("stopped_dead_latents/checkpoints/*/learner.safetensors")
    assert len(load_file(path)["candidates"]) > 0
    assert 0 < EXPECTED["stopped_annealing"]["checkpoint_tokens"] < 0.3 * SCRIPT["TOKEN_COUNT"]

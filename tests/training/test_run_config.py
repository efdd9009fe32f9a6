"""On resume, an omitted value is the saved one, and a specified value must match it."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from support import FAST_SETTINGS, HOOK, has_same_weights, make_token_ids

import hooked_sae as hs
from hooked_sae.ops import get_backend
from hooked_sae.training import recipe as recipes
from hooked_sae.training import settings
from hooked_sae.training.sae_trainer import SAETrainer
from hooked_sae.training.settings import Settings

pytestmark = pytest.mark.cpu
FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "v0.1.0"


def fail_at_step_nine(run_training):
    original = SAETrainer.step

    def failing_step(self, *arguments):
        if self.completed_steps == 9:
            raise ZeroDivisionError
        original(self, *arguments)

    with patch.object(SAETrainer, "step", failing_step), pytest.raises(ZeroDivisionError):
        run_training()


def change_default(monkeypatch, dataclass_type, name, value):
    monkeypatch.setattr(dataclass_type.__dataclass_fields__[name], "default", value)
    code = dataclass_type.__init__.__code__
    if name in (dataclass_type.__init__.__kwdefaults__ or {}):
        monkeypatch.setitem(dataclass_type.__init__.__kwdefaults__, name, value)
    else:
        defaults = list(dataclass_type.__init__.__defaults__)
        defaults[code.co_varnames.index(name) - code.co_argcount] = value
        monkeypatch.setattr(dataclass_type.__init__, "__defaults__", tuple(defaults))


def change_every_default(monkeypatch):
    monkeypatch.setattr(recipes, "DEFAULT_ACTIVATION", hs.TopK(3))
    monkeypatch.setattr(recipes, "DEFAULT_L0", 5)
    monkeypatch.setattr(recipes, "_MIN_WARM_START_ANGLE", 0.05)
    monkeypatch.setattr(recipes, "round_to_power_of_two", lambda *_: 100)
    monkeypatch.setattr(settings, "round_to_power_of_two", lambda *_: 32)
    change_default(monkeypatch, hs.Recipe, "revival", hs.AuxK())
    change_default(monkeypatch, hs.Recipe, "seed", 3)
    change_default(monkeypatch, hs.JumpReLU, "bandwidth", 0.9)
    change_default(monkeypatch, Settings, "data_seed", 4)
    change_default(monkeypatch, Settings, "buffer_gb", 1e-4)


def test_resume_ignores_changed_defaults(model, texts, tmp_path, monkeypatch):
    def run_training(out):
        sweep = [HOOK, hs.Recipe(HOOK, activation=hs.JumpReLU(), revival=None)]
        return hs.train(model, texts, sweep, tokens=2048, out=out, **FAST_SETTINGS)

    expected = run_training(None)
    fail_at_step_nine(lambda: run_training(tmp_path))
    change_every_default(monkeypatch)
    assert run_training(None).saes[0].activation == hs.TopK(3)
    run = run_training(tmp_path)
    assert all(map(has_same_weights, run.saes, expected.saes))
    assert [sae.provenance for sae in run.saes] == [sae.provenance for sae in expected.saes]


@pytest.mark.parametrize(
    "values", [{"lr": 1e-3}, {"activation": hs.TopK(2)}, {"matryoshka": (8,)}], ids=str
)
def test_resume_takes_omitted_values_from_checkpoint(model, texts, tmp_path, values):
    options = {"tokens": 256, "out": tmp_path, **FAST_SETTINGS}
    text = hs.Text(texts, context=16, bos=False)
    sae = hs.train(model, text, hs.Recipe(HOOK, **values), batch_size=64, **options).sae
    assert has_same_weights(hs.train(model, texts, HOOK, **options).sae, sae)


@pytest.mark.parametrize(
    ("name", "saved", "specified"),
    [
        ("lr", 1e-3, 2e-3),
        ("seed", 1, 0),
        ("seed", 0, 1),
        ("revival", None, hs.GhostGrads()),
        ("revival", hs.AuxK(weight=0.5), hs.AuxK()),
        ("activation", hs.ReLU(l1=1), hs.ReLU(l0=4)),
        ("target_hook", "blocks.1.hook_resid_post", None),
    ],
    ids=str,
)
def test_resume_raises_on_different_value(model, texts, tmp_path, name, saved, specified):
    options = {"tokens": 256, "out": tmp_path, **FAST_SETTINGS}
    hs.train(model, texts, hs.Recipe(HOOK, **{name: saved}), **options)
    with pytest.raises(ValueError, match=rf"recipes\.0\.{name}"):
        hs.train(model, texts, hs.Recipe(HOOK, **{name: specified}), **options)


def test_run_logs_device_backend_and_dtypes(model, texts, caplog):
    with caplog.at_level(logging.INFO, "hooked_sae.training.launch"):
        hs.train(model, texts, HOOK, tokens=256, **FAST_SETTINGS | {"precision": "float32"})
    backend = get_backend(torch.device("cpu")).__name__
    assert f"on cpu with backend {backend}, step dtype torch.float32" in caplog.text
    assert "extraction dtype torch.float32" in caplog.text


def test_resume_accepts_specified_defaults(model, texts, tmp_path):
    options = {"tokens": 256, "out": tmp_path, **FAST_SETTINGS}
    sae = hs.train(model, texts, HOOK, **options).sae
    explicit_recipe = hs.Recipe(HOOK, sae.d_sae, sae.activation, lr=sae.origin.recipe["lr"])
    text = hs.Text(texts, context=sae.origin.rule.context)
    assert has_same_weights(
        hs.train(model, text, explicit_recipe, batch_size=128, **options).sae, sae
    )


@pytest.mark.filterwarnings("ignore:This run saved_origin started by hooked_sae 0.1.0")
@pytest.mark.parametrize("name", ["stopped", "stopped_rows", "stopped_finetune", "finished"])
def test_first_release_run_resumes_after_defaults_change(tmp_path, monkeypatch, name):
    root = Path(shutil.copytree(FIRST_RELEASE, tmp_path / "copy"))
    change_every_default(monkeypatch)
    model, data = hs.load_model(root / "model"), root / "corpus.jsonl"
    options = {"tokens": 8192, "progress": False, "out": root / name}
    recipe, sae = hs.Recipe(HOOK, 32, hs.ReLU(l0=4)), hs.SAE.load(root / "finished")
    if name == "finished":
        assert has_same_weights(hs.train(model, data, recipe, **options).sae, sae)
        return
    if name == "stopped_finetune":
        run = hs.finetune(model, sae, data, **options)
    else:
        if name == "stopped_rows":
            data, recipe = make_token_ids(100), replace(recipe, activation=hs.TopK(4))
        run = hs.train(model, data, recipe, buffer_tokens=1024, **options)
    expected = json.loads((root / "expected.json").read_text())[name]
    assert run.finished
    assert run.report.fvu < 1.05 * expected["fvu"]  # The held-out split differs.
    saved_origin = hs.SAE.load(min(FIRST_RELEASE.glob(f"{name}/checkpoints/0*"))).origin
    assert run.sae.origin.recipe == saved_origin.recipe | {"anneal": 1, "dead_lr": None}

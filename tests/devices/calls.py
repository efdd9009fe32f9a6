"""Every public call on an accelerator: `pytest --device strict tests/devices/calls.py`."""

from contextlib import nullcontext
from itertools import pairwise

import accelerate
import pytest
import support
import torch
import transformers
from devices import strict
from support import FAST_SETTINGS, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.ops import scores
from hooked_sae.training.sae_trainer import SYNC_INTERVAL, SAETrainer

HOOK = "blocks.2.hook_resid_pre"
TRANSCODER = {"hook": "blocks.0.mlp.hook_in", "target_hook": "blocks.2.hook_mlp_out"}
TOKEN_IDS = make_token_ids(4).cpu()
SHORT_RUN_SETTINGS = {"tokens": 4 * 64, "batch_size": 64, "save_every": 0} | FAST_SETTINGS
ACTIVATIONS = [hs.TopK(4), hs.BatchTopK(4), hs.ReLU(l0=4), hs.JumpReLU(l0=4), hs.Gated(l0=4)]
SETUPS = ["one device", "split over two", "no float64"]


def load_split_model(model_directory):
    """The last block and the unembedding are on the second device."""
    device_indices = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    device_indices |= {f"model.layers.{layer}": int(layer == 2) for layer in range(3)}
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    for name, index in device_indices.items():
        hf_model.get_submodule(name).to(f"strict:{index}")
    accelerate.dispatch_model(
        hf_model, {name: f"strict:{index}" for name, index in device_indices.items()}
    )
    return hs.load_model(model_directory, hf_model=hf_model)


@pytest.fixture(scope="module", params=SETUPS)
def model(request, folders):
    with strict.emulate_mps() if request.param == "no float64" else nullcontext():
        if request.param == "split over two":
            yield load_split_model(folders["llama"])
        else:
            yield hs.load_model(folders["llama"], "strict")


@pytest.fixture(scope="module")
def cpu_model(folders):
    return hs.load_model(folders["llama"], "cpu")


def make_cpu_sae(**settings):
    """Return an SAE on the CPU, like the result of `SAE.load`."""
    return make_random_sae(**{"hook": HOOK} | settings).cpu()


def test_strict_device_rejects_mixed_devices_and_records_syncs():
    x = torch.ones(3)
    for other in (x.cpu(), x.to("strict:1")):
        with pytest.raises(RuntimeError, match="got tensors on"):
            x + other
    with strict.emulate_mps(), pytest.raises(TypeError, match="float64"):
        x.double()
    with strict.record_syncs() as syncs:
        (x * 2).sum(), x.topk(2)
        assert not syncs
        float(x[0]), x[x > 0], x.nonzero(), x.tolist()
        assert len(syncs) == 4


def test_train_resume_save_and_finetune(model, texts, tmp_path):
    transcoder = hs.Recipe(d_sae=32, revival=hs.AuxK(), skip=True, **TRANSCODER)
    recipes = [hs.Recipe(HOOK, 32, hs.TopK(4)), transcoder]
    run = hs.train(model, texts, recipes, out=tmp_path / "run", **SHORT_RUN_SETTINGS)
    assert {sae.W_enc.device.type for sae in run.saes} == {"strict"}
    assert all(0 < report.fvu < 2 for report in run.reports)
    reopened = hs.train(model, texts, recipes, out=tmp_path / "run", **SHORT_RUN_SETTINGS)
    assert [report.fvu for report in reopened.reports] == [report.fvu for report in run.reports]
    for format in ("saelens", "sparsify"):
        run.saes[0].save(tmp_path / format, format)
    sae, one_step_settings = (
        hs.SAE.load(tmp_path / "run" / "0"),
        FAST_SETTINGS | {"tokens": 2048, "batch_size": 2048},
    )
    for continued in (
        hs.train(model, texts, hs.Recipe(HOOK, start_from=sae), **one_step_settings),
        hs.finetune(model, sae, texts, **one_step_settings),
    ):
        assert continued.sae.W_enc.device.type == "strict" and continued.report.fvu < 2


def test_evaluate_matches_cpu(model, cpu_model):
    saes = [make_cpu_sae(), make_cpu_sae(activation=hs.TopK(4), **TRANSCODER)]
    saes.append(make_cpu_sae(hook="blocks.2.hook_resid_mid"))
    with torch.inference_mode():
        reports = hs.evaluate(model, saes, TOKEN_IDS.to("strict"))
    for actual, expected in zip(reports, hs.evaluate(cpu_model, saes, TOKEN_IDS), strict=True):
        for name in ("fvu", "l0", "delta_ce", "kl"):
            assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-3)


def test_features_match_cpu(model, cpu_model, tmp_path):
    sae = make_cpu_sae(hook="blocks.2.attn.hook_z", head=1, d=8, d_sae=16)
    with torch.inference_mode():
        features = hs.Features(model, sae, TOKEN_IDS, progress=False)
    expected = hs.Features(cpu_model, sae, TOKEN_IDS, progress=False)
    assert features[3].max == pytest.approx(expected[3].max, rel=1e-3)
    assert [name for name, _ in features[3].promoted] == [name for name, _ in expected[3].promoted]
    assert features[3].ablation(TOKEN_IDS).delta_ce == pytest.approx(
        expected[3].ablation(TOKEN_IDS).delta_ce, abs=1e-4
    )
    assert features[3]._repr_html_() and len(features.on_prompt("the red cat"))
    features.dashboard(tmp_path / "page.html")
    features.save(tmp_path / "features")


@pytest.mark.filterwarnings("ignore:After 8 steps")
def test_splice_steer_and_attribute_match_cpu(model, cpu_model):
    def compute_results(model):
        device = model.embed.original_component.weight.device
        sae, outputs = make_cpu_sae(), []
        saes = [sae, make_cpu_sae(**TRANSCODER), make_cpu_sae(hook="blocks.2.hook_resid_mid")]
        with hs.splice(model, saes):
            outputs.append(model(TOKEN_IDS.to(device)))
        with hs.steer(
            model, hs.Features(model, sae, TOKEN_IDS, progress=False)[3], 2.0, control=True
        ):
            outputs.append(model(TOKEN_IDS.to(device)))
        table = hs.attribute(model, sae, "the cat", (5, 6), verify=2, max_steps=8).table
        outputs.append(torch.tensor(table["gradient"].to_numpy("float32")).sort().values)
        return [result.cpu() for result in outputs]

    torch.testing.assert_close(
        compute_results(model), compute_results(cpu_model), atol=1e-3, rtol=1e-3
    )


@pytest.mark.filterwarnings("ignore:This SAE was trained on rows")
def test_crosscoder_accepts_models_on_different_devices(model, cpu_model, texts):
    for pair in ([cpu_model, model], [model, cpu_model]):
        run = hs.train(pair, texts, hs.Recipe(HOOK, 64, hs.TopK(4)), **SHORT_RUN_SETTINGS)
        assert all(0 < source.fvu < 2 for source in run.report.sources)
        assert hs.diff(pair, run.sae, TOKEN_IDS)["only_in"].isna().all()
        with hs.splice(pair, run.sae):
            logits = model(TOKEN_IDS.to("strict")).cpu(), cpu_model(TOKEN_IDS)
        assert all(model_logits.isfinite().all() for model_logits in logits)


def test_splice_runs_cpu_sae_on_model_device(model, monkeypatch):
    devices, pre_activations = set(), hs.SAE.pre_activations
    monkeypatch.setattr(
        hs.SAE,
        "pre_activations",
        lambda sae, x: devices.add(sae.W_enc.device.type) or pre_activations(sae, x),
    )
    with hs.splice(model, make_cpu_sae()):
        model(TOKEN_IDS.to("strict"))
    assert devices == {"strict"}


def test_activation_buffer_and_ghost_loss_run_on_device(model, texts):
    x = next(iter(hs.ActivationBuffer(model, texts, HOOK, 64, buffer_tokens=256)))
    assert x.device.type == "strict"
    sae = make_cpu_sae().to(x.device)
    hs.ghost_loss(sae, x, (torch.arange(sae.d_sae) < 8).to(x.device)).backward()
    assert sae.W_dec.grad[:8].any()


def test_train_on_device_tensors_needs_no_float64():
    recipes = [hs.Recipe(HOOK, 128, activation, dead_after=16) for activation in ACTIVATIONS]
    recipes.append(hs.Recipe(HOOK, 128, revival=hs.Resample(), matryoshka=(8,), dead_after=16))
    with strict.emulate_mps():
        batches = list(support.randn(2048, 16).split(256))
        run = hs.train(None, batches, recipes, **FAST_SETTINGS, tokens=18 * 16, batch_size=16)
    assert {sae.W_enc.device.type for sae in run.saes} == {"strict"}


@pytest.mark.parametrize("sparse_below", [0.0, 0.5], ids=["dense", "sparse"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("hooks", [["a"], ["a", "b"]], ids=["plain", "crosscoder"])
def test_step_with_ghost_grads_does_not_synchronize(hooks, activation, sparse_below, monkeypatch):
    """Counts from one step's start to the next's, except for the periodic host state sync."""
    monkeypatch.setitem(scores.MAX_SPARSE_DENSITY, "strict", sparse_below)
    step_starts, step = [], SAETrainer.step

    def record_step(learner, *args):
        step_starts.append((len(syncs), len(learner.tracker.dead_indices) > 0))
        step(learner, *args)

    monkeypatch.setattr(SAETrainer, "step", record_step)
    recipe = hs.Recipe(hooks, 256, activation, dead_after=16)
    batches = [dict.fromkeys(hooks, x) for x in support.randn(2048, 16).split(256)]
    with strict.record_syncs() as syncs:
        hs.train(
            None, batches, recipe, **FAST_SETTINGS, tokens=22 * 16, batch_size=16, save_every=0
        )
    syncs_by_step = [syncs[start:end] for (start, _), (end, _) in pairwise(step_starts)]
    del syncs_by_step[SYNC_INTERVAL - 1]
    assert all(has_ghosts for _, has_ghosts in step_starts[SYNC_INTERVAL:])
    assert not any(syncs_by_step)


def test_trace_matches_cpu(model, cpu_model, tmp_path):
    saes = [
        make_cpu_sae(hook=f"blocks.{i}.mlp.hook_in", target_hook=f"blocks.{i}.hook_mlp_out", **skip)
        for i, skip in [(0, {}), (2, {"W_skip": torch.eye(support.D_MODEL)})]
    ]
    actual, expected = (hs.trace(m, saes, "a cat runs", max_latents=16) for m in (model, cpu_model))
    assert actual.replacement == pytest.approx(expected.replacement, abs=1e-4)
    effects = [
        graph.check([1, 5, 6]).drop(columns="name").to_numpy() for graph in (actual, expected)
    ]
    assert effects[0] == pytest.approx(effects[1], abs=1e-3)
    actual.save(tmp_path / "graph.html")

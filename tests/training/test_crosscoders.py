"""Training, saving and evaluating crosscoders, between models and between hooks."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import D_MODEL, FAST_SETTINGS, HOOK, has_same_weights, make_token_ids, randn

import hooked_sae as hs
from hooked_sae.cli import main
from hooked_sae.training.sae_trainer import SAETrainer

MLP = "blocks.2.mlp.hook_post"
SHORT_RUN_SETTINGS = FAST_SETTINGS | {"tokens": 4096, "batch_size": 128}


def test_single_model_and_hook_lists_train_plain_sae(model, texts):
    plain = hs.train(model, texts, hs.Recipe(HOOK, 64), **SHORT_RUN_SETTINGS)
    from_lists = hs.train([model], texts, hs.Recipe([HOOK], 64), **SHORT_RUN_SETTINGS)
    assert has_same_weights(plain.sae, from_lists.sae) and plain.report == from_lists.report
    assert plain.sae.get_config() == from_lists.sae.get_config()


@pytest.mark.cpu
def test_sweep_trains_every_activation_and_revival_and_matches_single_run(pair, texts):
    activations = [hs.ReLU(l0=8), hs.TopK(8), hs.BatchTopK(8), hs.JumpReLU(8), hs.Gated(8)]
    revivals = [hs.GhostGrads(), hs.AuxK(), hs.GhostGrads(), hs.Resample(), None]
    recipes = [
        hs.Recipe(HOOK, 96, activation, revival, dead_after=256)
        for activation, revival in zip(activations, revivals, strict=True)
    ]
    recipes.append(hs.Recipe([HOOK, MLP], 96, hs.TopK(8), matryoshka=(16,)))
    sweep = hs.train(pair, texts, recipes, **SHORT_RUN_SETTINGS | {"tokens": 12_000})
    assert all(report.fvu < 0.9 and 5 < report.l0 < 12 for report in sweep.reports)
    assert sweep.saes[-1].widths == (D_MODEL, 4 * D_MODEL) * 2
    single_run = hs.train(pair, texts, recipes[2], **SHORT_RUN_SETTINGS | {"tokens": 12_000})
    assert has_same_weights(single_run.sae, sweep.saes[2])


@pytest.mark.cpu
def test_resume_is_exact_and_rejects_different_base_model(pair, texts, tmp_path, monkeypatch):
    recipe, step = hs.Recipe([HOOK, MLP], 64), SAETrainer.step
    uninterrupted = hs.train(pair, texts, recipe, **SHORT_RUN_SETTINGS)

    def fail_midway(self, *batch):
        if self.completed_steps == 20:
            raise OSError("simulated failure")
        step(self, *batch)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="simulated failure"):
        patch.setattr(SAETrainer, "step", fail_midway)
        hs.train(pair, texts, recipe, out=tmp_path, **SHORT_RUN_SETTINGS)
    with pytest.raises(ValueError, match="holds a run with other settings"):
        hs.train([pair[1], pair[1]], texts, recipe, out=tmp_path, **SHORT_RUN_SETTINGS)
    for _ in range(2):  # The second call only opens the finished run.
        resumed = hs.train(pair, texts, recipe, out=tmp_path, **SHORT_RUN_SETTINGS)
        assert (
            has_same_weights(uninterrupted.sae, resumed.sae)
            and uninterrupted.report == resumed.report
        )
    loaded = hs.SAE.load(tmp_path)
    assert has_same_weights(loaded, uninterrupted.sae) and loaded.widths == uninterrupted.sae.widths
    assert loaded.reads == uninterrupted.sae.reads
    saved_json = (tmp_path / "sae.json").read_text()
    assert (
        json.loads(saved_json)["format_version"] == 2 and pair[0].cfg.model_name not in saved_json
    )


def test_training_is_invariant_to_source_scale_and_mean():
    true_latents = randn(6000, 40).relu().pow(3)
    a, b = true_latents @ randn(40, 12, seed=1), true_latents @ randn(40, 20, seed=2)
    recipe = hs.Recipe(["a", "b"], 64, hs.TopK(8))
    baseline, rescaled = (
        hs.train(None, data, recipe, **SHORT_RUN_SETTINGS | {"tokens": 1024})
        for data in ({"a": a, "b": b}, {"a": a, "b": 1024 * (b + 3)})
    )
    x, scaled = torch.cat([a, b], 1)[:50], torch.cat([a, 1024 * (b + 3)], 1)[:50]
    expected = baseline.sae(x)
    expected[:, 12:] = 1024 * (expected[:, 12:] + 3)
    assert ((rescaled.sae(scaled) - expected).norm(dim=0) / expected.norm(dim=0)).max() < 0.02
    for expected_source, actual_source in zip(
        baseline.report.sources, rescaled.report.sources, strict=True
    ):
        assert expected_source.fvu == pytest.approx(actual_source.fvu, rel=0.01)


def test_start_from_preserves_function(pair, crossed, texts):
    recipe = hs.Recipe(HOOK, start_from=crossed.sae, lr=1e-12, revival=None)
    warm_started = hs.train(pair, texts, recipe, **SHORT_RUN_SETTINGS | {"tokens": 128}).sae
    x = randn(40, 2 * D_MODEL)
    outputs = [sae.decode(sae.pre_activations(x)) for sae in (warm_started, crossed.sae)]
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)


def test_report_splices_each_source_separately(pair, crossed):
    sae, tokens = crossed.sae, make_token_ids()
    report = hs.evaluate(pair, sae, tokens)
    tokens = tokens.to(sae.W_enc.device)
    mask = tokens != 0
    with torch.no_grad():
        xs = [model.run_with_cache(tokens)[1][HOOK] for model in pair]
        outputs = sae(torch.cat(xs, -1)).chunk(2, -1)
        for model, x, output, source_report in zip(pair, xs, outputs, report.sources, strict=True):
            spliced = torch.where(mask[..., None], output, x)
            logits = model.run_with_hooks(tokens, fwd_hooks=[(HOOK, lambda _, hook: spliced)])  # noqa: B023
            ce = F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:], reduction="none")
            assert source_report.ce_spliced == pytest.approx(
                float(ce[mask[:, :-1]].mean()), rel=1e-4
            )
            x, output = x[mask], output[mask]
            fvu = (x - output).square().sum() / (x - x.mean(0)).square().sum()
            assert source_report.fvu == pytest.approx(float(fvu), rel=1e-4)
    assert report.delta_ce == pytest.approx(sum(s.delta_ce for s in report.sources) / 2)
    assert hs.Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report
    assert f"\n1:{HOOK} " in repr(report) and f"<th>1:{HOOK}" in report._repr_html_()


def test_invalid_crosscoder_arguments_raise(pair, models, crossed, texts):
    sae = crossed.sae
    with pytest.raises(ValueError, match=r"requires 2 model\(s\), got 1"):
        hs.evaluate(pair[1], sae, texts)
    with pytest.raises(ValueError, match=r"Model 0's activations.*Check the models' order"):
        hs.evaluate(pair[::-1], sae, texts)
    with pytest.raises(ValueError, match="Leave out together"):
        hs.evaluate(pair, [sae], texts, together=True)
    with pytest.raises(ValueError, match="use start_from"):
        hs.finetune(pair, sae, texts, tokens=100)
    with pytest.raises(ValueError, match="takes no target_hook"):
        hs.train(pair, texts, hs.Recipe(HOOK, target_hook=MLP), tokens=100)
    with pytest.raises(ValueError, match="names for the same site"):
        hs.train(pair[0], texts, hs.Recipe([HOOK, "blocks.1.hook_in"]), tokens=100)
    with pytest.raises(ValueError, match="before every hook, or before none"):
        hs.Recipe([HOOK, f"1:{HOOK}"])


def test_cli_trains_repeats_evaluates_and_diffs(pair, texts, tmp_path, capsys):
    data, out = tmp_path / "text.jsonl", tmp_path / "run"
    data.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    base, tuned = (model.cfg.model_name for model in pair)
    flags = f"--data {data} --hook {HOOK} --d-sae 64 --tokens 2k --eval-tokens 256 --eval-every 0"
    assert not main(f"train --base-model {base} --model {tuned} --out {out} {flags}".split())
    assert not main(f"train --config {out / 'repeat.yaml'} --out {tmp_path / 'again'}".split())
    assert hs.SAE.load(tmp_path / "again").site == f"0:{HOOK} + 1:{HOOK}"
    capsys.readouterr()
    assert not main(f"eval {out} --data {data} --tokens 500 --json".split())
    assert len(json.loads(capsys.readouterr().out)["sources"]) == 2
    assert not main(f"diff {out} --data {data} --tokens 500".split())
    assert f"Only in 1:{HOOK}: " in capsys.readouterr().out

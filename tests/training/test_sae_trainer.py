import pytest
import torch
import torch.nn.functional as F
from support import randn

import hooked_sae as hs
from hooked_sae.training.distributed import DistributedContext
from hooked_sae.training.sae_trainer import SAETrainer, build_initial_state


def make_activations(n=8192):
    return (randn(n, 64, seed=1) - 1.5).relu() @ F.normalize(randn(64, 24, seed=2))


def build_trainer(recipe, x, state=None, steps=100):
    recipe = recipe.resolve_defaults(24, 24, steps * 256, 256)
    return SAETrainer(
        recipe,
        state or build_initial_state(recipe, x, x),
        steps=steps,
        batch_size=256,
        device=x.device,
        compute_dtype=torch.float32,
        micro_batch=None,
        distributed=DistributedContext(),
    )


def run_steps(trainer, x, steps):
    for _ in range(steps):
        batch = x.split(256)[trainer.completed_steps % (len(x) // 256)]
        trainer.step(batch, batch)
    return trainer


def test_decoder_rows_keep_the_norms_that_they_start_with():
    x, recipe = make_activations(), hs.Recipe("x", 128, hs.TopK(4))
    state = build_trainer(recipe, x).state_dict()
    norms = torch.linspace(0.5, 2, 128)[:, None]
    state |= {"sae.W_dec": state["sae.W_dec"] * norms, "decoder_norms": norms}
    W_dec = run_steps(build_trainer(recipe, x, state), x, 20).sae.W_dec
    torch.testing.assert_close(W_dec.norm(dim=1, keepdim=True), norms)
    assert not torch.allclose(W_dec, state["sae.W_dec"], atol=1e-3)


def test_resampling_runs_on_schedule_and_resets_adam(monkeypatch):
    events, reset = [], SAETrainer._reset_dead_latents

    def record_reset(self, x, residual):
        dead = self.tracker.dead
        reset(self, x, residual)
        events.append(self.completed_steps)
        assert dead.any()
        for name in ("W_enc", "b_enc", "W_dec"):
            first, second = self.optimizer.moments[name]
            assert not first[dead].any()
            assert first[~dead].any()
            assert (second[dead] == second[dead][0]).all()
            assert second[dead].all()
        torch.testing.assert_close(self.sae.W_dec.norm(dim=1), torch.ones(1000))

    monkeypatch.setattr(SAETrainer, "_reset_dead_latents", record_reset)
    x, recipe = make_activations(), hs.Recipe("x", 1000, hs.TopK(1), hs.Resample(2), dead_after=200)
    run_steps(build_trainer(recipe, x, steps=40), x, 40)
    assert events == [14, 28]


@pytest.mark.parametrize("activation", [hs.ReLU(l0=4), hs.BatchTopK(4)], ids=str)
def test_a_non_finite_loss_never_reaches_the_weights(activation):
    x = make_activations()
    trainer = run_steps(build_trainer(hs.Recipe("x", 512, activation, dead_after=300), x), x, 20)
    before = trainer.sae.replace()
    with pytest.raises(FloatingPointError, match="not finite in 12 of"):
        for batch in x.split(256):
            trainer.step(batch, batch * torch.inf)
    torch.testing.assert_close(trainer.sae.tensors(), before.tensors())


@pytest.mark.parametrize("activation", [hs.BatchTopK(4), hs.Gated(4)], ids=str)
def test_matryoshka_sorts_latents_by_density_without_changing_the_output(activation):
    x, recipe = make_activations(), hs.Recipe("x", 128, activation, matryoshka=(8, 32))
    trainer = run_steps(build_trainer(recipe, x), x, 63)
    before = {name: t.clone() for name, t in trainer.state_dict().items()}
    order, output = before["density"].argsort(descending=True, stable=True), trainer.sae(x)
    assert not torch.equal(order, torch.arange(128))
    with torch.no_grad():
        trainer._sort_by_density()
    for name, tensor in trainer.state_dict().items():
        expected = before[name][order] if tensor.shape[:1] == (128,) else before[name]
        assert torch.equal(tensor, expected[:, order] if name == "sae.W_enc" else expected), name
    torch.testing.assert_close(trainer.sae(x), output)
    assert (run_steps(trainer, x, 1).density.diff() <= 0).all()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"activation": hs.BatchTopK(2)}, [5, 4, 2, 2]),
        ({"activation": hs.BatchTopK(4)}, [8, 6, 4, 4]),
        ({"activation": hs.BatchTopK(9)}, [9, 9, 9, 9]),
        ({"activation": hs.BatchTopK(4), "anneal": 1}, [4, 4, 4, 4]),
        ({"activation": hs.TopK(4)}, [4, 4, 4, 4]),
        ({"activation": hs.TopK(4), "anneal": 2}, [8, 6, 4, 4]),
    ],
    ids=str,
)
def test_annealing_brings_l0_down_over_three_tenths_of_the_run(fields, expected):
    x, l0s = make_activations(), []
    trainer = build_trainer(hs.Recipe("x", 512, **fields), x, steps=40)
    for _ in range(19):
        l0s.append(float(run_steps(trainer, x, 1).sparsity.l0))
        assert trainer.export_sae({"training": {}}).activation == fields["activation"]
    assert l0s[::6] == pytest.approx(expected, abs=0.05)


def test_annealing_requires_a_target_and_is_off_with_start_from():
    with pytest.raises(ValueError, match="anneal needs an activation with a k or an l0"):
        hs.Recipe("x", 64, hs.ReLU(l1=1), anneal=2).resolve_defaults(24, 24, 1000, 100)
    sae = build_trainer(hs.Recipe("x", 64, hs.BatchTopK(4)), make_activations()).export_sae(
        {"training": {}}
    )
    assert hs.Recipe("x", start_from=sae).resolve_defaults(24, 24, 1000, 100).anneal == 1

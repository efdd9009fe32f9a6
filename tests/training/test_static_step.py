"""The step as an accelerator runs it: static shapes, fixed capacities and no synchronization."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support import has_same_weights, randn

import hooked_sae as hs
from hooked_sae.ops import backend, dense, reference, scores
from hooked_sae.training import sae_trainer
from hooked_sae.training.distributed import DistributedContext
from hooked_sae.training.sae_trainer import SAETrainer, build_initial_state
from hooked_sae.training.step import run_step

ACTIVATIONS = [hs.TopK(4), hs.BatchTopK(4), hs.ReLU(l0=4), hs.JumpReLU(l0=4), hs.Gated(l0=4)]
BATCH_SIZE, D_SAE = 64, 1024


@pytest.fixture(autouse=True)
def static_backend(monkeypatch):
    monkeypatch.setattr(backend, "cpu", reference)


@pytest.fixture(scope="module")
def x():
    return (randn(4096, 64, seed=1) - 1.5).relu() @ F.normalize(randn(64, 24, seed=2))


def build_trainer(x, activation, steps, state=None, **fields):
    recipe = hs.Recipe("x", D_SAE, activation, **{"dead_after": 512} | fields)
    recipe = recipe.resolve_defaults(24, 24, steps * BATCH_SIZE, BATCH_SIZE)
    return SAETrainer(
        recipe,
        state or build_initial_state(recipe, x, x),
        steps=steps,
        batch_size=BATCH_SIZE,
        device=x.device,
        compute_dtype=torch.float32,
        micro_batch=None,
        distributed=DistributedContext(),
    )


def run_steps(trainer, x, step_count):
    for _ in range(step_count):
        batch = x.split(BATCH_SIZE)[trainer.completed_steps % (len(x) // BATCH_SIZE)]
        trainer.step(batch, batch)
    return trainer


@pytest.fixture
def shapes(monkeypatch):
    """The shape of every step that is prepared for static execution."""
    recorded, pad_shape = [], SAETrainer._pad_shape

    def record_shape(*arguments):
        recorded.append(pad_shape(*arguments))
        return recorded[-1]

    monkeypatch.setattr(SAETrainer, "_pad_shape", record_shape)
    return recorded


@pytest.mark.cpu
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("is_sparse", [True, False])
def test_step_traces_as_one_graph_with_static_shapes(x, activation, is_sparse, shapes, monkeypatch):
    monkeypatch.setitem(scores.MAX_SPARSE_DENSITY, "cpu", is_sparse)
    monkeypatch.setattr(dense, "_CPU_HAS_ONEDNN", False)  # An accelerator packs no weights.
    trainer = run_steps(build_trainer(x, activation, 100, anneal=2), x, 17)
    shape, batch, graphs = shapes[-1], x[:BATCH_SIZE], []
    assert shape.dead_capacity and shape.is_sparse == is_sparse

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        step = torch.compile(run_step, fullgraph=True, dynamic=False, backend=record_graph)
        before = trainer.sae.replace()
        assert step(trainer, shape, batch, batch)[2]
    assert not has_same_weights(trainer.sae, before)
    (graph,) = graphs
    # Reading a value or a data-dependent size on the host would introduce a symbol.
    assert not any(node.meta.get("unbacked_bindings") for node in graph.graph.nodes)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_annealed_run_needs_at_most_12_shapes(x, activation, shapes):
    trainer = run_steps(build_trainer(x, activation, 400, anneal=2.5), x, 400)
    assert len(shapes) >= 400 and trainer.pop_metrics()["died"] > 0
    assert 1 < len(set(shapes)) <= 12


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("anneal", [0.5, 2])
def test_padding_does_not_change_the_weights(x, activation, anneal, monkeypatch):
    padded = run_steps(build_trainer(x, activation, 80, anneal=anneal, lr=1e-4), x, 28)
    monkeypatch.setattr(sae_trainer, "_STATIC_TYPES", ())
    exact = run_steps(build_trainer(x, activation, 80, anneal=anneal, lr=1e-4), x, 28)
    assert len(exact.tracker.dead_indices)
    assert torch.equal(padded.tracker.tokens_since_active, exact.tracker.tokens_since_active)
    torch.testing.assert_close(padded.sae.tensors(), exact.sae.tensors(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS[2:], ids=str)
@pytest.mark.parametrize("step_count", [21, 32])
def test_an_overflow_drops_no_entry(x, activation, step_count, shapes):
    expected = run_steps(build_trainer(x, activation, 40), x, step_count).state_dict()
    trainer = run_steps(build_trainer(x, activation, 40), x, 18)
    trainer._entries_per_token, shapes[:] = 1, []
    run_steps(trainer, x, 2)
    trainer._entries_per_token = 2
    actual = run_steps(trainer, x, step_count - 20).state_dict()
    assert len(shapes) > step_count - 18
    for name, tensor in expected.items():
        tolerance = 1e-5 if name.startswith("sums.") else 0
        torch.testing.assert_close(actual[name], tensor, rtol=tolerance, atol=0, msg=name)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_resuming_between_reviews_is_exact(x, activation):
    uninterrupted = run_steps(build_trainer(x, activation, 80, anneal=2), x, 40)
    state = run_steps(build_trainer(x, activation, 80, anneal=2), x, 21).state_dict()
    resumed = run_steps(build_trainer(x, activation, 80, state, anneal=2), x, 19)
    assert has_same_weights(resumed.sae, uninterrupted.sae)


def test_a_subclass_runs_eagerly_with_exact_values(x, shapes):
    seen_ks = []

    @dataclass(frozen=True)
    class RecordingTopK(hs.TopK):
        def select(self, scores, sae, training):
            latents = scores.top(self.k)
            if training:
                seen_ks.append((self.k, int(latents.count_by_token().max())))
            return latents

    run_steps(build_trainer(x, RecordingTopK(4), 20, anneal=2), x, 8)
    assert seen_ks == [(k, k) for k in (8, 7, 7, 6, 5, 5, 4, 4)]
    assert not shapes

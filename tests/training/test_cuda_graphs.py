"""Graph capture: on a GPU, or with a stand-in that records and replays operators on the CPU."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import support
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import hooked_sae as hs
from hooked_sae.ops import backend, dense, reference
from hooked_sae.ops.cuda_graphs import GraphCache
from hooked_sae.training.sae_trainer import SAETrainer

ACTIVATIONS = [hs.TopK(2), hs.BatchTopK(2), hs.ReLU(l0=2), hs.JumpReLU(l0=2), hs.Gated(l0=2)]


class RecordedGraph(TorchDispatchMode):
    """As in a CUDA graph, addresses and Python values are fixed, and a replay runs no Python."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            is_integer_indexing = operator is torch.ops.aten.index.Tensor
            assert is_integer_indexing, f"{operator} synchronizes"
        result = operator(*args, **kwargs or {})
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            call = (operator, args, kwargs or {}, result)
            self.calls.append(tree_map_only(torch.Tensor, torch.Tensor.detach, call))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            outputs = tree_leaves(operator(*args, **kwargs))
            for target, output in zip(tree_leaves(recorded), outputs, strict=True):
                if isinstance(target, torch.Tensor) and not operator._schema.is_mutable:
                    target.copy_(output)


@pytest.fixture(autouse=True)
def graph_support(monkeypatch):
    if support.DEVICE.type != "cuda":
        monkeypatch.setattr(backend, "cpu", reference)
        monkeypatch.setattr(dense, "_CPU_HAS_ONEDNN", False)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        for name in ("Stream", "current_stream", "empty_cache"):
            monkeypatch.setattr(torch.cuda, name, MagicMock())


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_replayed_run_equals_eager_run(activation, monkeypatch, caplog):
    x, initialize, runs = support.randn(2000, 16), SAETrainer.__init__, []
    recipe = hs.Recipe("x", 512, activation, dead_after=64, anneal=3)
    for cache in (graphs := GraphCache(), None):

        def initialize_with_cache(trainer, *arguments, cache=cache, **options):
            initialize(trainer, *arguments, **options)
            trainer._graphs, trainer._entries_per_token = cache, 2

        monkeypatch.setattr(SAETrainer, "__init__", initialize_with_cache)
        runs.append(hs.train(None, x, recipe, tokens=1280, batch_size=32, **support.FAST_SETTINGS))
    assert not caplog.records
    assert sum(graph is not None for graph in graphs._graphs.values()) >= 2
    assert support.has_same_weights(runs[0].sae, runs[1].sae)
    replayed, eager = (run.history.drop(columns=["seconds", "step_seconds"]) for run in runs)
    assert replayed.equals(eager)


def test_graph_that_differs_from_eager_is_discarded(caplog):
    total, increments, graphs = torch.zeros(()), iter(range(1, 99)), GraphCache()
    for _ in range(4):
        graphs.run(
            "key", lambda x: total.add_(x * next(increments)), (total * 0 + 1,), lambda: [total]
        )
    assert total == 1 + 2 + 4 + 5  # The capture consumed the increment 3, and applied nothing.
    assert "differs from the eager" in caplog.text

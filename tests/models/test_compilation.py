import logging

import pytest
import torch
from support import FAMILIES, FAST_SETTINGS, HOOK, has_same_weights, make_token_ids

import hooked_sae as hs
from hooked_sae.models import compilation
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.models.sites import find_site

LAST_HOOK = "blocks.2.hook_resid_post"


@pytest.fixture
def use_backend(monkeypatch, device):
    """Enables compilation on the test device, with the backend passed to the returned function."""
    if device.type not in ("cpu", "cuda"):
        pytest.skip("Dynamo cannot trace this device")
    monkeypatch.setattr(compilation, "COMPILE_DEVICE_TYPES", (device.type,))
    monkeypatch.setattr(compilation, "MIN_COMPILE_FLOPS", 0)
    # Dynamo cannot trace oneDNN's packed weights.
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    return lambda backend: monkeypatch.setattr(compilation, "COMPILE_OPTIONS", {"backend": backend})


@pytest.fixture
def graph_calls(use_backend):
    """For each graph that Dynamo has compiled, its call count."""
    counts = []

    def compile_graph(graph, _):
        index = len(counts)
        counts.append(0)

        def run_graph(*inputs):
            counts[index] += 1
            return graph(*inputs)

        return run_graph

    use_backend(compile_graph)
    return counts


def build_compiling_extractor(model, hook=LAST_HOOK, precision="float32"):
    """Return an extractor that compiles `token_rows()` batches, and its eager output."""
    site = find_site(model, hook)
    extractor = ActivationExtractor(model, [site], make_token_ids())
    extractor.choose_precision(precision)
    if extractor.fast_model:
        extractor.fast_model.use_matmul_attention = False
    expected = extractor.read_activations(make_token_ids(seed=1))[site]
    extractor.configure_compilation(0, tuple(make_token_ids().shape))
    return extractor, expected


def extract_activations(extractor, **options):
    (activations,) = extractor.read_activations(make_token_ids(seed=1, **options)).values()
    return activations


@pytest.mark.parametrize(
    ("device_type", "flops_ratio", "expected"),
    [("cuda", 1, True), ("cuda", 0.99, False), ("cpu", 10, False), ("mps", 10, False)],
)
def test_only_long_cuda_runs_compile(device_type, flops_ratio, expected):
    flops = flops_ratio * compilation.MIN_COMPILE_FLOPS
    assert compilation.should_compile(torch.device(device_type), flops) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_one_graph_serves_all_blocks_and_only_the_full_shape(models, family, graph_calls):
    extractor, expected = build_compiling_extractor(models[family], precision="bfloat16")
    rng_state = torch.get_rng_state()
    assert torch.equal(extract_activations(extractor), expected)
    assert extractor.compiled.is_verified and graph_calls == [3]
    extract_activations(extractor, rows=2), extract_activations(extractor, context=8)
    assert graph_calls == [3]
    assert torch.equal(extract_activations(extractor), expected) and graph_calls == [6]
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_block_with_inner_hook_point_stays_eager(model, graph_calls):
    extractor, expected = build_compiling_extractor(model, "blocks.2.hook_mlp_out")
    assert torch.equal(extract_activations(extractor), expected) and graph_calls == [2]


def test_compiles_after_transformers_has_captured_outputs(folders, graph_calls):
    model = hs.load_model(folders["llama"])
    model.original_model(make_token_ids(), output_hidden_states=True)
    extract_activations(build_compiling_extractor(model)[0])
    assert graph_calls == [3]


def test_extractors_do_not_share_the_recompile_limit(model, graph_calls):
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        for precision in ("float32", "bfloat16", "float32"):
            extract_activations(build_compiling_extractor(model, HOOK, precision)[0])
    assert graph_calls == [1, 1, 1]


def raise_compiler_error(graph, inputs):
    raise RuntimeError("no C compiler")


def miscompile_graph(graph, inputs):
    return lambda *arguments: [2 * output for output in graph(*arguments)]


@pytest.mark.parametrize(
    ("backend", "reason"),
    [(raise_compiler_error, "no C compiler"), (miscompile_graph, "differs from the eager")],
)
def test_failure_warns_once_and_continues_eagerly(model, use_backend, caplog, backend, reason):
    use_backend(backend)
    extractor, expected = build_compiling_extractor(model, HOOK)
    assert torch.equal(extract_activations(extractor), expected) and torch.equal(
        extract_activations(extractor), expected
    )
    (record,) = [record for record in caplog.records if record.name == compilation.__name__]
    assert record.levelno == logging.WARNING and reason in record.getMessage()


def test_train_compiles_each_model_above_the_threshold(pair, texts, graph_calls, monkeypatch):
    monkeypatch.setattr(ActivationExtractor, "get_batch_size", lambda *_: 8)
    saes = []
    for threshold, expected_graph_count in ((float("inf"), 0), (1, 2)):
        monkeypatch.setattr(compilation, "MIN_COMPILE_FLOPS", threshold)
        recipe = hs.Recipe(HOOK, 32, hs.TopK(4))
        saes.append(
            hs.train(pair, texts, recipe, tokens=1024, precision="float32", **FAST_SETTINGS).sae
        )
        assert len(graph_calls) == expected_graph_count
    assert has_same_weights(*saes)


@pytest.mark.parametrize(("family", "precision"), [("gpt2", "bfloat16"), ("llama", "float32")])
def test_inductor_matches_eager_and_is_deterministic(
    models, family, precision, device, use_backend
):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    outputs = []
    for _ in range(2):
        extractor, expected = build_compiling_extractor(models[family], precision=precision)
        with torch._inductor.config.patch(fx_graph_cache=False):
            outputs += [extract_activations(extractor), extract_activations(extractor)]
        assert extractor.compiled.is_verified and not extractor.compiled.has_failed
    tolerance = 0.05 if precision == "bfloat16" else 1e-4
    assert (outputs[0] - expected).norm() < tolerance * expected.norm()
    assert all(torch.equal(output, outputs[0]) for output in outputs)

"""Compares `trace` with forward passes of transformers in float64, with frozen values replayed."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from support import ALL_FAMILIES, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.models.hooks import attach_hook

TOKENS = make_token_ids(2, 11)[1:]


class ReferenceModel:
    """Computes every node's input when each node's output is multiplied by its scale."""

    def __init__(self, directory, saes, graph):
        self.hf_model = transformers.AutoModelForCausalLM.from_pretrained(
            directory,
            dtype=torch.float64,
            attn_implementation="eager",
            experts_implementation="eager",
        )
        self.graph, self.tokens = graph, graph.context.tokens.cpu()
        self.saes = {int(s.hook.split(".")[1]): copy.deepcopy(s).cpu().double() for s in saes}
        self.clean, self.inputs, self.scales, base = {}, {}, None, self.hf_model.base_model
        for module in self.hf_model.modules():
            if "Norm" in type(module).__name__:
                module.register_forward_hook(self.apply_frozen_norm)
        self.hf_model.get_input_embeddings().register_forward_hook(
            lambda _, __, y: self.scale_outputs(-1, y)
        )
        self.hf_model.get_output_embeddings().register_forward_hook(
            lambda _, __, y: self.inputs.update(logits=y[0, -1])
        )
        for layer, block in enumerate(base.h if hasattr(base, "h") else base.layers):
            sae, post_norm = (
                self.saes.get(layer),
                getattr(block, "post_feedforward_layernorm", None),
            )
            hooks_mlp = post_norm is None or (sae and sae.target_hook.endswith("mlp.hook_out"))
            input_module = block.ln_2 if sae and sae.hook.endswith("resid_mid") else block.mlp
            input_module.register_forward_pre_hook(
                lambda _, x, i=layer: self.inputs.update({i: x[0][0]})
            )
            (block.mlp if hooks_mlp else post_norm).register_forward_hook(
                lambda _, __, y, i=layer: self.scale_outputs(i, y)
            )
        self.compute_inputs(None)

    def apply_frozen_norm(self, norm, args, out):
        x, is_layer_norm = args[0], isinstance(norm, torch.nn.LayerNorm)
        x = x - x.mean(-1, keepdim=True) if is_layer_norm else x
        eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
        scale = self.clean.setdefault(norm, (x.square().mean(-1, keepdim=True) + eps).sqrt())
        gain = 1 + norm.weight if "Gemma" in type(norm).__name__ else norm.weight
        return x / scale * gain + (norm.bias if is_layer_norm else 0)

    def scale_outputs(self, layer, y):
        sae, x = self.saes.get(layer), self.inputs.get(layer)
        y, clean_x = self.clean.setdefault(layer, (y.clone(), x))
        if self.scales is None:
            return y
        y, layer_nodes = y[0].clone(), self.graph.nodes[self.graph.nodes["layer"] == layer]
        residual = y - sae.compute_offset(clean_x) if sae else y.clone()
        f = sae.encode(clean_x) if sae else None
        for node in layer_nodes[layer_nodes["kind"] == "latent"].itertuples():
            output = f[node.position, node.latent] * sae.W_dec[node.latent]
            residual[node.position] -= output
            y[node.position] += (self.scales[node.Index] - 1) * output
        for node in layer_nodes[layer_nodes["kind"] != "latent"].itertuples():
            y[node.position] += (self.scales[node.Index] - 1) * residual[node.position]
        return (y + sae.compute_offset(x) - sae.compute_offset(clean_x) if sae else y)[None]

    @torch.no_grad()
    def compute_inputs(self, scales):
        self.scales, calls = scales, iter(range(100))

        def replay_softmax(x, dim, dtype=None):
            return self.clean.setdefault(f"softmax {next(calls)}", x.softmax(dim))

        with mock.patch("torch.nn.functional.softmax", replay_softmax):
            self.hf_model(self.tokens, use_cache=False)
        z = {layer: sae.pre_activations(self.inputs[layer]) for layer, sae in self.saes.items()}
        logits, values = self.inputs["logits"], np.full(len(self.graph.nodes), np.nan)
        for node in self.graph.nodes.itertuples():
            if node.kind == "latent":
                values[node.Index] = z[node.layer][node.position, node.latent]
            elif node.kind == "logit":
                values[node.Index] = logits[node.token_id] - logits.mean()
        return values


def to_adjacency(graph):
    dense = np.zeros([len(graph.nodes)] * 2)
    dense[graph.edges["target"], graph.edges["source"]] = graph.edges["weight"]
    return dense


def assert_matches_reference(directory, saes, graph):
    reference, edges, ones = (
        ReferenceModel(directory, saes, graph),
        to_adjacency(graph),
        np.ones(len(graph.nodes)),
    )
    has_input = graph.nodes["kind"].isin(["latent", "logit"]).to_numpy()

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual[has_input], expected[has_input], atol=1e-4, rtol=0)

    clean, biases = reference.compute_inputs(ones), reference.compute_inputs(0 * ones)
    assert_close(edges.sum(1) + biases, clean)
    assert_close(graph.nodes["bias"].to_numpy(), biases)
    sources = graph.nodes[graph.nodes["kind"] != "logit"].groupby(["kind", "layer"])
    for source in sources.sample(2, random_state=0).index:
        doubled = ones + (graph.nodes.index == source)
        assert_close(edges[:, source], reference.compute_inputs(doubled) - clean)
    assert np.abs(edges).max() > 0.5


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_edges_match_reference(models, folders, transcoders, family, skip):
    saes = transcoders(skip=skip)
    graph = hs.trace(models[family], saes, TOKENS)
    assert (graph.nodes["kind"] == "latent").sum() == 3 * 10 * 4
    assert_matches_reference(folders[family], saes, graph)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"hook": "hook_resid_mid", "skip": True, "subtract_b_dec": True}),
        ("gpt2", {"activation": hs.Gated()}),
        ("llama", {"activation": hs.JumpReLU()}),
        ("gemma2", {"target_hook": "mlp.hook_out", "skip": True}),
        ("olmo2", {"target_hook": "mlp.hook_out", "activation": hs.BatchTopK(4)}),
    ],
)
def test_edges_match_reference_for_other_hooks_and_activations(
    models, folders, transcoders, family, options
):
    saes = transcoders(**options)
    assert_matches_reference(folders[family], saes, hs.trace(models[family], saes, TOKENS[:, :6]))


def test_trace_accepts_imported_and_hook_normalized_transcoders(
    model, transcoders, graph, tmp_path
):
    """Published transcoders often read hook_normalized."""
    saes = transcoders()
    saes[0].save(tmp_path, "saelens")
    saes[0], norm, W_enc = hs.SAE.load(tmp_path), model.blocks[2].ln2, saes[2].W_enc
    saes[2] = saes[2].replace(
        hook="blocks.2.ln2.hook_normalized",
        W_enc=norm.weight[:, None] * W_enc,
        b_enc=saes[2].b_enc + norm.bias @ W_enc,
    )
    imported = hs.trace(model, saes, graph.context.tokens)
    np.testing.assert_allclose(to_adjacency(imported), to_adjacency(graph), atol=1e-4)


def test_layer_without_transcoder_has_only_error_nodes(model, folders, transcoders):
    saes = transcoders()[::-2]
    graph = hs.trace(model, saes, TOKENS)
    assert set(graph.nodes.query("layer == 1")["kind"]) == {"error"}
    assert_matches_reference(folders["gpt2"], saes, graph)


def test_masked_tokens_have_error_nodes_except_initial_bos(model, folders, transcoders):
    for ids, errors, latents in [([0, 9, 0, 8], {1, 2, 3}, {1, 3}), ([7, 9], {0, 1}, {1})]:
        graph = hs.trace(model, transcoders(skip=True), ids)
        positions = graph.nodes.groupby("kind")["position"].agg(set)
        assert (positions["error"], positions["latent"]) == (errors, latents)
        assert_matches_reference(folders["gpt2"], transcoders(skip=True), graph)


def test_max_latents_folds_least_influential_latents(model, folders, transcoders):
    uncapped = hs.trace(model, transcoders(), TOKENS)
    capped = hs.trace(model, transcoders(), TOKENS, max_latents=30)
    retained, all_latents = (g.nodes.query("kind == 'latent'") for g in (capped, uncapped))
    assert (len(retained), capped.folded, uncapped.folded) == (30, 90, 0)
    retained_influence = all_latents.merge(retained[["layer", "position", "latent"]])[
        "influence"
    ].sum()
    assert retained_influence > 0.95 * all_latents["influence"].nlargest(30).sum()
    assert_matches_reference(folders["gpt2"], transcoders(), capped)


def test_inactive_transcoders_yield_only_error_nodes(model, transcoders, tmp_path):
    saes = transcoders(hs.ReLU(), b_enc=torch.full((96,), -1e3))
    graph = hs.trace(model, saes, TOKENS)
    assert set(graph.prune().nodes["kind"]) == {"token", "error", "logit"}
    assert graph.save(tmp_path / "graph.html").exists()


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_logit_nodes_are_most_probable_or_target(models, transcoders, family):
    model = models[family]
    logits = model(TOKENS)[0, -1].detach().cpu()
    top = logits.softmax(0).topk(10)
    nodes = hs.trace(model, transcoders(), TOKENS).nodes.query("kind == 'logit'")
    assert nodes["token_id"].tolist() == top.indices.tolist()
    np.testing.assert_allclose(nodes["probability"], top.values, rtol=1e-4)
    a, b, pair = (hs.trace(model, transcoders(), TOKENS, t) for t in (5, " cat", (5, " cat")))
    assert [len(g.nodes.query("kind == 'logit'")) for g in (a, b, pair)] == [1, 1, 1]
    assert pair.nodes["token"].iloc[-1].endswith(" - ' cat'")
    np.testing.assert_allclose(
        to_adjacency(pair)[-1], to_adjacency(a)[-1] - to_adjacency(b)[-1], atol=1e-4
    )


def test_default_logits_cover_95_percent(model, transcoders):
    with attach_hook(model.hook_dict["unembed.hook_in"], lambda x: 12 * x):
        p = hs.trace(model, transcoders(), TOKENS).nodes["probability"].dropna()
    assert p.iloc[:-1].sum() < 0.95 <= p.sum()


def test_chat_prompt_ends_inside_assistant_turn(models, transcoders, monkeypatch):
    model, question = models["llama"], [{"role": "user", "content": "cat"}]
    template = "{% for m in messages %}{{m.role[0]}}:{{m.content}}<end>{% endfor %}"
    generation_prompt = "{% if add_generation_prompt %}a:{% endif %}"
    monkeypatch.setattr(model.tokenizer, "chat_template", template + generation_prompt)
    prefilled = [*question, {"role": "assistant", "content": " the dog"}]
    for chat, text in [(question, "u:cat<end>a:"), (prefilled, "u:cat<end>a: the dog")]:
        graph = hs.trace(model, transcoders(), chat)
        assert model.tokenizer.decode(graph.context.tokens[0]) == text


def test_trace_works_in_inference_mode_without_side_effects(model, transcoders, graph):
    saes = transcoders()
    with torch.inference_mode():
        repeated = hs.trace(model, saes, graph.context.tokens)
    assert repeated.edges.equals(graph.edges)
    assert not any(point._forward_hooks for point in model.hook_dict.values())
    assert all(p.grad is None for owner in (model, *saes) for p in owner.parameters())


def test_bfloat16_graph_is_close_to_float32(folders, transcoders, graph, device):
    model = hs.load_model(folders["gpt2"], device, torch.bfloat16)
    bfloat16_graph = hs.trace(model, transcoders(), graph.context.tokens)
    assert bfloat16_graph.replacement == pytest.approx(graph.replacement, abs=0.03)
    assert bfloat16_graph.check().notna().all(axis=None)


def test_trace_raises_for_nonlinear_model(model, transcoders):
    gated = attach_hook(model.hook_dict["blocks.1.attn.hook_z"], lambda z: z * z.sigmoid())
    with gated, pytest.raises(ValueError, match="not linear"):
        hs.trace(model, transcoders(), TOKENS)


def test_trace_raises_memory_error_before_backward(model, transcoders):
    with (
        mock.patch("psutil.virtual_memory", lambda: mock.Mock(available=10**5)),
        mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as grad,
        pytest.raises(MemoryError, match="Lower max_latents"),
    ):
        hs.trace(model, transcoders(), TOKENS)
    assert not any(call.kwargs for call in grad.call_args_list)  # Only the latents' slopes.


def test_trace_raises_on_invalid_arguments(model, transcoders):
    saes = transcoders()
    for arguments, options, message in [
        (([], "a cat"), {}, "empty"),
        ((make_random_sae(), "a cat"), {}, "one MLP"),
        ((saes[0].replace(target_hook="blocks.1.hook_mlp_out"), "a cat"), {}, "one MLP"),
        ((saes[0].replace(hook="blocks.0.hook_mlp_out"), "a cat"), {}, "one MLP"),
        (([saes[0], saes[0]], "a cat"), {}, "Layer 0 has two"),
        ((saes, ""), {}, "prompt is empty"),
        ((saes, "a cat", "zebra"), {}, "not one token"),
        ((saes, "a cat", (5, 5)), {}, "two different"),
        ((saes, "a cat"), {"max_latents": 0}, "max_latents"),
    ]:
        with pytest.raises(ValueError, match=message):
            hs.trace(model, *arguments, **options)
    with pytest.raises(FloatingPointError, match="NaN"):
        hs.trace(model, saes[0].replace(b_dec=saes[0].b_dec * torch.nan), "a cat")
    with hs.splice(model, saes), pytest.raises(RuntimeError, match="outside the block"):
        hs.trace(model, saes, "a cat")

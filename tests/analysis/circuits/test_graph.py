"""Influence, pruning and effects, against dense float64 equations and user hooks."""

import numpy as np
import pytest
import torch
from support import ALL_FAMILIES, make_token_ids

import hooked_sae as hs


def compute_dense_influence(graph, keep_mask=True):
    n = len(graph.nodes)
    magnitudes = np.zeros((n, n))
    magnitudes[graph.edges["target"], graph.edges["source"]] = graph.edges["weight"].abs()
    magnitudes *= np.outer(keep_mask, keep_mask)
    adjacency = magnitudes / magnitudes.sum(1, keepdims=True).clip(1e-30)
    w = graph.nodes["probability"].fillna(0).to_numpy(float)
    return adjacency, w / w.sum() @ np.linalg.inv(np.eye(n) - adjacency)


def select_top(scores, fraction):
    ranked = np.sort(scores, axis=None)[::-1]
    return scores >= ranked[np.searchsorted(ranked.cumsum() / ranked.sum(), fraction)]


def test_influence_and_scores_match_dense_equations(graph):
    (adjacency, influence), kind = compute_dense_influence(graph), graph.nodes["kind"].to_numpy()
    np.testing.assert_allclose(graph.nodes["influence"], influence, rtol=1e-4, atol=1e-9)
    tokens, errors = (influence[kind == k].sum() for k in ("token", "error"))
    assert tokens + errors == pytest.approx(1)
    assert graph.replacement == pytest.approx(tokens, rel=1e-4)
    explained = 1 - adjacency[:, kind == "error"].sum(1)
    assert graph.completeness == pytest.approx(np.average(explained, weights=influence), rel=1e-4)


@pytest.mark.parametrize(("nodes", "edges"), [(0.8, 0.98), (0.5, 0.6), (0.95, 0.3), (0.01, 0.5)])
def test_prune_matches_dense_reference(graph, nodes, edges):
    kind = graph.nodes["kind"].to_numpy()
    is_required, influence = np.isin(kind, ["token", "logit"]), compute_dense_influence(graph)[1]
    keep_mask = is_required | select_top(influence * (kind != "logit"), nodes)
    adjacency, influence = compute_dense_influence(graph, keep_mask)
    edge_mask = select_top(adjacency * influence[:, None], edges)
    for _ in range(10):
        keep_mask = is_required | (
            keep_mask & edge_mask.any(0) & (edge_mask.any(1) | (kind == "error"))
        )
        edge_mask &= np.outer(keep_mask, keep_mask)
    pruned = graph.prune(nodes, edges)
    assert pruned.nodes.equals(graph.nodes[keep_mask])
    assert np.array_equal(pruned.edges[["target", "source"]], np.argwhere(edge_mask))
    assert (pruned.replacement, pruned.completeness) == (graph.replacement, graph.completeness)


def test_prune_with_fractions_of_one_keeps_all_influential_nodes(graph):
    retained_ids = graph.prune(1, 1).nodes.index
    assert set(graph.nodes.query("influence > 0").index) <= set(retained_ids)


def compute_scaled_logit(model, saes, graph, group, scale):
    """Return the first logit minus the mean, with the latents in `group` scaled in a splice."""
    nodes, captured = graph.nodes.loc[group], []

    def set_latents(f, hook):
        for node in nodes[nodes["layer"] == int(hook.name.split(".")[1])].itertuples():
            f[0, node.position, node.latent] = scale * node.activation
        return f

    hooks = [(f"{sae.hook}.hook_sae_acts_post", set_latents) for sae in saes]
    hooks.append(("unembed.hook_out", lambda x, hook: captured.append(x[0, -1])))
    with torch.no_grad(), hs.splice(model, saes, error_term=True):
        model.run_with_hooks(graph.context.tokens, fwd_hooks=hooks)
    return float(captured[0][graph.context.logits.token_ids[0]] - captured[0].mean())


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_check_real_effect_matches_editing_spliced_latents(models, transcoders, family):
    model, saes = models[family], transcoders()
    graph = hs.trace(model, saes, make_token_ids(2, 5, bos=model.tokenizer.bos_token_id)[1])
    last = graph.nodes.query("kind == 'latent' and position == 4").groupby("layer")
    ids = last["influence"].idxmax().tolist()
    clean = compute_scaled_logit(model, saes, graph, [], 1)
    for scale in (0, 3):
        table = graph.check([ids[0], ids[2], ids], scale)
        expected = [
            compute_scaled_logit(model, saes, graph, g, scale) - clean
            for g in (ids[:1], ids[2:], ids)
        ]
        np.testing.assert_allclose(table["real"], expected, atol=1e-4)
    assert table.index.tolist() == [(ids[0],), (ids[2],), tuple(ids)]
    # No MLP follows the last layer's, so in the frozen model the edge is the total effect.
    assert table["frozen"].iloc[1] == pytest.approx(table["predicted"].iloc[1], abs=1e-4)


def test_check_predicts_small_changes_with_exact_transcoders(folders, device):
    """A ReLU MLP is an exact transcoder, so graph and model differ only by the freezing."""
    model = hs.load_model(
        folders["gpt2"], device, hf_config_overrides={"activation_function": "relu"}
    )
    saes = [
        hs.SAE.from_weights(
            W_enc=block.mlp.W_in,
            b_enc=block.mlp.b_in,
            W_dec=block.mlp.W_out,
            b_dec=block.mlp.b_out,
            hook=f"blocks.{layer}.mlp.hook_in",
            target_hook=f"blocks.{layer}.hook_mlp_out",
        )
        for layer, block in enumerate(model.blocks)
    ]
    graph = hs.trace(model, saes, [0, 20, 30, 40], 5)
    assert min(graph.replacement, graph.completeness) > 0.9999

    table = graph.check([1, 2, 3, *graph.check().index], 1.01)
    np.testing.assert_allclose(table["predicted"], table["frozen"], rtol=0.02, atol=2e-5)
    assert (table["real"] - table["frozen"]).abs().max() > 1e-3


def test_check_propagates_through_latents_and_clamps_at_zero(graph):
    nodes = graph.nodes
    weight = graph.edges.set_index(["source", "target"])["weight"]
    source, logit = nodes.query("layer == 1 and kind == 'latent'").index[-1], nodes.index[-1]
    downstream = nodes.loc[weight[source].index].query("kind == 'latent'")
    changes = 20 * weight[source][downstream.index] / downstream["activation"]
    assert changes.min() < -1
    indirect = sum(change * weight[node, logit] for node, change in changes.clip(-1).items())
    table = graph.check(source, 21, on=logit)
    assert table["predicted"].item() == pytest.approx(20 * weight[source, logit] + indirect, 1e-4)


def test_check_scales_errors_tokens_and_folded_latents(model, transcoders):
    saes, tokens = transcoders(), make_token_ids(2, 5)[1:]
    graph = hs.trace(model, saes, tokens, max_latents=12)
    target = graph.nodes.query("kind == 'latent' and layer == 2 and position == 4").iloc[0]
    node_ids = graph.nodes.query("layer == 1 and position == 3").index.tolist()
    assert len(node_ids) < 5

    def compute_pre_activation(hook, value):
        def set_position(y, hook):
            y[0, 3] = value
            return y

        with torch.no_grad(), model.hooks([(hook, set_position)] if hook else []):
            x = model.run_with_cache(tokens)[1][saes[2].hook]
            return float(saes[2].pre_activations(x)[0, target["position"], target["latent"]])

    edits = [("hook_embed", 0), (saes[1].target_hook, saes[1].b_dec)]
    expected = [
        compute_pre_activation(*edit) - compute_pre_activation(None, None) for edit in edits
    ]
    np.testing.assert_allclose(
        graph.check([3, node_ids], on=target.name)["real"], expected, atol=1e-4
    )


def test_check_defaults_to_most_influential_latents(graph):
    top = graph.nodes.query("kind == 'latent'")["influence"].nlargest(10).index
    unpruned, pruned = graph.check(), graph.prune().check()
    assert unpruned.index.tolist() == pruned.index.tolist() == top.tolist()
    assert pruned["real"].equals(unpruned["real"])
    assert pruned["predicted"].corr(unpruned["predicted"]) > 0.9


def test_graph_methods_raise_on_invalid_arguments(graph):
    for call, message in [
        (lambda: graph.prune(80), "up to 1"),
        (lambda: graph.prune(edges=0), "positive"),
        (lambda: graph.check([]), "no nodes"),
        (lambda: graph.check([10**6]), "not the id"),
        (lambda: graph.check(graph.nodes.index[-1]), "not the id"),
        (lambda: graph.check(on=0), "latent or logit"),
        (lambda: graph.check(scale=float("nan")), "scale"),
        (lambda: graph.save("graph.png"), r"\.html, \.svg or \.json"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

"""Reads the files as circuit-tracer does. experiments/ runs circuit-tracer itself."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from support import D_MODEL, randn

import hooked_sae as hs


def test_json_contains_pruned_graph(graph, tmp_path):
    saved, pruned = json.loads(graph.save(tmp_path / "cat.json").read_text()), graph.prune()
    ids = dict(zip(pruned.nodes.index, (node["node_id"] for node in saved["nodes"]), strict=True))
    links = [(ids[s], ids[t], w) for s, t, w in pruned.edges.itertuples(index=False)]
    assert [(link["source"], link["target"], link["weight"]) for link in saved["links"]] == links
    assert saved["metadata"]["prompt"] == "<end>the cat sleeps near the red house and"
    assert saved["metadata"]["node_threshold"] == 0.8
    assert [n["is_target_logit"] for n in saved["nodes"] if n["layer"] == "4"] == [1] + [0] * 9
    for node, row in zip(saved["nodes"], pruned.nodes.itertuples(), strict=True):
        if row.kind == "latent":
            assert node["node_id"] == f"{row.layer}_{row.latent}_{row.position}"
            assert node["activation"] == row.activation
            assert 0 < node["influence"] < 0.81


def test_error_and_latent_ids_are_distinct(model, transcoders, tmp_path):
    saes = transcoders(b_enc=10.0 * (torch.arange(96) < 3))
    path = hs.trace(model, saes, "a cat").prune(1, 1).save(tmp_path / "all.json")
    ids = [node["node_id"] for node in json.loads(path.read_text())["nodes"]]
    assert {"0_0_1", "0_1_1", "0_2_1"} <= set(ids)
    assert len(set(ids)) == len(ids)


def test_scan_is_local_and_identifies_transcoders(graph, model, transcoders, tmp_path):
    graphs = [graph, *(hs.trace(model, saes, "a") for saes in (transcoders(), transcoders()[:2]))]
    paths = [item.save(tmp_path / f"{index}.json") for index, item in enumerate(graphs)]
    first, same, other = (json.loads(path.read_text())["metadata"]["scan"] for path in paths)
    assert first.startswith("./hooked_sae/gpt2-") and first == same != other


def test_index_lists_each_graph_once(graph, tmp_path):
    for name in ("a", "b", "a"):
        graph.save(tmp_path / f"{name}.json")
    index = json.loads((tmp_path / "graph-metadata.json").read_text())
    assert [entry["slug"] for entry in index["graphs"]] == ["b", "a"]


@pytest.mark.parametrize("filename", ["a.json", "graph-metadata.json", "a.html"])
@pytest.mark.parametrize("content", [b'{"graphs": [], "links": []}', b"[]", b"\xff"])
def test_save_does_not_overwrite_foreign_files(graph, tmp_path, filename, content):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(FileExistsError):
        graph.save(tmp_path / ("a.html" if filename == "a.html" else "a.json"))
    assert [(f.name, f.read_bytes()) for f in tmp_path.iterdir()] == [(filename, content)]


@pytest.mark.parametrize("activation", [hs.ReLU(), hs.JumpReLU(), hs.BatchTopK(4), hs.Gated()])
@pytest.mark.parametrize("skip", [False, True])
def test_exported_transcoders_compute_same_outputs(model, transcoders, tmp_path, activation, skip):
    input_hook = "hook_resid_mid" if skip else "mlp.hook_in"
    saes = transcoders(activation, input_hook, skip=skip, subtract_b_dec=skip)
    if isinstance(activation, hs.Gated):
        saes[0].extras["b_mag"].data -= 0.3
    directory, x = hs.export_transcoders(model, saes[::-1], tmp_path), randn(50, D_MODEL)
    assert (
        yaml.safe_load((directory / "config.yaml").read_text())["feature_input_hook"] == input_hook
    )
    for layer, sae in enumerate(saes):
        w = {k: v.to(x) for k, v in load_file(directory / f"layer_{layer}.safetensors").items()}
        z = x @ w["W_enc"].T + w["b_enc"]
        f = z * (z > w["activation_function.threshold"])
        y = f @ w["W_dec"] + w["b_dec"] + (x @ w["W_skip"].T if skip else 0)
        torch.testing.assert_close((f, y), (sae.encode(x), sae(x)))
    for sae, loaded in zip(saes, hs.load_saes(directory, device=x.device), strict=True):
        assert loaded.site == sae.site
        torch.testing.assert_close((loaded.encode(x), loaded(x)), (sae.encode(x), sae(x)))


@pytest.mark.cpu
def test_exported_topk_selects_no_negative_value(model, transcoders, tmp_path):
    saes, x = transcoders(hs.TopK(60)), randn(50, D_MODEL)
    assert saes[0].encode(x).count_nonzero(1).min() < 60
    config = yaml.safe_load(
        (hs.export_transcoders(model, saes, tmp_path) / "config.yaml").read_text()
    )
    assert (config["activation"], config["k"], config["model_name"]) == ("topk", 60, None)
    for layer, (sae, loaded) in enumerate(zip(saes, hs.load_saes(tmp_path), strict=True)):
        w = load_file(tmp_path / f"layer_{layer}.safetensors")
        assert w.keys() == {"W_enc", "b_enc", "W_dec", "b_dec"}
        values, indices = (z := x @ w["W_enc"].T + w["b_enc"]).topk(config["k"])
        f = torch.zeros_like(z).scatter(1, indices, values)
        expected = (sae.encode(x), sae(x))
        torch.testing.assert_close((f[:, : sae.d_sae], f @ w["W_dec"] + w["b_dec"]), expected)
        torch.testing.assert_close((loaded.encode(x), loaded(x)), expected)
    graphs = [hs.trace(model, source, "a cat") for source in (saes, hs.load_saes(tmp_path))]
    assert graphs[1].edges.to_numpy() == pytest.approx(graphs[0].edges.to_numpy(), abs=1e-5)


@pytest.mark.cpu
def test_load_saes_reads_foreign_directory(tmp_path):
    shapes = {"W_enc": (40, 8), "b_enc": (40,), "W_dec": (40, 8), "b_dec": (8,), "W_skip": (8, 8)}
    w, x = (
        {name: randn(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())},
        randn(9, 8),
    )
    for layer in (2, 10):
        save_file(w, tmp_path / f"layer_{layer}.safetensors")
    with pytest.raises(ValueError, match="Pass hook= and target_hook="):
        hs.load_saes(tmp_path)
    saes = hs.load_saes(tmp_path, hook="blocks.*.mlp.hook_in", target_hook="blocks.*.hook_mlp_out")
    assert [sae.target_hook for sae in saes] == ["blocks.2.hook_mlp_out", "blocks.10.hook_mlp_out"]
    f = (x @ w["W_enc"].T + w["b_enc"]).relu()
    torch.testing.assert_close(saes[0](x), f @ w["W_dec"] + w["b_dec"] + x @ w["W_skip"].T)
    for kind, message in [("transcoder_set", "load_saes"), ("cross_layer_transcoder", "support")]:
        (tmp_path / "config.yaml").write_text(f"model_kind: {kind}")
        with pytest.raises((FileNotFoundError, ValueError), match=message):
            hs.SAE.load(tmp_path)


def test_export_raises_for_unsupported_transcoders(models, folders, transcoders, tmp_path):
    relu, processed = transcoders(hs.ReLU()), hs.load_model(folders["gpt2"], processing=["fold_ln"])
    for model, saes, message in [
        (models["gpt2"], [*relu[:2], transcoders(hs.TopK(4))[2]], "same k"),
        (models["gpt2"], transcoders(hs.Activation()), "no equivalent"),
        (models["gpt2"], relu[:2], r"\[2\] have none"),
        (models["gpt2"], [*relu[:2], transcoders(hs.ReLU(), skip=True)[2]], "all or no skips"),
        (models["gpt2"], transcoders(hs.ReLU(), "ln2.hook_normalized"), "read mlp.hook_in"),
        (
            models["gemma2"],
            transcoders(hs.ReLU(), target_hook="mlp.hook_out"),
            "predict hook_mlp_out",
        ),
        (processed, relu, "unprocessed"),
    ]:
        with pytest.raises(ValueError, match=message):
            hs.export_transcoders(model, saes, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_export_replaces_only_an_export_with_overwrite(model, transcoders, tmp_path):
    saes = transcoders(hs.ReLU())
    directory = hs.export_transcoders(model, saes, tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        hs.export_transcoders(model, saes, directory)
    hs.export_transcoders(model, saes, directory, overwrite=True)
    (directory / "config.yaml").write_text("model_kind: transcoder_set")
    with pytest.raises(FileExistsError, match="never replaced"):
        hs.export_transcoders(model, saes, directory, overwrite=True)

"""Saved graph files: SVG figures, overwriting, and the command line."""

import json
import re
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
import pytest

from hooked_sae.cli import main

RELEASED_PAGE_PREFIX = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="generator" content="hooked_sae graph">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""


def test_svg_of_pinned_view_has_pinned_nodes_and_all_their_edges(graph, tmp_path):
    ids = graph.nodes.query("kind == 'latent'")["influence"].nlargest(12).index.tolist()
    name = '<a & "b">: 100%, 日本'
    view = f"#pinned_only=1&pinned={','.join(map(str, ids))}&name={ids[0]}:{quote(name + chr(0))}"
    root = ElementTree.parse(graph.save(tmp_path / "a.svg", view=f"file:///a.html{view}"))
    drawn = graph.nodes.loc[[int(g.get("data-id")) for g in root.iterfind(".//*[@data-id]")]]
    assert set(drawn.query("kind == 'latent'").index) == set(ids)
    assert set(drawn.query("kind == 'token'")["position"]) == set(drawn.loc[ids, "position"])
    assert drawn.query("kind == 'logit'").index.tolist() == [
        graph.nodes.query("kind == 'logit'")["probability"].idxmax()
    ]
    weights = {
        (int(g.get("data-source")), int(g.get("data-target"))): float(g.get("data-weight"))
        for g in root.iterfind(".//*[@class='edge highlighted']")
    }
    edges = graph.edges.query("source in @ids and target in @ids")
    expected = edges.set_index(["source", "target"])["weight"].to_dict()
    assert expected and weights == pytest.approx(expected, rel=1e-3)
    assert {name, "transcoder error", "positive"} <= set(root.getroot().itertext())


def test_svg_edges_do_not_cross_other_latent_markers(graph, tmp_path):
    root = ElementTree.parse(graph.save(tmp_path / "a.svg"))
    circles = {
        node.get("data-id"): node.find("*[@class='marker']")
        for node in root.iterfind(".//*[@class='node latent']")
    }
    edges, t = root.findall(".//*[@class='edge']"), np.linspace(0, 1, 400)[:, None]
    assert len(circles) > 10 and len(edges) > 50
    basis = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    for edge in edges:
        curve = basis @ np.array(re.findall(r"[-\d.]+", edge[0].get("d")), float).reshape(4, 2)
        for node_id in circles.keys() - {edge.get("data-source"), edge.get("data-target")}:
            x, y, radius = (float(circles[node_id].get(name)) for name in ("cx", "cy", "r"))
            assert np.linalg.norm(curve - [x, y], axis=1).min() > radius


def test_save_raises_on_invalid_view(graph, tmp_path):
    invalid_parameters = ["pinned=99999", "nodes=-1", "group=0:token", "name=1:%E0", "unknown=1"]
    for name in ("a.svg", "a.html"):
        with pytest.raises(ValueError) as error:
            graph.save(tmp_path / name, view="#errors=0&" + "&".join(invalid_parameters))
        assert str(invalid_parameters) in str(error.value)
    with pytest.raises(ValueError, match=r"only to \.html and \.svg"):
        graph.save(tmp_path / "a.json", view="#nodes=3")
    with pytest.raises(TypeError, match="view must be"):
        graph.save(tmp_path / "a.svg", view=3)
    assert not list(tmp_path.iterdir())


def test_save_overwrites_released_page_and_own_svg_only(graph, tmp_path):
    (tmp_path / "a.html").write_bytes(RELEASED_PAGE_PREFIX.encode())
    assert b"Save SVG" in graph.save(tmp_path / "a.html").read_bytes()
    graph.save(tmp_path / "a.svg", view="nodes=1")
    assert b"Shown: 0 latents" in graph.save(tmp_path / "a.svg", view="nodes=0").read_bytes()
    (tmp_path / "b.svg").write_text('<?xml version="1.0" encoding="utf-8"?>\n<svg/>')
    with pytest.raises(FileExistsError):
        graph.save(tmp_path / "b.svg")


def test_graph_and_dashboard_do_not_overwrite_each_other(graph, features, tmp_path):
    graph_path, dashboard_path = (
        graph.save(tmp_path / "a.html"),
        features[0].dashboard(tmp_path / "b.html"),
    )
    graph.save(graph_path)
    for write, path in [(graph.save, dashboard_path), (features[0].dashboard, graph_path)]:
        with pytest.raises(FileExistsError):
            write(path)


def test_trace_command_reads_sweep_directory(folders, transcoders, texts, tmp_path, capsys):
    for layer, sae in enumerate(transcoders()):
        sae.save(tmp_path / "sweep" / str(layer))
    (tmp_path / "text.txt").write_text("\n".join(texts[:10]))
    command = ["trace", str(tmp_path / "sweep"), "--model", str(folders["llama"])]
    command += ["--prompt", "a cat", "--out", str(tmp_path / "a.json")]
    target_flags = ["--chat", "--target", " cat", "--target", " dog", "--max-latents", "20"]
    card_flags = ["--data", str(tmp_path / "text.txt"), "--out", str(tmp_path / "a.html")]
    card_flags += ["--out", str(tmp_path / "a.svg")]
    assert main(command + target_flags + card_flags) == 0
    stdout = capsys.readouterr().out
    assert "to ' cat' - ' dog'" in stdout and "20 latents" in stdout
    saved = json.loads((tmp_path / "a.json").read_text())
    assert saved["metadata"]["prompt"] == "user: a cat\n"
    assert str(tmp_path.parent) not in str(saved) + (tmp_path / "a.html").read_text("utf-8")
    assert "“ cat” vs “ dog”" in (tmp_path / "a.svg").read_text("utf-8")
    assert main([*command, "--tokens", "100"]) == 1
    assert "needs --data" in capsys.readouterr().err

"""The graph page in Chromium, against the graph's node and edge tables."""

import re

import pytest
from playwright.sync_api import expect
from support import make_token_ids

import hooked_sae as hs

MARKUP = '</script><img src=x>"$data'
PROMPT = "the cat sleeps near the red house and"

# Measures the rendered SVG, and returns a message per defect.
FIND_LAYOUT_DEFECTS = """() => {
  const defects = [], nodes = [...document.querySelectorAll("#plot .node")];
  const getBounds = (element) => element.getBoundingClientRect();
  const markers = nodes.map((node) => [node.dataset.id, getBounds(node.querySelector(".marker"))]);
  const getDistance = (point, box) => (
    Math.hypot(point.x - box.x - box.width / 2, point.y - box.y - box.height / 2)
  );
  const getIdsNear = (point, radius) => (
    markers.filter(([, box]) => getDistance(point, box) < radius).map(([id]) => id).join()
  );
  for (const edge of document.querySelectorAll("#plot .edge")) {
    const { source, target } = edge.dataset, [path, arrow] = edge.children;
    const matrix = path.getScreenCTM(), radius = 7 * matrix.a;
    const start = path.getPointAtLength(0).matrixTransform(matrix);
    const tip = arrow.points[0].matrixTransform(matrix);
    if (getIdsNear(start, radius) !== source || getIdsNear(tip, radius) !== target) {
      defects.push(`edge ${source} -> ${target} is detached`);
    }
  }
  const plot = getBounds(document.querySelector("#plot svg"));
  const parts = nodes.flatMap((node) => (
    [...node.querySelectorAll(".marker, text")].map((part) => [node.dataset.id, getBounds(part)])
  ));
  for (const [id, a] of parts) {
    if (a.left < plot.left || a.right > plot.right) defects.push(`${id} is clipped`);
    for (const [otherId, b] of parts) {
      const overlaps = a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
      if (id < otherId && overlaps) defects.push(`${id} overlaps ${otherId}`);
    }
  }
  if (document.documentElement.scrollWidth > innerWidth) defects.push("the page overflows");
  return defects;
}"""


@pytest.fixture(scope="module")
def card_graph(model, features):
    return hs.trace(model, features, PROMPT)


@pytest.fixture(scope="module")
def url(card_graph, tmp_path_factory):
    return card_graph.save(tmp_path_factory.mktemp("page") / "graph.html").as_uri()


@pytest.fixture(params=[400, 800, 1280])
def sized_page(page, url, request):
    page.set_viewport_size({"width": request.param, "height": 800})
    open_page(page, url)
    return page


def open_page(page, url):
    page.goto(url)
    page.wait_for_selector(".node")


def get_ids(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(e => Number(e.dataset.id))")


def click_node(page, node_id, **options):
    page.locator(f'.node[data-id="{node_id}"] .marker').click(**options)


def fill_field(page, selector, text):
    page.fill(selector, text)
    page.press(selector, "Enter")


def read_percent(text):
    return float(re.search(r"([\d.]+)%", text)[1]) / 100


def check_summary(page, nodes):
    """Assert that the summary describes the nodes and edges on screen."""
    drawn, text = nodes.loc[get_ids(page, ".node:not(.logit)")], page.inner_text("#count")
    for kind in ("latent", "error", "token"):
        assert re.search(rf"\b{(drawn['kind'] == kind).sum()} {kind}", text)
    total = nodes.query("kind != 'logit'")["influence"].sum()
    assert read_percent(text) == pytest.approx(drawn["influence"].sum() / total, abs=0.0051)
    assert f" {page.locator('.edge').count()} of " in text


def check_edge_lists(page, graph, node_id):
    """Assert that both lists are sorted, distinct, and sum to all edges of `node_id` in `graph`."""
    for name, near, far in [("inputs", "target", "source"), ("outputs", "source", "target")]:
        weights = graph.edges[graph.edges[near] == node_id].set_index(far)["weight"]
        if weights.empty:
            assert "None" in page.inner_text(f"#{name}")
            continue
        ids = get_ids(page, f"#{name} button")
        rows = page.eval_on_selector_all(
            f"#{name} .row", "rows => rows.map(r => [...r.children].map(c => c.textContent))"
        )
        values = [float(row[-1].replace("\N{MINUS SIGN}", "-")) for row in rows]
        expected, remainder = weights[ids].tolist(), weights.drop(ids)
        if len(remainder):
            assert rows[-1][0].startswith(f"{len(remainder)} other edge")
            expected.append(remainder.sum())
        assert values == pytest.approx(expected, abs=0.0051) and all(values)
        assert values[: len(ids)] == sorted(values[: len(ids)], key=abs, reverse=True)
        assert len({tuple(row[:-1]) for row in rows}) == len(rows)
        if name == "inputs":
            is_error = graph.nodes.loc[weights.index, "kind"] == "error"
            fraction = weights[is_error].abs().sum() / weights.abs().sum()
            heading = page.inner_text("#inputs .hs-heading")
            assert read_percent(heading) == pytest.approx(fraction, abs=0.0051)


def test_layout_legend_lists_and_keyboard(sized_page, card_graph):
    page, nodes = sized_page, card_graph.nodes
    assert PROMPT in page.title() and PROMPT in page.inner_text("h1")
    expect(page.locator("#legend")).to_be_in_viewport(ratio=0.99)
    for label in ("token", "latent", "error", "group", "pinned", "positive", "negative"):
        assert label in page.inner_text("#legend")
    assert page.evaluate(FIND_LAYOUT_DEFECTS) == []
    logit_tops = page.eval_on_selector_all(".logit .marker", "all => all.map(e => e.getBBox().y)")
    assert len(logit_tops) == 10 and len(set(logit_tops)) == 1
    axis, plot = (page.locator(selector).bounding_box() for selector in ("#axis", "#plot"))
    assert axis["x"] + axis["width"] <= plot["x"]
    logit_id = nodes["probability"].idxmax()
    check_edge_lists(page, card_graph, logit_id)

    def press_key(key):
        page.keyboard.press(key)
        return get_ids(page, ":focus")[0]

    page.focus("#export")
    assert press_key("Tab") == logit_id
    expect(page.locator(":focus")).to_be_in_viewport(ratio=0.99)
    visible_ids = get_ids(page, ".node")
    inputs = card_graph.edges.query(f"target == {logit_id} and source in {visible_ids}")
    source_id = inputs.set_index("source")["weight"].abs().idxmax()
    assert press_key("ArrowDown") == source_id
    output_ids = page.eval_on_selector_all(
        f'.edge[data-source="{source_id}"]', "all => all.map(e => Number(e.dataset.target))"
    )
    assert (
        press_key("ArrowRight")
        == visible_ids[(visible_ids.index(source_id) + 1) % len(visible_ids)]
    )
    assert press_key("ArrowLeft") == press_key("p") == source_id
    assert get_ids(page, ".pinned") == [source_id]
    assert press_key("Enter") == get_ids(page, ".lists button")[0]
    assert press_key("Escape") == source_id
    assert press_key("ArrowUp") in output_ids

    latent_id = nodes.query("kind == 'latent' and layer == 1")["influence"].idxmax()
    click_node(page, latent_id)
    expect(page.locator("#examples summary").first).to_be_in_viewport(ratio=0.99)
    assert page.inner_text("#card .hs-title b") == f"Latent {nodes['latent'][latent_id]}"
    check_edge_lists(page, card_graph, latent_id)
    page.emulate_media(media="print")
    assert page.evaluate(FIND_LAYOUT_DEFECTS) == []


def test_controls_history_groups_and_export(sized_page, card_graph, tmp_path):
    page, nodes = sized_page, card_graph.nodes
    influence = nodes.query("kind in ('latent', 'error')")["influence"]
    latent_ids = nodes.query("kind == 'latent'")["influence"].nlargest(5).index.tolist()
    assert set(get_ids(page, ".latent, .error")) == set(influence.nlargest(30).index)
    for node_count in (0, 1, 5):
        page.fill("#slider", str(node_count))
        assert set(get_ids(page, ".latent, .error")) == set(influence.nlargest(node_count).index)
        check_summary(page, nodes)
    page.uncheck("#errors")
    assert set(get_ids(page, ".latent, .error")) == set(latent_ids)
    check_summary(page, nodes)
    page.go_back()
    expect(page.locator("#errors")).to_be_checked()
    assert set(get_ids(page, ".latent, .error")) == set(influence.nlargest(5).index)
    page.go_forward()
    expect(page.locator("#errors")).not_to_be_checked()

    named_id, *member_ids = latent_ids[:3]
    click_node(page, named_id)
    page.click("#pin")
    page.fill("#name", MARKUP)  # The next click commits it.
    for member_id in member_ids:
        click_node(page, member_id)
        fill_field(page, "#group", "a&b, c:d")
    expect(page.locator(".group text")).to_have_text("a&b, c:d (2)")
    page.check("#pinned-only")
    page.locator(".group .marker").click()
    logit_id = nodes["probability"].idxmax()
    expected = card_graph.edges.query(f"target == {logit_id} and source in {member_ids}")["weight"]
    edge = page.locator(f'.edge[data-source^="group"][data-target="{logit_id}"]')
    assert float(edge.get_attribute("data-weight")) == pytest.approx(expected.sum(), rel=2e-3)
    assert get_ids(page, "#members button") == member_ids
    assert page.evaluate(FIND_LAYOUT_DEFECTS) == []

    markup = page.inner_html("#plot")
    page.reload()
    expect(page.locator(".latent text")).to_have_text(MARKUP)
    assert page.inner_html("#plot") == markup
    assert page.is_checked("#pinned-only") and page.input_value("#slider") == "5"
    with page.expect_download() as download:
        page.click("#export")
    saved_path = card_graph.save(tmp_path / "graph.svg", view=page.url)
    assert download.value.path().read_bytes() == saved_path.read_bytes()
    page.click("#ungroup")
    expect(page.locator(".group")).to_have_count(0)


def test_notebook_iframe_runs_escapes_markup_and_exports(page, model, features, monkeypatch):
    monkeypatch.setattr(features[2], "labels", dict.fromkeys(range(96), MARKUP))
    page.set_content(hs.trace(model, features, MARKUP)._repr_html_())
    frame, history_length = page.frame_locator("iframe"), page.evaluate("history.length")
    frame.locator(".node.latent", has_text=MARKUP).first.locator(".marker").click()
    expect(frame.locator(".hs-title bdi")).to_have_text(MARKUP)
    expect(frame.locator("h1")).to_contain_text(MARKUP)
    tokens = frame.locator(".node.token text").all_text_contents()
    assert "".join(tokens).replace("␣", " ") == f"<end>{MARKUP}"
    expect(frame.locator("img")).to_have_count(0)
    frame.locator("#name").fill("renamed")
    frame.locator("#name").press("Tab")
    expect(frame.locator("#link")).to_have_value(re.compile(r"name=\d+:renamed"))
    expect(frame.locator("#group")).to_be_focused()
    with page.expect_download() as download:
        frame.locator("#export").click()
    assert b">renamed<" in download.value.path().read_bytes()
    assert page.evaluate("history.length") == history_length


def test_pruned_page_without_features_reports_unpruned_totals(page, graph, tmp_path):
    pruned = graph.prune(0.7, 0.9).prune(0.6)
    latent_id = pruned.nodes.query("kind == 'latent' and layer == 1")["influence"].idxmax()
    url = pruned.save(tmp_path / "graph.html", view=f"#selected={latent_id}").as_uri()
    open_page(page, url)
    expect(page.locator(".promotes bdi")).to_have_count(8)
    check_edge_lists(page, graph, latent_id)
    check_summary(page, graph.nodes)
    page.goto(f"{url}#nodes=2&pinned=99999")
    expect(page.locator("#notice")).to_contain_text("pinned=99999")
    click_node(page, 1, modifiers=["Shift"])
    assert get_ids(page, ".pinned") == [1] and len(get_ids(page, ".latent, .error")) == 2


def test_page_of_100_tokens_and_logit_pair(page, folders, device, transcoders, tmp_path):
    overrides = {"max_position_embeddings": 128}
    model = hs.load_model(folders["llama"], device, hf_config_overrides=overrides)
    token_ids = make_token_ids(2, 100)[1]
    graph = hs.trace(model, transcoders(), token_ids, (" cat", " dog"), max_latents=16)
    open_page(page, graph.save(tmp_path / "graph.html").as_uri())
    assert page.locator(".node.token").count() == 100
    expect(page.locator(".logit text").first).to_have_text("“ cat” vs “ dog”")
    check_edge_lists(page, graph, graph.nodes.index[-1])
    for width in (400, 800, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.reload()
        expect(page.locator(".logit")).to_be_in_viewport(ratio=0.99)
        assert page.evaluate(FIND_LAYOUT_DEFECTS) == []

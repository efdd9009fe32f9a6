import base64
import gzip
import json
import re
from urllib.parse import quote_plus

import pandas as pd
import pytest
import transformers
from playwright.sync_api import expect
from support import make_corpus, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.analysis.features.feature import ModelLabel
from hooked_sae.analysis.pages import card

# Each fits in one example's window, even at one token per byte.
SPECIAL_TEXTS = [
    "</script><u>",
    "<img src=x>",
    "--><u>&amp;",
    "🙂 👩‍🔬",
    "שלום",
    "a\nb\u202ec",
    "$data $x",
]
FIRST_RELEASE_SIGNATURE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" \
content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-"""
WIDTHS = (400, 800, 1280)
DEAD_LATENT, DENSE_LATENT = 11, 12
CHINESE_TEXT = "这是一段很长的中文，每个字都有三个字节。" * 3  # noqa: RUF001
HTML_LABEL = '</script><img src=x onerror="document.title=1">'


def make_page_corpus(texts):
    return texts[:40] + SPECIAL_TEXTS * 3 + [CHINESE_TEXT, "a  b   c    d"]


@pytest.fixture(scope="module")
def features(model, texts):
    sae = make_random_sae(hs.TopK(8), d_sae=300)
    sae.b_enc.data[DEAD_LATENT], sae.b_enc.data[DENSE_LATENT] = -1e3, 3
    features = hs.Features(model, sae, make_page_corpus(texts))
    features.labels |= {7: HTML_LABEL, 290: "Zebra stripes"}
    features.model_labels |= {8: ModelLabel(HTML_LABEL, 0.75, 0.5, 16), 290: ModelLabel("okapi")}
    features.labels |= {
        200: "indicates a long location",
        201: "a very long label that finally mentions Monday",
    }
    features.model_labels[9] = ModelLabel(unparsed=1)
    return features


@pytest.fixture(scope="module")
def url(features, tmp_path_factory):
    return features.dashboard(tmp_path_factory.mktemp("page") / "new" / "sae.html").as_uri()


@pytest.fixture
def page(browser, url):
    """Fail the test on any console message, script error or request for another URL."""
    page, errors = browser.new_page(offline=True), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda r: r.url.split("#")[0] == url or errors.append(r.url))
    yield page
    page.close()
    assert errors == []


@pytest.fixture(params=[400, 1280])
def sized_page(page, request):
    page.set_viewport_size({"width": request.param, "height": 720})
    return page


def expect_card(page, latent):
    expect(page.locator(".hs-title b")).to_have_text(f"Latent {latent}")


def assert_no_horizontal_overflow(page):
    assert page.locator("html, main").evaluate_all(
        "nodes => nodes.every(e => e.scrollWidth <= e.clientWidth)"
    )


def submit_search(page, text):
    page.fill("#search", text)
    page.wait_for_url(lambda url: f"q={quote_plus(text)}" in url)


def get_listed_latents(page):
    return [int(text) for text in page.locator("#rows a > :first-child").all_inner_texts()]


def test_dashboard_searches_sorts_and_opens_cards(page, url, features):
    page.goto(f"{url}#299")
    title, table = page.locator(".hs-title b"), features.table()
    expect(title).to_have_text("Latent 299")
    assert get_listed_latents(page)[-1] == 299 and len(get_listed_latents(page)) < 40

    for column, ascending in [("max", False), ("density", False), ("density", True)]:
        page.get_by_role("button", name=column).click()
        assert table[column][get_listed_latents(page)[:9]].tolist() == pytest.approx(
            table[column].sort_values(ascending=ascending)[:9].tolist(), rel=1e-3
        )

    page.fill("#search", "ZEBRA")
    expect(page.locator("#count")).to_have_text("1 of 300 latents")
    page.click("#rows a")
    expect(title).to_have_text("Latent 290")
    page.click(".hs-card a")
    expect(title).to_have_text(f"Latent {features[290].neighbours[0][0]}")
    page.go_back()
    expect(title).to_have_text("Latent 290")

    page.fill("#search", "river")
    matches = {
        f.index
        for f in features
        if any("river" in token for token in dict(f.promoted))
        or any("river" in e.text for e in f.examples)
    }
    expect(page.locator("#count")).to_have_text(f"{len(matches)} of 300 latents")
    assert matches >= set(get_listed_latents(page)) and len(matches) > 1
    first, second = get_listed_latents(page)[:2]
    for key, latent in (("Enter", first), ("ArrowDown", second)):
        page.press("#search", key)
        expect(title).to_have_text(f"Latent {latent}")

    page.goto(f"{url}#300")
    expect(page.locator("#card")).to_have_text("There is no latent 300.")


@pytest.mark.parametrize("text", SPECIAL_TEXTS, ids=ascii)
def test_corpus_text_is_escaped(page, url, features, text):
    feature = next(f for f in features if any(text in example.text for example in f.top))
    expected = text.replace("\n", "↵").replace("\u202e", "\\u202e")
    page.goto(f"{url}#{feature.index}")
    expect(page.locator(".hs-card")).to_contain_text(expected)
    assert page.locator("u, img").count() == 0 and page.locator("script").count() == 1


def test_labels_are_escaped_in_dashboard_and_notebook(page, url, features):
    page.goto(f"{url}#7")
    expect(page.locator(".hs-title bdi")).to_have_text(HTML_LABEL)
    expect(page.locator("#rows .label")).to_have_text([HTML_LABEL, HTML_LABEL])
    page.click("#row-8")
    scores = "model-labelled · detection 0.75, fuzzing 0.50, on 16 texts"
    expect(page.locator(".hs-model-label")).to_have_text(f"{HTML_LABEL} {scores}")
    assert page.locator("img").count() == 0
    page.goto("about:blank")
    page.set_content(features[7]._repr_html_())
    expect(page.locator(".hs-title bdi")).to_have_text(HTML_LABEL)
    assert page.locator("img, script").count() == 0
    top = features[7].top[0]
    expect(page.locator(".hs-line b mark").first).to_have_attribute(
        "title", f"{top.activation:.3g}"
    )


def test_both_themes_have_contrast(page, url):
    page.goto(url)
    read_red_channels = (
        "e => ['color', 'backgroundColor'].map(k => +getComputedStyle(e)[k].match(/\\d+/)[0])"
    )
    for scheme, sign in (("light", 1), ("dark", -1)):
        page.emulate_media(color_scheme=scheme)
        foreground, background = page.locator("body").evaluate(read_red_channels)
        assert sign * (background - foreground) > 180


COUNT_CLIPPED_SCRIPT = """parts => parts.filter(part => {
    const range = document.createRange(), line = part.closest(".hs-line > span");
    range.selectNodeContents(part);
    const box = line.getBoundingClientRect(), text = range.getBoundingClientRect();
    return text.width && (text.left < box.left - 1 || text.right > box.right + 1);
}).length"""


def test_expanded_examples_are_not_clipped(sized_page, url):
    sized_page.goto(f"{url}#{DENSE_LATENT}")
    expect_card(sized_page, DENSE_LATENT)
    # A large font makes the short example texts overflow.
    sized_page.add_style_tag(content=".hs-line > span { font-size: 24px }")
    segments, is_wide = (
        sized_page.locator(".hs-line > span > *"),
        sized_page.viewport_size["width"] > 900,
    )
    assert sized_page.locator(".hs-line b").evaluate_all(COUNT_CLIPPED_SCRIPT) == 0
    assert (segments.evaluate_all(COUNT_CLIPPED_SCRIPT) > 0) == is_wide
    if is_wide:
        sized_page.locator(".hs-line").first.click()
        expect(sized_page.locator("details[open]")).to_have_count(1)
        sized_page.locator("details").evaluate_all("nodes => nodes.forEach(e => e.open = true)")
    assert segments.evaluate_all(COUNT_CLIPPED_SCRIPT) == 0
    assert_no_horizontal_overflow(sized_page)


def test_keyboard_navigates_list_and_card(sized_page, url, features):
    sized_page.goto(f"{url}#20")
    expect_card(sized_page, 20)
    history_length = sized_page.evaluate("history.length")
    sized_page.focus("#search")
    for _ in range(6):
        sized_page.keyboard.press("Tab")
    expect(sized_page.locator("#list")).to_be_focused()
    for _ in range(3):
        sized_page.keyboard.press("ArrowDown")
    expect_card(sized_page, 23)
    sized_page.wait_for_url(f"{url}#23")
    assert sized_page.evaluate("history.length") == history_length
    for key in ("Tab", "Enter"):
        sized_page.press("#list", key)
        expect(sized_page.locator("#card")).to_be_focused()
    for key in ("ArrowDown", "Tab", "Enter"):
        sized_page.keyboard.press(key)
    expect_card(sized_page, features[23].neighbours[0][0])
    expect(sized_page.locator("#card")).to_be_focused()


def test_back_and_reload_restore_view(sized_page, url, features):
    sized_page.goto(url)
    submit_search(sized_page, "e")
    sized_page.get_by_role("button", name="Density").click()
    sized_page.locator("#list").evaluate("list => list.scrollTop = 28 * 60")
    expect(sized_page.locator("#rows")).to_have_css("padding-top", f"{28 * 60}px")
    before = get_listed_latents(sized_page)
    sized_page.locator("#rows a").nth(1).click()
    expect_card(sized_page, before[1])
    unlisted_latent = next(n for n, _ in features[before[1]].neighbours if n not in before)
    sized_page.click(f'.hs-card a[href^="#{unlisted_latent}&"]')
    expect_card(sized_page, unlisted_latent)
    for navigate in (sized_page.go_back, sized_page.reload):
        navigate()
        expect_card(sized_page, before[1])
        expect(sized_page.locator("#search")).to_have_value("e")
        assert get_listed_latents(sized_page) == before


def test_search_by_index_works_under_any_sort(sized_page, url):
    sized_page.goto(url)
    for _ in range(3):
        sized_page.get_by_role("button", name="Density").click()
    assert get_listed_latents(sized_page)[:3] == [0, 1, 2]
    sized_page.get_by_role("button", name="Density").click()
    for text, latent in [("2", 2), ("#123", 123), ("Latent 45", 45)]:
        sized_page.fill("#search", text)
        sized_page.press("#search", "Enter")
        expect_card(sized_page, latent)
    sized_page.goto(f"{url}#12x")
    expect(sized_page.locator("#card")).to_have_text("There is no latent 12x.")


def test_search_ranks_specific_latents_first_with_reason(page, url, features):
    def open_row(latent):
        page.goto(f"{url}#{latent}&q={quote_plus(word)}")
        expect_card(page, latent)
        return page.locator(f"#row-{latent}")

    def get_highlighted_text(feature):
        return "".join(t for e in feature.examples for t, value in e.get_spans()[0] if value)

    word = "river"
    page.goto(url)
    submit_search(page, word)
    first = features[get_listed_latents(page)[0]]
    others = [f for f in features if f" {word}" in f.fires_on]
    assert first.fires_on[0].strip() == word and first.max < max(f.max for f in others)
    assert first.density < max(f.density for f in others) / 5
    remaining = [f for f in features if word not in "".join(f.fires_on)]
    sampled = next(f for f in remaining if word in get_highlighted_text(f))
    expect(open_row(sampled.index)).to_contain_text(f"also on{word}")
    word = max(dict(features[DEAD_LATENT].promoted), key=lambda token: len(token) * token.isascii())
    expect(open_row(DEAD_LATENT)).to_contain_text(f"promotes{word}")
    # A word of many tokens, of which only some are highlighted.
    word = "script"
    partial_match = next(
        f
        for f in features
        if any(e.text == "</script><u>" and e.pieces[e.index] in "cript" for e in f.top)
    )
    expect(open_row(partial_match.index)).to_contain_text(f"also on{word}")


def test_list_numbers_match_cards(sized_page, url):
    sized_page.goto(f"{url}#0")
    expect_card(sized_page, 0)
    rows = sized_page.evaluate("unpackJson('index').then(index => index.latents)")
    cards = sized_page.evaluate(
        "Promise.all([0, 1, 2].map(n => unpackJson(`cards-${n}`))).then(b => b.flat())"
    )
    for row, html in zip(rows, cards, strict=True):
        assert f"fires on {row[2]} of" in html and f"max {row[3]}<" in html
    density, maximum = sized_page.locator("#row-0 > span").all_inner_texts()[1:3]
    expect(sized_page.locator(".hs-title")).to_contain_text(
        re.compile(f"{density} of .* {maximum}$")
    )


def test_spaces_are_visible_and_partial_characters_are_trimmed(sized_page, url, features):
    truncated_examples = [
        (f, e)
        for f in features
        for e in f.top
        if "\ufffd" in e.pieces[0] + e.pieces[-1]
        and "\ufffd" not in e.get_spans()[0][e.get_spans()[1]][0]
    ]
    assert len(truncated_examples) > 10
    for _, example in truncated_examples:
        assert "\ufffd" not in card._render_example(example, 1, "")
    space_feature = next(f for f in features if " " in f.fires_on)
    sized_page.goto(f"{url}#{space_feature.index}")
    expect(sized_page.locator(f"#row-{space_feature.index}")).to_contain_text("␣")
    assert "␣" in sized_page.locator(".hs-line b").all_inner_texts()
    submit_search(sized_page, " ")
    assert " " in features[get_listed_latents(sized_page)[0]].fires_on


def test_new_card_resets_scroll_position(sized_page, url):
    sized_page.set_viewport_size(sized_page.viewport_size | {"height": 500})
    sized_page.goto(f"{url}#{DENSE_LATENT}")
    expect_card(sized_page, DENSE_LATENT)
    assert (
        sized_page.locator("#card").evaluate("card => (card.scrollTop = 150, card.scrollTop)")
        == 150
    )
    sized_page.press("#list", "ArrowDown")
    expect_card(sized_page, DENSE_LATENT + 1)
    assert sized_page.locator("#card").evaluate("card => card.scrollTop") == 0


def test_dead_latent_renders_without_examples(sized_page, url):
    sized_page.goto(f"{url}#{DEAD_LATENT}")
    expect(sized_page.locator(".hs-card")).to_contain_text("This latent never fired.")
    assert sized_page.locator(f"#row-{DEAD_LATENT} > span").all_inner_texts() == [
        str(DEAD_LATENT),
        "0%",
        "0",
        "",
    ]


def test_overview_links_to_density_bins(sized_page, url, features):
    density = features.table()["density"]
    sized_page.goto(url)
    expect(sized_page.locator(".hs-title b")).to_have_text("Overview")
    expect(sized_page.locator(".hs-card > dl")).to_contain_text(
        "(L0)8.0Your labels4Model-labelled2"
    )
    counts = [int(text) for text in sized_page.locator(".hs-bar i").all_inner_texts()]
    assert sum(counts) == 300 and counts[-1] == (density > 0.1).sum()
    sized_page.get_by_role("link", name="Never fired").click()
    expect(sized_page.locator("#count")).to_have_text(f"{(density == 0).sum()} of 300 latents")
    expect(sized_page.locator("#density")).to_have_value("never")
    assert (density[get_listed_latents(sized_page)] == 0).all()
    sized_page.locator("#rows a").first.click()
    expect(sized_page.locator(".hs-card")).to_contain_text("This latent never fired.")
    sized_page.click("#home")
    expect(sized_page.locator(".hs-title b")).to_have_text("Overview")
    assert_no_horizontal_overflow(sized_page)


def test_filters_combine_and_persist_in_url(sized_page, url, features):
    sized_page.goto(url)
    for choice, latents in [
        ("own", [7, 200, 201, 290]),
        ("model", [8, 290]),
        ("any", [7, 8, 200, 201, 290]),
    ]:
        sized_page.select_option("#labels", choice)
        sized_page.wait_for_url(f"{url}#&labels={choice}")
        assert get_listed_latents(sized_page) == latents
    submit_search(sized_page, "okapi")
    sized_page.reload()
    expect(sized_page.locator("#rows")).to_contain_text("model:okapi·Zebra stripes")
    sized_page.goto(f"{url}#&labels=none&density=1-10")
    table = features.table().query("label == '' and 0.01 < density <= 0.1")
    expect(sized_page.locator("#count")).to_have_text(f"{len(table)} of 300 latents")
    sized_page.goto(f"{url}#&labels=constructor&density=x")
    expect(sized_page.locator("#count")).to_have_text("300 of 300 latents")


def test_phrase_search_counts_matching_examples(page, url, features):
    phrase = "red cat"
    counts = {
        f.index: len({(e.row, e.position) for e in f.examples if phrase in e.text})
        for f in features
    }
    page.goto(f"{url}#&q={quote_plus(phrase.upper())}")
    match_count = sum(count > 0 for count in counts.values())
    expect(page.locator("#count")).to_have_text(f"{match_count} of 300 latents")
    assert 1 < match_count < 300
    for latent in get_listed_latents(page)[:3]:
        expect(page.locator(f"#row-{latent}")).to_contain_text(f"in {counts[latent]} example")


def test_card_shows_neighbour_summaries_and_guide(sized_page, url, features):
    sized_page.goto(f"{url}#20")
    expect_card(sized_page, 20)
    summaries = sized_page.locator(".hs-summary").all_text_contents()
    for summary, (latent, _) in zip(summaries, features[20].neighbours, strict=True):
        assert (
            card.replace_controls(card.replace_blank([*features[latent].fires_on, "never"][0]))
            in summary
        )
    sized_page.get_by_text("What these figures mean").click()
    expect(sized_page.get_by_text("The fraction of the tokens read")).to_be_visible()


def test_dashboard_overwrites_only_dashboards(features, tmp_path):
    path = tmp_path / "page.html"
    for content in ('{"text": "a corpus"}', "<!doctype html><title>Unrelated</title>", ""):
        path.write_text(content)
        with pytest.raises(FileExistsError, match="never replaced"):
            features.dashboard(path)
        assert path.read_text() == content
    path.write_text(FIRST_RELEASE_SIGNATURE)
    features.dashboard(path)
    assert "cards-0" in features.dashboard(path).read_text("utf-8")
    assert list(tmp_path.iterdir()) == [path]


def test_crosscoder_dashboard_filters_by_exclusive_source(browser, pair, crossed, texts, tmp_path):
    features = hs.Features(pair, crossed.sae, texts[:10])
    table = pd.DataFrame({"only_in": pd.array([1, 0, 1] + [None] * 125)})
    with pytest.raises(ValueError, match="all 128 latents"):
        features.dashboard(tmp_path / "page.html", diff=table.dropna())
    with browser.new_page() as page:
        page.goto(features.dashboard(tmp_path / "page.html", diff=table).as_uri())
        expect(page.locator("#count")).to_have_text("128 of 128 latents")
        sources = hs.evaluate(pair, crossed.sae, texts[:10], progress=False).sources
        metrics = [getattr(s, key) for s in sources for key in ("delta_ce", "ce_recovered", "fvu")]
        expect(page.locator("td b")).to_have_text([f"{value:.3f}" for value in metrics])
        for width in WIDTHS:
            page.set_viewport_size({"width": width, "height": 720})
            for fragment, site_selector in (("#0", ".hs-heading"), ("#", "td")):
                page.goto(page.url.split("#")[0] + fragment)
                for source in sources:
                    expect(page.locator(site_selector, has_text=source.name)).to_be_visible()
                assert_no_horizontal_overflow(page)
        for choice, count in [("1", 2), ("0", 1), ("both", 125)]:
            page.select_option("#source", choice)
            expect(page.locator("#count")).to_have_text(f"{count} of 128 latents")


@pytest.fixture(scope="module", params=WIDTHS)
def shared_page(browser, url, request):
    """One page per width. Tests navigate by fragment, which does not reload it."""
    viewport, errors = {"width": request.param, "height": 720}, []
    with browser.new_context(viewport=viewport, has_touch=True, offline=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{url}#0")
        expect_card(page, 0)
        yield page
    assert errors == []


def open_view(page, latent, options=""):
    """Open the card of `latent`, or the overview for "", and wait until it has been rendered."""
    page.evaluate(
        """hash => new Promise(resolve => {
            new MutationObserver(resolve).observe(getElement("card"), { childList: true });
            history.pushState(null, "", hash);
            dispatchEvent(new PopStateEvent("popstate"));
        })""",
        f"#{latent}{options}",
    )


def test_links_preserve_view(shared_page, url):
    page, options = shared_page, "&q=e&sort=-max&labels=none"
    open_view(page, 20)
    submit_search(page, "e")
    page.click("[data-key=max]")
    page.select_option("#labels", "none")
    page.wait_for_url(f"{url}#20{options}")
    links = page.locator("#rows a, #card a, #home").evaluate_all("links => links.map(a => a.hash)")
    assert len(links) > 12 and {link.lstrip("#0123456789") for link in links} == {options}
    latent = get_listed_latents(page)[1]
    with page.context.expect_page() as opened:
        page.click(f"#row-{latent}", modifiers=["ControlOrMeta"])
    with opened.value as new_page:
        new_page.wait_for_selector(".hs-card")
        expect_card(new_page, latent)
        expect(new_page.locator("#count")).to_have_text(page.inner_text("#count"))
        assert get_listed_latents(new_page)[:3] == get_listed_latents(page)[:3]


@pytest.fixture(scope="module")
def report(model, features, texts):
    return hs.evaluate(model, features.sae, make_page_corpus(texts), tokens=4096, progress=False)


def test_overview_shows_quality_and_density_extremes(shared_page, features, report):
    page, density = shared_page, features.table().query("density > 0")["density"]
    open_view(page, "")
    metrics = [f"{value:.3f}" for value in (report.delta_ce, report.ce_recovered, report.fvu)]
    expect(page.locator(".hs-metrics b")).to_have_text(metrics)
    expect(page.locator(".hs-metrics b").first).to_be_in_viewport()
    assert_no_horizontal_overflow(page)
    extremes = [int(text) for text in page.locator(".hs-rank a").all_inner_texts()]
    assert density[extremes].tolist() == [*density.nlargest(5), *density.nsmallest(5)]
    for index, expected in enumerate((density.max(), density.min())):
        page.get_by_role("link", name="list all").nth(index).click()
        assert density[get_listed_latents(page)[0]] == expected


def test_keyboard_follows_visible_rows(shared_page):
    page, order = shared_page, list(range(299, -1, -1))
    open_view(page, 20)
    for _ in range(2):
        page.click("[data-key=id]")
    page_size = page.evaluate("Math.floor(getElement('list').clientHeight / 28)")
    for key, index in [
        ("ArrowDown", 0),
        ("ArrowDown", 1),
        ("PageDown", 1 + page_size),
        ("PageUp", 1),
        ("End", 299),
        ("ArrowUp", 298),
        ("Home", 0),
    ]:
        page.keyboard.press(key)
        expect_card(page, order[index])
        expect(page.locator("[aria-selected=true]")).to_be_in_viewport(ratio=0.9)
    submit_search(page, "river")
    first = get_listed_latents(page)[0]
    page.keyboard.press("Home")
    assert page.evaluate("getElement('search').selectionStart") == 0
    page.keyboard.press("ArrowDown")
    expect_card(page, first)


def test_search_by_index_ignores_filters(shared_page):
    open_view(shared_page, "", "&density=never&labels=own")
    shared_page.fill("#search", "100")
    shared_page.keyboard.press("Enter")
    expect_card(shared_page, 100)


def test_back_restores_overview_and_card_scroll(shared_page, features):
    page = shared_page
    open_view(page, "")
    page.get_by_role("link", name="Never fired").click()
    expect(page.locator("#density")).to_have_value("never")
    page.go_back()
    expect(page.locator("#count")).to_have_text("300 of 300 latents")
    open_view(page, DENSE_LATENT)
    page.add_style_tag(content=".hs-card { min-height: 1500px }")
    page.locator(".hs-line").first.click()
    page.locator(".hs-card a").first.evaluate("a => (getElement('card').scrollTop = 90, a.click())")
    expect_card(page, features[DENSE_LATENT].neighbours[0][0])
    page.go_back()
    expect_card(page, DENSE_LATENT)
    expect(page.locator("#card")).to_have_js_property("scrollTop", 90)
    expect(page.locator("details[open]")).to_have_count(1)


def test_short_window_shows_several_rows(shared_page):
    page, viewport = shared_page, shared_page.viewport_size
    open_view(page, 8)
    page.set_viewport_size(viewport | {"height": 400})
    heights = [page.locator(pane).bounding_box()["height"] for pane in ("#list", "#card")]
    expect(page.locator("#list")).to_be_in_viewport(ratio=1)
    expect(page.locator(".hs-model-label")).to_contain_text("detection 0.75, fuzzing 0.50")
    assert_no_horizontal_overflow(page)
    page.set_viewport_size(viewport)
    assert heights[0] >= 5 * 28 and heights[1] >= 280


def test_touch_and_keyboard_reveal_activations(shared_page, features):
    page = shared_page
    open_view(page, DENSE_LATENT)
    read_values = "marks => marks.map(mark => getComputedStyle(mark, '::after').content)"
    examples = features[DENSE_LATENT].examples
    indices = [index for index, example in enumerate(examples) if example.text.isascii()]
    actions = (lambda line: line.tap(), lambda line: line.press("Enter"))
    for index, expand in zip(indices[:2], actions, strict=True):
        line = page.locator(".hs-line").nth(index)
        assert set(line.locator("mark").evaluate_all(read_values)) == {"none"}
        expand(line)
        spans = examples[index].get_spans()[0]
        expected = [f'"{value:.3g}"' for _, value in spans if value]
        assert line.locator("mark").evaluate_all(read_values) == expected and len(expected) > 1


READ_FIRST_MATCH_SCRIPT = """() => {
    const [range] = CSS.highlights.get("match"), box = range.getClientRects()[0];
    const topmost = document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2);
    return [range.toString(), !!topmost?.closest("#card") && range.intersectsNode(topmost)];
}"""


def test_search_ranks_exact_tokens_first_and_reveals_match(shared_page, features):
    page = shared_page
    open_view(page, "")
    for query, token in (("cat", "cat"), ("\\n", "\n")):
        submit_search(page, query)
        expected = {f.index for f in features if token in [t.strip(" ") for t in f.fires_on]}
        listed = get_listed_latents(page)[: len(expected)]
        assert expected and set(listed) <= expected
    for query, expected in (("monday", "Monday"), ("red cat", "red cat"), (".\\n", ".↵")):
        submit_search(page, query)
        open_view(page, get_listed_latents(page)[0], f"&q={quote_plus(query)}")
        assert page.evaluate(READ_FIRST_MATCH_SCRIPT) == [expected, True]
    submit_search(page, "Monday")
    expect(page.locator("#row-201 mark")).to_have_text("Monday")
    expect(page.locator("#row-201 mark")).to_be_in_viewport(ratio=1)


def read_overview(features, path, **options):
    page = features.dashboard(path, progress=False, **options).read_text("utf-8")
    return json.loads(
        gzip.decompress(base64.b64decode(re.findall(r'"overview"><!--(.*?)-->', page)[0]))
    )


def test_overview_of_loaded_features_uses_sample_or_report(model, report, tmp_path):
    sae, path = make_random_sae(d_sae=8), tmp_path / "page.html"
    features = hs.Features(model, sae, iter(make_corpus(5)))
    features.save(tmp_path)
    loaded, overview = hs.Features.load(tmp_path, model, sae), read_overview(features, path)
    assert read_overview(loaded, path) == overview and "Delta CE" in overview
    held_out = hs.evaluate(model, sae, make_corpus(5, seed=1), progress=False)
    assert f"<b>{held_out.delta_ce:.3f}</b>" in read_overview(loaded, path, report=held_out)
    for invalid in (report, [held_out]):
        with pytest.raises(ValueError, match="must be one Report of"):
            loaded.dashboard(path, report=invalid)


def test_overview_respects_roles_and_excluded_turns_are_not_saved(models, tmp_path):
    model, sae, path = models["llama"], make_random_sae(d_sae=8), tmp_path / "page.html"
    chats = [
        [{"role": "user", "content": "the"}, {"role": "assistant", "content": text[:20]}]
        for text in make_corpus(5)
    ]
    text = hs.Text(chats, roles=["assistant"])
    features, expected = hs.Features(model, sae, text), hs.evaluate(model, sae, text)
    overview = read_overview(features, path)
    assert f"<b>{expected.delta_ce:.3f}</b>" in overview and f"{expected.tokens} tokens" in overview
    features.save(tmp_path)
    loaded = hs.Features.load(tmp_path, model, sae)
    assert loaded.sample is None and "report=" in read_overview(loaded, path)


def test_dashboard_supports_vocabulary_smaller_than_ranking(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=7, n_embd=32, n_layer=2, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    model = hs.load_model(tmp_path / "model")
    features = hs.Features(model, make_random_sae(d_sae=4), make_token_ids(4, 16) % 7)
    assert "Delta CE" in read_overview(features, tmp_path / "page.html")
    promoted, suppressed = dict(features[0].promoted), dict(features[0].suppressed)
    assert len(promoted | suppressed) == 7
    assert min(promoted.values()) > 0 > max(suppressed.values())

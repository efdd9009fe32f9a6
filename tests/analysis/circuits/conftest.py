import pytest
from support import D_MODEL, make_random_sae, randn

import hooked_sae as hs


@pytest.fixture(scope="session")
def transcoders():
    """Return a factory of random transcoders for the tiny models' three layers."""

    def build_transcoders(
        activation=None, hook="mlp.hook_in", target_hook="hook_mlp_out", skip=False, **settings
    ):
        return [
            make_random_sae(
                activation or hs.TopK(4),
                seed=layer,
                hook=f"blocks.{layer}.{hook}",
                target_hook=f"blocks.{layer}.{target_hook}",
                W_skip=0.1 * randn(D_MODEL, D_MODEL, seed=layer) if skip else None,
                **settings,
            )
            for layer in range(3)
        ]

    return build_transcoders


@pytest.fixture(scope="session")
def graph(model, transcoders):
    return hs.trace(model, transcoders(), "the cat sleeps near the red house and")


@pytest.fixture(scope="session")
def features(model, transcoders, texts):
    return [hs.Features(model, sae, texts[:10]) for sae in transcoders()]


@pytest.fixture
def page(browser):
    """A page that fails the test on any console message, script error or non-file request."""
    page, errors = browser.new_page(offline=True), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda r: r.url.startswith(("file:", "blob:")) or errors.append(r.url))
    yield page
    page.close()
    assert errors == []

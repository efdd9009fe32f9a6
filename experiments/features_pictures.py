"""Takes screenshots of a feature card and the dashboard. The two labels are model-written.

python experiments/features_pictures.py CORPUS SAE OUTPUT_DIRECTORY

SAE is the directory of a saved SAE, such as one that sparse_probing.py caches.
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

import hooked_sae as hs
from hooked_sae.analysis.features.feature import ModelLabel

CONCEPTS = {
    "days of the week": [" on Monday", " last Friday", " until Wednesday"],
    "countries": [" in Japan", " from Germany", " and Brazil"],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("sae")
    parser.add_argument("output_directory", type=lambda name: Path(name).resolve())
    arguments = parser.parse_args()
    sae = hs.SAE.load(arguments.sae)
    features = hs.Features(hs.load_model(sae.origin.model.name), sae, arguments.corpus)
    for name, phrases in CONCEPTS.items():
        print(matches := features.search(phrases, top=3))
        features.model_labels[int(matches.index[0])] = ModelLabel(name)
    days, countries = features.model_labels
    path = features.dashboard(arguments.output_directory / "dashboard.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(device_scale_factor=1.6, viewport={"width": 936, "height": 700})
        page.set_content(features[days]._repr_html_())
        page.screenshot(path=arguments.output_directory / "feature_card.png", full_page=True)
        page = browser.new_page(color_scheme="dark", viewport={"width": 1380, "height": 850})
        page.goto(f"{path.as_uri()}#{countries}&q=japan")
        page.wait_for_selector(".hs-card")
        page.screenshot(path=arguments.output_directory / "dashboard.png")

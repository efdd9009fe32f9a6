import json
from pathlib import Path

import nbformat
import support
from nbclient import NotebookClient

TUTORIAL = Path(__file__).parents[1] / "experiments" / "tutorial.ipynb"
SMALL_PARAMETERS = """
MODEL, HOOK = "EleutherAI/pythia-14m", "blocks.2.hook_resid_pre"
CORPUS, LATENTS, TOKENS = "corpus.jsonl", 256, 24_000
SERVER = None
from hooked_sae.training import monitor
monitor._FIXED_DRAW_SECONDS = 0  # This run is too short to get live curves otherwise.
"""
PYPLOT_CELL = """
import sys
assert "matplotlib.pyplot" not in sys.modules
import matplotlib.pyplot as plt
plt.close(plt.figure())
run.plot()
"""


def test_tutorial_runs_in_jupyter_kernel(tmp_path):
    lines = (json.dumps({"text": expected}) for expected in support.make_corpus(800))
    (tmp_path / "corpus.jsonl").write_text("\n".join(lines))
    notebook = nbformat.read(TUTORIAL, as_version=4)
    (parameters_cell,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])
    )
    parameters_cell.source = SMALL_PARAMETERS
    notebook.cells.append(nbformat.v4.new_code_cell(PYPLOT_CELL))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    def get_outputs(last_line_prefix, mime_type):
        cells = [
            c
            for c in notebook.cells
            if c.source.strip().splitlines()[-1].startswith(last_line_prefix)
        ]
        return [
            [o.data[mime_type] for o in c.outputs if mime_type in o.get("data", {})] for c in cells
        ]

    # Training shows the live curves, updated in place, and then run.plot().
    assert [len(images) for images in get_outputs("run.plot()", "image/png")] == [2, 1]
    assert [len(images) for images in get_outputs("run.report.plot()", "image/png")] == [1]
    assert any("Top activations" in page for c in get_outputs("feature", "text/html") for page in c)
    assert "integrated gradients assign" in get_outputs("hs.attribute", "text/html")[0][0]
    for prefix, expected in {
        "hs.encode": "activation",
        "features.search": "covers",
        "hs.probe": "raw_auc",
        "hs.compare": "correlation",
        "hs.evaluate": "2 SAEs together",
        "features.label": "a stand-in",
    }.items():
        assert expected in get_outputs(prefix, "text/html")[0][0]
    assert {"dashboard.html", "tutorial-sae"} <= {path.name for path in tmp_path.iterdir()}

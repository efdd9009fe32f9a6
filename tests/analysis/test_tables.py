import pandas as pd
from support import make_random_sae, make_token_ids

import hooked_sae as hs


def test_returned_tables_round_trip_through_parquet(model, pair, crossed, texts, tmp_path):
    sae, tokens, prompt = make_random_sae(hs.TopK(2)), make_token_ids(2), "the cat"
    transcoder = sae.replace(hook="blocks.1.mlp.hook_in", target_hook="blocks.1.hook_mlp_out")
    features, graph = hs.Features(model, sae, tokens), hs.trace(model, transcoder, prompt)
    attributions = hs.attribute(model, [sae, transcoder], prompt, 5)
    assert attributions.table["latent"].isna().equals(attributions.table["kind"] == "error")
    difference = hs.diff(pair, crossed.sae, tokens)
    # These two are written as CSV. A spreadsheet could read text in them as a formula.
    assert all(map(pd.api.types.is_numeric_dtype, [*crossed.history.dtypes, *difference.dtypes]))
    tables = [
        *(attributions.table, attributions[0].table, graph.nodes, graph.edges, graph.check()),
        *(features.table(), features.on_prompt(prompt), features.search([prompt])),
        *(crossed.history, crossed.reports.table(), difference, hs.compare(sae, sae)),
        hs.encode(model, sae, [prompt])[0].table(),
    ]
    for table in tables:
        table.to_parquet(tmp_path / "table.parquet")
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "table.parquet"), table)

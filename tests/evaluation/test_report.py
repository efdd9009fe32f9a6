import json
import math

import matplotlib
import pytest
import torch
from support import make_random_sae

import hooked_sae as hs

BASE_METRICS = {
    "l0": 8.0,
    "mse": 1.0,
    "fvu": 0.125,
    "fvu_without_outliers": 0.13,
    "outlier_variance": 0.0,
    "norm_ratio": 0.9,
    "dead_fraction": 0.0,
    "dense_fraction": 0.0,
    "tokens": 10_000,
    "density": torch.tensor([0, 1e-3, 1e-2, 1e-2], dtype=torch.float64),
}
CE_METRICS = {
    "delta_ce": 0.25,
    "ce_tokens": 5000,
    "intervals": {"delta_ce": (0.2, 0.3)},
    "delta_ce_by_position": torch.tensor([math.nan, 0.2, 0.3], dtype=torch.float64),
}


def build_report(activation=None, hook="blocks.1.hook_resid_pre", training=None, **metrics):
    sae = make_random_sae(
        activation or hs.TopK(8), hook=hook, provenance={"training": training or {}}
    )
    return hs.Report.from_metrics(sae, **BASE_METRICS | metrics)


def test_repr_shows_what_was_measured():
    lines = [" ".join(line.split()) for line in repr(build_report(**CE_METRICS)).splitlines()]
    assert lines[0].endswith("96 latents, TopK(k=8) (10,000 tokens, CE on 5,000)")
    assert {"delta CE (nats) 0.2500 0.2000 to 0.3000", "FVU 0.1250"} <= set(lines)
    assert "CE" not in repr(build_report()) and "delta_ce" not in repr(hs.Reports([build_report()]))
    assert "Empty" in repr(hs.Reports())


def test_display_escapes_names():
    report = build_report(hook="<img src=x>\x1b[2J$\\bad$", **CE_METRICS)
    for displayed in (report, hs.Reports([report, report])):
        assert (
            "<img" not in displayed._repr_html_() and "&lt;img src=x&gt;" in displayed._repr_html_()
        )
        assert "\x1b" not in repr(displayed)
        assert displayed.plot()._repr_png_()[0].startswith(b"\x89PNG")


@pytest.mark.parametrize("metrics", [{}, CE_METRICS, {"l0": 30.0}])
def test_to_dict_round_trips_through_strict_json(metrics):
    original = build_report(**metrics)
    restored = hs.Report.from_dict(json.loads(json.dumps(original.to_dict(), allow_nan=False)))
    assert restored == original != build_report(fvu=0.5)
    assert repr(restored) == repr(original) and math.isnan(restored.kl)
    assert torch.equal(restored.density, original.density)


@pytest.mark.parametrize(
    ("metrics", "line"),
    [
        ({"training": {"tokens": 1, "planned_tokens": 2}}, "has not finished"),
        ({"training": {"epochs": 5}}, "5 epochs"),
        ({"l0": 10.0}, "far from the target of 8"),
        ({"dead_fraction": 0.5, "tokens": 100}, "too few to tell dead from rare latents: use 720"),
        ({"dead_fraction": 0.5}, "50% of the latents never fired"),
        ({"dense_fraction": 0.2}, "20% of the latents fire on over 10%"),
        ({"outlier_variance": 0.9}, "hold 90% of the variance"),
    ],
)
def test_each_warning_is_triggered_independently(metrics, line):
    assert build_report().warnings == ()
    report = build_report(**metrics)
    assert len(report.warnings) == 1
    for displayed in (report, hs.Reports([build_report(), report])):
        assert line in repr(displayed) and line in displayed._repr_html_()


@pytest.mark.cpu
def test_report_plots_density_and_delta_ce_by_position():
    settings = dict.copy(matplotlib.rcParams)
    density, by_position = build_report(**CE_METRICS).plot().axes
    assert [bar.get_height() for bar in density.patches if bar.get_height()] == [1, 2]
    assert density.patches[0].get_x() == pytest.approx(-3)
    assert density.get_title("right") == "1 of 4 never fired"
    assert by_position.lines[0].get_ydata()[1:].tolist() == [0.2, 0.3]
    assert len(build_report(density=torch.zeros(4)).plot().axes) == 1
    assert dict.copy(matplotlib.rcParams) == settings


def test_reports_plot_joins_each_activation_in_l0_order():
    points = [(hs.TopK(16), 16, 0.1), (hs.ReLU(l0=8), 9, 0.5), (hs.TopK(4), 4, 0.4)]
    reports = hs.Reports(
        build_report(a, **CE_METRICS | {"l0": x, "delta_ce": y}) for a, x, y in points
    )
    lines = reports.plot().axes[0].lines
    assert [line.get_xydata().tolist() for line in lines] == [[[4, 0.4], [16, 0.1]], [[9, 0.5]]]
    assert [line.get_label().split()[-1] for line in lines] == ["TopK", "ReLU"]
    assert hs.Reports([build_report()]).plot().axes[0].get_ylabel() == "FVU"
    with pytest.raises(ValueError, match="no reports"):
        hs.Reports().plot()


def test_reports_table_has_intervals_and_fvu_without_outliers():
    reports = hs.Reports(
        [build_report(**CE_METRICS), build_report(**CE_METRICS | {"intervals": {}})]
    )
    table = reports.table()
    assert table.loc[0, ["delta_ce_low", "delta_ce_high"]].tolist() == [0.2, 0.3]
    assert math.isnan(table.loc[1, "delta_ce_low"]) and table["fvu_without_outliers"][0] == 0.13
    for displayed in (repr(reports), reports._repr_html_()):
        assert "0.2500 ±0.0500" in displayed and "0.1300" in displayed

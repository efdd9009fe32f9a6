"""The dashboard's initial view: summary statistics of the SAE."""

from collections import Counter
from math import isfinite
from statistics import fmean
from typing import TYPE_CHECKING

from hooked_sae.analysis.pages import card

if TYPE_CHECKING:
    from hooked_sae.analysis.features.collection import Features
    from hooked_sae.analysis.features.feature import Feature
    from hooked_sae.evaluation.report import Report

_BINS = {"never": 0, "0-0.01": 1e-4, "0.01-0.1": 1e-3, "0.1-1": 1e-2, "1-10": 0.1, "10-100": 1}
"""The inclusive upper bound of each density bin, by its name in the URL, which is in percent."""
_METRICS = {
    "delta_ce": ("Delta CE", "The rise in cross-entropy, in nats, on the SAE's reconstruction"),
    "ce_recovered": ("CE recovered", "1 is the model's own loss, and 0 is that of zero ablation"),
    "fvu": ("FVU", "The fraction of the activations' variance that is unexplained"),
}
_EXTREME_COUNT = 5


def get_density_bin(density: float) -> str:
    return next(name for name, upper_bound in _BINS.items() if density <= upper_bound)


def _format_bin(name: str) -> str:
    return "Never fired" if name == "never" else name.replace("-", " to ") + "%"


def render_bin_options() -> str:
    return "".join(f'<option value="{name}">{_format_bin(name)}</option>' for name in _BINS)


def _render_metric(report: "Report", key: str) -> str:
    value, bounds = getattr(report, key), report.intervals.get(key, ())
    note = " to ".join(f"{bound:.3f}" for bound in bounds if isfinite(bound))
    if key == "fvu" and f"{report.fvu_without_outliers:.3f}" != f"{value:.3f}":
        note = f"{report.fvu_without_outliers:.3f} without outliers"
    text = f"{value:.3f}" if isfinite(value) else "n/a"
    return f"<b>{text}</b> <i>{note}</i>"


def _render_quality(report: "Report | None") -> str:
    if report is None:
        return (
            "<p>These features have no whole sequences on which to measure delta CE, CE recovered "
            "and FVU. Pass <code>dashboard(path, report=evaluate(model, sae, data))</code>.</p>"
        )
    tiles = "".join(
        f"<div>{name}<div>{_render_metric(report, key)}</div><i>{description}</i></div>"
        for key, (name, description) in _METRICS.items()
    )
    note = f"Measured on {report.tokens:,} tokens"
    note += f", and CE on {report.ce_tokens:,}" if report.ce_tokens else ""
    note += ". Ranges are 95% intervals." if report.intervals else "."
    table = ""
    if report.sources:
        note += " These are the means of the sources, each spliced in alone."
        header = "".join(f"<th>{name}</th>" for name, _ in _METRICS.values())
        rows = "".join(
            f"<tr><td>{card.escape_html(source.name)}</td>"
            + "".join(f"<td>{_render_metric(source, key)}</td>" for key in _METRICS)
            + "</tr>"
            for source in report.sources
        )
        table = f"<table><tr><th>Source</th>{header}</tr>{rows}</table>"
    return f'<div class="hs-metrics">{tiles}</div><i>{note}</i>{table}'


def _render_extremes(heading: str, latents: list["Feature"], sort: str) -> str:
    rows = [
        f'<div class="hs-rank"><a href="#{latent.index}">{latent.index}</a>'
        f'<span class="hs-summary">{card.render_summary(latent)}</span>'
        f"<i>{card.format_percent(latent.density)}</i></div>"
        for latent in latents[:_EXTREME_COUNT]
    ]
    link = f'<a href="#&amp;sort={sort}&amp;density=fired">list all</a>'
    return card.render_section(f"{heading} · {link}", rows)


def render_overview(features: "Features", report: "Report | None") -> str:
    latents = list(features)
    counts = Counter(get_density_bin(latent.density) for latent in latents)
    bars = [
        f'<a class="hs-bar" href="#&amp;density={name}"><span>{_format_bin(name)}</span>'
        f'<span><span style="width:{counts[name] / max(counts.values()):.1%}"></span></span>'
        f"<i>{counts[name]:,}</i></a>"
        for name in _BINS
    ]
    labels = [latent.model_label for latent in latents if latent.model_label]
    summary = {
        "Latents": f"{len(latents):,}",
        "Activation": card.escape_html(str(features.sae.activation)),
        "Tokens read": f"{features.tokens:,}",
        "Active per token (L0)": f"{sum(latent.density for latent in latents):.1f}",
        "Your labels": f"{sum(bool(latent.user_label) for latent in latents):,}",
        "Model-labelled": f"{len(labels):,}",
    }
    for task in ("detection", "fuzzing"):
        if scores := [score for label in labels if (score := getattr(label, task)) is not None]:
            summary[f"Mean {task} score"] = f"{fmean(scores):.2f}"
    entries = "".join(f"<dt>{name}</dt><dd>{value}</dd>" for name, value in summary.items())
    active = sorted((latent for latent in latents if latent.firings), key=lambda f: f.density)
    extremes = _render_extremes("Densest latents", active[::-1], "-density")
    extremes += _render_extremes("Rarest latents that fired", active, "density")
    return (
        '<div class="hs-card"><div class="hs-title"><b>Overview</b>'
        f"<span>{card.escape_html(features.sae.site)}</span></div>"
        f"{_render_quality(report)}<dl>{entries}</dl>"
        f"{card.render_section('Latents by the fraction of tokens on which they fire', bars)}"
        f'<div class="hs-panels">{extremes}</div>'
        f"{card.GUIDE.replace('<details', '<details open')}</div>"
    )

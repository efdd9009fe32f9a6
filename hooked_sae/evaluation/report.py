"""`Report` and `Reports`: evaluation metrics, warnings about them, and their display."""

import html
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_sae.evaluation.reconstruction import (
    DENSE_THRESHOLD,
    OUTLIER_NORM_RATIO,
    combine_metrics,
)
from hooked_sae.io.sanitize import escape_unprintable
from hooked_sae.sae.module import SAE
from hooked_sae.sae.provenance import TrainingRecord, read_record
from hooked_sae.sae.tokenization_config import TokenizationConfig

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_METRIC_FORMATS = {
    "delta_ce": ("delta CE (nats)", ".4f"),
    "ce_recovered": ("CE recovered, against zero ablation", ".4f"),
    "ce_recovered_mean": ("CE recovered, against mean ablation", ".4f"),
    "kl": ("KL (nats)", ".4f"),
    "ce_clean": ("CE clean", ".4f"),
    "ce_spliced": ("CE spliced", ".4f"),
    "ce_mean": ("CE mean-ablated", ".4f"),
    "ce_zero": ("CE zero-ablated", ".4f"),
    "l0": ("L0", ".1f"),
    "fvu": ("FVU", ".4f"),
    "fvu_without_outliers": ("FVU without outlier tokens", ".4f"),
    "norm_ratio": ("norm ratio", ".3f"),
    "dead_fraction": ("dead latents", ".1%"),
    "dense_fraction": ("dense latents", ".1%"),
}
_INTERVAL_METRICS = ("delta_ce", "ce_recovered", "ce_recovered_mean", "kl", "l0")
_TABLE_METRICS = (*_INTERVAL_METRICS, "fvu", "fvu_without_outliers", "dead_fraction")
_TENSOR_FIELDS = ("density", "delta_ce_by_position")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Report:
    """An SAE's metrics on held-out tokens. Without a model, the CE and KL metrics are NaN.

    Args:
        name: The SAE's site, latent count and activation.
        delta_ce: `ce_spliced - ce_clean`.
        ce_recovered: `(ce_zero - ce_spliced) / (ce_zero - ce_clean)`.
        ce_recovered_mean: The same with `ce_mean` as the baseline.
        kl: KL(clean, spliced) of the next-token distributions, in nats.
        ce_clean: The unmodified model's cross-entropy, in nats.
        ce_spliced: Cross-entropy with the activations replaced by their reconstruction.
        ce_mean: Cross-entropy with the activations replaced by their mean.
        ce_zero: Cross-entropy with the activations replaced by zeros.
        l0: The mean number of active latents per token.
        mse: The squared error per token, summed over dimensions.
        fvu: The fraction of variance unexplained.
        fvu_without_outliers: `fvu` without tokens of over 5 times the first batch's median norm.
        outlier_variance: The fraction of the variance that those tokens contribute.
        norm_ratio: The reconstructions' mean norm divided by the targets'.
        dead_fraction: The fraction of latents that were never active.
        dense_fraction: The fraction of latents that were active on over 10% of tokens.
        tokens: The token count of the sparsity and reconstruction metrics.
        ce_tokens: The token count of the CE and KL metrics.
        baseline_tokens: The token count of zero and mean ablation, at most `ce_tokens`.
        rule: The tokenization settings.
        intervals: 95% bootstrap intervals over documents, by metric name.
        warnings: Likely problems with the SAE or the evaluation.
        density: For each latent, the fraction of tokens on which it was active.
        delta_ce_by_position: `delta_ce` at each sequence position.
        sources: A crosscoder's report for each site spliced alone. Its metrics are their means.
    """

    name: str
    delta_ce: float = math.nan
    ce_recovered: float = math.nan
    ce_recovered_mean: float = math.nan
    kl: float = math.nan
    ce_clean: float = math.nan
    ce_spliced: float = math.nan
    ce_mean: float = math.nan
    ce_zero: float = math.nan
    l0: float
    mse: float
    fvu: float
    fvu_without_outliers: float
    outlier_variance: float
    norm_ratio: float
    dead_fraction: float
    dense_fraction: float
    tokens: int
    ce_tokens: int = 0
    baseline_tokens: int = 0
    rule: TokenizationConfig = field(default_factory=TokenizationConfig)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    density: Float[Tensor, " d_sae"]
    delta_ce_by_position: Float[Tensor, " pos"] = field(default_factory=lambda: torch.zeros(0))
    sources: tuple["Report", ...] = ()

    @classmethod
    def from_metrics(cls, sae: SAE, **metrics: Any) -> Self:
        name = f"{sae.site}, {sae.d_sae:,} latents, {sae.activation}"
        return cls(name=name, warnings=tuple(_iterate_warnings(sae, metrics)), **metrics)

    @classmethod
    def from_group(cls, results: Sequence[tuple[SAE, dict[str, Any]]], **shared: Any) -> Self:
        """Combine each SAE's metrics with the `shared` ones from splicing all of them together."""
        if len(results) == 1:
            return cls.from_metrics(results[0][0], **results[0][1], **shared)
        saes, metrics = zip(*results, strict=True)
        name = f"{len(saes)} SAEs together, {sum(sae.d_sae for sae in saes):,} latents"
        warnings = (f"{sae.site}: {w}" for sae, m in results for w in _iterate_warnings(sae, m))
        return cls(name=name, warnings=tuple(warnings), **combine_metrics(metrics), **shared)

    @classmethod
    def from_sources(cls, sae: SAE, sources: Sequence[Self]) -> Self:
        if len(sources) == 1:
            return sources[0]
        first = sources[0]
        metrics = {key: getattr(first, key) for key in ("tokens", "ce_tokens", "rule", "density")}
        metrics["baseline_tokens"] = min(source.baseline_tokens for source in sources)
        for name in [*_METRIC_FORMATS, "mse", "outlier_variance", "delta_ce_by_position"]:
            metrics[name] = sum(getattr(source, name) for source in sources) / len(sources)
        renamed = [replace(s, name=str(hook)) for s, hook in zip(sources, sae.writes, strict=True)]
        return cls.from_metrics(sae, **metrics, sources=tuple(renamed))

    def to_dict(self) -> dict[str, Any]:
        """Return every field as JSON data: tensors become lists, and non-finite values None."""
        return {f.name: _to_json(getattr(self, f.name)) for f in fields(self)}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        metrics = {name: _from_json(value) for name, value in content.items()}
        metrics |= {key: torch.tensor(metrics[key], dtype=torch.float64) for key in _TENSOR_FIELDS}
        metrics.setdefault("baseline_tokens", metrics.get("ce_tokens", 0))
        metrics["rule"] = read_record(TokenizationConfig, content.get("rule", {}))
        metrics["sources"] = tuple(map(cls.from_dict, content.get("sources", ())))
        return cls(**metrics)

    def plot(self) -> "Figure":
        """Return a figure with the histogram of latent densities, and delta CE by position."""
        from hooked_sae.evaluation.plots import plot_report

        return plot_report(self, escape_unprintable(self.name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self.to_dict() == other.to_dict()

    def _format_rows(self) -> list[tuple[str, str, str]]:
        rows = []
        for key, (label, spec) in _METRIC_FORMATS.items():
            if self.ce_tokens or not math.isnan(getattr(self, key)):
                interval = " to ".join(format(end, spec) for end in self.intervals.get(key, ()))
                rows.append((label, format(getattr(self, key), spec), interval))
        return rows

    def _format_with_margin(self, key: str) -> str:
        """± is the distance to the farther end of the interval."""
        value, spec = getattr(self, key), _METRIC_FORMATS[key][1]
        margins = [abs(end - value) for end in self.intervals.get(key, ())]
        return format(value, spec) + (f" ±{max(margins):{spec}}" if margins else "")

    def _format_caption(self) -> str:
        ce_note = f", CE on {self.ce_tokens:,}" if self.ce_tokens else ""
        if 0 < self.baseline_tokens < self.ce_tokens:
            ce_note += f", ablations on {self.baseline_tokens:,}"
        rule = f"; {self.rule}" if str(self.rule) else ""
        return escape_unprintable(f"{self.name} ({self.tokens:,} tokens{ce_note}{rule})")

    def __repr__(self) -> str:
        rows = [("", "value", "95% interval" if self.intervals else ""), *self._format_rows()]
        lines = [f"  {a:<37}{b:>8}   {c}".rstrip() for a, b, c in rows]
        if self.sources:
            lines.append("The means of these sources, each spliced in alone:")
            lines.append(self._format_sources().to_string())
        return "\n".join([self._format_caption(), *lines, *(f"! {line}" for line in self.warnings)])

    def _repr_html_(self) -> str:
        rows = pd.DataFrame(self._format_rows(), columns=["", "value", "95% interval"])
        table = rows.to_html(index=False, border=0)
        sources = self._format_sources().to_html(border=0) if self.sources else ""
        return _render_html(self._format_caption(), table + sources, self.warnings)

    def _format_sources(self) -> pd.DataFrame:
        keys = ["fvu", "fvu_without_outliers"]
        keys += ["delta_ce", "ce_clean", "ce_spliced", "ce_recovered"] if self.ce_tokens else []
        rows = [[source._format_with_margin(key) for key in keys] for source in self.sources]
        return pd.DataFrame(
            rows, [escape_unprintable(source.name) for source in self.sources], keys
        )


class Reports(list[Report]):
    """A list with one `Report` per SAE, displayed as a comparison table."""

    def table(self) -> pd.DataFrame:
        """Return one row per SAE. 95% intervals are in columns such as `kl_low` and `kl_high`."""
        columns: dict[str, list[Any]] = {"sae": [r.name for r in self]}
        columns |= {key: [getattr(r, key) for r in self] for key in _TABLE_METRICS}
        for key in _INTERVAL_METRICS:
            intervals = [r.intervals.get(key, (math.nan, math.nan)) for r in self]
            columns[f"{key}_low"] = [low for low, _ in intervals]
            columns[f"{key}_high"] = [high for _, high in intervals]
        return pd.DataFrame(columns)

    def plot(self) -> "Figure":
        """Plot delta CE against L0. A line joins SAEs that differ only in activation arguments.

        Returns:
            A Matplotlib figure. It shows FVU instead if a report has no CE.

        Raises:
            ValueError: The list is empty.
        """
        from hooked_sae.evaluation.plots import plot_frontier

        if not self:
            raise ValueError("There are no reports to plot.")
        groups: dict[str, list[Report]] = {}
        for report in self:
            name = re.sub(r"\([^(]*\)$", "", escape_unprintable(report.name))
            groups.setdefault(name, []).append(report)
        return plot_frontier(groups)

    def _format_table(self) -> pd.DataFrame:
        keys = [key for key in _TABLE_METRICS if any(not math.isnan(getattr(r, key)) for r in self)]
        rows = [[escape_unprintable(r.name), *map(r._format_with_margin, keys)] for r in self]
        return pd.DataFrame(rows, columns=["sae", *keys])

    def _format_caption(self) -> str:
        rules = "; ".join(dict.fromkeys(str(report.rule) for report in self))
        margins = ", with 95% intervals" if any(report.intervals for report in self) else ""
        return escape_unprintable(f"{len(self)} SAEs{margins}" + (f" ({rules})" if rules else ""))

    def _list_warnings(self) -> tuple[str, ...]:
        return tuple(f"{i}: {line}" for i, report in enumerate(self) for line in report.warnings)

    def __repr__(self) -> str:
        notes = (f"! {line}" for line in self._list_warnings())
        return "\n".join([self._format_caption(), self._format_table().to_string(), *notes])

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            table = self._format_table().to_html(border=0)
        return _render_html(self._format_caption(), table, self._list_warnings())


def _render_html(caption: str, table: str, warnings: tuple[str, ...]) -> str:
    notes = "".join(f"<p>&#9888; {html.escape(line)}</p>" for line in warnings)
    return f'<div class="tex2jax_ignore"><b>{html.escape(caption)}</b>{table}{notes}</div>'


def _iterate_warnings(sae: SAE, metrics: dict[str, Any]) -> Iterator[str]:
    l0, dead, tokens = metrics["l0"], metrics["dead_fraction"], metrics["tokens"]
    origin, target = sae.origin, sae.activation.target_l0
    training, distinct = origin.training or TrainingRecord(), origin.distinct or 1
    # A latent with a twentieth of the mean density is then expected to fire three times.
    required = 60 * sae.d_sae / max(l0, 1)
    if metrics["fvu"] > 1 or not math.isfinite(metrics["mse"]):
        yield (
            f"With an FVU of {metrics['fvu']:.3g}, it reconstructs worse than a constant. Training "
            "diverged, and needs a lower lr; or it is not for this model, site or text."
        )
    if training.tokens < training.planned_tokens:
        yield "Training has not finished: these metrics are for a partly trained SAE."
    if training.epochs > 4:
        yield f"Training made {training.epochs} epochs over little data. Use more text."
    if distinct < 0.5:
        yield (
            f"Only {distinct:.0%} of the training text is distinct, and the rest is copies or near "
            "copies. That is little data, to train on and to hold out. Use more varied text."
        )
    if target is not None and abs(l0 - target) > 0.15 * target:
        yield f"L0 is {l0:.1f}, far from the target of {target}. Train longer, or on similar text."
    if dead > 0 and tokens < required:
        yield f"{tokens:,} tokens are too few to tell dead from rare latents: use {required:,.0f}."
    if dead > 0.1 and tokens >= required:
        yield f"{dead:.0%} of the latents never fired. Train longer, or use fewer latents."
    if (dense := metrics["dense_fraction"]) > 0.05:
        yield (
            f"{dense:.0%} of the latents fire on over {DENSE_THRESHOLD:.0%} of tokens. "
            "Lower L0, or use more latents."
        )
    if (variance := metrics["outlier_variance"]) > 0.5:
        yield (
            f"Tokens of over {OUTLIER_NORM_RATIO}x the median norm hold {variance:.0%} of "
            "the variance. Use fvu_without_outliers."
        )


def _to_json(value: Any) -> Any:
    if isinstance(value, TokenizationConfig | Report):
        return value.to_dict()
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, Tensor | list | tuple):
        return [_to_json(item) for item in (value.tolist() if isinstance(value, Tensor) else value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _from_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(map(_from_json, value))
    return math.nan if value is None else value

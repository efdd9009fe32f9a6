"""Plots of reports, as Matplotlib figures that neither use pyplot nor change its settings."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

if TYPE_CHECKING:
    from hooked_sae.evaluation.report import Report

# Okabe and Ito's palette, which stays distinct under colour blindness.
PLOT_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")


class Plot(Figure):
    """A figure that a notebook shows as a cell's value, whether or not pyplot is in use."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=150)
        return image.getvalue(), {"width": round(100 * self.get_figwidth())}


def create_panels(count: int, width: float = 3.4, height: float = 2.8) -> tuple[Plot, list[Axes]]:
    figure = Plot(figsize=(width * count, height), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25, linewidth=0.6)
        ax.set_axisbelow(True)
        ax.tick_params(which="both", labelsize=9)
    return figure, axes


def set_log_scale(ax: Axes, axis_name: str) -> None:
    """Make axis "x" or "y" logarithmic, with decimal labels and more ticks on a narrow range."""
    ax.set(**{f"{axis_name}scale": "log"})
    axis = ax.xaxis if axis_name == "x" else ax.yaxis
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, which delimit mathtext in Matplotlib."""
    return text.replace("$", r"\$")


def plot_report(report: "Report", title: str) -> Figure:
    by_position = report.delta_ce_by_position.numpy()
    figure, axes = create_panels(1 + bool(len(by_position)), width=4.2)
    figure.suptitle(escape_mathtext(title), fontsize=10)
    density = report.density.numpy()
    axes[0].hist(np.log10(density[density > 0]), bins=40, color=PLOT_COLORS[0])
    axes[0].set(xlabel="log$_{10}$ density", ylabel="latents")
    dead_label = f"{(density == 0).sum():,} of {len(density):,} never fired"
    axes[0].set_title(dead_label, loc="right", fontsize=9)
    if len(by_position):
        axes[1].plot(by_position, color=PLOT_COLORS[0], linewidth=1.2)
        label = f"mean {report.delta_ce:.3g}"
        axes[1].axhline(report.delta_ce, color=PLOT_COLORS[1], linestyle="--", lw=1, label=label)
        axes[1].set(xlabel="position", ylabel="delta CE (nats)")
        axes[1].legend(frameon=False, fontsize=9)
    return figure


def plot_frontier(groups: Mapping[str, Sequence["Report"]]) -> Figure:
    """Plot delta CE against L0, one line per group. Plot FVU instead if a report has no CE."""
    has_ce = all(report.ce_tokens for group in groups.values() for report in group)
    key, label = ("delta_ce", "delta CE (nats)") if has_ce else ("fvu", "FVU")
    figure, (ax,) = create_panels(1, width=5.6, height=3.8)
    for index, (name, group) in enumerate(groups.items()):
        reports, color = sorted(group, key=lambda r: r.l0), PLOT_COLORS[index % len(PLOT_COLORS)]
        points = ([r.l0 for r in reports], [getattr(r, key) for r in reports])
        ax.plot(*points, "o-", color=color, markersize=5, label=escape_mathtext(name))
        for report in reports:
            if key in report.intervals:
                ax.vlines(report.l0, *report.intervals[key], color=color, linewidth=1)
    if all(report.l0 > 0 for group in groups.values() for report in group):
        set_log_scale(ax, "x")
    ax.set(xlabel="L0 (active latents per token)", ylabel=label)
    ax.legend(frameon=False, fontsize=8)
    return figure


def plot_relative_norms(active: np.ndarray, *exclusive: np.ndarray) -> Figure:
    """Plot the relative norms of the `active` latents and of each source's `exclusive` latents."""
    figure, (ax,) = create_panels(1, width=5.6, height=3.2)
    bins = np.linspace(0, 1, 51).tolist()
    ax.hist(active, bins, color="#BBBBBB", label=f"all that fired: {len(active):,}", log=True)
    for source, norms in enumerate(exclusive):
        ax.hist(norms, bins, color=PLOT_COLORS[source], label=f"only in {source}: {len(norms):,}")
    ax.set(xlabel="relative decoder norm (0: first source, 1: second)", ylabel="latents")
    ax.legend(frameon=False, fontsize=9)
    return figure

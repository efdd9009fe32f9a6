"""Training curves."""

import math
from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from hooked_sae.evaluation.plots import PLOT_COLORS, create_panels, escape_mathtext, set_log_scale
from hooked_sae.sae.activations import Activation

_COLUMN_TITLES = {
    "fvu": "FVU",
    "l0": "L0",
    "dead_fraction": "dead latents",
    "eval_delta_ce": "held-out delta CE (nats)",
}


def plot_history(history: pd.DataFrame, activations: Sequence[Activation]) -> Figure:
    """Plot `history`, one line per SAE. `activations`, if any, set labels and target L0 lines."""
    if history.empty:
        raise ValueError("Cannot plot an empty history: the run has logged nothing yet.")
    columns = [name for name in _COLUMN_TITLES if name in history and history[name].notna().any()]
    figure, axes_list = create_panels(len(columns), width=2.8, height=2.6)
    axes = dict(zip(columns, axes_list, strict=True))
    names = [str(activation) for activation in activations]
    for sae_index, rows in history.groupby("sae"):
        index = int(sae_index)
        name = names[index] if names else f"SAE {index}"
        name = f"{index}: {name}" if names.count(name) > 1 else name
        color = PLOT_COLORS[index % len(PLOT_COLORS)]
        for column, ax in axes.items():
            points = rows.dropna(subset=column)
            marker = "o" if column.startswith("eval") or len(points) == 1 else ""
            ax.plot(
                points["tokens"],
                points[column],
                f"{marker}-",
                c=color,
                ms=4,
                label=escape_mathtext(name),
            )
        if names and (target_l0 := activations[index].target_l0):
            axes["l0"].axhline(target_l0, color=color, linestyle=":", linewidth=1)
    for column, ax in axes.items():
        ax.set(xlabel="tokens", xlim=(0, 1.04 * history["tokens"].max()))
        ax.set_title(_COLUMN_TITLES[column], fontsize=10)
        ax.xaxis.set(major_locator=MaxNLocator(4), major_formatter=EngFormatter(sep=""))
        low, high = history[column].min(), history[column].max()
        if column in ("fvu", "l0") and high > 8 * low > 0:
            set_log_scale(ax, "y")
        elif low >= 0:
            ax.set_ylim(0, max(1.12 * high, 0.01))
        if column == "dead_fraction":
            ax.yaxis.set_major_formatter(PercentFormatter(1))
    if (sae_count := history["sae"].nunique()) > 1:
        figure.set_figheight(2.6 + 0.25 * math.ceil(sae_count / 4))
        handles = axes_list[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure

"""Progress reporting: a progress bar, live curves in a notebook, and optional wandb logging."""

import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from hooked_sae.training.checkpoints import RunRecord
from hooked_sae.training.settings import Settings

with warnings.catch_warnings(action="ignore"):  # Without ipywidgets, tqdm falls back to text.
    from tqdm.auto import tqdm

HistoryRow = dict[str, Any]

_DRAW_TIME_FRACTION = 0.01
"""Maximum fraction of the run's duration spent redrawing the live curves."""
_FIXED_DRAW_SECONDS = 1.0
"""Estimated cost of the first and last draw, which may take the same fraction again."""


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class _LiveCurves:
    """A figure updated in place. Not drawn if the run is too short to amortize its cost."""

    def __init__(self, remaining_tokens: int) -> None:
        self._remaining_tokens = remaining_tokens
        self._rows: list[HistoryRow] = []
        self._display_handle: Any = None
        self._next_draw_time, self._drawn_row_count = 0.0, 0

    def add_rows(self, rows: Sequence[HistoryRow]) -> None:
        self._rows += rows
        expected_seconds = self._remaining_tokens * rows[0]["seconds"] / rows[0]["tokens"]
        budget_seconds = _DRAW_TIME_FRACTION * expected_seconds
        is_enabled = self._drawn_row_count > 0 or budget_seconds >= _FIXED_DRAW_SECONDS
        has_two_points = len(self._rows) > len(rows)
        if is_enabled and has_two_points and time.monotonic() >= self._next_draw_time:
            self._draw_figure()

    def close(self) -> None:
        if 0 < self._drawn_row_count < len(self._rows):
            self._draw_figure()

    def _draw_figure(self) -> None:
        from IPython.display import display

        from hooked_sae.training.plots import plot_history

        start = time.monotonic()
        figure = plot_history(pd.DataFrame(self._rows), [])
        if self._display_handle is None:
            self._display_handle = display(figure, display_id=True)
        else:
            self._display_handle.update(figure)
        self._drawn_row_count = len(self._rows)
        self._next_draw_time = start + (time.monotonic() - start) / _DRAW_TIME_FRACTION


class Monitor:
    """A context manager that reports a run's progress, on the main process only."""

    def __init__(
        self, record: RunRecord, initial_tokens: int, settings: Settings, is_main_process: bool
    ) -> None:
        total_tokens, progress = record.config.planned_tokens, is_main_process and settings.progress
        self._status = ""
        self._wandb: Any = None
        if settings.wandb is not None and is_main_process and initial_tokens < total_tokens:
            import wandb

            # Not caught: a missing login should stop the run before it has done any work.
            self._wandb = wandb.init(
                project=settings.wandb,
                id=record.id,
                resume="allow",
                config=record.config.to_dict() | {"model": record.models[0].get("name")},
                reinit="create_new",
            )
        self._progress_bar = tqdm(
            total=total_tokens,
            initial=initial_tokens,
            unit="tok",
            unit_scale=True,
            smoothing=0,
            disable=not progress,
        )
        self._curves = (
            _LiveCurves(total_tokens - initial_tokens) if progress and _is_in_notebook() else None
        )

    def set_status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._progress_bar.set_description_str(text, refresh=False)
            self._progress_bar.update(0)

    def advance_progress(self, tokens: int) -> None:
        self._progress_bar.update(tokens)

    def log_rows(self, rows: Sequence[HistoryRow], densities: Sequence[Tensor]) -> None:
        """Log one history row per SAE. `densities` is empty unless the SAEs were evaluated."""
        summary = "FVU {fvu:.3f}, L0 {l0:.1f}, dead {dead_fraction:.1%}".format_map(rows[0])
        self._progress_bar.set_postfix_str(summary, refresh=False)
        if self._curves:
            self._curves.add_rows(rows)

        def log_to_wandb() -> None:
            import wandb

            entries = [{k: v for k, v in row.items() if k != "sae"} for row in rows]
            for entry, density in zip(entries, densities, strict=False):
                log_densities = density.cpu().clamp(min=1e-10).log10().numpy()
                histogram = np.histogram(log_densities, bins=50, range=(-10, 0))
                entry["log10_density"] = wandb.Histogram(np_histogram=histogram)
            self._wandb.log(_merge_sae_metrics(entries), step=rows[0]["tokens"])

        self._call_wandb(log_to_wandb)

    def log_reports(self, reports: Sequence[HistoryRow]) -> None:
        metrics = [
            {f"report/{k}": v for k, v in r.items() if isinstance(v, float)} for r in reports
        ]
        self._call_wandb(lambda: self._wandb.summary.update(_merge_sae_metrics(metrics)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._progress_bar.close()
        if self._curves:
            self._curves.close()
        self._call_wandb(lambda: self._wandb.finish(exit_code=0 if error_type is None else 1))

    def _call_wandb(self, call: Callable[[], None]) -> None:
        if self._wandb is not None:
            try:
                call()
            except Exception as error:
                # With stacklevel=1, Python shows each distinct message only once.
                message = f"wandb failed ({error!r}). Training continues; run.history is intact."
                warnings.warn(message, stacklevel=1)


def _merge_sae_metrics(entries: Sequence[HistoryRow]) -> HistoryRow:
    """Merge one dict per SAE, with the key prefix `sae{i}/` if there are several."""
    if len(entries) == 1:
        return entries[0]
    return {f"sae{i}/{k}": v for i, entry in enumerate(entries) for k, v in entry.items()}

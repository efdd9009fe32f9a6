from types import SimpleNamespace

import IPython
import pandas as pd
import pytest

import hooked_sae as hs
from hooked_sae.training import monitor
from hooked_sae.training.plots import plot_history
from hooked_sae.training.settings import Settings


def make_row(step, sae=0, seconds=1.0):
    metrics = {"fvu": 1 / step, "l0": 8.0 + sae, "dead_fraction": 0.0}
    return {"sae": sae, "tokens": 100 * step, "seconds": seconds * step} | metrics


def test_run_plot_draws_history(trained):
    history, figure = trained.history, trained.plot()
    for ax, column in zip(
        figure.axes, ["fvu", "l0", "dead_fraction", "eval_delta_ce"], strict=True
    ):
        assert (
            ax.lines[0].get_xydata().tolist()
            == history[["tokens", column]].dropna().values.tolist()
        )
    assert list(figure.axes[1].lines[1].get_ydata()) == [8, 8]
    assert figure._repr_png_()[0].startswith(b"\x89PNG")


def test_plot_history_labels_one_line_per_sae():
    history = pd.DataFrame([make_row(step, sae) for step in (1, 2) for sae in range(3)])
    figure = plot_history(history, [hs.TopK(8), hs.TopK(8), hs.ReLU(l1=1)])
    names = [text.get_text() for text in figure.legends[0].texts]
    assert names == ["0: TopK(k=8)", "1: TopK(k=8)", "ReLU(l1=1)"]
    assert [len(ax.lines) for ax in figure.axes] == [3, 5, 3]
    with pytest.raises(ValueError, match="logged nothing"):
        plot_history(pd.DataFrame(), [])


def simulate_run(monkeypatch, seconds, shell, progress=True):
    """Log 500 rows on a fake clock, where a draw takes 0.4 s. Return each drawn history."""
    clock, drawn_histories = SimpleNamespace(now=0.0), []

    def display(history, **_):
        clock.now += 0.4
        drawn_histories.append(history)
        return SimpleNamespace(update=display)

    monkeypatch.setattr(IPython, "get_ipython", lambda: shell)
    monkeypatch.setattr("IPython.display.display", display)
    monkeypatch.setattr("hooked_sae.training.plots.plot_history", lambda history, _: history)
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: clock.now))
    record = SimpleNamespace(config=SimpleNamespace(planned_tokens=50_000))
    with monitor.Monitor(
        record, 0, Settings(tokens=1, progress=progress), is_main_process=True
    ) as run_monitor:
        for step in range(1, 501):
            clock.now += seconds / 500
            run_monitor.log_rows([make_row(step, seconds=seconds / 500)], [])
    return drawn_histories


@pytest.mark.parametrize("seconds", [101, 300, 7200])
def test_live_curves_take_under_two_percent_and_draw_final_history(monkeypatch, seconds):
    drawn_histories = simulate_run(monkeypatch, seconds, SimpleNamespace(kernel=1))
    assert 0.005 < 0.4 * len(drawn_histories) / seconds < 0.02
    assert (len(drawn_histories[0]), len(drawn_histories[-1])) == (2, 500)


@pytest.mark.parametrize(
    ("seconds", "shell", "progress"),
    [
        (10, SimpleNamespace(kernel=1), True),
        (300, SimpleNamespace(kernel=1), False),
        (300, SimpleNamespace(), True),
        (300, None, True),
    ],
    ids=["short run", "progress off", "terminal IPython", "script"],
)
def test_live_curves_require_long_notebook_run_with_progress(monkeypatch, seconds, shell, progress):
    assert simulate_run(monkeypatch, seconds, shell, progress) == []

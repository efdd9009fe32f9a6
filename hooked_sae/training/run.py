"""The result of a call to `train` or `finetune`, finished or stopped."""

import signal
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from hooked_sae.evaluation.report import Report, Reports
from hooked_sae.ops import keep_heap_mapped
from hooked_sae.sae.module import SAE
from hooked_sae.training import signals
from hooked_sae.training.distributed import use_training_context
from hooked_sae.training.monitor import Monitor
from hooked_sae.training.run_config import Json, RunConfig
from hooked_sae.training.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run:
    """The result of `train` or `finetune`, finished or stopped.

    Attributes:
        saes, reports: One `SAE` and one `Report` per recipe.
        sae, report: The only SAE and its report. They raise `ValueError` in a sweep.
        history: A DataFrame with one row per SAE and logged step.
        tokens: The number of distinct tokens trained on.
        epochs: The number of passes over the data that were started.
        finished: Whether training and evaluation are complete.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Trainer | None = trainer
        """A finished run releases it, and with it the model and the buffer."""
        self._history = trainer.record.history
        self._saes: list[SAE] = []
        self._reports: Reports | None = None

    @property
    def finished(self) -> bool:
        return self._trainer is None

    @property
    def saes(self) -> list[SAE]:
        if self._trainer and not self._saes:
            self._saes = self._trainer.export_saes()
        return self._saes

    @property
    def reports(self) -> Reports:
        if self._reports is None:
            assert self._trainer
            self._reports = self._trainer.evaluate(self.saes)
        return self._reports

    @property
    def sae(self) -> SAE:
        self._require_single_sae("saes")
        return self.saes[0]

    @property
    def report(self) -> Report:
        self._require_single_sae("reports")
        return self.reports[0]

    def _require_single_sae(self, alternative: str) -> None:
        if len(self.saes) > 1:
            raise ValueError(f"This run has {len(self.saes)} SAEs: use run.{alternative}.")

    @property
    def history(self) -> pd.DataFrame:
        return pd.DataFrame(self._history).apply(pd.to_numeric)

    @property
    def tokens(self) -> int:
        return self.saes[0].provenance["training"]["tokens"]

    @property
    def epochs(self) -> int:
        return self.saes[0].provenance["training"]["epochs"]

    def plot(self) -> "Figure":
        """Plot the training curves.

        Returns:
            A matplotlib figure.
        """
        from hooked_sae.training.plots import plot_history

        return plot_history(self.history, [sae.activation for sae in self.saes])

    def __repr__(self) -> str:
        contents = self.sae if len(self.saes) == 1 else f"{len(self.saes)} SAEs"
        state = "finished" if self.finished else "unfinished"
        return f"Run({contents}, {state}, {self.tokens:,} tokens, epochs={self.epochs})"

    def resume(self) -> "Run":
        """Finish the run, with the same result as if it had never stopped.

        Returns:
            This run.

        Raises:
            FileExistsError: Another call has written to `out` since this run stopped.
            Interrupted: Training was interrupted again.
        """
        if (trainer := self._trainer) is None:
            return self
        directory, distributed, record = trainer.directory, trainer.distributed, trainer.record
        with use_training_context(trainer.device), keep_heap_mapped(), directory or nullcontext():
            if directory:
                distributed.run_on_main(lambda: directory.lock_for_resume(record, trainer.tokens))
            with Monitor(
                record, trainer.tokens, trainer.settings, distributed.is_main_process
            ) as monitor:
                return complete_run(self, monitor)


class Interrupted(KeyboardInterrupt):
    """Raised for Ctrl-C, or a notebook's stop button, during training.

    Args:
        message: Where training stopped, and how to resume it.
        run: The unfinished run, also available as the attribute `run`.
    """

    def __init__(self, message: str = "", run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


_unfinished_runs: list[Run] = []
"""At most one."""


def unfinished_run() -> Run:
    """Get the run that was last interrupted or that last failed.

    Returns:
        The run, to use as it is or to `resume`.

    Raises:
        LookupError: This process has no unfinished run.
    """
    if not _unfinished_runs:
        raise LookupError("This process has no unfinished run.")
    return _unfinished_runs[0]


def release_repeated_run(config: RunConfig, models: list[Json], path: Path | None) -> None:
    """Free the unfinished run's model and buffer if a new call repeats it, with the same `out`."""

    def describe_config(config: RunConfig) -> Json:
        content = config.to_dict()
        for recipe in content["recipes"]:
            if recipe["start_from"]:  # Its target L0 may have been measured after the start.
                recipe["activation"].pop("l0", None)
        return content

    if _unfinished_runs and (stopped := _unfinished_runs[0]._trainer):
        stopped_path = stopped.directory.path if stopped.directory else None
        stopped_call = describe_config(stopped.config), stopped.source.model_records, stopped_path
        if stopped_call == (describe_config(config), models, path):
            _unfinished_runs.clear()


def complete_run(run: Run, monitor: Monitor) -> Run:
    """Train to the end. After any error, the work is retained and the error says where."""
    trainer = run._trainer
    assert trainer
    run._saes, run._reports = [], None
    deferred = [signal.SIGINT, signal.SIGTERM] if trainer.directory else [signal.SIGINT]
    received: list[int] = []
    was_fully_trained = trainer.step == trainer.config.step_count
    try:
        with signals.defer_signals(*deferred) as received:
            trainer.train(monitor, received)
        if received:
            raise KeyboardInterrupt
        if was_fully_trained and trainer.directory:
            run._saes = trainer.load_final_saes()
        run._reports = trainer.finalize_run(run.saes, monitor)
    except BaseException as error:
        _unfinished_runs[:] = [run]
        note = _save_after_error(trainer)
        if signal.SIGTERM in received:
            signal.raise_signal(signal.SIGTERM)  # Calls the previous handler.
            raise SystemExit(128 + signal.SIGTERM) from None
        if isinstance(error, KeyboardInterrupt):
            raise Interrupted(note, run) from None
        error.add_note(note)
        raise
    run._trainer = None
    with suppress(ValueError):
        _unfinished_runs.remove(run)
    return run


def _save_after_error(trainer: Trainer) -> str:
    """Try to write a checkpoint, and return a note on how to resume."""
    note = f"Training stopped at {trainer.tokens:,} tokens. hs.unfinished_run() returns the run, "
    note += "and its resume() continues it."
    if trainer.directory is None:
        return note
    if (
        trainer.distributed.world_size == 1
    ):  # Other ranks may have exited, which would block the gather.
        try:
            trainer.save_checkpoint()
        except (OSError, ValueError) as save_error:
            note += f" It could not be saved: {save_error}."
    if paths := trainer.directory.list_checkpoints():
        note += f" The same call resumes from the last checkpoint, {paths[-1]}."
    return note

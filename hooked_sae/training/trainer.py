"""The training loop: each batch goes to every SAE, with logging and checkpoints between steps."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

import torch

from hooked_sae import __version__
from hooked_sae.data.shuffle_buffer import ShuffleBuffer
from hooked_sae.evaluation.crosscoder_evaluator import Evaluator
from hooked_sae.evaluation.report import Reports
from hooked_sae.io.sanitize import remove_local_paths
from hooked_sae.models.extractor import resolve_compute_dtype
from hooked_sae.models.sites import ActivationBatch
from hooked_sae.sae.module import SAE
from hooked_sae.training.checkpoints import Checkpoint, RunRecord
from hooked_sae.training.data_source import DataSource
from hooked_sae.training.distributed import DistributedContext
from hooked_sae.training.kl_objective import KLLoss, SequenceLoader
from hooked_sae.training.monitor import Monitor
from hooked_sae.training.run_directory import RunDirectory
from hooked_sae.training.sae_trainer import SYNC_INTERVAL, SAETrainer
from hooked_sae.training.settings import Settings

Dataloader = ShuffleBuffer | SequenceLoader
_MAX_HISTORY_ROWS = 500
_MAX_SECONDS_BETWEEN_SAVES = 900
_SECONDS_BETWEEN_STOP_CHECKS = 1.0
"""Across ranks, where a check is a collective. torchrun kills a process 30 s after SIGTERM."""


@dataclass(kw_only=True)
class Trainer:
    """Everything that an unfinished run needs, including the model and the buffer."""

    settings: Settings
    record: RunRecord
    source: DataSource
    dataloader: Dataloader
    evaluator: Evaluator
    eval_digest: str
    kl_loss: KLLoss | None
    sae_trainers: list[SAETrainer]
    distributed: DistributedContext
    device: torch.device
    directory: RunDirectory | None

    def __post_init__(self) -> None:
        self.config = self.record.config
        self._batch: ActivationBatch | None = None
        """Kept until every SAE has trained on it, so that an interrupted step can resume."""
        self._is_in_step = False
        self._step_seconds = [0.0] * len(self.sae_trainers)
        self._versions = {"hooked_sae": __version__}
        self._versions |= {name: version(name) for name in ("torch", "transformer_lens")}

    @property
    def step(self) -> int:
        return self.sae_trainers[-1].completed_steps

    @property
    def tokens(self) -> int:
        return self.config.count_tokens(self.step)

    def train(self, monitor: Monitor, signals: list[int]) -> None:
        """Train to the last step, or to the end of the step in which `signals` gains an entry."""
        self._is_in_step = self._batch is not None
        config, history, step_count = self.config, self.record.history, self.config.step_count
        log_every = SYNC_INTERVAL * math.ceil(step_count / (SYNC_INTERVAL * _MAX_HISTORY_ROWS))
        last_save_time = time.monotonic()
        start_time = last_save_time - (history[-1]["seconds"] if history else 0)

        def is_due(step: int, interval: int | None, default_count: int) -> bool:
            if interval is None:
                interval = math.ceil(config.planned_tokens / default_count)
            before, after = config.count_tokens(step - 1), config.count_tokens(step)
            return interval > 0 and (step == step_count or after // interval > before // interval)

        first_step, loop_start_time = self.step + 1, time.monotonic()
        next_check_step = first_step
        for step in range(first_step, step_count + 1):
            has_refilled = self._batch is None and self._fill_dataloader(monitor, signals)
            # After an abandoned refill, only some ranks may have one to finish in the first step.
            if (has_refilled or step == first_step) and self._batch is None:
                if self._sync_stop_flags(signals, last_save_time)[0]:
                    break
                monitor.set_status("training")
            self._run_step(step)
            monitor.advance_progress(config.count_tokens(step) - config.count_tokens(step - 1))
            should_evaluate = is_due(step, self.settings.eval_every, default_count=5)
            if step % log_every == 0 or step == step_count or should_evaluate:
                self._log_metrics(monitor, time.monotonic() - start_time, should_evaluate)
            self._is_in_step = False
            is_save_overdue = False
            if step in (next_check_step, step_count):
                step_seconds = (time.monotonic() - loop_start_time) / (step - first_step + 1)
                should_stop, is_save_overdue, step_interval = self._sync_stop_flags(
                    signals, last_save_time, step_seconds
                )
                if should_stop:
                    break
                next_check_step = step + step_interval
            if is_save_overdue or is_due(step, self.settings.save_every, default_count=10):
                self.save_checkpoint()
                last_save_time = time.monotonic()
        self.save_checkpoint()

    def _fill_dataloader(self, monitor: Monitor, signals: list[int]) -> bool:
        """Return whether a refill was due. A signal abandons it."""
        was_due = False
        for fraction in self.dataloader.fill():
            was_due = True
            monitor.set_status(f"extracting {fraction:4.0%}")
            if signals:
                break
        return was_due

    def _run_step(self, step: int) -> None:
        if self._batch is None:
            self._batch = next(self.dataloader)
        self._is_in_step = True
        for index, sites in enumerate(self.source.site_mappings):
            start_time, sae_trainer = time.monotonic(), self.sae_trainers[index]
            if sae_trainer.completed_steps < step:
                sae_trainer.step(
                    sites.concat_inputs(self._batch),
                    sites.concat_targets(self._batch),
                    self.kl_loss,
                )
            self._step_seconds[index] += time.monotonic() - start_time
        self._batch = None

    def _sync_stop_flags(
        self, signals: list[int], saved_at: float, step_seconds: float = 0.0
    ) -> tuple[bool, bool, int]:
        """Return whether to stop, whether a checkpoint is overdue, and the steps to the next check.

        The result is the same on every rank.
        """
        local = list(signals), time.monotonic() - saved_at, step_seconds
        signal_lists, unsaved_seconds, durations = zip(
            *self.distributed.gather_objects(local), strict=True
        )
        received = set().union(*signal_lists)
        signals.extend(received - set(signals))
        is_overdue = max(unsaved_seconds) > _MAX_SECONDS_BETWEEN_SAVES
        max_interval = SYNC_INTERVAL if self.distributed.world_size > 1 else 1
        interval = min(
            max_interval, math.ceil(_SECONDS_BETWEEN_STOP_CHECKS / max(*durations, 1e-6))
        )
        return bool(received), self.settings.save_every is None and is_overdue, interval

    def _log_metrics(self, monitor: Monitor, seconds: float, should_evaluate: bool) -> None:
        progress = {"step": self.step, "tokens": self.tokens, "seconds": seconds}
        rows = [
            {"sae": i}
            | progress
            | sae_trainer.pop_metrics()
            | {"step_seconds": self._step_seconds[i]}
            for i, sae_trainer in enumerate(self.sae_trainers)
        ]
        self._step_seconds = [0.0] * len(rows)
        densities = []
        if should_evaluate:
            densities = [sae_trainer.density for sae_trainer in self.sae_trainers]
            results = self.evaluator.evaluate_subset(self.export_saes(), self.settings.quick_tokens)
            for row, metrics in zip(rows, results, strict=True):
                row |= {f"eval_{name}": value for name, value in metrics.items()}
        for row in rows:
            self.record.history.append({k: v if math.isfinite(v) else None for k, v in row.items()})
        monitor.log_rows(rows, densities)

    def export_saes(self) -> list[SAE]:
        training = self.config.to_dict()
        recipes, _ = training.pop("recipes"), training.pop("data")
        step_dtype = resolve_compute_dtype(self.config.precision, self.device)
        training["step_precision"] = str(step_dtype).removeprefix("torch.")
        training |= {"tokens": self.tokens, "epochs": self.dataloader.epochs}
        shared = {"data": self.source.description, "training": training, "versions": self._versions}
        triples = zip(self.sae_trainers, self.source.model_records, recipes, strict=True)
        return [
            sae_trainer.export_sae(
                ({"model": model} if model else {}) | shared | {"recipe": recipe}
            )
            for sae_trainer, model, recipe in triples
        ]

    def load_final_saes(self) -> list[SAE]:
        """Return the SAEs with the weights in the final checkpoint. Every rank must call this.

        Exporting them again rounds differently on another version or device. The provenance is
        this call's, because a saved one has no local paths.
        """
        directory = self.directory
        assert directory
        saved = self.distributed.run_on_main(lambda: directory.read_final_weights(self.config))
        pairs = zip(self.export_saes(), saved, strict=True)
        return [sae.replace(**weights).to(self.device) for sae, weights in pairs]

    def save_checkpoint(self) -> None:
        """Do nothing without a run directory, or while only some SAEs have finished the step."""
        directory, record = self.directory, self.record
        if directory is None or self._is_in_step:
            return
        dataloader_states = self.distributed.gather_objects(self.dataloader.state_dict())

        def write_checkpoint() -> None:
            checkpoint = Checkpoint(
                config=self.config.to_dict(),
                specified_fields=record.specified_fields,
                models=remove_local_paths(record.models),
                wandb_id=record.id,
                history=record.history,
                warnings=record.warnings,
                tokens=self.tokens,
                dataloader_states=dataloader_states,
                trainer_states=[sae_trainer.state_dict() for sae_trainer in self.sae_trainers],
            )
            directory.save_checkpoint(checkpoint, self.export_saes)

        self.distributed.run_on_main(write_checkpoint)

    def evaluate(self, saes: Sequence[SAE]) -> Reports:
        reports = self.evaluator.compute_reports(saes)
        reports[:] = [replace(r, warnings=(*r.warnings, *self.record.warnings)) for r in reports]
        return reports

    def finalize_run(self, saes: Sequence[SAE], monitor: Monitor) -> Reports:
        """Return the finished run's reports, and write its results to the run directory."""
        directory, record, digest = self.directory, self.record, self.eval_digest
        saved = None
        if directory:
            # After a migration's warning, a new report on the held-out split would be less valid.
            required = None if record.warnings and self.settings.eval_data is None else digest
            saved = self.distributed.run_on_main(
                lambda: directory.load_reports(len(saes), required)
            )
        if saved is None:
            monitor.set_status("evaluating")
        reports = saved or self.evaluate(saes)
        monitor.log_reports([report.to_dict() for report in reports])
        if directory:
            self.distributed.run_on_main(lambda: directory.save_results(record, reports, digest))
        monitor.set_status("done")
        return reports

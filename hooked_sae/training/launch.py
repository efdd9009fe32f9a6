"""Validates a call, resolves its configuration, and builds or restores its trainer."""

import logging
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from hooked_sae.data.shuffle_buffer import ShuffleBuffer
from hooked_sae.data.text import Text, inherit_options
from hooked_sae.data.windows import DataShard
from hooked_sae.models import fingerprint
from hooked_sae.models.bridge import get_model_device
from hooked_sae.models.devices import resolve_device
from hooked_sae.models.extractor import resolve_compute_dtype
from hooked_sae.models.multi_model import Models, as_models, check_same_tokens, get_last_model
from hooked_sae.models.sites import SiteMapping
from hooked_sae.ops import get_backend, keep_heap_mapped
from hooked_sae.training import initialization, run_config
from hooked_sae.training.checkpoints import Checkpoint, RunRecord
from hooked_sae.training.data_source import DataSource, ModelDataSource, build_run_evaluator
from hooked_sae.training.distributed import DistributedContext, is_distributed, use_training_context
from hooked_sae.training.kl_objective import KLLoss, SequenceLoader
from hooked_sae.training.memory import check_peak_memory
from hooked_sae.training.monitor import Monitor
from hooked_sae.training.recipe import Recipe
from hooked_sae.training.run import Run, complete_run, release_repeated_run
from hooked_sae.training.run_config import RunConfig, resolve_config
from hooked_sae.training.run_directory import RunDirectory
from hooked_sae.training.sae_trainer import STATISTICS_SAMPLE_SIZE, SAETrainer, build_initial_state
from hooked_sae.training.settings import Settings
from hooked_sae.training.step import State
from hooked_sae.training.trainer import Dataloader, Trainer

logger = logging.getLogger(__name__)


def launch(
    source_class: Callable[..., DataSource],
    model: Models | None,
    data: Any,
    recipes: list[Recipe],
    settings: Settings,
    on_start: Callable[[RunRecord, list[Recipe]], None] | None = None,
    objective: str = "reconstruction",
) -> Run:
    """Train to the end. `on_start` runs on the main process, between validation and step one."""
    if model is not None:
        models = as_models(model)
        check_same_tokens(models)
        layer_count = min(each.cfg.n_layers for each in models)
        recipes = [r for recipe in recipes for r in recipe.expand_hooks(layer_count, len(models))]
    if isinstance(data, Text) and not isinstance(settings.eval_data, Text | None):
        settings = replace(settings, eval_data=inherit_options(settings.eval_data, data))
    directory = None if settings.out is None else RunDirectory(settings.out)
    device = _select_device(model, settings)
    with use_training_context(device), directory or nullcontext():
        distributed = DistributedContext.from_environment(device)
        saved = distributed.run_on_main(lambda: directory.lock(len(recipes))) if directory else None
        specified_fields = run_config.list_specified_fields(data, recipes, settings)
        if saved:
            recipes, settings = run_config.fill_omitted_values(saved, recipes, settings)
        recipes = [recipe.inherit_defaults() for recipe in recipes]
        shard = DataShard(distributed.rank, distributed.world_size)
        source = source_class(model, data, recipes, settings, shard, saved)
        if isinstance(source, ModelDataSource) and objective != "kl":
            source.extractor.choose_precision(_get_extraction_precision(settings, saved))
        if model is None and settings.device is None:
            device = source.device
        config = resolve_config(source, recipes, settings, objective)
        record = RunRecord(config, specified_fields, source.model_records)
        if saved:
            record = _restore_record(record, saved, settings)
        elif model is not None:
            for recipe, sites in zip(config.recipes, source.site_mappings, strict=True):
                initialization.check_start_compatible(model, recipe, sites, settings.transfer)
        if isinstance(source, ModelDataSource):
            record.warnings.extend(source.warnings)
        for message in record.warnings:
            warnings.warn(message, stacklevel=3)
        release_repeated_run(config, source.model_records, directory.path if directory else None)
        evaluator, eval_digest = build_run_evaluator(source, settings)
        kl_loss = (
            KLLoss(source) if objective == "kl" and isinstance(source, ModelDataSource) else None
        )
        check_peak_memory(source, config, settings.micro_batch, device)
        monitor = Monitor(
            record, saved.tokens if saved else 0, settings, distributed.is_main_process
        )
        with use_training_context(device), keep_heap_mapped(), monitor:
            dataloader = build_dataloader(source, config, kl_loss, device)
            sae_trainers = _build_sae_trainers(
                source, config, dataloader, saved, settings, distributed, device, monitor
            )
            # Warm starts without a target L0 have measured one by now.
            recipes = [sae_trainer.recipe for sae_trainer in sae_trainers]
            record = replace(record, config=replace(config, recipes=tuple(recipes)))
            if on_start:
                distributed.run_on_main(lambda: on_start(record, recipes))
            trainer = Trainer(
                settings=settings,
                record=record,
                source=source,
                dataloader=dataloader,
                evaluator=evaluator,
                eval_digest=eval_digest,
                kl_loss=kl_loss,
                sae_trainers=sae_trainers,
                distributed=distributed,
                device=device,
                directory=directory,
            )
            return complete_run(Run(trainer), monitor)


def build_dataloader(
    source: DataSource, config: RunConfig, kl_loss: KLLoss | None, device: torch.device
) -> Dataloader:
    """Return this process's batches: complete sequences for `kl_loss`, or else shuffled tokens."""
    batch_size = config.batch_size // config.processes
    token_count = config.planned_tokens // config.processes
    if isinstance(source, ModelDataSource):
        if kl_loss:
            return SequenceLoader(source.token_loader, batch_size, kl_loss, device)
        extractor, context = source.extractor, source.token_loader.context
        planned_flops = 2 * source.model_weight_count * token_count
        extractor.configure_compilation(planned_flops, (extractor.get_batch_size(context), context))
    size, seed = config.buffer_tokens, config.data_seed
    return ShuffleBuffer(source.stream, size, batch_size, device, seed, token_count, config.reuse)


def _select_device(model: Models | None, settings: Settings) -> torch.device:
    """Without a model or `settings.device`, the result serves only the process group."""
    model_device = None if model is None else get_model_device(get_last_model(model))
    if settings.device is None:
        default = "cuda" if is_distributed() and torch.cuda.is_available() else "cpu"
        return model_device or resolve_device(default)
    device = torch.device(settings.device)
    if model_device is not None and device.index is None and device.type == model_device.type:
        return model_device
    return resolve_device(device)


def _get_extraction_precision(settings: Settings, saved: Checkpoint | None) -> str:
    """Resolve "auto" only once, so that every resume extracts the same activations."""
    saved_precision = saved.config["harvest_precision"] if saved else None
    if settings.precision == "auto" and saved_precision in ("bfloat16", "float32"):
        return saved_precision
    return settings.precision


def _restore_record(record: RunRecord, saved: Checkpoint, settings: Settings) -> RunRecord:
    """Return the record of the saved run, or raise ValueError if `record` is of another run."""
    differences = run_config.list_differences(saved.config, record.config.to_dict())
    if not differences:
        pairs = zip(saved.models, record.models, strict=True)
        mismatches = (fingerprint.compare_model_records(old, new) for old, new in pairs if old)
        differences = [mismatch for mismatch in dict.fromkeys(mismatches) if mismatch]
    if differences:
        raise ValueError(
            f"{settings.out} holds a run with other settings: {'; '.join(differences)}. Restore "
            "them to resume it, or choose another out (with start_from, to continue from its SAE)."
        )
    identity = saved.specified_fields, saved.models, saved.wandb_id
    return RunRecord(record.config, *identity, saved.history, saved.warnings)


def _build_sae_trainers(
    source: DataSource,
    config: RunConfig,
    dataloader: Dataloader,
    saved: Checkpoint | None,
    settings: Settings,
    distributed: DistributedContext,
    device: torch.device,
    monitor: Monitor,
) -> list[SAETrainer]:
    """Restore `dataloader` and each SAE from `saved`, or initialize them from the first batches."""
    step_dtype = resolve_compute_dtype(config.precision, device)
    backend_name = get_backend(device).__name__  # type: ignore[attr-defined]
    message = "Training on %s with backend %s, step dtype %s and extraction dtype %s."
    logger.info(message, device, backend_name, step_dtype, source.stream.dtype)
    if saved:
        dataloader.load_state_dict(saved.dataloader_states[distributed.rank])
    else:
        for fraction in dataloader.fill():
            monitor.set_status(f"extracting {fraction:4.0%}")
    sae_trainers = []
    for recipe, sites in zip(config.recipes, source.site_mappings, strict=True):
        if saved:
            state = saved.trainer_states.pop(0)  # Frees the second copy of the weights.
        else:
            recipe, state = _initialize_state(recipe, sites, dataloader, distributed)
        sae_trainer = SAETrainer(
            recipe,
            state,
            steps=config.step_count,
            batch_size=config.batch_size,
            device=device,
            compute_dtype=step_dtype,
            micro_batch=settings.micro_batch,
            distributed=distributed,
        )
        sae_trainers.append(sae_trainer)
    return sae_trainers


def _initialize_state(
    recipe: Recipe, sites: SiteMapping, dataloader: Dataloader, distributed: DistributedContext
) -> tuple[Recipe, State]:
    """Initialize from a sample to which every rank contributes."""
    sample_size = max(STATISTICS_SAMPLE_SIZE, recipe.d_sae or 0) + 512
    sample = dataloader.peek(math.ceil(sample_size / distributed.world_size))
    sample = {site: distributed.gather_interleaved(sample[site]) for site in sites.sites}
    x, y = sites.concat_inputs(sample), sites.concat_targets(sample)
    activation = distributed.run_on_main(lambda: initialization.resolve_target_l0(recipe, x))
    recipe = replace(recipe, activation=activation)
    state = distributed.compute_tensors_on_main(
        lambda: build_initial_state(recipe, x, y, sites.widths)
    )
    return recipe, state

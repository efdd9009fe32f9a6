"""A run's data, which is a model with text or the user's activations, and its evaluator."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from hooked_sae.data import Text, open_token_loader
from hooked_sae.data.activation_streams import ActivationStream, TensorStream
from hooked_sae.data.shards import Shard
from hooked_sae.data.shuffle_buffer import check_finite
from hooked_sae.data.text import open_shards
from hooked_sae.data.windows import DataShard
from hooked_sae.evaluation.crosscoder_evaluator import Evaluator
from hooked_sae.evaluation.evaluate import build_evaluator
from hooked_sae.evaluation.reconstruction import ReconstructionStatistics
from hooked_sae.evaluation.report import Report, Reports
from hooked_sae.evaluation.samples import read_sample
from hooked_sae.io import serialization
from hooked_sae.models import fingerprint
from hooked_sae.models.bridge import Model
from hooked_sae.models.multi_model import Models, as_models, build_extractor
from hooked_sae.models.sites import (
    ActivationBatch,
    Site,
    SiteMapping,
    find_site_mapping,
    group_by_model,
)
from hooked_sae.sae.module import SAE
from hooked_sae.sae.provenance import read_record
from hooked_sae.sae.tokenization_config import TokenizationConfig
from hooked_sae.training import data_identity, initialization
from hooked_sae.training.checkpoints import Checkpoint
from hooked_sae.training.recipe import Recipe
from hooked_sae.training.run_config import Json, normalize_json
from hooked_sae.training.settings import Settings

_SPLIT_VERSION = 2
"""Recorded for an SAE that has never been trained on the text that `HeldOutSplit` holds out."""
_TRAINED_SPLIT_WARNING = (
    "start_from was trained on this text with eval_data or by an earlier version, so a report "
    "without eval_data may include data that was trained on. Pass eval_data."
)


class ModelDataSource:
    """Activations of `model` on text. A run that resumes passes its `checkpoint`."""

    def __init__(
        self,
        model: Models,
        data: Any,
        recipes: Sequence[Recipe],
        settings: Settings,
        shard: DataShard,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        models = as_models(model)
        self.warnings: list[str] = []
        self.model, self.shard = models[-1], shard
        hooks = [(recipe.reads, recipe.writes) for recipe in recipes]
        mappings = {pair: find_site_mapping(models, *pair) for pair in dict.fromkeys(hooks)}
        self.site_mappings = [mappings[pair] for pair in hooks]
        self.description = self._open_text(data, recipes, settings, checkpoint)
        records = {
            m: fingerprint.build_model_record(self.model, *m.sites) for m in mappings.values()
        }
        self.model_records: list[Json] = normalize_json([records[m] for m in self.site_mappings])
        sites = [site for mapping in self.site_mappings for site in mapping.sites]
        self.sample_tokens = self.token_loader.sample_probe_ids()
        self.extractor = build_extractor(self.model, sites, self.sample_tokens)
        self.device = self.extractor.device
        self.model_weight_count: int = sum(
            max(_count_blocks(owner, site) for site in owned) * 12 * owner.cfg.d_model**2
            for owner, owned in group_by_model(self.model, self.extractor.sites).items()
        )
        """Approximately how many weights a token passes before the deepest site."""

    @property
    def stream(self) -> ActivationStream:
        return ActivationStream(self.extractor, self.token_loader)

    def _open_text(
        self, data: Any, recipes: Sequence[Recipe], settings: Settings, saved: Checkpoint | None
    ) -> Json:
        """Set `token_loader`, hold text out unless there is `eval_data`, and describe the text."""
        text = data if isinstance(data, Text) else Text(data)
        if saved is None:
            defaults = initialization.resolve_start_tokenization(
                self.model, recipes, text.tokenization
            )
            holds_out, order = settings.eval_data is None, _get_shuffle_order(recipes)
        else:
            defaults = read_record(TokenizationConfig, saved.config["data"])
            # A specified value overrides what the data implies, and a default does not.
            names = [name for name in asdict(defaults) if f"data.{name}" in saved.specified_fields]
            text = replace(
                text, **{n: getattr(text.tokenization.fill_unset(defaults), n) for n in names}
            )
            if (pinned := saved.config["data"].get("hub")) and isinstance(text.source, str):
                text = replace(text, options=pinned | text.options)
            holds_out = "held_out" in saved.config["data"]
            order = saved.config["data"].get("order", 0)
        seed, out = settings.data_seed, _resolve_output_directory(settings)
        file_filter = data_identity.EvalFileFilter(
            _list_eval_shards(settings, self.model.tokenizer),
            saved.config["data"].get("excluded_files", []) if saved else None,
        )
        loader = open_token_loader(
            self.model,
            text,
            seed=seed,
            like=defaults,
            share=self.shard,
            out=out,
            select_shards=file_filter,
        )
        description = loader.tokenization.to_dict() | {
            "source": text.name,
            "digest": loader.corpus.first_window.digest,
            "bytes": loader.corpus.file_bytes - file_filter.excluded_bytes,
            "split": text.split,
        }
        if hub_options := loader.corpus.shards[0].hub_options:
            description["hub"] = hub_options
        if file_filter.excluded_indices:
            description["excluded_files"] = file_filter.excluded_indices
        # Only a resume compares these digests, which read all of the data.
        self.digests = data_identity.hash_text(loader, self.model.tokenizer) if out else {}
        # The data records of the SAEs that a new run continues on the same text.
        previous = [r.start_from.provenance.get("data", {}) for r in recipes if r.start_from]
        previous = [p for p in previous if not saved and p.get("digest") == description["digest"]]
        is_split_kept = [p.get("split_version") == _SPLIT_VERSION for p in previous]
        if holds_out and not all(is_split_kept):
            self.warnings = [_TRAINED_SPLIT_WARNING]
        elif holds_out or any(is_split_kept):
            holds_out = True
            if not saved or "split_version" in saved.config["data"]:
                description["split_version"] = _SPLIT_VERSION
        if holds_out:
            description |= {
                "held_out": True,
                "distinct": round(loader.hold_out().distinct_fraction, 3),
            }
        elif settings.eval_data is None:
            raise ValueError("This run was started with eval_data and held no text out. Pass it.")
        loader.shuffle_index, self.token_loader = order, loader
        return description | ({"order": order} if order else {})


class TensorDataSource:
    """The user's activations, without a model."""

    model_weight_count = 0

    def __init__(
        self,
        model: None,
        data: Any,
        recipes: Sequence[Recipe],
        settings: Settings,
        shard: DataShard,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        if settings.eval_data is not None or any(recipe.head is not None for recipe in recipes):
            raise ValueError("eval_data and head require a model.")
        names = [hook.label for recipe in recipes for hook in (*recipe.reads, *recipe.writes)]
        self.shard, self.stream = shard, TensorStream(data, names, shard)
        sites = self.stream.sites
        self.site_mappings = [
            SiteMapping(*(tuple(sites[h.label] for h in hooks) for hooks in (r.reads, r.writes)))
            for r in recipes
        ]
        self.device = self.stream.held_out[sites[names[0]]].device
        self.description: Json = self.stream.description | {"held_out": True}
        self.digests = {} if settings.out is None else data_identity.hash_activations(data, names)
        self.model_records: list[Json] = [{} for _ in recipes]


DataSource = ModelDataSource | TensorDataSource


def build_run_evaluator(source: DataSource, settings: Settings) -> tuple[Evaluator, str]:
    """Return the evaluator, and a digest of the data on which it reports."""
    token_count = settings.held_out_tokens
    if isinstance(source, TensorDataSource):
        held_out = {site: x[:token_count] for site, x in source.stream.held_out.items()}
        digest = serialization.hash_tensors({site.name: x for site, x in held_out.items()})
        return _TensorEvaluator(held_out, source.site_mappings), digest
    model, loader, ce_tokens = source.model, source.token_loader, settings.ce_tokens
    if settings.eval_data is not None:
        out = _resolve_output_directory(settings)
        loader = open_token_loader(model, settings.eval_data, like=loader.tokenization, out=out)
    sequences = read_sample(loader, token_count, is_held_out=settings.eval_data is None)
    arrays = {"ids": sequences.ids, "counted": sequences.counted, "lengths": sequences.lengths}
    digest = serialization.hash_tensors({name: torch.from_numpy(x) for name, x in arrays.items()})
    evaluator = build_evaluator(model, loader, sequences, source.site_mappings, ce_tokens)
    return evaluator, f"{digest} {ce_tokens}"


class _TensorEvaluator:
    def __init__(self, held_out: ActivationBatch, site_mappings: list[SiteMapping]) -> None:
        self.held_out, self.site_mappings = held_out, site_mappings
        for site, x in held_out.items():
            check_finite(x, site.name)

    def compute_reports(self, saes: Sequence[SAE]) -> Reports:
        reports = Reports()
        for sae, mapping in zip(saes, self.site_mappings, strict=True):
            x, source_reports = mapping.concat_inputs(self.held_out), []
            for index, site in enumerate(mapping.writes):
                statistics = ReconstructionStatistics(sae.source(index))
                statistics.add_batch(x, self.held_out[site])
                source_reports.append(Report.from_metrics(sae, **statistics.compute_metrics()))
            reports.append(Report.from_sources(sae, source_reports))
        return reports

    def evaluate_subset(self, saes: Sequence[SAE], tokens: int) -> list[dict[str, float]]:
        return [{"fvu": report.fvu, "l0": report.l0} for report in self.compute_reports(saes)]


def _list_eval_shards(settings: Settings, tokenizer: Any) -> list[Shard]:
    """Open `eval_data` if it may be local files, without reading its documents."""
    data = settings.eval_data
    text = data if isinstance(data, Text) else Text(data)
    if not isinstance(text.source, str | PathLike | list | tuple):
        return []
    return open_shards(text, tokenizer, _resolve_output_directory(settings))[0]


def _resolve_output_directory(settings: Settings) -> Path | None:
    return None if settings.out is None else Path(settings.out).expanduser().resolve()


def _get_shuffle_order(recipes: Sequence[Recipe]) -> int:
    """Warm-started SAEs should not begin with the text that their last run began with."""
    initial_saes = [recipe.start_from for recipe in recipes if recipe.start_from]
    if len(initial_saes) < len(recipes):
        return 0
    return 1 + max(sae.origin.order or 0 for sae in initial_saes)


def _count_blocks(model: Model, site: Site) -> int:
    """Count the blocks that a forward pass enters before it reaches `site`."""
    if site.name.startswith("blocks."):
        return site.layer if site.name == f"blocks.{site.layer}.hook_in" else site.layer + 1
    return model.cfg.n_layers if site.name.startswith(("ln_final", "unembed")) else 0

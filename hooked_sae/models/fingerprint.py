"""Verification, by its activations, that a model is the one an SAE was trained on."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hooked_sae.models import bridge
from hooked_sae.models.bridge import Model, describe_model, get_processing_steps, is_centered
from hooked_sae.models.multi_model import Models, as_models, check_same_tokens
from hooked_sae.models.pretrained import find_cached_commit
from hooked_sae.models.sites import (
    Site,
    SiteMapping,
    build_probe_tokens,
    find_site_mapping,
    get_site_model,
    probe_sites,
)
from hooked_sae.sae.module import SAE, check_sae
from hooked_sae.sae.provenance import PROCESSING, ModelRecord, read_record

# Median relative error over positions. TF32 and other devices stay well below it.
_TOLERANCE = 0.02
# bfloat16 changes GPT-2 and SmolLM2 by up to 3%, and Pythia by far more. So does light finetuning,
# which can then be detected only by the name or revision.
_HALF_TOLERANCE, _RENAMED_HALF_TOLERANCE = 0.2, 0.06
# The processing steps that change the activations at a site, by the suffix of its canonical name.
_STEPS_BY_SUFFIX = {
    r"mlp\.out\.hook_in|mlp\.(in|gate)\.hook_out|hook_normalized": (),
    r"attn\.o\.hook_in": ("fold_value_biases", "refactor_factored_attn_matrices"),
    r"(mlp|attn)\.hook_in|ln(\d|_final)\.hook_out": ("fold_ln",),
    r"blocks\.\d+\.hook_(in|out)|ln(\d|_final)\.hook_in|(attn|mlp|embed|_post)\.hook_out": (
        "center_writing_weights",
    ),
}


def _compute_fingerprint(model: Model, site: Site) -> dict[str, Any]:
    """Return up to 32 coordinates of a fixed sequence's activations, and their relative mean."""
    tokens = build_probe_tokens(model)
    x = probe_sites(model, tokens, [site])[site][0, 1:].cpu().double()
    values = x[:, torch.linspace(0, site.width - 1, min(32, site.width)).long()].nan_to_num()
    return {
        "tokens": tokens[0].tolist(),
        "values": [[float(f"{value:.5g}") for value in row] for row in values.tolist()],
        "offset": float((x.mean(-1).abs() / x.std(-1)).nan_to_num().mean()),
    }


def build_model_record(model: Model, *sites: Site) -> dict[str, Any]:
    """Return `provenance["model"]` for an SAE at `sites`: a `ModelRecord` as JSON."""
    *others, last = (_build_single_record(*group) for group in _group_by_index(model, sites))
    return last | ({"others": others} if others else {})


def _build_single_record(model: Model, sites: Sequence[Site]) -> dict[str, Any]:
    fingerprints = [_compute_fingerprint(model, site) for site in sites]
    return describe_model(model) | {"fingerprints": fingerprints}


def _group_by_index(model: Model, sites: Sequence[Site]) -> list[tuple[Model, list[Site]]]:
    """Return each model index's model and sites. One model may appear at two indices."""
    indices = sorted({site.model or 0 for site in sites})
    groups = [[s for s in dict.fromkeys(sites) if (s.model or 0) == i] for i in indices]
    return [(get_site_model(group[0], model), group) for group in groups] or [(model, [])]


def resolve_sites(model: Models, sae: SAE, transfer: bool = False) -> SiteMapping:
    """Return the sites of `sae` in `model`. Unless `transfer`, verify that it is the same model."""
    check_sae(sae)
    models = as_models(model)
    mapping = find_site_mapping(models, sae.reads, sae.writes)
    check_same_tokens(models)
    if (mapping.d_in, tuple(mapping.widths)) != (sae.d_in, sae.widths):
        expected, actual = (" + ".join(map(str, x.widths)) for x in (sae, mapping))
        raise ValueError(
            f"This SAE maps {sae.d_in} to {expected} dimensions, but at {sae.site} "
            f"{models[-1].cfg.model_name} has {mapping.d_in} and {actual}."
        )
    records = sae.origin.model.all_records
    records = records * len(models) if len(records) == 1 else records
    groups = [] if transfer else _group_by_index(models[-1], mapping.sites)
    for index, (trained, group) in enumerate(zip(records, groups, strict=False)):
        if cause := _find_mismatch(trained, *group):
            subject, hint = "This model's", "To use it on this model"
            if len(models) > 1:
                subject, hint = f"Model {index}'s", "Check the models' order. To use it on these"
            raise ValueError(
                f"{subject} activations at {sae.site} are not those that the SAE was trained on: "
                f"{cause}. {hint} anyway, pass transfer=True."
            )
    return mapping


def compare_model_records(trained: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Return why two results of `build_model_record` are of different models, or None."""
    old, new = (read_record(ModelRecord, fields).all_records for fields in (trained, current))
    return next(filter(None, map(_compare_fingerprints, old, new)), None)


def _find_mismatch(trained: ModelRecord, model: Model, sites: Sequence[Site]) -> str | None:
    if trained.fingerprints:
        current = read_record(ModelRecord, _build_single_record(model, sites))
        return _compare_fingerprints(trained, current)
    # An imported SAE has no fingerprint, only metadata.
    return _compare_versions(trained, model) or _compare_processing(trained, model, sites)


def _compare_versions(trained: ModelRecord, model: Model) -> str | None:
    if trained.name is None:
        return None
    name, actual_name = bridge.resolve_hub_name(trained.name), model.cfg.model_name
    if _normalize_name(name) != _normalize_name(actual_name):
        return f"it is for {name!r}, and this model is {actual_name!r}"
    label = bridge.get_checkpoint_label(name, trained.checkpoint_value, trained.checkpoint_index)
    required = trained.revision or bridge.get_checkpoint_revision(name, label, None)
    branch, commit = bridge.get_requested_revision(model), describe_model(model)["revision"]
    if required not in (None, "main"):
        cached_commit = find_cached_commit(name, required)
        is_same = required in (branch, commit) or (commit and commit == cached_commit)
    elif label is not None or model.cfg.checkpoint_value is not None:
        is_same = label == model.cfg.checkpoint_value
    else:  # A commit hash is assumed to be a pinned version of the final weights.
        is_same = branch in (None, "main", commit) or commit == find_cached_commit(name, None)
    if is_same:
        return None
    expected = _format_version(required or label)
    actual = _format_version(branch or model.cfg.checkpoint_value)
    return f"it is for {name!r} at {expected}, and this model is at {actual}"


def _format_version(revision_or_step: str | int | None) -> str:
    if isinstance(revision_or_step, int):
        return f"checkpoint_value={revision_or_step}"
    return f"revision={revision_or_step or 'main'!r}"


def _normalize_name(name: str) -> str:
    """Strip the owner or directory, because models are moved, mirrored and downloaded."""
    name = re.sub(r"[/\\]snapshots[/\\][0-9a-f]{40}$", "", name.rstrip("/\\"))
    return re.split(r"[/\\]|--", name)[-1].lower().removeprefix("meta-")


def _compare_processing(trained: ModelRecord, model: Model, sites: Sequence[Site]) -> str | None:
    """Compare only the processing steps that affect `sites`."""
    if (required := trained.processing) is None:
        return None
    steps = get_processing_steps(model)
    applied = {step: None if steps is None else step in steps for step in PROCESSING}
    relevant = {step for site in sites for step in _get_relevant_steps(site, required)}
    if (centered := is_centered(model)) is None:
        relevant.discard("center_writing_weights")
    applied["center_writing_weights"] = centered
    if all(applied[step] == (step in required) for step in relevant):
        return None
    return _describe_processing(trained, read_record(ModelRecord, describe_model(model)))


def _get_relevant_steps(site: Site, required: Sequence[str]) -> tuple[str, ...]:
    matches = (suffix for suffix in _STEPS_BY_SUFFIX if re.search(f"({suffix})$", site.name))
    steps = _STEPS_BY_SUFFIX.get(next(matches, ""), PROCESSING)
    # fold_ln adds to the value biases, which has an effect only if those are folded too.
    return (*steps, "fold_ln") if "fold_value_biases" in steps and {*steps} & {*required} else steps


def _describe_processing(trained: ModelRecord, current: ModelRecord) -> str:
    def format_steps(model: ModelRecord) -> str:
        if model.processing:
            return f"weights processed by {', '.join(model.processing)}"
        return "processed weights" if model.weights_processed else "unprocessed weights"

    expected, actual = format_steps(trained), format_steps(current)
    cause = f"the weight processing differs (it had {expected}, and this model has {actual})"
    if trained.processing is None and trained.weights_processed:
        return cause
    return f"{cause}. Use load_model(name, processing=sae.processing)"


def _is_renamed(trained: ModelRecord, current: ModelRecord) -> bool:
    names = {_normalize_name(model.name) for model in (trained, current) if model.name}
    versions = {model.version for model in (trained, current) if model.version}
    return len(names) > 1 or len(versions) > 1


def _compare_fingerprints(trained: ModelRecord, current: ModelRecord) -> str | None:
    is_half = ["16" in (model.dtype or "") for model in (trained, current)]
    error, recentered = 0.0, False
    for old, new in zip(trained.fingerprints, current.fingerprints, strict=False):
        a, b = (torch.tensor(x["values"], dtype=torch.float64) for x in (old, new))
        length = min(len(a), len(b))
        errors = (a[:length] - b[:length]).norm(dim=1) / a[:length].norm(dim=1).clamp(min=1e-30)
        error = max(error, float(errors.median()))
        offsets = zip([old["offset"], new["offset"]], is_half, strict=True)
        (low, _), (high, is_rounded) = sorted(offsets)
        # Rounding alone gives centered activations a small mean.
        recentered |= low < high / 20 and high > (2e-3 if is_rounded else 1e-4)
    recentered &= bool(trained.weights_processed or current.weights_processed)
    tolerance = _TOLERANCE
    if any(is_half):
        tolerance = _RENAMED_HALF_TOLERANCE if _is_renamed(trained, current) else _HALF_TOLERANCE
    if error <= tolerance and not recentered:
        return None
    settings = [(model.weights_processed, model.processing) for model in (trained, current)]
    if recentered or (trained.weights_processed is not None and settings[0] != settings[1]):
        return _describe_processing(trained, current)
    for key in ("name", "revision", "dtype"):
        before, after = getattr(trained, key), getattr(current, key)
        if before and after and before != after:
            return f"the model's {key} was {before!r} and is {after!r} (error {error:.0%})"
    return f"the weights or the hook have changed (error {error:.0%})"

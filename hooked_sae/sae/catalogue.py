"""Published SAEs by name, fetched by SAELens's loaders and converted by `formats.saelens`."""

import os
import pickle
from dataclasses import replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from hooked_sae.io import serialization
from hooked_sae.sae import files
from hooked_sae.sae.formats import saelens
from hooked_sae.sae.formats.common import Arguments
from hooked_sae.sae.formats.overrides import LoadOverrides
from hooked_sae.sae.formats.source import SAESource

if TYPE_CHECKING:
    from hooked_sae.sae.module import SAE

# Keyed by loader name, so that the error precedes any download.
_UNSUPPORTED_LOADERS = {
    "temporal": "the architecture 'temporal'",
    "befond": "the architecture 'befond'",
    # SAELens sums its decoders for all later layers, which reconstructs none of them.
    "mntss_clt_layer_transcoder": "a cross-layer transcoder",
}
# The first loader names the base model of a distilled one; the second drops the model's owner.
_MODEL_FROM_CATALOGUE = ("llama_scope_r1_distill", "dictionary_learning_1")
_UNSAFE_LOADING = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


def load_pretrained[S: SAE](
    sae_class: type[S], release: str, sae_id: str, overrides: LoadOverrides
) -> S:
    entry = _find_release(release, sae_id)
    source = SAESource(overrides, entry.repo_id, entry.saes_map[sae_id])
    if entry.conversion_func in _UNSUPPORTED_LOADERS:
        raise source.build_unsupported_error(_UNSUPPORTED_LOADERS[entry.conversion_func])
    return files.build_sae(sae_class, source, lambda: _read_release(source, entry, sae_id))


def _find_release(release: str, sae_id: str) -> Any:
    try:
        from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
    except ModuleNotFoundError as error:
        raise ImportError(
            'SAE.from_pretrained uses SAELens\'s catalogue: pip install "hooked-sae[saelens]". '
            "SAE.load opens a Hub repository or a directory without it."
        ) from error
    catalogue = get_pretrained_saes_directory()
    if release not in catalogue:
        same_repo = [name for name, entry in catalogue.items() if entry.repo_id == release]
        nearest = same_repo or get_close_matches(str(release), catalogue, cutoff=0)
        raise ValueError(
            f"The catalogue has no release {release!r}; the nearest are {', '.join(nearest)}. "
            "For a Hub repository or a directory, use SAE.load."
        )
    if sae_id not in (ids := catalogue[release].saes_map):
        nearest = get_close_matches(str(sae_id), ids, cutoff=0)
        raise ValueError(f"{release} has no SAE {sae_id!r}; the nearest are {', '.join(nearest)}.")
    return catalogue[release]


def _read_release(source: SAESource, entry: Any, sae_id: str) -> Arguments:
    from sae_lens.loading.pretrained_sae_loaders import NAMED_PRETRAINED_SAE_LOADERS

    loader = NAMED_PRETRAINED_SAE_LOADERS[entry.conversion_func or "sae_lens"]
    options = (entry.config_overrides or {}) | {"dtype": "float32"}
    # SAELens leaves `weights_only` at torch's safe default, which this variable would disable.
    unsafe_loading = os.environ.pop(_UNSAFE_LOADING, None)
    try:
        cfg, tensors, _ = loader(entry.repo_id, entry.saes_map[sae_id], "cpu", False, options)
    except pickle.UnpicklingError as error:
        raise serialization.build_unsafe_weights_error(source) from error
    finally:
        if unsafe_loading is not None:
            os.environ[_UNSAFE_LOADING] = unsafe_loading
    cfg = saelens.flatten_config(source, cfg)
    if entry.conversion_func in _MODEL_FROM_CATALOGUE or not cfg.get("model_name"):
        cfg["model_name"] = entry.model
    overrides = source.overrides
    if cfg.get("normalize_activations") == "expected_average_only_in" and not overrides.normalize:
        scale = overrides.scale or entry.norm_scaling_factor.get(sae_id)
        source.overrides = replace(overrides, scale=scale)
    return saelens.convert_sae(source, cfg, {name: t.float() for name, t in tensors.items()})

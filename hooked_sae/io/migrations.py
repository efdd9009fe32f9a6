"""Checkpoint format versions, and one migration per step. No other module knows old formats."""

from typing import Any

import torch
from torch import Tensor

Json = dict[str, Any]
State = dict[str, Tensor]

CHECKPOINT_VERSION = 2

_V1_TENSOR_KEYS = {
    "silent_for": "tokens_since_active",
    "candidates": "dead_indices",
    "reviewed_l0": "synced_l0",
    "unit": "latent_scale",
    "weight": "sparsity_coefficient",
    "units.": "normalizer.",
    "first.": "exp_avg.",
    "second.": "exp_avg_sq.",
}
"""Version 1 keys and their version 2 names. An entry that ends in a dot is a prefix."""

_FIRST_RELEASE_DEFAULTS: Json = {
    "precision": "auto",
    "data_seed": 0,
    "seed": 0,
    "skip": False,
    "revival": {
        "kind": "GhostGrads",
        "weight": 0.25,
        "lift": 0.1,
        "by_dead_fraction": False,
        "detach_norm": False,
    },
    "JumpReLU": {"bandwidth": 0.4},
    "AuxK": {"weight": 1 / 32},
    "Resample": {"times": 4},
}
_FIRST_RELEASE_WARNING = (
    "This run was started by hooked_sae 0.1.0, whose data digest and held-out split cannot be "
    "reproduced. The data's content was not checked against the original, and a report without "
    "eval_data may include data that was trained on. Evaluate the SAE on separate data."
)
_OLD_SPLIT_WARNING = (
    "This run was started by an earlier version of hooked_sae, which held out other text. A new "
    "report without eval_data may include data that was trained on. Pass eval_data, or evaluate "
    "the SAE on separate data."
)


def migrate_checkpoint(version: int, run: Json, states: list[State]) -> tuple[Json, list[State]]:
    """Convert the contents of run.json, and each SAE's trainer state, to the current version."""
    for migrate in _MIGRATIONS[version - 1 :]:
        run, states = migrate(run, states)
    return run, states


def _migrate_from_v1(run: Json, states: list[State]) -> tuple[Json, list[State]]:
    """Commits 208fa5d (0.1.0) and 95d4697 both wrote version 1. Only the second has a `request`."""
    config = {"reuse": 1} | run["settings"]
    config["recipes"] = [{"anneal": 1, "dead_lr": None} | recipe for recipe in config["recipes"]]
    for loader_state in run["feeds"]:
        if "dealt" in loader_state:
            loader_state["consumed_token_count"] = loader_state.pop("dealt")
        else:
            loader_state.update(position=loader_state.pop("at"), surplus=0)
    is_first_release = "request" not in run
    request = _infer_request(config) if is_first_release else run["request"]
    # 95d4697 kept the data description of a 0.1.0 run that it resumed.
    data = config["data"]
    warnings = []
    if "pack" not in data and data.get("held_out") is not True:
        _migrate_first_release_data(data, request["text"], run["feeds"])
        warnings = [_FIRST_RELEASE_WARNING]
    elif "context" in data:
        _migrate_second_release_data(config, run["feeds"])
        warnings = [_OLD_SPLIT_WARNING] if "held_out" in data else []
    specified = request["settings"] | {"data": request["text"]}
    specified["recipes"] = {str(i): recipe for i, recipe in enumerate(request["recipes"])}
    migrated = {
        "config": config,
        "specified_fields": _list_paths(specified),
        "models": run["models"],
        "wandb_id": run["wandb_id"],
        "history": run["history"],
        "warnings": warnings,
        "tokens": int(states[0]["step"]) * config["batch_size"] // config["reuse"],
        "dataloader_states": run["feeds"],
    }
    return migrated, [_migrate_v1_tensors(state) for state in states]


def _infer_request(config: Json) -> Json:
    """0.1.0 did not record the call. A value that differs from its default was specified."""
    all_defaults = _FIRST_RELEASE_DEFAULTS | {"GhostGrads": _FIRST_RELEASE_DEFAULTS["revival"]}

    def drop_defaults(values: Json, defaults: Json) -> Json:
        return {
            name: drop_defaults(value, all_defaults.get(value["kind"], {}))
            if name in ("activation", "revival") and value
            else value
            for name, value in values.items()
            if value != defaults.get(name) and name not in ("start_from", "kind")
        }

    settings = {name: config[name] for name in ("precision", "data_seed")}
    recipes = [drop_defaults(recipe, all_defaults) for recipe in config["recipes"]]
    return {"settings": drop_defaults(settings, all_defaults), "text": {}, "recipes": recipes}


def _migrate_first_release_data(data: Json, text: Json, loader_states: list[Json]) -> None:
    """Drop the digest, and restart the current epoch, because the text is now in another order."""
    del data["digest"]
    if "context" not in data:  # Activations, without a model.
        return
    if "held_out" in data:
        data["held_out"] = True
    if "bytes" in data:  # 0.1.0 packed everything but a tensor of token ids.
        data["pack"] = True
        text.update(pack=True, context=data["context"])
    for loader_state in loader_states:
        key = "start" if "start" in loader_state else "position"
        loader_state[key] = [loader_state[key][0], 0, 0, [0], ""]


def _migrate_second_release_data(config: Json, loader_states: list[Json]) -> None:
    """Drop what 95d4697 derived from its held-out split, its first window or its chat format."""
    data = config["data"]
    data.pop("distinct", None)
    is_comparable = data.get("pack") is not False and data.get("bytes", 0) < 2**23
    if not is_comparable or config["data_seed"] != 0:
        data.pop("digest", None)
    for state in (s.get("start") or s["position"] for s in loader_states):
        state[4] = state[4] if is_comparable else ""  # The window's digest.


def _list_paths(values: Json, prefix: str = "") -> list[str]:
    paths = []
    for name, value in values.items():
        paths.append(prefix + name)
        if isinstance(value, dict):
            paths += _list_paths(value, f"{prefix}{name}.")
    return paths


def _migrate_v1_tensors(state: State) -> State:
    d_sae, d_out = state["sae.W_dec"].shape
    defaults = {"widths": torch.tensor([d_out]), "decoder_norms": torch.ones(d_sae, 1)}
    migrated = {}
    for key, tensor in (defaults | state).items():
        head, dot, tail = key.partition(".")
        migrated[_V1_TENSOR_KEYS.get(head + dot, head + dot) + tail] = tensor
    return migrated


_MIGRATIONS = [_migrate_from_v1]
"""Entry `n - 1` converts version `n` to version `n + 1`."""

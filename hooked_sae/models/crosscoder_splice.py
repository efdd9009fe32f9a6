"""Splicing of a crosscoder, whose input is incomplete when its first site fires."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hooked_sae.models.bridge import Model, get_model_device, is_partial_pass, isolate_hooks
from hooked_sae.models.sites import (
    Activations,
    Site,
    SiteMapping,
    capture_sites,
    edit_site,
    get_hook_points,
    group_by_model,
)

TensorFn = Callable[..., Tensor]


class _ThreadState(threading.local):
    is_lookahead = False
    """Lookahead passes are not edited, or two spliced models would recurse infinitely."""


_thread_state = _ThreadState()


def register_crosscoder_edit(
    model: Model, mapping: SiteMapping, edit: TensorFn, get_mask: TensorFn, stack: ExitStack
) -> None:
    """Set the target sites in `model` to their slices of `edit(input, target, mask)`.

    Before each forward pass, a lookahead pass over the same tokens captures the other sites.
    """
    pass_state, groups = threading.local(), group_by_model(model, mapping.sites)
    if len(groups[model]) == 1:
        del groups[model]

    def start_pass(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not _thread_state.is_lookahead:
            vars(pass_state).clear()
            pass_state.activations = _run_lookahead(groups, args, kwargs)

    def edit_target(site: Site, y: Activations) -> Activations:
        if _thread_state.is_lookahead:
            return y
        if "outputs" not in vars(pass_state):
            activations = vars(pass_state).pop("activations") | {site: y}
            output = edit(
                mapping.concat_inputs(activations), mapping.concat_targets(activations), get_mask(y)
            )
            pass_state.outputs = mapping.split_output(output)
        return torch.where(get_mask(y), pass_state.outputs.pop(site).to(y), y)

    hf_model = model.original_model
    stack.enter_context(hf_model.register_forward_pre_hook(start_pass, with_kwargs=True))
    for site in group_by_model(model, mapping.writes).get(model, ()):
        stack.enter_context(edit_site(get_hook_points(model), site, partial(edit_target, site)))


def _run_lookahead(
    groups: dict[Model, list[Site]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[Site, Activations]:
    cache, tokens = kwargs.get("past_key_values"), args[0] if args else kwargs.get("input_ids")
    is_cached = cache is not None and cache.get_seq_length() > 0
    if is_cached or tokens is None or any(map(is_partial_pass, groups)):
        raise ValueError(
            "A crosscoder computes its latents in a separate, complete forward pass. Pass "
            "tokens, without start_at_layer or stop_at_layer, and generate with "
            'use_past_kv_cache=False. Steering with mode="add" has no such limits.'
        )
    arguments = {name: kwargs.get(name) for name in ("attention_mask", "position_ids")}
    arguments["input_ids"] = tokens
    activations: dict[Site, Activations] = {}
    _thread_state.is_lookahead = True
    try:
        for model, sites in groups.items():
            inputs = {
                k: v.to(get_model_device(model)) for k, v in arguments.items() if v is not None
            }
            forward = partial(model.original_model, **inputs, use_cache=False)
            with isolate_hooks(model):
                activations |= capture_sites(get_hook_points(model), forward, sites)
    finally:
        _thread_state.is_lookahead = False
    return activations

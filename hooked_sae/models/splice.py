"""Splicing of SAEs into a model, with their intermediate tensors exposed as hook points."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from hooked_sae.models import bridge
from hooked_sae.models.bridge import Model, add_hook_point
from hooked_sae.models.crosscoder_splice import TensorFn, register_crosscoder_edit
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.models.hooks import attach_hook
from hooked_sae.models.multi_model import Models, as_models
from hooked_sae.models.sites import (
    Activations,
    Site,
    SiteMapping,
    edit_site,
    get_hook_points,
    group_by_model,
)
from hooked_sae.models.special_tokens import (
    get_special_token_ids,
    get_tokenization_config,
    is_first_token_unmasked,
)
from hooked_sae.models.torch_internals import get_tensor_version
from hooked_sae.sae.module import SAE

SAE_HOOK_SUFFIXES = ("input", "acts_pre", "acts_post", "recons", "error", "output")

SpliceFunction = Callable[[SAE, Activations, Activations, Bool[Tensor, "batch pos 1"]], Activations]
"""Maps the SAE on its device, its input, its target and the token mask to a new target."""


class Intervention(NamedTuple):
    sae: SAE
    site_mapping: SiteMapping
    edit: SpliceFunction
    is_additive: bool = False
    """Whether it adds a constant to the target. It may receive zeros."""


def copy_sae_to_device(sae: SAE, device: torch.device) -> SAE:
    """Return `sae`, or if it is on the CPU, a copy on `device` whose gradients flow back to it."""
    if not sae.W_enc.is_cpu or device.type == "cpu":
        return sae
    return copy.deepcopy(sae, {id(weight): weight.to(device) for weight in sae.parameters()})


def check_no_intervention(model: Model) -> None:
    if bridge.is_intervened(model):
        raise RuntimeError(
            "Metrics require the clean model, but a splice or steer block is open on it. "
            "Call this outside the block."
        )


def as_sae_list(saes: SAE | Sequence[SAE]) -> list[SAE]:
    sae_list = list(saes) if isinstance(saes, list | tuple) else [saes]
    if not sae_list:
        raise ValueError("The list of SAEs is empty.")
    return sae_list  # type: ignore[return-value]


@contextmanager
def splice[M: Models](
    model: M, sae: SAE | Sequence[SAE], error_term: bool = False, *, transfer: bool = False
) -> Iterator[M]:
    """Replace activations by an SAE's reconstruction inside a `with` block.

    BOS, EOS, padding and each sequence's first token are unchanged and have no active latents.
    Strings are tokenized as they are outside the block.

    Args:
        model: The model, or the list of models of a crosscoder, which is spliced into each.
        sae: An SAE or a list of SAEs.
        error_term: Add the reconstruction error, so that only edited latents change the output.
        transfer: Accept a model other than the one that the SAE was trained on.

    Returns:
        A context manager that yields `model`.

    Raises:
        ValueError: An SAE does not match `model`, or its site is already spliced.
        RuntimeError: Another thread is splicing or steering `model`.
    """
    saes = as_sae_list(sae)
    mappings = [resolve_sites(model, spliced_sae, transfer) for spliced_sae in saes]
    with ExitStack() as stack:
        for edited_model in dict.fromkeys(as_models(model)):
            edits = [_Reconstruction(error_term) for _ in saes]
            interventions = list(map(Intervention, saes, mappings, edits))
            stack.enter_context(apply_interventions(edited_model, interventions))
            for spliced_sae, edit in zip(saes, edits, strict=True):
                head = "" if spliced_sae.head is None else f".{spliced_sae.head}"
                for suffix in SAE_HOOK_SUFFIXES:
                    name = f"{spliced_sae.reads[0].name}{head}.hook_sae_{suffix}"
                    edit.points[suffix] = stack.enter_context(add_hook_point(edited_model, name))
        yield model


@contextmanager
def apply_interventions(model: Model, interventions: Sequence[Intervention]) -> Iterator[None]:
    """Apply each edit at its SAE's target sites in `model`."""
    with bridge.lock_interventions(model), ExitStack() as stack:
        tracker = _TokenTracker(model, [item.sae for item in interventions], stack)
        for sae, mapping, edit, is_additive in interventions:
            register = _register_replacement
            if sae.is_crosscoder:
                register = _register_additions if is_additive else register_crosscoder_edit
            register(model, mapping, _bind_sae(edit, sae), tracker.get_mask, stack)
        yield


def _bind_sae(edit: SpliceFunction, sae: SAE) -> TensorFn:
    """Bind `edit` to a copy of `sae` on the input's device, which is renewed when it is stale."""
    device_copy, cache_key = sae, None

    def apply_edit(x: Activations, y: Activations, mask: Tensor) -> Activations:
        nonlocal device_copy, cache_key
        versions = [(id(weight), get_tensor_version(weight)) for weight in sae.parameters()]
        key = x.device, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), versions
        if key != cache_key:
            device_copy, cache_key = copy_sae_to_device(sae, x.device), key
        return edit(device_copy, x, y, mask)

    return apply_edit


def _register_replacement(
    model: Model, mapping: SiteMapping, edit: TensorFn, get_mask: TensorFn, stack: ExitStack
) -> None:
    (target,) = mapping.writes
    points, pass_state = get_hook_points(model), threading.local()

    def store_input(site: Site, tensor: Tensor) -> None:
        vars(pass_state).setdefault("inputs", {})[site] = site.select_activations(tensor).clone()

    def edit_target(y: Activations) -> Activations:
        activations = vars(pass_state).pop("inputs", {}) | {target: y}
        return edit(mapping.concat_inputs(activations), y, get_mask(y))

    for site in set(mapping.reads) - {target}:
        stack.enter_context(
            attach_hook(points(site.name), partial(store_input, site), run_last=True)
        )
    stack.enter_context(edit_site(points, target, edit_target))


def _register_additions(
    model: Model, mapping: SiteMapping, edit: TensorFn, get_mask: TensorFn, stack: ExitStack
) -> None:
    def add_offset(site: Site, y: Activations) -> Activations:
        x, zeros = (y.new_zeros(*y.shape[:2], width) for width in (mapping.d_in, mapping.d_out))
        return y + mapping.split_output(edit(x, zeros, get_mask(y)))[site]

    for site in group_by_model(model, mapping.writes).get(model, ()):
        stack.enter_context(edit_site(get_hook_points(model), site, partial(add_offset, site)))


class _PassState(threading.local):
    tokens: Tensor | None = None
    attention_mask: Tensor | None = None
    is_cached = False
    """Whether the pass continues from a KV cache."""


class _TokenTracker:
    """Tracks the current pass's token mask, and warns once about a tokenization mismatch."""

    def __init__(self, model: Model, saes: Sequence[SAE], stack: ExitStack) -> None:
        self.model, self._state = model, _PassState()
        self._configs = {get_tokenization_config(model, sae) for sae in saes}
        hf_model, embed_input = model.original_model, get_hook_points(model)("embed.hook_in")
        stack.enter_context(hf_model.register_forward_pre_hook(self._start_pass, with_kwargs=True))
        stack.enter_context(attach_hook(embed_input, self._store_tokens, run_last=True))

    def _start_pass(self, _: Any, __: Any, kwargs: dict[str, Any]) -> None:
        mask, cache = kwargs.get("attention_mask"), kwargs.get("past_key_values")
        self._state.tokens = None
        self._state.attention_mask = mask if getattr(mask, "ndim", 0) == 2 else None
        self._state.is_cached = cache is not None and cache.get_seq_length() > 0

    def _store_tokens(self, tokens: Tensor) -> None:
        self._state.tokens = tokens
        if self._configs and not self._state.is_cached and (message := self._find_mismatch(tokens)):
            self._configs = set()
            warnings.warn(message, stacklevel=1)

    def _get_positions(self, x: Tensor) -> Int[Tensor, "batch pos"]:
        """Return each token's position among the attended tokens, from 1. Padding has 0."""
        if (mask := self._state.attention_mask) is not None:
            mask = mask.to(x.device) != 0
            return (mask.cumsum(1) * mask)[:, -x.shape[1] :].expand(x.shape[:2])
        start = 2 if self._state.is_cached else 1
        return torch.arange(start, start + x.shape[1], device=x.device).expand(x.shape[:2])

    def get_mask(self, x: Activations) -> Bool[Tensor, "batch pos 1"]:
        mask = self._get_positions(x) > (0 if is_first_token_unmasked(self.model) else 1)
        tokens = self._state.tokens
        # A pass that starts from embeddings or a later layer has no tokens.
        if tokens is not None and tokens.shape == x.shape[:2]:
            mask &= bridge.is_regular_token(self.model, tokens).to(x.device)
        return mask[..., None]

    def _find_mismatch(self, tokens: Tensor) -> str | None:
        bos = get_special_token_ids(self.model).bos
        if bos is None or tokens.ndim != 2:
            return None
        bos_positions = self._get_positions(tokens) * (tokens == bos)
        bos_first, bos_second = ((bos_positions == n).any(1).tolist() for n in (1, 2))
        for config in self._configs:
            if config.bos is not None and config.bos != all(bos_first):
                return (
                    f"This SAE was trained on rows {'with' if config.bos else 'without'} BOS, "
                    f"unlike these tokens. Pass prepend_bos={config.bos} to the model."
                )
            if config.bos and all(bos_second):
                return (
                    "These tokens start with BOS twice, unlike this SAE's training data. A chat "
                    "template adds BOS itself: pass prepend_bos=False to the model."
                )
            if config.context and tokens.shape[1] > config.context:
                return (
                    f"This SAE was trained on rows of {config.context} tokens, and may fit longer "
                    "sequences less well. Check it with evaluate and Text(..., context=...)."
                )
        return None


class _Reconstruction:
    def __init__(self, error_term: bool) -> None:
        self.error_term = error_term
        self.points: dict[str, nn.Module] = {}

    def __call__(
        self, sae: SAE, x: Activations, original: Activations, mask: Tensor
    ) -> Activations:
        points = self.points
        x, y = x.to(sae.W_enc), original.to(sae.W_enc)
        mask = mask.to(y.device)

        # The error is that of the unedited SAE, or it would cancel every edit.
        clean = sae.decode(sae.encode(x) * mask, x) if self.error_term else None
        x = points["input"](x.clone())
        pre_activations = points["acts_pre"](sae.pre_activations(x))
        latents = points["acts_post"](sae.apply_activation(pre_activations) * mask)
        recons = points["recons"](sae.decode(latents, x))
        if clean is None:
            points["error"](y - recons)
            return points["output"](torch.where(mask, recons, y)).to(original)
        # Written as differences, which are exactly zero until something is edited.
        error = y - clean
        delta = (recons - clean) + (points["error"](error.clone()) - error)
        return points["output"](original + (delta * mask).to(original))

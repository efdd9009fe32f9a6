"""Hook sites: resolution by name, activation capture and activation replacement."""

import difflib
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from hooked_sae.models import bridge
from hooked_sae.models.bridge import Model
from hooked_sae.models.hooks import attach_hook
from hooked_sae.sae.hook import Hook

ActivationBatch = dict[Any, Float[Tensor, "tokens width"]]
"""The same tokens' activations at each site."""
Activations = Float[Tensor, "batch pos width"]
HookPointLookup = Callable[[str], nn.Module]
"""Maps a canonical name to the module whose output is that hook point's tensor."""
_COMMON_HOOK = re.compile(r"hook_(resid_\w+|attn_out|mlp_out|post|z)$|\.mlp\.hook_in$")


@dataclass(frozen=True)
class Site:
    name: str
    """The canonical name."""
    head: int | None = None
    width: int = 0
    attention: str | None = None
    """For resid_mid, the canonical name of the attention output."""
    model: int | None = None
    """The index of its model in a list of models."""
    owner: Model | None = field(default=None, compare=False, repr=False)
    """That model. None means the caller's default model."""

    @property
    def is_resid_mid(self) -> bool:
        return self.attention is not None

    @property
    def layer(self) -> int:
        """The first block whose output can depend on this site."""
        return int(match[1]) if (match := re.match(r"blocks\.(\d+)\.", self.name)) else 0

    @property
    def summands(self) -> tuple["Site", ...]:
        """The terms of resid_mid: the block's input and its attention's output."""
        if self.attention is None:
            return ()
        return Site(f"blocks.{self.layer}.hook_in"), Site(self.attention)

    def select_activations(self, tensor: Tensor) -> Activations:
        return tensor.flatten(2)[..., self._columns]

    def replace_activations(self, tensor: Tensor, replacement: Activations) -> Tensor:
        if self.head is None:
            return replacement.to(tensor).reshape(tensor.shape)
        result = tensor.flatten(2).clone()
        result[..., self._columns] = replacement.to(tensor)
        return result.view_as(tensor)

    @property
    def _columns(self) -> slice:
        if self.head is None:
            return slice(None)
        return slice(self.head * self.width, (self.head + 1) * self.width)


@dataclass(frozen=True)
class SiteMapping:
    """The sites that an SAE reads and writes, concatenated to form its input and its target.

    A plain SAE reads and writes one site, a transcoder reads one and writes another, and a
    crosscoder reads and writes several.
    """

    reads: tuple[Site, ...]
    writes: tuple[Site, ...]

    @property
    def sites(self) -> list[Site]:
        return list(dict.fromkeys([*self.reads, *self.writes]))

    @property
    def d_in(self) -> int:
        return sum(site.width for site in self.reads)

    @property
    def d_out(self) -> int:
        return sum(site.width for site in self.writes)

    @property
    def is_crosscoder(self) -> bool:
        return len(self.reads) > 1 or len(self.writes) > 1

    @property
    def widths(self) -> list[int]:
        return [site.width for site in self.writes]

    def get_last_model(self, default_model: Model) -> Model:
        """Return the last model, whose tokenizer is used."""
        return get_site_model(max(self.reads, key=lambda site: site.model or 0), default_model)

    def select_source(self, index: int) -> "SiteMapping":
        """Return the mapping of `sae.source(index)`."""
        return SiteMapping(self.reads, (self.writes[index],))

    def concat_inputs(self, activations: Mapping[Site, Tensor]) -> Float[Tensor, "... d_in"]:
        return _concat_features([activations[site] for site in self.reads])

    def concat_targets(self, activations: Mapping[Site, Tensor]) -> Float[Tensor, "... d_out"]:
        return _concat_features([activations[site] for site in self.writes])

    def split_output(self, output: Float[Tensor, "... d_out"]) -> dict[Site, Tensor]:
        """Return each target site's slice of an SAE's output."""
        tensors = output.split(self.widths, -1)
        return dict(zip(self.writes, tensors, strict=True))


def _concat_features(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat([tensor.to(tensors[0].device) for tensor in tensors], -1)


def group_by_model(default_model: Model, sites: Sequence[Site]) -> dict[Model, list[Site]]:
    groups: dict[Model, list[Site]] = {}
    for site in dict.fromkeys(sites):
        groups.setdefault(get_site_model(site, default_model), []).append(site)
    return groups


def get_site_model(site: Site, default_model: Model) -> Model:
    return default_model if site.owner is None else site.owner


def build_probe_tokens(model: Model) -> Int[Tensor, "1 pos"]:
    """Return a fixed sequence that needs no tokenizer. Saved fingerprints depend on these ids."""
    ids = (torch.arange(min(9, model.cfg.n_ctx)) * 397 + 11) % min(model.cfg.d_vocab, 4000)
    ids[0] = bridge.get_boundary_token_ids(model)[0] or 0
    return ids[None].to(bridge.get_model_device(model))


def find_site(model: Model, hook: str, head: int | None = None) -> Site:
    """Resolve an alias or canonical name, and verify with one forward pass that it fires."""
    bridge.check_model(model)
    points, model_name = model.hook_dict, model.cfg.model_name
    if hook not in points:
        raise ValueError(f"{model_name} has no hook {hook!r}. {_suggest_hooks(model, hook)}")
    site = Site(points[hook].name)
    block = f"blocks.{site.layer}"
    # With no norm before the MLP, as in OLMo-2, resid_mid and the MLP's input share a hook point.
    # The name selects either the residual stream or only the MLP branch.
    if points.get(f"{block}.hook_resid_mid") is points[hook] and ".mlp." not in hook:
        attention = points.get(f"{block}.hook_attn_out") or points[f"{block}.linear_attn.hook_out"]
        site = replace(site, attention=attention.name)
    # The sequence length differs from the head counts, so that the axes can be distinguished.
    length = max({7, 5, 3} - {model.cfg.n_heads, model.cfg.n_key_value_heads})
    tokens = build_probe_tokens(model)[:, :length].repeat(2, 1)
    activations = probe_sites(model, tokens, [site, *site.summands])
    if (x := activations.get(site)) is None:
        raise ValueError(f"{hook} does not fire in {model_name}. {_suggest_hooks(model, hook)}")
    if x.shape[:2] != tokens.shape:
        raise ValueError(f"{hook} is not one vector per token. {_suggest_hooks(model, hook)}")
    terms = [activations[term].to(x.device) for term in site.summands if term in activations]
    if site.is_resid_mid and not (len(terms) == 2 and torch.equal(x, torch.add(*terms))):
        raise ValueError(
            f"In {model_name}, {hook} is not resid_pre + attn_out, so an SAE cannot be "
            f"spliced in there. Use {block}.hook_resid_pre or hook_resid_post."
        )
    if head is None:
        return replace(site, width=x.shape[-1])
    if points.get(f"{block}.attn.hook_z") is not points[hook]:
        raise ValueError(f"head={head} needs a hook such as {block}.attn.hook_z.")
    if head not in range(model.cfg.n_heads):
        raise ValueError(f"head={head} is out of range for {model.cfg.n_heads} heads.")
    return replace(site, head=head, width=x.shape[-1] // model.cfg.n_heads)


def find_site_mapping(
    models: Sequence[Model], reads: Sequence[Hook], writes: Sequence[Hook]
) -> SiteMapping:
    hooks = list(dict.fromkeys([*reads, *writes]))
    if (indices := {hook.model or 0 for hook in hooks}) != set(range(len(models))):
        raise ValueError(
            f"hook={[*map(str, reads)]} requires {len(indices)} model(s), got {len(models)}. "
            "Pass a list only for a crosscoder: all its models, in index order."
        )

    def resolve_hook(hook: Hook) -> Site:
        model = models[hook.model or 0]
        site = find_site(model, hook.name, hook.head)
        return site if hook.model is None else replace(site, model=hook.model, owner=model)

    sites = {hook: resolve_hook(hook) for hook in hooks}
    mapping = SiteMapping(*(tuple(sites[hook] for hook in side) for side in (reads, writes)))
    if len(set(mapping.reads)) < len(reads):
        raise ValueError(f"Two of {', '.join(map(str, reads))} are names for the same site.")
    if len(reads) == 1 and mapping.reads != mapping.writes:
        first = next(iter(probe_sites(models[0], build_probe_tokens(models[0]), mapping.sites)))
        if first not in mapping.reads:
            target = writes[mapping.writes.index(first)]
            raise ValueError(f"The target {target} is computed before the input {reads[0]}.")
    return mapping


def _suggest_hooks(model: Model, hook: str) -> str:
    candidates = [name for name in model.hook_dict if name != hook and _COMMON_HOOK.search(name)]
    matches = difflib.get_close_matches(str(hook), candidates, n=4, cutoff=0)
    return f"The nearest valid ones: {', '.join(matches)}. It has {model.cfg.n_layers} blocks."


class _StopForward(BaseException):
    """Ends a forward pass early."""


def capture_sites(
    points: HookPointLookup, forward: Callable[[], Any], sites: Sequence[Site]
) -> dict[Site, Activations]:
    """Run `forward` only up to the last of `sites`. The result is in execution order."""
    activations: dict[Site, Activations] = {}

    def store_activations(site: Site, tensor: Tensor) -> None:
        x = tensor.flatten() if tensor.ndim < 3 else site.select_activations(tensor)
        is_last = len(activations) + (site not in activations) == len(set(sites))
        activations[site] = x if is_last else x.clone()  # Later layers could modify it in place.
        if is_last:
            raise _StopForward

    with ExitStack() as stack, suppress(_StopForward):
        for site in dict.fromkeys(sites):
            hook = partial(store_activations, site)
            stack.enter_context(attach_hook(points(site.name), hook, thread_local=True))
        forward()
    return activations


def probe_sites(model: Model, tokens: Tensor, sites: Sequence[Site]) -> dict[Site, Activations]:
    with bridge.disable_hooks(model):
        return capture_sites(get_hook_points(model), lambda: model(tokens, use_cache=False), sites)


def get_hook_points(model: Model) -> HookPointLookup:
    return bridge.get_hook_registry(model).__getitem__


@contextmanager
def edit_site(
    points: HookPointLookup, site: Site, edit: Callable[[Activations], Activations]
) -> Iterator[None]:
    """Replace the site's activations for everything downstream."""
    if not site.is_resid_mid:
        select, write = site.select_activations, site.replace_activations
        with attach_hook(points(site.name), lambda y: write(y, edit(select(y)))):
            yield
        return
    # A value returned at resid_mid would reach the MLP but not the skip connection, so the
    # attention output is changed instead, such that the sum equals the edited value.
    block_input, attention = (points(summand.name) for summand in site.summands)
    pass_state = threading.local()

    def store_block_input(tensor: Tensor) -> None:
        pass_state.block_input = tensor

    def edit_attention_output(attn_out: Tensor) -> Tensor:
        resid_pre = vars(pass_state).pop("block_input").to(attn_out.device)
        resid_mid = resid_pre + attn_out
        replacement = edit(resid_mid).to(resid_mid)
        exact = torch.where(replacement == resid_mid, attn_out, replacement - resid_pre).detach()
        return exact + ((replacement - resid_pre) - (replacement - resid_pre).detach())

    store_input = attach_hook(block_input, store_block_input, run_last=True)
    with store_input, attach_hook(attention, edit_attention_output, run_last=True):
        yield

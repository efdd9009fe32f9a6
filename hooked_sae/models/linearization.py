"""Makes a model linear between its MLPs, by freezing norm scales, attention patterns and gates."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hooked_sae.models import bridge
from hooked_sae.models.bridge import Model
from hooked_sae.models.hooks import HookFunction, attach_hook

_GATE_HOOK = re.compile(
    r"blocks\.\d+\.(attn\.hook_q_gate|per_layer_input_gate\.hook_out"
    r"|linear_attn\.hook_(q|k|beta|log_decay|gate_input))"
)


class _FrozenFactors(TorchFunctionMode):
    """Freezes, in this thread, the factors that have no hook point.

    They are the reciprocal scale of an RMS norm that TransformerLens does not decompose, and,
    while `is_in_convolution`, the sigmoid in the SiLU on the values of linear attention.
    """

    def __init__(self, freeze: HookFunction) -> None:
        super().__init__()
        self.freeze, self.is_in_convolution = freeze, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_in_convolution and func is torch.nn.functional.silu:
            return args[0] * self.freeze(args[0].sigmoid())
        result = func(*args, **kwargs or {})
        is_rsqrt = func in (torch.rsqrt, Tensor.rsqrt) or (
            func in (torch.pow, Tensor.pow) and isinstance(args[-1], float) and args[-1] == -0.5
        )
        is_norm_scale = is_rsqrt and result.ndim > 1 and result.shape[-1] == 1
        return self.freeze(result) if is_norm_scale else result


@contextmanager
def freeze_norm_scales(
    model: Model, freeze: HookFunction = Tensor.detach
) -> Iterator[_FrozenFactors]:
    """Apply `freeze` to every norm's scale. The default makes it a constant for autograd."""
    points = bridge.get_hook_registry(model)
    with ExitStack() as stack, warnings.catch_warnings(), _FrozenFactors(freeze) as factors:
        warnings.filterwarnings("ignore", "A forward hook edited hook_scale")
        for point in {point for name, point in points.items() if name.endswith(".hook_scale")}:
            stack.enter_context(attach_hook(point, freeze))
        yield factors


@contextmanager
def freeze_patterns_and_norms(model: Model, freeze: HookFunction) -> Iterator[None]:
    """Apply `freeze` to every norm scale, attention pattern and gate outside the MLPs."""
    points = bridge.get_hook_registry(model)
    names = [name for name in points if _GATE_HOOK.fullmatch(name)]
    for name in points:
        if name.endswith(".hook_pattern"):
            names += _list_pattern_hooks(model, name.removesuffix(".hook_pattern"))
    with freeze_norm_scales(model, freeze) as factors, ExitStack() as stack:

        def enter_convolution(_: Tensor) -> None:
            factors.is_in_convolution = True

        def exit_convolution(_: Tensor) -> None:
            factors.is_in_convolution = False

        for point in {points[name] for name in names}:
            stack.enter_context(attach_hook(point, freeze))
        for name, point in points.items():
            if name.endswith(".linear_attn.hook_v_pre_conv"):
                stack.enter_context(attach_hook(point, enter_convolution))
            elif name.endswith(".linear_attn.hook_v"):
                stack.enter_context(attach_hook(point, exit_convolution))
        yield


def _list_pattern_hooks(model: Model, attention: str) -> list[str]:
    """Return the pattern's hook, or the queries' and keys' if the pattern cannot be edited."""
    if bridge.is_pattern_editable(model, attention):
        return [f"{attention}.hook_pattern"]
    points, names = bridge.get_hook_registry(model), []
    for side in "qk":  # After the norm, because the values may share the keys' projection.
        candidates = f"{attention}.{side}_norm.hook_out", f"{attention}.{side}.hook_out"
        names += [name for name in candidates if name in points][:1]
    return names


@contextmanager
def tie_per_layer_embeddings(model: Model, clean: Float[Tensor, "pos d_model"]) -> Iterator[None]:
    """Scale a token's per-layer embeddings (Gemma 4) as its embedding is scaled from `clean`.

    Both then belong to the token's node. Enter it after any edit of `embed.hook_out`.
    """
    factors: list[Tensor] = []

    def store_factor(embedding: Tensor) -> None:
        reference = clean[: embedding.shape[1]].to(embedding.device, torch.float32)
        change = ((embedding - reference) * reference).sum(-1, keepdim=True)
        factors.append(1 + change / reference.square().sum(-1, keepdim=True).clamp(min=1e-30))

    with ExitStack() as stack:
        for name, table in model.original_model.named_modules():
            if name.endswith(".embed_tokens_per_layer"):
                point = bridge.get_hook_registry(model)["embed.hook_out"]
                stack.enter_context(attach_hook(point, store_factor))
                stack.enter_context(attach_hook(table, lambda y: y * factors[-1].to(y)))
        yield

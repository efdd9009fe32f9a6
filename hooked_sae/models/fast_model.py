"""A clone of the transformers modules inside a bridge, which shares their weights.

The bridge computes attention and norms step by step, so that every step can be hooked. The clone
has only the requested hook points, so it can use fused attention and packed weights.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from types import MethodType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation
from transformers.cache_utils import DynamicCache
from transformers.pytorch_utils import Conv1D

from hooked_sae.models.bridge import Model, get_wrapped_module
from hooked_sae.models.pretrained import prepare_clone
from hooked_sae.models.torch_internals import PackedLinearGelu, clone_module, get_children
from hooked_sae.ops import PackedLinear, use_tf32_matmuls

Heads = Float[Tensor, "batch head pos d_head"]
MAX_MATMUL_ATTENTION_LENGTH = 1024
_GELU_APPROXIMATIONS = {GELUActivation: "none", GELUTanh: "tanh", NewGELUActivation: "tanh"}


class FrozenLinear:
    """A linear layer that passes gradients to its input only. It is packed on first use."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self.weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        self.bias, self.dtype = layer.bias, dtype
        self.gelu: str | None = None

    @cached_property
    def forward(self) -> PackedLinear:
        if self.gelu is None:
            return PackedLinear(self.weight, self.bias, self.dtype)
        return PackedLinearGelu(self.weight, self.bias, self.dtype, self.gelu)

    @cached_property
    def backward(self) -> PackedLinear:
        return PackedLinear(self.weight.T, None, self.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return _FrozenLinearFunction.apply(x, self) if x.requires_grad else self.forward(x)


class _FrozenLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer, ctx.tf32 = layer, torch.backends.cuda.matmul.fp32_precision == "tf32"
        return layer.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        with use_tf32_matmuls(ctx.tf32):
            return ctx.layer.backward(grad), None


class _MatmulAttention(TorchFunctionMode):
    """On short bfloat16 sequences, two oneDNN matmuls are several times faster than CPU SDPA."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_attention = func is nn.functional.scaled_dot_product_attention and len(args) == 3
        is_causal = is_attention and options.get("is_causal")
        if not is_causal or args[0].shape[2] > MAX_MATMUL_ATTENTION_LENGTH:
            return func(*args, **options)
        q, k, v = (t.bfloat16() for t in args)
        if (group_size := q.shape[1] // k.shape[1]) > 1:
            k, v = (t.repeat_interleave(group_size, 1) for t in (k, v))
        scale = options.get("scale") or q.shape[3] ** -0.5
        return _compute_causal_attention(q, k, v, scale)


def _compute_causal_attention(q: Heads, k: Heads, v: Heads, scale: float) -> Heads:
    """Process queries in blocks, each against only the keys that the causal mask permits."""
    batch, heads, length, _ = q.shape
    q, k, v = (t.flatten(0, 1) for t in (q, k, v))
    causal_bias = q.new_full((length, length), -torch.inf).triu_(1)
    z = v.new_empty(batch, length, heads, v.shape[2]).transpose(1, 2)  # The model's layout.
    block_size = max(128, length // 4)
    for start in range(0, length, block_size):
        queries, keys = slice(start, start + block_size), slice(start + block_size)
        scores = causal_bias[queries, keys].baddbmm(q[:, queries], k[:, keys].mT, alpha=scale)
        z[:, :, queries] = (scores.softmax(-1) @ v[:, keys]).unflatten(0, (batch, heads))
    return z


class NullCache(DynamicCache):
    """A KV cache that stores nothing.

    Without a cache, transformers searches `position_ids` for packed sequences in every forward
    pass, which synchronizes the host with the device.
    """

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


class FastModel:
    def __init__(
        self, model: Model, dtype: torch.dtype, differentiable: bool, use_null_cache: bool
    ) -> None:
        self.model, self.dtype, self.differentiable = model, dtype, differentiable
        self.use_null_cache = use_null_cache
        self.use_matmul_attention = False
        self._clones: dict[int, nn.Module] = {}
        self._configs: dict[int, Any] = {}
        self._points: dict[str, nn.Module] = {}
        self._hooked_modules: set[nn.Module] = set()
        self.root = self._clone_recursively(model.original_model)
        self.blocks = [self._clones[id(get_wrapped_module(block))] for block in model.blocks]

    def __call__(self, tokens: Tensor) -> Any:
        cache = {"past_key_values": NullCache()} if self.use_null_cache else {}
        with _MatmulAttention() if self.use_matmul_attention else nullcontext():
            return self.root(input_ids=tokens, use_cache=False, **cache)

    def get_compilable_blocks(self) -> list[nn.Module]:
        """Return the blocks with no hook point inside them and no patched `forward`."""
        return [
            block
            for block in self.blocks
            if "forward" not in vars(block)
            and self._hooked_modules.isdisjoint(set(block.modules()) - {block})
        ]

    def _clone_recursively(self, module: nn.Module) -> nn.Module:
        while (inner := get_wrapped_module(module)) is not None:
            module = inner
        if id(module) in self._clones:
            return self._clones[id(module)]
        patch = vars(module).get("forward")  # TransformerLens patches mixture-of-experts modules.
        if patch is not None and getattr(patch, "__self__", None) is not module:
            raise NotImplementedError("A patched forward, as from device_map, cannot be cloned.")
        clone = self._clones[id(module)] = clone_module(module)
        if patch is not None:
            clone.forward = MethodType(patch.__func__, clone)
        clone.training = False
        prepare_clone(clone, self.model.original_model, self._configs)
        children = get_children(clone)
        children |= {k: self._clone_recursively(m) for k, m in children.items() if m is not None}
        if type(clone) in (nn.Linear, Conv1D):
            # Dynamo specializes on the identity of a `forward` that is not a method.
            clone.frozen = FrozenLinear(clone, self.dtype)
            clone.forward = MethodType(_call_frozen, clone)
        elif not self.differentiable:
            _fuse_gelu(children)
        return clone

    def get_hook_point(self, name: str) -> nn.Module:
        """Return the module that stands for a component's `hook_in` or `hook_out`."""
        if name not in self._points:
            path, _, suffix = name.rpartition(".")
            module = self._clones.get(id(get_wrapped_module(self.model.get_submodule(path))))
            if module is None or suffix not in ("hook_in", "hook_out"):
                raise NotImplementedError(f"Only the bridge computes {name}.")
            point = self._points[name] = nn.Identity()
            if suffix == "hook_in":
                module.register_forward_pre_hook(partial(_apply_to_input, point), with_kwargs=True)
            else:
                module.register_forward_hook(partial(_apply_to_output, point))
            self._hooked_modules.add(module)
        return self._points[name]


@contextmanager
def skip_blocks(blocks: Sequence[nn.Module], output: Any) -> Iterator[None]:
    """Make each of a `FastModel`'s `blocks` return `output` without running."""
    with ExitStack() as stack:
        for block in blocks:
            vars(block)["forward"] = lambda *_, **__: output
            stack.callback(vars(block).pop, "forward")
        yield


def _call_frozen(layer: Any, x: Tensor) -> Tensor:
    return layer.frozen(x)


def _fuse_gelu(children: dict[str, Any]) -> None:
    linear = children.get("c_fc") or children.get("dense_h_to_4h")
    if linear and (gelu := _GELU_APPROXIMATIONS.get(type(children.get("act")))):
        linear.frozen.gelu, children["act"] = gelu, nn.Identity()


def _apply_to_input(point: nn.Module, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args:
        return (point(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": point(kwargs["hidden_states"])}


def _apply_to_output(point: nn.Module, _: Any, __: Any, output: Any) -> Any:
    return (point(output[0]), *output[1:]) if isinstance(output, tuple) else point(output)

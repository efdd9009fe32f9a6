"""The residual stream as a sum of paths that are linear once the norm scales are frozen."""

import re
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hooked_sae.models import bridge
from hooked_sae.models.bridge import Model
from hooked_sae.models.sites import Site

_RESIDUAL_HOOK = re.compile(
    r"blocks\.\d+\.(hook_(in|out|attn_out|mlp_out)|linear_attn\.hook_out)"
    r"|(pos_)?embed\.hook_out|ln_final\.hook_in"
)
# Per branch of a block: its output projection, its module and the optional norm after it.
_BRANCHES = (("attn.o", "attn", "ln1_post"), ("mlp.out", "mlp", "ln2_post"))


def project_to_unembedding(
    model: Model, site: Site, directions: Float[Tensor, "n width"]
) -> Float[Tensor, "n d_model"] | None:
    """Map `directions` at `site` to the unembedding's input, or return None without a direct path.

    A frozen scale changes only a direction's length, which is set to a root mean square of 1
    before the final norm's gain. The result includes the model's multiplier on the logits.
    """
    with bridge.disable_hooks(model):
        residual = _project_to_residual(model, site, directions)
        final_norm = getattr(model, "ln_final", None)
        # Without a final norm, the norms are on the residual stream itself, as in OPT-350m.
        if residual is None or (final_norm is None and model.cfg.normalization_type):
            return None
        final = residual if final_norm is None else _apply_norm(final_norm, residual)
        return final * model.adapter.output_logits_scale()


def _project_to_residual(model: Model, site: Site, vectors: Tensor) -> Tensor | None:
    if site.is_resid_mid or _RESIDUAL_HOOK.fullmatch(site.name):
        return vectors
    block = model.blocks[site.layer]
    name = site.name.removeprefix(f"blocks.{site.layer}.")
    for projection, branch, post_norm in _BRANCHES:
        norm: Any = getattr(block, post_norm, None)
        if name == f"{post_norm}.hook_out":
            return vectors
        if name == f"{post_norm}.hook_normalized":
            gain = bridge.load_weights(norm).weight.float() + norm.uses_weight_offset
            return vectors.to(gain.device) * gain
        if name == f"{projection}.hook_in":
            if site.head is not None:
                later_heads = model.cfg.n_heads - 1 - site.head
                vectors = F.pad(vectors, (site.head * site.width, later_heads * site.width))
            vectors = _apply_without_bias(block.get_submodule(projection), vectors)
        elif name not in (f"{projection}.hook_out", f"{branch}.hook_out", f"{post_norm}.hook_in"):
            continue
        return vectors if norm is None else _apply_norm(norm, vectors)
    return None


def _apply_norm(norm: nn.Module, vectors: Tensor) -> Tensor:
    # Calling the module supports every norm type. The length of 100 makes its epsilon negligible.
    return _apply_without_bias(norm, 100 * F.normalize(vectors))


def _apply_without_bias(layer: nn.Module, vectors: Tensor) -> Tensor:
    """An appended zero vector measures the bias, which is subtracted."""
    weight = next(layer.parameters(), vectors)
    padded = F.pad(vectors, (0, 0, 0, 1)).to(
        "cpu" if weight.is_meta else weight.device, weight.dtype
    )
    output = layer(padded[None])[0].float()
    return output[:-1] - output[-1]

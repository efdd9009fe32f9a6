"""Conversions shared by several formats."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor

from hooked_sae.io.sanitize import remove_local_paths
from hooked_sae.sae.provenance import ModelRecord, Provenance
from hooked_sae.sae.tokenization_config import TokenizationConfig

if TYPE_CHECKING:
    from hooked_sae.sae.module import SAE

Arguments: TypeAlias = dict[str, Any]
"""The arguments of `SAE.from_weights`. A hook is `UNKNOWN` if the file does not specify it."""
UNKNOWN = ""

# A transformers module inside a block, and the hooks at its input and its output. The canonical
# names matter: on Gemma, hook_mlp_out and hook_attn_out come after one more norm.
_INSIDE_BLOCK = {
    "": ("hook_resid_pre", "hook_resid_post"),
    "mlp": ("mlp.hook_in", "mlp.hook_out"),
    "attn": ("attn.hook_in", "attn.hook_out"),
    "attention": ("attn.hook_in", "attn.hook_out"),
    "self_attn": ("attn.hook_in", "attn.hook_out"),
    "self_attn.o_proj": ("attn.hook_z", "attn.o.hook_out"),
    "pre_feedforward_layernorm": (UNKNOWN, "mlp.hook_in"),
    "post_feedforward_layernorm": ("mlp.hook_out", "hook_mlp_out"),
}


def get_module_hooks(module: str) -> tuple[str, str]:
    """Return the input and output hooks of a transformers module, such as `layers.3.mlp`."""
    if re.fullmatch(r"(\w+\.)?(embed_tokens|embed_in|wte)", module):
        return UNKNOWN, "hook_embed"
    match = re.fullmatch(r"(?:\w+\.)?(?:layers|h)\.(\d+)(?:\.(.+))?", module)
    if not match or (hook_names := _INSIDE_BLOCK.get(match[2] or "")) is None:
        return UNKNOWN, UNKNOWN
    input_hook, output_hook = (name and f"blocks.{match[1]}.{name}" for name in hook_names)
    return input_hook, output_hook


def build_provenance(
    format: str,
    model: str | None = None,
    *,
    processing: Sequence[str] = (),
    bos: bool | None = None,
    context: int | None = None,
    **version: Any,
) -> dict[str, Any]:
    """Build an imported SAE's provenance. No other format stores a model fingerprint."""
    return Provenance(
        imported_from=format,
        model=ModelRecord(name=model, processing=tuple(processing), **version),
        rule=TokenizationConfig(bos=bos, context=context),
    ).to_dict()


def get_public_provenance(sae: "SAE") -> Provenance:
    """Return the provenance of `sae` without local paths."""
    return Provenance.from_dict(remove_local_paths(sae.provenance))


def rename_tensors(tensors: dict[str, Tensor], **old_names: str) -> Arguments:
    """Rename a tensor for each `new_name="old_name"`. A trailing ".T" also transposes it."""
    result: Arguments = dict(tensors)
    for name, old_name in old_names.items():
        if (tensor := result.pop(old_name.removesuffix(".T"), None)) is not None:
            result[name] = tensor.T if old_name.endswith(".T") else tensor
    return result


def convert_magnitude_bias(tensors: Arguments, sign: int) -> Tensor:
    """Convert b_mag on import (`sign` -1) or export (+1): only `Gated` adds it after b_enc."""
    gain, b_enc, b_mag = (tensors[name].double() for name in ("r_mag", "b_enc", "b_mag"))
    return (b_mag + sign * gain.exp() * b_enc).to(tensors["b_mag"].dtype)


def convert_encoder_bias(sae: "SAE", subtract_b_dec: bool) -> Tensor:
    """Return the equivalent b_enc for a format that fixes `subtract_b_dec`."""
    if sae.subtract_b_dec == subtract_b_dec:
        return sae.b_enc
    return sae.b_enc + (1 if subtract_b_dec else -1) * (sae.b_dec @ sae.W_enc)


def check_expressible(format: str, sae: "SAE", limitations: dict[str, bool]) -> None:
    limitations = {"several sites": sae.is_crosscoder} | limitations
    if conflicts := [feature for feature, present in limitations.items() if present]:
        raise ValueError(
            f"The {format} format cannot express {' or '.join(conflicts)}, so nothing was saved. "
            "Use the default format."
        )

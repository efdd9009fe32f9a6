"""Validation of the arguments of `SAE.from_weights`."""

from collections.abc import Sequence, Sized

from torch import Tensor, nn

from hooked_sae.sae.activations import Activation

NORMALIZATIONS = (None, "layer_norm", "constant_norm")


def check_architecture(W_enc: Tensor, W_dec: Tensor, activation: Activation) -> None:
    if not isinstance(activation, Activation):
        raise TypeError(f"activation must be an object such as TopK(32), not {activation!r}.")
    if W_enc.ndim != 2 or W_dec.ndim != 2 or not W_enc.is_floating_point():
        raise ValueError("W_enc must be a float [d_in, d_sae] and W_dec a [d_sae, d_out].")
    if (activation.target_l0 or 0) > (d_sae := W_enc.shape[1]):
        raise ValueError(f"{activation} requires more active latents than d_sae={d_sae}.")


def check_normalize(normalize: str | None, is_transcoder: bool, reads: Sized) -> None:
    if normalize not in NORMALIZATIONS:
        raise ValueError(f"normalize must be one of {NORMALIZATIONS}, not {normalize!r}.")
    if normalize and is_transcoder:
        raise ValueError("normalize is inverted on the output, so a transcoder cannot have it.")
    if normalize and len(reads) > 1:
        raise ValueError("normalize would mix the sources, so a crosscoder cannot have it.")


def resolve_widths(widths: Sequence[int] | None, d_out: int, site_count: int) -> tuple[int, ...]:
    widths = tuple(widths or [d_out // site_count] * site_count)
    if len(widths) != site_count or sum(widths) != d_out:
        raise ValueError(
            f"widths must have length {site_count} and sum to d_out={d_out}, got {widths}."
        )
    return widths


def copy_parameter(name: str, tensor: Tensor, W_enc: Tensor, *shape: int) -> nn.Parameter:
    """Check that `tensor` has `shape`, and copy it to the dtype and device of `W_enc`."""
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but a W_enc of [d_in, d_sae] = "
            f"{list(W_enc.shape)} needs {list(shape)}."
        )
    return nn.Parameter(W_enc.new_empty(shape).copy_(tensor.detach()))

"""Slicing a crosscoder by source."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hooked_sae.sae.module import SAE


def slice_source[S: SAE](sae: S, index: int) -> S:
    if index not in range(-len(sae.writes), len(sae.writes)):
        raise ValueError(f"source={index!r} is out of range: this SAE writes {sae.site}.")
    if len(sae.writes) == 1:
        return sae
    decoder = {
        name: tensor.split(list(sae.widths), -1)[index]
        for name, tensor in sae.tensors().items()
        if name in ("W_dec", "b_dec", "W_skip")
    }
    sliced = sae.replace(
        **decoder,
        b_enc=sae.b_enc - sae.b_dec @ sae.W_enc if sae.subtract_b_dec else sae.b_enc,
        subtract_b_dec=False,
        target_hook=sae.writes[index].label,
        widths=None,
    )
    sliced.W_enc = sae.W_enc  # Shared, or memory would be quadratic in the source count.
    return sliced

"""The additions of clt-training, a fork of sparsify that writes the same file names."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hooked_sae.ops import Latents, Scores
from hooked_sae.sae.activations import Activation
from hooked_sae.sae.formats.common import Arguments
from hooked_sae.sae.formats.source import SAESource

if TYPE_CHECKING:
    from hooked_sae.sae.module import SAE


@dataclass(frozen=True)
class ShiftedTopK(Activation):
    """TopK that adds the per-latent offset `post_enc` to each of its `k` positive latents."""

    k: int
    scales_with_latents = ("post_enc",)

    def __post_init__(self) -> None:
        self._check_numbers("k", whole=True)

    def extras(self, d_sae: int) -> dict[str, Tensor]:
        return {"post_enc": torch.zeros(d_sae)}

    def select(self, scores: Scores, sae: "SAE", training: bool) -> Latents:
        return scores.top(self.k)

    def fire(self, z: Latents, sae: "SAE") -> Latents:
        return z.with_values((z.values + z.per_latent(sae.extras["post_enc"])) * (z.values > 0))


def convert_extensions(source: SAESource, cfg: dict[str, Any], arguments: Arguments) -> Arguments:
    """Convert the fork's extra tensors. The `arguments` of a plain sparsify file are unchanged."""
    if cfg.get("transcode") and (cfg.get("n_targets", 0) > 0 or cfg.get("n_sources", 0) > 1):
        raise source.build_unsupported_error("decoders that write to several layers")
    arguments = dict(arguments)
    if (offset := arguments.pop("post_enc", None)) is not None and offset.any():
        arguments |= {"activation": ShiftedTopK(cfg["k"]), "post_enc": offset}
    if "post_enc_scale" in arguments:
        arguments["W_dec"] = arguments["W_dec"] * arguments.pop("post_enc_scale")[:, None]
    if cfg.get("normalize_io"):
        W_enc, b_dec = arguments["W_enc"], arguments["b_dec"]
        input_scale = len(W_enc) ** 0.5 / arguments.pop("in_norm").item()
        output_scale = arguments.pop("out_norm").item() / len(b_dec) ** 0.5
        if not cfg.get("transcode"):
            arguments["b_enc"] = arguments["b_enc"] - b_dec.to(W_enc) @ W_enc
        arguments |= {"W_enc": W_enc * input_scale, "subtract_b_dec": False}
        arguments |= {name: arguments[name] * output_scale for name in ("W_dec", "b_dec")}
        if "W_skip" in arguments:
            arguments["W_skip"] = arguments["W_skip"] * (input_scale * output_scale)
    return arguments

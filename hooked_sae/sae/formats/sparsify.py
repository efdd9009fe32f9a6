"""sparsify's directories, each named after the transformers module whose output it encodes."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hooked_sae.sae.activations import TopK
from hooked_sae.sae.formats import clt_training, common
from hooked_sae.sae.formats.common import Arguments
from hooked_sae.sae.formats.source import SAESource

if TYPE_CHECKING:
    from hooked_sae.sae.module import SAE

CONFIG, WEIGHTS = "cfg.json", "sae.safetensors"


def read_sae(source: SAESource, tensors: dict[str, Tensor]) -> Arguments:
    source.check_overrides("sparsify", "transcode")
    cfg = source.read_json(CONFIG)
    activation = "signed topk" if cfg.get("signed") else cfg.get("activation", "topk")
    if activation != "topk":
        raise source.build_unsupported_error(f"the activation {activation!r}")
    arguments = common.rename_tensors(
        tensors, W_enc="encoder.weight.T", b_enc="encoder.bias", W_skip="W_skip.T"
    )
    arguments["activation"] = TopK(cfg["k"])
    arguments = clt_training.convert_extensions(source, cfg, arguments)
    if metadata := cfg.get("hooked_sae"):
        source.check_overrides("hooked_sae")
        return arguments | {
            "hook": metadata["hook"],
            "target_hook": metadata["target_hook"],
            "subtract_b_dec": not cfg["transcode"],
            "provenance": common.build_provenance("sparsify", **metadata["record"]),
        }
    has_seed_directory = bool(re.fullmatch(r"seed\d+", source.directory.name))
    module = source.directory.parent.name if has_seed_directory else source.directory.name
    input_hook, output_hook = common.get_module_hooks(module)
    run_config: dict[str, Any] = {}
    with suppress(FileNotFoundError):  # sparsify's own download does not cache the run's config.
        run_config = source.read_optional_json("../" * (1 + has_seed_directory) + "config.json")
    if run_config.get("hookpoints_in") not in (None, [], run_config.get("hookpoints")):
        input_hook = common.UNKNOWN  # clt-training can read the input of another module.
    is_transcoder = _is_transcoder(source, cfg, run_config)
    return arguments | {
        "hook": input_hook if is_transcoder else output_hook,
        "target_hook": output_hook if is_transcoder else None,
        # Transcoders stopped subtracting it when `transcode` moved into cfg.json.
        "subtract_b_dec": arguments.get(
            "subtract_b_dec", not is_transcoder or "transcode" not in cfg
        ),
        # `bos` is left unset: sparsify's sequences have BOS if the tokenizer adds it.
        "provenance": common.build_provenance(
            "sparsify",
            run_config.get("model"),
            revision=run_config.get("revision"),
            context=run_config.get("ctx_len"),
        ),
    }


def _is_transcoder(source: SAESource, cfg: dict[str, Any], run_config: dict[str, Any]) -> bool:
    """Before February 2025, only the run's config recorded this."""
    if source.overrides.transcode is not None:
        return source.overrides.transcode
    if "transcode" in cfg:
        return cfg["transcode"]
    if "transcode" in run_config or source.overrides.target_hook is not None:
        return run_config.get("transcode") or source.overrides.target_hook is not None
    if "hookpoints" in run_config:  # A run's config from before there were transcoders.
        return False
    raise source.build_missing_error(
        "whether it is a transcoder, and its run's config.json is not beside its directory",
        "transcode=True or transcode=False",
    )


@torch.no_grad()
def serialize_sae(sae: "SAE") -> tuple[dict[str, Any], dict[str, Tensor]]:
    common.check_expressible(
        "sparsify",
        sae,
        {
            f"the activation {sae.activation} (it has only TopK)": type(sae.activation) is not TopK,
            "an output of another width than the input": sae.d_in != sae.d_out,
            "a single head": sae.head is not None,
            "per-token normalisation": sae.normalize is not None,
            "a model with processed weights": bool(sae.processing),
        },
    )
    is_transcoder = sae.is_transcoder
    tensors = {
        "encoder.weight": sae.W_enc.T,
        "encoder.bias": common.convert_encoder_bias(sae, subtract_b_dec=not is_transcoder),
        "W_dec": sae.W_dec,
        "b_dec": sae.b_dec,
    } | ({} if sae.W_skip is None else {"W_skip": sae.W_skip.T})
    origin = common.get_public_provenance(sae)
    record = {"model": origin.model.name, "bos": origin.rule.bos, "context": origin.rule.context}
    record |= origin.model.version
    cfg = {
        "d_in": sae.d_in,
        "num_latents": sae.d_sae,
        "activation": "topk",
        "k": sae.activation.target_l0,
        "normalize_decoder": bool(((sae.W_dec.float().norm(dim=1) - 1).abs() < 1e-2).all()),
        "skip_connection": sae.W_skip is not None,
        "transcode": is_transcoder,
        # sparsify has no field for the site, and ignores this key.
        "hooked_sae": {"hook": sae.hook, "target_hook": sae.target_hook, "record": record},
    }
    return cfg, tensors

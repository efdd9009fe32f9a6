"""A model's special tokens, and whether an SAE's sequences start with BOS."""

from dataclasses import dataclass, replace
from functools import cache

import transformers

from hooked_sae.models import bridge
from hooked_sae.models.bridge import Model
from hooked_sae.sae.module import SAE
from hooked_sae.sae.tokenization_config import TokenizationConfig


@dataclass(frozen=True)
class TokenIds:
    """A model's vocabulary size and special token ids."""

    vocab_size: int
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    starts_with_bos: bool = False


def get_special_token_ids(model: Model) -> TokenIds:
    bos, eos = bridge.get_boundary_token_ids(model)
    pad = getattr(model.tokenizer, "pad_token_id", None)
    starts_with_bos = bos is not None and bool(model.cfg.default_prepend_bos)
    return TokenIds(model.cfg.d_vocab, bos, eos, pad, starts_with_bos)


def is_first_token_unmasked(model: Model) -> bool:
    """Return whether the first token of a sequence is unmasked: only without a tokenizer.

    In a language model it is an attention sink with an outlier norm, whatever its id.
    """
    return model.tokenizer is None


def get_tokenization_config(model: Model, sae: SAE) -> TokenizationConfig:
    """Return the SAE's tokenization settings. An imported SAE's unset `bos` is the tokenizer's."""
    origin = sae.origin
    if origin.rule.bos is None and origin.imported_from and model.tokenizer is not None:
        return replace(origin.rule, bos=_detect_bos(model.tokenizer.name_or_path))
    return origin.rule


@cache
def _detect_bos(name: str) -> bool | None:
    """Load a new tokenizer, because TransformerLens makes the model's always add BOS."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    return tokenizer.encode("a")[0] == tokenizer.bos_token_id

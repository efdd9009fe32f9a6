"""Conversion of prompts to token ids, and of token ids to display text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor

from hooked_sae.data import RaggedSequences, TokenBatch, chats, documents
from hooked_sae.data.chats import Chat
from hooked_sae.data.documents import Document, TokenizedDocument
from hooked_sae.data.tokenization import SequenceBuilder
from hooked_sae.io.sanitize import escape_unprintable
from hooked_sae.models.bridge import Model
from hooked_sae.models.special_tokens import (
    TokenIds,
    get_special_token_ids,
    get_tokenization_config,
)
from hooked_sae.sae.module import SAE
from hooked_sae.sae.tokenization_config import TokenizationConfig

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int] | Int[Tensor, "..."]
_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_BYTES = 4


def resolve_prompt_tokenization(
    tokens: TokenIds, rule: TokenizationConfig, document: Document
) -> TokenizationConfig:
    """Return the settings for `document`. A string follows `rule`; chats and ids gain no BOS."""
    if isinstance(document, Chat):
        has_role = any(chats.get_standard_role(role) in document.roles for role in rule.roles or ())
        return replace(rule, bos=False, pack=False, roles=rule.roles if has_role else None)
    if isinstance(document, TokenizedDocument):
        bos = document.ids[:1].tolist() == [tokens.bos]
    else:
        bos = tokens.bos is not None and (tokens.starts_with_bos if rule.bos is None else rule.bos)
    return replace(rule, bos=bos, pack=False, roles=None)


def build_prompt_batch(model: Model, sae: SAE, prompt: Prompt) -> TokenBatch:
    """Tokenize `prompt` as a batch of one sequence."""
    return tokenize_prompt(model, sae, prompt).build_batch(get_special_token_ids(model).pad or 0)


def tokenize_prompt(model: Model, sae: SAE, prompt: Prompt) -> RaggedSequences:
    document = read_prompt(model, prompt)
    rule = resolve_prompt_tokenization(
        get_special_token_ids(model), get_tokenization_config(model, sae), document
    )
    rows = SequenceBuilder(model, replace(rule, context=2**62)).build_sequences([document])
    if len(rows) == 0:
        raise ValueError(
            "The prompt is empty, or has only masked tokens (BOS, EOS, padding and the first "
            "token). Make it longer."
        )
    if len(rows.ids) > model.cfg.n_ctx:
        raise ValueError(
            f"The prompt has {len(rows.ids)} tokens, over the model's {model.cfg.n_ctx}. "
            "Shorten it."
        )
    return rows


def is_one_prompt(value: Any) -> bool:
    """Return whether `value` is a single prompt rather than a list of prompts."""
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__") or chats.is_chat(value):
        return True
    if hasattr(value, "ndim") and not hasattr(value, "iloc"):
        return value.ndim < 2 or len(value) == 1
    return not any(hasattr(item, "__len__") for item in value)


def read_prompt(model: Model, prompt: Any) -> Document:
    if isinstance(prompt, str):
        return prompt
    if chats.is_chat(prompt):
        return chats.read_chat(prompt, {})
    if isinstance(prompt, Mapping) and chats.is_chat(prompt.get("messages")):
        return chats.read_chat(prompt["messages"], prompt)
    mask = prompt.get(documents.MASK_COLUMN) if isinstance(prompt, Mapping) else None
    ids = documents.as_array(prompt.get("input_ids") if isinstance(prompt, Mapping) else prompt)
    if ids.ndim == 0 or ids.dtype.kind not in "iu":
        raise TypeError(
            f"A prompt is one string, chat messages or one row of tokens, not {prompt!r:.80}."
        )
    if np.atleast_2d(ids).shape[:-1] != (1,):
        raise ValueError(f"Pass one prompt at a time, not tokens shaped {list(ids.shape)}.")
    if ((ids < 0) | (ids >= model.cfg.d_vocab)).any():
        raise ValueError(f"The prompt has ids outside the vocabulary of {model.cfg.d_vocab}.")
    row = TokenizedDocument(ids.reshape(-1).astype(np.int64), ids.size)
    if mask is not None:
        return TokenizedDocument(row.ids[documents.as_array(mask).reshape(-1) != 0], row.width)
    return documents.strip_padding([row], get_special_token_ids(model))[0] if ids.size else row


def resolve_token_id(model: Model, token: str | int) -> int:
    if not isinstance(token, str):
        if token not in range(model.cfg.d_vocab):
            raise ValueError(f"{token!r} is not an id in the vocabulary of {model.cfg.d_vocab}.")
        return int(token)
    if model.tokenizer is None:
        raise ValueError(f"This model has no tokenizer. Pass a token's id, not {token!r}.")
    ids = model.tokenizer(token, add_special_tokens=False)["input_ids"]
    if len(ids) != 1:
        pieces = [Vocabulary(model).get_label(i) for i in ids]
        raise ValueError(f"{token!r} is not one token but {pieces}. Pass one of them, or an id.")
    return ids[0]


class Vocabulary(dict[int, str]):
    """Each token's text, decoded on first use. Without a tokenizer, its id."""

    def __init__(self, model: Model) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        # Some tokenizers drop a leading space, so all text is decoded as if it followed a word.
        self._prefix = [] if tokenizer is None else tokenizer.encode("a", add_special_tokens=False)
        self._prefix_length = len(tokenizer.decode(self._prefix)) if self._prefix else 0

    def __missing__(self, token: int) -> str:
        self[token] = self._decode_tokens([token])
        return self[token]

    def _decode_tokens(self, tokens: Sequence[int]) -> str:
        if self._tokenizer is None:
            return "".join(f" {token}" for token in tokens)
        text = self._tokenizer.decode([*self._prefix, *tokens], clean_up_tokenization_spaces=False)
        return text[self._prefix_length :]

    def get_label(self, token: int) -> str:
        """Return a token's display text, with its id appended if it is empty or partial UTF-8."""
        text = self[token]
        return f"{text}#{token}" if _REPLACEMENT in text or not text else text

    def decode_pieces(self, tokens: Sequence[int]) -> list[str]:
        """Return each token's text. A split character goes to its first token; the rest get ""."""
        texts = [self[token] for token in tokens]
        if _REPLACEMENT not in "".join(texts):
            return texts
        start = 0
        while start < len(texts):
            end = start + 1
            if texts[start].endswith(_REPLACEMENT):
                # One token can end a character and begin the next, so look a few characters on.
                for stop in range(start + 2, min(start + 3 * _MAX_CHARACTER_BYTES, len(texts)) + 1):
                    if _REPLACEMENT not in texts[stop - 1]:
                        break
                    merged = self._decode_tokens(tokens[start:stop])
                    if not merged.endswith(_REPLACEMENT):
                        texts[start:stop], end = [merged] + [""] * (stop - start - 1), stop
                        break
            start = end
        return texts


def format_token(token: str) -> str:
    return f"'{escape_unprintable(token)}'"

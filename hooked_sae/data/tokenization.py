"""Resolving a `TokenizationConfig`, and applying it to convert documents to sequences."""

import copy
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from hooked_sae.data.chat_template import ChatTemplate
from hooked_sae.data.chats import Chat, get_standard_role
from hooked_sae.data.documents import Document, TokenizedDocument
from hooked_sae.models.bridge import Model
from hooked_sae.models.special_tokens import get_special_token_ids, is_first_token_unmasked
from hooked_sae.models.token_batches import RaggedSequences
from hooked_sae.sae.tokenization_config import TokenizationConfig

_DEFAULT_CONTEXT, _DEFAULT_CHAT_CONTEXT = 128, 2048
_REPEATED_CHAT_TOKENS = 32  # Each later sequence of a long chat repeats this many leading tokens.


def resolve_tokenization(
    model: Model,
    explicit: TokenizationConfig,
    inherited: TokenizationConfig,
    sample: Sequence[Document],
) -> TokenizationConfig:
    """Take each setting from `explicit`, else `inherited`, else a default that suits `sample`."""
    special, limit = get_special_token_ids(model), model.cfg.n_ctx
    default = TokenizationConfig(bos=special.starts_with_bos, context=_DEFAULT_CONTEXT, pack=True)
    config = replace(inherited, roles=None).fill_unset(default)
    template = ChatTemplate(model.tokenizer, inherited.date)
    rows = [document for document in sample if isinstance(document, TokenizedDocument)]
    if len(rows) == len(sample):
        widths = {row.width for row in rows}
        is_padded = any(len(row.ids) < row.width for row in rows)
        keeps_width = len(widths) == 1 and max(widths) <= (explicit.context or max(widths))
        if explicit.pack is False or (explicit.pack is None and (is_padded or keeps_width)):
            bos = all(row.ids[0] == special.bos for row in rows if len(row.ids))
            pack = False if is_padded or not keeps_width else None  # None: possibly packed already.
            config = TokenizationConfig(bos=bos, context=max(widths), pack=pack)
            limit = max(widths) if keeps_width else limit  # Overlong rows then raise, not split.
    elif explicit.pack is not True and any(_is_conversation(d, template.prefix) for d in sample):
        context = inherited.context if inherited.pack is False else None
        roles = inherited.roles if any(isinstance(d, Chat) for d in sample) else None
        config = replace(config, context=context or _DEFAULT_CHAT_CONTEXT, pack=False, roles=roles)
    config = explicit.fill_unset(replace(config, context=min(config.context or limit, limit)))
    if (config.context or 0) > model.cfg.n_ctx:
        raise ValueError(
            f"A context of {config.context} tokens is over {model.cfg.model_name}'s limit of "
            f"{model.cfg.n_ctx}. Use shorter sequences: Text(..., context=...)."
        )
    _check_roles(config.roles, sample)
    date = template.date if any(isinstance(d, Chat) for d in sample) else config.date
    return replace(config, bos=bool(config.bos) and special.bos is not None, date=date)


def _check_roles(roles: tuple[str, ...] | None, sample: Sequence[Document]) -> None:
    available = {role for chat in sample if isinstance(chat, Chat) for role in chat.roles}
    if roles and not available:
        raise ValueError("roles needs chat messages, and the data has none. Omit roles.")
    if roles and not available >= set(map(get_standard_role, roles)):
        raise ValueError(f"The chats have the roles {sorted(available)}, not all of {list(roles)}.")


def _is_conversation(document: Document, chat_prefix: str | None) -> bool:
    if isinstance(document, str):
        return chat_prefix is not None and document.startswith(chat_prefix)
    return isinstance(document, Chat)


class SequenceBuilder:
    """Converts documents to token sequences according to a resolved `config`.

    With `thread_safe`, it uses a private copy of the tokenizer's backend, which is also faster.
    """

    def __init__(
        self,
        model: Model,
        config: TokenizationConfig,
        thread_safe: bool = False,
        pack_chats: bool = False,
    ) -> None:
        assert config.context is not None
        self._special = special = get_special_token_ids(model)
        self.config, self.context, self.pad = config, config.context, special.pad or 0
        self._template = ChatTemplate(model.tokenizer, config.date)
        self._tokenizer, self._chat_prefix = model.tokenizer, self._template.prefix
        self._backend = _copy_backend(model.tokenizer) if thread_safe else None
        self._bos = np.array([special.bos] if config.bos else [], np.int64)
        self._pack_chats, self._unmasks_first_token = pack_chats, is_first_token_unmasked(model)
        self._is_regular = np.ones(max(special.vocab_size, len(model.tokenizer or ())), bool)
        special_ids = (special.bos, special.eos, special.pad)
        self._is_regular[[token for token in special_ids if token is not None]] = False

    def can_split(self, document: Document) -> bool:
        """Return whether `document` may be split into passages for shuffling."""
        if isinstance(document, TokenizedDocument):
            return bool(self.config.pack)
        return not _is_conversation(document, self._chat_prefix)

    def build_sequences(
        self, documents: Sequence[Document], indices: Sequence[int] | None = None
    ) -> RaggedSequences:
        """Like `build_all_sequences`, but drop the sequences that have no unmasked token."""
        sequences = self.build_all_sequences(documents, indices)
        has_unmasked = np.logical_or.reduceat(sequences.counted, sequences.starts)
        return sequences if has_unmasked.all() else sequences[has_unmasked]

    def build_all_sequences(
        self, documents: Sequence[Document], indices: Sequence[int] | None
    ) -> RaggedSequences:
        """Tokenize `documents`. Unpacked sequences record their document's entry in `indices`."""
        packed: list[tuple[np.ndarray, int]] = []
        unpacked: list[tuple[np.ndarray, np.ndarray, int, int]] = []
        indices, encoded = indices or range(len(documents)), self._encode_documents(documents)
        for document, index, (ids, role_mask) in zip(documents, indices, encoded, strict=True):
            if len(ids) == 0:
                continue
            is_chat = _is_conversation(document, self._chat_prefix)
            if self.config.pack and (self._pack_chats or not is_chat):
                packed.append((self._append_eos(ids), index))
            else:
                unpacked += [(*row, index) for row in self._split_ids(ids, role_mask, is_chat)]
        parts = [self._pack_passages(*zip(*packed, strict=True))] if packed else []
        if unpacked:
            id_arrays, masks, offsets, document_indices = zip(*unpacked, strict=True)
            columns = (list(map(len, id_arrays)), document_indices, offsets)
            metadata = (*map(np.array, columns), np.repeat(document_indices, columns[0]))
            parts.append(
                RaggedSequences(np.concatenate(id_arrays), np.concatenate(masks), *metadata)
            )
        sequences = RaggedSequences.concat_chunks(parts)
        sequences.counted[:] &= self._is_regular[sequences.ids]
        sequences.counted[sequences.starts] &= self._unmasks_first_token
        return sequences

    def _append_eos(self, ids: np.ndarray) -> np.ndarray:
        """Also strip a leading BOS, unless it recurs, as in some chat formats."""
        bos, eos = self._special.bos, self._special.eos
        if ids[0] == bos and len(ids) > 1 and bos not in ids[1:-1]:
            ids = ids[1:]
        return ids if eos is None or ids[-1] == eos else np.concatenate((ids, (eos,)))

    def _pack_passages(self, passages: tuple, indices: tuple) -> RaggedSequences:
        stream = np.concatenate(passages)
        starts = np.arange(0, len(stream), self.context - len(self._bos))
        lengths = np.diff(starts, append=len(stream)) + len(self._bos)
        ids = np.insert(stream, starts, self._bos[0]) if len(self._bos) else stream
        no_document = np.full(len(starts), -1)
        origin, mask = np.repeat(indices, list(map(len, passages))), np.ones(len(ids), bool)
        origin = np.insert(origin, starts, origin[starts]) if len(self._bos) else origin
        return RaggedSequences(ids, mask, lengths, no_document, np.zeros_like(no_document), origin)

    def _split_ids(
        self, ids: np.ndarray, mask: np.ndarray | None, is_chat: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Yield one document's sequences, each with its mask and its offset in the document."""
        if self.config.bos and not is_chat and ids[0] != self._special.bos:
            ids = np.concatenate([self._bos, ids])
        mask = np.ones(len(ids), bool) if mask is None else mask
        yield ids[: self.context], mask[: self.context], 0
        # Later sequences repeat the prefix, or the model would treat their first words as a start.
        prefix = min(_REPEATED_CHAT_TOKENS, self.context // 4) if is_chat else len(self._bos)
        step = self.context - prefix
        for start in range(self.context, len(ids), step):
            sequence = np.concatenate([ids[:prefix], ids[start : start + step]])
            yield sequence, np.pad(mask[start : start + step], (prefix, 0)), start - prefix

    def _encode_documents(self, documents: Sequence[Document]) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield each document's ids, with a mask of the tokens in `config.roles` or None."""
        roles = [get_standard_role(role) for role in self.config.roles or ()]
        untokenized = [d for d in documents if not isinstance(d, TokenizedDocument)]
        if untokenized and self._tokenizer is None:
            raise ValueError("This model has no tokenizer. Pass token ids instead of text.")
        render = self._template.render_chat
        rendered = [(d, []) if isinstance(d, str) else render(d, roles) for d in untokenized]
        tokenized = self._tokenize_texts([text for text, _ in rendered], bool(roles))
        encoded = zip(rendered, tokenized, strict=True)
        for document in documents:
            if isinstance(document, TokenizedDocument):
                yield document.ids, None
                continue
            (_, spans), (ids, offsets) = next(encoded)
            role_mask = None
            if roles and isinstance(document, Chat):
                starts, ends = np.array(offsets).reshape(-1, 2).T
                role_mask = np.zeros(len(ids), bool)
                for start, end in spans:
                    role_mask |= (starts < end) & (ends > start)
            yield ids, role_mask

    def _tokenize_texts(self, texts: list[str], with_offsets: bool) -> list[tuple[np.ndarray, Any]]:
        if not texts:
            return []
        if self._backend is None:
            options = {"return_offsets_mapping": with_offsets, "verbose": False}
            output = self._tokenizer(texts, add_special_tokens=False, **options)
            ids = _convert_ids(output["input_ids"])
            return list(zip(ids, output.get("offset_mapping", texts), strict=True))
        encode = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
        encodings = encode(texts, add_special_tokens=False)
        ids = _convert_ids(encoding.ids for encoding in encodings)
        return list(zip(ids, [with_offsets and e.offsets for e in encodings], strict=True))


def _convert_ids(id_lists: Iterable[list[int]]) -> list[np.ndarray]:
    """Convert to int64 views of one array. This holds the GIL for less time than `np.array`."""
    flat, bounds = array("I"), [0]
    for ids in id_lists:
        flat.fromlist(ids)
        bounds.append(len(flat))
    converted = np.array(flat, np.int64)
    return [converted[start:stop] for start, stop in pairwise(bounds)]


def _copy_backend(tokenizer: Any) -> Any:
    """Copy the Rust tokenizer, because the user's retains its last call's truncation setting."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_truncation()
    backend.no_padding()
    return backend

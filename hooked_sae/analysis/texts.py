"""Order-preserving tokenization of a list of texts, each tokenized as a prompt."""

import os
import warnings
from collections import UserList
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from hooked_sae.analysis.tokens import resolve_prompt_tokenization
from hooked_sae.data import RaggedSequences, Text, documents, file_discovery
from hooked_sae.data.documents import Document
from hooked_sae.data.text import open_shards
from hooked_sae.data.tokenization import SequenceBuilder, resolve_tokenization
from hooked_sae.models.bridge import Model
from hooked_sae.models.special_tokens import get_special_token_ids, get_tokenization_config
from hooked_sae.sae.module import SAE
from hooked_sae.sae.tokenization_config import TokenizationConfig

_MAX_GROUP_CHARACTERS = 2**20
"""A group is tokenized in one call, and its sequences are batched by similar length."""


class Documents(UserList):
    """A sequence in which, unlike in a list or tuple, no string is taken as a path."""


class DocumentGroup:
    """Consecutive documents, numbered from 0. `rows` contains all of their tokens."""

    def __init__(self, rows: RaggedSequences, size: int) -> None:
        self.rows, self.size = rows, size
        self.lengths = np.zeros(size, np.int64)
        np.maximum.at(self.lengths, rows.document, rows.offset + rows.lengths)
        self.starts = self.lengths.cumsum() - self.lengths
        # A long document's later sequences repeat its prefix. Keep each index's first token only.
        token_index = np.arange(len(rows.ids)) + np.repeat(
            self.row_offsets - rows.starts, rows.lengths
        )
        first = np.unique(token_index, return_index=True)[1]
        self.ids, self.counted = rows.ids[first], rows.counted[first]
        document_ids = np.repeat(np.arange(size), self.lengths)
        self.counts = np.bincount(document_ids[self.counted], minlength=size)

    @property
    def row_offsets(self) -> Int[np.ndarray, " rows"]:
        """Each sequence's offset: adding a position in it gives the token's index in `ids`."""
        return self.starts[self.rows.document] + self.rows.offset

    def mask_to_last_tokens(self) -> RaggedSequences:
        """Return `rows` with only each document's last unmasked token left unmasked."""
        counted = np.flatnonzero(self.rows.counted)
        document_ids = np.repeat(self.rows.document, self.rows.lengths)[counted]
        mask = np.zeros_like(self.rows.counted)
        mask[counted[np.diff(document_ids, append=-1) != 0]] = True
        return replace(self.rows, counted=mask)


class OrderedTexts:
    """Texts that are neither sampled nor packed. An empty text keeps its index."""

    def __init__(self, model: Model, saes: Sequence[SAE], source: Any) -> None:
        self.model, self.text = model, _as_text(source)
        if self.text.pack:
            raise ValueError("Each text is read alone here. Omit pack=True.")
        specified, configs = (
            self.text.tokenization,
            [get_tokenization_config(model, sae) for sae in saes],
        )
        self._contexts = [c.context for c in configs if c.context and not specified.context]
        shared = TokenizationConfig.merge_configs(
            [replace(c, context=None, pack=None) for c in configs], specified
        )
        self.rule = specified.fill_unset(replace(shared, context=model.cfg.n_ctx))
        self.tokens = get_special_token_ids(model)
        self._layouts: dict[TokenizationConfig, SequenceBuilder] = {}

    @property
    def count(self) -> int | None:
        """The number of documents, if it is known before reading them."""
        source = self.text.source
        is_rows = isinstance(source, Sized) and not isinstance(source, str | Mapping)
        return len(source) if is_rows and not isinstance(source, list | tuple) else None

    def iterate_groups(self, max_documents: int) -> Iterator[DocumentGroup]:
        """Yield groups of at most `max_documents` documents."""
        masked, longest, document_count = [], 0, 0
        for pending in self._gather_documents(max_documents):
            if document_count == 0:
                # Raises for a context over the model's limit, or for roles that no chat has.
                specified = replace(self.text.tokenization, context=self.rule.context, pack=None)
                resolve_tokenization(
                    self.model, specified, TokenizationConfig(), list(filter(None, pending))
                )
            group = DocumentGroup(self._tokenize_documents(pending), len(pending))
            masked += (document_count + np.flatnonzero(group.counts == 0)).tolist()
            longest = max(longest, group.rows.lengths.max(initial=0))
            document_count += group.size
            yield group
        if masked:
            warnings.warn(
                f"{len(masked):,} of the {document_count:,} texts, first at index {masked[0]}, "
                "have no token that counts, so their latents are zero. A sequence's first token "
                "is masked: for texts of one token, pass Text(texts, bos=True).",
                stacklevel=2,
            )
        if self._contexts and longest > (context := min(self._contexts)):
            warnings.warn(
                f"This SAE was trained on rows of {context} tokens, and may fit longer ones less "
                f"well. Text(texts, context={context}) reads each text in rows of that length.",
                stacklevel=2,
            )

    def _gather_documents(self, max_documents: int) -> Iterator[list[Document | None]]:
        text, size, pending = self.text, 0, []
        for shard in open_shards(text, self.model.tokenizer)[0]:
            for block in shard.parse_blocks(count(), text.column, bool(text.roles), self.tokens):
                for document in block:
                    pending.append(document)
                    size += documents.count_characters(document or "")
                    if size >= _MAX_GROUP_CHARACTERS or len(pending) >= max_documents:
                        yield pending
                        size, pending = 0, []
        if pending:
            yield pending

    def _tokenize_documents(self, pending: list[Document | None]) -> RaggedSequences:
        """Return the sequences in document order."""
        by_config: dict[TokenizationConfig, dict[int, Document]] = {}
        for index, document in enumerate(pending):
            if document is not None:
                config = resolve_prompt_tokenization(self.tokens, self.rule, document)
                by_config.setdefault(config, {})[index] = document
        parts = []
        for config, by_index in by_config.items():
            if config not in self._layouts:
                resolved = self.text.tokenization.fill_unset(config)
                bos = resolved.bos and self.tokens.bos is not None
                self._layouts[config] = SequenceBuilder(self.model, replace(resolved, bos=bos))
            parts.append(
                self._layouts[config].build_all_sequences(list(by_index.values()), list(by_index))
            )
        rows = RaggedSequences.concat_chunks(parts)
        return rows[rows.document.argsort(kind="stable")]


def _as_text(source: Any) -> Text:
    """Treat each string in a list as text, never as a path. Raise for a single text or chat."""
    text = source if isinstance(source, Text) else Text(source)
    if isinstance(source, str) and not _is_on_disk(source):
        raise FileNotFoundError(
            f"No file at {str(source)!r:.80}. Pass one text in a list, [text], and a Hub "
            "dataset as Text(name)."
        )
    rows = text.source if isinstance(text.source, list | tuple) and text.column is None else []
    if rows and all(isinstance(row, Mapping) and {"role", "content"} <= set(row) for row in rows):
        raise ValueError("This is one chat. Pass it in a list: [messages].")
    items = text.source
    if not isinstance(items, list | tuple) or any(isinstance(i, os.PathLike) for i in items):
        return text
    if items and all(map(_is_data_filename, items)):
        warnings.warn(
            f"Each string is read as text, although {items[0]!r} names a file. To read the "
            "files, pass a list of pathlib.Path.",
            stacklevel=2,
        )
    return replace(text, source=Documents(items))


def _is_data_filename(item: Any) -> bool:
    is_name = isinstance(item, str) and os.path.isfile(item)
    return is_name and file_discovery.get_extension(Path(item)) in file_discovery.FORMATS


def _is_on_disk(name: str) -> bool:
    try:
        return bool(file_discovery.find_files(Path(name).expanduser(), None)) or Path(name).is_dir()
    except (OSError, ValueError):  # Text can be too long for a name, or no valid pattern.
        return False

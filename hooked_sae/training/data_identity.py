"""Which files a run trains on, and digests that identify its data on resume."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import fields
from itertools import count
from typing import Any

import numpy as np
import torch
import xxhash

from hooked_sae.data import TokenLoader
from hooked_sae.data.chats import Chat
from hooked_sae.data.documents import Document, to_bytes
from hooked_sae.data.shards import Shard
from hooked_sae.training.run_config import Json


class EvalFileFilter:
    """Removes the files of `eval_data` from a run's shards.

    A run that resumes passes its `saved_indices`, because its `eval_data` may have changed.
    """

    excluded_bytes = 0

    def __init__(self, eval_shards: Iterable[Shard], saved_indices: list[int] | None) -> None:
        self._eval_files = {_get_file_id(shard) for shard in eval_shards} - {None}
        self._is_resumed, self.excluded_indices = saved_indices is not None, saved_indices or []

    def __call__(self, shards: list[Shard]) -> list[Shard]:
        names = list(dict.fromkeys(shard.name for shard in shards))
        shared = {shard.name for shard in shards if _get_file_id(shard) in self._eval_files}
        if len(shared) == len(names):  # The caller asks for a report on the training data.
            shared = set()
        if not self._is_resumed:
            self.excluded_indices = [index for index, name in enumerate(names) if name in shared]
        excluded = {names[index] for index in self.excluded_indices if index < len(names)}
        self.excluded_bytes = sum(map(os.path.getsize, filter(os.path.isfile, excluded)))
        if trained := sorted(shared - excluded):
            warnings.warn(f"eval_data includes {trained}, which this run trained on.", stacklevel=2)
        return [shard for shard in shards if shard.name not in excluded]


def _get_file_id(shard: Shard) -> tuple[int, int] | None:
    """Return a value that every path to the file of `shard` shares, or None without a file."""
    if not os.path.isfile(shard.name):
        return None
    status = os.stat(shard.name)
    return status.st_dev, status.st_ino


def hash_text(loader: TokenLoader, tokenizer: Any) -> Json:
    """Return digests of all text that can be read ahead, and of the chat template if it is used."""
    corpus = loader.corpus
    documents, digest = corpus.first_window.documents, xxhash.xxh3_128()
    if corpus.is_single_window or any(shard.size is None for shard in corpus.shards):
        digest.update(np.sort(_hash_documents(documents)).tobytes())
    else:
        for shard in {shard.name: shard for shard in corpus.shards}.values():
            if os.path.isfile(shard.name):
                with open(shard.name, "rb") as file:
                    hashlib.file_digest(file, lambda: digest)
            else:
                for block in corpus.read_documents(shard, count()):
                    digest.update(_hash_documents(block).tobytes())
    digests = {"content_digest": digest.hexdigest()}
    if any(isinstance(document, Chat) for document in documents):
        template = json.dumps(getattr(tokenizer, "chat_template", None), sort_keys=True)
        digests["chat_template_digest"] = xxhash.xxh3_128_hexdigest(template.encode())
    return digests


def _hash_documents(documents: Iterable[Document]) -> np.ndarray:
    def serialize_document(document: Document) -> bytes:
        if not isinstance(document, Chat):
            return to_bytes(document)
        values = (getattr(document, field.name) for field in fields(document))
        return json.dumps(
            [v for v in values if not callable(v)], sort_keys=True, default=str
        ).encode()

    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(serialize_document, documents)), np.uint64)


def hash_activations(data: Any, names: Iterable[str]) -> Json:
    """Return a digest of all of `data` if it is in memory. A stream cannot be read ahead."""
    if not isinstance(data, torch.Tensor | Mapping | list | tuple):
        return {}
    digest, names = xxhash.xxh3_128(), sorted(set(names))
    for item in data if isinstance(data, list | tuple) else [data]:
        for x in [item.get(name) for name in names] if isinstance(item, Mapping) else [item]:
            # The stream raises for an invalid item when it reaches it.
            for chunk in x.detach().flatten().split(2**24) if torch.is_tensor(x) else ():
                digest.update(chunk.cpu().float().contiguous().numpy().data)
    return {"content_digest": digest.hexdigest()}

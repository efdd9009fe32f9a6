"""`Text`, and the conversion of each supported source to shards."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import transformers
from torch import Tensor

from hooked_sae.data.documents import as_array
from hooked_sae.data.file_discovery import (
    FORMATS,
    are_paths,
    detect_formats,
    find_files,
    get_extension,
    list_extensions,
)
from hooked_sae.data.hub_datasets import ALL_ROWS, HubShard, open_hub_shards, select_splits
from hooked_sae.data.readers import open_file_shards
from hooked_sae.data.shards import IndexedShard, Shard, StreamedShard
from hooked_sae.sae.options import ValidatedConfig, define_option
from hooked_sae.sae.tokenization_config import TokenizationConfig


@dataclass(frozen=True)
class Text(ValidatedConfig):
    """A text source with options. An unset option follows the SAE, or else the model and data.

    Args:
        source: A path, glob or list of them, a Hub dataset's name, a `datasets` object, a
            DataFrame, an iterable of strings, chats, token ids or records, or a 2-D integer tensor.
        column: The column with the text, chat messages or token ids. Inferred by default.
        split: The dataset split, such as "test" or "train[:1%]". By default "train", or the only.
        context: The maximum tokens per sequence, including BOS.
        bos: Whether each sequence starts with BOS.
        pack: Whether documents are concatenated. Otherwise each has separate sequences.
        roles: The chat roles whose tokens are unmasked, such as `["assistant"]`. By default all.
        format: The file format, such as "jsonl", if it cannot be inferred.
        options: Reader options, such as `{"sep": ";"}`. Unknown keys go to `datasets`.

    Raises:
        TypeError: `bos` or `pack` is not a bool or None.
        ValueError: `context` is under 3, `format` or `roles` is invalid, or `roles` has `pack`.
    """

    source: Any = field(repr=False)
    _: KW_ONLY
    column: str | None = define_option("the column with the text, chat messages or token ids")
    split: str | None = define_option("the dataset split; by default train")
    context: int | None = define_option("the maximum tokens per sequence, including BOS")
    bos: bool | None = define_option("starts each sequence with BOS")
    pack: bool | None = define_option(
        "concatenates documents; otherwise each has separate sequences"
    )
    roles: tuple[str, ...] | None = define_option("the chat roles whose tokens are unmasked")
    format: str | None = define_option("the file format, if it cannot be inferred")
    options: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "reader options, such as {'sep': ';'}"}
    )

    def __post_init__(self) -> None:
        self._check_numbers("context", whole=True)
        if self.context is not None and self.context < 3:
            raise ValueError(f"context={self.context} is too short: a sequence needs 3 tokens.")
        if self.format is not None and self.format not in FORMATS:
            raise ValueError(f"format must be one of {list(FORMATS)}, not {self.format!r}.")
        for name in ("bos", "pack"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise TypeError(f"{name} must be True, False or None, not {value!r}.")
        if self.roles is not None:
            roles = [self.roles] if isinstance(self.roles, str) else list(self.roles)
            if not roles or not all(isinstance(role, str) for role in roles):
                raise ValueError(f"roles must be a list such as ['assistant'], not {self.roles!r}.")
            if self.pack:
                raise ValueError("roles needs each chat in separate sequences. Omit pack=True.")
            object.__setattr__(self, "roles", tuple(sorted({role.lower() for role in roles})))

    @property
    def tokenization(self) -> TokenizationConfig:
        return TokenizationConfig(
            bos=self.bos, context=self.context, pack=self.pack, roles=self.roles
        )

    @property
    def name(self) -> str:
        is_named = isinstance(self.source, str | PathLike)
        return str(self.source) if is_named else f"<{type(self.source).__name__}>"

    def __repr__(self) -> str:
        arguments = "".join(
            f", {k}={v}" for k, v in self.tokenization.to_dict().items() if v is not None
        )
        return f"Text({self.name!r}{arguments})"


def inherit_options(source: Any, text: Text) -> Text:
    """Give `source` the column of `text` and, if it is stored alike, its format and options."""
    is_same = isinstance(source, str) and source == text.name
    if is_same or list_extensions(source) & list_extensions(text.source):
        return Text(source, column=text.column, format=text.format, options=text.options)
    return Text(source, column=text.column)


def open_shards(text: Text, tokenizer: Any, out: Path | None = None) -> tuple[list[Shard], int]:
    """Return the shards of `text` and their files' total bytes, excluding the directory `out`."""
    source, paths = text.source, []
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        if len(str(source)) > 1000 or "\n" in str(source) or not str(source).strip():
            raise ValueError("A string is taken as a path or a name. Pass text in a list: [text].")
        if _is_saved_dataset(path):
            _check_tokenizer(path, tokenizer)
            source = datasets.load_from_disk(path)
        elif not (paths := find_files(path, out)):
            return _open_hub_shards(text), 0
    elif isinstance(source, list | tuple) and are_paths(source):
        for path in (Path(item).expanduser() for item in source):
            if not (files := find_files(path, out)):
                raise FileNotFoundError(f"No file at {path.absolute()}.")
            paths += files
    if isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        return _open_splits(source, text), 0
    if text.split is not None:
        raise ValueError(f"{text.name} has no splits. Omit split={text.split!r}.")
    if not paths:
        return [_wrap_object(text.name, source)], 0
    formats = [FORMATS[text.format]] * len(paths) if text.format else detect_formats(paths)
    shards = []
    for path, format in zip(paths, formats, strict=True):
        shards += open_file_shards(path, format, text.column, text.options)
    return shards, sum(path.stat().st_size for path in paths)


def _wrap_object(name: str, source: Any) -> Shard:
    if isinstance(source, Mapping) and "input_ids" in source:  # A tokenizer's output.
        columns = {k: as_array(v) if isinstance(v, Tensor) else v for k, v in source.items()}
        row_count = len(columns["input_ids"])
        return IndexedShard(name, row_count, lambda rows: {k: v[rows] for k, v in columns.items()})
    if hasattr(source, "iloc"):
        source = source.to_dict("records") if hasattr(source, "columns") else source.tolist()
    is_numeric_array = isinstance(source, np.ndarray) and source.dtype.kind not in "OU"
    if isinstance(source, Tensor) or is_numeric_array:
        source = _to_token_array(source)
    elif isinstance(source, datasets.Dataset | datasets.IterableDataset):
        source = source.with_format(None)
    elif isinstance(source, set | frozenset):
        source = sorted(source)
    elif isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise TypeError(
            "data must be a dataset's name, a path, a datasets object, an iterable of strings or "
            f"a 2-D integer tensor, not {type(source).__name__}."
        )
    if isinstance(source, list | tuple | np.ndarray | datasets.Dataset | datasets.Column):
        return IndexedShard(name, len(source), source.__getitem__)
    if isinstance(source, datasets.IterableDataset):
        shard = HubShard(name, lambda start: islice(source, start, None), ALL_ROWS)
        shard.runs_user_code = True  # It may read from the Hub too.
        return shard
    if isinstance(source, Sequence):  # It may not support slices.
        indices = range(len(source))
        return IndexedShard(name, len(source), lambda rows: [source[i] for i in indices[rows]])
    return StreamedShard(name, lambda: source, runs_user_code=True)


def _to_token_array(ids: Tensor | np.ndarray) -> np.ndarray:
    if ids.ndim != 2 or "int" not in str(ids.dtype) or len(ids) == 0 or ids.shape[1] < 2:
        raise ValueError(
            f"Token ids must be integers shaped [sequences, context], not {ids.dtype} shaped "
            f"{list(ids.shape)}. To train on activations, pass model=None."
        )
    return as_array(ids)


def _is_saved_dataset(path: Path) -> bool:
    names = ("state.json", "dataset_info.json")
    return (path / "dataset_dict.json").is_file() or all((path / n).is_file() for n in names)


def _check_tokenizer(directory: Path, tokenizer: Any) -> None:
    """Check that `tokenizer` has the vocabulary that SAELens's pretokenizer recorded, if any."""
    if not (path := directory / "sae_lens.json").is_file() or tokenizer is None:
        return
    name = json.loads(path.read_bytes()).get("tokenizer_name")
    if name in (None, tokenizer.name_or_path):
        return
    try:
        recorded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{directory} was tokenized by {name!r}, which cannot be loaded to compare it with "
            "this model's tokenizer. If they are the same, pass datasets.load_from_disk(directory)."
        ) from error
    vocab, expected, added = tokenizer.get_vocab(), recorded.get_vocab(), recorded.get_added_vocab()
    if any(vocab.get(token) != expected[token] for token in expected.keys() - added):
        raise ValueError(
            f"{directory} was tokenized by {name!r}, whose ids mean other tokens to this model. "
            "Pass the text itself, or tokenize it with this model's tokenizer."
        )


def _open_hub_shards(text: Text) -> list[Shard]:
    name, path = text.name.removeprefix("hf://datasets/"), Path(text.source)
    if (
        isinstance(text.source, PathLike)
        or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
        or get_extension(path) in FORMATS
        or Path(path.parts[0]).exists()
    ):
        raise FileNotFoundError(f"No file at {path.expanduser().absolute()}.")
    try:
        return [*open_hub_shards(name, text)]
    except (FileNotFoundError, ConnectionError) as error:
        message = f"No file at {path.absolute()}, and no dataset {name!r} on the Hub: {error}"
        raise FileNotFoundError(message) from error


def _open_splits(splits: Mapping[str, Any], text: Text) -> list[Shard]:
    def count_rows(key: str) -> int:
        return len(split) if isinstance(split := splits[key], Sized) else sum(1 for _ in split)

    shards = []
    for key, rows in select_splits(text, splits, count_rows):
        if isinstance(dataset := splits[key], datasets.Dataset):
            dataset = dataset.select(range(len(dataset))[rows.start : rows.stop])
        elif rows != ALL_ROWS:
            dataset = dataset.skip(rows.start).take(len(rows))
        shards.append(_wrap_object(text.name, dataset))
    return shards

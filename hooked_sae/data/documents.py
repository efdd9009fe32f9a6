"""Document types, their extraction from records, and the splitting of long documents."""

import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from hooked_sae.data import chats
from hooked_sae.data.chats import Chat, is_chat, iterate_strings, parse_cell
from hooked_sae.models.special_tokens import TokenIds

CHARS_PER_TOKEN = 4
MASK_COLUMN = "attention_mask"
CHAT_COLUMNS = ("messages", "conversation", "conversations", "chat")
_ID_COLUMNS = ("input_ids", "tokens")
STANDARD_COLUMNS = ("text", "content", *CHAT_COLUMNS, *_ID_COLUMNS)
_PAIRED_COLUMNS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("instruction", "context", "response"),
    ("instruction", "response"),
)
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w.:-]*( \w+)?\s*")
_IDENTIFIER_NAME = re.compile(r"(.*[_ ])?(id|uuid|url)", re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+.,\d]*\s*")


@dataclass(frozen=True, slots=True)
class TokenizedDocument:
    ids: np.ndarray
    width: int  # The original length, including padding.


Document: TypeAlias = str | Chat | TokenizedDocument


class ColumnChoice(NamedTuple):
    names: tuple[str, ...]  # One column, or those of a prompt and then that of its completion.
    prefer_chats: bool


def count_characters(document: Document) -> int:
    """Return the length in characters, which is an estimate for token ids."""
    if isinstance(document, Chat):
        return document.character_count
    return len(document) if isinstance(document, str) else len(document.ids) * CHARS_PER_TOKEN


def to_bytes(document: Document) -> bytes:
    """Return the content to hash.

    Many distinct chats share system prompts and tools, and must not look like near-duplicates. So
    only a digest stands for those, and for anything else beyond plain turns.
    """
    if not isinstance(document, Chat):
        return document.encode() if isinstance(document, str) else document.ids.tobytes()
    turns = [
        m for m, role in zip(document.messages, document.roles, strict=True) if role != "system"
    ]
    content = "\n".join(iterate_strings(turns)).encode()
    if document.options or turns != document.messages or any(len(m) > 2 for m in turns):
        record = json.dumps([document.messages, document.options], sort_keys=True, default=str)
        content += xxhash.xxh3_64_digest(record.encode())
    return content


def split_text(text: str, max_chars: int) -> Iterator[str]:
    """Partition `text` into pieces of at most `max_chars`, preferably at line or word breaks."""
    start = 0
    while len(text) - start > max_chars:
        span = (start + max_chars // 2 + 1, start + max_chars)
        end = text.rfind("\n", *span) + 1 or max(text.rfind(" ", *span), 0) or span[1]
        yield text[start:end]
        start = end
    yield text[start:]


def split_document(document: Document, max_chars: int) -> list[Document]:
    if isinstance(document, Chat) or count_characters(document) <= max_chars:
        return [document]
    if isinstance(document, str):
        return list(split_text(document, max_chars))
    ids, step = document.ids, max(1, max_chars // CHARS_PER_TOKEN)
    return [replace(document, ids=ids[i : i + step]) for i in range(0, len(ids), step)]


def choose_column(
    records: Sequence[Mapping], column: str | None, prefer_chats: bool
) -> ColumnChoice:
    """Resolve or infer `column`. With `prefer_chats`, a chat column takes precedence over text."""
    names = list(dict.fromkeys(name for record in records for name in record))

    def find_names(*expected: str) -> list[str]:
        return [name for key in expected for name in names if str(name).strip().lower() == key]

    def filter_names(predicate: Callable[[str, Any], bool], candidates: list[str]) -> list[str]:
        return [name for name in candidates if any(predicate(name, r.get(name)) for r in records)]

    if column is not None:
        matches = [column] if column in names else find_names(column.strip().lower())
    else:
        matches = (
            filter_names(_has_standard_type, find_names(*CHAT_COLUMNS) if prefer_chats else [])
            or find_names("text")
            or filter_names(_has_standard_type, find_names(*STANDARD_COLUMNS))
        )
        for keys in () if matches else _PAIRED_COLUMNS:
            if len(pair := find_names(*keys)) == len(keys):
                return ColumnChoice(tuple(pair), prefer_chats)
        # A header whose cells do not look like names is probably a data row.
        if not matches and all(_COLUMN_NAME.fullmatch(str(name)) for name in names):
            matches = (
                filter_names(lambda _, value: _has_messages(value), names)
                or filter_names(_has_text, names)
                or [name for name in names if all(_is_blank(r.get(name)) for r in records)][:1]
            )
    if len(matches) != 1:
        problem = "cannot infer which column has the text" if column is None else f"no {column=}"
        raise ValueError(f"{problem} among {names}. Specify it with Text(..., column=...).")
    return ColumnChoice((matches[0],), prefer_chats)


def _is_blank(value: Any) -> bool:
    return (not value or value.isspace()) if isinstance(value, str) else chats.is_null(value)


def _has_standard_type(name: str, value: Any) -> bool:
    if (name := name.strip().lower()) in CHAT_COLUMNS:
        return is_chat(parse_cell(value))
    if name in _ID_COLUMNS:
        is_filled = chats.is_list(value := parse_cell(value)) and len(value) > 0
        return is_filled and isinstance(as_array(value[0]).tolist(), Integral)
    return not _is_blank(value)


def _has_messages(value: Any) -> bool:
    return is_chat(value) and not {"role", "from", "speaker"}.isdisjoint(next(iter(value)))


def _has_text(name: str, value: Any) -> bool:
    is_identifier = _IDENTIFIER_NAME.fullmatch(str(name))
    return not is_identifier and not all(map(_NUMBER.fullmatch, iterate_strings(value)))


def get_column_value(record: Mapping[str, Any], column: ColumnChoice, is_explicit: bool) -> Any:
    """Return the text, chat or ids of `record`. Never silently drop text under another key."""
    name = column.names[0]
    value: Any = record.get(name)
    if name == "text" and isinstance(value, str) and value and not value.isspace():
        return value  # The common case, at half the cost.
    if len(column.names) > 1:
        value = _join_pair(record, column)
    elif isinstance(value, str) and str(name).strip().lower() in (*CHAT_COLUMNS, *_ID_COLUMNS):
        value = parse_cell(value)
    if not _is_blank(value):
        return chats.read_chat(value, record) if is_chat(value) else value
    known = [key for key in STANDARD_COLUMNS if _has_standard_type(key, record.get(key))]
    if len(known) == 1 and not is_explicit:
        return get_column_value(record, column._replace(names=(known[0],)), is_explicit=True)
    if name not in record and (keys := [key for key in record if _has_text(key, record[key])]):
        raise ValueError(
            f"it has no {name!r}, and its text in {keys} would be lost. Use the same key in every "
            "row, or pass Text(..., column=...)."
        )
    return None


def _join_pair(record: Mapping[str, Any], column: ColumnChoice) -> Any:
    """Return a prompt and its completion as one string or, if either is a chat, as messages."""
    *inputs, output = (record.get(name) for name in column.names)
    inputs = [value for value in inputs if not _is_blank(value)]
    prompt = inputs[0] if len(inputs) == 1 else "\n\n".join(map(str, inputs))
    turns: dict[str, Any] = {"user": prompt, "assistant": output}
    turns = {role: v for role, v in turns.items() if not _is_blank(v)}
    turns = {role: cell if _has_messages(cell := parse_cell(v)) else v for role, v in turns.items()}
    if column.prefer_chats or any(map(chats.is_list, turns.values())):
        lists = (v if is_chat(v) else [{"role": role, "content": v}] for role, v in turns.items())
        return [message for messages in lists for message in messages]
    system = [record[key] for key in chats.SYSTEM_COLUMNS if not _is_blank(record.get(key))]
    separator = "" if column.names[1].strip().lower() == "completion" else "\n\n"
    return "\n\n".join(map(str, [*system, separator.join(map(str, turns.values()))]))


def to_document(
    value: Any, mask: Any, get_location: Callable[[], str], vocab_size: int
) -> Document | None:
    """Validate and convert a row's `value`. Return None if it is blank or null."""
    if _is_blank(value):
        return None
    if isinstance(value, str):
        value.encode()  # JSON can contain an unpaired surrogate, which no tokenizer accepts.
        return value
    if isinstance(chat := chats.read_chat(value, {}) if is_chat(value) else value, Chat):
        chat.get_location = get_location
        return chat
    if chats.is_list(value):
        ids = as_array(value)
        if ids.size == 0:
            return None
        if ids.ndim == 1 and ids.dtype.kind in "iu":
            return _to_tokenized_document(ids, mask, vocab_size)
    raise ValueError(
        f"it contains {value!r:.80}, which is not text, chat messages or token ids. "
        "Fix the row, or select another column with Text(..., column=...)."
    )


def as_array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _to_tokenized_document(ids: np.ndarray, mask: Any, vocab_size: int) -> TokenizedDocument:
    if (low := int(ids.min())) < 0 or int(ids.max()) >= vocab_size:
        raise ValueError(
            f"it has token ids from {low} to {ids.max()}, and the model's range from 0 to "
            f"{vocab_size - 1}. Tokenize the text with this model's tokenizer."
        )
    if mask is not None and (mask := as_array(parse_cell(mask)) != 0).shape != ids.shape:
        raise ValueError(f"its {MASK_COLUMN} has {mask.size} entries for {len(ids)} token ids.")
    return TokenizedDocument((ids if mask is None else ids[mask]).astype(np.int64), len(ids))


def strip_padding(rows: Sequence[TokenizedDocument], special: TokenIds) -> list[TokenizedDocument]:
    """Strip a dedicated padding token from both ends of equal-length `rows` that have no mask.

    A token that is also BOS or EOS, or that occurs inside a row, separates documents and is kept.
    """
    is_pad = np.stack([row.ids for row in rows]) == special.pad
    left, right = is_pad.cumprod(1).sum(1), is_pad[:, ::-1].cumprod(1).sum(1)
    if special.pad in (special.bos, special.eos) or (is_pad.sum(1) > left + right).any():
        if max(left.max(), right.max()) > 2:
            warnings.warn(
                f"Some rows start or end with a run of the token {special.pad}, which is kept. "
                f"If it is padding, pass the tokenizer's whole output, with its {MASK_COLUMN}.",
                stacklevel=1,
            )
        return list(rows)
    return [replace(row, ids=row.ids[~mask]) for row, mask in zip(rows, is_pad, strict=True)]

"""Parsing a record as a chat, in the same way from every container."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

OPTION_COLUMNS = ("tools", "documents", "chat_template_kwargs")
SYSTEM_COLUMNS = ("system", "system_prompt")
TEXT_FIELDS = ("reasoning_content", "thinking", "reasoning", "content")
_KEY_PAIRS = (("role", "content"), ("from", "value"), ("role", "text"), ("speaker", "text"))
ROLE_SPELLINGS = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "bot", "model", "function_call"),
    "tool": ("observation", "function", "function_response", "ipython"),
}
_STANDARD_ROLES = {name: role for role, names in ROLE_SPELLINGS.items() for name in names}
TEMPLATE_ROLES = ("developer", "observation", "ipython")  # Some templates tell these apart.
_MAX_CHAT_CHARS = 2**21  # Bounds the memory of the tokenizer, which gets a chat in one piece.

Message = dict[str, Any]


@dataclass
class Chat:
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)  # Template variables, such as `tools`.
    get_location: Callable[[], str] = lambda: "the prompt"  # Lazy, since it may read the file.

    @cached_property
    def character_count(self) -> int:
        return sum(map(len, iterate_strings([self.messages, self.options])))

    @property
    def roles(self) -> list[str]:
        return [get_standard_role(message["role"]) for message in self.messages]


def get_standard_role(role: str) -> str:
    return _STANDARD_ROLES.get(role, role)


def is_list(value: Any) -> bool:
    is_sized = not isinstance(value, str | bytes | Mapping) and hasattr(value, "__len__")
    return is_sized and getattr(value, "ndim", 1) > 0


def is_chat(value: Any) -> bool:
    return is_list(value) and isinstance(next(iter(value), None), Mapping)


def is_null(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def iterate_strings(value: Any) -> Iterator[str]:
    """Yield the strings in nested lists and mappings, except keys and roles."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from iterate_strings([item for key, item in value.items() if key != "role"])
    elif is_list(value):
        for item in value:
            yield from iterate_strings(item)


_ARRAY_GAP = re.compile(r"\}\s+\{(?='\w+': )")


def parse_cell(value: Any) -> Any:
    """Parse a list or mapping that is stored as JSON or, as pandas writes it, a Python literal."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except ValueError:
        try:
            # NumPy prints an array of mappings without commas between them.
            return ast.literal_eval(value if "}, {" in value else _ARRAY_GAP.sub("}, {", value))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value


def _drop_nulls(value: Any, is_from_pandas: bool = False) -> Any:
    """Convert to JSON types. Arrow fills absent keys with null, and pandas then has float ints."""
    if isinstance(value, Mapping):
        return {k: _drop_nulls(v, is_from_pandas) for k, v in value.items() if not is_null(v)}
    if is_list(value):
        return [_drop_nulls(item, is_from_pandas or hasattr(value, "dtype")) for item in value]
    is_integer = is_from_pandas and isinstance(value, float) and value.is_integer()
    return int(value) if is_integer else value


def read_chat(value: Sequence[Any], record: Mapping[str, Any]) -> Chat:
    """Combine the messages `value` with the system prompt and template options in `record`."""
    messages = read_messages(value)
    for system in (record.get(name) for name in SYSTEM_COLUMNS):
        if isinstance(system, str) and system.strip() and system != messages[0].get("content"):
            messages.insert(0, {"role": "system", "content": system})
    cells = _drop_nulls({name: parse_cell(record.get(name)) for name in OPTION_COLUMNS})
    options = cells.pop("chat_template_kwargs", None) or {}
    if not isinstance(options, dict):
        raise ValueError(f"chat_template_kwargs must be a mapping, not {options!r:.80}.")
    chat = Chat(messages, options | {name: cell for name, cell in cells.items() if cell})
    if chat.character_count > _MAX_CHAT_CHARS:
        raise ValueError(
            f"the chat has {chat.character_count:,} characters, over the limit of "
            f"{_MAX_CHAT_CHARS:,}. Split it into several chats, or remove it."
        )
    return chat


def read_messages(value: Sequence[Any]) -> list[Message]:
    return [_parse_message(item, hasattr(value, "dtype")) for item in value]


def _parse_message(item: Any, is_from_pandas: bool) -> Message:
    fields = _drop_nulls(item, is_from_pandas) if isinstance(item, Mapping) else {}
    if "function_call" in fields:
        fields["tool_calls"] = [{"type": "function", "function": fields.pop("function_call")}]
    if not fields.get("tool_calls"):
        fields.pop("tool_calls", None)
    role_key, content_key = next((p for p in _KEY_PAIRS if fields.keys() >= set(p)), _KEY_PAIRS[0])
    if content_key in fields:
        fields["content"] = fields.pop(content_key)
    has_body = role_key in fields and {*item, *fields} & {"tool_calls", *TEXT_FIELDS}
    if not has_body or not isinstance(fields.get("content", ""), str | list):
        raise ValueError(f"a chat message needs 'role' and text in 'content', not {item!r:.80}.")
    role = str(fields.pop(role_key)).lower()
    is_kept = role in (*TEMPLATE_ROLES, "function_call")  # The translation depends on the template.
    return {"role": role if is_kept else get_standard_role(role)} | fields

"""Rendering a chat with a model's template, and locating its turns in the result.

To locate a turn, the chat is rendered again with numbered markers inside its strings. Its
structure and tags stay as they are, so the template takes the same branches. Removing the markers
must give the first rendering.
"""

import datetime
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

from hooked_sae.data import chats
from hooked_sae.data.chats import ROLE_SPELLINGS, TEMPLATE_ROLES, TEXT_FIELDS, Chat, Message

_MARKER_PREFIX = "7391824650"  # Digits survive JSON encoding, `repr` and changes of case.
_MARKER = re.compile(rf"{_MARKER_PREFIX}(\d{{7}})")
_TAG = re.compile(r"(</?[^<>\s]{1,40}>|\[/?THINK\]|/(?:no_?)?think)")  # Templates search for these.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")
_RAW_PART = re.compile(r"""['"]type['"]: ['"]text['"]""")
_DATE_DIRECTIVE = re.compile(r"%-?[aAbBdeFHIjmMpSyY]")
_PLAIN_CHAT = [{"role": role, "content": _MARKER_PREFIX} for role in ("user", "assistant")]

Span = tuple[int, int]


class ChatTemplate:
    """The chat template of `tokenizer`, for which it is always `date` (ISO; by default today)."""

    def __init__(self, tokenizer: Any, date: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._date = datetime.date.fromisoformat(date) if date else datetime.date.today()
        self._sources: dict[bool, str] = {}
        self._checked_shapes: set[frozenset] = set()

    @property
    def date(self) -> str | None:
        """The date, if the template reads it."""
        uses_date = "strftime_now" in str(getattr(self._tokenizer, "chat_template", ""))
        return self._date.isoformat() if uses_date else None

    @cached_property
    def prefix(self) -> str | None:
        """The leading special tokens that identify an already rendered chat, if any."""
        try:
            text = self._apply_template(_PLAIN_CHAT, {})
        except ValueError:
            return None
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text, add_special_tokens=False)
        # A token that occurs only once is a BOS, with which plain text can start too.
        ids = ids[:1] if ids and ids.count(ids[0]) > 1 else ids[:2]
        return tokenizer.decode(ids) if ids and ids[0] in tokenizer.added_tokens_decoder else None

    def render_chat(self, chat: Chat, roles: Sequence[str] = ()) -> tuple[str, list[Span]]:
        """Return the text of `chat`, and the character spans of the turns of `roles`."""
        try:
            messages, text = self._render_accepted_form(chat)
            self._check_omissions(messages, chat.options, text)
            return text, list(
                self._find_spans(messages, chat.options, text, roles) if roles else ()
            )
        except ValueError as error:
            raise ValueError(f"Cannot read {chat.get_location()}: {error}") from error

    def _get_source(self, options: dict[str, Any]) -> str:
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError(
                "it contains chat messages, and this model's tokenizer has no chat template. Set "
                "model.tokenizer.chat_template, or select a text column with Text(..., column=...)."
            )
        if (has_tools := "tools" in options) not in self._sources:
            source = self._tokenizer.get_chat_template(tools=options.get("tools"))
            if self.date:  # Transformers passes no callable to a template, so a macro shadows it.
                codes = sorted(set(_DATE_DIRECTIVE.findall(source)))
                filters = "".join(f"|replace('{c}', '{self._date.strftime(c)}')" for c in codes)
                source = _define_macro("strftime_now(format)", "format" + filters) + source
            self._sources[has_tools] = source
        return self._sources[has_tools]

    def _apply_template(self, messages: list[Message], options: dict, source: str = "") -> str:
        arguments = {"chat_template": source or self._get_source(options), "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(messages, **arguments, **options)
        except Exception as error:  # A template can raise any type.
            raise ValueError(f"the model's chat template failed: {error}") from error

    def _render_accepted_form(self, chat: Chat) -> tuple[list[Message], str]:
        """Render the messages as they are or, if the template cannot, in a simpler form."""
        source = self._get_source(chat.options)
        messages = [_translate_role(message, source) for message in chat.messages]
        with suppress(ValueError):
            text = self._apply_template(messages, chat.options)
            parts = [
                p for m in messages if isinstance(m.get("content"), list) for p in m["content"]
            ]
            is_rendered = all(p.get("text", "").strip() in text for p in parts if type(p) is dict)
            if not parts or (is_rendered and not _RAW_PART.search(text)):
                return messages, text
        messages = [message | {"content": _join_parts(message)} for message in messages]
        with suppress(ValueError):
            return messages, self._apply_template(messages, chat.options)
        messages = [_convert_arguments(message) for message in messages]
        return messages, self._apply_template(messages, chat.options)

    def _check_omissions(self, messages: list[Message], options: dict, text: str) -> None:
        """Report what the template omits. Chats of the same shape are checked once."""
        turns = [(m["role"], *(key for key in m if m[key])) for m in messages]
        shape = frozenset([*pairwise([None, *turns, None]), *options])
        if shape in self._checked_shapes:
            return
        marked, owners = _insert_markers(messages)
        offsets = _remove_markers(self._apply_template(marked, options))[1]
        omitted = {owner for number, owner in enumerate(owners) if number not in offsets}
        parts = {f"some {key!r} of {messages[i]['role']!r} turns" for i, key in omitted}
        for role in (messages[index]["role"] for index, key in omitted if key == "content"):
            if chats.get_standard_role(role) not in ROLE_SPELLINGS:
                raise ValueError(
                    f"the model's chat template omits turns with the role {role!r}. Rename the "
                    f"role to one of {list(ROLE_SPELLINGS)}."
                )
        for name in options.keys() & {"tools", "documents"}:
            with suppress(ValueError):
                if text == self._apply_template(messages, options | {name: None}):
                    parts.add(f"the {name!r}")
        for part in sorted(parts):
            warnings.warn(f"The model's chat template omits {part}.", stacklevel=1)
        self._checked_shapes.add(shape)

    def _find_spans(
        self, messages: list[Message], options: dict, text: str, roles: Sequence[str]
    ) -> Iterator[Span]:
        source, remaining = self._get_source(options), set(roles)
        if "assistant" in remaining and _GENERATION_TAG.search(source):
            # Transformers' own tracking of these blocks is not thread-safe.
            remaining.remove("assistant")
            source = _GENERATION_TAG.sub(lambda m: m[1] + _get_call_tag(m[1]), source)
            source = _define_macro("mark_block()", '"\ue000" ~ caller() ~ "\ue001"') + source
            edges = re.finditer("[\ue000\ue001]", self._apply_template(messages, options, source))
            offsets = [match.start() - count for count, match in enumerate(edges)]
            yield from zip(offsets[::2], offsets[1::2], strict=True)
        if remaining:
            yield from self._find_marked_spans(messages, options, text, remaining)

    def _find_marked_spans(
        self, messages: list[Message], options: dict, text: str, roles: set[str]
    ) -> Iterator[Span]:
        marked, owners = _insert_markers(messages)
        unmarked, offsets = _remove_markers(self._apply_template(marked, options))
        if unmarked != text:
            raise ValueError("the model's chat template hides where its turns are. Omit roles.")

        def find_end(prefix: list[Message], is_open: bool) -> int:
            """Return the offset up to which `text` continues as the rendering of `prefix` ends."""
            rendered = self._apply_template(prefix, options | {"add_generation_prompt": is_open})
            rendered, local = _remove_markers(rendered)
            number = max(local.keys() & offsets.keys(), key=offsets.__getitem__)
            tail = rendered[local[number] :].removesuffix("" if is_open else self._terminator)
            pairs = zip(tail, text[offsets[number] :], strict=False)
            common = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            # Two different tags can start alike.
            return offsets[number] + len(tail if common == tail else re.sub("<[^<>]*$", "", common))

        by_turn: dict[int, list[int]] = {}
        for number, offset in offsets.items():
            by_turn.setdefault(owners[number][0], []).append(offset)
        others = {
            index: (min(anchors), max(anchors))
            for index, anchors in by_turn.items()
            if chats.get_standard_role(messages[index]["role"]) not in roles
        }
        for index in by_turn.keys() - others:
            message, start, end = messages[index], min(by_turn[index]), max(by_turn[index])
            content = message.get("content")
            for variant in (content, content.strip()) if isinstance(content, str) else ():
                if (
                    at := text.find(variant, max(0, end - len(variant)), start + len(variant))
                ) >= 0:
                    start, end = at, at + len(variant)
            is_verbatim = isinstance(content, str) and text[start:end].strip() == content.strip()
            if message["role"] == "assistant" and ("tool_calls" in message or not is_verbatim):
                # The markup of reasoning and tool calls lies between the header and the terminator.
                context = _select_context(marked[:index])
                with suppress(ValueError):
                    start = min(start, find_end(context, is_open=True))
                with suppress(ValueError):
                    end = max(end, find_end([*context, marked[index]], is_open=False))
            # Some templates put a tool's result inside the turn that called it.
            holes = sorted(span for span in others.values() if start < span[0] < end)
            for hole_start, hole_end in holes:
                yield start, hole_start
                start = hole_end
            yield start, end

    @cached_property
    def _terminator(self) -> str:
        return self._apply_template(_PLAIN_CHAT, {}).rpartition(_MARKER_PREFIX)[2]


def _select_context(messages: list[Message]) -> list[Message]:
    """Keep the last user turn and the last exchange after it, so that the cost is not quadratic."""
    last = {message["role"]: index for index, message in enumerate(messages)}
    user = last.get("user", 0)
    return messages[user : user + 1] + messages[max(user + 1, last.get("assistant", 0)) :]


def _define_macro(signature: str, expression: str) -> str:
    return "{% macro " + signature + " %}{{ " + expression + " }}{% endmacro %}\n"


def _get_call_tag(opening: str) -> str:
    return "call" if opening.endswith("end") else "call mark_block()"


def _translate_role(message: Message, source: str) -> Message:
    """Use the standard role, unless the template `source` handles this spelling itself."""
    role, standard = message["role"], chats.get_standard_role(message["role"])
    if role == "function_call" and "tool_calls" in source:  # The content is one call or several.
        calls = chats.parse_cell(message.get("content"))
        calls = [calls] if isinstance(calls, dict) else calls
        if chats.is_chat(calls):
            tool_calls = [{"type": "function", "function": call} for call in calls]
            message = message | {"content": "", "tool_calls": tool_calls}
    is_native = role in TEMPLATE_ROLES and re.search(f"['\"]{role}['\"]", source)
    return message if is_native else message | {"role": standard}


def _join_parts(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError(f"a chat message has the content {content!r:.80}, which is not text.")
    return "".join(part["text"] for part in content)


def _convert_arguments(value: Any, key: str = "") -> Any:
    """Convert each call's `arguments` from JSON text to a mapping, or the reverse."""
    if key == "arguments":
        is_text = isinstance(value, str)
        return chats.parse_cell(value) if is_text else json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return {name: _convert_arguments(item, name) for name, item in value.items()}
    return [_convert_arguments(item) for item in value] if isinstance(value, list) else value


def _insert_markers(messages: list[Message]) -> tuple[list[Message], list[tuple[int, str]]]:
    """Return marked copies of `messages`, and each marker's message index and field."""
    owners: list[tuple[int, str]] = []

    def mark_piece(piece: str, owner: tuple[int, str]) -> str:
        owners.extend([owner, owner])
        first, last = (f"{_MARKER_PREFIX}{len(owners) - n:07}" for n in (2, 1))
        return piece.replace(piece.strip(), first + piece.strip() + last, 1)

    def mark_value(value: Any, owner: tuple[int, str]) -> Any:
        if isinstance(value, dict):
            keys = ("function", "name") if owner[1] == "tool_calls" else ("text", "thinking")
            return value | {key: mark_value(value[key], owner) for key in keys if key in value}
        if isinstance(value, list):
            return [mark_value(item, owner) for item in value]
        if not isinstance(value, str) or not value.strip():
            return value
        pieces = _TAG.split(value)
        pieces[::2] = [
            mark_piece(piece, owner) if piece.strip() else piece for piece in pieces[::2]
        ]
        is_only_tags = not _TAG.sub("", value).strip() and "think" not in value.lower()
        return mark_piece(value, owner) if is_only_tags else "".join(pieces)

    keys = (*TEXT_FIELDS, "tool_calls")
    marked = [
        message | {key: mark_value(message[key], (index, key)) for key in keys if key in message}
        for index, message in enumerate(messages)
    ]
    return marked, owners


def _remove_markers(marked: str) -> tuple[str, dict[int, int]]:
    """Return the text without markers, and the offset in it of each marker's first occurrence."""
    offsets: dict[int, int] = {}
    for count, match in enumerate(_MARKER.finditer(marked)):
        offsets.setdefault(int(match[1]), match.start() - count * len(match[0]))
    return _MARKER.sub("", marked), offsets

"""Extract the final answer from a language model's reply, and parse it."""

import json
import re
from contextlib import suppress

from hooked_sae.io.sanitize import escape_unprintable

MAX_NAME_LENGTH = 120
_ANSWERS = {"1": True, "yes": True, "true": True, "0": False, "no": False, "false": False}
# A chat template may open the reasoning in the prompt, so an end marker can appear alone.
# "analysis" and "assistantfinal" are gpt-oss's channel headers without their special tokens.
_REASONING_START = re.compile(
    r"<(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[THINK\]|◁think▷|<\|channel\|?>"
    r"|<\|(?:START_THINKING|begin_of_thought)\|>|^analysis(?=[A-Z])"
)
_REASONING_END = re.compile(
    r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|◁/think▷|<channel\|>"
    r"|<\|(?:END_THINKING|end_of_thought)\|>|<\|channel\|>final.*?<\|message\|>|assistantfinal"
)
_ANSWER_WRAPPER = re.compile(
    r"^\s*(?:<\|\w+\|>|<answer>|```(?:\w*\n)?)|(?:<\|\w+\|>|</answer>|<turn\|>|```)\s*$"
)
_REFUSAL = re.compile(
    r"(?i)(?:(?:i'm |i am )?(?:sorry|afraid)|i apologi[sz]e|unfortunately|as an ai\b[^,]*)"
    r"(?:,| but\b| i\b)|i(?: can'?t| cannot| won't| (?:do not|don't) (?:know|see|have))\b"
    r"|i(?:'m| am) (?:unable|not able)\b"
)


class UnusableReplyError(ValueError):
    """A reply has no final answer."""

    def __init__(self, cause: str, reply: str) -> None:
        text = escape_unprintable(reply[:500]) + "..." * (len(reply) > 500)
        super().__init__(f"{cause} The reply was: {text or '(empty)'}")


def _extract_final_answer(reply: str) -> tuple[str, bool]:
    """Return the text after any reasoning, and whether an end marker preceded it."""
    *reasoning, answer = _REASONING_END.split(reply)
    if _REASONING_START.search(answer):
        raise UnusableReplyError("llm stopped during its reasoning. Raise max_tokens.", reply)
    answer = _ANSWER_WRAPPER.sub("", answer).strip()
    if not answer:
        raise UnusableReplyError("llm returned no answer.", reply)
    return answer, bool(reasoning)


def _check_refusal(text: str, reply: str) -> None:
    if _REFUSAL.match(text.replace("\u2019", "'")):
        raise UnusableReplyError("llm declined the request.", reply)


def parse_name(reply: str) -> str:
    """Return the text after the last "Name:", a JSON object's name, or a reply of one short line.

    Raises:
        UnusableReplyError: If `reply` contains no name.
    """
    answer, is_delimited = _extract_final_answer(reply)
    with suppress(ValueError, LookupError, TypeError):
        answer = "Name: " + {key.lower(): v for key, v in dict(json.loads(answer)).items()}["name"]
    *prefixes, tail = re.split(r"(?im)^[^\w\n{]*name\W*?:[\s*]*", answer)
    name, *later_lines = tail.strip().splitlines() or [""]
    # A name in the middle of a reply may be a draft, in reasoning that was truncated.
    is_final = not later_lines or (prefixes and (is_delimited or prefixes == [""]))
    name = re.sub(r'^"([^"]*)",?$', r"\1", name.strip(" *"))
    _check_refusal(name, reply)
    is_structured = not prefixes and re.match(r'\{\s*"|<(?:!doctype|html)', name.lower())
    if (
        not is_final
        or is_structured
        or len(name) > MAX_NAME_LENGTH
        or not re.search(r"[^\W_]", name)
    ):
        expected = f'"Name: " and at most {MAX_NAME_LENGTH} characters'
        raise UnusableReplyError(f"llm returned no name: expected {expected}.", reply)
    return name


def parse_answers(reply: str, count: int) -> list[bool] | None:
    """Parse the last bracketed list, or else the entire answer. None unless it has `count` items.

    Raises:
        UnusableReplyError: If `reply` has no final answer, or is a refusal.
    """
    answer, is_delimited = _extract_final_answer(reply)
    if lists := list(re.finditer(r"\[([^\[\]]*)\]", answer)):
        last = lists[-1]
        # A list in the middle of a reply may be a draft, in reasoning that was truncated.
        if not is_delimited and last.start() > 0 and re.search(r"\w", answer[last.end() :]):
            return None
        answer = last[1]
    _check_refusal(answer, reply)
    words = re.findall(r"[^\s,;\"'`*]+", answer.lower().strip().rstrip("."))
    if len(words) != count or not set(words) <= _ANSWERS.keys():
        return None
    return [_ANSWERS[word] for word in words]

"""Flags from the fields of dataclasses, and their values from text."""

import ast
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields
from typing import Any

from hooked_sae.sae.options import Option, parse_number

Arguments = dict[str, Any]
"""The specified flags, by name. Omitted flags keep the library's defaults."""


def parse_value(text: str) -> Any:
    """Parse a number such as 5M, a literal, or an option such as TopK(32), without `eval`."""
    with suppress(ValueError, ArithmeticError):
        return parse_number(text)
    try:
        node = ast.parse(text, mode="eval").body
    except SyntaxError:
        example = "a number such as 5M, None, or an option such as TopK(32)"
        raise ArgumentTypeError(f"{text!r} is not {example}") from None
    try:
        if isinstance(node, ast.Name):
            node = ast.Call(node, [], [])
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return _parse_literal(node)
        if node.func.id not in Option.get_subclasses():
            raise ValueError(
                f"expected a number, None or one of {', '.join(Option.get_subclasses())}"
            )
        keywords = {str(keyword.arg): _parse_literal(keyword.value) for keyword in node.keywords}
        return Option.get_subclasses()[node.func.id](*map(_parse_literal, node.args), **keywords)
    except (ValueError, TypeError) as error:
        raise ArgumentTypeError(f"{text!r}: {error}") from error


def parse_hooks(text: str) -> str | list[str]:
    """Split a crosscoder's hook names, which are joined by +."""
    return [name.strip() for name in text.split("+")] if "+" in text else text


def _parse_literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"{ast.unparse(node)} is not a literal") from None


def add_fields(
    parser: ArgumentParser, config_class: Any, title: str, repeatable: Collection[str] = ()
) -> None:
    """Add a flag for each field that has a help text."""
    group = parser.add_argument_group(title)
    for field in fields(config_class):
        if "help" not in field.metadata:
            continue
        flag, help_text = "--" + field.name.replace("_", "-"), field.metadata["help"]
        if field.type in (bool, bool | None):
            group.add_argument(flag, action=BooleanOptionalAction, help=help_text)
            continue
        is_text = field.type in (str, Any) or str(field.type).startswith(("str |", "tuple[str"))
        group.add_argument(
            flag,
            type=str if is_text or field.name == "start_from" else parse_value,
            action="append" if field.name in repeatable else "store",
            help=help_text,
        )


def pop_fields(args: Arguments, config_class: Any) -> Arguments:
    """Remove the fields of the dataclass `config_class` from `args`, and return them."""
    return {f.name: args.pop(f.name) for f in fields(config_class) if f.name in args}

"""Finding a CSV file's header and dialect."""

import csv
import re
from collections.abc import Sequence
from typing import Any

from hooked_sae.data.documents import STANDARD_COLUMNS

DIALECT_OPTIONS = ("quoting", "quotechar", "skipinitialspace")
_NO_SEPARATOR = "\x1f"  # With one column, every comma is text.
_MAX_PREAMBLE_LINES = 10
_COLUMN_NAME = re.compile(r"[^\W\d][^!?]*(?<!\.)|")


def parse_header(
    lines: Sequence[str], separators: str, column: str | None, options: dict[str, Any]
) -> tuple[int, list[str], dict[str, Any]]:
    """Return the index in `lines` of the first data row, the column names and the dialect.

    Unless `options` has a separator, it is the one of `separators` that the header contains.
    """
    indices = [i for i in range(options.get("skiprows", 0), len(lines)) if lines[i].strip()]
    separator, names = options.get("sep") or options.get("delimiter"), options.get("names")
    if indices and (hint := re.match(r'"?sep=(.)"?\s*$', lines[indices[0]])):  # From Excel.
        separator, indices = separator or hint[1], indices[1:]
    if not indices:
        return len(lines), [], {}
    if lines[indices[0]].startswith("```") and not names:
        raise csv.Error("it starts with a Markdown code fence. Remove both fences")
    known = {*STANDARD_COLUMNS, (column or "text").strip().lower()}
    if not names:
        indices = indices[_count_preamble_lines({i: lines[i] for i in indices}, known) :]
    unquoted = re.sub(r'"[^"]*"', "x", lines[indices[0]])
    candidates = [s for s in separators if s in unquoted and len(names or ()) != 1]
    if not separator and len(candidates) > 1:
        raise csv.Error(f"its first line has more than one separator: {candidates}")
    separator = separator or next(iter(candidates), _NO_SEPARATOR)
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True}
    dialect["skipinitialspace"] = f"{separator} " in unquoted and not names
    dialect |= {name: options[name] for name in DIALECT_OPTIONS if name in options}
    if names:
        return indices[0], names, dialect
    names = next(csv.reader([lines[indices[0]]], **dialect))
    while names and not names[-1].strip():
        names.pop()
    _check_header([name.strip() for name in names], [lines[i] for i in indices[1:20]], known)
    return indices[0] + 1, [name or f"Unnamed: {i}" for i, name in enumerate(names)], dialect


def _count_preamble_lines(lines: dict[int, str], known: set[str]) -> int:
    """Count the titles and comments above a header of several columns, one of them `known`."""
    is_preamble = True
    for count, (index, line) in enumerate(list(lines.items())[:_MAX_PREAMBLE_LINES]):
        cells = [c for cell in re.split(r"[,;\t|]", line.lower()) if (c := cell.strip('" \r\n'))]
        if known.intersection(cells) and (count == 0 or all(map(_COLUMN_NAME.fullmatch, cells))):
            if count and not (is_preamble and len(cells) > 1):
                raise csv.Error(f"its header seems to be on line {index + 1} ('skiprows': {index})")
            return count
        is_preamble &= len(cells) < 2 or line.startswith("#")
    return 0


def _check_header(names: list[str], next_lines: list[str], known: set[str]) -> None:
    """Raise if `names` could be a data row, or would hide a column."""
    if duplicates := sorted({name for name in names if name and names.count(name) > 1}):
        raise csv.Error(f"its header repeats {duplicates}")
    is_header = all(map(_COLUMN_NAME.fullmatch, names))
    if len(names) == 1:  # Only a lower-case identifier differs reliably from the rows below it.
        is_identifier = re.compile(r"[a-z_][a-z\d_]*").fullmatch
        is_header = bool(is_identifier(names[0])) and not any(
            is_identifier(line.strip()) for line in next_lines
        )
    if not is_header and known.isdisjoint(map(str.lower, names)):
        raise csv.Error(f"its first row, {names!r:.80}, may be data. If it is not, pass column=")

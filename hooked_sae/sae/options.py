"""Frozen dataclasses of options, with validation and JSON serialization."""

import math
import re
from dataclasses import dataclass, field, fields
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, ClassVar, Self


def define_option(help_text: str, default: Any = None) -> Any:
    """Declare a dataclass field that the CLI exposes as a flag."""
    return field(default=default, metadata={"help": help_text})


def check_number(name: str, value: Any, *, whole: bool = False, zero: bool = False) -> Any:
    """Validate a positive number. `whole` requires an integer, and `zero` also allows 0."""
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        number = float(value)
        if (number > 0 or (zero and number == 0)) and (not whole or number.is_integer()):
            return int(number) if whole or isinstance(value, Integral) else number
    expected = f"{'non-negative' if zero else 'positive'} {'whole ' if whole else ''}number"
    raise ValueError(f"{name} must be a {expected}, not {value!r}.")


def parse_number(text: str) -> int | float:
    """Parse a number with an optional suffix: 5000, 5_000, 5e3, 5k, 1.5M or 2B."""
    if not (match := re.fullmatch(r"([-+]?[\d_]*\.?\d+(?:e[-+]?\d{1,3})?)([kmbg]?)", text.lower())):
        raise ValueError(f"{text!r} is not a number such as 5000, 5e3, 5k, 1.5M or 2B.")
    number = Decimal(match[1]) * 10 ** {"": 0, "k": 3, "m": 6, "b": 9, "g": 9}[match[2]]
    return int(number) if number == int(number) else float(number)


@dataclass(frozen=True)
class ValidatedConfig:
    def _check_numbers(self, *names: str, whole: bool = False, zero: bool = False) -> None:
        """Apply `check_number` to each field in `names`. An optional field may be None."""
        optional = {f.name for f in fields(self) if f.default is None or "None" in str(f.type)}
        for name in names:
            if (value := getattr(self, name)) is not None or name not in optional:
                label = f"{type(self).__name__}'s {name}"
                object.__setattr__(self, name, check_number(label, value, whole=whole, zero=zero))


@dataclass(frozen=True)
class Option(ValidatedConfig):
    """Subclasses are registered by name on definition, so loading a file imports nothing."""

    _known: ClassVar[dict[str, type["Option"]]] = {}

    def __init_subclass__(cls) -> None:
        Option._known[cls.__name__] = cls

    @classmethod
    def get_subclasses(cls) -> dict[str, type[Self]]:
        registered = Option._known.items()
        return {n: type_ for n, type_ in registered if issubclass(type_, cls) and type_ is not cls}

    def to_dict(self) -> dict[str, Any]:
        return {"kind": type(self).__name__} | {f.name: getattr(self, f.name) for f in fields(self)}

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        settings = dict(settings)
        name, subclasses = settings.pop("kind"), cls.get_subclasses()
        if name not in subclasses:
            raise ValueError(
                f"Unknown {cls.__name__.lower()} {name!r}, not one of {', '.join(subclasses)}. "
                "Define or import a custom class before loading."
            )
        return subclasses[name](**settings)

    def __str__(self) -> str:
        values = [(f, getattr(self, f.name)) for f in fields(self)]
        arguments = ", ".join(f"{f.name}={value!r}" for f, value in values if value != f.default)
        return f"{type(self).__name__}({arguments})"

"""The progress bar of every call except training."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_DELAY = 2  # Seconds. A shorter call prints nothing.


def create_progress_bar(
    total: int | None, unit: str, show: bool = True, items: Iterable[Any] | None = None
) -> tqdm:
    # Passing disable=False would override TQDM_DISABLE.
    options: dict[str, Any] = {} if show else {"disable": True}
    unit_scale = unit == "tok"
    return tqdm(items, total=total, unit=unit, unit_scale=unit_scale, delay=_DELAY, **options)

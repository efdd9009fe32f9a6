"""Index formats of a sparse matrix.

A static backend returns a fixed number of entries. The unused ones are *padding*: they have column
0 and value 0. Padding after the last row has the row count as its row index.
"""

from typing import NamedTuple

from jaxtyping import Float, Int
from torch import Tensor


class Entries(NamedTuple):
    """Coordinate format."""

    rows: Int[Tensor, " entries"]
    columns: Int[Tensor, " entries"]
    values: Float[Tensor, " entries"]


class CSRIndices(NamedTuple):
    """Compressed sparse rows. Entries from `offsets[-1]` onwards are padding."""

    rows: Int[Tensor, " entries"]
    """Ascending."""
    columns: Int[Tensor, " entries"]
    offsets: Int[Tensor, " rows+1"]

"""The pipeline from a user's text to batches of tokens and activations.

`text` opens a corpus as `shards`, and `windows` samples `documents` from all of them.
`tokenization` converts documents to sequences, and `token_loader` shuffles and batches those.
"""

from hooked_sae.data.text import Text
from hooked_sae.data.token_loader import TokenLoader, open_loader_for_saes, open_token_loader
from hooked_sae.models.token_batches import RaggedSequences, TokenBatch

__all__ = [
    "RaggedSequences",
    "Text",
    "TokenBatch",
    "TokenLoader",
    "open_loader_for_saes",
    "open_token_loader",
]

"""Encode phrases after text from the corpus, because a sequence's first tokens are atypical."""

from collections.abc import Iterator, Sequence
from itertools import batched, takewhile
from typing import TYPE_CHECKING

import numpy as np

from hooked_sae.analysis.features.statistics import NO_TOKEN, TOKENS_BEFORE
from hooked_sae.analysis.reader import LatentReader
from hooked_sae.analysis.tokens import tokenize_prompt
from hooked_sae.data import RaggedSequences
from hooked_sae.data.documents import TokenizedDocument
from hooked_sae.data.tokenization import SequenceBuilder
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.sae.tokenization_config import TokenizationConfig

if TYPE_CHECKING:
    from hooked_sae.analysis.features.collection import Features

_PREFIX_COUNT = 3
"""A phrase's peak is its median over this many prefixes, so that no one prefix determines it."""
_MAX_PHRASE_TOKENS = 64
"""A longer text is its own context, and is encoded after one prefix only."""
_CANDIDATE_COUNT = 64
_MAX_GROUP_ELEMENTS = 2**24
_CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]


def iter_phrase_peaks(
    features: "Features", phrases: Sequence[str], progress: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield groups of [phrases, latents] maximum activations, with each phrase's token count."""
    reader = LatentReader(features.models, [features.sae], transfer=True)
    builder, d_sae = _PhraseSequenceBuilder(features), len(features)
    with create_progress_bar(len(phrases), "text", progress) as bar:
        for group in batched(phrases, max(1, _MAX_GROUP_ELEMENTS // d_sae), strict=False):
            rows, lengths = builder.build_sequences(group)
            peaks = np.zeros((len(group) * _PREFIX_COUNT, d_sae), np.float32)
            for batch, (encoding,) in reader.encode_rows(rows) if len(rows) else ():
                token, latent, value = (tensor.cpu().numpy() for tensor in encoding.entries)
                row = batch.index[batch.counted.mask.numpy().nonzero()[0]]
                np.maximum.at(peaks, (rows.document[row][token], latent), value)
            by_prefix = peaks.reshape(len(group), _PREFIX_COUNT, d_sae)
            medians, is_short = by_prefix[:, 0], lengths <= _MAX_PHRASE_TOKENS
            medians[is_short] = np.median(by_prefix[is_short], axis=1)
            bar.update(len(group))
            yield medians, lengths


class _PhraseSequenceBuilder:
    """Builds sequences of a masked prefix and a phrase.

    A prefix has the tokens that precede the SAE's first unmasked token, such as BOS or a chat up
    to the assistant's turn, and then an excerpt of the corpus.
    """

    def __init__(self, features: "Features") -> None:
        model, sae = features.model, features.sae
        self._tokenizer = model.tokenizer
        self._line_break = self._tokenizer.encode("\n", add_special_tokens=False)
        is_chat = sae.origin.rule.roles and self._tokenizer.chat_template
        prompt = tokenize_prompt(model, sae, _CHAT if is_chat else "a b")
        header = prompt.ids[: prompt.counted.argmax()].tolist()
        context = min(model.cfg.n_ctx, max(features.context, len(header) + 8))
        config = TokenizationConfig(bos=False, context=context, pack=False)
        self._builder = SequenceBuilder(model, config)
        excerpts = _sample_excerpts(features, (context - len(header)) // 2)
        self._prefixes = [header + excerpt for excerpt in excerpts]

    def build_sequences(self, phrases: Sequence[str]) -> tuple[RaggedSequences, np.ndarray]:
        """Return sequences whose `document` numbers the (phrase, prefix) pairs, and the lengths."""
        encoded = self._tokenizer(list(phrases), add_special_tokens=False, verbose=False)
        documents, indices, prefix_lengths, lengths = [], [], [], []
        for index, (phrase, ids) in enumerate(zip(phrases, encoded["input_ids"], strict=True)):
            lengths.append(len(ids))
            # Without a leading space, the phrase would continue the excerpt's last word.
            separator = [] if phrase[:1].isspace() else self._line_break
            for prefix_index in range(_PREFIX_COUNT if len(ids) <= _MAX_PHRASE_TOKENS else 1):
                prefix = (self._prefixes[prefix_index] + separator)[: self._builder.context - 1]
                for part in batched(ids, self._builder.context - len(prefix), strict=False):
                    sequence = np.array([*prefix, *part], np.int64)
                    documents.append(TokenizedDocument(sequence, len(sequence)))
                    indices.append(index * _PREFIX_COUNT + prefix_index)
                    prefix_lengths.append(len(prefix))
        rows = self._builder.build_all_sequences(documents, indices)
        phrase_starts = np.repeat(rows.starts + prefix_lengths, rows.lengths)
        rows.counted[:] &= np.arange(len(rows.ids)) >= phrase_starts
        return rows, np.array(lengths)


def _sample_excerpts(features: "Features", max_length: int) -> list[list[int]]:
    """Return the tokens before some sampled examples, preferring those that end at a word's end."""
    # Latents are drawn in proportion to their density, so that the excerpts resemble the corpus.
    counts = features.record["histogram"].sum(1).double().numpy() + 1e-9
    rng = np.random.default_rng(0)
    latents = rng.choice(len(counts), _CANDIDATE_COUNT, p=counts / counts.sum())
    windows = features.record["sampled.tokens"].numpy()[latents, :, : TOKENS_BEFORE + 1]
    scores = {}
    for *before, target in rng.permutation(windows.reshape(-1, TOKENS_BEFORE + 1)).tolist():
        excerpt = tuple(takewhile(NO_TOKEN.__ne__, before[::-1][:max_length]))[::-1]
        ends_word = target != NO_TOKEN and features.vocabulary[target].startswith(" ")
        scores[excerpt] = (len(excerpt), ends_word)
    best = sorted(scores, key=scores.__getitem__, reverse=True)
    return [list(best[index % len(best)]) for index in range(_PREFIX_COUNT)]

"""`probe`: how well a few latents predict a user's labels."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

from hooked_sae.analysis.duplicates import group_near_duplicates
from hooked_sae.analysis.encode import check_pool, iterate_pooled_groups
from hooked_sae.analysis.reader import LatentReader
from hooked_sae.analysis.texts import OrderedTexts
from hooked_sae.analysis.tokens import Vocabulary
from hooked_sae.data.documents import as_array
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.models.multi_model import Models
from hooked_sae.models.splice import as_sae_list
from hooked_sae.sae.module import SAE
from hooked_sae.sae.options import check_number

Matrix: TypeAlias = Float[np.ndarray, "texts columns"] | sparse.csr_array
ClassIndices = Int[np.ndarray, " texts"]
Folds = list[tuple[np.ndarray, np.ndarray]]
"""Each fold's training and test indices."""

_COLUMNS = ["auc", "accuracy", "latents", "raw_auc", "raw_accuracy", "full_auc", "full_accuracy"]


def probe(
    model: Models,
    sae: SAE | Sequence[SAE],
    texts: Any,
    labels: Any,
    *,
    k: int | Sequence[int] = (1, 5, 20),
    pool: str = "mean",
    folds: int = 5,
    seed: int = 0,
    transfer: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Cross-validate logistic regressions that predict each text's label from `k` latents.

    Args:
        model: The model, or the models of a crosscoder between several.
        sae: An SAE or a list of SAEs.
        texts: Documents, prompts or chats, as `encode` takes them.
        labels: One class per text.
        k: The numbers of latents to select, within each training fold.
        pool: "mean", "max" or "last", to reduce over each text's unmasked tokens.
        folds: The number of stratified folds, at least 2. Near-duplicate texts share a fold.
        seed: The seed of the split into folds.
        transfer: Accept a model other than the one that the SAE was trained on.
        progress: Show progress bars.

    Returns:
        `auc` and `accuracy`, indexed by `k`, and for a list also by `sae`. The `raw_` columns
        use `k` input dimensions, and the `full_` columns all of them. `latents` is the selection
        on all texts, best first; no score depends on it.

    Raises:
        ValueError: `k`, `pool` or `folds` is invalid, a label is missing, or there are not two or
            more classes with `folds` distinct texts each.
    """
    saes, classes = as_sae_list(sae), _as_classes(labels)
    ks = [check_number("k", size, whole=True) for size in np.atleast_1d(k).tolist()]
    folds = check_number("folds", folds, whole=True)
    check_pool(pool)
    if not ks or folds < 2:
        raise ValueError(f"A probe needs at least one k and two folds, not {k=} and {folds=}.")
    _check_classes(classes, folds)
    reader = LatentReader(model, saes, transfer)
    source = OrderedTexts(reader.model, saes, texts)
    if source.count is not None:
        _check_count(source.count, classes)
    with create_progress_bar(source.count, "text", progress) as bar:
        raw, latents, decoded = _pool_texts(reader, source, pool, bar)
    _check_count(len(decoded), classes)
    split = _split_folds(group_near_duplicates(decoded, classes), classes, folds, seed)

    tables, baselines = [], {}
    sites = [placement.reads for placement in reader.placements]
    with create_progress_bar((len(saes) + len(set(sites))) * folds, "fold", progress) as bar:
        for site, x, f in zip(sites, raw, latents, strict=True):
            if site not in baselines:
                baselines[site] = _run_cross_validation(x, classes, split, [*ks, x.shape[1]], bar)
            *raw_scores, full_scores = baselines[site]
            scores = _run_cross_validation(f, classes, split, ks, bar)
            best = _rank_columns(f, classes).tolist()
            rows = [(*scores[i], best[:n], *raw_scores[i], *full_scores) for i, n in enumerate(ks)]
            tables.append(pd.DataFrame(rows, pd.Index(ks, name="k"), _COLUMNS))
    return tables[0] if isinstance(sae, SAE) else pd.concat(dict(enumerate(tables)), names=["sae"])


def _as_classes(labels: Any) -> ClassIndices:
    if as_array(labels).ndim != 1:
        raise ValueError(f"labels must be a list with one class for each text, not {labels!r:.80}.")
    classes, _ = pd.factorize(pd.Series(labels.tolist() if hasattr(labels, "tolist") else labels))
    if (classes < 0).any():
        raise ValueError(f"Label {classes.argmin()} is missing. Remove unlabeled texts.")
    return classes


def _check_classes(classes: ClassIndices, folds: int) -> None:
    counts = np.bincount(classes)
    if len(counts) < 2 or counts.min() < folds:
        raise ValueError(
            f"A probe needs two or more classes, each with a different text for each of {folds} "
            f"folds. There are {len(counts)}, and the smallest has {min(counts, default=0)}. Add "
            "texts, merge classes or lower folds."
        )


def _check_count(texts: int, classes: ClassIndices) -> None:
    if texts != len(classes):
        raise ValueError(f"There are {texts:,} texts and {len(classes):,} labels. They must match.")


def _pool_texts(
    reader: LatentReader, texts: OrderedTexts, pool: str, bar: tqdm
) -> tuple[list[Matrix], list[Matrix], list[str]]:
    """Return each SAE's raw inputs and latents, and each text as decoded from its tokens."""
    raw: list[list[np.ndarray]] = [[] for _ in reader.saes]
    latents: list[list[sparse.csr_array]] = [[] for _ in reader.saes]
    decoded: list[str] = []
    vocabulary = Vocabulary(reader.model)
    for group, results in iterate_pooled_groups(reader, texts, pool, bar):
        for ids in np.split(group.ids, group.starts[1:]):
            decoded.append("".join(vocabulary.decode_pieces(ids.tolist())))
        for index, result in enumerate(results):
            raw[index].append(result.input.numpy())
            latents[index].append(sparse.csr_array(result.latents.numpy()))
    if not decoded:
        raise ValueError("There are no texts to probe.")
    return list(map(np.concatenate, raw)), list(map(sparse.vstack, latents)), decoded


def _split_folds(
    groups: Int[np.ndarray, " texts"], classes: ClassIndices, folds: int, seed: int
) -> Folds:
    """Assign each group of texts to one fold, or a probe could score by memorization."""
    # A group is stratified by its rarest class.
    rarity = np.bincount(classes).argsort(kind="stable").argsort()
    strata = np.full(groups.max() + 1, len(rarity))
    np.minimum.at(strata, groups, rarity[classes])
    order = np.lexsort((np.random.default_rng(seed).random(len(strata)), strata))
    fold_indices = (order.argsort() % folds)[groups]
    masks = [fold_indices == fold for fold in range(folds)]
    if any(len(np.unique(classes[mask])) < len(rarity) for mask in masks):
        raise ValueError(
            f"A probe needs a different text of each class for each of {folds} folds. Near "
            f"duplicates share a fold, and these {len(groups):,} texts form {len(strata):,} "
            "groups of them. Add texts, merge classes or lower folds."
        )
    return [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]


def _rank_columns(x: Matrix, classes: ClassIndices) -> Int[np.ndarray, " columns"]:
    """Return the column indices by decreasing range of the per-class means."""
    means = np.stack([x[np.flatnonzero(classes == label)].mean(0) for label in np.unique(classes)])
    return (-np.ptp(means, axis=0)).argsort(kind="stable")


def _run_cross_validation(
    x: Matrix, classes: ClassIndices, folds: Folds, ks: list[int], bar: tqdm
) -> Float[np.ndarray, "ks 2"]:
    """Return the mean AUC and accuracy. Columns are selected and scaled per training fold."""
    scores = np.zeros((len(ks), 2))
    for train, test in folds:
        best = x[:, _rank_columns(x[train], classes[train])[: max(ks)]]
        best = best if isinstance(best, np.ndarray) else best.toarray()
        for index, k in enumerate(ks):
            classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            classifier.fit(best[train, :k], classes[train])
            scores[index] += _score_predictions(
                classes[test], classifier.predict_proba(best[test, :k])
            )
        bar.update()
    return scores / len(folds)


def _score_predictions(
    classes: ClassIndices, probabilities: Float[np.ndarray, "texts classes"]
) -> tuple[float, float]:
    """Return the mean one-versus-rest AUC, and the accuracy."""
    aucs = [roc_auc_score(classes == label, column) for label, column in enumerate(probabilities.T)]
    return float(np.mean(aucs)), float(np.mean(probabilities.argmax(1) == classes))

"""The corpus's first sequences, on which the dashboard measures the SAE's quality."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hooked_sae.data import RaggedSequences, Text, open_token_loader
from hooked_sae.evaluation.evaluate import build_evaluator
from hooked_sae.evaluation.report import Report
from hooked_sae.models.bridge import get_model_device
from hooked_sae.models.splice import copy_sae_to_device

if TYPE_CHECKING:
    from hooked_sae.analysis.features.collection import Features

SAMPLE_TOKENS = 4096


@torch.no_grad()
def evaluate_sample(features: "Features", progress: bool) -> Report | None:
    """Evaluate the SAE on `features.sample`. Return None if that has no prediction to score."""
    model, rows = features.model, features.sample
    if rows is None or not np.delete(rows.counted, rows.starts + rows.lengths - 1).any():
        return None
    # The evaluator reads `rows`, with their masks, and needs a loader only for its settings.
    loader = open_token_loader(model, Text(np.split(rows.ids, rows.starts[1:]), pack=False))
    evaluator = build_evaluator(model, loader, rows, [features.placement], SAMPLE_TOKENS)
    sae = copy_sae_to_device(features.sae, get_model_device(model))
    return evaluator.compute_reports([sae], progress=progress)[0]


def serialize_sample(rows: RaggedSequences) -> dict[str, str]:
    """Return each field of `rows` as space-separated integers, which take one line of JSON."""
    return {name: " ".join(map(str, map(int, array))) for name, array in asdict(rows).items()}


def parse_sample(content: dict[str, Any]) -> RaggedSequences:
    arrays = {name: np.array(text.split(), np.int64) for name, text in content.items()}
    return RaggedSequences(**arrays | {"counted": arrays["counted"] != 0})

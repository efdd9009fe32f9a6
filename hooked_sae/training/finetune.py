"""`finetune`: a short run on the KL between the clean and the spliced model's predictions."""

from typing import Any

from hooked_sae.models.bridge import Model
from hooked_sae.sae.module import SAE, check_sae
from hooked_sae.training.data_source import ModelDataSource
from hooked_sae.training.launch import launch
from hooked_sae.training.recipe import Recipe
from hooked_sae.training.run import Run
from hooked_sae.training.settings import Settings


def finetune(
    model: Model,
    sae: SAE,
    data: Any,
    *,
    tokens: int,
    lr: float | None = None,
    transfer: bool = False,
    **settings: Any,
) -> Run:
    """Train a copy of `sae` on KL divergence and reconstruction equally, at constant L0.

    Args:
        model: The model, which stays frozen and in its own precision.
        sae: The SAE to start from. It must not be a crosscoder.
        data: Text in any form that `Text` takes.
        tokens: The number of tokens to train on.
        lr: Adam's peak learning rate for the decoder. The default preserves the latents.
        transfer: Whether `sae` may be for another model.
        **settings: The settings of `train`, except `reuse`, `buffer_gb` and `buffer_tokens`.
            `batch_size` is rounded to complete sequences.

    Returns:
        The finished `Run`.

    Raises:
        TypeError: `model` is None, or an option does not apply.
        ValueError: `sae` is a crosscoder. The other errors are those of `train`.
    """
    if settings.get("reuse") not in (None, 1):
        raise TypeError("finetune runs the model on every step, so it takes no reuse.")
    run_settings = Settings.from_options(
        tokens=tokens, transfer=transfer, **settings | {"reuse": 1}
    )
    if unused := sorted({"buffer_gb", "buffer_tokens"} & settings.keys()):
        raise TypeError(f"finetune has no buffer, so it takes no {unused[0]}.")
    check_sae(sae)
    if model is None:
        raise TypeError("finetune requires a model. To train without one, use start_from in train.")
    if sae.is_crosscoder:
        raise ValueError("finetune supports one site. For a crosscoder, use start_from.")
    recipe = Recipe(sae.hook, revival=None, lr=lr, start_from=sae)
    return launch(ModelDataSource, model, data, [recipe], run_settings, objective="kl")

"""`train`: SAEs from one pass of a model over text, or from the user's activations."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from hooked_sae.models.multi_model import Models
from hooked_sae.training.data_source import ModelDataSource, TensorDataSource
from hooked_sae.training.launch import launch
from hooked_sae.training.recipe import Recipe
from hooked_sae.training.run import Run
from hooked_sae.training.settings import Settings


def train(
    model: Models | None,
    data: Any,
    recipe: str | Recipe | Sequence[str | Recipe],
    *,
    tokens: int,
    batch_size: int | None = None,
    precision: str = "auto",
    out: str | PathLike[str] | None = None,
    save_every: int | None = None,
    wandb: str | None = None,
    **settings: Any,
) -> Run:
    """Train one SAE per recipe, all from one pass of the model over the data.

    The same call with the same `out` resumes the run, and takes omitted values from it.

    Args:
        model: A model, a list of models for crosscoders, or None if `data` is activations.
        data: Text in any form that `Text` takes, or without a model, tensors of activations.
        recipe: A hook name, a `Recipe`, or a list of them.
        tokens: The number of distinct activations to train on, rounded up to complete batches.
        batch_size: Tokens per step, over all processes. By default it follows from `tokens`.
        precision: "auto", "bfloat16" or "float32", for extraction and the step's matmuls.
        out: The directory for checkpoints and results.
        save_every: Tokens between checkpoints, or 0 for only the last.
        wandb: The wandb project to log to.
        **settings: Any of the following.
            reuse: How many times each activation is trained on.
            eval_data: Text for the report, instead of a held-out part of `data`.
            eval_tokens: The number of tokens to report on.
            eval_every: Tokens between evaluations in the history, or 0 for none.
            buffer_gb: The shuffle buffer's memory budget, 2.0 by default.
            buffer_tokens: The shuffle buffer's size, instead of `buffer_gb`.
            micro_batch: Tokens per chunk in the dense parts of a step.
            device: The device of the SAEs and the buffer. By default the model's.
            data_seed: The seed of the data order.
            transfer: Whether `start_from` may be an SAE of another model or hook.
            progress: Whether to show a progress bar, and live curves in a notebook.

    Returns:
        The finished `Run`.

    Raises:
        TypeError: An option is unknown or has the wrong type.
        ValueError: A value is invalid, or differs from that of the run in `out`.
        FileExistsError: A result would replace a file that this run did not write.
        MemoryError: The run cannot fit in free memory.
        Interrupted: Training was interrupted.
    """
    settings |= {"batch_size": batch_size, "precision": precision, "out": out, "wandb": wandb}
    run_settings = Settings.from_options(tokens=tokens, save_every=save_every, **settings)
    entries: Sequence[Any] = recipe if isinstance(recipe, list | tuple) else [recipe]
    if not entries:
        raise ValueError("The list of recipes is empty.")
    recipes = [entry if isinstance(entry, Recipe) else Recipe(entry) for entry in entries]
    return launch(
        TensorDataSource if model is None else ModelDataSource, model, data, recipes, run_settings
    )

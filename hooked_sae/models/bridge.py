"""Model loading and inspection. Only this module imports TransformerLens or uses its internals."""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeAlias

import torch
from accelerate.utils import align_module_device
from jaxtyping import Bool, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge, component_setup
from transformer_lens.model_bridge.generalized_components.attention import AttentionBridge
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
from transformer_lens.model_bridge.generalized_components.pos_embed import PosEmbedBridge
from transformer_lens.model_bridge.sources.transformers import helpers, source
from transformer_lens.tools.model_registry.checkpoints import get_checkpoint_labels
from transformer_lens.tools.model_registry.registry_io import resolve_model_alias

from hooked_sae.models import hooks, pretrained
from hooked_sae.models.devices import resolve_device
from hooked_sae.models.torch_internals import clone_module
from hooked_sae.sae.provenance import PROCESSING, check_processing

Model: TypeAlias = TransformerBridge
NO_USABLE_TOKENS = "The data has no usable tokens: all are BOS, EOS or padding."
_boot_lock, _intervention_lock = threading.Lock(), threading.Lock()
_intervening_threads: dict[Model, list[int]] = {}
"""Per model, the thread id of each open splice or steering block."""

# The bridge passes each batch size to its position embedding through this attribute, so
# concurrent forward passes would read each other's value unless it is thread-local.
_thread_state = threading.local()
PosEmbedBridge._current_batch_size = property(
    lambda _: getattr(_thread_state, "batch_size", None),
    lambda _, size: setattr(_thread_state, "batch_size", size),
)


def load_model(
    name_or_folder: str | PathLike[str],
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    processing: Sequence[str] = (),
    **options: Any,
) -> Model:
    """Load a language model. An adapter is merged into its base model.

    Args:
        name_or_folder: A Hub name, a TransformerLens alias or a local directory.
        device: By default CUDA, then MPS, then the CPU.
        dtype: By default float32, or bfloat16 for a bfloat16 checkpoint on an accelerator.
        processing: TransformerLens weight processing steps, such as `sae.processing`.
        **options: Passed to `TransformerBridge.boot_transformers`, including:
            revision: A Hub branch or commit.
            checkpoint_value: The step or token count of a training checkpoint.
            device_map: A transformers device map, to shard the model.

    Returns:
        A `TransformerBridge`.

    Raises:
        FileNotFoundError: `name_or_folder` is a path that is not a directory.
        ValueError: `device` or `processing` is invalid, or an adapter cannot be merged.
    """
    steps, name = check_processing(processing), _resolve_name_or_directory(name_or_folder)
    options = {key: value for key, value in options.items() if value is not None}
    hf_model = options.get("hf_model")
    if hf_model is not None:
        pretrained.check_merged(hf_model)
    if device is not None or not _has_device_assignment(options):
        device = resolve_device(device)
    label = options.get("checkpoint_value"), options.get("checkpoint_index")
    revision = options.get("revision") or get_checkpoint_revision(name, *label)
    # Booting initializes layers that it then overwrites. Inference mode would prevent gradients.
    with _boot_lock, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        base = pretrained.find_adapter_base(name, revision) if hf_model is None else None
        if dtype is None and hf_model is None and _is_accelerated(device, options):
            is_bfloat16 = pretrained.is_stored_in_bfloat16(*(base or (name, revision)))
            dtype = torch.bfloat16 if is_bfloat16 else None
        if base:
            options = pretrained.merge_adapter(name, base, dtype, options)
        model = _build_bridge(name, revision, device=device, dtype=dtype, **options)
        if steps:
            model.process_weights(**{step: step in steps for step in PROCESSING})
            model.hooked_sae_processing = steps
    model.hooked_sae_branch = revision
    commit = pretrained.find_cached_commit(name, revision) if hf_model is None else None
    model.hooked_sae_revision = commit or revision
    return model


def _resolve_name_or_directory(name_or_directory: str | PathLike[str]) -> str:
    name = fspath(name_or_directory)
    if not (name.startswith((".", "/", "~")) or isinstance(name_or_directory, PathLike)):
        return resolve_hub_name(name)
    directory = Path(name).expanduser().resolve()
    if not directory.is_dir():
        raise FileNotFoundError(f"No model directory at {directory}.")
    return str(directory)


def _has_device_assignment(options: dict[str, Any]) -> bool:
    if (hf_model := options.get("hf_model")) is not None:
        return hf_model.device.type != "cpu" or bool(getattr(hf_model, "hf_device_map", None))
    return "device_map" in options or options.get("n_devices", 1) > 1


def _is_accelerated(device: Any, options: dict[str, Any]) -> bool:
    if device is not None:
        return bool(device.type != "cpu")
    device_map = options.get("device_map", "auto")
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    return resolve_device().type != "cpu" and not {*map(str, devices)} <= {"cpu", "disk"}


def _build_bridge(name: str, branch: str | None, **options: Any) -> Model:
    # TransformerLens has no option to disable its placeholder tokenizer or its call to pip.
    originals = source.skip_tokenizer_for_modality, helpers._ensure_torchvision
    try:
        helpers._ensure_torchvision = lambda: False
        source.skip_tokenizer_for_modality = lambda config: (
            not (getattr(config, "tokenizer_name", None) or pretrained.has_tokenizer(name, branch))
        )
        return TransformerBridge.boot_transformers(name, **options)
    finally:
        source.skip_tokenizer_for_modality, helpers._ensure_torchvision = originals


def resolve_hub_name(name: str) -> str:
    """Return the Hub name for a TransformerLens alias, such as gpt2-small."""
    return resolve_model_alias(name) or name


def get_checkpoint_label(name: str, value: int | None, index: int | None) -> int | None:
    """Return the step or token count for a `checkpoint_value` or `checkpoint_index`."""
    if value is not None or index is None:
        return value
    labels, _ = get_checkpoint_labels(name)
    if index not in range(-len(labels), len(labels)):
        raise ValueError(f"checkpoint_index={index} is out of range for {len(labels)} checkpoints.")
    return int(labels[index])


def get_checkpoint_revision(name: str, value: int | None, index: int | None) -> str | None:
    """Return a training checkpoint's Hub branch, or None if checkpoints are stored as files."""
    if (label := get_checkpoint_label(name, value, index)) is not None:
        for prefix, template in helpers._CHECKPOINT_REVISION_FORMATS.items():
            if name.startswith(prefix):
                return template.format(value=label)
    return None


def check_model(model: Any) -> None:
    if not isinstance(model, TransformerBridge):
        raise TypeError(
            f"Expected a TransformerBridge, not {type(model).__name__}. Use load_model(name), or "
            "load_model(name, hf_model=...) for a model already loaded."
        )
    if not model.adapter.supports_causal_loss or model.cfg.attention_dir != "causal":
        raise ValueError(f"{model.cfg.model_name} is not a causal language model.")
    pretrained.check_merged(model.original_model)
    if pretrained.is_placeholder_tokenizer(model.tokenizer):
        raise ValueError(
            f"{model.cfg.model_name} was saved without a tokenizer, and the placeholder tokenizer "
            "would mask some of its tokens. Set model.tokenizer = None, or use load_model."
        )


def describe_model(model: Model) -> dict[str, Any]:
    """Return the `ModelRecord` fields that are needed to load these weights again."""
    name, branch = model.cfg.model_name, get_requested_revision(model)
    revision = vars(model).get("hooked_sae_revision")
    if branch and not revision:
        revision = pretrained.find_cached_commit(name, branch) or branch
    checkpoint = None if revision else model.cfg.checkpoint_value
    return {
        "name": name,
        "revision": revision,
        "dtype": str(get_model_dtype(model)).removeprefix("torch."),
        "weights_processed": bool(model._weights_processed),
        "processing": get_processing_steps(model),
    } | ({} if checkpoint is None else {"checkpoint_value": checkpoint})


def get_requested_revision(model: Model) -> str | None:
    branch, config = vars(model).get("hooked_sae_branch"), model.cfg
    return branch or get_checkpoint_revision(config.model_name, config.checkpoint_value, None)


def get_processing_steps(model: Model) -> list[str] | None:
    """Return None if the user processed the weights: TransformerLens does not record the steps."""
    steps = vars(model).get("hooked_sae_processing")
    return None if steps is None and model._weights_processed else list(steps or ())


def is_centered(model: Model) -> bool | None:
    """Return whether `center_writing_weights` was applied, or None where that step is a no-op."""
    if model.cfg.normalization_type not in ("LN", "LNPre") or model.cfg.final_rms:
        return None
    if (steps := get_processing_steps(model)) is not None:
        return "center_writing_weights" in steps
    embeddings = load_weights(model.embed).weight[:1024].float()
    tolerance = max(torch.finfo(get_model_dtype(model)).eps / 8, 1e-5)
    return bool(embeddings.mean(1).abs().mean() < tolerance * embeddings.std(1).mean())


def get_model_device(model: Model) -> torch.device:
    device = next(model.original_model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device  # Offloaded to disk.


def get_model_dtype(model: Model) -> torch.dtype:
    return next(model.original_model.parameters()).dtype


def get_boundary_token_ids(model: Model) -> tuple[int | None, int | None]:
    """Return the BOS and EOS token ids. If one is missing, the other replaces it."""
    bos, eos = (getattr(model.tokenizer, f"{name}_token_id", None) for name in ("bos", "eos"))
    return eos if bos is None else bos, bos if eos is None else eos


def is_regular_token(model: Model, tokens: Int[Tensor, "..."]) -> Bool[Tensor, "..."]:
    """Return a mask that is False at BOS, EOS and padding."""
    mask = torch.ones_like(tokens, dtype=torch.bool)
    for token_id in {
        *get_boundary_token_ids(model),
        getattr(model.tokenizer, "pad_token_id", None),
    } - {None}:
        mask &= tokens != token_id
    return mask


def is_partial_pass(model: Model) -> bool:
    """Return whether the bridge is in a forward pass with `stop_at_layer`."""
    return any(vars(block).get("_stop_at_layer_idx") is not None for block in model.blocks)


def get_hook_registry(model: Model) -> dict[str, nn.Module]:
    """Return the mutable dict of hook points. `hook_dict` is a copy, and includes aliases."""
    return model._hook_registry


def get_active_hook_ids(model: Model) -> frozenset[int]:
    """Return the ids of the user's hooks and this thread's splices, without caching hooks."""
    visible = hooks.get_visible_hooks(model.original_model, [*get_hook_registry(model).values()])
    ids = frozenset(k for k, hook in visible.items() if not getattr(hook, "_is_caching_hook", 0))
    return ids and ids - _get_mirror_hook_ids(model)


def _get_mirror_hook_ids(model: Model) -> set[int]:
    """Return the hooks through which TransformerLens fires an MLP that has no module, as OPT's."""
    points: list[HookPoint] = list(get_hook_registry(model).values())
    return {
        handle.hook.id
        for point in points
        for handle in list(point.fwd_hooks)
        if getattr(handle.user_hook, "__module__", None) == component_setup.__name__
    }


def is_pattern_editable(model: Model, attention: str) -> bool:
    """Return whether the `hook_pattern` of the component `attention` fires before its use."""
    component = model.get_submodule(attention)
    return not (
        isinstance(component, AttentionBridge) and component.hook_fires_post_hoc("hook_pattern")
    )


def load_weights(component: nn.Module) -> Any:
    """Return a clone of a component's module for its weights, which may be offloaded to disk."""
    module = get_wrapped_module(component)
    assert module is not None
    with align_module_device(module):
        return clone_module(module)


def get_wrapped_module(module: nn.Module) -> nn.Module | None:
    """Return the transformers module inside a bridge component, or None for any other module."""
    return module.original_component if isinstance(module, GeneralizedComponent) else None


@contextmanager
def add_hook_point(model: Model, name: str) -> Iterator[nn.Module]:
    """Register a temporary hook point that `run_with_cache` and `run_with_hooks` can use."""
    if name in (registry := get_hook_registry(model)):
        raise ValueError(f"The hook point {name} exists: an SAE is already spliced in there.")
    point = registry[name] = HookPoint()
    point.name = name
    try:
        yield point
    finally:
        get_hook_registry(model).pop(name, None)


@contextmanager
def isolate_hooks(model: Model, active_hook_ids: Collection[int] | None = None) -> Iterator[None]:
    """Run internal forward passes without dropout, isolated from other threads' hooks.

    Of the existing hooks, only `active_hook_ids` run: by default `get_active_hook_ids(model)`.
    """
    hook_ids = get_active_hook_ids(model) if active_hook_ids is None else active_hook_ids
    points, mirror_ids = list(get_hook_registry(model).values()), _get_mirror_hook_ids(model)
    try:
        with hooks.isolate_pass(model.original_model, points, {*hook_ids, *mirror_ids}):
            yield
    except RuntimeError as error:
        if "Inference tensors cannot be saved" not in str(error):
            raise
        raise ValueError(
            "A model that was created under torch.inference_mode does not support gradients. "
            "Create it outside that block, or with load_model."
        ) from error


@contextmanager
def disable_hooks(model: Model) -> Iterator[None]:
    """Disable gradients and the existing hooks in this thread."""
    with torch.no_grad(), isolate_hooks(model, active_hook_ids=()):
        yield


@contextmanager
def lock_interventions(model: Model) -> Iterator[None]:
    """Reserve `model` for this thread's splice or steering block. It is reentrant."""
    thread_id = threading.get_ident()
    with _intervention_lock:
        if model in _intervening_threads and not is_intervened(model):
            raise RuntimeError(
                "Another thread is splicing or steering this model, and both edits would apply. "
                "Wait for that thread, or load one model per thread."
            )
        _intervening_threads.setdefault(model, []).append(thread_id)
    try:
        yield
    finally:
        with _intervention_lock:
            _intervening_threads[model].pop()
            if not _intervening_threads[model]:
                del _intervening_threads[model]


def is_intervened(model: Model) -> bool:
    """Return whether this thread is inside a splice or steering block on `model`."""
    return threading.get_ident() in _intervening_threads.get(model, ())

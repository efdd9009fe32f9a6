"""Saved transformers models and adapters. Only this module uses transformers internals."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import nn
from transformers.utils import cached_file, find_adapter_config_file, output_capturing

from hooked_sae.models.torch_internals import get_forward_hooks

_MERGE_HINT = "Merge it first: load_model(name, hf_model=peft_model.merge_and_unload())."
_DEVICE_OPTIONS = ("device_map", "max_memory", "offload_folder")
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
)


def is_stored_in_bfloat16(name: str, revision: str | None) -> bool:
    config, _ = transformers.PretrainedConfig.get_config_dict(name, revision=revision)
    configs = config, config.get("text_config") or {}
    dtypes = [section.get("dtype") or section.get("torch_dtype") for section in configs]
    return "bfloat16" in dtypes


def find_cached_commit(name: str, revision: str | None) -> str | None:
    """Return the commit of `revision` in the Hub cache, or None for a local directory."""
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or Path(name).exists():
        return None
    for file in ("config.json", "adapter_config.json"):
        path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        if isinstance(path, str):
            return Path(path).parent.name
    return None


def has_tokenizer(name: str, revision: str | None) -> bool:
    return any(
        cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
        for file in _TOKENIZER_FILES
    )


def is_placeholder_tokenizer(tokenizer: Any) -> bool:
    """For a model saved without a tokenizer, transformers builds one of only special tokens."""
    if getattr(tokenizer, "vocab_size", 100) > 16:
        return False
    return set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens)


def find_adapter_base(name: str, revision: str | None) -> tuple[str, str | None] | None:
    """Return the name and revision of an adapter's base model, or None for a full model."""
    if (file := find_adapter_config_file(name, revision=revision)) is None:
        return None
    config = json.loads(Path(file).read_text("utf-8"))
    if not config.get("base_model_name_or_path"):
        raise ValueError(f"The adapter {name} has no base_model_name_or_path. {_MERGE_HINT}")
    return config["base_model_name_or_path"], config.get("revision")


def merge_adapter(
    name: str, base: tuple[str, str | None], dtype: torch.dtype | None, options: dict[str, Any]
) -> dict[str, Any]:
    """Return `options` with the merged model, and the base's tokenizer if the adapter has none."""
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"{name} is an adapter, which needs peft: pip install peft") from error
    options, revision = dict(options), options.get("revision")
    device_options = {key: options.pop(key) for key in _DEVICE_OPTIONS if key in options}
    trust_options = {"trust_remote_code": options.get("trust_remote_code", False)}
    model = peft.AutoPeftModelForCausalLM.from_pretrained(
        name, revision=revision, dtype=dtype or torch.float32, **device_options, **trust_options
    )
    if model.active_peft_config.is_prompt_learning:
        raise ValueError(f"{name} is a learned prompt, which cannot be merged into a model.")
    if "tokenizer" not in options and not has_tokenizer(name, revision) and has_tokenizer(*base):
        load = transformers.AutoTokenizer.from_pretrained
        options["tokenizer"] = load(base[0], revision=base[1], add_bos_token=True, **trust_options)
    return options | {"hf_model": model.merge_and_unload()}


def prepare_clone(module: Any, root: Any, configs: dict[int, Any]) -> None:
    """Configure a clone of a submodule of `root` for speed. `configs` caches config copies."""
    # Dynamo may fail to trace the hooks that implement `output_attentions` and similar options.
    for hook_id, hook in list((hooks := get_forward_hooks(module)).items()):
        if getattr(hook, "__module__", None) == output_capturing.__name__:
            del hooks[hook_id]
    if hasattr(module, "warn_if_padding_and_no_attention_mask"):  # It synchronizes.
        module.warn_if_padding_and_no_attention_mask = lambda *_, **__: None
    if hasattr(config := vars(module).get("config"), "_attn_implementation"):
        module.config = configs.setdefault(id(config), copy.copy(config))
        if root._supports_sdpa:
            module.config._attn_implementation_internal = "sdpa"


def check_merged(model: nn.Module) -> None:
    """TransformerLens splits fused weights when it boots, and drops their adapters."""
    is_wrapped = hasattr(type(model), "active_peft_config")
    if is_wrapped or any("merged_adapters" in vars(module) for module in model.modules()):
        raise ValueError(
            f"The model has an adapter (e.g. LoRA) that TransformerLens may drop. {_MERGE_HINT}"
        )

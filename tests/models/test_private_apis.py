"""Contracts for the private APIs of torch, transformers and TransformerLens that are in use."""

from contextlib import ExitStack

import torch
from support import HOOK, make_token_ids
from torch import nn

import hooked_sae as hs
from hooked_sae.models import bridge, pretrained, torch_internals


def test_torch_hook_ids_are_sequential_and_filterable():
    module, first_id = nn.Identity(), torch_internals.get_next_hook_id()
    module.register_forward_hook(lambda _, __, output: output + 1)
    module.register_forward_hook(lambda _, __, output: output + 10)
    assert list(torch_internals.get_forward_hooks(module)) == [first_id, first_id + 1]
    with ExitStack() as stack:
        torch_internals.filter_forward_hooks(module, lambda: first_id.__eq__, stack)
        assert module(0) == 1
    assert module(0) == 11


def test_torch_clone_shares_only_weight_storage():
    module = nn.Linear(2, 2)
    clone = torch_internals.clone_module(module)
    clone.register_forward_hook(lambda *_: None)
    torch_internals.get_children(clone)["child"] = nn.Identity()
    assert isinstance(clone.child, nn.Identity) and not hasattr(module, "child")
    assert not torch_internals.get_forward_hooks(module)
    assert module.weight.requires_grad and not clone.weight.requires_grad
    version = torch_internals.get_tensor_version(module.weight)
    clone.weight.zero_()
    assert not module.weight.any() and torch_internals.get_tensor_version(module.weight) > version


def test_transformers_clone_uses_sdpa_without_capturing_hooks(folders, tmp_path):
    root = hs.load_model(folders["llama"]).original_model
    root(make_token_ids(), output_hidden_states=True)
    hooked = next(filter(torch_internals.get_forward_hooks, root.modules()))
    clones = [torch_internals.clone_module(module) for module in (root, hooked)]
    for clone in clones:
        pretrained.prepare_clone(clone, root, {})
    assert clones[0].config._attn_implementation == "sdpa" != root.config._attn_implementation
    assert not torch_internals.get_forward_hooks(clones[1])
    assert pretrained.has_tokenizer(str(folders["llama"]), None)
    assert not pretrained.has_tokenizer(str(tmp_path), None)


def test_transformer_lens_exposes_hook_and_pass_state(model):
    point = model.hook_dict[HOOK]
    assert bridge.get_hook_registry(model)[point.name] is point
    with model.hooks(model.get_caching_hooks()[1]):
        assert not bridge.get_active_hook_ids(model)
    states = []
    with model.hooks(
        [("embed.hook_out", lambda x, hook: states.append(bridge.is_partial_pass(model)))]
    ):
        assert len(bridge.get_active_hook_ids(model)) == 1
        with torch.no_grad():
            model(make_token_ids())
            model(make_token_ids(), stop_at_layer=1)
    assert states == [False, True]
    assert bridge.get_checkpoint_revision("EleutherAI/pythia-14m", 1000, None) == "step1000"

"""The model linearized on a prompt: attention patterns, gates, norm scales and MLPs are frozen."""

import math
from contextlib import ExitStack
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.analysis.circuits.layers import Layer
from hooked_sae.models.bridge import Model, get_active_hook_ids, get_model_dtype, isolate_hooks
from hooked_sae.models.extractor import FINAL_SITE, Tokens
from hooked_sae.models.hooks import attach_hook
from hooked_sae.models.linearization import freeze_patterns_and_norms, tie_per_layer_embeddings
from hooked_sae.models.sites import Activations, Site, capture_sites, edit_site, get_hook_points

_PREFIX_COUNT = 8


class FrozenModel:
    """Computes gradients of latents and logits with respect to the outputs of earlier layers.

    The model is causal, so a target's backward pass runs on a prefix of the prompt, which halves
    the work. Each prefix has one forward pass, shared by all its targets.
    """

    def __init__(self, model: Model, tokens: Tokens, layers: dict[int, Layer]) -> None:
        self.model, self.tokens, self.layers = model, tokens, layers
        self.length = tokens.shape[1]
        # User hooks may depend on the prompt's length, so they disable prefixes.
        self._stride = math.ceil(self.length / (1 if get_active_hook_ids(model) else _PREFIX_COUNT))
        self._forward_cache: dict[int, tuple[list[Activations], dict[Site, Activations]]] = {}
        self._clean: dict[Site, Activations] = {}

    def get_prefix_lengths(self, positions: Int[Tensor, " n"]) -> Int[Tensor, " n"]:
        return self.length - (self.length - 1 - positions) // self._stride * self._stride

    def estimate_saved_bytes(self) -> int:
        """Estimate the size of the tensors that all forward passes save for backward."""
        cfg, lengths = self.model.cfg, range(self.length, 0, -self._stride)
        element_count = sum(n * (8 * cfg.d_model + 2 * cfg.n_heads * n) for n in lengths)
        return element_count * cfg.n_layers * get_model_dtype(self.model).itemsize

    def compute_gradients(
        self, layer: int, positions: Int[Tensor, " n"], directions: Float[Tensor, "n width"]
    ) -> tuple[Float[Tensor, "n prefix d_model"], ...]:
        """Differentiate targets in `layer` with respect to the embedding and each earlier layer."""
        length = int(self.get_prefix_lengths(positions.max()))
        if length not in self._forward_cache:
            self._forward_cache[length] = self._run_forward(length)
        leaves, inputs = self._forward_cache[length]
        x = inputs[get_input_site(self.layers, layer)]
        grad_outputs = x.new_zeros(len(positions), *x.shape)
        rows = torch.arange(len(positions), device=x.device)
        grad_outputs[rows, 0, positions.to(x.device)] = directions.to(x)
        backward = partial(torch.autograd.grad, x, leaves[: layer + 1], retain_graph=True)
        return tuple(gradient[:, 0] for gradient in torch.vmap(backward)(grad_outputs))

    @torch.enable_grad()
    def _run_forward(self, length: int) -> tuple[list[Activations], dict[Site, Activations]]:
        """Return the zero leaf tensors added to each layer's output, and the targets' inputs."""
        model, points = self.model, get_hook_points(self.model)
        embedding_site = self.layers[-1].output_site
        leaves: list[Activations] = []
        skips: dict[Site, Activations] = {}

        def store_skip(site: Site, W_skip: Tensor, x: Tensor) -> None:
            skips[site] = x.to(W_skip) @ W_skip.detach()

        def detach_output(site: Site, y: Activations) -> Activations:
            leaves.append(torch.zeros_like(y, requires_grad=True))
            y = y.detach() + leaves[-1]
            return y + (skips[site] - skips[site].detach()).to(y) if site in skips else y

        sites = [layer.input_site for layer in self.layers.values() if layer.input_site] + [
            FINAL_SITE
        ]
        if not self._clean:
            with isolate_hooks(model), torch.no_grad():
                forward = partial(model, self.tokens, use_cache=False)
                self._clean = capture_sites(points, forward, [embedding_site, FINAL_SITE])
        with (
            isolate_hooks(model),
            freeze_patterns_and_norms(model, Tensor.detach),
            ExitStack() as stack,
        ):
            for site, input_site, sae, _ in self.layers.values():
                stack.enter_context(edit_site(points, site, partial(detach_output, site)))
                if input_site and sae and sae.W_skip is not None:
                    hook = partial(store_skip, site, sae.W_skip)
                    stack.enter_context(attach_hook(points(input_site.name), hook))
            stack.enter_context(tie_per_layer_embeddings(model, self._clean[embedding_site][0]))
            inputs = capture_sites(
                points, lambda: model(self.tokens[:, :length], use_cache=False), sites
            )
        if not self._forward_cache:
            self._verify_forward(leaves, inputs)
        return leaves, inputs

    def _verify_forward(self, leaves: list[Activations], inputs: dict[Site, Activations]) -> None:
        """Raise unless the frozen pass has the real model's values and is linear in `leaves`."""
        name, actual = self.model.cfg.model_name, inputs[FINAL_SITE].detach().float()
        expected = self._clean[FINAL_SITE][:, : actual.shape[1]].float()
        error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
        if error > (0.3 if get_model_dtype(self.model).itemsize == 2 else 0.01):
            raise ValueError(
                f"Freezing the norm scales of {name} changes its output by {error:.0%}. Either "
                "TransformerLens computes its norms differently, or its dtype rounds too much: "
                "try dtype=torch.float32."
            )
        if not _is_linear(list(inputs.values()), leaves):
            raise ValueError(
                f"{name} is not linear between the transcoders once attention patterns, gates and "
                "norm scales are frozen, so edges would not sum to pre-activations. The cause may "
                "be a state-space layer, a fused linear-attention kernel, a transcoder that reads "
                "inside its MLP, or a user hook."
            )


def get_input_site(layers: dict[int, Layer], layer: int) -> Site:
    """Return the site that the latents of `layer` read. Logits are in layer `n_layers`."""
    site = layers[layer].input_site if layer in layers else FINAL_SITE
    assert site
    return site


def _is_linear(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    """Return whether the gradient of `outputs` is independent of `inputs`."""
    vectors = [output.detach() for output in outputs]
    first = torch.autograd.grad(outputs, inputs, vectors, create_graph=True)
    if not (varying := [gradient for gradient in first if gradient.requires_grad]):
        return True
    vectors = [gradient.detach() for gradient in varying]
    second = torch.autograd.grad(varying, inputs, vectors, retain_graph=True, allow_unused=True)
    return not any(gradient is not None and gradient.any() for gradient in second)

"""`trace`: from a prompt to its attribution graph."""

import math
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from hooked_sae.analysis.circuits import influence
from hooked_sae.analysis.circuits.effects import TraceContext
from hooked_sae.analysis.circuits.frozen import FrozenModel
from hooked_sae.analysis.circuits.graph import Graph
from hooked_sae.analysis.circuits.influence import EdgeBlock
from hooked_sae.analysis.circuits.layers import LayerNodes, PositionMask, Transcoders, find_layers
from hooked_sae.analysis.circuits.logits import Target, resolve_target_ids, select_logits
from hooked_sae.analysis.tokens import (
    Prompt,
    Vocabulary,
    build_prompt_batch,
    format_token,
    read_prompt,
)
from hooked_sae.data.chat_template import ChatTemplate
from hooked_sae.data.chats import Chat
from hooked_sae.data.shuffle_buffer import check_memory
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.models.bridge import Model, get_boundary_token_ids, get_model_device, isolate_hooks
from hooked_sae.models.extractor import FINAL_SITE, Tokens
from hooked_sae.models.sites import capture_sites, get_hook_points
from hooked_sae.models.splice import check_no_intervention, copy_sae_to_device
from hooked_sae.sae.module import SAE
from hooked_sae.sae.options import check_number

_RANKING_ROUNDS = 8  # How often latents are ranked when there are more than `max_latents`.
_BYTES_PER_EDGE = 24  # 12 in the edge table, and 12 more while it is built.


def trace(
    model: Model,
    transcoders: Transcoders,
    prompt: Prompt,
    target: Target = None,
    *,
    max_latents: int = 8192,
    transfer: bool = False,
    progress: bool = True,
) -> Graph:
    """Compute the attribution graph from a prompt, through latents, to the next token's logits.

    Args:
        model: The model to trace.
        transcoders: At most one per layer. Pass their `Features` instead for cards in the page.
        prompt: A string, token ids, or chat messages, which end inside the assistant's turn.
        target: A token, or a pair for their logit difference. Default: the most probable tokens.
        max_latents: The limit on latent nodes. The least influential merge into the error nodes.
        transfer: Allow transcoders that were trained on another model.
        progress: Show a progress bar.

    Returns:
        The unpruned `Graph`.

    Raises:
        ValueError: If a transcoder does not replace one MLP, or the frozen model is not linear.
        MemoryError: If the graph would not fit, before any edge is computed.
    """
    max_latents = check_number("max_latents", max_latents, whole=True)
    layers = find_layers(model, transcoders, transfer)
    check_no_intervention(model)
    logit_ids, device = resolve_target_ids(model, target), get_model_device(model)
    with torch.inference_mode(False), torch.no_grad():
        for index, layer in layers.items():
            if layer.transcoder:
                layers[index] = layer._replace(
                    transcoder=copy_sae_to_device(layer.transcoder, device)
                )
        first_sae = next(layer.transcoder for layer in layers.values() if layer.transcoder)
        tokens, mask = _tokenize_prompt(model, first_sae, prompt)
        builder = _GraphBuilder(FrozenModel(model, tokens.to(device), layers), mask, logit_ids)
        builder.check_graph_fits(max_latents)
        return builder.build_graph(builder.expand_nodes(max_latents, progress))


def _tokenize_prompt(model: Model, sae: SAE, prompt: Prompt) -> tuple[Tokens, PositionMask]:
    """Return the token ids and their mask. A chat ends inside the assistant's turn."""
    batch = build_prompt_batch(model, sae, prompt)
    if not isinstance(chat := read_prompt(model, prompt), Chat):
        return batch.ids, batch.counted.mask[0]
    is_prefilled = chat.roles[-1] == "assistant"
    chat.options |= {
        "continue_final_message": is_prefilled,
        "add_generation_prompt": not is_prefilled,
    }
    text, _ = ChatTemplate(model.tokenizer, sae.origin.rule.date).render_chat(chat)
    open_batch = build_prompt_batch(
        model, sae, model.tokenizer.encode(text, add_special_tokens=False)
    )
    mask, role_mask = open_batch.counted.mask[0].clone(), batch.counted.mask[0]
    mask[: len(role_mask)] &= role_mask[: len(mask)]
    return open_batch.ids, mask


class _GraphBuilder:
    """Indexes every active node by layer and position, and computes the edges into a subset."""

    def __init__(self, frozen: FrozenModel, mask: PositionMask, logit_ids: list[int]) -> None:
        model, tokens, layers = frozen.model, frozen.tokens, frozen.layers
        pairs = [(layer.input_site, layer.output_site) for layer in layers.values()]
        sites = [site for pair in pairs for site in pair if site] + [FINAL_SITE]
        with isolate_hooks(model):
            cache = capture_sites(
                get_hook_points(model), lambda: model(tokens, use_cache=False), sites
            )
        has_token, has_error = torch.ones_like(mask), torch.ones_like(mask)
        # At an initial BOS the MLP outputs are the same for every prompt, so they are biases.
        has_error[0] = int(tokens[0, 0]) != get_boundary_token_ids(model)[0]
        self.layer_nodes = {
            index: LayerNodes(layer, cache, mask, has_token if index < 0 else has_error)
            for index, layer in layers.items()
        }
        self.frozen, self.logit_layer = frozen, model.cfg.n_layers
        self.logits = select_logits(model, cache[FINAL_SITE][0, -1], logit_ids)
        counts = [len(nodes.positions) for nodes in self.layer_nodes.values()]
        indices = [*layers, self.logit_layer]
        self.offsets = dict(zip(indices, accumulate(counts, initial=0), strict=True))
        counts.append(len(self.logits.token_ids))
        self.layer = torch.tensor(indices).repeat_interleave(torch.tensor(counts))
        self.position = self._gather_column("position", frozen.length - 1)
        self.latent = self._gather_column("latent", -1)
        self.nodes = self._build_node_table()
        self.blocks: list[EdgeBlock] = []

    def _gather_column(self, name: str, logit_values: Tensor | float) -> Tensor:
        chunks = [nodes.columns[name] for nodes in self.layer_nodes.values()]
        return torch.cat([*chunks, torch.as_tensor(logit_values).expand(len(self.logits.values))])

    def _build_node_table(self) -> pd.DataFrame:
        logits, vocabulary = self.logits, Vocabulary(self.frozen.model)
        layer, latent = self.layer.numpy(), self.latent.numpy()
        is_logit = layer == self.logit_layer
        token_ids = self.frozen.tokens[0].cpu()[self.position].numpy()
        token_ids[is_logit] = logits.token_ids
        names = {
            token: format_token(vocabulary.get_label(token)) for token in set(token_ids.tolist())
        }
        kind_masks = {"token": layer < 0, "logit": is_logit, "latent": latent >= 0}
        columns = {
            "kind": np.select(list(kind_masks.values()), list(kind_masks), "error"),
            "layer": layer,
            "position": self.position.numpy(),
            "token": [names[token] for token in token_ids.tolist()],
            "token_id": token_ids,
            "latent": pd.Series(latent, dtype="Int64").mask(latent < 0),
            "activation": self._gather_column("activation", logits.values).numpy(),
        }
        nodes = pd.DataFrame(columns)
        nodes.loc[is_logit, "probability"] = logits.probabilities.numpy()
        if logits.contrast_id is not None:
            nodes.loc[is_logit, "token"] += (
                f" - {format_token(vocabulary.get_label(logits.contrast_id))}"
            )
        return nodes

    def check_graph_fits(self, max_latents: int) -> None:
        """Check memory for the worst case, in which the retained latents are the last ones."""
        source_counts = torch.tensor(list(self.offsets.values()))[self.layer + 1]
        source_counts = source_counts[self.latent >= 0][-max_latents:]
        latent_count, weight_count = len(source_counts), int(source_counts.sum())
        other_count = int((self.latent < 0).sum())
        edge_count = min(weight_count, latent_count * (latent_count // 2 + other_count))
        edge_bytes = 4 * weight_count + _BYTES_PER_EDGE * edge_count
        on_host = {f"the edges of {latent_count:,} latents": edge_bytes}
        passes = {f"passes over {self.frozen.length:,} tokens": self.frozen.estimate_saved_bytes()}
        hint, device = "Lower max_latents, or shorten the prompt.", self.frozen.tokens.device
        check_memory(on_host, torch.device("cpu"), hint)
        check_memory(passes | on_host if device.type == "cpu" else passes, device, hint)

    def expand_nodes(self, max_latents: int, progress: bool) -> Bool[Tensor, " nodes"]:
        """Compute the edges into the logits and the top latents. Return the nodes to retain."""
        is_pending = self.latent >= 0
        total = min(max_latents, int(is_pending.sum()))
        round_size = total if total == is_pending.sum() else math.ceil(total / _RANKING_ROUNDS)
        self.blocks += self._compute_blocks((self.layer == self.logit_layer).nonzero()[:, 0])
        with create_progress_bar(total, "latent", progress) as pbar:
            for start in range(0, total, max(round_size, 1)):
                scores = influence.compute_influence(self.nodes, self.blocks).where(is_pending, -1)
                selected = scores.topk(min(round_size, total - start)).indices
                is_pending[selected] = False
                for block in self._compute_blocks(selected):
                    self.blocks.append(block)
                    pbar.update(len(block.targets))
        return ~is_pending

    def _compute_blocks(self, nodes: Int[Tensor, " n"]) -> Iterator[EdgeBlock]:
        """Yield the edges into `nodes`, in batches that share a layer and a prefix length."""
        frozen, batch_tokens = self.frozen, 2**10 if self.frozen.tokens.is_cpu else 2**14
        keys = torch.stack([self.layer[nodes], frozen.get_prefix_lengths(self.position[nodes])], 1)
        for key in keys.unique(dim=0):
            layer, prefix_length = key.tolist()
            for targets in nodes[(keys == key).all(1)].split(max(1, batch_tokens // prefix_length)):
                directions = self._get_directions(layer, targets)
                gradients = frozen.compute_gradients(layer, self.position[targets], directions)
                weights = torch.zeros(len(targets), self.offsets[layer])
                for source_layer, gradient in enumerate(gradients, -1):
                    edges = self.layer_nodes[source_layer].compute_edges(gradient)
                    weights.narrow(1, self.offsets[source_layer], edges.shape[1]).copy_(edges)
                yield EdgeBlock(targets, weights)

    def _get_directions(self, layer: int, targets: Int[Tensor, " n"]) -> Tensor:
        if layer == self.logit_layer:
            rows, indices = self.logits.directions, targets - self.offsets[layer]
        else:
            rows, indices = self.frozen.layers[layer].encoder_rows, self.latent[targets]
        return rows[indices.to(rows.device)]

    def build_graph(self, keep_mask: Bool[Tensor, " nodes"]) -> Graph:
        frozen, model, logits = self.frozen, self.frozen.model, self.logits
        blocks = list(self._fold_blocks(keep_mask))
        nodes = self.nodes[keep_mask.numpy()].reset_index(drop=True).rename_axis("id")
        bias = self._gather_column("pre_activation", logits.values)[keep_mask]
        for targets, weights in blocks:
            bias[targets] -= weights.sum(1)
        scores = influence.compute_influence(nodes, blocks).numpy()
        is_logit = (nodes["kind"] == "logit").to_numpy()
        cumulative = influence.compute_cumulative_fractions(scores * ~is_logit)
        cumulative[is_logit] = np.nan
        nodes = nodes.assign(bias=bias.numpy(), influence=scores, cumulative=cumulative)
        residuals = {
            index: layer_nodes.fold_latents(~keep_mask[self.layer == index])
            for index, layer_nodes in self.layer_nodes.items()
        }
        slopes = self._gather_column("slope", 0.0)[keep_mask]
        context = TraceContext(model, frozen.tokens, frozen.layers, logits, residuals, slopes)
        totals = nodes.groupby("kind")["influence"].sum()
        token_total, error_total = float(totals["token"]), float(totals["error"])
        replacement = token_total / (token_total + error_total) if token_total else 0.0
        completeness, folded = 1 - error_total / float(totals.sum()), int((~keep_mask).sum())
        edges = influence.to_edge_table(blocks)
        return Graph(nodes, edges, replacement, completeness, folded, context)

    def _fold_blocks(self, keep_mask: Bool[Tensor, " nodes"]) -> Iterator[EdgeBlock]:
        """Yield one block per layer. A latent not in `keep_mask` merges into its error node."""
        ids = keep_mask.cumsum(0) - 1
        # The error is the first node of its layer and position.
        merged_ids = ids.where(keep_mask, ids.where(self.latent < 0, 0).cummax(0).values)
        for layer in range(self.logit_layer + 1):
            blocks = [block for block in self.blocks if self.layer[block.targets[0]] == layer]
            if not blocks:
                continue
            self.blocks = [block for block in self.blocks if self.layer[block.targets[0]] > layer]
            offset = self.offsets[layer]
            width, columns = int(keep_mask[:offset].sum()), merged_ids[:offset]
            weights = [torch.zeros(len(w), width).index_add_(1, columns, w) for _, w in blocks]
            targets, order = torch.cat([block.targets for block in blocks]).sort()
            yield EdgeBlock(ids[targets], torch.cat(weights)[order])

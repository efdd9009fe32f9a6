"""The `SAE` module: a sparse autoencoder, transcoder or crosscoder."""

import copy
from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hooked_sae.ops import DenseScores, EncoderMode, Latents, Scores, is_sparse_faster
from hooked_sae.sae import catalogue, files, hub, validation
from hooked_sae.sae.activations import Activation, ReLU
from hooked_sae.sae.crosscoder import slice_source
from hooked_sae.sae.formats.overrides import LoadOverrides
from hooked_sae.sae.formats.source import SAESource
from hooked_sae.sae.hook import Hook, format_hooks, parse_hooks
from hooked_sae.sae.provenance import Provenance

if TYPE_CHECKING:
    from hooked_sae.evaluation.report import Report


def _get_single_hook(hooks: Sequence[Hook], attribute: str) -> Hook:
    if len(hooks) > 1:
        raise ValueError(f"This SAE {attribute} {len(hooks)} sites, not one: see sae.{attribute}.")
    return hooks[0]


class SAE(nn.Module):
    """A sparse autoencoder, transcoder or crosscoder that takes and returns raw activations.

    Its input concatenates the hooks in `reads`, and its target those in `writes`. Each hook has a
    `name`, `head` and `model`. `from_weights` documents the arguments, which are attributes too.
    """

    def __init__(
        self,
        *,
        W_enc: Float[Tensor, "d_in d_sae"],
        b_enc: Float[Tensor, " d_sae"],
        W_dec: Float[Tensor, "d_sae d_out"],
        b_dec: Float[Tensor, " d_out"],
        hook: str | Sequence[str],
        head: int | None = None,
        activation: Activation = ReLU(),  # noqa: B008 (frozen)
        target_hook: str | Sequence[str] | None = None,
        W_skip: Float[Tensor, "d_in d_out"] | None = None,
        subtract_b_dec: bool | None = None,
        normalize: str | None = None,
        widths: Sequence[int] | None = None,
        provenance: dict[str, Any] | None = None,
        **extras: Tensor,
    ) -> None:
        super().__init__()
        validation.check_architecture(W_enc, W_dec, activation)
        self.reads = self.writes = parse_hooks("hook", hook, head)
        if target_hook is not None:
            target_head = head if len(self.reads) > 1 else None
            self.writes = parse_hooks("target_hook", target_hook, target_head)
        self.is_transcoder = target_hook is not None
        validation.check_normalize(normalize, self.is_transcoder or W_skip is not None, self.reads)
        self.activation, self.normalize = activation, normalize
        self.subtract_b_dec = target_hook is None if subtract_b_dec is None else subtract_b_dec
        self.provenance: dict[str, Any] = copy.deepcopy(provenance or {})
        d_in, d_sae = W_enc.shape
        d_out = d_in if target_hook is None or self.subtract_b_dec else W_dec.shape[1]
        self.widths = validation.resolve_widths(widths, d_out, len(self.writes))

        def copy_tensor(name: str, tensor: Tensor, *shape: int) -> nn.Parameter:
            return validation.copy_parameter(name, tensor, W_enc, *shape)

        # Each latent's weights are contiguous in memory, as the sparse matmuls require.
        self.W_enc = nn.Parameter(copy_tensor("W_enc", W_enc.T, d_sae, d_in).data.T)
        self.b_enc = copy_tensor("b_enc", b_enc, d_sae)
        self.W_dec = copy_tensor("W_dec", W_dec, d_sae, d_out)
        self.b_dec = copy_tensor("b_dec", b_dec, d_out)
        self.W_skip = None if W_skip is None else copy_tensor("W_skip", W_skip, d_in, d_out)
        shapes = {name: tensor.shape for name, tensor in activation.extras(d_sae).items()}
        if extras.keys() != shapes.keys():
            raise ValueError(f"{activation} takes the tensors {list(shapes)}, not {list(extras)}.")
        self.extras = nn.ParameterDict({n: copy_tensor(n, extras[n], *shapes[n]) for n in shapes})

    @classmethod
    def from_weights(cls, **arguments: Any) -> Self:
        """Build an SAE from copies of the tensors, in the dtype and on the device of `W_enc`.

        Args:
            W_enc: Encoder weights, [d_in, d_sae].
            b_enc: Encoder bias, [d_sae].
            W_dec: Decoder weights, [d_sae, d_out].
            b_dec: Decoder bias, [d_out].
            hook: The input hook's name, or a list of names for a crosscoder.
            head: The index of one attention head of `hook_z`.
            activation: `ReLU()` by default. Pass its tensors, such as `threshold`, by keyword.
            target_hook: A transcoder's output hook.
            W_skip: Skip connection weights, [d_in, d_out].
            subtract_b_dec: Subtract `b_dec` from the input. The default, except in a transcoder.
            normalize: "layer_norm" or "constant_norm": applied per token, inverted on the output.
            widths: The width of each output site of a crosscoder. Equal by default.
            provenance: A JSON-compatible record of the model, data and recipe.

        Returns:
            The SAE.

        Raises:
            TypeError: `activation` or a hook has the wrong type.
            ValueError: The shapes or options are inconsistent.
        """
        return cls(**arguments)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        subfolder: str | None = None,
        *,
        device: str | torch.device = "cpu",
        revision: str | None = None,
        **facts: Any,
    ) -> Self:
        """Load an SAE in hooked_sae's format or another library's.

        Args:
            path: A directory, a file, or a Hub repository as "owner/name".
            subfolder: A directory or file inside `path`.
            device: The device of the result.
            revision: The Hub repository's branch, tag or commit.
            **facts: Values that the file omits or that override it: `hook`, `head`, `target_hook`,
                `processing`, `scale`, `normalize`, `dict_class`, `transcode`, `subtract_b_dec`.

        Returns:
            The SAE, in the file's dtype.

        Raises:
            FileNotFoundError: There is no SAE at `path`.
            ValueError: The file is corrupt or unsupported, or needs one of `facts`.
        """
        source = SAESource(LoadOverrides(**facts), path, subfolder, revision, files.CONFIG_NAMES)
        return files.load_sae(cls, source).to(device)

    @classmethod
    def from_pretrained(
        cls, release: str, sae_id: str, *, device: str | torch.device = "cpu", **facts: Any
    ) -> Self:
        """Load a published SAE from SAELens's catalogue.

        Args:
            release: The release's name in the catalogue.
            sae_id: The SAE's name within `release`.
            device: The device of the result.
            **facts: As for `load`.

        Returns:
            The SAE, in float32.

        Raises:
            ImportError: The `saelens` extra is not installed.
            ValueError: A name is unknown, or as for `load`.
        """
        return catalogue.load_pretrained(cls, release, sae_id, LoadOverrides(**facts)).to(device)

    def save(
        self, path: str | PathLike[str], format: str = "hooked_sae", *, overwrite: bool = False
    ) -> None:
        """Save the SAE atomically, omitting local paths from its provenance.

        Args:
            path: The output directory.
            format: "hooked_sae", "saelens" or "sparsify".
            overwrite: Replace a different SAE at `path`. Unrelated files are never replaced.

        Raises:
            FileExistsError: `path` has files that may not be replaced.
            ValueError: `format` cannot express this SAE, or a weight is not finite.
        """
        files.save_sae(self, path, format, overwrite)

    def push_to_hub(
        self,
        repo: str,
        subfolder: str | None = None,
        *,
        report: "Report | None" = None,
        format: str = "hooked_sae",
        private: bool | None = None,
        overwrite: bool = False,
        token: str | None = None,
    ) -> str:
        """Upload the SAE and a model card in one commit, omitting local paths.

        Args:
            repo: The Hub repository, as "owner/name". It is created if absent.
            subfolder: The directory inside `repo`.
            report: This SAE's evaluation, for the model card and report.json.
            format: As for `save`.
            private: The visibility of a new repository.
            overwrite: Replace an existing SAE or README.md.
            token: The Hub access token. By default, that of the current login.

        Returns:
            The commit's URL.

        Raises:
            FileExistsError: The files exist, and `overwrite` is false.
            ValueError: `report` is of another SAE, or `private` is true and `repo` is public.
        """
        return hub.push_sae(self, repo, subfolder, report, format, private, overwrite, token)

    @property
    def hook(self) -> str:
        return _get_single_hook(self.reads, "reads").name

    @property
    def head(self) -> int | None:
        return self.reads[0].head

    @property
    def target_hook(self) -> str | None:
        return _get_single_hook(self.writes, "writes").name if self.is_transcoder else None

    @property
    def d_in(self) -> int:
        return self.W_enc.shape[0]

    @property
    def d_sae(self) -> int:
        return self.W_enc.shape[1]

    @property
    def d_out(self) -> int:
        return self.W_dec.shape[1]

    @property
    def origin(self) -> Provenance:
        """`provenance` as typed records."""
        return Provenance.from_dict(self.provenance)

    @property
    def processing(self) -> tuple[str, ...]:
        """The weight processing of the training model, for `load_model(processing=...)`."""
        model = self.origin.model
        if model.processing is None and model.weights_processed:
            raise ValueError(
                "This SAE's model was processed outside load_model, by steps that TransformerLens "
                "does not record. Specify them with SAE.load(path, processing=[...])."
            )
        return model.processing or ()

    def tensors(self) -> dict[str, Tensor]:
        """Return every parameter, keyed by its argument name in `from_weights`."""
        return {name.removeprefix("extras."): p for name, p in self.named_parameters()}

    def get_config(self) -> dict[str, Any]:
        """Return the arguments of `from_weights` that are not tensors."""
        widths = {"widths": list(self.widths)} if len(self.widths) > 1 else {}
        return widths | {
            "hook": format_hooks(self.reads),
            "head": self.head,
            "target_hook": format_hooks(self.writes) if self.is_transcoder else None,
            "activation": self.activation,
            "subtract_b_dec": self.subtract_b_dec,
            "normalize": self.normalize,
            "provenance": self.provenance,
        }

    def replace(self, **changes: Any) -> Self:
        """Copy the SAE and its tensors.

        Args:
            **changes: Arguments of `from_weights` that replace this SAE's.

        Returns:
            The copy.

        Raises:
            ValueError: As for `from_weights`.
        """
        return self.from_weights(**self.tensors() | self.get_config() | changes)

    @property
    def is_crosscoder(self) -> bool:
        return len(self.reads) > 1 or len(self.writes) > 1

    @property
    def decoder_norms(self) -> Float[Tensor, "d_sae sources"]:
        """The norm of each latent's decoder row within each output site."""
        blocks = self.W_dec.detach().split(list(self.widths), 1)
        return torch.stack([block.norm(dim=1) for block in blocks], 1)

    def source(self, index: int) -> Self:
        """Restrict a crosscoder's decoder to one source.

        Args:
            index: The source's index in `writes`.

        Returns:
            An SAE with the same latents, or `self` if it has one source.

        Raises:
            ValueError: `index` is out of range.
        """
        return slice_source(self, index)

    def prepare_input(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_in"]:
        """Return the encoder's input: `x` after `normalize` and `subtract_b_dec`."""
        if x.shape[-1:] != (self.d_in,):
            raise ValueError(
                f"This SAE takes [..., {self.d_in}] activations at {self.site}, not "
                f"{list(x.shape)}. At hook_z, flatten the heads or select sae.head."
            )
        x = x.to(self.W_enc.dtype)
        if self.normalize:
            mean, scale = self._compute_moments(x)
            # As in the libraries that use layer norm, the epsilon applies only to the input.
            x = (x - mean) / (scale + 1e-5 if self.normalize == "layer_norm" else scale)
        return x - self.b_dec if self.subtract_b_dec else x

    def _compute_moments(self, x: Tensor | None) -> tuple[Tensor | float, Tensor]:
        if x is None:
            raise ValueError("This SAE has normalize set, so it needs its input: decode(f, x).")
        x = x.to(self.W_enc.dtype)
        if self.normalize == "layer_norm":
            return x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
        scale = x.norm(dim=-1, keepdim=True) / self.d_in**0.5
        return 0.0, scale.masked_fill(scale == 0, 1)

    def pre_activations(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_sae"]:
        """Apply the encoder, without the activation function.

        Args:
            x: Raw activations, [..., d_in].

        Returns:
            The pre-activations, [..., d_sae].

        Raises:
            ValueError: The last axis of `x` is not `d_in`.
        """
        return nn.functional.linear(self.prepare_input(x), self.W_enc.T, self.b_enc)

    def apply_activation(self, z: Float[Tensor, "... d_sae"]) -> Float[Tensor, "... d_sae"]:
        scores = DenseScores(z.reshape(-1, self.d_sae), z.dtype)
        return self._select_and_fire(scores).to_dense().view_as(z)

    def encode(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_sae"]:
        """Apply the encoder and the activation function.

        Args:
            x: Raw activations, [..., d_in].

        Returns:
            The dense latents, [..., d_sae].

        Raises:
            ValueError: The last axis of `x` is not `d_in`.
        """
        return self.apply_activation(self.pre_activations(x))

    def decode(
        self, f: Float[Tensor, "... d_sae"], x: Float[Tensor, "... d_in"] | None = None
    ) -> Float[Tensor, "... d_out"]:
        """Apply the decoder.

        Args:
            f: Latents, [..., d_sae].
            x: The input that produced `f`. Required with `W_skip` or `normalize`.

        Returns:
            Raw activations, [..., d_out].

        Raises:
            ValueError: `x` is required and is None.
        """
        return self.compute_output(f.to(self.W_dec.dtype) @ self.W_dec, x)

    def compute_output(
        self, decoded: Float[Tensor, "... d_out"], x: Float[Tensor, "... d_in"] | None
    ) -> Float[Tensor, "... d_out"]:
        """Return the raw output from `decoded`, a precomputed `f @ W_dec`."""
        return (
            decoded * self.compute_gain(x) if self.normalize else decoded
        ) + self.compute_offset(x)

    def forward(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        """Return the reconstruction, `decode(encode(x), x)`.

        Args:
            x: Raw activations.
        """
        return self.decode(self.encode(x), x)

    def compute_gain(self, x: Float[Tensor, "... d_in"] | None) -> Float[Tensor, "... 1"] | float:
        """Return the per-token factor of `f @ W_dec`: 1, unless `normalize` is set."""
        return self._compute_moments(x)[1] if self.normalize else 1.0

    def compute_offset(self, x: Float[Tensor, "... d_in"] | None) -> Float[Tensor, "... d_out"]:
        """Return the term of the output that does not depend on the latents."""
        if self.normalize:
            mean, scale = self._compute_moments(x)
            return self.b_dec * scale + mean
        if self.W_skip is None:
            return self.b_dec
        if x is None:
            raise ValueError("This transcoder has a skip, so it needs its input: decode(f, x).")
        return x.to(self.W_skip.dtype) @ self.W_skip + self.b_dec

    @torch.no_grad()
    def compute_latents(self, x: Float[Tensor, "tokens d_in"]) -> Latents:
        """`encode` without autograd or synchronization, and sparse where that is faster."""
        W, centered = self.W_enc.T, self.prepare_input(x)
        is_sparse = len(x) > 64 and W.element_size() >= 4 and self._should_use_sparse(x)
        scores = EncoderMode(W.dtype, is_sparse).build_scores(centered, W, self.b_enc)
        return self._select_and_fire(scores)

    def _should_use_sparse(self, x: Tensor) -> bool:
        l0 = self.activation.target_l0
        if l0 is None and x.is_cpu:
            l0 = int(self.encode(x[-8:]).count_nonzero()) / 8
        return l0 is not None and is_sparse_faster(l0, self.d_sae, x.device)

    def _select_and_fire(self, scores: Scores) -> Latents:
        return self.activation.fire(self.activation.select(scores, self, training=False), self)

    @property
    def site(self) -> str:
        """A description of the input and output hooks."""
        sides = [self.reads, self.writes] if self.is_transcoder else [self.reads]
        return " -> ".join(" + ".join(map(str, hooks)) for hooks in sides)

    def __repr__(self) -> str:
        return f"SAE({self.site}, d_in={self.d_in}, d_sae={self.d_sae}, {self.activation})"


def check_sae(sae: object) -> None:
    if not isinstance(sae, SAE):
        raise TypeError(f"Expected an SAE, not {type(sae).__name__}. Open a path with SAE.load.")

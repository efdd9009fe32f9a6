"""Each SAE parameter's role and latent axis, which is all that training needs to know of it."""

from typing import Literal, NamedTuple

from torch import Tensor

from hooked_sae.sae.module import SAE

Tensors = dict[str, Tensor]
Role = Literal["encoder", "decoder", "skip", "output_bias", "latent_bias", "threshold", "other"]


class ParameterSpec(NamedTuple):
    role: Role
    latent_axis: int | None

    def move_latents_first(self, tensor: Tensor) -> Tensor:
        """Return a view with one row per latent, which is also the parameter's memory layout."""
        return tensor.movedim(self.latent_axis, 0) if self.latent_axis else tensor


_SHARED_SPECS = {
    "W_enc": ParameterSpec("encoder", 1),
    "b_enc": ParameterSpec("latent_bias", 0),
    "W_dec": ParameterSpec("decoder", 0),
    "b_dec": ParameterSpec("output_bias", None),
    "W_skip": ParameterSpec("skip", None),
}


def get_parameter_specs(sae: SAE) -> dict[str, ParameterSpec]:
    """Return the spec of each of `sae.tensors()`. The activation declares those of its extras."""

    def describe_extra(name: str, tensor: Tensor) -> ParameterSpec:
        role: Role = "other"
        if name in sae.activation.scales_with_latents:
            role = "threshold" if name == "threshold" else "latent_bias"
        return ParameterSpec(role, 0 if tensor.shape[:1] == (sae.d_sae,) else None)

    tensors = sae.tensors().items()
    return {name: _SHARED_SPECS.get(name) or describe_extra(name, t) for name, t in tensors}


def get_weight_rows(sae: SAE) -> Tensors:
    """Return detached views of the parameters, with the latent axis first."""
    specs = get_parameter_specs(sae)
    return {name: specs[name].move_latents_first(t.detach()) for name, t in sae.tensors().items()}

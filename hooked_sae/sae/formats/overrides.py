"""Arguments of `SAE.load` that supply or override the values in a file."""

from collections.abc import Sequence
from dataclasses import dataclass

from hooked_sae.sae.options import ValidatedConfig, define_option
from hooked_sae.sae.provenance import check_processing


@dataclass(frozen=True, kw_only=True)
class LoadOverrides(ValidatedConfig):
    """The keyword arguments of `SAE.load`. Each overrides the file's value."""

    hook: str | Sequence[str] | None = define_option(
        "the input hook, such as blocks.6.hook_resid_post"
    )
    head: int | None = define_option("the head index at hook_z")
    target_hook: str | None = define_option("a transcoder's output hook")
    processing: Sequence[str] | None = define_option(
        "the weight processing that it was trained with"
    )
    scale: float | None = define_option("SAELens: the factor by which inputs were multiplied")
    normalize: str | None = define_option("OpenAI and SAELens: layer_norm, constant_norm or none")
    dict_class: str | None = define_option("dictionary_learning: AutoEncoderTopK or BatchTopKSAE")
    transcode: bool | None = define_option("sparsify: whether it is a transcoder")
    subtract_b_dec: bool | None = define_option("whether b_dec is subtracted from the input")

    def __post_init__(self) -> None:
        self._check_numbers("scale")
        self._check_numbers("head", whole=True, zero=True)
        for name in ("transcode", "subtract_b_dec"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise ValueError(f"{name} must be True or False, not {value!r}.")
        if self.processing is not None:
            object.__setattr__(self, "processing", check_processing(self.processing))

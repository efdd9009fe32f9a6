"""The input of a format's reader: an SAE's files and the overrides of their values."""

from collections.abc import Iterable
from typing import Any

from hooked_sae.io.source_directory import SourceDirectory
from hooked_sae.sae.formats.common import UNKNOWN, Arguments
from hooked_sae.sae.formats.overrides import LoadOverrides
from hooked_sae.sae.hook import expand_to_models, format_hooks, parse_hooks


class SAESource(SourceDirectory):
    def __init__(self, overrides: LoadOverrides, *location: Any) -> None:
        """`location` is the arguments of `SourceDirectory`."""
        super().__init__(*location)
        self.overrides = overrides

    def check_overrides(self, format: str, *allowed: str) -> None:
        """Raise if a format-specific override is set that is not in `allowed`."""
        for name in ("scale", "normalize", "dict_class", "transcode"):
            if name not in allowed and getattr(self.overrides, name) is not None:
                raise ValueError(f"{name}= does not apply to an SAE in {format}'s format.")

    def apply_overrides(self, arguments: Arguments) -> Arguments:
        """Return `arguments` with the overrides applied. Raise if a hook remains unknown."""
        names = ("hook", "head", "target_hook", "subtract_b_dec")
        values = {name: getattr(self.overrides, name) for name in names}
        if isinstance(arguments["hook"], list) and values["hook"] is not None:
            hooks, count = parse_hooks("hook", values["hook"]), len(arguments["hook"])
            if len(hooks) not in (1, count):
                raise ValueError(f"{self} has {count} sources, but hook names {len(hooks)}.")
            # For a crosscoder, a single name means that hook in each model.
            values["hook"] = format_hooks(
                hooks if len(hooks) == count else expand_to_models(hooks, count)
            )
        arguments = arguments | {name: value for name, value in values.items() if value is not None}
        if missing := [f"{n}=" for n in ("hook", "target_hook") if _is_unknown(arguments.get(n))]:
            remedy = f'{" and ".join(missing)}, a name like "blocks.6.hook_resid_post"'
            raise self.build_missing_error("its hook", remedy)
        return arguments

    def build_missing_error(self, description: str, remedy: str) -> ValueError:
        return ValueError(f"{self} does not specify {description}. Pass {remedy}.")

    def build_layout_error(
        self, unknown: Iterable[str] = (), missing: Iterable[str] = ()
    ) -> ValueError:
        tensors = {"Unknown": sorted(unknown)[:6], "Missing": sorted(missing)}
        return ValueError(
            f"{self} has an unknown layout. SAE.load reads the files of hooked_sae, SAELens, "
            "sparsify, clt-training, dictionary_learning, crosscoder_learning, circuit-tracer, "
            "OpenAI and Gemma Scope, under their original names. For another layout, read the "
            "tensors and pass them to SAE.from_weights."
            + "".join(f" {kind} tensors: {names}." for kind, names in tensors.items() if names)
        )

    def build_unsupported_error(self, feature: str) -> ValueError:
        return ValueError(
            f"{self} uses {feature}, which hooked_sae does not support. Load it with its library."
        )


def _is_unknown(hook: str | list[str] | None) -> bool:
    return UNKNOWN in hook if isinstance(hook, list) else hook == UNKNOWN

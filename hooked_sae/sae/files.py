"""Saving and loading SAEs: the native format, and dispatch to other libraries' formats."""

import json
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from hooked_sae.io import atomic_io, serialization
from hooked_sae.io.sanitize import escape_unprintable, remove_local_paths
from hooked_sae.sae.activations import Activation
from hooked_sae.sae.formats import (
    circuit_tracer,
    crosscoder_learning,
    dictionary_learning,
    gemma_scope,
    openai,
    saelens,
    sparsify,
)
from hooked_sae.sae.formats.common import Arguments
from hooked_sae.sae.formats.source import SAESource

if TYPE_CHECKING:
    from hooked_sae.sae.module import SAE

FORMAT_VERSION = 2
"""Version 2 adds crosscoders. Any other SAE is written as version 1, which every release reads."""
CONFIG, WEIGHTS = "sae.json", "weights.safetensors"


class SAENotFoundError(FileNotFoundError):
    """A path has no SAE's weights."""


class FormatWriter(NamedTuple):
    config_name: str
    weights_name: str
    serialize: Callable[["SAE"], tuple[dict[str, Any], dict[str, Tensor]]]


def _serialize_native(sae: "SAE") -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = sae.get_config() | {"activation": sae.activation.to_dict()}
    config["provenance"] = remove_local_paths(sae.provenance)
    return {"format_version": FORMAT_VERSION if sae.is_crosscoder else 1} | config, sae.tensors()


def _read_native(source: SAESource) -> Arguments:
    source.check_overrides("hooked_sae")
    config = source.read_json(CONFIG)
    serialization.check_version(Path(source.directory, CONFIG), config, FORMAT_VERSION)
    del config["format_version"]
    weights_path = source.find_file(WEIGHTS) or Path(source.directory, WEIGHTS)
    serialization.verify_checksum(weights_path, config.pop("sha256"))
    config["activation"] = Activation.from_dict(config["activation"])
    return serialization.read_tensors(weights_path) | config


def _read_state_dict(source: SAESource, state: dict[str, Any]) -> Arguments:
    state = {name.removeprefix("_orig_mod."): value for name, value in state.items()}  # Compiled.
    if getattr(state.get("encoder.weight"), "ndim", 0) == 3:
        return crosscoder_learning.read_sae(source, state)
    library = openai if openai.IDENTIFYING_KEY in state else dictionary_learning
    return library.read_sae(source, state)


WRITERS = {
    "hooked_sae": FormatWriter(CONFIG, WEIGHTS, _serialize_native),
    "saelens": FormatWriter(saelens.CONFIG, saelens.WEIGHTS, saelens.serialize_sae),
    "sparsify": FormatWriter(sparsify.CONFIG, sparsify.WEIGHTS, sparsify.serialize_sae),
}
# Another library's format is identified by the name of its weights file.
_READERS: dict[str, Callable[[SAESource, dict[str, Any]], Arguments]] = {
    saelens.WEIGHTS: saelens.read_sae,
    sparsify.WEIGHTS: sparsify.read_sae,
    gemma_scope.WEIGHTS_V1: gemma_scope.read_v1,
    gemma_scope.WEIGHTS_V2: gemma_scope.read_v2,
    dictionary_learning.WEIGHTS: _read_state_dict,
}
_SUFFIX_READERS = {".npz": gemma_scope.read_v1, ".pt": _read_state_dict, ".pth": _read_state_dict}
ALL_WEIGHTS = (WEIGHTS, *_READERS)
CONFIG_NAMES = {writer.weights_name: writer.config_name for writer in WRITERS.values()}


def save_sae(sae: "SAE", path: str | PathLike[str], format: str, overwrite: bool) -> None:
    if format not in WRITERS:
        raise ValueError(f"format must be one of {', '.join(WRITERS)}, not {format!r}.")
    config_name, weights_name, serialize = WRITERS[format]
    directory, is_native = Path(path).expanduser(), weights_name == WEIGHTS
    config, tensors = serialize(sae)
    try:
        config = json.loads(json.dumps(config, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"provenance must be plain JSON, so nothing was saved: {error}") from error
    # The native format is detected first, so only it can be loaded from beside another format.
    for name in () if is_native and overwrite else ALL_WEIGHTS:
        if name != weights_name and (directory / name).exists():
            raise FileExistsError(f"{directory} contains an SAE as {name}. Choose a new directory.")
    config_path, weights_path = directory / config_name, directory / weights_name
    with atomic_io.replace_files(config_path) as staging:
        serialization.write_tensors(staging / weights_name, tensors)
        checksum = serialization.compute_checksum(staging / weights_name)
        if is_native:
            config["sha256"] = checksum
        (staging / config_name).write_text(json.dumps(config, indent=1), encoding="utf-8")

        def is_unchanged(path: Path) -> bool:
            if path == weights_path:
                return serialization.compute_checksum(path) == checksum
            # A file of format_version 1 may record local paths, which do not identify the SAE.
            return remove_local_paths(serialization.read_json(path)) == remove_local_paths(config)

        paths = [config_path, weights_path]
        atomic_io.check_overwrite(
            paths,
            "an SAE",
            ours=lambda: _is_sae_config(config_path) or is_unchanged(weights_path),
            same=lambda: overwrite or all(is_unchanged(path) for path in paths if path.exists()),
            remedy="Choose a new directory, or pass overwrite=True.",
        )


def _is_sae_config(path: Path) -> bool:
    try:
        keys = set(serialization.read_json(path))
    except (FileNotFoundError, serialization.CorruptFileError):
        return False
    return keys >= ({"format_version", "sha256"} if path.name == CONFIG else {"d_in"})


def load_sae[S: SAE](sae_class: type[S], source: SAESource) -> S:
    source.resolve_file_name(ALL_WEIGHTS)
    manifests = [] if source.repo else [Path(source.directory, n) for n in CONFIG_NAMES.values()]

    def read_arguments() -> Arguments:
        return atomic_io.read_consistently(manifests, lambda: _read_any_format(source))

    return build_sae(sae_class, source, read_arguments)


def build_sae[S: SAE](sae_class: type[S], source: SAESource, read: Callable[[], Arguments]) -> S:
    """Build an SAE from `read()` with the overrides of `source` applied."""
    try:
        arguments = read()
        _check_tensor_names(source, arguments)
        sae = sae_class.from_weights(**source.apply_overrides(arguments))
    except (KeyError, TypeError, AttributeError) as error:
        cause = escape_unprintable(str(error))
        raise serialization.CorruptFileError(
            f"{source} has missing or wrong fields, so it is corrupt or in an unknown layout. "
            f"Fetch it again, or build the SAE with SAE.from_weights. Cause: {cause}"
        ) from error
    if source.overrides.processing is not None:
        sae.provenance.setdefault("model", {})["processing"] = list(source.overrides.processing)
    serialization.check_finite(sae.tensors(), f"so {source} is unusable. Try an earlier checkpoint")
    return sae


def _check_tensor_names(source: SAESource, arguments: Arguments) -> None:
    expected = {"W_enc", "b_enc", "W_dec", "b_dec", *arguments["activation"].extras(1)}
    actual = {name for name, value in arguments.items() if isinstance(value, Tensor)} - {"W_skip"}
    if actual != expected:
        raise source.build_layout_error(actual - expected, missing=expected - actual)


def _read_any_format(source: SAESource) -> Arguments:
    file_name = source.file_name
    if file_name in (CONFIG, WEIGHTS) or (file_name is None and source.find_file(CONFIG)):
        return _read_native(source)
    readers = _READERS
    if file_name is not None and not file_name.endswith(".json"):
        reader = _READERS.get(file_name) or _SUFFIX_READERS.get(Path(file_name).suffix)
        if circuit_tracer.WEIGHTS_PATTERN.fullmatch(file_name):
            reader = circuit_tracer.read_sae
        readers = {file_name: reader} if reader else {}
    for name, reader in readers.items():
        if path := source.find_file(name):
            return reader(source, serialization.read_weights(path))
    if path := crosscoder_learning.find_weights(source):
        return _read_state_dict(source, serialization.read_weights(path))
    if circuit_tracer.read_config(source):
        raise SAENotFoundError(
            f"{source} is a set of circuit-tracer's transcoders. Open it with load_saes, or name "
            "one of its layer_N.safetensors files."
        )
    if file_name is not None and file_name.endswith(".safetensors"):
        raise source.build_layout_error()
    children = [] if source.repo or file_name else sorted(Path(source.directory).glob("[!.]*/"))
    examples = escape_unprintable(", ".join(child.name for child in children[:6]))
    raise SAENotFoundError(
        f"No SAE at {source}: expected a .pt file, or a directory with {CONFIG} or one of "
        f"{', '.join(_READERS)}. For a sweep, use load_saes. For one of several, name its subfolder"
        + (f": there are {examples}." if examples else ".")
    )

"""Loading every SAE of a sweep, or of a set of per-layer transcoders."""

import re
from os import PathLike
from typing import Any

import torch

from hooked_sae.sae import files
from hooked_sae.sae.formats import circuit_tracer
from hooked_sae.sae.formats.overrides import LoadOverrides
from hooked_sae.sae.formats.source import SAESource
from hooked_sae.sae.module import SAE

_HUB_URI = re.compile(r"hf://([^/]+/[^/]+)/([^?]+)(?:\?revision=(.+))?")


def load_saes(
    path: str | PathLike[str],
    subfolder: str | None = None,
    *,
    device: str | torch.device = "cpu",
    revision: str | None = None,
    **facts: Any,
) -> list[SAE]:
    """Load a sweep's SAEs, or circuit-tracer's per-layer transcoders.

    Args:
        path: A directory, or a Hub repository as "owner/name". One SAE gives a list of one.
        subfolder: A directory inside `path`.
        device: The device of the results.
        revision: The Hub repository's branch, tag or commit.
        **facts: As for `SAE.load`. For circuit-tracer's files, `*` in a hook is the layer.

    Returns:
        The SAEs in order of their index in the sweep, or of their layer.

    Raises:
        FileNotFoundError: There is no SAE at `path`.
        ValueError: A file is corrupt or unsupported, or needs one of `facts`.
    """
    try:
        return [SAE.load(path, subfolder, device=device, revision=revision, **facts)]
    except files.SAENotFoundError:
        source = SAESource(LoadOverrides(**facts), path, subfolder, revision)
        names = source.list_entries([circuit_tracer.CONFIG, f"[0-9]*/{files.CONFIG}"])
        members = [n for n in names if circuit_tracer.WEIGHTS_PATTERN.fullmatch(n)] or [
            name for name in names if name.isdecimal()
        ]
        config = {} if members else circuit_tracer.read_config(source)
        if not (members or config.get("transcoders")):
            raise
    if not members:
        return _load_listed_transcoders(source, config, device=device, **facts)
    members.sort(key=lambda name: int(re.sub(r"\D", "", name)))
    options: dict[str, Any] = facts | {"device": device, "revision": source.revision}
    return [SAE.load(path, f"{subfolder or '.'}/{name}", **options) for name in members]


def _load_listed_transcoders(
    source: SAESource, config: dict[str, Any], **options: Any
) -> list[SAE]:
    """Load the files of other Hub repositories that circuit-tracer's `config` lists by layer."""
    saes = []
    for layer, uri in enumerate(config["transcoders"]):
        if not (match := _HUB_URI.fullmatch(str(uri))):
            raise source.build_unsupported_error(f"the non-Hub transcoder path {uri!r}")
        hooks: dict[str, Any] = circuit_tracer.get_layer_hooks(config, layer)
        hooks |= {n: options[n].replace("*", str(layer)) for n in hooks if options.get(n)}
        saes.append(SAE.load(match[1], match[2], revision=match[3], **options | hooks))
    return saes

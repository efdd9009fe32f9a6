"""The contents and files of a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

from torch import Tensor

from hooked_sae.io import atomic_io, serialization
from hooked_sae.io.migrations import CHECKPOINT_VERSION, migrate_checkpoint
from hooked_sae.sae.module import SAE
from hooked_sae.training.run_config import Json, RunConfig

_MANIFEST_FILE, _RUN_FILE, _STATE_FILE = "checkpoint.json", "run.json", "learner.safetensors"


@dataclass(frozen=True)
class RunRecord:
    """The identity of a run in memory, and its history."""

    config: RunConfig
    specified_fields: list[str]
    """The paths of the values that the first call specified."""
    models: list[Json]
    """The model record of each SAE, which is empty without a model."""
    id: str = field(default_factory=lambda: uuid4().hex[:16])
    history: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """About the held-out split. Each resume and each report repeats them."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A `RunRecord` as JSON, with the progress. All but `trainer_states` are keys of run.json."""

    config: Json
    specified_fields: list[str]
    models: list[Json]
    wandb_id: str
    """The run id."""
    history: list[dict[str, Any]]
    warnings: list[str]
    tokens: int
    dataloader_states: list[Json]
    """One per process."""
    trainer_states: list[dict[str, Tensor]]
    """One per SAE."""

    def save(self, directory: Path, saes: Sequence[SAE]) -> None:
        content = dict(vars(self))
        states, directories = content.pop("trainer_states"), list_sae_paths(directory, len(saes))
        for sae_directory, sae, state in zip(directories, saes, states, strict=True):
            sae.save(sae_directory)
            with atomic_io.replace_file(sae_directory / _STATE_FILE) as temporary:
                serialization.write_tensors(temporary, state)
        serialization.write_json(directory / _RUN_FILE, content)
        sums = {
            name: serialization.compute_checksum(directory / name)
            for name in _list_files(directory)
        }
        manifest = {"format_version": CHECKPOINT_VERSION, "sha256": sums}
        serialization.write_json(directory / _MANIFEST_FILE, manifest)

    @classmethod
    def load(cls, directory: Path) -> "Checkpoint":
        manifest = serialization.read_json(directory / _MANIFEST_FILE)
        serialization.check_version(directory / _MANIFEST_FILE, manifest, CHECKPOINT_VERSION)
        for name, digest in manifest["sha256"].items():
            serialization.verify_checksum(directory / name, digest)
        content = serialization.read_json(directory / _RUN_FILE)
        paths = list_sae_paths(directory, len(content["models"]))
        states = [serialization.read_tensors(path / _STATE_FILE) for path in paths]
        content, states = migrate_checkpoint(manifest["format_version"], content, states)
        return cls(**content, trainer_states=states)


def list_sae_paths(directory: Path, sae_count: int) -> list[Path]:
    return [directory] if sae_count == 1 else [directory / str(i) for i in range(sae_count)]


def read_run_id(directory: Path) -> str | None:
    """Return the id of the run that wrote a checkpoint, without reading its tensors."""
    try:
        return serialization.read_json(directory / _RUN_FILE)["wandb_id"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def has_only_listed_files(directory: Path) -> bool:
    """Return False if the checkpoint has files that its manifest lacks, or that is corrupt."""
    try:
        listed_files = serialization.read_json(directory / _MANIFEST_FILE)["sha256"]
        return set(_list_files(directory)) <= {_MANIFEST_FILE, *listed_files}
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _list_files(directory: Path) -> list[str]:
    return sorted(p.relative_to(directory).as_posix() for p in directory.rglob("*") if p.is_file())

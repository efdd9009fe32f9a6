"""A run's directory: its lock, its checkpoints and its results.

A run replaces a file only if it wrote that file: see `RunDirectory._is_own_result`.
"""

import errno
import filecmp
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
from filelock import FileLock, Timeout

from hooked_sae.evaluation.report import Report, Reports
from hooked_sae.io import atomic_io, serialization
from hooked_sae.sae import files
from hooked_sae.sae.module import SAE
from hooked_sae.training import checkpoints
from hooked_sae.training.checkpoints import Checkpoint, RunRecord, list_sae_paths
from hooked_sae.training.run_config import RunConfig

_RETAINED_CHECKPOINT_COUNT = 2
_CHECKPOINT_GLOB = "checkpoints/" + "[0-9]" * 12
_REPORT_FILE, _HISTORY_FILE = "report.json", "history.csv"
_FILE_HEADERS = {_REPORT_FILE: b'{\n "name": "', _HISTORY_FILE: b"sae,step,tokens,seconds,"}
_ADVICE = "Move it, or choose another out."


class RunDirectory:
    """A context manager that releases the lock taken by `lock` or `lock_for_resume`."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        self.path = Path(out).expanduser().absolute()
        self._manifest_path = self.path / "checkpoints" / "results.json"
        """The results' checksums, and a digest of the evaluation data."""
        self._lock = FileLock(self.path / ".lock", thread_local=False)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoint directories, oldest first."""
        return sorted(self.path.glob(_CHECKPOINT_GLOB))

    def lock(self, sae_count: int) -> Checkpoint | None:
        """Take the lock, check that results can be written, and load the newest checkpoint."""
        if not self.list_checkpoints():
            self._check_result_paths(sae_count, None)  # Before the lock file is created.
        try:  # The operating system releases the lock when the process dies.
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            message = f"Another run is using {self.path}. Wait for it, or choose another out."
            raise RuntimeError(message) from None
        except OSError as error:
            # A finished run loads from a read-only directory. An unfinished one raises below.
            is_read_only = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
            if not (is_read_only and self.list_checkpoints()):
                raise
        if saved := self._load_newest_checkpoint():
            is_finished = saved.tokens == saved.config["planned_tokens"]
            if self._lock.is_locked or not is_finished:
                final = self._get_checkpoint_path(saved.tokens) if is_finished else None
                self._check_result_paths(len(saved.trainer_states), final)
        return saved

    def lock_for_resume(self, record: RunRecord, tokens: int) -> None:
        """Lock the directory for a run in memory, unless another call has written to it since."""
        saved = self.lock(len(record.config.recipes))
        if saved and saved.wandb_id != record.id:
            raise FileExistsError(
                f"{self.path} now holds another run, so this one cannot resume there. Move that "
                "directory first, or keep this run's SAE with sae.save."
            )
        if saved and saved.tokens > tokens:
            raise FileExistsError(
                f"A later call has trained the run in {self.path} further. Repeat that call."
            )

    def _check_result_paths(self, sae_count: int, final: Path | None) -> None:
        """Raise unless every result can be written. A finished run has a `final` checkpoint."""
        root, directories = self.path, list_sae_paths(self.path, sae_count)
        for directory in directories:
            if directory != root and any(directory.glob(_CHECKPOINT_GLOB)):
                raise FileExistsError(f"{directory} holds another run. {_ADVICE}")
        if root.name.isdigit() and any(root.parent.glob(f"{_CHECKPOINT_GLOB}/{root.name}")):
            raise FileExistsError(
                f"{root} is reserved for an SAE of the sweep in {root.parent}. Choose another out."
            )
        # The results would shadow an SAE in another library's format.
        sae_names = [files.CONFIG, *([files.WEIGHTS] if final else files.ALL_WEIGHTS)]
        paths = [directory / n for directory in directories for n in (*sae_names, _REPORT_FILE)]
        paths += [root / _HISTORY_FILE, root / ".lock"]
        if not self.list_checkpoints():
            paths += [self._manifest_path, *(root / name for name in sae_names)]
        for path in paths:
            if os.path.lexists(path) and not (path.is_file() and self._is_own_result(path, final)):
                raise FileExistsError(f"{path} is in no checkpoint of this run. {_ADVICE}")
            atomic_io.check_writable(path)
        atomic_io.check_writable(self._manifest_path)

    def _is_own_result(self, path: Path, final: Path | None) -> bool:
        """A result has its recorded checksum, or is a possibly truncated copy of a final result."""
        if path.name == ".lock":
            return path.stat().st_size == 0
        if self._has_recorded_checksum(path):
            return True
        if final is None:
            return False
        if header := _FILE_HEADERS.get(path.name):
            with path.open("rb") as file:
                return header.startswith(file.read(len(header)))
        original = final / path.parent.relative_to(self.path)
        # An edited sae.json beside the final weights is accepted, and is not replaced.
        return _is_prefix(path, original) or _is_copy(path.with_name(files.WEIGHTS), original)

    def _read_manifest(self) -> dict[str, Any]:
        with suppress(OSError, serialization.CorruptFileError):
            if isinstance(manifest := serialization.read_json(self._manifest_path), dict):
                return manifest
        return {}

    def _has_recorded_checksum(self, path: Path) -> bool:
        name = path.relative_to(self.path).as_posix()
        expected = self._read_manifest().get("sha256", {}).get(name)
        return (
            expected is not None
            and path.is_file()
            and serialization.compute_checksum(path) == expected
        )

    def _get_checkpoint_path(self, tokens: int) -> Path:
        return self.path / "checkpoints" / f"{tokens:012d}"

    def save_checkpoint(self, checkpoint: Checkpoint, export: Callable[[], list[SAE]]) -> None:
        """Write `checkpoint` with the SAEs from `export` unless it exists, and prune old ones."""
        # Deleting the directory deletes the lock file, so another run may be using the path.
        if {checkpoints.read_run_id(c) for c in self.list_checkpoints()} - {
            None,
            checkpoint.wandb_id,
        }:
            raise FileExistsError(f"{self.path} now holds another run. {_ADVICE}")
        if (path := self._get_checkpoint_path(checkpoint.tokens)).exists():
            return
        with self._create_staging_directory() as staging:
            checkpoint.save(staging, export())
            staging.rename(path)
        old_paths = self.list_checkpoints()[:-_RETAINED_CHECKPOINT_COUNT]
        for old_path in filter(checkpoints.has_only_listed_files, old_paths):
            with self._create_staging_directory() as staging:  # Makes the deletion atomic.
                old_path.rename(staging / "old")

    @contextmanager
    def _create_staging_directory(self) -> Iterator[Path]:
        staging = self.path / "checkpoints" / ".partial"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir(parents=True)
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _load_newest_checkpoint(self) -> Checkpoint | None:
        """Corrupt checkpoints after the newest valid one are renamed, not deleted."""
        errors: dict[Path, Exception] = {}
        for directory in reversed(self.list_checkpoints()):
            try:
                checkpoint = Checkpoint.load(directory)
            except (serialization.CorruptFileError, FileNotFoundError, KeyError) as error:
                errors[directory] = error
                continue
            for corrupt, reason in errors.items():
                warnings.warn(f"{reason} Falling back to checkpoint {directory}.", stacklevel=2)
                infix = f".{uuid4().hex}" if corrupt.with_suffix(".damaged").exists() else ""
                corrupt.rename(corrupt.with_suffix(f"{infix}.damaged"))
            return checkpoint
        if errors:
            raise serialization.CorruptFileError(
                f"Every checkpoint in {self.path} is corrupt. Choose another out to start again. "
                + " ".join(map(str, errors.values()))
            )
        return None

    def read_final_weights(self, config: RunConfig) -> list[dict[str, Any]]:
        """Return each SAE's final weights, and the `subtract_b_dec` on which `b_enc` depends."""
        final, key = self._get_checkpoint_path(config.planned_tokens), "subtract_b_dec"
        return [
            serialization.read_tensors(directory / files.WEIGHTS)
            | {key: serialization.read_json(directory / files.CONFIG)[key]}
            for directory in list_sae_paths(final, len(config.recipes))
        ]

    def load_reports(self, sae_count: int, eval_digest: str | None) -> Reports | None:
        """Return the saved reports if intact and measured on `eval_digest`. None matches any."""
        paths = [directory / _REPORT_FILE for directory in list_sae_paths(self.path, sae_count)]
        is_current = self._read_manifest().get("eval_digest") == eval_digest
        if eval_digest is None or (is_current and all(map(self._has_recorded_checksum, paths))):
            with suppress(FileNotFoundError, serialization.CorruptFileError):
                return Reports(Report.from_dict(serialization.read_json(path)) for path in paths)
        return None

    def save_results(self, record: RunRecord, reports: Reports, eval_digest: str) -> None:
        """Write the results that are missing, truncated or stale, unless the path is read-only."""
        if not self._lock.is_locked:
            return
        final = self._get_checkpoint_path(record.config.planned_tokens)
        self._check_result_paths(len(reports), final)
        paths = [self.path / _HISTORY_FILE]
        _write_if_changed(paths[0], pd.DataFrame(record.history).to_csv(index=False))
        for directory, report in zip(list_sae_paths(self.path, len(reports)), reports, strict=True):
            _restore_sae(directory, final / directory.relative_to(self.path))
            _write_if_changed(directory / _REPORT_FILE, json.dumps(report.to_dict(), indent=1))
            paths += [directory / name for name in (files.CONFIG, files.WEIGHTS, _REPORT_FILE)]
        sums = {
            p.relative_to(self.path).as_posix(): serialization.compute_checksum(p) for p in paths
        }
        manifest = {"eval_digest": eval_digest, "sha256": sums}
        _write_if_changed(self._manifest_path, json.dumps(manifest))


def _restore_sae(directory: Path, original: Path) -> None:
    config_path = directory / files.CONFIG
    is_truncated = _is_prefix(config_path, original) and not _is_copy(config_path, original)
    if is_truncated or not _is_copy(directory / files.WEIGHTS, original):
        with atomic_io.replace_files(config_path) as staging:
            for name in (files.CONFIG, files.WEIGHTS):
                shutil.copyfile(original / name, staging / name)


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_bytes() != text.encode():
        with atomic_io.replace_file(path) as temporary:
            temporary.write_bytes(text.encode())


def _is_copy(path: Path, original: Path) -> bool:
    """Return whether `path` equals the file of the same name in the directory `original`."""
    return path.is_file() and filecmp.cmp(path, original / path.name, shallow=False)


def _is_prefix(path: Path, original: Path) -> bool:
    """Like `_is_copy`, but `path` may also be truncated or missing."""
    if not path.exists():
        return True
    with path.open("rb") as file, (original / path.name).open("rb") as original_file:
        while block := file.read(2**20):
            if block != original_file.read(len(block)):
                return False
    return True

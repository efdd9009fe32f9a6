"""A directory to read an SAE from, on disk or in a Hub repository."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

from hooked_sae.io import atomic_io, serialization
from hooked_sae.io.sanitize import REPO_ID

_SUFFIXES = (".pt", ".pth", ".npz", ".safetensors", ".json")


class SourceDirectory:
    """`file_name` is set if the path names a file rather than its directory."""

    def __init__(
        self,
        path: str | PathLike[str],
        subfolder: str | None,
        revision: str | None = None,
        config_names: Mapping[str, str] | None = None,
    ) -> None:
        """`config_names` maps a weights file to the config file that is committed with it."""
        self._config_names = config_names or {}
        local_path = Path(path).expanduser()
        is_on_hub = isinstance(path, str) and REPO_ID.fullmatch(path) and not local_path.exists()
        self.repo, self.revision = str(path) if is_on_hub else None, revision
        if revision is not None and not is_on_hub:
            raise ValueError(f"revision is for Hub repositories, and {path} is a local path.")
        # Symlinks are not resolved: in the Hub's cache they point to blobs named by hash.
        absolute_path = Path(os.path.abspath(local_path / (subfolder or ""))).as_posix()
        self.directory = PurePosixPath((subfolder or "") if is_on_hub else absolute_path)
        self.file_name: str | None = None

    def resolve_file_name(self, weights_names: Iterable[str]) -> None:
        """Set `file_name` if the path is a file. Some published directories are named `x.pt`."""
        if self.directory.suffix not in _SUFFIXES:
            return
        # If a directory is requested, the Hub's cache records it as a missing file, and can then
        # record nothing inside it for offline use. So look for `weights_names` inside it first.
        if self.repo and not self._is_cached(self.repo) and any(map(self.find_file, weights_names)):
            return
        if self.find_file("."):
            self.directory, self.file_name = self.directory.parent, self.directory.name

    def _is_cached(self, repo: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        cached_path = try_to_load_from_cache(repo, str(self.directory), revision=self.revision)
        return isinstance(cached_path, str)

    def __str__(self) -> str:
        return str(PurePosixPath(self.repo or "", self.directory, self.file_name or ""))

    def find_file(self, name: str) -> Path | None:
        """Return the local path of the file `name`, if any. Only that file is downloaded."""
        name = posixpath.normpath(self.directory / name)
        if self.repo is None:
            path = Path(name)
            manifest = path.with_name(self._config_names.get(path.name, path.name))
            path = atomic_io.find_committed_file(manifest, path.name)
            return path if path.is_file() else None
        return None if name.startswith("..") else self._download_file(self.repo, name)

    def list_entries(self, prefetch_patterns: Iterable[str]) -> list[str]:
        """Return the names in the directory. On the Hub, also download `prefetch_patterns`."""
        if self.repo is None:
            return [path.name for path in Path(self.directory).glob("*")]
        from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

        patterns = [str(self.directory / pattern) for pattern in prefetch_patterns]
        # This caches the file listing, which then also serves offline.
        with suppress(errors.LocalEntryNotFoundError):
            snapshot = snapshot_download(self.repo, revision=self.revision, allow_patterns=patterns)
            self.revision = Path(snapshot).name
        tree = get_cached_repo_tree(self.repo, revision=self.revision)
        paths = (PurePosixPath(file.path) for file in tree)
        inside = (path for path in paths if self.directory in path.parents)
        return sorted({path.relative_to(self.directory).parts[0] for path in inside})

    def read_optional_json(self, name: str) -> dict[str, Any]:
        return self.read_json(name) if self.find_file(name) else {}

    def read_json(self, name: str) -> dict[str, Any]:
        if (path := self.find_file(name)) is None:
            raise FileNotFoundError(f"{self} has an SAE's weights, but not its {name}.")
        if not isinstance(content := serialization.read_json(path), dict):
            raise serialization.CorruptFileError(f"{path} does not contain a JSON object.")
        return content

    def _download_file(self, repo: str, name: str) -> Path | None:
        from huggingface_hub import (
            errors,
            get_cached_repo_tree,
            hf_hub_download,
            try_to_load_from_cache,
        )

        try:
            path = Path(hf_hub_download(repo, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise
        except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError) as error:
            # Offline, the cache still records which files the repository lacks.
            if try_to_load_from_cache(repo, name, revision=self.revision) is not None:
                return None
            # `snapshot_download` instead caches a listing of the files that it has.
            with suppress(errors.CachedRepoTreeNotFoundError):
                if all(f.path != name for f in get_cached_repo_tree(repo, revision=self.revision)):
                    return None
                raise FileNotFoundError(
                    f"{name} of {repo} is not in the cache, and the Hub cannot be reached. Load "
                    "it once with a connection."
                ) from error
            raise FileNotFoundError(
                f"No SAE at {repo}: it is not a local directory, nor a Hub repository that can be "
                "reached. Check the name, the connection and, if it is private, your login."
            ) from error
        # Later files come from the same commit, even if the branch moves meanwhile.
        self.revision = path.parents[name.count("/")].name
        return path if path.is_file() else None
